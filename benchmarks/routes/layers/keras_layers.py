"""The built-in Keras layers that have weights."""

from functools import partial

import keras
from keras import layers

from mimuon.adapters.keras import MiMuon

from . import ADAMW, Case, list_matrix_rows

SEQUENCE, IMAGE = (4, 6), (4, 4, 6)


def make_case(layer_class, args, routes, input_shape=(6,), last_routes=None, **kwargs):
    return Case(partial(layer_class, *args, **kwargs), routes, last_routes, input_shape)


def make_matmul_case(layer_class, args, routes, input_shape=(6,), **kwargs):
    """Return a case whose matrices are all heads if it is the last layer."""
    return make_case(layer_class, args, routes, input_shape, [ADAMW] * len(routes), **kwargs)


def make_wrapper_case(wrapper_class, make_inner, routes, input_shape, last_routes=None):
    return Case(
        lambda name: wrapper_class(make_inner(), name=name), routes, last_routes, input_shape
    )


def list_convolution_cases(ndim):
    shape, taps = (*[4] * ndim, 6), 2**ndim
    cases = {
        f"Conv{ndim}D": ((5, 2), [(5, 6 * taps)], [ADAMW]),
        f"Conv{ndim}DTranspose": ((5, 2), [(5, 6 * taps)], [ADAMW]),
        f"DepthwiseConv{ndim}D": ((2, 1, "valid", 3), [(18, taps)], [ADAMW]),
        f"SeparableConv{ndim}D": ((5, 2), [(6, taps), (5, 6)], [(6, taps), ADAMW]),
    }
    return {
        name: make_case(getattr(layers, name), args, routes, shape, last_routes, use_bias=False)
        for name, (args, routes, last_routes) in cases.items()
        if hasattr(layers, name)
    } | {
        f"ConvLSTM{ndim}D": make_case(
            getattr(layers, f"ConvLSTM{ndim}D"),
            (5, 2),
            [(20, 6 * taps), (20, 5 * taps)],
            (2, *shape),
        )
    }


def list_recurrent_cases():
    routes_by_name = {
        "SimpleRNN": [(5, 6), (5, 5)],
        "GRU": [(15, 6), (15, 5), ADAMW],  # its bias has two rows
        "LSTM": [(20, 6), (20, 5)],
    }
    cases = {}
    for name, routes in routes_by_name.items():
        cases[name] = make_case(getattr(layers, name), (5,), routes, SEQUENCE)
        make_cell = partial(getattr(layers, f"{name}Cell"), 5)
        cases[f"{name}Cell"] = make_wrapper_case(layers.RNN, make_cell, routes, SEQUENCE)
    cases["StackedRNNCells"] = make_wrapper_case(
        layers.RNN,
        lambda: layers.StackedRNNCells([layers.SimpleRNNCell(5), layers.LSTMCell(3)]),
        [(5, 6), (5, 5), (12, 5), (12, 3)],
        SEQUENCE,
    )
    cases["Bidirectional"] = make_wrapper_case(
        layers.Bidirectional, partial(layers.LSTM, 5), routes_by_name["LSTM"] * 2, SEQUENCE
    )
    return cases


def list_foreign_cases():
    """Return the wrappers of other libraries' modules, each of which needs its own backend."""
    if keras.backend.backend() == "torch":
        import torch

        def make_wrapper(name):
            module = torch.nn.Conv1d(4, 5, 3)
            return layers.TorchModuleWrapper(module, name=name, output_shape=(None, 5, 4))

        case = Case(make_wrapper, [(5, 12)], [ADAMW], SEQUENCE)
        return {"TorchModuleWrapper": case}

    def make_jax_layer(name):
        params = {"conv": {"kernel": keras.ops.ones((1, 6, 5))}}
        return layers.JaxLayer(
            lambda params, inputs: inputs @ params["conv"]["kernel"][0], params=params, name=name
        )

    return {"JaxLayer": Case(make_jax_layer, [(5, 6)], [ADAMW])}


