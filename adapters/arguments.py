"""Docs of the arguments that all adapters share. A test checks that docs/options.md matches."""

from __future__ import annotations

import inspect
import textwrap
from typing import Any, TypeVar

T = TypeVar("T")

ARGUMENT_DOCS = {
    "momentum": "The momentum coefficient, in [0, 1). The momentum buffer is an exponential "
    "moving average, not a sum.",
    "weight_decay": "Decoupled weight decay for the hidden matrices.",
    "tau": "The singular value gap below which a matrix takes a fallback step (momentum SGD): "
    '"auto", which sets one per matrix, or a number. 0 is Muon, and a number with no other option '
    "is the paper's rule.",
    "tau_ratio": 'In (0, 1). Under "auto", the fraction of its earlier value that a momentum norm '
    "must fall below, during parameter norm growth, before fallback steps begin. A larger value "
    "stops fitting the training data earlier.",
    "fallback_rate": 'In (0, 1]. The maximum fraction of fallback steps under "auto".',
    "criterion": 'The quantity that is compared with tau: "gap", or "norm", which needs no '
    "eigensolver.",
    "check_every": "The number of steps between gap tests. None means 1 with a numeric tau. Under "
    '"auto" it means no gap test until the training data is memorized.',
    "nesterov": "Whether to use Nesterov momentum, as most Muon implementations do.",
    "method": 'The orthogonalization method: "newton_schulz", or "svd", which is exact.',
    "ns_steps": "The number of Newton-Schulz steps, from 1 to 100.",
    "ns_coefficients": '"jordan", which is (3.4445, −4.7750, 2.0315); "polar_express"; a triple; '
    "or one triple per step.",
    "ns_dtype": "The dtype of Newton-Schulz, as a name or a dtype object. None means float32 on a "
    "CPU, half precision on most GPUs and on a TPU, and float64 for float64 parameters.",
    "lr_scaling": 'The scale factor of an orthogonalized update. "none" is 1, "original" is '
    '√max(1, out/in), and "spectral" is √(out/in), with which a learning rate transfers across '
    'model widths. "match_rms_adamw" is 0.2·√max(out, in), which gives updates of about AdamW\'s '
    "RMS.",
    "normuon": "Whether to normalize each output of an orthogonalized update by its running RMS, "
    "as NorMuon does.",
    "cautious_weight_decay": "Whether to apply weight decay only to entries that have the same "
    "sign as their update. It applies to the AdamW part too.",
    "momentum_dtype": '"bfloat16" halves the memory of the matrices\' momentum buffers.',
    "adamw": 'Name patterns of the parameters that use AdamW, such as ["*.router.*"].',
    "layout": "Name patterns of the parameters that use MiMuon, each mapped to one label per "
    'axis, such as {"*.experts.w*": "stack in out"}.',
    "split": "Name patterns of the parameters whose output axis holds several matrices, each "
    'mapped to their sizes or their count, such as {"*.qkv.weight": (64, 16, 16)}.',
    "adamw_lr_ratio": "The AdamW part's learning rate divided by the matrices', so that one "
    'schedule controls both. None means 0.05, or 1 with "match_rms_adamw".',
    "adamw_betas": "The decay rates of AdamW's two moments.",
    "adamw_eps": "The term that AdamW adds to its denominator, for numerical stability.",
    "adamw_weight_decay": "Decoupled weight decay for the AdamW part.",
}


def append_argument_docs(public: T) -> T:
    """Extend the docstring's `Args:` section with the shared arguments in the signature."""
    target: Any = public
    head, title, rest = inspect.cleandoc(target.__doc__ or "").partition("Args:")
    arguments, separator, tail = rest.partition("\n\n")
    lines = [head + title + arguments]
    for name in inspect.signature(target).parameters:
        if name in ARGUMENT_DOCS:
            text = f"{name}: {ARGUMENT_DOCS[name]}"
            lines += textwrap.wrap(text, 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
    target.__doc__ = "\n".join(lines) + separator + tail
    return public
