"""What capture saw, as plain data. Stacks run outermost first and include torch's frames."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import Any, Literal

from gradsan.model.events import Change, Channel, Frames, SavedBy
from gradsan.model.findings import Frame, TensorInfo
from gradsan.source import files, messages, syntax
from gradsan.source.owners import Owner, owner
from gradsan.source.sites import shown


class Task(Enum):
    """What PyTorch was doing for the program when it wrote."""

    OP = auto()
    OPTIMIZER_STEP = auto()
    LOAD_STATE_DICT = auto()
    DDP_BROADCAST = auto()
    BACKWARD = auto()  # it adds to a `.grad`


_TASKS = {"Module._load_from_state_dict": Task.LOAD_STATE_DICT, "DistributedDataParallel._sync_": Task.DDP_BROADCAST}


@dataclass(frozen=True)
class Writer:
    """The part of PyTorch that made a write."""

    task: Task = Task.OP
    function: str = ""  # PyTorch's Python function that wrote, such as `relu`; empty if the program's own line did
    layers: tuple[str, ...] = ()  # as from `layers_below`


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
    writer: Writer = Writer()  # left out, it is read from the frames

    def __post_init__(self) -> None:
        if self.writer == Writer():
            object.__setattr__(self, "writer", _writer_in(self.frames))

    @property
    def is_step(self) -> bool:
        return self.channel is Channel.STEP or self.writer.task is Task.OPTIMIZER_STEP

    @property
    def target(self) -> ast.expr | None:
        """The expression that was written, if the line shows it. A call's first argument is not always that."""
        frames = shown(self.frames)
        if not frames or self.is_step or self.writer.task is not Task.OP or len(self.writer.layers) > 1:
            return None
        written = syntax.written_at(frames[-1])
        by_convention = self.channel in (Channel.COLLECTIVE, Channel.OUTSIDE) or any(
            module.inplace for module in self.modules[:1]
        )
        return written.target if written.form != "call" or written.by_name or by_convention else None


@dataclass(frozen=True)
class Fault:
    """Backward needed a tensor that had been written."""

    saved_at: Frames
    writes: tuple[WriteEvent, ...]
    used_at: Frames
    tensor: TensorInfo | None
    holder: SavedBy = SavedBy.NODE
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
    observed: Mapping[str, Any] | None = None  # as in `Finding.observed`
    step: int = 0  # how often this backward line has run
    compiling: bool = False  # `torch.compile` met it while tracing the backward
    layer: str = ""  # the layer that saved it, such as `Linear`; left out, it is read from `saved_at`

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", self.layer or next(iter(layers_below(self.saved_at)), ""))

    @property
    def carriers(self) -> dict[str, Frame]:
        """The variables that carry a graph from one step into the next, each with the statement that stored it."""
        return {name: Frame(**frame) for name, frame in (self.observed or {}).get("carried_by", {}).items()}

    @property
    def saved_as(self) -> Literal["", "input", "output"]:
        return saved_as(self.field) if self.holder in (SavedBy.NODE, SavedBy.HOOKS, SavedBy.RECOMPUTATION) else ""


@dataclass(frozen=True)
class TensorName:
    """A name under which the program keeps a tensor."""

    name: str  # `w`, or `self.weights` for an attribute
    near: Frame  # a line of the function, or of the attribute's class


@dataclass(frozen=True)
class Refusal:
    """PyTorch refused a write, or a view whose base had been written."""

    message: str  # PyTorch's; it may be empty
    write: WriteEvent
    tensor: TensorInfo
    hooked_at: Frames = ()  # where the backward hook that last wrapped a tensor was registered
    used_at: Frames = ()  # where PyTorch raised, if that was after the write
    kept_in: tuple[TensorName, ...] = ()
    detail: str = ""  # as in `Message`; left out, it is read from the message

    def __post_init__(self) -> None:
        if not self.detail and (parsed := messages.parse(self.message)):
            object.__setattr__(self, "detail", parsed.detail or "")


_NAMED_RESULTS = frozenset({"values", "solution", "eigenvalues", "eigenvectors", "inverse", "L", "Q", "R", "S", "U"})


def saved_as(field: str) -> Literal["", "input", "output"]:
    if not field:
        return ""
    return "output" if field.startswith(("result", "out")) or field in _NAMED_RESULTS else "input"


def layers_below(frames: Frames) -> tuple[str, ...]:
    """PyTorch's layers that run under the program's last line, innermost first: `ReLU`, `Sequential`."""
    below = takewhile(lambda frame: owner(frame.file) not in (Owner.PROJECT, Owner.LIBRARY), reversed(frames))
    return tuple(frame.function.removesuffix(".forward") for frame in below if frame.function.endswith(".forward"))


def _writer_in(frames: Frames) -> Writer:
    in_torch = [frame.function if owner(frame.file) is Owner.TORCH else "" for frame in frames]
    tasks = [task for function in in_torch for start, task in _TASKS.items() if function.startswith(start)]
    # Under Lightning the whole training step runs inside `optimizer.step`, as its closure.
    steps = [at for at, function in enumerate(in_torch) if function.startswith("Optimizer.profile_hook_step")]
    if steps and (below := frames[steps[-1] + 1 :]) and not any(map(_calls_closure, below)):
        tasks.append(Task.OPTIMIZER_STEP)
    if in_torch[-1:] == ["_engine_run_backward"]:
        tasks.append(Task.BACKWARD)
    return Writer(tasks[0] if tasks else Task.OP, in_torch[-1] if frames else "", layers_below(frames))


def _calls_closure(frame: Frame) -> bool:
    return "closure(" in "".join(files.lines(frame.file)[frame.line - 1 : frame.line])
