"""Per-parameter state: lazy initialization, conversion to match its parameter, and atomic loads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from mimuon.backends.torch import get_backend
from mimuon.backends.torch.distributed.sharding import copy_into, to_local
from mimuon_core.checkpoint import schema
from mimuon_core.checkpoint.migration import FORMAT_3_KEYS, is_legacy_state
from mimuon_core.checkpoint.schema import (
    FLAT_BUFFER_KEYS,
    OPTIONAL_KEYS,
    PARAM_STATE_KEYS,
    SKIPPED_STEPS,
    ParameterState,
)
from mimuon_core.options import Options
from mimuon_core.routing.route import Route

from ..serialization import (
    encode_routes_json,
    init_parameter_state,
    require_keys,
    require_version,
    restore_parameter_state,
)
from .groups import get_routes, iterate_parameters
from .options import parse_group_options
from .saved_routes import encode_route_tensor, read_routes, require_saved_states

_WRAPPED_STATE_KEY = "mimuon"
_MIMUON_KEYS = {*PARAM_STATE_KEYS, schema.TORCH_ROUTE}


def ensure_param_state(
    optimizer: torch.optim.Optimizer,
    options: Options,
    route: Route,
    param: torch.Tensor,
    grad: torch.Tensor | None,
) -> ParameterState | None:
    """Initialize the parameter's state, or convert it to match `param` and `options`.

    Every trainable parameter gets state at the first step, even without a gradient, so that
    checkpoints are complete.

    Returns:
        `optimizer.state[param]`, or None for a frozen parameter with no state or gradient.
    """
    backend, state = get_backend(param.device), optimizer.state.get(param, {})
    if not PARAM_STATE_KEYS & state.keys():
        if grad is None and not param.requires_grad:
            return None
        optimizer.state[param].update(
            _prepend_route(route, init_parameter_state(backend, options, route, param))
        )
    elif not _is_state_compatible(options, route, param, state):  # as after model.to(...)
        restored = _restore_state(options, route, param, state)
        for key in OPTIONAL_KEYS:
            state.pop(key, None)
        state.update(restored)
    return optimizer.state[param]


def import_param_state(
    optimizer: torch.optim.Optimizer,
    options: Options,
    route: Route,
    param: torch.Tensor,
    entries: dict[str, Any],
) -> ParameterState:
    """Set and return the parameter's state: an initial one, with validated copies of `entries`."""
    initial = init_parameter_state(get_backend(param.device), options, route, param)
    optimizer.state[param] = _restore_state(options, route, param, initial | entries)
    return optimizer.state[param]


def _restore_state(
    options: Options, route: Route, param: torch.Tensor, saved: ParameterState
) -> ParameterState:
    arguments = get_backend(param.device), options, route, param, saved
    return _prepend_route(route, restore_parameter_state(*arguments, copy_into, _get_local_values))


def _get_local_values(x: Any) -> torch.Tensor | None:
    x = to_local(x)
    return None if x.is_meta else x


def _prepend_route(route: Route, state: ParameterState) -> ParameterState:
    """Return `state` with the encoded route as its first entry.

    A checkpoint loader's error names the first key that a legacy state lacks.
    """
    return {schema.TORCH_ROUTE: encode_route_tensor(route), **state}


def upgrade_unpickled(optimizer: torch.optim.Optimizer) -> None:
    """Migrate, in place, the legacy states of an optimizer pickled by an older release."""
    for group in optimizer.param_groups:
        for i, param in enumerate(group["params"]):
            state = optimizer.state.get(param, {})
            if PARAM_STATE_KEYS & state.keys() and is_legacy_state(state):
                options, route = parse_group_options(group), get_routes(group)[i]
                with torch.no_grad():
                    ensure_param_state(optimizer, options, route, param, grad=None)


def _is_state_compatible(
    options: Options, route: Route, param: torch.Tensor, state: ParameterState
) -> bool:
    """Return whether `state` has the keys, shapes, dtypes and device of a newly initialized one."""
    meta_param = torch.empty(param.shape, dtype=param.dtype, device="meta")
    initial_state = init_parameter_state(get_backend(meta_param.device), options, route, meta_param)
    if initial_state.keys() != state.keys() & PARAM_STATE_KEYS:
        return False
    for key, expected in initial_state.items():
        x = state[key]
        if not isinstance(x, torch.Tensor):  # as after state["step"] = 0
            return False
        if (x.shape, x.dtype, x.device) != (expected.shape, expected.dtype, param.device):
            return False
        if x.is_inference():  # inference tensors cannot be updated in place
            return False
    return True


