"""Gap tests whose buckets share one eigensolver call, as they do on a GPU."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

from mimuon_core import joint_gap_test
from mimuon_core.backend import Backend

from ..forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ..matrices import make_gaussian_arrays, make_zero_arrays
from .harness import assert_matches_reference

SHAPES = {"wide": (7, 30), "other": (5, 9), "tall": (20, 7), "square": (7, 7), "second": (7, 30)}


@pytest.fixture
def solver_spy(driver):
    """Make every backend batch its eigensolves, and record the joint ones."""
    overrides = {"solver_bytes": 2**20, "padding_cost": 0, "eigenvector_cost": np.inf}
    overrides["has_float64"] = True
    attributes = {
        name: property(lambda _, x=x: x, lambda *_: None) for name, x in overrides.items()
    }
    spy = mock.patch.object(joint_gap_test, "decompose_gram", wraps=joint_gap_test.decompose_gram)
    driver(make_zero_arrays({"w": (2, 2)})).step({"w": np.eye(2)})  # imports its backend
    with ExitStack() as stack:
        for backend_class in iterate_subclasses(Backend):
            stack.enter_context(mock.patch.multiple(backend_class, create=True, **attributes))
        yield stack.enter_context(spy)


def iterate_subclasses(cls):
    yield cls
    for subclass in cls.__subclasses__():
        yield from iterate_subclasses(subclass)


@pytest.mark.parametrize("options", [{}, {"nesterov": True, "check_every": 2}], ids=str)
def test_numeric_tau_matches_reference(driver, solver_spy, options):
    rng = np.random.default_rng(0)
    harness = driver(make_zero_arrays(SHAPES), tau=0.01, momentum=0.5, **options)
    steps = [make_gaussian_arrays(rng, SHAPES, scale) for scale in (1e-3, 0.05, 1, 1)]
    branch_counts = assert_matches_reference(harness, steps)
    assert branch_counts["orthogonalized"] > 0
    assert branch_counts["fallback"] > 0
    assert {tuple(call.args[1].shape) for call in solver_spy.call_args_list} == {(4, 7, 7)}


def test_auto_tau_matches_separate_eigensolves(driver, solver_spy):
    def train(prefix):  # with other names, JAX does not reuse a compiled step
        rng, shapes = np.random.default_rng(1), {prefix + name: x for name, x in SHAPES.items()}
        harness = driver(make_zero_arrays(shapes), momentum=0.0, **FORCE_FALLBACK_OPTIONS)
        for step in range(9):
            harness.step(make_gaussian_arrays(rng, shapes, 0.02 * 0.8**step))
        return harness.report().rows

    with force_norm_growth():
        joint_rows = train("a_")
        with mock.patch.object(joint_gap_test, "run_gap_tests", return_value={}):
            separate_rows = train("b_")
    assert solver_spy.called
    assert any(row.plain_steps for row in joint_rows)
    for joint, separate in zip(joint_rows, separate_rows):
        assert joint.plain_steps == separate.plain_steps
        assert (joint.gap, joint.tau) == pytest.approx((separate.gap, separate.tau), rel=1e-4)
