"""The optimizer that huggingface.py makes, whose explicit options override a checkpoint's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .torch import MiMuon
from .torch.options import MULTIPLIERS_KEY, Group, get_multipliers
from .trainer_resume import ResumePolicy
from .trainer_scheduler import BASE_LR_KEY, find_scheduler, make_scheduler_update


class TrainerMiMuon(MiMuon):
    """`MiMuon` whose groups hold `lr_multipliers`, and whose explicit options survive a load.

    Args:
        params: As for `MiMuon`.
        policy: Which options override those of a loaded state.
        **options: As for `MiMuon`.
    """

    #: Group keys that `state_dict` omits while it is the template for an older checkpoint.
    omitted_keys: frozenset[str] = frozenset()
    _update_scheduler: Callable[[], None] | None = None

    def __init__(
        self, params: torch.nn.Module | Iterable[Any], policy: ResumePolicy, **options: Any
    ) -> None:
        super().__init__(params, **options)
        self._policy = policy

    def add_param_group(self, param_group: Group) -> None:
        """Add a group as `MiMuon` does, and record its `lr` before any scheduler changes it."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        group[BASE_LR_KEY] = float(group["lr"])
        group.setdefault(MULTIPLIERS_KEY, get_multipliers(group))

    @torch.compiler.disable
    def _step(self) -> None:
        if self._update_scheduler:
            self._update_scheduler()
            self._update_scheduler = None
        super()._step()

    def state_dict(self) -> dict[str, Any]:
        """Return `MiMuon`'s state, without `omitted_keys` in its groups."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for key in self.omitted_keys:
                group.pop(key, None)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, but keep the current value of each option that was passed explicitly.

        Raises:
            ValueError: If the state is invalid, or contradicts an explicit option that cannot
                change during a run. The optimizer is then unchanged.
        """
        self._sync_param_groups()
        scheduler = find_scheduler(self)
        updates = self._policy.compute_group_updates(self.param_groups, state_dict, scheduler)
        super().load_state_dict(state_dict)
        for group, update in zip(self.param_groups, updates):
            group.update(update)
        # The trainer loads the scheduler after the optimizer, so update it at the next step.
        lrs = {index: update["lr"] for index, update in enumerate(updates) if "lr" in update}
        self._update_scheduler = make_scheduler_update(scheduler, lrs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_policy": self._policy}
