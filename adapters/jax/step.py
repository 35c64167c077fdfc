"""The core's update as one compiled function, whose results are sharded like the parameters."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, auto_axes

from mimuon.backends.jax import JaxBackend, MeshBackend
from mimuon.backends.jax.base import cast_to_varying
from mimuon_core import functional
from mimuon_core.functional import State
from mimuon_core.options import Options
from mimuon_core.routing.route import Route

from .sharding import StackAxes, get_free_axes, plan_mesh_axes, propagate_sharding


def run_compiled_update(
    options: Options,
    routes: tuple[Route, ...],
    decay_mask: tuple[bool, ...] | None,
    grads: list[Any],
    state: State,
    params: list[Any] | None,
    stack_axes: tuple[StackAxes, ...],
    scheduled_names: Collection[str] = (),
) -> tuple[list[Any], State]:
    """Run `functional.update` under `jit`, and return the deltas and the new state.

    The compilation makes eager calls fast too. A new value of a schedule does not recompile.

    Args:
        decay_mask: Whether each parameter has weight decay, or None if all do.
        stack_axes: The result of `read_stack_axes` for each parameter.
        scheduled_names: The names of the options that follow a schedule.
    """
    # Options that may change between calls are traced arguments. The others are static.
    traced_options = {
        name: value
        for name, value in vars(options).items()
        if (name in ("lr", "adamw_lr_ratio") and value is not None)
        or name in scheduled_names
        or any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
    }
    static_options = replace(options, **dict.fromkeys(traced_options))  # type: ignore[arg-type]
    return _compute_update_jit(
        static_options, routes, decay_mask, stack_axes, traced_options, grads, state, params
    )


# Inlined, so that shardings propagate from the caller's arguments.
@partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _compute_update_jit(
    static_options: Options,
    routes: tuple[Route, ...],
    decay_mask: tuple[bool, ...] | None,
    stack_axes: tuple[StackAxes, ...],
    *operands: Any,
) -> tuple[list[Any], State]:
    traced_options, grads, state, params = operands
    # Inside the caller's `shard_map`, these fields and the parameters may differ between devices.
    small_fields = {
        name: getattr(state, name) for name in ("matrices", "grad_fractions", "metrics")
    }
    small_fields, params = cast_to_varying(grads, (small_fields, params))
    operands = traced_options, grads, state._replace(**small_fields), params
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((state.momenta, grads)))
    mesh: Any = next((mesh for mesh in meshes if get_free_axes(mesh)), None)

    def compute_update(
        backend: JaxBackend,
        sharding_keys: Any,
        traced_options: Any,
        grads: Any,
        state: State,
        params: Any,
    ) -> tuple[list[Any], State]:
        options = replace(static_options, **traced_options)
        deltas, new_state = functional.update(
            backend, options, routes, grads, state, params, decay_mask, sharding_keys
        )
        # Wrappers that select between the old and the new state need unchanged dtypes.
        deltas = [
            None if delta is None else delta.astype(_get_delta_dtype(grad, like))
            for delta, grad, like in zip(deltas, grads, params or deltas)
        ]
        return deltas, jax.tree.map(lambda x, old: x.astype(old.dtype), new_state, state)

    if mesh is None:
        return compute_update(JaxBackend(), None, *operands)

    axes, sharding_keys = plan_mesh_axes(mesh, routes, state.momenta, stack_axes)

    def compute_update_on_mesh(traced_options: Any, grads: Any, state: State, params: Any) -> Any:
        backend_mesh = jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh
        backend = MeshBackend(backend_mesh, axes)
        deltas, new_state = compute_update(
            backend, sharding_keys, traced_options, grads, state, params
        )
        # The report needs the small arrays on every host, so they are replicated. So is NorMuon's
        # second moment, which is small too.
        replicated = backend.replicate({name: getattr(new_state, name) for name in small_fields})
        second_moments = [
            backend.replicate(x) if route.layout else x
            for route, x in zip(routes, new_state.second_moments)
        ]
        if mesh.auto_axes:
            deltas = [
                None if delta is None else propagate_sharding(delta, source)
                for delta, source in zip(deltas, params or new_state.momenta)
            ]
        return deltas, new_state._replace(second_moments=second_moments, **replicated)

    if not mesh.explicit_axes:
        return compute_update_on_mesh(*operands)
    state_shardings = jax.tree.map(
        lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), state
    )
    delta_shardings = [None if g is None else x for g, x in zip(grads, state_shardings.momenta)]
    return auto_axes(compute_update_on_mesh, out_sharding=(delta_shardings, state_shardings))(
        *operands
    )


def is_traced(x: Any) -> bool:
    """Return whether `x` is a tracer, whose value Python cannot read."""
    return isinstance(x, jax.core.Tracer)


def is_on_host(x: Any) -> bool:
    """Return whether `x` can be read without waiting for an accelerator or another process."""
    if is_traced(x):
        return False
    return x.is_fully_addressable and all(device.platform == "cpu" for device in x.devices())


def clear_compilation_caches() -> None:
    """Make JAX retrace every compiled function, since one has captured a stale option."""
    jax.clear_caches()


def _get_delta_dtype(grad: Any, param: Any) -> Any:
    """Return the dtype of a delta. Less precision than `param` would lose small updates."""
    if grad.dtype == param.dtype:
        return param.dtype
    return "float64" if 8 in (grad.dtype.itemsize, param.dtype.itemsize) else "float32"
