"""Helpers for DTensors. They use duck typing, since importing DTensor takes about a second."""

from __future__ import annotations

from typing import Any

import torch

from mimuon_core.planning.shards import (
    ShardPlacement,
    ShardRanges,
    compute_shard_ranges,
    get_local_slices,
    get_shard_shape,
    iterate_blocks,
)

# Subclasses are not supported, since they may split an axis differently.
_SUPPORTED_PLACEMENTS = ("Replicate", "Shard", "_StridedShard")


def is_sharded(x: torch.Tensor) -> bool:
    """Return whether `x` is a DTensor, even a fully replicated one."""
    return hasattr(x, "device_mesh")


def to_local(x: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor, as a view. Any other value is returned unchanged."""
    return x.to_local() if is_sharded(x) else x


def get_shard_placements(x: Any) -> tuple[ShardPlacement, ...]:
    """Return one placement for each mesh axis that `x` is not replicated over."""
    if not is_sharded(x):
        return ()
    return tuple(
        ShardPlacement(placement.dim, shard_count, int(getattr(placement, "split_factor", 1)))
        for placement, shard_count in zip(x.placements, x.device_mesh.shape)
        if not placement.is_replicate()
    )


def get_local_ranges(x: Any) -> ShardRanges:
    """Return the index ranges of this rank's shard within the full tensor."""
    pairs = zip(x.device_mesh.get_coordinate(), x.placements) if is_sharded(x) else ()
    coordinates = [coordinate for coordinate, placement in pairs if not placement.is_replicate()]
    return compute_shard_ranges(x.shape, get_shard_placements(x), coordinates)


def require_supported_sharding(label: str, x: Any) -> None:
    """Raise ValueError if a DTensor has an unsupported placement or an unexpected local shape."""
    if not is_sharded(x):
        return
    for placement in x.placements:
        if type(placement).__name__ not in _SUPPORTED_PLACEMENTS:
            raise ValueError(
                f"The {label} has the placement {placement!r}, which MiMuon does not support. "
                "Redistribute it to Shard or Replicate, or pass it to another optimizer."
            )
    actual, expected = tuple(to_local(x).shape), get_shard_shape(get_local_ranges(x))
    if actual != expected:
        raise ValueError(
            f"This rank's shard of the {label} has shape {actual}, but its placements imply "
            f"{expected}. Shard it as distribute_tensor does, or pass it to another optimizer."
        )


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy `source` into `target` in place. `source` may be a full tensor for a sharded target."""
    if is_sharded(target) and not is_sharded(source):
        target_ranges, source_ranges = get_local_ranges(target), get_local_ranges(source)
        for block in iterate_blocks(target_ranges):
            source_block = source[get_local_slices(source_ranges, block)]
            to_local(target)[get_local_slices(target_ranges, block)].copy_(source_block)
    else:
        target.copy_(source)
