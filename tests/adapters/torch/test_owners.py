"""Owner assignment for many ranks, and the resulting communication and workspace per rank."""

import math

import pytest
import torch
from torch.distributed.tensor.placement_types import _StridedShard

from benchmarks import cluster, workloads
from mimuon_core.planning.owners import assign_owners, group_work_items
from mimuon_core.planning.shards import ShardPlacement, compute_shard_ranges

from ...core.test_plan import make_matrix_route


@pytest.mark.parametrize(("replica_count", "shard_count"), [(1, 8), (8, 1), (2, 4)])
def test_owner_assignment_is_balanced_and_covers_each_matrix_once(replica_count, shard_count):
    routes = [
        make_matrix_route(4096, 4096),
        make_matrix_route(1024, 4096),
        make_matrix_route(14336, 4096),
    ] * 32
    items = assign_owners(
        routes, [(ShardPlacement(0, shard_count),)] * 96, shard_count, replica_count, 2**24
    )
    loads = [0] * 8
    for item in items:
        loads[item.owner_replica * shard_count + item.owner_shard] += item.matrix_range.flops
    assert max(loads) <= 1.1 * sum(loads) / 8
    matrix_indices = [
        index
        for group in group_work_items(items, 2**31)
        for item in group
        for index in item.matrix_indices
    ]
    assert sorted(matrix_indices) == list(range(96))


def test_sharded_stack_is_owned_by_the_ranks_that_store_it():
    items = assign_owners([make_matrix_route(5, 64, 32)], [(ShardPlacement(0, 4),)], 4, 1, 2**24)
    assert [(item.matrix_indices, item.owner_shard) for item in items] == [
        ([0, 1], 0),
        ([2, 3], 1),
        ([4], 2),
    ]


def test_shard_ranges_match_torch_strided_shard():
    for dim_size, shard_count, split_factor in torch.cartesian_prod(
        *map(torch.arange, (20, 5, 4))
    ).add(1):
        dim_size, shard_count, split_factor = int(dim_size), int(shard_count), int(split_factor)
        placement = _StridedShard(0, split_factor=split_factor)
        torch_shards, _ = placement._split_tensor(
            torch.arange(dim_size), shard_count, with_padding=False
        )
        for shard_index, expected in enumerate(torch_shards):
            (ranges,) = compute_shard_ranges(
                [dim_size], [ShardPlacement(0, shard_count, split_factor)], [shard_index]
            )
            assert [i for index_range in ranges for i in range(*index_range)] == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("replica_count", "shard_count"), [(64, 1), (64, 8), (1, 64)])
def test_traffic_and_workspace_do_not_grow_with_world_size(replica_count, shard_count):
    shapes = workloads.make_llama_shapes(10, 4096, 4096, 1024, 14336)
    counts = cluster.count_rank_work(shapes, replica_count, shard_count, nesterov=True)
    max_matrix_bytes = 4 * 4096 * 14336
    float16_shard_bytes = 2 * sum(map(math.prod, shapes)) / shard_count
    assert float16_shard_bytes <= counts["bytes"] < 3 * float16_shard_bytes + max_matrix_bytes
    assert counts["bytes"] < float16_shard_bytes + 2 * max_matrix_bytes or replica_count == 1
    assert counts["workspace"] < 6 * max_matrix_bytes
