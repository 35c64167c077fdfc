"""Finds the heads of a Keras model from the graphs of its functional and sequential parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras

from mimuon_core.routing import is_vector
from mimuon_core.routing.heads import Classification
from mimuon_core.routing.layers import ModelParam

#: The ids of the layers whose matmul output a tensor contains.
Producers: TypeAlias = frozenset[int]


def get_sublayers(layer: Any) -> list[Any]:
    """Return the direct children of `layer`, in the order of registration."""
    return layer.layers if isinstance(layer, keras.Sequential) else list(layer._layers)


def classify_layers(
    models: Sequence[Any], params: Sequence[ModelParam]
) -> dict[int, Classification]:
    """Return the classification of each layer that a graph determines, by the layer's `id`."""
    tracer = _Tracer(params)
    outputs = _merge([x for model in models for x in tracer.trace_layer(model, [])])
    if len(models) > 1:
        tracer.opaque_outputs |= outputs
    classifications = {
        layer_id: Classification(is_head=True, is_certain=layer_id not in tracer.merged)
        for layer_id in outputs - tracer.opaque_outputs
    }
    for layer_id, is_certain in tracer.consumed.items():
        is_certain &= layer_id not in tracer.opaque_outputs
        classifications[layer_id] = Classification(is_head=False, is_certain=is_certain)
    return classifications


class _Tracer:
    """Propagates producers through a model's graph. It runs no layer.

    Attributes:
        consumed: For each layer whose output another layer consumes, whether that is certain.
        opaque_outputs: The layers that a custom `call` method may or may not return the output of.
        merged: The layers whose output is combined with another tensor, as in a residual block.
    """

    def __init__(self, params: Sequence[ModelParam]) -> None:
        self.consumed: dict[int, bool] = defaultdict(bool)
        self.opaque_outputs: set[int] = set()
        self.merged: set[int] = set()
        self._params_by_layer: dict[int, list[ModelParam]] = defaultdict(list)  # with descendants
        for param in params:
            for module in param.modules:
                self._params_by_layer[id(module)].append(param)

    def trace_layer(self, layer: Any, inputs: list[Producers]) -> list[Producers]:
        """Return the producers of each output of `layer`, or one entry for all its outputs."""
        is_builtin = type(layer).call.__module__.startswith("keras.")
        if is_builtin and isinstance(layer, keras.Sequential):
            for sublayer in layer.layers:
                inputs = self.trace_layer(sublayer, inputs)
            return inputs
        if is_builtin and hasattr(layer, "_nodes_by_depth"):
            return self._trace_graph(layer, inputs)
        if is_builtin and isinstance(layer, keras.layers.Wrapper):
            return self.trace_layer(layer.layer, inputs)

        producers, params = _merge(inputs), self._params_by_layer.get(id(layer), [])
        matrices = [x for x in params if _may_be_matmul(x)]
        if isinstance(layer, keras.layers.Embedding):
            if hasattr(layer, "tie_weights"):  # a ReversibleEmbedding also computes logits
                self._consume(producers, is_certain=False)
            return [frozenset()]
        if is_builtin and matrices and all(x.tensor.layout for x in matrices):
            self._consume(producers, is_certain=True)
            return [frozenset(id(x.modules[-1]) for x in matrices)]
        if (not is_builtin and any(not is_vector(x.tensor.shape) for x in params)) or matrices:
            return [self._trace_opaque_layer(layer, producers, has_matmul=bool(matrices))]
        if len(inputs) > 1:
            self.merged |= producers
        return [producers]

    def _trace_opaque_layer(self, layer: Any, inputs: Producers, *, has_matmul: bool) -> Producers:
        self._consume(inputs, is_certain=False)
        outputs = _merge([x for child in get_sublayers(layer) for x in self.trace_layer(child, [])])
        self.opaque_outputs |= {id(layer), *outputs}
        return outputs | {id(layer)} | (frozenset() if has_matmul else inputs)

    def _trace_graph(self, model: Any, inputs: list[Producers]) -> list[Producers]:
        producers = _assign_producers(model.inputs, inputs)
        for _, nodes in sorted(model._nodes_by_depth.items(), key=lambda item: -item[0]):
            for node in nodes:
                if not node.is_input:
                    node_inputs = [producers.get(id(x), frozenset()) for x in node.input_tensors]
                    outputs = self.trace_layer(node.operation, node_inputs)
                    producers |= _assign_producers(node.outputs, outputs)
        return [producers.get(id(x), frozenset()) for x in model.outputs]

    def _consume(self, producers: Producers, *, is_certain: bool) -> None:
        for layer_id in producers:
            self.consumed[layer_id] |= is_certain


def _may_be_matmul(param: ModelParam) -> bool:
    tensor = param.tensor
    return not tensor.role and bool(tensor.layout or not is_vector(tensor.shape))


def _merge(values: Sequence[Producers]) -> Producers:
    return frozenset().union(*values)


def _assign_producers(tensors: Sequence[Any], values: list[Producers]) -> dict[int, Producers]:
    values = values if len(values) == len(tensors) else [_merge(values)] * len(tensors)
    return dict(zip(map(id, tensors), values))
