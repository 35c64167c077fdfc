"""Evidence for the head classifier, from the layer types of a Keras, MLX or Flax NNX model.

The name of a layer is read only if its type is unknown.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from . import naming
from .heads import Classification, HeadClassifier, LayerInfo

if TYPE_CHECKING:
    from . import Tensor


class ModelParam(NamedTuple):
    """A parameter of a model, and what the model's structure determines about it.

    Attributes:
        key: Identifies the parameter. A tied parameter has several entries with one key.
        tensor: Its metadata, with a role or a layout if the type of its layer is known.
        modules: Its ancestors, from the model down to its layer. The matrices of one layer, such
            as a kernel and its low-rank factors, share one classification.
        is_internal: Whether a layer's type rules out a head, as in a recurrent or attention layer.
        widths: The layer's input and output widths, if the layout does not imply them.
        classification: The result of the model's dataflow graph, if it has one.
    """

    key: Hashable
    tensor: Tensor
    modules: tuple[object, ...] = ()
    is_internal: bool = False
    widths: tuple[int, int] | None = None
    classification: Classification | None = None


@dataclass(eq=False)
class _Layer:
    """One matmul or convolution, described by its first parameter."""

    param: ModelParam
    tensor: Tensor  # `param.tensor`, with an inferred layout if it had none
    input_width: int
    output_width: int
    param_indices: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name that heuristics may read, which is empty if the layer's type is known."""
        return "" if _has_known_type(self.param) else self.tensor.name

    @property
    def is_stack(self) -> bool:
        return not self.name and "stack" in (self.tensor.layout or ())

    @cached_property
    def block_ids(self) -> set[int]:
        return {id(x) for x in self.param.modules[1:-1] if _get_block_tokens(x)}

    @cached_property
    def is_attention(self) -> bool:
        ancestors = self.param.modules[0 if self.param.is_internal else 1 : -1]
        tokens = naming.tokenize_name(self.name).union(*map(_get_block_tokens, ancestors))
        return bool(tokens & naming.ATTENTION_TOKENS)


def get_class_names(module: object, package: str) -> set[str]:
    """Return the names of the classes that `module` is an instance of and `package` defines."""
    return {
        cls.__name__
        for cls in type(module).__mro__
        if f"{cls.__module__}.".startswith(f"{package}.")
    }


def classify_params(
    params: Sequence[ModelParam], tensors: Sequence[Tensor], ordered_count: int
) -> dict[int, Classification]:
    """Return the classification of each matrix, by its index in `params`.

    Args:
        tensors: The tensor of each of `params`, with an inferred role and layout.
        ordered_count: How many of the first `params` are one model's, in probable execution order.
    """
    all_layers = _group_layers(params, tensors)
    layers = [x for x in all_layers if x.param_indices[0] < ordered_count]
    table_shapes = [x.shape[-2:] for x in tensors[:ordered_count] if x.role == "embedding"]
    is_only_matrix = len(layers) == 1 and not table_shapes
    block_outputs = _find_block_outputs(layers)
    certain_layers = _find_certain_hidden_layers(layers, block_outputs)
    stream_width = next((x.input_width for x in layers if x.is_attention), None)
    final_layers = _find_unmatched_layers(layers, table_shapes) - certain_layers
    if layers and layers[-1].output_width != stream_width:  # else it ends a transformer block
        final_layers |= _find_last_layers(layers, final_layers, block_outputs, certain_layers)

    evidence = {}
    for layer in all_layers:
        known, is_final = layer.param.classification, layer in final_layers and not is_only_matrix
        if layer.param.is_internal:
            known = Classification(is_head=False, is_certain=True)
        elif known and (is_only_matrix or not known.is_certain):
            ends_block = layer in block_outputs or layer.output_width == stream_width
            is_final = known.is_head and not (is_only_matrix or ends_block)
            known = None
        evidence[layer] = LayerInfo(
            layer.name,
            layer.input_width,
            layer.output_width,
            is_final=is_final,
            is_block_interior=not layer.tensor.is_guess if layer.name else layer in certain_layers,
            module_classification=known,
        )
    classifier = HeadClassifier(evidence.values(), is_ordered=True)
    return {
        index: classifier.classify_layer(info)
        for layer, info in evidence.items()
        for index in layer.param_indices
    }


def _has_known_type(param: ModelParam) -> bool:
    return bool(param.modules and param.tensor.layout)


def _get_block_tokens(module: object) -> frozenset[str]:
    """Return the tokens that mark the class of `module` as a block, and not as a head."""
    tokens = naming.tokenize_name(type(module).__name__)
    is_head = tokens & (naming.HEAD_TOKENS | naming.OUTPUT_TOKENS) and "multi" not in tokens
    return frozenset() if is_head else tokens & naming.BLOCK_CLASS_TOKENS


