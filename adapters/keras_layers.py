"""Routing information for Keras variables, from the types of their layers."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras

from mimuon_core.routing import Tensor, layouts
from mimuon_core.routing.layers import ModelParam, get_class_names
from mimuon_core.routing.overrides import Layout

from .keras_dataflow import classify_layers, get_sublayers
from .model_search import find_instances

_CONVOLUTIONS = {"Conv1D", "Conv2D", "Conv3D", "STFTSpectrogram"}
_TRANSPOSED_CONVOLUTIONS = {"Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"}
_DEPTHWISE_CONVOLUTIONS = {"DepthwiseConv1D", "DepthwiseConv2D"}
_SEPARABLE_CONVOLUTIONS = {"SeparableConv1D", "SeparableConv2D"}
_RECURRENT_CELLS = {"SimpleRNNCell", "GRUCell", "LSTMCell", "ConvLSTMCell"}
#: The layers whose matrices are never heads.
_FUSED_LAYERS = {"MultiHeadAttention", "GroupedQueryAttention", "RNN", *_RECURRENT_CELLS}
_OUTPUTS_LAST_LAYERS = {
    "Dense",
    "TernaryDense",
    *_CONVOLUTIONS,
    *_SEPARABLE_CONVOLUTIONS,
    *_RECURRENT_CELLS,
}
_KERNEL_NAMES = {
    "kernel",
    "recurrent_kernel",
    "depthwise_kernel",
    "pointwise_kernel",
    "real_kernel",
    "imag_kernel",
    "lora_kernel_a",
    "lora_kernel_b",
}
_NORMS = {"BatchNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization"}


def find_models(variables: Sequence[Any], optimizer: Any) -> list[Any]:
    """Return the live layers that together contain `variables`, in the order of `variables`.

    A model that is compiled with `optimizer` takes precedence, and otherwise the outermost one.
    """
    if not any("/" in x.path for x in variables):  # `add_weight` prefixes the layer's name
        return []
    candidates = [x for x in find_instances(keras.Model) if _uses_optimizer(x, optimizer)]
    if not candidates:
        gc.collect()  # a deleted model must not affect the routes
        candidates = find_instances(keras.Layer)
    index_by_id = {id(x): index for index, x in enumerate(variables)}
    matches = []
    for layer in candidates:
        weights = layer.weights if hasattr(layer, "_tracker") else []  # its constructor may fail
        if indices := {index_by_id[id(x)] for x in weights if id(x) in index_by_id}:
            rank = len(indices), len(weights), isinstance(layer, keras.Model), layer.name
            matches.append((rank, indices, layer))
    models: dict[int, Any] = {}
    covered_indices: set[int] = set()
    for _, indices, layer in sorted(matches, key=lambda match: match[0], reverse=True):
        if new_indices := indices - covered_indices:
            models[min(new_indices)] = layer
            covered_indices |= new_indices
    return [models[index] for index in sorted(models)]


def _uses_optimizer(owner: Any, optimizer: Any) -> bool:
    """Return whether a model or a wrapping optimizer delegates to `optimizer`."""
    attributes = vars(owner)
    delegates = [attributes.get("optimizer"), attributes.get("inner_optimizer")]
    delegates += attributes.get("_inner_optimizers", [])  # of a MultiOptimizer
    return any(
        x is optimizer or _uses_optimizer(x, optimizer)
        for x in delegates
        if isinstance(x, keras.Optimizer)
    )


def describe_models(models: Sequence[Any]) -> list[ModelParam]:
    """Describe every variable of `models`, including frozen ones. Each key is a variable's `id`."""
    visited_ids: set[int] = set()
    params = [param for x in models for param in _describe_layers((x,), visited_ids)]
    classifications = classify_layers(models, params)
    return [x._replace(classification=classifications.get(id(x.modules[-1]))) for x in params]


def _describe_layers(modules: tuple[Any, ...], visited_ids: set[int]) -> Iterator[ModelParam]:
    layer = modules[-1]
    if id(layer) in visited_ids:
        return
    visited_ids.add(id(layer))
    class_names = get_class_names(layer, "keras")
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        yield from _describe_torch_module(modules)
    elif isinstance(layer, keras.layers.JaxLayer):
        yield from _describe_jax_params(modules)
    else:
        # A wrapper, such as SpectralNormalization, may also track its sublayer's kernel.
        nested_ids = {id(x) for sublayer in get_sublayers(layer) for x in sublayer.weights}
        for variable in layer.weights:
            if id(variable) not in nested_ids:
                yield _describe_variable(variable, modules, class_names)
    for sublayer in get_sublayers(layer):
        yield from _describe_layers((*modules, sublayer), visited_ids)


