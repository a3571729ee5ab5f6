"""Runs a target with every Python process in it watched."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from gradsan.launch import child, journal
from gradsan.launch.alarm import Alarm
from gradsan.launch.outcome import Outcome
from gradsan.launch.process import is_running, supervise
from gradsan.launch.target import Target
from gradsan.launch.unreached import Unreached
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Report
from gradsan.model.merging import merge
from gradsan.render import render
from gradsan.settings import Settings

_BOOT = Path(__file__).absolute().with_name("boot")
_PATIENCE = 8  # ticks for which news is held back while more keeps coming
_Stream = int | IO[Any] | None


def launch(
    target: Target,
    config: Settings,
    *,
    env: Mapping[str, str] | None = None,
    within: str | None = None,
    stdin: _Stream = None,
    stdout: _Stream = None,
    stderr: _Stream = None,
    on_start: str = "",
    on_watch: str = "",
    on_write: str = "",
    on_news: Callable[[Outcome], None] | None = None,
) -> Outcome:
    """Runs the target to its end. Signals go to it meanwhile, and are listed in the outcome.

    `env` is added to the environment. The processes report through a temporary folder, made `within` the given one.
    The streams are as for `subprocess`: a file or `DEVNULL`, but no pipe.
    `on_start`, `on_watch` and `on_write` name a `module:function` for each watched process to call: before the
    program's code, with the started Watcher, and to make the Watcher's `on_write`.
    `on_news` is called here, with the outcome so far, shortly after a finding appears or grows. It must not raise.
    """
    with ExitStack() as cleanup:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="gradsan-", dir=within, ignore_cleanup_errors=True)
            folder = cleanup.enter_context(temporary)
            alarm = Alarm.create(folder)
        except OSError as error:
            raise GradsanError(f"cannot write a temporary file ({error.strerror}); set TMPDIR") from None
        cleanup.callback(alarm.close)
        environment = {**os.environ, **(env or {})}
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")])),
            child.BOOT: str(_BOOT),
            child.FOLDER: folder,
            child.CONFIG: json.dumps(asdict(config)),
            child.ON_START: on_start,
            child.ON_WATCH: on_watch,
            child.ON_WRITE: on_write,
        }
        journals = _Journals(Path(folder), alarm, on_news)
        returncode, signals = supervise(
            target.command, journals.tick, env=environment, stdin=stdin, stdout=stdout, stderr=stderr
        )
        journals.update()
        return journals.outcome(returncode, signals)


class _Journals:
    """Gathers what the command's processes tell."""

    def __init__(self, folder: Path, alarm: Alarm, on_news: Callable[[Outcome], None] | None) -> None:
        self._folder, self._alarm = folder, alarm
        self._unreached = Unreached()
        self._on_news = on_news
        self._readers: dict[Path, journal.Reader] = {}
        self._busy_ticks = 0
        self._damaged = ""

    def update(self) -> bool:
        """Reads what is new. Returns whether a finding is."""
        for path in sorted(self._folder.glob("*" + journal.SUFFIX)):
            if path not in self._readers:
                self._readers[path] = journal.Reader(path)
        news = False
        for path, reader in self._readers.items():
            try:
                news |= reader.update()
            except (OSError, ValueError):  # the job must outlive a full disk, or a cleaner of temporary files
                self._damaged = f"{path} was removed during the run or is damaged, so findings may be missing"
        return news

    def tick(self) -> None:
        """Passes on news at the next quiet tick, by which a fault has its other sites and ranks."""
        self._unreached.look()
        if not self._on_news:
            return
        busy = self.update()
        self._busy_ticks += busy
        if self._busy_ticks >= (_PATIENCE if busy else 1):
            self._busy_ticks = 0
            self._on_news(self.outcome(None, []))

    def outcome(self, returncode: int | None, signals: list[int]) -> Outcome:
        readers = self._readers.values()
        alarm, rescued = self._alarm.read()
        faults, shown = self._findings(has_failed=bool(returncode))
        return Outcome(
            returncode,
            signals,
            findings=merge([*_parsed(rescued), *faults]),
            backwards=sum(reader.backwards for reader in readers),
            processes=sum(reader.backwards > 0 for reader in readers),
            started=(self._folder / child.STARTED).exists(),
            watched=(self._folder / child.WATCHED).exists(),
            refused=(self._folder / child.REFUSED).exists(),
            debugged=(self._folder / child.DEBUGGED).exists(),
            unwatched=[*self._notes(child.UNWATCHED), *self._unreached.warnings, *self._still_training(returncode)],
            failures=[*self._notes(child.FAILED), *filter(None, [self._damaged, alarm])],
            blind_spots=list(dict.fromkeys(spot for reader in readers for spot in reader.blind_spots)),
            warnings=[_not_counted(finding) for finding in merge(shown)],
            sources={name: lines for reader in readers for name, lines in reader.sources.items()},
        )

    def _findings(self, *, has_failed: bool) -> tuple[list[Finding], list[Finding]]:
        """Those that count, and those whose error the program caught and printed. Other caught errors are dropped."""
        faults, shown = [], []
        for reader in self._readers.values():
            for finding in reader.findings():
                if has_failed or journal.ENDED in reader.fates or not finding.may_have_been_caught:
                    faults.append(finding)
                elif journal.PRINTED in reader.fates:
                    shown.append(finding)
        return faults, shown

    def _still_training(self, returncode: int | None) -> list[str]:
        """A warning for each job that a successful command left in the background."""
        pids = [reader.pid for reader in self._readers.values() if returncode == 0 and is_running(reader.pid)]
        return [f"process {pid} outlives the command, and the rest of its run was not checked" for pid in pids]

    def _notes(self, name: str) -> list[str]:
        file = self._folder / name
        return list(dict.fromkeys(file.read_text("utf-8", "replace").splitlines())) if file.exists() else []


def _not_counted(finding: Finding) -> str:
    return f"the program caught PyTorch's error, so this is not counted: {render(Report([finding]), 'concise').strip()}"


def _parsed(finding: str) -> list[Finding]:
    try:
        return [Finding.from_json(json.loads(finding))]
    except ValueError:  # there is none, or two processes wrote at once; the alarm's reason is reported either way
        return []
