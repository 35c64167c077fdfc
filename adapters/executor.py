"""Calls `run_step` for the optimizers that update their parameters in place: torch, NumPy, CuPy.

It partitions the tensors into groups, caches each group's plan, and stores the small state arrays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any, Protocol

from mimuon.backends.inplace import InPlaceBackend
from mimuon_core.arrays import Array, Arrays, collect_scalars, get_working_dtype_name
from mimuon_core.backend import Tensors
from mimuon_core.checkpoint import schema
from mimuon_core.checkpoint.schema import ParameterState
from mimuon_core.options import PLAN_OPTIONS, Options
from mimuon_core.planning.buckets import filter_buckets, make_buckets
from mimuon_core.planning.plan import (
    Plan,
    get_matrix_indices,
    make_adamw_plan,
    make_matrix_plan,
    make_scales,
)
from mimuon_core.planning.views import Bucket
from mimuon_core.report import describe_unreachable_tau
from mimuon_core.routing.route import Route
from mimuon_core.skip_monitor import NON_FINITE_CAUSE, Counters, DeviceSkipMonitor, format_names
from mimuon_core.state import HostState, MatrixState
from mimuon_core.step import (
    Communicator,
    GroupResult,
    StepResult,
    TensorGroup,
    get_primary_backend,
    reduce_any,
    run_step,
)

get_plan_options = attrgetter(*PLAN_OPTIONS)

_MISMATCH_CAUSE = (
    "a gradient was missing on only some ranks, or differed between replicas. From now on each "
    "step synchronizes to check for that, and is no longer skipped for it"
)


class ShardingProtocol(Protocol):
    """The additional methods of a multi-process communicator. Only torch has one."""

    def get_rank_mesh(self, param: Array) -> Any:
        """Return the mesh of ranks that hold `param`, or None if only this rank does."""

    def shard_plan(self, plan: Plan, mesh: Any, routes: Sequence[Route], params: Arrays) -> Plan:
        """Return the plan of a tensor group that is distributed over `mesh`."""

    def has_gradient_mismatch(self) -> bool:
        """Return whether the last step was skipped since ranks disagreed. May synchronize."""


class Executor:
    """Runs steps, as long as the tensors, their states and `PLAN_OPTIONS` are unchanged.

    Every list argument has one entry per tensor. A tensor with an empty state is ignored.
    """

    def __init__(
        self,
        get_backend: Callable[[Array], InPlaceBackend],
        routes: Sequence[Route],
        options: Sequence[Options],
        params: Arrays,
        states: Sequence[ParameterState],
        sharding: Any = None,
    ) -> None:
        self._routes = routes
        self._sharding: ShardingProtocol | None = sharding
        self._communicator: Communicator = sharding or Communicator()
        indices_by_key = defaultdict(list)
        for index, (route, param, state) in enumerate(zip(routes, params, states)):
            if state:
                plan_options = get_plan_options(options[index]) if route.layout else None
                mesh = sharding.get_rank_mesh(param) if sharding else None
                # NorMuon's variance would otherwise be padded to the widest matrix's.
                width = state[schema.VARIANCE].shape[1] if schema.VARIANCE in state else None
                key = get_backend(param), mesh, param.dtype, plan_options, width
                indices_by_key[key].append(index)
        self.groups = [
            TensorGroupState(
                backend, indices, routes, options[indices[0]], params, states, sharding, mesh
            )
            for (backend, mesh, *_), indices in indices_by_key.items()
        ]

    def step(
        self,
        options: Sequence[Options],
        params: Arrays,
        grads: Sequence[Array | None],
        states: Sequence[ParameterState],
        monitor: DeviceSkipMonitor,
        counters: Counters,
    ) -> None:
        """Update `params` and `states` in place.

        `params`, `grads` and `states` hold this rank's shards. Only the `LARGE_KEYS` of each state
        are read.
        """
        groups = [x for x in self.groups if any(grads[i] is not None for i in x.indices)]
        if not groups:
            self._communicator.reduce_found_inf(False)  # other ranks may have work, and are waiting
            monitor.record_missing_gradients()
            return
        if not any(group.backend.is_capturing for group in groups):
            monitor.check_last_step(counters)

        inputs = [group.make_inputs(options, params, grads, states) for group in groups]
        result = run_step(inputs, self._communicator, update_on_failure=0.0)
        for group, group_result in zip(groups, result.groups or ()):
            group.store_result(group_result)

        primary_backend = get_primary_backend(inputs)
        with primary_backend.use_device():
            solver_failed = reduce_any(primary_backend, inputs, _get_solver_failures(result))
        plans = [x.plan for x in inputs]
        diagnosis = _Diagnosis(list(zip(groups, plans)), result, self._sharding)
        monitor.record_step(primary_backend, result.found_inf, solver_failed, diagnosis, counters)

    def check_memory_overlap(
        self, params: Arrays, find_pairs: Callable[[Arrays], Iterable[tuple[int, int]]]
    ) -> None:
        """Mark the groups whose parameters overlap in memory, so that each gets its full update.

        Raises:
            ValueError: If one of two overlapping parameters is in half precision.
        """
        group_by_index = {index: group for group in self.groups for index in group.indices}
        indices_by_backend = defaultdict(list)
        for index, group in group_by_index.items():
            indices_by_backend[group.backend].append(index)
        for indices in indices_by_backend.values():
            for a, b in find_pairs([params[index] for index in indices]):
                first, second = indices[a], indices[b]
                # In half precision, each would overwrite the other's update when it rounds.
                if 2 in (params[first].itemsize, params[second].itemsize):
                    raise ValueError(
                        f"The half-precision {self._routes[first].label} and "
                        f"{self._routes[second].label} share memory. Tie them by using one "
                        "parameter object for both, or train them in float32."
                    )
                if group_by_index[first] is group_by_index[second]:  # groups run sequentially
                    group_by_index[first].may_overlap = True


class TensorGroupState:
    """One tensor group. Its small state arrays are pooled in flat buffers; states hold views."""

    def __init__(
        self,
        backend: InPlaceBackend,
        indices: list[int],
        routes: Sequence[Route],
        options: Options,
        params: Arrays,
        states: Sequence[ParameterState],
        sharding: ShardingProtocol | None,
        mesh: Any,
    ) -> None:
        self.backend, self.indices, self.may_overlap = backend, indices, False
        self.routes = self._select(routes)
        self.options = options if self.routes[0].layout else None
        self._sharding, self._mesh = sharding if mesh else None, mesh
        self._distributed_params = self._select(params) if mesh else []
        self._dtype = backend.get_dtype(get_working_dtype_name(params[indices[0]].dtype))

        states = self._select(states)
        self._step_counts = [] if self.options else [state[schema.STEP] for state in states]
        self.state: MatrixState | None = None
        self._variance: Array | None = None
        with backend.use_device():
            self._grad_fractions = _make_flat_buffer(backend, states, schema.GRADIENT_FRACTION)
            if self.options:
                options.require_support(backend)
                keys = schema.PER_PARAMETER_MATRIX_KEYS.items()
                self.state = MatrixState(
                    **{x: _make_flat_buffer(backend, states, key) for x, key in keys}
                )
                self._variance = (
                    _make_flat_buffer(backend, states, schema.VARIANCE) if options.normuon else None
                )

        self._plan: Plan | None = None
        self._plan_key: object = None
        self._table: Any = None  # of that plan
        self._all_buckets: dict[bool, tuple[list[Bucket], Array]] = {}  # each with the scales
        self._host_readers: list[Any] = []  # host copies, started after the last step
        self._has_host_state = bool(self.options and not self.options.is_gap_test_disabled)

    def make_inputs(
        self,
        options: Sequence[Options],
        params: Arrays,
        grads: Sequence[Array | None],
        states: Sequence[ParameterState],
    ) -> TensorGroup:
        """Return this group's inputs of a step, from lists with an entry for every tensor."""
        grads, states, params = self._select(grads), self._select(states), self._select(params)

        def collect_arrays(key: str) -> Any:  # not cached, so that a replaced array is freed
            return list(map(itemgetter(key), states)) if key in states[0] else None

        tensors = Tensors(
            params=params,
            grads=grads,
            momenta=collect_arrays(schema.MOMENTUM if self.options else schema.EXP_AVG),
            compensations=collect_arrays(schema.COMPENSATION),
            exp_avg_sqs=() if self.options else collect_arrays(schema.EXP_AVG_SQ),
            step_counts=self._step_counts,
            may_overlap=self.may_overlap,
        )
        with self.backend.use_device():
            plan, host_state = self._get_plan(grads), self._read_host_state()
            group_options = self._move_options(self._select(options))
            if self.backend.table_class and not self.backend.is_capturing:  # it needs uploads
                self._table = self._table or self.backend.table_class(plan, params)
                self._table.update(tensors)
                tensors = tensors._replace(table=self._table)
        return TensorGroup(
            plan,
            tensors,
            group_options,
            self._grad_fractions,
            self.state,
            host_state,
            self._variance,
        )

    def store_result(self, result: GroupResult) -> None:
        """Copy a step's small arrays into the flat buffers."""
        targets: Any = self._grad_fractions, self._variance, *(self.state or ())
        sources = result.grad_fractions, result.variance, *(result.state or ())
        with self.backend.use_device():
            for target, source in zip(targets, sources):
                if source is not target:
                    target[...] = source
            if self._has_host_state and not self.backend.on_host:
                self._host_readers = self._start_host_copies()

    def _select(self, values: Sequence[Any]) -> list[Any]:
        return [values[index] for index in self.indices]

    def _get_plan(self, grads: Sequence[Array | None]) -> Plan:
        has_grad = [grad is not None for grad in grads]
        # Reduced-precision matmuls (such as TF32) affect the choice of Newton-Schulz variant.
        is_rounding = bool(self.options and self.backend.rounds_float32_matmul)
        if self._plan is None or (has_grad, is_rounding) != self._plan_key:
            plan = self._make_plan(grads, has_grad, is_rounding)
            if self._sharding:
                plan = self._sharding.shard_plan(
                    plan, self._mesh, self.routes, self._distributed_params
                )
            self._plan, self._plan_key, self._table = plan, (has_grad, is_rounding), None
        return self._plan

    def _make_plan(self, grads: Arrays, has_grad: list[bool], is_rounding: bool) -> Plan:
        backend, options, routes, dtype = self.backend, self.options, self.routes, self._dtype
        if options is None:
            return make_adamw_plan(backend, dtype, grads)
        if is_rounding not in self._all_buckets:
            local_routes = {} if self._sharding else dict(enumerate(routes))
            buckets = make_buckets(
                backend, options, local_routes, get_matrix_indices(routes), dtype
            )
            self._all_buckets[is_rounding] = buckets, make_scales(backend, options, routes, dtype)
        buckets, scales = self._all_buckets[is_rounding]
        buckets = filter_buckets(backend, buckets, has_grad)
        return make_matrix_plan(backend, options, routes, dtype, has_grad, buckets, scales)

    def _read_host_state(self) -> HostState | None:
        """Return the host copy of the state, which was started at the end of the previous step."""
        if self.backend.is_capturing:
            self._has_host_state = False  # permanently: graph replays bypass the host copy
        if not self._has_host_state:
            return None
        return HostState(*(read() for read in self._host_readers or self._start_host_copies()))

    def _start_host_copies(self) -> list[Any]:
        return [self.backend.copy_to_host_async(getattr(self.state, x)) for x in HostState._fields]

    def _move_options(self, options: list[Options]) -> Options | list[Options]:
        """Return `options` with any array `lr` or `momentum` moved to this group's device."""

        def move(options: Options) -> Options:
            moved: dict[str, Any] = {
                name: self.backend.to_device(self.backend.cast(value, self._dtype))
                for name, value in [("lr", options.lr), ("momentum", options.momentum)]
                if not isinstance(value, float)
            }
            return replace(options, **moved) if moved else options

        return collect_scalars(options, move)


