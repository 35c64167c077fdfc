"""Stores each route in its parameter's saved state, so that a loader may regroup the parameters.

A group in `optimizer.param_groups` lists all its routes. A saved group lists only those of
parameters with no state. A record is one route as a JSON list.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mimuon_core.checkpoint.schema import PARAM_STATE_KEYS, TORCH_ROUTE
from mimuon_core.routing.route import Route

from ..serialization import (
    decode_routes_json,
    encode_routes_json,
    make_load_error,
    read_saved_routes,
)
from .options import Group

# Records are padded to a multiple of this size. torch.distributed.checkpoint loads only into a
# tensor of the saved size, even if the route or the name differs.
_BLOCK_BYTES = 512


def encode_route_tensor(route: Route) -> torch.Tensor:
    """Return `route` as a one-dimensional uint8 tensor on the CPU."""
    (record,) = json.loads(encode_routes_json([route]))
    return _encode_record(record)


def _encode_record(record: list[Any]) -> torch.Tensor:
    """Encode as space-padded JSON bytes, since tools that move or flatten a state need tensors."""
    text = json.dumps(record)
    text += " " * (-len(text) % _BLOCK_BYTES)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def _decode_record(encoded_record: torch.Tensor) -> list[Any]:
    return json.loads(bytes(map(int, encoded_record.tolist())))


def read_state_route(state: Mapping[str, Any]) -> Route | None:
    """Return the route in a parameter's state, or None if it is missing or was overwritten."""
    try:
        return decode_routes_json(json.dumps([_decode_record(state[TORCH_ROUTE])]))[0]
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def move_routes_to_params(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the state dict with each route moved from its group to its parameter's state."""
    states = dict(saved["state"])
    groups = []
    for group in saved["param_groups"]:
        records = json.loads(group["routes"])
        for i, key in enumerate(group["params"]):
            state = states.get(key, {})
            if TORCH_ROUTE in state:
                # Encode it again, since a tool may have zeroed or cast every state tensor.
                states[key] = state | {
                    TORCH_ROUTE: _encode_record(records[i]).to(_get_route_device(state))
                }
                if PARAM_STATE_KEYS & state.keys():
                    records[i] = None
        groups.append(group | {"routes": json.dumps(records)})
    return saved | {"state": states, "param_groups": groups}


def _get_route_device(state: Mapping[str, Any]) -> torch.device:
    """Return the moments' device: torch's full-state loader requires one for all non-scalars."""
    moment = state.get("momentum", state.get("exp_avg"))
    if isinstance(moment, torch.Tensor) and not moment.is_meta:
        return moment.device
    return torch.device("cpu")


def require_saved_states(
    group: Group,
    states: Mapping[Any, Any],
    routes: Sequence[Route],
    params: Sequence[torch.Tensor],
) -> None:
    """Raise ValueError if a saved group lacks the state of a trainable parameter that had one.

    A null record in `group["routes"]` shows that the parameter had a state. Frozen parameters are
    exempt, since torch.distributed.checkpoint drops their state as it loads.
    """
    records = json.loads(group["routes"])
    if len(records) != len(params):  # regrouped, so the records are in another order
        return
    for record, key, route, param in zip(records, group["params"], routes, params):
        if (
            record is None
            and param.requires_grad
            and PARAM_STATE_KEYS.isdisjoint(states.get(key) or ())
        ):
            raise ValueError(
                f"The checkpoint's routes show that {route.label} had optimizer state, but "
                f"state[{key!r}] has no {'momentum' if route.layout else 'exp_avg'!r}. Load all "
                "that state_dict() returned, or another checkpoint. To reset a parameter's state, "
                "delete optimizer.state[parameter] after loading."
            )


def read_routes(
    group: Group, states: Mapping[Any, Any], current_routes: Sequence[Route]
) -> tuple[Route, ...]:
    """Return a saved group's routes. Raise ValueError if they are for different parameters."""
    version, keys = group["format_version"], group["params"]
    if version < 3:
        return read_saved_routes(version, group["routes"], current_routes)
    try:
        records = list(json.loads(group["routes"]))
        if len(records) != len(keys):  # the loader merged or split groups
            records = [None] * len(keys)
        for i, key in enumerate(keys):
            encoded_record = (states.get(key) or {}).get(TORCH_ROUTE, {})
            if not isinstance(encoded_record, dict):  # unflattening gives {} for a missing entry
                records[i] = _decode_record(encoded_record)
    except (TypeError, ValueError, AttributeError):
        raise make_load_error("its routes cannot be read") from None
    # Some loaders drop the state of a frozen parameter, and with it the route.
    for i, current_record in enumerate(
        json.loads(encode_routes_json(current_routes))[: len(records)]
    ):
        records[i] = records[i] or current_record
    return read_saved_routes(version, json.dumps(records), current_routes)
