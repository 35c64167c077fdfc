"""The MiMuon rule of Huang, Luo and Chen (arXiv 2605.19619), for a matrix W with gradient g.

    M ← β·M + (1 − β)·g
    gap = the smallest difference between two nonzero singular values of M
    U = orthogonalize(M)      if gap ≥ τ       Muon's update
    U = M                     otherwise        the fallback, which is momentum SGD's
    W ← W − lr·λ·W − lr·U

β is our `momentum`, which the paper writes as 1 − β, and λ is the weight decay. Every step of every
adapter gets its branch from this file. step.py orders the operations. An in-place backend
computes the first and last equations with its library's own kernels: see backends/inplace.py.

The default, tau="auto", starts at τ = 0, where every matrix passes and no gap is computed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .arrays import Array, Scalar, is_constant

if TYPE_CHECKING:
    from .backend import Backend


def compute_momentum(momentum: Array, grad: Array, beta: Scalar) -> Array:
    """Return β·M + (1 − β)·g."""
    return beta * momentum + (1 - beta) * grad


def check_gap(gap: Array, tau: Scalar) -> Array:
    """Return whether each matrix passes the gap test."""
    return gap >= tau


def select_branch(passed: Array | bool, norm: Array, max_fallback_norm: Array | None) -> Array:
    """Return whether each matrix is orthogonalized.

    Args:
        passed: The result of each matrix's last gap test, or one bool for all.
        max_fallback_norm: None in the paper's rule. Under tau="auto", a momentum whose Frobenius
            `norm` exceeds it is orthogonalized whatever its gap.
    """
    return passed if max_fallback_norm is None else passed | (norm > max_fallback_norm)


def compute_update(
    backend: Backend,
    is_orthogonalized: Array | bool,
    scale: Array,
    momentum: Array,
    orthogonalize: Callable[[], Array],
) -> Array:
    """Return U for a stack of momenta: `scale` times `orthogonalize()`, or the momentum itself."""
    if backend.is_statically_true(is_orthogonalized):
        return backend.scale_and_select(orthogonalize(), scale, True, momentum)
    if is_orthogonalized is False or backend.is_statically_true(~is_orthogonalized):
        return momentum
    return backend.scale_and_select(orthogonalize(), scale, is_orthogonalized, momentum)


def compute_decay(lr: Scalar, weight_decay: Scalar) -> Scalar:
    """Return lr·λ, the fraction of W that a step removes."""
    return 0.0 if is_constant(weight_decay, 0) else lr * weight_decay


def compute_delta(param: Array, update: Array, lr: Scalar, decay: Scalar) -> Array:
    """Return what a step adds to W."""
    return -decay * param - lr * update
