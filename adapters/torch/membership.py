"""Keeps each parameter's route when `param_groups` or a group's "params" is edited directly.

A *route* is a parameter's algorithm (MiMuon or AdamW), the role of each axis (its layout), and any
split of its outputs into several matrices. `Tensor` is the description that it is chosen from.

A group stores its routes by index. Before they are read, `GroupMembership.update` rewrites them
for the parameters that the group holds now.

A parameter is identified by its attribute dict, `vars(parameter)`. A strong reference to the tensor
would keep unsharded parameters alive while accelerate shards them, a weak one would make
`torch.utils.swap_tensors` fail, and an `id` alone is reused once the tensor is freed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from mimuon_core.checkpoint.schema import PARAM_STATE_KEYS, SKIPPED_STEPS
from mimuon_core.routing import FLATTENED_PARAMS_HINT, Tensor, route_tensors
from mimuon_core.routing.overrides import Overrides, ParamOverride
from mimuon_core.routing.route import Route, is_named

from .groups import (
    describe_parameters,
    iterate_parameters,
    matches_override,
    parse_routes,
    read_override,
    set_routes,
)
from .modules import ModelDescription, describe_standalone_param
from .options import Group
from .saved_routes import read_state_route


class _Entry(NamedTuple):
    attributes: dict[str, Any]  # held so that its id is not reused
    route: Route


class GroupMembership:
    """Tracks each group's parameters, and the route of every parameter that a group has held.

    Attributes:
        counters: The dict that holds "skipped_steps", which is the first group if there is one.
    """

    def __init__(self, groups: list[Group]) -> None:
        self.counters: Group = {SKIPPED_STEPS: 0}
        self._entries: dict[int, _Entry] = {}  # by the id of `attributes`
        self._route_jsons: list[str] = []
        self._group_sizes: list[int] = []
        self._attributes: list[dict[str, Any]] = []
        self.record(groups)

    def record(self, groups: list[Group]) -> None:
        """Record each group's current parameters, and associate them with its "routes"."""
        self._move_counters(groups)
        self._route_jsons = [group["routes"] for group in groups]
        self._group_sizes = [len(group["params"]) for group in groups]
        self._attributes = list(map(vars, iterate_parameters(groups)))
        current = {
            id(vars(param)): _Entry(vars(param), route)
            for group in groups
            for param, route in zip(group["params"], parse_routes(group["routes"]))
        }
        # A removed parameter keeps its entry, unless its replacement now has the route.
        routes = {entry.route for entry in current.values()}
        removed = {key: entry for key, entry in self._entries.items() if entry.route not in routes}
        self._entries = removed | current

    def update(self, optimizer: Optimizer, model: nn.Module | None, overrides: Overrides) -> None:
        """Rewrite the groups' "routes" if their parameters have changed. Raises before writing."""
        groups = optimizer.param_groups
        route_jsons = [group.get("routes") for group in groups]
        if None in route_jsons or not self._has_same_parameters(groups):
            for group, routes in zip(groups, self._resolve_routes(optimizer, model, overrides)):
                set_routes(group, routes)
            self.record(groups)
        elif route_jsons != self._route_jsons:  # a wrapper has loaded the groups directly
            self.record(groups)
        else:
            self._move_counters(groups)

    def route_new_members(
        self,
        optimizer: Optimizer,
        params: Sequence[torch.Tensor],
        param_infos: Sequence[Tensor],
        overrides: Overrides,
    ) -> list[Route]:
        """Return the routes of parameters that are added to a group.

        Args:
            param_infos: Each parameter's description, with the group's algorithm, layout and split.

        Raises:
            ValueError: If a parameter has optimizer state for a route that contradicts the group.
        """
        retained_routes: list[Route | None] = []
        unrouted_infos = []
        for param, param_info in zip(params, param_infos):
            route = self._find_route(optimizer, param)
            if route and PARAM_STATE_KEYS & optimizer.state.get(param, {}).keys():
                _require_matching_override(route, param_info.override)
            elif route and not _is_independent_of_group(route, param_info.override):
                param_info = (
                    param_info
                    if is_named(param_info.name)
                    else replace(param_info, name=route.name)
                )
                route = None
            retained_routes.append(route)
            if route is None:
                unrouted_infos.append(param_info)
        new_routes = iter(route_tensors(unrouted_infos, overrides))
        return [route or next(new_routes) for route in retained_routes]

    def _has_same_parameters(self, groups: list[Group]) -> bool:
        if [len(group["params"]) for group in groups] != self._group_sizes:
            return False
        params = chain.from_iterable(group["params"] for group in groups)
        return all(map(is_, map(vars, params), self._attributes))

    def _move_counters(self, groups: list[Group]) -> None:
        if groups and groups[0] is self.counters:
            return
        counters = groups[0] if groups else {}
        if SKIPPED_STEPS not in counters:
            counters[SKIPPED_STEPS] = self.counters.pop(SKIPPED_STEPS, 0)
        self.counters = counters

    def _find_route(self, optimizer: Optimizer, param: torch.Tensor) -> Route | None:
        entry = self._entries.get(id(vars(param)))
        return entry.route if entry else read_state_route(optimizer.state.get(param, {}))

    def _resolve_routes(
        self, optimizer: Optimizer, model: nn.Module | None, overrides: Overrides
    ) -> list[list[Route]]:
        """Return each group's routes. Nothing is modified."""
        groups = optimizer.param_groups
        names = {id(x): name for name, x in model.named_parameters()} if model is not None else {}
        description = ModelDescription(model)
        previous_routes = [parse_routes(group.get("routes", "[]")) for group in groups]
        known_routes = [[self._find_route(optimizer, x) for x in g["params"]] for g in groups]
        unassigned = Counter[Route | None](chain(*previous_routes)) - Counter(chain(*known_routes))

        resolved_routes = []
        label_offset = len(self._entries)  # for parameters that have no name
        for group, previous, known in zip(groups, previous_routes, known_routes):
            params, previous_set = group["params"], set(previous)
            routes = {i: route for i, route in enumerate(known) if route and route in previous_set}
            if len(previous) == len(params):
                for i, (param, route) in enumerate(zip(params, previous)):
                    is_route_unassigned = known[i] is None and unassigned[route]
                    if is_route_unassigned and _is_replacement(param, names.get(id(param)), route):
                        routes[i] = route
            if not routes and not any(known) and not any(id(x) in names for x in params):
                _require_unrelated(params, [route for route in previous if unassigned[route]])

            indices = [i for i in range(len(params)) if i not in routes]
            added_params = [params[i] for i in indices]
            param_infos = describe_parameters(
                added_params, read_override(group), description, label_offset
            )
            routes.update(
                zip(
                    indices, self.route_new_members(optimizer, added_params, param_infos, overrides)
                )
            )
            label_offset += len(added_params)
            resolved_routes.append([routes[i] for i in range(len(params))])
        _require_distinct(list(iterate_parameters(groups)), list(chain(*resolved_routes)))
        return resolved_routes


