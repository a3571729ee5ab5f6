"""Features whose writes gradsan cannot see. A run that uses one says so."""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from gradsan.capture import session
from gradsan.capture.patching import Patches
from gradsan.source.owners import Owner, owner, package


def install(patches: Patches) -> None:
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _capture)


def _capture(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    session.blind_spot("replays of CUDA graphs were not checked")
    original(*args, **kwargs)


def has_own_kernels(ctx: Any) -> bool:
    """Whether the module of a custom Function whose backward runs imports Triton or a compiled extension."""
    found = _imports_kernels(ctx._forward_cls.__module__)
    if found:
        session.blind_spot("writes by Triton kernels and C++ extensions were checked only where they are declared")
    return found


@cache
def _imports_kernels(module: str) -> bool:
    members = vars(sys.modules[module]).values() if module in sys.modules else ()
    return any(_is_kernels(vars(member)) for member in members if type(member) is ModuleType)


def _is_kernels(module: dict[str, Any]) -> bool:
    file = str(module.get("__file__"))
    compiled = (
        file.endswith((".so", ".pyd")) and owner(file) in (Owner.PROJECT, Owner.LIBRARY) and package(file) != "numpy"
    )
    return compiled or str(module.get("__name__")).partition(".")[0] == "triton"
