"""The optimizer step, shared by every framework, device and rank. `run_step` is the entry point.

It is given a plan, which is static; a backend, which has the kernels; and a communicator, which is
the identity in one process. functional.py calls it for the frameworks whose arrays are immutable,
and the adapters' executor for those that update parameters in place.

Reading a flag from an accelerator would synchronize. So there a skipped step runs as usual, and
the flag `found_inf` masks every write. Its intermediate values may be NaN.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple

from . import auto_tau, gap_test, joint_gap_test, rule
from .arrays import Array, Arrays, Scalar, Scalars, map_scalars
from .auto_tau import ProbeResult
from .backend import Backend, Tensors
from .bucket_update import StatsTable, compute_bucket_updates, join_stats
from .gap_test import GapTestResult, MatrixStats, StepControls, StepVariant
from .options import Options
from .planning.buckets import group_buckets_for_solver
from .planning.plan import Plan, make_adamw_plan
from .planning.views import BucketGroup, Regions
from .probe import run_probe
from .state import HostState, MatrixState, Moments, select_state


class TensorGroup(NamedTuple):
    """The inputs of a step for one tensor group, of which at least one tensor has a gradient."""

    plan: Plan
    tensors: Tensors
    options: Options | list[Options]  # for all tensors, or for each; equal ones are one object
    grad_fractions: Array  # per tensor; see probe.py
    state: MatrixState | None = None  # None for AdamW
    host_state: HostState | None = None  # None if Python cannot read `state`
    variance: Array | None = None  # NorMuon's, of shape (matrix_count, width)


class GroupResult(NamedTuple):
    """The outputs of a step for one tensor group."""

    #: By tensor index, what to add to the parameter, and its moments. Empty if written in place.
    outputs: dict[int, tuple[Array, Moments]]
    grad_fractions: Array
    state: MatrixState | None = None
    variance: Array | None = None
    solver_failures: Array | None = None  # a flag per matrix; None if no solver can have run


class StepResult(NamedTuple):
    """The outputs of a step for the whole model."""

    found_inf: Array  # a scalar flag on the primary device: whether the step was skipped
    #: For each group, flags of the gradients that caused that: one per matrix, or for AdamW one
    #: per entry of `plan.checked_indices`.
    overflows: list[Array]
    groups: list[GroupResult] | None  # None if the step is known to be skipped


def run_step(
    groups: Sequence[TensorGroup],
    communicator: Communicator,
    *,
    update_on_failure: float,
    param_reads: Array | None = None,
) -> StepResult:
    """Step every tensor that has a gradient. If any gradient would overflow, change nothing.

    Args:
        update_on_failure: The value of every entry of an update whose eigensolver failed.
        param_reads: Values, all at least −2³⁰, that a compiler should compute before any delta.
    """
    primary = get_primary_backend(groups)
    abs_maxes, overflows = [], []
    for group in groups:
        with group.plan.backend.use_device():
            abs_maxes.append(communicator.compute_abs_max(group.plan, group.tensors))
            overflows.append(would_overflow(abs_maxes[-1], is_adamw=group.state is None))
    with primary.use_device():
        found_inf = communicator.reduce_found_inf(reduce_any(primary, groups, overflows))
        if primary.is_statically_true(found_inf):
            return StepResult(found_inf, overflows, None)
        flag = None if primary.is_statically_true(~found_inf) else found_inf

    probe, all_fractions = run_probe(primary, groups, communicator, flag)
    if flag is not None and param_reads is not None:
        for x in [param_reads] if probe is None else [param_reads, probe.increment]:
            flag = _add_data_dependency(primary, flag, x)

    results = []
    for group, abs_max, fractions in zip(groups, abs_maxes, all_fractions):
        backend = group.plan.backend
        with backend.use_device():
            local_flag = None if flag is None else backend.to_device(flag)
            if group.state is None:
                results.append(GroupResult(_step_adamw(group, local_flag), fractions))
            else:
                arguments = communicator, abs_max != 0, probe, local_flag, update_on_failure
                results.append(_step_matrices(group, *arguments)._replace(grad_fractions=fractions))
    return StepResult(found_inf, overflows, results)


def _step_matrices(
    group: TensorGroup,
    communicator: Communicator,
    is_grad_nonzero: Array,
    probe: ProbeResult | None,
    found_inf: Array | None,
    update_on_failure: float,
) -> GroupResult:
    plan, old_state, options = group.plan, group.state, group.plan.options
    assert old_state is not None
    assert options is not None
    backend, xp = plan.backend, plan.backend.xp
    has_params = group.tensors.params is not None
    state = old_state
    if options.is_auto and not has_params:
        state = auto_tau.mark_missing_params(backend, state)

    indices = plan.stepped_matrix_indices
    variant = gap_test.select_step_variant(options, group.host_state, indices, can_probe=has_params)
    controls = gap_test.compute_step_controls(
        backend, options, state, variant, is_grad_nonzero, plan.scales
    )
    decay = map_scalars(group.options, _compute_decay)
    stages = Stages(
        group=group,
        options=options,
        controls=controls,
        decay=auto_tau.suspend_decay(plan, state, group.host_state, decay),
        beta=map_scalars(group.options, attrgetter("momentum")),
        lr=map_scalars(group.options, attrgetter("lr")),
        may_solve=variant is StepVariant.TEST and options.needs_solver,
        found_inf=found_inf,
        update_on_failure=update_on_failure,
    )
    stats, outputs = communicator.run_stages(plan, stages)

    state = gap_test.update_matrix_state(backend, options, state, controls, stats)
    if options.is_auto and probe is not None:
        probe = ProbeResult(*map(backend.to_device, probe))
        probed = auto_tau.apply_probe_result(backend, options, state, probe, is_grad_nonzero, decay)
        state = select_state(backend, auto_tau.is_probe_step(probe.step), probed, state)

    failures = None if stats.gap_test is None else xp.isnan(stats.gap_test.gap)
    is_stepped = plan.has_grad
    if found_inf is not None:
        is_stepped = ~found_inf if is_stepped is None else is_stepped & ~found_inf
    if is_stepped is not None:
        state = select_state(backend, is_stepped, state, old_state)
        failures = None if failures is None else failures & is_stepped

    variance = group.variance
    if variance is not None:  # only an orthogonalized step updates it
        is_orthogonalized = state.orthogonalized_count > old_state.orthogonalized_count
        variance = xp.where(
            is_orthogonalized[:, None], backend.cast(stats.variance, variance.dtype), variance
        )
    return GroupResult(outputs, group.grad_fractions, state, variance, failures)


@dataclass(slots=True)
class Stages:
    """The three stages of a bucket group. A communicator may move data between them."""

    group: TensorGroup
    options: Options
    controls: StepControls
    beta: Scalars
    lr: Scalars
    decay: Scalars
    may_solve: bool
    found_inf: Array | None
    update_on_failure: float

    def update_momenta(self, regions: Regions) -> tuple[Arrays, Arrays | None]:
        """Stage 1: M ← β·M + (1 − β)·g. Returns what `Backend.update_momentum` does."""
        return self.group.plan.backend.update_momentum(
            self.group.tensors, regions, self.beta, self.options, self.found_inf
        )

    def run_joint_gap_tests(
        self, bucket_groups: Sequence[BucketGroup], all_directions: Sequence[Arrays]
    ) -> dict[int, GapTestResult]:
        """Test the buckets that can share a solver call. The key is a bucket's first matrix."""
        if not (self.may_solve and self.group.plan.backend.solver_bytes):
            return {}
        arguments = self.group.plan, self.group.host_state, self.controls
        return joint_gap_test.run_gap_tests(*arguments, bucket_groups, all_directions)

    def compute_updates(
        self, bucket_group: BucketGroup, directions: Arrays, joint_tests: dict[int, GapTestResult]
    ) -> tuple[Arrays, list[MatrixStats]]:
        """Stage 2: the gap test and its branch. Returns U per direction, and stats per bucket."""
        group, backend = self.group, self.group.plan.backend
        all_updates, all_stats = [], []
        split_directions = bucket_group.split_directions(backend.xp, directions)
        for bucket, arrays in zip(bucket_group.buckets, split_directions):
            may_run_gap_test = (
                self.controls.is_gap_test_due is not None
                and gap_test.is_gap_test_possible(
                    self.options, group.host_state, bucket.matrix_indices
                )
            )
            updates, stats = compute_bucket_updates(
                backend,
                self.options,
                bucket,
                arrays,
                self.controls,
                group.variance,
                joint_tests.get(bucket.matrix_indices[0]),
                may_run_gap_test=may_run_gap_test,
                update_on_failure=self.update_on_failure,
            )
            all_updates.append(updates)
            all_stats.append(stats)
        return bucket_group.merge_updates(backend.xp, all_updates), all_stats

    def update_params(
        self, regions: Regions, updates: Arrays
    ) -> list[tuple[Array, Array | None]] | None:
        """Stage 3: W ← W − lr·λ·W − lr·U. Returns what `Backend.update_params` does."""
        return self.group.plan.backend.update_params(
            self.group.tensors, regions, updates, self.lr, self.decay, self.options, self.found_inf
        )


