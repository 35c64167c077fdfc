"""Merges the options that were passed to a trainer's optimizer with those of its checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from mimuon_core.options import OPTION_NAMES, get_recommended_lr_multiplier
from mimuon_core.routing.route import Route

from .serialization import require_keys, require_version
from .torch.groups import get_routes
from .torch.options import MULTIPLIERS_KEY, Group, get_multipliers, parse_group_options
from .torch.saved_routes import read_routes
from .trainer_scheduler import BASE_LR_KEY, is_builtin_scheduler


@dataclass(frozen=True)
class ResumePolicy:
    """Which of an optimizer's settings override those of a loaded state.

    Attributes:
        explicit_names: The options that the user passed, as keywords or in `optim_args`.
        is_attached: True for `attach`, where `lr` applies only to the matrices. Otherwise the AdamW
            learning rate is proportional to `lr`.
    """

    explicit_names: frozenset[str]
    is_attached: bool

    def compute_group_updates(
        self, groups: Sequence[Group], state_dict: Mapping[str, Any], scheduler: Any
    ) -> list[Group]:
        """Compute the entries to set in each group after `state_dict` is loaded. Changes nothing.

        Args:
            groups: The optimizer's groups before the load.
            state_dict: The state to be loaded.
            scheduler: The trainer's scheduler, or None if it is unknown.

        Returns:
            One dict per group. It has "lr" only if the scheduler's base learning rate must change.

        Raises:
            ValueError: If an explicit option cannot be applied to this state.
        """
        saved_groups = state_dict.get("param_groups") or []
        if len(saved_groups) != len(groups):
            return []  # `MiMuon.load_state_dict` raises the error
        updates = []
        for group, saved in zip(groups, saved_groups):
            require_version(saved.get("format_version"))
            require_keys(saved, "routes", "params", "lr")
            group = {BASE_LR_KEY: float(group["lr"])} | group  # if it bypassed add_param_group
            routes = get_routes(group)
            saved_routes = read_routes(saved, state_dict.get("state") or {}, routes)
            for route, saved_route in zip(routes, saved_routes):
                self._check_route(route, saved_route)
            update = self._merge_lr(group, saved, scheduler) | self._select_options(group, saved)
            parse_group_options(saved | update)
            updates.append(update)
        return updates

    def _check_route(self, route: Route, saved: Route) -> None:
        """Raise if an explicit `adamw`, `layout` or `split` contradicts the saved route."""
        if (route.layout, route.split, route.repeat) == (saved.layout, saved.split, saved.repeat):
            return
        if route.layout == saved.layout:
            option = "split"
        elif route.layout and saved.layout:
            option = "layout"
        else:  # only `adamw` selects AdamW; `layout` and `split` select MiMuon
            overridden = route if route.reason == "override" else saved
            option = "split" if overridden.split else "layout" if overridden.layout else "adamw"
        if "override" in (route.reason, saved.reason) and option in self.explicit_names:
            raise ValueError(
                f"The option {option} gives {route.label} {_describe_route(route)}, but the "
                f"checkpoint has its state for {_describe_route(saved)}. A route cannot change "
                f"during a run. Pass the checkpoint's value of {option}, or load only the model's "
                "weights and start a new run."
            )

    def _select_options(self, group: Group, saved: Group) -> Group:
        """Return the current values of the explicit options, other than `lr`."""
        names = self.explicit_names.intersection(OPTION_NAMES) - {"lr"}
        if "base_momentum" in saved:  # OneCycleLR or CyclicLR sets it on every step
            names -= {"momentum"}
        if group.get("algorithm") == "adamw":  # the option applies to the matrices only
            names -= {"weight_decay"}
        return {name: group[name] for name in names}

    def _merge_lr(self, group: Group, saved: Group, scheduler: Any) -> Group:
        """Return the entries that apply an explicit `lr` at the checkpoint's schedule position."""
        base_lr = self._get_saved_base_lr(group, saved, scheduler)
        matrix_multiplier, adamw_multiplier = get_multipliers(saved)
        matrix_lr, adamw_lr = base_lr * matrix_multiplier, base_lr * adamw_multiplier
        requested_lr = group[BASE_LR_KEY] * get_multipliers(group)[0]

        is_adamw_group = group.get("algorithm") == "adamw"
        lr_names = {"lr", "adamw_lr_ratio", "lr_scaling"} if is_adamw_group else {"lr"}
        has_new_lr = (
            bool(lr_names & self.explicit_names)
            and not (self.is_attached and is_adamw_group)
            and not math.isclose(requested_lr, matrix_lr, rel_tol=1e-12)
        )
        update: Group = {}
        if has_new_lr:
            if self.is_attached:  # lr * weight_decay, the decay per step, stays constant
                is_scalable = matrix_lr and requested_lr
                update["weight_decay"] = (
                    saved["weight_decay"] * matrix_lr / requested_lr
                    if is_scalable
                    else group["weight_decay"]
                )
            matrix_lr = requested_lr
        has_ratio = "adamw_lr_ratio" in self.explicit_names and not is_adamw_group
        if has_ratio or not self.is_attached:
            adamw_lr = matrix_lr

        # The scheduler's base learning rate is replaced where that is needed and its state is
        # known. Otherwise the multipliers alone give the right learning rates.
        if self.is_attached:
            # Release 0.3.0 scheduled the matrices' lr, so bounds such as min_lr were misapplied.
            has_wrong_bounds = BASE_LR_KEY not in saved and "initial_lr" not in saved
            new_base_lr = group[BASE_LR_KEY]
            needs_rebase = new_base_lr > 0 and (has_wrong_bounds or (has_new_lr and not base_lr))
        else:
            new_base_lr, needs_rebase = requested_lr, has_new_lr
        has_no_scheduler = scheduler is None and "initial_lr" not in saved
        if needs_rebase and (has_no_scheduler or is_builtin_scheduler(scheduler)):
            update["lr"] = new_base_lr * (float(saved["lr"]) / base_lr if base_lr else 1.0)
            if "initial_lr" in saved:
                update["initial_lr"] = new_base_lr
            base_lr = new_base_lr
        elif not has_new_lr:  # keep the saved multipliers bit for bit
            multipliers = matrix_multiplier, matrix_multiplier if has_ratio else adamw_multiplier
            return {BASE_LR_KEY: base_lr, MULTIPLIERS_KEY: multipliers}
        elif matrix_lr and not base_lr:
            raise ValueError(
                f"lr={matrix_lr} cannot be applied, since the checkpoint's scheduler has a base "
                "learning rate of 0. Use a scheduler of lr_scheduler_type, or load only the "
                "model's weights and start a new run."
            )
        multipliers = (matrix_lr / base_lr, adamw_lr / base_lr) if base_lr else (1.0, 1.0)
        return update | {BASE_LR_KEY: base_lr, MULTIPLIERS_KEY: multipliers}

    def _get_saved_base_lr(self, group: Group, saved: Group, scheduler: Any) -> float:
        """Return the saved group's `lr` before scheduling, which release 0.3.0 did not record."""
        if BASE_LR_KEY in saved:
            return saved[BASE_LR_KEY]
        base_lr = group[BASE_LR_KEY]
        if "initial_lr" in saved:
            # OneCycleLR overwrites initial_lr, and has then done so in the current group too.
            current_initial_lr = group.get("initial_lr")
            return float(saved["initial_lr"]) * (
                base_lr / float(current_initial_lr) if current_initial_lr else 1.0
            )
        if self.is_attached and group.get("algorithm") != "adamw":
            matrix_multiplier, adamw_multiplier = get_multipliers(group)
            if "lr" not in self.explicit_names:  # that release ignored the run's length
                matrix_multiplier = get_recommended_lr_multiplier(base_lr)
                if "adamw_lr_ratio" in self.explicit_names:
                    adamw_multiplier = matrix_multiplier
            adamw_lr = base_lr * adamw_multiplier * group["adamw_lr_ratio"]
            ratio = saved.get("adamw_lr_ratio")
            base_lr = adamw_lr / ratio if adamw_lr and ratio else base_lr * matrix_multiplier
        if isinstance(scheduler, ReduceLROnPlateau):  # it never raises a learning rate
            return max(base_lr, float(saved["lr"]))
        return base_lr


def _describe_route(route: Route) -> str:
    if not route.layout:
        return "AdamW"
    split = f" and split {route.split * route.repeat}" if route.split else ""
    return f"MiMuon with layout {' '.join(route.layout)!r}{split}"


def find_missing_keys(checkpoint: str | None) -> frozenset[str]:
    """Return which of `BASE_LR_KEY` and `MULTIPLIERS_KEY` a sharded checkpoint lacks.

    Release 0.3.0 saved neither. Under FSDP2 the trainer passes `state_dict()` as a template to
    `torch.distributed.checkpoint.load`, which raises for any key that was not saved.
    """
    directory = Path(checkpoint or "", "optimizer_0")
    if not (checkpoint and (directory / ".metadata").is_file()):
        return frozenset()
    from torch.distributed.checkpoint.filesystem import FileSystemReader  # a slow import

    paths = FileSystemReader(directory).read_metadata().state_dict_metadata
    saved_keys = {path.rpartition(".")[2] for path in paths}
    return frozenset({BASE_LR_KEY, MULTIPLIERS_KEY} - saved_keys)
