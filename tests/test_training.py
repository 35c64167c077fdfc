"""Short, seeded versions of the study's experiments."""

import pytest

from study.runs import (
    FALLBACK_FRACTION_KEY,
    FALLBACK_MATRIX_COUNT_KEY,
    MAX_LATE_LOSS_KEY,
    train_model,
)

pytestmark = pytest.mark.slow


def train_muon_and_mimuon(task_name, step_count, **config_overrides):
    """Return the last checkpoint's metrics for Muon (tau=0) and for MiMuon's defaults."""
    return [
        train_model(
            {
                "task": task_name,
                "seed": 0,
                "steps": step_count,
                "optimizer": {"lr": 0.02, "options": options},
            }
            | config_overrides
        )["history"][-1]
        for options in ({"tau": 0}, {})
    ]


def test_default_generalizes_better_than_muon_after_memorization():
    muon, mimuon = train_muon_and_mimuon("MLP", 700)
    assert mimuon["test"]["loss"] < 0.6 * muon["test"]["loss"]
    assert mimuon["test"]["accuracy"] >= muon["test"]["accuracy"]
    assert mimuon[FALLBACK_MATRIX_COUNT_KEY] == 2


@pytest.mark.parametrize(
    "loss_scaling", [(0, 0, 1), (63, 64, 1000), (0, 10, 1000), (0, 400, 65536)], ids=str
)
def test_default_matches_muon_on_large_dataset(loss_scaling):
    muon, mimuon = train_muon_and_mimuon("denoiser", 400, loss_scaling=loss_scaling)
    assert mimuon["test"]["loss"] == pytest.approx(muon["test"]["loss"], rel=0.01)
    assert mimuon[FALLBACK_FRACTION_KEY] < 0.02
    assert mimuon[FALLBACK_MATRIX_COUNT_KEY] == 0


def test_regression_takes_no_fallback_steps_as_momentum_loses_rank():
    assert train_muon_and_mimuon("regression", 700)[1][FALLBACK_FRACTION_KEY] == 0


@pytest.mark.parametrize("task_name", ["physics-informed net", "second head, weight 0.0001"])
def test_gradient_decay_without_overfitting_causes_no_fallback_steps(task_name):
    muon, mimuon = train_muon_and_mimuon(task_name, 600)
    assert mimuon[FALLBACK_FRACTION_KEY] == 0
    assert mimuon["test"]["loss"] == muon["test"]["loss"]


def test_fallback_is_brief_when_loss_weight_decays_during_norm_growth():
    muon, mimuon = train_muon_and_mimuon(
        "fading classifier", 1000, seed=1
    )  # not all seeds fall back
    assert 0 < mimuon[FALLBACK_FRACTION_KEY] < 0.05
    assert mimuon["test"]["loss"] == pytest.approx(muon["test"]["loss"], rel=0.05)


def test_weight_decay_causes_no_loss_spike_after_convergence():
    optimizer = {"lr": 0.02, "weight_decay": 0.1, "options": {}}
    result = train_model({"task": "reversal", "seed": 0, "steps": 1500, "optimizer": optimizer})
    assert result["history"][-1][FALLBACK_FRACTION_KEY] > 0.3
    assert result[MAX_LATE_LOSS_KEY] < 1e-3
