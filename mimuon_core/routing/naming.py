"""Heuristics that classify a parameter by its name."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import dropwhile


def make_token_set(text: str) -> frozenset[str]:
    """Return the set of whitespace-separated tokens in `text`."""
    return frozenset(text.split())


#: Any of these in a module's name or class suggests that its last layers are a model's heads.
HEAD_TOKENS = make_token_set(
    "head heads classifier clf predictor pred predict logits score cls class bbox aux unembed "
    "detect actor policy pi critic"
)
#: These suggest a head too, but only outside blocks, whose last layers have such names as well.
OUTPUT_TOKENS = make_token_set("out output final last readout")
ATTENTION_TOKENS = make_token_set("attention attn qkv kv")
#: Any of these in a class name suggests a block, whose output is a hidden state.
BLOCK_CLASS_TOKENS = ATTENTION_TOKENS | make_token_set(
    "block layer bottleneck residual stage ffn feed feedforward"
)
#: Factors of a low-rank adapter, such as LoRA.
ADAPTER_TOKENS = make_token_set("lora lokr loha hada")
STACK_TOKENS = make_token_set("bank stack stacked expert experts moe ensemble")
_BLOCK_TOKENS = make_token_set("layer layers block blocks resblocks h")
_SUBLAYER_TOKENS = ATTENTION_TOKENS | make_token_set(
    "mlp ffn ff feed mixer intermediate experts moe"
)
_WEIGHT_TOKENS = make_token_set("weight weights kernel w")
_PROJECTION = re.compile(r"([qkvo]|qkv|gate|up|gate_up|down)_proj|c_(attn|fc|proj)")
_BIAS = re.compile(r"(.*_)?bias(es)?(_.*)?")
_NORM_PARAM = re.compile(r"scale|gamma|beta")
_NORM = re.compile(r".*norm(_?\w)?\d*|ln(_\w+|\d*)")
_EMBEDDING = re.compile(
    r"(.*_)?(\w*embed(ding)?s?|emb|embs|embedder)(_(tokens|positions|table|in|a|b|\d+))?"
    r"|wte|wpe|shared|relative_attention_bias|.*_bias_table|pos(itions?|itional)?(_enc\w*|_table)?"
    r"|(cls|class|mask|dist|reg|register)_tokens?|w_e|w_pos"
)
# An input projection often matches `_EMBEDDING` too, but only embeddings match this pattern.
_CERTAIN_EMBEDDING = re.compile(
    r"(.*_)?(tok(ens?)?|words?|vocab|pos|positions?)(_.*)?|wte|wpe|embeddings?|w_e|.*bias.*"
)
_TABLE = re.compile(r"\w+_(log|table)|rel_pos\w*|\w*tokens_delta|codebook|latents")
CERTAIN_HEAD = re.compile(
    r"lm_head|embed_out|unembed(ding)?|logits_dense|w_u|head_dist|cls_(score|logits)|bbox_(pred|reg)"
)
_HEAD = re.compile(
    r"((?!conv_|box_)\w+_)?head|heads|classifier|score|fc|output|output_layer|logits|qa_outputs"
    r"|conv_out"
)
_BLOCK = re.compile(
    r"(.*_)?\d+|.*(mlp|attn|attention|ffn|feed_?forward).*|(layer|block|expert)s?\d*|h"
)
_LINEAR = re.compile(r"(fc|dense|linear|conv|hidden|lora|up|down|gate)(\d.*|_.*)?")


@lru_cache(maxsize=2**12)
def tokenize_name(name: str) -> frozenset[str]:
    """Return the lowercase tokens of a name such as "bbox_pred" or "TwoMLPHead"."""
    return frozenset(map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)))


def split_path(name: str) -> list[str]:
    """Split `name` into lowercase components. Haiku, Keras and flat dicts vary in separators."""
    return re.findall(r"\w+", name.lower()) or [""]


def get_adamw_reason(name: str, ndim: int) -> str | None:
    """Return "bias", "norm", "embedding" or "table" if `name` implies AdamW, or else None."""
    *module_path, param_name = split_path(name)
    parent_name = module_path[-1] if module_path else ""
    if _BIAS.fullmatch(param_name) and not _EMBEDDING.fullmatch(param_name):
        return "bias"
    if _NORM_PARAM.fullmatch(param_name) or _NORM.fullmatch(
        parent_name if param_name == "weight" else param_name
    ):
        return "norm"
    is_in_embedding = param_name != "kernel" and ndim <= 3 and _EMBEDDING.fullmatch(parent_name)
    if is_in_embedding or _EMBEDDING.fullmatch(param_name):
        return "embedding"
    if _TABLE.fullmatch(param_name) or (param_name == "default" and _TABLE.fullmatch(parent_name)):
        return "table"
    return None


def is_heuristic_reason(reason: str, name: str) -> bool:
    """Return whether `reason`, the result of `get_adamw_reason` for `name`, is uncertain."""
    return reason == "embedding" and not _is_certain_embedding(name)


def _is_certain_embedding(name: str) -> bool:
    """Return whether `name`, which `get_adamw_reason` calls an embedding, is unambiguous."""
    *module_path, param_name = split_path(name)
    if param_name in _WEIGHT_TOKENS and module_path:
        return bool(_CERTAIN_EMBEDDING.fullmatch(module_path[-1])) and not module_path[
            -1
        ].startswith("embedding")
    return bool(_CERTAIN_EMBEDDING.fullmatch(param_name)) or param_name == "embed"


def is_certain_head(name: str, *, is_final: bool) -> bool:
    """Return whether only heads have this layer name, or only heads among final layers."""
    parts = [part for part in split_path(name) if part not in _WEIGHT_TOKENS and not part.isdigit()]
    layer_name = parts[-1] if parts else ""
    return bool(CERTAIN_HEAD.fullmatch(layer_name)) or (
        is_final and layer_name.endswith(("head", "classifier"))
    )


def is_certain_hidden(name: str) -> bool:
    """Return whether `name` denotes a block's projection, or its attention or MLP weight."""
    path, tokens = split_path(name), tokenize_name(name)
    if tokens & (HEAD_TOKENS - {"heads"}) or "heads" in path[:-3]:  # attention has heads too
        return False
    if any(_PROJECTION.fullmatch(part) for part in path):
        return True
    # The block must come first: `mlp.layers.2` may be a model's last layer.
    block_parts = dropwhile(
        lambda part: not tokenize_name(part) & _BLOCK_TOKENS, re.split(r"[./]", name)
    )
    is_in_sublayer = any(tokenize_name(part) & _SUBLAYER_TOKENS for part in list(block_parts)[1:])
    return is_in_sublayer and bool(tokens & (_WEIGHT_TOKENS | ADAPTER_TOKENS))


