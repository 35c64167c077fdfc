"""A step reuses its cached plan, and detects every change that invalidates it."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mimuon.adapters import executor
from mimuon.adapters.torch import MiMuon, plan_cache

from .small_model import Net, assert_bitwise_equal, make_trained_model, train


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def make_params(shapes):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def make_layer_wise_groups(params):
    return [
        {
            "params": [param],
            "lr": 0.02 * 0.99**i,
            "weight_decay": i / 1000,
            "momentum": 0.9 + i / 4000,
        }
        for i, param in enumerate(params)
    ]


def count_step_ops(params, **options):
    """Count the operators of the second step, which has no gap test."""
    optimizer = MiMuon(params, lr=0.02, weight_decay=0.01, **options)
    optimizer.step()
    with OpCounter() as counter:
        optimizer.step()
    return counter.ops


def test_per_matrix_param_groups_share_buckets():
    params = make_params([(32, 64)] * 200)
    single_group_ops, per_matrix_ops = (
        count_step_ops(params),
        count_step_ops(make_layer_wise_groups(params)),
    )
    assert [per_matrix_ops[op] for op in ("bmm", "baddbmm")] == [
        single_group_ops[op] for op in ("bmm", "baddbmm")
    ]


def test_param_groups_in_one_bucket_match_separate_optimizers():
    joint_groups, separate_groups = (
        make_layer_wise_groups(make_params([(6, 9)] * 5)) for _ in "ab"
    )
    optimizers = [
        MiMuon(groups, lr=1, nesterov=True)
        for groups in (joint_groups, *([g] for g in separate_groups))
    ]
    for optimizer in optimizers * 3:
        optimizer.step()
    torch.testing.assert_close(
        *([g["params"] for g in groups] for groups in (joint_groups, separate_groups))
    )


def test_steady_state_step_does_not_parse_options_or_rebuild_plan():
    model, optimizer = make_trained_model(1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=50)
    train(model, optimizer, [0])
    with (
        mock.patch.object(executor, "make_matrix_plan", side_effect=AssertionError),
        mock.patch.object(plan_cache, "parse_group_options", side_effect=AssertionError),
    ):
        for step in range(40):
            train(model, optimizer, [step])
            scheduler.step()


def replace_state(state):
    state.update({key: torch.zeros_like(x) for key, x in state.items()})


def swap_data(state):
    for x in state.values():
        x.data = torch.zeros_like(x)


def downcast_state(state):
    state.update({key: x.bfloat16() for key, x in state.items() if x.is_floating_point()})


MUTATIONS = {
    "option updated": lambda net, opt: opt.param_groups[0].update(
        ns_steps=2, lr_scaling="original"
    ),
    "list mutated": lambda net, opt: opt.param_groups[0]["adamw_betas"].__setitem__(0, 0.1),
    "lr tensor mutated": lambda net, opt: opt.param_groups[0]["lr"].mul_(3),
    "state cleared": lambda net, opt: opt.state.clear(),
    "one parameter's state removed": lambda net, opt: opt.state.pop(net.up.weight),
    "state zeroed": lambda net, opt: [x.zero_() for s in opt.state.values() for x in s.values()],
    "state replaced": lambda net, opt: list(map(replace_state, opt.state.values())),
    "state data swapped": lambda net, opt: list(map(swap_data, opt.state.values())),
    "state downcast": lambda net, opt: list(map(downcast_state, opt.state.values())),
    "layer frozen": lambda net, opt: net.up.requires_grad_(False),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_between_steps_is_detected(name):
    def make_warmed_up_model():
        model, optimizer = make_trained_model(0, lr=torch.tensor(0.02))
        optimizer.param_groups[0]["adamw_betas"] = [0.9, 0.95]
        train(model, optimizer, range(3))
        return model, optimizer

    mutated, unchanged = make_warmed_up_model(), make_warmed_up_model()
    MUTATIONS[name](*mutated)
    uncached = copy.deepcopy(mutated)  # a copy has no cached plan
    for pair in (mutated, uncached, unchanged):
        train(*pair, range(3, 6))
    assert_bitwise_equal(mutated[0], uncached[0])
    assert_bitwise_equal(list(mutated[1].state.values()), list(uncached[1].state.values()))
    assert not torch.equal(mutated[0].head.weight, unchanged[0].head.weight)


def test_lower_matmul_precision_is_detected():
    optimizer = MiMuon(make_params([(16, 64)]), lr=0.02, tau=0)

    def count_matmuls():
        with OpCounter() as counter:
            optimizer.step()
        return counter.ops["bmm"]

    gram_matmul_count = count_matmuls()
    torch.set_float32_matmul_precision("medium")
    try:
        assert count_matmuls() == 10 != gram_matmul_count
    finally:
        torch.set_float32_matmul_precision("highest")


def test_param_group_added_later_is_updated():
    model = Net()
    train(model, optimizer := MiMuon(model.up, lr=0.02), [0])
    optimizer.add_param_group({"params": model.down})
    train(model, optimizer, [1])
    assert [optimizer.state[layer.weight]["step"] for layer in (model.up, model.down)] == [2, 1]
