"""What a step of the fused CUDA backend launches: its arguments and its memory traffic."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from benchmarks import kernel_work
from benchmarks.mock_backend import mock_torch_backend
from benchmarks.work import flatten_tensors, mock_device_state
from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch import fused

pytestmark = pytest.mark.slow


class LaunchRecorder(TorchDispatchMode):
    """Records each launch, with a tensor as its layout and the identity of its storage.

    A storage that the step allocates is numbered, since a CUDA graph gives it a fixed address.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.upload_targets = [], set()
        self._temporaries, self._storages = {}, []

    def _describe(self, x):
        if not isinstance(x, torch.Tensor):
            return x
        self._storages.append(storage := x.untyped_storage())  # so that no identity is reused
        identity = self._temporaries.get(storage._cdata, storage._cdata)
        return identity, x.storage_offset(), x.shape, x.stride()

    def record_launch(self, name, _, arguments):
        self.launches.append((name, tree_map(self._describe, arguments)))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        inputs = flatten_tensors((args, kwargs))
        if op is torch.ops.aten.copy_.default and args[1].is_cpu:
            self.upload_targets.add(self._describe(args[0])[0])
        elif op.namespace == "aten" and not op.is_view:
            self.record_launch(op, 0, (args, kwargs))
        input_storages = {x.untyped_storage()._cdata for x in inputs}
        for storage in (x.untyped_storage() for x in flatten_tensors(result) if not x.is_cpu):
            if storage._cdata not in input_storages:
                self._storages.append(storage)
                self._temporaries[storage._cdata] = f"temporary {len(self._temporaries)}"
        return result


def record_steps(backend_name, is_probe_step, dtype):
    """Return the recorders of two steps, with new gradients and another learning rate in each.

    The tensors are on the meta device, where reading a value raises.
    """
    shapes = [(64, 256), (64, 256), (32, 32), (64,)]
    params = [torch.empty(x, dtype=dtype, device="meta", requires_grad=True) for x in shapes]
    recorders = []
    with (
        mock_device_state(backend_name, is_gap_test_pending=False, is_probe_step=is_probe_step),
        kernel_work.mock_kernels(lambda *launch: recorders[-1].record_launch(*launch)),
    ):
        optimizer = MiMuon(params, 0.02, weight_decay=0.1, adamw_weight_decay=0.1, nesterov=True)
        for step in range(3):
            optimizer.zero_grad()
            for param in params:
                param.grad = torch.empty_like(param)
            optimizer.param_groups[0]["lr"] *= 0.9
            if is_probe_step and step == 1:  # it passes lr to torch's operators, as a float too
                optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
            recorders.append(LaunchRecorder())
            with recorders[-1]:
                optimizer.step()
    return recorders[1:]


@pytest.mark.parametrize("is_probe_step", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_step_without_gap_test_has_no_host_read_and_no_changing_argument(is_probe_step, dtype):
    first, second = record_steps("fused", is_probe_step, dtype)
    assert {"param_kernel", "adamw_kernel"} < {name for name, _ in first.launches}
    assert first.launches == second.launches
    assert first.upload_targets == second.upload_targets
    assert not any(isinstance(target, str) for target in first.upload_targets)


def test_recorder_detects_changing_arguments_of_default_primitives():
    first, second = record_steps("other", False, torch.float32)
    assert first.launches != second.launches


@pytest.mark.may_skip
@pytest.mark.parametrize(("dtype", "nesterov"), [(torch.float32, False), (torch.bfloat16, True)])
def test_benchmark_byte_counts_match_interpreter(dtype, nesterov):
    if torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU")
    from triton.runtime.interpreter import InterpreterBuilder

    byte_counts, names, launch = [], set(), fused._launch_kernel

    def count_bytes(method, mask_index):
        def access_memory(builder, pointers, *arguments):
            if pointers.data.size > 1:  # not a scalar of the table
                itemsize = pointers.get_element_ty().primitive_bitwidth // 8
                byte_counts.append(itemsize * arguments[mask_index].data.sum())
            return method(builder, pointers, *arguments)

        return access_memory

    def check_launch(kernel, table, work, *arguments):
        byte_counts.clear()
        launch(kernel, table, work, *arguments)
        expected = kernel_work.count_bytes_per_element(kernel, table, arguments)
        assert sum(byte_counts) == expected * 64, kernel.__name__
        names.add(kernel.__name__)

    params = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in [(4, 16), (64,)]]
    for param in params:
        param.grad = torch.ones_like(param)
    with (
        mock_torch_backend("fused"),
        mock.patch.object(fused, "_launch_kernel", check_launch),
        mock.patch.multiple(
            InterpreterBuilder,
            create_masked_load=count_bytes(InterpreterBuilder.create_masked_load, 0),
            create_masked_store=count_bytes(InterpreterBuilder.create_masked_store, 1),
        ),
    ):
        MiMuon(params, lr=0.02, nesterov=nesterov).step()
    assert len(names) == 6
