"""Classification of layers as output heads or hidden layers, for every framework."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from . import naming


class Classification(NamedTuple):
    """Whether a layer is an output head, and whether that is certain or only heuristic."""

    is_head: bool
    is_certain: bool


class LayerInfo(NamedTuple):
    """A layer's name and widths, and the evidence about it. None means unknown."""

    name: str
    input_width: int
    output_width: int
    is_consumed: bool | None = None  # whether a later layer probably consumes its output
    is_final: bool | None = None  # whether it is one of the model's last layers
    is_block_interior: bool = False  # makes a classification as hidden certain
    module_classification: Classification | None = None  # overrides all other evidence


class HeadClassifier:
    """Classifies a layer as a head if no layer consumes its output, or by name if that is unknown.

    Args:
        layers: The layers whose names and widths are compared with each other.
        is_ordered: Whether the layers of each module are listed in execution order.
    """

    def __init__(self, layers: Iterable[LayerInfo], *, is_ordered: bool) -> None:
        unique_layers = {layer.name: layer for layer in layers}.values()
        self._head_names = _find_named_heads(unique_layers, is_ordered=is_ordered)
        self._hidden_input_widths = {
            layer.input_width for layer in unique_layers if layer.name not in self._head_names
        }

    def classify_layer(self, layer: LayerInfo) -> Classification:
        """Return whether `layer` is a head, and whether that result is certain."""
        if layer.module_classification is not None:
            return layer.module_classification
        is_consumed, is_final = layer.is_consumed, layer.is_final
        if is_consumed is None:
            is_consumed = not is_final and layer.name not in self._head_names
        if is_consumed:
            return Classification(is_head=False, is_certain=layer.is_block_interior)
        if is_final is None:
            is_final = layer.output_width not in self._hidden_input_widths
        is_certain = naming.is_certain_head(layer.name, is_final=is_final)
        return Classification(is_head=True, is_certain=is_certain)


def _find_named_heads(layers: Iterable[LayerInfo], *, is_ordered: bool) -> set[str]:
    """Return the names of the last layers in each module that is named like a head."""
    layers_by_module = defaultdict(list)
    for layer in layers:
        if module_path := naming.find_head_module(layer.name):
            layers_by_module[module_path].append(layer)
    names: set[str] = set()
    for members in layers_by_module.values():
        if is_ordered or all(re.search(r"\d", layer.name) for layer in members):
            heads = members[-1:]
        else:
            heads = [layer for layer in members if not _has_matching_input(layer, members)]
        names.update(layer.name for layer in heads or members)
    return names


def _has_matching_input(layer: LayerInfo, candidates: Iterable[LayerInfo]) -> bool:
    return any(x.input_width == layer.output_width for x in candidates if x is not layer)
