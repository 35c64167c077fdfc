"""NorMuon, cautious weight decay and `momentum_dtype`, against the reference."""

from unittest import mock

import numpy as np
import pytest

from mimuon_core import extensions

from ..matrices import (
    assert_close,
    make_gaussian_arrays,
    make_matrix_with_spectrum,
    make_zero_arrays,
)
from . import reference
from .harness import assert_matches_reference
from .test_properties import LAYOUTS, assert_matches_separate_matrices
from .test_rule import SHAPES, generate_gradient_steps

EXTENSION_OPTIONS = {"normuon": True, "cautious_weight_decay": True, "weight_decay": 0.3}


@pytest.mark.parametrize(
    "options",
    [
        {"normuon": True, "check_every": 2, "lr_scaling": "original"},
        {"cautious_weight_decay": True, "weight_decay": 0.3},
        EXTENSION_OPTIONS | {"nesterov": True, "method": "svd"},
    ],
    ids=str,
)
def test_extensions_match_reference_in_both_branches(driver, options):
    rng = np.random.default_rng(1)
    harness = driver(make_gaussian_arrays(rng, SHAPES, 0.1), lr=0.1, tau=1e-4, **options)
    branch_counts = assert_matches_reference(harness, generate_gradient_steps(rng, 16))
    assert branch_counts["orthogonalized"] > 0
    assert branch_counts["fallback"] > 0


def test_normuon_handles_zero_gradient_and_zero_row(driver):
    steps = list(generate_gradient_steps(np.random.default_rng(2), 4))
    steps[0], steps[2] = make_zero_arrays(SHAPES), make_zero_arrays(SHAPES)
    for grads in steps:
        grads["tall"][3] = 0
    assert assert_matches_reference(driver(make_zero_arrays(SHAPES), normuon=True), steps) == {
        "orthogonalized": 8,
        "no update": 8,
    }


@pytest.mark.half_precision
@pytest.mark.parametrize("nesterov", [False, True])
def test_update_is_computed_from_rounded_bfloat16_momentum(driver, nesterov):
    harness = driver(
        make_zero_arrays(SHAPES), lr=0.1, tau=1e-4, momentum_dtype="bfloat16", nesterov=nesterov
    )
    branch_counts = assert_matches_reference(
        harness, generate_gradient_steps(np.random.default_rng(3), 16)
    )
    assert branch_counts["orthogonalized"] > 0
    assert branch_counts["fallback"] > 0
    assert not (
        harness.get_state("wide")["momentum"].astype(np.float32).view(np.int32) & 0xFFFF
    ).any()


def test_cautious_decay_applies_to_adamw_params(driver):
    rng, shapes = np.random.default_rng(4), {"bias": (40,)}
    params = make_gaussian_arrays(rng, shapes, 1)
    steps = [make_gaussian_arrays(rng, shapes) for _ in range(4)]
    harness = driver(params, lr=2, cautious_weight_decay=True, adamw_weight_decay=0.5)
    for grads in steps:
        harness.step(grads)
    expected = reference.run_adamw(
        params["bias"], [grad["bias"] for grad in steps], 0.1, weight_decay=0.5, is_cautious=True
    )
    assert_close(harness.get_params()["bias"], expected, 1e-5)


@pytest.mark.parametrize("case", ["Flax convolution", "experts", "split stack", "grouped split"])
def test_normuon_follows_output_axis_of_each_matrix(driver, case):
    shape, layout, split, extract_matrices = LAYOUTS[case]
    rng = np.random.default_rng(5)
    steps = [make_gaussian_arrays(rng, {"w": shape})["w"] for _ in range(3)]
    options = {"layout": {"w": layout}, "split": split and {"w": split}, "normuon": True}
    assert_matches_separate_matrices(driver, steps, extract_matrices, **options)


def test_normuon_distinguishes_square_matrices_with_transposed_layouts(driver):
    grad = (
        make_gaussian_arrays(np.random.default_rng(6), {"a": (6, 6)})["a"]
        * np.logspace(0, -3, 6)[:, None]
    )
    harness = driver(
        make_zero_arrays({"a": (6, 6), "b": (6, 6)}),
        normuon=True,
        layout={"a": "out in", "b": "in out"},
    )
    harness.step({"a": grad, "b": grad.T})
    assert_close(harness.get_params()["a"], harness.get_params()["b"].T)


@pytest.mark.half_precision
def test_extensions_resume_bitwise_identically(driver):
    rng, shapes = np.random.default_rng(7), {"a": (12, 8), "b": (8, 12), "bias": (5,)}
    options = EXTENSION_OPTIONS | {"momentum_dtype": "bfloat16", "lr": 0.02, "split": {"a": 3}}
    harness = driver(make_gaussian_arrays(rng, shapes), "bfloat16", **options)
    harness.step(make_gaussian_arrays(rng, shapes))
    resumed = driver(harness.get_params(), "bfloat16", **options)
    resumed.load_state(harness.save_state())
    for grads in [make_gaussian_arrays(rng, shapes) for _ in range(3)]:
        harness.step(grads)
        resumed.step(grads)
    np.testing.assert_equal(
        *((x.get_params(), x.get_state("a"), x.get_state("b")) for x in (resumed, harness))
    )


def test_extensions_can_be_toggled_between_steps(inplace_driver):
    rng = np.random.default_rng(8)
    harness = inplace_driver(make_zero_arrays(SHAPES))
    for options in [{}, {"normuon": True, "momentum_dtype": "bfloat16"}, {"normuon": False}]:
        harness.change_options(**options)
        harness.step(make_gaussian_arrays(rng, SHAPES))
        assert ("output_moment" in harness.get_state("wide")) == bool(options.get("normuon"))
    assert harness.get_state("wide")["step"] == 3


def test_normuon_variance_is_not_padded_to_largest_output_dim(driver):
    shapes = {"experts": (64, 4, 4), "tall": (512, 4)}
    harness = driver(
        make_zero_arrays(shapes), normuon=True, layout={"experts": "stack out in", "tall": "out in"}
    )
    with mock.patch.object(extensions, "apply_normuon", wraps=extensions.apply_normuon) as spy:
        harness.step(make_gaussian_arrays(np.random.default_rng(0), shapes))
    assert {call.args[2].shape[1] for call in spy.call_args_list} == {4, 512}
    assert len(harness.save_state()) < 8 * 4 * (64 * 4 * 4 + 512 * 4)


def test_normuon_restores_norm_of_each_matrix_in_bucket(driver):
    rng, shapes = np.random.default_rng(1), {"full rank": (12, 8), "low rank": (12, 8)}
    spectra = {"full rank": "flat", "low rank": "rank 3"}
    steps = [
        {n: make_matrix_with_spectrum(rng, shapes[n], spectra[n]) for n in shapes} for _ in range(2)
    ]
    assert assert_matches_reference(
        driver(make_zero_arrays(shapes), normuon=True, momentum=0.0), steps
    ) == {"orthogonalized": 4}


def test_cautious_decay_applies_where_update_is_zero(driver):
    param = np.array([[-1.0, 1.0], [1.0, -1.0]])
    harness = driver({"w": param}, cautious_weight_decay=True, weight_decay=0.5)
    harness.step({"w": 0 * param})
    np.testing.assert_array_equal(harness.get_params()["w"], param / 2)
