"""Behaviour that is specific to the adapters that update parameters in place.

The state key "votes" holds the counter that detects norm growth.
"""

import numpy as np
import pytest

from ..matrices import assert_close, make_gaussian_arrays, make_zero_arrays
from .harness import assert_matches_reference
from .test_auto_tau import generate_scaled_gradients, make_harness, run_scaled_steps

SHAPES = {"a": (12, 8), "b": (8, 12), "bias": (5,), "embed": (6, 4)}


def test_gap_test_schedule_follows_step_count_of_each_param(inplace_driver):
    rng, shapes = np.random.default_rng(2), {"a": (12, 8), "b": (12, 8)}
    harness = inplace_driver(make_zero_arrays(shapes), check_every=3, tau=0.003, momentum=0.0)
    harness.step(make_gaussian_arrays(rng, shapes) | {"b": None})
    assert (
        assert_matches_reference(harness, [make_gaussian_arrays(rng, shapes) for _ in range(12)])[
            "fallback"
        ]
        > 0
    )


@pytest.mark.parametrize("nesterov", [False, True])
def test_gradients_are_not_modified(inplace_driver, nesterov):
    grads = make_gaussian_arrays(np.random.default_rng(3), SHAPES)
    harness = inplace_driver(make_zero_arrays(SHAPES), nesterov=nesterov, momentum=0.0)
    harness.step(grads)
    np.testing.assert_equal(
        {name: harness.to_numpy(grad) for name, grad in harness.grads.items()}, grads
    )


@pytest.mark.parametrize("failure", ["exception", np.nan, 0.0])  # a number multiplies the result
@pytest.mark.parametrize(
    "options",
    [{"ns_dtype": "float64"}, {"method": "svd"}, {"method": "svd", "dtype": "float64"}],
    ids=str,
)
def test_solver_failure_raises_and_other_matrices_are_updated(
    inplace_driver, monkeypatch, failure, options
):
    rng, shapes = np.random.default_rng(4), {"w": (6, 6), "other": (5, 7)}
    harness = inplace_driver(
        {n: np.ones(s) for n, s in shapes.items()}, tau=1e-12, weight_decay=0.5, **options
    )
    harness.step(make_zero_arrays(shapes))
    executor = (
        getattr(harness.optimizer, "_executor", None) or harness.optimizer._plan_cache.executor
    )
    backend = executor.groups[0].backend

    def make_failing_solver(solver):
        def solve(x, **kwargs):
            if x.shape[-1] != 6:
                return solver(x, **kwargs)
            if failure == "exception":
                raise backend.solver_error("did not converge")
            result = solver(x, **kwargs)
            return (
                tuple(y * failure for y in result)
                if isinstance(result, tuple)
                else result * failure
            )

        return solve

    linalg = backend.xp.linalg
    for name in ("eigvalsh", "eigh", "svd"):
        monkeypatch.setattr(linalg, name, make_failing_solver(getattr(linalg, name)))

    def step_and_report():
        harness.step(make_gaussian_arrays(rng, shapes))
        harness.report()

    with pytest.raises(RuntimeError, match=r"solver failed \(in 'w'\)"):
        step_and_report()
    np.testing.assert_array_equal(harness.get_params()["w"], 0.25)  # the decay of two steps
    assert [(row.orthogonalized_steps, row.plain_now) for row in harness.report().rows] == [
        (0, False),
        (1, False),
    ]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": (12, 8)}, "has 1 parameters"),
        (SHAPES | {"b": (12, 8)}, r"'b' of shape \(12, 8\) where"),
        ({name.upper(): shape for name, shape in SHAPES.items()}, "'A' of shape"),
    ],
)
def test_state_from_another_model_is_rejected(inplace_driver, shapes, message):
    rng = np.random.default_rng(5)
    harness = inplace_driver(make_zero_arrays(SHAPES))
    other_harness = inplace_driver(make_zero_arrays(shapes), lr=0.5)
    harness.step(make_gaussian_arrays(rng, SHAPES))
    other_harness.step(make_gaussian_arrays(rng, shapes))
    before = harness.get_states()
    with pytest.raises(ValueError, match=f"another model.*{message}"):
        harness.load_state(other_harness.save_state())
    np.testing.assert_equal(harness.get_states(), before)


def test_loaded_state_restores_routes_and_options(inplace_driver):
    rng = np.random.default_rng(6)
    harness = inplace_driver(
        make_zero_arrays(SHAPES), adamw=["a"], split={"b": (4, 4)}, momentum=0.5
    )
    harness.step(make_gaussian_arrays(rng, SHAPES))
    resumed = inplace_driver(harness.get_params())
    resumed.load_state(harness.save_state())
    grads = make_gaussian_arrays(rng, SHAPES)
    harness.step(grads)
    resumed.step(grads)
    np.testing.assert_equal(resumed.get_params(), harness.get_params())
    assert resumed.report() == harness.report()


def test_switching_from_numeric_to_auto_tau_resets_tau(inplace_driver):
    rng, shapes = np.random.default_rng(7), {"w": (12, 8)}
    harness = inplace_driver(make_zero_arrays(shapes), tau=1.0)
    for _ in range(70):
        harness.step(make_gaussian_arrays(rng, shapes))
    harness.change_options(tau="auto")
    for _ in range(30):
        harness.step(make_gaussian_arrays(rng, shapes))
    assert harness.report().rows[0].orthogonalized_steps == 30


def test_matrix_without_gradient_blocks_neither_probes_nor_weight_decay(inplace_driver):
    harness = make_harness(inplace_driver, momentum=0.0, weight_decay=0.5)
    run_scaled_steps(
        harness, [1] * 70 + [1e-6] * 20
    )  # both are in fallback, with weight decay suspended
    for grads in generate_scaled_gradients(harness, [1] * 20):
        harness.step({"wide": -grads["wide"], "tall": None})
    assert (harness.get_state("wide")["votes"], harness.get_state("tall")["votes"]) == (0, 12)
    before = harness.get_params()["wide"]
    harness.step({"wide": 0 * before, "tall": None})
    assert_close(harness.get_params()["wide"], 0.95 * before, 1e-6)


def test_frozen_matrix_in_fallback_does_not_reset_norm_growth_count(inplace_driver):
    harness = make_harness(inplace_driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 70 + [1e-6] * 10)  # both are in fallback
    for grads in generate_scaled_gradients(harness, [1] * 5):
        harness.step({"wide": -grads["wide"], "tall": None})
    assert harness.get_state("wide")["votes"] == 9


def test_switching_to_numeric_tau_resets_norm_growth_count(inplace_driver):
    harness = make_harness(inplace_driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 31)
    assert harness.report().inflating
    harness.change_options(tau=0)
    run_scaled_steps(harness, [1])
    assert harness.get_state("wide")["votes"] == 0


def test_report_reflects_tau_change_from_inf_to_zero(inplace_driver):
    rng, shapes = np.random.default_rng(9), {"w": (6, 4)}
    harness = inplace_driver(make_zero_arrays(shapes), tau=np.inf)
    harness.step(make_gaussian_arrays(rng, shapes))
    assert (harness.report().rows[0].plain_steps, harness.report().plain_now) == (1, ("w",))
    harness.change_options(tau=0)
    harness.step(make_gaussian_arrays(rng, shapes))
    assert (harness.report().share, harness.report().plain_now) == (0.5, ())
