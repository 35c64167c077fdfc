"""Routes of small torch models, and of parameters with non-standard storage."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import Embedding, Linear

from benchmarks.routes import small
from benchmarks.routes.score import score_routes
from benchmarks.routes.small.parts import make_mlp
from mimuon.adapters.torch import MiMuon, modules


def make_module(class_name="Net", /, **members):
    """Return a module with this class name. A tuple member becomes a parameter of that shape."""
    module = type(class_name, (nn.Module,), {})()
    for name, member in members.items():
        is_shape = isinstance(member, tuple)
        setattr(module, name, nn.Parameter(torch.zeros(member)) if is_shape else member)
    return module


def get_reasons(params, **options):
    return {row.parameter: row.reason for row in MiMuon(params, 1, **options).report().rows}


def get_head_names(model):
    head_names = [name for name, reason in get_reasons(model).items() if reason.startswith("head")]
    return " ".join(name.removesuffix(".weight") for name in head_names)


def get_matrix_shapes(model):
    return [row.shape for row in MiMuon(model, 1).report().rows if row.route == "mimuon"]


def make_block(class_name="Block"):
    return make_module(
        class_name, ln=nn.LayerNorm(16), attn=nn.MultiheadAttention(16, 2), mlp=make_mlp(16, 64, 16)
    )


def make_two_layers(class_name, *widths):
    return make_module(class_name, fc1=Linear(*widths[:2]), fc2=Linear(*widths[1:]))


def test_small_benchmark_models_have_no_wrong_routes():
    models = small.TUNING | small.HELD_OUT
    assert [name for name, build in models.items() if score_routes(*build())[1]] == []


#: (model factory, expected heads). With no custom `forward`, order, widths and names decide.
HEAD_CASES = {
    "linear after embedding": (lambda: nn.Sequential(Embedding(9, 8), Linear(8, 9)), "1"),
    "linear registered before embedding": (
        lambda: make_module(o=Linear(8, 9), e=Embedding(9, 8)),
        "o",
    ),
    "single layer with head name": (lambda: make_module(lm_head=Linear(8, 9)), "lm_head"),
    "single layer": (lambda: nn.Sequential(Linear(8, 9)), ""),
    "single layer used twice": (lambda: nn.Sequential(*[Linear(8, 8)] * 2), ""),
    "concatenated action input": (
        lambda: make_module(fc1=Linear(9, 64), fc2=Linear(66, 32), q=Linear(32, 1)),
        "",
    ),
    "concatenated action input with head names": (
        lambda: make_module(critic1=Linear(9, 64), critic2=Linear(66, 32), critic3=Linear(32, 1)),
        "",
    ),
    "parallel actor and critic": (
        lambda: make_module(a=make_mlp(10, 64, 2), b=make_mlp(12, 64, 1)),
        "a.2",
    ),
    "activation registered between heads": (
        lambda: make_module(fc=Linear(4, 64), mu=Linear(64, 2), act=nn.GELU(), std=Linear(64, 2)),
        "mu std",
    ),
    "decoder registered first": (
        lambda: make_module(dec1=Linear(8, 32), dec2=Linear(32, 99), enc=make_mlp(99, 32, 8)),
        "dec2",
    ),
    "decoder identified by class name": (
        lambda: make_module(
            g=make_two_layers("Decoder", 8, 32, 99), f=make_two_layers("Encoder", 99, 32, 8)
        ),
        "g.fc2",
    ),
    "first layer named head": (lambda: make_module(head=Linear(3, 16), tail=Linear(16, 3)), "tail"),
    "flattened conv_out": (
        lambda: make_module(conv_out=nn.Conv2d(3, 8, 3), fc=Linear(72, 4)),
        "fc",
    ),
    "latent split and concatenated": (
        lambda: make_module(encoder=make_mlp(99, 64, 40), decoder=make_mlp(30, 64, 99)),
        "decoder.2",
    ),
    "decoder with attention in class name": (
        lambda: make_module(
            e=nn.GRU(8, 16), d=make_module("AttnDecoder", a=Linear(32, 16), b=Linear(16, 9))
        ),
        "d.b",
    ),
    "attention between two projections": (
        lambda: make_module(a=Linear(8, 16), attn=nn.MultiheadAttention(16, 2), b=Linear(16, 8)),
        "b",
    ),
    "last block outputs an image": (
        lambda: make_module(
            blocks=nn.ModuleList(make_module(fc=Linear(*x)) for x in [(3, 16), (16, 3)])
        ),
        "blocks.1.fc",
    ),
    "pipeline stage is a block": (lambda: make_block("Part"), ""),
    "pipeline stage contains a block": (
        lambda: make_module(layers=nn.ModuleDict({"3": make_block("Part")})),
        "",
    ),
    "first pipeline stage": (lambda: make_module(e=Embedding(9, 16), block=make_block()), ""),
    "last pipeline stage": (
        lambda: make_module(block=make_block(), to_vocab=Linear(16, 9)),
        "to_vocab",
    ),
    "pipeline stage without attention": (
        lambda: nn.Sequential(make_two_layers("Block", 16, 64, 16)),
        "",
    ),
}


@pytest.mark.parametrize("case", HEAD_CASES)
def test_heads_are_inferred_without_forward_source(case):
    make_model, expected = HEAD_CASES[case]
    assert get_head_names(make_model()) == expected


def test_certain_route_requires_module_type_or_unambiguous_name():
    model = make_module(
        tokens=Embedding(9, 16),
        a=Linear(16, 16),
        rnn=nn.GRUCell(16, 16, bias=False),
        q_proj=Linear(16, 16),
        b=make_mlp(16, 32, 5),
        lm_head=Linear(16, 9),
    )
    assert {name: x for name, x in get_reasons(model).items() if x != "vector"} == {
        "tokens.weight": "embedding",
        "a.weight": "module?",
        "rnn.weight_ih": "module",
        "rnn.weight_hh": "module",
        "q_proj.weight": "module",
        "b.0.weight": "module",
        "b.2.weight": "head?",
        "lm_head.weight": "head",
    }


def test_unnamed_matrix_routes_are_heuristic():
    model = nn.Sequential(Embedding(9, 8), Linear(8, 9))
    assert list(get_reasons(model.parameters()).values()) == ["shape?", "shape?", "vector"]


def test_low_rank_adapter_factors_are_always_hidden():
    model = make_module(
        a=make_module("LokrModule", lokr_w1=(4, 6), lokr_w2_a=(8, 2), lokr_t2=(2, 2, 3, 3)),
        b=make_module(hada_w1_a=nn.ParameterDict({"default": torch.zeros(8, 2)})),
        c=make_module(lora_down=Linear(8, 2, bias=False), lora_up=Linear(2, 9, bias=False)),
    )
    assert get_matrix_shapes(model) == [(4, 6), (8, 2), (2, 18), (8, 2), (2, 8), (9, 2)]


def test_weight_bank_is_stack_and_memory_bank_is_table():
    model = make_module(attn_bank=(2, 48, 16), mlp_bank=(2, 2, 64, 16), memory_bank=(4, 9, 16))
    assert get_matrix_shapes(model) == [(48, 16)] * 2 + [(64, 16)] * 4


@pytest.mark.parametrize("shape", [(16, 32, 3), (32, 4, 16), (2, 3, 64, 16), (8, 4, 3, 3, 3)])
def test_ambiguous_layout_raises_with_hint(shape):
    with pytest.raises(ValueError, match=r"several ways.*Pass layout=\{'weight'"):
        MiMuon(make_module(weight=shape), 1)
    layout = {"weight": "out" + " in" * (len(shape) - 1)}
    assert get_reasons(make_module(weight=shape), layout=layout) == {"weight": "override"}


def test_flat_linear_weight_uses_adamw():
    model = make_module("Linear", weight=(5120,))  # as in e3nn
    optimizer = MiMuon(model, lr=0.02)
    model.weight.grad = torch.ones(5120)
    optimizer.step()
    assert [row.reason for row in optimizer.report().rows] == ["vector?"]
    torch.testing.assert_close(model.weight.data, torch.full((5120,), -1e-3))


@pytest.fixture
def analyzed_models(monkeypatch):
    """Record the model of each `describe_model` call."""
    models, describe = [], modules.describe_model
    monkeypatch.setattr(modules, "describe_model", lambda x: models.append(x) or describe(x))
    return models


def test_per_param_optimizers_analyze_model_once(analyzed_models):
    model, options = make_mlp(4, 1024, 8, 8, 3), {"adamw": ["4.weight"]}
    per_param_reasons = {}
    for param in model.parameters():
        per_param_reasons |= get_reasons([param], model=model, **options)
    assert len(analyzed_models) == 1
    assert per_param_reasons == get_reasons(model, **options)
    assert (per_param_reasons["0.bias"], per_param_reasons["6.weight"]) == ("vector", "head?")


def test_modified_model_is_analyzed_again():
    model = make_mlp(4, 8, 8, 3)
    assert get_reasons([model[0].weight], model=model) == {"0.weight": "module"}
    model.append(Linear(3, 5))
    assert get_reasons([model[4].weight], model=model) == {"4.weight": "module"}
    model[5] = nn.Identity()
    assert get_reasons([model[4].weight], model=model) == {"4.weight": "head?"}
    model[2].weight.data = torch.zeros(8, 1)
    assert get_reasons([model[2].weight], model=model) == {"2.weight": "vector"}


def test_analysis_cache_does_not_keep_model_alive():
    model = make_mlp(4, 8, 3)
    MiMuon([model[0].weight], 1, model=model)
    references = [weakref.ref(model), weakref.ref(model[2].weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class Int8Weight(torch.Tensor):
    """A quantized tensor that reports dtype float32, as torchao's weights do."""

    def __new__(cls, values, scale):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype)

    def __init__(self, values, scale):
        self.int_data, self.scale = values, scale

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten.detach.default:
            raise NotImplementedError(operator)
        return cls(args[0].int_data, args[0].scale)


