"""The optax adapter, combined with optax's wrappers and JAX's function transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mimuon.adapters.optax import metrics, mimuon, report, scale_by_mimuon

from ...conformance import reference
from ...matrices import assert_close, make_gaussian_arrays, make_matrix_with_spectrum

pytestmark = pytest.mark.slow

SHAPES = {"up": (8, 20), "down": (20, 8), "bias": (8,)}


def make_tree(seed, dtype=jnp.float32):
    return jax.tree.map(
        lambda x: jnp.asarray(x, dtype), make_gaussian_arrays(np.random.default_rng(seed), SHAPES)
    )


def run_steps(transform, grad_sequence, params=None):
    params = make_tree(99) if params is None else params
    state, update = transform.init(params), jax.jit(transform.update)
    for grads in grad_sequence:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def assert_trees_close(actual, expected, tolerance=1e-4):
    jax.tree.map(lambda a, b: assert_close(a, b, tolerance), actual, expected)


FLOAT32_OPTIONS = {"ns_dtype": "float32"}  # a GPU would default to half precision


def test_zero_tau_matches_optax_muon():
    grad_sequence = [make_tree(seed) for seed in range(5)]
    transform = mimuon(
        0.02, tau=0, lr_scaling="original", weight_decay=0.1, adamw_lr_ratio=1, **FLOAT32_OPTIONS
    )
    baseline = optax.contrib.muon(0.02, nesterov=False, weight_decay=0.1, adam_b2=0.95)
    with jax.default_matmul_precision("highest"):
        assert_trees_close(
            run_steps(transform, grad_sequence)[0], run_steps(baseline, grad_sequence)[0]
        )


def test_adamw_with_schedule_matches_optax_adamw():
    grad_sequence, schedule = (
        [make_tree(seed) for seed in range(5)],
        optax.linear_schedule(0.02, 0.001, 4),
    )
    transform = mimuon(schedule, adamw=["*"], adamw_lr_ratio=1, adamw_weight_decay=0.1)
    baseline = optax.adamw(schedule, b2=0.95, weight_decay=0.1)
    assert_trees_close(
        run_steps(transform, grad_sequence)[0], run_steps(baseline, grad_sequence)[0], 1e-5
    )


def test_scale_by_mimuon_returns_orthogonalized_update_and_rejects_vectors():
    grads = {"embedding": make_tree(0)["up"]}  # `mimuon` would route this name to AdamW
    transform = scale_by_mimuon(**FLOAT32_OPTIONS)
    updates, state = transform.update(grads, transform.init(grads))
    assert_close(updates["embedding"], reference.orthogonalize(grads["embedding"]))
    assert report(state).share == 1
    with pytest.raises(ValueError, match=r"'bias' of shape \(8,\) is not a matrix"):
        transform.init(make_tree(0))


def test_scale_by_mimuon_composes_with_partition_and_chain():
    matrix_transform = optax.chain(scale_by_mimuon(), optax.scale(-0.02))
    labels = {"up": "matrix", "down": "matrix", "bias": "other"}
    transform = optax.partition(
        {"matrix": matrix_transform, "other": optax.adam(1e-3, b2=0.95)}, labels
    )
    params, state = run_steps(transform, [make_tree(0), make_tree(1)])
    assert_trees_close(params, run_steps(mimuon(0.02), [make_tree(0), make_tree(1)])[0])
    assert [row.name for row in report(state).rows] == ["down", "up"]


@pytest.mark.parametrize("is_callable", [False, True])
def test_weight_decay_mask_selects_decayed_params(is_callable):
    mask = {"up": True, "down": False, "bias": False}
    transform = mimuon(
        0.5,
        weight_decay=1,
        adamw_weight_decay=1,
        weight_decay_mask=(lambda _: mask) if is_callable else mask,
    )
    params, _ = run_steps(transform, [jax.tree.map(jnp.zeros_like, make_tree(0))])
    assert_trees_close(params, make_tree(99) | {"up": make_tree(99)["up"] / 2}, 1e-7)


@pytest.mark.parametrize("tau", [0, np.inf, "auto"])
@pytest.mark.parametrize("nonfinite_value", [np.inf, np.nan])
def test_apply_if_finite_skips_nonfinite_gradients(tau, nonfinite_value):
    grad_sequence, transform = [make_tree(seed) for seed in range(6)], mimuon(0.02, tau=tau)
    grad_sequence[2]["up"] = grad_sequence[2]["up"].at[1, 2].set(nonfinite_value)
    wrapped = optax.apply_if_finite(transform, 5)
    np.testing.assert_equal(
        *(
            jax.device_get(run_steps(wrapped, s)[0])
            for s in (grad_sequence, grad_sequence[:2] + grad_sequence[3:])
        )
    )
    assert run_steps(wrapped, grad_sequence)[1].total_notfinite == 1


def test_eager_update_warns_on_skipped_steps_and_raises_after_100():
    transform, params = mimuon(0.02, tau=0), make_tree(0)
    nan_grads, state = params | {"down": params["down"] * np.nan}, transform.init(params)

    def skip_steps(state, count):
        for _ in range(count):
            state = transform.update(nan_grads, state, params)[1]
        return state

    if jax.default_backend() == "cpu":  # on a GPU, skipped steps are counted without a warning
        with pytest.warns(RuntimeWarning, match=r"skipped a step.*\(in 'down'\)") as caught:
            state = skip_steps(state, 99)
        assert len(caught) == 99
        with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="100 steps in a row"):
            skip_steps(state, 1)
    else:
        state = skip_steps(state, 99)
    counts = jax.jit(metrics)(state)
    assert (counts["mimuon/step"], counts["mimuon/skipped_steps"]) == (0, 99)


def test_update_rejects_untraced_state_with_nan_momentum():
    transform, params = mimuon(0.02, tau=0), make_tree(0)
    state = transform.update(params, transform.init(params), params)[1]
    state = state._replace(momentum=state.momentum | {"up": state.momentum["up"] * np.nan})
    with pytest.raises(ValueError, match=r"'up'.*'momentum' holds NaN"):
        transform.update(params, state, params)
    with pytest.raises(ValueError, match=r"'up'.*'momentum' holds NaN"):
        jax.jit(lambda grads: transform.update(grads, state, params))(params)


def test_weight_decay_and_momentum_follow_schedules():
    grad_sequence, decay = (
        [make_tree(seed) for seed in range(4)],
        optax.linear_schedule(2.0, 0.0, 4),
    )
    transform = mimuon(0.1, adamw=["*"], adamw_lr_ratio=1, adamw_weight_decay=decay)
    baseline = optax.inject_hyperparams(optax.adamw)(0.1, b2=0.95, weight_decay=decay)
    assert_trees_close(
        run_steps(transform, grad_sequence)[0], run_steps(baseline, grad_sequence)[0], 1e-5
    )

    schedules = {"weight_decay": decay, "momentum": optax.linear_schedule(0.0, 0.8, 4)}
    expected_param, momentum = np.asarray(make_tree(99)["up"]), 0
    for step, grads in enumerate(grad_sequence):
        momentum = 0.2 * step * momentum + (1 - 0.2 * step) * grads["up"]
        expected_param = (1 - 0.1 * (2 - 0.5 * step)) * expected_param - 0.1 * momentum
    assert_close(
        run_steps(mimuon(0.1, tau=np.inf, **schedules), grad_sequence)[0]["up"],
        expected_param,
        1e-5,
    )


def test_eigensolver_failure_produces_nan_update(monkeypatch):
    monkeypatch.setattr(
        jax.lax.linalg, "eigh", lambda x, **_: (x, jnp.zeros(x.shape[:-1], x.dtype))
    )
    # No other test uses check_every=123, so the update is retraced with the mocked eigh.
    assert np.isnan(run_steps(mimuon(0.02, check_every=123), [make_tree(0)])[0]["up"]).all()


def test_injected_hyperparameters_apply_without_retrace():
    transform = optax.inject_hyperparams(mimuon)(
        learning_rate=0.1, tau=0.0, momentum=0.0, **FLOAT32_OPTIONS
    )
    params, grads, traces = make_tree(99), make_tree(0), []
    state = transform.init(params)

    @jax.jit
    def update(state):
        traces.append(None)
        return transform.update(grads, state, params)

    orthogonal = reference.orthogonalize(grads["up"])
    for new_hyperparams, expected in [
        ({}, -0.1 * orthogonal),
        ({"learning_rate": 0.5}, -0.5 * orthogonal),
        ({"tau": 1.0}, -0.5 * grads["up"]),
        ({"tau": 1e-9, "ns_steps": 2}, -0.5 * reference.orthogonalize(grads["up"], ns_steps=2)),
        ({"tau": np.inf}, -0.5 * grads["up"]),
    ]:
        state.hyperparams.update(
            {k: 0 * state.hyperparams[k] + v for k, v in new_hyperparams.items()}
        )
        updates, state = update(state)
        assert_close(updates["up"], expected)
    assert len(traces) == 1
    assert report(state).share == 3 / 5


@pytest.mark.parametrize(("tau", "gap_test_count"), [("auto", 0), (1e-9, 3)])
def test_injected_default_check_every_depends_on_tau(tau, gap_test_count):
    transform = optax.inject_hyperparams(mimuon)(0.02, tau=tau, tau_ratio=0.1)
    states = [run_steps(transform, map(make_tree, range(count)))[1] for count in (1, 2, 3)]
    assert len({report(state).rows[1].gap for state in states} - {None}) == gap_test_count
    assert states[0].hyperparams["tau_ratio"] == np.float32(0.1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_injected_defaults_match_constant_options(dtype):
    grad_sequence, params = [make_tree(seed, dtype) for seed in range(4)], make_tree(99, dtype)
    injected = optax.inject_hyperparams(mimuon, hyperparam_dtype=jnp.float32)(
        0.02, **FLOAT32_OPTIONS
    )
    tolerance = 1e-4 if dtype == jnp.float32 else 2**-8  # results may differ by one bfloat16 ulp
    assert_trees_close(
        run_steps(injected, grad_sequence, params)[0],
        run_steps(mimuon(0.02, **FLOAT32_OPTIONS), grad_sequence, params)[0],
        tolerance,
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("is_x64", [False, True])
def test_state_keeps_structure_under_scan_and_wrappers(dtype, is_x64):
    inner = mimuon(optax.constant_schedule(0.02), check_every=2, weight_decay=0.1)
    transform = optax.apply_if_finite(optax.MultiSteps(inner, 2), 3)
    with jax.enable_x64(is_x64):
        params, grads = (
            make_tree(99),
            jax.tree.map(lambda *x: jnp.stack(x), *(make_tree(s) for s in range(6))),
        )
        _, state = jax.lax.scan(
            lambda s, g: transform.update(g, s, params)[::-1], transform.init(params), grads
        )[::-1]
        assert report(state).rows[1].orthogonalized_steps == 3

        params, state = make_tree(99, dtype), inner.init(make_tree(99, dtype))
        output_shapes = jax.eval_shape(inner.update, params, state, params)
        assert jax.tree.map(lambda x: (x.shape, x.dtype), output_shapes) == jax.tree.map(
            lambda x: (x.shape, x.dtype), (params, state)
        )


@pytest.mark.parametrize("options", [{}, {"check_every": 2}, {"method": "svd"}], ids=str)
def test_vmap_over_ensemble_matches_loop(options):
    rng = np.random.default_rng(0)
    members = np.stack(
        [
            [make_matrix_with_spectrum(rng, (8, 20), s) for _ in "ab"]
            for s in ("flat", "five decades", "flat")
        ]
    )
    transform = mimuon(1.0, tau=1e-4, momentum=0.0, **FLOAT32_OPTIONS, **options)

    @jax.jit
    def run_two_steps(member):
        grads = {"a": member[0], "b": member[1]}
        return jax.lax.scan(
            lambda s, _: transform.update(grads, s)[::-1], transform.init(grads), length=2
        )

    states, updates = jax.vmap(run_two_steps)(members)
    for i, member in enumerate(members):
        assert_trees_close(jax.tree.map(lambda x, i=i: x[i], updates), run_two_steps(member)[1])
        assert report(jax.tree.map(lambda x, i=i: x[i], states)).share == (i != 1)
    with pytest.raises(ValueError, match="ensemble"):
        report(states)


def test_update_supports_strict_promotion_and_differentiation():
    transform, grads = mimuon(0.02, weight_decay=0.1, tau=1.0), make_tree(0)

    def sum_updates(scale):
        updates, _ = transform.update(
            jax.tree.map(lambda g: scale * g, grads), transform.init(grads), grads
        )
        return updates["up"].sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(sum_updates, 1.0)
    assert jax.grad(sum_updates)(1.0) == pytest.approx(-0.001 * float(grads["up"].sum()), rel=1e-4)


def test_traced_matmul_count_is_independent_of_layer_count():
    def count_matmuls(layer_count):
        params = [jax.ShapeDtypeStruct((768, 768), jnp.float32)] * layer_count
        transform = mimuon(0.02)
        return str(
            jax.make_jaxpr(transform.update)(params, jax.eval_shape(transform.init, params))
        ).count("dot_general")

    assert count_matmuls(100) == count_matmuls(200)


def test_concurrent_batched_eigensolver_calls_do_not_deadlock():
    """jaxlib's batched LAPACK call deadlocks if every thread of the pool is running one."""
    params = {f"w{dim_size}": jnp.ones((6, dim_size, 300)) for dim_size in (190, 192, 194, 196)}
    grads = make_gaussian_arrays(np.random.default_rng(0), jax.tree.map(jnp.shape, params))
    transform = mimuon(0.02, layout={"*": "stack in out"}, check_every=2)
    if jax.default_backend() == "cpu":
        lowered = jax.jit(transform.update).lower(grads, transform.init(params)).as_text()
        solver_calls = [line for line in lowered.splitlines() if "lapack_dsyevd" in line]
        assert solver_calls
        assert all(": (tensor<1x" in line for line in solver_calls)
    assert report(run_steps(transform, [grads] * 3, params)[1]).share == 1


