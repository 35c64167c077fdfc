"""Helpers for the CPU backends: a scratch workspace, and a blocked symmetric matmul.

The workspace holds a bucket's large temporaries, and the plan keeps it between steps. Otherwise
glibc would return that memory to the system, and the page faults could take half of a small step.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from mimuon_core.arrays import Array
from mimuon_core.planning.views import BucketGroup

T = TypeVar("T")

_CAPACITY_BYTES = 16 * 2**20  # bytes per thread; a page is resident only after its first use
_MIN_BYTES = 2**17  # the heap allocator already reuses smaller blocks
_ALIGNMENT = 64

#: The unused part of the workspace of the bucket group that this thread is running.
_free_memory: ContextVar[np.ndarray | None] = ContextVar("free_memory", default=None)


def run_in_workspace(function: Callable[[BucketGroup], T], group: BucketGroup) -> T:
    """Return `function(group)`, whose result must not reference memory from `allocate`."""
    buffers, thread_id = group.buckets[0].workspace, threading.get_ident()
    if thread_id not in buffers:
        buffer = np.empty(_CAPACITY_BYTES, np.uint8)
        buffers[thread_id] = buffer[-buffer.ctypes.data % _ALIGNMENT :]
    token = _free_memory.set(buffers[thread_id])
    try:
        return function(group)
    finally:
        _free_memory.reset(token)


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray | None:
    """Return an uninitialized array in the workspace, or None if the caller must use the heap."""
    memory, byte_count = _free_memory.get(), math.prod(shape) * np.dtype(dtype).itemsize
    if memory is None or not _MIN_BYTES <= byte_count <= len(memory):
        return None
    _free_memory.set(memory[byte_count + -byte_count % _ALIGNMENT :])
    return memory[:byte_count].view(dtype).reshape(shape)


def choose_block_width(dim_size: int, *, min_width: int = 64) -> int:
    """Return the block column width. With narrower or more blocks, call overhead dominates."""
    if dim_size < 3 * min_width:
        return dim_size
    return min_width * math.ceil(dim_size / (12 * min_width))


def estimate_blocked_cost(dim_size: int, width: int) -> float:
    """Return the cost of a blocked symmetric matmul, as a fraction of a full matmul's cost."""
    return min(1.0, 0.55 + width / (2 * dim_size))


def fill_symmetric(
    result: Array,
    width: int,
    compute_block: Callable[[slice, slice], Array],
    transpose: Callable[[Array], Array] = attrgetter("mT"),
) -> Array:
    """Fill a symmetric stack from its lower triangle, one block column at a time, and return it.

    Args:
        compute_block: Takes a row slice and a column slice, and returns that block of the stack.
    """
    for start in range(0, result.shape[1], width):
        rows, columns = slice(start, None), slice(start, start + width)
        result[:, rows, columns] = block = compute_block(rows, columns)
        if block.shape[1] > width:
            result[:, columns, start + width :] = transpose(block[:, width:])
    return result
