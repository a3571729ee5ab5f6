"""The calls of backward."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from gradsan.engine import compat
from gradsan.engine.events import Event, Signal
from gradsan.engine.program import graph, stacks
from gradsan.engine.watchers import Watch


@dataclass(eq=False, slots=True, weakref_slot=True)
class Backward:
    """One call of `backward` or `autograd.grad`. Keeping it would keep its frame and its graph alive."""

    watch: Watch
    frame: FrameType
    stack: stacks.Stack
    line: int  # the identity of the stack
    roots: Sequence[Any]  # tensors or gradient edges
    keeps_graph: bool
    creates_graph: bool
    inputs: Sequence[Any]  # empty unless the call names them
    accumulates: bool  # into `.grad`, as opposed to returning the gradients
    step: int = 0  # how often this line has run; 0 for a call that a reentrant checkpoint or a compiler makes
    result: Any = None
    is_explained: bool = False  # a listener has reported the error that it failed with
    watches_engine: bool = False  # a listener sets it to see the engine's own writes, such as those to `.grad`
    thread: int = field(default_factory=threading.get_ident)


class Backwards:
    """Tells of each call, and knows which are running. A listener stops the program by raising a `FaultError`."""

    def __init__(self) -> None:
        self.starting: Event[[Backward], None] = Event(Signal.BACKWARD)
        self.finished: Event[[Backward], None] = Event(Signal.BACKWARD)
        self.failed: Event[[Backward, BaseException], None] = Event(Signal.BACKWARD)
        self.careful_steps_ended: Event[[], None] = Event(Signal.BACKWARD)
        self.running: list[Backward] = []
        self.threads: set[int] = set()  # all that have called backward

    def current(self) -> Backward | None:
        """The innermost backward that the calling thread works for. A device's thread works for the others."""
        if len(self.running) == 1 and self.running[0].thread == threading.get_ident():
            return self.running[0]
        running = self.running[::-1]
        own = next((backward for backward in running if backward.thread == threading.get_ident()), None)
        if own or not running or compat.graph_task_id() == -1:
            return own
        if len({backward.thread for backward in running}) == 1:
            return running[0]
        node = compat.current_node()
        return next((backward for backward in running if node in graph.nodes_below(backward.roots)), running[0])

    def outermost(self) -> Backward | None:
        """The call that the program made, around any that a reentrant checkpoint makes."""
        inner = self.current()
        outer = [backward for backward in self.running if backward.step]
        return next((backward for backward in outer if inner and backward.thread == inner.thread), None) or (
            outer[-1] if inner and outer else inner
        )
