"""Communication between the stages of a step, for a sharded or replicated tensor group.

A *tensor group* is the parameters of one device, dtype and rank mesh. A *bucket group* is those of
its matrices that are in memory at once, and a *block* is a rectangular part of a shard.

Each work item has one owner rank. The owner gathers the item's direction (the input of the
orthogonalization) from the shards of its replica, computes the update, and scatters it back. Each
shard's rank then broadcasts its part to the other replicas.

Items are processed one bucket group at a time. A group's communication overlaps the computation of
the adjacent groups, but never communication on another process group. The sequence of collectives
depends only on the plan, never on a tensor's values.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mimuon_core.arrays import Arrays
from mimuon_core.backend import Backend
from mimuon_core.bucket_update import StatsTable
from mimuon_core.gap_test import MatrixStats
from mimuon_core.linalg.variants import get_iteration_dtype
from mimuon_core.planning.buckets import make_buckets
from mimuon_core.planning.owners import WorkItem, assign_owners, group_work_items
from mimuon_core.planning.plan import Plan
from mimuon_core.planning.shards import (
    ShardRanges,
    convert_block_to_shard,
    get_local_slices,
    iterate_blocks,
)
from mimuon_core.planning.views import BucketGroup, Regions, make_matrix_views
from mimuon_core.routing.route import Route
from mimuon_core.step import Stages, compute_tensor_abs_max

from .all_to_all import (
    AllToAll,
    BlockRef,
    TransferLists,
    allocate_receive_buffer,
    pack_blocks,
    plan_gather,
    unpack_blocks,
)
from .rank_mesh import PendingWork, RankMesh
from .sharding import get_local_ranges, get_shard_placements

_MIN_BUCKET_GROUP_BYTES = 192 * 2**20


class BucketGroupPlan(NamedTuple):
    """This rank's plan for one bucket group, which all ranks process at the same time."""

    items: list[WorkItem]  # of all ranks
    gather_transfers: TransferLists
    local_blocks: dict[int, list[BlockRef]]  # stored on this rank, by their item's owner replica
    local_regions: dict[int, Regions]  # the slices of the local shards that hold those blocks
    owned_routes: dict[int, Route]  # by index in `items`
    owned_bucket_group: BucketGroup  # the buckets of the items that this rank owns


