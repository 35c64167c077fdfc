"""Scenarios for four CPU devices, which must be configured before JAX starts."""

import math
import re

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import hlo, meshes
from mimuon.adapters.optax import mimuon, report

from ...forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ...matrices import assert_close, make_gaussian_arrays

SHAPES = {"experts": (8, 12, 20), "rows": (16, 12), "columns": (16, 12), "bias": (16,)}
SHAPES |= {"layer.0.up": (12, 20), "layer.1.up": (12, 20), "layer.2.up": (12, 20)}
STACK_AXIS_SPECS = {"experts": P("x"), "rows": P("x"), "columns": P(None, "x"), "bias": P("x")}
MATRIX_AXIS_SPECS = STACK_AXIS_SPECS | {"experts": P(None, None, "x"), "rows": P()}
LAYER_SPECS = {f"layer.{i}.up": P("y", "x") for i in range(3)}
OPTIONS = FORCE_FALLBACK_OPTIONS | {"weight_decay": 0.1, "momentum": 0.5}
AXIS_TYPES = (AxisType.Auto, AxisType.Explicit)
SINGLE_DEVICE_CACHE = {}


def make_transform(shapes, **options):
    layout = {"experts": "stack in out"} if "experts" in shapes else None
    return mimuon(0.1, layout=layout, **OPTIONS | options)


def run_steps(transform, update, distribute, shapes):
    rng, update = np.random.default_rng(0), jax.jit(update)
    params, all_updates = distribute(make_gaussian_arrays(rng, shapes)), []
    state = transform.init(params)
    for step in range(6):
        updates, state = update(
            distribute(make_gaussian_arrays(rng, shapes, 0.01 / 2**step)), state, params
        )
        all_updates.append(updates)
    return all_updates, state, lambda: update.lower(params, state, params).compile().as_text()


def run_on_single_device(shapes, **options):
    if (key := str((shapes, options))) not in SINGLE_DEVICE_CACHE:
        transform = make_transform(shapes, **options)
        SINGLE_DEVICE_CACHE[key] = run_steps(transform, transform.update, jax.device_put, shapes)
    return SINGLE_DEVICE_CACHE[key]


def make_mesh(*types, **sizes):
    return jax.make_mesh([*sizes.values()], [*sizes], (types * len(sizes))[: len(sizes)])


def assert_matches_single_device(mesh, specs, **options):
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    shapes = {name: SHAPES[name] for name in specs}
    transform = make_transform(shapes, **options)
    updates, state, get_hlo_text = run_steps(
        transform, transform.update, lambda tree: jax.device_put(tree, shardings), shapes
    )
    expected, expected_state, _ = run_on_single_device(shapes, **options)
    jax.tree.map(assert_close, updates, expected)
    # The stored names of the running gradient-norm fractions and the norm-growth counters.
    jax.tree.map(assert_close, state.tracker.usual_shares, expected_state.tracker.usual_shares)
    np.testing.assert_array_equal(state.tracker.votes, expected_state.tracker.votes)
    assert 0 < report(state).share == report(expected_state).share < 1
    for name, sharding in shardings.items():
        second_moment = [state.second_moment[name]] if name == "bias" else []
        for x in (updates[-1][name], state.momentum[name], *second_moment):
            assert x.sharding.is_equivalent_to(sharding, x.ndim), (mesh, name, x.sharding)
    return get_hlo_text


def check_sharded_results_match_single_device():
    assert_matches_single_device(make_mesh(AxisType.Auto, x=4), MATRIX_AXIS_SPECS, check_every=2)
    assert_matches_single_device(
        make_mesh(AxisType.Explicit, x=4), MATRIX_AXIS_SPECS, check_every=2
    )
    assert_matches_single_device(make_mesh(AxisType.Auto, x=4), {"experts": P()})
    extension_options = {"normuon": True, "cautious_weight_decay": True, "split": {"rows": 2}}
    assert_matches_single_device(
        make_mesh(AxisType.Auto, x=4), STACK_AXIS_SPECS, **extension_options
    )


def check_unscanned_layers_on_2d_mesh_match_single_device():
    for types in [(AxisType.Auto,), (AxisType.Explicit,), AXIS_TYPES[::-1]]:
        assert_matches_single_device(
            make_mesh(*types, x=2, y=2), LAYER_SPECS | {"rows": P("x", "y"), "columns": P()}
        )


def check_sharded_stack_is_not_moved():
    def get_max_collective_bytes(get_hlo_text):
        result_types = re.findall(rf"= (.*?) (?:{'|'.join(hlo.COLLECTIVES)})\(", get_hlo_text())
        return max(map(hlo.compute_type_bytes, result_types), default=0)

    matrix_bytes = 4 * math.prod(SHAPES["experts"][1:])
    for mesh, spec in [
        (make_mesh(AxisType.Auto, x=4), P("x")),
        (make_mesh(AxisType.Auto, data=2, expert=2), P("expert")),
        (make_mesh(AxisType.Auto, data=2, y=2), P("y")),
        (make_mesh(AxisType.Explicit, x=2, y=2), P(("y", "x"))),
    ]:
        # Replicas divide the work, so they exchange their results. No other matrices are sent.
        max_bytes = 4 * matrix_bytes if "data" in mesh.shape else matrix_bytes / 4
        assert (
            get_max_collective_bytes(assert_matches_single_device(mesh, {"experts": spec}))
            <= max_bytes
        )


