"""The probe for norm growth: whether only larger parameters still lower the loss.

The sum of ⟨θ, g⟩ over all trained tensors is negative when scaling every parameter up would lower
this batch's loss. Once the training data is memorized, that holds on batch after batch. Each probe
step gives one increment for the counter of auto_tau.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from . import auto_tau
from .arrays import Array, Arrays, get_dtype_name
from .auto_tau import ProbeResult
from .backend import Backend

if TYPE_CHECKING:
    from .step import Communicator, TensorGroup

POSITIVE_INCREMENT, NEGATIVE_INCREMENT = 1, -3  # so a random sign soon takes the counter to 0
MAX_FRACTION_GROWTH = 5.0  # the limit on a tensor's gradient-norm fraction over its running value
MIN_FRACTION = 1e-4  # a smaller running fraction counts as this, since it may be rounding error


def run_probe(
    primary: Backend,
    groups: Sequence[TensorGroup],
    communicator: Communicator,
    found_inf: Array | None,
) -> tuple[ProbeResult | None, list[Array]]:
    """Return the probe's result on the primary device, and each group's new `grad_fractions`.

    The result is None if this is known to be no probe step. Where only the device knows the step
    count, there is a result on every step, and it is ignored unless `is_probe_step(result.step)`.
    """
    all_fractions = [group.grad_fractions for group in groups]
    # All ranks must probe at the same steps, so they count those of the matrices that they share.
    # A rank that shares none under "auto" probes its local tensors, as a single process does.
    is_shared = any(_is_auto(group) and group.plan.sharding for group in groups)
    indices = [i for i, group in enumerate(groups) if is_shared or not group.plan.sharding]
    probed = [groups[index] for index in indices]
    counted = [x for x in probed if _is_auto(x) and is_shared == bool(x.plan.sharding)]
    if not counted or any(group.tensors.params is None for group in probed):
        return None, all_fractions
    known_step = _get_known_step(counted)
    if known_step is not None and not auto_tau.is_probe_step(known_step):
        return None, all_fractions

    xp = primary.xp
    has_float64 = any(get_dtype_name(x.grad_fractions.dtype) == "float64" for x in probed)
    dtype = primary.get_dtype("float64" if has_float64 else "float32")
    with primary.use_device():
        step = xp.max(_concat(primary, list(map(_get_steps, counted)), xp.int32))
        old_fractions = _concat(primary, [group.grad_fractions for group in probed], dtype)

        def skip_probe() -> tuple[Array, Array]:
            return xp.zeros_like(step), old_fractions

        def compute_probe() -> tuple[Array, Array]:
            return _detect_norm_growth(primary, probed, communicator, old_fractions, step)

        if known_step is None:
            increment, fractions = primary.cond(
                ~auto_tau.is_probe_step(step), skip_probe, compute_probe
            )
        else:
            increment, fractions = compute_probe()
        if found_inf is not None:
            fractions = xp.where(found_inf, old_fractions, fractions)
        if is_shared:  # a tensor that the ranks do not share must not make them disagree
            signs = communicator.reduce_any(xp.stack([increment > 0, increment < 0]))
            increment = _to_increment(primary, signs[0], signs[1])

    offsets = accumulate((group.grad_fractions.shape[0] for group in probed), initial=0)
    for index, (start, stop) in zip(indices, pairwise(offsets)):
        backend, dtype = groups[index].plan.backend, all_fractions[index].dtype
        with primary.use_device():  # the group's device may lack the wider dtype
            part = primary.cast(fractions[start:stop], dtype)
        with backend.use_device():
            all_fractions[index] = backend.to_device(part)
    return ProbeResult(step, increment), all_fractions


def _detect_norm_growth(
    backend: Backend,
    groups: Sequence[TensorGroup],
    communicator: Communicator,
    running_fractions: Array,
    step: Array,
) -> tuple[Array, Array]:
    """Return the counter's increment, which is 0 if undecided, and the new running fractions."""
    xp, dtype = backend.xp, running_fractions.dtype
    stats = [_compute_gradient_stats(group, communicator) for group in groups]
    inner_products = _concat(backend, [x[0, :] for x in stats], dtype)
    squares = _concat(backend, [x[1, :] for x in stats], dtype)
    param_grad_dot = xp.sum(backend.zero_nonfinite(inner_products))  # a bias may hold −inf

    # Each tensor's ‖g‖ over the whole gradient's; all 0 if that is 0 or out of range.
    total = xp.sum(squares)
    is_in_range = (total > 0) & (total < math.inf)
    fractions = xp.where(is_in_range, xp.sqrt(squares / xp.where(is_in_range, total, 1.0)), 0.0)

    # Running fractions are rate-limited, except that they rise immediately during warmup.
    new = auto_tau.limit_rate_of_change(backend, running_fractions, fractions)
    new = xp.where((step <= auto_tau.WARMUP_STEPS) & (fractions > new), fractions, new)
    new = xp.where(auto_tau.is_probe_step(step), new, running_fractions)

    # If one tensor's gradient has not decreased with the others, a part of the loss has not been
    # fitted yet. An example is the head of a second task.
    limits = MAX_FRACTION_GROWTH * xp.where(new > MIN_FRACTION, new, MIN_FRACTION)
    is_growing = (param_grad_dot < 0) & ~xp.any(fractions > limits)

    matrix_squares = [x[1, :] for x, group in zip(stats, groups) if _is_auto(group)]
    min_norms = _concat(backend, [_get_min_grad_norms(x) for x in groups if _is_auto(x)], dtype)
    is_above_noise = xp.sum(_concat(backend, matrix_squares, dtype)) >= xp.sum(min_norms**2)
    is_decided = is_above_noise & (param_grad_dot != 0) & xp.isfinite(param_grad_dot)
    return _to_increment(backend, is_decided & is_growing, is_decided & ~is_growing), new


