"""The base of the NumPy and CuPy backends."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mimuon_core.arrays import Array, Arrays

from .inplace import InPlaceBackend
from .overlap import MemoryDescriptor, find_overlaps


class NdarrayBackend(InPlaceBackend):
    """An in-place backend with NumPy's dtypes, exceptions and strides."""

    solver_error = np.linalg.LinAlgError

    def get_dtype(self, name: str) -> Any:
        try:
            return np.dtype(name)
        except TypeError:
            raise ValueError(
                f"The dtype {name} needs the ml_dtypes package: import it first."
            ) from None

    def _get_strides(self, x: Array) -> tuple[int, ...]:
        return x.strides


def find_overlapping_pairs(arrays: Arrays) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of the arrays, all of one device, that share an element."""
    return find_overlaps(
        [MemoryDescriptor(get_address(x), x.shape, x.strides, x.itemsize) for x in arrays]
    )


def get_address(x: Array) -> int:
    """Return the address of the first element."""
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
