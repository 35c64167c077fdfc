"""Reduction to band form. A kernel factors each panel, and batched matmuls update the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .householder import compute_reflector

PANEL_ROWS = 128


def reduce_to_band(symmetric: Tensor, bandwidth: int) -> Tensor:
    """Return a similar stack whose lower triangle is zero below `bandwidth` subdiagonals."""
    matrices = symmetric.clone(memory_format=torch.contiguous_format)
    matrix_count, dim_size, _ = matrices.shape
    for first_row in range(bandwidth, dim_size - 1, bandwidth):
        v, t = (
            matrices.new_empty(matrix_count, dim_size - first_row, bandwidth),
            matrices.new_empty(matrix_count, bandwidth, bandwidth),
        )
        panel_kernel[(matrix_count,)](
            matrices,
            v,
            t,
            dim_size,
            first_row,
            BANDWIDTH=bandwidth,
            BLOCK_ROWS=PANEL_ROWS,
            num_warps=8,
        )
        # With Q = I − V·T·Vᵀ, Qᵀ·A·Q = A − V·Wᵀ − W·Vᵀ.
        trailing, vt = matrices[:, first_row:, first_row:], v @ t
        w = trailing @ vt
        w.baddbmm_(v, vt.mT @ w, alpha=-0.5)
        trailing.baddbmm_(torch.cat([v, w], 2), torch.cat([w, v], 2).mT, alpha=-1)
    return matrices


@triton.jit(do_not_specialize=["first_row"])
def panel_kernel(
    matrices: tl.tensor,
    v: tl.tensor,
    t: tl.tensor,
    dim_size: tl.tensor,
    first_row: tl.tensor,
    BANDWIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """QR-factor the BANDWIDTH columns left of `first_row`, from row `first_row` down.

    R overwrites the panel in `matrices`. The compact WY factors V and T are written to `v` and `t`.
    """
    matrix_index, height = tl.program_id(0).to(tl.int64), dim_size - first_row
    panel = matrices + (matrix_index * dim_size + first_row) * dim_size + first_row - BANDWIDTH
    v += matrix_index * height * BANDWIDTH
    columns = tl.arange(0, BANDWIDTH)
    t_factor = tl.zeros((BANDWIDTH, BANDWIDTH), tl.float64)

    # As in LAPACK, each reflector's tail is stored in the column that it has zeroed.
    for j in range(tl.minimum(BANDWIDTH, height)):
        is_j = columns == j
        pivot_row = tl.load(panel + j * dim_size + columns)
        dots = tl.zeros((BANDWIDTH,), tl.float64)  # of column j with every column, below row j
        for start in range(0, height, BLOCK_ROWS):
            rows = (start + tl.arange(0, BLOCK_ROWS))[:, None]
            block = tl.load(
                panel + rows * dim_size + columns[None, :], (rows > j) & (rows < height), 0.0
            )
            column = tl.sum(tl.where(is_j[None, :], block, 0.0), 1)
            dots += tl.sum(block * column[:, None], 0)
        head, tail_norm_sq = (
            tl.sum(tl.where(is_j, pivot_row, 0.0)),
            tl.sum(tl.where(is_j, dots, 0.0)),
        )
        beta, tau, scale = compute_reflector(head, tail_norm_sq)
        projections = tau * (pivot_row + scale * dots)  # tau·vᵀ times each column

        t_column = tl.sum(t_factor * tl.where(columns < j, projections, 0.0)[None, :], 1)
        t_factor = tl.where(is_j[None, :], tl.where(is_j, tau, -t_column)[:, None], t_factor)
        trailing_projections = tl.where(columns > j, projections, 0.0)
        tl.debug_barrier()  # every thread has read the panel before any writes to it
        for start in range(0, height, BLOCK_ROWS):
            rows = (start + tl.arange(0, BLOCK_ROWS))[:, None]
            pointers, is_below = (
                panel + rows * dim_size + columns[None, :],
                (rows > j) & (rows < height),
            )
            block = tl.load(pointers, is_below, 0.0)
            tl.debug_barrier()
            tail = scale * tl.sum(tl.where(is_j[None, :], block, 0.0), 1)[:, None]
            tl.store(
                pointers,
                tl.where(is_j[None, :], tail, block - tail * trailing_projections[None, :]),
                is_below,
            )
        tl.store(
            panel + j * dim_size + columns, tl.where(is_j, beta, pivot_row - trailing_projections)
        )
        tl.debug_barrier()

    for start in range(0, height, BLOCK_ROWS):
        rows = (start + tl.arange(0, BLOCK_ROWS))[:, None]
        pointers, is_tail = (
            panel + rows * dim_size + columns[None, :],
            (rows > columns[None, :]) & (rows < height),
        )
        tails = tl.load(pointers, is_tail, 0.0)
        tl.store(
            v + rows * BANDWIDTH + columns[None, :],
            tl.where(rows == columns[None, :], 1.0, tails),
            rows < height,
        )
        tl.debug_barrier()
        tl.store(pointers, tl.zeros_like(tails), is_tail)
    tl.store(
        t + (matrix_index * BANDWIDTH + columns[:, None]) * BANDWIDTH + columns[None, :], t_factor
    )
