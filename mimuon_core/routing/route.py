"""A parameter's route: AdamW, or the layout with which MiMuon views it as matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from ..arrays import FLOAT_NAMES, Array, get_dtype_name

AXIS_LABELS = ("stack", "out", "in")
HEURISTIC_SUFFIX = "?"  # appended to a reason that is only a heuristic result
MAX_GRAM_DIM = 32_768  # the limit on min(m, n) of an (m, n) matrix


@dataclass(frozen=True)
class Route:
    """The algorithm and matrix layout assigned to one parameter, and the reason for it."""

    name: str  # dotted name, or the index of an unnamed parameter
    shape: tuple[int, ...]
    reason: str
    layout: tuple[str, ...] = ()  # one label per axis; empty for AdamW
    split: tuple[int, ...] = ()  # the sizes of consecutive blocks of outputs
    repeat: int = 1  # how many times that sequence of blocks repeats

    def __post_init__(self) -> None:
        if not self.layout:
            return
        if len(self.layout) != len(self.shape) or 0 in self.shape:
            raise ValueError(
                f"The layout {' '.join(self.layout)!r} does not match {self.label}. "
                "Pass one label per axis, or assign the parameter to AdamW with adamw=[...]."
            )
        output_count = self.get_size("out")
        if self.split and sum(self.split) * self.repeat != output_count:
            raise ValueError(
                f"The split of {self.label} covers {sum(self.split) * self.repeat} outputs, but "
                f"the tensor has {output_count}. Pass sizes that sum to that, or a part count that "
                "divides it. For blocks that repeat, pass {'sizes': (...), 'repeat': n}."
            )
        if any(size % self.split_unit for size in self.split):
            raise ValueError(
                f"The split of {self.label} must be along its first output axis: "
                f"use sizes that are multiples of {self.split_unit}."
            )
        if (min_dim := max(map(min, self.parts))) > MAX_GRAM_DIM:
            raise ValueError(
                f"{self.label} has a matrix whose smaller dimension is {min_dim}, over the limit "
                f"of {MAX_GRAM_DIM}. Pass split={{...}}, or assign it to AdamW with adamw=[...]."
            )

    @property
    def label(self) -> str:
        """The parameter's name and shape, for error messages."""
        return describe_param(self.name, self.shape)

    @property
    def algorithm(self) -> str:
        """The update rule: "mimuon" or "adamw"."""
        return "mimuon" if self.layout else "adamw"

    def get_axes(self, axis_label: str) -> tuple[int, ...]:
        """Return the indices of the axes with this label."""
        return tuple(axis for axis, label in enumerate(self.layout) if label == axis_label)

    def get_size(self, axis_label: str) -> int:
        """Return the product of the sizes of the axes with this label."""
        return _compute_size(self.shape, self.layout, axis_label)

    @property
    def split_unit(self) -> int:
        """The number of outputs per index of the first output axis."""
        return math.prod(self.shape[axis] for axis in self.get_axes("out")[1:])

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The shape (outputs, inputs) of each part of the split."""
        output_counts = [size * self.repeat for size in self.split] or [self.get_size("out")]
        return [(size, self.get_size("in")) for size in output_counts] if self.layout else []

    @property
    def matrix_count(self) -> int:
        """The number of matrices. They are indexed by part first, then along the stack axes."""
        return (len(self.split) or 1) * self.get_size("stack") if self.layout else 0

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """The shape (outputs, inputs) of each matrix."""
        return [part for part in self.parts for _ in range(self.get_size("stack"))]

    @property
    def max_output_dim(self) -> int:
        """The largest output dimension of any of its matrices."""
        return max(output_count for output_count, _ in self.parts)

    def require_matching_gradient(self, grad: Array) -> None:
        """Raise ValueError if `grad` has another shape, or TypeError if it is not a real float."""
        if grad.shape != self.shape:
            raise ValueError(
                f"The gradient for {self.label} has shape {tuple(grad.shape)}. "
                "Pass one gradient per parameter, in the parameter's shape."
            )
        if get_dtype_name(grad.dtype) not in FLOAT_NAMES:
            raise TypeError(
                f"The gradient for {self.label} has dtype {get_dtype_name(grad.dtype)}. "
                "Convert it to real floats."
            )


@lru_cache(maxsize=2**12)  # called often during a step, and many tensors share a shape
def _compute_size(shape: tuple[int, ...], layout: tuple[str, ...], axis_label: str) -> int:
    return math.prod(dim_size for dim_size, label in zip(shape, layout) if label == axis_label)


def is_named(name: str) -> bool:
    """Return whether `name` is a real name, rather than the index of an unnamed parameter."""
    return any(character.isalpha() for character in name)


def describe_param(name: str, shape: tuple[int, ...]) -> str:
    """Format a parameter's name and shape for an error message."""
    return f"parameter {name!r} of shape {shape}"
