"""Per-matrix statistics of a training run, as Python numbers. report_table.py formats them.

In the public names, "plain" means a fallback (momentum SGD) step, "inflating" means norm growth,
"norm_limit" is the norm threshold, and "share" is the fraction of orthogonalized steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from .auto_tau import MAX_NORM_THRESHOLD
from .metrics import UNKNOWN, Metrics, compute_summary, is_in_fallback
from .planning.plan import get_matrix_offsets
from .report_table import STAT_COLUMNS, format_table
from .report_table import escape_name as escape_name
from .routing.route import HEURISTIC_SUFFIX, Route
from .skip_monitor import NON_FINITE_CAUSE
from .state import NO_PARAMS, NO_THRESHOLD, UNTESTED, MatrixState
from .tau_quantile import compute_tau_quantile

_FLOAT32_MAX = 3.4028234663852886e38
_FLOAT64_MAX = 1.7976931348623157e308


class TensorStats(NamedTuple):
    """The statistics of one tensor, as Python numbers. Each list has one entry per matrix."""

    step: int
    lr: float | None
    state: MatrixState | None = None
    weight_rms: Sequence[float] = ()
    update_ratio: Sequence[float] = ()


@dataclass(frozen=True)
class Row:
    """The statistics of one matrix, or of one AdamW tensor. An unavailable value is None."""

    name: str  # `parameter`, with [i] for the i-th of several matrices and (2) for a duplicate
    parameter: str
    route: str  # "mimuon" or "adamw"
    reason: str
    shape: tuple[int, ...]  # (outputs, inputs) for a matrix
    gap: float | None = None  # at the last gap test; the norm under criterion="norm"
    tau: float | None = None
    orthogonalized_steps: int = 0
    plain_steps: int = 0  # the number of fallback steps
    share: float | None = None  # the fraction of its nonzero updates that were orthogonalized
    plain_now: bool = False  # in fallback: failed its last gap test, and is below any norm_limit
    norm: float | None = None  # of its momentum, at the last step
    norm_limit: float | None = None  # under tau="auto", a fallback step requires a smaller norm
    lr: float | None = None  # its effective learning rate
    # These two depend on the parameter's values, and so on a rank's local shard. See metrics.py.
    weight_rms: float | None = field(default=None, compare=False)
    update_ratio: float | None = field(default=None, compare=False)  # ‖delta‖ / ‖matrix‖

    @property
    def is_guess(self) -> bool:
        """Whether a heuristic chose the route. If so, `reason` ends in a question mark."""
        return self.reason.endswith(HEURISTIC_SUFFIX)


@dataclass(frozen=True, repr=False)
class Report:
    """Each matrix's route, last gap, tau and fraction of orthogonalized steps.

    An optimizer's `report()` returns one. Printing it shows a table.

    Example:
        >>> import numpy as np
        >>> from mimuon.adapters.numpy import MiMuon
        >>> optimizer = MiMuon({"weight": np.ones((4, 6)), "bias": np.zeros(4)}, lr=0.02)
        >>> optimizer.step({"weight": np.eye(4, 6), "bias": np.ones(4)})
        >>> report = optimizer.report()
        >>> [(row.name, row.route, row.orthogonalized_steps) for row in report.rows]
        [('weight', 'mimuon', 1), ('bias', 'adamw', 0)]
        >>> report.summary()["mimuon/lr"]
        0.02
    """

    rows: tuple[Row, ...]
    skipped_steps: int = 0  # because of non-finite gradients
    warning: str | None = None  # set if steps were skipped, or no matrix passes a numeric tau
    note: str | None = None  # for example, that tau="auto" has detected memorization
    #: Whether norm growth is detected: on successive batches, only larger parameters lower the
    #: loss. None unless tau="auto" runs its probe.
    inflating: bool | None = None
    step: int = 0  # the largest step count of any tensor
    #: The finite values of `compute_summary`.
    _summary: Mapping[str, float] = field(default_factory=dict, compare=False)

    @property
    def lr(self) -> float | None:
        """The matrices' learning rate. If groups differ, it is the largest."""
        return self._summary.get("lr")

    @property
    def adamw_lr(self) -> float | None:
        """The AdamW tensors' learning rate. If groups differ, it is the largest."""
        return self._summary.get("adamw_lr")

    @property
    def share(self) -> float | None:
        """The fraction of all matrices' steps that were orthogonalized."""
        return self._summary.get("share")

    @property
    def plain_now(self) -> tuple[str, ...]:
        """The names of the matrices that are taking fallback steps."""
        return tuple(row.name for row in self.rows if row.plain_now)

    def records(self) -> list[dict[str, Any]]:
        """Return one dict per row, for `pandas.DataFrame` or JSON."""
        return [asdict(row) for row in self.rows]

    def summary(self) -> dict[str, float]:
        """Return up to twelve finite values by tag, for a logger. Per-matrix ones are medians."""
        return _to_tagged_scalars(
            {"step": self.step, "skipped_steps": self.skipped_steps, **self._summary}
        )

    def scalars(self) -> dict[str, float]:
        """Return `summary()` and the statistics of every matrix, by tag.

        A matrix's current branch is `mimuon/plain_now/<name>`: 1 for fallback, 0 for orthogonalized
        steps. A matrix that has taken no step has no tags.
        """
        keys = (*STAT_COLUMNS, "share", "plain_now")
        rows = [row for row in self.rows if row.norm is not None]
        values = {f"{key}/{row.name}": getattr(row, key) for row in rows for key in keys}
        return self.summary() | _to_tagged_scalars(values)

    def suggest_tau(
        self,
        fallback_fraction: float,
        earlier_reports: Iterable[Report] | Mapping[int, Report] = (),
    ) -> float:
        """Return a numeric tau at which `fallback_fraction` of the observed gaps fail the gap test.

        A report holds one gap per matrix, or one norm under criterion="norm". The tau is valid for
        the criterion and the loss scale that produced them, and until their distribution drifts.

        Args:
            fallback_fraction: The target fraction of all matrices' steps, in (0, 1). It is rounded
                to a multiple of one over the number of gaps.
            earlier_reports: More reports of this run, as a list or by step, whose gaps are pooled
                with this one's. Equal reports count once, so this one may be among them.

        Raises:
            TypeError: `earlier_reports` is not a collection of reports.
            ValueError: `fallback_fraction` is out of range, no gap test has run, or too many gaps
                are 0 or inf for any tau to give that fraction.

        Example:
            >>> import numpy as np
            >>> from mimuon.adapters.numpy import MiMuon
            >>> optimizer = MiMuon({"weight": np.ones((4, 6))}, lr=0.02, check_every=1)
            >>> rng, reports = np.random.default_rng(0), []
            >>> for _ in range(20):
            ...     optimizer.step({"weight": rng.normal(size=(4, 6))})
            ...     reports.append(optimizer.report())
            >>> tau = optimizer.report().suggest_tau(0.25, reports)
            >>> sum(report.rows[0].gap < tau for report in reports)
            5
        """
        reports = {self, *_parse_reports(earlier_reports)}
        # A step with a zero momentum counts as neither branch, so its gap is excluded.
        gaps = [row.gap for x in reports for row in x.rows if row.gap is not None and row.norm]
        return compute_tau_quantile(gaps, fallback_fraction)

    def table(self, *, full: bool = False) -> str:
        """Return the table. Unless `full`, a long one merges similar rows into their medians."""
        return format_table(self, full=full)

    def __repr__(self) -> str:
        return self.table()


