"""Smoke test of the benchmark of `Report.suggest_tau`."""

import re

import pytest

from benchmarks import suggested_tau

pytestmark = pytest.mark.slow


def test_benchmark_prints_row_per_fraction(monkeypatch, capsys):
    monkeypatch.setattr(suggested_tau, "SEED_COUNTS", {"MLP": 1})
    monkeypatch.setattr(suggested_tau, "PILOT_STEP_COUNT", 20)
    monkeypatch.setattr(suggested_tau, "WINDOW_STEP_COUNT", 10)
    suggested_tau.main()
    assert re.findall(r"MLP +\| (\d+)%", capsys.readouterr().out) == ["10", "50", "90"]
