"""The order of the CuPy backend's copies and events, checked on a fake CuPy."""

import gc
import importlib
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from .. import fake_cupy


@pytest.fixture
def cupy():
    with fake_cupy.mock_cupy() as fake:
        yield fake


def make_backend():
    return importlib.import_module("mimuon.backends.cupy").CuPyBackend(0)


def test_pinned_buffer_stays_alive_until_copy_completes(cupy):
    event, buffers, backend = SimpleNamespace(done=False), [], make_backend()
    cupy.cuda.get_current_stream().record = lambda: event
    cupy.asnumpy = lambda x, out, blocking: buffers.append(weakref.ref(out)) or out
    for event.done in (False, False, True):
        backend.copy_to_host_async(np.zeros(2))
        gc.collect()
        assert (buffers[0]() is None) == event.done


def test_cross_device_copy_runs_between_two_events(cupy):
    recorder = mock.MagicMock()
    cupy.cuda.get_current_stream, cupy.empty = lambda: recorder.stream, lambda *_: recorder.copy
    recorder.flag.device.__eq__ = lambda *_: False
    recorder.stream.record.return_value.done = False
    assert (backend := make_backend()).to_device(recorder.flag) is recorder.copy
    assert [name for name, *_ in recorder.mock_calls] == [
        *("flag.device.__enter__", "stream.record", "flag.device.__exit__"),
        *("stream.wait_event", "copy.data.copy_from_device_async", "stream.record"),
    ]
    assert backend._in_flight[0][1] is recorder.flag


def test_apply_selects_device_of_input_array(cupy):
    cupy.cuda.Device = mock.MagicMock()
    x = SimpleNamespace(device=SimpleNamespace(id=1))
    apply = importlib.import_module("mimuon.backends.cupy").apply
    assert (
        apply(lambda *_: cupy.cuda.Device.mock_calls[:], x, None)
        == mock.call(1).__enter__().call_list()
    )


def test_iteration_dtype_is_float32_on_rocm(cupy):
    cupy.cuda.runtime.is_hip = True
    assert make_backend().iteration_dtype == "float32"


def test_batched_solver_keeps_input_and_returns_nan_for_failed_matrix(cupy, monkeypatch):
    def xsyev_batched(
        handle, params, jobz, uplo, n, a_type, a, lda, w_type, w, compute_type, *buffers_info_count
    ):
        _, device_bytes, _, host_bytes, info, count = buffers_info_count
        assert (jobz, lda, device_bytes, host_bytes) == ("values", n, 24, 8)
        assert a_type == w_type == compute_type == "float64"
        matrices = fake_cupy.view_memory(a, "<f8", (count, n, n))
        fake_cupy.view_memory(w, "<f8", (count, n))[:] = np.linalg.eigvalsh(matrices)
        fake_cupy.view_memory(info, "<i4", (count,))[:] = [0, 0, 1]
        matrices[:] = 0  # as cuSOLVER destroys them

    bindings = mock.Mock(**{"cusolver.EigMode.NOVECTOR": "values"})
    bindings.cusolverDn.xsyev_batched_buffer_size.return_value = 24, 8
    bindings.cusolverDn.xsyev_batched = xsyev_batched
    cupy.cuda.runtime.CUDA_R_64F = "float64"
    vars(cupy.cuda.get_current_stream()).update(ptr=7, synchronize=lambda: None)
    monkeypatch.setenv("MIMUON_GPU_KERNELS", "1")
    x = np.random.default_rng(0).standard_normal((3, 40, 40))
    grams = (x @ x.mT).view(fake_cupy.FakeCupyArray)
    fakes = {"nvmath": mock.Mock(__spec__=mock.Mock()), "nvmath.bindings": bindings}
    with fake_cupy.patch_modules(fakes, ["mimuon.backends.cusolver"]):
        values, _ = make_backend().eigh(grams, compute_vectors=False)
    np.testing.assert_array_equal(values[:2], np.linalg.eigvalsh(grams[:2]))
    assert np.isnan(values[2]).all()
    bindings.cusolverDn.set_stream.assert_called_once_with(bindings.cusolverDn.create(), 7)
