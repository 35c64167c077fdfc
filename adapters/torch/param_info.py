"""Infers a parameter's role or layout from its module's type, or else from its name."""

from __future__ import annotations

import re
from dataclasses import replace

from torch import nn

from mimuon_core.routing import Tensor, is_vector, layouts, naming
from mimuon_core.routing.layouts import ShapeIndex
from mimuon_core.routing.naming import make_token_set, tokenize_name
from mimuon_core.routing.overrides import Layout

from .layers import ParamLocation, is_fused_module

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHT_NAMES = {
    "weight",
    "weight_v",
    "weight_orig",
}  # the last two are from weight_norm and spectral_norm
_CUSTOM_WEIGHT = re.compile(
    r"(\w+_)?(weights?|kernel|proj|projection|matrix)(_?\w|_orig)?\d*|w_?\w{0,4}|\w+_w"
    r"|(qkv|[qkvor]|up|down|gate|fc)\d*"
)
_LAYER_TOKENS = make_token_set("linear dense expert experts") | naming.ADAPTER_TOKENS
_SUBLAYER_TOKENS = make_token_set(
    "mlp ffn proj weight weights w q k v o qk qo vo up down gate fc conv"
)
_SUBLAYER_TOKENS |= naming.ATTENTION_TOKENS | _LAYER_TOKENS
_TABLE_TOKENS = make_token_set("embed embedding embeddings norm pos position bias tokens")


def infer_param_info(location: ParamLocation, shapes: ShapeIndex) -> Tensor:
    """Return the parameter's metadata with a role or a layout. Heads are classified later."""
    name, module = location.name, location.modules[-1]
    tensor = Tensor(name, shapes[name])
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return replace(tensor, role="embedding")
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
        return replace(tensor, role="norm")
    if len(tensor.shape) < 2:
        is_flat_matrix = location.attribute_name == "weight" and _tokenize_class_name(module) & {
            "conv",
            *_LAYER_TOKENS,
        }
        return replace(tensor, role="vector", is_guess=bool(is_flat_matrix))
    if layout := _infer_layout_from_type(module, location.attribute_name, tensor.shape):
        return replace(tensor, layout=layout)
    if role := naming.get_adamw_reason(name, len(tensor.shape)):
        return replace(tensor, role=role, is_guess=naming.is_heuristic_reason(role, name))
    if not _is_custom_weight(location, tensor.shape):
        return replace(tensor, role="table", is_guess=True)
    layout = _infer_custom_layout(location, shapes)
    if layout and "stack" in layout and is_vector(tensor.shape[-2:]):
        return replace(tensor, role="vector")
    return replace(tensor, layout=layout, is_guess=True, is_ambiguous=layout is None)


def _infer_layout_from_type(
    module: nn.Module, attribute_name: str, shape: tuple[int, ...]
) -> Layout | None:
    ndim = len(shape)
    is_transposed = getattr(module, "is_transposed", None)  # Hugging Face's experts have this
    if ndim == 3 and isinstance(is_transposed, bool) and "bias" not in attribute_name:
        return ("stack", "in", "out") if is_transposed else ("stack", "out", "in")
    if attribute_name in _WEIGHT_NAMES:
        is_gpt2_linear = type(module).__name__ == "Conv1D" and ndim == 2
        if is_gpt2_linear or isinstance(module, _TRANSPOSED_CONVOLUTIONS):
            return ("in", "out", *["in"] * (ndim - 2))
        is_linear = isinstance(module, nn.Linear) and ndim == 2
        if is_linear or isinstance(module, (nn.Bilinear, *_CONVOLUTIONS)):
            return layouts.make_convolution_layout(shape)
    if ndim == 2 and "weight" in attribute_name and is_fused_module(module):
        return ("out", "in")
    return None


