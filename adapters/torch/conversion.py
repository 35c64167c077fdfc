"""Builds a MiMuon from other configured optimizers, with their groups and their state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mimuon.backends.torch.distributed.sharding import is_sharded
from mimuon_core.checkpoint.schema import MOMENTUM, STEP
from mimuon_core.options import OPTION_NAMES
from mimuon_core.routing.layouts import make_convolution_layout, make_stack_layout
from mimuon_core.routing.overrides import ParamOverride

from .foreign_groups import Translation, translate_group
from .groups import AliasedGroup, describe_parameters, get_routes
from .modules import ModelDescription
from .options import Group, parse_group_options
from .state import import_param_state

T = TypeVar("T", bound=Optimizer)

#: Constructor keywords that cannot apply to converted groups, each with the reason.
_REJECTED_OVERRIDES = {
    **dict.fromkeys(("adamw", "layout"), "each tensor keeps its algorithm and its layout"),
    "adamw_lr_ratio": "each AdamW group keeps its lr",
}


def convert_optimizers(
    constructor: Callable[..., T], optimizers: Sequence[Optimizer], overrides: dict[str, Any]
) -> T:
    """Implement `MiMuon.from_optimizers`."""
    if not optimizers or not all(isinstance(x, Optimizer) for x in optimizers):
        actual = [type(x).__name__ for x in optimizers]
        raise TypeError(f"from_optimizers takes optimizers as separate arguments, not {actual}.")
    for name in _REJECTED_OVERRIDES.keys() & overrides.keys():
        raise ValueError(f"from_optimizers takes no {name}, since {_REJECTED_OVERRIDES[name]}.")
    sources = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    translations = [translate_group(*source, overrides) for source in sources]
    groups = [_make_group(group, x, overrides) for (_, group), x in zip(sources, translations)]

    keywords = {"layout": _assign_layouts(groups, translations, overrides.get("model"))}
    for (_, group), translation in zip(sources, translations):
        if translation.process_group is not None and not any(map(is_sharded, group["params"])):
            keywords["process_group"] = translation.process_group
    result = constructor(groups, **keywords | overrides)

    for index, ((optimizer, source), translation) in enumerate(zip(sources, translations)):
        result.param_groups[index] = AliasedGroup.wrap(result.param_groups[index], source)
        with torch.no_grad():
            _convert_states(result, result.param_groups[index], optimizer, source, translation)
    return result


def _make_group(source: Group, translation: Translation, overrides: dict[str, Any]) -> Group:
    options = {name: x for name, x in overrides.items() if name in OPTION_NAMES}
    if translation.options["algorithm"] == "adamw":  # these two are the matrices'
        options = {name: x for name, x in options.items() if name not in ("lr", "weight_decay")}
    group = translation.options | options
    if "lr" in options:
        group.pop("initial_lr", None)  # a new scheduler would restore the old one
    elif torch.is_tensor(group["lr"]):  # a scheduler updates it in place
        group["lr"] = group["lr"].detach().clone()
    names = group.pop("param_names", None)
    return group | {"params": list(zip(names, source["params"]) if names else source["params"])}


def _assign_layouts(
    groups: list[Group], translations: list[Translation], model: nn.Module | None
) -> dict[str, str]:
    """Set each group's "layout" if all of its tensors have one. Return the others' by name."""
    layouts_by_name: dict[str, str] = {}
    start_index, description = 0, ModelDescription(model)
    for group, translation in zip(groups, translations):
        infos = describe_parameters(group["params"], ParamOverride(), description, start_index)
        start_index += len(infos)
        if group["algorithm"] != "adamw":
            layouts = {x.name: _make_layout(x.shape, translation) for x in infos}
            if len(distinct := set(layouts.values())) == 1:
                group["layout"] = distinct.pop()
            else:
                layouts_by_name |= layouts
    return layouts_by_name


def _make_layout(shape: tuple[int, ...], translation: Translation) -> str:
    is_flattened = translation.is_flattened(len(shape))
    return " ".join(make_convolution_layout(shape) if is_flattened else make_stack_layout(shape))


def _convert_states(
    result: Optimizer, group: Group, optimizer: Optimizer, source: Group, translation: Translation
) -> None:
    options = parse_group_options(group)
    for index, (route, param) in enumerate(zip(get_routes(group), group["params"])):
        state = optimizer.state.get(param, {})
        if translation.is_momentum_partitioned:
            state = _broadcast_momentum(param, index, state, translation.state_keys[MOMENTUM])
        if state:
            entries = {key: state.get(name) for key, name in translation.state_keys.items()}
            if STEP in entries and entries[STEP] is None:  # older dion counts steps per group
                entries[STEP] = source.get("step")
            new = import_param_state(result, options, route, param, entries)
            if MOMENTUM in new:
                new[MOMENTUM].mul_(translation.momentum_scale)


def _broadcast_momentum(param: Tensor, index: int, state: Group, key: str) -> Group:
    """Return the state of the one rank that has this parameter's momentum. It is a collective."""
    momentum = state.get(key, torch.zeros_like(param)).clone(memory_format=torch.contiguous_format)
    torch.distributed.broadcast(momentum, index % torch.distributed.get_world_size())
    return {key: momentum}
