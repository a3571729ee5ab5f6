"""Running a command so that signals reach it as if it had been started directly."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from gradsan.model.errors import GradsanError

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
FORWARDED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_TICK = 0.25  # seconds
_ENDED = 0  # in the queue of signal numbers


def supervise(command: Sequence[str], tick: Callable[[], None], **options: Any) -> tuple[int, list[int]]:
    """Runs the command, calling `tick` meanwhile. Returns its return code, and the signals that came for it."""
    events: SimpleQueue[int] = SimpleQueue()
    received: list[int] = []
    with _signals_into(events), closing(_Witness()) as witness:
        try:
            process = subprocess.Popen(command, close_fds=False, preexec_fn=_dying_with_parent(), **options)
        except OSError as error:
            raise GradsanError(f"cannot run {command[0]}: {error.strerror}") from None

        def wait() -> None:
            process.wait()
            events.put(_ENDED)

        threading.Thread(target=wait, daemon=True).start()
        while True:
            try:
                number = events.get(timeout=_TICK)
            except Empty:
                tick()
                continue
            if number == _ENDED:
                return process.returncode, received
            received.append(number)
            if not witness.saw(number, process.pid):
                process.send_signal(number)


def is_running(pid: int) -> bool:
    """Whether any thread of the process is left. One whose main thread has ended reads as a zombie."""
    import psutil  # here, where it does not delay the program's start

    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def exit_as(returncode: int) -> NoReturn:
    """Ends this process as the command ended, also when that was by a signal."""
    if returncode < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core dump must not be overwritten
        sys.stdout.flush()
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-returncode, signal.SIG_DFL)
        signal.raise_signal(-returncode)
        sys.exit(128 - returncode)  # the first process of a container survives its own signals
    sys.exit(returncode)


@contextmanager
def _signals_into(events: SimpleQueue[int]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in FORWARDED:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # under nohup, the command inherits that
                    stack.callback(signal.signal, number, signal.signal(number, lambda got, _: events.put(got)))
        yield


class _Witness:
    """Tells a signal for this process alone, which must be forwarded, from one that the command got too.

    Ctrl-C, `killpg` and job schedulers signal every process of the job, so they also end an idle `cat` beside it.
    """

    def __init__(self) -> None:
        self._process = _idle_process()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def saw(self, number: int, pid: int) -> bool:
        """Whether the process `pid` has had this signal already."""
        if sys.platform == "win32" or not self._process:  # a console signals all of its processes
            return number != signal.SIGTERM
        try:
            seen = self._process.wait(0.05) == -number
            self.close()
            self._process = _idle_process()
            return seen and os.getpgid(pid) == os.getpgrp()
        except (subprocess.TimeoutExpired, ProcessLookupError):
            return False


def _idle_process() -> "subprocess.Popen[bytes] | None":
    with suppress(OSError):  # without `cat`, only SIGTERM is forwarded
        if sys.platform != "win32":
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd="/")
    return None


def _dying_with_parent() -> Callable[[], object] | None:
    """What a child calls to be killed along with this process, so that no job is left holding its GPU."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
