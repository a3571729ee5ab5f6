"""What is known about each storage: the saves that rest on it, and the writes that they have suffered."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import call
from types import FrameType
from typing import Any, Self, TypeVar
from weakref import ref

from torch import Tensor, UntypedStorage, sparse_bsc, sparse_bsr, sparse_csc, sparse_csr

from gradsan.engine import compat
from gradsan.engine.program.stacks import Stack
from gradsan.engine.values import memory
from gradsan.engine.values.quiet import quiet, without_graph
from gradsan.engine.values.snapshots import Snapshot
from gradsan.model.errors import PYTORCH_SENTENCE
from gradsan.model.events import Channel, SavedBy

T = TypeVar("T")

BY_NODE = SavedBy.NODE  # looking a member up is slow
_DETACHED = (
    "Trying to use a saved tensor that has been detached in-place, i.e. with .detach_()."
    "This is not supported, please use out-of-place `.detach()` instead"
)


@dataclass(eq=False)
class Write:
    """One line's writes to one storage."""

    key: tuple[Hashable, ...]  # the identity of the stack comes first
    stack: Stack
    op: str
    channel: Channel
    extent: tuple[int, int]  # the bytes that they span
    detached: bool = False  # the target took no part in autograd
    bumps_version: bool = False
    modules: list[ref[Any]] = field(default_factory=list)  # those that were running, innermost first
    optimizer: str = ""
    count: int = 0
    order: int = 0  # of its first occurrence


class History:
    """The writes to a storage. It lives only as long as a save that they hit."""

    def __init__(self) -> None:
        self.writes: dict[Hashable, Write] = {}

    def counts(self) -> dict[Hashable, int]:
        return {key: write.count for key, write in self.writes.items()}


class Save:
    """A tensor that backward may need. Autograd holds it exactly as long as that is so."""

    # Every save has these, and slots make them quicker to set. The rest are set on few.
    __slots__ = ("__dict__", "__weakref__", "sequence", "stack", "suspect", "tensor", "version")

    tensor: Tensor  # shares the saved tensor's memory and version
    version: int
    stack: Stack
    sequence: int  # the number that the thread's next node was to get
    suspect: bool  # takes the slow path at unpack
    source = 0  # the id of the saved tensor, or 0 for a result that the program did not have yet
    origin: ref[Tensor] | None = None  # the saved tensor itself, if `tensor` is an alias and the program holds it
    was_detached = False  # in place, after which PyTorch refuses to unpack it
    wanted = False  # it is announced at unpack, also where it was recomputed under a checkpoint
    holder = SavedBy.NODE
    name = ""  # the variable or attribute that holds it, where no node does
    snapshot: Snapshot | None = None  # the values before the first write
    histories: tuple[tuple[History, dict[Hashable, int]], ...] = ()  # each with the counts from before this save
    rebound: Tensor | None = None  # what `source.data` was set to
    retired = False  # its storage was freed, and will be refilled
    outside = False  # its memory can be written behind PyTorch's back
    causes: "tuple[Save, ...]" = ()  # it was computed again from these, after they had changed
    excused = False  # as such a cause, it turned out to be innocent

    @classmethod
    def of(cls, tensor: Tensor, stack: Stack, holder: SavedBy = SavedBy.NODE, name: str = "") -> Self:
        """Makes the save of any tensor. `Saves.pack` does the same inline for a plain one."""
        if type(tensor) not in memory.PLAIN and compat.torch_function_is_on():
            with compat.no_torch_function():
                return cls.of(tensor, stack, holder, name)
        save = cls()
        save.sequence = compat.next_sequence_number()
        held_anyway = holder is SavedBy.CTX or holder is SavedBy.CHECKPOINT
        save.tensor = tensor if held_anyway else without_graph(tensor)
        if save.tensor is not tensor:
            save.origin = ref(tensor)
        save.version = -1 if tensor.is_inference() else save.tensor._version
        save.stack, save.source, save.holder, save.name, save.suspect = stack, id(tensor), holder, name, True
        return save

    def has_tripped(self, live: Tensor) -> bool:
        """Whether PyTorch's own check, which hooks switch off, would raise."""
        return self.holder is BY_NODE and memory.version_of(live) != self.version

    def sentence(self, live: Tensor) -> str:
        """The fault as PyTorch would put it."""
        is_compressed = live.layout in (sparse_csr, sparse_csc, sparse_bsr, sparse_bsc)  # `type` raises for those
        kind = f"SparseCsr{live.values().type()}" if is_compressed else live.type()
        what = f"{PYTORCH_SENTENCE}: [{kind} {'[*]' if live.is_nested else list(live.shape)}]"
        if self.has_tripped(live):
            return f"{what} is at version {live._version}; expected version {self.version} instead."
        return f"{what} has changed, and PyTorch would not have raised."

    def unpack(self) -> Tensor:
        """What plain PyTorch would hand to backward."""
        if self.was_detached:
            raise RuntimeError(_DETACHED)
        return self.tensor

    def tensor_on(self, storage: UntypedStorage) -> Tensor:
        return self.tensor

    def expects(self, writer: FrameType) -> bool:
        """Whether this write is still part of producing the value."""
        return False

    def writes(self) -> list[tuple[Write, int]]:
        """Each write since the save, with how often it ran."""
        return [
            (write, write.count - before.get(key, 0))
            for history, before in self.histories
            for key, write in history.writes.items()
            if write.count > before.get(key, 0)
        ]


