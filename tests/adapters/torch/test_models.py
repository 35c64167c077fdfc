"""Routes of every parameter in small instances of real architectures."""

from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from torch import nn

from mimuon.adapters.torch import MiMuon

pytestmark = pytest.mark.slow

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"vocab_size": 50, "num_key_value_heads": 1, "head_dim": 8}
ATTENTION = {"*.[qo]_proj.weight": [(16, 16)], "*.[kv]_proj.weight": [(8, 16)]}
MLP = {
    "*.gate_proj.weight": [(24, 16)],
    "*.up_proj.weight": [(24, 16)],
    "*.down_proj.weight": [(16, 24)],
}
EXPERTS = {"*.gate_up_proj": [(48, 16)] * 4, "*.experts.down_proj": [(16, 24)] * 4}
TOKENS = {"input_ids": torch.arange(24).view(2, 12)}
IMAGES = {"pixel_values": torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16).sin()}

# The model's class and config, its input, and the (out, in) matrices of each MiMuon tensor.
MODELS = {
    "GPT-2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 50, "n_positions": 20},
        TOKENS,
        {
            "*.c_attn.weight": [(48, 16)],
            "*.attn.c_proj.weight": [(16, 16)],
            "*.c_fc.weight": [(64, 16)],
            "*.mlp.c_proj.weight": [(16, 64)],
        },
    ),
    "Llama": ("LlamaForCausalLM", DECODER, TOKENS, ATTENTION | MLP),
    "Qwen3": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}, TOKENS, ATTENTION | MLP),
    "Qwen3-MoE": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        TOKENS,
        ATTENTION | EXPERTS | {"*.mlp.gate.weight": [(4, 16)]},
    ),
    "GPT-OSS": (
        "GptOssForCausalLM",
        DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
        TOKENS,
        ATTENTION | EXPERTS | {"*.router.weight": [(4, 16)]},
    ),
    "BERT": (
        "BertForSequenceClassification",
        SIZES | {"vocab_size": 50, "num_labels": 3},
        TOKENS,
        {
            "*.attention.self.*.weight": [(16, 16)],
            "*.attention.output.dense.weight": [(16, 16)],
            "*.intermediate.dense.weight": [(24, 16)],
            "*.?.output.dense.weight": [(16, 24)],
            "*.pooler.dense.weight": [(16, 16)],
        },
    ),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 50},
        TOKENS | {"decoder_input_ids": TOKENS["input_ids"]},
        {
            "*.[qkv].weight": [(8, 16)],
            "*.o.weight": [(16, 8)],
            "*.wi.weight": [(24, 16)],
            "*.wo.weight": [(16, 24)],
        },
    ),
    "ViT": (
        "ViTForImageClassification",
        SIZES | {"image_size": 16, "patch_size": 4, "num_labels": 3},
        IMAGES,
        {
            "*.projection.weight": [(16, 48)],
            "*.attention.*.weight": [(16, 16)],
            "*.fc1.weight": [(24, 16)],
            "*.fc2.weight": [(16, 24)],
            "*.intermediate.dense.weight": [(24, 16)],
            "*.?.output.dense.weight": [(16, 24)],
        },
    ),
    "ResNet": (
        "ResNetForImageClassification",
        {
            "embedding_size": 4,
            "hidden_sizes": [8],
            "depths": [1],
            "layer_type": "basic",
            "num_labels": 3,
        },
        IMAGES,
        {
            "*.embedder.convolution.weight": [(4, 147)],
            "*.shortcut.convolution.weight": [(8, 4)],
            "*.layer.0.convolution.weight": [(8, 36)],
            "*.layer.1.convolution.weight": [(8, 72)],
        },
    ),
}


def build_model(name):
    class_name, config, *_ = MODELS[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config)).eval()


def assert_routes(model, params, expected):
    optimizer = MiMuon(params, lr=0.02)
    rows = optimizer.report().rows
    for name, param in model.named_parameters():
        param_rows = [row for row in rows if row.parameter == name]
        matrix_shapes = next(
            (shapes for pattern, shapes in expected.items() if fnmatchcase(name, pattern)), None
        )
        if not param.requires_grad:
            assert not param_rows, name
        elif matrix_shapes is None:
            assert [row.route for row in param_rows] == ["adamw"], name
        else:
            assert [(row.route, row.shape) for row in param_rows] == [
                ("mimuon", s) for s in matrix_shapes
            ], name
    return optimizer


