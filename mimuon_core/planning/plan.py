"""The plan of a tensor group: all that a step needs which does not depend on any array's values.

A *tensor group* is the tensors of one device and dtype that get AdamW, or that are matrices with
the same `PLAN_OPTIONS`. Its matrices are numbered tensor by tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..arrays import Array
from ..backend import Backend
from ..options import Options
from ..routing.route import Route
from .views import Bucket, BucketGroup, MatrixView, Regions


class Plan(NamedTuple):
    """A tensor group's static plan. It is valid while the same tensors have gradients."""

    backend: Backend
    options: Options | None  # None for AdamW. A step is given lr, momentum and decay separately.
    dtype: Any  # the working dtype
    regions: Regions  # the whole tensors that have a gradient

    # The gradient check reads these tensors whole, and these views matrix by matrix.
    checked_indices: Sequence[int]
    checked_views: Sequence[MatrixView] = ()
    check_order: Array | None = None  # each matrix's index in its result; None if they are in order

    # Only matrices have the rest.
    matrix_offsets: Sequence[int] = ()
    stepped_matrix_indices: Sequence[int] = ()  # the matrices that have a gradient
    has_grad: Array | None = None  # a flag per matrix; None if all are set
    scales: Array | None = None  # each matrix's factor from `lr_scaling`
    bucket_groups: Sequence[BucketGroup] = ()
    bucket_order: Array | None = None  # like `check_order`, among the buckets' matrices

    #: If other ranks share the group, the communicator's description of the sharding.
    sharding: Any = None


def make_adamw_plan(backend: Backend, dtype: Any, grads: Sequence[Array | None]) -> Plan:
    """Return the plan of AdamW's tensors. Of `grads`, only presence and shapes are read."""
    grads_by_index = {index: grad for index, grad in enumerate(grads) if grad is not None}
    nonempty = [index for index, grad in grads_by_index.items() if 0 not in grad.shape]
    return Plan(backend, None, dtype, Regions(list(grads_by_index)), nonempty)


def make_matrix_plan(
    backend: Backend,
    options: Options,
    routes: Sequence[Route],
    dtype: Any,
    has_grad: Sequence[bool],
    buckets: Sequence[Bucket],
    scales: Array,
) -> Plan:
    """Return the plan of a group of matrices, from the buckets of those that have a gradient."""
    xp, offsets = backend.xp, get_matrix_offsets(routes)
    regions = Regions([index for index, flag in enumerate(has_grad) if flag])
    flags = [flag for flag, (a, b) in zip(has_grad, pairwise(offsets)) for _ in range(a, b)]

    single_indices = [i for i in regions.indices if offsets[i + 1] - offsets[i] == 1]
    is_single = set(single_indices).__contains__
    views = [view for x in buckets for view in x.views if not is_single(view.tensor_index)]
    checked = [offsets[index] for index in single_indices]
    checked += [offsets[v.tensor_index] + v.start + i for v in views for i in range(v.count)]

    if backend.accepts_views:
        groups = [BucketGroup([bucket], _get_regions(xp, bucket.views), None) for bucket in buckets]
    else:
        groups = [BucketGroup(buckets, regions, {i: routes[i] for i in regions.indices})]
    in_bucket_order = [index for bucket in buckets for index in bucket.matrix_indices]
    return Plan(
        backend=backend,
        options=options,
        dtype=dtype,
        regions=regions,
        checked_indices=single_indices,
        checked_views=views,
        check_order=invert_permutation(backend, checked, len(flags)),
        matrix_offsets=offsets,
        stepped_matrix_indices=[index for index, flag in enumerate(flags) if flag],
        has_grad=None if all(flags) else backend.make_constant(flags, xp.bool),
        scales=scales,
        bucket_groups=groups,
        bucket_order=invert_permutation(backend, in_bucket_order, len(flags)),
    )


def _get_regions(xp: Any, views: Sequence[MatrixView]) -> Regions:
    are_whole = all(view.is_whole for view in views)
    selectors = None if are_whole else [partial(view.apply, xp) for view in views]
    return Regions([view.tensor_index for view in views], selectors, views)


def invert_permutation(backend: Backend, indices: Sequence[int], length: int) -> Array | None:
    """Return where each of range(length) is in `indices`, or 0 if absent. None is the identity."""
    if list(indices) == list(range(length)):
        return None
    inverse = [0] * length
    for offset, index in enumerate(indices):
        inverse[index] = offset
    return backend.make_constant(inverse, backend.xp.int32)


def get_matrix_offsets(routes: Sequence[Route]) -> list[int]:
    """Return the index of each tensor's first matrix, and last the number of matrices."""
    return list(accumulate((route.matrix_count for route in routes), initial=0))


def get_matrix_indices(routes: Sequence[Route]) -> list[range]:
    """Return the indices of each tensor's matrices."""
    return [range(start, stop) for start, stop in pairwise(get_matrix_offsets(routes))]


def make_scales(backend: Backend, options: Options, routes: Sequence[Route], dtype: Any) -> Array:
    """Return the factor of each matrix's orthogonalized update."""
    shapes = (shape for route in routes for shape in route.matrix_shapes)
    return backend.make_constant([get_scale(options, shape) for shape in shapes], dtype)


def get_scale(options: Options, shape: tuple[int, int]) -> float:
    """Return `lr_scaling`'s factor for a matrix of shape (outputs, inputs)."""
    outputs, inputs = shape
    match options.lr_scaling:
        case "original":
            return math.sqrt(max(1, outputs / inputs))
        case "spectral":
            return math.sqrt(outputs / inputs)
        case "match_rms_adamw":
            return 0.2 * math.sqrt(max(outputs, inputs))
    return 1.0
