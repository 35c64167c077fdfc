"""Counts a step's kernel launches and memory traffic, with no GPU: python -m benchmarks.work

The step runs on meta tensors, which have no values, so any device synchronization would raise.
Launches and bytes are derived from each operator's arguments, following torch's CUDA kernels.
A gap test compares a momentum's singular values, and a probe step also computes Σ⟨θ, g⟩.
"""

import math
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mimuon.adapters.executor import TensorGroupState
from mimuon.adapters.torch import MiMuon
from mimuon_core.state import HostState
from study.markdown import print_table

from . import workloads
from .mock_backend import mock_torch_backend

# The limits of one foreach kernel launch, from ATen's MultiTensorApply.cuh before CUDA 13.
BLOCK_SIZE, MAX_BLOCKS, MAX_TENSORS_BY_LIST_COUNT = 65536, 320, (110, 64, 48, 36, 30)
MAX_CAT_TENSORS = 64
BACKEND_NAMES = ("fused", "cuda", "other")
MATMUL_OPS = ("mm", "bmm", "addmm", "baddbmm")
#: The indices of the arguments that each fused kernel modifies.
MUTATED_ARGUMENTS = {"_fused_sgd_": [0], "_fused_adamw_": [0, 2, 3]}


class WorkCounter(TorchDispatchMode):
    """Counts launches, bytes moved outside matmuls, and peak temporary bytes (`workspace`)."""

    def __init__(self):
        super().__init__()
        self.launch_count = self.byte_count = self.workspace = self._live_bytes = 0
        self.solver_call_count = 0

    def record_triton_launch(self, name, byte_count, arguments):
        self.launch_count += 1
        self.byte_count += byte_count

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        result = None if name == "_fused_sgd_" else op(*args, **kwargs or {})  # no meta kernel
        if name == "_linalg_eigh":
            self.solver_call_count += 1
            self.workspace = max(self.workspace, self._live_bytes + args[0].nbytes)  # its copy
        inputs = flatten_tensors((args, kwargs))
        input_storages = {x.untyped_storage()._cdata for x in inputs}
        for x in flatten_tensors(result):
            if x.untyped_storage()._cdata not in input_storages:
                self._record_allocation(x.untyped_storage())
        if op.is_view or "empty" in name or name == "_unsafe_view":
            return result
        if name in MATMUL_OPS:  # addmm and baddbmm first copy the addend into the result
            self.launch_count += 1 + ("add" in name)
            self.byte_count += 2 * count_bytes(result) * ("add" in name)
            return result
        is_foreach = name.startswith(("_foreach", "_fused"))
        self.launch_count += (
            count_foreach_launches(name, args) if is_foreach else count_launches(name, args, kwargs)
        )
        skips_first_input = name.endswith(("copy_", "fill_", "_like")) or name.startswith("new_")
        outputs = [args[i] for i in MUTATED_ARGUMENTS.get(name, [0])] if name[-1] == "_" else result
        self.byte_count += (
            count_bytes(args[skips_first_input:])
            + count_bytes(outputs)
            + 2 * count_bytes(get_promotion_copies(name, args, kwargs))
        )
        return result

    def _record_allocation(self, storage):
        self._update_live_bytes(storage.nbytes())
        weakref.finalize(storage, self._update_live_bytes, -storage.nbytes())

    def _update_live_bytes(self, delta):
        self._live_bytes += delta
        self.workspace = max(self.workspace, self._live_bytes)


def flatten_tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def count_bytes(tree):
    """Return the bytes of all tensors in `tree`. A broadcast axis counts once."""
    return sum(
        x.itemsize * math.prod(n for n, stride in zip(x.shape, x.stride()) if stride)
        for x in flatten_tensors(tree)
    )


def get_promotion_copies(name, args, kwargs):
    """Return the temporary copies that an operator makes for type promotion."""
    if name == "linalg_vector_norm" and (dtype := (kwargs or {}).get("dtype")):
        return [args[0].to(dtype)]
    if name == "where" and args[1].dtype != args[2].dtype:
        return [min(args[1:], key=lambda x: x.itemsize).to(torch.result_type(*args[1:]))]
    return []


def count_launches(name, args, kwargs):
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / MAX_CAT_TENSORS)
    return 1 + len(get_promotion_copies(name, args, kwargs))