def _compute_gradient_stats(group: TensorGroup, communicator: Communicator) -> Array:
    """Return ⟨θ, g⟩ and ‖g‖² of each tensor, in the shape (2, tensor_count)."""
    backend = group.plan.backend
    with backend.use_device():
        stats = backend.compute_gradient_stats(group.tensors, group.grad_fractions.dtype)
        return communicator.sum_shards(group.plan, stats)


def _to_increment(backend: Backend, is_positive: Array, is_negative: Array) -> Array:
    """Return the counter's increment. If both flags are set, it is the negative one."""
    positive = POSITIVE_INCREMENT * backend.cast(is_positive, backend.xp.int32)
    return backend.xp.where(is_negative, NEGATIVE_INCREMENT, positive)


def _is_auto(group: TensorGroup) -> bool:
    return group.plan.options is not None and group.plan.options.is_auto


def _get_known_step(groups: Sequence[TensorGroup]) -> int | None:
    """Return the largest step count of a matrix with a gradient, if the host knows it."""
    steps = []
    for group in groups:
        if group.host_state is None:
            return None
        steps.append(max(map(group.host_state.step.__getitem__, group.plan.stepped_matrix_indices)))
    return max(steps)


def _get_steps(group: TensorGroup) -> Array:
    assert group.state is not None
    with group.plan.backend.use_device():
        return _zero_without_grad(group, group.state.step)


def _get_min_grad_norms(group: TensorGroup) -> Array:
    assert group.state is not None
    backend = group.plan.backend
    with backend.use_device():
        return _zero_without_grad(group, auto_tau.compute_min_grad_norm(backend, group.state))


def _zero_without_grad(group: TensorGroup, x: Array) -> Array:
    has_grad = group.plan.has_grad
    return x if has_grad is None else group.plan.backend.xp.where(has_grad, x, 0)


def _concat(backend: Backend, parts: Arrays, dtype: Any) -> Array:
    parts = [backend.cast(backend.to_device(part), dtype) for part in parts]
    return backend.xp.concat(parts) if len(parts) > 1 else parts[0]
