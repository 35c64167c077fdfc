"""Parses and matches the `adamw`, `layout` and `split` options, which override routes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from .route import AXIS_LABELS

#: One label per axis: "out", "in" or "stack".
Layout: TypeAlias = tuple[str, ...]
#: (sizes, repeat count), or a number of equal parts.
Split: TypeAlias = tuple[tuple[int, ...], int] | int
T = TypeVar("T")


@dataclass(frozen=True)
class ParamOverride:
    """The user's override for one parameter. None means that a field is not overridden."""

    algorithm: str | None = None
    layout: Layout | None = None
    split: Split | None = None


@dataclass(frozen=True)
class Overrides:
    """Route overrides, keyed by `fnmatch` patterns that match whole dotted parameter names.

    Attributes:
        adamw: Patterns of the parameters that use AdamW. These take precedence over the others.
        layout: The layout for each pattern. A matching parameter uses MiMuon.
        split: The split along the outputs for each pattern. Each part is a separate matrix.

    Example:
        >>> from mimuon_core.routing import Tensor, route_model
        >>> from mimuon_core.routing.overrides import Overrides
        >>> overrides = Overrides.checked(adamw=["router.*"], split={"qkv.weight": (16, 4, 4)})
        >>> tensors = [Tensor("router.weight", (4, 8)), Tensor("qkv.weight", (24, 8))]
        >>> router, qkv = route_model(tensors, overrides)
        >>> router.algorithm, qkv.matrix_shapes
        ('adamw', [(16, 8), (4, 8), (4, 8)])
    """

    adamw: tuple[str, ...] = ()
    layout: Mapping[str, Layout] = field(default_factory=dict)
    split: Mapping[str, Split] = field(default_factory=dict)

    @staticmethod
    def checked(adamw: Any = None, layout: Any = None, split: Any = None) -> Overrides:
        """Parse the options as the user passed them. Raise ValueError if one is invalid."""
        patterns = [adamw] if isinstance(adamw, str) else adamw or ()
        is_list = isinstance(patterns, (Sequence, set))
        if not (is_list and all(isinstance(pattern, str) for pattern in patterns)):
            raise ValueError(
                f"adamw must be a list of name patterns, such as ['*.router.*'], not {adamw!r}."
            )
        return Overrides(
            tuple(patterns),
            _parse_pattern_mapping("layout", layout, parse_layout),
            _parse_pattern_mapping("split", split, parse_split),
        )

    def get_override(self, names: Sequence[str]) -> ParamOverride:
        """Return the override for a parameter with these `names`. `adamw` takes precedence."""
        if any(_matches_any(pattern, names) for pattern in self.adamw):
            return ParamOverride("adamw")
        return ParamOverride(
            None,
            _get_matching_value("layout", self.layout, names),
            _get_matching_value("split", self.split, names),
        )

    def require_matches(self, names: Sequence[str], other_names: frozenset[str]) -> None:
        """Raise ValueError if a pattern matches nothing in `names` or `other_names`."""
        for option in ("adamw", "layout", "split"):
            for pattern in getattr(self, option):
                if not (_matches_any(pattern, names) or _matches_any_cached(pattern, other_names)):
                    raise ValueError(
                        f"The {option} pattern {pattern!r} matches no parameter. Patterns match "
                        f"whole dotted names, such as {', '.join(map(repr, names[:3]))}."
                    )


def parse_layout(value: Any) -> Layout:
    """Parse a string such as "stack out in". Raise ValueError if it is invalid."""
    labels = tuple(value.split()) if isinstance(value, str) else ()
    if not {"out", "in"} <= set(labels) <= set(AXIS_LABELS):
        raise ValueError(
            "layout must have one label per axis: 'out', 'in' and optionally 'stack', as in "
            f"'stack out in'. Got {value!r}."
        )
    return labels


def parse_split(value: Any) -> Split:
    """Parse a part count, a sequence of sizes, or a mapping with "sizes" and "repeat"."""
    try:
        is_scalar = hasattr(value, "__index__") and not getattr(value, "ndim", 0)
        if is_scalar and not isinstance(value, bool) and value > 0:
            return operator.index(value)
        has_repeat = isinstance(value, Mapping)
        sizes = tuple(map(operator.index, value["sizes"] if has_repeat else value))
        repeat = operator.index(value["repeat"]) if has_repeat else 1
        if min(sizes) > 0 and repeat > 0:
            return sizes, repeat
    except (TypeError, ValueError, KeyError):
        pass
    raise ValueError(
        "split must be a number of equal parts, a tuple of positive sizes such as (64, 16, 16), "
        f"or {{'sizes': (32, 8, 8), 'repeat': 2}}. Got {value!r}."
    )


def resolve_split_sizes(
    split: Split | None, shape: tuple[int, ...], layout: Layout
) -> tuple[tuple[int, ...], int]:
    """Return (sizes, repeat count). `Route` rejects sizes that do not sum to the outputs."""
    if not isinstance(split, int):
        return split or ((), 1)
    output_count = math.prod(dim_size for dim_size, label in zip(shape, layout) if label == "out")
    part_count = min(split, output_count + 1)  # bounds the tuple; an invalid count stays invalid
    return (max(1, output_count // split),) * part_count, 1


def _parse_pattern_mapping(option: str, value: Any, parse: Callable[[Any], T]) -> dict[str, T]:
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(isinstance(pattern, str) for pattern in value):
        raise ValueError(f"{option} must map name patterns to values, as in {{'*': {value!r}}}.")
    return {pattern: parse(item) for pattern, item in value.items()}


def _matches_any(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


@lru_cache(maxsize=32)  # one optimizer per parameter repeats this query with the same names
def _matches_any_cached(pattern: str, names: frozenset[str]) -> bool:
    return _matches_any(pattern, names)


def _get_matching_value(
    option: str, values_by_pattern: Mapping[str, T], names: Sequence[str]
) -> T | None:
    """Return the value of the patterns that match, or None. Raise ValueError on a conflict."""
    matched = {
        pattern: value
        for pattern, value in values_by_pattern.items()
        if _matches_any(pattern, names)
    }
    if len(set(matched.values())) > 1:
        raise ValueError(
            f"The {option} patterns {list(matched)} give conflicting values for {names[0]!r}. "
            "Make one of them more specific."
        )
    return next(iter(matched.values()), None)
