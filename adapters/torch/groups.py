"""Validates and normalizes parameter groups, and stores their routes.

A group stores its routes as a JSON list, in the order of its "params". So they survive copies,
checkpoints, and wrappers that replace the parameters with sharded ones. membership.py handles other
edits of a group.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from mimuon_core.checkpoint.migration import fill_missing_options
from mimuon_core.checkpoint.schema import FORMAT_VERSION
from mimuon_core.options import OPTION_NAMES, Options
from mimuon_core.routing import FLATTENED_PARAMS_HINT, Tensor
from mimuon_core.routing.overrides import (
    ParamOverride,
    parse_layout,
    parse_split,
    resolve_split_sizes,
)
from mimuon_core.routing.route import Route

from ..serialization import decode_routes_json, encode_routes_json
from .modules import ModelDescription, describe_standalone_param
from .options import Group, get_group_key_error, parse_group_options, require_known_keys


class RoutedGroup(Group):
    """A parameter group whose "routes" entry ignores assignment. Use `set_routes` to change it.

    learning_rates.py uses the attributes. They are not dict entries, so `state_dict()` omits them.
    """

    given_lr: float | None = None  # the group's `lr` when it was added
    is_lr_check_deferred = False

    def __setitem__(self, key: str, value: Any) -> None:
        # ZeroRedundancyOptimizer copies every entry between ranks, whose parameters differ.
        if key != "routes" or key not in self:
            super().__setitem__(key, value)


class AliasedGroup(RoutedGroup):
    """A group from `MiMuon.from_optimizers`, in which some keys of its source still work.

    They are not dict entries, so each value is stored once, under MiMuon's key.
    """

    _ALIASES = MappingProxyType(
        {"mu": "momentum", "betas": "adamw_betas", "eps": "adamw_eps", "epsilon": "adamw_eps"}
    )
    source_keys: tuple[str, ...] = ()  # the aliases and "use_muon", if the source had them

    @classmethod
    def wrap(cls, group: Group, source: Group) -> AliasedGroup:
        """Return a copy of `group` that accepts the keys of `source`."""
        result = cls(group)
        keys = ("betas", "eps", "epsilon") if group["algorithm"] == "adamw" else ("mu",)
        source_keys = tuple(key for key in (*keys, "use_muon") if key in source)
        vars(result).update(vars(group), source_keys=source_keys)
        return result

    def __missing__(self, key: str) -> Any:
        if key not in self.source_keys:
            raise KeyError(key)
        return self["algorithm"] != "adamw" if key == "use_muon" else self[self._ALIASES[key]]

    def __contains__(self, key: object) -> bool:
        return key in self.source_keys or super().__contains__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(self._ALIASES.get(key, key) if key in self.source_keys else key, value)

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of a key or of an alias, or `default`."""
        return self[key] if key in self.source_keys else super().get(key, default)


SparseGroup = RoutedGroup  # its name in the pickles of release 0.2.0


def convert_loaded_group(group: Group, replaced_group: Group) -> Group:
    """Convert a saved group to the current format.

    Unsupported keys, which older releases ignored, are dropped. The result gets the attributes of
    `replaced_group`.
    """
    entries = {key: value for key, value in group.items() if not get_group_key_error(key, value)}
    group_class = AliasedGroup if isinstance(replaced_group, AliasedGroup) else RoutedGroup
    result = group_class(fill_missing_options(entries), format_version=FORMAT_VERSION)
    vars(result).update(getattr(replaced_group, "__dict__", {}))
    return result


def make_defaults(options: Options, arguments: Mapping[str, Any]) -> Group:
    """Return the optimizer's `defaults`, from the constructor's arguments and their parsed form."""
    return {name: _get_stored_value(name, options, arguments) for name in OPTION_NAMES}


def get_first_group_lr(groups: Sequence[Group]) -> Any:
    """Return the `lr` default for a constructor that got none. Every group must have one."""
    for index, group in enumerate(groups):
        if group.get("lr") is None:
            raise ValueError(
                f"lr is required, since parameter group {index} has none. Pass lr=0.02 as a start."
            )
    return next((x for x in groups if x.get("algorithm") != "adamw"), groups[0])["lr"]


def normalize_param_groups(params: Any) -> list[Group]:
    """Convert a model, parameters, named parameters or groups to a list of groups."""
    if isinstance(params, torch.Tensor):
        raise TypeError("params must be a model or a list of parameters or groups, not one tensor.")
    if isinstance(params, (nn.Module, Mapping, set)):
        return [{"params": params}]
    items = list(params)
    return items if items and all(isinstance(item, dict) for item in items) else [{"params": items}]


def iterate_parameters(groups: list[Group]) -> Iterator[torch.Tensor]:
    """Iterate over the parameters of all groups, in order."""
    return chain.from_iterable(group["params"] for group in groups)


def parse_group(
    raw_group: Group, defaults: Group, description: ModelDescription, start_index: int
) -> tuple[Group, list[Tensor]]:
    """Validate a user's parameter group.

    Args:
        start_index: The number of parameters in earlier groups.

    Returns:
        A copy of the group whose "params" is a list of tensors, and each parameter's description
        for the router.
    """
    if not isinstance(raw_group, Mapping):
        raise TypeError(
            f"A parameter group is a dict with 'params', not a {type(raw_group).__name__}."
        )
    require_known_keys(raw_group)
    if "params" not in raw_group:
        raise ValueError(
            "A parameter group needs the key 'params'. For names, pass (name, tensor) pairs."
        )
    group = _normalize_options(raw_group, defaults)
    params = raw_group["params"]
    named_params = _list_named_params(params)
    group["params"] = [param for _, param in named_params]
    module = params if isinstance(params, nn.Module) else None
    param_infos = describe_parameters(
        named_params, read_override(raw_group), description, start_index, module
    )
    if len(set(group["params"])) != len(param_infos):
        raise ValueError("A group lists one parameter twice. List it once, as parameters() does.")

    names = [name for name, _ in named_params]
    if names and None not in names and not isinstance(params, nn.Module):
        group["param_names"] = names  # as in torch's built-in optimizers
    return group, param_infos


