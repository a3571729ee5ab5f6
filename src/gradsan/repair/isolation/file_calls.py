"""Answers a trial's file calls from the layer.

A method that is named after a system call answers it, and takes its arguments. A call that the layer has no bearing on
is left to the kernel, under the ban.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
import threading
from collections.abc import Callable

from gradsan.repair.isolation import libc, programs
from gradsan.repair.isolation.callers import Listings, Paths, as_int
from gradsan.repair.isolation.copying import COPY_LIMIT, TooLarge
from gradsan.repair.isolation.layer import Layer, Place, is_kernels
from gradsan.repair.isolation.seccomp import LATER, PROCEED, Answer, Call, Unreadable
from gradsan.repair.isolation.syscalls import (
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    NUMBERS,
    RENAME_NOREPLACE,
    STAT_MODIFIED,
    STAT_SIZE,
    STATFS_SIZE,
    STATX_SIZE,
)

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_SMALL = 1 << 20  # bytes of a file that is worth copying for a new mode or time

# Older spellings: the call that they stand for, and its arguments from theirs.
_SPELLINGS: dict[str, tuple[str, Callable[[tuple[int, ...]], tuple[int, ...]]]] = {
    "open": ("openat", lambda a: (AT_FDCWD, *a[:3])),
    "creat": ("openat", lambda a: (AT_FDCWD, a[0], os.O_CREAT | os.O_WRONLY | os.O_TRUNC, a[1])),
    "stat": ("newfstatat", lambda a: (AT_FDCWD, *a[:2], 0)),
    "lstat": ("newfstatat", lambda a: (AT_FDCWD, *a[:2], AT_SYMLINK_NOFOLLOW)),
    "access": ("faccessat2", lambda a: (AT_FDCWD, *a[:2], 0)),
    "faccessat": ("faccessat2", lambda a: (*a[:3], 0)),
    "readlink": ("readlinkat", lambda a: (AT_FDCWD, *a[:3])),
    "mkdir": ("mkdirat", lambda a: (AT_FDCWD, *a[:2])),
    "mknod": ("mknodat", lambda a: (AT_FDCWD, *a[:2])),
    "unlink": ("unlinkat", lambda a: (AT_FDCWD, a[0], 0)),
    "rmdir": ("unlinkat", lambda a: (AT_FDCWD, a[0], AT_REMOVEDIR)),
    "rename": ("renameat2", lambda a: (AT_FDCWD, a[0], AT_FDCWD, a[1], 0)),
    "renameat": ("renameat2", lambda a: (*a[:4], 0)),
    "link": ("linkat", lambda a: (AT_FDCWD, a[0], AT_FDCWD, a[1], 0)),
    "symlink": ("symlinkat", lambda a: (a[0], AT_FDCWD, a[1])),
    "chmod": ("fchmodat", lambda a: (AT_FDCWD, *a[:2])),
}
# Landlock does not guard these, or `truncate` only from Linux 6.2, so the kernel must never make them on a real file.
_UNGUARDED = ("fchmod", "fchmodat", "utimensat", "truncate")


class FileCalls:
    def __init__(self, layer: Layer) -> None:
        self._layer, self._paths, self._listings = layer, Paths(layer), Listings(layer)
        self.refusals: dict[str, None] = {}  # what the program could not do, in order
        spellings = {name: (name, tuple) for name in NUMBERS if hasattr(self, name)} | _SPELLINGS
        self.names = [name for name in spellings if name in NUMBERS]
        self._answerers = {NUMBERS[old]: (getattr(self, spellings[old][0]), spellings[old][1]) for old in self.names}

    def decide(self, call: Call) -> Answer:
        answerer, arguments_of = self._answerers[call.number]
        try:
            answer: Answer = answerer(call, *arguments_of(call.arguments))
        except Unreadable:
            if answerer.__name__ in _UNGUARDED:
                raise
            return PROCEED
        return answer

    def _refuse(self, what: str, place: Place, advice: str) -> None:
        path = os.fsdecode(self._layer.path_of(place.folder, place.name))
        self.refusals[f"a trial cannot {what} {path}; {advice}"] = None

    # Opening

    def openat(self, call: Call, folder: int, path: int, flags: int, mode: int, *_: int) -> Answer:
        flags = as_int(flags)
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        place = self._paths.find(call, folder, path, follow=not (must_be_new or flags & os.O_NOFOLLOW))
        backing = place.backing
        if flags & os.O_DIRECTORY:
            self._listings.forget_closed()
        if flags & os.O_PATH:  # such a descriptor can't be handed over
            flags &= os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
        elif flags & os.O_TMPFILE == os.O_TMPFILE and not self._layer.is_plain(backing):
            raise libc.error(errno.ENOTSUP)
        elif flags & (_WRITING | os.O_CREAT) and not is_kernels(backing):
            if flags & os.O_CREAT and (must_be_new or not os.path.lexists(backing)):
                backing = self._layer.add(place)
            elif flags & _WRITING:
                backing = self._writable(place, empty=bool(flags & os.O_TRUNC))
        if backing == place.backing and not place.differs:
            return PROCEED

        def open_for_the_caller() -> int:
            return call.give(os.open(backing, flags, mode & 0o7777), bool(flags & os.O_CLOEXEC))

        if os.path.exists(backing) and stat.S_ISFIFO(os.stat(backing).st_mode):  # it waits for its other end
            threading.Thread(target=call.answer, args=[open_for_the_caller], daemon=True).start()
            return LATER
        return open_for_the_caller()

    def _writable(self, place: Place, *, empty: bool) -> bytes:
        mode = os.lstat(place.backing).st_mode
        if not stat.S_ISREG(mode):
            if stat.S_ISFIFO(mode) and not self._layer.is_own(place.backing):
                self._refuse("write to the pipe", place, "give the program another one")
            return place.backing
        if not os.access(place.backing, os.W_OK):
            raise libc.error(errno.EACCES)
        try:
            return self._layer.own_copy(place, empty=empty)
        except TooLarge:
            advice = f"it is over {COPY_LIMIT >> 30} GiB and would have to be copied, so open it for reading only"
            self._refuse("change a part of", place, advice)
            raise

    def truncate(self, call: Call, path: int, length: int, *_: int) -> Answer:
        place = self._paths.find(call, AT_FDCWD, path)
        backing = self._writable(place, empty=not length)
        if not self._layer.is_own(backing):
            raise libc.error(errno.EINVAL)
        os.truncate(backing, length)
        return 0

    # Looking

    def newfstatat(self, call: Call, folder: int, path: int, result: int, flags: int, *_: int) -> Answer:
        place = self._paths.find(call, folder, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
        changed_at = self._layer.changed_at.get(place.backing)
        if not (place.differs or changed_at):
            return PROCEED
        status = ctypes.create_string_buffer(STAT_SIZE)
        libc.call("syscall", NUMBERS["newfstatat"], AT_FDCWD, place.backing, status, flags)
        if changed_at:  # by which Python's imports learn of a new module
            struct.pack_into("qq", status, STAT_MODIFIED, *divmod(changed_at, 10**9))
        call.write(result, status.raw)
        return 0

    def statx(self, call: Call, folder: int, path: int, flags: int, wanted: int, result: int, *_: int) -> Answer:
        place = self._paths.find(call, folder, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
        if not place.differs:
            return PROCEED
        return _fill(call, result, STATX_SIZE, "statx", AT_FDCWD, place.backing, flags, wanted)

    def statfs(self, call: Call, path: int, result: int, *_: int) -> Answer:
        place = self._paths.find(call, AT_FDCWD, path)
        return _fill(call, result, STATFS_SIZE, "statfs", place.backing) if place.differs else PROCEED

    def faccessat2(self, call: Call, folder: int, path: int, mode: int, flags: int, *_: int) -> Answer:
        place = self._paths.find(call, folder, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
        return libc.call("faccessat", AT_FDCWD, place.backing, mode, flags) if place.differs else PROCEED

    def readlinkat(self, call: Call, folder: int, path: int, result: int, size: int, *_: int) -> Answer:
        place = self._paths.find(call, folder, path, follow=False)
        return call.write(result, os.readlink(place.backing)[: as_int(size)]) if place.differs else PROCEED

    def getdents64(self, call: Call, descriptor: int, result: int, size: int, *_: int) -> Answer:
        folder = self._paths.opened(call, descriptor)
        part = self._listings.next_part(call.thread, as_int(descriptor), folder, as_int(size))
        return PROCEED if part is None else call.write(result, part)

    # The working directory

    def getcwd(self, call: Call, result: int, size: int, *_: int) -> Answer:
        backing, differs = self._paths.directory(call)
        path = self._layer.path_of(backing)
        if path == backing and not differs:
            return PROCEED
        if len(path) >= size:
            raise libc.error(errno.ERANGE)
        return call.write(result, path + b"\0")

    def chdir(self, call: Call, path: int, *_: int) -> Answer:
        place = self._paths.find(call, AT_FDCWD, path)
        if not is_kernels(place.backing):
            os.stat(place.backing and place.backing + b"/.")  # fails as the call would
        self._paths.enter(call, place.backing if place.differs else None)
        return 0 if place.differs else PROCEED

    def fchdir(self, call: Call, *_: int) -> Answer:
        self._paths.enter(call, None)
        return PROCEED

    # Changing names

    def mkdirat(self, call: Call, folder: int, path: int, mode: int, *_: int) -> Answer:
        self._layer.add_folder(self._paths.find(call, folder, path, follow=False), mode & 0o7777)
        return 0

    def mknodat(self, call: Call, folder: int, path: int, mode: int, *_: int) -> Answer:
        os.mknod(self._layer.add(self._paths.find(call, folder, path, follow=False)), mode & 0xFFFF)
        return 0

    def symlinkat(self, call: Call, target: int, folder: int, path: int, *_: int) -> Answer:
        os.symlink(call.read_text(target), self._layer.add(self._paths.find(call, folder, path, follow=False)))
        return 0

    def linkat(self, call: Call, folder: int, path: int, new_folder: int, new_path: int, flags: int, *_: int) -> Answer:
        old = self._paths.find(call, folder, path, follow=bool(flags & AT_SYMLINK_FOLLOW))
        if is_kernels(old.backing):
            return PROCEED
        self._layer.link(old, self._paths.find(call, new_folder, new_path, follow=False))
        return 0

    def unlinkat(self, call: Call, folder: int, path: int, flags: int, *_: int) -> Answer:
        self._layer.remove(self._paths.find(call, folder, path, follow=False), is_folder=bool(flags & AT_REMOVEDIR))
        return 0

    def renameat2(self, call: Call, folder: int, path: int, into: int, new_path: int, flags: int, *_: int) -> Answer:
        if as_int(flags) & ~RENAME_NOREPLACE:
            raise libc.error(errno.EINVAL)
        old = self._paths.find(call, folder, path, follow=False)
        new = self._paths.find(call, into, new_path, follow=False)
        self._layer.rename(old, new, may_replace=not as_int(flags))
        return 0

    # Changing modes and times. On a real folder or a large real file, these succeed and do nothing.

    def fchmod(self, call: Call, descriptor: int, *_: int) -> Answer:
        return PROCEED if self._layer.is_own(self._paths.opened(call, descriptor)) else 0

    def fchmodat(self, call: Call, folder: int, path: int, mode: int, *_: int) -> Answer:
        if backing := self._own_or_small(call, self._paths.find(call, folder, path)):
            os.chmod(backing, mode & 0o7777)
        return 0

    def utimensat(self, call: Call, folder: int, path: int, times: int, flags: int, *_: int) -> Answer:
        if not path:
            return self.fchmod(call, folder)
        place = self._paths.find(call, folder, path, follow=not flags & AT_SYMLINK_NOFOLLOW)
        if backing := self._own_or_small(call, place):
            libc.call("utimensat", AT_FDCWD, backing, call.read(times, 32) if times else None, AT_SYMLINK_NOFOLLOW)
        return 0

    def _own_or_small(self, call: Call, place: Place) -> bytes | None:
        """The backing whose mode or time to change, or None where the call is to do nothing."""
        if is_kernels(place.backing):  # the C library changes a mode through /proc/self/fd
            backing = os.path.realpath(place.backing.replace(b"/proc/self/", b"/proc/%d/" % call.thread))
            return backing if self._layer.is_own(backing) else None
        status = os.lstat(place.backing)
        if self._layer.is_own(place.backing) or (stat.S_ISREG(status.st_mode) and status.st_size <= _SMALL):
            return self._layer.own_copy(place)
        return None

    # What only the kernel can do, and so can't be done in the layer

    def execve(self, call: Call, path: int, *_: int) -> Answer:
        name = call.read_text(path)
        place = self._paths.resolve(call, AT_FDCWD, name)
        if place.differs:
            os.lstat(place.backing)
            if not programs.starts_alike(place.backing, os.path.join(b"/proc/%d/cwd" % call.thread, name)):
                if programs.is_script_for(call.thread, place.backing):
                    raise libc.error(errno.ENOEXEC)
                self._refuse("start the new or changed program", place, "make it ready before `gradsan fix`")
                raise libc.error(errno.EACCES)
        return PROCEED

    def bind(self, call: Call, _socket: int, address: int, size: int, *_: int) -> Answer:
        if 2 < as_int(size) < 256 and struct.unpack("H", call.read(address, 2)) == (socket.AF_UNIX,):
            path = call.read(address + 2, as_int(size) - 2).partition(b"\0")[0]
            if path and not self._layer.is_plain((place := self._paths.resolve(call, AT_FDCWD, path)).backing):
                self._refuse("make the socket", place, "put it in $TMPDIR")
                raise libc.error(errno.EACCES)
        return PROCEED


def _fill(call: Call, result: int, size: int, name: str, *arguments: int | bytes) -> int:
    """Makes a system call whose last argument is a buffer, and gives the caller what it holds."""
    buffer = ctypes.create_string_buffer(size)
    libc.call("syscall", NUMBERS[name], *arguments, buffer)
    call.write(result, buffer.raw)
    return 0
