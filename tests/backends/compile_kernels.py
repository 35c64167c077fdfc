"""Compiles every kernel as a real step would launch it, with no GPU. The interpreter must be off.

Triton specializes a kernel on its arguments' values, so a handwritten signature would prove little.
"""

import re
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.mock_backend import mock_torch_backend
from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch.kernels import eigenvalues, elementwise, symmetric

#: The limit for sm_86 and sm_89, which have the least of the GPUs that run the kernels.
MAX_SHARED_MEMORY_BYTES = 99 * 1024
ELEMENTWISE_KERNELS = {name for name in vars(elementwise) if name.endswith("_kernel")}


def compile_launches(capability, function):
    """Return the name and PTX of each kernel that `function` launches. None of them runs."""
    kernels, run = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **keywords):
        kernels.append(run(kernel, *arguments, warmup=True, **keywords))

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(JITFunction, "run", compile_only):
        function()
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= MAX_SHARED_MEMORY_BYTES
    return [(kernel.name, kernel.asm["ptx"]) for kernel in kernels]


def run_step(dtype, dim_size, **options):
    params = [torch.zeros(shape, dtype=dtype) for shape in [(64, dim_size), (dim_size,)]]
    for param in params:
        param.requires_grad_().grad = torch.zeros_like(param)
    with mock_torch_backend("fused"), warnings.catch_warnings(action="ignore"):
        MiMuon(params, lr=0.02, **options).step()


def check_step_uses_vector_loads(capability, dtype, **options):
    launches = compile_launches(capability, partial(run_step, dtype, 128, **options))
    assert {name for name, _ in launches} > ELEMENTWISE_KERNELS
    for name, ptx in launches:
        if name in ELEMENTWISE_KERNELS:
            assert re.search(r"ld\.global\.v[24]\.", ptx), (name, dtype)


def check_symmetric_kernel_uses_tensor_cores(capability):
    wide, square = torch.zeros(2, 512, 1024).half(), torch.zeros(2, 512, 512).half()
    calls = [partial(symmetric.symmetric_matmul, x, x) for x in (wide, wide.mT.contiguous().mT)]
    calls.append(partial(symmetric.evaluate_matrix_polynomial, square, 3.4, -4.8, 2.0))
    for call in calls:
        ((_, ptx),) = compile_launches(capability, call)
        assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx), "no 16-byte prefetch"
        assert ("wgmma" if capability == 90 else "mma.sync") in ptx


def check_eigensolver_stays_in_float64(dim_size):
    gram = torch.zeros(2, dim_size, dim_size, dtype=torch.float64)
    for _, ptx in compile_launches(90, partial(eigenvalues.compute_eigenvalues, gram)):
        assert ".approx" not in ptx
        assert ".f32" not in ptx


if __name__ == "__main__":
    check_step_uses_vector_loads(90, torch.float32)
    check_step_uses_vector_loads(90, torch.bfloat16, nesterov=True)
    check_step_uses_vector_loads(80, torch.float16, nesterov=True)
    compile_launches(80, partial(run_step, torch.float32, 77, tau=1e-8, criterion="norm"))
    check_symmetric_kernel_uses_tensor_cores(90)
    check_symmetric_kernel_uses_tensor_cores(80)
    for size in (1, 64):  # Triton makes a constant of any argument that equals 1
        check_eigensolver_stays_in_float64(size)
