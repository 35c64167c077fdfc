"""The step time on two ranks, relative to one rank: python -m benchmarks.ranks"""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from mimuon.adapters.torch import MiMuon
from study.markdown import print_table

from . import workloads
from .measure import describe_processor


def time_two_ranks(rank, store_path):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=2)
    mesh, rows = init_device_mesh("cpu", (2,)), []

    def make_optimizer(grads, distribute, **options):
        params = [torch.nn.Parameter(distribute(torch.zeros(g.shape))) for g in grads]
        for param, grad in zip(params, grads):
            param.grad = distribute(torch.tensor(grad))
        return MiMuon(params, lr=0.02, **options)

    for name in ("gpt2-small", "smollm2-135m"):
        grads = workloads.generate_gradients(workloads.CPU_WORKLOADS[name], 0)
        optimizers = {
            "single rank": make_optimizer(grads, torch.clone),
            "DDP": make_optimizer(grads, torch.clone, process_group=dist.group.WORLD),
            "FSDP2": make_optimizer(
                grads, lambda x: distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None)
            ),
        }
        samples = {configuration: [] for configuration in optimizers}
        for _ in range(6):
            for configuration, optimizer in optimizers.items():
                dist.barrier()
                start = time.perf_counter()
                if configuration != "single rank" or rank == 0:
                    optimizer.step()
                dist.barrier()
                samples[configuration].append(time.perf_counter() - start)
        baseline, *distributed = (statistics.median(times[1:]) for times in samples.values())
        rows.append(
            [
                name,
                f"{1e3 * baseline:.0f}",
                *(f"{baseline / seconds:.2f}" for seconds in distributed),
            ]
        )
    if rank == 0:
        print_table(
            ["one thread per rank", "one rank, ms", "speedup, two replicas", "speedup, two shards"],
            rows,
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    print(describe_processor(), end="\n\n")
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(time_two_ranks, (f"{directory}/store",), nprocs=2)
