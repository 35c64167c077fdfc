"""The communicator for torch.distributed, with the consistency checks that precede each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mimuon_core.backend import Tensors
from mimuon_core.checkpoint.schema import MOMENTUM, ParameterState
from mimuon_core.gap_test import MatrixStats
from mimuon_core.options import Options
from mimuon_core.planning.plan import Plan
from mimuon_core.routing.route import Route
from mimuon_core.step import Communicator, Stages

from .. import get_backend
from .checksums import compute_checksums
from .collectives import Collectives
from .gradient_check import HAS_GRAD, NEEDS_REDISTRIBUTION, NO_GRAD, GradientCheck, GradientStatus
from .plan_check import MISMATCH_HINT, Description, PlanCheck, Status, describe_parameter
from .rank_mesh import RankMesh
from .sharded_group import ShardedGroup
from .sharding import is_sharded, to_local


class ConsistencyResult(NamedTuple):
    """The result of `DistributedCommunicator.check_consistency`.

    Attributes:
        has_diverged: Whether the replicas' gradients differ, as under local SGD or `no_sync`. Their
            momenta then differ too, so each replica computes all later updates independently.
        is_idle: Whether the step only creates the optimizer state, on all ranks of all pipeline
            stages.
    """

    has_diverged: bool
    is_idle: bool


class DistributedCommunicator(Communicator):
    """The communicator for sharded parameters, or for an optimizer with a process group.

    Args:
        replica_group: The process group over which the non-DTensor parameters are replicated.
        ignored_params: Parameters that are not replicated, such as those that DDP ignores.
        pipeline_group: The process group that connects the stages of a pipeline.
    """

    def __init__(
        self,
        replica_group: Any = None,
        ignored_params: Collection[Tensor] = (),
        pipeline_group: Any = None,
    ) -> None:
        self._replica_group = replica_group
        self._ignored_params = set(ignored_params)
        #: Collectives over the pipeline stages, or None without pipeline parallelism.
        self.pipeline_collectives = (
            None if pipeline_group is None else Collectives.from_group(pipeline_group)
        )
        self._backend_configs: dict[Any, str] = {}  # by process group, like "cpu:gloo,cuda:nccl"
        self._collectives_by_mesh: dict[Any, Collectives] = {}
        self._rank_meshes: dict[Any, RankMesh] = {}
        # A check is kept when its parameters are removed, since other ranks may still run it.
        self._plan_checks: dict[Collectives, PlanCheck] = {}

        # These are valid until the parameters change.
        self._descriptions: list[Description] = []
        self._param_indices: dict[Collectives, list[int]] = {}
        self._gradient_checks: dict[Collectives, GradientCheck] = {}
        # By parameter index: the last gradient placements that needed redistribution.
        self._grad_placements: dict[int, Any] = {}
        self._device = torch.device("cpu")

    def get_replica_group(self, param: Tensor) -> Any:
        """Return the process group that divides the work for a non-DTensor `param`, or None."""
        is_replicated = self._replica_group is not None and param not in self._ignored_params
        return (
            self._replica_group
            if is_replicated and self._supports_p2p(self._replica_group, param)
            else None
        )

    def get_collectives(self, param: Any) -> Collectives | None:
        """Return the collectives of the ranks that share `param`, or None if it is local."""
        if not is_sharded(param):
            group = self.get_replica_group(param)
            return None if group is None else Collectives.from_group(group)
        mesh = param.device_mesh
        if mesh not in self._collectives_by_mesh:
            self._collectives_by_mesh[mesh] = Collectives.from_mesh(mesh)
        return self._collectives_by_mesh[mesh]

    def get_rank_mesh(self, param: Any) -> RankMesh | None:
        """Return the mesh of the ranks that share `param`, or None if it is local."""
        collectives = self.get_collectives(param)
        if collectives is None:
            return None
        if not is_sharded(param):
            if None not in self._rank_meshes:
                ranks = dist.get_process_group_ranks(collectives.group)
                self._rank_meshes[None] = RankMesh(collectives, ranks, {0: collectives.group})
            return self._rank_meshes[None]
        mesh = param.device_mesh
        axes = tuple(
            axis for axis, placement in enumerate(param.placements) if placement.is_replicate()
        )
        if (mesh, axes) not in self._rank_meshes:
            groups = {axis: mesh.get_group(axis) for axis in axes}
            self._rank_meshes[mesh, axes] = RankMesh(collectives, mesh.mesh.tolist(), groups)
        return self._rank_meshes[mesh, axes]

    def _supports_p2p(self, group: Any, param: Tensor) -> bool:
        """Return whether `group` supports point-to-point operations on the device of `param`.

        On a GPU, gloo supports all-reduce but not send and receive.
        """
        if param.is_cpu:
            return True
        if group not in self._backend_configs:
            self._backend_configs[group] = dist.get_backend_config(group)
        return f"{param.device.type}:gloo" not in self._backend_configs[group]

    def shard_plan(
        self, plan: Plan, rank_mesh: RankMesh, routes: Sequence[Route], params: Sequence[Tensor]
    ) -> Plan:
        """Return the plan of a tensor group that the ranks of `rank_mesh` share."""
        return plan._replace(sharding=ShardedGroup(plan, rank_mesh, routes, params))

    def compute_abs_max(self, plan: Plan, tensors: Tensors) -> Tensor:
        if plan.sharding and plan.options:
            return plan.sharding.compute_abs_max(tensors.grads)
        return super().compute_abs_max(plan, tensors)

    def sum_shards(self, plan: Plan, x: Tensor) -> Tensor:
        return plan.sharding.sum_shards(x) if plan.sharding else x

    def run_stages(self, plan: Plan, stages: Stages) -> tuple[MatrixStats, dict[int, Any]]:
        if plan.sharding:
            return plan.sharding.run_stages(stages), {}
        return super().run_stages(plan, stages)

    def _check_plans(self, *, is_idle: bool, is_stale: bool) -> bool:
        """Check that the ranks will issue the same collectives.

        On an accelerator, it synchronizes only if `is_idle` or `is_stale` is true.

        Args:
            is_idle: Whether this rank's step only creates the optimizer state.
            is_stale: Whether this rank's parameters, options or states have changed.

        Returns:
            Whether all ranks are idle, on all pipeline stages.

        Raises:
            ValueError: If ranks that share parameters differ in their routes or options.
        """
        checks = self._plan_checks.values()
        will_read = is_idle or is_stale or get_backend(self._device).on_host
        local_status = Status.IDLE if is_idle else Status.ACTIVE
        status = torch.full((1,), local_status, dtype=torch.int32, device=self._device)
        for check in checks:
            status = check.reduce_status(status, will_read=will_read)
        if self.pipeline_collectives:
            status = self.pipeline_collectives.reduce_max(status.to(self._device))
        if not will_read:
            return False
        max_status = status.item()
        if max_status == Status.MISMATCH:
            differences = list(filter(None, [check.describe_mismatch() for check in checks]))
            detail = f": {differences[0]}" if differences else ""
            raise ValueError(f"MiMuon differs between ranks{detail}. {MISMATCH_HINT}")
        for check in checks:
            check.mark_passed()
        return max_status == Status.IDLE

    def check_consistency(
        self,
        routes: Sequence[Route],
        params: Sequence[Any],
        states: Sequence[ParameterState] | None,
        options: Sequence[Options] = (),
        *,
        is_idle: bool = False,
    ) -> ConsistencyResult:
        """Compare the ranks' plans and gradients. Every rank must call this before each step.

        Args:
            states: Required, with `options`, if `params`, `states` or `options` have changed, and
                otherwise None. If passed, the replicas' momenta are compared too.
            is_idle: Whether this rank's step only creates the optimizer state.

        Raises:
            ValueError: If the plans differ, or a process group does not support the device.
        """
        if states is not None:
            self._descriptions = list(map(describe_parameter, routes, options, params, states))
            self._register_params(params, states)
        is_idle_on_all = self._check_plans(is_idle=is_idle, is_stale=states is not None)
        diverged = [
            collectives
            for collectives in self._param_indices
            if self._check_gradients(collectives, routes, params, states)
        ]
        for collectives in diverged:  # only the replica group can diverge
            self._replica_group = None
            states = states or [{}] * len(params)
            self._register_params(params, states)
            if collectives in self._param_indices:  # it also has sharded parameters
                self._check_gradients(collectives, routes, params, states)
            else:
                del self._plan_checks[collectives]
        return ConsistencyResult(bool(diverged), is_idle_on_all)

    def _check_gradients(
        self,
        collectives: Collectives,
        routes: Sequence[Route],
        params: Sequence[Any],
        states: Sequence[ParameterState] | None,
    ) -> bool:
        """Run one `GradientCheck`. Return whether it finds that gradients or momenta diverged."""
        check, indices = self._gradient_checks[collectives], self._param_indices[collectives]
        checksums = None
        replicated_indices = [i for i in indices if routes[i].layout and not is_sharded(params[i])]
        if replicated_indices:
            grads = [params[i].grad for i in replicated_indices]
            momenta = [states[i].get(MOMENTUM) if states else None for i in replicated_indices]
            like = torch.empty(0, dtype=torch.float32, device=check.backend.device)
            checksums = compute_checksums(grads + momenta, like)
        flags = [_get_grad_flag(params[i]) for i in indices]
        with check.backend.use_device():
            return check.compare_ranks(flags, checksums, must_read=bool(states))

    def _register_params(self, params: Sequence[Any], states: Sequence[ParameterState]) -> None:
        """Group `params` by their collectives, and set up the checks of each group."""
        param_indices = defaultdict(list)
        for i, param in enumerate(params):
            if collectives := self.get_collectives(param):
                param_indices[collectives].append(i)
        for collectives, (first_index, *_) in param_indices.items():
            device = params[first_index].device
            _require_device_support(collectives.group, device)
            if not self._supports_p2p(collectives.group, params[first_index]):
                raise ValueError(
                    f"MiMuon sends shards between ranks, which gloo cannot do on the {device.type} "
                    "device. Call init_process_group with backend='nccl', or use DDP."
                )
            backend, check = get_backend(device), self._plan_checks.get(collectives)
            if check is None or check.backend is not backend:
                self._gradient_checks[collectives] = GradientCheck(backend, collectives)
                self._plan_checks[collectives] = PlanCheck(backend, collectives)
        for collectives, check in self._plan_checks.items():
            indices = param_indices.get(collectives, [])
            sharded_states = [states[i] for i in indices if is_sharded(params[i])]
            check.set_parameters([self._descriptions[i] for i in indices], sharded_states)
        self._param_indices = param_indices
        if params:
            self._device = params[0].device

    def has_gradient_mismatch(self) -> bool:
        """Return whether a gradient mismatch skips this or the previous step. May synchronize."""
        return any(
            check.had_mismatch or check.has_mismatch for check in self._gradient_checks.values()
        )

    def get_local_grads(self, params: Sequence[Any]) -> list[Tensor | None]:
        """Return this rank's shard of each gradient. Call `check_consistency` first."""
        grads = [param.grad for param in params]
        for collectives, indices in self._param_indices.items():
            for i, status in zip(indices, self._gradient_checks[collectives].statuses):
                grads[i] = (
                    self._prepare_local_grad(i, params[i], status)
                    if status.is_on_any_rank
                    else None
                )
        return list(map(to_local, grads))

    def _prepare_local_grad(self, index: int, param: Any, status: GradientStatus) -> Tensor:
        """Return the local shard of a gradient that exists on some rank. May run collectives."""
        grad: Any = param.grad
        if status.needs_redistribution:
            grad = self._fill_missing_grad(index, param, status)
        elif grad is None:
            grad = torch.zeros_like(param)
        if is_sharded(param) and grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)
        grad = to_local(grad)
        # A missing gradient counts as zero. Averaging gives all replicas the same update.
        if not status.is_on_all_ranks:
            rank_mesh: Any = self.get_rank_mesh(param)
            for group in rank_mesh.replica_groups:
                grad = grad.contiguous() / dist.get_world_size(group)
                dist.all_reduce(grad, group=group)
        return grad

    def _fill_missing_grad(self, index: int, param: Any, status: GradientStatus) -> Tensor:
        """Return the gradient, or zeros with the placements that it has on the other ranks.

        Redistribution is a collective, so a rank without the gradient must participate too.
        """
        placements = None if param.grad is None else param.grad.placements
        if not status.is_on_all_ranks:
            collectives = self._collectives_by_mesh[param.device_mesh]
            placements = next(filter(None, collectives.gather_objects(placements).values()), None)
        if placements:
            self._grad_placements[index] = placements
        if param.grad is not None:
            return param.grad
        from torch.distributed.tensor import zeros

        placements = self._grad_placements[index]
        return zeros(
            param.shape, dtype=param.dtype, device_mesh=param.device_mesh, placements=placements
        )

    def reduce_any(self, flags: Any) -> Any:
        for collectives in self._param_indices:
            flags = _reduce_or(
                flags, collectives, self._gradient_checks[collectives].backend.device
            )
        return flags

    def reduce_found_inf(self, found_inf: Any) -> Any:
        for collectives in self._param_indices:
            found_inf = torch.as_tensor(found_inf)
            has_mismatch: Any = self._gradient_checks[collectives].has_mismatch
            found_inf = found_inf | has_mismatch.to(found_inf.device)
        found_inf = self.reduce_any(found_inf)
        return (
            found_inf
            if self.pipeline_collectives is None
            else _reduce_or(found_inf, self.pipeline_collectives, self._device)
        )


def _get_grad_flag(param: Any) -> int:
    grad = param.grad
    if grad is None:
        return NO_GRAD
    needs_redistribution = is_sharded(param) and grad.placements != param.placements
    return NEEDS_REDISTRIBUTION if needs_redistribution else HAS_GRAD


def _reduce_or(flags: Any, collectives: Collectives, device: torch.device) -> Tensor:
    """Return the logical OR of `flags` over the ranks. The all-reduce runs on `device`."""
    flags = torch.as_tensor(flags)
    return collectives.reduce_max(flags.to(device, torch.uint8)).to(flags.device, torch.bool)


def _require_device_support(group: Any, device: torch.device) -> None:
    if f"{device.type}:" not in (backend_config := dist.get_backend_config(group)):
        raise ValueError(
            f"MiMuon needs collectives for parameters on the {device.type} device, as under CPU "
            f"offload, but the process group has only the backends {backend_config!r}. Call "
            "init_process_group with backend='cpu:gloo,cuda:nccl'."
        )
