"""A fake CuPy on top of NumPy. It tests the backend's logic, but no GPU behavior."""

import importlib
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from unittest import mock

import array_api_compat
import numpy as np

CUBLAS_CODES = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_GEMM_DEFAULT": -1,
}


@contextmanager
def patch_modules(fake_modules, dependents):
    """Reimport `dependents` against `fake_modules`, and restore `sys.modules` on exit."""
    original_modules = {name: sys.modules.pop(name, None) for name in (*fake_modules, *dependents)}
    sys.modules.update(fake_modules)
    try:
        with ExitStack() as stack:
            for parent, _, child in (name.rpartition(".") for name in dependents):
                package = importlib.import_module(parent)
                stack.enter_context(mock.patch.object(package, child, None, create=True))
            yield
    finally:
        for name, module in original_modules.items():
            sys.modules.pop(name, None)
            if module is not None:
                sys.modules[name] = module


class Device(nullcontext):
    def __init__(self, device_id=0):
        super().__init__()
        self.id = device_id

    def __eq__(self, other):
        return other == "cpu" or self.id == other.id  # NumPy arrays count as on GPU 0


class FakeCupyArray(np.ndarray):
    """A NumPy array whose `device` is GPU 0."""

    device = Device()


def _copy_to_numpy(x, out=None, blocking=True):
    if out is None:
        return np.array(x)
    out[...] = x
    return out


def view_memory(address, dtype, shape=(), strides=None):
    """Return a writable array on the memory at `address`. `dtype` is a string such as "<f8"."""
    layout = {"data": (address, False), "typestr": dtype, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


def _simulate_gemm(handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
    """Simulate cublasGemmStridedBatchedEx in half precision. Matrices are column-major."""
    a, b, (beta, *c), (batch_count, compute_type, algorithm) = (
        rest[:4],
        rest[4:8],
        rest[8:13],
        rest[13:],
    )
    assert compute_type == CUBLAS_CODES["CUBLAS_COMPUTE_32F"]
    assert algorithm == CUBLAS_CODES["CUBLAS_GEMM_DEFAULT"]

    def read_stack(is_transposed, row_count, column_count, address, dtype, leading_dim, stride):
        if is_transposed:
            return read_stack(
                False, column_count, row_count, address, dtype, leading_dim, stride
            ).mT
        assert leading_dim >= row_count
        return view_memory(
            address, "<u2", (batch_count, row_count, column_count), (2 * stride, 2, 2 * leading_dim)
        ).view(dtype)

    out = read_stack(False, m, n, *c)
    result = read_stack(transpose_a, m, k, *a).astype("f") @ read_stack(
        transpose_b, k, n, *b
    ).astype("f")
    out[...] = view_memory(alpha, "<f4") * result + (
        view_memory(beta, "<f4") * out if view_memory(beta, "<f4") else 0
    )


@contextmanager
def mock_cupy():
    event = SimpleNamespace(synchronize=lambda: None, done=True)
    stream = SimpleNamespace(record=lambda: event)
    cuda = SimpleNamespace(
        Device=Device,
        get_current_stream=lambda: stream,
        get_cublas_handle=int,
        cublas=SimpleNamespace(gemmStridedBatchedEx=_simulate_gemm, **CUBLAS_CODES),
        runtime=SimpleNamespace(is_hip=False, CUDA_R_16F="float16", CUDA_R_16BF="bfloat16"),
    )
    fake = ModuleType("cupy")
    numpy_names = ("abs", "asarray", "empty", "generic", "max", "stack", "where")
    vars(fake).update({name: getattr(np, name) for name in numpy_names})
    vars(fake).update(
        cuda=cuda, asnumpy=_copy_to_numpy, fuse=lambda function: function, ndarray=FakeCupyArray
    )
    fake_modules = {
        "cupy": fake,
        "cupyx": SimpleNamespace(empty_pinned=np.empty),
        "array_api_compat.cupy": np,
    }
    with (
        mock.patch.object(array_api_compat, "cupy", np, create=True),
        patch_modules(fake_modules, ["mimuon.backends.cupy", "mimuon.adapters.cupy"]),
    ):
        yield fake
