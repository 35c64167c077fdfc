"""tau="auto" in every adapter: each step against the reference, and its intended effects.

mimuon_core/auto_tau.py defines the terms. `Report.inflating` means that norm growth is detected,
and a row's `plain_steps` and `norm_limit` are its fallback step count and its norm threshold.
"""

import numpy as np
import pytest

from ..matrices import assert_close, make_gaussian_arrays, make_matrix_with_spectrum
from .harness import assert_matches_reference

SHAPES = {"wide": (6, 20), "tall": (20, 6)}


def make_harness(driver, shapes=SHAPES, **options):
    return driver(
        make_gaussian_arrays(np.random.default_rng(0), shapes, 1.0), **{"lr": 0.1, **options}
    )


def generate_scaled_gradients(harness, scales, spectrum="power law", is_norm_growing=True):
    """Yield one step's gradients for each of `scales`.

    All have the same spectrum, so with momentum=0 each gap is proportional to its scale. With
    `is_norm_growing`, ⟨param, grad⟩ is always negative. Otherwise its sign alternates.
    """
    rng = np.random.default_rng(0)
    for step, scale in enumerate(scales):
        grads, params = {}, harness.get_params()
        for name, shape in SHAPES.items():
            grad = scale * make_matrix_with_spectrum(rng, shape, spectrum)
            expected_sign = -1 if is_norm_growing or step % 2 else 1
            grads[name] = grad if expected_sign * np.sum(grad * params[name]) >= 0 else -grad
        yield grads


def run_scaled_steps(harness, scales, **kwargs):
    """Step once for each of `scales`, and return the indices of the all-fallback steps."""
    fallback_steps = []
    for step, grads in enumerate(generate_scaled_gradients(harness, scales, **kwargs)):
        before = [row.plain_steps for row in harness.report().rows]
        harness.step(grads)
        if all(row.plain_steps > count for row, count in zip(harness.report().rows, before)):
            fallback_steps.append(step)
    return fallback_steps


def test_default_options_enter_and_leave_fallback(driver):
    harness = make_harness(driver)
    branch_counts = assert_matches_reference(
        harness, generate_scaled_gradients(harness, [1] * 70 + [1e-5] * 190 + [1] * 10)
    )
    assert branch_counts["orthogonalized"] > 2 * 128
    assert branch_counts["fallback"] >= 2 * 32
    assert not branch_counts["near tie"]
    assert not harness.report().plain_now


@pytest.mark.parametrize(
    "options",
    [
        {"check_every": 1, "tau_ratio": 0.5, "weight_decay": 0.3},
        {"nesterov": True, "lr_scaling": "original"},
        {"check_every": 2, "fallback_rate": 0.5, "ns_coefficients": "polar_express"},
        {"criterion": "norm"},
        {"method": "svd"},
        {"check_every": 5, "ns_dtype": "float64"},
    ],
    ids=str,
)
def test_options_match_reference_in_both_branches(driver, options):
    harness = make_harness(driver, momentum=0.5, **options)
    for grads in generate_scaled_gradients(harness, [1] * 60):
        harness.step(grads)
    branch_counts = assert_matches_reference(
        harness, generate_scaled_gradients(harness, [1] * 8 + [1e-5] * 22 + [1] * 6)
    )
    assert branch_counts["orthogonalized"] >= 16
    assert branch_counts["fallback"] > 0
    assert not branch_counts["near tie"]


def test_gradient_drop_triggers_gap_test_after_next_probe(driver):
    harness = make_harness(driver, momentum=0.0)
    assert run_scaled_steps(harness, [1] * 68 + [1e-3] * 12) == list(range(72, 80))
    report = harness.report()
    assert report.inflating
    assert "the training data is fitted" in str(report).splitlines()[-1]
    for row in report.rows:
        assert row.norm == pytest.approx(1e-4, rel=1e-5)
        assert row.tau / row.gap == pytest.approx(5 * np.exp(-0.015), rel=1e-4)
        assert row.norm_limit == pytest.approx(5e-4 * np.exp(-0.03), rel=1e-5)


