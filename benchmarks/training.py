"""Measures the optimizer's fraction of a real training step: python -m benchmarks.training

Here the model has just used the threads and caches, an effect that optimizer-only loops miss.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from torch import nn

from examples.small_gpt import SmallGPT, compute_next_byte_loss
from mimuon.adapters.torch import MiMuon
from mimuon_core.auto_tau import PROBE_INTERVAL
from study.markdown import print_table

from .measure import describe_processor
from .mock_backend import set_gpu_kernels

STEPS_PER_ROUND = 6 * PROBE_INTERVAL


class LoRA(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def make_lora_model(width, depth, context, rank=16):
    model = SmallGPT(width, depth, context).requires_grad_(False)
    for block in model.blocks:
        for name in ("qkv", "mix", "up", "down"):
            setattr(block, name, LoRA(getattr(block, name), rank))
    return model


#: Each model's factory, and its batch shape (batch size, sequence length in bytes).
MODELS = {
    "cpu": {
        "the example's GPT": (partial(SmallGPT, 64, 2), (16, 64)),
        "a GPT of width 192": (partial(SmallGPT, 192, 3), (4, 64)),
        "LoRA on 12 blocks of width 384": (partial(make_lora_model, 384, 12), (1, 32)),
    },
    "cuda": {
        "GPT-2 small's blocks": (partial(SmallGPT, 768, 12), (16, 1024)),
        "LoRA on the same": (partial(make_lora_model, 768, 12), (16, 1024)),
    },
}


def make_muon_with_adamw(make_muon, model):
    """Return a Muon for the hidden matrices, and an AdamW for any other parameters."""
    hidden_params = [p for p in model.blocks.parameters() if p.ndim == 2 and p.requires_grad]
    other_params = [
        p for p in model.parameters() if p.requires_grad and p not in set(hidden_params)
    ]
    muon = make_muon(hidden_params, lr=0.02, weight_decay=0, nesterov=True)
    return [muon, torch.optim.AdamW(other_params, fused=True)] if other_params else [muon]


def make_float32_optimuon(params, **options):
    import optimuon

    return optimuon.Muon(
        params, ns_dtype=torch.float32, normuon=False, cautious_wd=False, **options
    )


def make_fused_mimuon(model):
    optimizer = MiMuon(model, lr=0.02, nesterov=True)
    with set_gpu_kernels(True):
        for param in model.parameters():
            param.grad = torch.zeros_like(param) if param.requires_grad else None
        optimizer.step()  # selects the backend
    return [optimizer]


def get_optimizer_factories(device):
    """Return factories for MiMuon and for the fastest baseline of equal Newton-Schulz precision."""
    baselines = (
        {"optimuon": make_float32_optimuon}
        if device == "cpu"
        else {"torch.optim.Muon": torch.optim.Muon}
    )
    mimuon = {"MiMuon": lambda model: [MiMuon(model, lr=0.02, nesterov=True)]}
    if device == "cuda":
        mimuon["MiMuon, kernels"] = make_fused_mimuon
    return mimuon | {name: partial(make_muon_with_adamw, make) for name, make in baselines.items()}


def make_round_timer(make_model, batch_shape, make_optimizers, device):
    """Return a function that trains one round and returns (model, optimizer) seconds per step."""
    torch.manual_seed(0)
    optimizers = make_optimizers(model := make_model(batch_shape[1]).to(device))

    def synchronize_and_get_time():
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def run_round():
        model_seconds = optimizer_seconds = 0
        for tokens in torch.randint(
            256, (STEPS_PER_ROUND, batch_shape[0], batch_shape[1] + 1), device=device
        ):
            start = synchronize_and_get_time()
            model.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = compute_next_byte_loss(model, tokens)
            loss.backward()
            model_seconds += (backward_end := synchronize_and_get_time()) - start
            for optimizer in optimizers:
                optimizer.step()
            optimizer_seconds += synchronize_and_get_time() - backward_end
        return model_seconds / STEPS_PER_ROUND, optimizer_seconds / STEPS_PER_ROUND

    return run_round


def print_time_fractions(models, device, round_count):
    rows = []
    for label, (make_model, batch_shape) in models.items():
        factories = get_optimizer_factories(device)
        timers = [
            make_round_timer(make_model, batch_shape, factory, device)
            for factory in factories.values()
        ]
        rounds = [[run_round() for run_round in timers] for _ in range(round_count)]
        for name, samples in zip(factories, zip(*rounds)):
            model_seconds, optimizer_seconds = map(statistics.median, zip(*samples))
            fraction = optimizer_seconds / (model_seconds + optimizer_seconds)
            rows.append(
                [
                    label,
                    name,
                    f"{1e3 * model_seconds:.1f}",
                    f"{1e3 * optimizer_seconds:.1f}",
                    f"{fraction:.0%}",
                ]
            )
    print_table(["model", "optimizer", "model, ms", "optimizer, ms", "optimizer fraction"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(MODELS), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(describe_processor(), end="\n\n")
    print_time_fractions(MODELS[args.device], args.device, args.rounds)
