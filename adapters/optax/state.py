"""The optax state. It contains only arrays, so that every checkpoint library can save it."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mimuon_core.checkpoint import schema
from mimuon_core.checkpoint.migration import LegacyMatrixState, migrate_matrix_state
from mimuon_core.functional import State
from mimuon_core.metrics import UNKNOWN, Metrics
from mimuon_core.routing.route import HEURISTIC_SUFFIX, Route
from mimuon_core.state import MatrixState

from ..serialization import encode_routes_json, read_saved_routes, require_version
from ..state_validation import require_valid_state
from .step_counts import get_step_counts

#: The type of `MiMuonState.tracker`: the per-matrix state, gradient fractions and metrics of the
#: whole model. Its field names are the stored keys, which `schema.MODEL_KEYS` maps to Python names.
Scalars = namedtuple("Scalars", schema.MODEL_KEYS.values())  # type: ignore[misc]


class WithRemainder(NamedTuple):
    """The entry of `MiMuonState.second_moment` for a half-precision parameter.

    Attributes:
        moment: The entry that a full-precision parameter would have.
        remainder: The compensation buffer, which restores the master weight from the parameter.
    """

    moment: Any
    remainder: Any


class StateFields(NamedTuple):
    """The fields of `MiMuonState`, without its migration of legacy formats."""

    #: The routes as JSON bytes. The format version is in the key, which is static under `jit`.
    routes: dict[str, jax.Array]
    count: jax.Array  # type: ignore[assignment]  # optax's usual name shadows tuple.count
    momentum: Any  # same structure as the parameters; exp_avg for AdamW's parameters
    second_moment: Any  # exp_avg_sq; for a matrix, NorMuon's variance or optax.MaskedNode
    tracker: Any  # a `Scalars`


class MiMuonState(StateFields):
    """The state of `mimuon` and `scale_by_mimuon`, described in docs/checkpoints.md.

    Attributes:
        routes: The JSON-encoded routes, under a key that contains the format version.
        count: The number of updates, including skipped ones.
        momentum: A pytree like the parameters: each matrix's momentum, or AdamW's first moment.
        second_moment: A pytree like the parameters: AdamW's second moment, and for a matrix
            NorMuon's variance or `optax.MaskedNode`. For a half-precision parameter, the entry also
            holds the compensation buffer.
        tracker: The per-matrix state, such as tau and the last gap, and the metrics.

    Example:
        >>> import jax.numpy as jnp
        >>> from mimuon.adapters.optax import MiMuonState, mimuon
        >>> state = mimuon(0.02).init({"kernel": jnp.zeros((4, 6))})
        >>> isinstance(state, MiMuonState)
        True
        >>> int(state.count), state.momentum["kernel"].shape
        (0, (4, 6))
    """

    __slots__ = ()

    def __new__(
        cls, routes: Any, count: Any, momentum: Any, second_moment: Any, tracker: Any
    ) -> MiMuonState:
        """Return the state, migrating a `tracker` of format 1 or 2."""
        if isinstance(tracker, LegacyMatrixState):  # as in a pickle of format 1 or 2
            tracker = _migrate_scalars(tracker, len(jax.tree.leaves(momentum)))
            (route_bytes,) = routes.values()
            routes = {schema.OPTAX_ROUTES: route_bytes}
        return super().__new__(cls, routes, count, momentum, second_moment, tracker)


def _migrate_scalars(legacy: LegacyMatrixState, leaf_count: int) -> Scalars:
    matrices = migrate_matrix_state(jnp, legacy)
    tau, batch_shape = matrices.tau, matrices.tau.shape[:-1]
    shapes = (*batch_shape, 2), tau.shape, tau.shape
    metrics = Metrics(*(jnp.full_like(tau, UNKNOWN, shape=shape) for shape in shapes))
    return _join_scalars(matrices, jnp.zeros_like(tau, shape=(*batch_shape, leaf_count)), metrics)


def _join_scalars(matrices: MatrixState, grad_fractions: Any, metrics: Metrics) -> Scalars:
    fields = matrices._asdict() | {"grad_fractions": grad_fractions} | metrics._asdict()
    return Scalars._make(map(fields.get, schema.MODEL_KEYS))


def split_scalars(scalars: Sequence[Any]) -> tuple[MatrixState, Any, Metrics]:
    """Return the per-matrix state, gradient fractions and metrics, from the leaves of `Scalars`."""
    fields = dict(zip(schema.MODEL_KEYS, scalars, strict=True))
    matrices = MatrixState._make(map(fields.get, MatrixState._fields))
    return matrices, fields["grad_fractions"], Metrics._make(map(fields.get, Metrics._fields))


def encode_routes(routes: Sequence[Route]) -> dict[str, jax.Array]:
    """Return the value of `MiMuonState.routes`."""
    return {
        schema.OPTAX_ROUTES: jnp.asarray(
            np.frombuffer(_encode_routes_text(routes).encode(), np.uint8)
        )
    }


def _encode_routes_text(routes: Sequence[Route]) -> str:
    # orbax requires the target array to have the saved length, and older releases added
    # HEURISTIC_SUFFIX to fewer reasons. Removing one space per suffix keeps the length constant.
    return encode_routes_json(routes).replace(f'{HEURISTIC_SUFFIX}", ', f'{HEURISTIC_SUFFIX}",')


def wrap_state(routes: dict[str, jax.Array], state: State, treedef: Any) -> MiMuonState:
    """Convert the core's state to a `MiMuonState`. `treedef` is that of the parameters."""
    nodes = [optax.MaskedNode() if x is None else x for x in state.second_moments]
    nodes = [
        moment if compensation is None else WithRemainder(moment, compensation)
        for moment, compensation in zip(nodes, state.compensations)
    ]
    momentum, second_moment = map(treedef.unflatten, (state.momenta, nodes))
    scalars = _join_scalars(state.matrices, state.grad_fractions, state.metrics)
    return MiMuonState(routes, state.step, momentum, second_moment, scalars)


