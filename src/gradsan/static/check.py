"""`gradsan check`: the sure faults of many files."""

import ast
import gc
import linecache
import os
import symtable
import time
import tokenize
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding
from gradsan.model.merging import merge
from gradsan.source import files, notebooks
from gradsan.static import entries, paths, project
from gradsan.static.graph import Conflict, Fault, PredictedWrite, Refusal, writes_of
from gradsan.static.project import Source
from gradsan.static.run import Effort
from gradsan.static.tape import Tape

_SECONDS_ALONE = 1.0  # both spent and left; for less, other processes would only parse the same imports again
_MOST_PROCESSES = 32
_FEW_PROGRAMS = 10
_FILES_PER_TASK = 16
_MOST_CACHED_FILES = 300
_LARGEST_FILE = 8 << 20


@dataclass
class CheckResult:
    """What was found in some files, and what of them was left out."""

    files: int = 0
    lines: int = 0
    unread: list[str] = field(default_factory=list)  # why, for each file that could not be checked
    foreign: list[str] = field(default_factory=list)  # the same for notebooks in other languages
    omissions: list[str] = field(default_factory=list)  # what was left out of files that were checked
    in_programs: list[Finding] = field(default_factory=list)
    in_parts: list[tuple[Hashable, Finding]] = field(default_factory=list)  # of a model, each with its write
    harmless: set[Hashable] = field(default_factory=set)  # writes that a program's backward came after, unharmed

    def absorb(self, other: "CheckResult") -> None:
        self.files += other.files
        self.lines += other.lines
        self.omissions += other.omissions
        self.foreign += other.foreign
        self.unread += other.unread
        self.in_programs += other.in_programs
        self.in_parts += other.in_parts
        self.harmless |= other.harmless

    def findings(self) -> list[Finding]:
        """The faults. That of a part read alone stands only if no program was seen to use the part without it."""
        found = [*self.in_programs, *(finding for write, finding in self.in_parts if write not in self.harmless)]
        found = [finding for finding in found if finding.writes]
        # A Sequential whose use was not seen is run where it is built. That is left out once its use is seen.
        found.sort(key=_is_at_its_origin)
        by_origin = {origin.place for f in found if not _is_at_its_origin(f) for origin in f.origins}
        kept = merge(f for f in found if not (_is_at_its_origin(f) and f.origins[0].place in by_origin))
        for finding in sorted(kept, key=lambda finding: len(finding.writes)):  # writes in a row that each harm a save
            if whole := next((other for other in kept if _lines(finding) < _lines(other)), None):
                whole.absorb(finding)
                kept.remove(finding)
        for finding in kept:
            finding.count, finding.confidence = 1, "high"
        return sorted(kept, key=lambda finding: (finding.writes[0].file, finding.writes[0].line))


def _lines(finding: Finding) -> set[tuple[str, int]]:
    return {(site.file, site.line) for site in finding.writes}


def _is_at_its_origin(finding: Finding) -> bool:
    write = finding.writes[0].innermost
    return bool(finding.origins) and "Sequential(" in "".join(files.lines(write.file)[write.line - 1 : write.line])


def check(sources: Sequence[str], roots: Sequence[str], progress: Callable[[int], object] = id) -> CheckResult:
    """Check the files, whose imports are looked for in the roots. `progress` is told how many are done."""
    project.forget()
    total = CheckResult()
    for part in _in_turn_or_side_by_side(partial(_check_files, roots=tuple(roots), effort=_effort(sources)), sources):
        total.absorb(part)
        progress(total.files)
    return total


def _effort(sources: Sequence[str]) -> Effort:
    """Skim if many files train, as a library's examples and tests do: all would go through the same code."""
    training = (file for file in sources if _may_train(file))
    return Effort.SKIM if next(islice(training, _FEW_PROGRAMS, None), None) else Effort.HURRY


def _may_train(file: str) -> bool:
    try:
        with open(file, encoding="latin-1") as stream:
            return entries.may_train(stream.read(_LARGEST_FILE))
    except OSError:  # which is reported when the file's turn comes
        return False


def _in_turn_or_side_by_side(
    work: Callable[[Sequence[str]], CheckResult], sources: Sequence[str]
) -> Iterator[CheckResult]:
    """Start in this process, and hand the rest to all cores once it is clear that this pays."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    started, done = time.process_time(), 0
    while done < len(sources):
        spent = time.process_time() - started
        if cores > 1 and min(spent, spent * (len(sources) - done) / (done + 1)) >= _SECONDS_ALONE:
            break
        yield work(sources[done : done + 1])
        done += 1
    if tasks := [sources[at : at + _FILES_PER_TASK] for at in range(done, len(sources), _FILES_PER_TASK)]:
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        pool = ProcessPoolExecutor(min(cores, len(tasks), _MOST_PROCESSES))
        try:
            yield from pool.map(work, tasks)
        except BrokenExecutor:
            raise GradsanError("a process of the check was killed, perhaps for lack of memory") from None
        finally:
            pool.shutdown(cancel_futures=True)


def _check_files(sources: Sequence[str], roots: Sequence[str], effort: Effort) -> CheckResult:
    made = CheckResult(files=len(sources))
    for file in sources:
        with _one_collection():
            _check_file(file, roots, effort, made)
    if len(linecache.cache) > _MOST_CACHED_FILES:
        linecache.clearcache()
    return made


@contextmanager
def _one_collection() -> Iterator[None]:
    """Collects garbage only at the end. Left to itself, the collector walks the cached syntax trees again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if enabled:
            gc.enable()


