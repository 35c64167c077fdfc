"""Translates the parameter groups of other optimizers. It recognizes them by their keys.

No other package is imported. docs/moving.md lists the supported optimizers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from mimuon_core.checkpoint.schema import EXP_AVG, EXP_AVG_SQ, MOMENTUM, STEP

from .options import Group

#: These select an implementation of torch's optimizers, and do not affect the result.
_IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")
# Other Muons add an epsilon to the momentum's norm, and MiMuon does not. Up to this value, the
# difference is below their rounding error for a typical momentum.
_MAX_NORM_EPSILON = 1e-6

_DION_LR_SCALINGS = {"spectral_norm": "spectral", "rms_norm": "match_rms_adamw", None: "none"}
# Polar Express (arXiv 2505.16932) with dion's safety factor, by which it also divides the input.
_DION_POLAR_EXPRESS = (
    (8.156554525 / 1.02, -22.483292926 / 1.02**3, 15.878769915 / 1.02**5),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
)
_DION_QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
#: By the name of dion's orthogonalization function, which is not in its groups.
_DION_COEFFICIENTS = {
    **dict.fromkeys(("polar_express", "polar_express_triton"), _DION_POLAR_EXPRESS),
    **dict.fromkeys(("zeropower_via_newtonschulz5", "newton_schulz_triton"), _DION_QUINTIC),
}


@dataclass
class Translation:
    """What another optimizer's parameter group means."""

    options: Group  # MiMuon's group entries, including "algorithm"
    state_keys: Mapping[str, str]  # by MiMuon's key, that of the other optimizer's state
    #: Whether a parameter with this number of axes is one matrix, and not a stack of them.
    is_flattened: Callable[[int], bool] = lambda ndim: False
    momentum_scale: float = 1.0  # turns the momentum into an average
    process_group: Any = None  # the replicas that share its work
    is_momentum_partitioned: bool = False  # whether rank i % size alone has parameter i's momentum


def translate_group(optimizer: Optimizer, group: Group, overrides: Group) -> Translation:
    """Return the meaning of one of the optimizer's groups. Its custom keys are kept.

    Raises:
        ValueError: The optimizer is unknown, or MiMuon cannot reproduce one of its options.
    """
    entries = {key: x for key, x in group.items() if key not in ("params", *_IMPLEMENTATION_KEYS)}
    if {"mu", "adjust_lr", "flatten"} <= entries.keys():
        translation = _translate_dion(optimizer, entries, overrides)
    elif "adjust_lr_fn" in entries:
        translation = _translate_torch_muon(optimizer, entries)
    elif "amsgrad" in entries:
        translation = _translate_torch_adam(optimizer, entries)
    elif "use_muon" in entries or {"lr", "momentum", "weight_decay"} <= entries.keys():
        translation = _translate_jordan(optimizer, entries)
    else:
        raise ValueError(
            f"from_optimizers does not know {type(optimizer).__name__}, whose groups have the keys "
            f"{list(entries)}. Construct MiMuon directly: see docs/moving.md."
        )
    for key in optimizer.defaults.keys() & entries.keys() - {"lr", "weight_decay", "initial_lr"}:
        raise _make_option_error(optimizer, key, entries[key])
    translation.options |= entries
    return translation


# Each of these functions removes the entries that it translates.


def _translate_torch_muon(optimizer: Optimizer, entries: Group) -> Translation:
    _require_small_epsilon(optimizer, "eps", entries.pop("eps"))
    options = {x: entries.pop(x) for x in ("momentum", "nesterov", "ns_coefficients", "ns_steps")}
    options |= {"algorithm": "mimuon", "lr_scaling": entries.pop("adjust_lr_fn") or "original"}
    return Translation(options, {MOMENTUM: "momentum_buffer"})


def _translate_torch_adam(optimizer: Optimizer, entries: Group) -> Translation:
    for key in ("amsgrad", "maximize"):
        if entries.pop(key, False):
            raise _make_option_error(optimizer, key, True)
    if not entries.pop("decoupled_weight_decay", False) and entries["weight_decay"]:
        hint = "Its decay is added to the gradient, and ours is decoupled. Use AdamW."
        raise _make_option_error(optimizer, "weight_decay", entries["weight_decay"], hint)
    return _translate_adamw(entries.pop("betas"), entries.pop("eps"))


