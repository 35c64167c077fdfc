"""Evidence for the head classifier, from a torch model's module types and dataflow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from torch import nn

from mimuon_core.routing import naming
from mimuon_core.routing.heads import Classification, LayerInfo

from .dataflow import Dataflow
from .layers import Layer

_MIN_HIDDEN_WIDTH = 8  # a narrower output is more likely a policy's action than hidden features


def collect_evidence(layers: Sequence[Layer], dataflow: Dataflow) -> dict[Layer, LayerInfo]:
    """Describe each of `layers`, which are in probable execution order, except the embeddings."""
    evidence = {}
    for layer in layers:
        if layer.is_adapter:  # a low-rank factor usually modifies a hidden matrix
            hidden = Classification(is_head=False, is_certain=layer.is_certain_hidden)
            evidence[layer] = LayerInfo(layer.name, 0, 0, module_classification=hidden)
    base_layers = [layer for layer in layers if not layer.is_adapter]
    matmuls = [layer for layer in base_layers if not layer.is_embedding]

    consumed = (
        dataflow.consumed
        | _infer_producers(matmuls, dataflow.unresolved)
        | _find_block_outputs(matmuls)
    )
    consumed |= {x for x in matmuls if x.is_certain_hidden or x.is_stack or _is_trunk_output(x)}
    if len(base_layers) == 1 and not base_layers[0].has_head_name:
        consumed = set(base_layers)  # otherwise MiMuon would have no matrix to orthogonalize
    input_widths = {layer.input_width for layer in matmuls[:-1]}

    for layer, next_layer in zip(matmuls, [*matmuls[1:], None]):
        has_consumer = layer in dataflow.consumed
        is_in_block = layer.is_certain_hidden or (has_consumer and _is_in_block_class(layer))
        evidence[layer] = LayerInfo(
            layer.name,
            layer.input_width,
            layer.output_width,
            is_consumed=layer in consumed,
            is_final=next_layer is None and layer.output_width not in input_widths,
            is_block_interior=is_in_block and next_layer is not None,
            module_classification=_classify_module(layer, next_layer if has_consumer else None),
        )
    return evidence


def _classify_module(layer: Layer, consumer: Layer | None) -> Classification | None:
    """Return what the module's type, its `nn.Sequential` or its name determines, if anything."""
    if layer.is_fused or (consumer and _is_sequential_pair(layer, consumer)):
        return Classification(is_head=False, is_certain=True)
    if layer.path and naming.CERTAIN_HEAD.fullmatch(layer.path[-1]):
        return Classification(is_head=True, is_certain=True)
    return None


def _is_sequential_pair(layer: Layer, consumer: Layer) -> bool:
    container = layer.modules[layer.get_common_ancestor_depth(consumer)]
    return isinstance(container, nn.Sequential) and consumer.input_width == layer.output_width


def _is_in_block_class(layer: Layer) -> bool:
    """Return whether an enclosing class below the model is named like a block. Excludes heads."""
    class_names = " ".join(type(module).__name__ for module in layer.modules[1:-1])
    return not layer.has_head_name and bool(
        naming.tokenize_name(class_names) & naming.BLOCK_CLASS_TOKENS
    )


def _find_block_outputs(layers: Sequence[Layer]) -> set[Layer]:
    """Return the layers whose output width is an input width of their block.

    These stay hidden even if no layer consumes them, as at the end of a pipeline stage.
    """
    has_block_structure = cache(_has_norm_and_attention)
    memberships = [
        (layer, module)
        for layer in layers
        for depth, module in enumerate(layer.modules[:-1])
        if _is_in_named_block(layer, depth) or has_block_structure(module)
    ]
    block_inputs = {(block, layer.input_width) for layer, block in memberships}
    output_layers = {
        layer for layer, block in memberships if (block, layer.output_width) in block_inputs
    }
    return {layer for layer in output_layers if not layer.has_head_name}


def _is_in_named_block(layer: Layer, depth: int) -> bool:
    """Return whether the layer's ancestor at `depth` is named or listed as a block."""
    is_listed = depth > 1 and layer.path[depth - 2] in ("blocks", "layers", "stages", "h")
    return is_listed or bool(depth and layer.get_tokens(depth) & naming.BLOCK_CLASS_TOKENS)


def _has_norm_and_attention(module: nn.Module) -> bool:
    if isinstance(module, (nn.Sequential, nn.ModuleList)):
        return False
    children = [f"{name} {type(child).__name__}" for name, child in module.named_children()]
    tokens = naming.tokenize_name(" ".join(children))
    return "norm" in tokens and bool(tokens & naming.ATTENTION_TOKENS)


def _infer_producers(layers: Sequence[Layer], unresolved: set[Layer]) -> set[Layer]:
    """Return the layers that, by order and width, may produce an `unresolved` layer's input."""
    known_widths = {layer.output_width for layer in layers} | {
        layer.input_width for layer in layers[:1]
    }
    later_widths: set[int] = set()
    consumer = None  # the next unresolved layer
    producers = set()
    for layer in reversed(layers):
        is_reshaped = consumer is not None and _may_be_reshaped(layer, consumer, known_widths)
        if layer.output_width in later_widths or is_reshaped:
            producers.add(layer)
        if layer in unresolved:
            later_widths.add(layer.input_width)
            consumer = layer
    return producers


def _may_be_reshaped(layer: Layer, consumer: Layer, known_widths: set[int]) -> bool:
    """Return whether `consumer` may read the layer's output concatenated, flattened or split."""
    if layer.path == consumer.path:  # a raw parameter's input and output axes are unknown
        return True
    has_features = layer.output_width >= _MIN_HIDDEN_WIDTH or hasattr(
        layer.modules[-1], "kernel_size"
    )
    return has_features and consumer.input_width not in known_widths


def _is_trunk_output(layer: Layer) -> bool:
    """Return whether the layer is square and its `nn.Sequential` ends in an activation."""
    sequence = layer.modules[-2] if layer.path else None
    if not isinstance(sequence, nn.Sequential) or layer.input_width != layer.output_width:
        return False
    return isinstance(sequence[-1], (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU))
