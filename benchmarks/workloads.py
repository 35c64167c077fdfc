"""The hidden matrices of real models, as (out, in) shapes, with heavy-tailed gradients."""

import math
from typing import NamedTuple

import numpy as np


def make_gpt2_small_shapes(block_count):
    return [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * block_count


def make_llama_shapes(block_count, width, query_dim, key_dim, mlp_dim):
    attention = [(query_dim, width), (key_dim, width), (key_dim, width), (width, query_dim)]
    return [*attention, (mlp_dim, width), (mlp_dim, width), (width, mlp_dim)] * block_count


def make_resnet_shapes(depths, bottleneck):
    shapes, in_channels = [(64, 3, 7, 7)], 64
    for width, depth in zip((64, 128, 256, 512), depths):
        out_channels = 4 * width if bottleneck else width
        for _ in range(depth):
            if bottleneck:
                shapes += [
                    (width, in_channels, 1, 1),
                    (width, width, 3, 3),
                    (out_channels, width, 1, 1),
                ]
            else:
                shapes += [(width, in_channels, 3, 3), (width, width, 3, 3)]
            shapes += [(out_channels, in_channels, 1, 1)] * (in_channels != out_channels)
            in_channels = out_channels
    return shapes


# A 3-D shape is a stack. Blocks repeat, so on a CPU a few give the whole model's speedups.
CPU_WORKLOADS = {
    "gpt2-small": make_gpt2_small_shapes(2),
    "smollm2-135m": make_llama_shapes(4, 576, 576, 192, 1536),
    "qwen3-0.6b": make_llama_shapes(1, 1024, 2048, 1024, 3072),
    "resnet-18": make_resnet_shapes((2, 2, 2, 2), bottleneck=False),
    "experts": [(32, 768, 256), (32, 256, 768)],
    "lora": [(16, 1024), (1024, 16), (16, 1024), (3072, 16)] * 48,
    "tiny": [(384, 128), (128, 128), (512, 128), (128, 512)] * 4,
    "layer-wise": [(576, 192), (192, 192), (768, 192), (192, 768)] * 12,
    "bfloat16": make_llama_shapes(2, 576, 576, 192, 1536),
}
#: Overrides of the `Case` defaults, which are float32 parameters in one group.
CASE_OVERRIDES = {"layer-wise": {"group_size": 4}, "bfloat16": {"dtype": "bfloat16"}}
GPU_WORKLOADS = {
    "llama-1b": make_llama_shapes(16, 2048, 2048, 512, 8192),
    "qwen3-0.6b": make_llama_shapes(28, 1024, 2048, 1024, 3072),
    "gpt2-small": make_gpt2_small_shapes(12),
    "vit-small-whole": [(1152, 384), (384, 384), (1536, 384), (384, 1536)] * 12,
    "resnet-50": make_resnet_shapes((3, 4, 6, 3), bottleneck=True),
    "lora": CPU_WORKLOADS["lora"],
    "experts": [(64, 1536, 512), (64, 512, 768)],
}
# The AdamW parameters of those models. The 4-D tensor shows the effect of the memory format.
ADAMW_WORKLOADS = {
    "qwen3-0.6b": [
        (151936, 1024),
        (1024,),
        *[(1024,), (1024,), (128,), (128,)] * 28,
        (1, 64, 8, 8),
    ],
    "resnet-50": [
        (1000, 2048),
        (1000,),
        *[s[:1] for s in GPU_WORKLOADS["resnet-50"]] * 2,
        (1, 64, 8, 8),
    ],
}
EXTRA_WORKLOADS = {
    "gpt2-small-whole": make_gpt2_small_shapes(12),
    "smollm2-135m-whole": make_llama_shapes(30, 576, 576, 192, 1536),
    "vit-small": [(384, 384)] * 24 + [(1536, 384), (384, 1536)] * 6,
    "one-matrix": [(1000, 2500)],
    "mlp": [(256, 784), (256, 256), (100, 256)],
    "smoke": [(24, 8), (8, 8), (2, 8, 12), (4, 2, 3, 3)],
}


class Case(NamedTuple):
    grad_sets: list  # each set has one float32 gradient per parameter
    dtype: str = "float32"  # of the parameters and their gradients
    group_size: int | None = None  # consecutive parameters per group; each group has its own lr


def make_case(name, shapes):
    return Case(
        [generate_gradients(shapes, seed) for seed in (0, 1)], **CASE_OVERRIDES.get(name, {})
    )


def generate_gradients(shapes, seed):
    """Return gradients whose singular values follow a power law: median ≈ 1e-3 of the largest."""
    rng, grad_by_shape = np.random.default_rng(seed), {}
    for shape in dict.fromkeys(shapes):
        stack_shape = shape[:1] if len(shape) == 3 else ()
        row_count, column_count = shape[len(stack_shape)], math.prod(shape[len(stack_shape) + 1 :])
        min_dim = min(row_count, column_count)
        left = rng.standard_normal((*stack_shape, row_count, min_dim), np.float32)
        right = rng.standard_normal((*stack_shape, min_dim, column_count), np.float32)
        grad = (left * np.arange(1, min_dim + 1, dtype=np.float32) ** -1.1) @ right
        grad_by_shape[shape] = (
            0.1 * grad / np.linalg.norm(grad, axis=(-2, -1), keepdims=True)
        ).reshape(shape)
    return [grad_by_shape[shape] for shape in shapes]


def flatten_to_matrices(arrays):
    """Split stacks and flatten kernels, for baselines that accept only 2-D parameters."""
    return [m for x in arrays for m in (x if x.ndim == 3 else [x.reshape(len(x), -1)])]
