"""Fine-tunes distilgpt2 on Python's documentation with Hugging Face's Trainer."""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from mimuon.adapters.huggingface import attach

from .small_gpt import load_python_documentation

MODEL_NAME = "distilbert/distilgpt2"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    step_count = parser.parse_args(argv).steps

    tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(
        load_python_documentation(), verbose=False
    ).input_ids
    examples = [{"input_ids": x, "labels": x} for x in torch.tensor(tokens).unfold(0, 64, 64)]
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    with tempfile.TemporaryDirectory() as output_directory:
        args = TrainingArguments(
            output_directory,
            max_steps=step_count,
            learning_rate=5e-5,
            per_device_train_batch_size=4,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, args, train_dataset=examples[:-16], eval_dataset=examples[-16:])
        attach(trainer)
        initial_loss = trainer.evaluate()["eval_loss"]
        trainer.train()
        final_loss = trainer.evaluate()["eval_loss"]
    print(trainer.optimizer.optimizer.report())  # accelerate wraps the optimizer
    print(f"held-out loss {initial_loss:.3f} -> {final_loss:.3f}")
    return initial_loss, final_loss


if __name__ == "__main__":
    main()
