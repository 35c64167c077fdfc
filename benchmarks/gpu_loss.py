"""A small GPT's loss with each GPU backend and with torch's Muon: python -m benchmarks.gpu_loss

With `--emulate` it needs no GPU: torch's operators reproduce the rounding of our float16 kernels.
"""

import argparse
from contextlib import contextmanager
from functools import partial
from statistics import mean
from unittest import mock

import torch

from examples.small_gpt import (
    SmallGPT,
    compute_next_byte_loss,
    encode_text,
    load_python_documentation,
)
from mimuon.adapters.torch import MiMuon
from study.markdown import print_table

from .mock_backend import mock_torch_backend, set_gpu_kernels

WIDTH, CONTEXT, BATCH_SIZE = 256, 64, 16  # from this width, the kernels take three Gram steps


@contextmanager
def emulate_kernels():
    """Use the CUDA backend on a CPU, with exactly symmetric float16 matmuls as in our kernels."""

    def mirror_lower_triangle(x):
        return (x.tril() + x.tril(-1).mT).half()

    def evaluate_matrix_polynomial(x, a, b, c):
        x = x.float()
        return mirror_lower_triangle(a * torch.eye(x.shape[-1]) + b * x + c * x @ x)

    with (
        mock_torch_backend("cuda") as backend,
        mock.patch.multiple(
            backend,
            mirrors_symmetric_matmul=True,
            get_symmetric_cost=lambda dim_size: 0.625,
            matmul=lambda a, b: (a.float() @ b.float()).half(),
            symmetric_matmul=lambda a, b: mirror_lower_triangle(a.float() @ b.float().mT),
            evaluate_matrix_polynomial=evaluate_matrix_polynomial,
        ),
    ):
        yield


def make_mimuon(model, **options):
    options |= {"nesterov": True, "lr_scaling": "original", "adamw_betas": (0.9, 0.95)}
    return [MiMuon(model, lr=0.02, **options)]


def make_torch_muon(model):
    matrices = [param for param in model.blocks.parameters() if param.ndim == 2]
    others = [param for param in model.parameters() if param not in set(matrices)]
    return [
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0),
        torch.optim.AdamW(others, lr=1e-3, betas=(0.9, 0.95), weight_decay=0),
    ]


def measure_held_out_loss(make_optimizers, seed, step_count, device):
    windows = encode_text(load_python_documentation()).long().unfold(0, CONTEXT + 1, CONTEXT)
    torch.manual_seed(seed)
    windows = windows[torch.randperm(len(windows))].to(device)
    held_out, training = windows[:128], windows[128:]
    optimizers = make_optimizers(model := SmallGPT(WIDTH, 1, CONTEXT).to(device))
    schedulers = [torch.optim.lr_scheduler.LinearLR(x, 1, 0, step_count) for x in optimizers]
    for indices in torch.randint(len(training), (step_count, BATCH_SIZE)):
        model.zero_grad()
        compute_next_byte_loss(model, training[indices]).backward()
        for stepped in optimizers + schedulers:
            stepped.step()
    with torch.no_grad():
        return compute_next_byte_loss(model, held_out).item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(arguments)
    configs = {
        "MiMuon, float32": (
            partial(set_gpu_kernels, False),
            partial(make_mimuon, ns_dtype="float32"),
        )
    }
    if args.emulate:
        configs["MiMuon, emulated kernels"] = emulate_kernels, make_mimuon
    else:
        configs["MiMuon"] = partial(set_gpu_kernels, False), make_mimuon
        configs["MiMuon, kernels"] = partial(set_gpu_kernels, True), make_mimuon
        configs["torch.optim.Muon"] = partial(set_gpu_kernels, False), make_torch_muon
    rows, device = [], "cpu" if args.emulate else "cuda"
    for name, (make_context, make_optimizers) in configs.items():
        with make_context():
            losses = [
                measure_held_out_loss(make_optimizers, seed, args.steps, device)
                for seed in range(args.seeds)
            ]
        rows.append([name, *(f"{loss:.4f}" for loss in (*losses, mean(losses)))])
    print_table(["held-out loss", *(f"seed {seed}" for seed in range(args.seeds)), "mean"], rows)


if __name__ == "__main__":
    main()
