"""The functional state as a flat dict of arrays, which is how Keras and MLX store it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mimuon_core.arrays import Array, Arrays
from mimuon_core.backend import Backend
from mimuon_core.checkpoint import schema
from mimuon_core.checkpoint.schema import FLAT_STEPS_TAKEN, FLAT_TENSOR_KEYS, SKIPPED_STEPS
from mimuon_core.functional import State, init
from mimuon_core.metrics import Metrics
from mimuon_core.options import Options
from mimuon_core.report import Report, make_report, split_stats
from mimuon_core.routing.route import Route
from mimuon_core.state import MatrixState

from .serialization import require_keys
from .state_validation import require_valid_state, require_valid_values

_MATRIX_KEYS = {
    field: schema.FLAT_MATRIX_PREFIX + key.per_model for field, key in schema.MATRIX_KEYS.items()
}
#: By field, the keys of the arrays that belong to no single tensor, in `schema.MODEL_KEYS` order.
_MODEL_KEYS = schema.MODEL_KEYS | _MATRIX_KEYS


def init_arrays(
    backend: Backend, options: Options, routes: Sequence[Route], params: Arrays
) -> dict[str, Array]:
    """Return the initial state as a flat dict."""
    options.require_support(backend)
    skipped_steps = backend.make_constant([0], backend.xp.int32)[0]
    return _flatten_state(init(backend, routes, params, options), skipped_steps)


def unflatten_state(arrays: Mapping[str, Array], tensor_count: int) -> State:
    """Convert a flat dict to the core's state."""
    per_tensor_fields: Any = {
        field: [arrays.get(_format_key(field, index)) for index in range(tensor_count)]
        for field in FLAT_TENSOR_KEYS
    }
    return State(
        step=arrays[FLAT_STEPS_TAKEN],
        matrices=MatrixState(**{field: arrays[key] for field, key in _MATRIX_KEYS.items()}),
        grad_fractions=arrays[schema.MODEL_GRADIENT_FRACTIONS],
        metrics=Metrics(**{field: arrays[key] for field, key in schema.METRIC_KEYS.items()}),
        **per_tensor_fields,
    )


def get_tensor_index(key: str) -> int | None:
    """Return the index of the tensor that `key` belongs to, or None for a model-level key."""
    name, _, index = key.rpartition("_")
    return int(index) if name in FLAT_TENSOR_KEYS.values() and index.isdigit() else None


def require_valid(arrays: Mapping[str, Array], routes: Sequence[Route], *extra_keys: str) -> None:
    """Raise ValueError if a loaded state is corrupt, or lacks any of `extra_keys`."""
    required_keys = [*extra_keys, FLAT_STEPS_TAKEN, SKIPPED_STEPS, *_MODEL_KEYS.values()]
    required_keys += [
        _format_key("second_moments", i) for i, x in enumerate(routes) if not x.layout
    ]
    require_keys(arrays, *required_keys, *(_format_key("momenta", i) for i in range(len(routes))))
    for key in (FLAT_STEPS_TAKEN, SKIPPED_STEPS):
        require_valid_values("step", key, None, arrays[key])
    require_valid_state(
        routes, unflatten_state(arrays, len(routes)), _format_key, check_values=True
    )


def _format_key(field: str, tensor_index: int | None) -> str:
    return (
        _MODEL_KEYS[field] if tensor_index is None else f"{FLAT_TENSOR_KEYS[field]}_{tensor_index}"
    )


def record_step(arrays: Mapping[str, Array], new_state: State) -> dict[str, Array]:
    """Return `new_state` as a flat dict, after a step with gradients.

    If `new_state.step` equals the step count in `arrays`, the step is counted as skipped.
    """
    was_skipped = 1 - (new_state.step - arrays[FLAT_STEPS_TAKEN])
    return _flatten_state(new_state, arrays[SKIPPED_STEPS] + was_skipped)


def _flatten_state(state: State, skipped_steps: Array) -> dict[str, Array]:
    fields = state._asdict() | state.matrices._asdict() | state.metrics._asdict()
    arrays = {FLAT_STEPS_TAKEN: state.step, SKIPPED_STEPS: skipped_steps}
    arrays |= {key: fields[field] for field, key in _MODEL_KEYS.items()}
    for field in FLAT_TENSOR_KEYS:
        arrays |= {_format_key(field, i): x for i, x in enumerate(fields[field]) if x is not None}
    return arrays


def build_report(routes: Sequence[Route], arrays: Mapping[str, Array]) -> Report:
    """Return the report. Synchronizes."""
    host_values = {key: x.tolist() for key, x in arrays.items() if get_tensor_index(key) is None}
    state = unflatten_state(host_values, 0)
    stats = split_stats(routes, state.step, state.matrices, state.metrics)
    return make_report(np, routes, stats, host_values[SKIPPED_STEPS])