class FlattenableInt8Weight(Int8Weight):
    def __tensor_flatten__(self):
        return ["int_data", "scale"], None


UNTRAINABLE_CASES = [
    (lambda: torch.eye(4).to_sparse(), "is sparse.*to_dense"),
    (lambda: torch.eye(4).to_sparse_csr(), "is sparse.*to_dense"),
    (lambda: Int8Weight(torch.eye(4).char(), torch.ones(4)), "is quantized.*int8.*freeze"),
    (lambda: FlattenableInt8Weight(torch.eye(4).char(), torch.ones(4)), "is quantized.*int8"),
]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(("make_tensor", "message"), UNTRAINABLE_CASES)
def test_sparse_or_quantized_param_must_be_frozen_or_excluded(make_tensor, message):
    torch.manual_seed(0)
    model = nn.Sequential(Linear(4, 4), Linear(4, 4), Linear(4, 3))
    model[0].weight = nn.Parameter(make_tensor())
    with pytest.raises(TypeError, match=f"'0.weight' {message}"):
        MiMuon(model, 0.02)
    assert get_reasons([model[1].weight], model=model) == {"1.weight": "module"}

    model[0].weight.requires_grad_(False)
    for params in (model, model.parameters()):
        optimizer, initial_weight = MiMuon(params, 0.02), model[1].weight.clone()
        model[1].weight.grad = torch.randn(4, 4)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        assert not torch.equal(model[1].weight, initial_weight)
        assert len(optimizer.report().rows) == 5


