"""Routes of Flax NNX models that are passed as `model`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from mimuon.adapters.optax import mimuon, report, scale_by_mimuon
from mimuon.adapters.optax.state import read_routes

RNGS = nnx.Rngs(0)


class Model(nnx.Module):
    def __init__(self, **layers):
        for name, layer in layers.items():
            setattr(self, name, layer)


def make_linear(input_width, output_width):
    return nnx.Linear(input_width, output_width, use_bias=False, rngs=RNGS)


def make_mlp(*names):
    return Model(**{name: make_linear(*x) for name, x in zip(names, [(4, 8), (8, 8), (8, 3)])})


def get_layouts(state):
    routes = [route for route in read_routes(state) if route.reason != "vector"]
    return {route.name: " ".join(route.layout) or "adamw" for route in routes}


def compute_layouts(model, wrt=nnx.Param):
    return get_layouts(mimuon(0.02, model=model).init(nnx.state(model, wrt)))


@pytest.mark.parametrize("names", [("linear1", "linear2", "linear3"), ("lm_head", "wte", "a")])
def test_last_layer_is_head_regardless_of_names(names):
    layouts = compute_layouts(make_mlp(*names))
    assert [layouts[f"{name}.kernel"] for name in names] == ["in out", "in out", "adamw"]


def test_head_is_found_after_merge_has_sorted_the_attributes():
    model = nnx.merge(*nnx.split(make_mlp("b", "c", "a")))
    assert list(compute_layouts(model).values()) == ["adamw", "in out", "in out"]


LAYER_CASES = {
    "Conv": (lambda r: nnx.Conv(8, 8, 3, use_bias=False, rngs=r), ["in in out"]),
    "ConvTranspose": (
        lambda r: nnx.ConvTranspose(8, 8, 3, transpose_kernel=True, rngs=r),
        ["in out in"],
    ),
    "LinearGeneral": (lambda r: nnx.LinearGeneral(8, (2, 8), rngs=r), ["adamw", "in out out"]),
    "Einsum": (lambda r: nnx.Einsum("bhi,hoi->bho", (2, 8, 8), rngs=r), ["stack out in"]),
    "Embed": (lambda r: nnx.Embed(9, 8, rngs=r), ["adamw"]),
    "LoRALinear": (lambda r: nnx.LoRALinear(8, 8, lora_rank=2, rngs=r), ["in out"] * 3),
    "GRUCell": (lambda r: nnx.GRUCell(8, 8, rngs=r), ["in out"] * 2),
    "MultiHeadAttention": (
        lambda r: nnx.MultiHeadAttention(2, 8, use_bias=False, rngs=r),
        ["in out out", "in in out", "in out out", "in out out"],
    ),
    "vmapped Linear": (
        lambda r: nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
            jax.random.split(r(), 3)
        ),
        ["adamw", "stack in out"],
    ),
}


@pytest.mark.parametrize("case", LAYER_CASES)
def test_layer_type_determines_layout(case):
    make_layer, expected = LAYER_CASES[case]
    model = nnx.eval_shape(
        lambda: Model(head=make_layer(rngs := nnx.Rngs(0)), last=nnx.Linear(8, 3, rngs=rngs))
    )
    assert list(compute_layouts(model).values()) == [*expected, "adamw"]


def test_subset_keeps_its_routes_in_the_model():
    model = make_mlp("a", "b", "c")
    wrt = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("c")))
    assert list(compute_layouts(model, wrt).values()) == ["in out"] * 2


def test_low_rank_factors_of_head_use_adamw():
    model = Model(
        a=make_linear(4, 8), b=nnx.LoRA(8, 2, 3, base_module=make_linear(8, 3), rngs=RNGS)
    )
    assert list(compute_layouts(model, nnx.LoRAParam).values()) == ["adamw"] * 2


def test_tied_kernel_uses_adamw():
    model = Model(a=make_linear(9, 8), b=nnx.Embed(9, 8, rngs=RNGS), c=make_linear(8, 3))
    model.a.kernel = model.b.embedding
    assert compute_layouts(model)["a.kernel"] == "adamw"


def test_scale_by_mimuon_reads_layouts_from_model():
    model = Model(a=nnx.Conv(4, 8, 3, use_bias=False, rngs=RNGS), b=make_linear(8, 3))
    state = scale_by_mimuon(model=model).init(nnx.state(model))
    assert list(get_layouts(state).values()) == ["in in out", "in out"]


def test_jitted_optimizer_with_injected_options_trains():
    model = make_mlp("linear1", "linear2", "linear3")
    transform = optax.inject_hyperparams(mimuon, ("model", "ns_steps"))(0.02, model=model)
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    result = report(optimizer.opt_state)
    assert (result.step, [row.route for row in result.rows]) == (1, ["mimuon", "mimuon", "adamw"])


def test_routes_from_takes_precedence_over_model():
    params = nnx.state(model := make_mlp("linear1", "linear2", "linear3"))
    state = mimuon(0.02).init(params)
    with pytest.raises(ValueError, match="routes_from=state"):
        mimuon(0.02, model=model).update(params, state, params)
    resumed = mimuon(0.02, model=model, routes_from=state).init(params)
    assert list(get_layouts(resumed).values()) == ["in out"] * 3


def test_invalid_model_is_rejected():
    with pytest.raises(TypeError, match=r"model must be a flax\.nnx\.Module, not a dict"):
        mimuon(0.02, model={})
    with pytest.raises(ValueError, match=r"model has no parameter 'w' of shape \(4, 8\)"):
        mimuon(0.02, model=make_mlp("a")).init({"w": jnp.ones((4, 8))})
