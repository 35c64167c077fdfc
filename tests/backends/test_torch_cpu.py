"""The torch CPU backend: worker threads, blocked matmuls, oneDNN and memory lifetime."""

import multiprocessing.pool
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from mimuon.adapters import executor
from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch import get_backend, thread_pool
from mimuon_core import bucket_update

from ..conformance.harness import assert_matches_reference
from ..conformance.test_rule import generate_gradient_steps
from ..drivers import Torch
from ..matrices import make_zero_arrays

SHAPES = {"a": (420, 900), "b": (900, 420), "c": (450, 450), "d": (440, 460)}


@pytest.fixture
def two_workers(monkeypatch):
    if not thread_pool._get_thread_limit_setters():
        pytest.skip("this build of torch has no per-thread OpenMP and MKL limits")
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    monkeypatch.setattr(thread_pool, "_MIN_WORKER_FLOPS", 1)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.mark.may_skip
def test_worker_threads_match_reference_deterministically_and_keep_thread_count(two_workers):
    thread_settings, original = set(), bucket_update.compute_stack_update

    def record_thread(*arguments, **keywords):
        thread_settings.add((threading.current_thread().name[:6], torch.get_num_threads()))
        return original(*arguments, **keywords)

    harnesses = [Torch(make_zero_arrays(SHAPES), check_every=2) for _ in range(2)]
    with mock.patch.object(bucket_update, "compute_stack_update", record_thread):
        for harness in harnesses:
            assert_matches_reference(
                harness, generate_gradient_steps(np.random.default_rng(0), 2, SHAPES)
            )
    np.testing.assert_equal(harnesses[0].get_params(), harnesses[1].get_params())
    assert thread_settings == {("mimuon", 1)}
    with multiprocessing.pool.ThreadPool(1) as pool:
        assert torch.get_num_threads() == pool.apply(torch.get_num_threads) == 2


