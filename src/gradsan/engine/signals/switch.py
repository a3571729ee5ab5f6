"""Switches the watching of writes on and off for the calling thread."""

import threading
from collections.abc import Callable

from gradsan.engine import compat
from gradsan.engine.compat import watch_elementary, watch_writes
from gradsan.engine.program import unwrapped_writes
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.storage_log import Save


class _Thread(threading.local):
    on_resume: Callable[[], None] | None = None  # set while the thread is paused


class Switch:
    """Watching is off where no write can matter, as each watched operator costs a call into Python."""

    def __init__(self, saves: Saves) -> None:
        self._saves, self._thread = saves, _Thread()
        # While it is thorough, elementary writes are seen wherever they come from, and `no_grad` blocks are watched.
        self.is_thorough = True
        self.stays_thorough = False  # the program has shown that it needs that
        self.threads: set[int] = set()  # the watch's own, and those that run and are no daemons
        self._code_seen = 0

    def set(self, on: bool) -> None:
        watch_writes(on)
        watch_elementary(on and self.is_thorough)

    def pause(self, on_resume: Callable[[], None] = lambda: None) -> None:
        """Switches off until `resume`, or until the thread saves a tensor."""
        self.set(False)
        self._thread.on_resume = on_resume
        self._saves.observers.append(self.resume)

    def resume(self, _: Save | None = None) -> None:
        if on_resume := self._thread.on_resume:
            self._thread.on_resume = None
            self._saves.observers.remove(self.resume)
            self.set(True)
            on_resume()

    def relax(self) -> None:
        """Ends the thorough watching of the careful steps, unless the program needs it."""
        # Compiled code would be compiled anew for other keys, and a job of several ranks writes from C++.
        self.is_thorough = self.stays_thorough or compat.has_compiled_anything() or compat.is_distributed()

    def catch_up_with_code(self) -> None:
        """Becomes thorough again if code that is new spells a write which it would not see."""
        if not self.is_thorough and self._code_seen != (amount := unwrapped_writes.amount_of_code()):
            self.is_thorough = unwrapped_writes.are_spelled()
            self._code_seen = 0 if self.is_thorough else amount

    def stay_thorough(self) -> None:
        self.is_thorough = self.stays_thorough = True
        self.set(compat.watching_writes())
