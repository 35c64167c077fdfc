"""One short fine-tuning run, with the defaults of Hugging Face's Trainer."""

import time

import torch

from mimuon.adapters.torch import MiMuon

from .tasks import STEP_COUNT, Top, load_task


def make_optimizer(model, adamw_lr, lr_multiplier):
    """Return MiMuon with `lr = lr_multiplier * adamw_lr`, or AdamW if `lr_multiplier` is 0."""
    if not lr_multiplier:
        params = [param for param in model.parameters() if param.requires_grad]
        return torch.optim.AdamW(params, adamw_lr, weight_decay=0.0, fused=True)
    return MiMuon(
        model,
        lr_multiplier * adamw_lr,
        lr_scaling="match_rms_adamw",
        nesterov=True,
        adamw_lr_ratio=1 / lr_multiplier,
        adamw_betas=(0.9, 0.999),
    )


def train_model(run_config):
    """Fine-tune one model, and return its held-out loss and timings."""
    task = load_task(run_config["model"])
    start_time = time.perf_counter()
    torch.manual_seed(run_config["seed"])
    batch_indices = torch.randperm(STEP_COUNT)[: run_config.get("steps")]
    model = Top(task, use_lora=run_config["method"] == "LoRA")
    optimizer = make_optimizer(model, run_config["adamw_lr"], run_config["lr_multiplier"])
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batch_indices))

    training_start_time = time.perf_counter()
    for batch_index in batch_indices:
        optimizer.zero_grad()
        model(*task.batches[batch_index]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    step_seconds = (time.perf_counter() - training_start_time) / len(batch_indices)

    with torch.no_grad():
        loss = torch.stack([model(*batch) for batch in task.batches[STEP_COUNT:]]).mean().item()
    return {"loss": loss, "step_seconds": step_seconds, "seconds": time.perf_counter() - start_time}
