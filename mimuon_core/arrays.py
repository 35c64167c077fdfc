"""Type aliases for arrays and coefficients, and helpers that need no backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any
Arrays: TypeAlias = Sequence[Array]
#: A number, or a 0-d array whose value the host cannot read.
Scalar: TypeAlias = Any
#: One `Scalar` for a whole list of arrays, or a list with one for each.
Scalars: TypeAlias = Any
T = TypeVar("T")

FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


@lru_cache(typed=True)  # dtypes of two libraries must not be compared
def get_dtype_name(dtype: object) -> str:
    """Return the unqualified name of any library's dtype, such as "float32"."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def get_working_dtype_name(dtype: object) -> str:
    """Return the dtype of moments and sums: float32, except that float64 stays."""
    return "float64" if get_dtype_name(dtype) == "float64" else "float32"


def is_constant(value: Scalar, constant: float) -> bool:
    """Return whether an option is known, before the step runs, to equal `constant`."""
    return isinstance(value, (int, float)) and value == constant


def broadcast_scalars(scalars: Scalars) -> Iterable[Scalar]:
    """Return a value for each array of a list, to zip with it."""
    return scalars if isinstance(scalars, list) else repeat(scalars)


def collect_scalars(items: Sequence[T], get_value: Callable[[T], Scalar]) -> Scalars:
    """Return `get_value` of each item, or one value if all agree.

    It is called once per distinct object, so equal items share one result, and one device array.
    """
    values = {key: get_value(item) for key, item in dict(zip(map(id, items), items)).items()}
    first, *others = values.values()
    if all(isinstance(first, float) and is_constant(other, first) for other in others):
        return first
    return [values[id(item)] for item in items]


def map_scalars(scalars: Scalars, function: Callable[[Scalar], Scalar]) -> Scalars:
    """Apply `function` to one value, or to each value of a list."""
    return collect_scalars(scalars, function) if isinstance(scalars, list) else function(scalars)
