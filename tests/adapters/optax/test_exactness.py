"""Differentiation through an update, and the accuracy of updates in half and mixed precision."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mimuon.adapters.optax import mimuon, report, restore_older, scale_by_mimuon

from ...conformance import reference
from ...matrices import assert_close, make_matrix_with_spectrum
from .test_transform import FLOAT32_OPTIONS, assert_trees_close, make_tree, run_steps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [{}, {"tau": 0}, {"tau": 1e-9}, {"method": "svd"}], ids=str)
def test_update_derivative_matches_finite_differences(options):
    rng = np.random.default_rng(0)
    grad, tangent, cotangent = (make_matrix_with_spectrum(rng, (16, 24), "flat") for _ in range(3))
    grad[:, 3] = tangent[:, 3] = 0  # a zero column, as from a dead neuron
    transform = mimuon(1.0, **FLOAT32_OPTIONS, **options)

    def project_update(t):
        grads = {"w": grad + t * tangent, "bias": jnp.zeros(3) * t}
        updates, _ = transform.update(grads, transform.init(grads))
        return (updates["w"] * cotangent).sum() + 0 * updates["bias"].sum()

    perturbed_updates = [
        -reference.orthogonalize(grad + np.float64(t) * tangent, **options) for t in (1e-6, -1e-6)
    ]
    expected = pytest.approx(
        ((perturbed_updates[0] - perturbed_updates[1]) * cotangent).sum() / 2e-6, rel=2e-3
    )
    assert jax.jit(jax.grad(project_update))(0.0) == expected
    assert jax.jvp(project_update, (0.0,), (1.0,))[1] == expected


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_multi_step_derivative_matches_float32_muon(dtype):
    def compute_loss(lr, tau, dtype):
        transform, params = (
            mimuon(lr, tau=tau, check_every=2, **FLOAT32_OPTIONS),
            make_tree(9, dtype),
        )

        def step(carry, _):
            updates, state = transform.update(*carry, carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = jax.lax.scan(step, (params, transform.init(params)), length=3)[0][0]
        return (params["up"].astype(jnp.float32) ** 2).sum()

    expected = float(jax.grad(compute_loss)(1e-3, 0, jnp.float32))
    tolerance = 1e-3 if dtype == jnp.float32 else 0.03
    assert jax.grad(compute_loss)(1e-3, "auto", dtype) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_step_is_skipped_if_squared_gradient_overflows(dtype):
    grad_sequence = [make_tree(seed, dtype) for seed in range(4)]
    grad_sequence[1]["bias"] = grad_sequence[1]["bias"].at[2].set(1e20)
    transform = optax.apply_if_finite(mimuon(0.02, weight_decay=0.1), 5)
    actual, expected = (
        run_steps(transform, sequence, make_tree(9, dtype))
        for sequence in (grad_sequence, grad_sequence[:1] + grad_sequence[2:])
    )
    assert report(actual[1]).skipped_steps == 1
    actual = optax.tree.set(actual, count=3)  # the original count includes the skipped step
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (actual, expected)))


@pytest.mark.parametrize(
    ("dtype", "options"), [(jnp.float16, {}), (jnp.bfloat16, {"momentum": 0.999})], ids=str
)
def test_options_injected_in_half_precision_match_constant_options(dtype, options):
    grads, params = (
        make_tree(0, dtype) | {"bias": jnp.zeros(8, dtype).at[0].set(1)},
        make_tree(9, dtype),
    )
    injected = optax.inject_hyperparams(mimuon)(0.02, **FLOAT32_OPTIONS, **options)
    actual, expected = (
        jax.tree.map(
            lambda a, b: np.float32(a) - np.float32(b),
            run_steps(transform, [grads], params)[0],
            params,
        )
        for transform in (injected, mimuon(0.02, **FLOAT32_OPTIONS, **options))
    )
    # The learning rate is rounded too, which may move a parameter near 0.01 by one bfloat16 ulp.
    jax.tree.map(lambda a, b: assert_close(a, b, 0.02, atol=2**-14), actual, expected)


@pytest.mark.parametrize("has_params", [False, True])
@pytest.mark.parametrize("uses_scale_by_mimuon", [False, True])
def test_float16_gradient_gives_update_in_param_precision(has_params, uses_scale_by_mimuon):
    params, grads = {"w": make_tree(9)["up"]}, {"w": make_tree(0, jnp.float16)["up"]}
    transform = mimuon(1e-6, **FLOAT32_OPTIONS)
    if uses_scale_by_mimuon:
        transform = optax.chain(scale_by_mimuon(**FLOAT32_OPTIONS), optax.scale(-1e-6))
    updates, _ = transform.update(grads, transform.init(params), params if has_params else None)
    assert_close(updates["w"], -1e-6 * reference.orthogonalize(grads["w"]))


def test_extra_arguments_are_ignored():
    for transform in (mimuon(0.02), scale_by_mimuon()):
        grads = {"w": make_tree(0)["up"]}
        _, state = transform.update(grads, transform.init(grads), grads, value=1.0, value_fn=abs)
        assert report(state).share == 1


def test_half_precision_params_work_with_optax_wrappers():
    params, grad_sequence = make_tree(9, jnp.bfloat16), [make_tree(0, jnp.bfloat16)] * 4
    inner = mimuon(1e-3)
    wrapped = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1e3), inner), 3)
    assert_trees_close(
        run_steps(wrapped, grad_sequence, params)[0], run_steps(inner, grad_sequence, params)[0], 0
    )
    state = optax.tree_map_params(inner, jnp.ones_like, inner.init(params))
    assert (state.second_moment["up"].remainder == 1).all()


def test_half_precision_requires_params_and_compensation_buffers():
    params, transform = make_tree(9, jnp.bfloat16), mimuon(0.02)
    with pytest.raises(ValueError, match="pass the parameters"):
        transform.update(params, transform.init(params))
    # Like a state of format 1, a float32 model's state has no compensation buffers.
    legacy_state = run_steps(transform, [make_tree(0)])[1]
    with pytest.raises(ValueError, match="restore_older"):
        jax.jit(transform.update)(params, legacy_state, params)
    state = restore_older(jax.eval_shape(transform.init, params), lambda _: legacy_state)
    assert transform.update(params, state, params)[1].count == 2