def _is_custom_weight(location: ParamLocation, shape: tuple[int, ...]) -> bool:
    """Return whether a custom module's class or the parameter's name or shape implies a matmul."""
    module, attribute_name = location.modules[-1], location.attribute_name.lower()
    is_in_list = isinstance(module, (nn.ParameterList, nn.ParameterDict)) and location.path
    if is_in_list and not _CUSTOM_WEIGHT.fullmatch(attribute_name):
        attribute_name = location.path[-1].lower()
    tokens = tokenize_name(attribute_name)
    if (_tokenize_class_name(module) | tokens) & _TABLE_TOKENS:
        return False
    return bool(
        _CUSTOM_WEIGHT.fullmatch(attribute_name)
        or _tokenize_class_name(module) & _LAYER_TOKENS
        or (len(shape) > 2 and _has_kernel(module))
        or (len(shape) == 2 and _ends_in_channel_counts(module, shape))
        or tokens & naming.ADAPTER_TOKENS
        or (tokens & naming.STACK_TOKENS and tokens & _SUBLAYER_TOKENS)
    )


def _infer_custom_layout(location: ParamLocation, shapes: ShapeIndex) -> Layout | None:
    """Return the most likely layout of a custom module's weight, or None if it is ambiguous."""
    module, shape = location.modules[-1], shapes[location.name]
    tokens = _tokenize_class_name(module) | tokenize_name(
        ".".join((*location.path[-1:], location.attribute_name))
    )
    is_outputs_last = _ends_in_channel_counts(module, shape)
    if len(shape) == 2:
        row_count, column_count = shape
        is_outputs_last |= shapes.get_sibling_shape(location.name, "bias") == (column_count,)
        return ("in", "out") if is_outputs_last and row_count != column_count else ("out", "in")
    is_convolution = _has_kernel(module) and (not is_outputs_last or shape[0] == shape[-1])
    if is_convolution:
        return layouts.make_convolution_layout(shape)
    if is_outputs_last:  # as in a graph layer with one matrix per relation
        return (*["stack"] * (len(shape) - 2), "in", "out")
    if layout := layouts.infer_outputs_first_layout(location.name, shapes, reads_module_name=False):
        return layout
    if tokens & naming.STACK_TOKENS:
        return layouts.make_stack_layout(shape)
    # The class name decides only if the shapes also fit a kernel, whose outputs come first.
    bias_shape = shapes.get_sibling_shape(location.name, "bias")
    fits_kernel = bias_shape == shape[:1] or (not bias_shape and shape[-1] <= shape[0])
    if fits_kernel and "conv" in tokens:
        return layouts.make_convolution_layout(shape)
    if len(shape) == 3:
        dim0, dim1, dim2 = shape
        if dim0 == dim1 * dim2:  # attention, with an axis for its heads
            return ("in", "out", "out")
        # A small last axis could be a kernel size, and a large first axis could be the inputs.
        if dim0 < dim2 or dim0 == dim2 > dim1:
            return layouts.make_stack_layout(shape)
    return None


def _has_kernel(module: nn.Module) -> bool:
    """Return whether `module` has the attributes of a convolution."""
    return hasattr(module, "kernel_size") or hasattr(module, "stride")


def _ends_in_channel_counts(module: nn.Module, shape: tuple[int, ...]) -> bool:
    """Return whether the last two axes are the module's `in_channels` and `out_channels`.

    A block-diagonal matrix has its blocks along the axis before those.
    """
    output_count = getattr(module, "out_channels", None)
    if not isinstance(output_count, int):
        return False
    input_counts = getattr(module, "in_channels", output_count)  # a pair for a bipartite graph
    input_counts = [*input_counts] if isinstance(input_counts, (tuple, list)) else [input_counts]
    if len(shape) > 2:
        input_counts.append(output_count)  # later matrices of a stack may be square
    is_blocked = len(shape) > 3 and shape[0] != output_count
    return any(
        shape[-1] * block_count == output_count and shape[-2] * block_count in input_counts
        for block_count in (1, shape[-3] if is_blocked else 1)
    )


def _tokenize_class_name(module: nn.Module) -> frozenset[str]:
    return tokenize_name(type(module).__name__)
