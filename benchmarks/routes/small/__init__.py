"""Small models like those that users write for themselves. All were written by a language model.

Every second model of each file is held out, so add new ones at the end of a file. Routing reads
the names of the classes, layers and parameters, so those names are test data.
"""

from functools import partial

import torch

from . import autoencoders, recommenders, reinforcement, tutorials


def build_model(model_class):
    """Return a model on the meta device, and its inputs."""
    with torch.device("meta"):
        return model_class(), tuple(make_input() for make_input in model_class.inputs)


def _make_model_set(start_index):
    """Return the factories of every second model of each file, from `start_index` on."""
    modules = (reinforcement, autoencoders, recommenders, tutorials)
    classes = [cls for module in modules for cls in _list_model_classes(module)[start_index::2]]
    return {cls.__name__: partial(build_model, cls) for cls in classes}


def _list_model_classes(module):
    return [value for value in vars(module).values() if hasattr(value, "inputs")]


TUNING, HELD_OUT = _make_model_set(0), _make_model_set(1)