class Communicator:
    """Runs the stages, and reduces values over ranks.

    In one process nothing moves, and each reduction is the identity. A subclass serves the plans
    that have a `sharding`.
    """

    def compute_abs_max(self, plan: Plan, tensors: Tensors) -> Array:
        """Return `Backend.compute_abs_max`, in the layout of `StepResult.overflows`."""
        backend, xp = plan.backend, plan.backend.xp
        if not (plan.checked_indices or plan.checked_views):
            return xp.zeros((0,), dtype=plan.dtype, device=backend.device)
        abs_max = backend.compute_abs_max(plan, tensors)
        if plan.check_order is not None:
            abs_max = backend.take(abs_max, plan.check_order)
        return abs_max if plan.has_grad is None else xp.where(plan.has_grad, abs_max, 0.0)

    def reduce_found_inf(self, found_inf: Array) -> Array:
        """Return whether any rank, on any stage of a pipeline, must skip this step."""
        return found_inf

    def reduce_any(self, flags: Array) -> Array:
        """Return whether each flag is set on any rank that shares a tensor with this one."""
        return flags

    def sum_shards(self, plan: Plan, x: Array) -> Array:
        """Return the sum of `x` over the shards of the plan's tensors."""
        return x

    def run_stages(
        self, plan: Plan, stages: Stages
    ) -> tuple[MatrixStats, dict[int, tuple[Array, Moments]]]:
        """Take every bucket group through the stages. Returns all stats, and any new arrays."""
        backend, groups, table = plan.backend, plan.bucket_groups, None
        if backend.on_host and len(groups) > 1:
            # Even a small array that outlives its bucket keeps the allocator from reusing that
            # bucket's memory, so peak memory would grow with the number of layers.
            table = StatsTable(plan, stages.controls, stages.group.variance)

        def finish_group(
            group: BucketGroup, directions: Arrays, momenta: Arrays | None, joint_tests: Any
        ) -> tuple[list[MatrixStats], Arrays, Arrays]:
            updates, stats = stages.compute_updates(group, directions, joint_tests)
            deltas = stages.update_params(group.regions, updates)
            if table:
                table.write(group.buckets, stats)
            return [] if table else stats, momenta or (), deltas or ()

        def run_groups(part: Sequence[BucketGroup]) -> list[Any]:
            updated = [stages.update_momenta(group.regions) for group in part]
            joint_tests = stages.run_joint_gap_tests(part, [x for x, _ in updated])
            return [finish_group(group, *x, joint_tests) for group, x in zip(part, updated)]

        if stages.may_solve and backend.solver_bytes and len(groups) > 1:
            by_index: dict[int, Any] = {}
            buckets = [group.buckets[0] for group in groups]
            for part in group_buckets_for_solver(backend, stages.options, buckets):
                by_index.update(zip(part, run_groups([groups[index] for index in part])))
            results = [by_index[index] for index in range(len(groups))]
        elif stages.group.tensors.may_overlap:  # concurrent writes would race
            results = [run_groups([group])[0] for group in groups]
        else:
            results = backend.map_bucket_groups(
                lambda group: run_groups([group])[0], groups, may_solve=stages.may_solve
            )
        outputs = {
            index: (delta, Moments(momentum, None, compensation))
            for group, (_, momenta, deltas) in zip(groups, results)
            for index, momentum, (delta, compensation) in zip(
                group.regions.indices, momenta, deltas
            )
        }
        stats = [stats for group_stats, _, _ in results for stats in group_stats]
        return table.read() if table else join_stats(backend, stats, plan.bucket_order), outputs


