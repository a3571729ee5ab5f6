"""Whether the program may call an elementary write, such as `copy_`, in a way that gradsan cannot wrap."""

import linecache
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from gradsan.source.owners import Owner, owner

# Operators call these on their own results, most of them all the time. Programs call them as methods.
ELEMENTARY = ("copy_", "fill_", "zero_", "resize_", "as_strided_", "addmv_")

_HOLDERS = ("torch", "Tensor", "aten")
_NAMES = rf"(?:{'|'.join(ELEMENTARY)}|__setitem__)\b"
_SPELLING = re.compile(rf"(?:{'|'.join(_HOLDERS)})(?:\.| import [^\n]*\b){_NAMES}")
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
    return type(file) is str and _is_in_file(file, names_torch=not scope.keys().isdisjoint((*_HOLDERS, *ELEMENTARY)))


@cache
def _is_in_file(file: str, *, names_torch: bool) -> bool:
    """Installed extensions do not count: nearly every program has loaded one."""
    if owner(file) is Owner.PROJECT:
        return file.endswith((".so", ".pyd")) or _is_in_project(_text_of(file))
    return names_torch and owner(file) is Owner.LIBRARY and bool(_SPELLING.search(_text_of(file)))


def _is_in_project(source: str) -> bool:
    return _BUILDS_AN_EXTENSION in source or bool(_SPELLING.search(source))


def _text_of(file: str) -> str:
    """Without `linecache`, which would keep the source of whole packages."""
    try:
        return Path(file).read_text("latin-1")
    except OSError:
        return ""
