"""Triton functions that load and store a chunk of a tensor through a `TensorTable`.

bfloat16 is handled as its bits, which Triton's interpreter also supports.
"""

import triton
import triton.language as tl

from mimuon_core import mixed_precision

# The columns of `TensorTable.addresses`
PARAM, GRAD, MOMENTUM, COMPENSATION, EXP_AVG_SQ, STEP = map(tl.constexpr, range(6))

_FLOAT16_SCALE = tl.constexpr(mixed_precision.FLOAT16_SCALE)
_TIE_BREAK_FACTOR = tl.constexpr(mixed_precision.TIE_BREAK_FACTOR)
_BFLOAT16_NAN = tl.constexpr(0x7FC0)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def read_chunk(chunks: tl.tensor, ALIGNED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's row of `WorkList.chunks`."""
    row = chunks + 5 * tl.program_id(0).to(tl.int64)
    offset, length, stack_offset = tl.load(row + 1), tl.load(row + 2).to(tl.int32), tl.load(row + 4)
    if ALIGNED:
        offset = tl.multiple_of(offset, 8)
        length = tl.multiple_of(length, 8)
        stack_offset = tl.multiple_of(stack_offset, 8)
    return tl.load(row), offset, length, tl.load(row + 3), stack_offset


@triton.jit
def get_pointer(
    addresses: tl.tensor,
    tensor: tl.tensor,
    COLUMN: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Return the pointer to a tensor's array. It points to int16 if `DTYPE` is bfloat16."""
    address = tl.load(addresses + 6 * tensor + COLUMN)
    if tl.bfloat16 == DTYPE:
        pointer = address.to(tl.pointer_type(tl.int16))
    else:
        pointer = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def load_float32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the values as float32, and 0 outside `mask`."""
    x = tl.load(pointers, mask, 0)
    if x.dtype == tl.int16:
        result = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def load_master_weight(params: tl.tensor, compensations: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mixed_precision.reconstruct_master_weight`, or a float32 parameter itself."""
    master = load_float32(params, mask)
    if params.dtype.element_ty == tl.int16:
        is_valid = (master != 0) & (tl.abs(master) < INFINITY)
        low_bits = tl.where(is_valid, tl.load(compensations, mask, 0).to(tl.int32), 0)
        master = (master.to(tl.int32, bitcast=True) + low_bits).to(tl.float32, bitcast=True)
    elif params.dtype.element_ty == tl.float16:
        difference = load_float32(compensations, mask) / _FLOAT16_SCALE
        rounded = (master + difference * _TIE_BREAK_FACTOR).to(tl.float16).to(tl.float32)
        master += tl.where(rounded == master, difference, 0.0)
    return master


@triton.jit
def store_master_weight(
    params: tl.tensor, compensations: tl.tensor, master: tl.tensor, mask: tl.tensor
) -> None:
    """Store `mixed_precision.split_master_weight`, or a float32 parameter itself."""
    if params.dtype.element_ty == tl.int16:
        bits = master.to(tl.int32, bitcast=True)
        high_bits = tl.where(master == master, (bits + 0x8000) >> 16, _BFLOAT16_NAN)
        tl.store(params, high_bits.to(tl.int16), mask)
        tl.store(compensations, bits.to(tl.int16), mask)
    elif params.dtype.element_ty == tl.float16:
        param = master.to(tl.float16)
        difference = (master - param.to(tl.float32)) * _FLOAT16_SCALE
        difference = tl.where(tl.abs(difference) < INFINITY, difference, 0.0)
        tl.store(params, param, mask)
        tl.store(compensations, difference.to(tl.float16), mask)
    else:
        tl.store(params, master, mask)
