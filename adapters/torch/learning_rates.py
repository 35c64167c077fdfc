"""Rejects a group whose `lr` could be meant either for the matrices or for AdamW.

A group's `lr` is the matrices' learning rate, and AdamW uses a fraction of it. In a group that has
no matrix, an `lr` that no matrix group shares was probably meant as the AdamW learning rate.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .groups import RoutedGroup, get_routes
from .options import Group, parse_group_options


def require_unambiguous_lrs(
    new_groups: Sequence[Group], other_groups: Sequence[Group], defaults: Group
) -> None:
    """Check the `lr` of each new group. For a frozen group, defer that to `check_unfrozen_groups`.

    Raises:
        ValueError: If all of a group's parameters get AdamW at an unstated fraction of an `lr` that
            no group with matrices has.
    """
    matrix_lrs = _collect_matrix_lrs([*other_groups, *new_groups], defaults)
    for group in new_groups:
        message = _describe_ambiguity(defaults | group, matrix_lrs)
        if message and any(map(_is_trainable, group["params"])):
            raise ValueError(message)
        if isinstance(group, RoutedGroup):
            group.is_lr_check_deferred = message is not None
            if group.given_lr is None:
                group.given_lr = _read_lr(group.get("lr", defaults["lr"]))


def check_unfrozen_groups(groups: Sequence[Group], defaults: Group) -> None:
    """Repeat the deferred checks, which raise once a group has a trainable parameter."""
    if deferred := [group for group in groups if getattr(group, "is_lr_check_deferred", False)]:
        require_unambiguous_lrs(deferred, groups, defaults)


def _collect_matrix_lrs(groups: Sequence[Group], defaults: Group) -> set[float]:
    """Return the matrix groups' learning rates, current and before any schedule.

    With no matrix group, as with one optimizer per parameter, return the constructor's.
    """
    lrs = []
    for group in groups:
        if any(route.layout for route in get_routes(group)):
            lrs += [group.get("lr", defaults["lr"]), group.get("initial_lr")]
            lrs.append(getattr(group, "given_lr", None))
    return {lr for lr in map(_read_lr, lrs or [defaults["lr"]]) if lr is not None}


def _describe_ambiguity(group: Group, matrix_lrs: set[float]) -> str | None:
    routes = get_routes(group)
    if not routes or any(route.layout for route in routes):
        return None
    options = parse_group_options(group)
    ratio = replace(options, lr=1.0).to_adamw_options().lr
    if options.adamw_lr_ratio is not None or ratio == 1:  # algorithm="adamw" sets it too
        return None
    lr = _read_lr(group["lr"])
    # The tolerance lets a float32 tensor equal the Python float that it was made from.
    if not lr or any(math.isclose(lr, other, rel_tol=1e-6) for other in matrix_lrs):
        return None
    return (
        f"All parameters of the group with the {routes[0].label} get AdamW, and its lr={lr:g} is "
        "not that of any group with matrices, so it is ambiguous. To train the group at "
        f"{lr:g}, set 'algorithm': 'adamw' in it, with that 'lr'. To train it at {ratio * lr:g}, "
        f"as a fraction of a matrix learning rate, set adamw_lr_ratio={ratio:g} in the group or "
        "the constructor."
    )


def _read_lr(lr: Any) -> float | None:
    """Return `lr` as a float, or None if it has no value. Synchronizes with a tensor's device."""
    if isinstance(lr, torch.Tensor):
        return None if lr.is_meta else float(lr.detach())
    return None if lr is None else float(lr)


def _is_trainable(param: torch.Tensor) -> bool:
    return param.requires_grad or param.grad is not None
