"""Reports skipped steps and solver failures, and raises after too many consecutive skips."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, Protocol, TypeAlias

from .arrays import Array
from .backend import Backend
from .checkpoint.schema import SKIPPED_STEPS

MAX_CONSECUTIVE_SKIPS = 100
NON_FINITE_CAUSE = "a gradient held NaN or inf, or was large enough to overflow"
#: Packages whose frames lie between the user's call and this module.
_LIBRARY_PACKAGES = ("mimuon", "mimuon_core", "torch", "contextlib", "keras", "mlx", "optax")

#: Returns the names of the parameters whose gradients were not finite. It may synchronize.
NameGetter: TypeAlias = Callable[[], Sequence[str]]


class SkipMonitor:
    """Counts consecutive skipped steps on the host. The count is not part of a saved state."""

    def __init__(self) -> None:
        self._consecutive_count = 0

    def record_steps(self, taken_count: int, skipped_count: int) -> None:
        """Record the steps since the last call."""
        self._consecutive_count = 0 if taken_count else self._consecutive_count + skipped_count

    def require_progress(self, get_names: NameGetter) -> None:
        """Raise RuntimeError if `MAX_CONSECUTIVE_SKIPS` consecutive steps were skipped."""
        if self._consecutive_count >= MAX_CONSECUTIVE_SKIPS:
            count, self._consecutive_count = self._consecutive_count, 0
            raise RuntimeError(
                f"MiMuon has skipped {count} steps in a row, so nothing is being trained: their "
                f"gradients held NaN or inf, or were too large{format_names(get_names())}. A "
                "finite loss can have such a gradient, as from sqrt(0) or a masked log(0)."
            )

    def check_steps(
        self, taken_count: int, skipped_count: int, total_skipped: int, get_names: NameGetter
    ) -> None:
        """Record the steps since the last call, then warn or raise for the skipped ones."""
        self.record_steps(taken_count, skipped_count)
        if skipped_count:
            warn_skipped_step(total_skipped, NON_FINITE_CAUSE + format_names(get_names()))
        self.require_progress(get_names)


#: A dict that is saved with the state, and whose "skipped_steps" is kept up to date.
Counters: TypeAlias = MutableMapping[str, Any]


class StepDiagnosis(Protocol):
    """Diagnostic queries about the last step."""

    def get_nonfinite_names(self) -> Sequence[str]:
        """Return the parameters with a bad gradient or a failed solver. Synchronizes."""

    def describe_skip(self) -> str:
        """Return the cause of a skip. Synchronizes."""

    def start_tau_check(self) -> Callable[[], str | None] | None:
        """Return a getter of the warning for an unreachable tau, or None if no tau is numeric."""


class DeviceSkipMonitor:
    """Counts a step's flags on their device, and reads them a step later to avoid a sync."""

    def __init__(self) -> None:
        self._monitor = SkipMonitor()
        self._diagnosis: Any = None
        self._step_count = 0
        self._has_unread_step = False
        self._has_warned_of_tau = False
        self._has_warned_of_no_gradient = False

        # The totals of skipped steps and of failed solvers: on a device, and as last read.
        self._backend: Backend | None = None
        self._totals: Array = None
        self._host_totals = [0, 0]
        # Asynchronous copies to the host. Calling one waits for it to complete.
        self._read_totals: Callable[[], list[int]] | None = None
        self._read_tau_warning: Callable[[], str | None] | None = None

    def record_step(
        self,
        backend: Backend,
        found_inf: Array,
        solver_failed: Array | None,
        diagnosis: StepDiagnosis,
        counters: Counters,
    ) -> None:
        """Count a step's two flags, which lie on this backend's device."""
        xp = backend.xp
        with backend.use_device():
            if backend is not self._backend:
                self.flush_counters(counters)
                self._backend = backend
                self._totals = xp.zeros((2,), dtype=xp.int32, device=backend.device)
                self._host_totals = [0, 0]
            self._diagnosis = diagnosis
            for index, flag in enumerate([found_inf, solver_failed]):
                if flag is not None and not backend.is_statically_true(~flag):
                    total = self._totals[index : index + 1]
                    total += flag
            self._read_totals = backend.copy_to_host_async(self._totals)
        if self._read_totals is None:  # a graph is being captured
            return
        self._step_count += 1
        self._has_unread_step = True
        if not self._has_warned_of_tau and self._step_count.bit_count() == 1:  # at 1, 2, 4, 8, ...
            self._read_tau_warning = diagnosis.start_tau_check()
        if backend.on_host:
            self.check_last_step(counters)

    def record_missing_gradients(self) -> None:
        """Warn once if the first steps have no gradient at all."""
        if self._backend is None and not self._has_warned_of_no_gradient:
            self._has_warned_of_no_gradient = True
            warn_at_caller(
                "MiMuon has found no gradient, so nothing is being trained. Call backward() before "
                "step(). If the model was wrapped or got adapters, as by PEFT, make the optimizer "
                "after that; with a Hugging Face trainer, use attach or for_trainer.",
                UserWarning,
            )

    def check_last_step(self, counters: Counters) -> None:
        """Warn or raise for the last step, unless that has been done."""
        self._emit_warnings(counters)
        if self._diagnosis is not None:
            self._monitor.require_progress(self._diagnosis.get_nonfinite_names)

    def flush_counters(self, counters: Counters) -> None:
        """Wait for the device, bring `counters` up to date, and emit all pending warnings."""
        if self._backend is not None:
            with self._backend.use_device():
                self._read_totals = self._backend.copy_to_host_async(self._totals)
            self._emit_warnings(counters)

    def _emit_warnings(self, counters: Counters) -> None:
        totals = self._read_totals() if self._read_totals else self._host_totals
        skipped, failed = totals[0] - self._host_totals[0], totals[1] - self._host_totals[1]
        tau_warning = self._read_tau_warning() if self._read_tau_warning else None
        self._host_totals = totals
        self._read_totals = self._read_tau_warning = None

        counters[SKIPPED_STEPS] += skipped
        if self._has_unread_step:
            self._monitor.record_steps(int(not skipped), skipped)
        self._has_unread_step = False

        if failed:
            raise RuntimeError(
                f"The solver failed{format_names(self._diagnosis.get_nonfinite_names())}, so those "
                "matrices only decayed; the others took their step. If it happens again, "
                "criterion='norm' with the default method needs no solver."
            )
        if skipped:
            warn_skipped_step(counters[SKIPPED_STEPS], self._diagnosis.describe_skip())
        if tau_warning:
            self._has_warned_of_tau = True
            warn_at_caller(f"MiMuon: {tau_warning}", UserWarning)


def format_names(names: Sequence[str]) -> str:
    """Return a suffix for a message that lists up to three parameter names."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f" (in {', '.join(map(repr, names[:3]))}{more})" if names else ""


def warn_skipped_step(total_skipped: int, cause: str) -> None:
    """Emit a RuntimeWarning. Python shows each text only once, so it includes the total."""
    message = f"MiMuon skipped a step, {total_skipped} so far: {cause}. Nothing was changed."
    warn_at_caller(message, RuntimeWarning)


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Emit a warning that points at the line of the user's program."""
    frame, level = sys._getframe(), 1
    while (
        frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES
    ):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
