"""The optimizers to time. Each factory takes a `Case` and a device, and returns a step function.

That function runs one whole step and waits for the device. Steps alternate between the gradient
sets, so that the singular value gaps vary as in training. All optimizers use momentum 0.95 without
Nesterov, five Newton-Schulz steps, and weight decay.
"""

import operator
from collections import defaultdict
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle

from .mock_backend import set_gpu_kernels
from .workloads import flatten_to_matrices

OPTIONS = {"lr": 0.02, "weight_decay": 0.01}


def _compute_learning_rates(case):
    """Return each parameter's learning rate, which decays from group to group."""
    param_count = len(case.grad_sets[0])
    return [
        OPTIONS["lr"] * 0.9 ** (i // (case.group_size or param_count)) for i in range(param_count)
    ]


def _flatten_case(case):
    return case._replace(grad_sets=list(map(flatten_to_matrices, case.grad_sets)))


def _bind_torch_step(make_optimizer, case, device):
    import torch

    dtype, groups = getattr(torch, case.dtype), defaultdict(list)
    grad_sets = [
        [torch.tensor(g, dtype=dtype, device=device) for g in grads] for grads in case.grad_sets
    ]
    params = [torch.nn.Parameter(torch.full_like(g, 0.01)) for g in grad_sets[0]]
    for param, lr in zip(params, _compute_learning_rates(case)):
        groups[lr].append(param)
    optimizer = make_optimizer(
        [{"params": group_params, "lr": lr} for lr, group_params in groups.items()]
    )
    grad_iterator = cycle(grad_sets)

    def step():
        for param, grad in zip(params, next(grad_iterator)):
            param.grad = grad
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def _get_stack_layouts(arrays):
    return {str(i): "stack out in" for i, x in enumerate(arrays) if x.ndim == 3}


def make_torch_step(case, device, **options):
    from mimuon.adapters.torch import MiMuon

    return _bind_torch_step(
        partial(MiMuon, layout=_get_stack_layouts(case.grad_sets[0]), **OPTIONS, **options),
        case,
        device,
    )


def make_torch_muon_step(case, device):
    import torch

    return _bind_torch_step(
        partial(torch.optim.Muon, nesterov=False, **OPTIONS), _flatten_case(case), device
    )


def make_optimuon_step(case, device, dtype):
    import optimuon
    import torch

    options = {"ns_dtype": getattr(torch, dtype), "normuon": False, "cautious_wd": False}
    make_optimizer = partial(optimuon.Muon, nesterov=False, **options, **OPTIONS)
    return _bind_torch_step(make_optimizer, _flatten_case(case), device)


def make_dion_step(case, device):
    import dion

    return _bind_torch_step(
        partial(dion.Muon, use_triton=True, **OPTIONS), _flatten_case(case), device
    )


def make_gram_newton_schulz_step(case, device):
    import gram_newton_schulz

    options = {"nesterov": False, "gram_newton_schulz_restart_iterations": [2]}
    make_optimizer = partial(gram_newton_schulz.Muon, **options, **OPTIONS)
    return _bind_torch_step(make_optimizer, _flatten_case(case), device)


def compile_optax_step(transform):
    import jax
    import optax

    def step(params, state, grads):
        updates, state = transform.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def bind_optax_step(transform, case):
    import jax
    import optax

    if case.group_size:
        lr_ratios = [lr / OPTIONS["lr"] for lr in _compute_learning_rates(case)]
        scale_by_layer = optax.stateless(
            lambda updates, _: list(map(operator.mul, updates, lr_ratios))
        )
        transform = optax.chain(transform, scale_by_layer)
    jitted = compile_optax_step(transform)
    # Reversing the axes gives Flax's layout, but a stack's leading axis must stay first.
    transposed = [[g.mT if g.ndim == 3 else g.T for g in grads] for grads in case.grad_sets]
    grad_sets = [[jax.numpy.array(g, case.dtype) for g in grads] for grads in transposed]
    params = [jax.numpy.full_like(g, 0.01) for g in grad_sets[0]]
    carry, grad_iterator = [params, transform.init(params)], cycle(grad_sets)

    def step():
        carry[:] = jax.block_until_ready(jitted(*carry, next(grad_iterator)))

    return step


def make_optax_step(case, device, **options):
    from mimuon.adapters.optax import mimuon

    layout = dict.fromkeys(_get_stack_layouts(case.grad_sets[0]), "stack in out")
    transform = mimuon(
        OPTIONS["lr"], weight_decay=OPTIONS["weight_decay"], layout=layout, **options
    )
    return bind_optax_step(transform, case)


def make_optax_muon_step(case, device):
    import optax

    def get_dimension_numbers(g):
        input_axes = (1,) if g.ndim == 3 else tuple(range(g.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(input_axes, g.ndim - 1)

    transform = optax.contrib.muon(
        OPTIONS["lr"],
        weight_decay=OPTIONS["weight_decay"],
        nesterov=False,
        muon_weight_dimension_numbers=[get_dimension_numbers(g) for g in case.grad_sets[0]],
    )
    return bind_optax_step(transform, case)


def _get_numpy_dtype(case):
    return import_module("ml_dtypes").bfloat16 if case.dtype == "bfloat16" else case.dtype


def make_array_step(case, device, **options):
    if device == "cuda":
        import cupy as xp

        from mimuon.adapters.cupy import MiMuon
    else:
        import numpy as xp

        from mimuon.adapters.numpy import MiMuon

    grad_sets = [
        [xp.array(g.astype(_get_numpy_dtype(case))) for g in grads] for grads in case.grad_sets
    ]
    params, grad_iterator = [xp.full_like(g, 0.01) for g in grad_sets[0]], cycle(grad_sets)
    optimizer = MiMuon(params, layout=_get_stack_layouts(params), **OPTIONS, **options)

    def step():
        optimizer.step(next(grad_iterator))
        if device == "cuda":
            xp.cuda.get_current_stream().synchronize()

    return step


def enable_triton_kernels(factory):
    def make_step(case, device):
        with set_gpu_kernels(True):
            (step := factory(case, device))()
        return step

    return make_step


def make_variants(name, factory):
    return {
        name: factory,
        f"{name} check_every=1": partial(factory, check_every=1),
        f"{name} tau=0": partial(factory, tau=0),
    }


COMMON_STEP_FACTORIES = {
    "torch.optim.Muon": make_torch_muon_step,
    "optax.contrib.muon": make_optax_muon_step,
}
COMMON_STEP_FACTORIES |= make_variants("torch", make_torch_step) | make_variants(
    "optax", make_optax_step
)
CPU_STEP_FACTORIES = COMMON_STEP_FACTORIES | make_variants("numpy", make_array_step)
CPU_STEP_FACTORIES["optimuon"] = partial(make_optimuon_step, dtype="float32")
BFLOAT16_STEP_FACTORIES = {"optimuon bfloat16": partial(make_optimuon_step, dtype="bfloat16")}
BFLOAT16_STEP_FACTORIES |= make_variants(
    "torch bfloat16", partial(make_torch_step, ns_dtype="bfloat16")
)
CPU_STEP_FACTORIES |= BFLOAT16_STEP_FACTORIES
GPU_STEP_FACTORIES = COMMON_STEP_FACTORIES | make_variants("cupy", make_array_step)
GPU_STEP_FACTORIES |= {
    f"{name} kernels": enable_triton_kernels(factory)
    for name, factory in make_variants("torch", make_torch_step).items()
}
GPU_STEP_FACTORIES["torch tau=1e-8"] = partial(make_torch_step, tau=1e-8)
GPU_STEP_FACTORIES["torch tau=1e-8 kernels"] = enable_triton_kernels(
    GPU_STEP_FACTORIES["torch tau=1e-8"]
)
#: The other packages' Muons that are installed, by their module's name.
GPU_BASELINES = {
    name: factory
    for name, factory in [
        ("optimuon", partial(make_optimuon_step, dtype="bfloat16")),
        ("dion", make_dion_step),
        ("gram_newton_schulz", make_gram_newton_schulz_step),
    ]
    if find_spec(name)
}
GPU_STEP_FACTORIES |= GPU_BASELINES
DEFAULT_CONFIG_NAMES = [
    name.replace(" tau=0", "")
    for name in CPU_STEP_FACTORIES | GPU_STEP_FACTORIES
    if "tau=0" in name
]
