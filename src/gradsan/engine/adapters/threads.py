"""The key and the hooks are each thread's own, so a new thread switches them on as it starts."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from sys import _getframe

from gradsan.engine import compat
from gradsan.engine.adapters import tensor_hooks
from gradsan.engine.patching import Patches
from gradsan.engine.signals.hub import Signals


def install(signals: Signals, patches: Patches) -> None:
    signals.switch.threads.add(threading.get_ident())
    patches.callback(signals.switch.threads.clear)
    patches.wrap(threading.Thread, "start", _start, signals)
    patches.adapt(compat.THREAD_START, _run_thread, signals)
    if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
        signals.watchers.blind_spot("threads that were started before the watch were not checked")


def join_in(signals: Signals, undo: ExitStack) -> None:
    """Switches on, for the calling thread, whichever of the two is installed."""
    if signals.writes.is_installed:
        signals.switch.set(True)
    if signals.saves.is_installed:
        tensor_hooks.push_own(signals.saves, undo)


def _start(signals: Signals, original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    signals.switch.resume()  # the new thread's saves would not end this one's pause
    signals.watchers.tell(signals.thread_starting, thread, _getframe(2))
    original(thread)


def _run_thread(signals: Signals, original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    with ExitStack() as undo:  # a thread that ends with hooks set frees them without the GIL
        join_in(signals, undo)
        if not thread.daemon:
            signals.switch.threads.add(threading.get_ident())
            undo.callback(signals.switch.threads.discard, threading.get_ident())
        original(thread)
