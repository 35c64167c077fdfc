"""Each JAX device's work per step, counted without running it: python -m benchmarks.meshes

The ideal value is the work of a step on one device, divided by the number of devices.
"""

import argparse
import math
from typing import NamedTuple

import jax
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from mimuon.adapters.optax import mimuon
from study.markdown import print_table

from . import hlo
from .optimizers import compile_optax_step


class Llama(NamedTuple):
    layer_count: int
    hidden_size: int
    kv_size: int
    mlp_size: int
    device_count: int


MODELS = {"Llama-1B": Llama(16, 2048, 512, 8192, 8), "Llama-8B": Llama(32, 4096, 1024, 14336, 64)}
#: The mesh axes that shard a matrix's `hidden_size` dimension and its other dimension.
PARALLELISM = {
    "replicated": (None, None),
    "FSDP": ("data", None),
    "FSDP and TP": ("data", "tensor"),
}


def make_abstract_params(model, parallelism, *, scanned=True, axis_type=AxisType.Auto):
    """Return the parameters' shapes and shardings, without allocating memory."""
    hidden_axis, other_axis = PARALLELISM[parallelism]
    axis_sizes = {"data": model.device_count}
    if other_axis:
        tensor_axis_size = 2 ** (int(math.log2(model.device_count)) // 2)
        axis_sizes = {"data": model.device_count // tensor_axis_size, "tensor": tensor_axis_size}
    devices = jax.devices()[: model.device_count]
    mesh = jax.make_mesh(
        [*axis_sizes.values()], [*axis_sizes], (axis_type,) * len(axis_sizes), devices=devices
    )
    stack_shape = (model.layer_count,) if scanned else ()

    def make_matrix(other_size, is_output=False):
        order = slice(None, None, -1 if is_output else 1)
        spec = P(*[None] * len(stack_shape), *(hidden_axis, other_axis)[order])
        shape = (*stack_shape, *(model.hidden_size, other_size)[order])
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))

    layer = {
        "q_proj": make_matrix(model.hidden_size),
        "o_proj": make_matrix(model.hidden_size, is_output=True),
    }
    layer |= {"k_proj": make_matrix(model.kv_size), "v_proj": make_matrix(model.kv_size)}
    layer |= {"gate_proj": make_matrix(model.mlp_size), "up_proj": make_matrix(model.mlp_size)}
    layer |= {"down_proj": make_matrix(model.mlp_size, is_output=True)}
    return {"layers": layer if scanned else [layer] * model.layer_count}


def make_mimuon(params):
    is_scanned = jax.tree.leaves(params)[0].ndim == 3
    return mimuon(0.02, layout={"*": "stack in out"} if is_scanned else None)


def make_optax_muon(params):
    axes = jax.tree.map(
        lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), params
    )
    return optax.contrib.muon(0.02, nesterov=False, muon_weight_dimension_numbers=axes)


def count_device_work(make_transform, params):
    transform = make_transform(params)
    state = make_abstract_state(transform, params)
    compiled = compile_optax_step(transform).lower(params, state, params).compile()
    counts = hlo.count_program_work(compiled.as_text())
    counts["temporaries"] = compiled.memory_analysis().temp_size_in_bytes
    return counts


def make_abstract_state(transform, params):
    """Return the state's shapes and shardings. Moments are sharded like their parameters."""
    params_with_paths = jax.tree.leaves_with_path(params)
    replicated = NamedSharding(jax.tree.leaves(params)[0].sharding.mesh, P())

    def attach_sharding(path, x):
        shardings = (
            param.sharding for suffix, param in params_with_paths if path[-len(suffix) :] == suffix
        )
        return x.update(sharding=next(shardings, replicated))

    return jax.tree.map_with_path(attach_sharding, jax.eval_shape(transform.init, params))


def generate_rows(name, **kwargs):
    model = MODELS[name]
    single_device = count_device_work(
        make_mimuon, make_abstract_params(model._replace(device_count=1), "replicated")
    )
    for parallelism in PARALLELISM:
        params = make_abstract_params(model, parallelism, **kwargs)
        counts = count_device_work(make_mimuon, params)
        baseline = count_device_work(
            make_optax_muon, make_abstract_params(model, parallelism, scanned=kwargs["scanned"])
        )
        yield [
            f"{name}, {parallelism} on {model.device_count}",
            *(
                f"{counts[key] * model.device_count / single_device[key]:.2f}"
                for key in ("flops", "eigensolves")
            ),
            *(
                f"{counts[key] / 2**30:.1f}; {baseline[key] / 2**30:.1f}"
                for key in ("bytes", "temporaries")
            ),
            f"{counts['collectives']}; {baseline['collectives']}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--unscanned", action="store_true", help="one array per layer and matrix")
    parser.add_argument("--explicit", action="store_true", help="explicit mesh axes, for MiMuon")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(model.device_count for model in MODELS.values()))

    axis_type = AxisType.Explicit if args.explicit else AxisType.Auto
    header = ["per device: MiMuon; optax's Muon", "flops / ideal", "eigensolves / ideal"]
    header += ["GiB in collectives", "GiB of temporaries", "collectives"]
    kwargs = {"scanned": not args.unscanned, "axis_type": axis_type}
    print_table(header, [row for name in args.models for row in generate_rows(name, **kwargs)])


if __name__ == "__main__":
    main()
