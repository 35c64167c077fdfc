"""Training metrics: each matrix's RMS, and the ratio of its update's norm to its norm.

Nothing here affects a step. An update's norm is not measured, but derived from its branch: a
fallback update has the momentum's norm, and an orthogonalized one has singular values of about 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .arrays import Array, Scalar, get_working_dtype_name
from .auto_tau import MAX_NORM_THRESHOLD, is_norm_growing
from .backend import Backend
from .options import Options
from .planning.buckets import get_view_bytes
from .planning.plan import get_scale
from .planning.views import make_matrix_views
from .routing.route import Route
from .state import NO_PARAMS, NO_THRESHOLD, MatrixState, clamp_to_finite

UNKNOWN = -1.0  # since a state holds only finite numbers


class Metrics(NamedTuple):
    """What a report needs besides the `MatrixState`."""

    lrs: Array  # the matrices', and the AdamW part's
    weight_rms: Array  # one entry per matrix, as in the next
    update_ratio: Array  # the norm of a delta, without decay, over that of the matrix


def init_metrics(backend: Backend, matrix_count: int, dtype: Any) -> Metrics:
    """Return the metrics before the first step."""
    sizes = 2, matrix_count, matrix_count
    xp, device = backend.xp, backend.device
    return Metrics(*(xp.full((size,), UNKNOWN, dtype=dtype, device=device) for size in sizes))


def compute_weight_rms(backend: Backend, route: Route, param: Array, dtype: Any) -> Array:
    """Return the RMS of each of this tensor's matrices."""
    xp, parts = backend.xp, []
    working_dtype = backend.get_dtype(get_working_dtype_name(param.dtype))
    for view in make_matrix_views(0, route, get_view_bytes(backend)):
        stack = backend.cast(view.to_stack(xp, backend.stop_gradient(param)), working_dtype)
        parts.append(backend.compute_norm(stack) / math.sqrt(math.prod(view.shape)))
    return clamp_to_finite(backend, xp.concat(parts), dtype)


def is_in_fallback(state: MatrixState) -> Any:
    """Return whether each matrix takes fallback steps now. Fields are arrays or numbers."""
    is_below_threshold = (state.norm < state.norm_threshold) & (state.norm < MAX_NORM_THRESHOLD)
    has_failed = state.passed == False  # noqa: E712
    return has_failed & (is_below_threshold | (state.norm_threshold == NO_THRESHOLD))


def compute_metrics(
    backend: Backend, options: Options, routes: Sequence[Route], state: MatrixState, rms: Array
) -> Metrics:
    """Return the metrics after a step. `state` and `rms` cover the matrices of `routes`."""
    xp, dtype = backend.xp, rms.dtype
    shapes = [shape for route in routes for shape in route.matrix_shapes] or [(1, 1)]
    orthogonal_norms = [get_scale(options, shape) * math.sqrt(min(shape)) for shape in shapes]
    is_momentum = is_in_fallback(state) | (state.norm == 0)
    update_norm = xp.where(is_momentum, state.norm, backend.make_constant(orthogonal_norms, dtype))
    param_norm = rms * backend.make_constant([math.sqrt(m * n) for m, n in shapes], dtype)
    ratio = abs(options.lr) * update_norm / xp.where(rms > 0, param_norm, 1.0)

    def to_array(lr: Scalar) -> Array:
        zeros = xp.zeros((1,), dtype=dtype, device=backend.device)
        return clamp_to_finite(backend, zeros + lr, dtype)

    lrs = xp.concat([to_array(options.lr), to_array(options.to_adamw_options().lr)])
    return Metrics(lrs, rms, xp.where(rms > 0, clamp_to_finite(backend, ratio, dtype), UNKNOWN))


def compute_summary(xp: Any, state: MatrixState, metrics: Metrics) -> dict[str, Array]:
    """Return the summary of all matrices as scalar arrays, by public tag. Unknown is NaN.

    It has no data-dependent shapes, so a compiled program can call it. `Report.summary` does too.
    """
    dtype = metrics.weight_rms.dtype

    def compute_sum(x: Array) -> Array:
        return xp.sum(xp.astype(x, dtype))

    def compute_quantile(values: Array, quantile: float) -> Array:
        """Return a quantile of the known values, which are the non-negative ones."""
        known_count = compute_sum(values >= 0)
        index = values.shape[0] - xp.maximum(known_count, 1) * (1 - quantile) - quantile
        neighbors = xp.astype(xp.stack([xp.floor(index), xp.ceil(index)]), xp.int32)
        return xp.where(known_count > 0, xp.sum(xp.take(xp.sort(values), neighbors) / 2), math.nan)

    def divide_or_nan(dividend: Array, divisor: Array) -> Array:
        return dividend / xp.where(divisor > 0, divisor, math.nan)

    has_stepped = state.step > 0
    orthogonalized, fallback = map(compute_sum, (state.orthogonalized_count, state.fallback_count))
    is_probed = has_stepped & (state.norm_threshold != NO_THRESHOLD)
    is_probed = is_probed & (state.norm_growth_count != NO_PARAMS)
    # A matrix that has missed some probes may have a different count, so the majority decides.
    growing_count = compute_sum(is_probed & is_norm_growing(state.norm_growth_count))
    growing_fraction = divide_or_nan(growing_count, compute_sum(is_probed))
    lrs = xp.where(metrics.lrs >= 0, metrics.lrs, math.nan)
    return {
        "lr": lrs[0],
        "adamw_lr": lrs[1],
        "update_ratio": compute_quantile(metrics.update_ratio, 0.5),
        "max_update_ratio": compute_quantile(metrics.update_ratio, 1),
        "weight_rms": compute_quantile(metrics.weight_rms, 0.5),
        "max_weight_rms": compute_quantile(metrics.weight_rms, 1),
        "norm": compute_quantile(xp.where(has_stepped, state.norm, UNKNOWN), 0.5),
        "share": divide_or_nan(orthogonalized, orthogonalized + fallback),
        "plain_now": compute_sum(has_stepped & is_in_fallback(state)),
        "inflating": xp.abs(xp.ceil(growing_fraction - 0.5)),
    }
