"""The Householder reflector H = I − tau·v·vᵀ that both reductions use."""

import triton
import triton.language as tl


@triton.jit
def compute_reflector(
    head: tl.tensor, tail_norm_sq: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Compute the reflector that zeroes the tail of x = (head, tail), like LAPACK's `larfg`.

    The matrix's norm is at most 1, so a tail with a norm below 1e-18 is far below the rounding
    error. It is treated as zero, before its squares can underflow.

    Returns:
        The reflected head, tau, and the factor that scales the tail of x to the tail of v.
    """
    is_negligible = tail_norm_sq < 1e-36
    norm = tl.sqrt(head * head + tl.where(is_negligible, 1.0, tail_norm_sq))
    beta = tl.where(head < 0, norm, -norm)
    return (
        tl.where(is_negligible, head, beta),
        tl.where(is_negligible, 0.0, (beta - head) / beta),
        tl.where(is_negligible, 0.0, 1 / (head - beta)),
    )