def _step_adamw(group: TensorGroup, found_inf: Array | None) -> dict[int, tuple[Array, Moments]]:
    all_indices, outputs = group.plan.regions.indices, {}
    if isinstance(group.options, list):
        by_id = {id(options): options for options in group.options}
        indices_by_id = defaultdict(list)
        for index in all_indices:
            indices_by_id[id(group.options[index])].append(index)
        parts: list[Any] = [(by_id[key], indices) for key, indices in indices_by_id.items()]
    else:
        parts = [(group.options, all_indices)]
    for options, indices in parts:
        results = group.plan.backend.update_adamw(
            group.tensors, Regions(indices), options.to_adamw_options(), found_inf
        )
        for index, (delta, compensation, *moments) in zip(indices, results or ()):
            outputs[index] = delta, Moments(moments[0], moments[1], compensation)
    return outputs


def _add_data_dependency(backend: Backend, flag: Array, x: Array) -> Array:
    """Return `flag` unchanged, so that a compiler computes `x` first. Requires x ≥ −2³⁰.

    Unless the deltas wait for every read of the parameters, XLA must copy those. It drops an
    optimization barrier before it decides that.
    """
    return flag | backend.xp.any(x < -(2**30))


def _compute_decay(options: Options) -> Scalar:
    return rule.compute_decay(options.lr, options.weight_decay)


