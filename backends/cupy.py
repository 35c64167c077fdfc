"""The CuPy backend. Kernels run on the current stream, and conditions stay on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from typing import Any

import array_api_compat.cupy
import cupy
import cupyx
import numpy as np

from mimuon_core.arrays import Array, Arrays, Scalars, broadcast_scalars, map_scalars
from mimuon_core.backend import (
    GPU_BUCKET_BYTES,
    GPU_CHUNK_ELEMENTS,
    GPU_PADDING_COST,
    GPU_SOLVER_BYTES,
)

from .gpu_kernels import are_gpu_kernels_requested
from .ndarray import NdarrayBackend, get_address

# CuPy's batched eigensolver uses the Jacobi method, which suits only small matrices.
_MAX_JACOBI_DIM = 32


class CuPyBackend(NdarrayBackend):
    """CuPy on one GPU, with fused elementwise kernels and half-precision cuBLAS matmuls."""

    bucket_bytes = GPU_BUCKET_BYTES
    solver_bytes = GPU_SOLVER_BYTES
    padding_cost = GPU_PADDING_COST
    chunk_elements = GPU_CHUNK_ELEMENTS
    eigenvector_cost = math.inf
    fuse = staticmethod(cupy.fuse)

    def __init__(self, device_id: int) -> None:
        # Arrays are allocated on the current device, which `use_device` sets.
        super().__init__(array_api_compat.cupy, on_host=False, has_float64=True)
        self._device_id = device_id
        self._has_nvmath = not cupy.cuda.runtime.is_hip and find_spec("nvmath") is not None
        # Some AMD GPUs flush float16 subnormals to zero, and CuPy has no bfloat16 alternative.
        self.iteration_dtype = "float32" if cupy.cuda.runtime.is_hip else "float16"
        self._in_flight: list[tuple[Any, Array]] = []  # (event, array) of each pending copy

    def use_device(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self._device_id)

    def to_device(self, x: Array) -> Array:
        if x.device == cupy.cuda.Device(self._device_id):
            return x
        with x.device:
            source_ready = cupy.cuda.get_current_stream().record()
        with self.use_device():
            cupy.cuda.get_current_stream().wait_event(source_ready)
            copy = cupy.empty(x.shape, x.dtype)
            copy.data.copy_from_device_async(x.data, x.nbytes)
            # Otherwise the source device could reuse the memory before it is read.
            self._retain_until_done(x)
        return copy

    def copy_to_host_async(self, x: Array) -> Callable[[], list[Any]]:
        copy = cupy.asnumpy(x, out=cupyx.empty_pinned(x.shape, x.dtype), blocking=False)
        copy_done = self._retain_until_done(copy)

        def wait_for_values() -> Any:
            copy_done.synchronize()
            return copy.tolist()

        return wait_for_values

    def _retain_until_done(self, x: Array) -> Any:
        """Keep `x` alive until the work queued so far completes, and return an event for that.

        The backend holds the reference, so this works even if the optimizer is deleted.
        """
        event = cupy.cuda.get_current_stream().record()
        pending = [(other, array) for other, array in self._in_flight if not other.done]
        self._in_flight = [*pending, (event, x)]
        return event

    def _compute_matrix_abs_max(self, x: Array) -> Array:
        # Reduce one axis at a time. Otherwise a single thread block would reduce each matrix.
        return _compute_row_abs_max(x).max(axis=-1)

    def _compute_array_abs_max(self, arrays: Arrays, dtype: Any) -> Array:
        maxima = []
        for x in arrays:
            if x.ndim > 1:
                maxima.append(_compute_row_abs_max(x.reshape(len(x), -1)).max())
            else:
                maxima.append(_compute_row_abs_max(x.reshape(-1)))
        return self.cast(cupy.stack(maxima), dtype)

    def _lerp(self, arrays: Arrays, others: Arrays, beta: Scalars) -> Arrays:
        return [
            _compute_weighted_sum(a, factor, b, 1 - factor)
            for a, b, factor in zip(arrays, others, broadcast_scalars(beta))
        ]

    def _lerp_(
        self, arrays: Arrays, others: Arrays, beta: Scalars, found_inf: Array | None
    ) -> None:
        self._axpby_(arrays, beta, others, map_scalars(beta, lambda x: 1 - x), found_inf)

    def _axpby_(
        self, ys: Arrays, b: Scalars, xs: Arrays, a: Scalars, found_inf: Array | None
    ) -> None:
        for operands in zip(ys, broadcast_scalars(b), xs, broadcast_scalars(a)):
            _axpby_masked_(*operands, False if found_inf is None else found_inf)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.itemsize > 2:
            return a @ b
        if cupy.cuda.runtime.is_hip:
            return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
        out = cupy.empty((*a.shape[:2], b.shape[2]), a.dtype)
        return _launch_half_gemm(a, b, out, alpha=1, beta=0)

    def evaluate_matrix_polynomial(self, x: Array, a: float, b: float, c: float) -> Array:
        if x.itemsize > 2 or cupy.cuda.runtime.is_hip:
            return super().evaluate_matrix_polynomial(x, a, b, c)
        result = _launch_half_gemm(x, x, x.copy(), alpha=c, beta=b)
        diagonals = result.reshape(len(result), -1)[:, :: result.shape[1] + 1]
        diagonals += np.float32(a)
        return result

    def eigh(self, x: Array, *, compute_vectors: bool) -> tuple[Array, Array | None]:
        if self._has_nvmath and are_gpu_kernels_requested() and not compute_vectors:
            from .cusolver import eigvalsh

            return self._solve(lambda stack: (eigvalsh(stack), None), x)
        if x.shape[1] <= _MAX_JACOBI_DIM and not compute_vectors:
            return super().eigh(x, compute_vectors=False)

        def solve_unbatched(stack: Array) -> tuple[Array, Array | None]:
            if not compute_vectors:
                return cupy.stack(list(map(self.xp.linalg.eigvalsh, stack))), None
            values, vectors = zip(*map(self.xp.linalg.eigh, stack))
            return cupy.stack(values), cupy.stack(vectors)

        return self._solve(solve_unbatched, x)


@cupy.fuse
def _compute_row_abs_max(x: Array) -> Array:
    return cupy.max(cupy.abs(x), axis=-1)


@cupy.fuse
def _compute_weighted_sum(a: Array, a_factor: float, b: Array, b_factor: float) -> Array:
    return a_factor * a + b_factor * b


@cupy.fuse
def _axpby_masked_(y: Array, b: float, x: Array, a: float, found_inf: Array) -> None:
    y[...] = cupy.where(found_inf, y, _compute_weighted_sum(y, b, x, a))


def _launch_half_gemm(a: Array, b: Array, out: Array, *, alpha: float, beta: float) -> Array:
    """Compute out ← alpha·a·b + beta·out in one cuBLAS call, and return `out`.

    The operands are in half precision, and are accumulated in float32. CuPy's batched matmul copies
    a transposed operand, and up to CuPy 14.2 does not use the tensor cores.
    """
    cublas, runtime = cupy.cuda.cublas, cupy.cuda.runtime
    data_type = runtime.CUDA_R_16F if a.dtype == np.float16 else runtime.CUDA_R_16BF
    a, b = _to_dense(a), _to_dense(b)

    def get_transpose_op(x: Array) -> int:
        return cublas.CUBLAS_OP_N if x.flags.c_contiguous else cublas.CUBLAS_OP_T

    def get_operand_arguments(x: Array) -> tuple[int, ...]:
        _, row_count, column_count = x.shape
        leading_dim = column_count if x.flags.c_contiguous else row_count
        return get_address(x), data_type, leading_dim, row_count * column_count

    # cuBLAS is column-major, so it sees every matrix transposed. It therefore computes bᵀ·aᵀ.
    matrix_count, row_count, column_count = out.shape
    factors = np.array([alpha, beta], np.float32)
    cublas.gemmStridedBatchedEx(
        cupy.cuda.get_cublas_handle(),
        get_transpose_op(b),
        get_transpose_op(a),
        column_count,
        row_count,
        a.shape[2],
        get_address(factors[:1]),
        *get_operand_arguments(b),
        *get_operand_arguments(a),
        get_address(factors[1:]),
        *get_operand_arguments(out),
        matrix_count,
        cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )
    return out


def _to_dense(x: Array) -> Array:
    """Return the stack `x` in a dense row-major or column-major layout, copying it if needed."""
    return x if x.flags.c_contiguous or x.mT.flags.c_contiguous else x.copy()


get_backend = cache(CuPyBackend)


def apply(function: Callable[..., Array], x: Array, config: Any) -> Array:
    """Return `function(backend, x, config)`, with the backend of the device that holds `x`."""
    backend = get_backend(x.device.id)
    with backend.use_device():
        return function(backend, x, config)
