"""The file in which one process tells the launcher what it has seen, complete at whatever moment it is killed.

It starts with counters, which the process maps into memory so that counting a backward costs no system call: the
backward calls, then the repeats of each finding. Lines of JSON follow.
"""

import atexit
import json
import mmap
import os
import tempfile
import threading
from array import array
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsan.launch.alarm import Alarm
from gradsan.model.findings import Finding
from gradsan.source import files

if TYPE_CHECKING:
    from gradsan.watching.watcher import Watcher

SUFFIX = ".journal"
ENDED, PRINTED = "ended", "printed"  # what an error did in a process: it ended it, or its traceback was printed
_COUNTERS = 2048
_HEADER = _COUNTERS * 8


class Writer:
    """Writes one process's journal. A failure to write never stops the program, and sounds the alarm.

    The file is created only when there is something to tell, since data loaders start many processes that have not.
    """

    def __init__(self, folder: str, alarm: Alarm) -> None:
        self._folder, self._alarm = folder, alarm
        self._watcher: Watcher | None = None
        self._for_good = ExitStack()
        self._begin()
        atexit.register(self._update)  # before the watch starts, so as to run after its own exit handlers

    def follow(self, watcher: "Watcher") -> None:
        """Keeps the journal current with the started watcher's counts, blind spots and errors."""
        from gradsan.engine.shared.errors import Errors
        from gradsan.watching.watcher import session

        self._watcher = watcher
        watcher.after_backward.append(self._update)
        errors = session().use(Errors, self._for_good)
        errors.printed.append(partial(self._note_error, PRINTED))
        session().program_failed.append(partial(self._note_error, ENDED))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def add(self, finding: Finding) -> None:
        """Records the finding's latest state, with its source: the files may be edited or gone by the job's end."""
        with self._lock:
            number, _ = self._findings.setdefault(id(finding), (len(self._findings) + 1, finding))
            names = {frame.file for site in finding.sites for frame in (site, site.innermost)} - self._files
            sources = {name: lines for name in names if (lines := files.lines(name))}
            try:
                self._append({"number": number, "finding": finding.to_json(), "sources": sources})
                self._files |= names
            except OSError as error:
                self._sound_alarm(error, json.dumps(finding.to_json()))
        self._update()

    def _note_error(self, fate: str, _: BaseException) -> None:
        """Records what became of an error, since a shell's `| tee` or a parent may hide the exit status."""
        if fate not in self._fates and threading.current_thread() is threading.main_thread():
            self._fates.add(fate)
            self._update()

    def _begin(self) -> None:
        """Starts afresh, as a forked process must: what it inherits is in its parent's file."""
        watcher = self._watcher
        self._lock = threading.RLock()
        self._path = ""
        self._counters: memoryview | None = None
        self._findings: dict[int, tuple[int, Finding]] = {}
        self._files: set[str] = set()
        self._fates: set[str] = set()
        self._told_fates = 0
        self._blind_spots = len(watcher.blind_spots) if watcher else 0
        self._inherited_backwards = watcher.backwards if watcher else 0
        self._inherited_counts = {id(finding): finding.count for finding in watcher.findings} if watcher else {}

    def _sound_alarm(self, error: OSError, finding: str = "") -> None:
        self._alarm.sound(f"cannot write to {self._folder} ({error.strerror}), so findings may be missing", finding)

    def _update(self) -> None:
        try:
            with self._lock:
                if self._watcher is not None:
                    self._write_news(self._watcher)
        except OSError as error:
            self._sound_alarm(error)

    def _write_news(self, watcher: "Watcher") -> None:
        for finding in watcher.findings[: len(self._inherited_counts)]:  # no news to the watcher when it repeats
            if id(finding) not in self._findings and finding.count > self._inherited_counts[id(finding)]:
                self.add(finding)
        backwards = watcher.backwards - self._inherited_backwards
        if backwards or self._findings:
            counters = self._open()
            counters[0] = backwards
            for key, (number, finding) in self._findings.items():
                if number < _COUNTERS:
                    counters[number] = finding.count - self._inherited_counts.get(key, 0)
        if len(watcher.blind_spots) > self._blind_spots:
            self._blind_spots = len(watcher.blind_spots)
            self._append({"blind_spots": list(watcher.blind_spots)})
        if self._findings and len(self._fates) > self._told_fates:
            self._told_fates = len(self._fates)
            self._append({"fates": list(self._fates)})

    def _open(self) -> memoryview:
        if self._counters is None:
            descriptor, self._path = tempfile.mkstemp(SUFFIX, f"{os.getpid():010}-", self._folder)
            with open(descriptor, "r+b") as file:
                file.write(bytes(_HEADER))
                file.flush()
                self._counters = memoryview(mmap.mmap(descriptor, _HEADER)).cast("Q")
        return self._counters

    def _append(self, record: dict[str, Any]) -> None:
        self._open()
        size = os.path.getsize(self._path)
        try:
            with open(self._path, "a", encoding="ascii") as file:  # not kept open: the program may close descriptors
                file.write(json.dumps(record) + "\n")
        except OSError:
            os.truncate(self._path, size)  # half a line would spoil the next
            raise


class Reader:
    """Follows one process's journal."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = _HEADER
        self._counters = array("Q", bytes(_HEADER))
        self._findings: dict[int, dict[str, Any]] = {}
        self.blind_spots: list[str] = []
        self.fates: list[str] = []  # of its errors
        self.sources: dict[str, list[str]] = {}

    def update(self) -> bool:
        """Reads what is new. Returns whether a finding is."""
        with self._path.open("rb") as file:
            self._counters = array("Q", file.read(_HEADER).ljust(_HEADER, b"\0"))
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        records = [json.loads(line) for line in lines]
        for record in records:
            if "finding" in record:
                self._findings[record["number"]] = record["finding"]
                self.sources |= record["sources"]
            else:
                self.blind_spots = record.get("blind_spots", self.blind_spots)
                self.fates = record.get("fates", self.fates)
        return any("finding" in record for record in records)

    @property
    def pid(self) -> int:
        return int(self._path.stem.partition("-")[0])

    @property
    def backwards(self) -> int:
        return self._counters[0]

    def findings(self) -> list[Finding]:
        findings = {number: Finding.from_json(data) for number, data in self._findings.items()}
        for number, finding in findings.items():
            if number < _COUNTERS:
                finding.count = self._counters[number] or finding.count
        return list(findings.values())
