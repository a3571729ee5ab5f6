"""The saved-tensor hooks. They run for every tensor that autograd saves, so `pack` does its common case inline."""

from collections.abc import Callable
from sys import _getframe
from typing import TypeVar
from weakref import ref

from torch import Tensor

from gradsan.capture import memory, outside, verdict
from gradsan.capture.internals import C
from gradsan.capture.ledgers import Save, defer, prune_unfiled, unfiled, unfiled_storages
from gradsan.capture.memory import PLAIN
from gradsan.capture.patching import hide_own_frames
from gradsan.capture.quiet import alias_of
from gradsan.capture.stacks import Callers, callers_of, stack_of

S = TypeVar("S", bound=Save)

# Each is told of every new save while it is listed, which is briefly or never.
observers: list[Callable[[Save], None]] = []

_prune_at = 8192  # a program that never calls backward must not gather dead saves
_dispatch_modes = C._len_torch_dispatch_stack
_defer, _note_storage = unfiled.append, unfiled_storages.add
_dlpack_exports, _sharing = outside.dlpack_exports, outside.sharing


def pack(tensor: Tensor) -> Save:
    try:
        frame = _getframe(1)
    except ValueError:  # no Python called: a device thread, in a double backward
        frame = _getframe()
    if type(tensor) not in PLAIN:
        return enrol(Save.of(tensor, stack_of(frame)), tensor)
    save = Save()
    save.version, save.source = tensor._version, id(tensor)
    callers = frame.f_trace
    save.stack = frame.f_code, frame.f_lasti, callers if type(callers) is Callers else callers_of(frame)
    if not tensor.is_leaf:  # keeping an output itself would keep its own node alive for good
        save.tensor = alias_of(tensor) if _dispatch_modes() else tensor.detach()
        if not (observers or _sharing or tensor._is_view() or len(unfiled) > _prune_at):
            _defer(ref(save))
            return save
    else:
        save.tensor = tensor
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # it has none of its own
        return enrol(save, tensor)
    if observers or _dlpack_exports or len(unfiled) > _prune_at or not storage.resizable():
        return enrol(save, tensor)
    _defer(ref(save))
    _note_storage(storage._cdata)
    return save


def enrol(save: S, tensor: Tensor) -> S:
    global _prune_at
    storages = memory.storages(tensor)
    defer(save, storages)
    if len(unfiled) > _prune_at:
        _prune_at = 8192 + 2 * prune_unfiled()
    for storage in storages:
        if _dlpack_exports or not storage.resizable():
            outside.guard(save, tensor, storage)
    for observer in tuple(observers):
        observer(save)
    return save


def unpack(save: Save) -> Tensor:
    if not save.suspect:
        tensor = save.tensor
        if tensor._version == save.version:
            return tensor
    try:
        return verdict.value_for_backward(save)
    except BaseException as error:
        hide_own_frames(error)
        raise
