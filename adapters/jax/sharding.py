"""Infers how a model is sharded, and preserves that sharding in the results.

Under `jit`, JAX exposes an array's sharding only along explicit mesh axes. Along automatic axes XLA
infers it, by propagating the sharding of the arguments to the results.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from mimuon.backends.jax.mesh import ShardingKey
from mimuon_core.routing.route import Route

#: The mesh axes that a tensor's stack axes are sharded over, or None if that is unknown.
StackAxes: TypeAlias = tuple[str, ...] | None

_STACK_AXIS_NAME = re.compile(r"experts?|ep|stages?|pp|layers?")


def get_free_axes(mesh: Any) -> list[str]:
    """Return the mesh axes that have several devices and are not manual (under `shard_map`)."""
    return [axis for axis, size in mesh.shape.items() if size > 1 and axis not in mesh.manual_axes]


def get_concrete_sharding(x: Any) -> NamedSharding | None:
    """Return the sharding of an array on a mesh, or None for a tracer or any other array."""
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def read_stack_axes(route: Route, x: Any) -> StackAxes:
    """Return the mesh axes that shard the stack axes of `x`, or None if that is unknown."""
    sharding = get_concrete_sharding(x)
    return None if sharding is None else _select_stack_axes(route, sharding.spec)


def _select_stack_axes(route: Route, spec: PartitionSpec) -> tuple[str, ...]:
    return tuple(
        jax.tree.leaves([spec[axis] for axis in route.get_axes("stack") if axis < len(spec)])
    )


def plan_mesh_axes(
    mesh: Any, routes: Sequence[Route], momenta: Sequence[Any], observed_axes: Sequence[StackAxes]
) -> tuple[list[str], list[ShardingKey]]:
    """Order the mesh axes so that sharded stacks need not move between devices.

    Args:
        momenta: One tracer per tensor.
        observed_axes: Each tensor's `read_stack_axes`, from outside the trace.

    Returns:
        The axes of `get_free_axes`, starting with those that stacks are sharded over; and each
        tensor's sharding key.
    """
    free_axes = get_free_axes(mesh)
    specs = [jax.typeof(momentum).sharding.spec for momentum in momenta]
    stack_axes = []
    for route, spec, axes in zip(routes, specs, observed_axes):
        if axes is None:
            axes = _select_stack_axes(route, spec) or _infer_stack_axes(mesh, route)
        stack_axes.append([axis for axis in axes if axis in free_axes])
    ordered_axes = dict.fromkeys([*(axis for axes in stack_axes for axis in axes), *free_axes])
    sharding_keys = [
        ShardingKey(re.sub(r"\d+(?!\w)", "", route.name), spec, len(axes))
        for route, spec, axes in zip(routes, specs, stack_axes)
    ]
    return list(ordered_axes), sharding_keys


def _infer_stack_axes(mesh: Any, route: Route) -> tuple[str, ...]:
    """Infer the axes from names. This heuristic affects only communication, never results."""
    if not route.get_axes("stack"):
        return ()
    automatic_axes = [axis for axis in get_free_axes(mesh) if axis in mesh.auto_axes]
    matching_axes = [axis for axis in automatic_axes if _STACK_AXIS_NAME.fullmatch(str(axis))]
    return tuple((matching_axes or (automatic_axes if "expert" in route.name.lower() else []))[:1])


def propagate_sharding(x: Any, source: Any) -> Any:
    """Return `x`, such that XLA gives it the sharding of `source`, which has the same shape."""
    # Without the barrier, XLA may eliminate the `where` before it propagates shardings.
    return jnp.where(lax.optimization_barrier(jnp.bool_(False)), source.astype(x.dtype), x)


def replicate_local_arrays(params: Sequence[Any], state: Any) -> Any:
    """Replicate the state's unsharded arrays on the mesh of `params`, for multi-host saving."""
    meshes = {sharding.mesh for sharding in map(get_concrete_sharding, params) if sharding}
    if len(meshes) != 1:
        return state
    replicated = NamedSharding(meshes.pop(), PartitionSpec())

    def replicate(x: Any) -> Any:
        is_local = not (isinstance(x, jax.core.Tracer) or get_concrete_sharding(x))
        return jax.device_put(x, replicated) if is_local else x

    return jax.tree.map(replicate, state)
