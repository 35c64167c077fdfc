"""Assigns each parameter a route: AdamW, or MiMuon with a layout.

The evidence, in order of precedence: user overrides, module types, names, shapes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from ..arrays import FLOAT_NAMES
from . import naming
from .heads import Classification, HeadClassifier, LayerInfo
from .layers import ModelParam, classify_params
from .layouts import (
    ShapeIndex,
    infer_outputs_first_layout,
    infer_outputs_last_layout,
    is_stack_of_vectors,
)
from .overrides import Layout, Overrides, ParamOverride, resolve_split_sizes
from .route import HEURISTIC_SUFFIX, Route, describe_param, is_named

MIN_VOCABULARY_SIZE = 20_000  # a dimension of this size suggests an embedding or a head
FLATTENED_PARAMS_HINT = (
    "MiMuon needs parameters in their original shapes, but FSDP1 and ZeRO flatten them. "
    "Use FSDP2 (torch.distributed.fsdp.fully_shard) or DDP instead."
)

#: Infers a layout from a parameter name and all shapes. Returns None if it is ambiguous.
Convention = Callable[[str, ShapeIndex], Layout | None]


@dataclass(frozen=True)
class Tensor:
    """A parameter's metadata, which is the input to routing. It holds no array.

    Attributes:
        name: The dotted name, or the index as a string if the parameter is unnamed.
        aliases: Other names that override patterns may match.
        role: The reason to use AdamW, if the adapter knows one from the parameter's module,
            such as "embedding", "table", "head", "bias" or "norm".
        layout: One label per axis ("out", "in" or "stack"), if the module determines it.
        override: The override from its parameter group. It takes precedence over patterns.
        frozen: Whether it is frozen. If so, and it has no override, a routing error is suppressed
            and the route is AdamW.
        is_guess: Whether `role` or `layout` is only a heuristic result.
        is_ambiguous: Whether the module shows that no `Convention` can infer the layout.

    Example:
        >>> from mimuon_core.routing import Tensor, route_model
        >>> from mimuon_core.routing.overrides import Overrides
        >>> experts = Tensor("experts.weight", (4, 16, 32), layout=("stack", "in", "out"))
        >>> (route,) = route_model([experts], Overrides())
        >>> route.matrix_count, route.matrix_shapes[0]
        (4, (32, 16))
    """

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    aliases: tuple[str, ...] = ()
    role: str | None = None
    layout: Layout | None = None
    override: ParamOverride = field(default_factory=ParamOverride)
    frozen: bool = False
    is_guess: bool = False
    is_ambiguous: bool = False


def route_model(
    tensors: Sequence[Tensor],
    overrides: Overrides,
    convention: Convention = infer_outputs_first_layout,
    other_names: frozenset[str] = frozenset(),
) -> tuple[Route, ...]:
    """Return one route per tensor, after checking that every override pattern matches a name.

    Args:
        convention: Infers the layout of a tensor that has none. The default is torch's axis order.
        other_names: Names of model parameters outside `tensors`, which patterns may also match.

    Raises:
        ValueError: If a pattern matches no name, an override is invalid for its tensor, or a
            tensor's route is ambiguous.
        TypeError: If a tensor's dtype is not a real floating-point type.

    Example:
        >>> from mimuon_core.routing import Tensor, route_model
        >>> from mimuon_core.routing.overrides import Overrides
        >>> tensors = [
        ...     Tensor("blocks.0.mlp.fc1.weight", (32, 8)),
        ...     Tensor("blocks.0.mlp.fc1.bias", (32,)),
        ...     Tensor("lm_head.weight", (100, 8)),
        ... ]
        >>> [(route.algorithm, route.reason) for route in route_model(tensors, Overrides())]
        [('mimuon', 'shape'), ('adamw', 'vector'), ('adamw', 'head')]
    """
    if tensors:
        names = [name for tensor in tensors for name in (tensor.name, *tensor.aliases)]
        overrides.require_matches(names, other_names)
    return route_tensors(tensors, overrides, convention)


def route_layers(
    tensors: Sequence[Tensor],
    overrides: Overrides,
    convention: Convention,
    model_params: Sequence[ModelParam] = (),
    keys: Sequence[Hashable] | None = None,
) -> tuple[Route, ...]:
    """Return one route per tensor, like `route_model`, but also find heads by the layers' order.

    Args:
        tensors: The parameters to route. Without `model_params`, they are the whole model.
        model_params: All of the model's parameters, in approximate execution order. Each of
            `tensors` gets the route that it has in that model.
        keys: The `ModelParam.key` of each of `tensors`. The default is its name.
    """
    if not tensors:
        raise ValueError("MiMuon got no parameters. Build the model, and make some trainable.")
    other_names = frozenset(param.tensor.name for param in model_params)
    overrides.require_matches([tensor.name for tensor in tensors], other_names)

    index_by_key: dict[Hashable, int] = {}
    for index, param in enumerate(model_params):
        if param.tensor.role or param.key not in index_by_key:  # a tied parameter's role wins
            index_by_key[param.key] = index
    params, indices = list(model_params), []
    for tensor, key in zip(tensors, keys or [tensor.name for tensor in tensors]):
        indices.append(index_by_key.get(key, len(params)))
        if key not in index_by_key:
            params.append(ModelParam(key, tensor))

    shapes = ShapeIndex({param.tensor.name: param.tensor.shape for param in params})
    inferred_tensors = [_infer_role_and_layout(x.tensor, shapes, convention) for x in params]
    classifications = classify_params(params, inferred_tensors, len(model_params or params))
    routes = []
    for tensor, index in zip(tensors, indices):
        inferred = inferred_tensors[index]
        if index in classifications:
            inferred = apply_classification(inferred, classifications[index])
        inferred = replace(inferred, name=tensor.name, dtype=tensor.dtype)
        has_module = params[index].tensor.layout is not None
        if has_module and _has_vector_matrices(inferred):
            inferred = replace(inferred, role="vector", is_guess=False)
        override = _resolve_override(tensor, overrides)
        routes.append(_make_route(inferred, override, has_module=has_module))
    return tuple(routes)


def route_tensors(
    tensors: Sequence[Tensor],
    overrides: Overrides,
    convention: Convention = infer_outputs_first_layout,
) -> tuple[Route, ...]:
    """Return one route per tensor, like `route_model`, but allow patterns that match no name."""
    is_pytree = convention is infer_outputs_last_layout
    shapes = ShapeIndex({tensor.name: tensor.shape for tensor in tensors})
    inferred_tensors = [_infer_role_and_layout(tensor, shapes, convention) for tensor in tensors]

    # A tensor whose layout comes from a torch module has already been classified.
    layers = [
        _describe_layer(inferred)
        for tensor, inferred in zip(tensors, inferred_tensors)
        if inferred.role is None and (is_pytree or not tensor.layout)
    ]
    classifier = HeadClassifier(layers, is_ordered=not is_pytree)

    routes = []
    for tensor, inferred in zip(tensors, inferred_tensors):
        inferred = apply_classification(
            inferred, classifier.classify_layer(_describe_layer(inferred))
        )
        override = _resolve_override(tensor, overrides)
        try:
            route = _make_route(inferred, override, has_module=tensor.layout is not None)
        except (ValueError, TypeError):
            if not tensor.frozen or override != ParamOverride():
                raise
            route = Route(tensor.name, tensor.shape, "frozen")
        routes.append(route)
    return tuple(routes)


def _infer_role_and_layout(tensor: Tensor, shapes: ShapeIndex, convention: Convention) -> Tensor:
    """Return `tensor` with a missing role or layout inferred from its name and shape."""
    name, shape = tensor.name, tensor.shape
    shapes[name] = shape  # unnamed groups may repeat a name
    layout = tensor.layout
    if not (layout or tensor.is_ambiguous) and len(shape) > 1:
        layout = convention(name, shapes)  # an override may need it even if there is a role

    role: str | None
    if is_vector(shape) and tensor.role != "vector":
        role, is_guess = "vector", False
    elif tensor.role or tensor.layout:
        role, is_guess = tensor.role, tensor.is_guess
    elif role := naming.get_adamw_reason(name, len(shape)):
        is_guess = naming.is_heuristic_reason(role, name)
    elif convention is infer_outputs_last_layout and is_stack_of_vectors(name, shapes):
        role, is_guess = "vector", False
    else:
        role, is_guess = None, not naming.is_certain_hidden(name)
    return replace(tensor, role=role, layout=layout, is_guess=is_guess)


def is_vector(shape: Sequence[int]) -> bool:
    """Return whether `shape` has no elements, or fewer than two dimensions larger than 1."""
    return 0 in shape or sum(dim_size > 1 for dim_size in shape) < 2


def _has_vector_matrices(tensor: Tensor) -> bool:
    """Return whether `tensor` is a stack in which each matrix is only a vector."""
    labeled_dims = zip(tensor.shape, tensor.layout or ())
    return is_vector([dim_size for dim_size, label in labeled_dims if label != "stack"])


def _describe_layer(tensor: Tensor) -> LayerInfo:
    sizes = dict(zip(tensor.layout or (), tensor.shape))
    is_final = None if len(tensor.shape) == 2 else False  # widths are compared only in 2-D
    widths = sizes.get("in", 0), sizes.get("out", 0)
    return LayerInfo(tensor.name, *widths, is_final=is_final, is_block_interior=not tensor.is_guess)


def apply_classification(tensor: Tensor, classification: Classification) -> Tensor:
    """Return `tensor` with its layer's classification, unless it already has an AdamW role."""
    if tensor.role or is_vector(tensor.shape):
        return tensor
    if classification.is_head:
        return replace(tensor, role="head", is_guess=not classification.is_certain)
    return replace(tensor, is_guess=tensor.is_guess or not classification.is_certain)


