"""One torch rank's communication and workspace per step: python -m benchmarks.cluster

The values are counted, not measured. The rank belongs to torch's fake process group, and optimizes
meta tensors with the CUDA backend.
"""

import math
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch.distributed.gradient_check import GradientCheck, GradientStatus
from mimuon.backends.torch.distributed.plan_check import Status
from mimuon.backends.torch.distributed.sharded_group import ShardedGroup
from study.markdown import print_table

from .work import WorkCounter, mock_device_state
from .workloads import make_llama_shapes

LLAMA_8B = make_llama_shapes(32, 4096, 4096, 1024, 14336)
_ATTENTION = [(4096, 2048), (512, 2048), (512, 2048), (2048, 4096)]
QWEN3_30B_STACKED = [*_ATTENTION, (128, 1536, 2048), (128, 2048, 768)] * 48
QWEN3_30B_UNSTACKED = [*_ATTENTION, *[(768, 2048), (768, 2048), (2048, 768)] * 128] * 48
#: The parameter shapes, replica count and shard count of each configuration.
CONFIGURATIONS = {
    "Llama-8B, DDP on 64": (LLAMA_8B, 64, 1),
    "Llama-8B, FSDP2 on 64": (LLAMA_8B, 1, 64),
    "Llama-8B, FSDP2 on 512": (LLAMA_8B, 1, 512),
    "Llama-8B, 64 replicas of 8 shards": (LLAMA_8B, 64, 8),
    "Qwen3-30B-A3B, FSDP2 on 64": (QWEN3_30B_STACKED, 1, 64),
    "Qwen3-30B-A3B, FSDP2 on 512": (QWEN3_30B_STACKED, 1, 512),
    "the same, with a tensor per expert": (QWEN3_30B_UNSTACKED, 1, 512),
}


@contextmanager
def count_traffic():
    """Mock the collectives. A broadcast counts as one message per rank, as in a ring."""
    traffic, original_init = Counter(), ShardedGroup.__init__

    def record_send(x):
        traffic.update(messages=1, bytes=x.nbytes)
        return mock.Mock()

    def record_p2p_ops(operations):
        return [record_send(p2p_op.tensor) for p2p_op in operations if p2p_op.op is dist.isend]

    def time_planning(*arguments):
        start = time.perf_counter()
        original_init(*arguments)
        traffic["planning"] += time.perf_counter() - start

    def mock_compare_ranks(check, flags, checksums, must_read):
        traffic.update(messages=1)
        check.statuses = [GradientStatus(True, True)] * len(flags)
        check.has_mismatch = torch.zeros((), dtype=torch.bool, device="meta")
        return False

    with (
        mock.patch.multiple(
            dist,
            batch_isend_irecv=record_p2p_ops,
            broadcast=lambda x, *_, **__: record_send(x),
            all_reduce=lambda x, *_, **__: record_send(x),
            get_backend_config=lambda group: "meta:fake",
        ),
        mock.patch.object(ShardedGroup, "__init__", time_planning),
        mock.patch.object(GradientCheck, "compare_ranks", mock_compare_ranks),
    ):
        yield traffic


def count_rank_work(shapes, replica_count, shard_count, **options):
    """Count a step without a gap test on rank 0, which owns one of the costliest matrices."""
    dist.init_process_group(
        "fake", store=FakeStore(), rank=0, world_size=replica_count * shard_count
    )
    try:
        mesh = init_device_mesh("cpu", (replica_count, shard_count))

        def make_tensor(shape):
            x = torch.empty(shape, device="meta")
            placements = [Replicate(), Shard(0)]
            return (
                distribute_tensor(x, mesh, placements, src_data_rank=None) if shard_count > 1 else x
            )

        params = [make_tensor(shape).requires_grad_() for shape in shapes]
        for param in params:
            param.grad = make_tensor(param.shape)
        stacks = [x for x in params if x.ndim == 3]
        groups = [{"params": [x for x in params if x.ndim == 2]}]
        groups += [{"params": stacks, "layout": "stack out in"}] if stacks else []

        with mock_device_state("cuda", is_gap_test_pending=False), count_traffic() as traffic:
            optimizer = MiMuon(groups, 0.02, process_group=dist.group.WORLD, **options)
            # Create the state first, so that it does not count as workspace. `item` is mocked
            # because the plan check cannot read a meta tensor.
            with mock.patch.object(torch.Tensor, "item", return_value=Status.ACTIVE):
                optimizer._plan_cache.prepare(optimizer)
            traffic.clear()
            with WorkCounter() as work:
                optimizer.step()
        return traffic + Counter(workspace=work.workspace)
    finally:
        dist.destroy_process_group()


def main():
    rows = []
    for name, (shapes, replica_count, shard_count) in CONFIGURATIONS.items():
        counts = count_rank_work(shapes, replica_count, shard_count, nesterov=True)
        shard_bytes = 4 * sum(map(math.prod, shapes)) / shard_count
        sizes = (f"{x / 2**30:.2f}" for x in (shard_bytes, counts["bytes"], counts["workspace"]))
        rows.append([name, counts["messages"], *sizes, f"{counts['planning']:.1f}"])
    header = ["one rank", "messages", "GiB of parameters", "GiB sent", "GiB of workspace"]
    print_table([*header, "seconds to plan"], rows)


if __name__ == "__main__":
    main()
