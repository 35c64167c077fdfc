"""Routing of arrays with named axes, as in haliax, whose modules declare input and output axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mimuon_core.routing import Tensor, is_vector, naming

_STACK_AXIS_NAMES = naming.make_token_set("layer layers block blocks expert experts")
_EMBEDDING_AXIS_TOKENS = naming.make_token_set("vocab vocabulary position positions pos")


def get_axis_names(array: Any) -> tuple[str, ...] | None:
    """Return the axis names, or None if `array` is not a named array."""
    axes = getattr(array, "axes", None)
    is_named = hasattr(array, "array") and isinstance(axes, tuple)
    return _get_names(axes) if is_named else None


def describe_named_array(tensor: Tensor, axes: tuple[str, ...], modules: Sequence[Any]) -> Tensor:
    """Return `tensor` with the role or layout that its axis names and its modules imply.

    Args:
        modules: The array's ancestors, from the model down to its parent module.
    """
    module = modules[-1] if modules else None
    name = tensor.name.removesuffix(".0")  # a named array's only pytree child is its data
    unnamed_axis_count = len(tensor.shape) - len(axes)  # jax.vmap adds leading axes
    stack_axes = {
        axis for ancestor in modules for axis in _get_names(getattr(ancestor, "Block", None))
    }
    stack_axes |= {axis for axis in axes if axis in _STACK_AXIS_NAMES}

    def apply_layout(layout: Sequence[str], *, is_heuristic: bool) -> Tensor:
        labels = ("stack",) * unnamed_axis_count + tuple(layout)
        dim_sizes = [size for size, label in zip(tensor.shape, labels) if label != "stack"]
        if is_vector(dim_sizes) or not {"in", "out"} <= set(labels):
            return replace(tensor, role="vector")
        return replace(tensor, layout=labels, is_guess=is_heuristic)

    input_axes = _get_names(getattr(module, "In", None)) + _get_names(
        getattr(module, "Spatial", None)
    )
    output_axes = _get_names(getattr(module, "Out", None))
    if input_axes and name.rpartition(".")[2] == "weight":
        if set(input_axes) & set(output_axes) or not {*input_axes, *output_axes} <= set(axes):
            return replace(tensor, is_ambiguous=True)
        layout = ["in" if x in input_axes else "out" if x in output_axes else "stack" for x in axes]
        if any("vocab" in naming.tokenize_name(axis) for axis in output_axes):
            return replace(apply_layout(layout, is_heuristic=False), role="head")
        return apply_layout(layout, is_heuristic=not naming.is_certain_hidden(name))

    non_stack_axes = [axis for axis in axes if axis not in stack_axes]
    if hasattr(module, "Vocab") and name.rpartition(".")[2] == "weight":
        return replace(tensor, role="embedding")
    if len(non_stack_axes) < 2:
        return replace(tensor, role="vector")
    if "norm" in naming.tokenize_name(type(module).__name__):
        return replace(tensor, role="norm")
    if role := naming.get_adamw_reason(name, len(non_stack_axes)):
        return replace(tensor, role=role, is_guess=naming.is_heuristic_reason(role, name))
    if any(naming.tokenize_name(axis) & _EMBEDDING_AXIS_TOKENS for axis in non_stack_axes):
        return replace(tensor, role="embedding", is_guess=True)
    if len(non_stack_axes) > 2:
        return replace(tensor, is_ambiguous=True)
    # Swapping "in" and "out" only transposes the matrix, so this heuristic affects only lr_scaling.
    label_by_axis = dict(zip(non_stack_axes, ("in", "out")))
    return apply_layout([label_by_axis.get(axis, "stack") for axis in axes], is_heuristic=True)


def _get_names(spec: Any) -> tuple[str, ...]:
    """Return all axis names in `spec`: an axis, a name, or a nested collection of those."""
    if isinstance(spec, (tuple, list, dict)):
        return tuple(name for axis in spec for name in _get_names(axis))
    name = getattr(spec, "name", spec)
    return (name,) if isinstance(name, str) else ()
