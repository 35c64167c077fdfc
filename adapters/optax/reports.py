"""Training statistics from a state: a report on the host, or scalar arrays inside `jit`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mimuon_core.metrics import Metrics, compute_summary
from mimuon_core.report import Report, TensorStats, make_report, split_stats
from mimuon_core.routing.route import Route
from mimuon_core.state import MatrixState

from .state import (
    MiMuonState,
    has_compensation,
    read_routes,
    read_version_and_routes,
    split_scalars,
)
from .step_counts import get_step_counts


def report(opt_state: Any) -> Report:
    """Return each matrix's route, RMS, update ratio, last gap, tau and orthogonalized fraction.

    Call this outside `jit`. It synchronizes with the device.

    Args:
        opt_state: Any pytree that contains a `MiMuonState`, such as the state of `optax.chain` or
            the `opt_state` of an `nnx.Optimizer`.

    Raises:
        TypeError: If the state is traced.
        ValueError: If `opt_state` contains no `MiMuonState`, or is batched by `jax.vmap`.

    Example:
        >>> import jax.numpy as jnp
        >>> from mimuon.adapters.optax import mimuon, report
        >>> params = {"bias": jnp.zeros(6), "kernel": jnp.zeros((4, 6))}
        >>> state = mimuon(0.02).init(params)
        >>> [(row.name, row.route) for row in report(state).rows]
        [('bias', 'adamw'), ('kernel', 'mimuon')]
    """
    all_routes: list[Route] = []
    stats: list[TensorStats | None] = []
    skipped_steps = 0
    for state in _find_mimuon_states(opt_state):
        _, route_bytes = read_version_and_routes(state)
        count, *scalars = jax.tree.leaves((state.count, state.tracker))
        if any(isinstance(x, jax.core.Tracer) for x in (route_bytes, count, *scalars)):
            raise TypeError(
                "report() needs a concrete opt_state, but it is traced by jit, scan or vmap. Use "
                "mimuon.adapters.optax.metrics(state) there, or call report on the returned state."
            )
        routes = read_routes(state)
        matrices, _, model_metrics = split_scalars(list(map(np.asarray, scalars)))
        has_matrices = any(route.layout for route in routes)
        taken_count, skipped_count = get_step_counts(
            np.asarray(count), matrices, has_matrices=has_matrices
        )
        host_values = (
            matrices.map_fields(np.ndarray.tolist),
            Metrics(*map(np.ndarray.tolist, model_metrics)),
        )
        all_routes += routes
        stats += split_stats(routes, int(taken_count), *host_values)
        skipped_steps = max(skipped_steps, int(skipped_count))
    return make_report(np, all_routes, stats, skipped_steps)


def metrics(opt_state: Any) -> dict[str, jax.Array]:
    """Return the values of `report(opt_state).summary()` as arrays, for use in `jit` and `scan`.

    The keys are the same at every step. A metric that has not been measured yet is NaN.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from mimuon.adapters.optax import metrics, mimuon
        >>> state = mimuon(0.02).init({"kernel": jnp.zeros((4, 6))})
        >>> values = jax.jit(metrics)(state)
        >>> int(values["mimuon/step"]), float(values["mimuon/update_ratio"])
        (0, nan)
    """
    states = _find_mimuon_states(opt_state)
    all_matrices, _, all_metrics = zip(*(split_scalars(jax.tree.leaves(x.tracker)) for x in states))
    matrices = MatrixState(*map(jnp.concat, zip(*all_matrices)))
    lrs, *per_matrix_metrics = zip(*all_metrics)
    model_metrics = Metrics(jnp.stack(lrs).max(axis=0), *map(jnp.concat, per_matrix_metrics))
    step_counts = [
        get_step_counts(
            jax.tree.leaves(state.count)[0], matrix_state, has_matrices=_has_matrices(state)
        )
        for state, matrix_state in zip(states, all_matrices)
    ]
    step, skipped_count = jnp.array(step_counts).max(axis=0)
    values = {
        "step": step,
        "skipped_steps": skipped_count,
        **compute_summary(jnp, matrices, model_metrics),
    }
    return {f"mimuon/{name}": value for name, value in values.items()}


def _has_matrices(state: MiMuonState) -> bool:
    """Return whether any parameter is routed to MiMuon, without the routes, which `jit` traces.

    Only AdamW's parameters have a second moment with the shape of their first moment.
    """
    nodes = jax.tree.leaves(state.second_moment, is_leaf=has_compensation)
    second_moments = jax.tree.leaves(
        [node.moment if has_compensation(node) else node for node in nodes]
    )
    return [x.shape for x in second_moments] != [x.shape for x in jax.tree.leaves(state.momentum)]


def _find_mimuon_states(opt_state: Any) -> list[MiMuonState]:
    """Return every `MiMuonState` in the pytree. Raise ValueError if none, or if one is batched."""

    def is_mimuon_state(node: Any) -> bool:
        return isinstance(node, MiMuonState)

    states = [node for node in jax.tree.leaves(opt_state, is_mimuon_state) if is_mimuon_state(node)]
    if not states:
        raise ValueError(
            "opt_state contains no MiMuon state. Pass the state returned by the transformation's "
            "init or update."
        )
    if any(read_version_and_routes(state)[1].ndim != 1 for state in states):
        raise ValueError(
            "opt_state is batched over an ensemble. Select one member with "
            "jax.tree.map(lambda x: x[i], opt_state)."
        )
    return states
