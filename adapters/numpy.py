"""MiMuon for NumPy arrays, with the same interface as the CuPy adapter."""

from __future__ import annotations

from typing import Any

import numpy as np

from mimuon.backends.numpy import NumPyBackend
from mimuon_core.arrays import Array

from .arguments import append_argument_docs
from .arrays import ArrayOptimizer

__all__ = ["MiMuon"]

_BACKEND = NumPyBackend()


@append_argument_docs
class MiMuon(ArrayOptimizer):
    """An optimizer for NumPy arrays: MiMuon for hidden matrices, and AdamW for other parameters.

    `step(grads)` updates the parameters in place.
    Each option is also an attribute, such as `lr`, which may be assigned between steps.

    Args:
        params: A list or dict of arrays, which may be nested. Matrices have shape (out, in).
        lr: The learning rate of the hidden matrices. Start with 0.02.

    Example:
        >>> import numpy as np
        >>> from mimuon.adapters.numpy import MiMuon
        >>> params = {"weight": np.zeros((4, 6)), "bias": np.zeros(4)}
        >>> optimizer = MiMuon(params, lr=0.02)
        >>> optimizer.step({"weight": np.eye(4, 6), "bias": np.ones(4)})
        >>> print(f"{params['weight'][0, 0]:.2f} {params['bias'][0]:.3f}")
        -0.02 -0.001
        >>> [(row.name, row.route) for row in optimizer.report().rows]
        [('weight', 'mimuon'), ('bias', 'adamw')]
    """

    def _get_namespace(self) -> Any:
        return np

    def _get_backend(self, x: Array) -> NumPyBackend:
        return _BACKEND

    def _to_numpy(self, x: Array) -> Array:
        return x.copy()
