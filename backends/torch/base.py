"""The device-independent part of the torch backends."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from mimuon_core.arrays import FLOAT_NAMES, Arrays, Scalars, map_scalars

from ..inplace import InPlaceBackend
from ..packing import group_small_arrays

_MAX_ROW_LENGTH = 2**15  # for a longer row, the relative error of its norm exceeds 1e-5
_ONES = {t: torch.ones((), dtype=t, device="cpu") for t in (getattr(torch, n) for n in FLOAT_NAMES)}


class TorchBackend(InPlaceBackend):
    """Implements the list operations with torch's `_foreach_*` kernels and fused AdamW."""

    eigenvector_cost = math.inf
    solver_error = torch.linalg.LinAlgError  # type: ignore[attr-defined]
    #: Up to this many elements, copying a tensor into a stack is cheaper than a separate call.
    max_stacked_size = 2**12

    def __init__(self, device: torch.device, *, on_host: bool, has_float64: bool) -> None:
        super().__init__(array_api_compat.torch, device, on_host=on_host, has_float64=has_float64)
        self._device_type = device.type
        self._has_autocast = torch.amp.is_autocast_available(device.type)

    def get_dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def use_device(self) -> AbstractContextManager[Any]:
        has_autocast = self._has_autocast and torch.is_autocast_enabled(self._device_type)
        if not (has_autocast or torch.is_grad_enabled()):  # fast path; a step calls this often
            return nullcontext()
        contexts = ExitStack()
        contexts.enter_context(torch.no_grad())
        if has_autocast:
            contexts.enter_context(torch.autocast(self._device_type, enabled=False))
        return contexts

    def cast(self, x: Tensor, dtype: Any, *, must_round: bool = False) -> Tensor:
        return x if x.dtype == dtype else x.to(dtype)

    def to_device(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def _get_strides(self, x: Tensor) -> tuple[int, ...]:
        return x.stride()

    def _copy_(self, targets: Arrays, sources: Arrays) -> None:
        if len(targets) == 1:  # a foreach kernel would need many launches for a large tensor
            targets[0].copy_(sources[0])
        else:
            torch._foreach_copy_(list(targets), list(sources))

    def _increment_(self, counters: Arrays, found_inf: Tensor | None) -> None:
        if found_inf is not None:
            torch._foreach_add_(list(counters), (~found_inf).to(counters[0].dtype), alpha=1)
        elif self.on_host:  # a Python scalar would be converted to a tensor once per counter
            torch._foreach_add_(list(counters), _ONES[torch.float32], alpha=1)
        else:
            torch._foreach_add_(list(counters), 1)

    def zero_nonfinite(self, x: Tensor) -> Tensor:
        return x.nan_to_num(0, 0, 0)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def unstack(self, x: Tensor) -> Arrays:
        return x.unbind()

    @property
    def rounds_float32_matmul(self) -> bool:
        return True

    def compute_norm(self, x: Tensor) -> Tensor:
        # Any partition into rows gives the same norm. Long contiguous rows are fastest.
        norm = torch.linalg.vector_norm
        if max(x.shape[1:]) > _MAX_ROW_LENGTH:
            return x.square().sum((1, 2)).sqrt()  # slower, but uses pairwise summation
        if x.is_contiguous() and x.shape[1] > x.shape[2]:
            x = x.view(len(x), x.shape[2], -1)
        return norm(norm(x, dim=-1 if x.stride(-1) == 1 else -2), dim=-1)

    def _compute_matrix_abs_max(self, x: Tensor) -> Tensor:
        if self.on_host:  # there two vectorized passes are faster than this one
            return super()._compute_matrix_abs_max(x)
        return torch.linalg.vector_norm(x, math.inf, dim=(1, 2))

    def _compute_array_abs_max(self, arrays: Arrays, dtype: Any) -> Tensor:
        return torch.stack(torch._foreach_norm(list(arrays), math.inf)).to(dtype)

    def _compute_inner_products(self, arrays: Arrays, others: Arrays, dtype: Any) -> Tensor:
        # Other dtypes would be upcast whole.
        if others is arrays and all(x.dtype == dtype for x in arrays):
            return self._compute_array_norms(arrays).square()
        return self._reduce_arrays(
            lambda a, b: self.cast(a, dtype).mul_(b).sum(1),
            lambda *lists: [self._compute_dot(a, b, dtype) for a, b in zip(*lists)],
            arrays,
            others,
        )

    def _compute_array_norms(self, arrays: Arrays) -> Tensor:
        return torch.stack(torch._foreach_norm(list(arrays)))

    def _reduce_arrays(
        self, reduce_rows: Callable[..., Tensor], reduce_each: Callable[..., Arrays], *lists: Arrays
    ) -> Tensor:
        """Reduce the tensors at each index of `lists` to a scalar, and return these as a vector.

        Args:
            reduce_rows: Reduces small tensors of one shape, which it gets as the rows of a copy.
            reduce_each: Reduces the remaining tensors, which it gets as lists.
        """
        limits = self.max_stacked_size, self.chunk_elements
        parts, stacked, unstacked = [], [], []
        for indices in group_small_arrays(lists[0], *limits, by_shape=True):
            if len(indices) < 3:
                unstacked += indices
                continue
            stacks = (torch.stack([x[i] for i in indices]) for x in lists)
            parts.append(reduce_rows(*(x.reshape(len(indices), -1) for x in stacks)))
            stacked += indices
        unstacked.sort()
        if unstacked:
            parts.append(
                torch.stack(list(reduce_each(*([x[i] for i in unstacked] for x in lists))))
            )
        if len(parts) == 1:
            return parts[0]
        results, indices = torch.cat(parts), stacked + unstacked
        order = sorted(range(len(indices)), key=indices.__getitem__)
        if self.on_host:
            return results[order]
        # A CUDA graph cannot capture copying an index tensor from the host.
        scalars = self.unstack(results)
        return torch.stack([scalars[index] for index in order])

    def _lerp(self, arrays: Arrays, others: Arrays, beta: Scalars) -> Arrays:
        return torch._foreach_lerp(
            list(arrays), list(others), self._to_lerp_weights(beta, len(arrays))
        )

    def _lerp_(
        self, arrays: Arrays, others: Arrays, beta: Scalars, found_inf: Tensor | None
    ) -> None:
        assert found_inf is None, "a device backend must override this to handle found_inf"
        torch._foreach_lerp_(list(arrays), list(others), self._to_lerp_weights(beta, len(arrays)))

    def _to_lerp_weights(self, beta: Scalars, count: int) -> Any:
        weights = self._to_foreach_scalars(map_scalars(beta, lambda x: 1 - x))
        return [weights] * count if isinstance(weights, Tensor) else weights

    def _axpby_(
        self, ys: Arrays, b: Scalars, xs: Arrays, a: Scalars, found_inf: Tensor | None
    ) -> None:
        assert found_inf is None, "a device backend must override this to handle found_inf"
        ys = list(ys)
        if not isinstance(b, float):
            torch._foreach_mul_(ys, self._to_foreach_scalars(b))
        elif b != 1:  # a Python scalar would be converted to a tensor once per array
            torch._foreach_mul_(ys, ys[0].new_full((), b))
        if isinstance(a, float):
            torch._foreach_add_(ys, list(xs), alpha=a)
        else:
            torch._foreach_add_(ys, torch._foreach_mul(list(xs), self._to_foreach_scalars(a)))

    def _to_foreach_scalars(self, scalars: Scalars) -> Any:
        """Convert a mixed list of floats and tensors to tensors, as foreach kernels require."""
        if not isinstance(scalars, list) or all(isinstance(x, float) for x in scalars):
            return scalars
        return [
            torch.full((), x, device=self.device) if isinstance(x, float) else x for x in scalars
        ]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b)

    def symmetric_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.matmul(a, b.mT)

    def evaluate_matrix_polynomial(self, x: Tensor, a: float, b: float, c: float) -> Tensor:
        return self._add_identity_(torch.baddbmm(x, x, x, beta=b, alpha=c), a)

    def _add_identity_(self, x: Tensor, factor: float) -> Tensor:
        # As an operand, `factor` would be wrapped in a tensor and cast, which doubles the cost.
        x.diagonal(0, 1, 2).add_(_ONES[x.dtype], alpha=factor)
        return x

    def _launch_fused_adamw_(self, *arguments: Any, **keywords: Any) -> bool:
        if not has_fused_kernels():
            return False
        params, grads, exp_avgs, exp_avg_sqs, steps, options, _ = arguments
        beta1, beta2 = options.adamw_betas
        keywords = {"lr": options.lr, "weight_decay": options.weight_decay} | keywords
        keywords |= {"beta1": beta1, "beta2": beta2, "eps": options.adamw_eps}
        kernel = partial(torch._fused_adamw_, amsgrad=False, maximize=False, **keywords)
        grads = self._cast_each(grads, params[0].dtype)
        call_on_dense(
            lambda g, p, m, v: kernel(p, g, m, v, [], steps), grads, params, exp_avgs, exp_avg_sqs
        )
        return True


