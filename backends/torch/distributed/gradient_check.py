"""The check, before each step, of which ranks have each gradient and whether replicas diverged.

Reading the result synchronizes the host with the device. A rank therefore reads it only if its
local gradient flags have changed, and otherwise uses the cached result. If that is stale, all ranks
skip the step on the device, and read the result on every later step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...inplace import InPlaceBackend
from .collectives import Collectives

#: A rank's flag for one gradient. It needs redistribution if its DTensor placements differ from
#: those of its parameter.
NO_GRAD, HAS_GRAD, NEEDS_REDISTRIBUTION = range(3)


class GradientStatus(NamedTuple):
    """The gradient flags of one parameter, reduced over the ranks that share it."""

    is_on_any_rank: bool
    is_on_all_ranks: bool
    needs_redistribution: bool = False  # on any rank


class GradientCheck:
    """The gradient consistency check among the ranks of one `Collectives`.

    Attributes:
        statuses: One per parameter, from the last result that all ranks read.
        has_mismatch: Scalar bool tensor on the device. True if the ranks' flags or checksums differ
            and some rank uses cached `statuses`; all ranks then skip the step.
        had_mismatch: The value of `has_mismatch` in the previous step, on the host.
    """

    def __init__(self, backend: InPlaceBackend, collectives: Collectives) -> None:
        self.backend = backend
        self._collectives = collectives
        self._should_always_read = backend.on_host
        self._flags: list[int] = []
        self._device_flags = torch.empty(0)
        self._read_mismatch: Callable[[], list[bool]] | None = None

        self.statuses: list[GradientStatus] = []
        self.has_mismatch: Tensor | None = None
        self.had_mismatch = False

    def compare_ranks(self, flags: list[int], checksums: Tensor | None, *, must_read: bool) -> bool:
        """All-reduce `flags` and `checksums`, and update the attributes.

        Args:
            flags: NO_GRAD, HAS_GRAD or NEEDS_REDISTRIBUTION, for each parameter on this rank.
            must_read: Whether to read the result, and so synchronize, even if `flags` is unchanged.

        Returns:
            True if the checksums differ between ranks and all ranks have read that result.
        """
        self.had_mismatch = self._read_mismatch is not None and self._read_mismatch()[0]
        self._should_always_read |= self.had_mismatch
        will_read = must_read or self._should_always_read or flags != self._flags
        if flags != self._flags:
            self._flags = flags
            self._device_flags = self.backend.make_constant(flags, torch.float32)

        parts = [self._device_flags.new_full((1,), will_read), self._device_flags]
        values = torch.cat(parts if checksums is None else [*parts, checksums])
        # One MAX reduction of the values and their negations gives both maxima and minima.
        message = torch.stack([values, -values]).nan_to_num(-math.inf, -math.inf, -math.inf)
        maxima, negated_minima = self._collectives.reduce_max(message)
        minima = -negated_minima
        self.has_mismatch = (maxima > minima)[1:].any() & (minima[0] == 0)
        self._read_mismatch = self.backend.copy_to_host_async(self.has_mismatch[None])
        if not will_read:
            return False

        host_maxima, host_minima = torch.stack([maxima, minima]).tolist()
        (_, is_read_by_all), *extrema = zip(host_maxima, host_minima)
        if not is_read_by_all:
            return False
        self.statuses = [
            GradientStatus(high != NO_GRAD, low != NO_GRAD, high == NEEDS_REDISTRIBUTION)
            for high, low in extrema[: len(flags)]
        ]
        self._should_always_read |= any(
            status.is_on_any_rank != status.is_on_all_ranks for status in self.statuses
        )
        return any(high > low for high, low in extrema[len(flags) :])