@pytest.mark.many_steps
def test_gradient_drop_without_norm_growth_is_orthogonalized_without_gap_test(driver):
    harness = make_harness(driver, momentum=0.0)
    steps = generate_scaled_gradients(harness, [1] * 70 + [1e-6] * 30, is_norm_growing=False)
    assert assert_matches_reference(harness, steps) == {"orthogonalized": 200}
    report = harness.report()
    assert (report.inflating, report.note) == (False, None)
    assert [(row.gap, row.tau) for row in report.rows] == [(None, 0)] * 2


def test_check_every_measures_gaps_and_leaves_tau_at_zero(driver):
    harness = make_harness(driver, momentum=0.0, check_every=3)
    assert assert_matches_reference(
        harness, generate_scaled_gradients(harness, [1, 2, 3, 4, 5], is_norm_growing=False)
    ) == {"orthogonalized": 10}
    assert all(row.gap > 0 and row.tau == 0 for row in harness.report().rows)


def test_norm_growth_detected_after_six_positive_probes(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 25)
    assert harness.report().inflating is False
    run_scaled_steps(harness, [1])
    assert harness.report().inflating


@pytest.mark.many_steps
def test_norm_growth_ends_after_three_negative_probes(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 75)
    is_growing_by_step = []
    for grads in generate_scaled_gradients(harness, [1] * 15):
        assert_matches_reference(harness, [{name: -grad for name, grad in grads.items()}])
        is_growing_by_step.append(harness.report().inflating)
    assert is_growing_by_step == [True] * 10 + [False] * 5


@pytest.mark.many_steps
def test_fallback_ends_after_one_negative_probe(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 70 + [1e-3] * 5)
    steps = (
        {name: -grad for name, grad in grads.items()}
        for grads in generate_scaled_gradients(harness, [1e-3] * 3)
    )
    assert assert_matches_reference(harness, steps) == {"fallback": 2, "orthogonalized": 4}
    assert [row.tau for row in harness.report().rows] == [0, 0]


@pytest.mark.many_steps
def test_probe_ignores_gradient_far_below_threshold(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 70)
    assert_matches_reference(
        harness,
        (
            {name: -grad for name, grad in grads.items()}
            for grads in generate_scaled_gradients(harness, [1e-4] * 20)
        ),
    )
    assert harness.report().note


@pytest.mark.many_steps
def test_retry_ends_fallback_if_gradient_does_not_drop_again(driver):
    harness = make_harness(driver, momentum=0.0)
    assert run_scaled_steps(harness, [1] * 70 + [2e-4] * 60) == list(range(72, 101))


@pytest.mark.many_steps
def test_momentum_at_rounding_error_level_gets_no_retry(driver):
    harness = make_harness(driver, momentum=0.0)
    assert run_scaled_steps(harness, [1] * 70 + [1e-4] * 60) == list(range(72, 130))


@pytest.mark.many_steps
def test_fallback_continues_after_both_retries_until_threshold_decays(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 70)
    # Retries begin after steps 100 and 225. The last threshold is 1.02 times the norm. It decays by
    # exp(−0.0015) at each probe step from step 230, and so falls under the norm at step 295.
    steps = generate_scaled_gradients(harness, [1e-3] * 40 + [1e-4] * 125 + [4.9e-5] * 85)
    fallback_steps = [
        70 + i
        for i, grads in enumerate(steps)
        if assert_matches_reference(harness, [grads])["fallback"]
    ]
    assert fallback_steps == [*range(72, 101), *range(110, 226), *range(235, 296)]


@pytest.mark.many_steps
def test_threshold_keeps_default_decay_rate_without_retry(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 70 + [1e-6] * 170)
    before = harness.report().rows[0].norm_limit
    assert_matches_reference(harness, generate_scaled_gradients(harness, [1e-6] * 5))
    assert harness.report().rows[0].norm_limit / before == pytest.approx(np.exp(-0.015), rel=1e-5)


