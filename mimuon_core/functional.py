"""The step as two pure functions on lists of arrays. This interface is provisional."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from . import auto_tau
from .arrays import Array, Arrays, get_dtype_name, get_working_dtype_name, is_constant
from .backend import Backend, Tensors
from .metrics import Metrics, compute_metrics, compute_weight_rms, init_metrics
from .options import Options
from .planning.buckets import make_buckets
from .planning.plan import (
    get_matrix_indices,
    invert_permutation,
    make_adamw_plan,
    make_matrix_plan,
    make_scales,
)
from .routing.route import Route
from .state import HostState, MatrixState, init_matrix_state, init_moments
from .step import (
    Communicator,
    GroupResult,
    TensorGroup,
    compute_tensor_abs_max,
    run_step,
    would_overflow,
)


class State(NamedTuple):
    """The state of `init` and `update`. Each list has an entry per tensor."""

    step: Array  # the steps taken, without the skipped ones
    momenta: list[Array]  # exp_avg, for AdamW's tensors
    second_moments: list[Array | None]  # for a matrix, NorMuon's variance or None
    matrices: MatrixState  # for all matrices, in the order of the routes
    compensations: list[Array | None]  # None except for half-precision parameters
    grad_fractions: Array  # see probe.py
    metrics: Metrics  # for the report, which is given neither parameters nor options


def init(
    backend: Backend, routes: Sequence[Route], params: Arrays, options: Options | None = None
) -> State:
    """Return the state before the first step. Provisional: see docs/architecture.md.

    Args:
        routes: One per parameter, from `routing.route_model`.
        options: Only `normuon` and `momentum_dtype` are read.

    Example:
        >>> import numpy as np
        >>> from mimuon_core import Backend, init
        >>> from mimuon_core.routing import Tensor, route_model
        >>> from mimuon_core.routing.overrides import Overrides
        >>> params = [np.zeros((4, 6))]
        >>> routes = route_model([Tensor("layer.weight", (4, 6))], Overrides())
        >>> state = init(Backend.of(params[0]), routes, params)
        >>> int(state.step), state.momenta[0].shape
        (0, (4, 6))
    """
    xp, options = backend.xp, options or Options(lr=0.0)
    names = {get_dtype_name(x.dtype) for route, x in zip(routes, params) if route.layout}
    dtype = backend.get_dtype("float64" if "float64" in names else "float32")
    moments = [init_moments(backend, options, *pair, dtype) for pair in zip(routes, params)]
    count = max(1, sum(route.matrix_count for route in routes))  # orbax refuses an empty array
    return State(
        step=xp.zeros((), dtype=xp.int32, device=backend.device),
        momenta=[x.first for x in moments],
        second_moments=[x.second for x in moments],
        matrices=init_matrix_state(backend, count, dtype),
        compensations=[x.compensation for x in moments],
        grad_fractions=xp.zeros((len(routes),), dtype=dtype, device=backend.device),
        metrics=init_metrics(backend, count, dtype),
    )


def update(
    backend: Backend,
    options: Options,
    routes: Sequence[Route],
    grads: Sequence[Array | None],
    state: State,
    params: Arrays | None = None,
    decay_mask: Sequence[bool] | None = None,
    sharding_keys: Sequence[Hashable] | None = None,
) -> tuple[list[Array | None], State]:
    """Return the delta to add to each parameter, and the new state.

    This function is provisional: see docs/architecture.md.

    A tensor whose gradient is None keeps its state, and its delta is None. If a gradient is not
    finite or would overflow a moment, all deltas are zero, and the state keeps its values.

    Args:
        params: Required for half precision and for weight decay. Without them tau="auto" is Muon.
        decay_mask: One flag per tensor. False disables its weight decay.
        sharding_keys: One key per tensor. Tensors with different keys are not stacked together.

    Example:
        >>> import numpy as np
        >>> from mimuon_core import Backend, Options, init, update
        >>> from mimuon_core.routing import Tensor, route_model
        >>> from mimuon_core.routing.overrides import Overrides
        >>> params, grads = [np.zeros((4, 6))], [np.eye(4, 6)]
        >>> backend, options = Backend.of(params[0]), Options.checked({"lr": 0.02, "method": "svd"})
        >>> routes = route_model([Tensor("layer.weight", (4, 6))], Overrides())
        >>> state = init(backend, routes, params)
        >>> deltas, state = update(backend, options, routes, grads, state, params)
        >>> int(state.step), deltas[0].diagonal().round(6).tolist()
        (1, [-0.02, -0.02, -0.02, -0.02])
    """
    no_decay_options = replace(options, weight_decay=0.0, adamw_weight_decay=0.0)
    all_options = [
        options if flag else no_decay_options for flag in decay_mask or [True] * len(routes)
    ]
    _validate_arguments(backend, all_options, routes, grads, state, params)
    if all(grad is None for grad in grads):
        return [None] * len(routes), state

    converter = _GroupConverter(backend, all_options, routes, grads, params, sharding_keys, state)
    all_indices = converter.group_tensors()
    weight_rms = _measure_weight_rms(backend, routes, params, state)
    result = run_step(
        [converter.make_group(indices) for indices in all_indices],
        Communicator(),
        update_on_failure=math.nan,  # a pure function cannot raise an error
        param_reads=weight_rms,
    )
    if result.groups is None:
        return [None if grad is None else backend.xp.zeros_like(grad) for grad in grads], state

    deltas, new = converter.merge_results(all_indices, result.groups)
    metrics = compute_metrics(backend, options, routes, new.matrices, weight_rms)
    if not backend.is_statically_true(~result.found_inf):
        pairs = zip(state.metrics, metrics)
        metrics = Metrics(*(backend.xp.where(result.found_inf, *pair) for pair in pairs))
    step = state.step + backend.cast(~result.found_inf, state.step.dtype)
    return deltas, new._replace(step=step, metrics=metrics)


def get_nonfinite_names(
    backend: Backend, routes: Sequence[Route], grads: Sequence[Array | None]
) -> list[str]:
    """Return the names of the tensors whose gradients cause a skipped step. Synchronizes."""
    names = []
    for route, grad in zip(routes, grads):
        if grad is not None and 0 not in grad.shape:
            dtype = backend.get_dtype(get_working_dtype_name(grad.dtype))
            abs_max = compute_tensor_abs_max(backend, grad, dtype)
            if would_overflow(abs_max, is_adamw=not route.layout)[0]:
                names.append(route.name)
    return names


class _GroupConverter:
    """Converts between the lists of `update` and the tensor groups of `run_step`."""

    def __init__(
        self,
        backend: Backend,
        options: Sequence[Options],
        routes: Sequence[Route],
        grads: Sequence[Array | None],
        params: Arrays | None,
        sharding_keys: Sequence[Hashable] | None,
        state: State,
    ) -> None:
        self._backend, self._options, self._routes = backend, options, routes
        self._grads, self._params, self._state = grads, params, state
        self._sharding_keys = sharding_keys
        self._matrix_indices = get_matrix_indices(routes)

    def group_tensors(self) -> list[list[int]]:
        """Return the tensor indices of each group that has a gradient."""
        groups = defaultdict(list)
        for i, route in enumerate(self._routes):
            has_variance = route.layout and self._state.second_moments[i] is not None
            width = route.max_output_dim if has_variance else None
            groups[route.algorithm, self._get_working_dtype_name(i), width].append(i)
        return [x for x in groups.values() if any(self._grads[i] is not None for i in x)]

    def make_group(self, indices: list[int]) -> TensorGroup:
        """Return the inputs of a step for these tensors."""
        backend, state = self._backend, self._state

        def select(values: Arrays) -> list[Array]:
            return [values[index] for index in indices]

        routes, grads, options = select(self._routes), select(self._grads), select(self._options)
        dtype = backend.get_dtype(self._get_working_dtype_name(indices[0]))
        params = None if self._params is None else select(self._params)
        tensors = Tensors(params, grads, select(state.momenta), select(state.compensations))
        fractions = self._take(state.grad_fractions, indices)
        second_moments = select(state.second_moments)
        if not routes[0].layout:
            step_counts = [self._get_adamw_step()] * len(indices)
            tensors = tensors._replace(exp_avg_sqs=second_moments, step_counts=step_counts)
            return TensorGroup(make_adamw_plan(backend, dtype, grads), tensors, options, fractions)

        has_grad = [grad is not None for grad in grads]
        stepped = {i: route for i, route in enumerate(routes) if has_grad[i]}
        sharding_keys = self._sharding_keys and select(self._sharding_keys)
        plan_options = options[0]
        buckets = make_buckets(
            backend, plan_options, stepped, get_matrix_indices(routes), dtype, sharding_keys
        )
        scales = make_scales(backend, plan_options, routes, dtype)
        plan = make_matrix_plan(backend, plan_options, routes, dtype, has_grad, buckets, scales)

        matrix_indices = self._get_matrix_indices(indices)
        matrices = state.matrices.map_fields(lambda field: self._take(field, matrix_indices))
        readers = [backend.copy_to_host_async(getattr(matrices, x)) for x in HostState._fields]
        values = [read() for read in readers if read is not None]
        variance = backend.xp.concat(second_moments) if plan_options.normuon else None
        host_state = HostState(*values) if values else None
        return TensorGroup(plan, tensors, options, fractions, matrices, host_state, variance)

    def merge_results(
        self, all_indices: list[list[int]], results: list[GroupResult]
    ) -> tuple[list[Array | None], State]:
        """Return each tensor's delta, and the new state except for its `step` and `metrics`."""
        state = self._state
        deltas: list[Array | None] = [None] * len(self._routes)
        momenta, second_moments = list(state.momenta), list(state.second_moments)
        compensations = list(state.compensations)
        for indices, result in zip(all_indices, results):
            for offset, (delta, moments) in result.outputs.items():
                i = indices[offset]
                deltas[i] = delta
                momenta[i], second_moments[i], compensations[i] = moments
            if result.variance is not None:
                spans = get_matrix_indices([self._routes[i] for i in indices])
                for i, span in zip(indices, spans):
                    second_moments[i] = result.variance[span.start : span.stop, :]

        matrix_indices = self._get_matrix_indices(list(chain(*all_indices)))
        states = [result.state for result in results if result.state is not None]
        fields = zip(state.matrices, *states)
        matrices = MatrixState(*(self._put(old, matrix_indices, parts) for old, *parts in fields))
        fractions = [result.grad_fractions for result in results]
        fractions = self._put(state.grad_fractions, list(chain(*all_indices)), fractions)
        return deltas, State(
            state.step, momenta, second_moments, matrices, compensations, fractions, state.metrics
        )

    def _get_working_dtype_name(self, index: int) -> str:
        return get_working_dtype_name((self._params or self._state.momenta)[index].dtype)

    def _get_matrix_indices(self, tensor_indices: Sequence[int]) -> list[int]:
        return [index for i in tensor_indices for index in self._matrix_indices[i]]

    def _get_adamw_step(self) -> Array:
        """Return the steps that AdamW's tensors have taken, of which they store no count.

        If only some matrices have gradients, it is estimated as the larger of two values: their
        largest step count, and the total step count minus the sum of the other matrices' counts.
        """
        backend, state, xp = self._backend, self._state, self._backend.xp
        stepped, skipped = (
            self._get_matrix_indices([i for i, x in enumerate(self._grads) if (x is None) == flag])
            for flag in (False, True)
        )
        if not (stepped and skipped):
            return state.step
        counts = backend.cast(state.matrices.step, xp.float32)  # their sum could overflow int32
        remaining = backend.cast(state.step, xp.float32) - xp.sum(self._take(counts, skipped))
        return xp.maximum(xp.max(self._take(counts, stepped)), remaining)

    def _take(self, x: Array, indices: list[int]) -> Array:
        if indices == list(range(x.shape[0])):
            return x
        return self._backend.take(x, self._backend.make_constant(indices, self._backend.xp.int32))

    def _put(self, old: Array, indices: list[int], parts: Arrays) -> Array:
        """Return `old`, with the concatenation of `parts` at `indices`."""
        backend, length = self._backend, old.shape[0]
        if not parts:
            return old
        if len(indices) < length:
            parts, indices = [old, *parts], [*range(length), *indices]  # later entries win
        new = backend.xp.concat(parts) if len(parts) > 1 else parts[0]
        order = invert_permutation(backend, indices, length)
        return new if order is None else backend.take(new, order)


