"""A group without matrices, whose `lr` could be meant for AdamW or for the matrices."""

import copy

import pytest
import torch
from torch import nn

from mimuon.adapters.torch import MiMuon

from .small_model import Net, train

AMBIGUOUS_LR_PATTERN = (
    r"'table\.weight'.*lr=0\.05.*'algorithm': 'adamw'.*0\.0025.*adamw_lr_ratio=0\.05"
)


def make_optimizer(model, table_options, matrix_options=None, **options):
    groups = [
        {"params": model.table.parameters(), **table_options},
        {"params": model.up.parameters(), **(matrix_options or {})},
    ]
    return MiMuon(groups, **{"lr": 0.02} | options, model=model)


@pytest.mark.parametrize(
    ("table_options", "matrix_options", "options"),
    [
        ({"lr": 0.05}, {}, {}),
        ({"lr": torch.tensor(0.05)}, {}, {}),
        ({"lr": 0.05}, {"adamw_lr_ratio": 1}, {}),
        ({}, {"lr": 0.02}, {"lr": 0.05}),
        ({"lr": 0.05}, {"algorithm": "adamw", "lr": 0.05}, {}),
    ],
    ids=str,
)
def test_ambiguous_lr_raises(table_options, matrix_options, options):
    with pytest.raises(ValueError, match=AMBIGUOUS_LR_PATTERN):
        make_optimizer(Net(), table_options, matrix_options, **options)


@pytest.mark.parametrize(
    ("table_options", "matrix_options", "options", "expected_lr"),
    [
        ({"lr": 0.05, "algorithm": "adamw"}, {}, {}, 0.05),
        ({"lr": 0.05, "adamw_lr_ratio": 0.05}, {}, {}, 0.0025),
        ({"lr": 0.05}, {}, {"adamw_lr_ratio": 0.1}, 0.005),
        ({"lr": 0.05}, {}, {"lr_scaling": "match_rms_adamw"}, 0.05),
        ({"lr": 0.05}, {"lr": 0.05}, {}, 0.0025),
        ({"lr": torch.tensor(0.02)}, {}, {}, 0.001),
        ({"lr": 0}, {}, {}, 0),
        ({}, {"algorithm": "adamw", "lr": 0.05}, {}, 0.001),
    ],
    ids=str,
)
def test_unambiguous_lr_is_applied(table_options, matrix_options, options, expected_lr):
    model = Net()
    train(model, make_optimizer(model, table_options, matrix_options, **options), [0])
    largest_change = (model.table.weight - Net().table.weight).abs().max().item()
    assert largest_change == pytest.approx(expected_lr, rel=1e-3)


def test_added_group_lr_is_compared_with_current_and_initial_matrix_lr():
    model = Net()
    optimizer = MiMuon(model.up.parameters(), lr=0.02, model=model)
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match=AMBIGUOUS_LR_PATTERN):
        optimizer.add_param_group({"params": model.table.parameters(), "lr": 0.05})
    optimizer.add_param_group({"params": model.table.parameters()})
    optimizer.add_param_group({"params": model.head.parameters(), "lr": 0.01})
    optimizer.add_param_group({"params": [], "lr": 0.05})
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.02, 0.01, 0.05]


def test_frozen_group_with_ambiguous_lr_raises_once_unfrozen():
    model = Net()
    model.table.requires_grad_(False)
    train(model, optimizer := make_optimizer(model, {"lr": 0.05}), [0])
    optimizer.load_state_dict(optimizer.state_dict())
    model, optimizer = copy.deepcopy((model, optimizer))
    model.table.requires_grad_()
    for _ in range(2):
        with pytest.raises(ValueError, match=AMBIGUOUS_LR_PATTERN):
            train(model, optimizer, [1])
    optimizer.param_groups[0]["algorithm"] = "adamw"
    train(model, optimizer, [1])
    assert [optimizer.state[x.weight]["step"] for x in (model.table, model.up)] == [1, 2]


def test_lr_multipliers_of_loaded_state_apply():
    """A checkpoint of `attach` has them, and may be loaded without a trainer."""
    layer = nn.Linear(4, 6)
    options = {"lr": 0.5, "tau": float("inf"), "momentum": 0.0, "adamw_lr_ratio": 1.0}
    saved = MiMuon([{"params": layer, "lr_multipliers": (4.0, 0.5)}], **options).state_dict()
    optimizer = MiMuon(layer, lr=1.0)
    optimizer.load_state_dict(saved)
    for param in layer.parameters():
        nn.init.zeros_(param).grad = torch.ones_like(param)
    optimizer.step()
    assert [x.mean().item() for x in layer.parameters()] == pytest.approx([-2, -0.25])
    assert (optimizer.report().lr, optimizer.report().adamw_lr) == (2, 0.25)
