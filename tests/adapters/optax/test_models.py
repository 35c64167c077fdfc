"""Routing, training and checkpointing of Flax, Equinox and Haiku models."""

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from mimuon.adapters.optax import mimuon, report

from ...conformance import reference
from ...matrices import assert_close

pytestmark = pytest.mark.slow

TOKENS = np.arange(10).reshape(2, 5)


def get_matrix_shapes(state):
    """Return the (out, in) matrix shapes of each parameter that is routed to MiMuon."""
    shapes = {}
    for row in report(state).rows:
        if row.route == "mimuon":
            shapes.setdefault(row.parameter, []).append(row.shape)
    return shapes


def make_attention_shapes(prefix, layer_count=1):
    qkv_shapes = {
        f"{prefix}.{name}.kernel": [(6, 8)] * layer_count for name in ("query", "key", "value")
    }
    return qkv_shapes | {f"{prefix}.out.kernel": [(8, 6)] * layer_count}


class LinenBlock(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadAttention(2, qkv_features=6, use_bias=self.use_bias, name="attn")(
            nn.LayerNorm()(x)
        )
        return x + nn.Dense(8, self.use_bias)(nn.Conv(12, (3,), use_bias=self.use_bias)(x)), None


class LinenModel(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, tokens):
        x, _ = LinenBlock(self.use_bias, name="first")(nn.Embed(11, 8)(tokens))
        scanned = nn.scan(LinenBlock, {"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = scanned(self.use_bias)(x, None)
        return nn.Dense(11, name="head")(nn.Conv(4, (3, 3))(x[..., None]))


def assert_loss_decreases(params, compute_loss, apply_updates=optax.apply_updates):
    transform = mimuon(0.02, weight_decay=0.01)
    state = transform.init(params)

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(compute_loss)(params)
        updates, state = transform.update(grads, state, params)
        return loss, apply_updates(params, updates), state

    losses = []
    for _ in range(8):
        loss, params, state = step(params, state)
        losses.append(loss)
    assert losses[-1] < losses[0]
    return state


@pytest.mark.parametrize("use_bias", [True, False])
def test_linen_model_is_routed_and_trains(use_bias):
    model = LinenModel(use_bias)
    params = jax.jit(model.init)(jax.random.key(0), TOKENS)["params"]
    expected = (
        make_attention_shapes("first.attn")
        | make_attention_shapes("ScanLinenBlock_0.attn", 3)
        | {"Conv_0.kernel": [(4, 9)]}
    )
    for block, layer_count in [("first", 1), ("ScanLinenBlock_0", 3)]:
        expected |= {
            f"{block}.Conv_0.kernel": [(12, 24)] * layer_count,
            f"{block}.Dense_0.kernel": [(8, 12)] * layer_count,
        }
    assert get_matrix_shapes(mimuon(0.02).init(params)) == expected
    if use_bias:
        state = assert_loss_decreases(
            flax.core.freeze(params), lambda p: (model.apply({"params": p}, TOKENS) ** 2).mean()
        )
        assert get_matrix_shapes(state) == expected


def test_flax_serialization_preserves_state():
    params = {"w": jnp.eye(3, 4), "bias": jnp.ones(4)}
    transform = mimuon(0.02)
    _, state = transform.update(params, transform.init(params))
    restored = flax.serialization.from_bytes(
        transform.init(params), flax.serialization.to_bytes(state)
    )
    np.testing.assert_equal(
        *jax.device_get([transform.update(params, s) for s in (restored, state)])
    )


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attn = nnx.MultiHeadAttention(2, 8, 6, decode=False, keep_rngs=False, rngs=rngs)
        self.norm, self.fc = (
            nnx.LayerNorm(8, rngs=rngs),
            nnx.Linear(8, 8, use_bias=False, rngs=rngs),
        )

    def __call__(self, x):
        return x + self.fc(self.attn(self.norm(x)))


class NnxModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table, self.conv = nnx.Embed(11, 8, rngs=rngs), nnx.Conv(8, 8, 3, rngs=rngs)
        self.layers = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.head = nnx.Linear(8, 11, rngs=rngs)

    def __call__(self, tokens):
        apply = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(apply(self.conv(self.table(tokens)), self.layers))


def test_nnx_optimizer_resumes_exactly_through_orbax(tmp_path):
    transform = mimuon(0.02, weight_decay=0.01, check_every=4)

    def make_model_and_optimizer():
        return (model := NnxModel()), nnx.Optimizer(model, transform, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: (m(TOKENS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    uninterrupted, resumed = make_model_and_optimizer(), make_model_and_optimizer()
    first_loss = [step(*uninterrupted) for _ in range(3)][0]  # noqa: RUF015
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(uninterrupted))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "saved", nnx.state(resumed)))
    for _ in range(6):
        assert step(*resumed) == step(*uninterrupted) < first_loss
    np.testing.assert_equal(
        *jax.device_get([jax.tree.leaves(nnx.state(x)) for x in (uninterrupted, resumed)])
    )
    expected = make_attention_shapes("layers.attn", 3) | {
        "conv.kernel": [(8, 24)],
        "layers.fc.kernel": [(8, 8)] * 3,
    }
    assert get_matrix_shapes(resumed[1].opt_state) == expected


def test_orbax_restores_state_without_matrices(tmp_path):
    state = mimuon(0.02).init({"bias": jnp.ones(3)})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        assert report(checkpointer.restore(tmp_path / "saved", state)) == report(state)


class EquinoxModel(eqx.Module):
    table: eqx.nn.Embedding
    attn: eqx.nn.MultiheadAttention
    conv: eqx.nn.Conv1d
    scanned: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 7)
        self.table, self.head = (
            eqx.nn.Embedding(11, 8, key=keys[0]),
            eqx.nn.Linear(8, 11, key=keys[1]),
        )
        self.attn = eqx.nn.MultiheadAttention(2, 8, qk_size=3, vo_size=3, key=keys[2])
        self.conv = eqx.nn.Conv1d(8, 8, 3, key=keys[3])
        self.scanned = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 12, 1, key=key))(keys[4:])

    def __call__(self, tokens):
        x = jax.vmap(self.table)(tokens)
        layers, static = eqx.partition(self.scanned, eqx.is_array)
        x = self.conv(self.attn(x, x, x).T).mean(1)
        return self.head(
            jax.lax.scan(lambda x, layer: (x + eqx.combine(layer, static)(x), None), x, layers)[0]
        )


