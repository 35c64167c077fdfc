"""Runs buckets concurrently on a CPU, dividing torch's threads among worker threads.

An eigensolver gains little from a second core, and a multithreaded matmul has scheduling overhead.
Thread limits are set only for the worker threads, never for the process.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache
from typing import Any, TypeAlias

import torch

from mimuon_core.planning.cost import balance_load, estimate_step_flops, estimate_workspace_bytes

#: Each bucket's number of matrices, and their shape.
BucketSizes: TypeAlias = tuple[tuple[int, tuple[int, int]], ...]

_WORKSPACE_BYTES = 256 * 2**20  # total for all workers
_MIN_WORKER_FLOPS = (
    10**9
)  # flops per worker; for less, the GIL and idle OpenMP threads outweigh the gain
# Flops per min_dim²; a small matrix takes far longer than its flops suggest.
_SOLVER_OVERHEAD = 15_000
_MAX_IMBALANCE = 1.3  # roughly the speedup from worker threads


def map_buckets(
    function: Callable[[Any], Any], buckets: Sequence[Any], sizes: BucketSizes, may_solve: bool
) -> list[Any]:
    """Return `function` of each bucket. The results do not depend on which thread runs a bucket.

    Args:
        may_solve: Whether `function` may call an eigensolver.
    """
    thread_count = torch.get_num_threads()
    worker_count, order = _plan_workers(sizes, thread_count, may_solve)
    if worker_count == 1:
        return list(map(function, buckets))
    pool = _get_pool(os.getpid(), worker_count, thread_count // worker_count)
    try:
        pool.submit(lambda: None)
    except RuntimeError:  # the interpreter is shutting down, so the pool rejects new tasks
        return list(map(function, buckets))

    def run_bucket(bucket: Any) -> Any:
        with torch.no_grad():  # grad mode is thread-local
            return function(bucket)

    futures = {i: pool.submit(run_bucket, buckets[i]) for i in order}
    try:
        return [futures[i].result() for i in range(len(buckets))]
    finally:  # after an error or Ctrl-C, no worker may keep writing to the parameters
        running = [future for future in futures.values() if not future.cancel()]
        wait(running)


@lru_cache
def _plan_workers(sizes: BucketSizes, thread_count: int, may_solve: bool) -> tuple[int, list[int]]:
    """Return the number of worker threads, and the order in which to submit the buckets."""
    if len(sizes) < 2:
        return 1, []
    costs = [count * estimate_step_flops(shape) for count, shape in sizes]
    total_cost = sum(costs)
    if may_solve:
        total_cost += _SOLVER_OVERHEAD * sum(count * min(shape) ** 2 for count, shape in sizes)
    largest_workspace = max(count * estimate_workspace_bytes(shape) for count, shape in sizes)
    max_worker_count = min(
        thread_count,
        len(sizes),
        _WORKSPACE_BYTES // largest_workspace,
        total_cost // _MIN_WORKER_FLOPS,
    )

    for worker_count in range(max_worker_count, 1, -1):
        _, loads = balance_load(costs, worker_count)
        max_worker_cost = max(loads) / (thread_count // worker_count)
        if (
            max_worker_cost <= _MAX_IMBALANCE * sum(costs) / thread_count
            and _get_thread_limit_setters()
        ):
            return worker_count, sorted(range(len(sizes)), key=lambda i: -costs[i])
    return 1, []


@cache
def _get_thread_limit_setters() -> list[Callable[[int], object]]:
    """Return OpenMP's and MKL's per-thread limit setters, or [] unless torch links both."""
    library = ctypes.CDLL(torch._C.__file__)
    names = "omp_set_num_threads", "MKL_Set_Num_Threads_Local"
    if not all(hasattr(library, name) for name in names):
        return []
    return [getattr(library, name) for name in names]


@cache
def _get_pool(pid: int, worker_count: int, threads_per_worker: int) -> ThreadPoolExecutor:
    """Return a pool that lives as long as process `pid`, since oneDNN caches kernels per thread."""

    def limit_threads() -> None:
        torch.get_num_threads()  # torch initializes a thread's limits on its first call
        for setter in _get_thread_limit_setters():
            setter(threads_per_worker)

    return ThreadPoolExecutor(worker_count, "mimuon", limit_threads)
