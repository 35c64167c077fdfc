"""Builds the routing metadata of a torch model's parameters: names, roles and layouts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from mimuon_core.arrays import get_dtype_name
from mimuon_core.routing import Tensor, apply_classification
from mimuon_core.routing.heads import Classification, HeadClassifier
from mimuon_core.routing.layouts import ShapeIndex

from .dataflow import Dataflow
from .heads import collect_evidence
from .layers import WRAPPER_NAMES, ParamLocation, find_layers
from .param_info import infer_param_info
from .trainable import is_trainable

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_MAX_LISTED_METHODS = 3


class _CacheEntry(NamedTuple):
    """A model's cached analysis. It is keyed by `id`, so it keeps no module or parameter alive."""

    unclaimed: dict[int, Tensor]  # the parameters that no optimizer has requested yet
    child_ids: dict[int, tuple[int, ...]]  # the ids of each module's children
    names: frozenset[str]
    unread_methods: frozenset[str]


_analysis_cache: WeakKeyDictionary[nn.Module, _CacheEntry] = WeakKeyDictionary()


class ModelDescription:
    """The routing metadata of a model's parameters, for one optimizer.

    The analysis takes time proportional to the model's size, so optimizers over disjoint subsets
    of its parameters share one cache entry. The model is analyzed again if a parameter is requested
    twice, or if the modules that contain it have changed.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        # None unless this instance ran the analysis itself.
        self._tensors_by_id: dict[int, Tensor] | None = None
        self._tensors_by_name: dict[str, Tensor] = {}

    @property
    def names(self) -> frozenset[str]:
        """Every name by which a pattern may match one of the model's parameters."""
        return frozenset() if self._model is None else _analysis_cache[self._model].names

    def describe_param(self, param: torch.Tensor) -> Tensor | None:
        """Return the metadata of `param`, or None if it does not belong to the model."""
        model = self._model
        if model is None:
            return None
        if self._tensors_by_id is None and not _is_cache_valid(model, param):
            self._tensors_by_id, unread_methods = describe_model(model)
            _analysis_cache[model] = _CacheEntry(
                unclaimed=dict(self._tensors_by_id),
                child_ids={id(module): _get_child_ids(module) for module in model.modules()},
                names=frozenset(name for x in self._tensors_by_id.values() for name in x.aliases),
                unread_methods=unread_methods,
            )
        tensor = _analysis_cache[model].unclaimed.pop(id(param), None)
        if self._tensors_by_id is not None:
            tensor = self._tensors_by_id.get(id(param))
        return tensor and _refresh_metadata(tensor, param)

    def find_param_by_name(self, tensor: Tensor, param: torch.Tensor) -> Tensor | None:
        """Return the metadata of the parameter with the name and shape of `tensor`, or None.

        A pipeline stage often holds copies of the parameters, so a lookup by identity fails.
        """
        if self._tensors_by_id is None:
            return None
        if not self._tensors_by_name:
            self._tensors_by_name = {
                name: x for x in self._tensors_by_id.values() for name in x.aliases
            }
        candidate = self._tensors_by_name.get(tensor.name)
        if candidate is None or candidate.shape != tensor.shape:
            return None
        return _refresh_metadata(replace(candidate, name=tensor.name), param)


def describe_missing_source(models: Iterable[object]) -> str | None:
    """Return the report's note on routes that were found without source, or None if none were.

    Args:
        models: The modules that a `ModelDescription` has just analyzed. Other objects are ignored.
    """
    entries = [
        _analysis_cache[x] for x in models if isinstance(x, nn.Module) and x in _analysis_cache
    ]
    methods = sorted({label for entry in entries for label in entry.unread_methods})
    if not methods:
        return None
    listed = ", ".join(methods[:_MAX_LISTED_METHODS])
    if methods[_MAX_LISTED_METHODS:]:
        listed += f" and {len(methods) - _MAX_LISTED_METHODS} more"
    return (
        f"routes were found without source for {listed}: it is missing, has changed since import, "
        "or only calls other code. Heads were guessed from the layers' order and widths, so check "
        "them, and correct any with adamw= or layout=."
    )


def _is_cache_valid(model: nn.Module, param: torch.Tensor) -> bool:
    """Return whether `param` is unclaimed, and its shape and ancestors match the cache."""
    entry = _analysis_cache.get(model)
    if entry is None or id(param) not in entry.unclaimed:
        return False
    tensor = entry.unclaimed[id(param)]
    module: Any = model
    relative_name = tensor.aliases[0]  # its full name
    while entry.child_ids.get(id(module)) == _get_child_ids(module):
        child_name, _, suffix = relative_name.partition(".")
        if child_name not in module._modules:
            is_same_param = (
                relative_name in module._parameters and module._parameters[relative_name] is param
            )
            return is_same_param and _get_shape(param) == tensor.shape
        module, relative_name = module._modules[child_name], suffix
    return False


def _get_child_ids(module: nn.Module) -> tuple[int, ...]:
    return tuple(map(id, module._modules.values()))


