"""cuSOLVER's batched eigensolver for CuPy arrays, through NVIDIA's package nvmath-python.

CuPy itself solves a stack by Jacobi's method, which is slow beyond 32 rows.
"""

from __future__ import annotations

from functools import cache

import cupy
import numpy as np
from nvmath.bindings import cublas, cusolver, cusolverDn

from mimuon_core.arrays import Array

from .ndarray import get_address


def eigvalsh(stack: Array) -> Array:
    """Return the ascending eigenvalues of a symmetric float64 stack, or NaN. Synchronizes.

    The stack must lie on the current device, and have fewer than 2³¹ elements.
    """
    count, dim_size, _ = stack.shape
    matrices = stack.copy()  # contiguous, for the solver to overwrite
    values, status = cupy.empty((count, dim_size), np.float64), cupy.empty(count, np.int32)
    handle, params = _get_handles(stack.device.id)
    cusolverDn.set_stream(handle, cupy.cuda.get_current_stream().ptr)
    float64 = cupy.cuda.runtime.CUDA_R_64F
    problem = (
        *(handle, params, cusolver.EigMode.NOVECTOR, cublas.FillMode.LOWER, dim_size),
        *(float64, get_address(matrices), dim_size, float64, get_address(values), float64),
    )
    device_bytes, host_bytes = cusolverDn.xsyev_batched_buffer_size(*problem, count)
    device_buffer, host_buffer = cupy.empty(device_bytes, np.uint8), np.empty(host_bytes, np.uint8)
    buffers = get_address(device_buffer), device_bytes, get_address(host_buffer), host_bytes
    cusolverDn.xsyev_batched(*problem, *buffers, get_address(status), count)
    cupy.cuda.get_current_stream().synchronize()  # `host_buffer` must outlive the solver
    return cupy.where(status[:, None] == 0, values, np.nan)


@cache
def _get_handles(device_id: int) -> tuple[int, int]:
    """Return a cuSOLVER handle and its parameters for the current device, whose id is the key."""
    return cusolverDn.create(), cusolverDn.create_params()
