"""Framework-independent routing from names, shapes and overrides."""

import pytest

from mimuon_core.routing import Tensor, route_layers, route_model
from mimuon_core.routing.heads import Classification, HeadClassifier, LayerInfo
from mimuon_core.routing.layers import ModelParam
from mimuon_core.routing.layouts import infer_outputs_first_layout, infer_outputs_last_layout
from mimuon_core.routing.overrides import Overrides


def compute_routes(shapes, *convention, **overrides):
    """Return each parameter's layout as a string, or its reason if it is routed to AdamW."""
    tensors = [Tensor(name, shape) for name, shape in shapes.items()]
    routes = route_model(tensors, Overrides.checked(**overrides), *convention)
    return {route.name: " ".join(route.layout) or route.reason for route in routes}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"{module_name}.weight", "head") for module_name in ("classifier", "head", "lm_head")),
        *(
            (f"{module_name}.weight", "head?")
            for module_name in ("score", "fc", "linear_out", "final_fc")
        ),
        ("resnet18.fc.weight", "head?"),
        ("shared.weight", "embedding?"),
        ("heads.head.weight", "head"),
        ("parts.0.lm_head.weight", "head"),
        ("mlp.fc1.weight", "out in"),
        ("mlp.fc.weight", "out in"),
        ("layer1.0.se.fc.weight", "out in"),
        ("blocks.0.attention.output.weight", "out in"),
        ("attn.head.weight", "out in"),
        ("2.weight", "out in"),
        ("B", "out in"),
        ("model.embed_tokens.weight", "embedding"),
        ("tok_embeddings.weight", "embedding"),
        ("pos_embed", "embedding"),
        ("embedding_projection.weight", "out in"),
        ("time_embed.0.weight", "out in"),
        ("experts.down_proj_bias", "bias"),
        ("layers.ln_1.weight", "norm"),
        ("head_dist.weight", "head"),
        ("conv_out.weight", "head?"),
        ("roi_heads.box_predictor.cls_score.weight", "head"),
        ("roi_heads.box_head.fc7.weight", "out in"),
        ("conv_head.weight", "out in"),
        ("layers.0.mixer.A_log", "table"),
        ("blocks.0.attn.rel_pos_h", "table"),
        ("scale_shift_table", "table"),
        ("token_adapter.trainable_tokens_delta.default", "table"),
        ("lm/lm_head.w", "head"),
        ("model/token_embedding/embeddings", "embedding"),
        ("('lm', 'head', 'kernel')", "head"),
        ("W_E", "embedding"),
    ],
)
def test_conventional_name_determines_route(name, expected):
    assert compute_routes({name: (8, 6)}) == {name: expected}


def test_only_last_layer_of_head_module_is_head():
    shapes = {"classifier.0.weight": (8, 6), "classifier.3.weight": (3, 8)}
    assert list(compute_routes(shapes).values()) == ["out in", "head"]


def test_3d_position_table_is_embedding():
    assert (
        compute_routes({"vit.embeddings.position_embeddings": (1, 197, 768)}).popitem()[1]
        == "embedding"
    )


def test_pytree_head_is_found_by_width_not_key_order():
    shapes = {"head.out.kernel": (8, 3), "head.proj.kernel": (6, 8)}
    assert list(compute_routes(shapes, infer_outputs_last_layout).values()) == ["head?", "in out"]


def test_scanned_scales_and_biases_use_adamw():
    shapes = {"layers.ln1": (4, 16), "layers.b": (4, 32), "layers.fc.kernel": (4, 16, 32)}
    assert list(compute_routes(shapes, infer_outputs_last_layout).values()) == [
        "norm",
        "vector",
        "stack in out",
    ]


def test_scan_axis_is_detected_on_axis_1():
    expected = {
        "layers.mlp.wi_0.kernel": ((16, 3, 32), "in stack out"),
        "layers.mlp.wo.kernel": ((32, 3, 16), "in stack out"),
        "layers.attention.query.kernel": ((16, 3, 2, 8), "in stack out out"),
        "layers.attention.out.kernel": ((2, 3, 8, 16), "in stack in out"),
        "layers.norm.scale": ((16, 3), "norm"),
    }
    shapes, layouts = ({name: pair[i] for name, pair in expected.items()} for i in (0, 1))
    assert compute_routes(shapes, infer_outputs_last_layout) == layouts


