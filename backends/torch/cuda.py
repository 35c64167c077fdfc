"""torch on CUDA or ROCm, with torch's own kernels. fused.py adds ours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mimuon_core.arrays import Array, Arrays, Scalar, Scalars, is_constant
from mimuon_core.backend import Normalized, get_gpu_iteration_dtype

from .accelerator import AcceleratorBackend, group_by_factors, mask_factor
from .base import TorchBackend, call_on_dense, has_fused_kernels

# The number of elements per thread block of a foreach kernel; a smaller tensor underuses the block.
_FOREACH_BLOCK_SIZE = 2**16
# The Triton eigensolver runs one program per matrix, so it needs many matrices of moderate size.
_MIN_TRITON_BATCH, _MAX_TRITON_DIM = 16, 4096


class CudaBackend(AcceleratorBackend):
    """Uses fused kernels that honor `found_inf`, and Triton kernels if `MIMUON_GPU_KERNELS=1`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        properties = torch.cuda.get_device_properties(device)
        self.iteration_dtype = get_gpu_iteration_dtype(getattr(properties, "gcnArchName", ""))

    @property
    def rounds_float32_matmul(self) -> bool:
        return torch.backends.cuda.matmul.fp32_precision not in ("none", "ieee")

    def make_constant(self, values: Sequence[Any], dtype: Any) -> Tensor:
        # A blocking copy would wait for all queued work. CUDA reads the source before this returns.
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.device, non_blocking=True)

    def _reduce_abs_max(self, arrays: Arrays, stacks: Iterable[Tensor], dtype: Any) -> Tensor:
        # CUDA's max propagates NaN.
        return TorchBackend._reduce_abs_max(self, arrays, stacks, dtype)

    def _retain_until_done(self, copy: Tensor, copy_done: Any) -> None:
        """Do nothing: CUDA's allocator keeps the memory until the copy completes."""

    @property
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def normalize(self, x: Tensor, dtype: Any) -> Normalized:
        if x.dtype != torch.float32:
            return super().normalize(x, dtype)
        # The square of a float32 cannot overflow or underflow in float64. Only the foreach kernel
        # upcasts without a copy.
        if x[0].numel() < _FOREACH_BLOCK_SIZE:
            norm = torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float64)
        else:
            norm = torch.stack(torch._foreach_norm(x.unbind(), dtype=torch.float64))
        norm = norm.clamp_(min=1e-300)
        return Normalized(self._scale(x, norm.reciprocal(), dtype), norm.to(x.dtype))

    def _scale(self, x: Tensor, scale: Array, dtype: Any) -> Tensor:
        return torch.mul(x, scale.view(-1, 1, 1), out=x.new_empty(x.shape, dtype=dtype))

    def _lerp_(
        self, arrays: Arrays, others: Arrays, beta: Scalars, found_inf: Tensor | None
    ) -> None:
        if not has_fused_kernels():
            super()._lerp_(arrays, others, beta, found_inf)
            return
        for ys, b, xs, _ in group_by_factors(arrays, beta, others, 0.0):
            # The SGD kernel computes M − lr·(g + weight_decay·M) in one pass, which is the lerp for
            # lr = β − 1 and weight_decay = −1. For a small β, M would lose precision to
            # cancellation.
            if isinstance(b, float) and b > 0.5:
                _launch_fused_sgd(ys, xs, found_inf, lr=b - 1, weight_decay=-1.0)
            else:
                self._axpby_uniform_(ys, b, xs, 1 - b, found_inf)

    def _axpby_uniform_(
        self, ys: Arrays, b: Scalar, xs: Arrays, a: Scalar, found_inf: Tensor | None
    ) -> None:
        if not has_fused_kernels():
            super()._axpby_uniform_(ys, b, xs, a, found_inf)
            return
        # The kernel's weight decay subtracts, which would turn an infinite parameter into NaN.
        if not is_constant(b, 1):
            torch._foreach_mul_(list(ys), mask_factor(b, found_inf, ys[0]))
        lr = -a if isinstance(a, float) else -a.float()
        _launch_fused_sgd(ys, xs, found_inf, lr=lr, weight_decay=0.0)

    def _launch_fused_adamw_(self, *arguments: Any, **keywords: Any) -> bool:
        params, *_, options, found_inf = arguments
        lr, decay = options.lr, options.weight_decay
        has_float_options = all(
            isinstance(x, float) for x in (decay, options.adamw_eps, *options.adamw_betas)
        )
        if not (has_float_options and has_fused_kernels()):
            return False  # the kernel accepts only `lr` as a device tensor
        lr = lr if isinstance(lr, float) else lr.float()
        if decay:  # the kernel subtracts the decay, which turns a bias of −inf into NaN
            torch._foreach_mul_(list(params), mask_factor(1 - lr * decay, found_inf, params[0]))
        keywords = {"lr": lr, "weight_decay": 0.0, "found_inf": _to_float(found_inf)}
        return TorchBackend._launch_fused_adamw_(self, *arguments, **keywords)


def _launch_fused_sgd(
    params: Arrays, grads: Arrays, found_inf: Tensor | None, **options: Any
) -> None:
    options |= {"momentum": 0.0, "dampening": 0.0, "found_inf": _to_float(found_inf)}
    options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    call_on_dense(lambda g, p: torch._fused_sgd_(p, g, [], **options), grads, params)


def _to_float(found_inf: Tensor | None) -> Tensor | None:
    """Return `found_inf` as float32, which torch's fused kernels require."""
    return None if found_inf is None else found_inf.float()
