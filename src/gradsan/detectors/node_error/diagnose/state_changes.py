"""The lines that may have made a checkpointed function run differently, read from the source."""

import ast
import re
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from gradsan.model.findings import Frame
from gradsan.source import aliases, files, nodes, syntax

_MUTATORS = frozenset(
    {"append", "extend", "insert", "pop", "popleft", "clear", "update", "add", "remove", "setdefault"}
)
_UNREWOUND_RANDOM = re.compile(r"(?:(?:np|numpy)\.)?random\.(?!seed)\w+")


Function = tuple[str, ast.AST]  # with its file


class StateChange(NamedTuple):
    """State that differed when the function ran again."""

    name: str  # the attribute, variable or key
    before: str  # empty where it was not noted, so that it may not have changed
    after: str


def functions_at(places: Sequence[Frame]) -> Iterator[Function]:
    """The definitions that start at these lines, and the functions and methods of their files that they call."""
    seen: set[ast.AST] = set()
    for place in places:
        tree = files.tree(place.file)
        defined = [node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.FunctionDef | ast.Lambda)]
        waiting: list[ast.AST] = [node for node in defined if place.line in _first_lines(node)]
        while waiting:
            if (function := waiting.pop()) not in seen:
                seen.add(function)
                yield place.file, function
                called = {syntax.called_name(node) for node in ast.walk(function) if isinstance(node, ast.Call)}
                waiting += [node for node in defined if getattr(node, "name", "") in called - {"__init__"}]


def _first_lines(function: ast.FunctionDef | ast.Lambda) -> set[int]:
    return {function.lineno, *(each.lineno for each in getattr(function, "decorator_list", ()))}


def writers_inside(name: str, functions: Sequence[Function]) -> list[Frame]:
    found = []
    for file, function in functions:
        is_shared = _shares(function, name)
        found += [_frame(file, node, function) for node in ast.walk(function) if _writes(node, name, is_shared)]
    return found


def _shares(function: ast.AST, name: str) -> bool:
    """Whether assigning to the bare name changes more than a local variable."""
    return any(isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in ast.walk(function))


def writers_between(name: str, forward: Sequence[Frame], backward: Sequence[Frame]) -> list[Frame]:
    """The lines that set the name in a running function, after its forward call and before its backward call."""
    ends = {(frame.file, frame.function): frame.line for frame in backward}
    found = []
    for frame in forward:
        if spot := nodes.spot_of(frame):
            end = ends.get((frame.file, frame.function), inf)
            writers = (_frame(frame.file, node, spot.scope) for node in spot.scope_nodes() if _writes(node, name, True))
            found += [writer for writer in writers if frame.line <= writer.line <= end]
    return found


def writers_elsewhere(name: str, stack: Sequence[Frame]) -> list[Frame]:
    """The lines that set the name in any function of the stack's files, but for constructors."""
    found = []
    for file in dict.fromkeys(frame.file for frame in stack):
        for scope in ast.walk(tree) if (tree := files.tree(file)) else ():
            if isinstance(scope, ast.FunctionDef) and scope.name != "__init__":
                is_shared = _shares(scope, name)
                found += [
                    _frame(file, node, scope) for node in nodes.own_nodes(scope) if _writes(node, name, is_shared)
                ]
    return found


def random_draws(functions: Sequence[Function]) -> list[Frame]:
    """Calls of Python's and NumPy's generators, which a checkpoint does not rewind."""
    found = ((file, function, node) for file, function in functions for node in ast.walk(function))
    return [
        _frame(file, node, function)
        for file, function, node in found
        if isinstance(node, ast.Call) and _UNREWOUND_RANDOM.fullmatch(aliases.key(node.func))
    ]


def _frame(file: str, node: ast.AST, scope: ast.AST) -> Frame:
    assert isinstance(node, ast.expr | ast.stmt)
    return files.frame_of(
        file, node, getattr(scope, "name", "<module>" if isinstance(scope, ast.Module) else "<lambda>")
    )


def _writes(node: ast.AST, name: str, is_shared: bool) -> bool:
    """`is_shared` says that a variable of this name is the state itself."""

    def is_it(target: ast.expr) -> bool:
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        return any(_names(part, name) and (is_shared or not isinstance(part, ast.Name)) for part in parts)

    match node:
        case ast.Assign(targets=targets):
            return any(map(is_it, targets))
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.For(target=target):
            return is_it(target)
        case ast.Call(func=ast.Attribute(attr="train" | "eval")):
            return name == "training"
        case ast.Call(func=ast.Attribute(value=value, attr=method)):
            return method in _MUTATORS and _names(value, name)
    return False


def _names(target: ast.expr, name: str) -> bool:
    match target:
        case ast.Name(id=own) | ast.Attribute(attr=own):
            return own == name
        case ast.Subscript(value=value, slice=key):
            return getattr(key, "value", None) == name or _names(value, name)
    return False
