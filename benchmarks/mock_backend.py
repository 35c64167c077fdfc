"""Selects torch's backend for benchmarks and tests, also on a machine without an accelerator."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from mimuon_core.backend import GPU_SOLVER_BYTES


@contextmanager
def mock_torch_backend(backend_name, tensor_device="cpu", **properties):
    """Install the backend "cuda", "fused" or "other" for the tensors on `tensor_device`."""
    import torch

    from mimuon.backends import torch as backends

    base_class = backends.AcceleratorBackend if backend_name == "other" else backends.CudaBackend
    if backend_name == "fused":
        from mimuon.backends.torch.fused import FusedCudaBackend as base_class
    device, properties = torch.device(tensor_device), SimpleNamespace(**properties)
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
        backend = type(base_class.__name__, (base_class,), {"is_capturing": False})(device)
    backend.has_float64 = backend_name != "other"
    backend.solver_bytes = GPU_SOLVER_BYTES if backend.has_float64 else 0
    with mock.patch.dict(backends._backends, {device: backend}):
        yield backend


@contextmanager
def set_gpu_kernels(is_enabled):
    """Set MIMUON_GPU_KERNELS for the optimizers that take their first step in this context."""
    from mimuon.backends import torch as backends

    with (
        mock.patch.dict(os.environ, MIMUON_GPU_KERNELS=str(int(is_enabled))),
        mock.patch.dict(backends._backends, clear=True),
    ):
        yield
