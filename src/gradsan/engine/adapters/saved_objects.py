"""PyTorch keeps a saved input itself, and under hooks it makes a new object. This hides the difference."""

import ctypes
import gc
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from gradsan.engine import compat
from gradsan.engine.patching import Patches, transparent
from gradsan.engine.program.graph import Node, saved_fields
from gradsan.engine.signals import node_saves
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.storage_log import Save
from gradsan.engine.values import memory
from gradsan.model.events import SavedBy


def install(signals: Signals, patches: Patches) -> None:
    patches.wrap_on_instances(Tensor, "detach_", _detach, signals.saves)
    # The classes of nodes are static, and refuse `setattr`.
    fields = _fields(signals.saves)
    _set_all(fields, ours=True)
    patches.callback(_set_all, fields, ours=False)


@cache
def _fields(saves: Saves) -> list[tuple[type, dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Each class of node that saves tensors, its attributes, and both PyTorch's and our getters of those tensors."""
    found = []
    for kind in compat.node_classes():
        names = [f"_saved_{field}" for field in saved_fields(kind)]
        if theirs := {name: vars(kind)[name] for name in names if name in vars(kind)}:
            ours = {name: property(transparent(_get, saves, getter)) for name, getter in theirs.items()}
            found.append((kind, gc.get_referents(vars(kind))[0], theirs, ours))
    return found


def _set_all(fields: list[tuple[type, dict[str, Any], dict[str, Any], dict[str, Any]]], *, ours: bool) -> None:
    for kind, attributes, *getters in fields:
        attributes.update(getters[ours])
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _get(saves: Saves, getter: Any, node: Node) -> Any:
    value = getter.__get__(node)
    if saves.thread.answers is not None:
        return value
    with compat.no_torch_function():
        if isinstance(value, tuple):
            return tuple(_original(saves, node, each) for each in value)
        return _original(saves, node, value)


def _original(saves: Saves, node: Node, unpacked: Tensor | None) -> Tensor | None:
    """The object that was saved, if it was an input and the program still has it."""
    if unpacked is None or not unpacked.requires_grad or (maker := unpacked.grad_fn) is node:
        return unpacked
    is_leaf = maker is None or hasattr(maker, "variable")
    for save in _saves_on(saves, unpacked):
        original = save.origin() if save.origin else save.tensor
        if original is None or not (original.requires_grad and memory.is_same_window(original, unpacked)):
            continue
        if original.grad_fn is (None if is_leaf else maker):
            return original
    return unpacked


def _detach(saves: Saves, original: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or tensor._is_view() or not (maker := tensor.grad_fn):
        return original(tensor)
    own = [save for save in _saves_on(saves, tensor) if save.origin and save.origin() is tensor]
    result = original(tensor)
    for save in own:
        save.suspect = True
        save.was_detached = all(save is not output for _, output in node_saves.suspects_of(saves, maker))
    return result


def _saves_on(saves: Saves, tensor: Tensor) -> list[Save]:
    return [save for _, log in saves.logs_affected_by(tensor) for save in log.saves() if save.holder is SavedBy.NODE]
