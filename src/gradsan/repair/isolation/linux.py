"""Starts a command under Landlock, and serves it its files from a layer."""

import os
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Thread

from gradsan.repair.isolation import landlock, libc, seccomp
from gradsan.repair.isolation.file_calls import FileCalls
from gradsan.repair.isolation.layer import Layer
from gradsan.repair.isolation.plan import Plan
from gradsan.repair.isolation.scratch import remove_tree


class Sandbox:
    """One trial's ban and layer.

    The layer is served by a thread that is under the ban itself, so that no mistake in it can reach a real file.
    """

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        seccomp.require_known_architecture()
        self._plan = plan
        store = memory_store = tempfile.mkdtemp(dir=plan.workspace)
        if os.access("/dev/shm", os.W_OK):  # a GPU can pin only what is really memory
            memory_store = tempfile.mkdtemp(prefix="gradsan-", dir="/dev/shm")
            cleanup.callback(remove_tree, memory_store)
        self._writable = [os.fsencode(os.path.realpath(folder)) for folder in (plan.scratch, store, memory_store)]
        self._layer = Layer(*self._writable)
        self._calls = FileCalls(self._layer)
        self._banned_thread = ThreadPoolExecutor(1)
        self._serving: Future[None] = Future()

    @property
    def refusals(self) -> list[str]:
        return list(self._calls.refusals)

    def start(self, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        return self._banned_thread.submit(self._start, environment).result()

    def check(self) -> None:
        """Raises what ended the serving, if anything did."""
        if self._serving.done():
            self._serving.result()

    def _start(self, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        landlock.ban_writes(outside=self._writable)
        real_temporary = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")  # where a cluster job keeps its data
        self._layer.pair(os.fsencode(real_temporary), bytes(self._plan.temporary))
        for path, stand_in in self._plan.patched.items():
            self._patch(path, Path(stand_in).read_bytes())
        ours, theirs = socket.socketpair()

        def in_the_child() -> None:
            libc.set_option(libc.PARENT_DEATH_SIGNAL, signal.SIGKILL)
            socket.send_fds(theirs, [b"."], [seccomp.divert(self._calls.names)])

        Thread(target=self._serve, args=[ours], daemon=True).start()
        try:
            return subprocess.Popen(self._plan.command, env=environment, process_group=0, preexec_fn=in_the_child)
        except subprocess.SubprocessError:
            raise OSError(0, "the kernel or the container does not let gradsan answer system calls") from None

    def _serve(self, channel: socket.socket) -> None:
        [listener] = socket.recv_fds(channel, 1, 1)[1]
        try:
            for call in seccomp.calls(listener):
                call.answer(self._calls.decide, call)
        except Exception as error:
            self._serving.set_exception(error)
            os.close(listener)  # no call waits for an answer any longer

    def _patch(self, path: str, content: bytes) -> None:
        status = os.stat(path)
        copy = self._layer.own_copy(self._layer.find(b"/", os.fsencode(path)), empty=True)
        os.chmod(copy, status.st_mode | 0o600)
        Path(os.fsdecode(copy)).write_bytes(content)
        os.utime(copy, (status.st_atime, status.st_mtime + 1))  # else the original's bytecode could pass for current
