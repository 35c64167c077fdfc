"""Inputs that have broken other Muon optimizers.

`driver` is a class that wraps one adapter, and `harness` an instance of it. A report's `share` is
the fraction of steps that were orthogonalized.
"""

import numpy as np
import pytest

from ..forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ..matrices import (
    assert_close,
    make_gaussian_arrays,
    make_matrix_with_spectrum,
    make_orthonormal,
    make_zero_arrays,
)
from . import reference
from .harness import assert_matches_reference

parametrize_tau = pytest.mark.parametrize("tau", [0, np.inf, "auto"])


@pytest.mark.parametrize(
    "options", [{"tau": 0}, {"tau": 0, "method": "svd"}, {}, {"check_every": 1}], ids=str
)
def test_update_is_invariant_to_gradient_scale(driver, options):
    grad = make_matrix_with_spectrum(np.random.default_rng(0), (64, 32), norm=1)
    grads = {f"times {scale}": scale * grad for scale in (1e-30, 1e-20, 1.0, 1e20, 1e30)}
    harness = driver(dict.fromkeys(grads, 0 * grad), **options)
    harness.step(grads)
    for param in harness.get_params().values():
        assert_close(-param, reference.orthogonalize(grad, **options))


@parametrize_tau
def test_zero_gradient_applies_only_weight_decay(driver, tau):
    harness = driver({"w": np.ones((8, 4))}, tau=tau, lr=0.5, weight_decay=0.5)
    harness.step({"w": np.zeros((8, 4))})
    np.testing.assert_array_equal(harness.get_params()["w"], 0.75)
    assert all(np.isfinite(x).all() for x in harness.get_state("w").values())
    assert harness.report().rows[0].tau == (0 if tau == "auto" else tau)


def test_unused_expert_is_unchanged_until_it_gets_gradients(driver):
    rng, shapes = np.random.default_rng(1), {"w": (16, 8)}
    harness = driver(make_gaussian_arrays(rng, shapes), lr=0.02)
    assert_matches_reference(harness, [make_gaussian_arrays(rng, shapes) for _ in range(5)])
    before, tau = harness.get_params(), harness.get_state("w")["tau"]
    for _ in range(300):
        harness.step(make_zero_arrays(shapes))
    np.testing.assert_equal((harness.get_params(), harness.get_state("w")["tau"]), (before, tau))
    assert (
        assert_matches_reference(harness, [make_gaussian_arrays(rng, shapes) for _ in range(20)])[
            "orthogonalized"
        ]
        >= 15
    )


def test_update_stays_bounded_while_momentum_underflows(driver):
    rng, shapes = np.random.default_rng(2), {"w": (6, 4)}
    harness = driver(make_zero_arrays(shapes), tau=0, momentum=0.6, lr=0.01)
    harness.step(make_gaussian_arrays(rng, shapes, 1e-33))
    for _ in range(80):  # through the subnormal numbers
        before = harness.get_params()["w"]
        harness.step(make_zero_arrays(shapes))
        assert np.linalg.norm(harness.get_params()["w"] - before, 2) < 0.0125


@pytest.mark.parametrize("tau", [0, np.inf, "auto", 1e-4])
def test_degenerate_spectra_match_reference(driver, tau):
    rng = np.random.default_rng(3)
    sparse_grad = np.zeros((784, 20), np.float32)
    sparse_grad[rng.choice(784, 7, replace=False)] = 0.01 * rng.standard_normal((7, 20))
    grads = {
        "rank 1": make_matrix_with_spectrum(rng, (30, 20), "rank 1"),
        "constant": np.full((30, 20), 0.01, np.float32),
        "seven rows": sparse_grad,
        "orthonormal": (0.01 * make_orthonormal(rng, 16, 16)).astype(np.float32),
    }
    harness = driver(
        {name: 0 * grad for name, grad in grads.items()}, tau=tau, momentum=0.0, check_every=1
    )
    assert_matches_reference(harness, [grads])
    assert all(np.isfinite(param).all() for param in harness.get_params().values())
    if tau == 1e-4:
        orthogonalized_fractions = {row.name: row.share for row in harness.report().rows}
        assert orthogonalized_fractions == {
            "rank 1": 1,
            "constant": 1,
            "seven rows": 1,
            "orthonormal": 0,
        }


