"""The update on GPUs and TPUs, without one: lowered for them, or run with a mocked platform."""

import re
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from mimuon.adapters.optax import mimuon
from mimuon.backends.jax import JaxBackend
from mimuon_core import Backend

from ...conformance import test_auto_tau, test_rule
from ...conformance.harness import assert_matches_reference
from ...drivers import Optax
from ...matrices import make_gaussian_arrays, make_zero_arrays

pytestmark = pytest.mark.slow

JAX_BACKEND_NAMES = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}


@pytest.fixture
def mock_platform(monkeypatch):
    def set_platform(platform):
        monkeypatch.setattr(jax, "default_backend", lambda: JAX_BACKEND_NAMES[platform])

    jax.clear_caches()
    yield set_platform
    jax.clear_caches()


@pytest.fixture
def mock_tpu(mock_platform, monkeypatch):
    mock_platform("tpu")
    platform_dependent = lax.platform_dependent
    monkeypatch.setattr(
        lax,
        "platform_dependent",
        lambda *x, **f: f["tpu"](*x) if "tpu" in f else platform_dependent(*x, **f),
    )


def mock_host_eigh():
    """Spy on `Backend.eigh`. `JaxBackend` overrides it, so only a host callback reaches it."""
    return mock.patch.object(Backend, "eigh", autospec=True, side_effect=Backend.eigh)


def lower_update(platform, shapes, **options):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    transform = mimuon(0.02, **options)
    traced = jax.jit(transform.update).trace(params, jax.eval_shape(transform.init, params), params)
    # Lowering registers a callback with the platform's runtime, so use the CPU's as a fake TPU's.
    runtime = "jax._src.interpreters.mlir.ModuleContext.get_backend"
    with mock.patch(runtime, return_value=jax.devices("cpu")[0].client):
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("default_platform", ["cpu", "same as platform"])
@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_default_update_lowers_for_each_platform(mock_platform, platform, default_platform):
    mock_platform("cpu" if default_platform == "cpu" else platform)
    program = lower_update(platform, [(300, 512), (300, 512), (512,)])
    assert "lapack" not in program
    assert ("f64" in program) == ("syevd" in program) == (platform != "tpu")
    assert ("send" in program) == (platform == "tpu")
    assert ("xf16" in program) == (platform != "tpu" and default_platform != "cpu")
    assert ("xbf16" in program) == (platform == "tpu" and default_platform != "cpu")


def test_default_update_makes_no_host_callback_before_memorization(mock_tpu):
    harness = test_auto_tau.make_harness(Optax, momentum=0.0)
    with mock_host_eigh() as spy:
        test_auto_tau.run_scaled_steps(harness, [1] * 70 + [1e-4] * 10, is_norm_growing=False)
        assert spy.call_count == 0
        assert test_auto_tau.run_scaled_steps(harness, [1e-4] * 40 + [1e-8] * 5)
        assert spy.call_count == 2


def test_cpu_arrays_on_gpu_host_are_solved_unbatched(mock_platform):
    mock_platform("cuda")
    solver_shapes = re.findall(
        r"lapack_dsyevd.*: \(tensor<(.*?)xf64>", lower_update("cpu", [(40, 64)] * 6)
    )
    assert solver_shapes == ["1x40x40"]
    shapes = {f"w{i}": (40, 64) for i in range(6)}
    steps = test_rule.generate_gradient_steps(np.random.default_rng(0), 3, shapes)
    assert assert_matches_reference(
        Optax(make_zero_arrays(shapes), check_every=1), steps, 0.02
    ) == {"orthogonalized": 18}


