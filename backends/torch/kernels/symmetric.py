"""Symmetric matmuls in Triton: each tile of the lower triangle is computed once and stored twice.

The result is exactly symmetric, also within the diagonal tiles. Newton-Schulz steps on a Gram
matrix amplify antisymmetric rounding errors, so that allows one more step in float16.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class _TileConfig(NamedTuple):
    size: int  # rows and columns of a tile of the result
    depth: int  # the inner dimension of one tile product
    warp_count: int


def symmetric_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a·bᵀ for float16 stacks of any strides. It must be symmetric."""
    return _launch_kernel(a, b, (0.0, 0.0, 0.0), is_polynomial=False)


def evaluate_matrix_polynomial(x: Tensor, a: float, b: float, c: float) -> Tensor:
    """Return aI + bX + cX² for a symmetric stack, rounded once. The coefficients become float32."""
    return _launch_kernel(x, x, (a, b, c), is_polynomial=True)


def get_tile_config(dim_size: int) -> _TileConfig:
    """Return the tiles for a result of `dim_size` rows. Small ones waste less on the diagonal."""
    return _TileConfig(128, 64, 8) if dim_size >= 512 else _TileConfig(64, 64, 4)


def _launch_kernel(
    x: Tensor, y: Tensor, coefficients: tuple[float, ...], *, is_polynomial: bool
) -> Tensor:
    count, m, n = x.shape
    result = x.new_empty(count, m, m)
    config = get_tile_config(m)
    tile_rows = -(-m // config.size)
    symmetric_kernel[(count * tile_rows * (tile_rows + 1) // 2,)](
        *(x, y, result, m, n, *x.stride(), *y.stride(), *coefficients),
        IS_POLYNOMIAL=is_polynomial,
        IS_DIVISIBLE=m % config.size == 0 and n % config.depth == 0,
        OFFSET_DTYPE=tl.int32 if max(map(_get_matrix_span, (x, y))) < 2**31 else tl.int64,
        TILE=config.size,
        DEPTH=config.depth,
        num_warps=config.warp_count,
        num_stages=3,
    )
    return result


def _get_matrix_span(x: Tensor) -> int:
    """Return a bound on the offsets within one matrix, including those of a partial tile."""
    return (x.shape[1] + 128) * x.stride(1) + (x.shape[2] + 64) * x.stride(2)


# An `int` annotation would hide the alignment of a size or stride, and loads would be scalar.
@triton.jit
def symmetric_kernel(
    x: tl.tensor,
    y: tl.tensor,
    result: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    x_matrix_stride: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    y_matrix_stride: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    a: float,
    b: float,
    c: float,
    IS_POLYNOMIAL: tl.constexpr,
    IS_DIVISIBLE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write x·yᵀ to `result`, or aI + b·x + c·x·yᵀ. Programs cover the triangles row by row."""
    tile_rows = tl.cdiv(m, TILE)
    tiles_per_matrix = tile_rows * (tile_rows + 1) // 2
    matrix = (tl.program_id(0) // tiles_per_matrix).to(tl.int64)
    index = tl.program_id(0) % tiles_per_matrix
    tile_row = ((tl.sqrt(8.0 * index + 4.0) - 1) / 2).to(tl.int32)  # 4, not 1: sqrt is approximate
    tile_column = index - tile_row * (tile_row + 1) // 2
    rows = (tile_row * TILE + tl.arange(0, TILE)).to(OFFSET_DTYPE)[:, None]
    columns = (tile_column * TILE + tl.arange(0, TILE)).to(OFFSET_DTYPE)[None, :]
    x += matrix * x_matrix_stride
    y += matrix * y_matrix_stride
    result += matrix * m * m

    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, n, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(OFFSET_DTYPE)
        left = x + (rows * x_row_stride + k[None, :] * x_column_stride)
        right = y + (columns * y_row_stride + k[:, None] * y_column_stride)
        if IS_DIVISIBLE:
            left_tile, right_tile = tl.load(left), tl.load(right)
        else:
            left_tile = tl.load(left, (rows < m) & (k[None, :] < n), 0.0)
            right_tile = tl.load(right, (columns < m) & (k[:, None] < n), 0.0)
        total = tl.dot(left_tile, right_tile, total)

    mask = (rows < m) & (columns < m)
    if IS_POLYNOMIAL:
        linear = tl.load(x + (rows * x_row_stride + columns * x_column_stride), mask, 0.0)
        total = c * total + b * linear.to(tl.float32) + tl.where(rows == columns, a, 0.0)
    values = total.to(result.dtype.element_ty)
    if tile_column < tile_row:
        tl.store(result + (columns * m + rows), values, mask)
    else:
        values = tl.where(rows >= columns, values, tl.trans(values))
    tl.store(result + (rows * m + columns), values, mask)
