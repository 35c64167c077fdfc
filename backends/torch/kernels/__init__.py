"""Triton kernels. They never synchronize with the host, so a CUDA graph can capture them."""