def _translate_adamw(betas: Any, eps: Any) -> Translation:
    options = {"algorithm": "adamw", "adamw_betas": betas, "adamw_eps": eps}
    return Translation(options, {EXP_AVG: "exp_avg", EXP_AVG_SQ: "exp_avg_sq", STEP: "step"})


def _translate_jordan(optimizer: Optimizer, entries: Group) -> Translation:
    """Translate a group of Keller Jordan's `Muon` or `MuonWithAuxAdam`."""
    if not entries.pop("use_muon", True):
        return _translate_adamw(entries.pop("betas"), entries.pop("eps"))
    options = {"algorithm": "mimuon", "nesterov": True, "lr_scaling": "original"}
    options["momentum"] = entries.pop("momentum")
    distributed = torch.distributed
    is_distributed = distributed.is_available() and distributed.is_initialized()
    is_distributed &= "SingleDevice" not in type(optimizer).__name__
    return Translation(
        options,
        {MOMENTUM: "momentum_buffer"},
        is_flattened=lambda ndim: ndim == 4,
        process_group=distributed.group.WORLD if is_distributed else None,
        is_momentum_partitioned=is_distributed,
    )


def _translate_dion(optimizer: Optimizer, entries: Group, overrides: Group) -> Translation:
    keys = "algorithm mu beta1 beta2 epsilon nesterov flatten adjust_lr cautious_wd step"
    source = {key: entries.pop(key, None) for key in keys.split()}
    split = entries.pop("split_sizes", None), entries.pop("num_heads", None)
    options = {"cautious_weight_decay": bool(source["cautious_wd"])}
    if source["algorithm"] == "adamw":
        translation = _translate_adamw((source["beta1"], source["beta2"]), source["epsilon"])
        translation.state_keys = {EXP_AVG: "momentum", EXP_AVG_SQ: "variance", STEP: "step_dev"}
    elif source["algorithm"] == "muon":
        _require_small_epsilon(optimizer, "epsilon", source["epsilon"])
        translation = Translation(
            {
                "algorithm": "muon",  # which loops compare with
                "momentum": source["mu"],
                "nesterov": source["nesterov"],
                "lr_scaling": _DION_LR_SCALINGS[source["adjust_lr"]],
                "ns_coefficients": overrides.get("ns_coefficients")
                or _get_dion_coefficients(optimizer),
                "split": split[0] or split[1],
            },
            {MOMENTUM: "momentum"},
            is_flattened=lambda ndim: source["flatten"],
            momentum_scale=1 - source["mu"],  # dion's momentum is a sum
            process_group=getattr(optimizer, "_process_group", None),
        )
    else:
        hint = "It has only 'muon' and 'adamw'."
        raise _make_option_error(optimizer, "algorithm", source["algorithm"], hint)
    translation.options |= options
    return translation


def _get_dion_coefficients(optimizer: Optimizer) -> Any:
    name = getattr(getattr(optimizer, "_newton_schulz_func", None), "__name__", None)
    if name not in _DION_COEFFICIENTS:
        hint = "It may come from use_gram_newton_schulz. Pass ns_coefficients to from_optimizers."
        raise _make_option_error(optimizer, "newton_schulz_func", name, hint)
    return _DION_COEFFICIENTS[name]


def _require_small_epsilon(optimizer: Optimizer, key: str, value: float) -> None:
    if value > _MAX_NORM_EPSILON:
        hint = f"It normalizes a momentum of any norm. Set {key} to at most {_MAX_NORM_EPSILON}."
        raise _make_option_error(optimizer, key, value, hint)


def _make_option_error(
    optimizer: Optimizer,
    key: str,
    value: Any,
    hint: str = "Remove it, or construct MiMuon directly.",
) -> ValueError:
    name = type(optimizer).__name__
    return ValueError(f"MiMuon cannot reproduce {name}'s {key}={value!r}. {hint}")
