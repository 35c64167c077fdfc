"""Groups a model's parameters into layers, each with a module path and its widths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from mimuon_core.routing import Tensor
from mimuon_core.routing.naming import (
    ADAPTER_TOKENS,
    HEAD_TOKENS,
    OUTPUT_TOKENS,
    is_certain_hidden,
    make_token_set,
    tokenize_name,
)

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_ENCODER_TOKENS = make_token_set("encoder encoders encode enc")
_DECODER_TOKENS = make_token_set("decoder decoders decode dec")


class ParamLocation(NamedTuple):
    """A parameter's location in the module tree."""

    param: torch.Tensor
    full_name: str
    name: str  # `full_name` without wrapper modules
    path: tuple[str, ...]  # the path of its module
    attribute_name: str  # its attribute name in that module
    modules: tuple[nn.Module, ...]  # from the model down to that module


@dataclass(eq=False)
class Layer:
    """One matmul with a parameter, or one embedding lookup."""

    name: str
    path: tuple[str, ...]
    modules: tuple[nn.Module, ...]  # from the model down to the layer's module
    input_width: int  # 0 for an embedding
    output_width: int
    is_stack: bool
    params: list[torch.Tensor] = field(default_factory=list)

    @property
    def is_embedding(self) -> bool:
        """Whether the layer is an embedding lookup."""
        return self.input_width == 0

    @property
    def has_head_name(self) -> bool:
        """Whether its module's name or class suggests an output head."""
        return bool(self.path and self.get_tokens(len(self.path)) & (HEAD_TOKENS | OUTPUT_TOKENS))

    @property
    def is_fused(self) -> bool:
        """Whether its module is an attention or recurrent layer."""
        return is_fused_module(self.modules[-1])

    @cached_property
    def is_certain_hidden(self) -> bool:
        """Whether its module's type or its name rules out an output head."""
        return self.is_fused or is_certain_hidden(self.name)

    @property
    def is_adapter(self) -> bool:
        """Whether it is a factor of a low-rank adapter, such as LoRA."""
        return bool(tokenize_name(" ".join(self.name.split(".")[-3:])) & ADAPTER_TOKENS)

    def get_tokens(self, depth: int) -> frozenset[str]:
        """Return the name and class tokens of the ancestor at `depth`. The model is at depth 0."""
        name = self.path[depth - 1] if depth else ""
        return tokenize_name(name) | tokenize_name(type(self.modules[depth]).__name__)

    def get_common_ancestor_depth(self, other: Layer) -> int:
        """Return the depth of the deepest module that contains both layers."""
        mismatch_depths = (
            depth for depth, (a, b) in enumerate(zip(self.path, other.path)) if a != b
        )
        return next(mismatch_depths, min(len(self.path), len(other.path)))


def is_recurrent_module(module: nn.Module) -> bool:
    """Return whether `module` is one of torch's recurrent layers, or has the same parameters."""
    has_torch_names = any(
        f"weight_ih{suffix}" in module._parameters and f"weight_hh{suffix}" in module._parameters
        for suffix in ("", "_l0")
    )
    return has_torch_names or isinstance(module, (nn.RNNBase, nn.RNNCellBase))


def is_fused_module(module: nn.Module) -> bool:
    """Return whether `module` has several matmuls, where one consumes another's output."""
    return isinstance(module, nn.MultiheadAttention) or is_recurrent_module(module)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside any `torch.compile` or activation checkpointing wrappers."""
    for name in WRAPPER_NAMES:
        # A TorchScript module's `_modules` has no `get`.
        if name in module._modules and (inner := module._modules[name]) is not None:
            return unwrap_module(inner)
    return module


def find_layers(locations: Sequence[ParamLocation], tensors: Sequence[Tensor]) -> list[Layer]:
    """Return the layers in probable execution order. `tensors[i]` describes `locations[i]`."""
    layers: dict[tuple[str, ...], Layer] = {}
    for location, tensor in zip(locations, tensors):
        is_embedding = tensor.role == "embedding" and len(tensor.shape) == 2
        if (tensor.layout or is_embedding) and not _is_recurrent_alias(location):
            # A layer may have several weights, such as weight_mu and weight_sigma.
            key = (
                *location.path,
                "weight" if "weight" in location.attribute_name else location.attribute_name,
            )
            if key not in layers:
                layers[key] = _make_layer(location, tensor)
            layers[key].params.append(location.param)
    return _sort_encoders_first(list(layers.values()))


def _is_recurrent_alias(location: ParamLocation) -> bool:
    """Return whether a recurrent ancestor also registers this parameter, under torch's name."""
    return any(
        is_recurrent_module(module) and any(x is location.param for x in module.parameters(False))
        for module in location.modules[:-1]
    )


def _make_layer(location: ParamLocation, tensor: Tensor) -> Layer:
    module: Any = location.modules[-1]
    layout = tensor.layout or ()
    labeled_dims = list(zip(tensor.shape, layout))
    input_width = next((dim_size for dim_size, label in labeled_dims if label == "in"), 0)
    output_width = math.prod(dim_size for dim_size, label in labeled_dims if label == "out")
    if not layout:  # an embedding
        output_width = tensor.shape[1]
    elif is_recurrent_module(module) and hasattr(module, "hidden_size"):
        direction_count = 2 if getattr(module, "bidirectional", False) else 1
        output_width = direction_count * (getattr(module, "proj_size", 0) or module.hidden_size)
    elif isinstance(module, nn.Linear):  # with weight norm, the first parameter is a column
        input_width, output_width = module.in_features, module.out_features
    elif isinstance(module, nn.modules.conv._ConvNd):
        # The shape of a grouped kernel has only one group's channels.
        input_width, output_width = module.in_channels, module.out_channels
    return Layer(
        location.name, location.path, location.modules, input_width, output_width, "stack" in layout
    )


def _sort_encoders_first(layers: list[Layer]) -> list[Layer]:
    """Keep the registration order, but move each decoder after its sibling encoder."""
    last_encoder_indices = {}
    for index, layer in enumerate(layers):
        for depth in range(len(layer.path)):
            if layer.get_tokens(depth + 1) & _ENCODER_TOKENS:
                last_encoder_indices[layer.path[:depth]] = index

    def get_sort_key(index: int) -> tuple[int, bool]:
        layer = layers[index]
        for depth in range(len(layer.path)):
            last_encoder_index = last_encoder_indices.get(layer.path[:depth], 0)
            if last_encoder_index > index and layer.get_tokens(depth + 1) & _DECODER_TOKENS:
                return last_encoder_index, True
        return index, False

    return [layers[index] for index in sorted(range(len(layers)), key=get_sort_key)]
