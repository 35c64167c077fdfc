"""tau="auto": tau is 0, which is Muon, until the model has memorized its training data.

A *gap test* compares the smallest difference between a momentum's singular values with tau. A
*fallback* step is a momentum SGD step. It needs two conditions at once:

- *Norm growth*: only larger parameters lower the loss. probe.py checks that on every fifth step,
  and a saturating counter here accumulates the results. A *negative* probe finds no growth.
- A momentum is *below its norm threshold*, which slowly follows `tau_ratio` times its norm.

When a probe step first finds a matrix below its threshold, the next step has a gap test. That step
is still orthogonalized, but leaves the matrix with a tau that it fails. From then on it is *in
fallback* whenever it is below its threshold and has failed its last gap test. None of this is in
the paper. The option `fallback_rate` limits the fraction of steps that fall back.
"""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from .arrays import Array, Scalar, Scalars, broadcast_scalars, is_constant
from .backend import Backend
from .options import Options
from .state import NO_PARAMS, HostState, MatrixState, clamp_to_finite

if TYPE_CHECKING:
    from .planning.plan import Plan

PROBE_INTERVAL = 5  # odd, since full-batch training oscillates with a period of 2
GAP_TEST_INTERVAL = 7 * PROBE_INTERVAL  # for a matrix that is below its threshold
WARMUP_STEPS = 64  # a run's first gradients may be far larger than its later ones

MIN_GROWTH_COUNT = 6  # the counter's value at which norm growth is detected
MAX_GROWTH_COUNT = 12  # so that three negative probes end it, however long it has lasted

THRESHOLD_GROWTH_RATE = 0.01  # per step, so that a gradient spike does not raise it far
THRESHOLD_DECAY_RATE = 0.003  # per step, so that it follows a slow decline, and fallback ends
SLOW_THRESHOLD_DECAY_RATE = 0.0003  # see `_update_norm_threshold`
# A fallback update is as large as the momentum, so under a larger threshold a scaled-up loss would
# diverge.
MAX_NORM_THRESHOLD = 1.0

# Something other than memorization may have made the gradient small, such as a loss weight. So
# orthogonalization is retried: the threshold drops under the norm. If the data is memorized, those
# steps drive the norm under the new threshold immediately. If not, they continue.
RETRY_PROBE_COUNTS = (6, 30)  # the values of fallback_probe_count at which that happens
RETRY_THRESHOLD_RATIO = 0.5  # the new threshold over the norm
MIN_RETRY_NORM_RATIO = 1 / 30  # a norm under this fraction of its threshold may be rounding error

MIN_GRAD_NORM_RATIO = 0.1  # see `compute_min_grad_norm`

# Nothing makes up for the weight decay of a matrix in fallback, and a norm layer hides that from
# the loss. Orthogonalized updates would later be far too large for it, so its decay is suspended.
MAX_CUMULATIVE_DECAY = 0.25  # once it has left exp(−0.25) of the matrix, which is 78%


class ProbeResult(NamedTuple):
    """The result of probe.py for the whole model. Each field is a scalar array."""

    step: Array  # the steps taken so far; the result counts only if `is_probe_step(step)`
    increment: Array  # for each matrix's `norm_growth_count`


def is_probe_step(step: Scalar) -> Scalar:
    """Return whether the step that follows `step` earlier ones checks for norm growth."""
    return step % PROBE_INTERVAL == 0


def is_norm_growing(norm_growth_count: Scalar) -> Scalar:
    """Return whether the counter has detected norm growth."""
    return norm_growth_count >= MIN_GROWTH_COUNT


def get_norm_threshold(backend: Backend, state: MatrixState) -> Array:
    """Return the norm under which each matrix may take fallback steps: 0 without norm growth."""
    threshold = _clip(backend, state.norm_threshold, None, MAX_NORM_THRESHOLD)
    return backend.xp.where(_is_threshold_active(state), threshold, 0.0)


def compute_min_grad_norm(backend: Backend, state: MatrixState) -> Array:
    """Return, for each matrix, the gradient norm that a probe needs to be trusted.

    Once the data is memorized, the loss falls until float32 rounds it to 0, and the gradient is
    then noise. That point lies somewhere under the threshold. The two ratios are empirical. Early
    in a fallback, gradients down to a tenth of the threshold are trusted, so that a false positive
    soon ends. A fallback that has outlasted the retries is probably correct, so only a gradient
    over the threshold ends it.
    """
    threshold = get_norm_threshold(backend, state)
    return backend.xp.where(_is_past_retries(state), threshold, MIN_GRAD_NORM_RATIO * threshold)


