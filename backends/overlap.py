"""Detects distinct arrays that overlap in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds


class MemoryDescriptor(NamedTuple):
    """The memory layout of an array. `address`, `strides` and `itemsize` are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def find_overlaps(descriptors: Sequence[MemoryDescriptor]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of arrays that share an element. Interleaved slices share none."""
    arrays = {
        i: _make_placeholder_array(descriptor)
        for i, descriptor in enumerate(descriptors)
        if descriptor.address and 0 not in descriptor.shape
    }
    # Sweep by ascending address, and compare each array only with those whose range is still open.
    open_ranges: list[tuple[int, int]] = []
    for (start, stop), i in sorted((byte_bounds(array), i) for i, array in arrays.items()):
        open_ranges = [(end, j) for end, j in open_ranges if end > start]
        for _, j in open_ranges:
            if np.shares_memory(arrays[i], arrays[j]):
                yield j, i
        open_ranges.append((stop, i))


def _make_placeholder_array(descriptor: MemoryDescriptor) -> np.ndarray:
    """Return an ndarray with this layout. It is never read, so the address may be on a device."""
    interface = {
        "data": (descriptor.address, True),
        "typestr": f"<u{descriptor.itemsize}",
        "version": 3,
    }
    layout = {"shape": descriptor.shape, "strides": descriptor.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | layout))