def _parse_reports(reports: Any) -> list[Report]:
    """Return `earlier_reports` as a list. Raises TypeError."""
    values = reports.values() if isinstance(reports, Mapping) else reports
    expected = "earlier_reports must be a list or dict of reports"
    if not isinstance(values, Iterable):
        raise TypeError(f"{expected}, not one {type(reports).__name__}.")
    values = list(values)
    for value in values:
        if not isinstance(value, Report):
            raise TypeError(f"{expected}, but it contains a value of type {type(value).__name__}.")
    return values


def _to_tagged_scalars(values: dict[str, Any]) -> dict[str, float]:
    return {
        f"mimuon/{k}": float(v) for k, v in values.items() if v is not None and math.isfinite(v)
    }


def split_stats(
    routes: Sequence[Route], step: int, state: MatrixState, metrics: Metrics
) -> list[TensorStats | None]:
    """Return each tensor's statistics, from a state and metrics whose fields are Python lists."""
    lr, adamw_lr = map(_replace_negative_with_none, metrics.lrs)
    rms, ratios = metrics.weight_rms, metrics.update_ratio
    return [
        TensorStats(step, lr, state.slice_matrices(a, b), rms[a:b], ratios[a:b])
        if route.layout
        else TensorStats(step, adamw_lr)
        for route, (a, b) in zip(routes, pairwise(get_matrix_offsets(routes)))
    ]


