"""MiMuon as a torch optimizer."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch import get_backend

from ...conformance import reference
from ...forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ...matrices import assert_close, make_matrix_with_spectrum
from .small_model import (
    Net,
    assert_bitwise_equal,
    compute_loss,
    get_routes_by_name,
    make_trained_model,
    train,
)


def make_param_with_grad(shape, seed=0, **kwargs):
    param = nn.Parameter(torch.ones(shape, **kwargs))
    param.grad = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(param)
    return param


@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
@pytest.mark.parametrize("shape", [(48, 16), (16, 48), (24, 24)], ids=str)
def test_zero_tau_matches_torch_muon(shape, scaling):
    actual, expected = make_param_with_grad(shape), make_param_with_grad(shape)
    common_options = {"lr": 0.02, "weight_decay": 0.1, "nesterov": True}
    optimizers = [
        MiMuon([actual], tau=0, lr_scaling=scaling, **common_options),
        torch.optim.Muon([expected], adjust_lr_fn=scaling, **common_options),
    ]
    for step in range(5):
        actual.grad = expected.grad = make_param_with_grad(shape, step).grad
        for optimizer in optimizers:
            optimizer.step()
    decay_factor = (1 - 0.002) ** 5
    # torch runs Newton-Schulz in bfloat16, which has a relative error of 2 to 5%.
    assert_close(actual.detach() - decay_factor, expected.detach() - decay_factor, 0.05)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_adamw_update_matches_torch_adamw(memory_format):
    actual, expected = (
        nn.Parameter(torch.ones(4, 3, 2, 2).to(memory_format=memory_format)) for _ in "ab"
    )
    optimizers = [
        MiMuon([actual], lr=0.2, adamw=["*"], adamw_weight_decay=0.1),
        torch.optim.AdamW([expected], 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    for step in range(5):
        actual.grad = expected.grad = make_param_with_grad(actual.shape, step).grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_channels_last_convolutions_step_in_place():
    contiguous, channels_last = (
        make_param_with_grad((8, 4, 3, 3)),
        make_param_with_grad((8, 4, 3, 3)),
    )
    channels_last.data = channels_last.data.to(memory_format=torch.channels_last)
    MiMuon([contiguous, channels_last], lr=0.1).step()
    assert_close(channels_last.detach() - 1, contiguous.detach() - 1, 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_gap_test_is_exact_under_autocast_and_low_matmul_precision(device):
    grad = make_matrix_with_spectrum(np.random.default_rng(0), (64, 4096), np.logspace(0, -5, 64))
    torch.set_float32_matmul_precision("medium")
    try:
        for tau_factor, expected_fraction in [(0.999, 1), (1.001, 0)]:
            param = nn.Parameter(torch.zeros(grad.shape, device=device))
            param.grad = torch.tensor(grad, device=device)
            optimizer = MiMuon(
                [param],
                1,
                momentum=0,
                tau=tau_factor * reference.compute_gap(grad),
                ns_dtype="float32",
            )
            with torch.autocast(device, torch.bfloat16):
                optimizer.step()
            assert optimizer.report().share == expected_fraction
            assert torch.linalg.matrix_norm(param, 2) < 1.3
    finally:
        torch.set_float32_matmul_precision("highest")


def test_grad_scaler_skips_step_with_infinite_loss():
    def run_training(steps):
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        optimizer = MiMuon(model, lr=0.02)
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(compute_loss(model, step) * (torch.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_bitwise_equal(run_training(range(6)), run_training([0, 1, 3, 4, 5]))


def test_param_groups_and_their_options_are_preserved():
    model = Net()
    groups = [
        {"params": model.up.parameters(), "lr": 0.1, "weight_decay": 0.5, "note": "first"},
        {"params": list(model.down.parameters()), "weight_decay": 0.5, "adamw_weight_decay": 0},
    ]
    optimizer = MiMuon(groups, lr=0.2)
    optimizer.add_param_group(
        {"params": model.head, "algorithm": "adamw", "lr": 0.4, "weight_decay": 1}
    )
    lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda _: 1, lambda _: 0.5])
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 2, 2]
    assert "note: first" in repr(optimizer)
    assert "routes" not in repr(optimizer)

    before = copy.deepcopy(model)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    decay_factors = {
        "up.weight": 0.95,
        "up.bias": 0.9975,
        "down.weight": 0.9,
        "head.weight": 0.8,
        "head.bias": 0.8,
    }
    for name, param in model.named_parameters():
        torch.testing.assert_close(param, before.get_parameter(name) * decay_factors.get(name, 1))


def test_group_can_set_layout_and_split():
    optimizer = MiMuon(
        [{"params": [make_param_with_grad((2, 5, 6))], "layout": "stack in out", "split": (2, 4)}],
        1,
    )
    assert [row.shape for row in optimizer.report().rows] == [(2, 5), (2, 5), (4, 5), (4, 5)]


def test_groups_with_a_model_are_routed_like_the_model():
    model = Net()
    groups = [{"params": [param]} for param in model.parameters()]
    assert get_routes_by_name(MiMuon(groups, lr=1, model=model)) == get_routes_by_name(
        MiMuon(model, lr=1)
    )


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, step_size_up=3),
    ],
)
def test_cyclic_scheduler_changes_momentum(make_scheduler):
    param = make_param_with_grad((4, 6))
    optimizer = MiMuon([param], lr=0.02)
    scheduler, expected, seen_betas = make_scheduler(optimizer), 0, set()
    for _ in range(6):
        seen_betas.add(beta := optimizer.param_groups[0]["momentum"])
        expected = beta * expected + (1 - beta) * param.grad
        optimizer.step()
        scheduler.step()
    assert len(seen_betas) > 2
    torch.testing.assert_close(optimizer.state[param]["momentum"], expected)


def test_closure_runs_once_with_grad_enabled():
    model, losses = Net(), []

    def closure():
        losses.append(compute_loss(model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert MiMuon(model, lr=0.02).step(closure) is losses[0]
    assert len(losses) == 1
    assert_bitwise_equal(model, make_trained_model(1)[0])


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_optimizer_matches_original(make_copy):
    original = make_trained_model()
    copied = make_copy(original)
    for pair in (original, copied):
        train(*pair, range(4, 8))
    assert_bitwise_equal(copied[0], original[0])
    assert_bitwise_equal(copied[1], original[1])


def test_parameters_swapped_after_construction_keep_their_routes():
    optimizer, replacement = MiMuon(Net(), lr=0.02), Net()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = list(replacement.parameters())
    train(replacement, optimizer, range(4))
    assert_bitwise_equal(replacement, make_trained_model()[0])


def test_state_is_cast_when_model_dtype_changes():
    model, optimizer = make_trained_model()
    train(model.double(), optimizer, [4])
    state = optimizer.state[model.up.weight]
    assert (state["momentum"].dtype, state["step"].item()) == (torch.float64, 5)


def test_frozen_params_have_no_state_until_unfrozen():
    model = Net()
    model.quantized = nn.Parameter(torch.zeros(2, 3, 4, dtype=torch.int8), requires_grad=False)
    model.up.requires_grad_(False)
    train(model, optimizer := MiMuon(model, lr=0.02), range(2))
    assert model.up.weight not in optimizer.state
    assert "up.weight" not in get_routes_by_name(optimizer)
    model.up.requires_grad_()
    train(model, optimizer, range(3))
    assert [optimizer.state[layer.weight]["step"] for layer in (model.up, model.down)] == [3, 5]


@pytest.mark.slow
@force_norm_growth()
def test_compiled_step_matches_eager_step():
    from torch._dynamo.testing import CompileCounter

    def run_training(wrap):
        params = [make_param_with_grad((4 + i, 9)) for i in range(12)]
        optimizer = MiMuon(params, torch.tensor(0.02), momentum=0.5, **FORCE_FALLBACK_OPTIONS)
        scheduler, step = lr_scheduler.ExponentialLR(optimizer, 0.9), wrap(optimizer.step)
        for seed in range(20):
            for param in params:
                param.grad = 0.01 * make_param_with_grad(param.shape, seed).grad
            step()
            scheduler.step()
        assert 0 < optimizer.report().share < 1
        return params

    counter, recompile_limit = CompileCounter(), torch._dynamo.config.recompile_limit
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert_bitwise_equal(
            run_training(lambda step: torch.compile(step, backend=counter)),
            run_training(lambda step: step),
        )
    assert counter.frame_count <= 1
    assert torch._dynamo.config.recompile_limit == recompile_limit


@pytest.mark.parametrize(
    "options", [{}, {"tau": 0}, {"tau": 1e-6, "nesterov": True}, {"criterion": "norm"}]
)
def test_step_on_accelerator_does_not_synchronize(options):
    """A meta tensor has no values, so any read would raise."""
    model = Net().to("meta")
    backend = get_backend(torch.device("meta"))
    with mock.patch.object(type(backend), "is_capturing", True):
        train(model, optimizer := MiMuon(model, lr=0.02, check_every=2, **options), range(2))
    assert len(optimizer.state) == 7


def make_fsdp1_params():
    param = nn.Parameter(torch.zeros(10))
    param._is_flat_param = True
    return [param, make_param_with_grad((2, 2))]


@pytest.mark.parametrize(
    ("make_params", "message"),
    [
        (lambda: [], "no parameters"),
        (lambda: make_param_with_grad((2, 2)), "not one tensor"),
        (lambda: {make_param_with_grad((2, 2))}, "no fixed order"),
        (lambda: [make_param_with_grad((2, 2))] * 2, "twice"),
        (lambda: ["weight"], "not a tensor"),
        (
            lambda: [make_param_with_grad((2, 2), dtype=torch.complex64)],
            "'0' of shape .* complex64",
        ),
        (lambda: [nn.Parameter(torch.eye(3).to_sparse())], "sparse"),
        (lambda: nn.LazyLinear(3), "Run the model once"),
        (lambda: [nn.Parameter(torch.empty(50257, 64, device="meta"))], "vocabulary"),
        (lambda: nn.Linear(32769, 32769, device="meta"), "over the limit of 32768.*split="),
        (make_fsdp1_params, "FSDP2"),
        (lambda: [{"params": Net(), "algorithm": "adamw"}], "needs its own lr"),
        (lambda: [{"params": Net(), "algorithm": "mimuon"}], "'up.bias' of shape .* not a matrix"),
        (lambda: [{"params": Net(), "betas": (0.9, 0.99)}], "adamw_betas"),
        (lambda: [{"params": Net(), "tau": "high"}], "tau must be"),
    ],
)
def test_invalid_params_raise_at_construction(make_params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MiMuon(make_params(), lr=0.02)


def set_sparse_grad(model, optimizer):
    model.table.weight.grad = model.table.weight.grad.to_sparse()


def set_wrong_shape_grad(model, optimizer):
    model.head.weight.grad.data = torch.zeros(3, 3)


def flatten_group_params(model, optimizer):
    optimizer.param_groups[0]["params"] = [make_param_with_grad((500,))]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (set_sparse_grad, "'table.weight' .* is sparse"),
        (set_wrong_shape_grad, r"'head.weight' .* has shape \(3, 3\)"),
        (flatten_group_params, "ZeRO"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=float("nan")), "lr must be"),
    ],
)
def test_invalid_step_inputs_raise_before_any_update(corrupt, message):
    model, optimizer = make_trained_model()
    before = copy.deepcopy((model.state_dict(), list(optimizer.state.values())))
    corrupt(model, optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step()
    assert_bitwise_equal((model.state_dict(), list(optimizer.state.values())), before)
