"""Plots of a run's reports. This module needs the `plot` extra."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise, takewhile
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullFormatter

from mimuon_core.report import Report, Row, escape_name

__all__ = ["plot_reports"]

_FALLBACK_STYLE: dict[str, Any] = {
    "color": "C3",
    "alpha": 0.15,
    "linewidth": 0,
    "antialiased": False,
}
_NORM_GROWTH_STYLE: dict[str, Any] = {"color": "0.6", "linewidth": 0, "antialiased": False}


def plot_reports(
    reports: Mapping[int, Report] | Sequence[Report], pattern: str = "*", most: int = 12
) -> Figure:
    """Return a figure that plots both conditions for a fallback step, with a subplot per matrix.

    The conditions are a gap below tau and, under tau="auto", a momentum norm below its threshold
    ("norm limit") during norm growth ("inflating"). Red shading marks the intervals in which the
    matrix took any fallback step ("plain steps").

    Args:
        reports: Reports by step, or a list of one per step.
        pattern: A glob that selects matrices by name.
        most: The maximum number of subplots. If more matrices match, they are sampled evenly, and
            the figure's x label gives both counts.

    Raises:
        ValueError: No matrix matches `pattern`, or `most` is less than 1.

    Example:
        >>> import numpy as np
        >>> from mimuon.adapters.numpy import MiMuon
        >>> from mimuon.adapters.plot import plot_reports
        >>> optimizer, reports = MiMuon({"weight": np.ones((4, 6))}, lr=0.02), []
        >>> for _ in range(3):
        ...     optimizer.step({"weight": np.eye(4, 6)})
        ...     reports.append(optimizer.report())
        >>> figure = plot_reports(reports)  # save it with figure.savefig("gaps.png")
        >>> [axes.get_title() for axes in figure.axes]
        ['weight']
    """
    by_step = sorted(
        reports.items() if isinstance(reports, Mapping) else enumerate(reports, start=1)
    )
    histories: dict[str, dict[int, Row]] = {}
    for step, report in by_step:
        for row in report.rows:
            if row.route == "mimuon" and (row.name == pattern or fnmatchcase(row.name, pattern)):
                histories.setdefault(row.name, {})[step] = row
    if most < 1:
        raise ValueError(
            f"most is the maximum number of subplots, and must be at least 1, not {most}."
        )
    if not histories:
        raise ValueError(f"There is nothing to draw: no matrix in the reports matches {pattern!r}.")
    names, subplot_count = list(histories), min(most, len(histories))

    column_count = min(4, subplot_count)
    row_count = math.ceil(subplot_count / column_count)
    figure = Figure(
        figsize=(max(7.5, 3.3 * column_count), 1 + 2.3 * row_count), layout="constrained"
    )
    norm_growth_steps = {step for step, report in by_step if report.inflating}
    for i in range(subplot_count):
        name = names[i * len(names) // subplot_count]
        axes = figure.add_subplot(row_count, column_count, i + 1)
        _plot_stats(axes, histories[name])
        _shade_intervals(axes, histories[name], norm_growth_steps)
        axes.set_title(escape_name(name, 38), fontsize=9, parse_math=False, usetex=False)
    legend_patches = [
        Patch(label="plain steps", **_FALLBACK_STYLE),
        Patch(label="inflating", **_NORM_GROWTH_STYLE),
    ]
    figure.legend(
        handles=[*figure.axes[0].lines, *legend_patches], loc="outside upper center", ncols=3
    )
    label = "step"
    if subplot_count < len(names):
        label += (
            f"\nOnly {subplot_count} of {len(names)} matrices are shown. See pattern= and most=."
        )
    figure.supxlabel(label)
    return figure


def _plot_stats(axes: Axes, history: dict[int, Row]) -> None:
    def to_plottable(value: float | None) -> float:
        return value if value and math.isfinite(value) else math.nan

    steps, rows = list(history), list(history.values())
    # Reports repeat the last gap test's gap, so draw it only when it changes.
    gaps = [rows[0].gap, *(b.gap if b.gap != a.gap else None for a, b in pairwise(rows))]
    series = [
        ("norm", [row.norm for row in rows], "C0-"),
        ("norm limit", [row.norm_limit for row in rows], "C0--"),
        ("gap", gaps, "C1."),
        ("tau", [row.tau for row in rows], "C1--"),
    ]
    for label, values, style in series:
        axes.plot(
            steps, list(map(to_plottable, values)), style, linewidth=1, markersize=4, label=label
        )
    if any(to_plottable(value) > 0 for _, values, _ in series for value in values):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.text(0.5, 0.5, "nothing was measured", ha="center", transform=axes.transAxes)


def _shade_intervals(axes: Axes, history: dict[int, Row], norm_growth_steps: set[int]) -> None:
    """Shade fallback and norm growth. A report covers the interval since the previous one."""
    steps = list(history)
    fallback_steps = {
        b for a, b in pairwise(steps) if history[b].plain_steps > history[a].plain_steps
    }
    for end_steps, top, style in [
        (fallback_steps, 1, _FALLBACK_STYLE),
        (norm_growth_steps, 0.03, _NORM_GROWTH_STYLE),
    ]:
        bars = [[(a, 0), (a, top), (b, top), (b, 0)] for a, b in pairwise(steps) if b in end_steps]
        shading = PolyCollection(bars, transform=axes.get_xaxis_transform(), **style)
        axes.add_collection(shading, autolim=False)
    if trailing_steps := list(takewhile(lambda step: history[step].plain_now, reversed(steps))):
        label = f"plain since step {trailing_steps[-1]}"
        axes.text(0.97, 0.95, label, ha="right", va="top", color="C3", transform=axes.transAxes)