def initialize_tau(backend: Backend, state: MatrixState, tested: Array) -> MatrixState:
    """Set tau at a matrix's first gap test below its threshold. This is where fallback begins.

    A gap is proportional to the momentum's norm, so tau is the gap that this momentum would have at
    the threshold. Its norm is smaller, so it fails, unless its gap is 0 or inf.
    """
    xp = backend.xp
    threshold = get_norm_threshold(backend, state)
    is_first = tested & (state.tau == 0) & (state.norm > 0) & (state.norm < threshold)
    scaled_gap = state.gap * (threshold / xp.where(is_first, state.norm, 1.0))
    tau = xp.where(is_first, clamp_to_finite(backend, scaled_gap, state.tau.dtype), state.tau)
    return state._replace(tau=tau, passed=xp.where(is_first, state.gap >= tau, state.passed))


def reset_inactive_matrices(backend: Backend, state: MatrixState) -> MatrixState:
    """Without norm growth, set tau to 0, which every matrix passes."""
    xp = backend.xp
    is_growing = is_norm_growing(state.norm_growth_count)
    return state._replace(
        tau=xp.where(is_growing, state.tau, 0.0),
        passed=state.passed | ~is_growing,
        fallback_probe_count=xp.where(is_growing, state.fallback_probe_count, 0),
        has_retried=state.has_retried & is_growing,
    )


def apply_probe_result(
    backend: Backend,
    options: Options,
    state: MatrixState,
    probe: ProbeResult,
    is_grad_nonzero: Array,
    decay: Scalars,
) -> MatrixState:
    """Return the state after a probe step, from one that has recorded the step itself.

    Args:
        decay: Each tensor's lr·weight_decay. The largest counts, so some may be suspended early.
    """
    xp = backend.xp
    is_below_threshold = state.norm < get_norm_threshold(backend, state)
    is_in_fallback = is_below_threshold & ~state.passed
    probe_count = state.fallback_probe_count + backend.cast(is_in_fallback, xp.int32)

    threshold = _update_norm_threshold(backend, options, state, is_grad_nonzero)
    first, second = RETRY_PROBE_COUNTS
    is_retry_due = is_in_fallback & ((probe_count == first) | (probe_count == second))
    retries = is_retry_due & (state.norm > MIN_RETRY_NORM_RATIO * threshold)

    # Fallback assumes that the data is memorized. One negative probe refutes that.
    is_refuted = xp.any(is_in_fallback & is_grad_nonzero) & (probe.increment < 0)
    growth_count = _clip(backend, state.norm_growth_count + probe.increment, 0, MAX_GROWTH_COUNT)

    needs_gap_test = is_below_threshold & ((state.tau == 0) | (probe.step % GAP_TEST_INTERVAL == 0))
    interval_decay = PROBE_INTERVAL * backend.stop_gradient(_get_max_scalar(backend, decay))
    new_state = state._replace(
        norm_threshold=xp.where(retries, RETRY_THRESHOLD_RATIO * state.norm, threshold),
        is_gap_test_pending=state.is_gap_test_pending | (needs_gap_test & is_grad_nonzero),
        norm_growth_count=xp.where(is_refuted, 0, growth_count),
        fallback_probe_count=probe_count,
        has_retried=state.has_retried | retries,
        cumulative_decay=accumulate_decay(backend, options, state, interval_decay, is_in_fallback),
    )
    return reset_inactive_matrices(backend, new_state)


def limit_rate_of_change(backend: Backend, value: Array, target: Array) -> Array:
    """Move a running value toward its target, as far as one probe interval allows.

    A `value` of 0 is unset, and becomes `target`. A `target` of 0 is missing, and is ignored.
    """
    xp = backend.xp
    lowest = value * math.exp(-THRESHOLD_DECAY_RATE * PROBE_INTERVAL)
    highest = value * math.exp(THRESHOLD_GROWTH_RATE * PROBE_INTERVAL)
    moved = xp.where(value > 0, xp.minimum(xp.maximum(target, lowest), highest), target)
    return xp.where(target > 0, moved, value)


