"""A trial's changes to the file system, laid over the real files, which are only ever read.

Each file or folder that the program sees is backed by one on disk: a real one, or one in the scratch folder. A folder
is known by its backing, and has a table of the names in it that lead elsewhere than on disk. So removing or renaming
costs one entry whatever the size, and a file is copied only when it is opened to change a part of it.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from gradsan.repair.isolation.copying import sparse_copy
from gradsan.repair.isolation.libc import error

_GONE = b""  # the backing of a removed name. Any call on it fails as on a missing file.
_LINKS = 40  # in one path, as in the kernel
_KERNEL = (b"/proc/", b"/sys/", b"/dev/")
_SHARED_MEMORY = b"/dev/shm/"
FOLDER, _FILE, _LINK, _UNKNOWN = 4, 8, 10, 0  # the types in a listing


class Place(NamedTuple):
    """Where a path leads."""

    folder: bytes  # the backing of the folder that holds it
    name: bytes
    backing: bytes  # which may not exist
    differs: bool  # the kernel would take the path elsewhere


def is_kernels(backing: bytes) -> bool:
    """Whether this is a device or an interface of the kernel. The layer leaves those alone."""
    return backing.startswith(_KERNEL) and not backing.startswith(_SHARED_MEMORY)


class Layer:
    def __init__(self, scratch: bytes, store: bytes, memory_store: bytes) -> None:
        """New files go to `store` in `scratch`, and to `memory_store` if they are shared memory."""
        self._scratch, self._store, self._memory_store = scratch + b"/", store + b"/", memory_store + b"/"
        self._names: dict[bytes, dict[bytes, bytes]] = {}  # by folder, the backings of its changed names
        self._homes: dict[bytes, tuple[bytes, bytes]] = {}  # of each new or moved folder, its folder and name
        self._found_folders: dict[tuple[bytes, bytes], tuple[bytes, bool]] = {}
        self._twins: dict[bytes, tuple[bytes, bytes]] = {}  # folders that have the same entries
        self._numbers = count()
        self.changed_at: dict[bytes, int] = {}  # by folder, in nanoseconds

    def is_own(self, backing: bytes) -> bool:
        """Whether the trial may change this on disk."""
        return backing.startswith((self._scratch, self._memory_store))

    def is_plain(self, backing: bytes) -> bool:
        """Whether this is in a part of the scratch folder that the program uses under its own name, as its TMPDIR."""
        return backing.startswith(self._scratch) and not backing.startswith(self._store)

    def has_changes(self, folder: bytes) -> bool:
        return bool(self._names.get(folder))

    def find(self, start: bytes, path: bytes, follow: bool = True, links: int = 0) -> Place:
        """Resolves a path from the folder `start`. With `follow`, also a link at its end."""
        if links > _LINKS:
            raise error(errno.ELOOP)
        stripped = path.rstrip(b"/")
        head, slash, name = stripped.rpartition(b"/")
        if not name:
            return Place(b"/", b"", b"/", False)
        folder, differs = self._find_folder(start, head + slash, links) if slash else (start, False)
        if name in (b".", b".."):
            backing = folder if name == b"." else self._home(folder)[0]
            return Place(*self._home(backing), backing, differs or folder in self._homes)
        changed = self._names[folder].get(name) if folder in self._names else None
        backing = _join(folder, name) if changed is None else changed
        differs |= changed is not None
        if (follow or stripped != path) and not is_kernels(backing):  # /proc/self would be this process
            mode = _mode(backing)
            if stat.S_ISLNK(mode):
                target = self.find(folder, os.readlink(backing) + path[len(stripped) :], True, links + 1)
                return target._replace(differs=differs or target.differs)
            if mode and stripped != path and not stat.S_ISDIR(mode):
                raise error(errno.ENOTDIR)
        return Place(folder, name, backing, differs)

    def _find_folder(self, start: bytes, path: bytes, links: int) -> tuple[bytes, bool]:
        if not (found := self._found_folders.get((start, path))):
            place = self.find(start, path, True, links)
            if not is_kernels(place.backing):
                os.lstat(place.backing)
            found = self._found_folders[start, path] = place.backing, place.differs
        return found

    def _home(self, folder: bytes) -> tuple[bytes, bytes]:
        return self._homes.get(folder) or os.path.split(folder)

    def path_of(self, folder: bytes, *names: bytes) -> bytes:
        """The path by which the program knows a folder, or a name in it."""
        while folder != b"/":
            folder, name = self._home(folder)
            names = name, *names
        return b"/" + b"/".join(names)

    def listing(self, folder: bytes) -> Iterator[tuple[bytes, int, int]]:
        """The name, inode and type of each entry."""
        changed = dict(self._names.get(folder, {}))
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name not in changed:
                    is_link = entry.is_symlink()
                    kind = _LINK if is_link else _FILE if entry.is_file() else FOLDER if entry.is_dir() else _UNKNOWN
                    yield entry.name, entry.inode(), kind
        for name, backing in changed.items():
            if mode := _mode(backing):
                yield name, os.lstat(backing).st_ino, mode >> 12

    def show(self, folder: bytes, name: bytes, backing: bytes) -> None:
        """Makes a name in a folder lead to a backing."""
        for each in self._twins.get(folder, (folder,)):
            names = self._names.setdefault(each, {})
            names[name] = backing
            if backing == _join(each, name) or (backing == _GONE and not _mode(_join(each, name))):
                del names[name]

    def pair(self, real: bytes, own: bytes) -> None:
        """Gives an empty folder the entries of a real one, but for the scratch folder, and keeps the two alike."""
        for name in os.listdir(real) if os.access(real, os.R_OK) else ():
            if not self._scratch.startswith(_join(real, name) + b"/"):
                self.show(own, name, _join(real, name))
        self._twins = dict.fromkeys((real, own), (real, own))

    def add(self, place: Place) -> bytes:
        """The backing at which to create a new entry."""
        if _mode(place.backing):
            raise error(errno.EEXIST)
        self._touch(place)
        backing = self._new_backing(place)
        self.show(place.folder, place.name, backing)
        return backing

    def add_folder(self, place: Place, mode: int) -> None:
        backing = self.add(place)
        os.mkdir(backing, mode)
        self._settle(backing, place)

    def own_copy(self, place: Place, *, empty: bool = False) -> bytes:
        """The backing through which a regular file may be changed. A real one is copied, or replaced if `empty`."""
        if self.is_own(place.backing):
            return place.backing
        status = os.lstat(place.backing)
        copy = self._unused_backing(place)
        os.close(os.open(copy, os.O_CREAT, 0o600))
        if not empty:
            sparse_copy(place.backing, copy)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        # The copy has another owner, who must be able to do what the program could.
        os.chmod(copy, stat.S_IMODE(status.st_mode) | stat.S_IWUSR * os.access(place.backing, os.W_OK))
        self.show(place.folder, place.name, copy)
        return copy

    def remove(self, place: Place, *, is_folder: bool) -> None:
        mode = self._require_removable(place, is_folder)
        if self.is_plain(place.backing) and is_folder:
            os.rmdir(place.backing)
        elif self.is_own(place.backing) and not is_folder:
            os.unlink(place.backing)
        self.show(place.folder, place.name, _GONE)
        if not stat.S_ISREG(mode):
            self._found_folders.clear()

    def rename(self, old: Place, new: Place, *, may_replace: bool) -> None:
        mode = os.lstat(old.backing).st_mode
        replaces = bool(_mode(new.backing))
        if replaces and not may_replace:
            raise error(errno.EEXIST)
        if (old.folder, old.name) == (new.folder, new.name):
            return
        source, target = (self.path_of(place.folder, place.name, b"") for place in (old, new))
        if target.startswith(source) or source.startswith(target):
            raise error(errno.EINVAL if target.startswith(source) else errno.ENOTEMPTY)
        self._touch(old)
        self._touch(new)
        backing = old.backing
        if self.is_plain(backing):
            if replaces:
                self._require_removable(new, stat.S_ISDIR(mode))
            backing = self._new_backing(new)
            os.rename(old.backing, backing)
            if stat.S_ISDIR(mode):
                self._follow_move(old.backing, backing)
        elif replaces:
            self.remove(new, is_folder=stat.S_ISDIR(mode))
        self.show(old.folder, old.name, _GONE)
        self.show(new.folder, new.name, backing)
        if stat.S_ISDIR(mode):
            self._settle(backing, new)
        self._found_folders.clear()

    def link(self, old: Place, new: Place) -> None:
        if stat.S_ISDIR(os.lstat(old.backing).st_mode):
            raise error(errno.EPERM)
        backing = self.add(new)
        if self.is_own(old.backing):
            os.link(old.backing, backing, follow_symlinks=False)
        else:
            self.show(new.folder, new.name, old.backing)

    def _require_removable(self, place: Place, is_folder: bool) -> int:
        mode = os.lstat(place.backing).st_mode
        if stat.S_ISDIR(mode) != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and any(self.listing(place.backing)):
            raise error(errno.ENOTEMPTY)
        self._touch(place)
        return mode

    def _touch(self, place: Place) -> None:
        """Notes a change of the place's folder, unless the program could not have made it on disk either."""
        if is_kernels(_join(place.folder, place.name)) or not os.access(place.folder, os.W_OK):
            raise error(errno.EACCES)
        self.changed_at[place.folder] = time.time_ns()

    def _follow_move(self, old: bytes, new: bytes) -> None:
        """Keeps the changes below a folder that has moved on disk."""

        def moved(folder: bytes) -> bytes:
            return new + folder[len(old) :] if (folder + b"/").startswith(old + b"/") else folder

        self._names = {moved(folder): names for folder, names in self._names.items() if names}
        self._homes = {folder: (moved(home), name) for folder, (home, name) in self._homes.items()}

    def _settle(self, folder: bytes, place: Place) -> None:
        self._homes[folder] = place.folder, place.name
        if folder == _join(place.folder, place.name):
            del self._homes[folder]

    def _new_backing(self, place: Place) -> bytes:
        return _join(place.folder, place.name) if self.is_plain(place.folder) else self._unused_backing(place)

    def _unused_backing(self, place: Place) -> bytes:
        is_memory = _join(place.folder, b"").startswith((_SHARED_MEMORY, self._memory_store))
        return (self._memory_store if is_memory else self._store) + b"%d" % next(self._numbers)


def _join(folder: bytes, name: bytes) -> bytes:
    return folder + name if folder == b"/" else folder + b"/" + name


def _mode(backing: bytes) -> int:
    """The type and permissions of the entry itself, or 0 if there is none."""
    try:
        return os.lstat(backing).st_mode
    except FileNotFoundError:
        return 0
