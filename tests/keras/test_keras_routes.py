"""Routes of Keras models, from their layer types and graphs."""

import gc
import json
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

from benchmarks.routes.layers import VARIANTS, get_route, keras_layers, list_matrix_rows
from mimuon.adapters import keras as adapter
from mimuon.adapters.keras import MiMuon

CASES = keras_layers.list_cases()
INPUTS = np.random.default_rng(0).standard_normal((8, 6), np.float32)


@pytest.fixture(autouse=True, scope="module")
def freeze_existing_objects():
    gc.freeze()  # each search for a live model then skips the imported modules
    yield
    gc.unfreeze()


def get_reasons(optimizer):
    return [row.reason for row in list_matrix_rows(optimizer.report())]


def compute_reasons(variables, **options):
    (optimizer := MiMuon(0.02, **options)).build(variables)
    return get_reasons(optimizer)


def make_mlp(*names):
    widths = [8, 12, 3]
    return keras.Sequential(
        [keras.Input((6,)), *(layers.Dense(x, name=name) for x, name in zip(widths, names))]
    )


def fit_model(model):
    return model.fit(INPUTS, INPUTS[:, :3], verbose=0, shuffle=False).history["loss"]


@pytest.mark.parametrize("case_name", CASES)
@pytest.mark.parametrize(("is_last", "name"), VARIANTS[1::2])
def test_builtin_layer_is_routed_by_type_despite_its_name(case_name, is_last, name):
    rows = keras_layers.collect_rows(CASES[case_name], is_last, name)
    assert list(map(get_route, rows)) == CASES[case_name].get_expected_routes(is_last)


def test_graph_determines_heads():
    inputs = keras.Input((6,))
    trunk = layers.Dense(8)(inputs)
    early_head = layers.Dense(8)(trunk)
    x = layers.Dense(4, name="classifier")(layers.Dense(8)(trunk))
    model = keras.Model(inputs, [early_head, layers.Dense(1)(x), layers.Dense(5)(trunk)])
    (optimizer := MiMuon(0.02)).build(model.trainable_variables)
    heads = {x.parameter for x in optimizer.report().rows if x.reason == "head"}
    assert heads == {model.get_layer(model.output_names[i]).kernel.path for i in (0, 2)}
    assert get_reasons(optimizer).count("module") == 3


def test_last_layer_of_transformer_block_is_hidden():
    inputs = keras.Input((4, 6))
    x = layers.MultiHeadAttention(2, 3, use_bias=False)(inputs, inputs)
    model = keras.Model(inputs, x + layers.Dense(6)(layers.Dense(12)(x)))
    assert compute_reasons(model.trainable_variables) == ["module"] * 5 + ["module?"]


class Classifier(keras.Model):
    def __init__(self):
        super().__init__()
        self.last = layers.Dense(3)
        self.body = keras.Sequential([layers.Dense(8), layers.Dense(12)])

    def call(self, inputs):
        return self.last(self.body(inputs))


def test_subclassed_model_is_routed_by_order_and_widths():
    (model := Classifier())(INPUTS)
    assert compute_reasons(model.trainable_variables) == ["head?", "module", "module?"]


def test_multi_optimizer_subset_keeps_its_routes_in_the_model():
    model, optimizer = make_mlp("a", "b", "c"), MiMuon(0.02)
    optimizer_map = keras.optimizers.OptimizerMap(optimizer, {".*/c/.*": keras.optimizers.SGD()})
    model.compile(keras.optimizers.MultiOptimizer(optimizer_map), "mse")
    fit_model(model)
    assert get_reasons(optimizer) == ["module", "module"]


def test_compiled_or_given_model_takes_precedence_over_outermost_model():
    inner = make_mlp("a", "b", "c")
    outer = keras.Sequential([inner, layers.Dense(2)])
    outer(INPUTS)
    variables = inner.trainable_variables
    assert compute_reasons(variables) == ["module"] * 3
    assert compute_reasons(variables, model=inner) == ["module", "module", "head"]
    inner.compile(keras.optimizers.LossScaleOptimizer(optimizer := MiMuon(0.02)))
    inner.optimizer.build(variables)
    assert get_reasons(optimizer) == ["module", "module", "head"]


def test_layers_outside_any_model_are_found():
    first, second = layers.DepthwiseConv1D(2, use_bias=False, name="a"), layers.Dense(3)
    second(first(np.ones((1, 4, 6), np.float32)))
    assert compute_reasons(first.weights + second.weights) == ["module?", "head?"]


def test_invalid_model_is_rejected():
    with pytest.raises(TypeError, match="model must be a Keras model or layer, not a list"):
        MiMuon(0.02, model=[])
    with pytest.raises(ValueError, match="contains none of the optimizer's variables"):
        compute_reasons(make_mlp("a").trainable_variables, model=make_mlp("b"))


def test_model_argument_is_not_saved_but_its_routes_are(tmp_path):
    inner = make_mlp("a", "b", "c")
    outer = keras.Sequential([keras.Input((6,)), inner, layers.Dense(2)])
    inner.compile(MiMuon(0.02, model=outer), "mse")
    fit_model(inner)
    assert "model" not in json.loads(json.dumps(inner.optimizer.get_config()))
    inner.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert get_reasons(resumed.optimizer) == ["module"] * 3
    assert fit_model(resumed) == fit_model(inner)
    np.testing.assert_equal(resumed.get_weights(), inner.get_weights())


@pytest.mark.parametrize("file_name", ["model.keras", "model.weights.h5"])
def test_state_with_routes_from_names_loads_and_keeps_them(tmp_path, file_name):
    def make_compiled_model():
        model = make_mlp("lm_head", "b", "c")
        model.compile(MiMuon(0.02), "mse")
        fit_model(model)
        return model

    with mock.patch.object(adapter.keras_layers, "find_models", return_value=[]):
        model = make_compiled_model()
    if file_name.endswith(".keras"):
        model.save(tmp_path / file_name)
        resumed = keras.saving.load_model(tmp_path / file_name)
    else:
        model.save_weights(tmp_path / file_name)
        (resumed := make_compiled_model()).load_weights(tmp_path / file_name)
    assert get_reasons(resumed.optimizer) == ["head", "shape?", "head?"]
    assert fit_model(resumed) == fit_model(model)
    np.testing.assert_equal(resumed.get_weights(), model.get_weights())
