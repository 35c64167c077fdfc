"""AdamW, for the tensors that are not hidden matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .arrays import Array, Scalar
from .rule import compute_momentum

if TYPE_CHECKING:
    from .backend import Backend


def compute_adamw_update(
    backend: Backend,
    betas: tuple[Scalar, Scalar],
    eps: Scalar,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step: Array,
    found_inf: Array | None,
) -> tuple[Array, Array, Array]:
    """Return AdamW's update, without learning rate or decay, and both new moments.

    Args:
        step: The step's number, from 1.
        found_inf: If this flag is set, the moments keep their values, and the update is undefined.
    """
    xp, (beta1, beta2) = backend.xp, betas
    grad, step = backend.cast(grad, exp_avg.dtype), backend.cast(step, exp_avg.dtype)
    new_exp_avg = compute_momentum(exp_avg, grad, beta1)
    new_exp_avg_sq = compute_momentum(exp_avg_sq, grad * grad, beta2)
    if found_inf is not None:
        new_exp_avg = xp.where(found_inf, exp_avg, new_exp_avg)
        new_exp_avg_sq = xp.where(found_inf, exp_avg_sq, new_exp_avg_sq)
    bias_correction1, bias_correction2 = 1 - xp.pow(beta1, step), 1 - xp.pow(beta2, step)
    denominator = backend.safe_sqrt(new_exp_avg_sq) / xp.sqrt(bias_correction2) + eps
    return new_exp_avg / bias_correction1 / denominator, new_exp_avg, new_exp_avg_sq
