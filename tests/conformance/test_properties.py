"""Symmetries of the rule, and layouts that must match separate matrices. All inputs are seeded."""

from itertools import cycle
from unittest import mock

import numpy as np
import pytest

from mimuon_core import bucket_update

from ..forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ..matrices import (
    TOLERANCE,
    assert_close,
    make_gaussian_arrays,
    make_matrix_with_spectrum,
    make_orthonormal,
    make_zero_arrays,
)
from . import reference

parametrize_tau = pytest.mark.parametrize("tau", [0, np.inf, "auto"])


def run_steps(driver, steps, **options):
    harness = driver({name: 0 * grad for name, grad in steps[0].items()}, **options)
    for grads in steps:
        harness.step(grads)
    return harness


@pytest.mark.parametrize("seed", range(6))
def test_update_is_scale_invariant_and_commutes_with_transpose_and_rotation(driver, seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = map(int, rng.integers(2, 40, 2))
    grad = make_matrix_with_spectrum(rng, (row_count, column_count))
    factor = 10 ** rng.uniform(-12, 12)
    left = make_orthonormal(rng, row_count, row_count)
    right = make_orthonormal(rng, column_count, column_count)
    grads = {
        "base": grad,
        "scaled": factor * grad,
        "transposed": grad.T,
        "rotated": left @ grad @ right,
    }
    harness = run_steps(driver, [grads], momentum=0.0, check_every=1)
    params, gaps = harness.get_params(), {row.name: row.gap for row in harness.report().rows}
    assert_close(params["scaled"], params["base"])
    assert_close(params["transposed"], params["base"].T)
    assert_close(params["rotated"], left @ params["base"] @ right)
    gaps["scaled"] /= factor
    # The tolerance allows for the rounding of the inputs.
    assert list(gaps.values()) == pytest.approx([reference.compute_gap(grad)] * 4, abs=1e-8)


@force_norm_growth()
def assert_matches_separate_matrices(driver, steps, extract_matrices, **options):
    """Check that a tensor with `layout` and `split` trains like `extract_matrices(tensor)`."""
    options |= FORCE_FALLBACK_OPTIONS | {"lr_scaling": "original", "momentum": 0.5}
    fused_harness = run_steps(driver, [{"w": grad} for grad in steps], **options)
    options = {key: value for key, value in options.items() if key not in ("layout", "split")}
    separate_harness = run_steps(
        driver,
        [{f"m{i:02}": m for i, m in enumerate(extract_matrices(grad))} for grad in steps],
        **options,
    )
    for actual, expected in zip(
        extract_matrices(fused_harness.get_params()["w"]),
        separate_harness.get_params().values(),
        strict=True,
    ):
        assert_close(actual, expected, TOLERANCE)
    for actual, expected in zip(
        fused_harness.report().rows, separate_harness.report().rows, strict=True
    ):
        assert (actual.shape, actual.share) == (expected.shape, expected.share)


@pytest.mark.parametrize("tau", [0, np.inf, "auto", 1e-5])
def test_stack_matches_separate_matrices(driver, tau):
    rng = np.random.default_rng(0)

    def make_stack():
        distinct_spectrum = make_matrix_with_spectrum(rng, (32, 16), "flat")
        repeated_spectrum = 0.01 * np.eye(32, 16)
        return np.stack(
            [distinct_spectrum, repeated_spectrum, 0 * repeated_spectrum, 1000 * distinct_spectrum]
        ).astype(np.float32)

    assert_matches_separate_matrices(
        driver, [make_stack()], list, layout={"w": "stack out in"}, tau=tau
    )


def split_grouped_qkv(x):
    """Split two query groups of 32 + 8 + 8 rows into separate q, k and v."""
    return [
        x.reshape(2, 48, -1)[:, a:b].reshape(-1, x.shape[-1])
        for a, b in [(0, 32), (32, 40), (40, 48)]
    ]


LAYOUTS = {
    "convolution": ((16, 8, 3, 3), "out in in in", None, lambda x: [x.reshape(16, 72)]),
    "Flax convolution": ((3, 3, 8, 16), "in in in out", None, lambda x: [x.reshape(72, 16).T]),
    "depthwise": ((256, 1, 3, 3), "out in in in", None, lambda x: [x.reshape(256, 9)]),
    "experts": ((3, 6, 20), "stack in out", None, lambda x: [m.T for m in x]),
    "stack in the middle": ((9, 3, 5), "out stack in", None, lambda x: list(x.swapaxes(0, 1))),
    "two stacks": ((2, 3, 7, 5), "stack stack out in", None, lambda x: list(x.reshape(6, 7, 5))),
    "heads": ((10, 3, 4), "in out out", None, lambda x: [x.reshape(10, 12).T]),
    "split": ((96, 64), "out in", (64, 16, 16), lambda x: np.split(x, [64, 80])),
    "equal parts": ((12, 10), "out in", 3, lambda x: np.split(x, 3)),
    "split of columns": ((8, 12), "in out", (4, 8), lambda x: np.split(x.T, [4])),
    "split of heads": (
        (8, 3, 4),
        "in out out",
        (8, 4),
        lambda x: np.split(x.reshape(8, 12).T, [8]),
    ),
    "grouped split": ((96, 20), "out in", {"sizes": (32, 8, 8), "repeat": 2}, split_grouped_qkv),
    "split stack": ((2, 9, 5), "stack out in", (6, 3), lambda x: [*x[:, :6], *x[:, 6:]]),
}


@pytest.mark.parametrize(
    ("case", "tau"), [*((case, "auto") for case in LAYOUTS), *zip(LAYOUTS, cycle([np.inf, 0]))]
)
def test_layouts_and_splits_match_separate_matrices(driver, case, tau):
    shape, layout, split, extract_matrices = LAYOUTS[case]
    rng = np.random.default_rng(1)
    steps = [make_gaussian_arrays(rng, {"w": shape})["w"] for _ in range(6)]
    options = {"layout": {"w": layout}, "split": split and {"w": split}, "tau": tau}
    assert_matches_separate_matrices(driver, steps, extract_matrices, **options)


def test_stack_split_across_buckets_matches_separate_matrices(driver, monkeypatch):
    monkeypatch.setattr("mimuon_core.planning.cost.estimate_workspace_bytes", lambda shape: 2**40)
    rng = np.random.default_rng(2)
    steps = [make_gaussian_arrays(rng, {"w": (6, 9, 7)})["w"] for _ in range(6)]
    with mock.patch.object(
        bucket_update, "compute_stack_update", wraps=bucket_update.compute_stack_update
    ) as spy:
        assert_matches_separate_matrices(driver, steps, list, layout={"w": "stack out in"})
    assert {call.args[3].shape[0] for call in spy.call_args_list} == {1}


def test_convolution_layout_is_inferred(driver):
    grads = make_gaussian_arrays(np.random.default_rng(3), {"w": (256, 1, 3, 3)})
    harness = run_steps(driver, [grads], tau=0, lr_scaling="original")
    expected = (256 / 9) ** 0.5 * reference.orthogonalize(grads["w"].reshape(256, 9))
    assert_close(-harness.get_params()["w"].reshape(256, 9), expected)


@parametrize_tau
def test_degenerate_shapes_are_routed_and_updated(driver, tau):
    shapes = {
        "a": (),
        "b": (8,),
        "c": (8, 1, 1),
        "d": (1, 1, 32),
        "e": (1, 32),
        "f": (0, 4),
        "w": (2, 2),
    }
    harness = driver(make_zero_arrays(shapes), tau=tau)
    assert [row.route for row in harness.report().rows] == ["adamw"] * 6 + ["mimuon"]
    harness.step(make_gaussian_arrays(np.random.default_rng(4), shapes))
    assert all((param != 0).all() for param in harness.get_params().values())


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 4, 3, 3, 3), {}, "'w' of shape .* layout="),
        ((4, 8, 8), {}, "'w' of shape .* layout="),
        ((96, 64), {"split": {"w": (32, 8, 8)}}, "covers 48 outputs, but the tensor has 96"),
        ((10, 4), {"split": {"w": 4}}, "the tensor has 10"),
        ((10, 4), {"split": {"w": 10**9}}, "the tensor has 10"),
        ((4, 4), {"layout": {"w": "stack out in"}}, "one label per axis"),
        ((4, 4), {"adamw": ["v*"]}, r"'v\*' matches no parameter"),
    ],
)
def test_ambiguous_shape_or_invalid_override_raises_at_construction(
    driver, shape, options, message
):
    with pytest.raises(ValueError, match=message):
        driver({"w": np.zeros(shape)}, **options)
