"""The update of one bucket: the gap test if one is due, and then the branch that rule.py selects.

The *direction* is the momentum M, or with `nesterov` β·M + (1 − β)·g.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import extensions, rule
from .arrays import Array, Arrays, Scalar
from .backend import Backend, Normalized
from .gap_test import GapTestResult, MatrixStats, StepControls
from .linalg.newton_schulz import orthogonalize, orthogonalize_from_spectrum
from .linalg.spectrum import compute_min_gap, decompose
from .linalg.variants import NewtonSchulzVariant
from .options import Options
from .planning.views import Bucket

if TYPE_CHECKING:
    from .planning.plan import Plan


def compute_bucket_updates(
    backend: Backend,
    options: Options,
    bucket: Bucket,
    directions: Arrays,
    controls: StepControls,
    variance: Array | None,
    joint_test: GapTestResult | None,
    *,
    may_run_gap_test: bool,
    update_on_failure: float,
) -> tuple[Arrays, MatrixStats]:
    """Return the update for each view of the bucket, and its matrices' statistics.

    Args:
        directions: One per view.
        controls: For all matrices of the tensor group, as is NorMuon's `variance`.
        joint_test: This bucket's gap tests, if they were run with other buckets'.
        may_run_gap_test: False guarantees that no gap test is due, so that no solver is launched.
        update_on_failure: The value of every entry of an update whose eigensolver failed.
    """
    fields = controls._asdict() | {"variance": variance}
    entries = {
        name: backend.take(x, bucket.index_array)
        for name, x in fields.items()
        if x is not None and not isinstance(x, bool)
    }

    if joint_test is not None:
        entries |= {"joint_gap": joint_test.gap, "joint_passed": joint_test.passed}

    def compute_stack(stack: Array, entries: dict[str, Array]) -> tuple[Array, MatrixStats]:
        chunk_fields = fields | entries
        variance, chunk_test = chunk_fields.pop("variance"), None
        if joint_test is not None:
            chunk_test = GapTestResult(*map(chunk_fields.pop, ("joint_gap", "joint_passed")))
        controls = StepControls(**chunk_fields)
        update, stats = compute_stack_update(
            backend,
            options,
            bucket.ns_variant,
            stack,
            controls,
            variance,
            chunk_test,
            may_run_gap_test,
        )
        if stats.gap_test is not None:
            is_solved = ~backend.xp.isnan(stats.gap_test.gap)
            if not backend.is_statically_true(is_solved):
                update = backend.cast(update, stack.dtype)  # evaluates a deferred update
                update = backend.xp.where(is_solved[:, None, None], update, update_on_failure)
        return update, stats

    return backend.map_bucket(compute_stack, bucket, directions, entries)


def compute_stack_update(
    backend: Backend,
    options: Options,
    variant: NewtonSchulzVariant,
    direction: Array,
    controls: StepControls,
    variance: Array | None,
    joint_test: GapTestResult | None,
    may_run_gap_test: bool,
) -> tuple[Array, MatrixStats]:
    """Return the update of a stack. `controls` and `variance` have an entry for each matrix."""
    normalized = backend.normalize(direction, variant.dtype)
    passed, gap_test, precomputed = controls.passed, None, None
    if joint_test is not None:
        passed = backend.xp.where(controls.is_gap_test_due, joint_test.passed, passed)
        gap_test = GapTestResult(joint_test.gap, passed)
    elif controls.is_gap_test_due is not None:
        gap_test, precomputed = _run_gap_test_if_due(
            backend, options, variant, direction, normalized, controls, may_run_gap_test
        )
        passed = gap_test.passed

    def orthogonalize_stack() -> Array:
        nonlocal variance
        result = orthogonalize(backend, variant, normalized, precomputed)
        if variance is not None:
            result, variance = extensions.apply_normuon(
                backend,
                result,
                backend.cast(variance, direction.dtype),
                outputs_first=variant.outputs_first,
            )
        return result

    branch = rule.select_branch(passed, normalized.norm, controls.max_fallback_norm)
    update = rule.compute_update(backend, branch, controls.scale, direction, orthogonalize_stack)
    return update, MatrixStats(normalized.norm, gap_test, variance)


def _run_gap_test_if_due(
    backend: Backend,
    options: Options,
    variant: NewtonSchulzVariant,
    direction: Array,
    normalized: Normalized,
    controls: StepControls,
    may_run_gap_test: bool,
) -> tuple[GapTestResult, Array | None]:
    """Return the gap test results, and the orthogonalized stack if the solver provided it."""
    xp = backend.xp
    is_due: Array = controls.is_gap_test_due

    def skip_gap_test() -> tuple[GapTestResult, Array | None]:
        return GapTestResult(xp.zeros_like(normalized.norm), controls.passed), None

    def run_gap_test() -> tuple[GapTestResult, Array | None]:
        # If one matrix is due, the whole stack is measured. The others keep their last result.
        tau = controls.tau if options.is_auto else options.tau
        (gap, passed), precomputed = _run_gap_test(
            backend, options, variant, direction, normalized, tau
        )
        return GapTestResult(gap, xp.where(is_due, passed, controls.passed)), precomputed

    if options.runs_gap_test_every_step:
        return run_gap_test()
    return (
        backend.cond(~is_due, skip_gap_test, run_gap_test) if may_run_gap_test else skip_gap_test()
    )


def _run_gap_test(
    backend: Backend,
    options: Options,
    variant: NewtonSchulzVariant,
    direction: Array,
    normalized: Normalized,
    tau: Scalar,
) -> tuple[GapTestResult, Array | None]:
    norm = normalized.norm
    if not options.needs_solver:
        return GapTestResult(norm, rule.check_gap(norm, tau)), None

    # Where the device lacks float64, every argument is copied to the host.
    extra = normalized if variant.uses_eigenvectors else ()
    gap, passed, precomputed = backend.call_in_float64(
        _measure_gap, variant, direction, tau, *extra
    )
    if options.criterion == "norm":  # the solver ran for method="svd" alone, and may have failed
        gap = backend.xp.where(backend.xp.isnan(gap), gap, norm)
        return GapTestResult(gap, rule.check_gap(norm, tau)), precomputed
    return GapTestResult(gap, passed), precomputed


def _measure_gap(
    backend: Backend, variant: NewtonSchulzVariant, direction: Array, tau: Scalar, *normalized: Any
) -> tuple[Array, Array, Array | None]:
    spectrum = decompose(backend, direction, compute_vectors=variant.uses_eigenvectors)
    gap, precomputed = compute_min_gap(backend, spectrum), None
    if normalized:
        arguments = direction, Normalized(*normalized), spectrum
        precomputed = orthogonalize_from_spectrum(backend, variant, *arguments)
    return backend.cast(gap, direction.dtype), rule.check_gap(gap, tau), precomputed


def join_stats(backend: Backend, parts: Sequence[MatrixStats], order: Array | None) -> MatrixStats:
    """Return the statistics of all buckets, with one entry per matrix. See `Plan.bucket_order`."""

    def join(arrays: Arrays) -> Array:
        joined = backend.xp.concat(arrays) if len(arrays) > 1 else arrays[0]
        return joined if order is None else backend.take(joined, order)

    norms, gap_tests, variances = zip(*parts)
    gap_test = None if gap_tests[0] is None else GapTestResult(*map(join, zip(*gap_tests)))
    return MatrixStats(join(norms), gap_test, None if variances[0] is None else join(variances))


class StatsTable:
    """Like `join_stats`, but it copies each bucket's statistics immediately into a writable array.

    It starts as zeros, so the tables of ranks that own different matrices can be summed.
    """

    _NORM, _GAP, _PASSED, _VARIANCE = 0, 1, 2, slice(3, None)  # its columns

    def __init__(self, plan: Plan, controls: StepControls, variance: Array | None) -> None:
        self._backend = backend = plan.backend
        self._has_gap_tests = controls.is_gap_test_due is not None
        self._has_variance = variance is not None
        shape = plan.matrix_offsets[-1], 3 + (0 if variance is None else variance.shape[1])
        self.array = backend.xp.zeros(shape, dtype=plan.dtype, device=backend.device)

    def write(self, buckets: Sequence[Bucket], all_stats: Sequence[MatrixStats]) -> None:
        """Store these buckets' statistics."""
        for bucket, (norm, gap_test, variance) in zip(buckets, all_stats):
            columns = self._NORM, self._GAP, self._PASSED, self._VARIANCE
            for column, x in zip(columns, (norm, *(gap_test or (None, None)), variance)):
                if x is not None:
                    self.array[:, column][bucket.index_array] = self._backend.cast(x, norm.dtype)

    def read(self) -> MatrixStats:
        """Return the statistics of all matrices."""
        array, gap_test = self.array, None
        if self._has_gap_tests:
            gap_test = GapTestResult(array[:, self._GAP], array[:, self._PASSED] > 0)
        variance = array[:, self._VARIANCE] if self._has_variance else None
        return MatrixStats(array[:, self._NORM], gap_test, variance)
