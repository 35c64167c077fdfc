"""Test matrices, and a comparison in the Frobenius norm."""

import numpy as np

#: Newton-Schulz in float32 against float64, in relative Frobenius norm. This is the documented
#: bound. The iteration amplifies rounding errors by up to 485, which matters most at low rank.
TOLERANCE = 2e-3

SPECTRA = {
    "flat": lambda n: np.linspace(1, 0.2, n),
    "power law": lambda n: np.arange(1.0, n + 1) ** -1.5,
    "five decades": lambda n: np.logspace(0, -5, n),
    "rank 3": lambda n: np.array([1, 0.3, 0.01, *[0] * n])[:n],
    "rank 1": lambda n: np.eye(n)[0],
}


def make_orthonormal(rng, row_count, column_count):
    return np.linalg.qr(rng.standard_normal((row_count, column_count)))[0]


def make_matrix_with_spectrum(rng, shape, spectrum="power law", norm=0.1):
    """Return a float32 matrix whose singular values are `spectrum`.

    If `spectrum` is a key of `SPECTRA`, the values are scaled to the Frobenius norm `norm`.
    """
    min_dim = min(shape)
    if isinstance(spectrum, str):
        spectrum = SPECTRA[spectrum](min_dim)
        spectrum = spectrum * (norm / np.linalg.norm(spectrum))
    left, right = make_orthonormal(rng, shape[0], min_dim), make_orthonormal(rng, shape[1], min_dim)
    return ((left * spectrum) @ right.T).astype(np.float32)


def make_gaussian_arrays(rng, shapes, std=0.01):
    return {name: (std * rng.standard_normal(s)).astype(np.float32) for name, s in shapes.items()}


def make_zero_arrays(shapes):
    return {name: np.zeros(shape) for name, shape in shapes.items()}


def assert_close(actual, expected, tolerance=TOLERANCE, atol=0.0):
    """Check that ‖actual − expected‖ ≤ tolerance · ‖expected‖ + atol."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error, norm = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    assert error <= tolerance * norm + atol, (
        f"error {error:.3g} for an expected value of norm {norm:.3g}"
    )
