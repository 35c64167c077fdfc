"""The MLX backend. MLX lacks a few Array API names, and has float64 only on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import mlx.core as mx

from mimuon_core.arrays import Array, Arrays, Scalar
from mimuon_core.backend import GPU_BUCKET_BYTES, Backend, StackFunction
from mimuon_core.planning.views import Bucket

from .host import choose_block_width, estimate_blocked_cost, fill_symmetric

T = TypeVar("T")


def _drop_device_argument(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap `function` to ignore `device=`, since an MLX array has no device."""
    return lambda *arguments, device=None, **keywords: function(*arguments, **keywords)


def _compute_thin_svd(x: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    left, values, right = mx.linalg.svd(x)
    return left[..., : values.shape[-1]], values, right[..., : values.shape[-1], :]


_LINALG = {"diagonal": partial(mx.diagonal, axis1=-2, axis2=-1), "vector_norm": mx.linalg.norm}
_NAMESPACE = vars(mx) | {
    "bool": mx.bool_,
    "linalg": SimpleNamespace(**vars(mx.linalg) | _LINALG | {"svd": _compute_thin_svd}),
    **{
        name: _drop_device_argument(getattr(mx, name))
        for name in ("asarray", "eye", "full", "zeros")
    },
}
_XP = SimpleNamespace(**_NAMESPACE)


def is_traced(tree: Any) -> bool:
    """Return whether `mx.compile` or `mx.vmap` is tracing these arrays. Otherwise evaluate them."""
    try:
        mx.eval(tree)
    except (ValueError, RuntimeError) as error:  # the exception type depends on the graph
        if "Attempting to eval an array" not in str(error):
            raise
        return True
    return False


class MlxBackend(Backend):
    """MLX on its default device. With `is_compiling`, it never reads an array's values."""

    def __init__(self, *, is_compiling: bool = False) -> None:
        self._is_compiling = is_compiling
        self._is_cpu = mx.default_device().type == mx.cpu
        super().__init__(_XP, on_host=False, has_float64=self._is_cpu)
        if not self._is_cpu:
            self.bucket_bytes = GPU_BUCKET_BYTES

    def map_bucket(
        self, function: StackFunction, bucket: Bucket, arrays: Arrays, entries: Any
    ) -> tuple[Arrays, Any]:
        with mx.stream(mx.cpu) if bucket.ns_variant.dtype == mx.float64 else nullcontext():
            return super().map_bucket(function, bucket, arrays, entries)

    def call_in_float64(self, function: Callable[..., T], *arguments: Any) -> T:
        with mx.stream(mx.cpu):
            return function(self, *arguments)

    def copy_to_host_async(self, x: Array) -> Callable[[], list[Any]] | None:
        return None if self._is_compiling else x.tolist

    def is_statically_true(self, condition: Scalar) -> bool:
        """Evaluate `condition` unless compiling. That costs less than the work that it skips."""
        if isinstance(condition, bool):
            return condition
        return not self._is_compiling and bool(mx.all(condition))

    def _compute_inner_products(self, arrays: Arrays, others: Arrays, dtype: Any) -> Array:
        # On a CPU, one long sum is sequential and can be 4% off, so sum the last axis first.
        products = (self.cast(a, dtype) * self.cast(b, dtype) for a, b in zip(arrays, others))
        return mx.stack([(x.sum(-1) if x.ndim > 1 else x).sum() for x in products])

    @property
    def rounds_float32_matmul(self) -> bool:
        return not self._is_cpu  # some GPUs use TF32 for float32 matmuls by default

    def get_symmetric_cost(self, dim_size: int) -> float:
        return estimate_blocked_cost(dim_size, self._get_block_width(dim_size))

    def symmetric_matmul(self, a: Array, b: Array) -> Array:
        matrix_count, dim_size, _ = a.shape
        if (width := self._get_block_width(dim_size)) == dim_size:
            return a @ b.mT
        result = mx.zeros((matrix_count, dim_size, dim_size), a.dtype)
        return fill_symmetric(result, width, lambda rows, columns: a[:, rows] @ b[:, columns].mT)

    def _get_block_width(self, dim_size: int) -> int:
        return choose_block_width(dim_size, min_width=32) if self._is_cpu else dim_size