def _measure_weight_rms(
    backend: Backend, routes: Sequence[Route], params: Arrays | None, state: State
) -> Array:
    """Return each matrix's RMS, which is recomputed once per probe interval."""
    last = state.metrics.weight_rms
    pairs = [(route, param) for route, param in zip(routes, params or ()) if route.layout]
    if not pairs:
        return last

    def measure() -> Array:
        return backend.xp.concat([compute_weight_rms(backend, *x, last.dtype) for x in pairs])

    return backend.cond(~auto_tau.is_probe_step(state.step), lambda: last, measure)


def _validate_arguments(
    backend: Backend,
    all_options: Sequence[Options],
    routes: Sequence[Route],
    grads: Sequence[Array | None],
    state: State,
    params: Arrays | None,
) -> None:
    for options in all_options[:1]:
        options.require_support(backend)
    for i, (route, options, grad) in enumerate(zip(routes, all_options, grads, strict=True)):
        if grad is not None:
            route.require_matching_gradient(grad)
        normuon = state.second_moments[i] is not None
        dtype = "bfloat16" if get_dtype_name(state.momenta[i].dtype) == "bfloat16" else None
        if route.layout and (normuon, dtype) != (options.normuon, options.momentum_dtype):
            raise ValueError(
                f"This state was made with normuon={normuon}, momentum_dtype={dtype!r}, but the "
                f"update has normuon={options.normuon}, momentum_dtype={options.momentum_dtype!r}. "
                "Pass the original values, or start from a new state."
            )
        decay = options.weight_decay if route.layout else options.adamw_weight_decay
        if params is None and not (state.compensations[i] is None and is_constant(decay, 0)):
            raise ValueError(
                "params is None, but weight decay and half-precision parameters need it: pass the "
                "parameters to update()."
            )
