"""Validation of a loaded state's arrays, so that a corrupt checkpoint cannot affect parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mimuon_core.arrays import FLOAT_NAMES, Array, get_dtype_name
from mimuon_core.functional import State
from mimuon_core.routing.route import Route

#: The fields that cannot be negative: second moments and step counts.
_NON_NEGATIVE_FIELDS = frozenset(
    ("second_moments", "step", "orthogonalized_count", "fallback_count")
)
#: These fields store inf as the dtype's largest finite value, which a downcast turns into inf.
_UNBOUNDED_FIELDS = frozenset(("tau", "gap", "norm"))
_MOMENT_DTYPES = ("float32", "float64")


def make_corrupt_state_error(key: str, route: Route | None, problem: str) -> ValueError:
    """Return the error for an invalid entry. `route` is None for a model-level entry."""
    param_label = "" if route is None else f" of {route.label}"
    return ValueError(
        f"The saved state{param_label} is corrupt, or is for another model: {key!r} {problem}. "
        "Load another checkpoint."
    )


def require_valid_values(field: str, key: str, route: Route | None, x: Array) -> None:
    """Raise ValueError if `x` holds a value that no step writes. Synchronizes.

    Args:
        field: The array's field in the core's state, such as "second_moments".
        key: The array's key in the checkpoint.
    """
    if get_dtype_name(x.dtype) in FLOAT_NAMES:
        is_valid = x > -math.inf if field in _UNBOUNDED_FIELDS else abs(x) < math.inf
        if not is_valid.all():
            raise make_corrupt_state_error(key, route, "holds NaN or inf")
    if field in _NON_NEGATIVE_FIELDS and (x < 0).any():
        raise make_corrupt_state_error(key, route, "holds a negative number")


def require_valid_state(
    routes: Sequence[Route],
    state: State,
    format_key: Callable[[str, int | None], str],
    *,
    check_values: bool,
) -> None:
    """Raise ValueError if an array of the functional `state` is invalid for `routes`.

    Args:
        format_key: Returns the checkpoint key for a field and an optional tensor index.
        check_values: Whether to validate values as well as shapes and dtypes. This synchronizes.
    """
    for field, index, x, shape, dtypes in _iterate_entries(routes, state):
        key, route = format_key(field, index), None if index is None else routes[index]
        if tuple(x.shape) != shape:
            problem = f"has shape {tuple(x.shape)}, but should have shape {shape}"
            raise make_corrupt_state_error(key, route, problem)
        if dtypes and get_dtype_name(x.dtype) not in dtypes:
            problem = f"has dtype {get_dtype_name(x.dtype)}, but should have {' or '.join(dtypes)}"
            raise make_corrupt_state_error(key, route, problem)
        if check_values:
            require_valid_values(field, key, route, x)


class _Entry(NamedTuple):
    field: str
    tensor_index: int | None
    array: Array
    expected_shape: tuple[int, ...]
    expected_dtypes: tuple[str, ...] = ()  # empty if any dtype is valid


def _iterate_entries(routes: Sequence[Route], state: State) -> Iterator[_Entry]:
    matrix_count = max(1, sum(route.matrix_count for route in routes))
    for field, x in (state.matrices._asdict() | state.metrics._asdict()).items():
        yield _Entry(field, None, x, (2 if field == "lrs" else matrix_count,))
    yield _Entry("grad_fractions", None, state.grad_fractions, (len(routes),))

    for i, route in enumerate(routes):
        dtypes = (*_MOMENT_DTYPES, "bfloat16") if route.layout else _MOMENT_DTYPES
        yield _Entry("momenta", i, state.momenta[i], route.shape, dtypes)
        if state.second_moments[i] is not None:
            shape = (route.matrix_count, route.max_output_dim) if route.layout else route.shape
            yield _Entry("second_moments", i, state.second_moments[i], shape, _MOMENT_DTYPES)
        if state.compensations[i] is not None:
            yield _Entry("compensations", i, state.compensations[i], route.shape)
