"""The gap tests of several buckets in one eigensolver call.

A GPU's solver takes little longer for many matrices than for a few. Matrices of different shapes
have Gram matrices of one shape if their `min_dim` is equal, so their buckets can share a call.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from . import rule
from .arrays import Array, Arrays, Scalar
from .backend import Backend
from .gap_test import GapTestResult, StepControls, is_gap_test_possible
from .linalg.spectrum import compute_gram, compute_min_gap, decompose_gram
from .options import Options
from .planning.buckets import group_buckets_for_solver
from .planning.plan import Plan
from .planning.views import Bucket, BucketGroup
from .state import HostState


def run_gap_tests(
    plan: Plan,
    host_state: HostState | None,
    controls: StepControls,
    bucket_groups: Sequence[BucketGroup],
    all_directions: Sequence[Arrays],
) -> dict[int, GapTestResult]:
    """Test the buckets that can share a solver call. May synchronize.

    Returns:
        Those buckets' gap tests, by the index of each bucket's first matrix.
    """
    backend, options, results = plan.backend, plan.options, dict[int, GapTestResult]()
    assert options is not None
    pairs = [
        (bucket, arrays)
        for group, directions in zip(bucket_groups, all_directions)
        for bucket, arrays in zip(group.buckets, group.split_directions(backend.xp, directions))
        if is_gap_test_possible(options, host_state, bucket.matrix_indices)
    ]
    for part in group_buckets_for_solver(backend, options, [bucket for bucket, _ in pairs]):
        if len(part) > 1:
            buckets, arrays = zip(*(pairs[index] for index in part))
            tests = _test_buckets(backend, options, buckets, arrays, controls, plan.dtype)
            results.update(zip((bucket.matrix_indices[0] for bucket in buckets), tests))
    return results


def _test_buckets(
    backend: Backend,
    options: Options,
    buckets: Sequence[Bucket],
    all_directions: Sequence[Arrays],
    controls: StepControls,
    dtype: Any,
) -> list[GapTestResult]:
    """Return each bucket's gap tests, with the gaps in `dtype`.

    If one matrix is due, all are measured. The results are undefined if none is.
    """
    xp = backend.xp
    indices = xp.concat([bucket.index_array for bucket in buckets])
    is_due = backend.take(controls.is_gap_test_due, indices)
    tau = backend.take(controls.tau, indices) if options.is_auto else options.tau

    def skip_test() -> tuple[Array, Array]:
        return xp.zeros_like(is_due, dtype=dtype), is_due

    def run_test() -> tuple[Array, Array]:
        return backend.call_in_float64(_measure_gaps, buckets, tau, dtype, *all_directions)

    if options.runs_gap_test_every_step:
        gap, passed = run_test()
    else:
        gap, passed = backend.cond(~is_due, skip_test, run_test)
    offsets = accumulate((len(bucket.matrix_indices) for bucket in buckets), initial=0)
    return [GapTestResult(gap[start:stop], passed[start:stop]) for start, stop in pairwise(offsets)]


def _measure_gaps(
    backend: Backend, buckets: Sequence[Bucket], tau: Scalar, dtype: Any, *all_directions: Arrays
) -> tuple[Array, Array]:
    def compute_stack_gram(stack: Array, _: Any) -> tuple[Array, tuple[Array, Array]]:
        return stack, compute_gram(backend, stack)

    parts = (
        backend.map_bucket(compute_stack_gram, bucket, directions, {})[1]
        for bucket, directions in zip(buckets, all_directions)
    )
    gram, norm = map(backend.xp.concat, zip(*parts))
    gap = compute_min_gap(backend, decompose_gram(backend, gram, norm, compute_vectors=False))
    return backend.cast(gap, dtype), rule.check_gap(gap, tau)
