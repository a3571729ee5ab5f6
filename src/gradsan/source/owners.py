"""Whose code a file is, judged from its path alone, so that it also works on another machine's logs."""

import os
import re
import sysconfig
from enum import Enum
from functools import cache
from importlib.util import find_spec


class Owner(Enum):
    PROJECT = "project"
    LIBRARY = "library"  # an installed package
    TORCH = "torch"  # with the code that it generates
    PYTHON = "python"  # the standard library
    GRADSAN = "gradsan"


_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(?:[^/]+\.egg/)?([^/.]+)")
_STANDARD = re.compile(r"/lib(?:64)?/python\d\.\d+t?/|^<frozen ", re.IGNORECASE)
_GENERATED = re.compile(r"/torchinductor_[^/]*/|^<eval_with_key>")
_TORCH_PACKAGES = ("torch", "functorch", "torchgen")


def package(file: str) -> str:
    """The installed package that the file belongs to, or an empty string."""
    found = _INSTALLED.match(_slashed(file))
    return found[1] if found else ""


@cache
def owner(file: str) -> Owner:
    path = _slashed(file)
    if path.startswith(_folder_of("gradsan")):
        return Owner.GRADSAN
    if package(path) in _TORCH_PACKAGES or path.startswith(_folder_of("torch")) or _GENERATED.search(path):
        return Owner.TORCH
    if package(path):
        return Owner.LIBRARY
    if _STANDARD.search(path) or path.startswith(_slashed(sysconfig.get_path("stdlib")) + "/"):
        return Owner.PYTHON
    # A console script such as `pytest` only starts the library that it belongs to.
    return Owner.LIBRARY if os.path.dirname(file) == sysconfig.get_path("scripts") else Owner.PROJECT


@cache
def _folder_of(name: str) -> tuple[str, ...]:
    """Finds a package that is not under site-packages, such as a source build, without importing it."""
    spec = find_spec(name)
    return tuple(_slashed(folder) + "/" for folder in (spec and spec.submodule_search_locations) or ())


def _slashed(file: str) -> str:
    return file.replace("\\", "/")
