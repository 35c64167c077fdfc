"""Singular values of a stack of matrices, their gap, and functions of them."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..arrays import Array, get_dtype_name
from ..backend import Backend

#: Singular values up to this fraction of the Frobenius norm count as zero.
ZERO_CUTOFF = 1e-6


class Spectrum(NamedTuple):
    """The decomposition of X/‖X‖_F, in float64."""

    values: Array  # singular values, ascending; NaN if X is not finite or the solver failed
    vectors: Array | None  # singular vectors of the smaller dimension, as columns, if requested
    norm: Array  # ‖X‖_F


def decompose(backend: Backend, x: Array, *, compute_vectors: bool) -> Spectrum:
    """Return the spectrum of each matrix, from the eigenvalues of its float64 Gram matrix.

    Squaring costs half the digits, which leaves an error of about 1e-10·‖X‖_F at the cutoff.
    """
    if compute_vectors and get_dtype_name(x.dtype) == "float64":
        # The Gram matrix's eigenvectors are exact to float32 only.
        x, norm = _normalize_float64(backend, x.mT if x.shape[-2] > x.shape[-1] else x)
        values, vectors = backend.svd(_zero_nonfinite_matrices(backend, norm, x))
        return _validate_spectrum(backend, values**2, vectors, norm)
    return decompose_gram(backend, *compute_gram(backend, x), compute_vectors=compute_vectors)


def compute_gram(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Return the smaller Gram matrix of X/‖X‖_F, and ‖X‖_F, both in float64.

    The Gram matrix is zero if X is not finite.
    """
    xp, scale = backend.xp, 1.0
    # Squares of narrower floats always fit in float64, and scaling them first would round.
    if get_dtype_name(x.dtype) == "float64":
        x, scale = _normalize_float64(backend, x)
    x = backend.cast(x, xp.float64)
    x = x.mT if x.shape[-2] > x.shape[-1] else x
    gram = backend.symmetric_matmul(x, x)
    del x  # frees the largest temporary
    trace = xp.sum(xp.linalg.diagonal(gram), axis=-1)
    gram = gram / _replace_zeros(backend, trace)[:, None, None]
    return _zero_nonfinite_matrices(backend, trace, gram), xp.sqrt(trace) * scale


def decompose_gram(
    backend: Backend, gram: Array, norm: Array, *, compute_vectors: bool
) -> Spectrum:
    """Return the spectrum from the results of `compute_gram`, with one call of the eigensolver."""
    return _validate_spectrum(backend, *backend.eigh(gram, compute_vectors=compute_vectors), norm)


def _normalize_float64(backend: Backend, x: Array) -> tuple[Array, Array]:
    x, norm, divisor = backend.normalize(x, x.dtype)
    return x if divisor is None else x / divisor, norm


def compute_min_gap(backend: Backend, spectrum: Spectrum) -> Array:
    """Return the smallest difference of two nonzero singular values; inf with fewer than two.

    It is NaN if the values are.
    """
    xp, values = backend.xp, spectrum.values
    next_values = xp.concat([values[:, 1:], values[:, :1] + math.inf], axis=-1)
    gaps = xp.where(values <= ZERO_CUTOFF, math.inf, next_values - values)
    return xp.min(gaps, axis=-1) * _replace_zeros(backend, spectrum.norm)


def compute_power(backend: Backend, x: Array, spectrum: Spectrum, alpha: float) -> Array:
    """Return G(X, α) = U Σ^α Vᵀ over the nonzero singular values, in float64."""
    xp, values = backend.xp, spectrum.values
    norm = _replace_zeros(backend, spectrum.norm)[:, None, None]
    factors = xp.where(values <= ZERO_CUTOFF, 0.0, _replace_zeros(backend, values) ** (alpha - 1))
    result = rescale_singular_values(backend, backend.cast(x, xp.float64) / norm, spectrum, factors)
    return result * norm**alpha if alpha else result


def rescale_singular_values(
    backend: Backend, x: Array, spectrum: Spectrum, factors: Array
) -> Array:
    """Return X with each singular value multiplied by its factor: U·diag(factors)·Uᵀ·X."""
    left = backend.cast(spectrum.vectors, x.dtype)
    q = backend.symmetric_matmul(left * backend.cast(factors, x.dtype)[:, None, :], left)
    return backend.matmul(x, q.mT) if x.shape[-2] > x.shape[-1] else backend.matmul(q, x)


def _validate_spectrum(
    backend: Backend, squares: Array, vectors: Array | None, norm: Array
) -> Spectrum:
    # Some solvers fail silently. Their eigenvalues then do not sum to the trace, which is 1 or 0.
    xp = backend.xp
    error = xp.abs(xp.sum(squares, axis=-1) - xp.astype(norm > 0, xp.float64))
    is_valid = xp.isfinite(norm) & (error < 1e-8)
    values = xp.sqrt(xp.where(squares < 0, 0.0, squares))
    return Spectrum(xp.where(is_valid[:, None], values, math.nan), vectors, norm)


def _replace_zeros(backend: Backend, divisor: Array) -> Array:
    return backend.xp.where(divisor == 0, 1.0, divisor)


def _zero_nonfinite_matrices(backend: Backend, norm: Array, x: Array) -> Array:
    # Given NaN, solvers may raise, hang or return wrong finite values.
    is_finite = backend.xp.isfinite(norm)
    if backend.is_statically_true(is_finite):
        return x
    return backend.xp.where(is_finite[:, None, None], x, 0.0)
