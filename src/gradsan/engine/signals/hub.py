"""All signals together: what adapters feed and detectors listen to."""

from collections.abc import Callable, Sequence
from threading import Thread
from types import FrameType

from torch.nn import Module

from gradsan.engine.events import Event, Signal
from gradsan.engine.program.naming import Names
from gradsan.engine.program.stacks import Stack
from gradsan.engine.signals.backward import Backwards
from gradsan.engine.signals.callbacks import Callbacks
from gradsan.engine.signals.checkpoints import Follower
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.steps import Steps
from gradsan.engine.signals.switch import Switch
from gradsan.engine.signals.writes import Writes
from gradsan.engine.values.weak_table import WeakTable
from gradsan.engine.watchers import Watch, Watchers
from gradsan.model.findings import Finding


class Signals:
    """The part of the session that adapters see."""

    def __init__(self, describe: Callable[[Sequence[Finding]], str]) -> None:
        self.watchers = Watchers(describe)
        self.built_at = WeakTable()  # the stack of each module's constructor call
        self.saves = Saves()
        self.switch = Switch(self.saves)
        self.writes = Writes(self.saves, self.built_at)
        self.backward = Backwards()
        self.steps = Steps()
        self.callbacks = Callbacks(self.saves, self.switch)
        # A function is about to run under a checkpoint, with these arguments, called from this stack.
        self.checkpoint_begins: Event[[object, object, Stack], Follower] = Event(Signal.CHECKPOINTS)
        # An error has ended the program, a thread, a `with` block, a test or a cell.
        self.program_failed: Event[[BaseException], None] = Event(Signal.BACKWARD)
        # A watch is about to end. This is the last moment to report to it.
        self.watch_ending: Event[[Watch], None] = Event(Signal.BACKWARD)
        # This frame is about to start a thread.
        self.thread_starting: Event[[Thread, FrameType], None] = Event(Signal.WRITES)
        # The program has defined or loaded operators: the one with this name, or with no name any number.
        self.operators_added: Event[[str], None] = Event(Signal.WRITES)

    def names(self, frame: FrameType | None, running: Sequence[Module] = ()) -> Names:
        """The program's own names for its modules and their tensors, as seen from a frame."""
        return Names(frame, self.built_at, running)