@pytest.mark.may_skip
def test_worker_thread_error_propagates_to_caller(two_workers):
    with (
        mock.patch.object(bucket_update, "compute_stack_update", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        Torch(make_zero_arrays(SHAPES)).step(make_zero_arrays(SHAPES))


@pytest.mark.may_skip
def test_no_worker_thread_is_running_after_interrupt(two_workers):
    start_barrier, running = threading.Barrier(2, timeout=30), set()

    def interrupt_or_sleep(index):
        running.add(index)
        start_barrier.wait()
        time.sleep(0.3 * index)
        running.remove(index)
        if index == 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        thread_pool.map_buckets(interrupt_or_sleep, [0, 1], ((1, (400, 400)),) * 2, may_solve=False)
    assert not running


@pytest.mark.may_skip
@pytest.mark.parametrize(("is_shared", "expected_thread"), [(False, "mimuon"), (True, "MainTh")])
def test_overlapping_params_disable_worker_threads(two_workers, is_shared, expected_thread):
    memory = torch.zeros(420, 900)
    params = [torch.nn.Parameter(x) for x in (memory, (memory if is_shared else 1 * memory).T)]
    for param in params:
        param.grad = torch.ones_like(param)
    thread_names, original = set(), bucket_update.compute_stack_update

    def record_thread(*arguments):
        thread_names.add(threading.current_thread().name[:6])
        return original(*arguments)

    with mock.patch.object(bucket_update, "compute_stack_update", record_thread):
        MiMuon(params, lr=0.02).step()
    assert thread_names == {expected_thread}


def test_bucket_results_are_freed_before_next_bucket():
    """A surviving array would fragment the heap, so peak memory would grow with the layer count."""
    references, alive_counts, original = [], [], bucket_update.compute_stack_update

    def count_live_arrays(*arguments):
        alive_counts.append(sum(reference() is not None for reference in references))
        update, stats = original(*arguments)
        references.extend(map(weakref.ref, [stats.norm, *(stats.gap_test or ())]))
        return update, stats

    shapes = {str(dim_size): (dim_size, 20) for dim_size in (5, 6, 7)}
    with mock.patch.object(bucket_update, "compute_stack_update", count_live_arrays):
        steps = generate_gradient_steps(np.random.default_rng(0), 2, shapes)
        assert_matches_reference(Torch(make_zero_arrays(shapes), check_every=2), steps)
    assert references
    assert alive_counts == [0] * 6


@pytest.mark.parametrize("has_onednn", [False, True])
@pytest.mark.may_skip
def test_mkl_and_onednn_matmuls_match_reference(has_onednn):
    if has_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    with mock.patch.object(get_backend(torch.device("cpu")), "_has_onednn", has_onednn):
        steps = generate_gradient_steps(np.random.default_rng(1), 2, SHAPES)
        assert assert_matches_reference(Torch(make_zero_arrays(SHAPES), check_every=2), steps) == {
            "orthogonalized": 8
        }


@pytest.mark.parametrize("dim_size", [192, 250])
def test_narrow_block_columns_match_full_matmul(dim_size):
    backend, x = get_backend(torch.device("cpu")), torch.randn(2, 300, dim_size).mT
    with (
        mock.patch.multiple(backend, _has_onednn=False, _is_amd=True),
        mock.patch("torch.get_num_threads", return_value=1),
    ):
        assert backend.get_symmetric_cost(dim_size) < 0.75
        gram = backend.symmetric_matmul(x, x) / 300
        polynomial = backend.evaluate_matrix_polynomial(gram, 1.0, 2.0, 3.0)
    torch.testing.assert_close(gram, x @ x.mT / 300)
    torch.testing.assert_close(polynomial, torch.eye(dim_size) + 2 * gram + 3 * gram @ gram)


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_matmuls_match_reference(is_native):
    with mock.patch.object(get_backend(torch.device("cpu")), "_has_bfloat16", is_native):
        steps = generate_gradient_steps(np.random.default_rng(2), 1, SHAPES, "flat")
        harness = Torch(make_zero_arrays(SHAPES), tau=0, ns_dtype="bfloat16")
        assert assert_matches_reference(harness, steps, tolerance=0.1) == {"orthogonalized": 4}


@pytest.mark.parametrize("matrix_count", [1, 2])
def test_bfloat16_blocks_are_rounded_once(matrix_count):
    backend, dim_size = get_backend(torch.device("cpu")), 780
    x = (torch.randn(matrix_count, 16, dim_size) / 8).bfloat16().mT
    with mock.patch.object(backend, "_has_bfloat16", True):
        assert backend._get_block_width(dim_size, x.dtype) < dim_size
        gram = backend.symmetric_matmul(x, x)
        polynomial = backend.evaluate_matrix_polynomial(gram, 0.0, 2.0, -0.25)
    x, a = x.double(), gram.double()
    for actual, expected in [(gram, x @ x.mT), (polynomial, 2 * a - a @ a / 4)]:
        torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=1e-5)


def test_params_with_intermittent_grads_reuse_plan_and_match_separate_optimizers():
    """The shapes are padded into one bucket, whose largest matrix sometimes has no gradient."""
    shapes = [(4, 9), (7, 4), (4, 5), (4, 5), (6, 6)]
    options = {"lr": 0.02, "weight_decay": 0.1, "tau": 1e-9, "check_every": 2}
    params, separate_params = ([torch.nn.Parameter(torch.ones(s)) for s in shapes] for _ in "ab")
    optimizer, separate_optimizers = (
        MiMuon(params, **options),
        [MiMuon([x], **options) for x in separate_params],
    )
    generator, plan_count = torch.Generator().manual_seed(0), 0
    for missing_mask in range(7):  # a bit mask of the missing gradients
        for i, shape in enumerate(shapes):
            grad = torch.randn(shape, generator=generator)
            params[i].grad = separate_params[i].grad = None if missing_mask & 1 << i % 3 else grad
            separate_optimizers[i].step()
        with mock.patch.object(executor, "make_buckets", wraps=executor.make_buckets) as spy:
            optimizer.step()
        plan_count += spy.call_count
    torch.testing.assert_close(params, separate_params)
    assert plan_count == 1


def test_state_has_no_inference_tensors_after_step():
    """A user could not modify an inference tensor in place."""
    params = [torch.nn.Parameter(torch.ones(shape)) for shape in [(4, 6), (6,)]]
    optimizer = MiMuon(params, lr=0.02, normuon=True)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    tensors = [x for state in optimizer.state.values() for x in state.values()]
    assert tensors
    assert not any(x.is_inference() for x in tensors)


def test_consecutive_skips_are_counted_with_grad_subclass_and_reallocated_state():
    class TensorSubclass(torch.Tensor):
        pass

    param = torch.nn.Parameter(torch.zeros(4, 6))
    param.grad = torch.full((4, 6), torch.nan).as_subclass(TensorSubclass)
    optimizer = MiMuon([param], lr=0.02)

    def run_steps_with_reallocated_state():
        for _ in range(100):
            optimizer.step()
            optimizer.state[param]["momentum"] = optimizer.state[param]["momentum"].clone()

    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="100 steps in a row"):
        run_steps_with_reallocated_state()
