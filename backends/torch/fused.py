"""torch on CUDA with our Triton kernels: fused elementwise passes, and symmetric matmuls.

Outside its matmuls, a step makes four passes over memory: the gradient check, the momentum update,
the normalized Newton-Schulz input, and the parameter update. A bucket's directions and updates are
*deferred*: no float32 stack of them is written, unless `cast` asks for one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from mimuon_core import rule
from mimuon_core.arrays import Arrays, Scalars, get_dtype_name, map_scalars
from mimuon_core.backend import Normalized, StackFunction, Tensors
from mimuon_core.options import Options
from mimuon_core.planning.plan import Plan
from mimuon_core.planning.views import Bucket, Regions

from .cuda import CudaBackend
from .kernels import elementwise, symmetric
from .kernels.eigenvalues import compute_eigenvalues
from .tensor_table import TensorTable, WorkList

# One program of our eigensolver reduces each matrix, so it needs many, and none too large.
_MIN_SOLVER_COUNT, _MAX_SOLVER_DIM = 16, 4096


@dataclass(slots=True)
class DeferredDirections:
    """A bucket's directions, which the kernels recompute from the momenta and gradients."""

    table: TensorTable
    work: WorkList
    shape: tuple[int, int, int]
    grad_weights: Tensor  # 1 − β, per tensor
    nesterov: bool
    norm: Tensor  # float64, per matrix
    dtype = torch.float32


class DeferredUpdates(NamedTuple):
    """The arguments of `scale_and_select`, which the parameter update evaluates."""

    stack: Tensor
    scale: Tensor | None  # None is 1
    condition: Tensor | None  # None is True
    directions: DeferredDirections


