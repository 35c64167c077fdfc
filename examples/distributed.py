"""Trains on several processes: torchrun --nproc-per-node 2 -m examples.distributed [--ddp]"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mimuon.adapters.torch import MiMuon

from .small_gpt import SmallGPT, compute_next_byte_loss, encode_text, load_python_documentation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ddp", action="store_true", help="replicate the model; by default FSDP2 shards it"
    )
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)
    model = SmallGPT().to(device)
    if args.ddp:
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer = MiMuon(model, lr=0.02)

    torch.manual_seed(dist.get_rank())
    windows, losses = encode_text(load_python_documentation()).unfold(0, 65, 1), []
    for _ in range(args.steps):
        loss = compute_next_byte_loss(model, windows[torch.randint(len(windows), (16,))].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(optimizer.report())
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    dist.destroy_process_group()
    time.sleep(1)  # with any optimizer, gloo aborts if its threads are still busy as Python exits


if __name__ == "__main__":
    main()