def accumulate_decay(
    backend: Backend, options: Options, state: MatrixState, decay: Scalar, is_in_fallback: Array
) -> Array:
    """Return the cumulative decay: up by that of fallback steps, and down by that of the others.

    Orthogonalized steps decay too, but they push the matrix back toward its usual size. So under a
    `fallback_rate` of 0.5 or less, it never grows.

    Args:
        decay: lr·weight_decay, summed over one probe interval.
    """
    dtype = state.cumulative_decay.dtype
    fallback_fraction = backend.cast(is_in_fallback, dtype) * options.fallback_rate
    total = state.cumulative_decay + decay * (fallback_fraction - (1 - fallback_fraction))
    return _clip(backend, backend.cast(total, dtype), 0.0, MAX_CUMULATIVE_DECAY)


def suspend_decay(
    plan: Plan, state: MatrixState, host_state: HostState | None, decay: Scalars
) -> Scalars:
    """Return each tensor's decay, times the fraction of its matrices that are not suspended."""
    if not (plan.options and plan.options.is_auto) or is_constant(decay, 0):
        return decay
    backend, xp, spans = plan.backend, plan.backend.xp, pairwise(plan.matrix_offsets)
    if host_state is None:
        flags = backend.cast(state.cumulative_decay < MAX_CUMULATIVE_DECAY, plan.dtype)
        parts = [flags[a:b] if b - a == 1 else xp.mean(flags[a:b], keepdims=True) for a, b in spans]
        # If each tensor indexed the flags itself, XLA would compile a kernel for each.
        fractions = backend.unstack(flags if len(parts) == flags.shape[0] else xp.concat(parts))
    elif max(host_state.cumulative_decay) >= MAX_CUMULATIVE_DECAY:
        flags = [x < MAX_CUMULATIVE_DECAY for x in host_state.cumulative_decay]
        fractions = [fmean(flags[a:b]) for a, b in spans]
    else:
        return decay
    pairs = zip(broadcast_scalars(decay), fractions)
    return [x if is_constant(x, 0) or is_constant(factor, 1) else x * factor for x, factor in pairs]


def mark_missing_params(backend: Backend, state: MatrixState) -> MatrixState:
    """Record for the report that a step was not given the parameters, and so cannot probe."""
    counts = backend.xp.full_like(state.norm_growth_count, NO_PARAMS)
    return reset_inactive_matrices(backend, state._replace(norm_growth_count=counts))


def _get_max_scalar(backend: Backend, scalars: Scalars) -> Scalar:
    """Return the largest, or 0. A value that lies on a device stays there."""
    if not isinstance(scalars, list):
        return scalars
    largest = max((x for x in scalars if isinstance(x, float)), default=0.0)
    for x in {id(x): x for x in scalars if not isinstance(x, float)}.values():
        largest = backend.xp.where(x > largest, x, largest)
    return largest


def _update_norm_threshold(
    backend: Backend, options: Options, state: MatrixState, is_grad_nonzero: Array
) -> Array:
    """Move each threshold toward `tau_ratio` times the norm: rate-limited, with two exceptions."""
    xp = backend.xp
    target = xp.where(is_grad_nonzero, options.tau_ratio * state.norm, 0.0)
    threshold = limit_rate_of_change(backend, state.norm_threshold, target)

    # Without norm growth, a smaller norm does not indicate memorization, so drop immediately.
    drops_immediately = ~_is_threshold_active(state) & (target > 0) & (target < threshold)
    threshold = xp.where(drops_immediately, target, threshold)

    # After a retry and a long fallback, the threshold decays far more slowly. Otherwise it would
    # soon be under the gradient's rounding noise, and orthogonalized steps would spike the loss.
    is_memorized = state.has_retried & _is_past_retries(state)
    slowest = state.norm_threshold * math.exp(-SLOW_THRESHOLD_DECAY_RATE * PROBE_INTERVAL)
    return xp.where(is_memorized & (threshold < slowest), slowest, threshold)


def _is_threshold_active(state: MatrixState) -> Array:
    return is_norm_growing(state.norm_growth_count) & (state.step > WARMUP_STEPS)


def _is_past_retries(state: MatrixState) -> Array:
    return state.fallback_probe_count >= RETRY_PROBE_COUNTS[-1]


def _clip(backend: Backend, x: Array, low: float | None, high: float) -> Array:
    """Clip with `where`, since some libraries' `clip` is slow or does not accept integers."""
    x = backend.xp.where(x < high, x, high)
    return x if low is None else backend.xp.where(x < low, low, x)
