import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from mimuon_core import Backend
from mimuon_core.report import Report, Row, TensorStats, escape_name, make_report
from mimuon_core.routing.route import Route
from mimuon_core.state import init_matrix_state

from ..conformance import reference
from ..drivers import NumPy
from ..matrices import make_gaussian_arrays, make_zero_arrays


def run_steps(shapes, step_count=1, **options):
    harness, rng = NumPy(make_zero_arrays(shapes), **options), np.random.default_rng(0)
    for _ in range(step_count):
        harness.step(make_gaussian_arrays(rng, shapes))
    return harness


def test_records_and_scalars_hold_builtin_numbers():
    harness = run_steps({"w": (4, 6), "column": (2, 1, 1, 1), "conv": (1, 3, 2, 2)}, tau=1e-9)
    report, gap = (
        harness.report(),
        pytest.approx(reference.compute_gap(harness.get_state("w")["momentum"])),
    )
    matrix, column, conv = json.loads(json.dumps(report.records()))
    assert matrix.items() >= {"name": "w", "route": "mimuon", "shape": [4, 6], "share": 1}.items()
    assert (matrix["gap"], column["gap"], conv["gap"]) == (gap, None, np.inf)
    assert report.scalars()["mimuon/gap/w"] == gap
    assert all(type(x) is float and np.isfinite(x) for x in report.scalars().values())


def test_table_shows_routes_before_first_step():
    lines = str(run_steps({"w": (4, 6), "head.weight": (3, 4)}, 0).report()).splitlines()
    assert lines[1].split() == ["w", "1", "mimuon", "shape?", "4x6", *["-"] * 8]
    assert lines[2].split()[:4] == ["head.weight", "1", "adamw", "head"]


def test_table_of_thousand_tensors_is_merged_or_truncated():
    shapes = {
        f"layers.{i}.{name}": (3, 4) for i in range(250) for name in ("fc1.weight", "fc2.weight")
    }
    report = run_steps(shapes | {f"layers.{i}.bias": (3,) for i in range(500)}).report()
    assert [line.split()[:2] for line in str(report).splitlines()[1:-3]] == [
        ["layers.*.fc1.weight", "250"],
        ["layers.*.fc2.weight", "250"],
        ["*", "500"],
    ]
    assert len(report.table(full=True).splitlines()) == 1004
    unmergeable = run_steps({f"w{i}": (2, 2) for i in range(1000)}, 0).report()
    assert len(str(unmergeable).splitlines()) < 70


def test_table_escapes_control_characters_in_names():
    (_, line, _, _) = str(run_steps({"a\nb\x1b[31m é": (2, 2)}, 0).report()).splitlines()
    assert line.startswith("a\\nb\\x1b[31m é")


@pytest.mark.parametrize("tau", [0, np.inf, "auto", 1e-4])
def test_no_warning_unless_finite_tau_is_unreachable(tau):
    with warnings.catch_warnings(action="error"):
        assert run_steps({"a": (8, 8), "b": (8, 12)}, 64, tau=tau).report().warning is None


def test_slightly_too_large_tau_warns_within_eight_steps():
    harness = NumPy(make_zero_arrays({"w": (2, 2)}), tau=2.0, momentum=0.0)
    grads = {"w": np.diag([1.0, 2.0])}
    with pytest.warns(UserWarning, match="tau=2, .* from 1 to 1; tau=0.5 .* suggest_tau"):
        [harness.step(grads) for _ in range(8)]