@pytest.mark.many_steps
def test_probe_ignores_gradient_below_threshold_after_both_retries(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1] * 70 + [1e-3] * 40 + [1e-4] * 125)
    assert_matches_reference(
        harness,
        (
            {name: -grad for name, grad in grads.items()}
            for grads in generate_scaled_gradients(harness, [2e-5] * 10)
        ),
    )
    assert harness.report().note


@pytest.mark.parametrize(
    ("does_bias_grad_decay", "expects_fallback"), [(True, True), (False, False)]
)
@pytest.mark.many_steps
def test_outlier_gradient_fraction_prevents_fallback(
    driver, does_bias_grad_decay, expects_fallback
):
    harness = make_harness(driver, SHAPES | {"bias": (4,)}, momentum=0.0)
    scales = [1] * 70 + list(np.logspace(0, -3, 60))
    steps = (
        grads
        | {
            "bias": np.float32(
                -1e-5 * (scale if does_bias_grad_decay else 1) * harness.get_params()["bias"]
            )
        }
        for scale, grads in zip(scales, generate_scaled_gradients(harness, scales))
    )
    assert bool(assert_matches_reference(harness, steps)["fallback"]) == expects_fallback


def test_adamw_params_count_in_norm_growth_probe(driver):
    harness = make_harness(driver, SHAPES | {"bias": (4,)}, momentum=0.0)
    steps = (
        grad | {"bias": np.float32(100 * harness.get_params()["bias"])}
        for grad in generate_scaled_gradients(harness, [1] * 31)
    )
    assert_matches_reference(harness, steps)
    assert harness.report().inflating is False


@pytest.mark.many_steps
def test_weight_decay_is_suspended_at_max_cumulative_decay(driver):
    harness = make_harness(driver, momentum=0.0, lr=0.1, weight_decay=0.2)
    run_scaled_steps(harness, [1] * 70 + [1e-6] * 2)
    norms = [np.linalg.norm(harness.get_params()["wide"])]
    for scales in ([1e-6] * 28, [1] * 10):
        for grads in generate_scaled_gradients(harness, scales):
            assert_matches_reference(harness, [grads])
        norms.append(np.linalg.norm(harness.get_params()["wide"]))
    assert norms[1] / norms[0] == pytest.approx(0.98**14, rel=1e-4)  # until probe step 85
    assert harness.get_state("wide")["shrinkage"] == pytest.approx(0.05)


def test_weight_decay_is_suspended_only_for_matrix_in_fallback(driver):
    harness = make_harness(driver, momentum=0.0, lr=0.1, weight_decay=0.2)
    run_scaled_steps(harness, [1] * 70)
    assert_matches_reference(
        harness,
        (
            grad | {"wide": 1e-6 * grad["wide"]}
            for grad in generate_scaled_gradients(harness, [1] * 25)
        ),
    )
    assert [harness.get_state(name)["shrinkage"] for name in SHAPES] == [0.25, 0]


def test_stack_weight_decay_scales_with_fraction_of_unsuspended_matrices(driver):
    stack = np.float32(
        [make_matrix_with_spectrum(np.random.default_rng(i), (4, 6), norm=1) for i in range(4)]
    )
    options = {"lr": 1e-4, "weight_decay": 200.0, "momentum": 0.0}
    harness = driver({"w": stack}, layout={"w": "stack out in"}, **options)
    for step in range(90):
        before = harness.get_params()["w"]
        harness.step({"w": -stack * np.float32([1, 1, 1, 1 if step < 70 else 1e-6])[:, None, None]})
    assert_close(harness.get_params()["w"][3], (1 - 0.75 * 0.02) * before[3], 1e-6)


LOSS_SCALE_PERTURBATIONS = {
    "large initial gradients": [1000] * 10 + [1] * 120,
    "spike on a probe step during warmup": [1] * 60 + [1e4] + [1] * 69,
    "spike on a probe step after warmup": [1] * 95 + [1e4] + [1] * 34,
    "loss scaled by 0.1": [1] * 70 + [0.1] * 60,
    "slow exponential decay": np.exp(-0.008 * np.arange(800)),
}


