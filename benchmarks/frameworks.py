"""Times MiMuon against the Muon of MLX or Keras: python -m benchmarks.frameworks mlx|keras

All run in float32, with weight decay and Nesterov. KERAS_BACKEND selects Keras's backend.
"""

import argparse
from itertools import cycle
from statistics import geometric_mean

import numpy as np

from mimuon_core.auto_tau import PROBE_INTERVAL
from study.markdown import print_table

from . import workloads
from .measure import describe_processor, time_interleaved

OPTIONS = {"learning_rate": 0.02, "weight_decay": 0.01, "nesterov": True}
#: Keras's Muon does not support convolutions. MLX's Linux build is too slow for larger models.
WORKLOADS = {
    "keras": {
        name: workloads.CPU_WORKLOADS[name]
        for name in ("gpt2-small", "smollm2-135m", "lora", "tiny")
    },
    "mlx": {
        "width-384": workloads.make_llama_shapes(1, 384, 384, 128, 1024),
        "convolutions": workloads.make_resnet_shapes((1, 1), bottleneck=False),
        "lora": workloads.CPU_WORKLOADS["lora"],
        "tiny": workloads.CPU_WORKLOADS["tiny"],
    },
}


def make_param_name(index):
    return f"block_{index}_q_proj"  # so that no parameter is routed as an output head


def make_mlx_steps(grad_sets):
    import mlx.core as mx
    from mlx.optimizers import Muon

    from mimuon.adapters.mlx import MiMuon

    def to_channels_last(x):
        return mx.array(np.ascontiguousarray(np.moveaxis(x, 1, -1)))

    def make_step(optimizer):
        named_grads = [
            {make_param_name(i): to_channels_last(g) for i, g in enumerate(grads)}
            for grads in grad_sets
        ]
        params, grad_iterator = (
            {n: mx.full_like(g, 0.01) for n, g in named_grads[0].items()},
            cycle(named_grads),
        )

        def step():
            params.update(optimizer.apply_gradients(next(grad_iterator), params))
            mx.eval(params, optimizer.state)

        return step

    return {"mimuon": make_step(MiMuon(**OPTIONS)), "baseline": make_step(Muon(**OPTIONS))}


def make_keras_steps(grad_sets):
    import keras

    from mimuon.adapters.keras import MiMuon

    def make_step(optimizer):
        gradients = [
            [keras.ops.convert_to_tensor(g.T.copy()) for g in grads] for grads in grad_sets
        ]
        variables = [
            keras.Variable(np.full(g.shape, 0.01, np.float32), name=make_param_name(i))
            for i, g in enumerate(gradients[0])
        ]
        optimizer.build(variables)
        bind_step = (
            bind_keras_jax_step if keras.backend.backend() == "jax" else bind_keras_torch_step
        )
        return bind_step(optimizer, variables, cycle(gradients))

    mimuon, baseline = MiMuon(**OPTIONS), keras.optimizers.Muon(**OPTIONS)
    return {"mimuon": make_step(mimuon), "baseline": make_step(baseline)}


def bind_keras_torch_step(optimizer, variables, grad_iterator):
    """Return a step that calls the optimizer as `Model.fit` does on torch."""
    import torch

    return torch.no_grad()(lambda: optimizer.apply(next(grad_iterator), variables))


def bind_keras_jax_step(optimizer, variables, grad_iterator):
    """Return a step that calls the optimizer as `Model.fit` does on JAX."""
    import jax

    jitted = jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2))
    carry = [[x.value.copy() for x in group] for group in (variables, optimizer.variables)]

    def step():
        carry[:] = jax.block_until_ready(jitted(carry[1], next(grad_iterator), carry[0]))

    return step


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=WORKLOADS)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS["mlx"] | workloads.CPU_WORKLOADS | workloads.EXTRA_WORKLOADS],
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(arguments)

    default_workloads = WORKLOADS[args.framework]
    all_workloads, step_factories = (
        workloads.CPU_WORKLOADS | workloads.EXTRA_WORKLOADS | default_workloads,
        {"mlx": make_mlx_steps, "keras": make_keras_steps},
    )
    rows, ratios = [], []
    for name in args.workloads or default_workloads:
        steps = step_factories[args.framework](
            workloads.make_case(name, all_workloads[name]).grad_sets
        )
        seconds = time_interleaved(steps, args.rounds, periods={"mimuon": PROBE_INTERVAL})
        ratios.append(seconds["baseline"] / seconds["mimuon"])
        rows.append([name, *(f"{1e3 * x:.0f}" for x in seconds.values()), f"{ratios[-1]:.2f}"])
    print(describe_processor(), end="\n\n")
    rows.append(["geometric mean", "", "", f"{geometric_mean(ratios):.2f}"])
    print_table(["workload", "MiMuon, ms", "built-in Muon, ms", "times as fast"], rows)


if __name__ == "__main__":
    main()
