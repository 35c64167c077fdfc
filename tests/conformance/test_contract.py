"""How adapters handle non-finite or missing gradients, changed options and corrupt states."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from ..matrices import assert_close, make_gaussian_arrays, make_zero_arrays
from . import reference
from .harness import assert_matches_reference

SHAPES = {"a": (12, 8), "b": (8, 12), "bias": (5,), "embed": (6, 4)}
DECAY_OPTIONS = {"lr": 0.02, "weight_decay": 0.1, "adamw_weight_decay": 0.1}


def take_snapshot(harness, names=SHAPES):
    return {name: (harness.get_params()[name], harness.get_state(name)) for name in names}


def step_ignoring_warnings(harness, grads):
    with warnings.catch_warnings(action="ignore"):
        harness.step(grads)
        harness.report()  # on an accelerator, this emits the delayed warning of a skipped step


# Non-finite gradients


@pytest.mark.parametrize("tau", [0, np.inf, "auto"])
def test_nonfinite_gradient_skips_whole_step(driver, tau):
    rng = np.random.default_rng(0)
    params = make_gaussian_arrays(rng, SHAPES)
    harness, clean_harness = (
        driver(params, tau=tau, check_every=2, **DECAY_OPTIONS) for _ in range(2)
    )
    cases = [("a", np.inf), ("b", np.nan), ("a", -3e38), ("bias", -np.inf), ("embed", 1e20)]
    for name, value in [*cases, ("bias", np.nan)]:  # the last is on a probe step
        grads = make_gaussian_arrays(rng, SHAPES)
        grads[name].flat[3] = value
        with warnings.catch_warnings(record=True, action="always") as caught:
            harness.step(grads)
            harness.report()
        skip_warnings = [warning for warning in caught if "skipped a step" in str(warning.message)]
        assert len(skip_warnings) == harness.warns_on_skip
        for warning in skip_warnings:
            assert f"(in {name!r})" in str(warning.message)
            assert Path(warning.filename).name == "drivers.py"  # the caller of step()

        grads = make_gaussian_arrays(rng, SHAPES)
        harness.step(grads)
        clean_harness.step(grads)
    np.testing.assert_equal(take_snapshot(harness), take_snapshot(clean_harness))
    assert (harness.report().step, clean_harness.report().step) == (6, 6)
    assert clean_harness.report().warning is None
    if harness.counts_skips:
        assert harness.report().skipped_steps == 6
        assert "skipped 6 of 12 steps" in harness.report().warning


@pytest.mark.parametrize("name", ["w", "embed"])
def test_nan_in_large_gradient_is_detected(driver, name):
    """Some libraries' `max` drops NaN, but only in its kernel for large arrays."""
    shapes = {"w": (64, 2048), "embed": (512, 512)}
    harness = driver(make_zero_arrays(shapes), tau=0)
    grads = make_gaussian_arrays(np.random.default_rng(0), shapes)
    grads[name][37, 300] = np.nan
    step_ignoring_warnings(harness, grads)
    np.testing.assert_equal(harness.get_params(), make_zero_arrays(shapes))


@pytest.mark.parametrize("shapes", [{"w": (4, 6)}, {"bias": (5,)}], ids=["matrix", "no matrix"])
def test_skip_count_is_saved_and_does_not_affect_bias_correction(driver, shapes):
    shapes = shapes | {"gain": (3,)}
    rng = np.random.default_rng(1)
    harness = driver(make_zero_arrays(shapes))
    resumed = driver(make_zero_arrays(shapes))
    step_ignoring_warnings(
        harness, {name: np.full(shape, np.nan) for name, shape in shapes.items()}
    )
    resumed.load_state(harness.save_state())
    steps = [make_gaussian_arrays(rng, shapes) for _ in range(2)]
    with warnings.catch_warnings(action="error"):
        for grads in steps:
            resumed.step(grads)
    assert (resumed.report().step, resumed.report().skipped_steps) == (2, harness.counts_skips)
    expected = reference.run_adamw(0, [grads["gain"] for grads in steps], 0.05)
    assert_close(resumed.get_params()["gain"], expected, 1e-5)


def test_hundred_consecutive_skips_raise_or_show_in_report(driver):
    shapes = {"a": (4, 6)}
    harness, nan_grads = driver(make_zero_arrays(shapes), tau=0), {"a": np.full((4, 6), np.nan)}
    for grads in [nan_grads] * 2 + [make_zero_arrays(shapes)] + [nan_grads] * 99:
        step_ignoring_warnings(harness, grads)
    with warnings.catch_warnings(action="ignore"):
        if harness.warns_on_skip:
            with pytest.raises(RuntimeError, match=r"100 steps in a row.*'a'"):
                list(
                    map(harness.step, [nan_grads] * 2)
                )  # an accelerator's count is read one step late
        else:
            harness.step(nan_grads)
    if harness.counts_skips:
        assert "skipped 102 of 103 steps" in str(harness.report())