def _group_layers(params: Sequence[ModelParam], tensors: Sequence[Tensor]) -> list[_Layer]:
    layers: dict[Hashable, _Layer] = {}
    for index, (param, tensor) in enumerate(zip(params, tensors)):
        # A layer with one output is routed as a vector, but still consumes another layer's output.
        if param.tensor.role or not tensor.layout or tensor.role not in (None, "vector"):
            continue
        key = (id(param.modules[-1]), param.is_internal) if _has_known_type(param) else index
        if key not in layers:
            sizes = dict(zip(tensor.layout, tensor.shape))  # a kernel's channels follow its window
            layers[key] = _Layer(param, tensor, sizes.get("in", 0), sizes.get("out", 0))
        if param.widths:
            layers[key].input_width, layers[key].output_width = param.widths
        layers[key].param_indices.append(index)
    return list(layers.values())


def _find_block_outputs(layers: Sequence[_Layer]) -> set[_Layer]:
    """Return the layers whose output width is an input width of their block."""
    inputs = {(block_id, x.input_width) for x in layers for block_id in x.block_ids}
    return {x for x in layers if any((i, x.output_width) in inputs for i in x.block_ids)}


def _find_certain_hidden_layers(
    layers: Sequence[_Layer], block_outputs: set[_Layer]
) -> set[_Layer]:
    """Return the layers that feed a later one in a `Sequential`, a block or an attention module."""
    later_widths: dict[int, set[int]] = defaultdict(set)  # by the id of an ancestor
    attention_ids = set()  # the attention modules whose output projection is a later layer
    certain_layers = set()
    for layer in reversed(layers):
        modules = layer.param.modules
        parent = modules[-2] if len(modules) > 1 else None
        is_chained = type(parent).__name__ == "Sequential" and id(parent) in later_widths
        feeds_block = any(layer.output_width in later_widths.get(i, ()) for i in layer.block_ids)
        if is_chained or feeds_block or id(parent) in attention_ids:
            certain_layers.add(layer)
        if layer.is_attention and layer in block_outputs:
            attention_ids.add(id(parent))
        for module in modules:
            later_widths[id(module)].add(layer.input_width)
    return certain_layers


def _find_last_layers(
    layers: Sequence[_Layer],
    unmatched_layers: set[_Layer],
    block_outputs: set[_Layer],
    certain_layers: set[_Layer],
) -> set[_Layer]:
    """Return the last layer and those parallel to it, unless they are probably hidden."""
    last = layers[-1]
    last_layers: set[_Layer] = set()
    if unmatched_layers - {last}:  # a head is registered before other layers
        consumers = {*layers[1:], *unmatched_layers} - {last}
        if any(x.input_width == last.output_width for x in consumers):
            return last_layers
    for layer in reversed(layers):
        is_parallel = layer.input_width == last.input_width != layer.output_width
        is_hidden = (
            naming.is_block_member(layer.name)
            if layer.name
            else layer.param.is_internal or layer.is_stack or layer in certain_layers
        )
        if is_hidden or layer in block_outputs or not (layer is last or is_parallel):
            break
        last_layers.add(layer)
    return last_layers


def _find_unmatched_layers(
    layers: Sequence[_Layer], table_shapes: Sequence[tuple[int, ...]]
) -> set[_Layer]:
    """Return the linear layers outside blocks whose output width fits no layer's input."""
    input_widths = {x.input_width for x in layers}
    expert_counts = {x.tensor.shape[0] for x in layers if x.is_stack}  # the outputs of a router
    candidates = {
        x
        for x in layers
        if not (x.name or x.block_ids or x.param.is_internal)
        and len(x.tensor.shape) == 2
        and x.output_width not in input_widths | expert_counts
    }
    vocabulary_sizes = {shape[0] for shape in table_shapes}
    unmatched = {x for x in candidates if x.output_width in vocabulary_sizes}

    output_widths = {x.output_width for x in layers} | {shape[-1] for shape in table_shapes}
    channel_counts = {x.output_width for x in layers if len(x.tensor.shape) > 2}
    unexplained_widths = {
        width
        for width in input_widths - output_widths
        if not any(count and width % count == 0 for count in channel_counts)  # flattened
    }
    if len(unexplained_widths) > (0 if table_shapes else 1):
        return unmatched  # apart from the model's input, some input is a concatenation
    later_widths: set[int] = set()
    for layer in reversed(layers):
        may_be_split = any(layer.output_width % x == 0 for x in later_widths - {0, 1})
        if layer in candidates and not may_be_split:
            unmatched.add(layer)
        later_widths.add(layer.input_width)
    return unmatched
