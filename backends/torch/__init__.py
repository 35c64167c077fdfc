"""The torch backends, with one instance per device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from mimuon_core.backend import Backend
from mimuon_core.skip_monitor import warn_at_caller

from ..gpu_kernels import are_gpu_kernels_requested
from .accelerator import AcceleratorBackend
from .base import TorchBackend
from .cpu import CpuBackend
from .cuda import CudaBackend

_backends: dict[torch.device, TorchBackend] = {}


def get_backend(device: torch.device) -> TorchBackend:
    """Return the backend of `device`, which is chosen once per process."""
    if device not in _backends:
        _backends[device] = _select_backend_class(device)(device)
    return _backends[device]


def _select_backend_class(device: torch.device) -> Callable[[torch.device], TorchBackend]:
    if device.type != "cuda":
        return CpuBackend if device.type == "cpu" else AcceleratorBackend
    if are_gpu_kernels_requested() and _can_run_triton(device):
        from .fused import FusedCudaBackend

        return FusedCudaBackend
    return CudaBackend


def _can_run_triton(device: torch.device) -> bool:
    # Triton has no tensor cores below sm_80, and the tiles are sized for NVIDIA's shared memory.
    if torch.version.hip or torch.cuda.get_device_properties(device).major < 8:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # compiles Triton's C extension
    except Exception as error:  # the type depends on what is missing
        message = f"MIMUON_GPU_KERNELS=1 has no effect, since Triton cannot run: {error!r}"
        warn_at_caller(message, RuntimeWarning)
        return False
    return True


def apply(function: Callable[..., torch.Tensor], x: torch.Tensor, config: Any) -> torch.Tensor:
    """Return `function(backend, x, config)`, on the device's backend if possible.

    Under autograd or `torch.compile`, it uses the generic Array API backend.
    """
    is_differentiated = x.requires_grad or forward_ad.unpack_dual(x).tangent is not None
    if is_differentiated or torch.compiler.is_compiling():  # oneDNN and Triton have no derivative
        return function(Backend.of(x), x, config)
    backend = get_backend(x.device)
    with backend.use_device():
        return function(backend, x, config)