def _replace_negative_with_none(value: float) -> float | None:
    return None if value < 0 else value


def make_report(
    xp: Any, routes: Sequence[Route], stats: Sequence[TensorStats | None], skipped_steps: int = 0
) -> Report:
    """Return the report. `stats` has None for a tensor with no state.

    Args:
        xp: An Array API namespace with float64, which computes the summary on the host.
    """
    rows = [row for route, x in zip(routes, stats) for row in _make_rows(route, x)]
    states = [x.state for x in stats if x and x.state]
    step = max((x.step for x in stats if x), default=0)
    summary = _compute_host_summary(xp, rows, states)
    is_norm_growing = bool(summary["inflating"]) if "inflating" in summary else None
    warnings = _describe_skipped_steps(skipped_steps, step), describe_unreachable_tau(states)
    messages = " ".join(filter(None, warnings)) or None, _make_note(states, is_norm_growing)
    return Report(
        tuple(_deduplicate_names(rows)), skipped_steps, *messages, is_norm_growing, step, summary
    )


def _compute_host_summary(
    xp: Any, rows: Sequence[Row], states: Sequence[MatrixState]
) -> dict[str, float]:
    def get_known_values(name: str, route: str = "mimuon") -> list[float]:
        values = (getattr(row, name) for row in rows if row.route == route)
        return [UNKNOWN, *(value for value in values if value is not None)]

    lrs = [max(get_known_values("lr")), max(get_known_values("lr", "adamw"))]
    lists = lrs, get_known_values("weight_rms"), get_known_values("update_ratio")
    metrics = Metrics(*(xp.asarray(values, dtype=xp.float64) for values in lists))
    placeholder = MatrixState._make([0] * len(MatrixState._fields))  # so that no array is empty
    state = MatrixState(*map(xp.asarray, zip(placeholder, *_split_by_matrix(states))))
    values = {name: float(x) for name, x in compute_summary(xp, state, metrics).items()}
    return {name: x for name, x in values.items() if math.isfinite(_restore_inf(x))}


def _describe_skipped_steps(skipped_count: int, taken_count: int) -> str | None:
    if not skipped_count:
        return None
    total_count = skipped_count + taken_count
    return f"MiMuon skipped {skipped_count} of {total_count} steps: {NON_FINITE_CAUSE}."


def _deduplicate_names(rows: list[Row]) -> Iterator[Row]:
    """Append a number to duplicate names, since a name is a row's key in `scalars` and in plots.

    Duplicates can come from several parameter groups or states.
    """
    used_names = {row.name for row in rows}
    last_number: dict[str, int] = {}
    for row in rows:
        if row.name not in last_number:
            last_number[row.name] = 1
            yield row
            continue
        name = row.name
        while name in used_names:
            last_number[row.name] += 1
            name = f"{row.name} ({last_number[row.name]})"
        used_names.add(name)
        yield replace(row, name=name)


