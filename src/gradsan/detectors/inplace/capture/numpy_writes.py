"""Memory that NumPy or DLPack can write behind PyTorch's back: its saves are copied at once and compared later."""

from collections.abc import Hashable
from typing import Any
from weakref import ref

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from gradsan.detectors.inplace.capture.line_watch import LineWatch
from gradsan.engine import compat
from gradsan.engine.program import stacks
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.signals.storage_log import LOG, Save, StorageLog, log_of
from gradsan.engine.values import memory
from gradsan.engine.values.quiet import quiet
from gradsan.engine.values.snapshots import SmallSnapshot

# Weights loaded from a file look just like NumPy's memory, and copying them at every save would double a model.
_LARGEST_PARAMETER = 1 << 16
_LARGE_PARAMETERS = "writes from outside PyTorch to large parameters in mapped or NumPy memory were not checked"


class NumpyWrites:
    """Copies each save in shared memory as it is made, and has the line of a write to it looked for."""

    def __init__(self, session: Session, on: Subscriptions) -> None:
        self._session, self._saves = session, session.saves
        self._lines = LineWatch(session.writes)
        self.can_find_lines = self._lines.is_available
        self._suspects: dict[Hashable, bool] = {}  # by saving line: whether the writing line is still sought
        self._saves.asks_results, self._saves.shares_memory = True, False
        on.listen(session.saves.saved_shared, self._guard)
        on.listen(session.saves.exported, self._note_export)
        on.listen(session.backward.careful_steps_ended, self._end_careful_steps)
        on.at_end(self._lines.stop)

    def _end_careful_steps(self) -> None:
        self._saves.asks_results = self._saves.shares_memory
        self._lines.narrow()

    def _guard(self, save: Save, tensor: Tensor, storage: UntypedStorage) -> None:
        """Protects a new save of `tensor`, if its storage really is shared."""
        if not self._may_be_shared(storage):
            return
        saves, seeks_lines = self._saves, self._lines.follows_all or any(self._suspects.values())
        if not seeks_lines and type(save) is Save and (snapshot := SmallSnapshot.of(tensor, storage, saves.budget)):
            saves.shares_memory = saves.asks_results = save.suspect = save.outside = True
            save.snapshot = snapshot  # quicker than the tests below
        elif self._is_exported(log_of(storage)) or self._is_foreign(tensor, storage):
            self._protect([save], storage, log_of(storage))

    def _may_be_shared(self, storage: UntypedStorage) -> bool:
        """False for memory that other processes write on purpose, and for PyTorch's own once its arrays are gone."""
        log = getattr(storage, LOG, None)
        if log and self._is_exported(log):
            return True
        return not (storage.resizable() or storage.is_shared() or (log and log.exports is not None))

    def _is_exported(self, log: StorageLog) -> bool:
        return ref(log) in self._saves.dlpack_exports or any(array() is not None for array in log.exports or ())

    def _is_foreign(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        if storage.device.type != "cpu" or memory.is_pytorchs_own(tensor, storage):
            return False
        if is_large := _is_large_parameter(tensor, storage):
            self._session.watchers.blind_spot(_LARGE_PARAMETERS)
        return not is_large

    def _note_export(self, tensor: Tensor, array: Any, was_own: bool) -> None:
        """Protects the saves in memory that is handed out: while `array` lives, or without one for good."""
        for storage in memory.storages(tensor):
            if storage.device.type != "cpu":
                self._session.watchers.blind_spot(
                    "writes by other libraries to device memory shared through DLPack were not checked"
                )
                return
            self._saves.shares_memory = self._saves.asks_results = True
            log = log_of(storage)
            if array is None:
                self._saves.dlpack_exports.add(ref(log, self._saves.dlpack_exports.discard))
            elif was_own or log.exports is not None:
                log.exports = [known for known in log.exports or () if known() is not None] + [ref(array)]
            if self._saves.has_pending(tensor, storage):
                self._saves.file_pending()
            if saves := [save for save in log.saves() if not save.outside]:
                self._protect(saves, storage, log)

    def note_fault(self, stack: stacks.Stack, *, located: bool) -> None:
        """If the writing line is not known for a save from here, look for it from the next save on."""
        line = stacks.identity(stack)
        if located:
            self._suspects[line] = False
        elif line not in self._suspects:
            self._suspects[line] = True
            self._lines.extend()

    def _protect(self, saves: list[Save], storage: UntypedStorage, log: StorageLog) -> None:
        self._saves.shares_memory = self._saves.asks_results = True
        with self._saves.lock, quiet():
            self._session.writes.preserve(saves, storage)
            log.follow(saves)
            for save in saves:
                save.outside = True
                suspected = bool(self._suspects) and self._suspects.get(stacks.identity(save.stack), False)
                self._lines.watch(save, storage, thoroughly=suspected)


def _is_large_parameter(tensor: Tensor, storage: UntypedStorage) -> bool:
    if storage.nbytes() <= _LARGEST_PARAMETER:
        return False
    with compat.no_torch_function():
        weight = isinstance(tensor, Parameter) or isinstance(tensor._base, Parameter)
        return weight and tensor.numel() * tensor.element_size() > _LARGEST_PARAMETER
