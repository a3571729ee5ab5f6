"""The key and the hooks are each thread's own, so a new thread switches them on as it starts."""

import threading
from collections.abc import Callable

from gradsan.capture import session
from gradsan.capture.adapters import tensor_hooks
from gradsan.capture.internals import watch_writes
from gradsan.capture.patching import Patches


def install(patches: Patches) -> None:
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
        session.blind_spot("threads that were started before the watch were not checked")


def _run_thread(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    patches = Patches()
    watch_writes(True)
    if session.watchers:
        tensor_hooks.push_own(patches)
    try:
        original(thread)
    finally:
        patches.undo()  # a thread that ends with hooks set frees them without the GIL