def compute_tensor_abs_max(backend: Backend, grad: Array, dtype: Any) -> Array:
    """Return `Backend.compute_abs_max` of one gradient that is not empty, in the shape (1,)."""
    plan = make_adamw_plan(backend, dtype, [grad])
    return backend.compute_abs_max(plan, Tensors(None, [grad], (), None))


def would_overflow(abs_max: Array, *, is_adamw: bool) -> Array:
    """Return whether gradients of these largest magnitudes would leave a moment not finite."""
    largest_term = abs_max * abs_max if is_adamw else abs_max + abs_max  # g², or g − M
    return ~(largest_term < math.inf)  # NaN is not less either


def get_primary_backend(groups: Sequence[TensorGroup]) -> Backend:
    """Return the backend that combines the groups' flags: the host's, if any tensor is on it."""
    backends = [group.plan.backend for group in groups]
    return next((backend for backend in backends if backend.on_host), backends[0])


def reduce_any(
    primary: Backend, groups: Sequence[TensorGroup], flags: Sequence[Array | None]
) -> Array | None:
    """Return whether any flag of any group is set, on the primary device. None if none is given."""
    scalars = []
    for group, x in zip(groups, flags):
        if x is not None:
            with group.plan.backend.use_device():
                scalars.append(group.plan.backend.xp.any(x))
    return reduce(or_, map(primary.to_device, scalars)) if scalars else None
