"""Tests on vision and diffusion libraries, which run in a separate tox environment."""

import pytest
import torch
from torch import nn

from benchmarks.routes import zoo
from benchmarks.routes.oracle import trace_param_roles
from benchmarks.routes.score import score_routes
from mimuon.adapters.torch import MiMuon

from ..matrices import assert_close

QUICK_MODEL_NAMES = [
    "efficientnet_b0",
    "deit_tiny_distilled_patch16_224",
    "fasterrcnn_resnet50_fpn",
    "MambaForCausalLM",
    "Qwen3MoeForCausalLM",
    "Llama with LoRA",
    "UNet2DModel",
    "PixArtTransformer2DModel",
    "yolo11n",
    "yolo26n",
]


@pytest.mark.parametrize("name", QUICK_MODEL_NAMES)
def test_routes_match_oracle(name):
    roles, misrouted = score_routes(*zoo.DEVELOPMENT[name]())
    assert len(set(roles.values())) > 1
    assert not misrouted


def test_oracle_uses_dataflow_and_ignores_names():
    class Misnamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head, self.weight = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.hidden(self.head(x + self.weight.weight).relu())

    expected = {"hidden.weight": "head", "head.weight": "hidden", "weight.weight": "table"}
    assert trace_param_roles(Misnamed(), (torch.ones(4, 4),)) == expected


def test_timm_factory_keeps_routes_and_applies_layer_decay():
    import timm
    from timm.optim import OptimInfo, create_optimizer_v2
    from timm.optim._optim_factory import default_registry
    from timm.scheduler import CosineLRScheduler

    default_registry.register(OptimInfo("mimuon", MiMuon, has_eps=False))

    def measure_first_update_norms(**options):
        torch.manual_seed(0)
        model = timm.create_model("test_vit", num_classes=5)
        optimizer = create_optimizer_v2(model, "mimuon", lr=0.02, model=model, **options)
        CosineLRScheduler(optimizer, 10).step(0)
        initial_weights = [block.mlp.fc1.weight.clone() for block in model.blocks]
        model(torch.randn(2, 3, 160, 160)).square().mean().backward()
        optimizer.step()
        routes = [
            {row.name: row.route for row in opt.report().rows}
            for opt in (optimizer, MiMuon(model, 1))
        ]
        assert routes[0] == routes[1]
        return torch.stack(
            [
                (block.mlp.fc1.weight - initial).norm()
                for block, initial in zip(model.blocks, initial_weights)
            ]
        )

    scales = measure_first_update_norms(layer_decay=0.5) / measure_first_update_norms()
    assert (scales[1:] / scales[:-1]).tolist() == pytest.approx([2] * (len(scales) - 1), rel=0.01)


def test_equivalent_options_match_timm_muon():
    from timm.optim import Muon

    from ..adapters.torch.test_other_muons import measure_displacements

    timm_displacements = measure_displacements(
        lambda params: Muon(params, 0.02, 0.1, ns_coefficients="original")
    )
    options = {"weight_decay": 0.1, "tau": 0, "lr_scaling": "match_rms_adamw"}
    options |= {"adamw_lr_ratio": 1, "adamw_weight_decay": 0.1, "adamw_eps": 1e-7}
    for actual, expected in zip(
        measure_displacements(lambda params: MiMuon(params, 0.02, **options)), timm_displacements
    ):
        assert_close(actual, expected, 0.05)  # timm iterates in bfloat16
