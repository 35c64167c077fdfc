"""Half-precision parameters must train as float32 ones do.

The state key "remainder" holds the compensation buffer: the low bits of the master weight.
"""

import ml_dtypes
import numpy as np
import pytest

from ..matrices import assert_close, make_gaussian_arrays

pytestmark = [pytest.mark.half_precision, pytest.mark.parametrize("dtype", ["bfloat16", "float16"])]

SHAPES = {
    "a": (24, 16),
    "b": (24, 16),
    "conv": (6, 4, 2, 2),
    "embed": (9, 8),
    "gain": (),
    "bias": (7,),
}


def round_to_dtype(arrays, dtype):
    return {name: np.asarray(x).astype(dtype).astype(np.float32) for name, x in arrays.items()}


def reconstruct_master_weight(harness, name):
    """Combine a parameter with its compensation buffer, as docs/checkpoints.md describes."""
    param = harness.get_params()[name].astype(np.float32)
    compensation = harness.get_state(name)["remainder"]
    if harness.dtype == "float16":
        return param + compensation / 1024
    return (param.view(np.int32) + compensation.astype(np.int32)).view(np.float32)


def train_half_and_float32(driver, dtype, params, step_count, **options):
    """Train `params`, which are rounded to `dtype` in place, in both `dtype` and float32.

    Return the initial master weights and the two harnesses.
    """
    params.update(round_to_dtype(params, dtype))
    rng = np.random.default_rng(1)
    grads = round_to_dtype(
        make_gaussian_arrays(rng, {n: param.shape for n, param in params.items()}), dtype
    )
    half_harness, float32_harness = driver(params, dtype, **options), driver(params, **options)
    for harness in (half_harness, float32_harness):
        harness.step({name: 0 * grad for name, grad in grads.items()})  # initializes the state
    initial_params = {name: reconstruct_master_weight(half_harness, name) for name in params}
    for harness in [half_harness, float32_harness] * step_count:
        harness.step(grads)
    return initial_params, half_harness, float32_harness


@pytest.mark.parametrize(("lr", "scale"), [(1e-5, 0.2), (1e-4, 1e-5)])  # a float16 subnormal
def test_small_updates_accumulate_in_master_weight(driver, dtype, lr, scale):
    params = make_gaussian_arrays(np.random.default_rng(0), SHAPES, scale)
    initial_params, half_harness, float32_harness = train_half_and_float32(
        driver, dtype, params, 30, lr=lr, adamw_lr_ratio=1
    )
    for name, expected in float32_harness.get_params().items():
        assert_close(
            reconstruct_master_weight(half_harness, name) - initial_params[name],
            expected - params[name],
            0.01,
        )
        ulp = (
            ml_dtypes.finfo(dtype).eps * np.abs(expected)
            + ml_dtypes.finfo(dtype).smallest_subnormal
        )
        assert (
            np.abs(half_harness.get_params()[name] - reconstruct_master_weight(half_harness, name))
            <= 0.501 * ulp
        ).all()


def test_total_update_below_one_ulp_changes_params_on_average(driver, dtype):
    params = make_gaussian_arrays(
        np.random.default_rng(6), {"w": (128, 128), "embed": (128, 128)}, 0.2
    )
    options = {"lr": 1e-4 if dtype == "float16" else 2e-5, "lr_scaling": "match_rms_adamw"}
    _, half_harness, float32_harness = train_half_and_float32(driver, dtype, params, 30, **options)
    for name, param in params.items():
        actual_delta, expected_delta = (
            harness.get_params()[name] - param for harness in (half_harness, float32_harness)
        )
        assert (actual_delta * expected_delta).sum() / (
            expected_delta * expected_delta
        ).sum() == pytest.approx(1, abs=0.05)


def test_small_weight_decay_accumulates_and_changes_params(driver, dtype):
    params = {"w": np.ones((4, 6)), "bias": np.full(3, 1024.0)}
    harness = driver(params, dtype, lr=1e-3, weight_decay=0.1, adamw_weight_decay=2)
    for _ in range(100):
        harness.step({name: 0 * param for name, param in params.items()})
    for name, param in params.items():
        assert_close(reconstruct_master_weight(harness, name), param * 0.9999**100, 1e-5)
        assert (harness.get_params()[name] < 0.995 * param).all()


def test_large_stacked_and_split_tensors_match_float32(driver, dtype):
    shapes = {"embed": (3000, 100), "long": (6, 50000), "experts": (3, 8, 6), "qkv": (12, 5)}
    options = {
        "layout": {"experts": "stack in out", "qkv": "out in"},
        "split": {"qkv": (8, 2, 2)},
        "lr": 1e-3,
    }
    params = make_gaussian_arrays(np.random.default_rng(2), shapes, 0.1)
    initial_params, half_harness, float32_harness = train_half_and_float32(
        driver, dtype, params, 3, **options
    )
    for name, expected in float32_harness.get_params().items():
        assert_close(
            reconstruct_master_weight(half_harness, name) - initial_params[name],
            expected - params[name],
            0.01,
        )


@pytest.mark.parametrize("new_scale", [0, 1e-3, 1, -np.inf])
def test_stale_compensation_does_not_change_overwritten_params(driver, dtype, new_scale):
    rng = np.random.default_rng(3)
    _, source_harness, _ = train_half_and_float32(
        driver, dtype, make_gaussian_arrays(rng, SHAPES, 1), 3, lr=1e-3
    )
    expected = round_to_dtype(
        {n: new_scale * np.abs(x) for n, x in make_gaussian_arrays(rng, SHAPES, 1).items()}, dtype
    )
    harness = driver(expected, dtype, lr=0.0)
    harness.load_state(source_harness.save_state())
    harness.change_options(lr=0.0)  # the loaded state may have overwritten lr
    harness.step(make_gaussian_arrays(rng, SHAPES))
    np.testing.assert_equal(harness.get_params(), expected)


def test_skipped_step_leaves_compensation_unchanged(inplace_driver, dtype):
    rng = np.random.default_rng(4)
    _, harness, _ = train_half_and_float32(
        inplace_driver, dtype, make_gaussian_arrays(rng, SHAPES, 1), 3, lr=1e-3
    )
    before = harness.get_params(), harness.get_states()

    def step_and_report():
        harness.step(make_gaussian_arrays(rng, SHAPES) | {"bias": np.full(7, np.nan)})
        harness.report()

    with pytest.warns(RuntimeWarning, match="skipped"):
        step_and_report()
    np.testing.assert_equal((harness.get_params(), harness.get_states()), before)


def test_compensation_is_allocated_only_for_half_precision(driver, dtype):
    params = make_gaussian_arrays(np.random.default_rng(5), SHAPES)
    _, half_harness, float32_harness = train_half_and_float32(driver, dtype, params, 1)
    assert all(
        half_harness.get_state(name).keys() - float32_harness.get_state(name).keys()
        == {"remainder"}
        for name in SHAPES
    )
