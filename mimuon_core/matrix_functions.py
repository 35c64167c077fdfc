"""The matrix functions behind the rule, for any Array API array of shape (..., m, n)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import array_api_compat

from .arrays import FLOAT_NAMES, Array, get_dtype_name, get_working_dtype_name
from .backend import Backend
from .linalg.newton_schulz import orthogonalize
from .linalg.spectrum import compute_min_gap, compute_power, decompose
from .linalg.variants import choose_variant
from .options import Options


def min_gap(x: Array) -> Array:
    """Return each matrix's smallest difference between two singular values above 1e-6·‖x‖_F.

    Args:
        x: Real floats, of shape (..., m, n).

    Returns:
        A float64 array of shape (...), accurate to 1e-9·‖x‖_F. An entry is inf if its matrix has
        fewer than two such singular values, and NaN if the matrix is not finite.

    Example:
        >>> import numpy as np
        >>> from mimuon_core import min_gap
        >>> round(float(min_gap(np.diag([4.0, 1.5, 1.0, 0.0]))), 6)
        0.5
    """
    return _dispatch(_run_min_gap, _validate_input(x, "min_gap", needs_float64=True), None)


def newton_schulz(
    x: Array,
    *,
    ns_steps: int = Options.ns_steps,
    ns_coefficients: Any = Options.ns_coefficients,
    ns_dtype: Any = Options.ns_dtype,
) -> Array:
    """Return Muon's approximate orthogonalization of each matrix, in x's shape and dtype.

    Singular values move toward 1 but do not converge: `spectral_power(x, 0)` is the exact U·Vᵀ.
    The result does not depend on the scale of `x`.

    Args:
        x: Real floats, of shape (..., m, n).
        ns_steps: The number of Newton-Schulz steps, from 1 to 100.
        ns_coefficients: "jordan", "polar_express", a triple (a, b, c), or one triple per step.
        ns_dtype: The dtype of the iteration. None is float32, or float64 for a float64 `x`.

    Example:
        >>> import numpy as np
        >>> from mimuon_core import newton_schulz
        >>> singular_values = newton_schulz(np.diag([100.0, 10.0, 1.0])).diagonal()
        >>> bool(np.all((singular_values > 0.6) & (singular_values < 1.3)))
        True
    """
    if ns_dtype is None:
        ns_dtype = (
            "float64" if get_dtype_name(getattr(x, "dtype", None)) == "float64" else "float32"
        )
    options = Options.checked(
        {"lr": 0, "ns_steps": ns_steps, "ns_coefficients": ns_coefficients, "ns_dtype": ns_dtype}
    )
    x = _validate_input(x, "newton_schulz", needs_float64=options.ns_dtype == "float64")
    return x if 0 in x.shape else _dispatch(_run_newton_schulz, x, options)


def spectral_power(x: Array, alpha: float) -> Array:
    """Return the paper's G(x, α) = U·Σ^α·Vᵀ for each matrix, in x's shape and dtype.

    Singular values up to 1e-6·‖x‖_F are dropped. MiMuon's two branches are α = 0 and α = 1.

    Args:
        x: Real floats, of shape (..., m, n).
        alpha: The exponent α, which must be finite.

    Example:
        >>> import numpy as np
        >>> from mimuon_core import spectral_power
        >>> spectral_power(np.diag([9.0, 4.0]), 0.5).diagonal().round(6).tolist()
        [3.0, 2.0]
    """
    x, alpha = _validate_input(x, "spectral_power", needs_float64=True), float(alpha)
    if not math.isfinite(alpha):
        raise ValueError(f"alpha must be a finite number, not {alpha}.")
    return x if 0 in x.shape else _dispatch(_run_spectral_power, x, alpha)


def _run_min_gap(backend: Backend, x: Array, _: None) -> Array:
    xp, batch_shape = backend.xp, tuple(x.shape[:-2])
    if 0 in x.shape:
        return xp.full(batch_shape, math.inf, dtype=xp.float64, device=backend.device)
    spectrum = decompose(backend, _to_stack(backend, x), compute_vectors=False)
    return xp.reshape(compute_min_gap(backend, spectrum), batch_shape)


def _run_newton_schulz(backend: Backend, x: Array, options: Options) -> Array:
    stack = _to_stack(backend, x)
    variant = choose_variant(backend, options, x.shape[-2:], stack.dtype)
    normalized = backend.normalize(stack, variant.dtype)
    return _from_stack(backend, x, orthogonalize(backend, variant, normalized))


def _run_spectral_power(backend: Backend, x: Array, alpha: float) -> Array:
    stack = _to_stack(backend, x)
    spectrum = decompose(backend, stack, compute_vectors=True)
    return _from_stack(backend, x, compute_power(backend, stack, spectrum, alpha))


def _dispatch(function: Callable[..., Array], x: Array, argument: Any) -> Array:
    """Call `function(backend, x, argument)` with the best installed backend for `x`."""
    runner = _find_library_runner(array_api_compat.array_namespace(x).__name__)
    if runner is None:
        return function(Backend.of(x), x, argument)
    return runner(function, x, argument)


@cache
def _find_library_runner(namespace: str) -> Callable[..., Array] | None:
    library = namespace.removeprefix("array_api_compat.").partition(".")[0]
    for entry in entry_points(group="mimuon.backends", name=library):
        return entry.load()
    return None


def _validate_input(x: Array, caller: str, *, needs_float64: bool) -> Array:
    xp = array_api_compat.array_namespace(x)
    if x.ndim < 2:
        raise ValueError(f"{caller} takes matrices, of shape (..., m, n), not {tuple(x.shape)}.")
    if array_api_compat.is_numpy_array(x) and hasattr(x, "mask"):
        raise TypeError(f"{caller} does not support masked arrays; pass x.filled(0).")
    if get_dtype_name(x.dtype) not in FLOAT_NAMES:
        raise TypeError(
            f"{caller} takes real floats, not {get_dtype_name(x.dtype)}; convert x first."
        )
    if needs_float64 and not Backend.of(x).has_float64:
        raise ValueError(
            f"{caller} needs float64, which is not available for this array. In JAX, call it "
            "inside `with jax.enable_x64(True):`. Otherwise move the array to the CPU."
        )
    # A subclass may override the operators, as np.matrix does.
    return xp.asarray(x) if array_api_compat.is_numpy_array(x) else x


def _to_stack(backend: Backend, x: Array) -> Array:
    x = backend.cast(x, backend.get_dtype(get_working_dtype_name(x.dtype)))
    return backend.xp.reshape(x, (-1, *x.shape[-2:]))


def _from_stack(backend: Backend, x: Array, stack: Array) -> Array:
    return backend.xp.reshape(backend.cast(stack, x.dtype), x.shape)
