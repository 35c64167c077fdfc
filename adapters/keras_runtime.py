"""The operations of the Keras adapter that differ between Keras's JAX and torch backends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from mimuon_core import functional
from mimuon_core.arrays import Array
from mimuon_core.backend import Backend
from mimuon_core.functional import State
from mimuon_core.options import Options
from mimuon_core.routing.route import Route


def require_supported_runtime() -> None:
    """Raise ValueError for a Keras backend or distribution that MiMuon cannot run on."""
    if keras.backend.backend() not in ("jax", "torch"):
        raise ValueError(
            f"MiMuon does not run on Keras's {keras.backend.backend()} backend. Set "
            "KERAS_BACKEND to jax or torch before you import keras."
        )
    distribution = keras.distribution.distribution()
    if _is_torch() and isinstance(distribution, keras.distribution.ModelParallel):
        raise ValueError(
            "MiMuon does not support keras.distribution.ModelParallel on the torch backend. Set "
            "KERAS_BACKEND=jax, or use keras.distribution.DataParallel."
        )


def get_value(variable: Any) -> Array:
    """Return a variable's array, detached from autograd."""
    return variable.value.detach() if _is_torch() else variable.value


def make_backend(x: Array) -> Backend:
    """Return the backend for the device of `x`."""
    if _is_torch():
        from mimuon.backends.torch.pure import PureBackend

        return PureBackend(x.device)
    from mimuon.backends.jax import JaxBackend

    return JaxBackend()


def is_traced(x: Array) -> bool:
    """Return whether `x` is a JAX tracer."""
    if _is_torch():
        return False
    from .jax.step import is_traced

    return is_traced(x)


def is_readable(x: Array) -> bool:
    """Return whether Python can read `x` after a step without an extra device synchronization."""
    if _is_torch():
        return True  # the step already synchronizes to read its flags
    from .jax.step import is_on_host

    return is_on_host(x)


def invalidate_compiled_steps() -> None:
    """Make JAX trace the training step again."""
    from .jax.step import clear_compilation_caches

    clear_compilation_caches()


def disable_torch_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Exclude `function` from `torch.compile`, since each flag that it reads is a graph break."""
    if not _is_torch():
        return function
    import torch

    return torch.compiler.disable(function)


def compute_update(
    options: Options,
    routes: tuple[Route, ...],
    decay_mask: tuple[bool, ...],
    grads: list[Array | None],
    state: State,
    params: list[Array],
) -> tuple[list[Array | None], State]:
    """Return the deltas and new state from `mimuon_core.update`, which is compiled on JAX."""
    if not _is_torch():
        from .jax.step import run_compiled_update

        return run_compiled_update(
            options, routes, decay_mask, grads, state, params, (None,) * len(routes)
        )
    backend: Any = make_backend(params[0])
    with backend.use_device():
        return functional.update(backend, options, routes, grads, state, params, decay_mask)


def _is_torch() -> bool:
    return keras.backend.backend() == "torch"