def _describe_variable(
    variable: Any, modules: tuple[Any, ...], class_names: set[str]
) -> ModelParam:
    layer, name = modules[-1], variable.name
    tensor = Tensor(variable.path, tuple(variable.shape), variable.dtype)
    is_matmul = class_names & {
        "EinsumDense",
        *_OUTPUTS_LAST_LAYERS,
        *_TRANSPOSED_CONVOLUTIONS,
        *_DEPTHWISE_CONVOLUTIONS,
    }
    if is_matmul and name in _KERNEL_NAMES and len(tensor.shape) > 1:
        layout = _get_kernel_layout(layer, class_names, name, len(tensor.shape))
        is_fused = any(get_class_names(x, "keras") & _FUSED_LAYERS for x in modules)
        return ModelParam(
            id(variable),
            replace(tensor, layout=layout, role=None if layout else "table"),
            modules,
            is_internal=is_fused or name == "depthwise_kernel",
            widths=_get_widths(layer, class_names, tensor.shape, name),
        )
    role = None
    if "Embedding" in class_names:
        role = "head" if name == "reverse_embeddings" else "embedding"
    elif class_names & _NORMS:
        role = "norm"
    elif is_matmul and name == "bias":
        role = "bias"
    elif class_names & {"PReLU", "Normalization"} or (is_matmul and not variable.trainable):
        role = "table"  # the latter are quantization scales
    return ModelParam(id(variable), replace(tensor, role=role), modules)


def _get_kernel_layout(layer: Any, class_names: set[str], name: str, ndim: int) -> Layout | None:
    """Return the layout of a built-in layer's kernel, or None if it multiplies elementwise."""
    window = ("in",) * (ndim - 2)
    if "EinsumDense" in class_names:
        layout = layouts.parse_einsum_layout(layer.equation)
        if layout and name == "lora_kernel_b":  # its axes are the rank and the kernel's last
            return ("out", "in") if layout[-1] == "in" else ("in", "out")
        return layout if layout and len(layout) == ndim else None
    if class_names & _DEPTHWISE_CONVOLUTIONS or name == "depthwise_kernel":
        return (*window, "out", "out")  # the last axes are (channels, depth_multiplier)
    if class_names & _TRANSPOSED_CONVOLUTIONS:
        return (*window, "out", "in")
    return (*window, "in", "out")


def _get_widths(
    layer: Any, class_names: set[str], shape: tuple[int, ...], name: str
) -> tuple[int, int] | None:
    if class_names & _DEPTHWISE_CONVOLUTIONS or name == "depthwise_kernel":
        return shape[-2], shape[-2] * shape[-1]
    if class_names & _RECURRENT_CELLS and name == "kernel":
        return shape[-2], getattr(layer, "units", None) or layer.filters
    if class_names & _CONVOLUTIONS and name == "kernel":
        return shape[-2] * layer.groups, shape[-1]
    return None


def _describe_torch_module(modules: tuple[Any, ...]) -> Iterator[ModelParam]:
    """Describe the variables of a `TorchModuleWrapper`, which have torch's axis order."""
    from .torch.modules import describe_model

    layer = modules[-1]
    tensors_by_id, _ = describe_model(layer.module)
    has_one_matrix = sum(bool(x.layout) for x in tensors_by_id.values()) == 1
    for variable in layer.weights:
        if tensor := tensors_by_id.get(id(variable.value)):
            # The module's own heads are hidden if other Keras layers follow.
            is_last = tensor.is_guess and tensor.role == "head"
            is_last |= has_one_matrix and tensor.role is None
            yield ModelParam(
                id(variable),
                replace(tensor, role=None, is_guess=False) if is_last else tensor,
                modules,
                is_internal=not is_last,
            )


def _describe_jax_params(modules: tuple[Any, ...]) -> Iterator[ModelParam]:
    """Describe the variables of a `JaxLayer` or `FlaxLayer` by their paths in its pytree."""
    for path, variable in keras.tree.flatten_with_path(modules[-1].params):
        if isinstance(variable, keras.Variable):
            tensor = Tensor(".".join(map(str, path)), tuple(variable.shape), variable.dtype)
            yield ModelParam(id(variable), tensor, modules)
