"""The forward line of any node, also after the node has freed what it saved.

A save knows its line and its node's sequence number, and both are noted before each backward. A custom Function notes
its own line. Any other node is looked for in the source between its neighbours.
"""

import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from operator import itemgetter
from sys import _getframe
from typing import Any
from weakref import ref

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradsan.engine import compat
from gradsan.engine.events import Event, Signal
from gradsan.engine.program import stacks
from gradsan.engine.program.graph import MOST_NODES, Node
from gradsan.engine.program.stacks import Stack
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.storage_log import Save
from gradsan.model.events import SavedBy
from gradsan.source import op_lines
from gradsan.source.op_lines import Located

_STACK = "_gradsan_stack"
MOST_SAVES = 3 * MOST_NODES  # the latest of one backward; no walk of the graph gets to the others
_KEPT_BATCHES = 3  # a graph may be built before the backward calls that come before its own
_KEPT_DERIVED = 2000
_MOST_DERIVED_BY_ONE = 64
_IN_BACKWARD = ("_engine_run_backward", "pack")  # the innermost function at a save by a node, with or without a caller
_number = itemgetter(0)

_Batch = tuple[list[int], list[Stack]]  # for each save, the number of the node after its own, and its stack


def _batch(saves: Sequence[Save]) -> _Batch:
    return [save.sequence for save in saves], [save.stack for save in saves]


class Lines:
    """The lines that were known at one moment. It holds no tensor and no node."""

    def __init__(self, batches: Iterable[_Batch], derived: list[tuple[int, Any]], end: Stack) -> None:
        self._batches, self._derived, self._end = tuple(batches), derived, end

    @cached_property
    def _stacks(self) -> dict[int, Stack]:
        return {following - 1: stack for batch in self._batches for following, stack in zip(*batch, strict=True)}

    @cached_property
    def _numbers(self) -> list[int]:
        return sorted(self._stacks)

    def has(self, number: int) -> bool:
        """Whether the node with this sequence number saved a tensor outside any checkpoint."""
        return number in self._stacks

    def derived_from(self, number: int) -> Stack | None:
        """For a node that a backward with `create_graph` made, the line of the node that was running."""
        if number in self._stacks and self._stacks[number][0].co_name not in _IN_BACKWARD:
            return None
        at = bisect_right(self._derived, number, key=_number)
        return self._derived[at - 1][1] if at else None

    def locate(self, name: str, number: int, own: Stack | None, graph: Sequence[tuple[int, str]]) -> Located:
        """`own` is the node's stack if it is known, and `graph` has the numbers and names of the nodes around it."""
        if stack := self.derived_from(number) or own or self._stacks.get(number):
            return Located(stacks.resolve(stack))
        return self._search(name, number, number, graph)

    def locate_stub(self, op: str, inputs: int, users: int) -> Located:
        """For a node that only raises, which has no number: it came after its `inputs` and before its `users`."""
        made = users if op else users - 1  # `once_differentiable` names no op, and uses up a number
        at = bisect_right(self._derived, made, key=_number)
        if not (at and self.derived_from(made)):
            return self._search(op, inputs + 1, users, ())
        made_then = (stack for start, stack in self._derived[:at] if start == self._derived[at - 1][0] and stack)
        found = list(dict.fromkeys(map(stacks.resolve, made_then)))
        named = [frames for frames in found if op_lines.mentions(frames, op)]
        return Located((named or found)[0], "observed" if len(named or found) == 1 else "low")

    def _search(self, name: str, first: int, number: int, graph: Sequence[tuple[int, str]]) -> Located:
        """Looks in the source for a node whose number is from `first` to `number`."""
        at, before = bisect_left(self._numbers, number), bisect_left(self._numbers, first)
        low = self._numbers[before - 1] if before else -1
        high = self._numbers[at] if at < len(self._numbers) else None
        earlier = stacks.resolve(self._stacks.get(low))
        later = stacks.resolve(self._end if high is None else self._stacks[high])
        if found := op_lines.between(op_lines.op_name(name), earlier, later):
            after = sum(kind == name and number < other < (high or other + 1) for other, kind in graph)
            return Located(found[max(len(found) - 1 - after, 0)], "medium")
        return Located(earlier if earlier and (high is None or number - low <= high - number) else later, "low")


