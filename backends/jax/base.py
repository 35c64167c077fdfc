"""The JAX backend. It works under any transformation, with x64 on or off."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from mimuon_core.arrays import Array, Arrays, Scalar
from mimuon_core.backend import (
    GPU_BUCKET_BYTES,
    GPU_SOLVER_BYTES,
    MAX_BLAS_SUM,
    MAX_SOLVER_STACK,
    Backend,
    StackFunction,
    get_gpu_iteration_dtype,
)
from mimuon_core.planning.views import Bucket

T = TypeVar("T")

_MIN_DYNAMIC_UNSTACK_LENGTH = 3  # a shorter stack is unstacked with static offsets


class JaxBackend(Backend):
    """JAX on one device. Tuned for the default platform, and correct when lowered for any other."""

    loops_over_chunks = True
    bucket_bytes = 8 * 2**20  # a compiled loop is cheap, and small chunks fit in a CPU's cache

    def __init__(self) -> None:
        platform = jax.default_backend().lower()
        super().__init__(jnp, on_host=False, has_float64=platform in ("cpu", "gpu"))
        self._is_cpu = platform == "cpu"
        if platform != "cpu":
            self.bucket_bytes = GPU_BUCKET_BYTES
            self.eigenvector_cost = math.inf
        else:
            self.eigenvector_cost = 0.0  # the CPU solver always computes eigenvectors
            self.max_matmul_length = MAX_BLAS_SUM
        if platform == "tpu":  # there a full-precision float32 matmul costs six bfloat16 matmuls
            self.iteration_dtype = "bfloat16"
        if platform == "gpu":
            self.solver_bytes = GPU_SOLVER_BYTES
            architecture = getattr(jax.local_devices()[0], "compute_capability", "")
            self.iteration_dtype = get_gpu_iteration_dtype(architecture)

    def call_in_float64(self, function: Callable[..., T], *arguments: Any) -> T:
        # Only arrays can pass through `jit` or a callback, so the closure captures the rest.
        arrays = {i: lax.stop_gradient(x) for i, x in enumerate(arguments) if _is_array_or_list(x)}
        constants = {i: x for i, x in enumerate(arguments) if i not in arrays}

        def call_with_arrays(backend: Backend, arrays: dict[int, Array]) -> T:
            by_index = constants | arrays
            return function(backend, *(by_index[i] for i in range(len(arguments))))

        @jax.jit  # `eval_shape` and the lowering then share one trace
        def call_on_device(arrays: dict[int, Array]) -> T:
            with jax.enable_x64(True):
                return call_with_arrays(self, arrays)

        def call_on_host(arrays: dict[int, Array]) -> T:
            with np.errstate(all="ignore"):
                return call_with_arrays(Backend.of(np.empty(0)), jax.tree.map(np.asarray, arrays))

        # A TPU has no float64. It uses a callback, as XLA's host offloading is unreliable for
        # LAPACK.
        shapes = call_on_device.eval_shape(arrays)

        def call_via_callback(arrays: dict[int, Array]) -> T:
            results = jax.pure_callback(call_on_host, shapes, arrays, vmap_method="sequential")
            return cast_to_varying(arrays, results)

        return lax.platform_dependent(arrays, tpu=call_via_callback, default=call_on_device)

    def cast(self, x: Array, dtype: Any, *, must_round: bool = False) -> Array:
        x = super().cast(x, dtype)
        return lax.optimization_barrier(x) if must_round else x

    def unstack(self, x: Array) -> Arrays:
        if not self._is_cpu or len(x) < _MIN_DYNAMIC_UNSTACK_LENGTH:
            return super().unstack(x)

        # XLA compiles a static slice offset into the consuming kernel, which gives one kernel per
        # tensor. With offsets that it cannot constant-fold, tensors of one shape share a kernel.
        def make_offsets() -> list[Array]:
            return [jnp.uint32(i) for i in range(len(x))]

        offsets = lax.cond(lax.optimization_barrier(jnp.bool_(True)), make_offsets, make_offsets)
        return [lax.dynamic_index_in_dim(x, offset, keepdims=False) for offset in offsets]

    def stop_gradient(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def attach_derivative(
        self, value: Array, function: Callable[[Array], Array], x: Array
    ) -> Array:
        @jax.custom_jvp
        def get_value(value: Array, x: Array) -> Array:
            return value

        @get_value.defjvp
        def compute_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            return get_value(*primals), jax.jvp(function, primals[1:], tangents[1:])[1]

        return get_value(lax.stop_gradient(value), x)

    def safe_sqrt(self, x: Array) -> Array:
        return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))

    def compute_norm(self, x: Array) -> Array:
        return self.safe_sqrt(jnp.sum(jnp.sum(x * x, axis=-1), axis=-1))

    def cond(self, predicate: Array, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
        return lax.cond(_reduce_all(predicate), true_fn, false_fn)

    def fori_loop(self, count: Scalar, body: Callable[[Any, T], T], value: T) -> T:
        return lax.fori_loop(jnp.int32(0), count.astype(jnp.int32), body, value)

    def map_bucket(
        self, function: StackFunction, bucket: Bucket, arrays: Arrays, entries: Any
    ) -> tuple[Arrays, Any]:
        def run_chunk(chunk: Array, entries: Any) -> tuple[Array, Any]:
            with jax.enable_x64(True) if bucket.ns_variant.dtype == jnp.float64 else nullcontext():
                return function(chunk, entries)

        views_per_stack = len(arrays) // len(bucket.sharding_keys)
        starts = range(0, len(arrays), views_per_stack)
        parts = [
            (bucket.views[i : i + views_per_stack], arrays[i : i + views_per_stack]) for i in starts
        ]
        stacks: Arrays = [self._gather(*part) for part in parts]
        stacks, stats = self._map_chunks(
            run_chunk, stacks, bucket.sharding_keys, entries, bucket.chunk_size
        )
        return [x for part, stack in zip(parts, stacks) for x in self._scatter(*part, stack)], stats

    def _map_chunks(
        self,
        function: StackFunction,
        stacks: Arrays,
        sharding_keys: Sequence[Any],
        entries: Any,
        chunk_size: int,
    ) -> tuple[Arrays, Any]:
        """Map `function` over chunks. Only a mesh has several stacks, one per sharding key."""
        (stack,) = stacks
        # On a CPU, a few small chunks run as one: the loop's copies outweigh the memory saved.
        if self._is_cpu and chunk_size > 1 and len(stack) <= 4 * chunk_size:
            chunk_size *= 4
        result, stats = self._scan_chunks(function, stack, entries, chunk_size)
        return [result], stats

    def _scan_chunks(
        self, function: StackFunction, stack: Array, entries: Any, max_size: int
    ) -> Any:
        """Call `function` on chunks of at most `max_size` matrices, in a `lax.scan` if several."""
        matrix_count = len(stack)
        if matrix_count <= max_size:
            return function(stack, entries)
        chunk_count = _choose_chunk_count(matrix_count, max_size)
        padding = -matrix_count % chunk_count
        chunk_size = (matrix_count + padding) // chunk_count

        def pad(x: Array) -> Array:
            return jnp.concatenate([x, x[:padding]]) if padding else x

        def merge_chunks(x: Array) -> Array:
            """Reshape (chunk_count, chunk_size, ...) to (matrix_count, ...), without padding."""
            return x.reshape(-1, *x.shape[2:])[:matrix_count]

        # The result overwrites the stack, which saves a copy of all matrices. XLA would still make
        # that copy if the stack were reshaped into chunks.
        def run_chunk(stack: Array, start: Array) -> tuple[Array, Any]:
            def slice_chunk(x: Array) -> Array:
                return lax.dynamic_slice_in_dim(x, start, chunk_size)

            result, stats = function(
                slice_chunk(stack), jax.tree.map(lambda x: slice_chunk(pad(x)), entries)
            )
            return lax.dynamic_update_slice_in_dim(stack, result, start, 0), stats

        stack, stats = lax.scan(
            run_chunk, pad(stack), chunk_size * jnp.arange(chunk_count, dtype=jnp.int32)
        )
        return stack[:matrix_count], jax.tree.map(merge_chunks, stats)

    @property
    def rounds_float32_matmul(self) -> bool:
        return False

    def matmul(self, a: Array, b: Array) -> Array:
        return self._contract(a, b, 1).astype(a.dtype)

    def symmetric_matmul(self, a: Array, b: Array) -> Array:
        # Computing one triangle in block columns is slower as often as it is faster: XLA copies
        # each block, and takes longer to compile.
        return self._contract(a, b, 2).astype(a.dtype)

    def evaluate_matrix_polynomial(self, x: Array, a: Scalar, b: Scalar, c: Scalar) -> Array:
        square = self._contract(x, x, 2)
        identity = jnp.eye(square.shape[-1], dtype=square.dtype)[None]
        result = a * identity + b * x.astype(square.dtype) + c * square
        return result.astype(x.dtype)

    def _contract(self, a: Array, b: Array, axis: int) -> Array:
        """Contract the last axis of `a` with `axis` of `b`, accumulating in float32 or wider."""
        # `@` fails to lower in a float64 scope under vmap, and lets a GPU round float32 to TF32.
        axes = ((2,), (axis,)), ((0,), (0,))
        dot_full_precision = partial(
            lax.dot_general, dimension_numbers=axes, precision=lax.Precision.HIGHEST
        )
        if a.dtype.itemsize > 2:
            return dot_full_precision(a, b)
        return lax.platform_dependent(
            a,
            b,
            # XLA's CPU backend lacks most half-precision matmuls.
            cpu=lambda a, b: dot_full_precision(a.astype(jnp.float32), b.astype(jnp.float32)),
            default=lambda a, b: lax.dot_general(a, b, axes, preferred_element_type=jnp.float32),
        )

    def eigh(self, x: Array, *, compute_vectors: bool) -> tuple[Array, Array | None]:
        vectors, values = self._solve(partial(lax.linalg.eigh, symmetrize_input=False), x)
        return values, vectors if compute_vectors else None

    def svd(self, x: Array) -> tuple[Array, Array]:
        _, (values, vectors) = self._solve(lambda x: (x, Backend.svd(self, x)), x)
        return values, vectors

    def _solve(self, solver: Callable[[Array], Any], stack: Array) -> Any:
        def solve_in_chunks(solve: Callable[[Array], Any], chunk_size: int, stack: Array) -> Any:
            first_output, other_outputs = self._scan_chunks(
                lambda x, _: solve(x), stack, None, chunk_size
            )
            return first_output, other_outputs

        # For a stack, jaxlib's LAPACK call waits on the thread pool that it runs in, and deadlocks
        # once every thread holds such a call. So pass one matrix at a time, also under vmap.
        return lax.platform_dependent(
            stack,
            cpu=partial(solve_in_chunks, sequential_vmap(solver), 1),
            default=partial(solve_in_chunks, solver, MAX_SOLVER_STACK),
        )


def cast_to_varying(like: Any, tree: T) -> T:
    """Mark `tree` as varying over each `shard_map` axis that a leaf of `like` varies over."""
    axes = set().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(like)))

    def cast_leaf(x: Array) -> Array:
        missing_axes = axes - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(missing_axes), to="varying") if missing_axes else x

    return jax.tree.map(cast_leaf, tree)


@custom_vmap
def _reduce_all(flags: Array) -> Array:
    """Reduce `flags` to one scalar, also over `vmap` axes.

    With a batched predicate, `lax.cond` would always run both branches.
    """
    return jnp.all(flags)


@_reduce_all.def_vmap
def _reduce_all_batched(axis_size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return _reduce_all(flags), False


def _choose_chunk_count(matrix_count: int, max_size: int) -> int:
    """Return the number of chunks. Prefer a few extra chunks to padding, which needs a copy."""
    min_count = math.ceil(matrix_count / max_size)
    return next(
        (n for n in range(min_count, 2 * min_count + 1) if matrix_count % n == 0), min_count
    )


def _is_array_or_list(x: Any) -> bool:
    """Return whether `x` is an array, or a list or tuple of arrays."""
    entries = x if type(x) in (list, tuple) and x else [x]
    return all(isinstance(entry, jax.Array) for entry in entries)
