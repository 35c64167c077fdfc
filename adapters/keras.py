"""MiMuon as a Keras 3 optimizer, on the JAX and torch backends."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import keras

from mimuon_core.arrays import Array, get_dtype_name
from mimuon_core.checkpoint.schema import FLAT_STEPS_TAKEN, FORMAT_VERSION, SKIPPED_STEPS
from mimuon_core.functional import get_nonfinite_names
from mimuon_core.options import Options
from mimuon_core.report import Report
from mimuon_core.routing import Tensor, layouts, route_layers, route_model
from mimuon_core.routing.overrides import Overrides
from mimuon_core.routing.route import Route
from mimuon_core.skip_monitor import SkipMonitor

from . import flat, keras_layers
from . import keras_runtime as runtime
from .arguments import append_argument_docs
from .option_attributes import add_option_attributes, require_same_state_options
from .serialization import encode_routes_json, read_saved_routes

__all__ = ["MiMuon"]


@keras.saving.register_keras_serializable("mimuon")
@add_option_attributes(lr_name="learning_rate")
@append_argument_docs
class MiMuon(keras.optimizers.Optimizer):  # type: ignore[misc]
    """A Keras optimizer: MiMuon for hidden matrices, and AdamW for other variables.

    If any gradient is non-finite, the whole step is skipped. Each option is also an attribute,
    which may be assigned between steps.

    Args:
        learning_rate: The learning rate of the hidden matrices, or a schedule. Start with 0.02.
        model: The model whose layers determine the routes. By default it is the model that is
            compiled with this optimizer, or else the outermost one that contains the variables.
        kwargs: The arguments of every Keras optimizer, such as `clipnorm` and `use_ema`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from mimuon.adapters.keras import MiMuon
        >>> layers = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
        >>> model = keras.Sequential([keras.Input((8,)), *layers])
        >>> model.compile(optimizer=MiMuon(learning_rate=0.02), loss="mse")
        >>> history = model.fit(np.eye(8), np.ones((8, 1)), batch_size=4, verbose=0)
        >>> report = model.optimizer.report()
        >>> report.step, [row.route for row in report.rows]
        (2, ['mimuon', 'adamw', 'adamw', 'adamw'])
    """

    _options: Options
    _is_compiled = False  # whether a compiled step has captured the options as constants

    def __init__(
        self,
        learning_rate: Any,
        *,
        momentum: float = Options.momentum,
        weight_decay: float = Options.weight_decay,
        tau: float | str = Options.tau,
        tau_ratio: float = Options.tau_ratio,
        fallback_rate: float = Options.fallback_rate,
        criterion: str = Options.criterion,
        check_every: int | None = Options.check_every,
        nesterov: bool = Options.nesterov,
        method: str = Options.method,
        ns_steps: int = Options.ns_steps,
        ns_coefficients: Any = Options.ns_coefficients,
        ns_dtype: Any = Options.ns_dtype,
        lr_scaling: str = Options.lr_scaling,
        normuon: bool = Options.normuon,
        cautious_weight_decay: bool = Options.cautious_weight_decay,
        momentum_dtype: Any = Options.momentum_dtype,
        adamw: Sequence[str] | None = None,
        layout: Mapping[str, str] | None = None,
        split: Mapping[str, Any] | None = None,
        adamw_lr_ratio: float | None = Options.adamw_lr_ratio,
        adamw_betas: tuple[float, float] = Options.adamw_betas,
        adamw_eps: float = Options.adamw_eps,
        adamw_weight_decay: float = Options.adamw_weight_decay,
        model: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        if model is not None and not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras model or layer, not a {type(model).__name__}.")
        is_scheduled = callable(learning_rate)
        weight_decay = weight_decay or 0.0  # Keras's built-in optimizers accept None for no decay
        options = Options.from_mapping({**locals(), "lr": 0 if is_scheduled else learning_rate})
        runtime.require_supported_runtime()
        # Keras assigns `weight_decay` in its constructor, and allows no assignment before that.
        object.__setattr__(self, "_options", options)
        learning_rate = learning_rate if is_scheduled else options.lr
        super().__init__(learning_rate, weight_decay=options.weight_decay, **kwargs)
        self._overrides = Overrides.checked(adamw, layout, split)
        self._overrides_json = json.dumps({"adamw": adamw, "layout": layout, "split": split})
        self._get_model = lambda: model  # Keras would save a layer attribute with the optimizer
        self._saved_routes: tuple[Route, ...] = ()
        self._routes: tuple[Route, ...] = ()
        self._variable_indices: list[int] = []  # each route's index in `_trainable_variables`
        self._state: dict[str, Any] = {}
        self._skip_monitor = SkipMonitor()
        self._step_counts = (0, 0)  # (taken, skipped), at the last read

    def _get_option(self, name: str) -> Any:
        return getattr(self._options, name)

    def _set_option(self, name: str, value: Any) -> None:
        value = 0.0 if name == "weight_decay" and value is None else value
        options = self._options.replace_checked(**{name: value})
        if options == self._options:
            return
        if self.built:
            require_same_state_options(self._options, options)
            options.require_support(runtime.make_backend(runtime.get_value(self._iterations)))
        self._options = options
        if self._is_compiled:
            runtime.invalidate_compiled_steps()
            self._is_compiled = False

    def build(self, variables: Sequence[Any]) -> None:
        """Route the variables, and initialize the state."""
        if self.built:
            return
        runtime.require_supported_runtime()
        # Keras overwrites the scales of a float8 layer directly, so they are not routed.
        routed_variables = [x for x in variables if not x.overwrite_with_gradient]
        if not routed_variables:  # `evaluate` builds the optimizer of a frozen model too
            super().build(list(variables))
            return
        routes = self._saved_routes
        if [route.shape for route in routes] != [tuple(x.shape) for x in routed_variables]:
            routes = self._route_variables(routed_variables)
        arrays = self._init_arrays(routes, routed_variables)

        super().build(list(variables))
        self._variable_indices = [self._get_variable_index(x) for x in routed_variables]
        self._set_state(routes, arrays)

    def _route_variables(self, variables: Sequence[Any]) -> tuple[Route, ...]:
        model, keys = self._get_model(), list(map(id, variables))
        models = keras_layers.find_models(variables, self) if model is None else [model]
        model_params = keras_layers.describe_models(models)
        if model is not None and {x.key for x in model_params}.isdisjoint(keys):
            raise ValueError(
                f"model={model.name!r} contains none of the optimizer's variables, such as "
                f"{variables[0].path!r}. Pass the model that is trained, or omit model."
            )
        tensors = _describe_variables(variables)
        return route_layers(
            tensors, self._overrides, layouts.infer_keras_layout, model_params, keys
        )

    def _get_routed_variables(self) -> list[Any]:
        return [self._trainable_variables[index] for index in self._variable_indices]

    def _init_arrays(self, routes: Sequence[Route], variables: Sequence[Any]) -> dict[str, Array]:
        params = list(map(runtime.get_value, variables))
        return flat.init_arrays(runtime.make_backend(params[0]), self._options, routes, params)

    def _set_state(self, routes: tuple[Route, ...], arrays: Mapping[str, Array]) -> None:
        """Replace the routes and all state variables."""
        for variable in self._state.values():
            self._untrack_variable(variable)
        variables = self._get_routed_variables()
        self._routes = routes
        self._state = {
            key: self._add_state_variable(key, x, variables) for key, x in arrays.items()
        }

    def _add_state_variable(self, key: str, value: Array, routed_variables: Sequence[Any]) -> Any:
        shape, layout = tuple(value.shape), None
        if (index := flat.get_tensor_index(key)) is not None:
            param = routed_variables[index]
            layout = getattr(param, "_layout", None) if tuple(param.shape) == shape else None
        # Keras may compile an initializer, so `value` is assigned after creation instead.
        variable = self.add_variable(
            shape, "zeros", get_dtype_name(value.dtype), layout=layout, name=key
        )
        variable.assign(value)
        return variable

    def _get_state_arrays(self) -> dict[str, Array]:
        return {key: runtime.get_value(variable) for key, variable in self._state.items()}

    def _sort_grads_by_route(self, grads: Any, variables: Any) -> list[Array | None]:
        """Return a gradient or None for each route."""
        indices = map(self._get_variable_index, variables)
        grad_by_index = dict(zip(indices, map(keras.ops.convert_to_tensor, grads)))
        return list(map(grad_by_index.get, self._variable_indices))

    @runtime.disable_torch_compile
    def _backend_apply_gradients(self, grads: Any, trainable_variables: Any) -> None:
        """Run Keras's gradient accumulation, clipping and update, then check for skipped steps."""
        super()._backend_apply_gradients(grads, trainable_variables)
        step_count = runtime.get_value(self._state[FLAT_STEPS_TAKEN])
        if runtime.is_traced(step_count):
            self._is_compiled = True
        elif runtime.is_readable(step_count):
            self._check_skipped_steps(grads, trainable_variables)

    def _apply_weight_decay(self, variables: Any) -> None:
        """Do nothing: `_backend_update_step` applies weight decay, unless the step is skipped."""

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        """Update all variables at once. Keras calls this after it has clipped the gradients."""
        routed_variables = self._get_routed_variables()
        params, arrays = list(map(runtime.get_value, routed_variables)), self._get_state_arrays()
        deltas, new_state = runtime.compute_update(
            replace(self._options, lr=keras.ops.convert_to_tensor(learning_rate)),
            tuple(self._routes),
            tuple(map(self._use_weight_decay, routed_variables)),
            self._sort_grads_by_route(grads, variables),
            flat.unflatten_state(arrays, len(routed_variables)),
            params,
        )
        for key, value in flat.record_step(arrays, new_state).items():
            if value is not arrays[key]:
                self._state[key].assign(value)
        for variable, param, delta in zip(routed_variables, params, deltas):
            if delta is not None:
                variable.assign(param + delta)

    def finalize_variable_values(self, var_list: Any) -> None:
        """Also warn about skipped compiled steps. Keras calls this at the end of `fit`."""
        super().finalize_variable_values(var_list)
        if self._state:
            self._check_skipped_steps([], [])

    def _read_step_counts(self) -> tuple[int, int]:
        taken_count, skipped_count = (
            runtime.get_value(self._state[x]) for x in (FLAT_STEPS_TAKEN, SKIPPED_STEPS)
        )
        return taken_count.item(), skipped_count.item()

    def _check_skipped_steps(self, grads: Any, variables: Any) -> None:
        def get_names() -> list[str]:
            backend = runtime.make_backend(runtime.get_value(self._iterations))
            return get_nonfinite_names(
                backend, self._routes, self._sort_grads_by_route(grads, variables)
            )

        previous_counts, self._step_counts = self._step_counts, self._read_step_counts()
        taken_count, skipped_count = (
            max(0, new - old) for new, old in zip(self._step_counts, previous_counts)
        )
        self._skip_monitor.check_steps(taken_count, skipped_count, self._step_counts[1], get_names)

    def report(self) -> Report:
        """Return each matrix's route, RMS, update ratio, last gap, tau and orthogonalized fraction.

        Synchronizes. Raises ValueError if the optimizer is not built.
        """
        if not self.built:
            raise ValueError(
                "report() needs a built optimizer. Take a step first, or call "
                "optimizer.build(model.trainable_variables)."
            )
        return (
            flat.build_report(self._routes, self._get_state_arrays()) if self._state else Report(())
        )

    def load_own_variables(self, store: Any) -> None:
        """Load the state from a Keras file, or raise ValueError and leave the state unchanged."""
        values = [store[str(i)][...] for i in range(len(store.keys()))]
        self._adopt_saved_routes(values)
        # Keras skips another optimizer's state with a warning, so that the model's weights load.
        if len(values) == len(self.variables) or self._has_matching_model_arrays(values):
            self._require_valid_state(values)
        super().load_own_variables(store)
        self._reset_step_counts()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Set the state from arrays ordered like `variables`, or raise ValueError if corrupt."""
        self._adopt_saved_routes(weights)
        self._require_valid_state(weights)
        super().set_weights(weights)
        self._reset_step_counts()

    def _adopt_saved_routes(self, values: Sequence[Any]) -> None:
        """Switch to the routes from names, if `values` is a valid state only for those.

        A weights file has no routes, and releases up to 0.3.0 did not read layer types.
        """
        saved_shapes = [tuple(x.shape) for x in values]
        if not self._state or saved_shapes == [tuple(x.shape) for x in self.variables]:
            return
        variables = self._get_routed_variables()
        start = len(self.variables) - len(self._state)  # Keras's own variables come first
        for routes in _list_routes_from_names(_describe_variables(variables), self._overrides):
            arrays = self._init_arrays(routes, variables)
            if saved_shapes[start:] == [tuple(x.shape) for x in arrays.values()]:
                saved_arrays = map(keras.ops.convert_to_numpy, values[start:])
                flat.require_valid(dict(zip(arrays, saved_arrays)), routes)
                self._set_state(routes, arrays)
                if self._is_compiled:
                    runtime.invalidate_compiled_steps()
                return

    def _map_values_to_keys(self, values: Sequence[Any]) -> dict[str, Any]:
        """Return MiMuon's state arrays by key, from a list in the order of `variables`."""
        value_by_id = dict(zip(map(id, self.variables), values))
        return {key: value_by_id.get(id(variable)) for key, variable in self._state.items()}

    def _has_matching_model_arrays(self, values: Sequence[Any]) -> bool:
        """Return whether `values` has all of MiMuon's model-level arrays, with matching shapes."""
        return all(
            x is not None and tuple(x.shape) == tuple(self._state[key].shape)
            for key, x in self._map_values_to_keys(values).items()
            if flat.get_tensor_index(key) is None
        )

    def _require_valid_state(self, values: Sequence[Any]) -> None:
        if self._state:
            arrays = self._map_values_to_keys(list(map(keras.ops.convert_to_numpy, values)))
            flat.require_valid(arrays, self._routes, *self._state)

    def _reset_step_counts(self) -> None:
        if self._state:
            self._step_counts = self._read_step_counts()

    def get_config(self) -> dict[str, Any]:
        """Return the config. It includes the routes, so that they do not change across releases."""
        options = {name: x for name, x in asdict(self._options).items() if name != "lr"}
        routes = encode_routes_json(self._routes if self.built else self._saved_routes)
        metadata = {"routes": routes, "format_version": FORMAT_VERSION}
        return super().get_config() | options | json.loads(self._overrides_json) | metadata

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> MiMuon:
        """Return an optimizer with the options and routes that `get_config` saved."""
        config = dict(config)
        routes = read_saved_routes(
            config.pop("format_version", FORMAT_VERSION), config.pop("routes", "[]")
        )
        optimizer = super().from_config(config, custom_objects)
        optimizer._saved_routes = routes
        return optimizer


def _describe_variables(variables: Sequence[Any]) -> list[Tensor]:
    return [Tensor(x.path, tuple(x.shape), x.dtype) for x in variables]


def _list_routes_from_names(tensors: list[Tensor], overrides: Overrides) -> list[tuple[Route, ...]]:
    """Return the routes that a state saved without layer types may have."""
    try:
        routes = route_layers(tensors, overrides, layouts.infer_keras_layout)
        # Releases up to 0.3.0 searched the names for heads again, after marking the final layers.
        marked_tensors = [
            replace(x, role="head", is_guess=route.reason != "head")
            if route.reason.startswith("head")
            else x
            for x, route in zip(tensors, routes)
        ]
        return [route_model(marked_tensors, overrides, layouts.infer_keras_layout), routes]
    except ValueError:  # names alone are ambiguous, so no such state exists
        return []
