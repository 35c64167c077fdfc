"""Every adapter against the float64 reference."""

import numpy as np
import pytest

from ..matrices import (
    SPECTRA,
    assert_close,
    make_gaussian_arrays,
    make_matrix_with_spectrum,
    make_zero_arrays,
)
from . import reference
from .harness import assert_matches_reference
from .test_auto_tau import generate_scaled_gradients, make_harness

SHAPES = {"wide": (12, 50), "tall": (50, 12), "square": (16, 16), "near square": (9, 10)}


def generate_gradient_steps(rng, step_count, shapes=SHAPES, spectrum="power law"):
    for _ in range(step_count):
        yield {
            name: make_matrix_with_spectrum(rng, shape, spectrum) for name, shape in shapes.items()
        }


@pytest.mark.parametrize("tau", [0, np.inf, "auto", 1e-5])
def test_all_spectra_and_shapes_match_reference(driver, tau):
    rng = np.random.default_rng(0)
    harness = driver(
        make_zero_arrays(SHAPES), tau=tau, check_every=1, momentum=0.0, weight_decay=1.0
    )
    steps = [step for name in SPECTRA for step in generate_gradient_steps(rng, 1, spectrum=name)]
    branch_counts = assert_matches_reference(harness, steps)
    assert branch_counts["orthogonalized"] + branch_counts["fallback"] == len(steps) * len(SHAPES)


@pytest.mark.parametrize(
    "options",
    [
        {"tau": 1e-4},
        {"tau": 3e-4, "momentum": 0.5, "weight_decay": 0.3},
        {"tau": 1e-4, "nesterov": True, "lr_scaling": "original"},
        {"tau": 1e-4, "lr_scaling": "spectral"},
        {"tau": 1e-4, "lr_scaling": "match_rms_adamw"},
        {"tau": 1e-4, "check_every": 4},
        {"tau": 0.012, "check_every": 2, "criterion": "norm"},
        {"tau": 1e-4, "check_every": 2, "method": "svd"},
    ],
    ids=str,
)
def test_options_match_reference_in_both_branches(driver, options):
    rng = np.random.default_rng(1)
    harness = driver(make_gaussian_arrays(rng, SHAPES), **{"lr": 0.1, **options})
    branch_counts = assert_matches_reference(harness, generate_gradient_steps(rng, 30))
    assert branch_counts["orthogonalized"] > 0
    assert branch_counts["fallback"] > 0
    assert branch_counts["near tie"] <= 3


@pytest.mark.parametrize("tau", [0, 1e-12])  # a gap test may change the Newton-Schulz variant
@pytest.mark.parametrize(
    "options",
    [
        {"ns_steps": 1},
        {"ns_steps": 8},
        {"ns_coefficients": "polar_express", "ns_steps": 3},
        {"ns_coefficients": "polar_express", "ns_steps": 9},
        {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 12},
        {"ns_coefficients": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)], "ns_steps": 2},
        {"method": "svd"},
    ],
    ids=str,
)
def test_orthogonalization_options_match_reference(driver, tau, options):
    rng = np.random.default_rng(2)
    harness = driver(make_zero_arrays(SHAPES), tau=tau, **options)
    assert assert_matches_reference(harness, generate_gradient_steps(rng, 2)) == {
        "orthogonalized": 2 * len(SHAPES)
    }


@pytest.mark.parametrize("tau", [0, "auto"])
@pytest.mark.parametrize("spectrum", ["power law", "five decades", "rank 1"])
def test_large_shapes_on_optimized_paths_match_reference(driver, tau, spectrum):
    shapes = {"a": (400, 400), "b": (1300, 390), "c": (390, 1300), "d": (130, 300), "e": (300, 130)}
    harness = driver(make_zero_arrays(shapes), tau=tau, momentum=0.0, check_every=1)
    steps = generate_gradient_steps(np.random.default_rng(3), 1, shapes, spectrum)
    assert assert_matches_reference(harness, steps) == {"orthogonalized": len(shapes)}


@pytest.mark.parametrize("spectrum", ["power law", "five decades", "rank 3"])
@pytest.mark.parametrize("shape", [(40, 40), (150, 24)], ids=str)
def test_branch_switches_where_tau_crosses_gap(driver, spectrum, shape):
    grad = make_matrix_with_spectrum(np.random.default_rng(4), shape, spectrum)
    gap, offset = reference.compute_gap(grad), 1.1e-9 * np.linalg.norm(grad)
    for tau, branch in [(gap - offset, "orthogonalized"), (gap + offset, "fallback")]:
        harness = driver({"w": 0 * grad}, tau=tau, momentum=0.0)
        assert assert_matches_reference(harness, [{"w": grad}]) == {branch: 1}


def test_gap_equal_to_tau_passes(driver):
    grad = np.diag([4.0, 3.0])  # its norm, 5, makes the ratios inexact, so take the gap as reported
    measuring_harness = driver({"w": 0 * grad}, "float64", tau=0.5, momentum=0.0)
    measuring_harness.step({"w": grad})
    harness = driver(
        {"w": 0 * grad}, "float64", tau=measuring_harness.report().rows[0].gap, momentum=0.0
    )
    harness.step({"w": grad})
    assert harness.report().share == 1