@pytest.mark.parametrize("name", LOSS_SCALE_PERTURBATIONS)
@pytest.mark.many_steps
def test_loss_scale_perturbation_triggers_no_gap_test_or_fallback(driver, name):
    harness = make_harness(driver, momentum=0.0)
    # Keep the norms under 1: a larger momentum is always orthogonalized.
    for grads in generate_scaled_gradients(
        harness, 1e-4 * np.asarray(LOSS_SCALE_PERTURBATIONS[name])
    ):
        harness.step(grads)
    assert harness.report().share == 1
    assert [row.gap for row in harness.report().rows] == [None, None]


@pytest.mark.many_steps
def test_fallback_ends_when_larger_gap_passes_next_gap_test(driver):
    harness = make_harness(driver, momentum=0.0, check_every=5)
    run_scaled_steps(harness, [1] * 65 + [1e-3] * 5, spectrum="five decades")
    assert harness.report().note
    assert assert_matches_reference(
        harness, generate_scaled_gradients(harness, [1e-3] * 5, "flat")
    ) == {"orthogonalized": 10}


def test_large_momentum_is_orthogonalized_regardless_of_gap(driver):
    harness = make_harness(driver, momentum=0.0)
    run_scaled_steps(harness, [1e6] * 65)
    assert assert_matches_reference(harness, generate_scaled_gradients(harness, [100] * 5)) == {
        "orthogonalized": 10
    }
    assert assert_matches_reference(harness, generate_scaled_gradients(harness, [1] * 4)) == {
        "orthogonalized": 4,
        "fallback": 4,
    }
    assert assert_matches_reference(harness, generate_scaled_gradients(harness, [100, 1, 1])) == {
        "orthogonalized": 2,
        "fallback": 4,
    }


@pytest.mark.many_steps
def test_fallback_rate_limits_fraction_of_fallback_steps(driver):
    harness = make_harness(driver, momentum=0.0, fallback_rate=0.25)
    run_scaled_steps(harness, [1] * 70 + [1e-4] * 2)
    assert assert_matches_reference(harness, generate_scaled_gradients(harness, [1e-4] * 28)) == {
        "fallback": 2 * 7,
        "orthogonalized": 2 * 21,
    }


def test_gap_test_deferred_by_zero_gradient_runs_once(driver):
    harness = make_harness(driver, momentum=0.0, check_every=100)
    assert_matches_reference(harness, generate_scaled_gradients(harness, [0] * 12))
    assert harness.report().rows[0].gap is None
    assert_matches_reference(harness, generate_scaled_gradients(harness, [1]))
    gap = harness.report().rows[0].gap
    assert_matches_reference(harness, generate_scaled_gradients(harness, [2]))
    assert harness.report().rows[0].gap == gap > 0


@pytest.mark.many_steps
def test_matrix_with_gradient_on_alternate_steps_enters_fallback(driver):
    harness = make_harness(driver, momentum=0.0)
    assert run_scaled_steps(harness, [1, 0] * 35 + [1e-4, 0] * 5) == [74, 76, 78]


def test_checkpoint_saved_during_fallback_resumes_exactly(driver):
    scales = [1] * 70 + [1e-3] * 40
    harness = make_harness(driver, momentum=0.0, weight_decay=0.2)
    checkpoints, steps = {}, []
    for step, grads in enumerate(generate_scaled_gradients(harness, scales)):
        if step in (71, 88):  # with a gap test pending, and with weight decay suspended
            checkpoints[step] = harness.get_params(), harness.save_state()
        harness.step(grads)
        steps.append(grads)
    for step, (params, state) in checkpoints.items():
        resumed = driver(params, lr=0.1, momentum=0.0, weight_decay=0.2)
        resumed.load_state(state)
        for grads in steps[step:]:
            resumed.step(grads)
        np.testing.assert_equal(
            (resumed.get_params(), resumed.get_states()),
            (harness.get_params(), harness.get_states()),
        )


def test_rank_one_momentum_has_infinite_gap_and_never_falls_back(driver):
    harness = make_harness(driver, momentum=0.0)
    assert run_scaled_steps(harness, [1] * 70 + [1e-4] * 10, spectrum="rank 1") == []
    assert [row.gap for row in harness.report().rows] == [np.inf] * 2