# Missing gradients and removed parameters


@pytest.mark.parametrize("tau", [0, np.inf, "auto"])
@pytest.mark.parametrize("missing", [("a", "bias"), ("a", "b")], ids=str)
def test_missing_gradient_leaves_parameter_and_state_unchanged(driver, tau, missing):
    rng = np.random.default_rng(2)
    harness = driver(make_gaussian_arrays(rng, SHAPES), tau=tau, **DECAY_OPTIONS)
    harness.step(make_gaussian_arrays(rng, SHAPES))
    before = take_snapshot(harness)
    steps = [make_gaussian_arrays(rng, SHAPES) | dict.fromkeys(missing) for _ in range(5)]
    if not harness.allows_missing_gradients:
        with pytest.raises(ValueError, match=r"'a' is None.*optax\.partition"):
            harness.step(steps[0])
        return
    for grads in steps:
        harness.step(grads)
    np.testing.assert_equal(
        take_snapshot(harness, missing), {name: before[name] for name in missing}
    )
    assert not np.array_equal(harness.get_params()["embed"], before["embed"][0])
    assert (harness.report().step, harness.report().skipped_steps) == (6, 0)


@pytest.mark.missing_gradients
def test_alternating_subsets_train_like_separate_optimizers(driver):
    rng, options = np.random.default_rng(3), {"tau": 1e-4, "check_every": 2, "normuon": True}
    subsets = [{name: SHAPES[name] for name in names} for names in (("a", "bias"), ("b", "embed"))]
    params = make_gaussian_arrays(rng, SHAPES)
    harness = driver(params, **options, **DECAY_OPTIONS)
    separate_harnesses = [
        driver({n: params[n] for n in shapes}, **options, **DECAY_OPTIONS) for shapes in subsets
    ]
    for _ in range(4):
        for shapes, separate_harness in zip(subsets, separate_harnesses):
            grads = make_gaussian_arrays(rng, shapes)
            harness.step(dict.fromkeys(SHAPES) | grads)
            separate_harness.step(grads)
    for separate_harness in separate_harnesses:
        for name, expected in separate_harness.get_params().items():
            assert_close(harness.get_params()[name], expected, 1e-5)


@pytest.mark.missing_gradients
def test_nonfinite_gradient_skips_step_while_another_is_missing(driver):
    rng = np.random.default_rng(4)
    harness = driver(make_gaussian_arrays(rng, SHAPES), nesterov=True, **DECAY_OPTIONS)
    harness.step(make_gaussian_arrays(rng, SHAPES))
    before = take_snapshot(harness)
    step_ignoring_warnings(
        harness, make_gaussian_arrays(rng, SHAPES) | {"a": None, "b": np.full((8, 12), np.nan)}
    )
    np.testing.assert_equal(take_snapshot(harness), before)
    assert (harness.report().step, harness.report().skipped_steps) == (1, harness.counts_skips)


@pytest.mark.missing_gradients
def test_removed_parameter_does_not_affect_others(driver):
    rng = np.random.default_rng(5)
    params = make_gaussian_arrays(rng, SHAPES)
    harness, full_harness = (driver(params, tau=0, **DECAY_OPTIONS) for _ in range(2))
    for step in range(4):
        if step == 2:
            harness.remove_param("a")
            removed_param = harness.get_params()["a"]
        grads = make_gaussian_arrays(rng, SHAPES)
        harness.step(grads)
        full_harness.step(grads)
    np.testing.assert_array_equal(harness.get_params()["a"], removed_param)
    for name in ("b", "bias", "embed"):
        assert_close(harness.get_params()[name], full_harness.get_params()[name], 1e-5)


# Options changed between steps


@pytest.mark.parametrize(
    "new_options",
    [
        {"lr": 0.5, "momentum": 0.5, "weight_decay": 0.25},
        {"tau": 1.0, "criterion": "norm"},
        {"nesterov": True, "ns_steps": 3, "lr_scaling": "spectral", "cautious_weight_decay": True},
    ],
    ids=str,
)
def test_changed_option_applies_from_next_step(driver, new_options):
    rng = np.random.default_rng(6)
    harness = driver(make_gaussian_arrays(rng, SHAPES), tau=0, weight_decay=0.5)
    assert_matches_reference(harness, [make_gaussian_arrays(rng, SHAPES)])
    harness.change_options(**new_options)
    branch = "fallback" if "tau" in new_options else "orthogonalized"
    assert assert_matches_reference(
        harness, [make_gaussian_arrays(rng, SHAPES) for _ in range(2)]
    ) == {branch: 4}


