"""The optimizer's state, apart from how it is saved: checkpoint/schema.py has the stored keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from . import mixed_precision
from .arrays import Array, get_working_dtype_name
from .backend import Backend
from .options import Options
from .routing.route import Route

#: `MatrixState.gap` before the first gap test.
UNTESTED = -1.0
#: `MatrixState.norm_threshold` under a numeric tau.
NO_THRESHOLD = -1.0
#: `MatrixState.norm_growth_count` after a step that was not given the parameters.
NO_PARAMS = -1


class MatrixState(NamedTuple):
    """Arrays with one entry per matrix. Every entry is finite: the largest float encodes inf."""

    tau: Array
    gap: Array  # at the last gap test
    passed: Array  # the last gap test's result, which holds until the next
    norm: Array  # of the momentum, at the last step
    step: Array
    orthogonalized_count: Array  # a step that moves nothing is in neither count
    fallback_count: Array

    # Only tau="auto" uses these. See auto_tau.py.
    norm_threshold: Array  # 0 until the first probe step
    is_gap_test_pending: Array  # whether the next step with a gradient has a gap test
    norm_growth_count: Array  # a saturating counter of probe results
    fallback_probe_count: Array  # the probes that found it in fallback, since norm growth began
    has_retried: Array  # since norm growth began
    cumulative_decay: Array  # the logarithm of the weight decay during fallback steps

    def map_fields(self, function: Callable[[Array], Array]) -> MatrixState:
        """Return the state with `function` applied to each field."""
        return MatrixState(*map(function, self))

    def slice_matrices(self, start: int, stop: int) -> MatrixState:
        """Return the state of a range of matrices, as views where the library has them."""
        return self.map_fields(lambda field: field[start:stop])


class HostState(NamedTuple):
    """The fields of a `MatrixState` from which Python decides what work a step can omit."""

    step: list[int]
    passed: list[bool]
    is_gap_test_pending: list[bool]
    cumulative_decay: list[float]


class Moments(NamedTuple):
    """One tensor's first and second moments, and its compensation buffer."""

    first: Array  # M, or AdamW's exp_avg
    second: Array | None  # AdamW's exp_avg_sq, or NorMuon's variance
    compensation: Array | None  # of a half-precision parameter


def init_matrix_state(backend: Backend, matrix_count: int, dtype: Any) -> MatrixState:
    """Return the state before the first step, with its floats in `dtype`."""
    xp = backend.xp

    def fill(value: float, dtype: Any) -> Array:
        return xp.full((matrix_count,), value, dtype=dtype, device=backend.device)

    return MatrixState(
        tau=fill(0.0, dtype),
        gap=fill(UNTESTED, dtype),
        passed=fill(True, xp.bool),
        norm=fill(0.0, dtype),
        step=fill(0, xp.int32),
        orthogonalized_count=fill(0, xp.int32),
        fallback_count=fill(0, xp.int32),
        norm_threshold=fill(0.0, dtype),
        is_gap_test_pending=fill(False, xp.bool),
        norm_growth_count=fill(0, xp.int32),
        fallback_probe_count=fill(0, xp.int32),
        has_retried=fill(False, xp.bool),
        cumulative_decay=fill(0.0, dtype),
    )


def init_moments(
    backend: Backend, options: Options, route: Route, param: Array, variance_dtype: Any
) -> Moments:
    """Return a tensor's moments before the first step."""
    xp = backend.xp
    dtype = (route.layout and options.momentum_dtype) or get_working_dtype_name(param.dtype)
    first = xp.zeros_like(param, dtype=backend.get_dtype(dtype))
    second = None
    if not route.layout:
        second = xp.zeros_like(first)
    elif options.normuon:
        shape = route.matrix_count, route.max_output_dim
        second = xp.zeros(shape, dtype=variance_dtype, device=backend.device)
    return Moments(first, second, mixed_precision.init_compensation(backend, param))


def select_state(backend: Backend, flag: Array, new: MatrixState, old: MatrixState) -> MatrixState:
    """Return `new` where `flag` holds and `old` elsewhere. `flag` is a scalar, or per matrix."""
    if backend.is_statically_true(flag):
        return new
    return MatrixState(*(b if a is b else backend.xp.where(flag, a, b) for a, b in zip(new, old)))


def clamp_to_finite(backend: Backend, value: Array, dtype: Any) -> Array:
    """Return a norm, gap or tau as the state holds it: finite, and with no derivative."""
    largest = min(float(backend.xp.finfo(t).max) for t in (dtype, value.dtype))
    value = backend.stop_gradient(value)
    return backend.cast(backend.xp.where(value < largest, value, largest), dtype)
