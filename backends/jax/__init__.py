"""The JAX backends: for one device, and for a mesh of devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from mimuon_core.arrays import Array
from mimuon_core.backend import Backend

from .base import JaxBackend
from .mesh import MeshBackend

__all__ = ["JaxBackend", "MeshBackend", "apply"]


def apply(function: Callable[..., Array], x: Array, config: Any) -> Array:
    """Return `function(backend, x, config)`, on `JaxBackend` unless `x` is being traced."""
    if isinstance(x, jax.core.Tracer):  # JaxBackend's solver wrapper has no reverse-mode derivative
        return function(Backend.of(x), x, config)
    return _call_jitted(function, x, config)


@partial(jax.jit, static_argnums=(0, 2))
def _call_jitted(function: Callable[..., Array], x: Array, config: Any) -> Array:
    return function(JaxBackend(), x, config)