@pytest.mark.parametrize("has_params", [False, True])
def test_auto_tau_without_params_is_muon_and_report_notes_it(has_params):
    transform, params = mimuon(0.02, momentum=0.0), {"w": make_tree(0)["up"]}
    grad_scales = jnp.array([1.0] * 70 + [1e-4] * 10)

    def step(state, grad_scale):
        grads = {"w": -grad_scale * params["w"]}
        return transform.update(grads, state, params if has_params else None)[::-1]

    final_report = report(jax.lax.scan(step, transform.init(params), grad_scales)[0])
    assert final_report.rows[0].plain_steps == (8 if has_params else 0)
    assert final_report.inflating is (True if has_params else None)
    assert ("was not given the parameters" in final_report.note) != has_params


def test_tree_map_params_maps_only_moments():
    transform = mimuon(0.02, adamw=["down"])
    state = optax.tree_map_params(transform, lambda x: x + 1, transform.init(make_tree(0)))
    assert (state.momentum["up"] == 1).all()
    assert (state.second_moment["down"] == 1).all()
    assert state.count == 0


def set_future_version(state):
    (route_bytes,) = state.routes.values()
    return state._replace(routes={"mimuon_format_4": route_bytes})


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("make_state", "grads", "message"),
    [
        (lambda: optax.adam(1).init(make_tree(0)), {}, "not saved by MiMuon"),
        (lambda: set_future_version(mimuon(1).init(make_tree(0))), {}, "version 4.*Upgrade"),
        (lambda: mimuon(1).init(make_tree(0) | {"up": jnp.ones((20, 8))}), {}, "another model"),
        (lambda: mimuon(1, adamw=["up"]).init(make_tree(0)), {}, "other routes"),
        (
            lambda: mimuon(1).init(make_tree(0)),
            {"up": np.ones((3, 3))},
            r"'up' .* has shape \(3, 3\)",
        ),
    ],
)
def test_incompatible_state_or_gradient_is_rejected(wrap, make_state, grads, message):
    with pytest.raises(ValueError, match=message):
        wrap(mimuon(1).update)(make_tree(0) | grads, make_state(), make_tree(0))