def test_vocabulary_sized_matrix_requires_hidden_name_or_override():
    with pytest.raises(ValueError, match=r"'E' of shape \(50257, 16\) is probably a vocabulary"):
        compute_routes({"E": (50257, 16)})
    assert compute_routes({"mlp.up.weight": (28672, 8192)}) == {"mlp.up.weight": "out in"}
    assert compute_routes({"0": (19999, 8)}) == {"0": "out in"}
    assert compute_routes({"0": (20000, 8)}, layout={"0": "out in"}) == {"0": "out in"}
    with pytest.raises(ValueError, match=r"'0' of shape \(20000, 8\) is probably a vocabulary"):
        compute_routes({"0": (20000, 8)})


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a.kernel": (3, 8, 6), "a.bias": (6,)}, "in in out"),
        ({"a.kernel": (3, 8, 6), "a.bias": (3, 6)}, "stack in out"),
        ({"a.kernel": (3, 8, 6), "a.bias": (8, 6)}, "in out out"),
        ({"layers.mlp.kernel": (3, 8, 6)}, "stack in out"),
        ({"layers.0.conv.kernel": (3, 8, 6)}, "in in out"),
        ({"a": (3, 3, 8, 16)}, "in in in out"),
    ],
)
def test_flax_kernel_layout_is_inferred(shapes, expected):
    assert next(iter(compute_routes(shapes, infer_outputs_last_layout).values())) == expected


@pytest.mark.parametrize(
    "shapes",
    [
        {"a.kernel": (3, 8, 6)},
        {"layers.0.a.kernel": (3, 8, 6)},
        {"layers.mlp.wi_0.kernel": (16, 3, 32)},
        {"a.kernel": (4, 4, 6), "a.bias": (4, 6)},
    ],
)
def test_ambiguous_flax_kernel_raises(shapes):
    with pytest.raises(ValueError, match="several ways"):
        compute_routes(shapes, infer_outputs_last_layout)


def test_overrides_set_layout_and_adamw_takes_precedence():
    shapes = {"head.weight": (4, 4), "x.w[0]": (2, 4, 4), "x.bias": (2, 4)}
    layout = {"head.*": "in out", "x.*": "stack out in", "x.w[0]": "stack out in"}
    assert list(compute_routes(shapes, layout=layout, adamw="*.bias").values()) == [
        "in out",
        "stack out in",
        "override",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layout": {"*": "out in", "w": "in out"}}, "conflicting values"),
        ({"layout": {"w": "rows columns"}}, "one label per axis"),
        ({"layout": {"w": "stack in"}}, "one label per axis"),
        ({"layout": "out in"}, "layout must map"),
        ({"split": {"w": (4, 0)}}, "positive sizes"),
        ({"split": {"w": True}}, "positive sizes"),
        ({"split": {"v": (2, 2)}}, "'v' matches no parameter.*'w'"),
        ({"adamw": [0]}, "adamw must be"),
    ],
)
def test_invalid_override_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        compute_routes({"w": (4, 4)}, **overrides)


def test_suggested_pattern_matches_every_layer():
    with pytest.raises(ValueError, match=r"Pass layout=\{'layer\.\*\.q': "):
        compute_routes({"layer.0.q": (8, 2, 4)})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.3.self_attn.o_proj.weight", "shape"),
        ("blocks.0.mlp.fc2.weight", "shape"),
        ("h.1.attn.c_attn.weight", "shape"),
        ("0", "shape?"),
        ("fc3.weight", "shape?"),
        ("layers.2.weight", "shape?"),
        ("mlp.layers.2.weight", "shape?"),
        ("mlp_layers.2.weight", "shape?"),
        ("experts.0.fc2.weight", "shape?"),
        ("blocks.0.attn.prototypes", "shape?"),
        ("blocks.0.aux.mlp.fc2.weight", "shape?"),
    ],
)
def test_hidden_route_is_certain_only_for_names_inside_blocks(name, expected):
    (route,) = route_model([Tensor(name, (8, 6))], Overrides())
    assert (route.algorithm, route.reason) == ("mimuon", expected)


def test_first_layer_named_head_is_marked_heuristic():
    shapes = {"head.weight": (16, 3), "body.weight": (16, 16), "tail.weight": (3, 16)}
    assert compute_routes(shapes)["head.weight"] == "head?"


def make_maxtext_layer(scan_name):
    return {
        f"decoder.{scan_name}.attention.query.kernel": ((16, 3, 2, 8), "in stack out out"),
        f"decoder.{scan_name}.attention.out.kernel": ((2, 3, 8, 16), "in stack in out"),
        f"decoder.{scan_name}.MoeBlock_0.wi_0": ((4, 3, 16, 32), "stack stack in out"),
        f"decoder.{scan_name}.norm.scale": ((16, 3), "norm"),
    }


