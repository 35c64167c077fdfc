"""Static dataflow analysis: finds the layers whose output another layer consumes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from .interpreter import (
    AbstractInterpreter,
    AbstractValue,
    Function,
    Scope,
    find_method,
    join_values,
    merge_values,
)
from .layers import Layer, unwrap_module

# In an `AbstractValue`, a `Layer` represents its output. These markers say that the value depends
# on input data, and not only on parameters.
INPUT_DATA = "the model's input"
UNKNOWN_INPUT = "an input whose source is not known"


class Dataflow:
    """The result of abstract interpretation of the model that contains `layers`.

    Attributes:
        consumed: The layers whose output is an input of another layer.
        unresolved: The layers whose producers are unknown, because they were not reached from the
            model's input through methods with available source.
        unread_methods: The methods, as "Class.name", whose source was needed, but is missing or
            belongs only to a wrapper.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.consumed: set[Layer] = set()
        self.unresolved: set[Layer] = set()

        self._unreached = set(layers)
        self._layer_by_param = {param: layer for layer in layers for param in layer.params}
        self._layers_by_module: dict[nn.Module, list[Layer]] = defaultdict(list)
        for layer in layers:
            for module in layer.modules:
                self._layers_by_module[module].append(layer)
        self._interpreter = AbstractInterpreter(self._call)
        self.unread_methods = self._interpreter.unread_methods

        for module in self._layers_by_module:  # the model comes first
            if not self._is_reached(module):
                is_model = module is layers[0].modules[0]
                self._call(module, [AbstractValue({INPUT_DATA if is_model else UNKNOWN_INPUT})], {})
            self._interpret_other_methods(module)

    def _interpret_other_methods(self, module: nn.Module) -> None:
        """Interpret other public methods. An RL agent may have `act` and no `forward`."""
        matmuls = [layer for layer in self._layers_by_module[module] if not layer.is_embedding]
        for cls in type(module).__mro__:
            if cls is nn.Module or self._unreached.isdisjoint(matmuls):
                return
            for name in vars(cls):
                is_candidate = name != "forward" and not name.startswith("_")
                if is_candidate and (function := find_method(module, name)):
                    self._interpreter.run(function, [], {"**": AbstractValue({UNKNOWN_INPUT})})

    def _call(self, callee: Any, args: list[Any], kwargs: Scope) -> Any:
        if isinstance(callee, Function):
            return self._interpreter.run(callee, args, kwargs)
        if isinstance(callee, nn.Module):
            return self._call_module(unwrap_module(callee), args, kwargs)

        # Assume that an unknown function calls its callable arguments, as `checkpoint` does.
        inputs = merge_values(callee, *args, *kwargs.values())
        callees = {x for x in inputs if isinstance(x, (nn.Module, Function))}
        if callees:
            result = None
            for target in callees:
                result = join_values(
                    result, self._call(target, [AbstractValue(inputs - callees)], {})
                )
            return result
        # If its arguments include both parameters and data, assume that it is a matmul.
        layers = [self._layer_by_param[x] for x in inputs if x in self._layer_by_param]
        return (
            self._apply_layers(layers, inputs)
            if layers and inputs & {INPUT_DATA, UNKNOWN_INPUT}
            else inputs
        )

    def _call_module(self, module: nn.Module, args: list[Any], kwargs: Scope) -> Any:
        layers, inputs = self._layers_by_module.get(module), merge_values(*args, *kwargs.values())
        if not layers:
            return inputs
        if len(layers) == 1 and layers[0].modules[-1] is module:
            # An embedding takes indices, through which no gradient flows.
            return self._apply_layers(layers, AbstractValue() if layers[0].is_embedding else inputs)
        if all(layer.is_certain_hidden for layer in layers):  # skips most of a transformer
            return self._apply_layers(layers, inputs)

        forward = find_method(module, "forward")
        result = self._interpreter.run(forward, args, kwargs) if forward else None
        if self._is_reached(module):
            return result

        # The source is missing or delegates to other code, so each child's input is unknown.
        self._interpret_other_methods(module)
        is_container_model = forward is None and module is layers[0].modules[0]
        if not self._is_reached(module) and (is_container_model or _has_custom_forward(module)):
            self.unread_methods.add(
                forward.label if forward else f"{type(module).__name__}.forward"
            )
        child_inputs = AbstractValue({*inputs, UNKNOWN_INPUT})
        children = [child for child in module.children() if not self._is_reached(child)]
        outputs = [self._call(child, [child_inputs], {}) for child in children]
        direct_layers = [layer for layer in layers if layer.modules[-1] is module]
        return merge_values(
            inputs,
            *outputs,
            *(self._apply_layers([layer], child_inputs) for layer in direct_layers),
        )

    def _is_reached(self, module: nn.Module) -> bool:
        return not self._unreached.issuperset(self._layers_by_module.get(unwrap_module(module), ()))

    def _apply_layers(self, layers: Sequence[Layer], inputs: AbstractValue) -> AbstractValue:
        """Record that `layers` consume `inputs`, and return their output."""
        self.consumed.update(x for x in inputs if isinstance(x, Layer))
        if UNKNOWN_INPUT in inputs:
            self.unresolved.update(self._unreached.intersection(layers))
        self._unreached.difference_update(layers)
        return AbstractValue({INPUT_DATA, *layers})


def _has_custom_forward(module: nn.Module) -> bool:
    """Return False for torch's own modules, whose structure is known without their source."""
    forward = next(vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls))
    defining_module = str(getattr(forward, "__module__", ""))
    return "forward" in vars(module) or not defining_module.startswith("torch.nn.")
