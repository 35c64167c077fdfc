"""The Keras adapter on real models, with the backend that KERAS_BACKEND names."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

from mimuon.adapters.keras import MiMuon

from ..adapters.saved import frameworks
from ..conformance import reference
from ..docstring_examples import assert_docstring_examples_pass
from ..matrices import assert_close
from ..snippets import assert_manual_example_trains
from ..test_package import assert_documents_every_option

INPUTS = np.random.default_rng(0).standard_normal((32, 4, 4, 2), np.float32)
LABELS = INPUTS.mean(axis=(1, 2)).argmax(axis=1)


@pytest.fixture
def dtype_policy(request):
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy("float32")


def make_compiled_model(optimizer):
    keras.utils.set_random_seed(0)
    dense_layers = [layers.Flatten(), layers.Dense(12, "tanh"), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4, 4, 2)), layers.Conv2D(4, 3), *dense_layers])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit_model(model, epochs, x=INPUTS):
    return model.fit(x, LABELS, batch_size=16, epochs=epochs, shuffle=False, verbose=0).history[
        "loss"
    ]


def test_manual_example_trains(capsys):
    assert_manual_example_trains("keras", capsys)


def test_docstring_examples_pass():
    assert_docstring_examples_pass("mimuon.adapters.keras")


def test_help_documents_every_option():
    assert_documents_every_option(MiMuon)


@pytest.mark.parametrize("dtype_policy", ["float32", "mixed_float16", "bfloat16"], indirect=True)
def test_model_trains_and_resumes_exactly_from_keras_file(tmp_path, dtype_policy):
    schedule = keras.optimizers.schedules.CosineDecay(0.05, 60)
    options = {"weight_decay": 0.1, "global_clipnorm": 1.0, "split": {"*conv2d*/kernel": 2}}
    model = make_compiled_model(MiMuon(schedule, **options))
    losses = fit_model(model, 12)
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert fit_model(resumed, 2) == fit_model(model, 2)
    np.testing.assert_equal(resumed.get_weights(), model.get_weights())

    resumed_optimizer, optimizer = (
        getattr(x.optimizer, "inner_optimizer", x.optimizer) for x in (resumed, model)
    )
    assert resumed_optimizer.report() == optimizer.report()
    assert resumed_optimizer.report().lr == pytest.approx(
        float(schedule(resumed_optimizer.report().step - 1))
    )


def test_kernel_gradient_is_clipped_then_orthogonalized_with_outputs_last():
    rng = np.random.default_rng(1)
    grad = rng.standard_normal((3, 3, 8, 32), np.float32)
    kernel = keras.Variable(np.zeros_like(grad), name="kernel")
    MiMuon(1.0, clipvalue=0.5).apply([keras.ops.convert_to_tensor(grad)], [kernel])
    expected = reference.orthogonalize(grad.clip(-0.5, 0.5).reshape(72, 32))
    assert_close(-kernel.numpy().reshape(72, 32), expected)


def test_fit_skips_nonfinite_gradients_and_warns():
    model = make_compiled_model(MiMuon(0.02))
    fit_model(model, 1)
    snapshot = model.get_weights(), model.optimizer.report().rows
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        fit_model(model, 1, INPUTS * np.nan)
    np.testing.assert_equal(model.get_weights(), snapshot[0])
    report = model.optimizer.report()
    assert (report.rows, report.step, report.skipped_steps) == (snapshot[1], 2, 2)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="in a row"):
        fit_model(model, 50, INPUTS * np.nan)


def test_assigned_options_apply_to_compiled_step_and_are_saved(tmp_path):
    options = {"weight_decay": 0.5, "momentum": 0.5, "nesterov": True}
    model = make_compiled_model(MiMuon(0.02, weight_decay=0.1, momentum_dtype="bfloat16"))
    fit_model(model, 1)
    for name, value in options.items():
        setattr(model.optimizer, name, value)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert {name: getattr(resumed.optimizer, name) for name in options} == options
    assert fit_model(model, 1) == fit_model(resumed, 1)
    np.testing.assert_equal(resumed.get_weights(), model.get_weights())


def test_assignment_without_effect_is_rejected():
    model = make_compiled_model(optimizer := MiMuon(0.02, weight_decay=None))
    optimizer.normuon = True
    optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="normuon cannot change from True to False"):
        optimizer.normuon = False
    with pytest.raises(AttributeError, match="Use learning_rate"):
        optimizer.lr = 0.1
    with pytest.raises(AttributeError, match="pass adamw= to a new optimizer"):
        optimizer.adamw = ["*"]
    assert (optimizer.normuon, optimizer.weight_decay) == (True, 0)


def test_schedule_assigned_during_training_applies_and_is_saved(tmp_path):
    model = make_compiled_model(MiMuon(0.02))
    fit_model(model, 1)
    model.optimizer.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.08, 1, 0.5)
    fit_model(model, 1)
    assert model.optimizer.report().lr == pytest.approx(0.01)
    model.save(tmp_path / "model.keras")
    assert fit_model(keras.saving.load_model(tmp_path / "model.keras"), 1) == fit_model(model, 1)


def test_frozen_model_evaluates_and_saves(tmp_path):
    expected = make_compiled_model("adamw").evaluate(INPUTS, LABELS, verbose=0)
    model = make_compiled_model(MiMuon(0.02))
    model.trainable = False
    assert model.evaluate(INPUTS, LABELS, verbose=0) == expected
    assert "MiMuon matrices: 0" in str(model.optimizer.report())
    model.save(tmp_path / "model.keras")
    assert (
        keras.saving.load_model(tmp_path / "model.keras").evaluate(INPUTS, LABELS, verbose=0)
        == expected
    )


def test_truncated_state_is_rejected_and_adamw_state_is_skipped(tmp_path):
    model, adamw_model = make_compiled_model(MiMuon(0.02)), make_compiled_model("adamw")
    fit_model(model, 1)
    fit_model(adamw_model, 1)
    model.optimizer.save_own_variables(store := {})
    del store[str(len(store) - 1)]
    with pytest.raises(ValueError, match="has no 'second_moment_5'"):
        model.optimizer.load_own_variables(store)
    with pytest.raises(ValueError, match="has no 'second_moment_5'"):
        model.optimizer.set_weights(list(store.values()))

    adamw_model.save_weights(tmp_path / "adamw.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(tmp_path / "adamw.weights.h5")
    np.testing.assert_equal(model.get_weights(), adamw_model.get_weights())


def test_distribution_trains_on_jax_and_model_parallel_is_rejected_on_torch():
    command = [sys.executable, "-m", f"{__package__}.distributed"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=400)


@pytest.mark.may_skip
def test_torch_compile_does_not_trace_step():
    if keras.backend.backend() != "torch":
        pytest.skip("JAX compiles the step")
    import torch

    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    kernel, optimizer = keras.Variable(np.zeros((4, 6), "float32"), name="kernel"), MiMuon(1.0)
    optimizer.build([kernel])
    torch.compile(optimizer.apply, backend=record_graph)([torch.eye(4, 6)], [kernel])
    assert_close(-kernel.numpy(), reference.orthogonalize(np.eye(4, 6)))
    assert sum(len(graph.graph.nodes) for graph in graphs) < 20


def test_gradient_accumulation_and_weight_decay_exclusion_apply():
    kernels = [keras.Variable(np.ones((4, 6), "f4"), name=f"q_proj_{i}") for i in range(2)]
    options = {"weight_decay": 0.2, "adamw": ["*_0"], "adamw_weight_decay": 4}
    optimizer = MiMuon(0.5, gradient_accumulation_steps=2, **options)
    optimizer.exclude_from_weight_decay(kernels[1:])
    for _ in range(2):
        optimizer.apply([keras.ops.zeros((4, 6))] * 2, kernels)
    assert [float(x.numpy().mean()) for x in kernels] == pytest.approx([1 - 0.025 * 4, 1])
    assert optimizer.report().step == 1


def test_unsupported_backend_is_rejected():
    with (
        mock.patch.object(keras.backend, "backend", return_value="tensorflow"),
        pytest.raises(ValueError, match=r"tensorflow backend.*KERAS_BACKEND"),
    ):
        MiMuon(0.02)


@pytest.mark.may_skip
def test_torch_adapter_rejects_keras_model():
    if keras.backend.backend() != "torch":
        pytest.skip("a Keras model is a torch module only on the torch backend")
    from mimuon.adapters import torch

    with pytest.raises(TypeError, match=r"mimuon\.adapters\.keras"):
        torch.MiMuon(make_compiled_model("sgd"), lr=0.02)


def test_checkpoints_from_each_release_resume_as_recorded():
    frameworks.assert_resumes_as_recorded(frameworks.Keras)