def test_gap_test_resolves_wide_ill_conditioned_matrix(driver):
    grad = make_matrix_with_spectrum(np.random.default_rng(4), (64, 4096), np.logspace(0, -5, 64))
    for factor, branch in [(0.99, "orthogonalized"), (1.01, "fallback")]:
        harness = driver({"w": 0 * grad}, tau=factor * reference.compute_gap(grad), momentum=0.0)
        assert assert_matches_reference(harness, [{"w": grad}]) == {branch: 1}


@parametrize_tau
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.half_precision
def test_half_precision_params_have_float32_momentum(driver, dtype, nesterov, tau):
    rng, shapes = np.random.default_rng(5), {"w": (12, 8), "bias": (12,)}
    harness = driver(make_zero_arrays(shapes), dtype, tau=tau, nesterov=nesterov, lr=0.02)
    float32_harness = driver(make_zero_arrays(shapes), tau=tau, nesterov=nesterov, lr=0.02)
    momentum = 0
    for _ in range(4):
        grads = {name: rng.integers(-100, 100, shape) / 4096 for name, shape in shapes.items()}
        harness.step(grads)
        float32_harness.step(grads)
        momentum = 0.95 * momentum + 0.05 * grads["w"]
    assert_close(harness.get_state("w")["momentum"], momentum, 1e-6)
    for name, param in harness.params.items():
        assert str(param.dtype).rpartition(".")[2] == dtype
        assert_close(
            harness.get_params()[name], float32_harness.get_params()[name], 0.01
        )  # four roundings


def test_string_options_are_parsed_like_typed_values(driver):
    shapes = {"w": (6, 9)}
    string_harness = driver(
        make_zero_arrays(shapes), lr="2e-2", tau="1e-6", nesterov="false", check_every="2"
    )
    typed_harness = driver(
        make_zero_arrays(shapes), lr=0.02, tau=1e-6, nesterov=False, check_every=2
    )
    for seed in range(3):
        for harness in (string_harness, typed_harness):
            harness.step(make_gaussian_arrays(np.random.default_rng(seed), shapes))
    np.testing.assert_equal(string_harness.get_params(), typed_harness.get_params())