def assert_loss_decreases(optimizer, compute_output):
    losses = []
    for _ in range(8):
        losses.append((compute_output() - 1).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", MODELS)
def test_transformers_model_has_expected_routes_and_trains(name):
    model, (_, _, inputs, expected) = build_model(name), MODELS[name]
    assert_loss_decreases(assert_routes(model, model, expected), lambda: model(**inputs).logits)


@pytest.mark.parametrize("name", MODELS)
def test_named_parameters_give_same_routes_as_model(name):
    model = build_model(name)
    assert_routes(model, model.named_parameters(), MODELS[name][3])


def test_lora_model_has_expected_routes_and_trains():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(build_model("Llama"), config)
    expected = {
        "*.lora_A.*": [(4, 16)],
        "*.q_proj.lora_B.*": [(16, 4)],
        "*.v_proj.lora_B.*": [(8, 4)],
    }
    assert_loss_decreases(assert_routes(model, model, expected), lambda: model(**TOKENS).logits)


def test_tied_embedding_takes_one_adamw_step():
    model = build_model("GPT-2")
    initial_weight, optimizer = model.lm_head.weight.clone(), MiMuon(model, lr=0.02)
    model.lm_head.weight.grad = torch.ones_like(initial_weight)
    optimizer.step()
    torch.testing.assert_close(model.transformer.wte.weight, initial_weight - 1e-3)


@pytest.mark.parametrize(
    ("make_model", "shape", "expected"),
    [
        (lambda: nn.LSTM(6, 5, 2), (3, 2, 6), {"weight_ih_l0": [(20, 6)], "weight_*": [(20, 5)]}),
        (
            lambda: nn.TransformerEncoderLayer(8, 2, 12, 0),
            (3, 2, 8),
            {
                "*.in_proj_weight": [(24, 8)],
                "*.out_proj.weight": [(8, 8)],
                "linear1.weight": [(12, 8)],
                "linear2.weight": [(8, 12)],
            },
        ),
        (lambda: nn.Conv1d(4, 6, 3), (2, 4, 5), {"weight": [(6, 12)]}),
        (lambda: nn.Conv3d(4, 8, 3), (1, 4, 3, 3, 3), {"weight": [(8, 108)]}),
        (lambda: nn.ConvTranspose2d(4, 6, 2), (1, 4, 3, 3), {"weight": [(6, 16)]}),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
            (2, 4, 5),
            {"*.original1": [(6, 12)]},
        ),
        (
            lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm((3, 4))),
            (2, 3, 4),
            {"0.weight": [(4, 4)]},
        ),
    ],
)
def test_torch_module_has_expected_routes_and_trains(make_model, shape, expected):
    torch.manual_seed(0)
    model, x = make_model(), torch.randn(shape)
    assert_loss_decreases(assert_routes(model, model, expected), lambda: model(x)[0])


def test_wrappers_do_not_change_report():
    model = build_model("Llama")
    wrapped = torch.compile(nn.DataParallel(model))
    assert MiMuon(wrapped, lr=1).report() == MiMuon(model, lr=1).report()


class Custom(nn.Module):
    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))


def get_route_reasons(model):
    return {row.parameter: row.reason for row in MiMuon(model, lr=1).report().rows}


def test_custom_module_param_is_routed_as_table_unless_named_like_weight():
    model = Custom(
        weight=(4, 6), w1=(3, 4, 6), prototypes=(5, 6), grid=(2, 3, 4), pos_weight=(4, 4)
    )
    assert list(get_route_reasons(model).values()) == ["module?"] * 2 + ["table?"] * 3
    report = MiMuon(model, lr=1, layout={"grid": "stack out in"}).report()
    assert [row.is_guess for row in report.rows if row.parameter == "grid"] == [False] * 2
    assert "are guesses (4)" in str(report)


class TwoLayerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.fc = nn.Linear(6, 8), nn.Linear(8, 3)


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = TwoLayerNet(), TwoLayerNet()


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.a, self.b = nn.Conv2d(3, 6, 3), nn.Linear(54, 32), nn.Linear(32, 32)
        self.pi, self.value = nn.Linear(32, 5), nn.Linear(32, 1)


@pytest.mark.parametrize(
    ("make_model", "expected_heads"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), ["2.weight"]),
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.Tanh()), ["1.weight"]),
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), []),
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU()), []),
        (
            lambda: nn.TransformerEncoder(
                nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2
            ),
            [],
        ),
        (lambda: nn.Transformer(8, 2, 1, 1, 12, batch_first=True), []),
        (ActorCritic, ["pi.weight"]),
        (TwoLayerNet, ["fc.weight"]),
        (Distillation, ["student.fc.weight", "teacher.fc.weight"]),
    ],
)
def test_heads_are_detected_without_conventional_names(make_model, expected_heads):
    for model in (make_model(), nn.DataParallel(make_model())):
        assert [
            name for name, reason in get_route_reasons(model).items() if "head" in reason
        ] == expected_heads


def test_root_module_weight_is_routed_with_and_without_checkpoint_wrapper():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Custom(weight=(8, 8))
    model.up, model.head = nn.Linear(8, 8), nn.Linear(8, 3)
    for root in (model, checkpoint_wrapper(model)):
        assert [row.route for row in MiMuon(root, lr=1).report().rows if len(row.shape) == 2] == [
            "mimuon",
            "mimuon",
            "adamw",
        ]