def _make_flat_buffer(backend: InPlaceBackend, states: Sequence[ParameterState], key: str) -> Array:
    """Concatenate one entry of all states, and replace each entry with a view of the result."""
    flat_buffer, start = backend.xp.concat([state[key] for state in states]), 0
    for state in states:
        stop = start + state[key].shape[0]
        state[key], start = flat_buffer[start:stop], stop
    return flat_buffer


def _get_solver_failures(result: StepResult) -> list[Array | None]:
    if result.groups is None:
        return [None] * len(result.overflows)
    return [group.solver_failures for group in result.groups]


class _Diagnosis:
    """The `StepDiagnosis` of one step."""

    def __init__(
        self,
        groups: list[tuple[TensorGroupState, Plan]],
        result: StepResult,
        sharding: ShardingProtocol | None,
    ) -> None:
        self._groups, self._sharding = groups, sharding
        self._flags = list(zip(result.overflows, _get_solver_failures(result)))

    def get_nonfinite_names(self) -> list[str]:
        names = []
        for (group, plan), (overflows, failures) in zip(self._groups, self._flags):
            with group.backend.use_device():
                flags = (overflows if failures is None else overflows | failures).tolist()
            if group.options:
                routes = [route for route in group.routes for _ in range(route.matrix_count)]
            else:
                routes = [group.routes[index] for index in plan.checked_indices]
            names += [route.name for route, flag in zip(routes, flags) if flag]
        return list(dict.fromkeys(names))

    def describe_skip(self) -> str:
        if self._sharding and self._sharding.has_gradient_mismatch():
            return _MISMATCH_CAUSE
        return NON_FINITE_CAUSE + format_names(self.get_nonfinite_names())

    def start_tau_check(self) -> Callable[[], str | None] | None:
        readers = []
        for group, _ in self._groups:
            if group.state and group.options and group.options.has_fixed_tau:
                with group.backend.use_device():
                    readers.append(group.state.map_fields(group.backend.copy_to_host_async))
        if not readers:
            return None
        return lambda: describe_unreachable_tau([x.map_fields(lambda f: f()) for x in readers])
