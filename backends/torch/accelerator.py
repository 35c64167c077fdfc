"""torch on any non-CPU device, using only portable operators. Only a gap test synchronizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from mimuon_core.arrays import Arrays, Scalar, Scalars, broadcast_scalars, is_constant
from mimuon_core.backend import (
    GPU_BUCKET_BYTES,
    GPU_CHUNK_ELEMENTS,
    GPU_PADDING_COST,
    GPU_SOLVER_BYTES,
)

from ..packing import group_small_arrays, pack
from .base import TorchBackend
from .cpu import CpuBackend

T = TypeVar("T")


class AcceleratorBackend(TorchBackend):
    """Masks its writes with `found_inf`, and runs gap tests on the host if it lacks float64."""

    bucket_bytes = GPU_BUCKET_BYTES
    padding_cost = GPU_PADDING_COST
    chunk_elements = GPU_CHUNK_ELEMENTS
    max_stacked_size = 2**20

    def __init__(self, device: torch.device) -> None:
        self._device_module: Any = getattr(torch, device.type, None)  # such as torch.cuda
        has_float64 = device.type in ("cuda", "meta") or (
            device.type == "xpu" and torch.xpu.get_device_properties(device).has_fp64
        )
        super().__init__(device, on_host=False, has_float64=has_float64)
        self.solver_bytes = GPU_SOLVER_BYTES if has_float64 else 0
        self._in_flight: list[tuple[Tensor, Any]] = []

    @contextmanager
    def use_device(self) -> Iterator[None]:
        select_device = getattr(self._device_module, "device", nullcontext)
        with select_device(self.device), super().use_device():
            yield

    def copy_to_host_async(self, x: Tensor) -> Callable[[], list[Any]] | None:
        if self.is_capturing:
            return None
        if not hasattr(self._device_module, "Event"):  # as on a lazy device
            return x.clone().tolist
        copy = x.to("cpu", non_blocking=True, copy=True)
        copy_done = self._device_module.Event()
        copy_done.record()
        self._retain_until_done(copy, copy_done)

        def wait_for_values() -> Any:
            copy_done.synchronize()
            return copy.tolist()

        return wait_for_values

    def _retain_until_done(self, copy: Tensor, copy_done: Any) -> None:
        """Keep `copy` alive until `copy_done`. Otherwise MPS would write to freed memory."""
        pending = [(x, event) for x, event in self._in_flight if not event.query()]
        self._in_flight = [*pending, (copy, copy_done)]

    def _reduce_abs_max(self, arrays: Arrays, stacks: Iterable[Tensor], dtype: Any) -> Tensor:
        # On MPS and XLA, `max` may not propagate NaN. The L1 norm does, and cannot create a NaN,
        # since it has no inf − inf.
        parts = []
        if arrays:
            has_nan = torch.stack(torch._foreach_norm(list(arrays), 1)).isnan()
            parts.append(self._compute_array_abs_max(arrays, dtype).masked_fill(has_nan, math.inf))
        for x in stacks:
            has_nan = torch.linalg.vector_norm(x, 1, dim=(1, 2)).isnan()
            parts.append(self._compute_matrix_abs_max(x).to(dtype).masked_fill(has_nan, math.inf))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def call_in_float64(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.has_float64:
            return function(self, *arguments)
        host = CpuBackend(torch.device("cpu"))
        with host.use_device():
            results: Any = function(host, *(_move_if_tensor(x, host.device) for x in arguments))
        return type(results)(_move_if_tensor(x, self.device) for x in results)

    def unstack(self, x: Tensor) -> Arrays:
        if self.device.type == "lazy":  # its `unbind` gives tensors that are not on the device
            return [x[i] for i in range(len(x))]
        return super().unstack(x)

    def _cast_each(self, arrays: Arrays, dtype: Any) -> Arrays:
        if all(x.dtype == dtype for x in arrays):
            return arrays
        results = [torch.empty_like(x, dtype=dtype) for x in arrays]
        self._copy_(results, arrays)
        return results

    def _lerp_(
        self, arrays: Arrays, others: Arrays, beta: Scalars, found_inf: Tensor | None
    ) -> None:
        if found_inf is not None:  # lerp(a, a) leaves `a` unchanged
            others = [torch.where(found_inf, a, b) for a, b in zip(arrays, others)]
        super()._lerp_(arrays, others, beta, None)

    def _axpby_(
        self, ys: Arrays, b: Scalars, xs: Arrays, a: Scalars, found_inf: Tensor | None
    ) -> None:
        for group in group_by_factors(ys, b, xs, a):
            self._axpby_uniform_(*group, found_inf)

    def _axpby_uniform_(
        self, ys: Arrays, b: Scalar, xs: Arrays, a: Scalar, found_inf: Tensor | None
    ) -> None:
        """Run `_axpby_` with one pair of factors for all arrays."""
        if found_inf is not None:
            xs = self._zero_if(found_inf, xs)
        super()._axpby_(ys, mask_factor(b, found_inf, ys[0]), xs, a, None)

    def _zero_if(self, flag: Tensor, arrays: Arrays) -> Arrays:
        zero = arrays[0].new_zeros(())
        results: dict[int, Tensor] = {}
        for indices in group_small_arrays(arrays, self.max_stacked_size, self.chunk_elements):
            group = [arrays[i] for i in indices]
            results.update(
                zip(indices, self._unpack(torch.where(flag, zero, pack(torch, group)), group))
            )
        return [results[index] for index in range(len(arrays))]

    def _launch_fused_adamw_(self, *arguments: Any, **keywords: Any) -> bool:
        return False  # the MPS kernel does not support `found_inf`


def mask_factor(factor: Scalar, found_inf: Tensor | None, like: Tensor) -> Scalar:
    """Return `factor`, or 1 if `found_inf` is set. Does not synchronize."""
    if found_inf is None or is_constant(factor, 1):
        return factor
    return torch.where(
        found_inf, 1, like.new_full((), factor) if isinstance(factor, float) else factor
    )


def group_by_factors(
    ys: Arrays, b: Scalars, xs: Arrays, a: Scalars
) -> Iterator[tuple[Arrays, Scalar, Arrays, Scalar]]:
    """Yield `(ys, b, xs, a)` for each group of tensors that share both factors.

    A list of device scalars as factors would cost one kernel launch per tensor.
    """
    groups: dict[tuple[Scalar, Scalar], list[int]] = defaultdict(list)
    for index, factors in zip(range(len(ys)), zip(broadcast_scalars(b), broadcast_scalars(a))):
        groups[factors].append(index)
    for (y_factor, x_factor), indices in groups.items():
        yield [ys[i] for i in indices], y_factor, [xs[i] for i in indices], x_factor


def _move_if_tensor(x: Any, device: torch.device) -> Any:
    return x.to(device) if isinstance(x, Tensor) else x