def test_errors_name_invalid_argument():
    with pytest.raises(ValueError, match=r"^learning_rate must be"):
        mimuon(-1)
    with pytest.raises(TypeError, match=r"'w' .* complex64"):
        mimuon(1).init({"w": jnp.ones((2, 2), jnp.complex64)})
    with pytest.raises(ValueError, match="pass the parameters"):
        mimuon(1, weight_decay=0.1).update(make_tree(0), mimuon(1).init(make_tree(0)))
    with pytest.raises(ValueError, match="no MiMuon state"):
        report(optax.adam(1).init(make_tree(0)))


def test_adamw_lr_ratio_accepts_schedule():
    grad_sequence, ratio = (
        [make_tree(seed) for seed in range(4)],
        optax.linear_schedule(1.0, 0.1, 3),
    )
    transform = mimuon(0.02, adamw=["*"], adamw_lr_ratio=ratio)
    baseline = optax.adam(lambda count: 0.02 * ratio(count), b2=0.95)
    assert_trees_close(
        run_steps(transform, grad_sequence)[0], run_steps(baseline, grad_sequence)[0], 1e-5
    )


@pytest.mark.parametrize("options", [{"normuon": True}, {"momentum_dtype": "bfloat16"}], ids=str)
def test_state_with_different_normuon_or_momentum_dtype_is_rejected(options):
    with pytest.raises(ValueError, match="made with normuon=False, momentum_dtype=None"):
        mimuon(1, **options).update(make_tree(0), mimuon(1).init(make_tree(0)))


def test_metrics_inside_scan_match_report_summary():
    params = {name: jax.random.normal(jax.random.key(i), (6, 8)) for i, name in enumerate("abc")}
    params |= {"zero": jnp.zeros((4, 4)), "bias": jnp.ones(4)}
    schedule = optax.linear_schedule(0.1, 0.0, 10)
    transform = optax.chain(optax.clip(1.0), mimuon(schedule))

    def step(state, _):
        state = transform.update(params, state, params)[1]
        return state, metrics(state)

    assert np.isnan(metrics(transform.init(params))["mimuon/update_ratio"])
    state, history = jax.lax.scan(step, transform.init(params), length=7)
    np.testing.assert_allclose(history["mimuon/adamw_lr"], 0.05 * schedule(np.arange(7)), rtol=1e-6)
    last_metrics = {tag: float(values[-1]) for tag, values in history.items()}
    assert last_metrics == pytest.approx(report(state).summary())

    with pytest.raises(TypeError, match=r"optax\.metrics\(state\)"):
        jax.jit(report)(state)
