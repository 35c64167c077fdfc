"""Changes that users and tools make to the state and the parameters between steps."""

import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.mock_backend import mock_torch_backend
from mimuon.adapters.torch import MiMuon

from .small_model import assert_bitwise_equal, make_trained_model, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replaced_state_tensors_are_freed(dtype):
    params = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in [(8, 6), (8, 6), (8,)]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = MiMuon(params, lr=0.02)
    optimizer.step()
    old_storages = []
    for param, state in optimizer.state.items():
        old_storages += [
            weakref.ref(x.untyped_storage()) for x in state.values() if x.shape == param.shape
        ]
        state.update({key: x.clone() for key, x in state.items()})
    gc.collect()
    assert len(old_storages) == (4 if dtype == torch.float32 else 7)
    assert not any(storage() is not None for storage in old_storages)


def test_state_offload_on_every_step_does_not_change_results():
    (model, optimizer), (expected_model, expected) = make_trained_model(1), make_trained_model(1)
    for step in range(1, 12):
        for state in optimizer.state.values():
            state.update({key: x.clone() for key, x in state.items()})
        train(model, optimizer, [step])
        train(expected_model, expected, [step])
    assert_bitwise_equal(model, expected_model)
    assert optimizer.report() == expected.report()


def test_step_count_can_be_set_to_python_number():
    model, optimizer = make_trained_model(3)
    for state in optimizer.state.values():
        state["step"] = 0
    train(model, optimizer, [3])
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}


@pytest.mark.parametrize("is_optimizer_pickled", [False, True])
def test_pickle_size_is_linear_in_param_count(is_optimizer_pickled):
    def measure_pickle_size(param_count):
        params = [nn.Parameter(torch.ones(64, 2)) for _ in range(param_count)]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = MiMuon(params, lr=0.02, normuon=True)
        optimizer.step()
        return len(pickle.dumps(optimizer if is_optimizer_pickled else optimizer.state_dict()))

    assert measure_pickle_size(100) < 10.5 * measure_pickle_size(10)


def test_write_to_state_dict_updates_optimizer_state():
    model, optimizer = make_trained_model(3)
    for state in optimizer.state_dict()["state"].values():
        state["step"].fill_(40)
    assert optimizer.state[model.up.weight]["step"] == 40


def test_state_dict_stays_valid_after_state_moves_to_shared_memory():
    (model, optimizer), (expected_model, expected) = (
        make_trained_model(3, normuon=True) for _ in "ab"
    )
    saved = optimizer.state_dict()["state"]
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.share_memory_()
    overwrites = [torch.full((size,), -1) for size in range(1, 9) for _ in range(200)]
    assert_bitwise_equal(saved, expected.state_dict()["state"])
    del overwrites  # these allocations reused any freed memory
    train(model, optimizer, [3])
    train(expected_model, expected, [3])
    assert_bitwise_equal(optimizer, expected)


def test_half_precision_params_tied_after_first_step_raise():
    a, b = (nn.Parameter(torch.ones(4, 6, dtype=torch.bfloat16)) for _ in "ab")
    a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
    optimizer = MiMuon([a, b], lr=0.02)
    optimizer.step()
    b.data = a.data
    before = a.detach().clone()
    for _ in range(2):
        with pytest.raises(ValueError, match="share memory"):
            optimizer.step()
    assert torch.equal(a, before)


@pytest.mark.parametrize(("shape", "kernel"), [((4, 6), "_fused_sgd_"), ((6,), "_fused_adamw_")])
def test_aliased_params_are_written_in_separate_kernel_launches(shape, kernel):
    buffer = torch.ones(shape)
    params = [nn.Parameter(buffer), nn.Parameter(buffer)]
    for param in params:
        param.grad = torch.ones_like(param)
    with (
        mock_torch_backend("cuda"),
        mock.patch.object(torch, kernel, wraps=getattr(torch, kernel)) as spy,
    ):
        MiMuon(params, lr=0.02).step()
    written_addresses = [[x.data_ptr() for x in call.args[0]] for call in spy.call_args_list]
    assert [count for x in written_addresses if (count := x.count(buffer.data_ptr()))] == [1, 1]
