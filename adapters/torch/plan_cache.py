"""Prepares the inputs of a torch optimizer's step, and caches the executor between steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress, repeat
from operator import attrgetter, call, eq, is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from mimuon.backends.torch import get_backend
from mimuon.backends.torch.addresses import find_overlapping_pairs, has_real_address
from mimuon.backends.torch.distributed.communicator import DistributedCommunicator
from mimuon.backends.torch.distributed.sharding import (
    is_sharded,
    require_supported_sharding,
    to_local,
)
from mimuon_core.checkpoint.schema import LARGE_KEYS, PARAM_STATE_KEYS, STEP, ParameterState
from mimuon_core.options import OPTION_NAMES, Options
from mimuon_core.routing.route import Route
from mimuon_core.skip_monitor import DeviceSkipMonitor

from ..executor import Executor, get_plan_options
from .groups import get_routes, iterate_parameters, parse_routes, require_routes_match_overrides
from .learning_rates import check_unfrozen_groups
from .options import (
    MULTIPLIERS_KEY,
    Group,
    make_identity_token,
    parse_group_options,
    parse_scheduled_options,
    require_known_keys,
)
from .state import ensure_param_state, isolate_flat_buffer_views

_SCHEDULED_KEYS = ("lr", "momentum")
# These tuples are compared one at a time. A list of thousands would trigger garbage collection.
_get_param_metadata = attrgetter("__class__", "dtype", "device", "shape")
_get_grad_metadata = attrgetter("__class__", "layout", "dtype", "shape")


class StepInputs(NamedTuple):
    """An executor, and the first arguments of its `step`, which have an entry per parameter."""

    executor: Executor
    options: list[Options]
    params: list[Any]  # this rank's shards, where they are sharded
    grads: list[Any]
    states: list[ParameterState]


def expand_options(group: Group, options: Options, routes: Sequence[Route]) -> list[Options]:
    """Return the options of each of the group's parameters, with its multiplier applied to `lr`."""
    if MULTIPLIERS_KEY not in group:
        return [options] * len(routes)
    matrix_options, adamw_options = (
        replace(options, lr=options.lr * x) for x in group[MULTIPLIERS_KEY]
    )
    return [matrix_options if route.layout else adamw_options for route in routes]


class GroupOptions:
    """Caches a group's parsed options, since parsing all of them on every step would be slow."""

    _UNSCHEDULED_KEYS = (
        *(n for n in OPTION_NAMES if n not in _SCHEDULED_KEYS),
        "algorithm",
        "layout",
        "split",
    )

    def __init__(self) -> None:
        self._options = Options(lr=0.0)
        self._key_count = 0
        self._last_unscheduled: list[Any] = []
        self._last_scheduled: list[Any] = []

    def is_stale(self, group: Group) -> bool:
        """Return whether an entry other than `lr` and `momentum` may have changed."""
        values = map(group.get, self._UNSCHEDULED_KEYS)
        return len(group) != self._key_count or not all(map(is_, values, self._last_unscheduled))

    def parse(self, group: Group) -> None:
        """Validate the group's keys and options, and cache the result."""
        require_known_keys(group)
        self._options = parse_group_options(group)
        self._key_count = len(group)
        self._last_unscheduled = [
            make_identity_token(group.get(key)) for key in self._UNSCHEDULED_KEYS
        ]

    def get_scheduled_options(self, group: Group) -> Options:
        """Return the cached options, with the group's current `lr` and `momentum`."""
        scheduled = [group.get(key) for key in _SCHEDULED_KEYS]
        if not (self._last_scheduled and all(map(is_, scheduled, self._last_scheduled))):
            self._options = parse_scheduled_options(self._options, group)
            self._last_scheduled = list(map(make_identity_token, scheduled))
        return self._options


class StateAddresses:
    """Detects that a user or a trainer has replaced or moved a state tensor."""

    def __init__(self, states: list[ParameterState], *, is_distributed: bool) -> None:
        self._is_distributed = is_distributed
        self._is_tracked = [not PARAM_STATE_KEYS.isdisjoint(state) for state in states]
        self._getters = [
            itemgetter(*PARAM_STATE_KEYS.intersection(state))
            for state in compress(states, self._is_tracked)
        ]
        self._has_real_addresses = all(
            has_real_address(state[STEP]) for state in states if STEP in state
        )
        self._snapshot = self._take_snapshot(states)

    def matches(self, states: list[ParameterState]) -> bool:
        """Return whether `states` holds the same tensors as at construction."""
        try:
            return self._take_snapshot(states) == self._snapshot
        except (KeyError, TypeError):  # a tensor was removed, or replaced by a number
            return False

    def _take_snapshot(self, states: list[ParameterState]) -> object:
        tensors = list(
            chain.from_iterable(map(call, self._getters, compress(states, self._is_tracked)))
        )
        local_tensors = map(to_local, tensors) if self._is_distributed else tensors
        addresses = list(map(torch.Tensor.data_ptr, local_tensors))
        # The address of a wrapper subclass is 0.
        has_unique_addresses = self._has_real_addresses and all(addresses)
        identities = None if has_unique_addresses else list(map(id, tensors))
        return list(map(len, states)), addresses, identities


