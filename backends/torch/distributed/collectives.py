"""The process groups through which the ranks that share a tensor communicate."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor


class Collectives(NamedTuple):
    """Collectives over a set of ranks, which may lack a dedicated process group.

    Attributes:
        group: A process group that contains the ranks, for point-to-point messages.
        reduction_groups: The groups of a mesh's axes, or one group of exactly these ranks.
    """

    group: Any
    reduction_groups: tuple[Any, ...]

    @classmethod
    def from_group(cls, group: Any) -> Collectives:
        return cls(group, (group,))

    @classmethod
    def from_mesh(cls, mesh: Any) -> Collectives:
        """Return a mesh's collectives. Exactly the mesh's ranks must call this."""
        world: Any = dist.group.WORLD
        if mesh.ndim == 1:
            return cls.from_group(mesh.get_group())
        if mesh.size() == dist.get_world_size():
            return cls.from_group(world)
        # The mesh is one stage of a pipeline. If the default group is bound to a device, new_group
        # would split it and wait for the other stages. A bound group is already initialized, so a
        # subset of its ranks may use it for point-to-point messages.
        if world.bound_device_id is not None:
            return cls(world, tuple(mesh.get_all_groups()))
        ranks, timeout = mesh.mesh.flatten().tolist(), _get_timeout(world)
        return cls.from_group(dist.new_group(ranks, timeout, use_local_synchronization=True))

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with its sum over the ranks, and return it."""
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def reduce_max(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with its elementwise maximum over the ranks, and return it."""
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def gather_objects(self, value: Any) -> dict[int, Any]:
        """Return each rank's `value` by its global rank, in ascending order. Synchronizes."""
        values = {dist.get_rank(): value}
        for group in self.reduction_groups:
            parts: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(parts, values, group)
            values = {rank: item for part in parts for rank, item in part.items()}
        return dict(sorted(values.items()))

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        for group in self.reduction_groups:
            dist.all_reduce(tensor, operation, group)
        return tensor


def _get_timeout(group: Any) -> timedelta | None:
    """Return the group's timeout, or None if its backend has none. torch has no public getter."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)