def describe_parameters(
    params: Sequence[Any],
    override: ParamOverride,
    description: ModelDescription,
    start_index: int,
    module: nn.Module | None = None,
) -> list[Tensor]:
    """Return the router's description of each parameter.

    Args:
        params: Parameters, or (name, parameter) pairs.
        start_index: The index that labels the first parameter if it has no name.
        module: The module that `params` come from, used for those not in `description`.
    """
    module_description = ModelDescription(module)
    param_infos = []
    for i, (name, param) in enumerate(_list_named_params(params)):
        param_info = description.describe_param(param)
        if param_info is None:
            label = str(start_index + i if name is None else name)
            param_info = module_description.describe_param(param) or describe_standalone_param(
                label, param
            )
            param_info = description.find_param_by_name(param_info, param) or param_info
        param_infos.append(replace(param_info, override=override))
    return param_infos


def _normalize_options(raw_group: Group, defaults: Group) -> Group:
    group = dict(raw_group)
    if read_override(raw_group).algorithm == "adamw" and "adamw_weight_decay" not in raw_group:
        group.setdefault("weight_decay", defaults["adamw_weight_decay"])
    if "weight_decay" in group:
        group.setdefault("adamw_weight_decay", None)  # None tracks the current weight_decay
    options = parse_group_options({**defaults, **group})
    explicit_names = [name for name in OPTION_NAMES if group.get(name) is not None]
    return group | {name: _get_stored_value(name, options, group) for name in explicit_names}


def _list_named_params(params: Any) -> list[tuple[Any, Any]]:
    """Return a group's "params" as (name, param) pairs. An unnamed parameter's name is None."""
    if isinstance(params, set):
        raise TypeError(
            "A set of parameters has no fixed order, which checkpoints need. Pass a list."
        )
    if isinstance(params, nn.Module):
        return list(params.named_parameters())
    if isinstance(params, Mapping):
        return list(params.items())
    if isinstance(params, torch.Tensor):
        return [(None, params)]
    return [item if isinstance(item, tuple) else (None, item) for item in params]


def _get_stored_value(name: str, options: Options, raw_values: Mapping[str, Any]) -> Any:
    """Return an option's parsed value, but keep a tensor `lr`, which schedulers update in place."""
    return (
        raw_values[name]
        if name == "lr" and torch.is_tensor(raw_values[name])
        else getattr(options, name)
    )


def make_routed_group(group: Group, routes: Sequence[Route]) -> Group:
    """Return a copy of `group` with `routes`, one per parameter, and the format version."""
    return RoutedGroup(group, routes=encode_routes_json(routes), format_version=FORMAT_VERSION)


def set_routes(group: Group, routes: Sequence[Route]) -> None:
    """Replace the group's routes in place, bypassing `RoutedGroup.__setitem__`."""
    group.update(routes=encode_routes_json(routes), format_version=FORMAT_VERSION)


parse_routes = lru_cache(maxsize=2**14)(decode_routes_json)


def get_routes(group: Group) -> tuple[Route, ...]:
    """Return the group's routes. Raise ValueError if its parameters' shapes no longer match."""
    routes = parse_routes(group["routes"])
    if [route.shape for route in routes] != [param.shape for param in group["params"]]:
        is_flattened = any(r.layout for r in routes) and all(p.ndim < 2 for p in group["params"])
        hint = FLATTENED_PARAMS_HINT if is_flattened else "Make a new optimizer."
        raise ValueError(f"Parameter shapes have changed since MiMuon was constructed. {hint}")
    return routes


def require_routes_match_overrides(group: Group) -> None:
    """Raise ValueError if the group's algorithm, layout or split contradicts one of its routes."""
    override = read_override(group)
    if override == ParamOverride():
        return
    for route in get_routes(group):
        if not matches_override(route, override):
            raise ValueError(
                f"A group's algorithm, layout or split has changed, but {route.label} keeps the "
                "route that it was first assigned. Make a new optimizer."
            )


def matches_override(route: Route, override: ParamOverride) -> bool:
    """Return whether `route` agrees with every field that `override` sets."""
    if override.algorithm not in (None, route.algorithm):
        return False
    if not route.layout:  # AdamW ignores layout and split
        return True
    if override.layout not in (None, route.layout):
        return False
    override_split = resolve_split_sizes(override.split, route.shape, route.layout)
    return override.split is None or override_split == (route.split, route.repeat)


def read_override(group: Group) -> ParamOverride:
    """Parse and validate the group's "algorithm", "layout" and "split"."""
    algorithm, layout, split = (group.get(key) for key in ("algorithm", "layout", "split"))
    algorithm = "mimuon" if algorithm == "muon" else algorithm  # as in dion's groups
    if algorithm not in (None, "mimuon", "adamw"):
        raise ValueError(f"A group's algorithm must be 'mimuon' or 'adamw', not {algorithm!r}.")
    if algorithm == "adamw" and "lr" not in group:
        raise ValueError("A group with algorithm='adamw' needs its own lr, such as 1e-3.")
    return ParamOverride(
        algorithm,
        None if layout is None else parse_layout(layout),
        None if split is None else parse_split(split),
    )