def test_equinox_model_is_routed_and_trains():
    params, static = eqx.partition(EquinoxModel(), eqx.is_array)
    state = assert_loss_decreases(
        params, lambda p: (eqx.combine(p, static)(TOKENS[0]) ** 2).mean(), eqx.apply_updates
    )
    assert get_matrix_shapes(state) == {
        **{f"attn.{name}_proj.weight": [(6, 8)] for name in ("query", "key", "value")},
        "attn.output_proj.weight": [(8, 6)],
        "conv.weight": [(8, 24)],
        "scanned.layers.0.weight": [(12, 8)] * 3,
        "scanned.layers.1.weight": [(8, 12)] * 3,
    }


def test_equinox_layer_uses_torch_layout_and_accepts_model_as_decay_mask():
    model = eqx.nn.MLP(4, 2, 16, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    mask = jax.tree.map(lambda x: x.ndim == 2, params)
    transform = mimuon(
        1.0, lr_scaling="original", weight_decay=0.5, weight_decay_mask=mask, ns_dtype="float32"
    )
    # Users pass the unfiltered model as `params`.
    updates, _ = transform.update(params, transform.init(params), model)
    weight = model.layers[0].weight
    assert_close(updates.layers[0].weight, -2 * reference.orthogonalize(weight) - 0.5 * weight)
    with pytest.raises(TypeError, match=r"eqx\.filter"):
        transform.init(model)


def test_haiku_model_is_routed_and_trains():
    import haiku as hk

    class LM(hk.Module):
        def __call__(self, tokens):
            def apply_block(x):
                return x + hk.Linear(8)(jax.nn.relu(hk.Linear(12)(hk.LayerNorm(-1, True, True)(x))))

            x = hk.Conv1D(8, 3)(hk.Embed(11, 8)(tokens))
            x = hk.experimental.layer_stack(3)(apply_block)(x)
            return hk.Linear(11, name="lm_head")(x)

    model = hk.without_apply_rng(hk.transform(lambda tokens: LM(name="lm")(tokens)))
    params = model.init(jax.random.key(0), TOKENS)
    state = assert_loss_decreases(params, lambda p: (model.apply(p, TOKENS) ** 2).mean())
    assert sorted(get_matrix_shapes(state).values()) == [[(8, 12)] * 3, [(8, 24)], [(12, 8)] * 3]


def test_routes_from_keeps_saved_routes_that_differ_from_defaults(tmp_path):
    params = {"lm/lm_head": {"w": jnp.eye(4, 6)}}
    legacy_transform = mimuon(0.02, layout={"*": "in out"})  # the route in release 0.1.0
    _, saved_state = legacy_transform.update(params, legacy_transform.init(params))
    with pytest.raises(ValueError, match="routes_from"):
        jax.jit(mimuon(0.02).update)(params, saved_state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"optimizer": saved_state})
        checkpointer.wait_until_finished()
        transform = mimuon(0.02, routes_from=checkpointer.restore(tmp_path / "saved"))
        state = checkpointer.restore(tmp_path / "saved", {"optimizer": transform.init(params)})
    np.testing.assert_equal(
        *jax.device_get(
            [
                transform.update(params, state["optimizer"]),
                legacy_transform.update(params, saved_state),
            ]
        )
    )
