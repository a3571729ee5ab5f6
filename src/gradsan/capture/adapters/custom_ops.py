"""Operators that are defined after the watch has started need their kernels too."""

from collections.abc import Callable
from typing import Any

import torch

from gradsan.capture import kernels
from gradsan.capture.patching import Patches


def install(patches: Patches) -> None:
    patches.wrap(torch.library.Library, "define", _define)
    patches.wrap(type(torch.ops), "load_library", _load_library)


def _define(original: Callable[..., str], library: Any, schema: str, *args: Any, **kwargs: Any) -> str:
    result = original(library, schema, *args, **kwargs)
    name = schema.partition("(")[0].strip().rpartition("::")[2]
    kernels.register(f"{library.ns}::{name}", redefined=True)
    return result


def _load_library(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    kernels.register_new_operators()
