"""The source files to look through, and what a trial saw of the modules that they call."""

import ast
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from gradsan.source import files
from gradsan.source.nodes import FUNCTIONS, SourceNode
from gradsan.source.owners import Owner, owner

# What a module runs, in order: PyTorch's own, such as `nn.ReLU_` or `relu`, or a function's file and first line.
Layers = tuple[str | tuple[str, int], ...]
UNKNOWN_LAYER = "?"
CALLS = ".calls"  # the suffix of the files in which a trial notes them


@dataclass(frozen=True)
class ModuleCalls:
    by_call: Mapping[tuple[str, int, int], set[Layers]] = field(default_factory=dict)  # by file and end of the call
    by_attribute: Mapping[tuple[str, str], set[Layers]] = field(default_factory=dict)  # by class and attribute
    under_autocast: bool = False  # some call ran under it
    steps: frozenset[tuple[str, int, int]] = frozenset()  # the calls that led to an optimizer's step, as in `by_call`

    @classmethod
    def read(cls, folder: Path) -> Self:
        """What the processes of a trial noted."""
        found: dict[str, dict[Any, set[Layers]]] = {"call": {}, "attribute": {}, "autocast": {}, "step": {}}
        for path in folder.glob("*" + CALLS):
            *lines, _unfinished = path.read_text().split("\n")
            for kind, key, layers in map(json.loads, lines):
                steps = tuple(layer if isinstance(layer, str) else tuple(layer) for layer in layers)
                found[kind].setdefault(tuple(key), set()).add(steps)
        return cls(found["call"], found["attribute"], bool(found["autocast"]), frozenset(found["step"]))


class Unshown(Exception):
    """Other code may hold the memory. The text says which."""


class Project:
    """Without `module_calls` there was no trial, and a call that cannot be followed is taken to keep nothing."""

    def __init__(self, names: Iterable[str], module_calls: ModuleCalls | None = None) -> None:
        spellings = {os.path.realpath(name): name for name in reversed(list(names))}
        self._texts = {name: "".join(files.lines(name)) for name in sorted(spellings.values())}
        self.module_calls = module_calls or ModuleCalls()
        self.is_strict = module_calls is not None
        self._found: dict[tuple[str, str], list[SourceNode[ast.AST]]] = {}

    @property
    def autocasts_only_later(self) -> bool:
        """Whether the source uses `autocast`, and the trial never got there."""
        is_unseen = self.is_strict and not self.module_calls.under_autocast
        return is_unseen and any(
            "autocast(" in text and owner(name) is Owner.PROJECT for name, text in self._texts.items()
        )

    def named(self, name: str, near: SourceNode[ast.AST]) -> list[SourceNode[ast.AST]]:
        """Each variable, attribute, definition and import with this name, in the project and in `near`'s file."""
        if (name, near.file) not in self._found:
            others = [file for file, text in self._texts.items() if name in text and not _is_same(file, near.file)]
            trees = [(near.file, near.tree), *((file, _parsed(file)) for file in others)]
            found = [SourceNode(file, tree, node) for file, tree in trees for node in by_name(tree).get(name, ())]
            self._found[name, near.file] = found
        return self._found[name, near.file]


def _is_same(file: str, other: str) -> bool:
    return os.path.realpath(file) == os.path.realpath(other)


def _parsed(file: str) -> ast.Module:
    """A file that Python cannot parse cannot run either."""
    return files.tree(file) or ast.Module([], [])


@lru_cache(maxsize=256)
def by_name(tree: ast.Module) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                found.setdefault(name, []).append(node)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                found.setdefault(name, []).append(node)
    return found


@lru_cache(maxsize=256)
def imports(tree: ast.Module) -> dict[str, str]:
    """The dotted path that each imported name stands for."""
    found = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                found[alias.asname or alias.name] = f"{node.module or ''}.{alias.name}"
            else:
                package = alias.name.partition(".")[0]
                found[alias.asname or package] = alias.name if alias.asname else package
    return found


def imported_path(spot: SourceNode[ast.expr]) -> str:
    """`torch.nn.functional.relu` for `F.relu`. Empty if the expression does not start from an import."""
    match spot.node:
        case ast.Name(id=name):
            return imports(spot.tree).get(name, "")
        case ast.Attribute(value=base, attr=name) if path := imported_path(spot.at(base)):
            return f"{path}.{name}"
    return ""


def class_around(spot: SourceNode[ast.AST]) -> ast.ClassDef | None:
    return next((node for node in spot.outwards() if isinstance(node, ast.ClassDef)), None)


def functions_in(nodes: Sequence[SourceNode[ast.AST]], *, are_methods: bool) -> list[SourceNode[ast.AST]]:
    functions = (spot for spot in nodes if isinstance(spot.node, FUNCTIONS))
    return [spot for spot in functions if isinstance(spot.parent, ast.ClassDef) == are_methods]


def place(spot: SourceNode[ast.AST]) -> str:
    return files.place(spot.file, getattr(spot.node, "lineno", 1), os.path.basename(spot.file))
