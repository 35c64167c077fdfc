"""The built-in MLX layers that have weights, and mlx-lm's LoRA, DoRA and experts."""

import importlib
import importlib.util
import sys
from functools import partial

from mlx import nn

from mimuon.adapters.mlx import MiMuon

from . import ADAMW, Case, list_matrix_rows

WIDTH = 32  # the smallest that can be quantized


def import_mlx_lm(name):
    """Import a module of mlx-lm without its packages' `__init__`, which import transformers."""
    for package in ("mlx_lm", "mlx_lm.tuner"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return importlib.import_module(f"mlx_lm.{name}")


def make_matmul_case(make_layer, routes):
    """Return a case whose matrices are all heads if it is the last layer."""
    return Case(make_layer, routes, [ADAMW] * len(routes))


def make_attention_routes(count):
    return [(WIDTH, WIDTH)] * 4 * count


def list_builtin_cases():
    mlp_routes = [(8, WIDTH), (WIDTH, 8)]
    encoder_routes = make_attention_routes(1) + mlp_routes
    decoder_routes = make_attention_routes(2) + mlp_routes
    cases = {
        name: make_matmul_case(partial(getattr(nn, name), WIDTH, 5), [(5, WIDTH)])
        for name in ("Linear", "AllToShardedLinear", "ShardedToAllLinear")
    }
    for ndim in (1, 2, 3):
        for name in (f"Conv{ndim}d", f"ConvTranspose{ndim}d"):
            make_layer = partial(getattr(nn, name), WIDTH, 5, 2, bias=False)
            cases[name] = make_matmul_case(make_layer, [(5, WIDTH * 2**ndim)])
    for name in ("QuantizedLinear", "QuantizedAllToShardedLinear", "QuantizedShardedToAllLinear"):
        cases[name] = Case(partial(getattr(nn, name), WIDTH, 5, group_size=32), [])
    for name in ("BatchNorm", "LayerNorm", "RMSNorm", "PReLU"):
        cases[name] = Case(partial(getattr(nn, name), WIDTH), [])
    return cases | {
        "QQLinear": make_matmul_case(lambda: nn.QQLinear(WIDTH, 5).train(), [(5, WIDTH)]),
        "Conv2d with groups": make_matmul_case(
            partial(nn.Conv2d, WIDTH, 6, 3, groups=2), [(6, 144)]
        ),
        "Bilinear": make_matmul_case(partial(nn.Bilinear, WIDTH, 4, 5), [(5, 4 * WIDTH)]),
        "Embedding": Case(partial(nn.Embedding, 9, 5), [ADAMW]),
        "QuantizedEmbedding": Case(partial(nn.QuantizedEmbedding, 9, WIDTH, 32), []),
        "GroupNorm": Case(partial(nn.GroupNorm, 2, WIDTH), []),
        "InstanceNorm": Case(partial(nn.InstanceNorm, WIDTH, affine=True), []),
        "RNN": Case(partial(nn.RNN, WIDTH, 5), [(5, WIDTH), (5, 5)]),
        "GRU": Case(partial(nn.GRU, WIDTH, 5), [(15, WIDTH), (15, 5)]),
        "LSTM": Case(partial(nn.LSTM, WIDTH, 5), [(20, WIDTH), (20, 5)]),
        "MultiHeadAttention": Case(
            partial(nn.MultiHeadAttention, WIDTH, 2), make_attention_routes(1)
        ),
        "TransformerEncoderLayer": Case(
            partial(nn.TransformerEncoderLayer, WIDTH, 2, 8), encoder_routes
        ),
        "TransformerDecoderLayer": Case(
            partial(nn.TransformerDecoderLayer, WIDTH, 2, 8), decoder_routes
        ),
        "TransformerEncoder": Case(partial(nn.TransformerEncoder, 1, WIDTH, 2, 8), encoder_routes),
        "TransformerDecoder": Case(partial(nn.TransformerDecoder, 1, WIDTH, 2, 8), decoder_routes),
        "Transformer": Case(
            partial(nn.Transformer, WIDTH, 2, 1, 1, 8), encoder_routes + decoder_routes
        ),
    }


def make_adapter(class_path, make_base):
    module_name, class_name = class_path.split(".")
    adapter_class = getattr(import_mlx_lm(f"tuner.{module_name}"), class_name)
    adapter = adapter_class.from_base(make_base(), r=2)
    for child in adapter.children().values():
        if isinstance(child, nn.Module):
            child.freeze()
    return adapter


def make_expert_layer(class_name, *args, **kwargs):
    return getattr(import_mlx_lm("models.switch_layers"), class_name)(*args, **kwargs)


def list_mlx_lm_cases():
    cases = {}
    for prefix in ("lora.LoRA", "dora.DoRA"):
        bases = {
            "": (partial(nn.Linear, WIDTH, 5), 5),
            ", square": (partial(nn.Linear, WIDTH, WIDTH), WIDTH),
            ", quantized": (partial(nn.QuantizedLinear, WIDTH, 5, group_size=32), 5),
        }
        for suffix, (make_base, width) in bases.items():
            make_layer = partial(make_adapter, f"{prefix}Linear", make_base)
            cases[f"{prefix}Linear{suffix}"] = make_matmul_case(
                make_layer, [(2, WIDTH), (width, 2)]
            )
        make_layer = partial(make_adapter, f"{prefix}Embedding", partial(nn.Embedding, 9, 5))
        cases[f"{prefix}Embedding"] = Case(make_layer, [ADAMW] * 2)
    for width in (5, WIDTH):
        make_base = partial(make_expert_layer, "SwitchLinear", WIDTH, width, 3)
        cases[f"SwitchLinear to {width}"] = Case(make_base, [(width, WIDTH)] * 3 + [ADAMW])
        cases[f"LoRASwitchLinear to {width}"] = Case(
            partial(make_adapter, "lora.LoRASwitchLinear", make_base),
            [(2, WIDTH)] * 3 + [(width, 2)] * 3,
        )
    up_routes, down_routes = [(8, WIDTH)] * 3, [(WIDTH, 8)] * 3
    return cases | {
        "SwitchGLU": Case(
            partial(make_expert_layer, "SwitchGLU", WIDTH, 8, 3), up_routes * 2 + down_routes
        ),
        "SwitchMLP": Case(
            partial(make_expert_layer, "SwitchMLP", WIDTH, 8, 3), up_routes + down_routes
        ),
        "MultiLinear": Case(
            lambda: import_mlx_lm("models.mla").MultiLinear(WIDTH, 5, 3), [(5, WIDTH)] * 3
        ),
    }


def list_cases():
    return list_builtin_cases() | list_mlx_lm_cases()


def collect_rows(case, is_last, name):
    """Return the rows of the layer of `case`, between two `Linear` layers or after one."""
    model = nn.Module()
    model.first = nn.Linear(7, WIDTH)
    model[name] = case.make_layer()
    if not is_last:
        matrix_shapes = [route for route in case.hidden_routes if route != ADAMW]
        is_recurrent = isinstance(model[name], (nn.RNN, nn.GRU, nn.LSTM))
        model.second = nn.Linear(matrix_shapes[-1][is_recurrent] if matrix_shapes else WIDTH, 3)
    (optimizer := MiMuon(0.02)).init(model)
    return [x for x in list_matrix_rows(optimizer.report()) if x.parameter.startswith(f"{name}.")]
