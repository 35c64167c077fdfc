"""Tests that need a real GPU: graph capture, synchronization, streams and several devices."""

import pytest
import torch

from benchmarks.mock_backend import set_gpu_kernels
from mimuon.adapters.torch import MiMuon

from .small_model import Net, assert_bitwise_equal, compute_loss, train

pytestmark = pytest.mark.cuda


def make_warmed_up_model(**options):
    """Return a model with gradients, and an optimizer whose state and plan are initialized."""
    model = Net().cuda()
    train(model, optimizer := MiMuon(model, lr=0.02, **options), range(2))
    return model, optimizer


@pytest.mark.parametrize("check_every", [1, 3])
@set_gpu_kernels(True)
def test_captured_step_replay_matches_eager_step(check_every):
    (model, optimizer), (eager_model, eager_optimizer) = (
        make_warmed_up_model(tau=1e-5, check_every=check_every, ns_dtype="float32")
        for _ in range(2)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for step in range(2, 12):
        optimizer.zero_grad(set_to_none=False)
        compute_loss(model, step).backward()
        graph.replay()
    train(eager_model, eager_optimizer, range(2, 12))
    # A capture records the default elementwise primitives, which round differently.
    torch.testing.assert_close(model.state_dict(), eager_model.state_dict(), rtol=0, atol=1e-3)
    assert optimizer.report().share == eager_optimizer.report().share


@pytest.mark.parametrize(
    ("gpu_kernels", "options"),
    [(True, {}), (False, {}), (False, {"tau": 0}), (False, {"criterion": "norm"})],
)
def test_step_does_not_synchronize(gpu_kernels, options):
    with set_gpu_kernels(gpu_kernels):
        model, optimizer = make_warmed_up_model(**options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):  # includes one probe step
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[model.up.weight]["step"] == 7


def test_step_runs_on_current_stream():
    (model, optimizer), (expected_model, expected_optimizer) = (
        make_warmed_up_model(tau=0),
        make_warmed_up_model(tau=0),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # work on any other stream would see the old gradient
        model.up.weight.grad.neg_()
        optimizer.step()
    expected_model.up.weight.grad.neg_()
    expected_optimizer.step()
    torch.cuda.synchronize()
    assert_bitwise_equal(model, expected_model)


@pytest.mark.may_skip
@pytest.mark.parametrize("second_device", ["cpu", "cuda:1"])
def test_params_on_several_devices_get_same_update(second_device):
    if second_device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("torch sees one GPU")
    params = [
        torch.zeros(6, 9, device=device, requires_grad=True) for device in ("cuda:0", second_device)
    ]
    optimizer, grad = MiMuon(params, lr=1, ns_dtype="float32"), torch.randn(6, 9)
    for param in params:
        param.grad = grad.to(param.device)
    optimizer.step()
    assert params[0].any()
    torch.testing.assert_close(params[0].cpu(), params[1].cpu(), rtol=0, atol=1e-4)
