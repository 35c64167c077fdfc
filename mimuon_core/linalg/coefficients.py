"""The coefficients (a, b, c) of each Newton-Schulz step. All variants use the same schedule."""

from __future__ import annotations

import math
from typing import TypeAlias

Triple: TypeAlias = tuple[float, float, float]
Schedule: TypeAlias = tuple[Triple, ...]

_POLAR_EXPRESS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
_SAFETY_FACTOR = 1.01  # tolerates singular values that rounding takes above 1

NAMED_SCHEDULES: dict[str, Schedule] = {
    "jordan": ((3.4445, -4.7750, 2.0315),),
    "polar_express": (
        *(
            (a / _SAFETY_FACTOR, b / _SAFETY_FACTOR**3, c / _SAFETY_FACTOR**5)
            for a, b, c in _POLAR_EXPRESS
        ),
        (1.875, -1.25, 0.375),
    ),
}


def get_coefficients(coefficients: str | Schedule) -> Schedule:
    """Return the triples of a named or explicit schedule. The last applies to all later steps."""
    return NAMED_SCHEDULES[coefficients] if isinstance(coefficients, str) else coefficients


def make_schedule(coefficients: str | Schedule, step_count: int) -> Schedule:
    """Return exactly `step_count` triples, repeating the last one if needed."""
    triples = get_coefficients(coefficients)
    return (triples + triples[-1:] * step_count)[:step_count]


def compute_amplification(triples: Schedule) -> float:
    """Return the factor by which these steps amplify a tiny singular value or a rounding error."""
    return math.prod(max(1.0, abs(a)) for a, _, _ in triples)
