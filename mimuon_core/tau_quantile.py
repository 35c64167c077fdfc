"""Selects a numeric tau as a quantile of observed gaps, for `Report.suggest_tau`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


def compute_tau_quantile(gaps: Sequence[float], fallback_fraction: float) -> float:
    """Return a finite, positive tau that exceeds `round(fallback_fraction * len(gaps))` gaps.

    Gaps span orders of magnitude, so tau is the geometric mean of the two adjacent gaps. Outside
    the finite, positive gaps it is half the smallest or twice the largest. Equal gaps take the same
    branch, so a tie at the quantile changes the count.

    Raises:
        ValueError: `fallback_fraction` is not in (0, 1), or no such tau exists.
    """
    fraction = _parse_fraction(fallback_fraction)
    if not gaps:
        raise ValueError(
            "suggest_tau needs gaps, but no matrix has had a gap test with a nonzero momentum. Set "
            "check_every=10 with tau='auto', and take some steps. tau=0 and tau=inf run no test."
        )
    fallback_count = round(fraction * len(gaps))
    lower, upper = [0.0, *sorted(gaps), math.inf][fallback_count : fallback_count + 2]
    if 0 < lower <= upper < math.inf:
        return min(upper, math.sqrt(lower) * math.sqrt(upper))  # the product may round up at a tie
    if 0 < upper < math.inf:
        return upper / 2
    if 0 < lower < math.inf:
        return 2 * lower
    raise ValueError(_describe_unreachable_fraction(gaps, fraction))


def _parse_fraction(value: Any) -> float:
    try:
        fraction = float(value)
    except (TypeError, ValueError):
        fraction = math.nan
    if not 0 < fraction < 1:
        raise ValueError(
            f"fallback_fraction must be a number in (0, 1), not {value!r}. For no fallback steps "
            "use tau=0, and for only fallback steps use tau=inf."
        )
    return fraction


def _describe_unreachable_fraction(gaps: Sequence[float], fraction: float) -> str:
    zero_count, inf_count, gap_count = gaps.count(0), gaps.count(math.inf), len(gaps)
    causes = []
    if zero_count:
        causes.append(
            f"{zero_count} of {gap_count} gaps are 0 (a repeated singular value) and always fail"
        )
    if inf_count:
        causes.append(
            f"{inf_count} of {gap_count} gaps are inf (a momentum of rank 1) and always pass"
        )
    hint = "Use criterion='norm'"
    if zero_count + inf_count < gap_count:
        bounds = f"{zero_count / gap_count:.3g} and {1 - inf_count / gap_count:.3g}"
        hint += f", or a fallback_fraction between {bounds}"
    return f"No finite tau > 0 gives fallback_fraction={fraction:g}: {'; '.join(causes)}. {hint}."
