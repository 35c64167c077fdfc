"""Infers a tensor's layout from the framework's axis order and its sibling tensors' shapes.

A scanned module stores all its layers in one set of tensors with an extra axis, for `lax.scan`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise

from .naming import STACK_TOKENS, split_path, tokenize_name
from .overrides import Layout

_SCANNED_MODULE = re.compile(r"_*(scan|vmap|layer_stack).*|((?!conv)\w+_)?(layers|blocks)|experts")
_ATTENTION = re.compile("attention|attn")
_ATTENTION_OUTPUTS = {"out", "output", "o", "wo", "o_proj", "out_proj"}
_ATTENTION_INPUTS = {"query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj"}
_MAX_KERNEL_SIZE = 11  # for detecting a convolution by shape alone, without a name or a bias


class ShapeIndex(dict[str, tuple[int, ...]]):
    """A mapping from tensor name to shape."""

    def get_sibling_shape(self, name: str, sibling_name: str, levels: int = 1) -> tuple[int, ...]:
        """Return the shape of `name` with its last `levels` components replaced by `sibling_name`.

        The result is `()` if there is no such tensor.
        """
        parts = re.split(r"([./])", name)
        separator = parts[-2] if len(parts) > 1 else "."
        prefix = "".join(parts[: 1 - 2 * levels])  # components and separators alternate
        return self.get(prefix + sibling_name.replace(".", separator), ())

    @cached_property
    def _shapes_by_scanned_module(self) -> Mapping[tuple[str, ...], list[tuple[int, ...]]]:
        shapes_by_module = defaultdict(list)
        for name, shape in self.items():
            shapes_by_module[_find_scanned_module(name)].append(shape)
        return shapes_by_module

    def find_stack_axes(self, name: str) -> list[int] | None:
        """Return which of axes 0 and 1 have one size in all tensors of the same scanned module.

        The result is None if `name` is not in a scanned module.
        """
        module_path = _find_scanned_module(name)
        shapes = self._shapes_by_scanned_module[module_path] if module_path else []
        if all(len(shape) < 3 for shape in shapes):
            return None

        def get_dim_sizes(axis: int) -> set[int | None]:
            return {shape[axis] if len(shape) > 1 else None for shape in shapes}

        return [axis for axis in (0, 1) if len(get_dim_sizes(axis)) == 1]


def _find_scanned_module(name: str) -> tuple[str, ...]:
    """Return the path of the ancestor that is named like a scanned module, or `()`.

    A module followed by an index is an ordinary list of layers, and does not count.
    """
    path = split_path(name)
    for depth, (part, next_part) in enumerate(pairwise(path)):
        if _SCANNED_MODULE.fullmatch(part) and not next_part.isdigit() and next_part != "layers":
            return tuple(path[: depth + 1])
    return ()


def infer_outputs_first_layout(
    name: str, shapes: ShapeIndex, *, reads_module_name: bool = True
) -> Layout | None:
    """Return the layout in torch's axis order, or None if it is ambiguous.

    Args:
        reads_module_name: Whether a module name such as "conv1" implies a convolution.
    """
    shape = shapes[name]
    *module_path, param_name = split_path(name)
    if len(shape) == 2:  # GPT-2 stores (in, out), which the shape of its bias reveals
        row_count, column_count = shape
        bias_shape = shapes.get_sibling_shape(name, "bias")
        has_bias_per_column = param_name == "weight" and bias_shape == (column_count,)
        is_transposed = has_bias_per_column and row_count != column_count
        return ("in", "out") if is_transposed else ("out", "in")
    if len(shape) == 3 and param_name in ("gate_up_proj", "down_proj"):
        return _infer_expert_layout(
            shapes.get_sibling_shape(name, "gate_up_proj"),
            shapes.get_sibling_shape(name, "down_proj"),
        )
    parent_name = next((part for part in reversed(module_path) if not part.isdigit()), "")
    if reads_module_name and "conv" in parent_name:
        return make_convolution_layout(shape)
    has_bias_per_matrix = (
        param_name == "weight" and shapes.get_sibling_shape(name, "bias") == shape[:-1]
    )
    if has_bias_per_matrix or tokenize_name(param_name) & STACK_TOKENS:
        return make_stack_layout(shape)
    has_small_kernel = min(shape[2:]) <= _MAX_KERNEL_SIZE  # as in a convolution over tokens or time
    if len(shape) == 4 and (has_small_kernel or _is_kernel_size(shape[2:], out_channels=shape[0])):
        return make_convolution_layout(shape)
    return None


def make_convolution_layout(shape: tuple[int, ...]) -> Layout:
    """Return the layout with the output axis first, and all other axes as inputs."""
    return ("out", *["in"] * (len(shape) - 1))


def make_stack_layout(shape: tuple[int, ...]) -> Layout:
    """Return the layout of (out, in) matrices stacked along all leading axes."""
    return (*["stack"] * (len(shape) - 2), "out", "in")


def parse_einsum_layout(equation: str) -> Layout | None:
    """Return the layout of the second operand of an einsum, or None if that is no matmul."""
    inputs, kernel, outputs = re.split(",|->", equation.replace(" ", ""))
    layout = tuple(
        "in" if axis not in outputs else "stack" if axis in inputs else "out"
        for axis in kernel.replace("...", "")
    )
    return layout if {"in", "out"} <= set(layout) else None


def infer_factor_layout(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Layout:
    """Return the layout of both factors of a low-rank adapter, from the axis that they share."""
    is_inputs_first = a_shape[-1] == b_shape[-2]
    if is_inputs_first and a_shape[-2] == b_shape[-1]:  # a square layer: the rank is the smaller
        is_inputs_first = a_shape[-1] <= a_shape[-2]
    return ("stack",) * (len(a_shape) - 2) + (("in", "out") if is_inputs_first else ("out", "in"))


def _is_kernel_size(dim_sizes: tuple[int, ...], out_channels: int) -> bool:
    """Return whether `dim_sizes` may be the spatial dimensions of a 2-D convolution kernel."""
    is_patch = len(set(dim_sizes)) == 1 and dim_sizes[0] < out_channels
    return max(dim_sizes) <= _MAX_KERNEL_SIZE or dim_sizes[0] == 1 or is_patch


def _infer_expert_layout(
    gate_up_shape: tuple[int, ...], down_shape: tuple[int, ...]
) -> Layout | None:
    # The fused gate and up projection's output width is twice the down projection's input width.
    if len(down_shape) == 3 and gate_up_shape == (down_shape[0], 2 * down_shape[2], down_shape[1]):
        return "stack", "out", "in"
    if len(down_shape) == 3 and gate_up_shape == (down_shape[0], down_shape[2], 2 * down_shape[1]):
        return "stack", "in", "out"
    return None


def is_stack_of_vectors(name: str, shapes: ShapeIndex) -> bool:
    """Return whether `name` is 2-D only because it is a scale or a bias of a scanned module."""
    return len(shapes[name]) == 2 and bool(shapes.find_stack_axes(name))


def infer_outputs_last_layout(name: str, shapes: ShapeIndex) -> Layout | None:
    """Return the layout in Flax's axis order, or None if it is ambiguous."""
    shape = shapes[name]
    ndim = len(shape)
    *module_path, param_name = split_path(name)
    parent_name = module_path[-1] if module_path else ""

    def make_layout(stack_ndim: int, out_ndim: int) -> Layout:
        """Return a layout with stack axes first, then input axes, then output axes."""
        return (
            ("stack",) * stack_ndim + ("in",) * (ndim - stack_ndim - out_ndim) + ("out",) * out_ndim
        )

    if ndim == 2:
        return make_layout(0, 1)
    stack_axes = shapes.find_stack_axes(name)
    is_in_attention = parent_name in _ATTENTION_INPUTS or _ATTENTION.search(
        ".".join(module_path[-2:])
    )
    has_kernel_size = ndim == 4 and _is_kernel_size(shape[:2], out_channels=shape[-1])
    is_convolution_like = (
        has_kernel_size and not stack_axes and (shape[0] == 1 or not is_in_attention)
    )
    if param_name not in ("kernel", "w"):
        is_scanned_experts = (
            ndim == 4 and stack_axes and ("moe" in parent_name or "expert" in parent_name)
        )
        if is_scanned_experts or tokenize_name(param_name) & STACK_TOKENS:
            return make_layout(ndim - 2, 1)
        return make_layout(0, 1) if is_convolution_like else None
    if stack_axes == [1]:  # MaxText stacks its layers along axis 1
        if "conv" in parent_name:
            return None
        head_labels = ("in" if parent_name in _ATTENTION_OUTPUTS else "out",) * (ndim - 3)
        return ("in", "stack", *head_labels, "out")

    # Attention kernels have a separate axis for the heads, after any scanned axes.
    query_shape = shapes.get_sibling_shape(name, f"query.{param_name}", levels=2)
    out_shape = shapes.get_sibling_shape(name, f"out.{param_name}", levels=2)
    is_attention = (
        len(query_shape) == len(out_shape) == ndim and query_shape[-2:] == out_shape[-3:-1]
    )
    if is_attention and parent_name in ("query", "key", "value", "out"):
        return make_layout(ndim - 3, 1 if parent_name == "out" else 2)

    # A bias has the kernel's stack axes and output axes.
    bias_shape = shapes.get_sibling_shape(name, "bias" if param_name == "kernel" else "b")
    matching_layouts = [
        make_layout(stack_ndim, len(bias_shape) - stack_ndim)
        for stack_ndim in range(len(bias_shape) if len(bias_shape) < ndim else 0)
        if bias_shape == shape[:stack_ndim] + shape[ndim - len(bias_shape) + stack_ndim :]
    ]
    if len(matching_layouts) == 1:
        return matching_layouts[0]

    if stack_axes == [0, 1] and ndim == 3 and shape[1] < shape[0] and "experts" not in module_path:
        return None  # axis 1 could also be the layer axis
    if stack_axes == [0, 1] and ndim == 4 and shape[0] == shape[1]:
        return None  # axes 0 and 1 could also be a square convolution kernel
    if stack_axes and (ndim == 3 or "conv" in parent_name):
        return make_layout(1, 1)
    if "conv" in parent_name or (is_convolution_like and not matching_layouts):
        return make_layout(0, 1)
    return None


def infer_keras_layout(name: str, shapes: ShapeIndex) -> Layout | None:
    """Return the layout of a Keras variable whose layer type is unknown, or None if ambiguous.

    Keras uses Flax's axis order, but has additional layer types and no scanned modules.
    """
    shape, bias_shape = shapes[name], shapes.get_sibling_shape(name, "bias")
    *module_path, param_name = split_path(name)
    tokens = tokenize_name(f"{module_path[-1] if module_path else ''} {param_name}")
    spatial_labels = ["in"] * (len(shape) - 2)
    if len(shape) > 2 and "kernel" in tokens:
        # A depthwise kernel's last axes are (channels, depth_multiplier).
        if "depthwise" in tokens or (shape[-2] > 1 and bias_shape == (shape[-2] * shape[-1],)):
            return (*spatial_labels, "out", "out")
        if "transpose" in tokens or bias_shape == shape[-2:-1] != shape[-1:]:
            return (*spatial_labels, "out", "in")
        if len(shape) == 3 and tokens & {"query", "key", "value"}:
            return "in", "out", "out"
        if tokens & {"conv", "pointwise", "output"}:
            return (*spatial_labels, "in", "out")
    return infer_outputs_last_layout(name, shapes)
