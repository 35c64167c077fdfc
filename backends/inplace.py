"""The primitives for libraries with mutable arrays: torch, NumPy and CuPy.

They are built on a few list operations, whose names end in an underscore if they modify their first
argument. If the device flag `found_inf` is set, such an operation must leave that argument
unchanged, whatever its other operands hold. On a host backend, `found_inf` is always None.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import neg
from typing import TYPE_CHECKING, Any, TypeVar

from mimuon_core import extensions, mixed_precision, rule
from mimuon_core.adamw import compute_adamw_update
from mimuon_core.arrays import (
    Array,
    Arrays,
    Scalars,
    broadcast_scalars,
    get_working_dtype_name,
    is_constant,
    map_scalars,
)
from mimuon_core.backend import MAX_SOLVER_STACK, Backend, Normalized, Tensors
from mimuon_core.planning.views import MatrixView, Regions

from .packing import iterate_chunks, pack, unpack

if TYPE_CHECKING:
    from mimuon_core.options import Options

T = TypeVar("T")

_MAX_PACKED_SIZE = 2**16  # in elements; up to this size, a copy costs less than a kernel launch


class InPlaceBackend(Backend, ABC):
    """A backend whose `update_*` primitives write parameters and moments in place."""

    accepts_views = True
    padding_cost = 5e8
    #: The exception that the library's solvers raise on failure.
    solver_error: type[Exception]
    #: The number of elements per chunk of elementwise work. On a CPU, a chunk fits in the cache.
    chunk_elements = 2**18
    #: The library's decorator that fuses an elementwise function into one kernel, if it has one.
    fuse: Callable[[Any], Any] | None = None
    #: Takes a plan and its parameters, and returns the `Tensors.table` that fused kernels need.
    table_class: Any = None

    @property
    def is_capturing(self) -> bool:
        """Whether a graph is being captured, in which case nothing can be copied to the host."""
        return False

    # Passes over a tensor group

    def _reduce_abs_max(self, arrays: Arrays, stacks: Iterable[Array], dtype: Any) -> Array:
        parts = [self._compute_array_abs_max(arrays, dtype)] if arrays else []
        parts += [self.cast(self._compute_matrix_abs_max(x), dtype) for x in stacks]
        return self.xp.concat(parts) if len(parts) > 1 else parts[0]

    def _compute_array_abs_max(self, arrays: Arrays, dtype: Any) -> Array:
        xp = self.xp
        maxima = xp.asarray([x.max() for x in arrays], dtype=dtype)
        return xp.maximum(maxima, -xp.asarray([x.min() for x in arrays], dtype=dtype))

    def _compute_matrix_abs_max(self, x: Array) -> Array:
        xp, axes = self.xp, (-2, -1)
        return xp.maximum(xp.max(x, axis=axes), -xp.min(x, axis=axes))  # abs would copy x

    def _compute_inner_products(self, arrays: Arrays, others: Arrays, dtype: Any) -> Array:
        return self.xp.stack([self._compute_dot(a, b, dtype) for a, b in zip(arrays, others)])

    def _compute_dot(self, a: Array, b: Array, dtype: Any) -> Array:
        a, b = a.reshape(-1), b.reshape(-1)
        if a.dtype == b.dtype == dtype:
            return a @ b
        size = self.chunk_elements  # avoids upcasting a large array at once
        chunks = [slice(start, start + size) for start in range(0, max(1, len(a)), size)]
        first_sum, *other_sums = [self.cast(a[x], dtype) @ self.cast(b[x], dtype) for x in chunks]
        return sum(other_sums, first_sum)

    def update_momentum(
        self,
        tensors: Tensors,
        regions: Regions,
        beta: Scalars,
        options: Options,
        found_inf: Array | None,
    ) -> tuple[Arrays, None]:
        momenta = regions.select(tensors.momenta)
        directions: Arrays = momenta
        dtype, beta = momenta[0].dtype, regions.select_scalars(beta)
        if options.momentum_dtype:
            dtype = self.get_dtype(get_working_dtype_name(_get_params(tensors)[0].dtype))
            directions = self._cast_each(momenta, dtype)
        grads = self._cast_each(regions.select(tensors.grads), dtype)
        self._lerp_(directions, grads, beta, found_inf)
        if options.momentum_dtype:
            self._copy_(momenta, directions)
            # Use the rounded values, as the next step will.
            directions = self._cast_each(momenta, dtype)
        return self._lerp(directions, grads, beta) if options.nesterov else directions, None

    def update_params(
        self,
        tensors: Tensors,
        regions: Regions,
        updates: Arrays,
        lr: Scalars,
        decay: Scalars,
        options: Options,
        found_inf: Array | None,
    ) -> None:
        lr, decay = regions.select_scalars(lr), regions.select_scalars(decay)

        def apply_updates(chunk: Regions, params: Arrays, updates: Arrays) -> None:
            coefficients = chunk.select_scalars(lr), chunk.select_scalars(decay)
            self._apply_updates_(params, updates, *coefficients, options, found_inf)

        self._visit_master_weights(apply_updates, tensors, regions, updates)

    def _apply_updates_(
        self,
        params: Arrays,
        updates: Arrays,
        lr: Scalars,
        decay: Scalars,
        options: Options,
        found_inf: Array | None,
    ) -> None:
        updates = self._cast_each(updates, params[0].dtype)  # ranks may send half precision
        if is_constant(decay, 0) or not options.cautious_weight_decay:
            factor = map_scalars(decay, lambda x: 1 - x)
            self._axpby_(params, factor, updates, map_scalars(lr, neg), found_inf)
            return
        deltas = []
        for param, update, *coefficients in zip(
            params, updates, *map(broadcast_scalars, (lr, decay))
        ):
            decayed = extensions.mask_cautious_decay(self, self.zero_nonfinite(param), update)
            deltas.append(rule.compute_delta(decayed, update, *coefficients))
        self._axpby_(params, 1.0, deltas, 1.0, found_inf)

    def _visit_master_weights(
        self, function: Callable[..., None], tensors: Tensors, regions: Regions, *lists: Arrays
    ) -> None:
        """Call `function(chunk, params, *lists)` on chunks of parameters in the working dtype.

        `chunk` indexes `regions`. The function modifies `params` in place. For half-precision
        parameters those are master weights, which are then split into parameter and compensation
        buffer again.
        """
        params = regions.select(_get_params(tensors))
        if tensors.may_overlap:  # overlapping writes in a single launch would race
            for index, arrays in enumerate(zip(params, *lists)):
                function(Regions([index]), *([x] for x in arrays))
            return
        if tensors.compensations is None:
            function(Regions(range(len(params))), params, *lists)
            return
        xp, size = self.xp, self.chunk_elements
        all_lists = self._to_memory_order(params, regions.select(tensors.compensations), *lists)
        for indices, params, compensations, *others in iterate_chunks(size, size, *all_lists):
            packed = pack(xp, params), pack(xp, compensations)
            master = mixed_precision.reconstruct_master_weight(self, *packed)
            function(Regions(indices), self._unpack(master, params), *others)
            parts = mixed_precision.split_master_weight(self, master, params[0].dtype)
            self._copy_(params, self._unpack(parts[0], params))
            self._copy_(compensations, self._unpack(parts[1], params))

    def _to_memory_order(self, *lists: Arrays) -> list[list[Array]]:
        """Permute axes into the first list's memory order, so that its chunks are contiguous."""
        results = [list(arrays) for arrays in lists]
        for index, strides in enumerate(map(self._get_strides, lists[0])):
            if order := _get_axis_order(strides):
                for arrays in results:
                    arrays[index] = self.xp.permute_dims(arrays[index], order)
        return results

    def update_adamw(
        self, tensors: Tensors, regions: Regions, options: Options, found_inf: Array | None
    ) -> None:
        steps = regions.select(tensors.step_counts)
        self._increment_(steps, found_inf)
        is_cautious = options.cautious_weight_decay and not is_constant(options.weight_decay, 0)

        def step_chunk(chunk: Regions, *lists: Arrays) -> None:
            lists = *lists, chunk.select(steps)
            if is_cautious or not self._launch_fused_adamw_(*lists, options, found_inf):
                self._run_adamw_(*lists, options, found_inf)

        others = map(regions.select, (tensors.grads, tensors.momenta, tensors.exp_avg_sqs))
        self._visit_master_weights(step_chunk, tensors, regions, *others)

    def _launch_fused_adamw_(self, *arguments: Any) -> bool:
        """Run the library's fused version of `_run_adamw_`, or return False if none applies."""
        return False

    def _run_adamw_(self, *arguments: Any) -> None:
        """Take an AdamW step in place, without a fused kernel of the library.

        Args:
            *arguments: The lists params, grads, exp_avgs, exp_avg_sqs and steps, followed by
                options and found_inf.
        """
        *lists, steps, options, found_inf = arguments
        xp, lr = self.xp, options.lr
        decay = rule.compute_decay(lr, options.weight_decay)
        update_moments = _make_adamw_kernel(self, options.adamw_betas, options.adamw_eps)
        # Without fusion, each tensor would cost a dozen launches on a device, so pack small ones.
        max_size = 0 if self.on_host or self.fuse else _MAX_PACKED_SIZE
        chunks = iterate_chunks(max_size, self.chunk_elements // 2, *self._to_memory_order(*lists))
        for indices, params, grads, *moments in chunks:
            if len(indices) > 1:
                packed = [pack(xp, arrays) for arrays in moments]
                step = pack(
                    xp, [xp.broadcast_to(steps[i], x.shape) for i, x in zip(indices, grads)]
                )
                update = update_moments(pack(xp, grads), *packed, step, found_inf)
                for arrays, packed_moment in zip(moments, packed):
                    self._copy_(arrays, self._unpack(packed_moment, arrays))
                updates = self._unpack(update, params)
            elif 0 in params[0].shape:
                continue
            else:
                (exp_avg,), (exp_avg_sq,) = moments
                updates = [
                    update_moments(grads[0], exp_avg, exp_avg_sq, steps[indices[0]], found_inf)
                ]
            self._apply_updates_(params, updates, lr, decay, options, found_inf)

    # List operations

    def _lerp(self, arrays: Arrays, others: Arrays, beta: Scalars) -> Arrays:
        """Return β·array + (1 − β)·other."""
        return list(map(rule.compute_momentum, arrays, others, broadcast_scalars(beta)))

    def _lerp_(
        self, arrays: Arrays, others: Arrays, beta: Scalars, found_inf: Array | None
    ) -> None:
        assert found_inf is None, "a device backend must override this to handle found_inf"
        for array, other, coefficient in zip(arrays, others, broadcast_scalars(beta)):
            # As in torch.lerp, this is exact where the two are equal, and where β is 0.
            difference = other - array
            if coefficient > 0.5:
                difference *= 1 - coefficient
                self.xp.add(array, difference, out=array)
            else:
                difference *= -coefficient
                self.xp.add(other, difference, out=array)

    def _axpby_(
        self, ys: Arrays, b: Scalars, xs: Arrays, a: Scalars, found_inf: Array | None
    ) -> None:
        """Compute y ← b·y + a·x in place, for each pair from `ys` and `xs`."""
        assert found_inf is None, "a device backend must override this to handle found_inf"
        for y, y_factor, x, x_factor in zip(ys, broadcast_scalars(b), xs, broadcast_scalars(a)):
            if not is_constant(y_factor, 1):
                y *= y_factor
            y += x_factor * x

    def _copy_(self, targets: Arrays, sources: Arrays) -> None:
        for target, source in zip(targets, sources):
            target[...] = source

    def _increment_(self, counters: Arrays, found_inf: Array | None) -> None:
        amount = 1 if found_inf is None else self.cast(~found_inf, counters[0].dtype)
        for counter in counters:
            counter += amount

    def _cast_each(self, arrays: Arrays, dtype: Any) -> Arrays:
        return [x if x.dtype == dtype else self.cast(x, dtype) for x in arrays]

    def _unpack(self, packed: Array, like: Arrays) -> Arrays:
        return unpack(packed, like, self.unstack)

    @abstractmethod
    def _get_strides(self, x: Array) -> tuple[int, ...]:
        """Return the strides of `x`, in bytes or in elements."""

    # Stacks

    def _gather(self, views: Sequence[MatrixView], arrays: Arrays) -> Array:
        if views[0].shape == views[-1].shape:
            return super()._gather(views, arrays)
        shape = sum(view.count for view in views), *views[0].shape
        padded = self.xp.zeros(shape, dtype=arrays[0].dtype, device=self.device)
        self._copy_(self._scatter(views, arrays, padded), arrays)
        return padded

    def normalize(self, x: Array, dtype: Any) -> Normalized:
        """On a host, skip the abs-max pass if the squares neither overflow nor underflow."""
        if self.on_host:
            norm = self.compute_norm(x)
            if all(1e-12 < value < 1e15 for value in norm.tolist()):
                if x.dtype == dtype:
                    return Normalized(x, norm, norm.reshape(-1, 1, 1))
                return Normalized(self._scale(x, self.xp.reciprocal(norm), dtype), norm)
        return super().normalize(x, dtype)

    def scale_and_select(
        self, x: Array, scale: Array, condition: Array | bool, otherwise: Array
    ) -> Array:
        if condition is True and self.on_host and set(scale.tolist()) == {1}:
            return self.cast(x, otherwise.dtype)
        return super().scale_and_select(x, scale, condition, otherwise)

    def eigh(self, x: Array, *, compute_vectors: bool) -> tuple[Array, Array | None]:
        return self._solve(lambda x: Backend.eigh(self, x, compute_vectors=compute_vectors), x)

    def svd(self, x: Array) -> tuple[Array, Array]:
        return self._solve(super().svd, x)

    def _solve(self, solver: Callable[[Array], tuple[Array, Array | None]], stack: Array) -> Any:
        """Return the values and any vectors, in chunks of `MAX_SOLVER_STACK`. NaN on failure."""
        try:
            if len(stack) <= MAX_SOLVER_STACK:
                return solver(stack)
            starts = range(0, len(stack), MAX_SOLVER_STACK)
            values, vectors = zip(*(solver(stack[x : x + MAX_SOLVER_STACK]) for x in starts))
            return self.xp.concat(values), None if vectors[0] is None else self.xp.concat(vectors)
        except self.solver_error:  # the NaN is reported after the step, on every rank
            return stack[..., 0] * math.nan, stack[..., : stack.shape[-2]]

    # Devices

    def copy_to_host_async(self, x: Array) -> Callable[[], list[Any]] | None:
        values = x.tolist()
        return lambda: values

    def cond(self, predicate: Array, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
        """Synchronize to read `predicate`, since `false_fn` runs a solver, which costs far more."""
        wait_for_values = self.copy_to_host_async(predicate.reshape(-1))
        return true_fn() if wait_for_values is not None and all(wait_for_values()) else false_fn()


def _get_params(tensors: Tensors) -> Arrays:
    assert tensors.params is not None
    return tensors.params


@lru_cache(maxsize=256)
def _get_axis_order(strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the axes by decreasing stride, or None if they are already in that order."""
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else tuple(order)


@lru_cache(maxsize=16)  # avoids recompiling, which a fused function does on its first call
def _make_adamw_kernel(backend: InPlaceBackend, betas: Any, eps: Any) -> Callable[..., Array]:
    """Return a function that updates both moments in place, and returns AdamW's update."""

    def update_moments(
        grad: Array, exp_avg: Array, exp_avg_sq: Array, step: Array, found_inf: Array | None
    ) -> Array:
        arguments = betas, eps, grad, exp_avg, exp_avg_sq, step, found_inf
        update, exp_avg[...], exp_avg_sq[...] = compute_adamw_update(backend, *arguments)
        return update

    return backend.fuse(update_moments) if backend.fuse else update_moments