def test_report_lists_fallback_matrices_and_adds_note_for_majority():
    harness = NumPy(make_zero_arrays(dict.fromkeys("abc", (2, 2))), momentum=0.0, check_every=1)

    def step_and_report(*scales):
        harness.step({name: scale * np.diag([0.1, 0.2]) for name, scale in zip("abc", scales)})
        return harness.report()

    assert step_and_report(1, 1, 1).scalars()["mimuon/inflating"] == 0
    assert not any(step_and_report(1, 1, 1).plain_now for _ in range(65))
    report = step_and_report(1, 1e-3, 1)
    assert "Inflating: yes." in str(report)
    norm, threshold = (report.scalars()[f"mimuon/{key}/b"] for key in ("norm", "norm_limit"))
    assert (norm, threshold) == pytest.approx((1e-3 * 0.05**0.5, 0.005 * 0.05**0.5))
    assert (report.plain_now, report.note) == (("b",), None)
    assert [line.split()[-1] for line in str(report).splitlines()[1:3]] == ["orthogonal", "plain"]
    report = step_and_report(1e-3, 1e-3, 1)
    assert report.scalars()["mimuon/plain_now"] == 2
    assert "smaller tau_ratio" in str(report).splitlines()[-1]
    assert report.warning is None


@pytest.mark.parametrize("tau", [np.inf, 1.0])
def test_fallback_under_numeric_tau_adds_no_note(tau):
    report = run_steps({"w": (4, 6)}, tau=tau).report()
    assert (report.plain_now, report.note, report.inflating) == (("w",), None, None)
    assert report.rows[0].norm > 0
    assert report.rows[0].norm_limit is None


def test_duplicate_row_names_get_numeric_suffixes():
    routes = [Route(name, (2, 2), "shape", ("out", "in")) for name in ("w", "w", "w (2)", "w")]
    initial_state = init_matrix_state(Backend.of(np.empty(0)), 1, np.float32).map_fields(
        np.ndarray.tolist
    )
    states = [initial_state._replace(gap=[float(i)], step=[1]) for i in range(4)]
    report = make_report(np, routes, [TensorStats(1, 0.1, x, [1.0], [1.0]) for x in states])
    assert [row.name for row in report.rows] == ["w", "w (3)", "w (2)", "w (4)"]
    assert [x for tag, x in report.scalars().items() if "/gap/" in tag] == [0, 1, 2, 3]


def test_truncated_table_gives_omitted_line_count():
    rows = tuple(Row(f"w{i}", f"w{i}", "mimuon", "shape", (2, 2)) for i in range(63))
    assert "... and 3 more lines" in Report(rows).table()


def test_long_name_is_truncated_on_the_left():
    assert escape_name("encoder.layers.0.weight", 11) == "...0.weight"


@pytest.mark.parametrize(("fallback_count", "label"), [(70, "plain"), (2, "2 plain")])
def test_merged_row_gives_fallback_count(fallback_count, label):
    stats = [{"plain_steps": 1, "plain_now": i < fallback_count} for i in range(70)]
    rows = [Row(f"w.{i}", "w", "mimuon", "shape", (2, 2), **x) for i, x in enumerate(stats)]
    assert Report(tuple(rows)).table().splitlines()[1].endswith(f"  {label}")


def make_gap_report(*gaps, step=1):
    rows = [
        Row(f"w{i}", f"w{i}", "mimuon", "shape", (2, 2), gap=gap, norm=1.0)
        for i, gap in enumerate(gaps)
    ]
    return Report(tuple(rows), step=step)


@pytest.mark.parametrize(
    ("gaps", "fallback_fraction", "expected_tau"),
    [
        ((1e-2, 1e-8, 1e-4, 1e-6), 0.25, 1e-7),
        ((1e-2, 1e-8, 1e-4, 1e-6), 0.45, 1e-5),
        ((1e-2, 1e-8, 1e-4, 1e-6), 0.01, 5e-9),
        ((1e-2, 1e-8, 1e-4, 1e-6), 0.99, 2e-2),
        ((1e-200, 1e-202), 0.5, 1e-201),
        ((1, 4, np.inf, np.inf), 0.25, 2),
        ((1, 4, np.inf, np.inf), 0.5, 8),
        ((0, 0, 1, 4), 0.5, 0.5),
        ((0, 0, 1, 4), 0.75, 2),
        ((1, 4, None, None), 0.5, 2),
    ],
)
def test_suggested_tau_is_quantile_of_gaps(gaps, fallback_fraction, expected_tau):
    tau = make_gap_report(*gaps).suggest_tau(fallback_fraction)
    assert tau == pytest.approx(expected_tau, rel=1e-12, abs=0)


