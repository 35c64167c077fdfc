"""The definition of a task, and helpers that build its data splits."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Task:
    make_model: Any
    #: (inputs, targets) by split name. Integer targets are class labels; float ones are regression
    #: targets. If there is a "pretrain" split, the first half of a run trains on it.
    splits: dict
    step_count: int = 1000
    batch_size: int = 32
    lr_schedule: str = "trapezoid"
    #: A custom training loss, called with (model, inputs, targets, progress in [0, 1)).
    train_loss_fn: Any = None
    #: A custom evaluation loss, called with (model, inputs, targets).
    eval_loss_fn: Any = None
    #: Overrides of the default "lr", "weight_decay" and "options".
    optimizer_overrides: dict = field(default_factory=dict)


def make_seeded_generator():
    return torch.Generator().manual_seed(0)


def split_dataset(inputs, targets, train_size, validation_size):
    """Return random train, validation and test splits. The test split is twice the validation's."""
    indices = torch.randperm(len(targets), generator=make_seeded_generator())
    sizes = {"train": train_size, "validation": validation_size, "test": 2 * validation_size}
    split_indices = indices[: sum(sizes.values())].split(list(sizes.values()))
    return {name: (inputs[rows], targets[rows]) for name, rows in zip(sizes, split_indices)}
