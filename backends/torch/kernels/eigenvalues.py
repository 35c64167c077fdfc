"""Eigenvalues of float64 symmetric stacks: band reduction, tridiagonalization and bisection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .band import reduce_to_band
from .householder import compute_reflector

BANDWIDTH = 32
VALUES_PER_PROGRAM = 128
BISECTION_STEPS = 56  # narrows [−2, 2] to float64 precision


def compute_eigenvalues(symmetric: Tensor, bandwidth: int = BANDWIDTH) -> Tensor:
    """Return the ascending eigenvalues, to about 1e-15. Each matrix's norm must be at most 1."""
    matrix_count, dim_size, _ = symmetric.shape
    matrices = reduce_to_band(symmetric, bandwidth)
    bulge_chasing_kernel[(matrix_count,)](matrices, dim_size, BANDWIDTH=bandwidth)
    diagonal = matrices.diagonal(0, 1, 2).contiguous()
    subdiagonal_sq = torch.nn.functional.pad(
        matrices.diagonal(-1, 1, 2).square(), (1, 0)
    ).contiguous()
    values = torch.empty_like(diagonal)
    bisection_kernel[(matrix_count, triton.cdiv(dim_size, VALUES_PER_PROGRAM))](
        diagonal,
        subdiagonal_sq,
        values,
        dim_size,
        VALUE_COUNT=VALUES_PER_PROGRAM,
        BISECTION_STEPS=BISECTION_STEPS,
    )
    return values


@triton.jit
def _reflect_column(x: tl.tensor, is_first: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the Householder vector v, tau, and the reflected `x`."""
    head, tail = tl.sum(tl.where(is_first, x, 0.0)), tl.where(is_first, 0.0, x)
    beta, tau, scale = compute_reflector(head, tl.sum(tail * tail))
    return tl.where(is_first, 1.0, scale * tail), tau, tl.where(is_first, beta, 0.0)


@triton.jit
def bulge_chasing_kernel(matrices: tl.tensor, dim_size: tl.tensor, BANDWIDTH: tl.constexpr) -> None:
    """Reduce the lower triangle from band to tridiagonal form, in place.

    Each sweep zeroes one column, and chases the resulting bulge down the band. Several warps may
    load the same element, so a barrier separates each load from the store that overwrites it.
    """
    matrices += tl.program_id(0).to(tl.int64) * dim_size * dim_size
    offsets = tl.arange(0, BANDWIDTH)
    rows, columns, is_first = offsets[:, None], offsets[None, :], offsets == 0
    for sweep in range(dim_size - 2):
        pointers, is_in_bounds = (
            matrices + (sweep + 1 + offsets) * dim_size + sweep,
            sweep + 1 + offsets < dim_size,
        )
        v, tau, reflected = _reflect_column(tl.load(pointers, is_in_bounds, 0.0), is_first)
        tl.debug_barrier()
        tl.store(pointers, reflected, is_in_bounds)

        for block_start in range(sweep + 1, dim_size, BANDWIDTH):
            block_pointer = matrices + block_start * dim_size + block_start
            lower, upper = tl.maximum(rows, columns), tl.minimum(rows, columns)
            diagonal_block = tl.load(
                block_pointer + lower * dim_size + upper, block_start + lower < dim_size, 0.0
            )
            bulge_pointers, has_bulge = (
                block_pointer + (BANDWIDTH + rows) * dim_size + columns,
                block_start + BANDWIDTH + rows < dim_size,
            )
            bulge = tl.load(bulge_pointers, has_bulge, 0.0)
            tl.debug_barrier()

            w = tau * tl.sum(diagonal_block * v[None, :], 1)
            w -= 0.5 * tau * tl.sum(w * v) * v
            diagonal_block -= v[:, None] * w[None, :] + w[:, None] * v[None, :]
            tl.store(
                block_pointer + rows * dim_size + columns,
                diagonal_block,
                (columns <= rows) & (block_start + rows < dim_size),
            )

            bulge -= tau * tl.sum(bulge * v[None, :], 1)[:, None] * v[None, :]
            v, tau, reflected = _reflect_column(
                tl.sum(tl.where(columns == 0, bulge, 0.0), 1), is_first
            )
            bulge -= tau * v[:, None] * tl.sum(bulge * v[:, None], 0)[None, :]
            tl.store(bulge_pointers, tl.where(columns == 0, reflected[:, None], bulge), has_bulge)
        tl.debug_barrier()


@triton.jit
def bisection_kernel(
    diagonal: tl.tensor,
    subdiagonal_sq: tl.tensor,
    values: tl.tensor,
    dim_size: tl.tensor,
    VALUE_COUNT: tl.constexpr,
    BISECTION_STEPS: tl.constexpr,
) -> None:
    """Bisect for the k-th eigenvalue: the x where T − xI first has more than k negative pivots."""
    offset = tl.program_id(0).to(tl.int64) * dim_size
    k = tl.program_id(1) * VALUE_COUNT + tl.arange(0, VALUE_COUNT)
    low, high = tl.full((VALUE_COUNT,), -2.0, tl.float64), tl.full((VALUE_COUNT,), 2.0, tl.float64)
    for _ in range(BISECTION_STEPS):
        middle = 0.5 * (low + high)
        pivot, negative_count = (
            tl.full((VALUE_COUNT,), 1.0, tl.float64),
            tl.zeros((VALUE_COUNT,), tl.int32),
        )
        for i in range(dim_size):
            pivot = (
                tl.load(diagonal + offset + i)
                - middle
                - tl.load(subdiagonal_sq + offset + i) / pivot
            )
            pivot = tl.where(tl.abs(pivot) < 1e-36, -1e-36, pivot)
            negative_count += (pivot < 0).to(tl.int32)
        low, high = (
            tl.where(negative_count > k, low, middle),
            tl.where(negative_count > k, middle, high),
        )
    tl.store(values + offset + k, 0.5 * (low + high), k < dim_size)
