"""A model of autograd: tensors without values, the graph between them, and the writes that backward would meet."""

import ast
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, TypeAlias

from gradsan.detectors.inplace.codes import Code
from gradsan.source.nodes import FUNCTIONS

CUTS = ("detach", "data")  # the ways to the same memory that leave the graph behind
EXPANSIONS = ("expand", "broadcast_to")  # how the names start of the views whose elements may share memory


class Grad(IntEnum):
    """Whether a tensor requires grad."""

    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(slots=True, eq=False)
class CallPath:
    """A node of source, with the calls that led to it."""

    file: str
    node: ast.expr | ast.stmt
    function: str
    caller: "CallPath | None"


def calls_to(place: CallPath | None) -> Iterator[CallPath]:
    """The place and the calls that led to it, innermost first, without the made-up caller of an entry."""
    while place:
        if not isinstance(place.node, FUNCTIONS):
            yield place
        place = place.caller


@dataclass(slots=True, eq=False)
class Layer:
    """The torch.nn layer that made a write."""

    type: str
    built_at: CallPath
    inplace: bool = False
    in_sequential: bool = False


@dataclass(slots=True, eq=False)
class Memory:
    """A version counter, and the storage that it was made with."""

    kind: Literal["tensor", "parameter", "buffer"] = "tensor"
    name: str = ""
    writes: "list[PredictedWrite]" = field(default_factory=list)
    aliases: "list[Alias]" = field(default_factory=list)
    rank: int = 0  # the number of dimensions that it was made with, if that is known
    has_grad: bool = False
    awaited: int | None = None  # the saves of it that no backward has freed; none if it was never saved
    expanded: "Alias | None" = None  # for a parameter, the step by which its elements came to share memory


@dataclass(slots=True, eq=False)
class Node:
    """An op in the graph, or a leaf that gradients end in."""

    op: str = ""
    parents: "Sequence[Node]" = ()
    order: int = 0  # among all nodes; backward runs the latest first
    saves: "list[Save]" = field(default_factory=list)
    sure: bool = True  # that gradients pass through it
    leaf: Memory | None = None
    entered_by: CallPath | None = None  # the last backward that ran it


@dataclass(slots=True, eq=False)
class History:
    """A tensor's place in the graph. Views share it, as a write to one changes the history of all."""

    grad: Grad = Grad.NO
    node: Node | None = None


@dataclass(slots=True, eq=False)
class Alias:
    """One step from a tensor to another on the same memory."""

    op: str
    at: CallPath
    source: "Tensor"
    sure: bool = True
    under_no_grad: bool = False
    key: Hashable = None  # the index of a `select`, or the arguments of another view


@dataclass(slots=True, eq=False)
class Tensor:
    """A tensor, or any value of which too little is known to say that it is none."""

    history: History = field(default_factory=History)
    known: bool = False  # to be a tensor
    dtype: Literal["", "int", "bool", "number"] = ""  # a `number` is any plain Python value
    memory: Memory = field(default_factory=Memory)
    aliases: tuple[Alias, ...] = ()
    dense: bool = True  # contiguous, as far as can be told
    shape: tuple[int, ...] | None = None
    as_made: bool = False  # it has the default type and device, as long as `Tape.stays_on_cpu`
    storage: object = None  # a token for the values that `x.data = y` gave it. Its version is still that of `memory`
    parts: dict[Hashable, Any] = field(default_factory=dict)  # attributes, items and truth, so each is guessed once

    def as_known(self) -> "Tensor":
        """The same value, now known to be a tensor."""
        self.known = True
        return self


@dataclass(slots=True, eq=False)
class Save:
    """A tensor that a node keeps for backward."""

    tensor: Tensor
    at: CallPath
    op: str
    role: str  # the op's name for it: `result`, `input`, `weight`
    sure: bool
    version: int
    order: int  # among all saves
    producer: Node | None  # the tensor's grad_fn then
    keeper: Node
    storage: object  # the tensor's then
    checkpointed: Literal["", "recomputed", "reread"] = ""  # what a checkpoint does in place of keeping it


@dataclass(slots=True, eq=False)
class PredictedWrite:
    """An in-place write that the source would make."""

    tensor: Tensor
    at: CallPath
    op: str
    sure: bool = True
    layer: Layer | None = None
    optimizer: str = ""
    index: Hashable = None  # of an assignment
    out: bool = False
    silent: bool = False  # it moves no version
    recorded: bool = False  # it became the tensor's grad_fn
    repeated: bool = False  # in a loop that was not followed to its end
    conditions: int = 0  # the unknown conditions that it stands under
    perhaps_final: bool = False  # a later round was followed, but its condition may hold only in the last
    storage: object = None  # the tensor's then
    after_last_use: bool = False  # backward had freed every save of the tensor

    @property
    def key(self) -> Hashable:
        return self.at.node, self.layer and self.layer.built_at.node


@dataclass(slots=True, eq=False)
class Conflict:
    """Backward needs a tensor that has been written since it was saved."""

    save: Save
    writes: list[PredictedWrite]
    use: CallPath | None  # none when the graph is returned to a caller that was not read
    reached: bool  # surely
    carried_from: CallPath | None  # an earlier backward through the save, if the loss also holds a newer pass

    @property
    def sure_writes(self) -> list[PredictedWrite]:
        """The writes that surely harm the gradient. If there are none, the conflict is only possible."""
        if not (self.save.sure and self.reached):
            return []
        writes = [write for write in self.writes if write.sure and surely_share(self.save.tensor, write.tensor)]
        # Where no version is compared, only a write to the very values does harm.
        writes = [w for w in writes if w.storage is self.save.storage or not (w.silent or self.save.checkpointed)]
        if not all(write.silent for write in writes):
            return [write for write in writes if not write.silent]
        return writes if len(self.writes) == 1 and _changes_values(self.writes[0], self.save) else []


def _changes_values(write: PredictedWrite, save: Save) -> bool:
    """Whether a write that PyTorch does not notice surely changes values that the gradient reads."""
    if save.role == "result":
        return not write.op.startswith(("clamp", "clip", "copy"))
    whole = all(step.op in CUTS for step in (*write.tensor.aliases, *save.tensor.aliases))
    return whole and write.op in ("step", "add_", "sub_")


@dataclass(slots=True, eq=False)
class Refusal:
    """PyTorch raises at the write."""

    code: Code
    write: PredictedWrite
    origin: Alias | None  # the view that is the reason
    sure: bool
    detail: str = ""  # which of the code's cases it is, as in `messages.Message.detail`


Fault: TypeAlias = Conflict | Refusal


def writes_of(fault: Fault) -> list[PredictedWrite]:
    """The writes to blame."""
    return [fault.write] if isinstance(fault, Refusal) else fault.sure_writes


def surely_share(first: Tensor, second: Tensor) -> bool:
    """Whether no step between the two might have copied."""
    return all(alias.sure for alias in set(first.aliases) ^ set(second.aliases))