def list_cases():
    einsum, dense = layers.EinsumDense, partial(layers.Dense, 5)
    cases = {
        "Dense": make_matmul_case(layers.Dense, (5,), [(5, 6)]),
        "Dense with LoRA": make_matmul_case(layers.Dense, (5,), [(2, 6), (5, 2)], lora_rank=2),
        "Conv2D with LoRA": make_matmul_case(
            layers.Conv2D, (5, 2), [(3, 24), (5, 3)], IMAGE, lora_rank=3
        ),
        "Conv2D with groups": make_matmul_case(layers.Conv2D, (4, 2), [(4, 12)], IMAGE, groups=2),
        "EinsumDense": make_matmul_case(einsum, ("ab,bcd->acd", (3, 5)), [(15, 6)]),
        "EinsumDense, outputs first": make_matmul_case(einsum, ("ab,cb->ac", 5), [(5, 6)]),
        "EinsumDense, stacked": make_matmul_case(
            einsum, ("abc,bcd->abd", (4, 5)), [(5, 6)] * 4, SEQUENCE
        )._replace(last_routes=[ADAMW]),
        "EinsumDense, elementwise": make_case(einsum, ("abc,bc->abc", SEQUENCE), [ADAMW], SEQUENCE),
        "EinsumDense with LoRA": make_matmul_case(
            einsum, ("abc,bcd->ad", 5), [(2, 24), (5, 2)], SEQUENCE, lora_rank=2
        ),
        "TernaryDense": make_matmul_case(layers.TernaryDense, (5,), [(5, 6)]),
        "Embedding": make_case(layers.Embedding, (9, 5), [ADAMW]),
        "Embedding with LoRA": make_case(layers.Embedding, (9, 5), [ADAMW] * 2, lora_rank=2),
        "ReversibleEmbedding": make_case(
            layers.ReversibleEmbedding, (9, 5), [ADAMW] * 2, tie_weights=False
        ),
        "PReLU": make_case(layers.PReLU, (), [ADAMW], IMAGE),
        "PReLU on sequences": make_case(layers.PReLU, (), [ADAMW], SEQUENCE),
        "BatchNormalization": make_case(layers.BatchNormalization, (), []),
        "GroupNormalization": make_case(layers.GroupNormalization, (2,), []),
        "LayerNormalization": make_case(
            layers.LayerNormalization, ((1, 2),), [ADAMW] * 2, SEQUENCE
        ),
        "RMSNormalization": make_case(layers.RMSNormalization, ((1, 2),), [ADAMW], SEQUENCE),
        "Normalization": make_case(layers.Normalization, (), []),
        "STFTSpectrogram": make_matmul_case(
            layers.STFTSpectrogram, ("log", 4, 2, 16), [(9, 4)] * 2, (8, 6), trainable=True
        ),
        "SpectralNormalization": make_wrapper_case(
            layers.SpectralNormalization, dense, [(5, 6)], (6,), [ADAMW]
        ),
        "TimeDistributed": make_wrapper_case(
            layers.TimeDistributed, dense, [(5, 6)], SEQUENCE, [ADAMW]
        ),
        "Attention": make_case(layers.Attention, (True, "concat"), [], SEQUENCE),
        "AdditiveAttention": make_case(layers.AdditiveAttention, (), [], SEQUENCE),
        "MultiHeadAttention": make_case(
            layers.MultiHeadAttention, (2, 5), [(10, 6), ADAMW] * 3 + [(6, 10)], SEQUENCE
        ),
        "GroupQueryAttention": make_case(
            layers.GroupQueryAttention,
            (5, 4, 2),
            [(20, 6), (10, 6), (10, 6), (6, 20)],
            SEQUENCE,
            use_bias=False,
        ),
    }
    for ndim in (1, 2, 3):
        cases |= list_convolution_cases(ndim)
    return cases | list_recurrent_cases() | list_foreign_cases()


def collect_rows(case, is_last, name):
    """Return the report's rows for the layer of `case`, between two `Dense` layers or after one."""
    inputs, layer = keras.Input((*case.input_shape[:-1], 7)), case.make_layer(name=name)
    first_layer = layers.Dense(case.input_shape[-1])
    x = first_layer(inputs)
    if isinstance(layer, (layers.MultiHeadAttention, layers.GroupQueryAttention)):
        x = layer(x, x)
    else:
        x = layer([x, x] if isinstance(layer, layers.Attention) else x)
    model = keras.Model(inputs, x if is_last else layers.Dense(3)(x))
    model.compile(optimizer := MiMuon(0.02))
    optimizer.build(model.trainable_variables)
    return list_matrix_rows(optimizer.report())[1 : None if is_last else -1]
