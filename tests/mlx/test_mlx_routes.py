"""Routes of MLX models, from their module types."""

import importlib.util
import sys

import mlx.core as mx
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_map

from benchmarks.routes.layers import VARIANTS, get_route, list_matrix_rows, mlx_layers
from mimuon.adapters.mlx import MiMuon

BUILTIN_CASES, MLX_LM_CASES = mlx_layers.list_builtin_cases(), mlx_layers.list_mlx_lm_cases()


def assert_routes_match(case):
    for is_last, name in VARIANTS:
        rows = mlx_layers.collect_rows(case, is_last, name)
        assert list(map(get_route, rows)) == case.get_expected_routes(is_last), name


def get_routes(optimizer):
    return list(map(get_route, list_matrix_rows(optimizer.report())))


def make_model():
    return nn.Sequential(nn.Conv1d(4, 8, 3), nn.Linear(8, 12), nn.Linear(12, 3))


def copy_tree(tree):
    return tree_map(lambda x: x + 0, tree)


@pytest.mark.parametrize("case_name", BUILTIN_CASES)
def test_builtin_layer_is_routed_by_type_despite_its_name(case_name):
    assert_routes_match(BUILTIN_CASES[case_name])


@pytest.mark.may_skip
@pytest.mark.parametrize("case_name", MLX_LM_CASES)
def test_mlx_lm_layer_is_routed_by_type_despite_its_name(case_name):
    if "mlx_lm" not in sys.modules and not importlib.util.find_spec("mlx_lm"):
        pytest.skip("mlx-lm is not installed")
    assert_routes_match(MLX_LM_CASES[case_name])


def test_spectral_scale_of_low_rank_factors_uses_inputs_first():
    layer = nn.Module()
    layer.lora_a, layer.lora_b = mx.zeros((32, 2)), mx.zeros((2, 32))
    grads = {"lora_a": mx.eye(32, 2), "lora_b": mx.eye(2, 32)}
    MiMuon(1.0, lr_scaling="spectral", method="svd").update(layer, grads)
    assert [-layer.lora_a[0, 0].item(), -layer.lora_b[0, 0].item()] == pytest.approx([0.25, 4])


@pytest.mark.parametrize("calls_init", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_multi_optimizer_subset_keeps_its_routes_in_the_model(calls_init, is_compiled):
    model, optimizer = make_model(), MiMuon(0.02)
    multi_optimizer = optimizers.MultiOptimizer(
        [optimizer, optimizers.SGD(0.1)], [lambda name, _: not name.startswith("layers.2")]
    )
    if calls_init:
        multi_optimizer.init(model.trainable_parameters())
        assert get_routes(optimizer) == [(8, 12), (12, 8)]

    def step(grads):
        multi_optimizer.update(model, grads)

    state = [model.state, multi_optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state) if is_compiled else step
    for _ in range(3):
        step(tree_map(mx.ones_like, model.parameters()))
    assert (get_routes(optimizer), optimizer.report().step) == ([(8, 12), (12, 8)], 3)


def test_layer_before_frozen_head_is_hidden():
    model = make_model()
    model.layers[2].freeze()
    (optimizer := MiMuon(0.02)).init(model)
    assert get_routes(optimizer) == [(8, 12), (12, 8)]


def test_subset_of_plain_tree_keeps_its_routes_in_the_tree():
    params = {"a": mx.ones((8, 4)), "b": mx.ones((12, 8)), "c": mx.ones((3, 12))}
    (optimizer := MiMuon(0.02)).apply_gradients({name: params[name] for name in "ab"}, params)
    assert get_routes(optimizer) == [(8, 4), (12, 8)]


def test_model_argument_routes_copied_tree_and_submodule():
    model = make_model()
    params = copy_tree(model.parameters())
    (optimizer := MiMuon(0.02, model=model)).apply_gradients(params, params)
    assert get_routes(optimizer) == [(8, 12), (12, 8), "adamw"]

    outer = nn.Sequential(model, nn.Linear(3, 2))
    (optimizer := MiMuon(0.02, model=outer)).update(model, params)
    assert get_routes(optimizer) == [(8, 12), (12, 8), (3, 12)]


def test_invalid_model_is_rejected():
    with pytest.raises(TypeError, match=r"model must be an mlx\.nn\.Module, not a dict"):
        MiMuon(0.02, model={})
    with pytest.raises(ValueError, match=r"model has no parameter 'layers\.0\.weight'"):
        MiMuon(0.02, model=nn.Linear(4, 8)).init(make_model())


def test_saved_routes_take_precedence_over_module_types():
    model = nn.Module()
    model.lm_head, model.a, model.b = nn.Linear(4, 8), nn.Linear(8, 12), nn.Linear(12, 3)
    params = copy_tree(model.parameters())
    (optimizer := MiMuon(0.02)).apply_gradients(params, params)  # routed by names
    (resumed := MiMuon(0.02, model=model)).state = dict(optimizer.state)
    resumed.update(model, params)
    assert get_routes(resumed) == ["adamw", (12, 8), "adamw"]


def test_last_layer_of_class_named_like_attention_is_head():
    decoder = type("AttnDecoder", (nn.Module,), {})()
    decoder.score, decoder.mean, decoder.scale = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 3)
    (optimizer := MiMuon(0.02)).init(nn.Sequential(decoder))
    assert get_routes(optimizer) == [(8, 4), "adamw", "adamw"]