def test_suggested_tau_at_tie_does_not_exceed_tied_gaps():
    assert make_gap_report(2.0, 2.0).suggest_tau(0.5) == 2.0


def test_suggest_tau_pools_each_report_once():
    first, last = make_gap_report(1.0, 4.0), make_gap_report(16.0, 64.0, step=2)
    assert last.suggest_tau(0.5) == 32
    for earlier_reports in (
        [first],
        [first, make_gap_report(16.0, 64.0, step=2)],
        {0: make_gap_report(None, None, step=0), 1: first, 2: last},
        iter([first]),
    ):
        assert last.suggest_tau(0.5, earlier_reports) == 8


def test_suggest_tau_excludes_matrix_with_zero_momentum():
    harness = NumPy(make_zero_arrays(dict.fromkeys("abc", (2, 2))), tau=1e-9, momentum=0.0)
    harness.step({"a": np.diag([1.0, 2.0]), "b": np.diag([1.0, 5.0]), "c": np.zeros((2, 2))})
    assert harness.report().rows[2].gap is not None
    assert harness.report().suggest_tau(0.6) == pytest.approx(2)


@pytest.mark.parametrize(
    ("step_count", "options"),
    [
        (0, {"check_every": 1}),
        (3, {}),
        (3, {"criterion": "norm"}),
        (3, {"tau": 0, "check_every": 1}),
    ],
    ids=str,
)
def test_suggest_tau_without_gaps_names_check_every(step_count, options):
    report = run_steps({"w": (4, 6), "bias": (4,)}, step_count, **options).report()
    with pytest.raises(ValueError, match="Set check_every=10 with tau='auto'"):
        report.suggest_tau(0.5)


@pytest.mark.parametrize("fallback_fraction", [0, 1, -0.1, 30, np.nan, np.inf, True, None, "half"])
def test_suggest_tau_rejects_invalid_fraction(fallback_fraction):
    with pytest.raises(ValueError, match=r"fallback_fraction must be a number in \(0, 1\), not"):
        make_gap_report(1.0, 4.0).suggest_tau(fallback_fraction)


@pytest.mark.parametrize(
    ("gaps", "fallback_fraction", "message"),
    [
        ((1, 4, np.inf, np.inf), 0.75, r"2 of 4 gaps are inf .* between 0 and 0\.5\.$"),
        ((0, 0, 1, 4), 0.25, r"2 of 4 gaps are 0 .* between 0\.5 and 1\.$"),
        ((np.inf,), 0.1, r"1 of 1 gaps are inf .* Use criterion='norm'\.$"),
        ((0, np.inf), 0.5, r"1 of 2 gaps are 0 .* 1 of 2 gaps are inf .* Use criterion='norm'\.$"),
    ],
)
def test_suggest_tau_rejects_unreachable_fraction(gaps, fallback_fraction, message):
    with pytest.raises(ValueError, match=message):
        make_gap_report(*gaps).suggest_tau(fallback_fraction)


@pytest.mark.parametrize(
    ("earlier_reports", "message"),
    [(Report(()), "not one Report"), ([{"mimuon/step": 1.0}], "a value of type dict")],
    ids=["single report", "list of summaries"],
)
def test_suggest_tau_rejects_invalid_earlier_reports(earlier_reports, message):
    with pytest.raises(TypeError, match=f"earlier_reports must be .* {message}"):
        make_gap_report(1.0, 4.0).suggest_tau(0.5, earlier_reports)


def test_docs_example_reaches_requested_fallback_fraction():
    page = (Path(__file__).parents[2] / "docs/tau.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (block,) = [block for block in blocks if "suggest_tau" in block]
    exec(block, namespace := {})
    (row,) = namespace["optimizer"].report().rows
    assert row.plain_steps / 500 == pytest.approx(0.3, abs=0.15)