def count_foreach_launches(name, args):
    lists = [x for x in args if isinstance(x, list) and flatten_tensors(x)]
    lists = lists[:4] if name == "_fused_adamw_" else lists  # the fifth holds the step counts
    has_one_dtype = len({x.dtype for x in flatten_tensors(lists)}) == 1 or name == "_foreach_copy_"
    if not (has_one_dtype and all(map(has_same_dense_layout, zip(*lists)))):
        return len(lists[0])
    block_count = sum(math.ceil(x.numel() / BLOCK_SIZE) for x in lists[0])
    launch_count = max(
        block_count / MAX_BLOCKS, len(lists[0]) / MAX_TENSORS_BY_LIST_COUNT[len(lists) - 1]
    )
    # A norm also zeroes its output and sums its blocks.
    return math.ceil(launch_count) + 2 * (name == "_foreach_norm")


def has_same_dense_layout(tensors):
    """Return whether all `tensors` are dense, with the same shape and strides."""
    dense = torch.empty_like(tensors[0])
    layouts = {
        (x.shape, *(s for s, n in zip(x.stride(), x.shape) if n > 1)) for x in (dense, *tensors)
    }
    return len(layouts) == 1


@contextmanager
def mock_device_state(backend_name, is_gap_test_pending, is_probe_step=False):
    """Mock a backend on meta tensors: every matrix passed its gap test, and no step was skipped."""

    def read_host_state(group):
        if group.state is None:
            return None
        matrix_count = len(group.state.step)
        step = 0 if is_probe_step else 1
        return HostState(
            [step] * matrix_count,
            [True] * matrix_count,
            [is_gap_test_pending] * matrix_count,
            [0.0] * matrix_count,
        )

    with (
        mock_torch_backend(backend_name, "meta") as backend,
        mock.patch.object(backend, "copy_to_host_async", lambda x: lambda: [0] * len(x)),
        mock.patch.object(TensorGroupState, "_read_host_state", read_host_state),
    ):
        yield


def count_step_work(
    make_optimizer,
    shapes,
    dtype,
    backend_name="cuda",
    channels_last=False,
    is_gap_test_pending=False,
    is_probe_step=False,
):
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    if channels_last:
        params = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in params]
    for param in params:
        param.requires_grad_().grad = torch.empty_like(param)
    kernel_context = nullcontext()
    if backend_name == "fused":  # only this one needs Triton
        from .kernel_work import mock_kernels

        kernel_context = mock_kernels(lambda *launch: counter.record_triton_launch(*launch))
    with (
        mock_device_state(backend_name, is_gap_test_pending, is_probe_step),
        kernel_context,
    ):
        optimizer = make_optimizer(params, lr=0.02, weight_decay=0.01)
        for _ in range(2):  # the first step initializes the state
            with WorkCounter() as counter:
                optimizer.step()
    return counter


def count_torch_muon_work(shapes, dtype):
    matrix_shapes = [(shape[0], math.prod(shape[1:])) for shape in shapes]
    return count_step_work(partial(torch.optim.Muon, nesterov=False), matrix_shapes, dtype)


def count_adamw_work(shapes, dtype, backend_name, channels_last):
    return count_step_work(
        partial(MiMuon, adamw=["*"], adamw_weight_decay=0.01),
        shapes,
        dtype,
        backend_name,
        channels_last,
    )


def main():
    rows, adamw_rows = [], []
    for model, adamw_shapes in workloads.ADAMW_WORKLOADS.items():
        shapes = workloads.GPU_WORKLOADS[model]
        element_count = sum(map(math.prod, shapes))
        for dtype in (torch.float32, torch.bfloat16):
            labels = [model, str(dtype).removeprefix("torch.")]
            counters = {"torch.optim.Muon": count_torch_muon_work(shapes, dtype)}
            count_work = partial(count_step_work, MiMuon, shapes, dtype)
            for name in BACKEND_NAMES:
                counters[f"MiMuon, {name}"] = count_work(name)
            for name in BACKEND_NAMES[:2]:
                counters[f"MiMuon, {name}, probe step"] = count_work(name, is_probe_step=True)
                counters[f"MiMuon, {name}, gap test"] = count_work(name, is_gap_test_pending=True)
            rows += [
                [
                    *labels,
                    name,
                    counter.launch_count,
                    f"{counter.byte_count / element_count:.0f}",
                    f"{counter.workspace / 2**30:.2f}",
                    counter.solver_call_count,
                ]
                for name, counter in counters.items()
            ]
            adamw_counters = (
                count_adamw_work(adamw_shapes, dtype, backend_name, channels_last)
                for backend_name in BACKEND_NAMES
                for channels_last in (0, 1)
            )
            adamw_rows.append([*labels, *(counter.launch_count for counter in adamw_counters)])
    columns = ["launches", "bytes per element", "workspace, GiB", "eigensolver calls"]
    print_table(["model", "dtype", "optimizer", *columns], rows)
    columns = [label for name in BACKEND_NAMES for label in (name, "channels_last")]
    print_table(["AdamW's launches", "dtype", *columns], adamw_rows)


if __name__ == "__main__":
    main()
