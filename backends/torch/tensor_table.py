"""The device arrays through which fused kernels reach a tensor group.

A kernel gets no parameter, gradient or learning rate as an argument. It reads their addresses and
values from these arrays, so its arguments are the same in every step, also after `zero_grad()`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mimuon_core.arrays import Scalars
from mimuon_core.backend import Tensors
from mimuon_core.planning.plan import Plan
from mimuon_core.planning.views import MatrixView

CHUNK_SIZE = 2**14  # elements per kernel program
ALIGNMENT = 16  # bytes per vector load

#: Consecutive elements of one tensor: (tensor index, offset, length).
Segment = tuple[int, int, int]


class WorkList(NamedTuple):
    """Segments, split into one chunk per kernel program."""

    #: Shape (chunk_count, 5). The columns are the tensor's index, the chunk's offset in it, its
    #: length, its segment's index, and its offset in the concatenation of all segments.
    chunks: Tensor
    chunk_counts: Tensor  # per segment; at least 1
    is_aligned: bool  # whether each offset and length is a whole number of vector loads


class TensorTable:
    """The addresses, coefficients and work lists of one plan. No method synchronizes.

    Attributes:
        addresses: Six per tensor: those of its parameter, gradient, momentum,
            compensation, exp_avg_sq and step count, or 0 where there is none.
        unsupported: The tensors that the kernels cannot process in this step.
    """

    def __init__(self, plan: Plan, params: Sequence[Tensor]) -> None:
        self._plan = plan
        self._shapes = [param.shape for param in params]
        self._buffers: dict[Hashable, tuple[Tensor, Any]] = {}  # each with its values on the host
        self._work_lists: dict[Hashable, WorkList | None] = {}
        self.param_dtype = params[0].dtype
        self.addresses = torch.empty(0)
        self.is_aligned = False
        self.unsupported: set[int] = set()
        # channels_last reorders all axes but the first. If those are the inputs, the kernels may
        # ignore it: a step commutes with a permutation of a matrix's inputs.
        self._needs_contiguous = {
            view.tensor_index
            for group in plan.bucket_groups
            for view in group.regions.views
            if not (view.is_whole and view.outputs_first)
            or (view.count, view.shape[0]) != (1, len(params[view.tensor_index]))
        }

    def update(self, tensors: Tensors) -> None:
        """Read this step's addresses and layouts, and upload the addresses if one has changed."""
        lists: list[Any] = [tensors.params, tensors.grads, tensors.momenta, tensors.compensations]
        lists += [tensors.exp_avg_sqs, tensors.step_counts]
        absent = [None] * len(tensors.grads)
        rows = list(zip(*(arrays or absent for arrays in lists)))
        addresses = [0 if x is None else x.data_ptr() for row in rows for x in row]
        self.addresses = self._upload("addresses", addresses, torch.int64)
        del addresses[len(lists) - 1 :: len(lists)]  # a step count is loaded as a scalar
        self.is_aligned = reduce(or_, addresses) % ALIGNMENT == 0
        self.unsupported = {
            index
            for index in self._plan.regions.indices
            if not self._is_supported(index, [x for x in rows[index][:-1] if x is not None])
        }

    def _is_supported(self, index: int, arrays: list[Tensor]) -> bool:
        param, grad, momentum = arrays[:3]
        if grad.dtype != param.dtype or momentum.dtype != torch.float32:
            return False
        if type(param) not in (Tensor, nn.Parameter) or type(grad) is not Tensor:
            return False  # a subclass may keep its values elsewhere
        if all(map(Tensor.is_contiguous, arrays)):
            return True
        return index not in self._needs_contiguous and all(
            x.is_contiguous(memory_format=torch.channels_last) for x in arrays
        )

    def upload_scalars(self, key: Hashable, scalars: Scalars) -> Tensor:
        """Return a float32 vector with an entry per tensor. `key` selects its buffer."""
        values = scalars if isinstance(scalars, list) else [scalars] * len(self._shapes)
        if not any(isinstance(x, Tensor) for x in values):
            return self._upload(key, values, torch.float32)
        if not isinstance(scalars, list):
            return scalars.float().expand(len(values)).contiguous()
        numbers = [0.0 if isinstance(x, Tensor) else x for x in values]
        uploaded = self._upload(key, numbers, torch.float32).unbind()
        return torch.stack([x if isinstance(x, Tensor) else y for x, y in zip(values, uploaded)])

    def _upload(self, key: Hashable, values: list[Any], dtype: torch.dtype) -> Tensor:
        """Write `values` into the buffer `key`, unless it holds them already."""
        if key not in self._buffers:
            device = self._plan.backend.device
            self._buffers[key] = torch.empty(len(values), dtype=dtype, device=device), None
        buffer, last_values = self._buffers[key]
        if values != last_values:  # CUDA reads pageable memory before the call returns
            buffer.copy_(torch.tensor(values, dtype=dtype, device="cpu"), non_blocking=True)
            self._buffers[key] = buffer, values[:]
        return buffer

    def get_work_list(
        self, key: Hashable, indices: Sequence[int], views: Sequence[MatrixView] = ()
    ) -> WorkList | None:
        """Return a segment for each of these tensors, and then for each matrix of these views.

        A tensor without a gradient gets an empty segment. The result is cached under `key`. It is
        None if a matrix's elements are not consecutive.
        """
        if key not in self._work_lists:
            has_grad = set(self._plan.regions.indices)
            segments = [(i, 0, math.prod(self._shapes[i]) * (i in has_grad)) for i in indices]
            parts = list(map(self._locate_matrices, views))
            segments += [segment for part in parts for segment in part]
            self._work_lists[key] = self._make_work_list(segments) if all(parts) else None
        return self._work_lists[key]

    def _locate_matrices(self, view: MatrixView) -> list[Segment]:
        """Return a segment per matrix, or none if the view is not contiguous."""
        offset, size = 0, math.prod(view.shape)
        if not view.is_whole:
            tensor = torch.empty(self._shapes[view.tensor_index], device="meta")
            region = view.apply(self._plan.backend.xp, tensor)
            if not region.is_contiguous():
                return []
            offset = region.storage_offset()
        return [(view.tensor_index, offset + i * size, size) for i in range(view.count)]

    def _make_work_list(self, segments: list[Segment]) -> WorkList:
        tensor_indices, offsets, lengths = np.array(segments, np.int64).T
        counts = np.maximum(1, -(-lengths // CHUNK_SIZE))
        segment = np.repeat(np.arange(len(segments)), counts)
        start = CHUNK_SIZE * (np.arange(len(segment)) - (counts.cumsum() - counts)[segment])
        columns = (
            tensor_indices[segment],
            offsets[segment] + start,
            np.minimum(CHUNK_SIZE, lengths[segment] - start),
            segment,
            (lengths.cumsum() - lengths)[segment] + start,
        )
        make_constant: Any = self._plan.backend.make_constant
        return WorkList(
            chunks=make_constant(np.stack(columns, axis=1), torch.int64),
            chunk_counts=make_constant(counts, torch.int64),
            is_aligned=not np.any((offsets | lengths) % (ALIGNMENT // 2)),  # of 2-byte elements
        )