@pytest.mark.parametrize("options", [{"tau": 0}, {"check_every": 1}, {"method": "svd"}], ids=str)
def test_float64_params_get_float64_accuracy(driver, options):
    steps = generate_gradient_steps(np.random.default_rng(8), 1, spectrum="five decades")
    branch_counts = assert_matches_reference(
        driver(make_zero_arrays(SHAPES), "float64", **options), steps, tolerance=1e-9
    )
    assert branch_counts == {"orthogonalized": len(SHAPES)}


@pytest.mark.parametrize("coefficients", ["jordan", "polar_express"])
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.half_precision
def test_float16_iteration_is_stable(driver, spectrum, coefficients):
    shapes = {"square": (96, 96), "wide": (64, 512), "thin": (400, 8)}
    (grads,) = generate_gradient_steps(np.random.default_rng(9), 1, shapes, spectrum)
    ns_dtype = None if driver.is_gpu else "float16"  # float16 is the default on a GPU
    harness = driver(
        make_zero_arrays(shapes), tau=0, ns_dtype=ns_dtype, ns_coefficients=coefficients
    )
    harness.step(grads)
    for name, param in harness.get_params().items():
        assert_close_in_half_precision(-param, grads[name], coefficients, 0.1)


@pytest.mark.parametrize("spectrum", ["flat", "power law"])
@pytest.mark.half_precision
def test_bfloat16_iteration_is_stable(driver, spectrum):
    (grads,) = generate_gradient_steps(np.random.default_rng(10), 1, spectrum=spectrum)
    harness = driver(make_zero_arrays(SHAPES), tau=0, ns_dtype="bfloat16")
    harness.step(grads)
    for name, param in harness.get_params().items():
        assert_close_in_half_precision(-param, grads[name], "jordan", 0.1)
        assert np.linalg.norm(param + reference.orthogonalize(grads[name])) > 1e-3


@pytest.mark.half_precision
@pytest.mark.parametrize("tau", ["auto", 1e-4])
def test_float16_iteration_with_gap_test_matches_reference(driver, tau):
    ns_dtype = None if driver.is_gpu else "float16"
    harness = make_harness(driver, tau=tau, ns_dtype=ns_dtype, momentum=0.5, check_every=2)
    for grads in generate_scaled_gradients(harness, [1] * 60):
        harness.step(grads)
    steps = generate_scaled_gradients(harness, [1] * 6 + [1e-4] * 16)
    # `tolerance` loosens only the check of Newton-Schulz, and not that of the gap or the branch.
    branch_counts = assert_matches_reference(harness, steps, tolerance=0.02)
    assert branch_counts["orthogonalized"] > 0
    assert branch_counts["fallback"] > 0


def assert_close_in_half_precision(result, grad, coefficients, tolerance):
    """Check that `result` is accurate within the range of `grad`, and bounded outside it.

    Rounding `grad` to half precision gives it full rank, and any iteration amplifies that noise.
    """
    assert np.linalg.norm(result, 2) < 1.35
    u, s, vt = np.linalg.svd(grad.astype(np.float64), full_matrices=False)
    u, vt = u[:, s > 1e-6 * s[0]], vt[s > 1e-6 * s[0]]
    expected = reference.orthogonalize(grad, ns_coefficients=coefficients)
    assert_close(u.T @ result @ vt.T, u.T @ expected @ vt.T, tolerance)


@pytest.mark.parametrize(
    ("options", "adamw_kwargs"),
    [
        ({}, {"lr": 0.005}),
        ({"lr_scaling": "match_rms_adamw", "weight_decay": 0.5}, {"lr": 0.1}),
        (
            {
                "adamw_lr_ratio": 2,
                "adamw_betas": (0.5, 0.6),
                "adamw_eps": 0.01,
                "adamw_weight_decay": 0.3,
            },
            {"lr": 0.2, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.3},
        ),
    ],
    ids=str,
)
def test_adamw_params_match_reference(driver, options, adamw_kwargs):
    rng = np.random.default_rng(11)
    shapes = {"bias": (7,), "embed": (9, 4), "gain": (), "w": (4, 5)}
    params = make_gaussian_arrays(rng, shapes)
    steps = [make_gaussian_arrays(rng, shapes) for _ in range(6)]
    harness = driver(params, lr=0.1, **options)
    for grads in steps:
        harness.step(grads)
    for name in ("bias", "embed", "gain"):
        expected = reference.run_adamw(
            params[name], [grads[name] for grads in steps], **adamw_kwargs
        )
        assert_close(harness.get_params()[name], expected, 1e-5)


@pytest.mark.parametrize(
    "options", [{"tau": 1e-4}, {"tau": 0}, {"tau": 1e-4, "method": "svd"}], ids=str
)
def test_padded_bucket_matches_reference(inplace_driver, options):
    """Small matrices with the same `min_dim` are padded into one bucket."""
    shapes = {"square": (8, 8), "wide": (8, 20), "tall": (30, 8), "widest": (8, 30)}
    first, second = generate_gradient_steps(np.random.default_rng(13), 2, shapes)
    steps = [first, second | {"wide": second["wide"] / 1e4}]
    branch_counts = assert_matches_reference(
        inplace_driver(make_zero_arrays(shapes), momentum=0.0, **options), steps
    )
    assert branch_counts == (
        {"orthogonalized": 7, "fallback": 1} if options["tau"] else {"orthogonalized": 8}
    )
