"""Routing information for MLX parameters, from the types of their modules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from mimuon_core.arrays import get_dtype_name
from mimuon_core.routing import Tensor, layouts, naming
from mimuon_core.routing.layers import ModelParam, get_class_names

from .model_search import find_instances

#: The layers whose weight has its outputs first. All later axes are inputs.
_OUTPUTS_FIRST_LAYERS = (
    nn.Linear,
    nn.Bilinear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_RECURRENT_LAYERS = (nn.RNN, nn.GRU, nn.LSTM)
_FACTOR_NAMES = ("lora_a", "lora_b")


def find_model(params: Mapping[str, mx.array]) -> nn.Module | None:
    """Return a live module that has the arrays in `params` under the same names, or None."""
    child_names = {name.partition(".")[0] for name in params}
    for module in find_instances(nn.Module):
        if child_names <= module.keys():
            module_params = dict(tree_flatten(module.parameters()))
            if all(module_params.get(name) is x for name, x in params.items()):
                return module
    return None


def describe_tensor(name: str, param: mx.array) -> Tensor:
    """Return the metadata of `param` without any information from its module."""
    return Tensor(name, param.shape, get_dtype_name(param.dtype))


def describe_model(model: nn.Module) -> list[ModelParam]:
    """Describe every parameter of `model`, including frozen ones. Each key is a dotted name."""
    module_by_path = dict(model.named_modules())
    params = []
    for name, param in tree_flatten(model.parameters()):
        parts = name.split(".")
        paths = [".".join(parts[:depth]) for depth in range(len(parts))]
        modules = tuple(module_by_path[path] for path in paths if path in module_by_path)
        described = _describe_param(describe_tensor(name, param), modules)
        # A low-rank adapter and the layer that it wraps are one layer.
        if len(modules) > 1 and _has_factors(modules[-2]):
            described = described._replace(modules=modules[:-1])
        params.append(described)
    return params


def _has_factors(module: Any) -> bool:
    return all(isinstance(module.get(name), mx.array) for name in _FACTOR_NAMES)


def _describe_param(tensor: Tensor, modules: tuple[Any, ...]) -> ModelParam:
    module, param_name, shape = modules[-1], tensor.name.rpartition(".")[2], tensor.shape
    is_internal = any(isinstance(x, (nn.MultiHeadAttention, *_RECURRENT_LAYERS)) for x in modules)
    is_linear = "linear" in naming.tokenize_name(type(module).__name__)
    widths = None
    if isinstance(module, _EMBEDDINGS):
        tensor = replace(tensor, role="embedding")
    elif len(shape) < 2:
        pass
    elif param_name in _FACTOR_NAMES and _has_factors(module):
        a_shape, b_shape = (module[name].shape for name in _FACTOR_NAMES)
        if any(isinstance(child, _EMBEDDINGS) for child in module.values()):
            tensor = replace(tensor, role="embedding")
        else:
            layout = layouts.infer_factor_layout(a_shape, b_shape)
            tensor = replace(tensor, layout=layout)
            widths = a_shape[layout.index("in")], b_shape[layout.index("out")]
    elif isinstance(module, _RECURRENT_LAYERS):
        tensor = replace(tensor, layout=layouts.make_stack_layout(shape))
        widths = (shape[-1], module.hidden_size) if param_name.startswith("Wx") else None
    elif isinstance(module, _OUTPUTS_FIRST_LAYERS) and param_name == "weight":
        tensor = replace(tensor, layout=layouts.make_convolution_layout(shape))
        widths = shape[-1] * getattr(module, "groups", 1), shape[0]
    elif is_linear and param_name == "weight":  # quantized, sharded, or a stack of experts
        is_known = get_class_names(module, "mlx_lm") or get_class_names(module, "mlx") - {"Module"}
        tensor = replace(tensor, layout=layouts.make_stack_layout(shape), is_guess=not is_known)
        if tensor.dtype == "uint32" and hasattr(module, "bits"):
            widths = shape[-1] * 32 // module.bits, shape[-2]
    elif is_linear and param_name in ("bias", "biases", "scales"):
        tensor = replace(tensor, role="bias" if param_name == "bias" else "table")
    return ModelParam(tensor.name, tensor, modules, is_internal, widths)
