"""Builds the report of an optimizer that updates in place. It adds no work to a step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mimuon_core import metrics
from mimuon_core.arrays import Array
from mimuon_core.backend import Backend, Tensors
from mimuon_core.checkpoint.schema import PER_PARAMETER_MATRIX_KEYS, STEP, ParameterState
from mimuon_core.options import Options
from mimuon_core.planning.plan import get_matrix_offsets
from mimuon_core.report import Report, TensorStats, make_report
from mimuon_core.routing.route import Route
from mimuon_core.state import MatrixState


class ParamRecord(NamedTuple):
    """One trained tensor."""

    route: Route
    options: Options
    param: Array  # or this rank's shard of it
    state: ParameterState | None


def build_report(
    get_backend: Callable[[Array], Backend], records: Sequence[ParamRecord], skipped_steps: int
) -> Report:
    """Return the report. Synchronizes."""
    # Similar tensors are read together, since every read synchronizes with the device.
    indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for index, (route, options, param, state) in enumerate(records):
        if state and STEP in state:
            indices_by_key[get_backend(param), id(options), param.dtype, route.algorithm].append(
                index
            )

    stats: dict[int, TensorStats] = {}
    for indices in indices_by_key.values():
        group = [records[index] for index in indices]
        backend = get_backend(group[0].param)
        with backend.use_device():
            read = _read_matrices if group[0].route.layout else _read_adamw
            stats.update(zip(indices, read(backend, group)))
    routes = [record.route for record in records]
    return make_report(np, routes, list(map(stats.get, range(len(records)))), skipped_steps)


def _concat_entries(backend: Backend, records: Sequence[ParamRecord], key: str) -> Array:
    """Concatenate the records' `state[key]`, with one entry per matrix or AdamW tensor.

    A value may have been moved off the device, or be a number that the user assigned.
    """
    xp, parts = backend.xp, []
    for record in records:
        value = xp.reshape(xp.asarray((record.state or {})[key], device=backend.device), (-1,))
        parts.append(xp.broadcast_to(value, (max(1, record.route.matrix_count),)))
    return xp.concat(parts)


def _read_adamw(backend: Backend, records: Sequence[ParamRecord]) -> list[TensorStats]:
    lr = float(records[0].options.to_adamw_options().lr)
    return [TensorStats(int(step), lr) for step in _concat_entries(backend, records, STEP).tolist()]


def _read_matrices(backend: Backend, records: Sequence[ParamRecord]) -> list[TensorStats]:
    routes, options = [record.route for record in records], records[0].options
    keys = PER_PARAMETER_MATRIX_KEYS.items()
    state = MatrixState(**{field: _concat_entries(backend, records, key) for field, key in keys})
    rms = backend.xp.concat([_compute_rms(backend, x, state.tau.dtype) for x in records])
    ratios = metrics.compute_metrics(backend, options, routes, state, rms).update_ratio.tolist()

    lists, rms, lr = state.map_fields(lambda x: x.tolist()), rms.tolist(), float(options.lr)
    return [
        TensorStats(max(lists.step[a:b]), lr, lists.slice_matrices(a, b), rms[a:b], ratios[a:b])
        for a, b in pairwise(get_matrix_offsets(routes))
    ]


def _compute_rms(backend: Backend, record: ParamRecord, dtype: Any) -> Array:
    """Return each matrix's RMS, or for a sharded tensor the local shard's.

    A single rank may request the report, so this must not run a collective.
    """
    xp, route, param = backend.xp, record.route, record.param
    if param.shape == route.shape:
        return metrics.compute_weight_rms(backend, route, param, dtype)
    rms = xp.full((route.matrix_count,), metrics.UNKNOWN, dtype=dtype, device=backend.device)
    if 0 not in param.shape:
        squares = backend.compute_gradient_stats(Tensors([param], [param], (), None), dtype)[1]
        rms[...] = xp.sqrt(squares / math.prod(param.shape))
    return rms
