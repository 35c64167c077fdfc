"""Selection among the equivalent Newton-Schulz variants: direct, Gram and spectral.

It depends on flop counts, never on timings or values, so a resumed run selects the same variants.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays import Scalar, get_dtype_name
from ..backend import Backend
from ..options import Options
from .coefficients import Schedule, compute_amplification, get_coefficients, make_schedule

# The steps of one segment multiply the Gram matrix's rounding error by the square of their
# `compute_amplification`. With Jordan's coefficients, these limits allow three steps in float32
# and two in half precision. Each further step increases the error tenfold: with five, it is up to
# 1.5% in float32, at low rank and for any shape.
_MAX_GRAM_AMPLIFICATION = {"float64": 1000.0, "float32": 50.0, "float16": 16.0, "bfloat16": 12.0}
# Exactly symmetric matmuls allow three steps in float16 too. On nearly constant matrices, the
# measured error is up to 2.6% from this `min_dim` on. Below it, the error reaches 9%.
_MIN_MIRRORED_DIM = 256
# One matmul applies the whole polynomial, so all steps amplify its rounding error.
_MAX_SPECTRAL_AMPLIFICATION = 2000.0
# The Gram variant is selected only below this fraction of the direct variant's flops.
_MAX_GRAM_FLOP_RATIO = 0.95


class NewtonSchulzVariant(NamedTuple):
    """How to compute Newton-Schulz for a bucket. docs/speed.md compares the variants."""

    dtype: Any
    #: The steps, split into segments that each use one Gram matrix. The direct variant has one
    #: step per segment, and method="svd" has no segments.
    segments: list[Schedule]
    #: The spectral variant: a gap test also computes eigenvectors, which replace the iteration.
    uses_eigenvectors: bool = False
    #: The number of steps, if it is an array. `segments` then holds the table of coefficients.
    traced_steps: Scalar | None = None
    outputs_first: bool = True  # whether the rows are the outputs; only NorMuon reads it


def get_iteration_dtype(backend: Backend, options: Options, dtype: Any) -> Any:
    """Return the Newton-Schulz dtype for matrices whose working dtype is `dtype`."""
    default = "float64" if get_dtype_name(dtype) == "float64" else backend.iteration_dtype
    return backend.get_dtype(options.ns_dtype or default)


def choose_variant(
    backend: Backend, options: Options, shape: tuple[int, ...], dtype: Any
) -> NewtonSchulzVariant:
    """Return the cheapest sufficiently accurate variant for this matrix shape and working dtype."""
    if options.method == "svd":
        return NewtonSchulzVariant(dtype, segments=[], uses_eigenvectors=True)
    is_float64 = get_dtype_name(dtype) == "float64"
    ns_dtype = get_iteration_dtype(backend, options, dtype)
    precision = get_dtype_name(ns_dtype)
    if not isinstance(options.ns_steps, int):
        return NewtonSchulzVariant(
            ns_dtype, [get_coefficients(options.ns_coefficients)], traced_steps=options.ns_steps
        )

    steps = make_schedule(options.ns_coefficients, options.ns_steps)
    direct: list[Schedule] = [(step,) for step in steps]
    if precision == "float32" and backend.rounds_float32_matmul:
        return NewtonSchulzVariant(ns_dtype, direct)

    min_dim, max_dim = sorted(shape)
    symmetric_cost = backend.get_symmetric_cost(min_dim)

    def count_segment_flops(step_count: int) -> float:
        # A segment computes X·Xᵀ and Q·X once. On the Gram matrix, its first step takes one matmul,
        # and each later step four. From the third step on, one of the four is not symmetric.
        general_count = max(0, step_count - 2)
        symmetric_count = 4 * step_count - 3 - general_count
        gram_cost = symmetric_cost * symmetric_count + general_count
        return 2 * min_dim**2 * (max_dim * (1 + symmetric_cost) + min_dim * gram_cost)

    def count_flops(segments: list[Schedule]) -> float:
        return sum(count_segment_flops(len(segment)) for segment in segments)

    is_mirrored = precision == "float16" and backend.mirrors_symmetric_matmul
    is_mirrored &= min(shape) >= _MIN_MIRRORED_DIM
    gram_segments = _split_into_segments(
        steps, _MAX_GRAM_AMPLIFICATION["float32" if is_mirrored else precision]
    )
    is_gram_cheaper = count_flops(gram_segments) < _MAX_GRAM_FLOP_RATIO * count_flops(direct)
    segments = gram_segments if is_gram_cheaper else direct

    spectral_flops = (
        min_dim**3 * (backend.eigenvector_cost + 2 * symmetric_cost) + 2 * min_dim**2 * max_dim
    )
    is_accurate = (
        precision == "float32"
        and not is_float64
        and compute_amplification(steps) <= _MAX_SPECTRAL_AMPLIFICATION
    )
    # In a compiled loop, steps with and without a gap test must return the same structure.
    is_spectral_allowed = is_accurate and (
        options.runs_gap_test_every_step or not backend.loops_over_chunks
    )
    return NewtonSchulzVariant(
        ns_dtype,
        segments,
        uses_eigenvectors=is_spectral_allowed and spectral_flops < count_flops(segments),
    )


def _split_into_segments(steps: Schedule, max_amplification: float) -> list[Schedule]:
    """Split `steps` greedily into the longest segments within `max_amplification`."""
    segments = [steps[:1]]
    for step in steps[1:]:
        extended = (*segments[-1], step)
        if compute_amplification(extended) <= max_amplification:
            segments[-1] = extended
        else:
            segments.append((step,))
    return segments
