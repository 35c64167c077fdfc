"""Newton-Schulz, X ← aX + (bA + cA²)X with A = XXᵀ, in three equivalent variants."""

from __future__ import annotations

import math
from itertools import chain

from ..arrays import Array, get_dtype_name, get_working_dtype_name
from ..backend import MAX_SEQUENTIAL_SUM, Backend, Normalized
from .coefficients import Schedule
from .spectrum import Spectrum, compute_power, rescale_singular_values
from .variants import NewtonSchulzVariant

#: Steps that take every singular value above the cutoff to 1, for the derivative of U·Vᵀ.
_CONVERGENT_SEGMENTS: list[Schedule] = [((1.875, -1.25, 0.375),)] * 28
# Even BLAS libraries accumulate a matmul with fewer rows than this sequentially.
_MIN_BLOCKED_ROW_COUNT = 12
_MIN_BLOCK_WIDTH = 256


def orthogonalize(
    backend: Backend,
    variant: NewtonSchulzVariant,
    normalized: Normalized,
    precomputed: Array | None = None,
) -> Array:
    """Return approximately U·Vᵀ for each matrix, or `precomputed` if a gap test provided it."""
    if variant.traced_steps is not None:
        return _run_traced_loop(backend, variant, normalized)

    def iterate(x: Array) -> Array:
        first_segment, *later_segments = variant.segments or _CONVERGENT_SEGMENTS
        x = _run_gram_steps(backend, x, first_segment, normalized.divisor)
        for segment in later_segments:
            x = _run_gram_steps(backend, x, segment)
        return x

    if precomputed is None:
        return iterate(normalized.stack)
    # `precomputed` comes from eigenvectors, whose derivative is unstable, so use the iteration's.
    return backend.attach_derivative(precomputed, iterate, normalized.stack)


def orthogonalize_from_spectrum(
    backend: Backend,
    variant: NewtonSchulzVariant,
    direction: Array,
    normalized: Normalized,
    spectrum: Spectrum,
) -> Array:
    """Apply the steps as a polynomial of the singular values. For method="svd", return U·Vᵀ."""
    if not variant.segments:
        return backend.cast(compute_power(backend, direction, spectrum, 0.0), direction.dtype)
    squares = spectrum.values**2
    # The cumulative multiplier of each singular value.
    factors = 1.0 if normalized.divisor is None else 1 / normalized.divisor[..., 0]
    for a, b, c in chain.from_iterable(variant.segments):
        step_factors = a + squares * (b + c * squares)
        squares, factors = squares * step_factors**2, factors * step_factors
    return rescale_singular_values(backend, normalized.stack, spectrum, factors)


def _run_gram_steps(
    backend: Backend, x: Array, steps: Schedule, divisor: Array | None = None
) -> Array:
    """Run `steps` on the Gram matrix A, accumulate them in Q, and multiply X by Q once.

    With Z = aI + bA + cA², a step takes X to ZX, so it takes A to ZAZ and Q to ZQ. One step alone
    is the direct variant. If `divisor` is given, X = x / divisor.
    """
    symmetric_matmul, is_tall = backend.symmetric_matmul, x.shape[-2] > x.shape[-1]
    gram = _compute_gram(backend, x.mT if is_tall else x, len(steps))
    if divisor is not None:
        gram = gram / (divisor * divisor)
    q = z = backend.evaluate_matrix_polynomial(gram, *steps[0])
    for index, step in enumerate(steps[1:]):
        gram = symmetric_matmul(z, symmetric_matmul(z, gram))
        z = backend.evaluate_matrix_polynomial(gram, *step)
        # Q grows large, and rounding makes it asymmetric. Its largest errors lie in directions in
        # which X is near zero. A symmetric matmul mirrors one triangle, which moves the errors out
        # of those directions, so only the first update of Q uses one.
        q = symmetric_matmul(z, q) if index == 0 else backend.matmul(z, q)
    if divisor is not None:
        q = q / divisor
    return backend.matmul(x, q.mT) if is_tall else backend.matmul(q, x)  # keeps x's memory layout


def _compute_gram(backend: Backend, x: Array, step_count: int) -> Array:
    """Return X·Xᵀ for a wide X. Long rows are summed in blocks, to bound the rounding error."""
    xp = backend.xp
    count, m, n = x.shape
    max_length = backend.max_matmul_length
    if step_count == 1:
        max_length = max(max_length, MAX_SEQUENTIAL_SUM)
    if m < _MIN_BLOCKED_ROW_COUNT:
        max_length = min(max_length, MAX_SEQUENTIAL_SUM)
    # This balances the sums within blocks against the sum over blocks. With at least m columns
    # each, the blocks' Gram matrices take no more memory than X.
    width = max(_MIN_BLOCK_WIDTH, math.isqrt(n), m)
    if n <= max(max_length, 2 * width) or get_dtype_name(x.dtype) != "float32":
        return backend.symmetric_matmul(x, x)
    end = n - n % width
    blocks = xp.reshape(x[..., :end].mT, (-1, width, m)).mT
    gram = xp.sum(xp.reshape(backend.symmetric_matmul(blocks, blocks), (count, -1, m, m)), axis=1)
    return gram if end == n else gram + _compute_gram(backend, x[..., end:], step_count)


def _run_traced_loop(
    backend: Backend, variant: NewtonSchulzVariant, normalized: Normalized
) -> Array:
    """Run the direct variant with a traced `ns_steps`, which is unknown until run time."""
    (triples,) = variant.segments
    x = normalized.stack if normalized.divisor is None else normalized.stack / normalized.divisor
    table = backend.make_constant(triples, backend.get_dtype(get_working_dtype_name(x.dtype)))

    def run_ns_step(index: Array, x: Array) -> Array:
        return _run_gram_steps(backend, x, (table[backend.xp.minimum(index, len(triples) - 1), :],))

    return backend.fori_loop(variant.traced_steps, run_ns_step, x)
