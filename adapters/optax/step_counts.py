"""The counts of taken and skipped steps, for which the saved format has no dedicated fields.

`count` counts every update, skipped or not, as it does in optax's own states. Each matrix counts
the steps that were taken, so the difference is the number skipped. A state without matrices stores
that number in `fallback_probe_count`, whose only entry is otherwise unused.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from mimuon_core.functional import State
from mimuon_core.state import MatrixState


def get_step_counts(count: Any, matrices: MatrixState, *, has_matrices: bool) -> tuple[Any, Any]:
    """Return the numbers of steps taken and skipped, as scalars."""
    if not has_matrices:
        return count - matrices.fallback_probe_count[0], matrices.fallback_probe_count[0]
    taken_count = matrices.step.max()
    # The difference is clamped at 0, since a user may reset `count`.
    return taken_count, (count - taken_count) * (count > taken_count).astype(taken_count.dtype)


def record_update(count: Any, state: State, *, has_matrices: bool) -> State:
    """Return the core's state after an update, with `step` as the new `count`."""
    count = jnp.add(count, 1)
    if not has_matrices:
        skipped_count = jnp.full_like(state.matrices.fallback_probe_count, count - state.step)
        state = state._replace(matrices=state.matrices._replace(fallback_probe_count=skipped_count))
    return state._replace(step=count)
