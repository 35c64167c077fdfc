"""Forces tau="auto" to take both branches within a few steps, regardless of the gradients' signs.

Always use `FORCE_FALLBACK_OPTIONS` with `force_norm_growth()`, so that no step is compiled and
cached for these options with the unpatched constants.
"""

from unittest import mock

FORCE_FALLBACK_OPTIONS = {"tau_ratio": 0.95, "check_every": 1}


def force_norm_growth():
    """Return a context or decorator under which norm growth is detected from the first step.

    The counter of probe results is still updated, but any value of it suffices.
    """
    return mock.patch.multiple("mimuon_core.auto_tau", WARMUP_STEPS=0, MIN_GROWTH_COUNT=0)
