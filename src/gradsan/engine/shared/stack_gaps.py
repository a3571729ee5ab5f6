"""Completes the stacks that do not lead to the program's own lines by themselves."""

import threading
from collections.abc import Callable
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

from gradsan.engine import compat
from gradsan.engine.patching import transparent
from gradsan.engine.program import hidden_lines, stacks
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.signals.storage_log import Save
from gradsan.engine.watchers import CAREFUL_BACKWARDS


class ScriptLines:
    """Gives writes and saves their lines inside TorchScript.

    Asking costs time at each save, so saves get theirs in the first steps, and after that only once a script has
    written a saved tensor.
    """

    def __init__(self, session: Session, on: Subscriptions) -> None:
        self._session, self._has_written = session, False
        for target in compat.ELEMENTARY_CALLERS:
            on.patches.adapt(target, self._call)

    def _call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session, watch = self._session, self._session.watchers.current()
        observers = session.saves.observers
        is_observed = self._has_written or (watch is not None and watch.backwards < CAREFUL_BACKWARDS)
        session.writes.running_scripts.append(None)
        session.writes.hitting.append(self._note_write)
        if is_observed:
            observers.append(_complete)
        try:
            return original(*args, **kwargs)
        finally:
            session.writes.running_scripts.pop()
            session.writes.hitting.remove(self._note_write)
            if is_observed:
                observers.remove(_complete)

    def _note_write(self, frame: FrameType) -> None:
        self._has_written = True


def _complete(save: Save) -> None:
    if not hidden_lines.is_extended(save.stack):  # scripts on two threads each list this observer
        save.stack = hidden_lines.with_script(save.stack, _getframe(1))


def follow_replicas(session: Session, on: Subscriptions) -> None:
    """Makes the threads of `nn.DataParallel` read as if the line that called the model had run them."""
    on.listen(session.thread_starting, _start)


def _start(thread: threading.Thread, starter: FrameType) -> None:
    if starter.f_code.co_name == "parallel_apply":
        vars(thread)["run"] = transparent(partial(_run, thread, stacks.stack_of(starter)))


def _run(thread: threading.Thread, callers: stacks.Stack) -> None:
    del vars(thread)["run"]
    stacks.graft(_getframe(), callers)
    thread.run()
