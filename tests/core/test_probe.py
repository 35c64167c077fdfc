"""Edge cases of the probe and of suspended weight decay, which whole runs seldom reach.

These tests edit saved states. mimuon_core/checkpoint/schema.py maps the stored keys to fields:
"usual_share" is the running gradient-norm fraction, "credit" is `norm_threshold`, "votes" is
`norm_growth_count`, "still_looks" is `fallback_probe_count`, "had_trial" is `has_retried`, and
"shrinkage" is `cumulative_decay`.
"""

import numpy as np
import pytest

from mimuon.adapters.numpy import MiMuon


def step_from_state(grad_norms, *, fractions=(0.6, 0.8), options=None, **entries):
    """Take one step on a matrix and a bias whose gradients both indicate norm growth.

    Returns the new parameters and both saved states.
    """
    params = {"w": np.diag([0.6, 0.8]), "bias": np.ones(1)}
    optimizer = MiMuon(params, **{"lr": 0.0, "momentum": 0.0} | (options or {}))
    saved = optimizer.state_dict()
    for key, value in ({"step": 100} | entries).items():
        saved["state"][0][key][...] = value
    for state, fraction in zip(saved["state"], fractions):
        state["usual_share"][...] = fraction
    optimizer.load_state_dict(saved)
    optimizer.step({name: -norm * x for (name, x), norm in zip(params.items(), grad_norms)})
    return params, *optimizer.state_dict()["state"]


@pytest.mark.parametrize(("step", "expected"), [(60, 0.8), (65, 0.01 * np.exp(0.05))])
def test_gradient_fraction_rises_immediately_only_during_warmup(step, expected):
    _, matrix, bias = step_from_state([0.6, 0.8], fractions=(0.6, 0.01), step=step)
    assert [matrix["usual_share"], bias["usual_share"]] == pytest.approx([0.6, expected])


@pytest.mark.parametrize(
    ("threshold", "probe_count", "increment"), [(0.5, 30, 1), (0.7, 30, 0), (0.7, 29, 1)]
)
def test_probe_after_retries_needs_matrix_gradient_over_threshold(
    threshold, probe_count, increment
):
    _, matrix, _ = step_from_state([0.6, 0.8], votes=7, credit=threshold, still_looks=probe_count)
    assert matrix["votes"] == 7 + increment


@pytest.mark.parametrize("grad_norms", [[0, 0], [1e200, 1]])
def test_zero_or_out_of_range_gradient_keeps_gradient_fractions(grad_norms):
    _, matrix, bias = step_from_state(grad_norms)
    assert [matrix["usual_share"], bias["usual_share"]] == [0.6, 0.8]


@pytest.mark.parametrize(("fallback_rate", "expected"), [(1, 0.2), (0.75, 0.15), (0.25, 0.05)])
def test_cumulative_decay_follows_fraction_of_fallback_steps(fallback_rate, expected):
    options = {"lr": 0.02, "weight_decay": 1.0, "fallback_rate": fallback_rate}
    entries = {"votes": 12, "credit": 0.9, "passed": False, "tau": 1.0, "shrinkage": 0.1}
    _, matrix, _ = step_from_state([0.6, 0.8], options=options, **entries)
    assert matrix["shrinkage"] == pytest.approx([expected])


@pytest.mark.parametrize(("growth_count", "expected"), [(4, False), (5, True)])
def test_end_of_norm_growth_clears_retry_flag(growth_count, expected):
    _, matrix, _ = step_from_state([0.6, 0.8], votes=growth_count, had_trial=True)
    assert matrix["had_trial"] == expected


def test_stack_decays_by_fraction_of_unsuspended_matrices():
    params = {"w": np.ones((4, 2, 2))}
    optimizer = MiMuon(params, lr=1.0, weight_decay=0.5, layout={"w": "stack out in"})
    saved = optimizer.state_dict()
    saved["state"][0]["shrinkage"][...] = [0.0, 0.25, 0.25, 0.25]
    optimizer.load_state_dict(saved)
    optimizer.step({"w": np.zeros((4, 2, 2))})
    np.testing.assert_array_equal(params["w"], 1 - 0.5 / 4)