def describe_standalone_param(name: str, param: torch.Tensor) -> Tensor:
    """Return the metadata of `param` without any information from its module."""
    if not isinstance(param, torch.Tensor):
        raise TypeError(f"Parameter {name!r} is a {type(param).__name__}, not a tensor.")
    unwrapped_name = _remove_wrapper_names(name)
    return _refresh_metadata(Tensor(unwrapped_name, _get_shape(param), aliases=(name,)), param)


def _refresh_metadata(tensor: Tensor, param: torch.Tensor) -> Tensor:
    """Return `tensor` with the current dtype and frozen state of `param`."""
    if not is_trainable(tensor.name, param):
        tensor = replace(tensor, role="frozen", is_guess=False)
    return replace(tensor, dtype=get_dtype_name(param.dtype), frozen=not param.requires_grad)


def _get_shape(param: torch.Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(param) else tuple(param.shape)


def _remove_wrapper_names(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def describe_model(model: nn.Module) -> tuple[dict[int, Tensor], frozenset[str]]:
    """Analyze `model` without running it.

    Returns:
        Each parameter's metadata, keyed by `id`; and the methods whose source was not available.

    Raises:
        TypeError: If `model` contains Keras layers.
    """
    classes = {
        cls for module_type in set(map(type, model.modules())) for cls in module_type.__mro__
    }
    if any(cls.__module__.startswith("keras.") for cls in classes):
        raise TypeError(
            "This model has Keras layers, whose axis order differs from torch's. Use "
            "mimuon.adapters.keras.MiMuon for it."
        )
    locations = list(_iterate_param_locations(model))
    shapes = ShapeIndex({location.name: _get_shape(location.param) for location in locations})
    output_embeddings = _find_output_embeddings(model)
    tensors = [infer_param_info(location, shapes) for location in locations]

    tensors_by_id: dict[int, Tensor] = {}
    for location, tensor in zip(locations, tensors):
        if location.param in output_embeddings and tensor.role is None:
            tensor = replace(tensor, role="head", is_guess=False)
        # A tied parameter occurs once per name. A role takes precedence over a layout.
        merged = tensors_by_id.setdefault(id(location.param), tensor)
        if tensor.role and not merged.role:
            merged = replace(merged, role=tensor.role, is_guess=tensor.is_guess)
        aliases = (*merged.aliases, location.full_name, location.name)
        tensors_by_id[id(location.param)] = replace(merged, aliases=aliases)

    layers = find_layers(locations, tensors)
    dataflow = Dataflow(layers)
    evidence = collect_evidence(layers, dataflow)
    classifier = HeadClassifier(evidence.values(), is_ordered=True)
    classifications: dict[int, Classification] = {}
    for layer, info in evidence.items():
        for param_id in map(id, layer.params):
            # A tied weight is hidden if any of its layers is.
            if param_id not in classifications or classifications[param_id].is_head:
                classifications[param_id] = classifier.classify_layer(info)
    tensors_by_id |= {
        param_id: apply_classification(tensors_by_id[param_id], x)
        for param_id, x in classifications.items()
    }
    return tensors_by_id, frozenset(dataflow.unread_methods)


def _iterate_param_locations(model: nn.Module) -> Iterator[ParamLocation]:
    """Yield each parameter's location. A tied parameter has several."""
    modules = dict(nn.Module.named_modules(model, remove_duplicate=False))
    # Some wrappers omit their prefix from their parameters' names.
    modules |= {_remove_wrapper_names(name): module for name, module in modules.items()}
    wrapper_depth = 1 if isinstance(unwrap_compiled(model), _WRAPPERS) else 0
    placeholder = nn.Module()  # for containers that hold parameters without their modules

    for full_name, param in _list_named_params(model):
        parts = _remove_wrapper_names(full_name).split(".")
        *path, attribute_name = parts
        if "parametrizations" in path:  # a.parametrizations.weight.original represents a.weight
            depth = path.index("parametrizations")
            path, attribute_name = path[:depth], parts[depth + 1]
        ancestors = [
            modules.get(".".join(path[:depth]), placeholder) for depth in range(len(path) + 1)
        ]
        yield ParamLocation(
            param,
            full_name,
            name=".".join(parts[wrapper_depth:]),
            path=tuple(path[wrapper_depth:]),
            attribute_name=attribute_name,
            modules=tuple(ancestors[wrapper_depth:]),
        )


def _list_named_params(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    try:
        return list(model.named_parameters(remove_duplicate=False))
    except TypeError:  # a subclass overrides the method without `remove_duplicate`
        listed_params = set(model.parameters())
        all_named_params = nn.Module.named_parameters(model, remove_duplicate=False)
        return [(name, x) for name, x in all_named_params if x in listed_params] or list(
            model.named_parameters()
        )


def _find_output_embeddings(model: nn.Module) -> set[torch.Tensor]:
    head_params: set[torch.Tensor] = set()
    for module in model.modules():
        getter = getattr(type(module), "get_output_embeddings", None)
        if getter and isinstance(head := getter(module), nn.Module):
            head_params.update(head.parameters())
    return head_params


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` has wrapped, or `model` if it is not compiled."""
    return getattr(model, "_orig_mod", model)
