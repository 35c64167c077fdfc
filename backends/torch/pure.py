"""A torch backend without in-place writes, for Keras."""

from __future__ import annotations

import torch

from mimuon_core.arrays import Scalar
from mimuon_core.backend import Backend

from . import get_backend

#: These modify no argument, so they are delegated to the device's in-place backend.
_DELEGATED_NAMES = """
    bucket_bytes eigenvector_cost iteration_dtype max_matmul_length get_symmetric_cost
    compute_abs_max compute_gradient_stats compute_norm normalize scale_and_select
    mirrors_symmetric_matmul solver_bytes
    matmul symmetric_matmul evaluate_matrix_polynomial eigh svd call_in_float64
    get_dtype cast zero_nonfinite make_constant take unstack use_device copy_to_host_async
"""


class PureBackend(Backend):
    """Returns deltas and new moments, and otherwise uses the device's torch primitives."""

    def __init__(self, device: torch.device) -> None:
        delegate = get_backend(device)
        has_float64 = delegate.has_float64
        super().__init__(delegate.xp, device, on_host=delegate.on_host, has_float64=has_float64)
        vars(self).update({name: getattr(delegate, name) for name in _DELEGATED_NAMES.split()})

    @property
    def rounds_float32_matmul(self) -> bool:
        return get_backend(self.device).rounds_float32_matmul

    def is_statically_true(self, condition: Scalar) -> bool:
        """Synchronize to read `condition`. That costs less than the work that it skips."""
        return condition if isinstance(condition, bool) else bool(condition.all())