def _check_file(file: str, roots: Sequence[str], effort: Effort, made: CheckResult) -> None:
    try:
        source = _read(file, made)
    except (notebooks.Unreadable, SyntaxError, OSError, ValueError, RecursionError, MemoryError) as error:
        left_out = made.foreign if isinstance(error, notebooks.NotPython) else made.unread
        left_out.append(f"{file} was not checked: {_why_unread(error)}")
        return
    try:
        if source:
            _check_entries(source, roots, effort, made)
    except Exception as error:  # one odd file must not cost the report on all the others
        made.unread.append(f"{file} was not checked: gradsan failed on it with {error!r}")


def _why_unread(error: Exception) -> str:
    if isinstance(error, notebooks.Unreadable):
        return error.why
    if isinstance(error, SyntaxError):
        return f"line {error.lineno}: {error.msg}" if error.lineno else str(error.msg)
    return getattr(error, "strerror", None) or str(error) or "it is nested too deeply"


def _read(file: str, made: CheckResult) -> Source | None:
    """The parsed file, if it may have an entry. Raises if it cannot be read or parsed."""
    notebook = files.notebook(file) if notebooks.is_notebook(file) else None
    if (sum(map(len, notebook.lines)) if notebook else os.path.getsize(file)) > _LARGEST_FILE:
        raise ValueError(f"its code is larger than {_LARGEST_FILE >> 20} MiB")
    if notebook:
        text = "".join(notebook.lines)
        made.omissions += (f"{file} was checked without {problem}" for problem in notebook.problems)
    else:
        with tokenize.open(file) as stream:  # which, unlike `files.lines`, says what is wrong with the file
            text = stream.read()
    source = project.load(file) if entries.could_start(file, text) else None
    if not (source or notebook):
        with warnings.catch_warnings(action="ignore"):
            symtable.symtable(text, file, "exec")  # the quickest way to learn whether it parses
    made.lines += text.count("\n") + (text[-1:] not in "\n") - (len(notebook.cells) if notebook else 0)
    return source


def _check_entries(source: Source, roots: Sequence[str], effort: Effort, made: CheckResult) -> None:
    followed: set[ast.AST] = set()  # functions that a long run has been through, with their real arguments
    is_cut = False
    for entry in entries.entries(source, roots, thorough=False):
        if entry.trains and entry.function in followed:
            continue
        for run, found in paths.certain(entry, roots, effort):
            _take(run.tape, found, made)
            is_cut |= run.too_deep or (entry.trains and run.budget < 0)
            if run.hurries:
                followed |= run.entered
    if is_cut:
        made.omissions.append(f"{source.file} was checked in part: a program in it is too long or too deeply nested")


def _take(tape: Tape, found: Sequence[Fault], made: CheckResult) -> None:
    """Add a run's faults to the result, and the writes that it showed to be harmless."""
    trained = max((count for use, count in tape.uses.items() if use), default=0)
    harmful = {write.key for conflict in tape.conflicts for write in conflict.writes}
    harmful |= {refusal.write.key for refusal in tape.refusals}
    once_each = {write.key: write for write in tape.writes[:trained]}
    made.harmless.update(_place_of(write) for key, write in once_each.items() if key not in harmful)
    for fault in _distinct(found):
        from gradsan.static import to_events

        writes = writes_of(fault)
        finding = to_events.of_refusal(fault) if isinstance(fault, Refusal) else to_events.of_conflict(fault, writes)
        if trained:
            made.in_programs.append(finding)
        else:
            made.in_parts.append((_place_of(writes[0]), finding))


def _distinct(found: Sequence[Fault]) -> Iterator[Fault]:
    """One fault for each write and saving line, earliest save first."""
    seen: set[tuple[Hashable, ast.AST | None]] = set()
    for fault in sorted(found, key=lambda fault: fault.save.order if isinstance(fault, Conflict) else 0):
        key = writes_of(fault)[0].key, fault.save.at.node if isinstance(fault, Conflict) else None
        if key not in seen:
            seen.add(key)
            yield fault


def _place_of(write: PredictedWrite) -> Hashable:
    """A key for the write that is the same in every process."""
    places = (write.at, *([write.layer.built_at] if write.layer else []))
    return tuple((os.path.abspath(at.file), at.node.lineno, at.node.col_offset) for at in places)
