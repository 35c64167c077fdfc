"""Index arithmetic that maps between a full tensor and its shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

IndexRange: TypeAlias = tuple[int, int]  # start and stop, as indices into the full tensor
#: A rectangular part of a tensor: one index range per axis.
Block: TypeAlias = tuple[IndexRange, ...]
#: The indices of one shard: for each axis, the ranges that the shard stores consecutively.
ShardRanges: TypeAlias = tuple[tuple[IndexRange, ...], ...]


class ShardPlacement(NamedTuple):
    """The sharding of a tensor over one mesh axis, like torch's `Shard` and `_StridedShard`.

    Tensor axis `axis` is split into `split_factor` sections, and each section into `shard_count`
    chunks. Shard i consists of chunk i of every section.
    """

    axis: int
    shard_count: int
    split_factor: int = 1


def compute_shard_ranges(
    shape: Sequence[int], placements: Sequence[ShardPlacement], coordinates: Sequence[int]
) -> ShardRanges:
    """Return the index ranges of one shard of a tensor.

    Args:
        placements: Applied in order, each to the result of the previous one.
        coordinates: The shard's index under each placement.
    """
    shard: list[tuple[IndexRange, ...]] = [((0, dim_size),) for dim_size in shape]
    for placement, shard_index in zip(placements, coordinates):
        sections = (
            _select_chunk(shard[placement.axis], placement.split_factor, i)
            for i in range(placement.split_factor)
        )
        chunks = (
            _select_chunk(section, placement.shard_count, shard_index) for section in sections
        )
        shard[placement.axis] = tuple(index_range for chunk in chunks for index_range in chunk)
    return tuple(shard)


def _select_chunk(
    ranges: Sequence[IndexRange], chunk_count: int, chunk_index: int
) -> list[IndexRange]:
    """Return one chunk of `ranges`. As in `torch.chunk`, the last chunks may be short or empty."""
    size = -(-_count_indices(ranges) // chunk_count)
    low, high = chunk_index * size, (chunk_index + 1) * size  # relative to the current range
    chunk = []
    for start, stop in ranges:
        chunk.append((start + max(low, 0), min(start + high, stop)))
        low, high = low - (stop - start), high - (stop - start)
    return [(start, stop) for start, stop in chunk if start < stop]


def _count_indices(ranges: Sequence[IndexRange]) -> int:
    return sum(stop - start for start, stop in ranges)


def get_shard_shape(shard: ShardRanges) -> tuple[int, ...]:
    """Return the shape of the local array that stores `shard`."""
    return tuple(map(_count_indices, shard))


def get_block_shape(block: Block) -> tuple[int, ...]:
    """Return the size of `block` along each axis."""
    return tuple(stop - start for start, stop in block)


def convert_block_to_shard(block: Block) -> ShardRanges:
    """Return the ranges of a shard that consists of `block` alone."""
    return tuple((index_range,) for index_range in block)


def iterate_blocks(shard: ShardRanges, bounds: Block | None = None) -> Iterator[Block]:
    """Iterate over the blocks of `shard`, or over their non-empty intersections with `bounds`."""
    if bounds is None:
        return product(*shard)
    clipped = [
        [(max(a, low), min(b, high)) for a, b in ranges if max(a, low) < min(b, high)]
        for ranges, (low, high) in zip(shard, bounds)
    ]
    return product(*clipped)


def get_local_slices(shard: ShardRanges, block: Block) -> tuple[slice, ...]:
    """Return the slices that select `block` from the local array that stores `shard`."""
    slices = []
    for ranges, (start, stop) in zip(shard, block):
        offset = sum(min(b, start) - a for a, b in ranges if a < start)
        slices.append(slice(offset, offset + stop - start))
    return tuple(slices)
