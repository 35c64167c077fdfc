"""The ranks that share a tensor, arranged as a table of replicas by shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from .collectives import Collectives


class PendingWork:
    """Asynchronous requests. Each is awaited at most once, since gloo would block a second time."""

    def __init__(self, requests: Iterable[Any] = ()) -> None:
        self.requests = list(requests)

    def wait(self) -> None:
        while self.requests:
            self.requests.pop(0).wait()


class RankMesh:
    """A device mesh whose axes are divided into replicated and sharded ones.

    Args:
        ranks: The global ranks, as nested lists in the shape of the mesh.
        replica_groups: The process group of each replicated mesh axis, by axis index.

    Attributes:
        replica_index: The replica that this rank belongs to.
        shard_index: The shard that this rank stores.
        shard_ranks: The global ranks of this rank's replica, by shard index.
    """

    def __init__(
        self, collectives: Collectives, ranks: Any, replica_groups: dict[int, Any]
    ) -> None:
        self.collectives = collectives
        self._active_group = None
        self._pending: list[PendingWork] = []  # all on `_active_group`
        self.replica_groups = list(replica_groups.values())

        ranks = np.moveaxis(np.asarray(ranks), list(replica_groups), range(len(replica_groups)))
        self._replica_shape = ranks.shape[: len(replica_groups)]
        self.replica_count = math.prod(self._replica_shape)
        table = ranks.reshape(self.replica_count, -1)
        self.replica_index, self.shard_index = map(int, np.argwhere(table == dist.get_rank())[0])
        self.shard_ranks: list[int] = table[self.replica_index].tolist()
        # The global ranks that store the same shard as this one.
        self._replica_ranks = table[:, self.shard_index].reshape(self._replica_shape)

    def start_work(self, group: Any, issue_requests: Callable[[], Iterable[Any]]) -> PendingWork:
        """Issue asynchronous requests on `group`, after awaiting those on any other group.

        NCCL may deadlock if two process groups have work in flight at once.
        """
        if group is not self._active_group:
            for work in self._pending:
                work.wait()
            self._active_group = group
        started = PendingWork(issue_requests())
        self._pending = [*(work for work in self._pending if work.requests), started]
        return started

    def broadcast(self, buffer: Tensor, source_replica: int) -> PendingWork:
        """Start an in-place broadcast of `buffer` from `source_replica` to all other replicas."""

        def issue_broadcast(source_rank: int, group: Any) -> list[Any]:
            return [dist.broadcast(buffer, source_rank, group, async_op=True)]

        source = np.unravel_index(source_replica, self._replica_shape)
        local = np.unravel_index(self.replica_index, self._replica_shape)
        work = PendingWork()
        # One broadcast per replicated axis, in each group that has a rank with the data already.
        for axis, group in enumerate(self.replica_groups):
            if local[axis + 1 :] == source[axis + 1 :]:
                work.wait()
                source_rank = int(self._replica_ranks[(*local[:axis], *source[axis:])])
                work = self.start_work(group, partial(issue_broadcast, source_rank, group))
        return work
