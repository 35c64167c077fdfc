"""The `torch.optim.Optimizer` subclass."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, Self, overload

import torch
from torch import nn

from mimuon.backends.torch import get_backend
from mimuon.backends.torch.distributed.sharding import require_supported_sharding, to_local
from mimuon_core.checkpoint.migration import fill_missing_options
from mimuon_core.checkpoint.schema import SKIPPED_STEPS
from mimuon_core.options import Options
from mimuon_core.report import Report
from mimuon_core.routing import Tensor, route_model
from mimuon_core.routing.overrides import Overrides

from ..arguments import append_argument_docs
from ..reporting import ParamRecord, build_report
from .conversion import convert_optimizers
from .groups import (
    convert_loaded_group,
    get_first_group_lr,
    get_routes,
    make_defaults,
    make_routed_group,
    normalize_param_groups,
    parse_group,
)
from .learning_rates import require_unambiguous_lrs
from .membership import GroupMembership
from .modules import ModelDescription, describe_missing_source
from .options import Group, explain_unknown_keywords, parse_group_options
from .plan_cache import PlanCache, expand_options
from .replicas import make_communicator
from .saved_routes import move_routes_to_params
from .state import (
    cast_for_collectives,
    copy_flat_buffer_views,
    hide_removed_states,
    prepare_state_dict,
    unwrap_state_dtypes,
    upgrade_unpickled,
)


@append_argument_docs
class MiMuon(torch.optim.Optimizer):
    """Optimize a model's hidden matrices with MiMuon, and its other parameters with AdamW.

    A parameter group may set any option except `adamw`. `print(optimizer.report())` shows each
    parameter's route: which of the two algorithms it gets, and how it is reshaped into matrices.

    Args:
        params: A model, or parameters, named parameters or parameter groups. Prefer the model,
            since routing uses its module types and structure.
        lr: Learning rate of the hidden matrices; 0.02 is a typical start. The AdamW learning rate
            is proportional to it. It may be omitted if every parameter group has one.
        model: The model that `params` belong to, which supplies their names and module types. For
            a pipeline stage, pass the whole model, which may be on the meta device.
        process_group: Ranks that hold identical parameters and gradients, among which to distribute
            orthogonalization and gap tests. Defaults to that of a `DistributedDataParallel` model.
        pipeline_group: The ranks that hold the other pipeline stages. A non-finite or overflowing
            gradient on any stage then skips the step on all stages.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from mimuon.adapters.torch import MiMuon
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 16), nn.Linear(16, 10))
        >>> optimizer = MiMuon(model, lr=0.02)
        >>> tokens = torch.arange(10)
        >>> nn.functional.cross_entropy(model(tokens), tokens).backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
        >>> [row.name for row in optimizer.report().rows if row.route == "mimuon"]
        ['1.weight']
    """

    @explain_unknown_keywords
    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | torch.Tensor | None = None,
        *,
        momentum: float = Options.momentum,
        weight_decay: float = Options.weight_decay,
        tau: float | str = Options.tau,
        tau_ratio: float = Options.tau_ratio,
        fallback_rate: float = Options.fallback_rate,
        criterion: str = Options.criterion,
        check_every: int | None = Options.check_every,
        nesterov: bool = Options.nesterov,
        method: str = Options.method,
        ns_steps: int = Options.ns_steps,
        ns_coefficients: Any = Options.ns_coefficients,
        ns_dtype: Any = Options.ns_dtype,
        lr_scaling: str = Options.lr_scaling,
        normuon: bool = Options.normuon,
        cautious_weight_decay: bool = Options.cautious_weight_decay,
        momentum_dtype: Any = Options.momentum_dtype,
        adamw: Sequence[str] | None = None,
        layout: Mapping[str, str] | None = None,
        split: Mapping[str, Any] | None = None,
        adamw_lr_ratio: float | None = Options.adamw_lr_ratio,
        adamw_betas: tuple[float, float] = Options.adamw_betas,
        adamw_eps: float = Options.adamw_eps,
        adamw_weight_decay: float = Options.adamw_weight_decay,
        model: nn.Module | None = None,
        process_group: Any = None,
        pipeline_group: Any = None,
    ) -> None:
        arguments = dict(locals())
        input_groups = normalize_param_groups(params)
        if lr is None:
            arguments["lr"] = get_first_group_lr(input_groups)
        defaults = make_defaults(parse_group_options(arguments), arguments)
        self._overrides = Overrides.checked(adamw, layout, split)
        trained_model = params if isinstance(params, nn.Module) else model
        model = trained_model if model is None else model
        description = ModelDescription(model)

        groups: list[Group] = []
        param_infos: list[Tensor] = []
        for input_group in input_groups:
            group, group_infos = parse_group(input_group, defaults, description, len(param_infos))
            groups.append(group)
            param_infos += group_infos
        if not param_infos:
            raise ValueError(
                "MiMuon got no parameters. If params is a generator, it is already exhausted."
            )
        routes = iter(route_model(param_infos, self._overrides, other_names=description.names))
        groups = [
            make_routed_group(group, [next(routes) for _ in group["params"]]) for group in groups
        ]
        groups[0][SKIPPED_STEPS] = 0
        require_unambiguous_lrs(groups, [], defaults | {"lr": lr})
        super().__init__(groups, defaults)
        self._model = model
        self._source_note = describe_missing_source([model, *(x["params"] for x in input_groups)])
        self._membership = GroupMembership(self.param_groups)
        self._plan_cache = PlanCache(
            make_communicator(trained_model, process_group, pipeline_group)
        )

    @classmethod
    def from_optimizers(cls, *optimizers: torch.optim.Optimizer, **overrides: Any) -> Self:
        """Return one optimizer whose next step equals that of the given ones together.

        It keeps their groups in order, each tensor's algorithm, all hyperparameters, and a copy of
        their state. They are not modified. If one is distributed, every rank must call this.

        Args:
            *optimizers: torch's `Muon`, `AdamW` and `Adam`, Keller Jordan's `Muon` and
                `MuonWithAuxAdam` or their single-device forms, and dion's `Muon`.
            **overrides: Keywords of the constructor, which replace the groups' values. `lr` and
                `weight_decay` apply to the groups that had Muon.

        Raises:
            ValueError: An optimizer is unknown, or has an option that MiMuon cannot reproduce.

        Example:
            >>> import torch
            >>> from mimuon.adapters.torch import MiMuon
            >>> layer = torch.nn.Linear(8, 4)
            >>> muon = torch.optim.Muon([layer.weight], lr=0.02)
            >>> adamw = torch.optim.AdamW([layer.bias], lr=3e-4)
            >>> optimizer = MiMuon.from_optimizers(muon, adamw)
            >>> [(group["algorithm"], group["lr"]) for group in optimizer.param_groups]
            [('mimuon', 0.02), ('adamw', 0.0003)]
        """
        optimizer = convert_optimizers(cls, optimizers, overrides)
        optimizer._membership = GroupMembership(optimizer.param_groups)  # they are new objects
        return optimizer

    def add_param_group(self, param_group: Group) -> None:
        """Add a parameter group, routed as in the constructor. Its "params" may be a module."""
        # During construction, torch calls this with groups that are already routed.
        is_constructed = hasattr(self, "_plan_cache")
        if is_constructed:
            self._sync_param_groups()
            start_index = sum(len(group["params"]) for group in self.param_groups)
            description = ModelDescription(self._model)
            param_group, param_infos = parse_group(
                param_group, self.defaults, description, start_index
            )
            routes = self._membership.route_new_members(
                self, param_group["params"], param_infos, self._overrides
            )
            param_group = make_routed_group(param_group, routes)
            require_unambiguous_lrs([param_group], self.param_groups, self.defaults)
        options = parse_group_options({**self.defaults, **param_group})
        for route, param in zip(get_routes(param_group), param_group["params"]):
            require_supported_sharding(route.label, param)
            if route.layout:
                options.require_support(get_backend(param.device))
        # torch requires "param_names" in every group or in none.
        if self.param_groups and "param_names" not in self.param_groups[0]:
            param_group.pop("param_names", None)
        elif self.param_groups:
            param_group.setdefault("param_names", [r.name for r in get_routes(param_group)])
        super().add_param_group(param_group)
        if is_constructed:
            self._membership.record(self.param_groups)

    def _sync_param_groups(self) -> Group:
        """Update the routes after direct edits of `param_groups`.

        Returns:
            The dict that holds "skipped_steps". It is the first group, so that torch saves it.
        """
        self._membership.update(self, self._model, self._overrides)
        return self._membership.counters

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the parameters in place, and return the result of `closure`, if any.

        A non-finite or overflowing gradient skips the step for all parameters.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable
    def _step(self) -> None:
        cache, counters = self._plan_cache, self._sync_param_groups()
        with torch.inference_mode(False), torch.no_grad():  # new state tensors must be writable
            if inputs := cache.prepare(self):
                executor, options, params, grads, states = inputs
                executor.step(options, params, grads, states, cache.monitor, counters)

    def report(self) -> Report:
        """Return each matrix's route, last gap, tau and fraction of orthogonalized steps.

        Frozen parameters are omitted. This is not a collective: a single rank may call it, and
        gets the report of the whole model.
        """
        counters = self._sync_param_groups()
        self._plan_cache.monitor.flush_counters(counters)
        records = []
        with torch.no_grad():
            for group in self.param_groups:
                routes = get_routes(group)
                param_options = expand_options(group, parse_group_options(group), routes)
                for route, options, param in zip(routes, param_options, group["params"]):
                    state = self.state.get(param)
                    if state or param.requires_grad:
                        records.append(ParamRecord(route, options, to_local(param), state))
            skipped_steps = counters[SKIPPED_STEPS]
            report = build_report(lambda x: get_backend(x.device), records, skipped_steps)
        note = " Also, ".join(filter(None, [report.note, self._source_note]))
        return replace(report, note=note or None)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with routes and format version. It loads with `weights_only=True`."""
        self._plan_cache.monitor.flush_counters(self._sync_param_groups())
        copy_flat_buffer_views(self.state)
        with hide_removed_states(self):
            saved = super().state_dict()
        return cast_for_collectives(move_routes_to_params(saved))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state, including its options and routes.

        Raises:
            ValueError: If `state_dict` is corrupt or does not match the parameters. The optimizer
                is then unchanged.
        """
        self._sync_param_groups()
        had_state = bool(self.state)
        with self.register_load_state_dict_pre_hook(prepare_state_dict), torch.no_grad():
            super().load_state_dict(state_dict)
        if had_state:
            self._plan_cache.mark_frozen_stage(self)

    def __repr__(self) -> str:
        return re.sub(r"\n +routes: .*", "", super().__repr__())  # the report shows them

    def __getstate__(self) -> dict[str, Any]:
        self._plan_cache.monitor.flush_counters(self._sync_param_groups())
        copy_flat_buffer_views(self.state)
        attributes = {"_overrides": self._overrides, "_source_note": self._source_note}
        return {**super().__getstate__(), **attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        replaced_groups = getattr(self, "param_groups", state["param_groups"])
        super().__setstate__(state)
        unwrap_state_dtypes(self.state)
        self.param_groups[:] = map(
            convert_loaded_group, self.param_groups, chain(replaced_groups, repeat({}))
        )
        self.defaults = fill_missing_options(self.defaults)
        upgrade_unpickled(self)
        # Copying and pickling drop the model and the process group. `load_state_dict` keeps both.
        self._plan_cache = PlanCache(
            self._plan_cache.communicator if hasattr(self, "_plan_cache") else None
        )
        if hasattr(self, "_membership"):  # reuse it, to keep the routes of removed parameters
            self._membership.record(self.param_groups)
        else:
            self._membership = GroupMembership(self.param_groups)
        self.__dict__.setdefault("_model", None)
        self.__dict__.setdefault("_source_note", None)
        self.__dict__.setdefault("_overrides", Overrides())
