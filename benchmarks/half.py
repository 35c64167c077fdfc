"""Compares half-precision and float32 parameters in a fine-tune: python -m benchmarks.half"""

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.small_gpt import load_python_documentation
from mimuon.adapters.torch import MiMuon
from study.markdown import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_loss_reduction(model_name, dtype, lr, step_count):
    """Return the decrease in held-out loss from training the model's last block in `dtype`.

    Every dtype starts from the same bfloat16 values, and the model computes in float32. So only the
    optimizer's handling of the parameters differs.
    """
    text = load_python_documentation()[:40000]
    tokens = AutoTokenizer.from_pretrained(model_name)(
        text, verbose=False, return_tensors="pt"
    ).input_ids
    windows = tokens[0].unfold(0, 33, 33)
    train_batches, held_out = windows[: 2 * step_count].split(2), windows[-16:]
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).float().eval()
    last_block = f".{model.config.num_hidden_layers - 1}."
    trainable = {n: p for n, p in model.requires_grad_(False).named_parameters() if last_block in n}
    params = {n: p.to(dtype, copy=True).requires_grad_() for n, p in trainable.items()}
    optimizer = MiMuon(params.items(), lr, lr_scaling="match_rms_adamw", weight_decay=0.1)

    def compute_loss(windows):
        upcast_params = {n: p.float() for n, p in params.items()}
        logits = torch.func.functional_call(model, upcast_params, (windows[:, :-1],)).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    with torch.no_grad():
        initial_loss = compute_loss(held_out)
    for batch in train_batches:
        optimizer.zero_grad()
        compute_loss(batch).backward()
        optimizer.step()
    with torch.no_grad():
        return (initial_loss - compute_loss(held_out)).item()


if __name__ == "__main__":
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    rows = [
        [lr, *(f"{measure_loss_reduction(MODEL, d, lr, 30):.4f}" for d in dtypes)]
        for lr in (2e-5, 1e-4)
    ]
    print_table(["lr", *map(str, dtypes)], rows)
