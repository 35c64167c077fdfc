"""Parsing of options that `optax.inject_hyperparams` passes as arrays, which may be traced.

`inject_hyperparams` stores only numeric arguments. The default of `check_every` is therefore the
integer sentinel 0 rather than None, so that it can be injected.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from mimuon_core.options import OPTION_NAMES, Options


class _DefaultCheckEvery(int):
    """The sentinel for a gap test interval that depends on `tau`."""

    def __repr__(self) -> str:
        return "<None under tau='auto', and otherwise 1>"


DEFAULT_CHECK_EVERY = _DefaultCheckEvery(0)


def parse_injected_options(arguments: dict[str, Any]) -> Options:
    """Return the validated options among `arguments`. Traced values are not checked."""
    values = {
        name: _upcast_option(name, arguments[name]) for name in OPTION_NAMES if name in arguments
    }
    interval = values["check_every"]
    if isinstance(interval, jax.core.Tracer):
        default_interval = Options(lr=0, tau=values["tau"]).gap_test_interval
        values["check_every"] = jnp.where(interval == 0, default_interval, interval)
    elif interval is DEFAULT_CHECK_EVERY or (
        isinstance(interval, jax.Array) and interval.item() == 0
    ):
        values["check_every"] = None
    return Options.checked(values, is_dynamic=lambda value: isinstance(value, jax.core.Tracer))


def _upcast_option(name: str, value: Any) -> Any:
    """Upcast an option that was injected in half precision to float32, within its valid range."""
    if not (isinstance(value, jax.Array) and value.dtype in (jnp.float16, jnp.bfloat16)):
        return value
    upcast = value.astype(jnp.float32)
    if name == "adamw_eps":  # values up to 3e-8, such as the default, underflow to 0 in float16
        return jnp.where(upcast == 0, Options.adamw_eps, upcast)
    if name in ("momentum", "tau_ratio"):
        # bfloat16 rounds 0.999 to 1, which is invalid. Use the midpoint of the range that does so.
        return jnp.where(upcast == 1, 1 - float(jnp.finfo(value.dtype).eps) / 8, upcast)
    return upcast
