"""Rough costs, for splitting work into buckets and sharing it among cores or ranks."""

from __future__ import annotations

import heapq
from collections.abc import Sequence


def estimate_step_flops(shape: tuple[int, int]) -> int:
    """Return the flops of a step with a gap test on one matrix."""
    min_dim, max_dim = sorted(shape)
    return min_dim * max_dim * (7 * min_dim + 400) + 35 * min_dim**3


def estimate_workspace_bytes(shape: tuple[int, int]) -> int:
    """Return the bytes of temporaries for a step with a gap test on one float32 matrix."""
    min_dim, max_dim = sorted(shape)
    return 24 * min_dim * max_dim + 40 * min_dim**2


def count_matrices_per_bucket(shape: tuple[int, int], bucket_bytes: int) -> int:
    """Return how many matrices of this shape fit the workspace, which is at least one."""
    return max(1, bucket_bytes // estimate_workspace_bytes(shape))


def balance_load(
    costs: Sequence[int], worker_count: int, allowed: Sequence[Sequence[int]] | None = None
) -> tuple[list[int], list[int]]:
    """Return each job's worker and each worker's load.

    Each job goes to its least loaded allowed worker. Jobs with fewer allowed workers are assigned
    first, and among those the most expensive.
    """
    allowed = allowed or [range(worker_count)] * len(costs)
    owners = [0] * len(costs)
    loads = [0] * worker_count
    order = sorted(range(len(costs)), key=lambda job: (len(allowed[job]), -costs[job]))
    unconstrained_jobs = [job for job in order if len(allowed[job]) == worker_count]
    for job in order[: len(order) - len(unconstrained_jobs)]:
        owners[job] = min(allowed[job], key=loads.__getitem__)
        loads[owners[job]] += costs[job]

    # A sorted list is a valid heap.
    load_heap = sorted((load, worker) for worker, load in enumerate(loads))
    for job in unconstrained_jobs:
        _, worker = load_heap[0]
        owners[job] = worker
        loads[worker] += costs[job]
        heapq.heapreplace(load_heap, (loads[worker], worker))
    return owners, loads
