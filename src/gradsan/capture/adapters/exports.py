"""Handing a tensor's memory to NumPy or DLPack, after which it can change unseen."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from gradsan.capture import memory, outside
from gradsan.capture.patching import Patches


def install(patches: Patches) -> None:
    patches.wrap(Tensor, "numpy", _to_numpy)
    for holder, name in ((Tensor, "__dlpack__"), (torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")):
        patches.wrap(holder, name, _to_dlpack)


def _to_numpy(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(tensor, *args, **kwargs)
    was_own = all(storage.resizable() for storage in memory.storages(tensor))
    array = original(tensor, *args, **kwargs)
    if not all(storage.resizable() for storage in memory.storages(tensor)):  # `force=True` may have made a copy
        outside.note_export(tensor, array, was_own=was_own)
    return array


def _to_dlpack(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    capsule = original(tensor, *args, **kwargs)
    if not torch.compiler.is_compiling():
        outside.note_export(tensor)
    return capsule
