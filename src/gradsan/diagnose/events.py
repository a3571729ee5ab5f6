"""What capture saw, as plain data. Stacks run outermost first and include torch's frames."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from gradsan.findings import Frame, TensorInfo

Frames = tuple[Frame, ...]


class Channel(Enum):
    """The way by which a write reached the memory."""

    OP = auto()
    OUT_ARGUMENT = auto()
    RESHAPE = auto()  # an op that changes the shape or the strides, and no value
    STEP = auto()  # the whole step of one of PyTorch's optimizers
    COLLECTIVE = auto()
    BATCH_NORM = auto()
    DECLARED = auto()  # compiled code or a custom kernel, which tell autograd by `increment_version`
    REBIND = auto()  # tensor.data = other
    OUTSIDE = auto()  # NumPy or DLPack


class Holder(Enum):
    """What kept the tensor for backward."""

    NODE = auto()
    HOOKS = auto()  # the program's saved-tensor hooks
    RECOMPUTATION = auto()  # a node inside a non-reentrant checkpoint
    CHECKPOINT = auto()  # nothing did: a checkpoint reads it again
    CTX = auto()
    ENGINE = auto()  # it is a gradient that waits for another node


@dataclass(frozen=True)
class Change:
    """How far values moved."""

    changed: int = 0
    total: int = 0
    largest: float = 0.0
    scale: float = 0.0  # the largest magnitude before
    sampled: bool = False
    reshaped: bool = False


@dataclass(frozen=True)
class ModuleInfo:
    type: str
    path: str = ""
    inplace: bool = False
    built_at: Frames = ()


@dataclass(frozen=True)
class WriteEvent:
    frames: Frames
    op: str = ""
    channel: Channel = Channel.OP
    count: int = 1
    bumps_version: bool = True
    detached: bool = False
    modules: tuple[ModuleInfo, ...] = ()  # those that were running, innermost first
    optimizer: str = ""  # the class of one whose `step` was running, though perhaps only to call its closure


@dataclass(frozen=True)
class Fault:
    """Backward needed a tensor that had been written."""

    saved_at: Frames
    writes: tuple[WriteEvent, ...]
    used_at: Frames
    tensor: TensorInfo | None
    holder: Holder = Holder.NODE
    node: str = ""  # as PyTorch names it: `ReluBackward0`
    field: str = ""  # the node's name for the tensor (`result`, `weight`), or the variable's
    requires_grad: bool = True
    versions: tuple[int, int] = (0, 0)  # when saved, and now
    silent: bool = False
    change: Change | None = None
    intact: bool = False
    outside: bool = False  # the memory is shared with NumPy or DLPack
    rebound_name: bool = False  # a variable or attribute was given another object, and no memory was written
    saved_again_at: Frames = ()  # in the recomputation of a checkpoint
    carried_from: Frames = ()  # an earlier backward whose graph this one enters again
    graph_holders: dict[str, str] | None = None
    step: int = 0  # how often this backward line has run

    @property
    def saved_as(self) -> Literal["", "input", "output"]:
        return saved_as(self.field) if self.holder in (Holder.NODE, Holder.HOOKS, Holder.RECOMPUTATION) else ""


@dataclass(frozen=True)
class Refusal:
    """PyTorch refused a write."""

    message: str
    write: WriteEvent
    tensor: TensorInfo
    hooked_at: Frames = ()  # where the backward hook that last wrapped a tensor was registered


_NAMED_RESULTS = frozenset({"values", "solution", "eigenvalues", "eigenvectors", "inverse", "L", "Q", "R", "S", "U"})


def saved_as(field: str) -> Literal["", "input", "output"]:
    if not field:
        return ""
    return "output" if field.startswith(("result", "out")) or field in _NAMED_RESULTS else "input"
