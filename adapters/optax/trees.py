"""Routing information for a pytree's leaves, from their key paths and their parent modules."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from mimuon_core.arrays import get_dtype_name
from mimuon_core.routing import Tensor, naming
from mimuon_core.routing.layers import get_class_names

from .named_axes import describe_named_array, get_axis_names

_RECURRENT_MODULES = {"GRUCell", "LSTMCell"}
_LINEAR_MODULES = {"Linear", "Conv", "ConvTranspose", *_RECURRENT_MODULES}
_ROLE_BY_MODULE = {
    "Embedding": "embedding",
    "LayerNorm": "norm",
    "RMSNorm": "norm",
    "GroupNorm": "norm",
}


def describe_tree(tree: Any) -> list[Tensor]:
    """Return a `Tensor` that describes each leaf, in the order of `jax.tree.leaves`."""
    tensors = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        path = _strip_value_key(path)
        name = _format_path(path)
        if not hasattr(leaf, "shape"):
            raise TypeError(
                f"The parameter {name!r} is a {type(leaf).__name__}, not an array. For an Equinox "
                "model, pass eqx.filter(model, eqx.is_inexact_array)."
            )
        tensor = Tensor(name, tuple(leaf.shape), get_dtype_name(leaf.dtype))
        *ancestors, parent = _get_ancestors(tree, path)
        if (axes := get_axis_names(parent)) is not None:
            tensors.append(describe_named_array(tensor, axes, ancestors))
        else:
            tensors.append(_describe_equinox_param(tensor, parent))
    return tensors


def find_missing_leaves(tree: Any, reference: Any) -> list[str]:
    """Return the paths at which `tree` has None and `reference` has a leaf."""
    if len(jax.tree.leaves(tree)) >= len(jax.tree.leaves(reference)):
        return []
    expected_names = {
        _format_path(_strip_value_key(path)) for path, _ in jax.tree.leaves_with_path(reference)
    }
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
    names = [_format_path(_strip_value_key(path)) for path, node in nodes if node is None]
    return [name for name in names if name in expected_names]


def _strip_value_key(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """Remove a trailing `.value`: Flax boxes parameters in `init`, but not always in `update`."""
    return path[:-1] if path[-1:] == (GetAttrKey("value"),) else path


def _format_path(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "0"


def _get_ancestors(tree: Any, path: tuple[Any, ...]) -> list[Any]:
    """Return the nodes on `path`, from the root to the leaf's parent.

    Only attributes, dicts, lists and tuples are traversed. Nodes in other containers are None.
    """
    nodes = [tree]
    for key in path[:-1]:
        node = nodes[-1]
        if isinstance(key, GetAttrKey):
            nodes.append(getattr(node, key.name, None))
        elif isinstance(key, DictKey) and isinstance(node, dict):
            nodes.append(node[key.key])
        elif isinstance(key, SequenceKey) and isinstance(node, (list, tuple)):
            nodes.append(node[key.idx])
        else:
            nodes.append(None)
    return nodes


def _describe_equinox_param(tensor: Tensor, module: Any) -> Tensor:
    """Return `tensor` with the role or layout that `module` implies, if it is an Equinox layer."""
    class_names = get_class_names(module, "equinox.nn")
    if role_classes := class_names & _ROLE_BY_MODULE.keys():
        return replace(tensor, role=_ROLE_BY_MODULE[role_classes.pop()])
    if not (class_names & _LINEAR_MODULES and tensor.name.rpartition(".")[2].startswith("weight")):
        return tensor
    input_axis_count = 1 + getattr(module, "num_spatial_dims", 0)
    stack_axis_count = len(tensor.shape) - input_axis_count - 1  # vmap adds these axes
    layout = ("stack",) * stack_axis_count + ("out",) + ("in",) * input_axis_count
    is_hidden = class_names & _RECURRENT_MODULES or naming.is_certain_hidden(tensor.name)
    return replace(tensor, layout=layout, is_guess=not is_hidden)