class FusedCudaBackend(CudaBackend):
    """Each primitive falls back to `CudaBackend`'s for the tensors that its kernel cannot take."""

    table_class = TensorTable
    mirrors_symmetric_matmul = True

    def compute_abs_max(self, plan: Plan, tensors: Tensors) -> Tensor:
        table = tensors.table
        work = None
        if table and not table.unsupported:
            work = table.get_work_list("abs_max", plan.checked_indices, plan.checked_views)
        if work is None:
            return super().compute_abs_max(plan, tensors)
        partials = self._allocate_partials(work)
        _launch_kernel(elementwise.abs_max_kernel, table, work, partials)
        return torch.segment_reduce(partials, "max", lengths=work.chunk_counts, unsafe=True)

    def compute_gradient_stats(self, tensors: Tensors, dtype: Any) -> Tensor:
        if not (table := tensors.table) or table.unsupported:
            return super().compute_gradient_stats(tensors, dtype)
        work = table.get_work_list("stats", range(len(tensors.grads)))
        partials = self._allocate_partials(work, 2)
        _launch_kernel(elementwise.gradient_stats_kernel, table, work, partials)
        lengths = work.chunk_counts.repeat(2)
        return torch.segment_reduce(partials, "sum", lengths=lengths, unsafe=True).view(2, -1)

    def _allocate_partials(self, work: WorkList, count: int = 1) -> Tensor:
        return work.chunks.new_empty(count * len(work.chunks), dtype=torch.float32)

    def update_momentum(
        self,
        tensors: Tensors,
        regions: Regions,
        beta: Scalars,
        options: Options,
        found_inf: Tensor | None,
    ) -> tuple[Any, None]:
        table, views, work = tensors.table, regions.views, None
        is_unpadded = views and views[0].shape == views[-1].shape
        if is_unpadded and _can_fuse(tensors, regions, options):
            work = table.get_work_list(id(regions), (), views)  # the table's plan holds `regions`
        if work is None:
            return super().update_momentum(tensors, regions, beta, options, found_inf)
        weights = table.upload_scalars("grad_weights", map_scalars(beta, _subtract_from_one))
        partials = work.chunks.new_empty(len(work.chunks), dtype=torch.float64)
        arguments = weights, self._get_flag(found_inf), partials, options.nesterov
        _launch_kernel(elementwise.momentum_kernel, table, work, *arguments)
        shape = len(work.chunk_counts), *views[0].shape
        norm = partials.view(shape[0], -1).sum(1).sqrt_()
        return DeferredDirections(table, work, shape, weights, options.nesterov, norm), None

    def map_bucket(
        self, function: StackFunction, bucket: Bucket, arrays: Any, entries: Any
    ) -> tuple[Any, Any]:
        if not isinstance(arrays, DeferredDirections):
            return super().map_bucket(function, bucket, arrays, entries)
        result, stats = function(arrays, entries)
        if result is arrays:  # no entry of the stack is read
            is_selected = torch.zeros_like(arrays.norm, dtype=torch.bool)
            result = DeferredUpdates(arrays.grad_weights, None, is_selected, arrays)
        elif isinstance(result, Tensor):
            result = DeferredUpdates(result, None, None, arrays)
        return result, stats

    def normalize(self, x: Any, dtype: Any) -> Normalized:
        if not isinstance(x, DeferredDirections):
            return super().normalize(x, dtype)
        return Normalized(_write_directions(x, dtype, x.norm), x.norm.float())

    def scale_and_select(self, x: Tensor, scale: Tensor, condition: Any, otherwise: Any) -> Any:
        if not isinstance(otherwise, DeferredDirections):
            return super().scale_and_select(x, scale, condition, otherwise)
        if condition is False:
            return otherwise
        return DeferredUpdates(x, scale, None if condition is True else condition, otherwise)

    def cast(self, x: Any, dtype: Any, *, must_round: bool = False) -> Tensor:
        if isinstance(x, DeferredDirections):
            return _write_directions(x, dtype, None)
        if isinstance(x, DeferredUpdates):
            condition = True if x.condition is None else x.condition
            directions = self.cast(x.directions, torch.float32)
            x = super().scale_and_select(x.stack, x.scale, condition, directions)
        return super().cast(x, dtype)

    def update_params(
        self,
        tensors: Tensors,
        regions: Regions,
        updates: Any,
        lr: Scalars,
        decay: Scalars,
        options: Options,
        found_inf: Tensor | None,
    ) -> None:
        if not isinstance(updates, DeferredUpdates):
            return super().update_params(tensors, regions, updates, lr, decay, options, found_inf)
        stack, scale, condition, directions = updates
        _launch_kernel(
            elementwise.param_kernel,
            *(directions.table, directions.work, directions.grad_weights),
            *self._upload_coefficients(directions.table, None, lr, decay, found_inf),
            *(stack.contiguous(), scale, condition, directions.nesterov),
        )
        return _mark_modified(tensors, regions)

    def update_adamw(
        self, tensors: Tensors, regions: Regions, options: Options, found_inf: Tensor | None
    ) -> None:
        constants = *map(_subtract_from_one, options.adamw_betas), options.adamw_eps
        if not (_can_fuse(tensors, regions, options) and all(type(x) is float for x in constants)):
            return super().update_adamw(tensors, regions, options, found_inf)
        table, key = tensors.table, tuple(regions.indices)
        self._increment_(regions.select(tensors.step_counts), found_inf)
        decay = rule.compute_decay(options.lr, options.weight_decay)
        coefficients = self._upload_coefficients(table, key, options.lr, decay, found_inf)
        work = table.get_work_list(key, regions.indices)
        _launch_kernel(elementwise.adamw_kernel, table, work, *coefficients, *constants)
        return _mark_modified(tensors, regions)

    def _upload_coefficients(
        self, table: TensorTable, key: object, lr: Scalars, decay: Scalars, found_inf: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a kernel's `decay_factors`, `lrs` and `found_inf`."""
        factors = table.upload_scalars(("decay", key), map_scalars(decay, _subtract_from_one))
        return factors, table.upload_scalars(("lr", key), lr), self._get_flag(found_inf)

    def _get_flag(self, found_inf: Tensor | None) -> Tensor:
        if found_inf is None:
            return torch.zeros((), dtype=torch.bool, device=self.device)
        return found_inf

    def get_symmetric_cost(self, dim_size: int) -> float:
        return min(1.0, 0.5 + symmetric.get_tile_config(dim_size).size / (2 * dim_size))

    def symmetric_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype != torch.float16:  # Triton's interpreter cannot test a bfloat16 matmul
            return super().symmetric_matmul(a, b)
        return symmetric.symmetric_matmul(a, b)

    def evaluate_matrix_polynomial(self, x: Tensor, a: float, b: float, c: float) -> Tensor:
        if x.dtype != torch.float16:
            return super().evaluate_matrix_polynomial(x, a, b, c)
        return symmetric.evaluate_matrix_polynomial(x, a, b, c)

    def eigh(self, x: Tensor, *, compute_vectors: bool) -> tuple[Tensor, Tensor | None]:
        # Before 2.12, torch solves one matrix at a time. In any version it synchronizes, which a
        # graph cannot capture.
        is_faster = torch.__version__ < "2.12" and len(x) >= _MIN_SOLVER_COUNT
        if compute_vectors or x.shape[1] > _MAX_SOLVER_DIM or not (is_faster or self.is_capturing):
            return super().eigh(x, compute_vectors=compute_vectors)
        return compute_eigenvalues(x), None


def _can_fuse(tensors: Tensors, regions: Regions, options: Options) -> bool:
    if tensors.table is None or tensors.may_overlap or options.cautious_weight_decay:
        return False
    return tensors.table.unsupported.isdisjoint(regions.indices)


def _launch_kernel(kernel: Any, table: TensorTable, work: WorkList, *arguments: Any) -> None:
    dtype = getattr(tl, get_dtype_name(table.param_dtype))
    is_aligned = table.is_aligned and work.is_aligned
    kernel[(len(work.chunks),)](table.addresses, work.chunks, *arguments, dtype, is_aligned)


def _write_directions(x: DeferredDirections, dtype: Any, divisors: Tensor | None) -> Tensor:
    stack = x.norm.new_empty(x.shape, dtype=dtype)
    arguments = x.grad_weights, divisors, stack, x.nesterov
    _launch_kernel(elementwise.direction_kernel, x.table, x.work, *arguments)
    return stack


def _mark_modified(tensors: Tensors, regions: Regions) -> None:
    """Make autograd reject a graph that has saved the old parameters."""
    params: Arrays = tensors.params or ()
    torch.autograd.graph.increment_version([params[index] for index in regions.indices])


def _subtract_from_one(x: Any) -> Any:
    return 1 - x
