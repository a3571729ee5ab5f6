"""What a calling process means by a path or a descriptor, and where it has got to in a listing."""

import errno
import os
import resource
import struct
from collections import deque

from gradsan.repair.isolation import libc
from gradsan.repair.isolation.layer import FOLDER, Layer, Place
from gradsan.repair.isolation.seccomp import Call
from gradsan.repair.isolation.syscalls import AT_FDCWD

_RLIMIT_LOCKS = 10
_ENTRY = struct.Struct("=QqHB")


def as_int(argument: int) -> int:
    """An argument of type `int`, whose upper half is arbitrary."""
    return (argument + 2**31) % 2**32 - 2**31


class Paths:
    """Resolves a caller's paths in the layer.

    The kernel cannot enter a folder that exists only there. Such a working directory is kept as a number in the
    process's limit on locks, which Linux does not enforce, and which children inherit as they would the directory.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._usual_limits = resource.getrlimit(_RLIMIT_LOCKS)
        self._directories: list[bytes] = []

    def find(self, call: Call, folder: int, address: int, *, follow: bool = True) -> Place:
        return self.resolve(call, folder, call.read_text(address), follow=follow)

    def resolve(self, call: Call, folder: int, path: bytes, *, follow: bool = True) -> Place:
        if path.startswith(b"/"):
            return self._layer.find(b"/", path, follow)
        if not path:
            raise libc.error(errno.ENOENT)
        if as_int(folder) != AT_FDCWD:
            return self._layer.find(self.opened(call, folder), path, follow)
        start, differs = self.directory(call)
        place = self._layer.find(start, path, follow)
        return place._replace(differs=True) if differs else place

    def opened(self, call: Call, descriptor: int) -> bytes:
        """The backing that a descriptor stands for."""
        try:
            return os.readlink(b"/proc/%d/fd/%d" % (call.thread, as_int(descriptor)))
        except FileNotFoundError:
            raise libc.error(errno.EBADF) from None

    def directory(self, call: Call) -> tuple[bytes, bool]:
        """The backing of the working directory, and whether the kernel knows another."""
        if self._directories and 0 <= (number := self._limit(call)) < len(self._directories):
            return self._directories[number], True
        return os.readlink(b"/proc/%d/cwd" % call.thread), False

    def enter(self, call: Call, folder: bytes | None) -> None:
        """Sets the working directory, or with None leaves it to the kernel."""
        if folder is None:
            if self._directories:
                resource.prlimit(call.thread, _RLIMIT_LOCKS, self._usual_limits)
            return
        if folder not in self._directories:
            self._directories.append(folder)
        resource.prlimit(call.thread, _RLIMIT_LOCKS, (self._directories.index(folder), self._usual_limits[1]))

    def _limit(self, call: Call) -> int:
        return resource.prlimit(call.thread, _RLIMIT_LOCKS)[0]


class Listings:
    """Lists the folders that have changes, a buffer at a time."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._begun: dict[tuple[int, int, bytes], deque[bytes]] = {}  # by thread, descriptor and folder

    def next_part(self, thread: int, descriptor: int, folder: bytes, size: int) -> bytes | None:
        """The next entries in the kernel's format, or None where the kernel's own listing is right."""
        key = thread, descriptor, folder
        if key not in self._begun:
            if not self._layer.has_changes(folder) or _position(thread, descriptor):
                return None
            entries = [(b".", 1, FOLDER), (b"..", 1, FOLDER), *self._layer.listing(folder)]
            self._begun[key] = deque(_record(number, *entry) for number, entry in enumerate(entries, 1))
        rest, part = self._begun[key], bytearray()
        if not rest:
            del self._begun[key]
        while rest and len(part) + len(rest[0]) <= size:
            part += rest.popleft()
        return bytes(part)

    def forget_closed(self) -> None:
        """Drops the listings that were left unfinished. Call it before their descriptors can be used again."""
        for thread, descriptor, folder in list(self._begun):
            if os.path.realpath(b"/proc/%d/fd/%d" % (thread, descriptor)) != folder:
                del self._begun[thread, descriptor, folder]


def _position(thread: int, descriptor: int) -> int:
    """The descriptor's offset, which is not 0 if the kernel began the listing before the folder changed."""
    with open(f"/proc/{thread}/fdinfo/{descriptor}", "rb") as file:
        return int(file.readline().split()[1])


def _record(number: int, name: bytes, inode: int, kind: int) -> bytes:
    """An entry as the kernel lists it: a header, then the name with a NUL, padded to a multiple of 8 bytes."""
    size = (_ENTRY.size + len(name) + 8) // 8 * 8
    return (_ENTRY.pack(inode, number, size, kind) + name).ljust(size, b"\0")
