"""Finds the function behind a module's decorated or replaced method. Runs none of its code."""

from __future__ import annotations

from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch import nn

MAX_WRAPPER_DEPTH = 16  # also terminates reference cycles


def unwrap_member(member: Any, module: nn.Module, name: str) -> tuple[FunctionType | None, bool]:
    """Follow `__wrapped__` and bound methods of `module` from `member` to a Python function.

    Returns:
        The function, or None if there is none; and whether it was bound to `module`.
    """
    is_bound = False
    for _ in range(MAX_WRAPPER_DEPTH):
        if type(member) is MethodType and member.__self__ is module:
            member, is_bound = member.__func__, True
        elif type(member) is MethodType or _is_defined_in_class(member, name):
            break  # a method may use `functools.wraps` only to copy another one's docstring
        elif "__wrapped__" in getattr(member, "__dict__", ()):
            member = vars(member)["__wrapped__"]
        else:
            break
    return member if type(member) is FunctionType else None, is_bound


def _is_defined_in_class(member: Any, name: str) -> bool:
    qualname = member.__code__.co_qualname if type(member) is FunctionType else ""
    return qualname.endswith(f".{name}") and not qualname.endswith(f"<locals>.{name}")


def read_closure(function: FunctionType) -> dict[str, Any]:
    """Return the values of the function's free variables, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def find_wrapped_method(
    function: FunctionType, module: nn.Module, name: str, wrappers: tuple[FunctionType, ...] = ()
) -> tuple[str, FunctionType, bool] | None:
    """Find the method `name` in the closure of a wrapper that was made without `functools.wraps`.

    Args:
        wrappers: The wrappers around `function`, which its closure may refer back to.

    Returns:
        The free variable that leads to the method; its function, which may be another wrapper; and
        whether that is bound to `module`. None unless exactly one variable leads to the method.
    """
    wrappers, candidates = (*wrappers, function), []
    for variable, value in read_closure(function).items():
        inner, is_bound = unwrap_member(value, module, name)
        if inner is None or inner in wrappers or len(wrappers) > MAX_WRAPPER_DEPTH:
            continue
        if inner.__code__.co_name == name or find_wrapped_method(inner, module, name, wrappers):
            candidates.append((variable, inner, is_bound))
    return candidates[0] if len(candidates) == 1 else None


def uses_module_members(function: FunctionType, module: nn.Module) -> bool:
    """Return whether `function` names a submodule, a parameter or a custom method of `module`."""
    return any(
        name in module._modules
        or name in module._parameters
        or (not hasattr(nn.Module, name) and any(name in vars(cls) for cls in type(module).__mro__))
        for name in function.__code__.co_names
    )