class Loss(nn.Module):
    """Mimics a torchrl loss: parameters are outside their modules, and some are unlisted."""

    def __init__(self):
        super().__init__()
        self.actor, self.critics, self.target = nn.Module(), nn.Module(), Linear(4, 4)
        actor = {"0.weight": (32, 7), "0.bias": (32,), "2.weight": (4, 32), "2.bias": (4,)}
        critics = {"0.weight": (2, 32, 9), "0.bias": (2, 32), "2.weight": (2, 1, 32)}
        for module, shapes in [(self.actor, actor), (self.critics, critics)]:
            module._parameters.update({n: nn.Parameter(torch.zeros(s)) for n, s in shapes.items()})

    def named_parameters(self, prefix="", recurse=True):
        named_params = super().named_parameters(prefix, recurse)
        return ((name, x) for name, x in named_params if not name.startswith("target"))


def test_model_with_custom_named_parameters_is_routed():
    assert get_head_names(Loss()) == "actor.2"
    assert get_matrix_shapes(Loss()) == [(32, 7), (32, 9), (32, 9)]


def make_graph_layer(class_name, **members):
    """Return a fake of a PyTorch Geometric layer with 24 inputs and 16 outputs."""
    return make_module(class_name, in_channels=24, out_channels=16, **members)


@pytest.mark.parametrize(
    ("class_name", "members", "expected"),
    [
        ("RGCNConv", {"weight": (3, 24, 16), "root": (24, 16), "bias": (16,)}, [(16, 24)] * 4),
        ("RGCNConv", {"weight": (2, 24, 16), "comp": (3, 2)}, [(16, 24)] * 2),
        ("RGCNConv", {"weight": (3, 2, 12, 8)}, [(8, 12)] * 6),
        ("GATConv", {"att_src": (1, 4, 16), "att_dst": (1, 4, 16)}, []),
        ("Custom", {"filters": (16, 24, 3), "kernel_size": 3}, [(16, 72)]),
        ("CausalConv", {"weight": (16, 24, 3), "bias": (16,)}, [(16, 72)]),
    ],
)
def test_class_named_conv_is_not_assumed_to_be_convolution(class_name, members, expected):
    model = make_module(conv1=make_graph_layer(class_name, **members), lm_head=Linear(16, 3))
    assert get_matrix_shapes(model) == expected


def make_drop_in_lstm(input_size, hidden_size):
    """Return a fake of Opacus's DPLSTM, which registers its cells' weights under torch's names."""
    cell = make_module(
        ih=Linear(input_size, 4 * hidden_size), hh=Linear(hidden_size, 4 * hidden_size)
    )
    params = {
        f"{x}_{y}_l0": getattr(getattr(cell, y), x)
        for x in ("weight", "bias")
        for y in ("ih", "hh")
    }
    return make_module("DPLSTM", hidden_size=hidden_size, l0=cell, **params)


@pytest.mark.parametrize("has_head", [True, False])
def test_drop_in_recurrent_layer_is_routed_as_lstm(has_head):
    def get_model_reasons(make_lstm):
        head = {"last": Linear(5, 3)} if has_head else {}
        return get_reasons(make_module(first=Linear(4, 6), rnn=make_lstm(6, 5), **head))

    assert get_model_reasons(make_drop_in_lstm) == get_model_reasons(nn.LSTM)
