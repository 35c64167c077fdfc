"""Compares each step of a driver with the reference, which starts from the driver's state.

reference.py describes the keys of a state.
"""

from collections import Counter

import numpy as np
import pytest

from ..matrices import TOLERANCE, assert_close
from . import reference

INITIAL_STATE = dict.fromkeys(
    ("tau", "credit", "step", "norm", "votes", "still_looks", "shrinkage"), 0
)
INITIAL_STATE |= {"passed": True, "due": False, "had_trial": False, "usual_share": 0}


def assert_matches_reference(harness, gradient_steps, tolerance=TOLERANCE):
    """Step `harness` through `gradient_steps`, and check its parameters and state after each step.

    A tensor that gets AdamW counts in the probe for norm growth, but its update is not checked.

    Returns:
        How often the matrices took each branch of `reference.select_branch`. A matrix whose gap is
        within rounding error of tau counts as "near tie", and only its momentum is checked.
    """
    options, branch_counts = {**reference.DEFAULT_OPTIONS, **harness.options}, Counter()
    matrix_names = [row.name for row in harness.report().rows if row.route == "mimuon"]
    for grads in gradient_steps:
        old_params, old_states = harness.get_params(), harness.get_states()
        harness.step(grads)
        new_params, new_states = harness.get_params(), harness.get_states()
        grads = {name: np.asarray(grad, np.float64) for name, grad in grads.items()}
        scalars = {
            name: _get_scalars(state, name in matrix_names) for name, state in old_states.items()
        }

        momenta, branches, expected, gap_tolerances = {}, {}, {}, {}
        for name in matrix_names:
            _check_momentum_buffer(
                harness, options, grads[name], old_states[name], new_states[name]
            )
            momenta[name] = _compute_effective_momentum(options, grads[name], new_states[name])
            gap_tolerances[name] = _compute_gap_tolerance(harness, options, momenta[name])
            branches[name], expected[name], margin = reference.select_branch(
                scalars[name], grads[name], momenta[name], options
            )
            if margin <= gap_tolerances[name]:
                branches[name] = "near tie"
        branch_counts.update(branches.values())

        if (
            options["tau"] == "auto"
            and max(scalars[name]["step"] for name in matrix_names) % 5 == 0
        ):
            increment, fractions = reference.compute_probe_result(old_params, grads, scalars)
            expected = reference.apply_probe_result(expected, grads, increment, options)
            for name, fraction in fractions.items():
                assert new_states[name]["usual_share"][0] == pytest.approx(fraction, rel=1e-4)
        for name in matrix_names:
            if branches[name] != "near tie":
                assert new_states[name]["step"][0] == scalars[name]["step"] + 1
                _check_scalars(harness, new_states[name], expected[name], gap_tolerances[name])
                step = old_params[name], new_params[name], momenta[name], branches[name]
                is_decay_suspended = options["tau"] == "auto" and scalars[name]["shrinkage"] >= 0.25
                step_options = options | {"weight_decay": 0} if is_decay_suspended else options
                _check_update(
                    harness, step_options, *step, old_states[name], new_states[name], tolerance
                )
    return branch_counts


def _get_scalars(state, is_matrix):
    """Return a state's scalars. In torch, `state` is empty before the first step."""
    keys = INITIAL_STATE if is_matrix else ["usual_share"]
    return {key: state[key][0].item() if state else INITIAL_STATE[key] for key in keys}


def _check_momentum_buffer(harness, options, grad, old_state, new_state):
    eps, beta = float(np.finfo(harness.dtype).eps), options["momentum"]
    old_buffer = old_state.get("momentum", 0.0)
    atol = 4 * eps * (np.linalg.norm(old_buffer) + np.linalg.norm(grad))
    expected = beta * old_buffer + (1 - beta) * grad
    assert_close(new_state["momentum"], expected, 2**-8 if options["momentum_dtype"] else 0, atol)


def _compute_effective_momentum(options, grad, state):
    """Return the input of the gap test: the momentum buffer, or Nesterov's extrapolation of it."""
    beta, buffer = options["momentum"], state["momentum"]
    return beta * buffer + (1 - beta) * grad if options["nesterov"] else buffer


def _compute_gap_tolerance(harness, options, momentum):
    """Return the absolute error that is allowed in the gap of `momentum`."""
    eps = float(np.finfo(harness.dtype).eps)
    # Nesterov's momentum is rounded and never stored, and a norm is only summed in float32.
    is_exact = not options["nesterov"] and options["criterion"] == "gap"
    return (1e-9 if is_exact else 4 * eps + 1e-9) * np.linalg.norm(momentum)


def _check_scalars(harness, state, expected, gap_tolerance):
    finfo = np.finfo(harness.dtype)
    # The first tau is gap * threshold / norm, so that ratio multiplies the gap's error too.
    amplification = max(1, expected.get("credit", 0) / (expected["norm"] or 1))
    atols = {"gap": gap_tolerance, "tau": gap_tolerance * amplification}
    for key in expected.keys() - {"usual_share"}:
        value = min(float(expected[key]), float(finfo.max))
        ulp_count = 4 if key == "gap" else 8  # the others are the norm times one or two factors
        approx = pytest.approx(value, rel=ulp_count * float(finfo.eps), abs=atols.get(key, 0))
        assert float(state[key][0]) == approx, key


def _check_update(
    harness, options, old_param, new_param, momentum, branch, old_state, new_state, tolerance
):
    eps = float(np.finfo(harness.dtype).eps)
    atol = 2 * eps * (np.linalg.norm(old_param) + np.linalg.norm(new_param))
    is_orthogonalized = branch == "orthogonalized"
    delta, variance = reference.compute_delta(
        old_param, momentum, old_state.get("output_moment", [0.0])[0], branch, options
    )
    assert_close(new_param - old_param, delta, tolerance if is_orthogonalized else 8 * eps, atol)
    if options["normuon"]:
        assert_close(
            new_state["output_moment"][0],
            variance + np.zeros(len(old_param)),
            2 * tolerance * is_orthogonalized,
        )
