"""Converts states of formats 1 and 2, and resolves the class paths that old pickles hold."""

from __future__ import annotations

import sys
from collections import namedtuple
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from .. import auto_tau
from ..arrays import Arrays
from ..options import OPTION_NAMES, Options
from ..routing.overrides import Overrides
from ..routing.route import Route
from ..state import NO_THRESHOLD, MatrixState
from .schema import GRADIENT_FRACTION, MATRIX_KEYS, PER_PARAMETER_MATRIX_KEYS

#: The options of format 1. A saved state may lack any other, so a new one needs no entry.
_FORMAT_1_OPTIONS = frozenset(
    """lr momentum weight_decay tau fallback_rate criterion check_every nesterov method ns_steps
    ns_coefficients ns_dtype lr_scaling adamw_lr_ratio adamw_betas adamw_eps
    adamw_weight_decay""".split()  # noqa: SIM905
)
_LEGACY_FIELDS = [field for field, key in MATRIX_KEYS.items() if key.since_format < 3]
_LEGACY_KEYS = [PER_PARAMETER_MATRIX_KEYS[field] for field in _LEGACY_FIELDS]
#: The keys that a parameter's state gained in format 3.
FORMAT_3_KEYS = (
    *(key.per_parameter for key in MATRIX_KEYS.values() if key.since_format == 3),
    GRADIENT_FRACTION,
)

#: The `tracker` of an optax state of format 1 or 2.
LegacyMatrixState = namedtuple("LegacyMatrixState", _LEGACY_KEYS)  # type: ignore[misc]


class _Discarded:
    """An object in an old pickle that no longer has a use."""


#: The classes that have moved, by the module and name under which a pickle holds them.
_MOVED_CLASSES: dict[str, dict[str, type]] = {
    "mimuon_core.overrides": {"Overrides": Overrides},
    "mimuon_core.route": {"Route": Route},
    "mimuon_core.tracker": {"Tracker": LegacyMatrixState},
    "mimuon.adapters.inplace.stepper": {"Stepper": _Discarded},
}


def register_moved_classes() -> None:
    """Let `pickle` import each moved class by its old path."""
    for name, classes in _MOVED_CLASSES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(classes)


def filter_added_options(names: Iterable[str]) -> list[str]:
    """Return those of `names` that are options which an older state may lack."""
    return [name for name in names if name in OPTION_NAMES and name not in _FORMAT_1_OPTIONS]


def fill_missing_options(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return saved options, with the default for each one that was added since."""
    missing = [name for name in OPTION_NAMES if name not in saved]
    return {**saved, **{name: getattr(Options, name) for name in missing}}


def is_legacy_state(state: Mapping[str, Any]) -> bool:
    """Return whether a parameter's state is of format 1 or 2."""
    return not any(key in state for key in FORMAT_3_KEYS)


def migrate_parameter_state(xp: Any, state: dict[str, Any]) -> None:
    """Set the entries that format 3 added to a matrix's state, in place."""
    migrated = migrate_matrix_state(xp, [state[key] for key in _LEGACY_KEYS])
    state.update({key: getattr(migrated, x) for x, key in PER_PARAMETER_MATRIX_KEYS.items()})


def migrate_matrix_state(xp: Any, legacy_arrays: Arrays) -> MatrixState:
    """Return the whole state. A matrix that was taking fallback steps continues to take them."""
    fields = dict(zip(_LEGACY_FIELDS, legacy_arrays, strict=True))
    is_in_fallback = ~fields["passed"] & (fields["norm_threshold"] != NO_THRESHOLD)
    zeros = xp.zeros_like(fields["step"])
    return MatrixState(
        **fields,
        norm=xp.zeros_like(fields["tau"]),
        is_gap_test_pending=xp.zeros_like(fields["passed"]),
        norm_growth_count=xp.where(is_in_fallback, auto_tau.MAX_GROWTH_COUNT, zeros),
        # This count is past the last retry.
        fallback_probe_count=xp.where(is_in_fallback, auto_tau.RETRY_PROBE_COUNTS[-1], zeros),
        has_retried=xp.zeros_like(fields["passed"]),
        cumulative_decay=xp.zeros_like(fields["tau"]),
    )
