"""Finds the command's processes that have loaded torch without gradsan's start-up hook. It needs Linux's /proc."""

import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

from gradsan.launch import alarm

_REST = 100  # times as long as a look took, before the next
_WORDS = 4  # of a command line, to name it


class Unreached:
    def __init__(self) -> None:
        self._settled: set[object] = set()
        self._next_look = 0.0
        self.warnings: dict[str, None] = {}

    def look(self) -> None:
        """Adds a warning for each such process that is running now. Call it often; it limits its own cost."""
        if sys.platform != "linux" or time.monotonic() < self._next_look:
            return
        import psutil  # here, where it does not delay the program's start

        began = time.thread_time()
        processes = set(psutil.Process().children(recursive=True))
        self._settled &= processes
        for process in processes - self._settled:
            with suppress(OSError, psutil.Error):  # it has ended, or belongs to another user
                mapped = Path(f"/proc/{process.pid}/maps").read_bytes()
                if b"/libtorch_python.so" in mapped and (words := process.cmdline()):
                    self._settled.add(process)
                    if alarm.NAME.encode() not in mapped:
                        self.warnings[_warning(words)] = None
        self._next_look = time.monotonic() + _REST * (time.thread_time() - began)


def _warning(words: list[str]) -> str:
    command = shlex.join([Path(words[0]).name, *words[1:_WORDS]]) + (" ..." if len(words) > _WORDS else "")
    return (
        f"`{command}` imported torch out of gradsan's reach, and was not checked; install gradsan for that Python, "
        "or put `gradsan run` directly before its script"
    )
