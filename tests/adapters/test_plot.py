import io

import numpy as np
import pytest

from mimuon.adapters import plot

from ..conformance.test_auto_tau import generate_scaled_gradients, make_harness
from ..drivers import NumPy
from ..matrices import make_gaussian_arrays, make_zero_arrays


def count_plotted_points(figure):
    return {line.get_label(): np.isfinite(line.get_ydata()).sum() for line in figure.axes[0].lines}


def collect_reports(shapes, **options):
    harness, rng, reports = NumPy(make_zero_arrays(shapes), **options), np.random.default_rng(0), []
    for _ in range(20):
        harness.step(make_gaussian_arrays(rng, shapes))
        reports.append(harness.report())
    return reports


def test_plot_shades_each_fallback_step():
    reports = collect_reports({"$\\oops{$": (6, 6), "bias": (3,)}, tau=0.002, momentum=0)
    figure = plot.plot_reports(reports)
    figure.savefig(io.BytesIO())  # would raise if the name were parsed as mathtext
    assert count_plotted_points(figure) == {"norm": 20, "norm limit": 0, "gap": 20, "tau": 20}
    fallback_shading, norm_growth_shading = figure.axes[0].collections
    fallback_count = reports[-1].rows[0].plain_steps - reports[0].rows[0].plain_steps
    assert len(fallback_shading.get_paths()) == fallback_count > 0
    assert not norm_growth_shading.get_paths()


def test_auto_tau_plot_shows_both_fallback_conditions():
    harness, reports = make_harness(NumPy, momentum=0.0), []
    for grads in generate_scaled_gradients(harness, [1] * 68 + [1e-3] * 12):
        harness.step(grads)
        reports.append(harness.report())
    figure = plot.plot_reports(reports, "wide")
    assert count_plotted_points(figure) == {"norm": 80, "norm limit": 80, "gap": 1, "tau": 9}
    assert [len(shading.get_paths()) for shading in figure.axes[0].collections] == [8, 55]


def test_subplot_label_gives_start_of_current_fallback():
    harness, reports = NumPy(make_zero_arrays({"a": (2, 2), "b": (2, 2)}), tau=0.5, momentum=0), {}
    for step, scale in zip((10, 20, 30, 40, 50), (1, 0.1, 1, 0.1, 0.1)):
        harness.step({"a": scale * np.diag([1.0, 2.0]), "b": np.diag([1.0, 2.0])})
        reports[step] = harness.report()
    labels = [[text.get_text() for text in axes.texts] for axes in plot.plot_reports(reports).axes]
    assert labels == [["plain since step 40"], []]


def test_plot_samples_excess_matrices_and_raises_if_none_match():
    reports = collect_reports({f"w{i}": (3, 3) for i in range(30)}, tau=0)
    figure = plot.plot_reports(reports, "w1*", most=5)
    assert len(figure.axes) == 5
    assert "Only 5 of 11 matrices are shown" in figure.get_supxlabel()
    with pytest.raises(ValueError, match="nothing to draw"):
        plot.plot_reports(reports, "v*")
    with pytest.raises(ValueError, match="at least 1, not 0"):
        plot.plot_reports(reports, most=0)
