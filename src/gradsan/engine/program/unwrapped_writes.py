"""Whether the program may call an elementary write, such as `copy_`, in a way that gradsan cannot wrap."""

import linecache
import re
import sys
from functools import cache
from itertools import chain
from pathlib import Path
from types import ModuleType

import torch

from gradsan.source.owners import Owner, owner

# Operators call these on their own results, most of them all the time. Programs call them as methods.
ELEMENTARY = ("copy_", "fill_", "zero_", "resize_", "as_strided_", "addmv_")

_HOLDERS = ("torch", "Tensor", "aten")
_HOLDER = rf"(?:{'|'.join(_HOLDERS)})\b"
_NAME = rf"(?:{'|'.join(ELEMENTARY)}|__setitem__)\b"
_IMPORT = re.compile(rf"from [\w.]*{_HOLDER} import (?:\([^)]*|[^\n]*)\b{_NAME}")
_ATTRIBUTE = re.compile(rf"\.{_NAME}")  # with the receiver in front, the search would be much slower
_LAST_WORD, _LONGEST_WORD = re.compile(r"\w*\Z"), 40
_OTHER_NAME = re.compile(rf"\b{_HOLDER} as (\w+)|\b(\w+) = (?:\w+\.)*{_HOLDER}(?![.(])")
_SETTER = re.compile(r"\.(?:real|imag) = ")  # it calls `copy_`
_BUILDS_AN_EXTENSION = "cpp_extension"


def amount_of_code() -> int:
    """It grows with each import, and with each cell that a notebook runs."""
    return len(sys.modules) + len(linecache.cache)


def are_spelled() -> bool:
    """Reads the modules that have been imported and the cells that have run, as any of their branches may do it."""
    scopes = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    cells = (entry[2] for name, entry in list(linecache.cache.items()) if len(entry) > 1 and _is_a_cell(name, entry[1]))
    return any(map(_is_in_module, scopes)) or any(_is_in_project("".join(lines)) for lines in cells)


def _is_a_cell(name: str, modified: float | None) -> bool:
    return modified is None and owner(name) is Owner.PROJECT


def _is_in_module(scope: dict[str, object]) -> bool:
    file = scope.get("__file__")
    if type(file) is not str or owner(file) not in (Owner.PROJECT, Owner.LIBRARY):
        return False
    names_torch = id(torch) in map(id, scope.values()) or not scope.keys().isdisjoint((*_HOLDERS, *ELEMENTARY))
    return (names_torch or owner(file) is Owner.PROJECT) and is_in_file(file)


@cache
def is_in_file(file: str) -> bool:
    """Whether the file spells one. Installed extensions do not count: nearly every program has loaded one."""
    if owner(file) is Owner.PROJECT:
        return file.endswith((".so", ".pyd")) or _is_in_project(_text_of(file))
    return owner(file) is Owner.LIBRARY and _is_in(_text_of(file))


def _is_in_project(source: str) -> bool:
    return _BUILDS_AN_EXTENSION in source or _is_in(source)


def _is_in(source: str) -> bool:
    if _IMPORT.search(source) or ("torch" in source and _SETTER.search(source)):
        return True
    receivers = {_LAST_WORD.findall(before[-_LONGEST_WORD:])[0] for before in _ATTRIBUTE.split(source)[:-1]} - {""}
    return bool(receivers) and not receivers.isdisjoint(chain(_HOLDERS, *_OTHER_NAME.findall(source)))


def _text_of(file: str) -> str:
    """Without `linecache`, which would keep the source of whole packages."""
    try:
        return Path(file).read_text("latin-1")
    except OSError:
        return ""
