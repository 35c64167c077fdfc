"""The torch backend for CPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mimuon_core.arrays import Arrays, Scalar
from mimuon_core.backend import MAX_BLAS_SUM, Backend, StackFunction
from mimuon_core.planning.views import Bucket, BucketGroup

from ..host import (
    allocate,
    choose_block_width,
    estimate_blocked_cost,
    fill_symmetric,
    run_in_workspace,
)
from . import thread_pool
from .base import TorchBackend

T = TypeVar("T")

_MIN_BLOCKED_DIM = 768  # below this, blocking is slower wherever MKL runs at full speed
_ONEDNN_MIN_VOLUME = 2**22  # m·n·k; below this, one batched call is faster
_MAX_CACHED_VIEW_SIZE = 2**10  # in elements; up to it, a copy is cheaper than a new tensor object


class CpuBackend(TorchBackend):
    """Adds blocked symmetric matmuls, oneDNN on AMD, a workspace, and a bucket per core."""

    eigenvector_cost = Backend.eigenvector_cost
    max_matmul_length = MAX_BLAS_SUM

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, on_host=True, has_float64=True)
        # Only AMD processors have SSE4a. Older torch releases lack `get_capabilities`.
        get_capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
        self._is_amd = bool(get_capabilities().get("sse4a"))
        # torch.mm uses MKL, which runs at half speed on AMD's AVX-512, but beats oneDNN on Intel.
        self._has_onednn = (
            torch.backends.mkldnn.is_available()
            and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # private; may be removed
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
            and self._is_amd
        )
        self._has_bfloat16 = has_bfloat16()

    def map_bucket_groups(
        self,
        function: Callable[[BucketGroup], T],
        groups: Sequence[BucketGroup],
        *,
        may_solve: bool,
    ) -> list[T]:
        function = partial(run_in_workspace, function)
        if len(groups) == 1:
            return [function(groups[0])]
        buckets = (group.buckets[0] for group in groups)
        sizes = tuple((len(bucket.matrix_indices), bucket.views[0].shape) for bucket in buckets)
        return thread_pool.map_buckets(function, groups, sizes, may_solve)

    def map_bucket(
        self, function: StackFunction, bucket: Bucket, arrays: Arrays, entries: Any
    ) -> tuple[Arrays, Any]:
        """Stack tiny matrices in a buffer cached on the bucket, and reuse its per-matrix views."""
        # The views depend on which gradients are None.
        if bucket.cache.get("views") is not bucket.views:
            bucket.cache.update(views=bucket.views, buffer=None)
            is_tiny = arrays[0].numel() <= _MAX_CACHED_VIEW_SIZE and type(arrays[0]) is Tensor
            if is_tiny and self._has_uniform_matrices(bucket.views, arrays):
                buffer = arrays[0].new_empty((len(arrays), *arrays[0].shape))
                bucket.cache.update(buffer=buffer, outputs=buffer.unbind())
        if (buffer := bucket.cache["buffer"]) is None:
            return super().map_bucket(function, bucket, arrays, entries)
        stack = torch.stack(list(arrays), out=buffer).view(len(arrays), *bucket.views[0].shape)
        result, stats = function(stack, entries)
        stack.copy_(result)
        return bucket.cache["outputs"], stats

    def _stack(self, arrays: Arrays) -> Tensor:
        return torch.stack(list(arrays), out=_allocate((len(arrays), *arrays[0].shape), arrays[0]))

    def is_statically_true(self, condition: Scalar) -> bool:
        if isinstance(condition, bool):
            return condition
        return bool(condition if condition.ndim == 0 else condition.all())

    def _compute_array_norms(self, arrays: Arrays) -> Tensor:
        # On a CPU, a foreach kernel makes one call per tensor, so stack the small ones.
        return self._reduce_arrays(
            partial(torch.linalg.vector_norm, dim=1), torch._foreach_norm, arrays
        )

    def _compute_array_abs_max(self, arrays: Arrays, dtype: Any) -> Tensor:
        # Norms are faster, and sufficient unless their squares overflow or underflow.
        norms = self._compute_array_norms(arrays)
        if all(0 < norm < 1e15 for norm in norms.tolist()):
            return self.cast(norms, dtype)
        bounds = torch.stack([bound for x in arrays for bound in torch.aminmax(x)])
        return bounds.view(-1, 2).abs().amax(dim=1).to(dtype)

    @property
    def rounds_float32_matmul(self) -> bool:
        return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]

    def get_symmetric_cost(self, dim_size: int) -> float:
        return estimate_blocked_cost(dim_size, self._get_block_width(dim_size))

    def symmetric_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not self._is_native_dtype(a.dtype):  # emulated half precision is many times slower
            upcast_a = a.float()
            upcast_b = upcast_a if b is a else b.float()
            return self.symmetric_matmul(upcast_a, upcast_b).to(a.dtype)
        if self._get_block_width(a.shape[1], a.dtype) == a.shape[1]:
            return super().symmetric_matmul(a, b)
        x = self._prepare_operand(a)
        y = x if b is a else self._prepare_operand(b)
        return self._fill_symmetric(
            a, lambda i, j: self.matmul(_slice_rows(x, i), _slice_rows(y, j).mT)
        )

    def evaluate_matrix_polynomial(self, x: Tensor, a: float, b: float, c: float) -> Tensor:
        dim_size, dtype = x.shape[1], x.dtype
        if not self._is_native_dtype(dtype):
            return self.evaluate_matrix_polynomial(x.float(), a, b, c).to(dtype)
        if self._should_use_onednn(x, dim_size):
            square = self.symmetric_matmul(x, x)
            return self._add_identity_(square.mul_(c).add_(x, alpha=b), a)
        if self._get_block_width(dim_size, dtype) == dim_size:
            return super().evaluate_matrix_polynomial(x, a, b, c)

        def compute_block(rows: slice, columns: slice) -> Tensor:
            left, right = _slice_rows(x, rows), _slice_rows(x, columns).mT
            return torch.baddbmm(x[:, rows, columns], left, right, beta=b, alpha=c)

        return self._add_identity_(self._fill_symmetric(x, compute_block), a)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not self._is_native_dtype(a.dtype):
            return self.matmul(a.float(), b.float()).to(a.dtype)
        if not self._should_use_onednn(a, b.shape[2]):
            # Square results are small and frequent, so they use the heap.
            shape = a.shape[0], a.shape[1], b.shape[2]
            return torch.bmm(a, b, out=None if shape[1] == shape[2] else _allocate(shape, a))
        # If its second operand is not contiguous, oneDNN falls back to a far slower loop.
        linear = torch.ops.mkldnn._linear_pointwise.default
        pairs = ((x, y.T if y.is_contiguous() else y.T.contiguous()) for x, y in zip(a, b))
        return _stack_matrices([linear(x, y, None, "none", [], "") for x, y in pairs])

    def _get_block_width(self, dim_size: int, dtype: torch.dtype = torch.float32) -> int:
        # Narrow blocks are faster only where matmuls are slow and run on a single thread.
        if dtype == torch.bfloat16:
            return choose_block_width(dim_size, min_width=256)
        if dim_size < _MIN_BLOCKED_DIM and not self._is_amd:
            return dim_size
        is_slow = self._is_amd and not self._has_onednn and torch.get_num_threads() == 1
        return choose_block_width(dim_size, min_width=64 if is_slow else 128)

    def _prepare_operand(self, x: Tensor) -> Tensor:
        """Make `x` contiguous for oneDNN, which also runs bfloat16. MKL takes any strides."""
        return _to_contiguous(x) if self._has_onednn and x.dtype != torch.float64 else x

    def _fill_symmetric(
        self, like: Tensor, compute_block: Callable[[slice, slice], Tensor]
    ) -> Tensor:
        matrix_count, dim_size, _ = like.shape
        width = self._get_block_width(dim_size, like.dtype)
        result = like.new_empty(matrix_count, dim_size, dim_size)
        return fill_symmetric(result, width, compute_block, lambda x: self._prepare_operand(x.mT))

    def _is_native_dtype(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float16 and (dtype != torch.bfloat16 or self._has_bfloat16)

    def _should_use_onednn(self, x: Tensor, column_count: int) -> bool:
        is_large = x.shape[-2] * x.shape[-1] * column_count >= _ONEDNN_MIN_VOLUME
        return (
            is_large
            and x.dtype == torch.float32
            and self._has_onednn
            and bool(torch.backends.mkldnn.enabled)
        )


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 matmuls, or False if torch's private query is missing."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def _allocate(shape: tuple[int, ...], like: Tensor) -> Tensor | None:
    is_supported = like.dtype == torch.float32 and type(like) is Tensor
    array = allocate(shape, "float32") if is_supported else None
    return None if array is None else torch.from_numpy(array)


def _slice_rows(x: Tensor, rows: slice) -> Tensor:
    """Return these rows of each matrix, with canonical strides in bfloat16.

    In bfloat16, torch makes a slow copy of an operand with other strides, even in a batch of one.
    """
    block = x[:, rows]
    return block.contiguous().view(block.shape) if x.dtype == torch.bfloat16 else block


def _to_contiguous(x: Tensor) -> Tensor:
    """Make `x` contiguous per matrix, since torch transposes a 2-D tensor far faster."""
    return x if x.is_contiguous() else _stack_matrices([matrix.contiguous() for matrix in x])


def _stack_matrices(matrices: list[Tensor]) -> Tensor:
    return torch.stack(matrices) if len(matrices) > 1 else matrices[0][None]