@pytest.mark.parametrize("options", [{"tau": 1e-4}, {"tau": 1e-4, "method": "svd"}], ids=str)
def test_tpu_runs_gap_test_on_host(mock_tpu, options):
    rng, shapes = np.random.default_rng(1), {"a": (40, 64), "b": (12, 8)}
    harness = Optax(make_zero_arrays(shapes), momentum=0.0, ns_dtype="float32", **options)
    with mock_host_eigh() as spy:
        branches = assert_matches_reference(
            harness, [make_gaussian_arrays(rng, shapes, scale) for scale in (1, 1e-6)]
        )
    assert branches == {"orthogonalized": 2, "fallback": 2}
    assert spy.call_count == 4


@pytest.mark.parametrize(
    ("matrix_count", "max_size", "expected_size"), [(53, 12, 11), (53, 3, 3), (48, 10, 8)]
)
def test_chunks_stay_large_for_any_matrix_count(matrix_count, max_size, expected_size):
    def scale_chunk(chunk, factors):
        assert len(chunk) == expected_size
        return chunk * factors[:, None], (chunk.sum(1), None)

    stack, factors = (
        jnp.arange(3.0 * matrix_count).reshape(matrix_count, 3),
        jnp.arange(matrix_count) + 1.0,
    )
    (result,), (sums, flag) = JaxBackend()._map_chunks(
        scale_chunk, [stack], [None], factors, max_size
    )
    np.testing.assert_array_equal(result, stack * factors[:, None])
    np.testing.assert_array_equal(sums, stack.sum(1))
    assert flag is None


def test_solver_batches_stay_within_cusolver_limit(mock_platform):
    mock_platform("cuda")
    program = lower_update("cuda", [(49152, 8, 8)], layout={"0": "stack in out"})
    assert re.findall(r"syevd.*: \(tensor<(\d+)x", program) == ["8192"]


@pytest.mark.parametrize(("architecture", "dtype"), [("9.0", "float16"), ("gfx90a", "bfloat16")])
def test_iteration_dtype_depends_on_gpu_architecture(
    mock_platform, monkeypatch, architecture, dtype
):
    mock_platform("rocm")
    monkeypatch.setattr(
        jax, "local_devices", lambda: [SimpleNamespace(compute_capability=architecture)]
    )
    assert JaxBackend().iteration_dtype == dtype


def test_probe_step_copies_no_params():
    params, transform = [jnp.ones((24, 40))] * 3, mimuon(0.02)

    def step(params, state, grads):
        updates, state = transform.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    program = jax.jit(step, donate_argnums=(0, 1)).lower(params, transform.init(params), params)
    assert not re.findall(r"f32\[24,40\]\S* copy\(", program.compile().as_text())


def test_float32_matmuls_use_highest_precision(mock_platform):
    mock_platform("cuda")
    program = lower_update("cuda", [(300, 512)], ns_dtype="float32")
    matmuls = re.findall(r"dot_general.*xf32>\)", program)
    assert matmuls
    assert all("HIGHEST" in matmul for matmul in matmuls)


def test_vmapped_update_runs_solver_only_when_gap_test_is_due(mock_tpu):
    transform = mimuon(0.02, tau=1e-9, check_every=3, ns_dtype="float32")
    params = {"w": jax.random.normal(jax.random.key(0), (2, 2, 6, 8))}
    init, update = (jax.vmap(jax.vmap(function)) for function in (transform.init, transform.update))
    state, update, call_counts = init(params), jax.jit(update), []
    with mock_host_eigh() as spy:
        for _ in range(4):
            _, state = jax.block_until_ready(update(params, state, params))
            call_counts.append(spy.call_count)
    assert call_counts == [4, 4, 4, 8]


def test_cpu_unstack_uses_dynamic_slices():
    """XLA compiles identical kernels once. Static slice offsets would make them differ."""
    params, transform = [jnp.ones((8, 4))] * 5, mimuon(0.02, weight_decay=0.1)
    program = jax.jit(transform.update).lower(params, transform.init(params), params).compile()
    text = program.as_text()
    assert len(re.findall(r"= f32\[1,8,4\]\S* dynamic-slice\(", text)) >= 5
    assert not re.findall(r"= f32\[1,8,4\]\S* slice\(", text)