def _resolve_override(tensor: Tensor, overrides: Overrides) -> ParamOverride:
    """Merge the parameter group's override with the patterns. The group takes precedence."""
    from_group = tensor.override
    from_patterns = overrides.get_override((tensor.name, *tensor.aliases))
    algorithm = from_group.algorithm or (
        "mimuon" if from_group.layout or from_group.split else from_patterns.algorithm
    )
    return ParamOverride(
        algorithm,
        from_group.layout or from_patterns.layout,
        from_group.split or from_patterns.split,
    )


def _make_route(tensor: Tensor, override: ParamOverride, *, has_module: bool) -> Route:
    name, shape = tensor.name, tensor.shape
    label = describe_param(name, shape)
    if tensor.dtype not in FLOAT_NAMES:
        raise TypeError(
            f"The {label} has dtype {tensor.dtype}, but MiMuon only trains real floats. "
            "Convert it, or exclude it from the optimizer."
        )
    if override.algorithm == "adamw":
        return Route(name, shape, "override")
    has_override = override != ParamOverride()
    suffix = HEURISTIC_SUFFIX if tensor.is_guess else ""
    if tensor.role and not has_override:
        return Route(name, shape, tensor.role + suffix)

    layout = override.layout or tensor.layout
    pattern = re.sub(r"\.\d+\.", ".*.", name)  # matches the same tensor in every layer
    hint = f"layout={{{pattern!r}: '...'}} with one label per axis, or adamw=[{pattern!r}]"
    hint = hint if is_named(name) else f"the model itself, or {hint}"
    if len(shape) < 2:
        raise ValueError(
            f"The {label} is not a matrix. Remove its override, so that it uses AdamW."
        )
    if layout is None:
        raise ValueError(
            f"The {label} could be read in several ways, such as a stack of matrices ('stack out "
            f"in') or a convolution ('out in in'). Pass {hint}."
        )
    is_hidden = is_named(name) and (naming.is_hidden_by_name(name) or min(shape) < 8)
    if not (has_override or has_module or is_hidden) and max(shape) >= MIN_VOCABULARY_SIZE:
        raise ValueError(
            f"The {label} is probably a vocabulary embedding or head, which should use "
            f"AdamW. Pass {hint}."
        )
    if has_override:
        reason = "override"
    elif has_module:
        reason = "module" + suffix
    else:
        reason = "shape" + suffix
    return Route(name, shape, reason, layout, *resolve_split_sizes(override.split, shape, layout))
