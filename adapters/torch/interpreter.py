"""An abstract interpreter for the source of a model's methods. It runs none of the model's code.

A value is either concrete, such as a submodule or the length of a list, or an `AbstractValue`.
Both branches of an `if` are interpreted. dataflow.py defines the effect of a call.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from types import FunctionType
from typing import Any

from torch import nn

from .decorators import find_wrapped_method, read_closure, unwrap_member, uses_module_members
from .definitions import find_definition
from .layers import unwrap_module

Scope = dict[str, Any]

_PURE_FUNCTIONS: Scope = {f.__name__: f for f in (enumerate, len, list, range, reversed, zip)}
_PURE_METHODS = {"children", "named_children", "items", "keys", "values"}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_SEQUENCE_TYPES = (list, tuple, range, nn.Sequential, nn.ModuleList, nn.ParameterList)
_MAPPING_TYPES = (dict, nn.ModuleDict, nn.ParameterDict)
_NON_DIFFERENTIABLE_ATTRIBUTES = {"shape", "size", "ndim", "dtype", "device", "argmax", "long"}
_MAX_SEQUENCE_LENGTH = 1024  # a longer range or Python list is treated as an unknown value
_MAX_CALL_DEPTH = 32  # avoids a RecursionError. Real models nest about a dozen calls.
_MAX_ITERATIONS = 100_000  # over all loops, since nested loops multiply their counts


class AbstractValue(frozenset[Any]):
    """An unknown value, represented by the set of objects that it may depend on."""


@dataclass(frozen=True, eq=False)
class Function:
    """A parsed function or method, with its enclosing scope."""

    tree: ast.FunctionDef | ast.Lambda | None  # None if no source matches its code
    closure: Scope  # the variables of the enclosing scope
    bound_args: tuple[nn.Module, ...] = ()  # a method's `self`
    is_property: bool = False
    label: str = ""  # a method's class and name


def merge_values(*values: Any) -> AbstractValue:
    """Return one `AbstractValue` that depends on all of `values`, flattening containers."""
    dependencies: set[Any] = set()
    for value in values:
        if isinstance(value, AbstractValue):
            dependencies |= value
        elif isinstance(value, (nn.Module, nn.Parameter, Function)):
            dependencies.add(value)
        elif isinstance(value, (list, tuple)):
            dependencies |= merge_values(*value)
        elif isinstance(value, dict):
            dependencies |= merge_values(*value.values())
    return AbstractValue(dependencies)


def join_values(a: Any, b: Any) -> Any:
    """Return a value that may be `a` or `b`. Tuples of equal length are joined elementwise."""
    if a is None or b is None or a is b:
        return b if a is None else a
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(join_values, a, b))
    return merge_values(a, b)


def find_method(module: nn.Module, name: str, classes: Sequence[type] = ()) -> Function | None:
    """Return the module's method `name`, or None if it is missing or not a Python function.

    Args:
        classes: The classes to search, in order. The default is the module's MRO.
    """
    if not classes and name == "forward" and name in vars(module):
        function, is_bound = unwrap_member(vars(module)[name], module, name)
        return function and _parse_method(function, module, name, is_bound, type(module))
    classes = classes or type(module).__mro__
    for cls in classes[: classes.index(nn.Module)]:
        if name in vars(cls):
            is_property = isinstance(member := vars(cls)[name], property)
            function, _ = unwrap_member(member.fget if is_property else member, module, name)
            method = function and _parse_method(function, module, name, True, cls)
            return method and replace(method, is_property=is_property)
    return None


def _parse_method(
    function: FunctionType,
    module: nn.Module,
    name: str,
    is_bound: bool,
    owner_class: type,
    wrappers: tuple[FunctionType, ...] = (),
) -> Function:
    """Parse the method `name`, which was found on `owner_class`, inside these `wrappers`."""
    classes, defining_class = type(module).__mro__, read_closure(function).get("__class__")
    owner_class = (
        defining_class if defining_class in classes[: classes.index(nn.Module)] else owner_class
    )
    scope: Scope = {
        "super": partial(find_method, module, classes=classes[classes.index(owner_class) + 1 :])
    }
    if wrapped := find_wrapped_method(function, module, name, wrappers):
        variable, inner, is_inner_bound = wrapped
        is_method = is_bound or is_inner_bound
        method = _parse_method(inner, module, name, is_method, owner_class, (*wrappers, function))
        if method.tree is None or not uses_module_members(function, module):
            return method
        scope[variable] = method if is_inner_bound else replace(method, bound_args=())
    # An unbound replacement reaches the module through variables that are not tracked.
    tree = find_definition(function.__code__) if is_bound else None
    return Function(tree, scope, (module,), label=f"{owner_class.__name__}.{name}")


class AbstractInterpreter:
    """Interprets function bodies over concrete and abstract values.

    Args:
        call: Called as `call(callee, args, kwargs)` to get the result of each call expression.
    """

    def __init__(self, call: Callable[[Any, list[Any], Scope], Any]) -> None:
        #: The labels of the methods that were called, but have no source.
        self.unread_methods: set[str] = set()
        self._call = call
        self._active_calls: set[Any] = set()
        self._remaining_iterations = _MAX_ITERATIONS

    def run(self, function: Function, args: list[Any], kwargs: Scope) -> Any:
        """Interpret a call of `function`, and return the join of its return values."""
        tree, key = function.tree, (function.tree, *function.bound_args)
        if tree is None:
            self.unread_methods.add(function.label)
            return self._call(None, args, kwargs)
        if key in self._active_calls or len(self._active_calls) > _MAX_CALL_DEPTH:
            return merge_values(*args, *kwargs.values())
        names = [arg.arg for arg in (*tree.args.posonlyargs, *tree.args.args)]
        positional_args = [*function.bound_args, *args]
        scope = (
            function.closure
            | dict.fromkeys(names, kwargs.get("**"))
            | dict(zip(names, positional_args))
        )
        scope |= kwargs | {"return": None}
        if tree.args.vararg:
            scope[tree.args.vararg.arg] = merge_values(*positional_args[len(names) :])
        if tree.args.kwarg:
            scope[tree.args.kwarg.arg] = merge_values(
                *(kwargs[k] for k in kwargs if k not in names)
            )

        self._active_calls.add(key)
        self._execute([ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body, scope)
        self._active_calls.remove(key)
        return scope["return"]

    def _execute(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        """Interpret `statements`, and return whether they always return in training mode."""
        for statement in statements:
            match statement:
                case ast.Assign(targets, value):
                    result = self._evaluate(value, scope)
                    for subtarget in targets:
                        _assign(subtarget, result, scope)
                case ast.AnnAssign(target, _, value):
                    _assign(target, self._evaluate(value, scope), scope)
                case ast.AugAssign(target, operation, value):
                    _assign(
                        target, self._evaluate(ast.BinOp(target, operation, value), scope), scope
                    )
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name))) as call) if name != "self":
                    # A method such as `append` may store its arguments in the object.
                    scope[name] = join_values(scope.get(name), self._evaluate(call, scope))
                case ast.Return(value):
                    scope["return"] = join_values(scope["return"], self._evaluate(value, scope))
                    return True
                case ast.If(ast.Attribute(_, "training"), body):
                    if self._execute(body, scope):
                        return True
                case ast.If(_, body, orelse):
                    else_scope = dict(scope)
                    self._execute(body, scope)
                    self._execute(orelse, else_scope)
                    scope |= {
                        name: join_values(scope.get(name), x) for name, x in else_scope.items()
                    }
                case ast.For(target, iterable, body):
                    for item in self._unroll_loop(self._evaluate(iterable, scope)):
                        _assign(target, item, scope)
                        self._execute(body, scope)
                case ast.With(body=body) | ast.While(body=body) | ast.Try(body=body):
                    self._execute(body, scope)
                case ast.FunctionDef(name):
                    scope[name] = Function(statement, scope)
        return False

    def _evaluate(self, node: ast.AST | None, scope: Scope) -> Any:
        evaluate = partial(self._evaluate, scope=scope)
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.Name(name):
                return scope.get(name, _PURE_FUNCTIONS.get(name))
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                return scope["super"](name)
            case ast.Attribute(ast.Name(variable), name) if f"{variable}.{name}" in scope:
                return scope[f"{variable}.{name}"]
            case ast.Attribute(obj, name):
                attribute = _get_attribute(evaluate(obj), name)
                is_property = isinstance(attribute, Function) and attribute.is_property
                return self.run(attribute, [], {}) if is_property else attribute
            case ast.Dict(keys, items) if all(isinstance(key, ast.Constant) for key in keys):
                return dict(zip(map(evaluate, keys), map(evaluate, items)))
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(evaluate, items))
            case ast.Slice(lower, upper, step):
                return slice(evaluate(lower), evaluate(upper), evaluate(step))
            case ast.Subscript(obj, index):
                return _get_item(evaluate(obj), evaluate(index))
            case ast.BinOp(left, ast.MatMult(), right):
                return self._call(None, [evaluate(left), evaluate(right)], {})
            case ast.BinOp(left, operation, right):
                a, b = evaluate(left), evaluate(right)
                if isinstance(a, int) and isinstance(b, int) and type(operation) in _ARITHMETIC:
                    return _ARITHMETIC[type(operation)](a, b)
                return merge_values(a, b)
            case ast.IfExp(_, body, orelse):
                return join_values(evaluate(body), evaluate(orelse))
            case ast.Lambda():
                return Function(node, scope)
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]):
                return self._evaluate_comprehension(item, loop, dict(scope))
            case ast.DictComp(_, item, [loop]):
                return merge_values(self._evaluate_comprehension(item, loop, dict(scope)))
            case ast.Call(ast.Attribute(obj, name)) if name in _NON_DIFFERENTIABLE_ATTRIBUTES:
                evaluate(obj)
                return AbstractValue()
            case ast.Call(function, arguments, keywords):
                callee, values = evaluate(function), list(map(evaluate, arguments))
                if callable(callee) and not isinstance(callee, nn.Module):
                    return _call_pure_function(callee, values)
                keyword_values = {
                    keyword.arg or "**": evaluate(keyword.value) for keyword in keywords
                }
                if isinstance(keyword_values.get("**"), dict):
                    keyword_values |= keyword_values.pop("**")
                return self._call(callee, values, keyword_values)
        return merge_values(*map(evaluate, ast.iter_child_nodes(node)))

    def _evaluate_comprehension(self, item: ast.expr, loop: ast.comprehension, scope: Scope) -> Any:
        results = []
        for element in self._unroll_loop(self._evaluate(loop.iter, scope)):
            _assign(loop.target, element, scope)
            results.append(self._evaluate(item, scope))
        return tuple(results)

    def _unroll_loop(self, iterable: Any) -> list[Any]:
        """Return the loop variable's value in each iteration.

        An unknown iterable gets two iterations, which is enough to find loop-carried dependencies.
        """
        if (
            isinstance(iterable, (*_SEQUENCE_TYPES, *_MAPPING_TYPES))
            and self._remaining_iterations > 0
        ):
            self._remaining_iterations -= len(iterable)
            return list(iterable)
        return [merge_values(iterable)] * 2


def _assign(target: ast.expr, value: Any, scope: Scope) -> None:
    match target:
        case ast.Name(name):
            scope[name] = value
        case ast.Attribute(ast.Name(variable), name):
            scope[f"{variable}.{name}"] = value
        case ast.Tuple(targets) | ast.List(targets):
            is_concrete = isinstance(value, _SEQUENCE_TYPES) and len(value) == len(targets)
            for subtarget, item in zip(
                targets, value if is_concrete else repeat(merge_values(value))
            ):
                _assign(subtarget, item, scope)
        case ast.Subscript(ast.Name(name)) | ast.Starred(ast.Name(name)):
            scope[name] = merge_values(scope.get(name), value)


def _call_pure_function(function: Callable[..., Any], args: list[Any]) -> Any:
    concrete_mask = [isinstance(x, (int, *_SEQUENCE_TYPES, *_MAPPING_TYPES)) for x in args]
    with suppress(TypeError, ValueError):
        if function is zip and any(concrete_mask):
            return tuple(
                zip(
                    *(
                        x if is_concrete else repeat(x)
                        for x, is_concrete in zip(args, concrete_mask)
                    )
                )
            )
        if all(concrete_mask):
            result = function(*args)
            if isinstance(result, range):
                return AbstractValue() if result[_MAX_SEQUENCE_LENGTH:] else result
            return result if isinstance(result, int) else tuple(result)
    return merge_values(*args)


def _get_item(obj: Any, index: Any) -> Any:
    if not isinstance(obj, (*_SEQUENCE_TYPES, *_MAPPING_TYPES)):
        return merge_values(obj)
    members: Any = dict(obj.items()) if isinstance(obj, _MAPPING_TYPES) else tuple(obj)
    with suppress(LookupError, TypeError):
        return members[index]
    return merge_values(*(members.values() if isinstance(members, dict) else members))


def _get_attribute(obj: Any, name: str) -> Any:
    """Look up an attribute. Unlike `getattr`, this never runs the model's code."""
    if name in _PURE_METHODS:
        for cls in (*_MAPPING_TYPES, nn.Module):
            if isinstance(obj, cls) and name in vars(cls):
                return partial(vars(cls)[name], obj)
    if isinstance(obj, nn.Module):
        obj = unwrap_module(obj)
        for members in (obj._modules, obj._parameters, vars(obj)):
            if name in members:
                return _filter_safe_values(members[name])
        return find_method(obj, name)
    if name in _NON_DIFFERENTIABLE_ATTRIBUTES:
        return AbstractValue()
    return merge_values(
        *(
            _get_attribute(x, name) if isinstance(x, nn.Module) else AbstractValue({x})
            for x in merge_values(obj)
        )
    )


def _filter_safe_values(value: Any) -> Any:
    """Return `value` with None in place of any object whose use could run the model's code."""
    if isinstance(value, (int, str, nn.Module, nn.Parameter)):
        return value
    if type(value) in (list, tuple) and len(value) <= _MAX_SEQUENCE_LENGTH:
        return tuple(map(_filter_safe_values, value))
    return None
