"""State validation and skipped-step warnings for updates outside `jit`. They change no result."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from mimuon.backends.jax import JaxBackend
from mimuon_core.functional import get_nonfinite_names
from mimuon_core.routing.route import Route
from mimuon_core.skip_monitor import SkipMonitor

from ..jax.step import is_on_host, is_traced


class EagerChecks:
    """Tracks the skipped steps and the returned state arrays of one transformation."""

    def __init__(self) -> None:
        self._skip_monitor = SkipMonitor()
        self._returned_arrays = weakref.WeakValueDictionary[int, jax.Array]()

    def needs_validation(self, state: Any) -> bool:
        """Return whether `state` is untraced and has an array that no update returned.

        That is the case after a checkpoint is loaded.
        """
        leaves = jax.tree.leaves(state)
        is_returned = all(id(x) in self._returned_arrays for x in leaves)
        return not (is_returned or any(map(is_traced, leaves)))

    def check_update(
        self, routes: Sequence[Route], grads: Any, state: Any, old_step: Any, new_step: Any
    ) -> None:
        """Record the new state's arrays, and warn or raise if the step was skipped on a CPU.

        Args:
            old_step: The number of steps taken before this update.
            new_step: The number of steps taken after this update.
        """
        if is_traced(new_step):
            return
        self._returned_arrays.update({id(x): x for x in jax.tree.leaves(state)})
        if is_on_host(new_step):
            taken_count, total_skipped_count = (
                int(new_step) - int(old_step),
                int(state.count) - int(new_step),
            )
            get_names = partial(get_nonfinite_names, JaxBackend(), routes, grads)
            self._skip_monitor.check_steps(
                taken_count, 1 - taken_count, total_skipped_count, get_names
            )
