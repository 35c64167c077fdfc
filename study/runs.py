"""One training run. Its config and its result are JSON-serializable, so that it can be cached."""

import math
import time
import warnings
from functools import cache
from statistics import median

import torch
from torch.nn import functional as F

from mimuon.adapters.torch import MiMuon

from . import decaying_gradient, tasks

#: The evaluation steps, as fractions of the step count. Most are early, for early stopping.
CHECKPOINT_FRACTIONS = (0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6, 0.8, 1)
#: The learning rate multiplier at each step.
LR_SCHEDULES = {
    "trapezoid": lambda step, step_count: min((step + 1) / 20, 1, 2 * (1 - step / step_count)),
    "cosine": lambda step, step_count: (1 + math.cos(math.pi * step / step_count)) / 2,
    "constant": lambda step, step_count: 1,
}

# Keys of the cached results. As in `Report`, "plain" means a fallback (momentum SGD) step.
FALLBACK_FRACTION_KEY = "plain"  # the fraction of all matrix steps so far that were fallback steps
FALLBACK_MATRIX_COUNT_KEY = "plain now"  # the number of matrices that are now in fallback
MAX_LATE_LOSS_KEY = "worst late loss"  # the maximum training loss after the first third of the run


@cache
def load_task(name):
    factories = tasks.SMALL_DATA_TASKS | tasks.LARGE_DATA_TASKS | tasks.PERTURBATION_TASKS
    factories |= decaying_gradient.DECAYING_GRADIENT_TASKS | decaying_gradient.CONVERGED_TASKS
    return factories[name]()


def init_worker():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "MiMuon")  # some runs use too large a tau or lr on purpose


def make_optimizer(model, lr, weight_decay=0.0, options=None):
    """Return MiMuon with `options`, or AdamW if `options` is None."""
    if options is None:
        return torch.optim.AdamW(
            model.parameters(), lr, (0.9, 0.95), weight_decay=weight_decay, fused=True
        )
    return MiMuon(model, lr, weight_decay=weight_decay, nesterov=True, **options)


def compute_loss(outputs, targets):
    if targets.is_floating_point():
        return F.mse_loss(outputs, targets)
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())


@torch.no_grad()
def evaluate_model(task, model, split):
    inputs, targets = task.splits[split]
    if task.eval_loss_fn:
        return {"loss": task.eval_loss_fn(model, inputs, targets).item(), "accuracy": None}
    outputs = model(inputs)
    is_correct = None if targets.is_floating_point() else outputs.argmax(-1) == targets
    return {
        "loss": compute_loss(outputs, targets).item(),
        "accuracy": None if is_correct is None else is_correct.float().mean().item(),
    }


def iterate_batches(task, step_count):
    pretrain_steps = {"pretrain": step_count // 2} if "pretrain" in task.splits else {}
    steps_by_split = pretrain_steps | {"train": step_count - sum(pretrain_steps.values())}
    for split, batch_count in steps_by_split.items():
        inputs, targets = task.splits[split]
        epoch_count = math.ceil(batch_count * task.batch_size / len(targets))
        indices = torch.cat([torch.randperm(len(targets)) for _ in range(epoch_count)])
        for batch_indices in indices.split(task.batch_size)[:batch_count]:
            yield inputs[batch_indices], targets[batch_indices]


def train_model(run_config):
    """Train one model, and return its metrics at each evaluation checkpoint.

    `run_config` has "task" (a name), "seed" and "optimizer" (the arguments of `make_optimizer`).
    Its optional keys are "steps", and "loss_scaling": (start, stop, factor) multiplies the loss by
    `factor` in the steps of `range(start, stop)`.
    """
    task = load_task(run_config["task"])
    step_count = run_config.get("steps", task.step_count)
    scaling_start, scaling_stop, loss_scale = run_config.get("loss_scaling", (0, 0, 1))
    torch.manual_seed(run_config["seed"])
    start_time, model = time.process_time(), task.make_model().eval()  # no dropout
    optimizer = make_optimizer(model, **run_config["optimizer"])
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: LR_SCHEDULES[task.lr_schedule](step, step_count)
    )
    checkpoint_steps = {math.ceil(fraction * step_count) for fraction in CHECKPOINT_FRACTIONS}
    history, train_losses = [], []
    for step, (inputs, targets) in enumerate(iterate_batches(task, step_count)):
        optimizer.zero_grad()
        if task.train_loss_fn:
            loss = task.train_loss_fn(model, inputs, targets, step / step_count)
        else:
            loss = compute_loss(model(inputs), targets)
        (loss * (loss_scale if scaling_start <= step < scaling_stop else 1)).backward()
        train_losses.append(loss.item())
        optimizer.step()
        scheduler.step()
        if step + 1 in checkpoint_steps:
            metrics = {
                split: evaluate_model(task, model, split) for split in ("validation", "test")
            }
            history.append({"step": step + 1, **metrics, **collect_optimizer_metrics(optimizer)})
    return {
        "history": history,
        "train": evaluate_model(task, model, "train"),
        MAX_LATE_LOSS_KEY: max(train_losses[step_count // 3 :]),
        "seconds": time.process_time() - start_time,
    }


def collect_optimizer_metrics(optimizer):
    """Return MiMuon's fallback statistics and median singular-value gap, or {} for AdamW."""
    if not isinstance(optimizer, MiMuon):
        return {}
    report = optimizer.report()
    gaps = [row.gap for row in report.rows if row.gap is not None]
    return {
        FALLBACK_FRACTION_KEY: 1 - report.share,
        FALLBACK_MATRIX_COUNT_KEY: len(report.plain_now),
        "gap": median(gaps) if gaps else None,
    }
