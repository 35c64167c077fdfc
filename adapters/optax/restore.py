"""Restoring of legacy checkpoints with loaders that require the saved pytree structure."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import Any

import jax
import jax.numpy as jnp

from mimuon_core.checkpoint.migration import LegacyMatrixState, filter_added_options
from mimuon_core.checkpoint.schema import FORMAT_VERSION, OPTAX_ROUTES_PREFIX
from mimuon_core.mixed_precision import hash_to_low_bits
from mimuon_core.options import Options

from .state import (
    MiMuonState,
    StateFields,
    WithRemainder,
    has_compensation,
    read_routes,
    read_version_and_routes,
    unwrap_state,
)

_LEGACY_FIELD_COUNT = len(LegacyMatrixState._fields)


def restore_older(target: Any, restore: Callable[[Any], Any]) -> Any:
    """Load a checkpoint that contains a MiMuon state of the current format or of any older one.

    Args:
        target: Any pytree that contains a newly initialized state, or its shapes and dtypes.
        restore: Loads the checkpoint into the structure of its argument, and raises if the saved
            structure differs. It is called with the structure of each format, until one matches.
            For orbax, pass `lambda tree: checkpointer.restore(path, tree)`.

    Returns:
        The loaded pytree, migrated to the structure of `target`.

    Raises:
        ValueError: If the loaded state is corrupt.
        Exception: The first error from `restore`, if no structure matches.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax.serialization import from_bytes, to_bytes
        >>> from mimuon.adapters.optax import mimuon, restore_older
        >>> target = mimuon(0.02).init({"kernel": jnp.zeros((4, 6))})
        >>> checkpoint = to_bytes(target)  # or bytes that an older release saved
        >>> state = restore_older(target, lambda tree: from_bytes(tree, checkpoint))
        >>> state.momentum["kernel"].shape
        (4, 6)
    """
    try:
        loaded = _migrate_tree(target, restore(target))
    except Exception as error:  # the exception type for a structure mismatch depends on the loader
        first_error = error
    else:
        return _validate_states(loaded)
    for legacy_target in _iterate_legacy_targets(target):
        try:
            loaded = restore(legacy_target)
        except Exception as error:
            first_error.add_note(f"With a legacy structure: {type(error).__name__}: {error}"[:300])
        else:
            return _validate_states(_migrate_tree(target, loaded))
    raise first_error


def _validate_states(tree: Any) -> Any:
    """Return `tree`, or raise ValueError if a MiMuon state in it is corrupt."""
    for state in filter(_is_state, jax.tree.leaves(tree, _is_state)):
        _, route_bytes = read_version_and_routes(state)
        if route_bytes.ndim == 1:  # a batched (ensemble) state's shapes differ from its routes'
            unwrap_state(state, read_routes(state), check_values=True)
    return tree


def _is_state(node: Any) -> bool:
    return isinstance(node, StateFields)


def _is_inject_state(node: Any) -> bool:
    """Return whether `node` is an `optax.inject_hyperparams` state that wraps a MiMuon state."""
    return hasattr(node, "hyperparams") and _is_state(getattr(node, "inner_state", None))


def _is_state_or_inject_state(node: Any) -> bool:
    return _is_state(node) or _is_inject_state(node)


def _iterate_legacy_targets(target: Any) -> Iterator[Any]:
    """Yield each legacy structure of `target`, from the newest format to the oldest."""
    # `optax.inject_hyperparams` saves every numeric option, so a checkpoint may lack newer options.
    inject_states = filter(_is_inject_state, jax.tree.leaves(target, _is_state_or_inject_state))
    added_options = sorted(
        {name for node in inject_states for name in filter_added_options(node.hyperparams)}
    )
    option_subsets = [
        names
        for count in range(len(added_options) + 1)
        for names in combinations(added_options, count)
    ]
    for version, missing_options in product(range(FORMAT_VERSION, 0, -1), option_subsets):
        if version < FORMAT_VERSION or missing_options:  # the caller has tried `target` itself
            yield _make_legacy_target(target, version, missing_options)


def _make_legacy_target(target: Any, version: int, missing_options: tuple[str, ...]) -> Any:
    """Return `target` in the structure of format `version`, without `missing_options`."""

    def to_legacy_node(node: Any) -> Any:
        if _is_inject_state(node):
            hyperparams = {
                name: x for name, x in node.hyperparams.items() if name not in missing_options
            }
            return node._replace(
                hyperparams=hyperparams, inner_state=to_legacy_node(node.inner_state)
            )
        if not _is_state(node) or version >= 3:
            return node
        second_moment = node.second_moment
        if version == 1:
            second_moment = jax.tree.map(
                _remove_compensation, second_moment, is_leaf=has_compensation
            )
        (route_bytes,) = node.routes.values()
        routes = {f"{OPTAX_ROUTES_PREFIX}1": route_bytes}  # format 2 uses this key too
        tracker = LegacyMatrixState(*node.tracker[:_LEGACY_FIELD_COUNT])
        return StateFields(routes, node.count, node.momentum, second_moment, tracker)

    return jax.tree.map(to_legacy_node, target, is_leaf=_is_state_or_inject_state)


def _remove_compensation(node: Any) -> Any:
    return node.moment if has_compensation(node) else node


def _migrate_tree(target: Any, loaded: Any) -> Any:
    """Return `loaded` in the current format, with defaults for the entries only `target` has."""

    def migrate_node(target_node: Any, loaded_node: Any) -> Any:
        if _is_inject_state(target_node):
            defaults = {
                name: jnp.asarray(getattr(Options, name), target_node.hyperparams[name].dtype)
                for name in target_node.hyperparams.keys() - loaded_node.hyperparams.keys()
            }
            inner_state = migrate_node(target_node.inner_state, loaded_node.inner_state)
            return loaded_node._replace(
                hyperparams=loaded_node.hyperparams | defaults, inner_state=inner_state
            )
        if not _is_state(target_node):
            return loaded_node
        second_moment = jax.tree.map(
            _add_compensation,
            target_node.second_moment,
            loaded_node.second_moment,
            is_leaf=has_compensation,
        )
        is_legacy = len(loaded_node.tracker) == _LEGACY_FIELD_COUNT
        tracker = LegacyMatrixState(*loaded_node.tracker) if is_legacy else loaded_node.tracker
        return MiMuonState(
            loaded_node.routes, loaded_node.count, loaded_node.momentum, second_moment, tracker
        )

    return jax.tree.map(migrate_node, target, loaded, is_leaf=_is_state_or_inject_state)


def _add_compensation(target_node: Any, loaded_node: Any) -> Any:
    """Return `loaded_node`, with a new compensation buffer if only `target_node` has one."""
    if has_compensation(loaded_node) or not has_compensation(target_node):
        return loaded_node
    sharding = getattr(target_node.remainder, "sharding", None)
    init_buffer = jax.jit(_init_compensation, static_argnums=(0, 1), out_shardings=sharding)
    return WithRemainder(
        loaded_node, init_buffer(target_node.remainder.shape, target_node.remainder.dtype)
    )


def _init_compensation(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Return an initial compensation buffer.

    The parameters are unavailable, so the low bits are hashed from each element's index rather than
    from its value.
    """
    if dtype != jnp.int16:
        return jnp.zeros(shape, dtype)
    indices = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return hash_to_low_bits(indices.astype(jnp.int16).reshape(shape))