@pytest.mark.parametrize("option", [{"tau": -1}, {"momentum": 1}, {"method": "qr"}], ids=str)
def test_invalid_option_error_names_option(driver, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        driver({"w": np.ones((2, 2))}, **option)


@parametrize_tau
@force_norm_growth()
def test_resumed_run_is_bitwise_identical(driver, tau):
    rng, shapes = np.random.default_rng(6), {"a": (12, 8), "b": (8, 12), "bias": (5,)}
    dtype = "bfloat16" if "bfloat16" in driver.dtypes else "float32"
    options = FORCE_FALLBACK_OPTIONS | {
        "tau": tau,
        "check_every": 3,
        "lr": 0.02,
        "weight_decay": 0.1,
    }
    options |= {"fallback_rate": 0.5, "momentum": 0.5}
    steps = [make_gaussian_arrays(rng, shapes, 0.01 / (1 + step)) for step in range(14)]
    harness = driver(make_gaussian_arrays(rng, shapes), dtype, **options)
    for grads in steps[:5]:
        harness.step(grads)
    resumed = driver(harness.get_params(), dtype, **options)
    resumed.load_state(harness.save_state())
    for grads in steps[5:]:
        harness.step(grads)
        resumed.step(grads)
    np.testing.assert_equal(
        (resumed.get_params(), resumed.get_states()), (harness.get_params(), harness.get_states())
    )
    assert resumed.report() == harness.report()
    assert tau != "auto" or 0 < harness.report().share < 1


def test_report_warns_about_unreachable_tau(driver, recwarn):
    rng, shapes = np.random.default_rng(7), {"a": (12, 8), "b": (8, 8), "lora": (4, 8)}
    harness = driver(make_zero_arrays(shapes), tau=1.0)
    for step in range(9):
        harness.step(
            make_gaussian_arrays(rng, shapes)
            | (make_zero_arrays({"lora": (4, 8)}) if step == 0 else {})
        )
    report = harness.report()
    assert report.share == 0
    assert "momentum SGD" in str(report)
    suggested_tau = float(report.warning.split("; tau=")[1].split()[0])
    assert 0 < suggested_tau <= min(row.gap for row in report.rows)
    assert sum("momentum SGD" in str(warning.message) for warning in recwarn) == driver.is_inplace


def test_ten_newton_schulz_steps_match_with_and_without_gap_test(inplace_driver):
    """The spectral variant would amplify its rounding error over all ten steps, to 1e-3 here."""
    grad = make_matrix_with_spectrum(
        np.random.default_rng(0), (40, 160), np.array([1.0] * 39 + [1e-5])
    )
    harnesses = [
        inplace_driver({"w": 0 * grad}, ns_steps=10, **kwargs)
        for kwargs in ({"check_every": 1}, {"tau": 0})
    ]
    for harness in harnesses:
        harness.step({"w": grad})
    assert_close(harnesses[0].get_params()["w"], harnesses[1].get_params()["w"], 1e-6)


@pytest.mark.half_precision
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    "options",
    [{}, {"adamw_weight_decay": 0.1}, {"adamw_weight_decay": 0.1, "cautious_weight_decay": True}],
    ids=str,
)
def test_infinite_bias_stays_infinite(driver, dtype, options):
    """A bias of -inf is a common way to mask out a class."""
    rng, shapes = np.random.default_rng(0), {"w": (6, 4), "bias": (4,)}
    params = make_gaussian_arrays(rng, shapes, 1.0) | {"bias": np.array([-np.inf, np.inf, 1, 1])}
    harness = driver(params, dtype, lr=0.2, **options)
    for _ in range(6):
        with np.errstate(invalid="ignore"):
            harness.step({"w": -params["w"], "bias": np.array([0, 0.01, 0.01, -0.01])})
    bias = harness.get_params()["bias"]
    assert list(bias[:2]) == [-np.inf, np.inf]
    assert 0 < bias[2] < 1 < bias[3] < 2
    norm_growth_count = harness.get_state("w")["votes"]  # its key in a saved state
    assert norm_growth_count == 2  # both checks for norm growth still incremented it


@pytest.mark.parametrize(
    "options", [{"tau": 0}, {"tau": np.inf}, {"cautious_weight_decay": True}], ids=str
)
def test_weight_decay_keeps_infinite_matrix_entry_infinite(driver, options):
    param = np.ones((4, 6))
    param[1, 2:4] = np.inf, -np.inf
    harness = driver({"w": param}, lr=0.1, weight_decay=0.1, **options)
    for seed in range(2):
        harness.step(make_gaussian_arrays(np.random.default_rng(seed), {"w": param.shape}))
    assert list(harness.get_params()["w"][1, 2:4]) == [np.inf, -np.inf]
    assert np.isfinite(harness.get_params()["w"]).sum() == param.size - 2


@pytest.mark.parametrize("tau", [0, 1e-12])
def test_zero_gradient_applies_momentum_under_numeric_tau(driver, tau):
    rng, shapes = np.random.default_rng(0), {"w": (6, 4)}
    steps = [make_gaussian_arrays(rng, shapes), make_zero_arrays(shapes)]
    assert assert_matches_reference(driver(make_zero_arrays(shapes), tau=tau), steps) == {
        "orthogonalized": 2
    }


def test_norm_criterion_selects_branch_with_svd_method(driver):
    rng, shapes = np.random.default_rng(0), {"w": (6, 4)}
    harness = driver(
        make_zero_arrays(shapes), tau=0.02, criterion="norm", method="svd", momentum=0.0
    )
    steps = [make_gaussian_arrays(rng, shapes, scale) for scale in (0.01, 0.001)]
    assert assert_matches_reference(harness, steps) == {"orthogonalized": 1, "fallback": 1}
