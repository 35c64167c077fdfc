"""Options as attributes of an optimizer, which may be assigned between steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from mimuon_core.options import OPTION_NAMES, STATE_OPTIONS, Options

T = TypeVar("T", bound=type)


def add_option_attributes(*, lr_name: str) -> Callable[[T], T]:
    """Return a class decorator that adds a property for each option except the learning rate.

    The class must define `_get_option(name)` and `_set_option(name, value)`. Accessing `adamw`,
    `layout`, `split` or the other name of the learning rate raises AttributeError, since assigning
    them would have no effect.

    Args:
        lr_name: The class's attribute for the learning rate: "lr" or "learning_rate".
    """

    def add_properties(cls: T) -> T:
        for name in OPTION_NAMES:
            if name != "lr":
                setattr(cls, name, _make_option_property(name))
        for name in ("adamw", "layout", "split"):
            hint = f"Routes are fixed at construction: pass {name}= to a new optimizer."
            setattr(cls, name, _make_rejecting_property(name, hint))
        other_lr_name = "learning_rate" if lr_name == "lr" else "lr"
        setattr(cls, other_lr_name, _make_rejecting_property(other_lr_name, f"Use {lr_name}."))
        return cls

    return add_properties


def require_same_state_options(current: Options, new: Options) -> None:
    """Raise ValueError if `new` requires different state arrays than `current`."""
    for name in STATE_OPTIONS:
        if getattr(new, name) != getattr(current, name):
            raise ValueError(
                f"{name} cannot change from {getattr(current, name)!r} to {getattr(new, name)!r}, "
                f"since the state already exists. Pass {name}= to a new optimizer."
            )


def _make_option_property(name: str) -> property:
    return property(
        lambda self: self._get_option(name),
        lambda self, value: self._set_option(name, value),
        doc=f"The option `{name}`, which may be assigned between steps.",
    )


def _make_rejecting_property(name: str, hint: str) -> property:
    def raise_error(*_: Any) -> None:
        raise AttributeError(f"MiMuon has no attribute {name!r}. {hint}")

    return property(raise_error, raise_error)
