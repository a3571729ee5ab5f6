"""`gradsan explain`: from a stream to a report."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any

from gradsan.detectors import suggest
from gradsan.logs import cells, pasted
from gradsan.logs.checkout import Checkout
from gradsan.logs.errors import LoggedError, errors_in, merged
from gradsan.logs.failed_node import FailedNode, MissingWeight
from gradsan.logs.inquiry import Inquiry
from gradsan.logs.lines import cleaned
from gradsan.logs.overwritten import Overwritten
from gradsan.logs.recomputed import Recomputed
from gradsan.logs.refused import RefusedUse, RefusedWrite
from gradsan.logs.scan import Scan
from gradsan.logs.second_backward import SecondBackward
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Report
from gradsan.model.words import counted
from gradsan.settings import Settings
from gradsan.source.backward_errors import Kind
from gradsan.source.notebooks import is_notebook
from gradsan.source.owners import Owner, owner
from gradsan.static import project

_MOST_FAULTS = 50
_MOST_UNREAD = 5
_BY_KIND: dict[Kind, type[Inquiry[Any]]] = {
    Kind.FREED_GRAPH: SecondBackward,
    Kind.RECOMPUTATION: Recomputed,
    Kind.NO_STORAGE: MissingWeight,
}


def explain(stream: IO[bytes], name: str, source: str | None, config: Settings) -> Report:
    """The report on the errors in a log. Raises `GradsanError` if it holds none."""
    project.forget()
    errors, has_code, warnings = _read_log(stream, name)
    checkout = Checkout(source, (frame for error in errors for frame in error.all_frames)) if source else None
    findings, unread, explained = [], [], []
    for error in errors:
        explained.append(checkout.mapped(error) if checkout else error)
        inquiry = _inquiry_for(error)(explained[-1], name if has_code else "", checkout)
        inquiry.read()
        findings.append(replace(inquiry.finding(), count=error.count, ranks=sorted(error.ranks)))
        unread += inquiry.warnings
    unread = list(dict.fromkeys(unread))
    warnings += unread[:_MOST_UNREAD]
    if further := unread[_MOST_UNREAD:]:
        warnings.append(f"left out {counted(len(further), 'further warning')} of source that was not read")
    if checkout:
        warnings += [f"{file} has changed since the log was written" for file in sorted(checkout.changed)]
        warnings += [] if checkout.files else [f"there is no Python file in {source}"]
    kept = [finding for finding in findings if not config.ignores(finding)]
    if checkout:
        warnings += suggest(finding for finding in kept if finding.confidence == "high" and not finding.fixes)
    return Report(kept, _summary(kept, len(findings) - len(kept), explained), list(dict.fromkeys(warnings)))


def _read_log(stream: IO[bytes], name: str) -> tuple[list[LoggedError], bool, list[str]]:
    """The errors to explain, whether code was pasted with them, and a warning for all that was left out."""
    scan, has_code = Scan(stream), False
    errors: list[LoggedError] = []
    for passage in scan:
        lines = cleaned(passage)
        errors = merged([*errors, *errors_in(lines)])
        has_code = scan.whole and bool(errors) and pasted.register(name, lines)
    if not errors and scan.binary:
        raise GradsanError(f"{name} is a binary file, not a log; unpack it if it is compressed")
    if not errors:
        raise GradsanError(f"{name} holds no in-place error and no known failure of backward")
    warnings = [f"{counted(scan.unread, 'further repeat')} of these messages were not read"] if scan.unread > 0 else []
    if any(error.frames or error.forward for error in errors):
        previews = [error for error in errors if error.cut_short and not (error.frames or error.forward or error.ranks)]
        errors = [error for error in errors if not any(error is preview for preview in previews)]
        warnings += [f"left out {counted(len(previews), 'cut-off quotation')} of another error"] if previews else []
    if len(errors) > _MOST_FAULTS:
        warnings.append(f"only the first {_MOST_FAULTS} of {len(errors):,} different errors are explained")
    return errors[:_MOST_FAULTS], has_code, warnings


def _inquiry_for(error: LoggedError) -> type[Inquiry[Any]]:
    if error.failure:
        return _BY_KIND.get(error.failure.kind, FailedNode)
    if error.message.refusal:
        return RefusedUse if error.message.at_use else RefusedWrite
    return Overwritten


def _summary(findings: Sequence[Finding], ignored: int, errors: Sequence[LoggedError]) -> str:
    found = counted(len(findings), "fault") + " in the log" + (f", and {ignored} ignored" if ignored else "")
    return f"{found}; to settle {'it' if len(findings) == 1 else 'them'}: {_command(errors)}" if findings else found


def _command(errors: Sequence[LoggedError]) -> str:
    frames = [frame for error in errors for frame in error.all_frames]
    own = [frame for frame in frames if owner(frame.file) is Owner.PROJECT and "runpy" not in frame.file]
    if notebook := next((frame.file for frame in own if is_notebook(frame.file)), ""):
        return f"gradsan run {shlex.quote(notebook)}"
    if any(cells.is_cell(frame.file) for frame in own):
        return "run `%load_ext gradsan`, then the same cells"
    script = next((frame.file for frame in own if frame.function == "<module>" and frame.file.endswith(".py")), "")
    script = (script if "\\" in script and " " not in script else shlex.quote(script)) if script else "SCRIPT"
    spawned = any("multiprocessing" in frame.file for frame in frames)
    if not spawned and any(error.ranks for error in errors):
        return f"gradsan run -- torchrun [its options] {script} [its arguments]"
    return f"gradsan run {script} [its arguments]"
