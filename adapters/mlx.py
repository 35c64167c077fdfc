"""MiMuon as an MLX optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from mimuon.backends.mlx import MlxBackend, is_traced
from mimuon_core import functional, mixed_precision
from mimuon_core.checkpoint.schema import FORMAT_VERSION, SKIPPED_STEPS
from mimuon_core.functional import get_nonfinite_names
from mimuon_core.options import SCHEDULABLE_OPTIONS, Options
from mimuon_core.report import Report
from mimuon_core.routing import layouts, route_layers
from mimuon_core.routing.layers import ModelParam
from mimuon_core.routing.overrides import Overrides
from mimuon_core.routing.route import Route
from mimuon_core.skip_monitor import SkipMonitor

from . import flat, mlx_layers
from .arguments import append_argument_docs
from .mlx_options import OPTION_KEYS, OptionStore, Schedule, encode_text
from .option_attributes import add_option_attributes, require_same_state_options
from .serialization import encode_routes_json, read_saved_routes, require_keys

__all__ = ["MiMuon"]

_DTYPE_MISMATCH_HINT = "Restore the model's original dtypes, or make a new optimizer."
_KEYS_BEFORE_INIT = {"step", *OPTION_KEYS}
_NORM_CRITERION_NOTE = (
    "mx.compile cannot skip the eigensolver on steps without a gap test, so tau='auto' uses "
    "criterion='norm', and the gap column shows norms."
)

ScalarOrSchedule: TypeAlias = float | Schedule


@add_option_attributes(lr_name="learning_rate")
@append_argument_docs
class MiMuon(Optimizer):  # type: ignore[misc]
    """An MLX optimizer: MiMuon for hidden matrices, and AdamW for other parameters.

    Call `update(model, gradients)`. If any gradient is non-finite, the whole step is skipped. Each
    option is also an attribute, which may be assigned between steps. `momentum`, `weight_decay`,
    `adamw_lr_ratio` and `adamw_weight_decay` also accept schedules.

    Args:
        learning_rate: The learning rate of the hidden matrices, or a schedule. Start with 0.02.
        model: The model whose layers determine the routes. By default it is the module that
            `update` receives, or the one that holds the arrays of a parameter tree.

    Example:
        >>> import mlx.core as mx
        >>> from mlx import nn
        >>> from mimuon.adapters.mlx import MiMuon
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
        >>> optimizer = MiMuon(learning_rate=0.02)
        >>> def compute_loss(inputs, targets):
        ...     return nn.losses.mse_loss(model(inputs), targets)
        >>> loss, grads = nn.value_and_grad(model, compute_loss)(mx.eye(8), mx.ones((8, 1)))
        >>> optimizer.update(model, grads)
        >>> report = optimizer.report()
        >>> report.step, [row.name for row in report.rows if row.route == "mimuon"]
        (1, ['layers.0.weight'])
    """

    _state: dict[str, Any]

    def __init__(
        self,
        learning_rate: ScalarOrSchedule,
        *,
        momentum: ScalarOrSchedule = Options.momentum,
        weight_decay: ScalarOrSchedule = Options.weight_decay,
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
        adamw_lr_ratio: ScalarOrSchedule | None = Options.adamw_lr_ratio,
        adamw_betas: tuple[float, float] = Options.adamw_betas,
        adamw_eps: float = Options.adamw_eps,
        adamw_weight_decay: ScalarOrSchedule = Options.adamw_weight_decay,
        model: nn.Module | None = None,
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be an mlx.nn.Module, not a {type(model).__name__}.")
        arguments = {**locals(), "lr": learning_rate}
        schedules = {
            name: arguments[name] for name in SCHEDULABLE_OPTIONS if callable(arguments[name])
        }
        self._store = OptionStore(Options.from_mapping(arguments | dict.fromkeys(schedules, 0)))
        self._overrides = Overrides.checked(adamw, layout, split)
        super().__init__()
        self._model = model
        self._found_model: nn.Module | None = None  # from `init`, until the routes are final
        self._routes: tuple[Route, ...] = ()
        self._has_final_routes = False  # True once a step is taken or a state is loaded
        self._skip_monitor = SkipMonitor()
        for name, value in ({"lr": self._store.options.lr} | schedules).items():
            self._set_option(name, value)

    @property
    def learning_rate(self) -> mx.array:
        """The learning rate of the hidden matrices. Assign a number or a schedule."""
        return self._state["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: ScalarOrSchedule) -> None:
        if isinstance(value, mx.array) and "lr" not in self._store.schedules:
            # `value` may be traced, so it is not validated.
            self._state["learning_rate"] = value
        else:
            self._set_option("lr", value)

    def _get_option(self, name: str) -> Any:
        return self._store.get(self._state, name)

    def _set_option(self, name: str, value: Any) -> None:
        def validate(options: Options) -> None:
            options.require_support(MlxBackend())
            if self._has_final_routes:
                require_same_state_options(self._store.options, options)

        self._store.set(self._state, name, value, validate)

    def init(self, parameters: Any) -> None:
        """Initialize the state before the first step, from a model or its trainable parameters."""
        is_model = isinstance(parameters, nn.Module)
        params = _flatten_tree(parameters.trainable_parameters() if is_model else parameters)
        if params and not self._has_final_routes:
            self._init_state(params, parameters)

    def _route_params(self, params: dict[str, mx.array], parameters: Any) -> tuple[Route, ...]:
        """Return the routes that `params` have in the model, or else in the tree `parameters`."""
        model, prefix = self._model, ""
        if model is not None:  # `parameters` may be one of its submodules
            prefix = next((f"{p}." for p, x in model.named_modules() if p and x is parameters), "")
        elif isinstance(parameters, nn.Module):
            model = parameters
        else:
            model = self._found_model  # `params` may be traced copies of its arrays by now
            if model is None or not params.keys() <= _get_all_parameters(model).keys():
                model = self._found_model = mlx_layers.find_model(params)

        tensors = [mlx_layers.describe_tensor(name, x) for name, x in params.items()]
        keys = [prefix + name for name in params]
        if model is None:
            model_params = [
                ModelParam(name, mlx_layers.describe_tensor(name, x))
                for name, x in _flatten_tree(parameters).items()
                if isinstance(x, mx.array)
            ]
        else:
            model_params = mlx_layers.describe_model(model)
        shapes = {x.key: x.tensor.shape for x in model_params}
        for key, tensor in zip(keys, tensors):
            if shapes.get(key) != tensor.shape:
                raise ValueError(
                    f"The model has no parameter {key!r} of shape {tensor.shape}. Pass the module "
                    "whose parameters are trained as model, and to init."
                )
        convention = layouts.infer_outputs_first_layout
        return route_layers(tensors, self._overrides, convention, model_params, keys)

    def _init_state(self, params: dict[str, mx.array], parameters: Any) -> None:
        routes = self._route_params(params, parameters)
        arrays = flat.init_arrays(MlxBackend(), self._store.options, routes, list(params.values()))
        arrays["format_version"] = mx.array(FORMAT_VERSION)

        # mx.compile captures `_state` by identity, and retraces only if its shapes change. Arrays
        # from `init` must be reused: a replacement would be a constant in every compiled step.
        for key in self._state.keys() - _KEYS_BEFORE_INIT - {"routes"}:
            old, new = self._state[key], arrays.get(key)
            if new is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
                arrays[key] = old
            elif new is None:
                del self._state[key]
        self._state.update(arrays, routes=encode_text(encode_routes_json(routes)))
        self._routes = routes

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        """Return the updated parameters, in the structure of `gradients`.

        Args:
            parameters: The model, or a tree of its arrays.
        """
        grads_by_name = {name: x for name, x in _flatten_tree(gradients).items() if x is not None}
        if not grads_by_name:  # as from a MultiOptimizer whose filter matches nothing
            return tree_map(lambda _, x: x, gradients, parameters)
        is_compiling = is_traced([self._state, grads_by_name])
        if not self._has_final_routes:
            # Route again, since `init` may have received only the parameters and not the model.
            names = [route.name for route in self._routes]
            all_params = _get_all_parameters(parameters)
            if not grads_by_name.keys() <= set(names) <= all_params.keys():
                names = list(grads_by_name)
            self._init_state({name: all_params[name] for name in names}, parameters)
        params = self._get_routed_params(parameters, grads_by_name)
        state = flat.unflatten_state(self._state, len(params))
        mixed_precision.require_compensations(
            self._routes, list(params.values()), state.compensations, _DTYPE_MISMATCH_HINT
        )
        ordered_grads = list(map(grads_by_name.get, params))

        self._store.is_compiled |= is_compiling
        backend = MlxBackend(is_compiling=is_compiling)
        options = self._store.prepare_step(self._state)
        deltas, new_state = functional.update(
            backend, options, self._routes, ordered_grads, state, list(params.values())
        )
        self._state.update(flat.record_step(self._state, new_state), step=self.step + 1)
        self._has_final_routes, self._found_model = True, None

        if not is_compiling:
            taken_count = (new_state.step - state.step).item()
            get_names = partial(get_nonfinite_names, backend, self._routes, ordered_grads)
            total_skipped_count = self._state[SKIPPED_STEPS].item()
            self._skip_monitor.check_steps(
                taken_count, 1 - taken_count, total_skipped_count, get_names
            )
        new_params = {
            name: x if delta is None else (x + delta).astype(x.dtype)
            for (name, x), delta in zip(params.items(), deltas)
        }
        return tree_map_with_path(lambda name, _: new_params[name], gradients)

    def _get_routed_params(
        self, parameters: Any, grads_by_name: dict[str, Any]
    ) -> dict[str, mx.array]:
        """Return the routed parameters in route order. Raise ValueError if they do not match."""
        all_params = _get_all_parameters(parameters)
        shapes = {route.name: route.shape for route in self._routes}
        for name in (*grads_by_name, *shapes):
            if name not in all_params or all_params[name].shape != shapes.get(name):
                raise ValueError(
                    f"The optimizer's state does not match the parameter {name!r}. If you have "
                    "unfrozen or changed it, or the state is for another model, make a new "
                    "optimizer. To alternate between subsets of the parameters, call init(model) "
                    "before the first step."
                )
        return {name: all_params[name] for name in shapes}

    @property
    def state(self) -> dict[str, Any]:
        """A dict of arrays, which `mx.save_safetensors` can save. Assign a loaded one to resume."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        routes: tuple[Route, ...] = ()
        if state.keys() - _KEYS_BEFORE_INIT:
            version, text = state.get("format_version"), state.get("routes", mx.array([]))
            routes = read_saved_routes(
                None if version is None else version.item(), bytes(text.tolist())
            )
            flat.require_valid(state, routes)
        require_keys(state, "step")
        self._store.load(self._state, state)
        self._state, self._routes, self._has_final_routes = state, routes, bool(routes)

    def report(self) -> Report:
        """Return each matrix's route, RMS, update ratio, last gap, tau and orthogonalized fraction.

        Synchronizes. Raises ValueError if the state is not initialized.
        """
        if not self._routes:
            raise ValueError("report() needs a state. Take a step first, or call init(model).")
        report = flat.build_report(self._routes, self._state)
        notes = [report.note, _NORM_CRITERION_NOTE if self._store.uses_norm_criterion() else None]
        return replace(report, note=" Also, ".join(filter(None, notes)) or None)


def _flatten_tree(tree: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(tree))


def _get_all_parameters(tree: Any) -> dict[str, mx.array]:
    return _flatten_tree(tree.parameters() if isinstance(tree, nn.Module) else tree)
