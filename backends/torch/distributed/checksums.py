"""Per-tensor checksums, with which replicas detect that their tensors have diverged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor


def compute_checksums(tensors: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """Return one checksum per tensor, or NaN for None, with the dtype and device of `like`.

    Unlike a sum or a norm, a checksum depends on both the signs and the order of the elements.
    """
    missing = like.new_full((), math.nan)
    return torch.stack([missing if x is None else _compute_checksum(x).to(like) for x in tensors])


def _compute_checksum(x: Tensor) -> Tensor:
    rows = x.reshape(len(x), -1)
    row_checksums = (rows @ _get_coefficients(rows.shape[1], x.dtype, x.device)).float()
    return row_checksums @ _get_coefficients(len(x), torch.float32, x.device)


@lru_cache(maxsize=256)
def _get_coefficients(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return aperiodic coefficients, small enough that a float16 sum does not overflow."""
    return (torch.arange(1.0, count + 1, device="cpu").sin() / count**0.5).to(device, dtype)
