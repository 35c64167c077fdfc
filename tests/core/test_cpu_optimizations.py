"""Work and memory that a CPU step saves. Results do not show it, so calls and sizes are checked."""

from unittest import mock

import numpy as np
import pytest

from mimuon.backends.numpy import NumPyBackend
from mimuon.backends.packing import iterate_chunks

from ..drivers import NumPy
from ..matrices import make_gaussian_arrays, make_zero_arrays

SHAPES = {"w": (40, 400)}


@pytest.mark.parametrize(
    ("options", "calls_per_step"),
    [
        ({"tau": 0}, 5),
        ({"tau": 1e-9}, 0),  # the gap test's eigenvectors give the update
        ({"tau": 1e-9, "method": "svd", "check_every": 2}, 0),
        ({"tau": 1e9, "criterion": "norm"}, 0),  # every matrix takes a fallback step
    ],
    ids=str,
)
def test_newton_schulz_runs_only_when_needed(options, calls_per_step):
    harness = NumPy(make_zero_arrays(SHAPES), **options)
    original = NumPyBackend.evaluate_matrix_polynomial
    with mock.patch.object(
        NumPyBackend, "evaluate_matrix_polynomial", autospec=True, side_effect=original
    ) as spy:
        for seed in range(2):
            harness.step(make_gaussian_arrays(np.random.default_rng(seed), SHAPES))
    assert spy.call_count == 2 * calls_per_step


def test_normuon_variance_has_working_dtype():
    (state,) = NumPy(make_zero_arrays(SHAPES), normuon=True).optimizer.state_dict()["state"]
    assert state["output_moment"].dtype == np.float32


def test_elementwise_chunks_do_not_exceed_size_limit():
    arrays = [np.zeros(shape) for shape in [(4,), (4,), (4,), (9, 3), (4,)]]
    sizes = [sum(x.size for x in chunk) for _, chunk in iterate_chunks(10, 10, arrays)]
    assert sorted(sizes) == [8, 8, 9, 9, 9]
