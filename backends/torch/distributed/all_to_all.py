"""An asynchronous all-to-all of tensor blocks within a replica, built on point-to-point ops."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mimuon_core.planning.owners import WorkItem
from mimuon_core.planning.shards import Block, get_block_shape

from .rank_mesh import PendingWork, RankMesh


class BlockRef(NamedTuple):
    """Identifies one block of a work item."""

    item_index: int  # within the bucket group
    block: Block


class TransferLists(NamedTuple):
    """The blocks that this rank sends and receives, by the shard index of the peer rank.

    This rank's shard index is a valid key. Those blocks are passed on without communication.
    """

    sends: dict[int, list[BlockRef]]
    receives: dict[int, list[BlockRef]]

    def list_sent_blocks(self) -> list[BlockRef]:
        return [ref for refs in self.sends.values() for ref in refs]

    def invert_direction(self) -> TransferLists:
        return TransferLists(self.receives, self.sends)


def plan_gather(items: Sequence[WorkItem], rank_mesh: RankMesh) -> TransferLists:
    """Return the transfers that gather each item that this replica owns on its owner rank."""
    sends: dict[int, list[BlockRef]] = defaultdict(list)
    receives: dict[int, list[BlockRef]] = defaultdict(list)
    for item_index, item in enumerate(items):
        if item.owner_replica != rank_mesh.replica_index:
            continue
        for block in item.matrix_range.blocks_by_shard.get(rank_mesh.shard_index, ()):
            sends[item.owner_shard].append(BlockRef(item_index, block))
        if item.owner_shard == rank_mesh.shard_index:
            for source, blocks in item.matrix_range.blocks_by_shard.items():
                receives[source] += [BlockRef(item_index, block) for block in blocks]
    return TransferLists(sends, receives)


class AllToAll:
    """An all-to-all that starts on construction, with one message per peer rank.

    All ranks must construct their instances in the same order. Messages have the dtype of `like`.
    """

    def __init__(
        self,
        rank_mesh: RankMesh,
        transfers: TransferLists,
        blocks: Mapping[BlockRef, torch.Tensor],
        like: torch.Tensor,
    ) -> None:
        group = rank_mesh.collectives.group

        def make_operation(function: Any, buffer: torch.Tensor, peer: int) -> dist.P2POp:
            return dist.P2POp(function, buffer, rank_mesh.shard_ranks[peer], group)

        self._send_buffers = {
            peer: pack_blocks([blocks[ref] for ref in refs], like)
            for peer, refs in transfers.sends.items()
        }
        operations = [
            make_operation(dist.isend, buffer, peer)
            for peer, buffer in self._send_buffers.items()
            if peer != rank_mesh.shard_index
        ]
        self._receive_buffers = []
        for peer, refs in transfers.receives.items():
            buffer = (
                self._send_buffers[peer]
                if peer == rank_mesh.shard_index
                else allocate_receive_buffer(refs, like)
            )
            self._receive_buffers.append((refs, buffer))
            if peer != rank_mesh.shard_index:
                operations.append(make_operation(dist.irecv, buffer, peer))
        self._work = PendingWork()
        if operations:
            self._work = rank_mesh.start_work(group, lambda: dist.batch_isend_irecv(operations))

    def receive_blocks(self) -> Iterator[tuple[BlockRef, torch.Tensor]]:
        """Wait for completion, then yield each received block with its reference."""
        self._work.wait()
        self._send_buffers.clear()
        while self._receive_buffers:  # each buffer is freed once it has been read
            refs, buffer = self._receive_buffers.pop()
            yield from zip(refs, unpack_blocks(refs, buffer))


def pack_blocks(blocks: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """Return `blocks` as one flat, contiguous buffer with the dtype of `like`."""
    flat_blocks = [block.to(like.dtype).reshape(-1) for block in blocks]
    return torch.cat(flat_blocks) if len(flat_blocks) > 1 else flat_blocks[0].contiguous()


def allocate_receive_buffer(refs: Sequence[BlockRef], like: torch.Tensor) -> torch.Tensor:
    """Return an uninitialized flat buffer for `refs`, with the dtype and device of `like`."""
    return like.new_empty(sum(math.prod(get_block_shape(ref.block)) for ref in refs))


def unpack_blocks(refs: Sequence[BlockRef], buffer: torch.Tensor) -> list[torch.Tensor]:
    """Return one view of the flat `buffer` per entry of `refs`, in the shape of that block."""
    shapes = [get_block_shape(ref.block) for ref in refs]
    flat_blocks = buffer.split([math.prod(shape) for shape in shapes])
    return [flat.view(shape) for flat, shape in zip(flat_blocks, shapes)]