def is_block_member(name: str) -> bool:
    """Return whether `name` is certainly hidden, or is an attention, adapter or RNN matrix."""
    tokens = tokenize_name(name)
    is_recurrent = tokens & {"recurrent", "cell", "wh", "wx"}
    return is_certain_hidden(name) or bool(
        tokens & (ATTENTION_TOKENS | ADAPTER_TOKENS) or is_recurrent
    )


def is_hidden_by_name(name: str) -> bool:
    """Return whether `name` suggests a hidden layer. This is weaker than `is_certain_hidden`."""
    return any(_BLOCK.fullmatch(part) or _LINEAR.fullmatch(part) for part in split_path(name))


def find_head_module(name: str) -> tuple[str, ...] | None:
    """Return the path of the outermost module in `name` that is named like a head, if any."""
    path, is_in_block = split_path(name), False
    for depth, part in enumerate(path):
        tokens = tokenize_name(part)
        # `linear_out` is an output layer, but `out` and `out_proj` belong to attention.
        is_output_layer = tokens & OUTPUT_TOKENS and tokens & {"linear", "dense", "fc", "layer"}
        has_head_name = is_output_layer or _HEAD.fullmatch(part)
        if CERTAIN_HEAD.fullmatch(part) or (has_head_name and not is_in_block):
            return tuple(path[: depth + 1])
        is_in_block = is_in_block or bool(_BLOCK.fullmatch(part))
    return None
