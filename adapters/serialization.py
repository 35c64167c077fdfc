"""Checkpoint code that all adapters share: format version, routes and per-parameter state."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mimuon_core.arrays import Array, get_dtype_name, get_working_dtype_name
from mimuon_core.backend import Backend
from mimuon_core.checkpoint import migration, schema
from mimuon_core.checkpoint.schema import FORMAT_VERSION, ParameterState
from mimuon_core.options import Options
from mimuon_core.routing.route import Route, is_named
from mimuon_core.state import init_matrix_state, init_moments

from .state_validation import make_corrupt_state_error, require_valid_values


def make_load_error(problem: str) -> ValueError:
    """Return the error for a corrupt state. `problem` is a clause such as "it has no 'lr'"."""
    return ValueError(
        f"This state is corrupt: {problem}. Pass the complete result of state_dict(), or load "
        "another checkpoint."
    )


def encode_routes_json(routes: Iterable[Route]) -> str:
    """Return the routes as JSON, which every checkpoint library can store."""
    rows = [[r.name, r.shape, r.reason, " ".join(r.layout), r.split, r.repeat] for r in routes]
    return json.dumps(rows)


def decode_routes_json(text: str) -> tuple[Route, ...]:
    """Return the routes that `encode_routes_json` encoded as `text`."""
    return tuple(
        Route(name, tuple(shape), reason, tuple(layout.split()), tuple(split), repeat)
        for name, shape, reason, layout, split, repeat in json.loads(text)
    )


def require_version(version: Any) -> None:
    """Raise ValueError unless `version` is a format version that this release can load."""
    if not isinstance(version, int):
        raise ValueError(
            "This state was not saved by MiMuon: it has no format version. To switch "
            "from another optimizer, load only the model's weights."
        )
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mimuon to load it."
        )


def require_keys(saved: Mapping[str, Any], *keys: str) -> None:
    """Raise ValueError if any of `keys` is missing from `saved`, or maps to None."""
    if missing_keys := [key for key in keys if saved.get(key) is None]:
        raise make_load_error(f"it has no {missing_keys[0]!r}")


def read_saved_routes(
    version: Any, text: Any, expected: Sequence[Route] | None = None
) -> tuple[Route, ...]:
    """Return the routes of a saved state.

    Raises:
        ValueError: If `version` is unsupported, `text` cannot be decoded, or the saved routes
            differ from `expected` in their number, names or shapes.
    """
    require_version(version)
    try:
        saved = decode_routes_json(text)
    except (TypeError, ValueError):
        raise make_load_error("its routes cannot be read") from None
    if expected is not None and len(saved) != len(expected):
        raise ValueError(
            f"This state is for another model: it has {len(saved)} parameters where the optimizer "
            f"has {len(expected)}. Build the optimizer as in the run that saved it."
        )
    for saved_route, route in zip(saved, expected or ()):
        if saved_route.shape != route.shape or not _is_same_name(saved_route.name, route.name):
            raise ValueError(
                f"This state is for another model: it has {saved_route.label} where the optimizer "
                f"has {route.label}. Build the optimizer as in the run that saved it."
            )
    return saved


def _is_same_name(a: str, b: str) -> bool:
    """Return whether the names match, ignoring a wrapper's prefix. An index matches any name."""
    if not (is_named(a) and is_named(b)):
        return True
    return f".{a}".endswith(f".{b}") or f".{b}".endswith(f".{a}")


def init_parameter_state(
    backend: Backend, options: Options, route: Route, param: Array
) -> ParameterState:
    """Return one parameter's initial state, under its stored keys."""
    xp, dtype = backend.xp, backend.get_dtype(get_working_dtype_name(param.dtype))
    moments = init_moments(backend, options, route, param, dtype)
    if route.layout:
        fields = init_matrix_state(backend, route.matrix_count, dtype)._asdict()
        state = {key: fields[field] for field, key in schema.PER_PARAMETER_MATRIX_KEYS.items()}
        state = {schema.MOMENTUM: moments.first, **state, schema.VARIANCE: moments.second}
    else:
        step = xp.zeros((), dtype=xp.float32, device=backend.device)  # for torch's fused AdamW
        state = {
            schema.EXP_AVG: moments.first,
            schema.EXP_AVG_SQ: moments.second,
            schema.STEP: step,
        }
    state[schema.GRADIENT_FRACTION] = xp.zeros((1,), dtype=dtype, device=backend.device)
    state[schema.COMPENSATION] = moments.compensation
    return {key: x for key, x in state.items() if x is not None}


def restore_parameter_state(
    backend: Backend,
    options: Options,
    route: Route,
    param: Array,
    saved: Mapping[str, Any],
    copy: Callable[[Array, Any], object],
    get_local_values: Callable[[Any], Array | None] = lambda x: x,
) -> ParameterState:
    """Return a new state for `param`, filled by `copy(target, source)`, or raise ValueError.

    Args:
        get_local_values: Returns the elements that this process holds, or None for a meta tensor.
    """
    state = init_parameter_state(backend, options, route, param)
    is_legacy = migration.is_legacy_state(saved)
    optional_keys = (*schema.OPTIONAL_KEYS, *(migration.FORMAT_3_KEYS if is_legacy else ()))
    for key, target in state.items():
        source: Any = saved.get(key)
        if source is None and key in optional_keys:
            continue
        if key == schema.COMPENSATION and _is_integer(source) != _is_integer(target):
            continue  # the saved buffer is for another parameter dtype
        if isinstance(source, (int, float)) and key in schema.COUNT_KEYS:  # assigned by a user
            target[...] = source
            continue
        shape = tuple(source.shape) if hasattr(source, "shape") else None
        if shape != tuple(target.shape):
            actual = f"has shape {shape}"
            if shape is None:
                actual = "is missing" if source is None else f"is a {type(source).__name__}"
            problem = f"{actual}, but should have shape {tuple(target.shape)}"
            raise make_corrupt_state_error(key, route, problem)
        if (values := get_local_values(source)) is not None:
            require_valid_values(schema.PER_PARAMETER_FIELDS.get(key, key), key, route, values)
        copy(target, source)
    if route.layout and is_legacy:
        migration.migrate_parameter_state(backend.xp, state)
    return state


def _is_integer(x: Array) -> bool:
    return get_dtype_name(x.dtype).startswith("int")
