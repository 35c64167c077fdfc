"""When a matrix has a gap test, how long its result holds, and the counts of each branch.

`compute_step_controls` runs before a step's buckets and `update_matrix_state` after them, each once
for all matrices of a tensor group. auto_tau.py has what is particular to tau="auto".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from . import auto_tau, rule
from .arrays import Array, is_constant
from .backend import Backend
from .options import Options
from .state import NO_THRESHOLD, HostState, MatrixState, clamp_to_finite


class StepVariant(Enum):
    """What is known of a step before it runs, and so which work it can omit."""

    ORTHOGONALIZE = "every matrix is orthogonalized, with no gap test"
    FALLBACK = "every matrix takes a fallback step, with no gap test"
    REUSE_RESULT = "no gap test is due, so each matrix reuses its last result"
    TEST = "a gap test may be due"


class StepControls(NamedTuple):
    """All that a step knows before it sees the momenta. Each array has one entry per matrix."""

    scale: Array  # multiplies an orthogonalized update
    passed: Array | bool  # the last gap test's result
    max_fallback_norm: Array | None = None  # see `rule.select_branch`
    is_gap_test_due: Array | None = None  # None unless the variant is TEST
    tau: Array | None = None  # for a gap test under "auto". A numeric tau is read from the options.


class GapTestResult(NamedTuple):
    """The gap tests of one step, with one entry per matrix."""

    gap: Array  # NaN if the solver failed; otherwise it is ignored where no test was due
    passed: Array  # the last gap test's result where none was due


class MatrixStats(NamedTuple):
    """The statistics that a step computes, with one entry per matrix."""

    norm: Array  # of the direction
    gap_test: GapTestResult | None  # None unless the variant is TEST
    variance: Array | None  # NorMuon's, as it is after an orthogonalized step


def select_step_variant(
    options: Options,
    host_state: HostState | None,
    matrix_indices: Sequence[int],
    *,
    can_probe: bool,
) -> StepVariant:
    """Return the cheapest variant that is valid for these matrices.

    Args:
        host_state: None if Python cannot read the state.
        can_probe: Whether the step has the parameters. Without them, tau="auto" stays 0.
    """
    if is_constant(options.tau, math.inf):
        return StepVariant.FALLBACK
    if options.method == "svd":  # it needs the gap test's decomposition on every step
        return StepVariant.TEST
    if is_constant(options.tau, 0) or (not can_probe and is_constant(options.gap_test_interval, 0)):
        return StepVariant.ORTHOGONALIZE
    if host_state is None or is_gap_test_possible(options, host_state, matrix_indices):
        return StepVariant.TEST
    all_passed = all(map(host_state.passed.__getitem__, matrix_indices))
    return StepVariant.ORTHOGONALIZE if all_passed else StepVariant.REUSE_RESULT


def is_gap_test_possible(
    options: Options, host_state: HostState | None, matrix_indices: Sequence[int]
) -> bool:
    """Return False only if the host knows that no gap test is due for these matrices."""
    if host_state is None:
        return True
    interval = options.gap_test_interval
    if interval > 0 and any(host_state.step[i] % interval == 0 for i in matrix_indices):
        return True
    return options.is_auto and any(map(host_state.is_gap_test_pending.__getitem__, matrix_indices))


def compute_step_controls(
    backend: Backend,
    options: Options,
    state: MatrixState,
    variant: StepVariant,
    is_grad_nonzero: Array,
    scale: Array,
) -> StepControls:
    """Return the controls of one step.

    Args:
        scale: Each matrix's factor from `lr_scaling`.
    """
    xp = backend.xp
    if options.is_auto and not backend.is_statically_true(is_grad_nonzero):
        # An unused expert would drift on its stale momentum. So a matrix with a zero gradient is
        # scaled by 0, and `max_fallback_norm=0` makes it take that branch. It only decays.
        scale = scale * backend.cast(is_grad_nonzero, scale.dtype)
    if variant in (StepVariant.ORTHOGONALIZE, StepVariant.FALLBACK):
        return StepControls(scale, passed=variant is StepVariant.ORTHOGONALIZE)

    if options.is_auto:
        may_fall_back = is_grad_nonzero & _is_fallback_allowed(backend, options, state)
        threshold = xp.where(may_fall_back, auto_tau.get_norm_threshold(backend, state), 0.0)
        controls = StepControls(scale, state.passed, threshold)
    else:  # a tau that JAX traces may turn out to be 0 or inf, which need no gap test
        passed = (state.passed | (options.tau == 0)) & (options.tau != math.inf)
        controls = StepControls(scale, passed)
    if variant is StepVariant.REUSE_RESULT:
        return controls

    is_scheduled = _is_gap_test_scheduled(backend, options, state)
    if options.is_auto:
        is_due = is_grad_nonzero & (is_scheduled | state.is_gap_test_pending)
        return controls._replace(is_gap_test_due=is_due, tau=state.tau)
    is_due = is_scheduled & (options.tau != 0) & (options.tau != math.inf)
    return controls._replace(is_gap_test_due=is_due)


def update_matrix_state(
    backend: Backend,
    options: Options,
    state: MatrixState,
    controls: StepControls,
    stats: MatrixStats,
) -> MatrixState:
    """Return the state after a step."""
    xp, dtype = backend.xp, state.tau.dtype
    new = state._replace(step=state.step + 1, norm=clamp_to_finite(backend, stats.norm, dtype))
    if not options.is_auto:
        new = _store_numeric_tau(backend, options, new)

    is_counted = (stats.norm != 0) & (controls.scale != 0)  # an update of 0 is in neither count
    if isinstance(controls.passed, bool):
        field = "orthogonalized_count" if controls.passed else "fallback_count"
        new = new._replace(**{field: getattr(new, field) + backend.cast(is_counted, xp.int32)})
        if options.is_auto:  # it has passed already
            return new
        return new._replace(passed=xp.full_like(is_counted, controls.passed))

    new, tested = new._replace(passed=controls.passed), None
    if stats.gap_test is not None:
        is_solved = ~xp.isnan(stats.gap_test.gap)
        tested, is_counted = controls.is_gap_test_due & is_solved, is_counted & is_solved
        new = new._replace(
            passed=xp.where(tested, stats.gap_test.passed, controls.passed),
            gap=xp.where(tested, clamp_to_finite(backend, stats.gap_test.gap, dtype), new.gap),
            is_gap_test_pending=_is_gap_test_postponed(backend, options, state, controls),
        )
    branch = rule.select_branch(new.passed, stats.norm, controls.max_fallback_norm)
    new = new._replace(
        orthogonalized_count=new.orthogonalized_count + backend.cast(is_counted & branch, xp.int32),
        fallback_count=new.fallback_count + backend.cast(is_counted & ~branch, xp.int32),
    )
    if not options.is_auto:
        return new
    if tested is not None:  # after the counts, since it changes `passed` for the next step
        new = auto_tau.initialize_tau(backend, new, tested)
    return auto_tau.reset_inactive_matrices(backend, new)


def _is_gap_test_postponed(
    backend: Backend, options: Options, state: MatrixState, controls: StepControls
) -> Array:
    """Return whether a gap test stays pending, as under "auto" while the gradient is zero."""
    is_due: Array = controls.is_gap_test_due
    if not options.is_auto:
        return backend.xp.zeros_like(is_due)
    return (_is_gap_test_scheduled(backend, options, state) | state.is_gap_test_pending) & ~is_due


def _store_numeric_tau(backend: Backend, options: Options, state: MatrixState) -> MatrixState:
    """Store tau for the report, and reset the state of "auto", in case it is enabled later."""
    xp = backend.xp
    tau = clamp_to_finite(backend, xp.zeros_like(state.tau) + options.tau, state.tau.dtype)
    return state._replace(
        tau=tau,
        norm_threshold=xp.full_like(tau, NO_THRESHOLD),
        norm_growth_count=xp.zeros_like(state.norm_growth_count),
    )


def _is_gap_test_scheduled(backend: Backend, options: Options, state: MatrixState) -> Array:
    """Return whether `check_every` schedules a gap test now. An interval of 0 never does."""
    interval = backend.xp.zeros_like(state.step) + options.gap_test_interval
    return (interval > 0) & (state.step % backend.xp.where(interval > 0, interval, 1) == 0)


def _is_fallback_allowed(backend: Backend, options: Options, state: MatrixState) -> Array:
    """Return True on an evenly spaced fraction of the steps, `fallback_rate` at most."""
    max_fraction = options.fallback_rate
    step = backend.cast(state.step % 1000, state.tau.dtype)  # keeps float32 accurate
    return backend.xp.floor((step + 1) * max_fraction) > backend.xp.floor(step * max_fraction)