def isolate_flat_buffer_views(states: list[ParameterState]) -> None:
    """Give each view of a flat buffer a separate storage object that aliases the same memory.

    Otherwise a pickle would hold the whole buffer once per view. A slice of a storage keeps that
    storage alive but not its memory, which `share_memory_()` frees. So this runs as soon as the
    buffers are allocated, and no tensor that a user can reach uses a buffer's original storage.
    """
    for state in states:
        for key in state.keys() & (
            FLAT_BUFFER_KEYS if schema.MOMENTUM in state else {schema.GRADIENT_FRACTION}
        ):
            view = state[key]
            if type(view) is torch.Tensor and (view.is_cpu or view.is_cuda):
                start = view.storage_offset() * view.itemsize
                storage = view.untyped_storage()[start : start + view.nbytes]
                state[key] = view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def copy_flat_buffer_views(states: dict[Any, Any]) -> None:
    """Before saving, clone the views of flat buffers on devices whose storages cannot be sliced.

    The clones replace the views in `states`, since some loaders write into the tensors that
    `state_dict()` returned. The next step detects them, and allocates new flat buffers.
    """
    for state in states.values():
        for key in state.keys() & FLAT_BUFFER_KEYS if isinstance(state, dict) else ():
            view = state[key]
            is_view = isinstance(view, torch.Tensor) and view._base is not None
            if is_view and not (view.is_cpu or view.is_cuda):
                state[key] = view.clone()


@contextmanager
def hide_removed_states(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Hide the states of parameters that are in no group, on which torch's `state_dict` fails."""
    group_params = set(iterate_parameters(optimizer.param_groups))
    removed_params = [
        x for x in optimizer.state if isinstance(x, torch.Tensor) and x not in group_params
    ]
    removed_states = {param: optimizer.state.pop(param) for param in removed_params}
    try:
        yield
    finally:
        optimizer.state.update(removed_states)


def cast_for_collectives(saved: dict[str, Any]) -> dict[str, Any]:
    """Upcast int16 compensation buffers to int32 if torch.distributed is initialized.

    Gathering a full state dict sends each tensor, and neither NCCL nor gloo supports int16.
    """

    def upcast_compensation(state: Any) -> Any:
        compensation = state.get(schema.COMPENSATION) if isinstance(state, dict) else None
        if compensation is None or compensation.dtype != torch.int16:
            return state
        return state | {schema.COMPENSATION: compensation.int()}

    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return saved
    return saved | {
        "state": {key: upcast_compensation(state) for key, state in saved["state"].items()}
    }


@dataclass
class _WrappedState:
    """Wraps a state, so that `load_state_dict` does not cast it to the parameter's dtype."""

    state: ParameterState


def prepare_state_dict(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Validate `saved`, and return the state dict to load, with each parameter's state wrapped.

    This is a `load_state_dict` pre-hook, so it raises before the optimizer is modified.
    """
    if not optimizer.param_groups and saved.get("param_groups") == []:
        return saved
    groups = saved.get("param_groups") or [{}]
    for group in groups:
        require_version(group.get("format_version"))
    if len(groups) != len(optimizer.param_groups):
        raise ValueError(
            f"state_dict has {len(groups)} parameter groups, but the optimizer has "
            f"{len(optimizer.param_groups)}. Build the optimizer as in the run that saved it."
        )
    require_keys(saved, "state")
    require_keys(groups[0], SKIPPED_STEPS)
    states = dict(saved["state"])
    routed_groups = []
    for saved_group, current_group in zip(groups, optimizer.param_groups):
        require_keys(saved_group, "routes", "params", "lr")
        routes = read_routes(saved_group, states, get_routes(current_group))
        require_saved_states(saved_group, states, routes, current_group["params"])
        routed_groups.append(saved_group | {"routes": encode_routes_json(routes)})
        options = parse_group_options(saved_group)
        for route, key, param in zip(
            routes, saved_group["params"], current_group["params"], strict=True
        ):
            state = states.get(key, {})
            # A partial load of an older format leaves initial values in `FORMAT_3_KEYS`.
            if saved_group["format_version"] < 3:
                state = {name: x for name, x in state.items() if name not in FORMAT_3_KEYS}
            if PARAM_STATE_KEYS & state.keys():
                restored = _restore_state(options, route, param, state)
                # An optimizer wrapper may store additional entries here.
                extra_entries = {name: x for name, x in state.items() if name not in _MIMUON_KEYS}
                states[key] = {_WRAPPED_STATE_KEY: _WrappedState(restored), **extra_entries}
    return {**saved, "state": states, "param_groups": routed_groups}


def unwrap_state_dtypes(states: dict[Any, Any]) -> None:
    """Remove, in place, the wrappers that `prepare_state_dict` added."""
    for key, state in states.items():
        if isinstance(state, dict) and _WRAPPED_STATE_KEY in state:
            states[key] = state.pop(_WRAPPED_STATE_KEY).state | state
