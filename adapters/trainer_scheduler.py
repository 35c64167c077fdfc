"""Changes the base learning rates in the state of a Hugging Face trainer's scheduler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

#: Group key: the group's `lr` before any scheduler changed it.
BASE_LR_KEY = "unscheduled_lr"


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside accelerate's wrapper, or `optimizer` if it is not wrapped."""
    return getattr(optimizer, "optimizer", optimizer)


def find_scheduler(optimizer: Optimizer) -> Any:
    """Return the scheduler of the trainer that is calling into `optimizer`, or None.

    An optimizer has no reference to its scheduler, and `optimizer_for` is not given the trainer.
    So the trainer is looked up on the call stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
            scheduler = attributes.get("lr_scheduler")
            if unwrap_optimizer(getattr(scheduler, "optimizer", None)) is optimizer:
                return scheduler
    return None


def is_builtin_scheduler(scheduler: Any) -> bool:
    """Return whether `lr_scheduler_type` can select this class, so that its state is known."""
    return type(scheduler) in (LambdaLR, ReduceLROnPlateau) or _is_greedy(scheduler)


def _is_greedy(scheduler: Any) -> bool:
    cls = type(scheduler)
    return (cls.__module__, cls.__name__) == ("transformers.optimization", "GreedyLR")


def make_scheduler_update(scheduler: Any, lrs: Mapping[int, float]) -> Callable[[], None] | None:
    """Return a function to call once `scheduler` has loaded its state, or None if none is needed.

    Args:
        scheduler: A built-in scheduler, or None.
        lrs: The current `lr` of each group whose base learning rate has changed, by group index.
    """
    return partial(_update_scheduler, scheduler, lrs) if scheduler is not None and lrs else None


def _update_scheduler(scheduler: Any, lrs: Mapping[int, float]) -> None:
    for index, lr in lrs.items():
        group = scheduler.optimizer.param_groups[index]
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs[index] = group["initial_lr"]
            lr = group["initial_lr"] * scheduler.lr_lambdas[index](scheduler.last_epoch)
        elif _is_greedy(scheduler):
            scheduler._init_lrs[index] = group[BASE_LR_KEY]
        group["lr"] = scheduler._last_lr[index] = lr
