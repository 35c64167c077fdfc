"""Routing information for the parameters of a Flax NNX model, from the types of its modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mimuon_core.routing import Tensor, layouts, route_layers
from mimuon_core.routing.layers import ModelParam, get_class_names
from mimuon_core.routing.overrides import Layout, Overrides
from mimuon_core.routing.route import Route

_NORMS = {"BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "WeightNorm"}
_MATMULS = {"Linear", "LinearGeneral", "Einsum", "Conv", "ConvTranspose"}
#: The modules whose matrices are never heads.
_FUSED_MODULES = {"MultiHeadAttention", "RNNCellBase"}


def describe_model(model: Any) -> list[ModelParam]:
    """Describe each `nnx.Param` in the order of registration. Each key is a variable's `id`.

    Raises:
        TypeError: If `model` is not an `nnx.Module`.
    """
    if "Module" not in _get_class_names(model):
        raise TypeError(
            f"model must be a flax.nnx.Module, not a {type(model).__name__}. Omit it for other "
            "libraries: an Equinox model's layer types are read from its parameters."
        )
    return list(_describe_node(model, (), ()))


def route_leaves(
    tensors: Sequence[Tensor], overrides: Overrides, model_params: Sequence[ModelParam]
) -> tuple[Route, ...]:
    """Return the route that each leaf has in the whole model.

    Raises:
        ValueError: If no leaf is a parameter of the model, or one has another shape there.
    """
    param_by_name = {x.tensor.name: x for x in model_params}
    params = [param_by_name.get(tensor.name) for tensor in tensors]
    mismatches = [x for x, param in zip(tensors, params) if param and param.tensor.shape != x.shape]
    if mismatches or (tensors and not any(params)):
        raise ValueError(
            f"model has no parameter {(mismatches or tensors)[0].name!r} of shape "
            f"{(mismatches or tensors)[0].shape}. Pass the module whose nnx.state is optimized."
        )
    if not tensors:
        return ()
    keys = [param and param.key for param in params]
    return route_layers(tensors, overrides, layouts.infer_outputs_last_layout, model_params, keys)


def _get_class_names(node: Any) -> set[str]:
    return get_class_names(node, "flax.nnx")


def _describe_node(
    node: Any, path: tuple[str, ...], modules: tuple[Any, ...]
) -> Iterator[ModelParam]:
    class_names = _get_class_names(node)
    if "Param" in class_names:
        if hasattr(node, "shape"):
            yield _describe_param(id(node), Tensor(".".join(path), tuple(node.shape)), modules)
        return
    children: Any = ()
    if "Pytree" in class_names or "Module" in class_names:
        if not any(node is x for x in modules):
            children = vars(node).items()
            is_container = class_names & {"List", "Dict"}
            modules = modules if is_container and modules else (*modules, node)
    elif isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, (list, tuple)):
        children = enumerate(node)
    for key, child in children:
        yield from _describe_node(child, (*path, str(key)), modules)


def _describe_param(key: int, tensor: Tensor, modules: tuple[Any, ...]) -> ModelParam:
    module, param_name, shape = modules[-1], tensor.name.rpartition(".")[2], tensor.shape
    class_names, widths = _get_class_names(module), None
    layout: Layout | None = None
    if "Embed" in class_names:
        tensor = replace(tensor, role="embedding")
    elif class_names & _NORMS:
        tensor = replace(tensor, role="norm")
    elif "PReLU" in class_names:
        tensor = replace(tensor, role="table")
    elif class_names & _MATMULS and param_name == "bias":
        tensor = replace(tensor, role="bias")
    elif "LoRA" in class_names and param_name in ("lora_a", "lora_b"):
        layout, widths = ("in", "out"), (module.in_features, module.out_features)
    elif class_names & _MATMULS and param_name == "kernel":
        layout = _get_kernel_layout(module, class_names)
        tensor = tensor if layout else replace(tensor, role="table")
        if class_names & {"Conv", "ConvTranspose"}:
            widths = module.in_features, module.out_features
    if layout:  # nnx.vmap adds leading axes
        tensor = replace(tensor, layout=("stack",) * (len(shape) - len(layout)) + layout)

    is_internal = any(_get_class_names(x) & _FUSED_MODULES for x in modules)
    # A low-rank adapter and the linear layer that wraps it, or that it wraps, are one layer.
    if len(modules) > 1 and _get_class_names(modules[-2]) & {"LoRA", "LoRALinear"}:
        modules = modules[:-1]
    return ModelParam(key, tensor, modules, is_internal, widths)


def _get_kernel_layout(module: Any, class_names: set[str]) -> Layout | None:
    if "Einsum" in class_names:
        return layouts.parse_einsum_layout(module.einsum_str)
    if "LinearGeneral" in class_names:
        return (
            ("stack",) * len(module.batch_axis)
            + ("in",) * len(module.in_features)
            + ("out",) * len(module.out_features)
        )
    window = ("in",) * (len(getattr(module, "kernel_shape", (0, 0))) - 2)
    return window + (("out", "in") if getattr(module, "transpose_kernel", False) else ("in", "out"))
