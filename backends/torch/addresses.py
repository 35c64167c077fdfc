"""Compares the memory of tensors, also on devices where `data_ptr()` is not an address.

On MPS, `data_ptr()` is the handle of a Metal buffer plus the tensor's byte offset in that buffer.
Such values are comparable only within one storage. On lazy devices the handle is 0.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..overlap import MemoryDescriptor, find_overlaps

_DEVICE_TYPES_WITH_ADDRESSES = ("cpu", "cuda", "xpu")


def has_real_address(tensor: Tensor) -> bool:
    """Return whether `tensor.data_ptr()` is comparable between different storages."""
    return tensor.device.type in _DEVICE_TYPES_WITH_ADDRESSES


def find_overlapping_pairs(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of the tensors, all of one device, that share an element."""
    indices_by_address_space = defaultdict(list)
    for index, tensor in enumerate(tensors):
        indices_by_address_space[_get_address_space(tensor)].append(index)
    for address_space, indices in indices_by_address_space.items():
        if address_space != 0 and len(indices) > 1:
            for first, second in find_overlaps([_describe_memory(tensors[i]) for i in indices]):
                yield indices[first], indices[second]


def _get_address_space(tensor: Tensor) -> int | None:
    """Return the storage's handle, or None for real addresses, where two storages can alias."""
    if has_real_address(tensor):
        return None
    pointer = tensor.data_ptr()
    return pointer and pointer - int(tensor.storage_offset()) * tensor.itemsize


def _describe_memory(tensor: Tensor) -> MemoryDescriptor:
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return MemoryDescriptor(tensor.data_ptr(), tuple(tensor.shape), strides, tensor.itemsize)