@pytest.mark.parametrize("scan_name", ["moe_layers", "dense_layers", "decoder_blocks"])
def test_scanned_module_name_may_have_prefix(scan_name):
    expected = make_maxtext_layer(scan_name)
    shapes, layouts = ({name: pair[i] for name, pair in expected.items()} for i in (0, 1))
    assert compute_routes(shapes, infer_outputs_last_layout) == layouts


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, shape) for name, (shape, _) in list(make_maxtext_layer("trunk").items())[:2]),
        ("trunk.mlp.wi.kernel", (16, 3, 2, 32)),
        ("layers.q_einsum", (3, 2, 16, 8)),
        ("res_blocks.Conv_0.kernel", (3, 3, 8, 8)),
    ],
)
def test_ambiguous_4d_tensor_raises_with_hint(name, shape):
    with pytest.raises(ValueError, match=r"several ways.*Pass layout="):
        compute_routes({name: shape}, infer_outputs_last_layout)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("attn_bank", (3, 48, 16), "stack out in"),
        ("mlp_bank", (3, 2, 64, 16), "stack stack out in"),
        ("0", (100, 1, 3, 50), "out in in in"),
        ("0", (768, 3, 16, 16), "out in in in"),
        ("convs.0.weight", (8, 4, 3), "out in in"),
    ],
)
def test_stacks_and_convolutions_are_inferred_from_name_and_shape(name, shape, expected):
    assert compute_routes({name: shape}) == {name: expected}


def test_long_vector_is_not_rejected_as_flattened():
    assert compute_routes({"weight": (5000,)}) == {"weight": "vector"}


@pytest.mark.parametrize(
    ("name", "evidence", "is_head", "is_certain"),
    [
        ("proj", {}, False, False),
        ("proj", {"is_block_interior": True}, False, True),
        ("proj", {"is_final": True}, True, False),
        ("proj", {"is_consumed": False}, True, False),
        ("proj", {"is_consumed": True, "is_final": True}, False, False),
        ("head", {}, True, True),
        ("head", {"is_final": False}, True, False),
        ("head", {"is_consumed": True}, False, False),
        ("lm_head", {"is_final": False}, True, True),
        (
            "lm_head",
            {"is_consumed": False, "module_classification": Classification(False, True)},
            False,
            True,
        ),
    ],
)
def test_classifier_applies_evidence_in_precedence_order(name, evidence, is_head, is_certain):
    layer = LayerInfo(f"{name}.weight", input_width=8, output_width=3, **evidence)
    assert HeadClassifier([layer], is_ordered=True).classify_layer(layer) == (is_head, is_certain)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a": (3, 8)}, ["shape?"]),
        ({"wte": (50, 8)}, ["embedding"]),
        ({"wte": (50, 8), "a": (3, 8)}, ["embedding", "head?"]),
        ({"a": (8, 6), "b": (8, 8), "c": (3, 8)}, ["shape?", "shape?", "head?"]),
        ({"a": (8, 6), "b": (4, 8), "c": (3, 8)}, ["shape?", "head?", "head?"]),
        ({"a": (8, 6), "b": (1, 8)}, ["shape?", "vector"]),
        ({"attn": (24, 8), "a": (8, 24)}, ["shape?", "shape?"]),
        ({"a": (8, 6), "cell": (32, 8)}, ["shape?", "shape?"]),
        ({"head": (8, 6), "a": (3, 8)}, ["head?", "head?"]),
    ],
)
def test_route_layers_classifies_final_layers_as_heads(shapes, expected):
    tensors = [Tensor(f"{name}.weight", shape) for name, shape in shapes.items()]
    routes = route_layers(tensors, Overrides(), infer_outputs_first_layout)
    assert [route.reason for route in routes] == expected


def test_route_layers_marks_only_last_layer_of_head_module():
    shapes = {"body": (8, 6), "classifier.0": (16, 8), "classifier.1": (3, 16)}
    tensors = [Tensor(f"{name}.weight", shape) for name, shape in shapes.items()]
    routes = route_layers(tensors, Overrides(), infer_outputs_first_layout)
    assert [route.algorithm for route in routes] == ["mimuon", "mimuon", "adamw"]


def find_typed_heads(widths, name):
    """Return the indices of the heads among linear layers with these (input, output) widths."""
    tensors = [
        Tensor(f"{name}{i}.weight", pair, layout=("in", "out")) for i, pair in enumerate(widths)
    ]
    model = object()
    params = [ModelParam(x.name, x, (model, object())) for x in tensors]
    routes = route_layers(tensors, Overrides(), infer_outputs_last_layout, params)
    return [index for index, route in enumerate(routes) if route.algorithm == "adamw"]


@pytest.mark.parametrize("name", ["layer", "lm_head.", "blocks.0.attn.q_proj.", "embedding."])
@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        pytest.param([(4, 16), (16, 16), (16, 3)], [2], id="in order"),
        pytest.param([(16, 3), (4, 16), (16, 16)], [0], id="head first"),
        pytest.param([(4, 16), (16, 3), (4, 16), (16, 5)], [1, 3], id="two networks"),
        pytest.param([(5, 8), (7, 8), (16, 3)], [2], id="concatenation"),
        pytest.param([(8, 32), (16, 8), (8, 3)], [2], id="gated split"),
        pytest.param([(20, 8), (8, 3), (8, 20)], [1, 2], id="autoencoder with classifier"),
    ],
)
def test_heads_of_typed_layers_follow_order_and_widths_not_names(widths, expected, name):
    assert find_typed_heads(widths, name) == expected
