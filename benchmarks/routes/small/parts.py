"""Helpers for the small models. A class with `inputs` is a model; any other is a submodule."""

from functools import partial
from itertools import pairwise

import torch
from torch import nn


def make_float_input(*shape):
    """Return a factory of a float input of shape (2, *shape)."""
    return partial(torch.zeros, 2, *shape)


def make_id_input(*shape):
    """Return a factory of an int64 input of shape (2, *shape)."""
    return partial(torch.zeros, 2, *shape, dtype=torch.long)


def concat_features(*tensors):
    return torch.cat(tensors, 1)


def make_mlp(*widths, final_activation=None):
    """Return linear layers separated by ReLUs, followed by `final_activation` if it is set."""
    modules = []
    for in_features, out_features in pairwise(widths):
        modules += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*modules[:-1], *([final_activation] if final_activation else []))