def call_on_dense(kernel: Callable[..., object], inputs: Arrays, *outputs: Arrays) -> None:
    """Call `kernel(inputs, *outputs)`, a fused kernel that ignores strides.

    The kernel needs the tensors at each index to be dense and in the same memory order. Any other
    tensor is replaced by a copy, which is written back if it belongs to `outputs`.
    """
    lists = [list(tensors) for tensors in (inputs, *outputs)]
    copies = []
    if not all(all(map(Tensor.is_contiguous, tensors)) for tensors in lists):
        for index, like in enumerate(outputs[0]):
            if all(tensors[index].is_contiguous() for tensors in lists):
                continue
            strides = torch.empty_like(like, device="meta").stride()
            for tensors in lists:
                if (tensor := tensors[index]).stride() != strides:
                    tensors[index] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
                    copies += [] if tensors is lists[0] else [(tensor, tensors[index])]
    kernel(*lists)
    for tensor, copy in copies:
        tensor.copy_(copy)
    # Fused kernels do not increment the version counter, so autograd would not detect that a saved
    # parameter was modified.
    torch.autograd.graph.increment_version(outputs[0])


def has_fused_kernels() -> bool:
    """Return whether torch has the private fused kernels, which a release may remove.

    Their public wrappers take longer than a whole small step.
    """
    return hasattr(torch, "_fused_adamw_") and hasattr(torch, "_fused_sgd_")
