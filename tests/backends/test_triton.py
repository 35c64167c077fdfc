"""The Triton kernels: on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.mock_backend import mock_torch_backend, set_gpu_kernels
from mimuon.backends.torch import fused, get_backend
from mimuon.backends.torch.kernels import eigenvalues, symmetric

from ..conformance.harness import assert_matches_reference
from ..conformance.test_rule import generate_gradient_steps
from ..drivers import TorchCudaInterpreted
from ..matrices import assert_close, make_orthonormal, make_zero_arrays

pytestmark = pytest.mark.slow

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
REPEAT_COUNT = 50 if HAS_GPU else 1  # a race makes runs differ; the interpreter has no races


def run_repeatedly(function, *arguments):
    """Assert that `REPEAT_COUNT` calls give identical results, and return the result in float64."""
    first, *others = (function(*arguments) for _ in range(REPEAT_COUNT))
    assert all(torch.equal(first, other) for other in others)
    return first.double().cpu().numpy()


@pytest.mark.parametrize(
    "shape", [(2, 1, 5), (3, 37, 50), (2, 141, 77), (1, 256, 64), (1, 520, 8)], ids=str
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_symmetric_matmul_matches_float64_result(shape, is_transposed):
    torch.manual_seed(0)
    a = torch.randn(shape, device=DEVICE).half()
    a = a.mT.contiguous().mT if is_transposed else a
    expected = (a.double() @ (-2 * a.double()).mT).cpu()
    result = run_repeatedly(symmetric.symmetric_matmul, a, -2 * a)
    assert_close(result, expected, 4 * torch.finfo(a.dtype).eps)


def test_symmetric_matmul_mirrors_lower_triangle():
    a, b = torch.randn(2, 2, 141, 9, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)
    result = run_repeatedly(symmetric.symmetric_matmul, a, b)
    np.testing.assert_array_equal(result, result.mT)
    assert_close(np.tril(result), (a.double() @ b.double().mT).tril().cpu(), 1e-3)


@pytest.mark.parametrize("dim_size", [5, 141])
def test_matrix_polynomial_matches_float64_result(dim_size):
    torch.manual_seed(0)
    x = torch.randn(2, dim_size, dim_size, device=DEVICE) / (2 * dim_size**0.5)
    gram = (x @ x.mT).half()
    upcast = gram.double().cpu()
    expected = (
        3.4445 * torch.eye(dim_size, dtype=torch.float64)
        - 4.775 * upcast
        + 2.0315 * upcast @ upcast
    )
    result = run_repeatedly(symmetric.evaluate_matrix_polynomial, gram, 3.4445, -4.775, 2.0315)
    assert_close(result, expected, 2 * torch.finfo(gram.dtype).eps)


SPECTRA = {
    "heavy tail": lambda n: np.logspace(0, -12, n),
    "clusters": lambda n: np.repeat([1, 0.5, 1e-3], n)[::3] + 1e-13 * np.arange(n),
    "rank 2": lambda n: np.array([1, 0.25, *[0] * n])[:n],
    "identity": np.ones,
    "zero": np.zeros,
}
DIMS_AND_BANDWIDTHS = [(1, 32), (2, 32), (21, 32), (34, 32), (45, 8), (70, 32)]


@pytest.mark.parametrize(
    ("dim_size", "bandwidth"), DIMS_AND_BANDWIDTHS + [(257, 32), (1000, 32), (1024, 32)] * HAS_GPU
)
def test_eigenvalues_match_known_spectra(dim_size, bandwidth):
    rng, grams, spectra = np.random.default_rng(dim_size), [], []
    for name, spectrum in SPECTRA.items():
        if (
            not HAS_GPU
            and dim_size > 21
            and name not in ("heavy tail", "clusters")[: 2 - (dim_size > 45)]
        ):
            continue  # the interpreter is slow
        values = np.sort(spectrum(dim_size) / max(1, spectrum(dim_size).sum()))
        q = np.eye(dim_size) if name == "identity" else make_orthonormal(rng, dim_size, dim_size)
        grams.append((q * values) @ q.T)
        spectra.append(values)
    result = run_repeatedly(
        eigenvalues.compute_eigenvalues, torch.tensor(np.stack(grams), device=DEVICE), bandwidth
    )
    np.testing.assert_allclose(result, spectra, rtol=0, atol=2e-15)


def test_band_reduction_preserves_eigenvalues_with_several_row_blocks(monkeypatch):
    from mimuon.backends.torch.kernels import band

    monkeypatch.setattr(band, "PANEL_ROWS", 16)
    x = np.random.default_rng(0).standard_normal((2, 50, 50)) / 50
    grams = x @ x.mT
    banded = np.tril(run_repeatedly(band.reduce_to_band, torch.tensor(grams, device=DEVICE), 8))
    assert not np.tril(banded, -9).any()
    np.testing.assert_allclose(
        np.linalg.eigvalsh(banded), np.linalg.eigvalsh(grams), rtol=0, atol=1e-15
    )


@pytest.mark.may_skip
def test_step_in_float16_matches_reference():
    if HAS_GPU:
        pytest.skip("the torch-cuda-kernels driver runs the whole suite with the Triton kernels")
    shapes = {"tall": (600, 256), "square": (12, 12)}  # the first takes three Gram steps
    steps = generate_gradient_steps(np.random.default_rng(0), 1, shapes)
    with TorchCudaInterpreted.activate():
        harness = TorchCudaInterpreted(make_zero_arrays(shapes), ns_dtype="float16")
        assert assert_matches_reference(harness, steps, 0.02) == {"orthogonalized": 2}


@pytest.mark.parametrize(
    ("version", "matrix_count", "is_capturing", "expected_call_count"),
    [
        ("2.11.0", 16, False, 1),
        ("2.11.0", 15, False, 0),
        ("2.12.0", 16, False, 0),
        ("2.12.0", 1, True, 1),
    ],
)
def test_triton_eigensolver_runs_only_without_batched_solver_or_in_capture(
    monkeypatch, version, matrix_count, is_capturing, expected_call_count
):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(fused, "compute_eigenvalues", solver := mock.Mock())
    with mock_torch_backend("fused") as backend:
        backend.is_capturing = is_capturing
        backend.eigh(torch.zeros(matrix_count, 4, 4, dtype=torch.float64), compute_vectors=False)
    assert solver.call_count == expected_call_count


@pytest.mark.parametrize(
    ("is_enabled", "major", "error", "expected"),
    [
        (True, 9, None, "FusedCudaBackend"),
        (False, 9, None, "CudaBackend"),
        (True, 7, None, "CudaBackend"),
        (True, 9, RuntimeError("Failed to find C compiler"), "CudaBackend"),
    ],
)
def test_fused_backend_needs_request_and_working_triton(
    is_enabled, major, error, expected, recwarn
):
    driver = mock.Mock(**{"active.get_current_target.side_effect": error})
    with (
        set_gpu_kernels(is_enabled),
        mock.patch.object(
            torch.cuda, "get_device_properties", return_value=SimpleNamespace(major=major)
        ),
        mock.patch("triton.runtime.driver", driver),
    ):
        assert type(get_backend(torch.device("cuda:0"))).__name__ == expected
    assert any("C compiler" in str(warning.message) for warning in recwarn) == bool(error)


def test_every_kernel_compiles_with_real_launch_arguments(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.compile_kernels"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
