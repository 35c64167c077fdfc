"""MiMuon for CuPy arrays."""

from __future__ import annotations

from typing import Any

import cupy

from mimuon.backends.cupy import CuPyBackend, get_backend
from mimuon_core.arrays import Array

from .arguments import append_argument_docs
from .arrays import ArrayOptimizer

__all__ = ["MiMuon"]


@append_argument_docs
class MiMuon(ArrayOptimizer):
    """An optimizer for CuPy arrays: MiMuon for hidden matrices, and AdamW for other parameters.

    `step(grads)` updates the parameters in place, on the current stream of each array's device.
    Each option is also an attribute, such as `lr`, which may be assigned between steps.

    Args:
        params: A list or dict of arrays, which may be nested. Matrices have shape (out, in).
        lr: The learning rate of the hidden matrices. Start with 0.02.

    Example:
        >>> import cupy
        >>> from mimuon.adapters.cupy import MiMuon
        >>> weight, grad = cupy.ndarray((4, 6), "float32"), cupy.ndarray((4, 6), "float32")
        >>> weight.fill(0.0)
        >>> grad.fill(1.0)
        >>> optimizer = MiMuon({"weight": weight}, lr=0.02)
        >>> optimizer.step({"weight": grad})
        >>> bool((weight < 0).all()), optimizer.report().step
        (True, 1)
    """

    def _get_namespace(self) -> Any:
        return cupy

    def _get_backend(self, x: Array) -> CuPyBackend:
        return get_backend(x.device.id)

    def _to_numpy(self, x: Array) -> Array:
        return cupy.asnumpy(x)