def test_changed_adamw_option_applies_from_next_step(driver):
    shapes = {"w": (4, 6), "bias": (5,)}
    harness = driver({name: np.ones(shape) for name, shape in shapes.items()})
    harness.step(make_zero_arrays(shapes))
    harness.change_options(
        adamw_lr_ratio=0.5, adamw_weight_decay=0.25, adamw_betas=(0.5, 0.75), adamw_eps=0.5
    )
    harness.step(grads := make_gaussian_arrays(np.random.default_rng(7), shapes, 1.0))
    steps = [0 * grads["bias"], grads["bias"]]
    expected = reference.run_adamw(1, steps, 0.5, (0.5, 0.75), eps=0.5) - 0.5 * 0.25
    assert_close(harness.get_params()["bias"], expected, 1e-6)


def test_invalid_changed_option_raises_before_any_update(driver):
    rng = np.random.default_rng(8)
    harness = driver(make_gaussian_arrays(rng, SHAPES))
    harness.step(make_gaussian_arrays(rng, SHAPES))
    before = take_snapshot(harness)

    def change_and_step():
        harness.change_options(momentum=1.5)
        harness.step(make_gaussian_arrays(rng, SHAPES))

    with pytest.raises(ValueError, match=r"^momentum must be"):
        change_and_step()
    harness.change_options(momentum=0.95)
    np.testing.assert_equal(take_snapshot(harness), before)


def test_schedule_sets_both_learning_rates_and_advances_on_skipped_steps(driver):
    rng, shapes = np.random.default_rng(9), {"w": (4, 6), "bias": (5,)}
    harness = driver(make_zero_arrays(shapes), tau=np.inf, momentum=0.0, adamw_betas=(0.0, 0.0))
    harness.schedule_lr(lambda step: 1 - 0.125 * step)
    expected = make_zero_arrays(shapes)
    for step in range(4):
        grads = make_gaussian_arrays(rng, shapes, 1.0)
        if step == 1:
            grads["w"][0, 0] = np.nan
        else:
            expected["w"] -= (1 - 0.125 * step) * grads["w"]
            expected["bias"] -= (1 - 0.125 * step) * 0.05 * np.sign(grads["bias"])
        step_ignoring_warnings(harness, grads)
    for name, param in harness.get_params().items():
        assert_close(param, expected[name], 1e-6)


# Corrupt states

CORRUPTIONS = {
    "nan": (lambda x: np.where(x == x.max(), np.nan, x), "NaN or inf"),
    "inf": (lambda x: np.where(x == x.max(), -np.inf, x), "NaN or inf"),
    "one row": (lambda x: x[:1], "has shape"),
    "negative": (lambda x: -x, "negative"),
}


@pytest.mark.saved_state
@pytest.mark.parametrize(
    ("name", "field", "corruption"),
    [
        ("a", "momentum", "nan"),
        ("b", "momentum", "one row"),
        ("a", "tau", "nan"),
        ("embed", "first moment", "inf"),
        ("embed", "second moment", "one row"),
        ("bias", "second moment", "negative"),
    ],
)
def test_corrupt_state_is_rejected_before_anything_changes(driver, name, field, corruption):
    rng, (corrupt, message) = np.random.default_rng(10), CORRUPTIONS[corruption]
    harness = driver(make_gaussian_arrays(rng, SHAPES))
    source = driver(make_gaussian_arrays(rng, SHAPES))
    for instance in (harness, source):
        instance.step(make_gaussian_arrays(rng, SHAPES))
    before = take_snapshot(harness)
    saved, key = source.save_corrupted_state(name, field, corrupt)
    with pytest.raises(ValueError, match=f"corrupt.*{key}.*{message}"):
        harness.load_state(saved)
    np.testing.assert_equal(take_snapshot(harness), before)


@pytest.mark.parametrize("tau", [0, "auto", 1e-9])
def test_rule_selects_branch_on_every_step(driver, tau, monkeypatch):
    monkeypatch.setattr("mimuon_core.rule.select_branch", lambda passed, norm, max_norm: norm < 0)
    grad = np.random.default_rng(0).normal(size=(3, 11))  # a shape that no other test has compiled
    harness = driver({"w": 0 * grad}, tau=tau, momentum=0.0)
    for _ in range(2):
        harness.step({"w": grad})
    np.testing.assert_allclose(harness.get_params()["w"], -2 * grad, rtol=1e-6)


@pytest.mark.missing_gradients
def test_unfreezing_matrix_does_not_restart_adamw_bias_correction(driver):
    params = {"a": np.zeros((4, 6)), "b": np.zeros((6, 4)), "bias": np.zeros(3)}
    harness = driver(params, adamw_lr_ratio=1.0)
    for step in range(12):
        harness.step({"a": np.eye(4, 6) if step >= 10 else None, "b": None, "bias": np.ones(3)})
    np.testing.assert_allclose(harness.get_params()["bias"], -12, rtol=1e-5)
