"""Which matrices are stacked into one bucket, and each bucket's Newton-Schulz variant."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..backend import Backend
from ..linalg.variants import choose_variant
from ..options import Options
from ..routing.route import Route
from .cost import balance_load, count_matrices_per_bucket, estimate_step_flops
from .views import Bucket, MatrixView, make_matrix_views

_MAX_PADDED_COUNT = 16  # each padded view is copied by itself


class _BucketKey(NamedTuple):
    shape: tuple[int, int]
    outputs_first: bool
    sharding_key: Hashable
    unique_key: Hashable  # None, unless the view must have a bucket to itself


def make_buckets(
    backend: Backend,
    options: Options,
    routes: Mapping[int, Route],
    matrix_indices: Mapping[int, Sequence[int]] | Sequence[Sequence[int]],
    dtype: Any,
    sharding_keys: Sequence[Hashable] | None = None,
) -> list[Bucket]:
    """Return buckets that cover these tensors' matrices.

    Args:
        routes: By tensor index, as are `matrix_indices` and `sharding_keys`.
        matrix_indices: The index of each matrix among all of the tensor group.
        dtype: The working dtype.
        sharding_keys: If given, tensors with different keys are not stacked together.
    """
    views_by_key = _group_views(backend, options, routes, sharding_keys)
    if not options.normuon:  # it needs to know which axis has the outputs
        _join_small_buckets(views_by_key, backend.padding_cost)
    joined_sharding_keys = _join_equal_stacks(views_by_key) if backend.joins_stacks else {}

    buckets = []
    workspace: dict[Any, Any] = {}
    for key, all_views in views_by_key.items():
        variant = choose_variant(backend, options, key.shape, dtype)
        variant = variant._replace(outputs_first=key.outputs_first)
        chunk_size = count_matrices_per_bucket(key.shape, backend.bucket_bytes)
        for views in _split_evenly(all_views, None if backend.loops_over_chunks else chunk_size):
            indices = [
                index
                for view in views
                for index in matrix_indices[view.tensor_index][view.start : view.start + view.count]
            ]
            index_array = backend.make_constant(indices, backend.xp.int32)
            bucket_keys = joined_sharding_keys.get(key, [key.sharding_key])
            buckets.append(
                Bucket(views, indices, index_array, variant, chunk_size, bucket_keys, workspace, {})
            )
    return buckets


def filter_buckets(
    backend: Backend, buckets: Sequence[Bucket], has_grad: Sequence[bool]
) -> list[Bucket]:
    """Drop the tensors without a gradient. With experts, that set changes too often to replan."""
    results = []
    for bucket in buckets:
        views = tuple(view for view in bucket.views if has_grad[view.tensor_index])
        if len(views) == len(bucket.views):
            results.append(bucket)
        elif views:
            flags = (has_grad[v.tensor_index] for v in bucket.views for _ in range(v.count))
            indices = [index for index, flag in zip(bucket.matrix_indices, flags) if flag]
            array = backend.make_constant(indices, backend.xp.int32)
            results.append(bucket._replace(views=views, matrix_indices=indices, index_array=array))
    return results


def group_buckets_for_solver(
    backend: Backend, options: Options, buckets: Sequence[Bucket]
) -> list[list[int]]:
    """Return a partition of the buckets' indices. Each part's gap tests share one solver call."""
    has_copied_directions = options.nesterov or options.momentum_dtype is not None
    parts = []
    sizes_by_dim: dict[int, dict[int, int]] = defaultdict(dict)
    for index, bucket in enumerate(buckets):
        m, n = sorted(bucket.views[0].shape)
        # The solver copies the float64 Gram matrix, and the direction must outlive the call.
        size = len(bucket.matrix_indices) * (16 * m * m + 4 * m * n * has_copied_directions)
        if size > backend.solver_bytes or bucket.ns_variant.uses_eigenvectors:
            parts.append([index])
        else:
            sizes_by_dim[m][index] = size
    for sizes in sizes_by_dim.values():
        for part_count in range(
            math.ceil(sum(sizes.values()) / backend.solver_bytes), len(sizes) + 1
        ):
            owners, loads = balance_load(list(sizes.values()), part_count)
            if max(loads) <= backend.solver_bytes:
                break
        parts += [[i for i, x in zip(sizes, owners) if x == part] for part in range(part_count)]
    return parts


def get_view_bytes(backend: Backend) -> int | None:
    """Return the size limit of a view. In a compiled step, slices would move between devices."""
    return None if backend.loops_over_chunks else backend.bucket_bytes


def _group_views(
    backend: Backend,
    options: Options,
    routes: Mapping[int, Route],
    sharding_keys: Sequence[Hashable] | None,
) -> dict[_BucketKey, list[MatrixView]]:
    views_by_key = defaultdict(list)
    for index, route in routes.items():
        for view in make_matrix_views(index, route, get_view_bytes(backend)):
            is_separate = backend.loops_over_chunks and view.count > 1  # it may be sharded
            key = _BucketKey(
                shape=view.shape,
                outputs_first=view.outputs_first if options.normuon else True,
                sharding_key=sharding_keys[index] if sharding_keys else None,
                unique_key=(index, view.part_index) if is_separate else None,
            )
            views_by_key[key].append(view)
    return views_by_key


def _join_small_buckets(views_by_key: dict[_BucketKey, list[MatrixView]], max_flops: float) -> None:
    """Pad small buckets into a larger one with the same `min(shape)`, within `max_flops`.

    A small bucket's time is all overhead, and padding the larger dimension with zeros changes no
    singular value.
    """
    open_keys: dict[Hashable, _BucketKey] = {}  # per min(shape), the bucket that accepts more views
    for key in sorted(views_by_key, key=lambda key: -max(key.shape)):
        group = min(key.shape), key.sharding_key, key.unique_key
        if (larger_key := open_keys.get(group)) is not None:
            count = sum(view.count for view in views_by_key[larger_key] + views_by_key[key])
            if (
                count <= _MAX_PADDED_COUNT
                and count * estimate_step_flops(larger_key.shape) <= max_flops
            ):
                views_by_key[larger_key] += views_by_key.pop(key)
                continue
        open_keys[group] = key


def _join_equal_stacks(
    views_by_key: dict[_BucketKey, list[MatrixView]],
) -> dict[_BucketKey, list[Hashable]]:
    """Join buckets that differ only in sharding key or tensor, and return each one's keys."""
    first_keys: dict[Hashable, _BucketKey] = {}
    sharding_keys = defaultdict(list)
    for key, views in list(views_by_key.items()):
        group = key.shape, key.outputs_first, len(views), views[0].count
        first_key = first_keys.setdefault(group, key)
        sharding_keys[first_key].append(key.sharding_key)
        if first_key != key:
            views_by_key[first_key] += views_by_key.pop(key)
    return sharding_keys


def _split_evenly(
    views: list[MatrixView], max_count: int | None
) -> Iterator[tuple[MatrixView, ...]]:
    """Yield the views in chunks of about equal numbers of matrices, and of `max_count` at most."""
    total = sum(view.count for view in views)
    limit = math.ceil(total / math.ceil(total / (max_count or total)))
    chunk: list[MatrixView] = []
    count = 0
    for view in views:
        if chunk and count + view.count > limit:
            yield tuple(chunk)
            chunk, count = [], 0
        chunk.append(view)
        count += view.count
    yield tuple(chunk)
