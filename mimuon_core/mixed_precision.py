"""Half-precision parameters that train as float32 ones do.

Rounding drops an update of less than half a ULP (unit in the last place). Each half-precision
parameter therefore has a 16-bit compensation buffer, and the two together are a
float32 master weight. For bfloat16 the buffer holds that float32's low bits: Kahan summation in
bfloat16 would have only 8 bits, too few at a learning rate of 1e-5. For float16 it holds the
difference, scaled up to avoid underflow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .arrays import Array, Arrays, get_dtype_name

if TYPE_CHECKING:
    from .backend import Backend
    from .routing.route import Route

_COMPENSATION_DTYPES = {"bfloat16": "int16", "float16": "float16"}
_HASH_MULTIPLIER = -25033  # Fibonacci hashing: its multiples are spread evenly over 16 bits
FLOAT16_SCALE = 1024.0  # the largest difference, 16, stays in float16's range
TIE_BREAK_FACTOR = 1 - 2**-12  # keeps a difference of exactly half a ULP from being a tie


def init_compensation(backend: Backend, param: Array) -> Array | None:
    """Return a parameter's compensation buffer, or None if it needs none."""
    if (name := _COMPENSATION_DTYPES.get(get_dtype_name(param.dtype))) is None:
        return None
    compensation = backend.xp.zeros_like(param, dtype=backend.get_dtype(name))
    if name == "int16":
        compensation += hash_to_low_bits(param.view(compensation.dtype) & 0x7F)
    return compensation


def require_compensations(
    routes: Sequence[Route], params: Arrays, compensations: Sequence[Array | None], hint: str
) -> None:
    """Raise ValueError if the state was made for parameters of other dtypes."""
    for route, param, compensation in zip(routes, params, compensations):
        dtype = get_dtype_name(param.dtype)
        actual = None if compensation is None else get_dtype_name(compensation.dtype)
        if actual != _COMPENSATION_DTYPES.get(dtype):
            raise ValueError(f"The state does not fit the {dtype} {route.label}. {hint}")


def hash_to_low_bits(integers: Array) -> Array:
    """Map int16 values that are about consecutive to bfloat16 compensations that cover their range.

    If all began at zero, no parameter would change until it had moved by half a ULP, and a short
    run would lose much of its progress.
    """
    return integers * _HASH_MULTIPLIER


def reconstruct_master_weight(backend: Backend, param: Array, compensation: Array) -> Array:
    """Return the float32 master weight. A compensation that would change `param` is ignored."""
    xp = backend.xp
    upcast = backend.cast(param, xp.float32)
    if compensation.dtype == xp.int16:
        # Low bits are valid for any value but zero and infinity, which they could turn into NaN.
        is_valid = backend.cast(backend.zero_nonfinite(param), xp.bool)  # faster than `!= 0`
        low_bits = backend.cast(compensation * is_valid, xp.int32)
        return (upcast.view(xp.int32) + low_bits).view(xp.float32)
    difference = backend.cast(compensation, xp.float32) * (1 / FLOAT16_SCALE)
    is_valid = (
        backend.cast(upcast + difference * TIE_BREAK_FACTOR, param.dtype, must_round=True) == param
    )
    return upcast + difference * is_valid


def split_master_weight(backend: Backend, master: Array, dtype: Any) -> tuple[Array, Array]:
    """Return the nearest parameter of `dtype`, and its compensation."""
    xp = backend.xp
    if get_dtype_name(dtype) == "float16":
        param = backend.cast(master, dtype, must_round=True)
        difference = master - backend.cast(param, xp.float32)
        return param, backend.cast(backend.zero_nonfinite(difference * FLOAT16_SCALE), dtype)
    # The low 16 bits are read as a signed number, so they are negative from a tie upward. The
    # parameter must then be rounded up. Setting the last bit breaks a tie in that direction.
    bits = master.view(xp.int32)
    compensation = backend.cast(bits, xp.int16)
    return backend.cast(
        (bits | (compensation < 0)).view(xp.float32), dtype, must_round=True
    ), compensation


def compute_rounded_delta(
    backend: Backend, param: Array, master: Array, dtype: Any
) -> tuple[Array, Array]:
    """Return the delta of `dtype` that takes `param` nearest to `master`, and the compensation."""
    xp = backend.xp
    start = backend.cast(param, xp.float32)
    nearest, compensation = split_master_weight(backend, master, param.dtype)
    # An infinite parameter stays so, and to subtract it from itself would give NaN.
    delta = xp.where(nearest == param, 0.0, backend.cast(nearest, xp.float32) - start)
    delta = backend.cast(delta, dtype, must_round=True)
    # If the parameter ends far nearer to zero than it began, the rounded delta misses `nearest`.
    reached = backend.cast(start + backend.cast(delta, xp.float32), param.dtype, must_round=True)
    return delta, xp.where(reached == nearest, compensation, 0)