def check_experts_are_not_moved_when_init_is_traced():
    sharding = NamedSharding(make_mesh(AxisType.Auto, x=4), P("x"))
    params = {"experts": jax.ShapeDtypeStruct(SHAPES["experts"], "float32", sharding=sharding)}
    counts = meshes.count_device_work(make_transform, params)
    assert counts["bytes"] < 4 * math.prod(SHAPES["experts"][1:]), counts


def check_update_inside_shard_map_matches_single_device():
    """Each device has complete experts, and a separate state for them."""
    shapes = {"experts": SHAPES["experts"]}
    transform = make_transform(shapes, tau=1e-5, check_every=2)

    def run_two_steps(params):
        state = transform.init(params)
        for _ in range(2):
            updates, state = transform.update(params, state, params)
        return updates

    params = make_gaussian_arrays(np.random.default_rng(0), shapes)
    expected = jax.jit(run_two_steps)(params)
    for mesh in (make_mesh(AxisType.Explicit, x=4), make_mesh(AxisType.Auto, x=2, y=2)):
        mapped = jax.shard_map(
            run_two_steps, mesh=mesh, axis_names={"x"}, in_specs=P("x"), out_specs=P("x")
        )
        sharded = jax.device_put(params, NamedSharding(mesh, P("x")))
        jax.tree.map(assert_close, jax.jit(mapped)(sharded), expected)


def check_shard_map_accepts_replicated_params_with_per_device_gradients():
    transform, params = mimuon(0.1), {"w": np.ones((4, 6), np.float32)}
    grads = make_gaussian_arrays(np.random.default_rng(0), {"w": (4 * 4, 6)})

    def compute_updates(grads):
        return transform.update(grads, transform.init(params), params)[0]["w"]

    mesh = make_mesh(AxisType.Auto, x=4)
    mapped = jax.shard_map(compute_updates, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(mapped)(grads)[4:8], compute_updates({"w": grads["w"][4:8]}))


def check_vmap_of_grad_matches_single_device():
    mesh, params = (
        make_mesh(AxisType.Auto, x=4),
        {"w": jax.random.normal(jax.random.key(0), (8, 12))},
    )
    injected = optax.inject_hyperparams(mimuon, static_args="ns_steps")(0.1, tau=1e-5)

    def sum_first_update_row(params):
        return injected.update(params, injected.init(params), params)[0]["w"][0].sum()

    derivative = jax.jit(jax.vmap(jax.grad(sum_first_update_row)))
    ensemble = {"w": np.stack([params["w"], params["w"] ** 2])}
    sharded = jax.device_put(ensemble, NamedSharding(mesh, P(None, "x")))
    jax.tree.map(assert_close, derivative(sharded), derivative(ensemble))


def check_work_is_balanced_across_devices():
    model = meshes.Llama(layer_count=6, hidden_size=128, kv_size=32, mlp_size=512, device_count=4)
    single_device = meshes.count_device_work(
        meshes.make_mimuon, meshes.make_abstract_params(model._replace(device_count=1), "FSDP")
    )
    assert single_device["eigensolves"] == 42
    baseline = meshes.count_device_work(
        meshes.make_optax_muon, meshes.make_abstract_params(model, "FSDP")
    )
    for parallelism, scanned in [("FSDP", True), ("FSDP and TP", True), ("replicated", False)]:
        params = meshes.make_abstract_params(model, parallelism, scanned=scanned)
        counts = meshes.count_device_work(meshes.make_mimuon, params)
        for key in ("flops", "eigensolves"):
            assert counts[key] <= 1.2 * single_device[key] / 4, (parallelism, counts)
        assert counts["collectives"] < 2 * 42, (parallelism, counts)  # under two per matrix
        if parallelism == "FSDP":  # the margins grow with the model and the mesh
            assert counts["bytes"] < baseline["bytes"] / 8, (counts, baseline)
            assert counts["temporaries"] < 2 * single_device["temporaries"] / 3, (
                counts,
                single_device,
            )


SCENARIOS = [
    check_sharded_results_match_single_device,
    check_unscanned_layers_on_2d_mesh_match_single_device,
    check_sharded_stack_is_not_moved,
    check_experts_are_not_moved_when_init_is_traced,
    check_update_inside_shard_map_matches_single_device,
    check_shard_map_accepts_replicated_params_with_per_device_gradients,
    check_vmap_of_grad_matches_single_device,
    check_work_is_balanced_across_devices,
]

if __name__ == "__main__":
    assert jax.device_count() == 4
    force_norm_growth().start()
    for scenario in SCENARIOS:
        scenario()
