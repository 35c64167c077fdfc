"""Finds a function's syntax tree, and verifies it against the function's code object.

A file may have changed since it was imported. So a `def` is accepted only if it compiles to the
same instructions as the code that runs.
"""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import linecache
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from tokenize import TokenError
from types import CodeType
from typing import Any

_JUMP_OPCODES = {*dis.hasjrel, *dis.hasjabs}
_CONSTANT_OPCODES = set(dis.hasconst)
# The compiler's use of these depends on line breaks, or on which names the module imports.
_IGNORED_OPNAMES = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"}
_EQUIVALENT_OPNAMES = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_CHECK": "LOAD_FAST"}
_LOCAL_ACCESS = re.compile("(?:LOAD|STORE)_FAST")  # Python 3.13 fuses two into one instruction
_IMPORTED_NAMES = re.compile(r"^[ \t]*(?:from [\w.]+ )?import (\([^)]*\)|.*)", re.MULTILINE)
_PYTEST_HELPER = "@pytest_ar"  # a global that every rewritten `assert` loads
_get_bytecode = attrgetter("co_code", "co_consts", "co_names", "co_varnames", "co_freevars")


def find_definition(code: CodeType) -> ast.FunctionDef | None:
    """Return the `def` that `code` was compiled from, or None if no available source matches.

    The tree has no decorators, and its private attribute names are mangled as in `code`.
    """
    return _find_definition(code, code.co_filename)


@lru_cache(maxsize=1024)
def _find_definition(code: CodeType, filename: str) -> ast.FunctionDef | None:
    """Implement `find_definition`. The cache needs `filename`, which code equality ignores."""
    header = re.compile(rf"\s*def\s+{re.escape(code.co_name)}\b")
    for lines in _read_source_versions(code):
        indices = [index for index, line in enumerate(lines) if header.match(line)]
        imports = set(re.findall(r"\w+", " ".join(_IMPORTED_NAMES.findall("".join(lines)))))
        # An edit may have moved the function. If not, it is the first from `co_firstlineno` on.
        for index in sorted(indices, key=lambda index: index < code.co_firstlineno - 1):
            with suppress(SyntaxError, TokenError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the import has issued any SyntaxWarning
                tree = _parse_definition(lines, index)
                if tree and _matches_code(tree, code, imports):
                    _mangle_attributes(tree, _get_class_name(code))
                    return tree
    return None


def _read_source_versions(code: CodeType) -> Iterator[Sequence[str]]:
    """Yield the file's cached lines, which may predate an edit, and then its current lines."""
    cached = linecache.getlines(code.co_filename)
    yield cached
    with suppress(OSError):
        if (current := inspect.findsource(code)[0]) != cached:
            yield current


def _parse_definition(lines: Sequence[str], index: int) -> ast.FunctionDef | None:
    """Parse the `def` at `lines[index]`, with its original line numbers."""
    text = "".join(inspect.getblock(list(lines[index:])))
    if text[:1].isspace():  # `dedent` would change multi-line strings
        text, index = "if True:\n" + text, index - 1
    match ast.parse("\n" * index + text).body:
        case [ast.If(_, [ast.FunctionDef() as tree])] | [ast.FunctionDef() as tree]:
            return tree
    return None


def _matches_code(tree: ast.FunctionDef, code: CodeType, imports: set[str]) -> bool:
    compiled = _compile_definition(tree, code, imports)
    if _get_signature(compiled) != _get_signature(code):
        return False
    if _get_bytecode(compiled) == _get_bytecode(code):
        return True  # the usual case, which needs no disassembly
    ignored_lines = _find_rewritten_asserts(tree, code)
    return _disassemble(compiled, ignored_lines) == _disassemble(code, ignored_lines)


def _find_rewritten_asserts(tree: ast.FunctionDef, code: CodeType) -> set[int]:
    """Return the lines of the `assert` statements that pytest has rewritten in `code`.

    interpreter.py skips `assert` statements, so they need not match.
    """
    rewritten_lines = set(_iterate_pytest_lines(code))
    lines: set[int] = set()
    for node in ast.walk(tree) if rewritten_lines else ():
        if isinstance(node, ast.Assert) and node.lineno in rewritten_lines:
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return lines


def _iterate_pytest_lines(code: CodeType) -> Iterator[int | None]:
    for instruction in dis.get_instructions(code) if _PYTEST_HELPER in code.co_names else ():
        if instruction.argval == _PYTEST_HELPER and instruction.positions:
            yield instruction.positions.lineno
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_pytest_lines(constant)


def _compile_definition(tree: ast.FunctionDef, code: CodeType, imports: set[str]) -> CodeType:
    """Compile `tree` with the free variables, class name and `__future__` flag of `code`.

    Args:
        imports: The names that its file probably imports. `name.f()` compiles differently for them.
    """
    class_name = _get_class_name(code)
    scope = f"class {class_name}" if class_name else "if True"
    name = class_name or code.co_name  # the enclosing function must not turn it into a local
    declaration = "pass" if name in code.co_freevars else f"global {name}"
    parameters = ", ".join(code.co_freevars)
    module: Any = ast.parse(f"def _({parameters}):\n {declaration}\n {scope}: pass")
    module.body[0].body[1].body = [tree]
    imported = [name for name in code.co_names if name in imports]
    module.body += ast.parse("".join(f"import {name}\n" for name in imported)).body
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled: CodeType = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    while compiled.co_name != code.co_name or compiled.co_firstlineno != tree.lineno:
        compiled = [x for x in compiled.co_consts if isinstance(x, CodeType)][-1]
    return compiled


def _get_class_name(code: CodeType) -> str:
    """Return the name of the innermost class around `code`, or "" if there is none."""
    pairs = pairwise(code.co_qualname.split("."))
    names = [name for name, child in pairs if name.isidentifier() and child != "<locals>"]
    return names[-1] if names else ""


def _get_signature(code: CodeType) -> tuple[object, ...]:
    return inspect.getargs(code), code.co_argcount


def _disassemble(code: CodeType, ignored_lines: set[int]) -> list[tuple[str, Any]]:
    """Return the name and argument of each instruction, in a form independent of its context."""
    result: list[tuple[str, Any]] = []
    index_by_offset, jump_targets = {}, {}
    for instruction in dis.get_instructions(code):
        index_by_offset[instruction.offset] = len(result)
        line = instruction.positions and instruction.positions.lineno
        is_jump = instruction.opcode in _JUMP_OPCODES
        # A rewritten `assert` also changes the jumps around it.
        is_ignored = ignored_lines and (is_jump or line is None or line in ignored_lines)
        if is_ignored or instruction.opname in _IGNORED_OPNAMES:
            continue
        argument = (
            code.co_consts[instruction.arg or 0]
            if instruction.opcode in _CONSTANT_OPCODES
            else instruction.argval
        )
        if isinstance(argument, CodeType):
            argument = _get_signature(argument), _disassemble(argument, ignored_lines)
        if is_jump:
            jump_targets[len(result)] = argument
        if instruction.opcode in dis.haslocal and isinstance(argument, tuple):
            result += zip(_LOCAL_ACCESS.findall(instruction.opname), argument)
        else:
            result.append(
                (_EQUIVALENT_OPNAMES.get(instruction.opname, instruction.opname), argument)
            )
    for index, offset in jump_targets.items():
        result[index] = result[index][0], index_by_offset[offset]
    return result


def _mangle_attributes(tree: ast.FunctionDef, class_name: str) -> None:
    if prefix := class_name.lstrip("_"):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"__.*(?<!__)", node.attr):
                node.attr = f"_{prefix}{node.attr}"