def _make_note(states: Sequence[MatrixState], is_norm_growing: bool | None) -> str | None:
    auto_tau_matrices = [
        m for m in _split_by_matrix(states) if m.step and m.norm_threshold != NO_THRESHOLD
    ]
    if any(matrix.norm_growth_count == NO_PARAMS for matrix in auto_tau_matrices):
        return (
            "update() was not given the parameters, so tau='auto' cannot tell when the data is "
            "memorized, and behaves as Muon. Pass them as its third argument."
        )
    if is_norm_growing and 2 * sum(map(is_in_fallback, auto_tau_matrices)) > len(auto_tau_matrices):
        return (
            "most matrices are taking fallback (plain) steps: only parameter norm growth lowers "
            "the loss, and their momentum norms are below norm_limit, so the training data is "
            "fitted. Use a smaller tau_ratio to continue fitting."
        )
    return None


def _get_norm_threshold(matrix: MatrixState) -> float | None:
    return min(matrix.norm_threshold, MAX_NORM_THRESHOLD) if matrix.norm_threshold > 0 else None


def _split_by_matrix(states: Sequence[MatrixState]) -> list[MatrixState]:
    return [MatrixState(*values) for state in states for values in zip(*state)]


def describe_unreachable_tau(states: Sequence[MatrixState]) -> str | None:
    """Return a warning if no matrix passes a numeric tau. The states' fields are Python lists."""
    matrices = _split_by_matrix(states)
    fixed_tau_matrices = [
        m for m in matrices if m.norm_threshold == NO_THRESHOLD and m.tau < _FLOAT32_MAX
    ]
    # A matrix of rank 1 has an infinite gap, so it passes any tau and is excluded.
    tested = [m for m in fixed_tau_matrices if m.gap != UNTESTED and m.gap < _FLOAT32_MAX]
    if not tested or any(m.passed for m in tested):
        return None
    orthogonalized_count = sum(m.orthogonalized_count for m in tested)
    fallback_count = sum(m.fallback_count for m in tested)
    is_unreachable = orthogonalized_count < fallback_count and all(
        m.tau > 10 * m.gap for m in tested
    )
    has_never_passed = orthogonalized_count == 0 and fallback_count >= 8 * len(tested)
    if not (is_unreachable or has_never_passed):
        return None
    gaps = [m.gap for m in tested]
    return (
        f"no matrix passes tau={tested[0].tau:.3g}, so MiMuon is running as momentum SGD. The gaps "
        f"range from {min(gaps):.2g} to {max(gaps):.2g}; tau={min(gaps) / 2:.1g} would pass them "
        "all. For a mix of both branches, use the report's suggest_tau(fallback_fraction). "
        "tau='auto' finds a value for each matrix."
    )


def _make_rows(route: Route, stats: TensorStats | None) -> Iterator[Row]:
    lr = stats.lr if stats and stats.step else None
    if not route.layout:
        yield Row(route.name, route.name, "adamw", route.reason, route.shape, lr=lr)
    matrices = _split_by_matrix([stats.state]) if stats and stats.state else []
    for i, shape in enumerate(route.matrix_shapes):
        name = f"{route.name}[{i}]" if route.matrix_count > 1 else route.name
        row = Row(name, route.name, "mimuon", route.reason, shape, lr=lr)
        if stats and matrices[i].step:
            rms, ratio = map(
                _replace_negative_with_none, (stats.weight_rms[i], stats.update_ratio[i])
            )
            row = replace(row, weight_rms=rms, update_ratio=ratio, **_get_row_stats(matrices[i]))
        yield row


def _restore_inf(stored: float) -> float:
    return math.inf if stored in (_FLOAT32_MAX, _FLOAT64_MAX) else stored


def _get_row_stats(matrix: MatrixState) -> dict[str, Any]:
    update_count = matrix.orthogonalized_count + matrix.fallback_count
    return {
        "gap": None if matrix.gap == UNTESTED else _restore_inf(matrix.gap),
        "tau": _restore_inf(matrix.tau),
        "orthogonalized_steps": matrix.orthogonalized_count,
        "plain_steps": matrix.fallback_count,
        "share": matrix.orthogonalized_count / update_count if update_count else None,
        "plain_now": bool(is_in_fallback(matrix)),
        "norm": _restore_inf(matrix.norm),
        "norm_limit": _get_norm_threshold(matrix),
    }
