"""The switch for GPU code that has not yet passed the conformance suite on a real GPU."""

import os


def are_gpu_kernels_requested() -> bool:
    """Return whether the environment has MIMUON_GPU_KERNELS=1."""
    return os.environ.get("MIMUON_GPU_KERNELS") == "1"
