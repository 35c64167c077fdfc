"""The JAX backend for a device mesh.

Each matrix is moved to one owner device, which runs its gap test and orthogonalization locally.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, starmap
from operator import mul
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mimuon_core.arrays import Array, Arrays
from mimuon_core.backend import StackFunction

from .base import JaxBackend


class ShardingKey(NamedTuple):
    """What a trace can infer about a tensor's sharding. Only tensors with equal keys are stacked.

    Attributes:
        name_pattern: The tensor's name without layer indices, such as "layers..mlp.up". An
            automatic mesh does not expose shardings, but they are the same in all layers.
        spec: The sharding over the explicit mesh axes.
        stack_axis_count: The number of mesh axes that the tensor's stack axis is sharded over.
    """

    name_pattern: str
    spec: P
    stack_axis_count: int


class MeshBackend(JaxBackend):
    """A JAX backend that distributes each bucket's matrices over the devices of a mesh.

    Args:
        axes: The mesh axes to distribute over. A stack that is already sharded over a prefix of
            them is not moved along those axes.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from mimuon.backends.jax import MeshBackend
        >>> mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
        >>> backend = MeshBackend(mesh, ["data"])
        >>> jax.jit(backend.replicate)(np.ones(4)).sharding.is_fully_replicated
        True
    """

    joins_stacks = True

    def __init__(self, mesh: Any, axes: Sequence[str]) -> None:
        super().__init__()
        self.solver_bytes = 0  # each device solves its own matrices of a bucket
        self._mesh = mesh
        self._axes = tuple(axes)
        #: Entry i is the number of blocks in a stack that is sharded over the first i axes.
        self._block_counts = list(accumulate((mesh.shape[axis] for axis in axes), mul, initial=1))

    # Without these two constraints, XLA would shard the stack axis immediately, with one collective
    # per tensor.

    def _stack(self, arrays: Arrays) -> Array:
        return self._reshard(super()._stack(arrays), [0])

    def unstack(self, x: Array) -> Arrays:
        return self.xp.unstack(self._reshard(x, [0]))

    def _map_chunks(
        self,
        function: StackFunction,
        stacks: Arrays,
        sharding_keys: Sequence[Any],
        entries: Any,
        chunk_size: int,
    ) -> tuple[Arrays, Any]:
        stack_size = len(stacks[0])
        # The longest prefix of the mesh axes over which a stack can be sharded evenly.
        even_axis_count = max(
            i for i, block_count in enumerate(self._block_counts) if stack_size % block_count == 0
        )
        assignment = RoundRobinAssignment(
            len(stacks), stack_size, self._block_counts[even_axis_count], self._block_counts[-1]
        )
        map_local_chunks = super()._map_chunks

        # XLA reshards one mesh axis with an all-to-all, but replicates the array if several axes
        # change at once. `shard_map` reshards the last axis itself.
        axis_counts = range(len(self._axes))
        # The first constraint restates the tensor's current sharding. It keeps XLA from propagating
        # the owner devices' sharding to the momentum and the update.
        initial_counts = [min(key.stack_axis_count, even_axis_count) for key in sharding_keys]
        counts_before_scatter = [
            [count, *axis_counts[count + 1 : even_axis_count + 1]] for count in initial_counts
        ]
        counts_after_scatter = axis_counts[even_axis_count:]

        def send_to_owners(stack_index: int, stack: Array) -> Array:
            scattered = assignment.scatter_to_devices(
                self._reshard(stack, counts_before_scatter[stack_index]), stack_index
            )
            return self._reshard(scattered, counts_after_scatter)

        def restore_sharding(stack_index: int, scattered: Array) -> Array:
            stack = assignment.gather_from_devices(
                self._reshard(scattered, counts_after_scatter[::-1]), stack_index
            )
            return self._reshard(stack, counts_before_scatter[stack_index][::-1])

        def run_on_device(local_stacks: Arrays, entries: Any) -> tuple[Arrays, Any]:
            (result,), stats = map_local_chunks(
                function, [assignment.merge_local_stacks(local_stacks)], [None], entries, chunk_size
            )
            return [result[slots] for slots in assignment.slots_by_stack], stats

        run_on_all_devices = jax.shard_map(
            run_on_device,
            mesh=self._mesh,
            axis_names=set(self._axes),
            in_specs=P(self._axes),
            out_specs=P(self._axes),
            # An enclosing `shard_map` needs the varying manual axes (vma) to be tracked.
            check_vma=bool(self._mesh.manual_axes),
        )
        # Each stack is resharded separately. If they were concatenated first, XLA would propagate
        # each one's sharding to the others.
        results, stats = run_on_all_devices(
            list(starmap(send_to_owners, enumerate(stacks))),
            jax.tree.map(lambda x: self.replicate(x[assignment.matrix_by_slot]), entries),
        )
        results = list(starmap(restore_sharding, enumerate(results)))
        return results, jax.tree.map(lambda x: self.replicate(x)[assignment.slot_by_matrix], stats)

    def replicate(self, x: Any) -> Any:
        """Return the pytree `x`, constrained to be replicated on all devices of the mesh."""
        return lax.with_sharding_constraint(x, NamedSharding(self._mesh, P()))

    def _reshard(self, stack: Array, axis_counts: Sequence[int]) -> Array:
        """Shard the stack axis over the first n mesh axes, for each n in `axis_counts` in order."""
        for count in axis_counts:
            spec = P(self._axes[:count], *[P.UNCONSTRAINED] * (stack.ndim - 1))
            stack = lax.with_sharding_constraint(stack, NamedSharding(self._mesh, spec))
        return stack


class RoundRobinAssignment:
    """Assigns each matrix of several equally long stacks to a slot on a device.

    Each stack and the list of devices are split into `block_count` equal blocks. A matrix is
    assigned within its block, so a stack that is sharded into these blocks never crosses between
    them. A block's matrices go to its devices round-robin, and each stack continues at the device
    where the previous one ended. Unused slots hold zeros.

    Attributes:
        slots_by_stack: For each stack, the range of each device's slots that may hold its matrices.
        slot_by_matrix: Each matrix's index among the slots of all devices.
        matrix_by_slot: The inverse of `slot_by_matrix`, with 0 for an unused slot.
    """

    def __init__(
        self, stack_count: int, stack_size: int, block_count: int, device_count: int
    ) -> None:
        self._block_count = block_count
        self._matrices_per_block = stack_size // self._block_count  # of one stack
        self._devices_per_block = device_count // self._block_count

        self.slots_by_stack = [
            slice(
                i * self._matrices_per_block // self._devices_per_block,
                math.ceil((i + 1) * self._matrices_per_block / self._devices_per_block),
            )
            for i in range(stack_count)
        ]
        slots_per_device = self.slots_by_stack[-1].stop
        stack, block, matrix = np.indices(
            (stack_count, self._block_count, self._matrices_per_block)
        ).reshape(3, -1)
        slot, device = np.divmod(stack * self._matrices_per_block + matrix, self._devices_per_block)
        self.slot_by_matrix = (
            (block * self._devices_per_block + device) * slots_per_device + slot
        ).astype(np.int32)
        self.matrix_by_slot = np.zeros(device_count * slots_per_device, np.int32)
        self.matrix_by_slot[self.slot_by_matrix] = range(len(self.slot_by_matrix))

    def scatter_to_devices(self, stack: Array, stack_index: int) -> Array:
        """Return `stack`, zero-padded to fill its slots, and ordered by device and then by slot."""
        matrix_shape, slots = stack.shape[1:], self.slots_by_stack[stack_index]
        pad_before = stack_index * self._matrices_per_block % self._devices_per_block
        pad_after = (
            (slots.stop - slots.start) * self._devices_per_block
            - self._matrices_per_block
            - pad_before
        )
        by_block = stack.reshape(self._block_count, self._matrices_per_block, *matrix_shape)
        padded = jnp.pad(by_block, [(0, 0), (pad_before, pad_after), (0, 0), (0, 0)])
        by_slot = padded.reshape(self._block_count, -1, self._devices_per_block, *matrix_shape)
        return by_slot.swapaxes(1, 2).reshape(-1, *matrix_shape)

    def gather_from_devices(self, scattered: Array, stack_index: int) -> Array:
        """Invert `scatter_to_devices`."""
        matrix_shape = scattered.shape[1:]
        pad_before = stack_index * self._matrices_per_block % self._devices_per_block
        by_device = scattered.reshape(self._block_count, self._devices_per_block, -1, *matrix_shape)
        padded = by_device.swapaxes(1, 2).reshape(self._block_count, -1, *matrix_shape)
        return padded[:, pad_before : pad_before + self._matrices_per_block].reshape(
            -1, *matrix_shape
        )

    def merge_local_stacks(self, local_stacks: Arrays) -> Array:
        """Merge one device's part of each stack into one stack, with one matrix per slot.

        The parts can be summed: where two of them overlap in a slot, one holds zeros.
        """
        slot_count = self.slots_by_stack[-1].stop
        padded = [
            jnp.pad(stack, [(slots.start, slot_count - slots.stop), (0, 0), (0, 0)])
            for stack, slots in zip(local_stacks, self.slots_by_stack)
        ]
        return sum(padded[1:], padded[0])