def unwrap_state(state: Any, routes: Sequence[Route], *, check_values: bool) -> State:
    """Convert a `MiMuonState` to the core's state.

    Args:
        check_values: Whether to validate the values as well as the shapes. This synchronizes.

    Raises:
        ValueError: If `state` is not a `MiMuonState`, is corrupt, or does not match `routes`.
    """
    if not isinstance(state, MiMuonState):
        require_version(None)
    version, route_bytes = read_version_and_routes(state)
    core_state = flatten_state(state)
    # Route reasons are not compared: they do not affect a step, and may differ between releases.
    if isinstance(route_bytes, jax.core.Tracer):  # only shapes are available
        matrix_count = max(1, sum(route.matrix_count for route in routes))
        is_match = len(core_state.momenta) == len(routes) and core_state.matrices.tau.shape == (
            matrix_count,
        )
    else:
        saved_text = np.asarray(route_bytes).tobytes().decode()
        is_match = saved_text == _encode_routes_text(routes) or all(
            replace(saved_route, reason=route.reason) == route
            for saved_route, route in zip(read_saved_routes(version, saved_text, routes), routes)
        )
    if not (is_match and all(map(_is_valid_second_moment, routes, core_state.second_moments))):
        raise ValueError(
            "This state is for another model, or for other routes: the gradients' names or shapes, "
            "or adamw, layout, split or model, differ from those at init. If another release "
            "assigned its routes, keep them with mimuon(..., routes_from=state)."
        )
    # A state that a jitted function closes over is concrete, so its values are checked eagerly.
    with jax.ensure_compile_time_eval() if check_values else nullcontext():
        require_valid_state(routes, core_state, _format_key, check_values=check_values)
    has_matrices = any(route.layout for route in routes)
    taken_count, _ = get_step_counts(state.count, core_state.matrices, has_matrices=has_matrices)
    return core_state._replace(step=taken_count)


def flatten_state(state: MiMuonState) -> State:
    """Return the state's arrays as lists, without validation. `step` is set to `state.count`."""
    momenta, treedef = jax.tree.flatten(state.momentum)
    nodes = treedef.flatten_up_to(state.second_moment)  # type: ignore[attr-defined]
    pairs = [node if has_compensation(node) else WithRemainder(node, None) for node in nodes]
    second_moments = [None if isinstance(x, optax.MaskedNode) else x for x, _ in pairs]
    compensations = [pair.remainder for pair in pairs]
    matrices, grad_fractions, metrics = split_scalars(jax.tree.leaves(state.tracker))
    return State(
        state.count, momenta, second_moments, matrices, compensations, grad_fractions, metrics
    )


def read_routes(state: MiMuonState) -> tuple[Route, ...]:
    """Return the routes of a state that is not traced."""
    version, route_bytes = read_version_and_routes(state)
    return read_saved_routes(version, np.asarray(route_bytes).tobytes().decode())


def _format_key(field: str, tensor_index: int | None) -> str:
    return (
        f"tracker.{schema.MODEL_KEYS[field]}"
        if tensor_index is None
        else schema.FLAT_TENSOR_KEYS[field]
    )


def _is_valid_second_moment(route: Route, second_moment: Any) -> bool:
    """Return whether `second_moment` exists for AdamW, or is None or a variance for a matrix."""
    if not route.layout:
        return second_moment is not None
    return second_moment is None or second_moment.shape == (
        route.matrix_count,
        route.max_output_dim,
    )


def find_routes(tree: Any) -> str:
    """Return the routes JSON of the only state in `tree`, which may be orbax's nested dicts."""
    leaves = jax.tree.leaves_with_path(tree)
    route_arrays = [
        x for path, x in leaves if schema.OPTAX_ROUTES_PREFIX in jax.tree_util.keystr(path)
    ]
    if len(route_arrays) != 1:
        raise ValueError(f"routes_from contains {len(route_arrays)} MiMuon states, expected 1.")
    return np.asarray(route_arrays[0], np.uint8).tobytes().decode()


def has_compensation(node: Any) -> bool:
    """Return whether an entry of `second_moment` includes a compensation buffer."""
    return isinstance(node, WithRemainder)


def read_version_and_routes(state: MiMuonState) -> tuple[int, Any]:
    """Return the format version and the encoded routes. Raise ValueError for a newer format."""
    (key,) = state.routes
    (route_bytes,) = jax.tree.leaves(state.routes)
    version = int(key.removeprefix(schema.OPTAX_ROUTES_PREFIX).split()[0])
    require_version(version)
    return version, route_bytes
