"""Options from other Muon implementations. None is in the paper, and each is off by default."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .arrays import Array

if TYPE_CHECKING:
    from .backend import Backend

NORMUON_BETA, NORMUON_EPS = 0.95, 1e-8


def apply_normuon(
    backend: Backend, update: Array, variance: Array, *, outputs_first: bool
) -> tuple[Array, Array]:
    """Divide each output of a stack by its running RMS, and restore each matrix's norm.

    Args:
        variance: Shape (matrix_count, width), where width is at least the number of outputs.

    Returns:
        The new update, and the new variance in the shape of the old one.
    """
    xp = backend.xp
    input_axis = 2 if outputs_first else 1
    update = backend.cast(update, variance.dtype)
    squares = xp.mean(update * update, axis=input_axis)
    output_count = squares.shape[1]
    new_variance = NORMUON_BETA * variance[:, :output_count] + (1 - NORMUON_BETA) * squares
    factors = 1 / (backend.safe_sqrt(new_variance) + NORMUON_EPS)
    before = xp.sum(squares, axis=1, keepdims=True)
    after = xp.sum(squares * factors**2, axis=1, keepdims=True)
    factors = factors * backend.safe_sqrt(before / xp.where(after == 0, 1.0, after))
    if output_count < variance.shape[1]:  # the parts of a split may differ in size
        new_variance = xp.concat([new_variance, variance[:, output_count:]], axis=1)
    return update * xp.expand_dims(factors, axis=input_axis), new_variance


def mask_cautious_decay(backend: Backend, param: Array, update: Array) -> Array:
    """Return `param` where it may decay, and 0 where it and `update` disagree in sign.

    `param` must be finite.
    """
    # The sign of their product would be simpler, but it could underflow to 0.
    agrees = ((update < 0) == (param < 0)) | (update == 0)
    return backend.xp.where(agrees, param, 0.0)
