"""`ArrayOptimizer`, the base class of the NumPy and CuPy adapters."""

import copy

import numpy as np
import pytest

from mimuon.adapters.numpy import MiMuon


def make_params():
    return {"layers": [{"w": np.ones((3, 4), np.float32)}], "bias": np.ones(3, np.float32)}


def test_nested_params_are_updated_in_place_with_current_lr():
    params = make_params()
    optimizer = MiMuon(params, lr=1, tau=np.inf, momentum=0)
    optimizer.lr = 0.25
    optimizer.step(make_params())
    assert [row.name for row in optimizer.report().rows] == ["layers.0.w", "bias"]
    np.testing.assert_array_equal(params["layers"][0]["w"], 0.75)
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.lr = -1
    assert optimizer.lr == 0.25


def test_view_of_flat_buffer_is_updated_in_place():
    buffer = np.zeros(24)
    MiMuon([buffer[::2].reshape(4, 3).T], 1, tau=np.inf, momentum=0, split={"0": (2, 1)}).step(
        [np.ones((3, 4))]
    )
    np.testing.assert_array_equal(buffer, [-1, 0] * 12)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_ndarray_subclasses_match_base_class(dtype):
    grads = dict(zip(("w", "embed"), np.random.default_rng(0).normal(size=(2, 3, 3)).astype(dtype)))

    def run_step(convert_param, convert_grad):
        params = {name: convert_param(np.ones_like(g)) for name, g in grads.items()}
        MiMuon(params, lr=0.5).step({name: convert_grad(g) for name, g in grads.items()})
        return {name: np.asarray(param) for name, param in params.items()}

    for converters in [
        (np.asmatrix, np.asarray),
        (np.asarray, np.asmatrix),
        (np.asmatrix, np.asmatrix),
    ]:
        np.testing.assert_equal(run_step(*converters), run_step(np.asarray, np.asarray))


def test_negative_lr_from_rounding_error_is_clamped_to_zero():
    optimizer = MiMuon(make_params(), lr=1)
    optimizer.lr = 0.3 - 0.1 - 0.2
    assert optimizer.lr == 0


def test_unpickling_adds_missing_compensation_buffers():
    optimizer = MiMuon({"w": np.ones((2, 3), "float16")}, lr=1)
    del optimizer._states[0]["remainder"]  # release 0.1.0 had no compensation buffers
    assert "remainder" in copy.deepcopy(optimizer).state_dict()["state"][0]


def test_deepcopy_and_state_dict_are_independent_of_original():
    optimizer = MiMuon(make_params(), lr=0.1)
    optimizer.step(make_params())
    copied, saved = copy.deepcopy(optimizer), optimizer.state_dict()
    optimizer.step(make_params())
    np.testing.assert_equal(copied.state_dict(), saved)
    copied.step(make_params())
    np.testing.assert_equal(copied.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"bias": np.ones(4)}, r"'bias' of shape \(3,\) has shape \(4,\)"),
        ({"bias": np.ones(3, int)}, "'bias' .* int64"),
        ({"bias": [1.0, 1.0, 1.0]}, "differ in 'bias'"),
        ({"bias": np.ma.ones(3)}, "'bias' .* is a MaskedArray"),
        ({"bias": 1.0}, "'bias' .* is a float"),
        ({"extra": np.ones(3)}, "differ in 'extra'"),
    ],
)
def test_invalid_gradients_are_rejected_before_any_update(grads, message):
    optimizer = MiMuon(params := make_params(), lr=1)
    initial_state = optimizer.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step(make_params() | grads)
    np.testing.assert_equal((params, optimizer.state_dict()), (make_params(), initial_state))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (np.ones((2, 2)), "list or dict"),
        ([], "empty"),
        ([np.ones((2, 2), int)], "real floats"),
        ([np.broadcast_to(1.0, (2, 2))], "read-only"),
        ([np.ma.ones((2, 2))], "'0' is a MaskedArray"),
        (
            list(
                np.lib.stride_tricks.sliding_window_view(np.ones(5, "float16"), 4, writeable=True)
            ),
            "share memory",
        ),
        ([np.ones((2, 2))] * 2, "'0' and '1' are the same array"),
        ({"a.b": np.ones(2), "a": {"b": np.ones(2)}}, "same dotted name"),
    ],
)
def test_invalid_params_are_rejected(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MiMuon(params, lr=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 4}, "version 4.*Upgrade"),
        ({"format_version": None}, "not saved by MiMuon"),
        ({"options": None}, "corrupt: it has no 'options'"),
        ({"options": {"momentum": 0.5}}, "corrupt: it has no 'lr'"),
        ({"skipped_steps": None}, "corrupt: it has no 'skipped_steps'"),
        ({"routes": None}, "corrupt: its routes"),
        ({"routes": "[[1]]"}, "corrupt: its routes"),
        ({"state": [{}]}, "one entry per parameter"),
        ({"state": [{}, {}]}, "'momentum' is missing"),
        ({"state": [{"momentum": 0.0}, {}]}, "'momentum' is a float"),
    ],
)
def test_invalid_state_dict_is_rejected(overrides, message):
    optimizer = MiMuon(make_params(), lr=1)
    initial_state = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(MiMuon(make_params(), lr=2).state_dict() | overrides)
    np.testing.assert_equal(optimizer.state_dict(), initial_state)


def test_enabling_normuon_adds_variance_and_keeps_momentum():
    optimizer = MiMuon({"w": np.zeros((4, 6))}, lr=0.1)
    optimizer.step({"w": np.eye(4, 6)})
    optimizer.normuon = True
    optimizer.step({"w": np.zeros((4, 6))})
    saved = optimizer.state_dict()
    assert saved["options"]["normuon"]
    assert saved["state"][0]["output_moment"].shape == (1, 4)
    np.testing.assert_allclose(saved["state"][0]["momentum"], 0.95 * 0.05 * np.eye(4, 6))
    with pytest.raises(AttributeError, match="Use lr"):
        optimizer.learning_rate = 0.5


def test_float64_state_with_infinite_tau_loads_in_float32_twice():
    optimizer = MiMuon({"w": np.zeros((4, 6))}, lr=0.1, tau=np.inf)
    optimizer.step({"w": np.eye(4, 6)})
    resumed = MiMuon({"w": np.zeros((4, 6), np.float32)}, lr=0.1)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.load_state_dict(resumed.state_dict())
    assert resumed.report().rows[0].tau == np.inf