def own_stack(node: Node) -> Stack | None:
    """Where a custom Function was applied."""
    return vars(node).get(_STACK) if isinstance(node, BackwardCFunction) else None


class NodeLines:
    """Notes the saves' lines before each backward, and tells of the saves that are new."""

    def __init__(self, session: Session, on: Subscriptions) -> None:
        # A backward is starting, or recomputing a checkpoint, and these saves have not been told of yet.
        self.noted: Event[[Sequence[Save]], None] = Event(Signal.SAVES)
        self._session = session
        self._batches: deque[_Batch] = deque(maxlen=_KEPT_BATCHES)
        self._nested: _Batch = [], []
        self._derived: list[tuple[int, Stack | None]] = []  # each from this sequence number on
        self._deriving: int | None = None  # the thread that runs the nodes of a backward with `create_graph`
        self._recomputed: list[tuple[ref[Save], Stack]] = []  # by the latest recomputation
        self._unpacked: set[int] = set()  # those of them that live on after they were unpacked
        on.listen(session.backward.starting, self._starting)
        on.listen(session.backward.finished, self._finished)
        on.listen(session.backward.failed, lambda call, _: self._finished(call))
        on.listen(session.saves.unpacking, self._unpacking)
        on.at_end(partial(setattr, session.saves, "on_each_unpack", None))
        on.listen(session.checkpoint_begins, lambda *_: self)
        on.patches.replace(BackwardCFunction, "__init__", _note_application)

    def now(self, end: Stack) -> Lines:
        """`end` is the line that has run last, such as the call of backward."""
        live = _batch(self._session.saves.live()[-MOST_SAVES:])
        return Lines([*self._batches, self._nested, live], sorted(self._derived, key=_number), end)

    def last_recomputed(self) -> Stack | None:
        """The line of the save that this backward last took from a checkpoint, which hands them out in reverse."""
        return next((stack for save, stack in self._recomputed if save() is None or id(save()) in self._unpacked), None)

    def _starting(self, call: Backward) -> None:
        new = self._session.saves.take_new()[-MOST_SAVES:]
        if call.step:
            self._recomputed = []
            if new:
                self._batches.append(_batch(new))
        else:  # a reentrant checkpoint's must not push out those around it
            self._nested = _batch(new)
        if call.creates_graph and self._deriving is None:
            self._derived, self._deriving = self._derived[-_KEPT_DERIVED:], call.thread
            self._session.saves.on_each_unpack = self._note_derivation
        self._session.watchers.tell(self.noted, new)

    def _unpacking(self, save: Save, _: Tensor) -> None:
        if self._recomputed and save.holder is SavedBy.RECOMPUTATION:
            self._unpacked.add(id(save))

    def _note_derivation(self, save: Save) -> None:
        self._deriving = threading.get_ident()
        self._derived.append((compat.next_sequence_number(), save.stack))

    def _finished(self, call: Backward) -> None:
        if self._deriving is not None and call.step:
            on_this_thread = self._deriving == call.thread or not self._derived  # each thread has its own numbers
            end = compat.next_sequence_number() if on_this_thread else self._derived[-1][0] + _MOST_DERIVED_BY_ONE
            self._derived.append((end, None))
            self._deriving = self._session.saves.on_each_unpack = None

    def forward_ended(self, saved: Sequence[object]) -> None:
        """A checkpoint's forward saves nothing."""

    def recomputing(self, scope: ExitStack, rerun: object) -> None:
        made: list[Save] = []
        scope.callback(self._recomputed_saves, made)
        self._session.saves.observers.append(observer := made.append)
        scope.callback(self._session.saves.observers.remove, observer)

    def _recomputed_saves(self, made: list[Save]) -> None:
        saves = [save for save in made if save.holder is SavedBy.RECOMPUTATION]
        self._recomputed, self._unpacked = [(ref(save), save.stack) for save in saves], set()
        for save in saves if self._deriving is not None else ():
            save.wanted = True
        self._session.watchers.tell(self.noted, saves)


def _note_application(ctx: Any) -> None:
    vars(ctx)[_STACK] = stacks.stack_of(_getframe().f_back or _getframe())