class PlanCache:
    """Caches the executor and the parsed options of one optimizer.

    It holds only caches and pending warnings, so the optimizer can replace it at any time.
    """

    def __init__(self, communicator: DistributedCommunicator | None) -> None:
        self.communicator = communicator
        self.monitor = DeviceSkipMonitor()
        self.executor: Executor | None = None
        self._group_options = defaultdict[int, GroupOptions](GroupOptions)
        self._routes: list[Route] = []
        self._executor_key: object = None
        self._state_addresses = StateAddresses([], is_distributed=False)
        self._checked_addresses: list[int] | None = None
        self._param_metadata: list[object] = []
        self._grad_metadata: list[object] = []  # at each gradient's last validation

    def prepare(self, optimizer: Optimizer) -> StepInputs | None:
        """Validate the options and gradients, and rebuild the state and the executor if stale.

        Returns:
            The step's inputs, or None if the step only serves to initialize the state.
        """
        groups = optimizer.param_groups
        options_by_group = [self._get_group_options(i, group) for i, group in enumerate(groups)]
        params, options = [], []
        for group, group_options in zip(groups, options_by_group):
            params += group["params"]
            options += expand_options(group, group_options, parse_routes(group["routes"]))

        is_first_step = self.executor is None and not any(optimizer.state.values())
        states = list(map(optimizer.state.get, params, repeat({})))
        executor_key = self._make_executor_key(groups, options_by_group, params, states)
        is_stale = (
            executor_key != self._executor_key
            or not all(map(eq, map(_get_param_metadata, params), self._param_metadata))
            or not self._state_addresses.matches(states)
        )
        if is_stale:
            self._executor_key = None
            self._param_metadata = list(map(_get_param_metadata, params))
            self._grad_metadata = [None] * len(params)
            self._routes = [route for group in groups for route in get_routes(group)]
            check_unfrozen_groups(groups, optimizer.defaults)
            for route, param in zip(self._routes, params):
                require_supported_sharding(route.label, param)
            if self.communicator is None and any(map(is_sharded, params)):
                self.communicator = DistributedCommunicator()

        local_params, grads = params, [param.grad for param in params]
        self._validate_changed_grads(grads)
        # torch.distributed.checkpoint initializes the state by taking a first step in which every
        # learning rate and gradient is 0. That step must not be counted.
        is_idle = is_first_step and _is_zero_step(options_by_group, grads)
        if self.communicator:
            has_diverged_replicas, is_idle = self.communicator.check_consistency(
                self._routes, params, states if is_stale else None, options, is_idle=is_idle
            )
            is_stale = is_stale or has_diverged_replicas
            local_params, grads = (
                list(map(to_local, params)),
                self.communicator.get_local_grads(params),
            )

        if is_stale:
            param_inputs = zip(options, self._routes, params, grads)
            states = [ensure_param_state(optimizer, *inputs) or {} for inputs in param_inputs]
            self.executor = Executor(
                _get_param_backend, self._routes, options, params, states, self.communicator
            )
            isolate_flat_buffer_views(states)
            self._executor_key = self._make_executor_key(groups, options_by_group, params, states)
            self._state_addresses = StateAddresses(states, is_distributed=bool(self.communicator))
            self._checked_addresses = None
        assert self.executor is not None
        addresses = [
            local_params[i].data_ptr() for group in self.executor.groups for i in group.indices
        ]
        if addresses != self._checked_addresses:  # as after `b.data = a.data`
            self.executor.check_memory_overlap(local_params, find_overlapping_pairs)
            self._checked_addresses = addresses

        self.mark_frozen_stage(optimizer)
        if is_idle:
            return None
        if self.communicator:
            states = [{key: to_local(x[key]) for key in LARGE_KEYS if key in x} for x in states]
        return StepInputs(self.executor, options, local_params, grads, states)

    def mark_frozen_stage(self, optimizer: Optimizer) -> None:
        """Add one empty state entry if this is a pipeline stage whose parameters are all frozen.

        torch.distributed.checkpoint calls `step` whenever `optimizer.state` is empty. This stage
        would then start a step's collectives without the other stages.
        """
        if self.communicator and self.communicator.pipeline_collectives and not optimizer.state:
            params = list(iterate_parameters(optimizer.param_groups))
            if params and not any(param.requires_grad for param in params):
                optimizer.state[params[0]] = {}

    def _validate_changed_grads(self, grads: list[Any]) -> None:
        """Validate the gradients whose metadata has changed. Validating all would be slow."""
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            metadata = _get_grad_metadata(grad)
            if metadata != self._grad_metadata[i]:
                _require_supported_grad(self._routes[i], grad)
                self._grad_metadata[i] = metadata

    def _get_group_options(self, group_index: int, group: Group) -> Options:
        cached = self._group_options[group_index]
        if cached.is_stale(group):
            require_routes_match_overrides(group)
            cached.parse(group)
        return cached.get_scheduled_options(group)

    def _make_executor_key(
        self,
        groups: list[Group],
        options_by_group: list[Options],
        params: list[Any],
        states: list[dict[str, Any]],
    ) -> object:
        """Return the executor's cache key: its inputs, other than the state, that can change."""
        needs_state = [
            STEP in state or p.requires_grad or p.grad is not None
            for p, state in zip(params, states)
        ]
        return (
            [(group["routes"], len(group["params"])) for group in groups],
            list(map(get_plan_options, options_by_group)),
            list(map(id, params)),
            needs_state,
        )


def _is_zero_step(options_by_group: list[Options], grads: list[Any]) -> bool:
    """Return whether every learning rate and every gradient on this rank is zero."""
    if not all(options.lr == 0 for options in options_by_group):
        return False
    return not any(to_local(grad).any() for grad in grads if grad is not None)


def _get_param_backend(param: Tensor) -> Any:
    return get_backend(param.device)


def _require_supported_grad(route: Route, grad: Tensor) -> None:
    if grad.layout != torch.strided:
        raise TypeError(
            f"The gradient for {route.label} is sparse. Make its module with sparse=False, or "
            "optimize that parameter with torch.optim.SparseAdam instead."
        )
    if isinstance(grad, torch.masked.MaskedTensor):
        raise TypeError(f"The gradient for {route.label} is masked. Use .to_tensor(0).")
    route.require_matching_gradient(grad)
