"""Edited files, held in memory. Lines that no edit touches keep their bytes."""

import io
import linecache
import os
import shutil
import tempfile
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher, diff_bytes, unified_diff
from functools import cached_property
from pathlib import Path
from typing import Self

from gradsan.edits.editing import Inapplicable
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Edit
from gradsan.source import notebooks
from gradsan.source.files import remember
from gradsan.source.notebook_json import with_sources


@dataclass(frozen=True)
class _File:
    original: bytes
    content: bytes
    came_from: tuple[int, ...]  # for each line, its number in the original
    encoding: str

    @classmethod
    def of(cls, content: bytes, encoding: str = "") -> Self:
        lines = content.splitlines(keepends=True)
        encoding = encoding or tokenize.detect_encoding(iter(lines).__next__)[0]
        return cls(content, content, tuple(range(1, len(lines) + 1)), encoding)

    def unedited(self) -> Self:
        return self.of(self.original, self.encoding)

    @property
    def text_lines(self) -> list[str]:
        return io.TextIOWrapper(io.BytesIO(self.content), self.encoding).readlines()

    def edited(self, edit: Edit) -> Self:
        first, stop = edit.line - 1, edit.line - 1 + len(edit.old)
        if [line.rstrip("\n") for line in self.text_lines[first:stop]] != list(edit.old):
            raise GradsanError(f"{edit.file} changed while the program ran; nothing was written")
        encoding = self.encoding.removesuffix("-sig")
        mark = "".encode(self.encoding)  # the byte order mark, if there is one
        lines = self.content.removeprefix(mark).splitlines(keepends=True)
        usual = next(filter(None, map(_ending, [*lines[first:stop], *lines])), b"\n")
        is_open = not _ending(lines[-1])
        lines[-1] += usual * is_open
        new = [line.encode(encoding) + usual for line in edit.new]
        came_from = [self.came_from[first]] * len(new)
        for tag, old_start, old_stop, start, end in SequenceMatcher(None, edit.old, edit.new).get_opcodes():
            for offset in range(min(old_stop - old_start, end - start)):
                came_from[start + offset] = self.came_from[first + old_start + offset]
                if tag == "equal":
                    new[start + offset] = lines[first + old_start + offset]
        lines[first:stop] = new
        lines[-1] = lines[-1].rstrip(b"\r\n") if is_open else lines[-1]
        origins = (*self.came_from[:first], *came_from, *self.came_from[stop:])
        return replace(self, content=mark + b"".join(lines), came_from=origins)


@dataclass(frozen=True)
class _Notebook:
    """Edits go to the notebook's script, and from there to the cells that they change."""

    original: bytes
    script: _File

    @cached_property
    def content(self) -> bytes:
        before, after = (notebooks.cell_sources(script.text_lines) for script in (self.script.unedited(), self.script))
        return with_sources(self.original, {cell: lines for cell, lines in after.items() if lines != before[cell]})

    @property
    def came_from(self) -> tuple[int, ...]:
        return self.script.came_from

    @property
    def text_lines(self) -> list[str]:
        return self.script.text_lines

    def unedited(self) -> Self:
        return replace(self, script=self.script.unedited())

    def edited(self, edit: Edit) -> Self:
        if not notebooks.can_take(edit):
            raise Inapplicable
        return replace(self, script=self.script.edited(edit))


def _read(path: str, name: str) -> _File | _Notebook:
    content = Path(path).read_bytes()
    if not notebooks.is_notebook(name):
        return _File.of(content)
    return _Notebook(content, _File.of("".join(notebooks.parse(content, name).lines).encode(), "utf-8"))


def _ending(line: bytes) -> bytes:
    return line[len(line.rstrip(b"\r\n")) :]


@dataclass(frozen=True)
class Patch:
    files: Mapping[str, _File | _Notebook] = field(default_factory=dict)  # by real path
    spellings: frozenset[str] = frozenset()  # the names that findings use for them

    def edited(self, edits: Iterable[Edit]) -> "Patch":
        """With further edits, whose lines are numbered as in this patch."""
        files, spellings = dict(self.files), set(self.spellings)
        lowest: dict[str, int] = {}
        for edit in sorted(dict.fromkeys(edits), key=lambda edit: -edit.line):
            path = os.path.realpath(edit.file)
            if edit.line + len(edit.old) > lowest.get(path, edit.line + len(edit.old)) or not os.path.isfile(path):
                raise Inapplicable
            lowest[path] = edit.line
            files[path] = (files.get(path) or _read(path, edit.file)).edited(edit)
            spellings.add(edit.file)
        return Patch(files, frozenset(spellings))

    @property
    def contents(self) -> dict[str, bytes]:
        return {path: file.content for path, file in sorted(self.files.items())}

    def original_line(self, file: str, line: int) -> int:
        edited = self.files.get(os.path.realpath(file))
        return edited.came_from[line - 1] if edited and 0 < line <= len(edited.came_from) else line

    def show_to_linecache(self) -> None:
        """Makes this the source that rules and reports read."""
        linecache.clearcache()
        for name in self.spellings:
            remember(name, self.files[os.path.realpath(name)].text_lines)

    def only(self, paths: Iterable[str]) -> "Patch":
        files = {path: self.files[path] for path in paths}
        return Patch(files, frozenset(name for name in self.spellings if os.path.realpath(name) in files))

    def unedited(self) -> "Patch":
        return Patch({path: file.unedited() for path, file in self.files.items()}, self.spellings)

    def diff(self, root: str) -> bytes:
        """A unified diff, with paths from `root`."""
        return b"".join(line for path, file in sorted(self.files.items()) for line in _diff(path, file, root))

    def write(self) -> None:
        """Replaces each file in one step. Writes none if any has changed, or can't be written."""
        ready: dict[str, str] = {}
        try:
            for path, file in self.files.items():
                if not os.access(path, os.W_OK):
                    raise GradsanError(f"{path} is read-only; nothing was written")
                descriptor, ready[path] = tempfile.mkstemp(prefix=".gradsan-", dir=os.path.dirname(path))
                with open(descriptor, "wb") as temporary:
                    temporary.write(file.content)
                    temporary.flush()
                    os.fsync(descriptor)
                with suppress(PermissionError):
                    if hasattr(os, "chown"):
                        os.chown(ready[path], os.stat(path).st_uid, os.stat(path).st_gid)
                shutil.copymode(path, ready[path])
                _date_after(path, ready[path])
            for path, file in self.files.items():
                if Path(path).read_bytes() != file.original:
                    raise GradsanError(f"{path} changed while the patch was being checked; nothing was written")
            for path, temporary_path in ready.items():
                os.replace(temporary_path, path)
        except OSError as error:
            raise GradsanError(f"cannot write {path}: {error.strerror}") from None
        finally:
            for temporary_path in ready.values():
                Path(temporary_path).unlink(missing_ok=True)


def _date_after(old: str, new: str) -> None:
    """Python would take its bytecode for current after an edit of the same size in the same second."""
    if int(os.path.getmtime(new)) <= (second := int(os.path.getmtime(old))):
        os.utime(new, (second + 1, second + 1))


def _diff(path: str, file: _File | _Notebook, root: str) -> Iterator[bytes]:
    name = os.fsencode(Path(os.path.relpath(path, root)).as_posix()) + b"\t" * (" " in path)
    old, new = (io.BytesIO(content).readlines() for content in (file.original, file.content))
    for line in diff_bytes(unified_diff, old, new, b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
