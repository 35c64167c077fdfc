"""Routing of named axes, heuristic routes, and states whose route reasons differ by release."""

from collections import namedtuple
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from mimuon.adapters.optax import mimuon, report
from mimuon.adapters.optax.state import encode_routes, find_routes
from mimuon.adapters.serialization import decode_routes_json

Axis = namedtuple("Axis", "name size")
VOCAB, EMBED, MLP = Axis("vocab", 50), Axis("embed", 16), Axis("mlp", 24)
HEADS, HEAD_SIZE, DEPTH = Axis("heads", 2), Axis("head_size", 4), Axis("depth", 3)


@jax.tree_util.register_pytree_node_class
@dataclass
class NamedArray:
    """A fake of haliax's class of this name, as are `Linear`, `Embedding` and `Stacked` below."""

    array: jax.Array
    axes: tuple

    def tree_flatten(self):
        return (self.array,), self.axes

    @classmethod
    def tree_unflatten(cls, axes, children):
        return cls(*children, axes)


class Linear(eqx.Module):
    weight: NamedArray
    In: object = eqx.field(static=True)
    Out: object = eqx.field(static=True)


class Embedding(eqx.Module):
    weight: NamedArray
    Vocab: Axis = eqx.field(static=True)


class Stacked(eqx.Module):
    stacked: dict
    Block: Axis = eqx.field(static=True)


def make_named_array(*axes):
    return NamedArray(jnp.ones([axis.size for axis in axes]), axes)


def get_routes(state):
    return decode_routes_json(find_routes(state))


def get_layouts(params, **options):
    """Return each parameter's layout, or its route reason if it is routed to AdamW."""
    state = mimuon(0.02, **options).init(params)
    return {route.name: " ".join(route.layout) or route.reason for route in get_routes(state)}


def test_named_axes_determine_layouts():
    attention_axes = (HEADS, HEAD_SIZE)
    layer = {
        "q": Linear(make_named_array(DEPTH, *attention_axes, EMBED), EMBED, attention_axes),
        "o": Linear(make_named_array(DEPTH, *attention_axes, EMBED), attention_axes, EMBED),
        "up": Linear(make_named_array(DEPTH, EMBED, MLP), EMBED, MLP),
        "gain": make_named_array(DEPTH, EMBED),
        "raw": make_named_array(DEPTH, MLP, EMBED),
    }
    model = {
        "a": Embedding(make_named_array(VOCAB, EMBED), VOCAB),
        "b": Stacked(layer, DEPTH),
        "c": Linear(make_named_array(VOCAB, EMBED), EMBED, VOCAB),
        "d": make_named_array(Axis("position", 9), EMBED),
    }
    assert get_layouts(model) == {
        "a.weight.0": "embedding",
        "b.stacked.q.weight.0": "stack out out in",
        "b.stacked.o.weight.0": "stack in in out",
        "b.stacked.up.weight.0": "stack in out",
        "b.stacked.gain.0": "vector",
        "b.stacked.raw.0": "stack in out",
        "c.weight.0": "head",
        "d.0": "embedding?",
    }


def test_ambiguous_named_axes_raise_with_layout_hint():
    model = {"w": make_named_array(DEPTH, HEADS, HEAD_SIZE, EMBED)}  # the shape of a convolution
    with pytest.raises(ValueError, match=r"several ways.*Pass layout=\{'w.0'"):
        get_layouts(model)
    assert get_layouts(model, layout={"w.0": "stack in in out"}) == {"w.0": "stack in in out"}


def test_output_layer_is_detected_by_name_or_marked_heuristic():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
            self.linear_out = nnx.Linear(8, 3, use_bias=False, rngs=rngs)

    def get_heuristic_flags(params):
        return [(row.route, row.is_guess) for row in report(mimuon(0.02).init(params)).rows]

    assert get_heuristic_flags(nnx.state(Model(nnx.Rngs(0)))) == [("mimuon", True), ("adamw", True)]
    mlp = eqx.nn.MLP(4, 3, 8, 1, use_bias=False, use_final_bias=False, key=jax.random.key(0))
    assert get_heuristic_flags(eqx.filter(mlp, eqx.is_array)) == [("mimuon", True)] * 2


def make_heuristic_model():
    """Return a model with one parameter per heuristic reason, and release 0.2.0's reasons."""
    model = {
        "a": eqx.nn.Linear(4, 6, use_bias=False, key=jax.random.key(0)),
        "b": jnp.eye(6, 8),
        "fc": {"kernel": jnp.eye(8, 3)},
        "shared": {"w": jnp.eye(9, 4)},
    }
    return model, ["module", "shape", "head", "embedding"]


def replace_reasons(state, reasons):
    new_routes = [
        replace(route, reason=x) for route, x in zip(get_routes(state), reasons, strict=True)
    ]
    return state._replace(routes=encode_routes(new_routes))


def test_orbax_loads_legacy_state_without_heuristic_suffixes(tmp_path):
    model, reasons = make_heuristic_model()
    initial_state = mimuon(0.02).init(model)
    assert all(row.is_guess for row in report(initial_state).rows)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", replace_reasons(initial_state, reasons))
        checkpointer.wait_until_finished()
        loaded = checkpointer.restore(tmp_path / "saved", initial_state)
    assert [row.reason for row in report(loaded).rows] == reasons


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_update_accepts_different_reasons_but_rejects_different_splits(wrap):
    model, transform = {"w": jnp.eye(4, 6)}, mimuon(0.02)
    state, update = transform.init(model), wrap(transform.update)
    expected, _ = update(model, state, model)
    updates, _ = update(model, replace_reasons(state, ["different reason"]), model)
    np.testing.assert_array_equal(updates["w"], expected["w"])
    with pytest.raises(ValueError, match="other routes"):
        update(model, mimuon(0.02, split={"w": 2}).init(model), model)
