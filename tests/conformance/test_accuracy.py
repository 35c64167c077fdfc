"""Newton-Schulz's documented error bounds, on the inputs with the largest rounding errors.

The iteration amplifies rounding errors most at low rank. In a long sum of equal terms, they all
have the same sign, and so accumulate.
"""

import functools

import numpy as np
import pytest

from ..matrices import TOLERANCE, assert_close
from . import reference

LONG_SHAPES = [(16, 65_536), (32_768, 12), (3, 300_007)]


@functools.cache
def make_cases(shape):
    """Return float32 matrices of low rank by name, each with its exact result."""
    rng, (min_dim, max_dim) = np.random.default_rng(0), sorted(shape)
    left, other_left = rng.standard_normal((2, min_dim, 1))
    binary = left * (rng.random(max_dim) < 0.95)
    signs = other_left * rng.choice([-1, 1], max_dim)
    matrices = {
        "equal": np.full((min_dim, max_dim), 0.3),
        "constant rows": left * np.ones(max_dim),
        "binary": 0.37 * (rng.random((min_dim, max_dim)) < 0.95),
        "rank 1": binary,
        # The polynomial is steepest at a singular value of about 0.003 of the norm.
        "rank 2": binary + 0.003 * signs * np.linalg.norm(binary) / np.linalg.norm(signs),
    }
    matrices = {k: np.float32(x if x.shape == shape else x.T) for k, x in matrices.items()}
    return {name: (x, reference.orthogonalize(x)) for name, x in matrices.items()}


def assert_within_bound(driver, shape, bound, **options):
    cases = make_cases(shape)
    harness = driver({name: 0 * x for name, (x, _) in cases.items()}, momentum=0.0, **options)
    harness.step({name: x for name, (x, _) in cases.items()})
    for name, (_, expected) in cases.items():
        assert_close(-harness.get_params()[name], expected, bound)


@pytest.mark.parametrize(
    "shape", [(16, 768), (2, 4096), (4096, 11), (200, 800), *LONG_SHAPES], ids=str
)
def test_float32_error_is_within_bound(driver, shape):
    assert_within_bound(driver, shape, TOLERANCE, tau=0, layout={"*": "out in"})


@pytest.mark.parametrize("shape", [(16, 768), (16, 65_536)], ids=str)
def test_float32_error_is_within_bound_on_step_with_gap_test(driver, shape):
    assert_within_bound(driver, shape, TOLERANCE, check_every=1, layout={"*": "out in"})
