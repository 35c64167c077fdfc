"""The examples in the public docstrings. Keras's and MLX's run with those adapters' tests."""

import pytest

from . import fake_cupy
from .docstring_examples import assert_docstring_examples_pass

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("adapter", ["numpy", "torch", "optax", "huggingface", "plot"])
def test_adapter_examples_pass(adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_docstring_examples_pass(f"mimuon.adapters.{adapter}")


def test_cupy_examples_pass():
    with fake_cupy.mock_cupy():
        assert_docstring_examples_pass("mimuon.adapters.cupy")


@pytest.mark.parametrize(
    ("module_name", "names"),
    [
        ("mimuon_core", None),
        ("mimuon_core.routing", ["Tensor", "route_model"]),
        ("mimuon_core.routing.overrides", ["Overrides"]),
    ],
)
def test_core_examples_pass(module_name, names):
    assert_docstring_examples_pass(module_name, names)
