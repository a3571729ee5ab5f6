"""A copy of the project for a trial to run in, where the system can't lay changes over the real files."""

import ctypes
import os
import shutil
import sys
from collections import deque
from pathlib import Path

_LARGE_FILE = 16 << 20  # bytes
_LARGE_FOLDER = 2_000  # entries
_ALL_BYTES, _ALL_FILES = 256 << 20, 5_000


class ProjectCopy:
    """Has copies of the small files, and links to large files, large folders and the project's neighbours."""

    def __init__(self, root: Path, destination: Path) -> None:
        self._root = root
        self.real_parent, self.parent = root.parent, destination
        self._copy = destination / root.name

    def path_in_copy(self, text: str) -> str:
        """The text, with the project's path replaced where it names the project or something in it."""
        root, copy = os.path.join(self._root, ""), os.path.join(self._copy, "")
        return str(self._copy) if text == str(self._root) else text.replace(root, copy) if self._root.name else text

    def make(self, patched: dict[str, bytes], scratch: Path) -> None:
        """Makes the copy level by level, so that what is only linked once the limits are reached lies deepest."""
        self._copy.mkdir(parents=True)
        if self._root.name and os.name != "nt" and os.access(self.real_parent, os.R_OK):
            for neighbour in set(self.real_parent.iterdir()) - {self._root}:
                (self.parent / neighbour.name).symlink_to(neighbour)
        needed = {parent for path in (*patched, os.path.join(os.getcwd(), "_")) for parent in Path(path).parents}
        folders, size, files = deque([self._root]), 0, 0
        while folders:
            for source in folders.popleft().iterdir():
                copy = self._copy / source.relative_to(self._root)
                has_room = size < _ALL_BYTES and files < _ALL_FILES
                if source.is_symlink():
                    copy.symlink_to(self.path_in_copy(os.readlink(source)), source.is_dir())
                elif str(source) in patched:
                    copy.write_bytes(patched[str(source)])
                    shutil.copymode(source, copy)
                elif source in needed or (has_room and source != scratch and _is_worth_entering(source)):
                    copy.mkdir()
                    folders.append(source)
                elif (has_room or source.suffix == ".py") and _is_small_file(source):
                    shutil.copy2(source, copy)
                    size, files = size + copy.stat().st_size, files + 1
                elif not _clone(source, copy):
                    copy.symlink_to(source, source.is_dir())


def _is_worth_entering(path: Path) -> bool:
    if not path.is_dir() or path.name == ".git" or os.path.ismount(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    names = os.listdir(path)
    return len(names) <= _LARGE_FOLDER and {"pyvenv.cfg", "conda-meta"}.isdisjoint(names)


def _is_small_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= _LARGE_FILE and os.access(path, os.R_OK)


def _clone(source: Path, copy: Path) -> bool:
    """On macOS, makes a copy that shares the file's blocks, where the file system can."""
    can_clone = sys.platform == "darwin" and source.is_file()
    return can_clone and not ctypes.CDLL(None).clonefile(bytes(source), bytes(copy), 0)
