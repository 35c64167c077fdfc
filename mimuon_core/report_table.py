"""Formats a `Report` as a text table."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

from .routing.route import HEURISTIC_SUFFIX

if TYPE_CHECKING:
    from .report import Report, Row

STAT_COLUMNS = ("update_ratio", "weight_rms", "gap", "tau", "norm", "norm_limit")
_HEADER = ("name", "count", "route", "reason", "shape", *STAT_COLUMNS, "orthogonalized", "now")
_MAX_LINE_COUNT = 60
_MAX_NAME_LENGTH = 60


def format_table(report: Report, *, full: bool) -> str:
    """Return the table and its footer. Unless `full`, merge similar rows and truncate."""
    groups = (
        [(row.name, [row]) for row in report.rows] if full else _group_similar_rows(report.rows)
    )
    lines: list[tuple[str, ...]] = [_HEADER]
    lines += [
        _format_cells(name, rows, full)
        for name, rows in groups[: None if full else _MAX_LINE_COUNT]
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(lines) - 1 < len(groups):
        text.append(f"... and {len(groups) - _MAX_LINE_COUNT} more lines: see .table(full=True)")
    matrix_count = sum(row.route == "mimuon" for row in report.rows)
    inflating = {None: "", True: "Inflating: yes. ", False: "Inflating: no. "}[report.inflating]
    if report.step:
        text.append(_format_progress(report))
    text.append(
        f"MiMuon matrices: {matrix_count}, "
        f"steps orthogonalized: {_format_percent(report.share)}, "
        f"plain now: {len(report.plain_now)}. {inflating}"
        f"AdamW tensors: {len(report.rows) - matrix_count}. Skipped steps: {report.skipped_steps}."
    )
    if heuristic_count := len({row.parameter for row in report.rows if row.is_guess}):
        text.append(
            f"Routes marked {HEURISTIC_SUFFIX} are guesses ({heuristic_count}). "
            "adamw= or layout= settles one."
        )
    messages = {"Note": report.note, "Warning": report.warning}
    return "\n".join(text + [f"{label}: {body}" for label, body in messages.items() if body])


def escape_name(name: str, max_length: int | None) -> str:
    """Escape non-printable characters, and truncate `name` on the left to `max_length`."""
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
    return name if max_length is None or len(name) <= max_length else "..." + name[3 - max_length :]


def _format_progress(report: Report) -> str:
    lrs = {"MiMuon": report.lr, "AdamW": report.adamw_lr}
    sentences = [f"Step {report.step}."]
    sentences += [f"{name}'s rate: {lr:.3g}." for name, lr in lrs.items() if lr is not None]
    if (ratio := report.summary().get("mimuon/update_ratio")) is not None:
        sentences.append(f"A step moves a typical matrix by {100 * ratio:.3g}% of its size.")
    return " ".join(sentences)


def _compute_orthogonalized_fraction(rows: Sequence[Row]) -> float | None:
    step_count = sum(row.orthogonalized_steps + row.plain_steps for row in rows)
    return sum(row.orthogonalized_steps for row in rows) / step_count if step_count else None


def _group_similar_rows(rows: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    """Return the name and rows of each line. A long table merges names that differ in indices."""
    if len(rows) <= _MAX_LINE_COUNT:
        return [(row.name, [row]) for row in rows]
    groups = defaultdict(list)
    for row in rows:
        pattern = re.sub(r"(?<![a-zA-Z\d])\d+", "*", row.name)
        groups["*" if row.reason == "vector" else pattern, row.route, row.reason].append(row)
    return [
        (members[0].name if len(members) == 1 else key[0], members)
        for key, members in groups.items()
    ]


def _format_cells(name: str, rows: list[Row], full: bool) -> tuple[str, ...]:
    def format_median(values: list[float | None]) -> str:
        known = [value for value in values if value is not None]
        return f"{median(known):.2e}" if known else "-"

    shape = "x".join(map(str, rows[0].shape)) or "scalar"
    if any(row.shape != rows[0].shape for row in rows):
        shape = "various"
    return (
        escape_name(name, None if full else _MAX_NAME_LENGTH),
        str(len(rows)),
        rows[0].route,
        rows[0].reason,
        shape,
        *(format_median([getattr(row, key) for row in rows]) for key in STAT_COLUMNS),
        _format_percent(_compute_orthogonalized_fraction(rows)),
        _format_current_branch(rows),
    )


def _format_current_branch(rows: list[Row]) -> str:
    fallback_count = sum(row.plain_now for row in rows)
    if not fallback_count:
        return "-" if _compute_orthogonalized_fraction(rows) is None else "orthogonal"
    return "plain" if fallback_count == len(rows) else f"{fallback_count} plain"


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"
