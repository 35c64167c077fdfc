"""The base class of the NumPy and CuPy optimizers, which differ only in their backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from mimuon.backends.inplace import InPlaceBackend
from mimuon.backends.ndarray import find_overlapping_pairs
from mimuon_core.arrays import Array, get_dtype_name
from mimuon_core.checkpoint.schema import (
    FORMAT_VERSION,
    PICKLED_ATTRIBUTE_KEYS,
    SKIPPED_STEPS,
    ParameterState,
)
from mimuon_core.options import STATE_OPTIONS, Options
from mimuon_core.report import Report
from mimuon_core.routing import Tensor, route_model
from mimuon_core.routing.overrides import Overrides
from mimuon_core.routing.route import Route, describe_param
from mimuon_core.skip_monitor import DeviceSkipMonitor

from .executor import Executor, get_plan_options
from .option_attributes import add_option_attributes
from .reporting import ParamRecord, build_report
from .serialization import (
    encode_routes_json,
    init_parameter_state,
    read_saved_routes,
    require_keys,
    restore_parameter_state,
)


@add_option_attributes(lr_name="lr")
class ArrayOptimizer(ABC):
    """An optimizer that updates ndarrays in place. Its public subclasses document the arguments."""

    def __init__(
        self,
        params: Mapping[Any, Any] | Sequence[Any],
        lr: float,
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
    ) -> None:
        self._options = Options.from_mapping(locals())
        self._params = _flatten_tree("params", params)
        if not self._params:
            raise ValueError("params is empty: pass the arrays to train.")
        name_by_id: dict[int, str] = {}
        for name, param in self._params.items():
            self._as_ndarray(f"The parameter {name!r}", param)
            if not getattr(param.flags, "writeable", True):
                raise ValueError(
                    f"The {describe_param(name, param.shape)} is read-only: pass a copy."
                )
            if (first_name := name_by_id.setdefault(id(param), name)) != name:
                raise ValueError(
                    f"The parameters {first_name!r} and {name!r} are the same array. Pass it once, "
                    "with the sum of its gradients."
                )
        tensors = [
            Tensor(name, param.shape, get_dtype_name(param.dtype))
            for name, param in self._params.items()
        ]
        self._routes = route_model(tensors, Overrides.checked(adamw, layout, split))
        self._states = []
        for route, param in zip(self._routes, self._params.values()):
            backend = self._get_backend(param)
            with backend.use_device():
                array = self._as_ndarray("", param)
                self._states.append(init_parameter_state(backend, self._options, route, array))
        self._counters = {SKIPPED_STEPS: 0}
        self._param_arrays = [self._as_ndarray("", x) for x in self._params.values()]
        self._skip_monitor = DeviceSkipMonitor()
        self._executor = self._make_executor()

    def _make_executor(self) -> Executor:
        param_arrays = self._param_arrays
        options = [self._options] * len(param_arrays)
        executor = Executor(self._get_backend, self._routes, options, param_arrays, self._states)
        executor.check_memory_overlap(param_arrays, find_overlapping_pairs)
        return executor

    @property
    def lr(self) -> float:
        """The learning rate, which may be set between steps."""
        return self._options.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._set_option("lr", value)

    def _get_option(self, name: str) -> Any:
        return getattr(self._options, name)

    def _set_option(self, name: str, value: Any) -> None:
        options = self._options.replace_checked(**{name: value})
        if get_plan_options(options) == get_plan_options(self._options):
            self._options = options
            return
        options.require_support(self._get_backend(self._param_arrays[0]))
        if name in STATE_OPTIONS:
            self._states = self._restore_states(options, self._routes, self._states)
        self._options = options
        self._executor = self._make_executor()

    def step(self, grads: Mapping[Any, Any] | Sequence[Any]) -> None:
        """Update the parameters in place.

        Args:
            grads: The gradients, in the structure of `params`. A parameter whose gradient is None
                is not updated.
        """
        grads_by_name = _flatten_tree("grads", grads)
        if unmatched_names := sorted(grads_by_name.keys() ^ self._params.keys()):
            raise ValueError(
                f"grads and params differ in {', '.join(map(repr, unmatched_names[:3]))}. Pass one "
                "gradient per parameter, or None to skip that parameter."
            )
        param_arrays = self._param_arrays
        ordered_grads = [grads_by_name[name] for name in self._params]
        for i, (route, param, grad) in enumerate(zip(self._routes, param_arrays, ordered_grads)):
            if grad is None:
                continue
            if type(grad) is not type(param):
                description = f"The gradient for {route.label}"
                with self._get_backend(param).use_device():
                    ordered_grads[i] = grad = self._as_ndarray(description, grad, allow_scalar=True)
            route.require_matching_gradient(grad)
            if self._get_backend(grad) is not self._get_backend(param):
                raise ValueError(
                    f"The gradient for {route.label} is on another device. Move it to the "
                    "parameter's device."
                )
        options = [self._options] * len(param_arrays)
        self._executor.step(
            options, param_arrays, ordered_grads, self._states, self._skip_monitor, self._counters
        )

    def report(self) -> Report:
        """Return each matrix's route, last gap, tau and orthogonalized fraction. Synchronizes."""
        self._skip_monitor.flush_counters(self._counters)
        options = [self._options] * len(self._routes)
        records = list(map(ParamRecord, self._routes, options, self._param_arrays, self._states))
        return build_report(self._get_backend, records, self._counters[SKIPPED_STEPS])

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the whole state, as Python values and NumPy arrays."""
        self._skip_monitor.flush_counters(self._counters)
        return {
            "format_version": FORMAT_VERSION,
            "routes": encode_routes_json(self._routes),
            "options": asdict(self._options),
            SKIPPED_STEPS: self._counters[SKIPPED_STEPS],
            "state": [
                {key: self._to_numpy(x) for key, x in state.items()} for state in self._states
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a saved state, including its options and routes.

        Raises:
            ValueError: If `state_dict` is corrupt or incompatible. The optimizer is then unchanged.
        """
        saved = state_dict if isinstance(state_dict, Mapping) else {}
        routes = read_saved_routes(saved.get("format_version"), saved.get("routes"), self._routes)
        require_keys(saved, "options", SKIPPED_STEPS, "state")
        require_keys(saved["options"], "lr")
        if len(saved["state"]) != len(routes):
            raise ValueError(
                f"This state is corrupt: 'state' has {len(saved['state'])} entries, expected one "
                f"entry per parameter ({len(routes)})."
            )
        options = Options.checked(saved["options"])
        skipped_steps = int(saved[SKIPPED_STEPS])
        states = self._restore_states(options, routes, saved["state"])

        # All validation precedes these assignments, so an error leaves the optimizer unchanged.
        self._routes = routes
        self._options = options
        self._states = states
        self._counters = {SKIPPED_STEPS: skipped_steps}
        self._skip_monitor = DeviceSkipMonitor()
        self._executor = self._make_executor()

    def _restore_states(
        self, options: Options, routes: Sequence[Route], saved_states: Sequence[Any]
    ) -> list[ParameterState]:
        """Return a validated copy of each parameter's saved state, on that parameter's device."""
        states = []
        for route, param, state in zip(routes, self._params.values(), saved_states):
            backend = self._get_backend(param)
            options.require_support(backend)
            with backend.use_device():
                array = self._as_ndarray("", param)
                states.append(
                    restore_parameter_state(backend, options, route, array, state, self._copy_array)
                )
        return states

    def __getstate__(self) -> dict[str, Any]:
        self._skip_monitor.flush_counters(self._counters)
        return {key: getattr(self, name) for name, key in PICKLED_ATTRIBUTE_KEYS.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[key] for name, key in PICKLED_ATTRIBUTE_KEYS.items()})
        self._states = self._restore_states(self._options, self._routes, self._states)
        self._param_arrays = [self._as_ndarray("", x) for x in self._params.values()]
        self._skip_monitor = DeviceSkipMonitor()
        self._executor = self._make_executor()

    def _copy_array(self, target: Array, source: Array) -> None:
        target[...] = self._get_namespace().asarray(source)

    def _as_ndarray(self, description: str, x: Any, *, allow_scalar: bool = False) -> Array:
        """Return `x` as a base-class ndarray, since subclasses like np.matrix redefine operators.

        Raises:
            TypeError: If `x` is not an array, or is masked. The message starts with `description`.
        """
        xp = self._get_namespace()
        if allow_scalar and isinstance(x, xp.generic):
            return xp.asarray(x)
        if not isinstance(x, xp.ndarray) or hasattr(x, "mask"):
            raise TypeError(
                f"{description} is a {type(x).__name__}: convert it with {xp.__name__}.asarray."
            )
        return x if type(x) is xp.ndarray else x.view(type=xp.ndarray)

    @abstractmethod
    def _get_namespace(self) -> Any: ...

    @abstractmethod
    def _get_backend(self, x: Array) -> InPlaceBackend: ...

    @abstractmethod
    def _to_numpy(self, x: Array) -> Array: ...


def _flatten_tree(argument_name: str, tree: Any) -> dict[str, Any]:
    """Return the leaves of nested lists and dicts, keyed by their dotted paths."""
    if not isinstance(tree, (Mapping, list, tuple)):
        raise TypeError(
            f"{argument_name} must be a list or dict of arrays, not a {type(tree).__name__}."
        )
    leaves = list(_iterate_leaves(tree, ()))
    if len(leaves_by_name := dict(leaves)) != len(leaves):
        raise ValueError(f"Two entries of {argument_name} have the same dotted name. Rename one.")
    return leaves_by_name


def _iterate_leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, (Mapping, list, tuple)):
        yield ".".join(path), tree
        return
    for key, subtree in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _iterate_leaves(subtree, (*path, str(key)))
