"""Finding the saves that rest on a storage, without doing work for the many that are never written."""

import os
import threading
from operator import attrgetter, call
from weakref import ref

from torch import Tensor, UntypedStorage, strided

from gradsan.engine.signals.storage_log import LOG, Save, StorageLog, alive, log_of
from gradsan.engine.values import memory
from gradsan.engine.values.memory import PLAIN, aliases_in

PRUNE_AT = 8192  # a program that never calls backward must not gather dead saves


class SaveIndex:
    """Saves are pending, oldest first, until one of their storages is written. Most are gone by then."""

    def __init__(self) -> None:
        self.pending: list[ref[Save]] = []
        self.guarded: set[ref[StorageLog]] = set()
        self._pending_storages: set[int] = set()  # by address; one that has gone only causes a needless filing
        self._listed = 0  # how many of the pending saves are sure to have their storages in that set
        self._filed: set[ref[Save]] = set()  # each drops out with its save
        self._taken = 0  # how many of the pending saves `take_new` has given
        self._filed_since: list[ref[Save]] | None = None  # those that it has not, in order, once filed
        self.lock = lock = threading.RLock()
        if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not live on in a child
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def defer(self, save: Save, storages: list[UntypedStorage]) -> None:
        self.pending.append(ref(save))
        for storage in storages:
            self._pending_storages.add(storage._cdata)

    def prune(self) -> None:
        """Forgets the pending saves that are gone."""
        with self.lock:
            count = len(self.pending)
            self._taken, self._listed = (len(alive(self.pending[:end])) for end in (self._taken, self._listed))
            self.pending[:count] = filter(call, self.pending[:count])

    def file_pending(self) -> None:
        """Enters the pending saves in their storages' logs."""
        with self.lock:
            self._pending_storages.clear()  # first, so that a save which another thread adds meanwhile keeps its entry
            count = len(self.pending)
            if self._taken < count and self._filed_since is not None:
                self._filed_since += filter(call, self.pending[self._taken : count])
            for save in alive(self.pending[:count]):
                for storage in memory.storages(save.tensor):
                    log_of(storage).add(ref(save))
                self._filed.add(ref(save, self._filed.discard))
            del self.pending[:count]
            if self._filed_since and len(self._filed_since) > PRUNE_AT + 2 * len(self._filed):  # nobody takes them
                self._filed_since = list(filter(call, self._filed_since))
            self._taken = self._listed = 0

    def live(self) -> list[Save]:
        """All saves that autograd still holds, oldest first."""
        return sorted(alive(self._filed), key=attrgetter("sequence")) + alive(self.pending)

    def take_new(self) -> list[Save]:
        """The live saves that were made since the last call, or at the first call all of them."""
        with self.lock:
            filed, self._filed_since = self._filed_since, []
            known, self._taken = self.pending[self._taken :], len(self.pending)
        return self.live() if filed is None else alive(filed + known)

    def is_anything_followed(self) -> bool:
        """Whether any write at all would have to be recorded."""
        if self.pending:
            self.file_pending()
        return bool(self._filed or (self.guarded and any(log.guards for log in alive(self.guarded))))

    def is_listed(self, storage: UntypedStorage) -> bool:
        """`has_pending`, for a storage that only one tensor lies in."""
        return storage._cdata in self._pending_storages

    def has_pending(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether a pending save rests on this storage of the tensor's, or did."""
        address, listed = storage._cdata, self._pending_storages
        # A save whose storage `pack` did not list holds an alias, and so a reference to the storage.
        if address not in listed and self._listed < len(self.pending) and _has_other_aliases(tensor, storage):
            with self.lock:
                unlisted, self._listed = self.pending[self._listed :], len(self.pending)
                for save in alive(unlisted):
                    if type(save) is Save:  # `track` lists all others
                        listed.update([each._cdata for each in memory.storages(save.tensor)])
        return address in listed

    def logs_affected_by(self, tensor: Tensor) -> list[tuple[UntypedStorage, StorageLog]]:
        """The tensor's storages to which a write has to be recorded."""
        affected = []
        for storage in memory.storages(tensor):
            if self.has_pending(tensor, storage):
                self.file_pending()
            if (log := getattr(storage, LOG, None)) is not None and log.matters():
                affected.append((storage, log))
        return affected


def _has_other_aliases(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether the storage may have a tensor that is neither this one nor its base."""
    if (count := aliases_in(storage)) > 1 or type(tensor) not in PLAIN:
        return count > 0
    base = memory.base_of(tensor)
    if type(base) in PLAIN and base.layout is not strided:
        return True  # the aliases of a sparse tensor share one tensor of values, and so count as one
    return count == 1 and (base is tensor or type(base) not in PLAIN or storage not in memory.storages(base))
