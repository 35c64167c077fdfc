"""The NumPy backend. Matmuls and solvers run on the BLAS library's threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from mimuon_core.arrays import Array, Arrays
from mimuon_core.backend import MAX_BLAS_SUM
from mimuon_core.planning.views import BucketGroup

from .host import (
    allocate,
    choose_block_width,
    estimate_blocked_cost,
    fill_symmetric,
    run_in_workspace,
)
from .ndarray import NdarrayBackend

T = TypeVar("T")


class NumPyBackend(NdarrayBackend):
    """NumPy, with blocked symmetric matmuls and a workspace for large temporaries."""

    max_matmul_length = MAX_BLAS_SUM

    def __init__(self) -> None:
        super().__init__(np, "cpu", on_host=True, has_float64=True)

    def use_device(self) -> AbstractContextManager[Any]:
        # The step handles overflow and NaN, so NumPy need not warn about them.
        return np.errstate(all="ignore")

    @property
    def rounds_float32_matmul(self) -> bool:
        return False

    def map_bucket_groups(
        self,
        function: Callable[[BucketGroup], T],
        groups: Sequence[BucketGroup],
        *,
        may_solve: bool,
    ) -> list[T]:
        return [run_in_workspace(function, group) for group in groups]

    def _stack(self, arrays: Arrays) -> Array:
        return np.stack(arrays, out=allocate((len(arrays), *arrays[0].shape), arrays[0].dtype))

    def compute_norm(self, x: Array) -> Array:
        if x.shape[-1] > MAX_BLAS_SUM:  # einsum's rounding error is too large for such a long row
            return super().compute_norm(x)
        return np.sqrt(np.einsum("kij,kij->ki", x, x).sum(axis=-1))

    def matmul(self, a: Array, b: Array) -> Array:
        if a.itemsize == 2:  # BLAS has no half precision; accumulate in float32, like a tensor core
            return self.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
        # Square results are small and frequent, so they use the heap.
        shape = *a.shape[:2], b.shape[2]
        return np.matmul(a, b, out=None if shape[1] == shape[2] else allocate(shape, a.dtype))

    def symmetric_matmul(self, a: Array, b: Array) -> Array:
        matrix_count, dim_size, _ = a.shape
        width = choose_block_width(dim_size)
        if b is a or width == dim_size:  # NumPy dispatches a·aᵀ to BLAS syrk
            return self.matmul(a, b.mT)
        result = np.empty((matrix_count, dim_size, dim_size), a.dtype)
        return fill_symmetric(result, width, lambda i, j: self.matmul(a[:, i], b[:, j].mT))

    def evaluate_matrix_polynomial(self, x: Array, a: float, b: float, c: float) -> Array:
        if x.itemsize == 2:
            return super().evaluate_matrix_polynomial(x, a, b, c)
        result = self.symmetric_matmul(x, x)
        result *= c
        result += b * x
        np.einsum("kii->ki", result)[...] += a
        return result

    def get_symmetric_cost(self, dim_size: int) -> float:
        return min(0.8, estimate_blocked_cost(dim_size, choose_block_width(dim_size)))


def apply(function: Callable[..., Array], x: Array, config: Any) -> Array:
    """Return `function(backend, x, config)` on the NumPy backend."""
    backend = NumPyBackend()
    with backend.use_device():
        return function(backend, x, config)
