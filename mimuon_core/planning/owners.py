"""Assigns each matrix to the owner rank that computes its update. No communication happens here.

A *replica* is a set of ranks that store one copy of each tensor, one shard per rank. All replicas
are sharded identically, so a rank is identified by its replica index and its shard index.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

from ..routing.route import Route
from .cost import balance_load, estimate_step_flops, estimate_workspace_bytes
from .plan import get_matrix_offsets
from .shards import Block, ShardPlacement, compute_shard_ranges, get_block_shape, iterate_blocks


class MatrixRange(NamedTuple):
    """A slice of a tensor that contains only complete matrices.

    Tensors with the same shape and sharding reuse the same instances.
    """

    bounds: Block  # within the full tensor
    route: Route  # of the slice, treated as a separate tensor
    indices_in_tensor: list[int]  # of its matrices
    blocks_by_shard: dict[int, list[Block]]  # its non-empty intersections, by shard index
    flops: int
    workspace_bytes: int


class WorkItem(NamedTuple):
    """A matrix range of one tensor, and the rank that runs its gap test and orthogonalization."""

    tensor_index: int
    matrix_range: MatrixRange
    matrix_offset: int  # of the tensor's first matrix, among the matrices of all routes
    owner_replica: int  # the owner rank's replica index
    owner_shard: int  # the owner rank's shard index

    @property
    def matrix_indices(self) -> list[int]:
        """The indices of this item's matrices, among the matrices of all routes."""
        return [self.matrix_offset + index for index in self.matrix_range.indices_in_tensor]


def assign_owners(
    routes: Sequence[Route],
    all_placements: Sequence[tuple[ShardPlacement, ...] | None],
    shard_count: int,
    replica_count: int,
    bucket_bytes: int,
) -> list[WorkItem]:
    """Split the tensors into work items, and balance their FLOPs over the ranks.

    A matrix range that is contained in one shard is assigned to a rank that stores that shard, in
    any replica.

    Args:
        all_placements: The placements of each tensor, or None to omit that tensor.
    """
    range_cache: dict[object, list[MatrixRange]] = {}
    unassigned = []
    for tensor_index, (route, placements) in enumerate(zip(routes, all_placements)):
        if placements is not None:
            key = route.shape, route.layout, route.split, route.repeat, placements
            if key not in range_cache:
                range_cache[key] = _split_into_matrix_ranges(route, placements, bucket_bytes)
            unassigned += [(tensor_index, matrix_range) for matrix_range in range_cache[key]]

    def get_candidate_ranks(matrix_range: MatrixRange) -> range:
        if len(matrix_range.blocks_by_shard) > 1:
            return range(shard_count * replica_count)
        (shard_index,) = matrix_range.blocks_by_shard
        return range(shard_index, shard_count * replica_count, shard_count)

    costs = [matrix_range.flops for _, matrix_range in unassigned]
    candidates = [get_candidate_ranks(matrix_range) for _, matrix_range in unassigned]
    owners, _ = balance_load(costs, shard_count * replica_count, candidates)
    offsets = get_matrix_offsets(routes)
    return [
        WorkItem(tensor_index, matrix_range, offsets[tensor_index], *divmod(owner, shard_count))
        for (tensor_index, matrix_range), owner in zip(unassigned, owners)
    ]


def group_work_items(items: Sequence[WorkItem], max_bytes: int) -> list[list[WorkItem]]:
    """Partition `items` into bucket groups, which the ranks process one after another.

    In each group, an owner rank needs at most `max_bytes` of workspace, or has a single item.
    """
    groups: dict[int, list[WorkItem]] = defaultdict(list)
    # For each owner rank: the index of its current group, and the bytes that it uses there.
    progress: dict[tuple[int, int], tuple[int, int]] = {}
    for item in sorted(items, key=lambda item: -item.matrix_range.flops):
        item_bytes = item.matrix_range.workspace_bytes
        group_index, used_bytes = progress.get((item.owner_replica, item.owner_shard), (0, 0))
        if used_bytes and used_bytes + item_bytes > max_bytes:
            group_index, used_bytes = group_index + 1, 0
        progress[item.owner_replica, item.owner_shard] = group_index, used_bytes + item_bytes
        groups[group_index].append(item)
    return [groups[group_index] for group_index in sorted(groups)]


def _split_into_matrix_ranges(
    route: Route, placements: Sequence[ShardPlacement], bucket_bytes: int
) -> list[MatrixRange]:
    """Split a tensor along its first stack axis, at shard boundaries and at `bucket_bytes`."""
    all_coordinates = product(*(range(placement.shard_count) for placement in placements))
    shards = [
        compute_shard_ranges(route.shape, placements, coordinates)
        for coordinates in all_coordinates
    ]
    full_bounds = tuple((0, dim_size) for dim_size in route.shape)
    stack_size = route.get_size("stack")
    flops_per_entry, bytes_per_entry = (
        sum(map(estimate_step_flops, route.parts)),
        sum(map(estimate_workspace_bytes, route.parts)),
    )

    def make_matrix_range(bounds: Block, stack_indices: range) -> MatrixRange:
        blocks_by_shard = {i: list(iterate_blocks(shard, bounds)) for i, shard in enumerate(shards)}
        return MatrixRange(
            bounds,
            replace(route, shape=get_block_shape(bounds)),
            indices_in_tensor=[
                part * stack_size + i for part in range(len(route.parts)) for i in stack_indices
            ],
            blocks_by_shard={i: blocks for i, blocks in blocks_by_shard.items() if blocks},
            flops=len(stack_indices) * flops_per_entry,
            workspace_bytes=len(stack_indices) * bytes_per_entry,
        )

    if not route.get_axes("stack"):
        return [make_matrix_range(full_bounds, range(1))]
    axis = route.get_axes("stack")[0]
    entries_per_slice = stack_size // route.shape[axis]
    stride = max(1, bucket_bytes // (entries_per_slice * bytes_per_entry))
    boundaries = {index for shard in shards for index_range in shard[axis] for index in index_range}
    matrix_ranges = []
    for low, high in pairwise(sorted(boundaries)):
        for start in range(low, high, stride):
            stop = min(start + stride, high)
            bounds = (*full_bounds[:axis], (start, stop), *full_bounds[axis + 1 :])
            stack_indices = range(start * entries_per_slice, stop * entries_per_slice)
            matrix_ranges.append(make_matrix_range(bounds, stack_indices))
    return matrix_ranges
