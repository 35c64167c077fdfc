"""Parses a group's options, which users, schedulers and trainers may change at any time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, wraps
from typing import Any, TypeAlias, TypeVar, cast

import torch

from mimuon_core.options import OPTION_NAMES, Options, parse_option

Group: TypeAlias = dict[str, Any]
F = TypeVar("F", bound=Callable[..., None])

#: Group key: the multipliers of `lr`, for the matrices and for the AdamW parameters. `attach` sets
#: it, so that a scheduler compares the trainer's unscaled `lr` with bounds such as `min_lr`.
MULTIPLIERS_KEY = "lr_multipliers"

# Other optimizers' group keys, with a hint for each. They would otherwise be silently ignored.
_OTHER_OPTIMIZER_KEYS = {
    **dict.fromkeys(("betas", "beta1", "beta2", "b1", "b2"), "Use adamw_betas"),
    **dict.fromkeys(("beta", "mu"), "Use momentum"),
    **dict.fromkeys(("eps", "epsilon"), "Use adamw_eps"),
    **dict.fromkeys(("use_muon", "use_fallback", "adamw"), "Use algorithm ('mimuon' or 'adamw')"),
    **dict.fromkeys(("adjust_lr_fn", "adjust_lr"), "Use lr_scaling"),
    "learning_rate": "Use lr",
    "wd": "Use weight_decay",
}
_OTHER_OPTIMIZER_KEYWORDS = {
    **_OTHER_OPTIMIZER_KEYS,
    "adamw_lr": "Use adamw_lr_ratio, or a group with algorithm='adamw' and its lr",
    "adamw_wd": "Use adamw_weight_decay",
    "distributed_mesh": "Use process_group for DDP; sharded parameters need nothing",
    "flatten": "Use layout",
    **dict.fromkeys(("muon_params", "adamw_params"), "Pass the model as params"),
    **dict.fromkeys(("use_polar_express", "ns_coefficients_preset"), "Use ns_coefficients"),
}
_UNSUPPORTED_FEATURES = ("maximize", "amsgrad", "dampening", "cautious", "cautious_wd")


def get_group_key_error(key: Any, value: Any) -> str | None:
    """Return a hint if `key` is unsupported or a misspelled option, or None if it is accepted."""
    if key in _UNSUPPORTED_FEATURES:
        hint = "Use cautious_weight_decay" if key == "cautious_wd" else "It has no such feature"
        return hint if value else None
    return _OTHER_OPTIMIZER_KEYS.get(key) or _suggest_spelling(key)


@cache
def _suggest_spelling(key: Any) -> str | None:
    known_keys = (*OPTION_NAMES, "algorithm", "layout", "split")
    matches = () if key in known_keys else get_close_matches(str(key), known_keys, 1, 0.88)
    return f"Did you mean {matches[0]!r}? If not, rename it" if matches else None


def explain_unknown_keywords(constructor: F) -> F:
    """Make `constructor` reject another optimizer's keyword with an error that names MiMuon's."""
    known_keywords = inspect.signature(constructor).parameters

    @wraps(constructor)
    def construct(*arguments: Any, **keywords: Any) -> None:
        for key in keywords:
            if key not in known_keywords:
                hint = _OTHER_OPTIMIZER_KEYWORDS.get(key) or get_group_key_error(key, True)
                raise TypeError(
                    f"MiMuon has no keyword {key!r}. {hint or 'See help(MiMuon)'}. To keep all "
                    "settings of another Muon, pass it to MiMuon.from_optimizers."
                )
        constructor(*arguments, **keywords)

    return cast(F, construct)


def require_known_keys(group: Group) -> None:
    """Raise ValueError for an unsupported or misspelled group key. Custom keys are allowed."""
    for key, value in group.items():
        if hint := get_group_key_error(key, value):
            raise ValueError(
                f"MiMuon does not read the group key {key!r}. {hint}. To keep all settings of "
                "another Muon, pass it to MiMuon.from_optimizers."
            )


def parse_group_options(group: Mapping[str, Any]) -> Options:
    """Validate and return the group's options. Does not read tensors that are on an accelerator."""
    values = {name: _to_scalar(name, group[name]) for name in OPTION_NAMES if name in group}
    values["lr"] = 0.0  # a placeholder; `_parse_lr` validates the actual value
    if "params" in group and group.get("adamw_weight_decay", 0) is None:
        values["adamw_weight_decay"] = values["weight_decay"]
    if group.get("algorithm") == "adamw":
        values["adamw_lr_ratio"] = 1.0
    return replace(Options.from_mapping(values, _is_on_device), lr=_parse_lr(group))


def get_multipliers(group: Group) -> tuple[float, float]:
    """Return the group's multipliers of `lr`, for the matrices and for the AdamW parameters."""
    return group.get(MULTIPLIERS_KEY, (1.0, 1.0))


def _parse_lr(group: Mapping[str, Any]) -> Any:
    """Validate and return the group's `lr`, which may be negative if a scheduler is attached.

    torch's linear schedulers can end below 0, and its built-in optimizers accept that.
    """
    lr = _to_scalar("lr", group.get("lr"))
    is_number = isinstance(lr, (float, torch.Tensor)) and not _is_on_device(lr)
    if is_number and "initial_lr" in group and lr < 0:
        return -parse_option("lr", -lr, _is_on_device)
    return parse_option("lr", lr, _is_on_device)


def _to_scalar(name: str, value: Any) -> Any:
    """Return a 0-d view of an accelerator tensor, and any other value unchanged.

    The tensor is not read, so its value can change without a synchronization.
    """
    if not _is_on_device(value):
        return value
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}.")
    return value.detach().view(())


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def parse_scheduled_options(options: Options, group: Group) -> Options:
    """Return `options` with the group's current `lr` and `momentum`."""
    momentum = parse_option(
        "momentum", _to_scalar("momentum", group.get("momentum")), _is_on_device
    )
    return replace(options, lr=_parse_lr(group), momentum=momentum)


def make_identity_token(value: Any) -> Any:
    """Return an object that later `is value` only if `value` need not be parsed again.

    A list or a CPU tensor can be mutated in place, so it gets a sentinel that matches nothing. An
    accelerator tensor can be mutated too, but every step reads its current value.
    """
    return (
        value
        if isinstance(value, (float, int, str, tuple, type(None))) or _is_on_device(value)
        else object()
    )
