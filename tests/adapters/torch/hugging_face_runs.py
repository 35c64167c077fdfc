"""Builds Hugging Face trainers for short training runs.

As a script, with release 0.3.0 on the path, it writes the checkpoints in `RELEASED_CHECKPOINTS`.
"""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from mimuon.adapters.huggingface import attach, for_trainer, optimizer_for

from .small_model import WithLoss, make_batch

RELEASED_CHECKPOINTS = Path(__file__).with_name("attach-0.3.0")
LEARNING_RATE = 1e-4

# The loss decreases, so under mode="max" every evaluation counts as a plateau.
_EVAL_EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
_REDUCE_LR_KWARGS = {"mode": "max", "patience": 0, "factor": 0.5, "min_lr": 1e-5}


def make_schedule(name, **kwargs):
    arguments = {"lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs}
    return arguments | (_EVAL_EVERY_STEP if "patience" in kwargs else {"warmup_steps": 1})


SCHEDULES = {
    "linear": make_schedule("linear"),
    "plateau": make_schedule("reduce_lr_on_plateau", **_REDUCE_LR_KWARGS),
    "greedy": make_schedule("greedy", **_REDUCE_LR_KWARGS, reset_start=2),
}


def make_trainer(output_directory, options=None, api="attach", cls=None, **arguments):
    """Return a trainer with MiMuon and `options`, or with its default AdamW if they are None."""
    import transformers

    defaults = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    defaults |= {"max_steps": 8, "learning_rate": LEARNING_RATE, "weight_decay": 0.1}
    defaults |= {"save_strategy": "steps" if "save_steps" in arguments else "no"}
    args = transformers.TrainingArguments(output_directory, **defaults | arguments)
    model, data = WithLoss(), [{"labels": label} for label in make_batch(0)[:8]]
    kwargs = {"train_dataset": data, "eval_dataset": data}
    if api == "for_trainer":
        kwargs["optimizer_cls_and_kwargs"] = for_trainer(args, **options)
    if api == "optimizer_for":
        kwargs["optimizers"] = optimizer_for(model, args, **options), None
    trainer = (cls or transformers.Trainer)(model, args, **kwargs)
    if api == "attach" and options is not None:
        attach(trainer, **options)
    return trainer


def write_checkpoints():
    for name, schedule in SCHEDULES.items():
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            make_trainer("output", {}, save_steps=3, **schedule).train()
            shutil.copytree(
                "output/checkpoint-3",
                RELEASED_CHECKPOINTS / name,
                ignore=shutil.ignore_patterns("training_args.bin", "rng_state.pth"),
            )


if __name__ == "__main__":
    write_checkpoints()
