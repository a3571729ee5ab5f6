"""The tensors that autograd keeps for backward. The hooks run for each one, so they do the common case inline."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from sys import _getframe, getrefcount
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from gradsan.engine import compat
from gradsan.engine.compat import dispatch_modes, next_sequence_number
from gradsan.engine.events import Event, Signal
from gradsan.engine.patching import hide_own_frames
from gradsan.engine.program.stacks import Callers, callers_of, stack_of
from gradsan.engine.signals.collector import FullCollections
from gradsan.engine.signals.save_index import PRUNE_AT, SaveIndex
from gradsan.engine.signals.storage_log import BY_NODE, Save, StorageLog
from gradsan.engine.values import memory
from gradsan.engine.values.memory import PLAIN
from gradsan.engine.values.quiet import alias_of, quiet
from gradsan.engine.values.snapshots import Budget

S = TypeVar("S", bound=Save)


@dataclass
class Answers:
    """What unpacking gives while gradsan itself reads or runs a node: `value` for `save`, else the right values."""

    save: Save | None = None
    value: Tensor | None = None
    asked: list[Save] = field(default_factory=list)

    def give(self, save: Save) -> Tensor:
        self.asked.append(save)
        if save is self.save and self.value is not None:
            return self.value
        if save.snapshot and save.snapshot.values is not None and not save.retired:
            return save.snapshot.values
        return save.tensor  # with no second call of the program's hooks


class _Counter:
    """Counts the references that a pack hook sees to a result which the program has not been given yet."""

    def of_a_result(self) -> int:
        with quiet(), torch.enable_grad(), suppress(RuntimeError):  # hooks may be refused just now
            compat.push_saved_hooks(self._pack, self._pack)
            torch.ones(1, device="cpu", requires_grad=True).exp()
            compat.pop_saved_hooks()
        return self._count

    _count = 0

    def _pack(self, tensor: Tensor) -> None:
        self._count = getrefcount(tensor)


class _Thread(threading.local):
    answers: Answers | None = None
    has_hooks = False
    foreign_hooks = 0  # how many of the program's pairs lie above ours
    stepped_aside = False  # ours are off for now, as something refuses any hooks


class Saves(SaveIndex):
    """Wraps each saved tensor in a `Save`, and gives backward its value."""

    def __init__(self) -> None:
        super().__init__()
        # Backward asks for a save that is `wanted`, or that no node holds itself.
        self.unpacking: Event[[Save, Tensor], None] = Event(Signal.SAVES)
        # It asks for one whose version has moved, or whose values may have. Only the first judge decides.
        self.judges: Event[[Save, Tensor], Tensor] = Event(Signal.SAVES)
        # A tensor was saved whose storage may be shared with NumPy or DLPack.
        self.saved_shared: Event[[Save, Tensor, UntypedStorage], None] = Event(Signal.SAVES)
        # A tensor was handed to NumPy, or with no array to DLPack. The flag says that nothing shared it before.
        self.exported: Event[[Tensor, Any, bool], None] = Event(Signal.SAVES)
        # Each is told of every new save while it is listed, which is slow, and so for a short time or never.
        self.observers: list[Callable[[Save], None]] = []
        self.on_each_unpack: Callable[[Save], None] | None = None  # also told of saves that are not suspect

        self.is_installed = False
        self.hooks = self.pack, self.unpack
        self.hooks_refused = False  # as under `torch.func`, so saves go unseen
        self.tells_aliased_writes = False  # whether `landed` also tells of writes to unsaved memory that has views
        self.backwards_without_hooks = 0  # see `take_hooks_off`
        self.shares_memory = False  # the program is known to share some with NumPy or DLPack
        self.asks_results = True  # whether theirs is shared: in the first steps and saves, and once `shares_memory`
        self.dlpack_exports: set[ref[StorageLog]] = set()  # unlike NumPy, DLPack leaves a storage `resizable()`
        self._references_to_a_result = _Counter().of_a_result()
        self.budget = Budget()
        self.full_collections = FullCollections()
        self.thread = _Thread()
        self._prune_at = PRUNE_AT

    def pack(self, tensor: Tensor) -> Save:
        try:
            frame = _getframe(1)
        except ValueError:  # no Python called: a device thread, in a double backward
            frame = _getframe()
        if type(tensor) not in PLAIN:
            return self.track(Save.of(tensor, stack_of(frame)), tensor)
        save, pending = Save(), self.pending
        save.suspect = False
        save.version = tensor._version
        save.sequence = next_sequence_number()
        callers = frame.f_trace
        save.stack = frame.f_code, frame.f_lasti, callers if type(callers) is Callers else callers_of(frame)
        if not tensor.is_leaf:  # keeping an output itself would keep its own node alive for good
            save.tensor = alias_of(tensor) if dispatch_modes() else tensor.detach()
            if getrefcount(tensor) > self._references_to_a_result:
                save.origin, save.source = ref(tensor), id(tensor)
            if not (self.observers or self.asks_results or tensor._is_view() or len(pending) > self._prune_at):
                pending.append(ref(save))
                return save
        else:
            save.tensor, save.source = tensor, id(tensor)
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # it has none of its own
            return self.track(save, tensor)
        if self.observers or self.dlpack_exports or len(pending) > self._prune_at or not storage.resizable():
            return self.track(save, tensor)
        pending.append(ref(save))
        self._pending_storages.add(storage._cdata)
        return save

    def unpack(self, save: Save) -> Tensor:
        if not save.suspect:
            tensor = save.tensor
            if tensor._version == save.version:
                if self.on_each_unpack:
                    self.on_each_unpack(save)
                return tensor
        try:
            return self.value_for_backward(save)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def value_for_backward(self, save: Save) -> Tensor:
        if (answers := self.thread.answers) is not None:
            return answers.give(save)
        live = save.unpack()
        if self.on_each_unpack:
            self.on_each_unpack(save)
        if save.wanted or save.holder is not BY_NODE:
            for listener in self.unpacking:
                listener(save, live)
        has_tripped, snapshot = save.has_tripped(live), save.snapshot
        if not has_tripped and (
            snapshot is None or save.retired or (save.rebound is None and snapshot.is_surely_unchanged(live))
        ):
            return live
        if self.judges:
            return self.judges[0](save, live)
        if has_tripped:
            raise RuntimeError(save.sentence(live))
        return live

    def take_hooks_off(self) -> bool:
        """Removes our hooks from this thread if they are on top, for the caller to push again. Returns whether it did.

        A collective carries the thread's hooks to a worker thread, which needs the GIL to drop them. That aborts a
        process which is shutting down, so collectives must start without them.
        """
        top = compat.top_saved_hooks(True)
        if are_ours := bool(top and top[0] is self.hooks[0]):
            compat.pop_saved_hooks()
        return are_ours

    def track(self, save: S, tensor: Tensor) -> S:
        """Follows writes to a new save of the tensor."""
        storages = memory.storages(tensor)
        self.defer(save, storages)
        if len(self.pending) > self._prune_at:
            self.prune()
            self._prune_at, self.asks_results = PRUNE_AT + 2 * len(self.pending), self.shares_memory
            self.full_collections.allow_for(self._prune_at)
        for storage in storages:
            if self.dlpack_exports or not storage.resizable():
                for listener in self.saved_shared:
                    listener(save, tensor, storage)
        for observer in tuple(self.observers):
            observer(save)
        return save

    @contextmanager
    def answering(self, save: Save | None = None, value: Tensor | None = None) -> Iterator[Answers]:
        """Inside, this thread can read or run a node with no verdict and no side effect."""
        outer, self.thread.answers = self.thread.answers, (answers := Answers(save, value))
        try:
            yield answers
        finally:
            self.thread.answers = outer