# Called before each write to a storage, with the written tensor and the writing frame. It may refuse by raising,
# or return what to call once the write has landed.
Guard = Callable[[Tensor, Write, FrameType], Callable[[], None] | None]


class StorageLog:
    """The saves that rest on one storage, and the writes to it. It is kept on the storage's Python object."""

    def __init__(self) -> None:
        self.unwritten: list[ref[Save]] = []
        self.written: list[ref[Save]] = []
        self.guards: list[Guard] = []
        self.exports: list[ref[Any]] | None = None  # NumPy arrays made from memory that was PyTorch's own
        self.total = 0  # of the writes that were announced
        self._history: ref[History] | None = None
        self._prune_at = 16

    def add(self, save: ref[Save]) -> None:
        self.unwritten.append(save)
        if len(self.unwritten) + len(self.written) > self._prune_at:
            self.unwritten = [known for known in self.unwritten if known() is not None]
            self.written = [known for known in self.written if known() is not None]
            self._prune_at = 2 * (len(self.unwritten) + len(self.written)) + 16

    def history(self) -> History | None:
        return self._history() if self._history else None

    def follow(self, saves: list[Save]) -> History:
        """From now on, writes to the storage count against these saves."""
        history = self.history() or History()
        self._history = ref(history)
        before = history.counts()
        for save in saves:
            save.suspect = True
            if all(known is not history for known, _ in save.histories):
                save.histories += ((history, before),)
                self.written.append(ref(save))
        return history

    def take_unwritten(self) -> list[Save]:
        waiting, self.unwritten = self.unwritten, []
        return alive(waiting)

    def saves(self) -> list[Save]:
        return list(dict.fromkeys(alive(self.unwritten + self.written)))

    def matters(self) -> bool:
        """Whether a write to the storage has to be recorded."""
        while self.unwritten and self.unwritten[-1]() is None:
            self.unwritten.pop()
        return bool(self.unwritten or self.guards or self.history())

    def forget(self, save: Save) -> None:
        self.unwritten = [known for known in self.unwritten if known() is not save]

    def retire(self) -> None:
        """Stops counting writes against the saves so far, as the storage is freed and will be refilled."""
        for save in self.saves():
            save.retired = True
        self.unwritten, self.written, self._history = [], [], None


def changed(saves: Iterable[Save]) -> list[Save]:
    """Those of the saves whose values are not what they were."""
    touched = [(save, save.snapshot) for save in saves if save.snapshot and not save.retired]
    if not touched:
        return []
    with quiet():
        return [save for save, snapshot in touched if snapshot.differs(save.tensor)]


def alive(references: Iterable[ref[T]]) -> list[T]:
    """The saves or logs that still exist."""
    return list(filter(None, map(call, tuple(references))))


LOG = "_gradsan_log"


def log_of(storage: UntypedStorage) -> StorageLog:
    log: StorageLog | None = getattr(storage, LOG, None)
    if log is None:
        log = StorageLog()
        setattr(storage, LOG, log)
    return log
