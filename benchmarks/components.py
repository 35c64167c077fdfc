"""Measures scaling with model size, AdamW, the core functions and JAX's compile time.

python -m benchmarks.components
"""

import time
from functools import partial
from itertools import product

import jax
import numpy as np
import optax
import torch

import mimuon_core
from mimuon.adapters.optax import mimuon
from mimuon.adapters.torch import MiMuon
from mimuon_core.auto_tau import PROBE_INTERVAL
from study.markdown import print_table

from . import optimizers, workloads
from .measure import describe_processor, measure_peak_mebibytes, time_interleaved


def make_params_with_grads(shapes):
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def benchmark_tensor_count():
    """Time tiny tensors, for which Python and call overhead dominate."""
    rows = []
    for tensor_count in (1000, 5000):
        shapes = [(16, 8), (8, 16), (16, 16), (16,)] * (tensor_count // 4)
        named_params = [
            (f"layers.{i}.weight", p) for i, p in enumerate(make_params_with_grads(shapes))
        ]
        steps = {
            "construction": partial(MiMuon, named_params, lr=0.02),
            "step": MiMuon(named_params, lr=0.02, weight_decay=0.01).step,
            "fused AdamW's step": torch.optim.AdamW(
                make_params_with_grads(shapes), fused=True
            ).step,
        }
        seconds = time_interleaved(steps, 5, periods={"step": PROBE_INTERVAL})
        rows.append([tensor_count, *(f"{1e6 * t / tensor_count:.1f}" for t in seconds.values())])
    print_table(["µs per tensor", *steps], rows)


def benchmark_missing_gradients():
    """Each expert has three tensors. On each step, a random 10% of the experts have no gradient."""

    def make_step(expert_count, width, missing_fraction):
        shapes = [(2 * width, width), (2 * width, width), (width, 2 * width)] * expert_count
        params, rng = make_params_with_grads(shapes), np.random.default_rng(0)
        grads = [param.grad for param in params]
        optimizer = MiMuon(params, lr=0.02, weight_decay=0.01)

        def step():
            missing_experts = set(
                rng.permutation(expert_count)[: round(missing_fraction * expert_count)].tolist()
            )
            for i, (param, grad) in enumerate(zip(params, grads)):
                param.grad = None if i // 3 in missing_experts else grad
            optimizer.step()

        return step

    rows = []
    for expert_count, width in [(256, 32), (64, 128)]:
        steps = {fraction: make_step(expert_count, width, fraction) for fraction in (0, 0.1)}
        seconds = time_interleaved(steps, 7, periods=dict.fromkeys(steps, PROBE_INTERVAL))
        rows.append(
            [f"{expert_count} of width {width}", *(f"{1e3 * t:.1f}" for t in seconds.values())]
        )
    print_table(["experts, ms per step", "all gradients", "10% missing"], rows)


def benchmark_peak_memory():
    rows = []
    for matrix_count in (20, 200):
        case = workloads.make_case("", [(256, 1024)] * matrix_count)
        steps = [
            optimizers.CPU_STEP_FACTORIES[f"{name} check_every=1"](case, "cpu")
            for name in ("torch", "numpy")
        ]
        rows.append(
            [
                matrix_count,
                *(f"{[measure_peak_mebibytes(step) for _ in 'ab'][1]:.0f}" for step in steps),
            ]
        )
    print_table(["256×1024 matrices", "torch, peak MiB", "NumPy, peak MiB"], rows)


def benchmark_adamw():
    shapes = [(32000, 768), (1024, 768), *[(768,)] * 100]
    case = workloads.Case([[np.full(shape, 0.01, np.float32) for shape in shapes]])
    factories = {
        "torch.optim.AdamW": torch.optim.AdamW,
        "torch.optim.AdamW(fused=True)": partial(torch.optim.AdamW, fused=True),
        "MiMuon in torch": partial(MiMuon, lr=0.02, adamw=["*"], adamw_weight_decay=0.01),
    }
    steps = {
        name: make_optimizer(make_params_with_grads(shapes)).step
        for name, make_optimizer in factories.items()
    }
    steps["optax.adamw"] = optimizers.bind_optax_step(optax.adamw(1e-3), case)
    steps["MiMuon in optax"] = optimizers.bind_optax_step(
        mimuon(0.02, adamw=["*"], adamw_weight_decay=0.01), case
    )
    print_table(
        ["AdamW on 25M parameters", "ms"],
        [[k, f"{1e3 * t:.1f}"] for k, t in time_interleaved(steps, 7).items()],
    )


def benchmark_core_functions():
    """Time `newton_schulz` and `min_gap` against the equivalent part of a step on one matrix.

    The gap test's time is the difference between a step with it and a step without it.
    """
    libraries = {"numpy": np.asarray, "torch": torch.tensor, "optax": jax.numpy.asarray}
    step_factories = dict(
        zip(
            libraries,
            (optimizers.make_array_step, optimizers.make_torch_step, optimizers.make_optax_step),
        )
    )
    rows = []
    for library, shape in product(libraries, [(64, 256), (768, 3072)]):
        case = workloads.make_case("", [shape])
        x, make_step = (
            libraries[library](case.sets[0][0]),
            partial(step_factories[library], case, "cpu"),
        )

        def run_and_wait(function, x=x):
            with jax.enable_x64(True):
                np.asarray(function(x))

        # One cheap iteration, in a Newton-Schulz variant that needs no eigenvectors.
        minimal_options = {"ns_steps": 1, "ns_dtype": "float64"}
        steps = {
            "newton_schulz": partial(run_and_wait, mimuon_core.newton_schulz),
            "min_gap": partial(run_and_wait, mimuon_core.min_gap),
            "step": make_step(tau=0),
            "with gap test": make_step(tau=1e-30, **minimal_options),
            "without gap test": make_step(tau=0, **minimal_options),
        }
        seconds = time_interleaved(steps, 5)
        times = (
            seconds["newton_schulz"],
            seconds["step"],
            seconds["min_gap"],
            seconds["with gap test"] - seconds["without gap test"],
        )
        rows.append([library, "{}×{}".format(*shape), *(f"{1e3 * x:.3g}" for x in times)])
    print_table(["ms", "matrix", "newton_schulz", "step", "min_gap", "gap test in a step"], rows)


def benchmark_jax_compilation():
    models = {
        "100 layers of 768×768": [(768, 768)] * 100,
        "SmolLM2-135M": workloads.EXTRA_WORKLOADS["smollm2-135m-whole"],
        "LoRA": workloads.CPU_WORKLOADS["lora"],
        "tiny": workloads.CPU_WORKLOADS["tiny"],
    }
    transforms = {"optax.contrib.muon": optax.contrib.muon, "mimuon": mimuon}
    rows = []
    for (model, shapes), (name, make_transform) in product(models.items(), transforms.items()):
        params = [jax.ShapeDtypeStruct(shape[::-1], np.float32) for shape in shapes]
        transform = make_transform(0.02, weight_decay=0.01)
        state, start = jax.eval_shape(transform.init, params), time.perf_counter()
        compiled = optimizers.compile_optax_step(transform).lower(params, state, params).compile()
        temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**20
        rows.append([model, name, f"{time.perf_counter() - start:.1f}", f"{temporaries:.0f}"])
    print_table(["model", "optimizer", "trace and compile, s", "temporaries, MiB"], rows)


if __name__ == "__main__":
    print(describe_processor(), end="\n\n")
    for run_benchmark in (
        benchmark_tensor_count,
        benchmark_missing_gradients,
        benchmark_peak_memory,
        benchmark_adamw,
        benchmark_core_functions,
        benchmark_jax_compilation,
    ):
        run_benchmark()
