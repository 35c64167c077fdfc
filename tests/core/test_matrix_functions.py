"""The three public matrix functions, on every Array API library that is installed."""

import importlib

import numpy as np
import pytest

from mimuon_core import Backend, matrix_functions, min_gap, newton_schulz, spectral_power

from ..conformance import reference
from ..matrices import SPECTRA, TOLERANCE, assert_close, make_matrix_with_spectrum


@pytest.fixture(
    params=["numpy", "array_api_strict", "torch", pytest.param("jax.numpy", marks=pytest.mark.slow)]
)
def xp(request):
    module = importlib.import_module(request.param)
    if request.param != "jax.numpy":
        yield module
        return
    import jax

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield module


@pytest.mark.parametrize("shape", [(9, 40), (40, 9), (9, 9)], ids=str)
def test_matrix_functions_match_reference(xp, shape):
    rng = np.random.default_rng(0)
    matrices = [make_matrix_with_spectrum(rng, shape, name) for name in SPECTRA] + [
        np.zeros(shape, np.float32)
    ]
    x = xp.asarray(np.reshape(matrices, (2, 3, *shape)))
    gaps = np.asarray(min_gap(x))
    assert gaps.shape == (2, 3)
    np.testing.assert_allclose(
        gaps.ravel(), [reference.compute_gap(m) for m in matrices], rtol=0, atol=1e-10
    )

    for result, expected, tolerance in [
        (newton_schulz(x), reference.orthogonalize, TOLERANCE),
        (spectral_power(x, 0), lambda m: reference.orthogonalize(m, "svd"), 1e-5),
        (spectral_power(x, 1), lambda m: m, 1e-6),
        (spectral_power(x, 3), lambda m: m @ m.T @ m, 1e-6),
        (spectral_power(x, -1), lambda m: np.linalg.pinv(m.astype(float), 1e-6).T, 1e-5),
    ]:
        assert result.dtype == x.dtype
        for actual, matrix in zip(np.asarray(result).reshape(6, *shape), matrices):
            assert_close(actual, expected(matrix), tolerance)


def test_min_gap_is_accurate_just_above_zero_cutoff():
    values = np.concatenate([[1], np.linspace(4e-6, 1.1e-6, 199)])
    x = make_matrix_with_spectrum(np.random.default_rng(1), (200, 8000), values)
    assert min_gap(x) == pytest.approx(reference.compute_gap(x), abs=1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_float64_scales_match_reference(scale):
    x = make_matrix_with_spectrum(np.random.default_rng(2), (5, 7)).astype(float)
    with np.errstate(all="ignore"):
        assert min_gap(scale * x) / scale == pytest.approx(reference.compute_gap(x))
        assert_close(newton_schulz(scale * x), reference.orthogonalize(x), 1e-12)


def test_nan_propagates_and_empty_input_is_accepted(xp):
    x = xp.asarray(np.stack([np.diag([3.0, 1.0]), np.full((2, 2), np.nan)]))
    np.testing.assert_allclose(np.asarray(min_gap(x)), [2, np.nan])
    assert np.isnan(np.asarray(spectral_power(x, 0))[1]).all()
    assert float(min_gap(xp.zeros((0, 4)))) == np.inf
    assert tuple(newton_schulz(xp.zeros((0, 4, 4))).shape) == (0, 4, 4)


def test_jax_without_x64_raises_with_hint_only_in_min_gap():
    import jax

    x = jax.numpy.asarray(make_matrix_with_spectrum(np.random.default_rng(3), (6, 30)))
    with pytest.raises(ValueError, match="enable_x64"):
        min_gap(x)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(newton_schulz)(x), reference.orthogonalize(x))


def test_newton_schulz_does_not_diverge_under_autocast():
    import torch

    x = torch.tensor(make_matrix_with_spectrum(np.random.default_rng(4), (64, 512), "flat"))
    with torch.autocast("cpu", torch.bfloat16):
        result, gap = newton_schulz(x), min_gap(x)
    assert_close(result, reference.orthogonalize(x), 0.1)
    assert float(gap) == pytest.approx(reference.compute_gap(x), abs=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: min_gap(np.ones(3)), r"shape \(..., m, n\)"),
        (lambda: newton_schulz(np.eye(2, dtype=int)), "real floats"),
        (lambda: newton_schulz(np.eye(2), ns_steps=0), "ns_steps must be"),
        (lambda: spectral_power(np.eye(2), np.nan), "alpha must be"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("function", [min_gap, newton_schulz, lambda x: spectral_power(x, 0)])
def test_numpy_matrix_is_accepted_and_masked_array_is_rejected(function):
    x = make_matrix_with_spectrum(np.random.default_rng(5), (4, 4))
    np.testing.assert_array_equal(function(np.asmatrix(x)), function(x))
    with pytest.raises(TypeError, match="mask"):
        function(np.ma.array(x))


@pytest.mark.parametrize("library", ["torch", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [min_gap, newton_schulz, lambda x: spectral_power(x, 0)])
def test_derivatives_match_finite_differences(library, function):
    rng, module = np.random.default_rng(6), importlib.import_module(library)
    x, tangent = rng.standard_normal((2, 4, 6))
    expected = (function(x + 1e-6 * tangent).sum() - function(x - 1e-6 * tangent).sum()) / 2e-6
    if library == "torch":
        gradient = module.func.grad(lambda x: function(x).sum())(module.tensor(x))
    else:
        with module.enable_x64(True):
            gradient = module.jit(module.grad(lambda x: function(x).sum()))(x)
    assert (np.asarray(gradient) * tangent).sum() == pytest.approx(expected, rel=1e-5)


def test_dispatch_selects_installed_backend(xp):
    backends = []
    matrix_functions._dispatch(
        lambda backend, x, _: backends.append(backend), xp.ones((2, 2)), None
    )
    assert (type(backends[0]) is Backend) == (xp.__name__ == "array_api_strict")
