"""Packs small arrays into one, so that elementwise operations need few kernel launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from mimuon_core.arrays import Array, Arrays


def group_small_arrays(
    arrays: Arrays, max_size: int, max_total: int, *, by_shape: bool = False
) -> list[list[int]]:
    """Partition the indices of `arrays` into groups that can be packed together.

    Args:
        max_size: An array with more elements, or with none, forms a group by itself.
        max_total: The maximum number of elements in a group of several arrays.
        by_shape: Whether the arrays of a group must have one shape.
    """
    # Replace shapes by ids: thousands of live shape tuples would trigger garbage collection.
    id_by_shape: dict[tuple[int, ...], int] = {}
    shape_ids = tuple([id_by_shape.setdefault(x.shape, len(id_by_shape)) for x in arrays])
    return _group_shapes(tuple(id_by_shape), shape_ids, max_size, max_total, by_shape)


@lru_cache(maxsize=64)
def _group_shapes(
    shapes: tuple[tuple[int, ...], ...],
    shape_ids: tuple[int, ...],
    max_size: int,
    max_total: int,
    by_shape: bool,
) -> list[list[int]]:
    groups: list[list[int]] = []
    open_groups: dict[int, tuple[list[int], int]] = {}  # (indices, element count) by key
    for index, shape_id in enumerate(shape_ids):
        size, key = math.prod(shapes[shape_id]), shape_id if by_shape else 0
        if size > max_size or size == 0:
            groups.append([index])
            continue
        group, total = open_groups.get(key, ([], 0))
        if not group or total + size > max_total:
            group, total = [], 0
            groups.append(group)
        group.append(index)
        open_groups[key] = group, total + size
    return groups


def iterate_chunks(max_size: int, max_total: int, *lists: Arrays) -> Iterator[tuple[Any, ...]]:
    """Yield chunks of about `max_total` elements from lists of arrays with matching shapes.

    Each chunk is (indices, arrays of the first list, arrays of the second, ...). Arrays of up to
    `max_size` elements share chunks, and large ones are sliced along their first axis.
    """
    for indices in group_small_arrays(lists[0], max_size, max_total):
        shape = lists[0][indices[0]].shape
        if math.prod(shape) <= max_total:
            yield indices, *([arrays[i] for i in indices] for arrays in lists)
            continue
        row_count = max(1, max_total * shape[0] // math.prod(shape))
        for start in range(0, shape[0], row_count):
            yield indices, *([x[indices[0]][start : start + row_count]] for x in lists)


def pack(xp: Any, arrays: Arrays) -> Array:
    """Return all elements of `arrays` in one array: a view for a single array, otherwise a copy."""
    if len(arrays) == 1:
        return arrays[0][None]
    if _has_uniform_shape(arrays):
        return xp.stack(arrays)
    return xp.concat([x.reshape(-1) for x in arrays])


def unpack(packed: Array, like: Arrays, unstack: Callable[[Array], Arrays]) -> Arrays:
    """Invert `pack`: return views of `packed` with the shapes of `like`."""
    if len(like) == 1:
        return [packed.reshape(like[0].shape)]
    if _has_uniform_shape(like):
        return unstack(packed)
    bounds = pairwise(accumulate((math.prod(x.shape) for x in like), initial=0))
    return [packed[start:stop].reshape(x.shape) for (start, stop), x in zip(bounds, like)]


def _has_uniform_shape(arrays: Arrays) -> bool:
    shape = arrays[0].shape
    return len(shape) > 0 and all(x.shape == shape for x in arrays)