class ShardedGroup:
    """The `sharding` of a plan. A tensor group that uses AdamW needs only `sum_shards`."""

    def __init__(
        self, plan: Plan, rank_mesh: RankMesh, routes: Sequence[Route], params: Sequence[Tensor]
    ) -> None:
        self._plan, self._rank_mesh, self._routes = plan, rank_mesh, routes
        self._shards = list(map(get_local_ranges, params)) if plan.options else []
        self._group_plans = self._plan_bucket_groups(params) if plan.options else []

    def _plan_bucket_groups(self, params: Sequence[Tensor]) -> list[BucketGroupPlan]:
        rank_mesh, indices_with_grad = self._rank_mesh, set(self._plan.regions.indices)
        placements = [
            get_shard_placements(param) if i in indices_with_grad else None
            for i, param in enumerate(params)
        ]
        item_bytes = Backend.bucket_bytes  # small items balance well, and buckets merge them again
        items = assign_owners(
            self._routes,
            placements,
            len(rank_mesh.shard_ranks),
            rank_mesh.replica_count,
            item_bytes,
        )
        group_bytes = max(_MIN_BUCKET_GROUP_BYTES, self._plan.backend.bucket_bytes)
        return list(map(self._plan_bucket_group, group_work_items(items, group_bytes)))

    def _plan_bucket_group(self, items: list[WorkItem]) -> BucketGroupPlan:
        rank_mesh, plan = self._rank_mesh, self._plan
        assert plan.options is not None
        local_blocks, routes = defaultdict(list), {}
        for index, item in enumerate(items):
            for block in item.matrix_range.blocks_by_shard.get(rank_mesh.shard_index, ()):
                local_blocks[item.owner_replica].append(BlockRef(index, block))
            owner = item.owner_replica, item.owner_shard
            if owner == (rank_mesh.replica_index, rank_mesh.shard_index):
                routes[index] = item.matrix_range.route

        def locate_blocks(refs: list[BlockRef]) -> Regions:
            indices = [items[ref.item_index].tensor_index for ref in refs]
            slices = [get_local_slices(self._shards[i], ref.block) for i, ref in zip(indices, refs)]
            return Regions(indices, list(map(itemgetter, slices)))

        regions = {replica: locate_blocks(refs) for replica, refs in local_blocks.items()}
        matrix_indices = {index: items[index].matrix_indices for index in routes}
        buckets = make_buckets(plan.backend, plan.options, routes, matrix_indices, plan.dtype)
        bucket_group = BucketGroup(buckets, Regions([]), routes)
        return BucketGroupPlan(
            items, plan_gather(items, rank_mesh), dict(local_blocks), regions, routes, bucket_group
        )

    def sum_shards(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over the ranks of a replica."""
        rank_mesh = self._rank_mesh
        return (
            x
            if len(rank_mesh.shard_ranks) == 1
            else rank_mesh.collectives.reduce_sum(x / rank_mesh.replica_count)
        )

    def compute_abs_max(self, grads: Sequence[Tensor | None]) -> Tensor:
        """Return each matrix's largest gradient magnitude over all shards."""
        abs_max = torch.cat(
            list(map(self._compute_local_abs_max, self._routes, grads, self._shards))
        )
        # A MAX reduction may not propagate NaN, so NaN is replaced with inf.
        return self._rank_mesh.collectives.reduce_max(abs_max.nan_to_num(math.inf, math.inf))

    def _compute_local_abs_max(
        self, route: Route, grad: Tensor | None, shard: ShardRanges
    ) -> Tensor:
        backend, dtype = self._plan.backend, self._plan.dtype
        if grad is None or grad.numel() == 0:
            return torch.zeros(route.matrix_count, dtype=dtype, device=backend.device)
        if route.matrix_count == 1:
            return compute_tensor_abs_max(backend, grad, dtype)
        # Reduce the shard over the input axes, and copy the result into zeros of the full shape
        # with those axes set to 1. That tensor has the same matrix views as the parameter.
        in_axes = route.get_axes("in")
        local_max = torch.maximum(grad.amax(in_axes, True), -grad.amin(in_axes, True))
        if not (grad.is_cpu or grad.is_cuda):  # on other devices, amax may not propagate NaN
            local_max = local_max + 0 * compute_tensor_abs_max(backend, grad, dtype)
        shape = tuple(1 if axis in in_axes else size for axis, size in enumerate(route.shape))
        shard = tuple(((0, 1),) if axis in in_axes else ranges for axis, ranges in enumerate(shard))
        full_max = grad.new_zeros(shape, dtype=dtype)
        for block in iterate_blocks(shard):
            full_max[tuple(slice(*index_range) for index_range in block)] = local_max[
                get_local_slices(shard, block)
            ]
        views = make_matrix_views(0, replace(route, shape=shape))
        return torch.cat([view.to_stack(backend.xp, full_max).amax((1, 2)) for view in views])

    def run_stages(self, stages: Stages) -> MatrixStats:
        """Run the stages for every bucket group, and return the statistics of all matrices."""
        plan = self._plan
        table = StatsTable(plan, stages.controls, stages.group.variance)
        # The output of a half-precision Newton-Schulz iteration is sent in half precision. A
        # fallback update needs the working dtype.
        is_all_orthogonalized = stages.controls.passed is True
        dtype = get_iteration_dtype(plan.backend, stages.options, plan.dtype)
        is_half = is_all_orthogonalized and dtype.itemsize == 2
        like = table.array.new_empty(0, dtype=dtype if is_half else plan.dtype)

        # One group's computation overlaps the next group's gather and the previous one's scatter.
        gather = self._start_gather(self._group_plans[0], stages, table.array)
        pending_scatter: tuple[BucketGroupPlan, AllToAll] | None = None
        for group_plan, next_plan in zip(self._group_plans, [*self._group_plans[1:], None]):
            directions = _receive_directions(group_plan, gather, table.array)
            if next_plan:
                gather = self._start_gather(next_plan, stages, table.array)
            scatter = self._start_scatter(group_plan, stages, directions, table, like)
            if pending_scatter:
                self._apply_updates(*pending_scatter, stages, like)
            pending_scatter = group_plan, scatter
        self._apply_updates(group_plan, scatter, stages, like)

        self._rank_mesh.collectives.reduce_sum(table.array)  # each matrix has exactly one owner
        return table.read()

    def _start_gather(self, group_plan: BucketGroupPlan, stages: Stages, like: Tensor) -> AllToAll:
        """Update the momenta of this replica's items, and start sending the directions."""
        replica, directions = self._rank_mesh.replica_index, {}
        if replica in group_plan.local_blocks:
            arrays, _ = stages.update_momenta(group_plan.local_regions[replica])
            directions = dict(zip(group_plan.local_blocks[replica], arrays))
        return AllToAll(self._rank_mesh, group_plan.gather_transfers, directions, like)

    def _start_scatter(
        self,
        group_plan: BucketGroupPlan,
        stages: Stages,
        directions: list[Tensor],
        table: StatsTable,
        like: Tensor,
    ) -> AllToAll:
        """Compute the updates of the owned items, and start sending them. Clears `directions`."""
        joint_tests = stages.run_joint_gap_tests([group_plan.owned_bucket_group], [directions])
        updates, all_stats = stages.compute_updates(
            group_plan.owned_bucket_group, directions, joint_tests
        )
        directions.clear()
        table.write(group_plan.owned_bucket_group.buckets, all_stats)
        by_item = dict(zip(group_plan.owned_routes, updates))
        transfers = group_plan.gather_transfers.invert_direction()
        blocks = {
            ref: _select_block(group_plan, by_item, ref) for ref in transfers.list_sent_blocks()
        }
        return AllToAll(self._rank_mesh, transfers, blocks, like)

    def _apply_updates(
        self, group_plan: BucketGroupPlan, scatter: AllToAll, stages: Stages, like: Tensor
    ) -> None:
        # The owner also reads its update from the message, so replicas stay bitwise identical.
        for replica, updates in self._iterate_replica_updates(
            group_plan, dict(scatter.receive_blocks()), like
        ):
            if replica != self._rank_mesh.replica_index:
                stages.update_momenta(group_plan.local_regions[replica])
            stages.update_params(group_plan.local_regions[replica], updates)

    def _iterate_replica_updates(
        self, group_plan: BucketGroupPlan, received: dict[BlockRef, Tensor], like: Tensor
    ) -> Iterator[tuple[int, Arrays]]:
        """Yield each owner replica's index and updates, while the next broadcast is in flight."""
        rank_mesh = self._rank_mesh
        if rank_mesh.replica_count == 1:
            yield from (
                (0, [received[ref] for ref in refs]) for refs in group_plan.local_blocks.values()
            )
            return

        def start_broadcast(replica: int) -> tuple[int, Tensor, PendingWork]:
            refs = group_plan.local_blocks[replica]
            if replica == rank_mesh.replica_index:
                buffer = pack_blocks([received.pop(ref) for ref in refs], like)
            else:
                buffer = allocate_receive_buffer(refs, like)
            return replica, buffer, rank_mesh.broadcast(buffer, replica)

        broadcasts = map(start_broadcast, group_plan.local_blocks)
        next_broadcast = next(broadcasts, None)
        while next_broadcast:
            replica, buffer, work = next_broadcast
            next_broadcast = next(broadcasts, None)
            work.wait()
            yield replica, unpack_blocks(group_plan.local_blocks[replica], buffer)


def _receive_directions(
    group_plan: BucketGroupPlan, gather: AllToAll, like: Tensor
) -> list[Tensor]:
    """Return the unsharded direction of each work item that this rank owns."""
    by_item = {
        index: like.new_empty(route.shape) for index, route in group_plan.owned_routes.items()
    }
    for ref, block in gather.receive_blocks():
        _select_block(group_plan, by_item, ref).copy_(block)
    return list(by_item.values())


def _select_block(group_plan: BucketGroupPlan, by_item: dict[int, Tensor], ref: BlockRef) -> Any:
    """Return a view of block `ref` in the unsharded tensor of its work item."""
    bounds = group_plan.items[ref.item_index].matrix_range.bounds
    return by_item[ref.item_index][get_local_slices(convert_block_to_shard(bounds), ref.block)]