def _is_replacement(param: torch.Tensor, name: str | None, route: Route) -> bool:
    """Return whether a new parameter is a sharded version or a copy of the one with `route`.

    Args:
        name: The new parameter's name in the model, if it has one.
    """
    if param.shape != route.shape:
        return False
    return name is None or f".{describe_standalone_param(name, param).name}".endswith(
        f".{route.name}"
    )


def _is_independent_of_group(route: Route, override: ParamOverride) -> bool:
    """Return whether `route` depends only on the model, and so is valid in the new group too."""
    return is_named(route.name) and route.reason != "override" and override == ParamOverride()


def _require_matching_override(route: Route, override: ParamOverride) -> None:
    if not matches_override(route, override):
        raise ValueError(
            f"The {route.label} was added to a group whose algorithm, layout or split differs from "
            "the route of its optimizer state. Move it to another group, or delete "
            "optimizer.state[parameter] so that it is routed again."
        )


def _require_unrelated(params: Sequence[torch.Tensor], removed: Sequence[Route]) -> None:
    """Raise if a group's new parameters may be flattened or reordered versions of removed ones."""
    if params and any(r.layout for r in removed) and all(x.ndim < 2 for x in params):
        raise ValueError(
            f"A group's matrices have been replaced by vectors. {FLATTENED_PARAMS_HINT}"
        )
    shapes = {tuple(param.shape) for param in params}
    for route in removed:
        if is_named(route.name) and route.shape in shapes:
            raise ValueError(
                "A group's parameters were all replaced, and also changed in number or order, so "
                f"MiMuon cannot tell which one replaces the {route.label}. Pass the model as "
                "model=, or make the optimizer after the parameters are replaced."
            )


def _require_distinct(params: Sequence[torch.Tensor], routes: Sequence[Route]) -> None:
    seen = set()
    for param, route in zip(params, routes):
        if id(param) in seen:
            raise ValueError(
                f"The {route.label} is listed twice in param_groups. To move a parameter, also "
                "remove it from its old group."
            )
        seen.add(id(param))
