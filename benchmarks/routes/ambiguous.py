"""MiMuon vs AdamW on depthwise kernels and MoE routers: python -m benchmarks.routes.ambiguous"""

from statistics import mean

import torch
from torch import nn

from examples.small_gpt import SmallGPT
from mimuon.adapters.torch import MiMuon
from study import runs
from study.markdown import print_table
from study.tables import compute_confidence_interval

STEP_COUNT, SEED_COUNT = 400, 4


class Separable(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, width, 1), nn.Conv2d(width, 1, 1)
        self.depthwise = nn.ModuleList(nn.Conv2d(width, width, 3, 1, 1, groups=width) for _ in "ab")
        self.pointwise = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in "ab")

    def forward(self, patches):
        x = self.stem(patches.view(-1, 1, 8, 8))
        for depthwise, pointwise in zip(self.depthwise, self.pointwise):
            x = x + pointwise(depthwise(x).relu())
        return self.head(x).flatten(1)


class Experts(nn.Module):
    """A mixture-of-experts layer that selects two of eight experts for each token."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.router = nn.Linear(in_features, 8, bias=False)
        self.weight = nn.Parameter(
            torch.randn(8, out_features // 8, in_features) / in_features**0.5
        )

    def forward(self, x):
        gate_weights = self.router(x).softmax(-1)
        gate_weights = gate_weights * (gate_weights >= gate_weights.topk(2).values[..., -1:])
        return (torch.einsum("...i,eoi->...eo", x, self.weight) * gate_weights[..., None]).flatten(
            -2
        )


def make_moe_model():
    model = SmallGPT(32, 2, 32)
    for block in model.blocks:
        block.up = Experts(32, 128)
    return model


def measure_test_loss(task, make_model, seed, adamw_patterns):
    torch.manual_seed(seed)
    optimizer = MiMuon(model := make_model(), 0.02, nesterov=True, adamw=adamw_patterns)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEP_COUNT)
    for inputs, targets in runs.iterate_batches(task, STEP_COUNT):
        optimizer.zero_grad()
        runs.compute_loss(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    return runs.evaluate_model(task, model, "test")["loss"]


if __name__ == "__main__":
    rows = []
    for name, make_model, pattern in [
        ("denoiser", Separable, "depthwise.*"),
        ("language model", make_moe_model, "*.router.*"),
    ]:
        mimuon_losses, adamw_losses = (
            [
                measure_test_loss(runs.load_task(name), make_model, seed, patterns)
                for seed in range(SEED_COUNT)
            ]
            for patterns in ([], [pattern])
        )
        relative_change = "{:+.1%} ± {:.1%}".format(
            *compute_confidence_interval([a / b - 1 for a, b in zip(adamw_losses, mimuon_losses)])
        )
        rows.append([pattern, name, f"{mean(mimuon_losses):.4g}", relative_change])
    print_table(["parameters", "task", "test loss with MiMuon", "with AdamW"], rows)
