"""The report for a reader: about one screen for each fault."""

import os
import textwrap
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from gradsan.model import catalogue
from gradsan.model.findings import Edit, Finding, Fix, Report, Site, TensorInfo
from gradsan.render import cells, live, paths
from gradsan.render.marks import Mark, chosen, marks, unshown_callers
from gradsan.render.snippets import LEAD_IN, Gutter, clipped, last_line, snippets
from gradsan.render.summary import VERDICTS, choices, closing, repeats
from gradsan.render.text import WIDTH, Line, Style, joined, printable
from gradsan.source.owners import Owner, owner

_SITE_LIMITS = {"origins": 2, "saves": 1, "aliases": 3, "writes": 4, "events": 6, "uses": 1}
_LEFT_OUT = {"origins": "also set up at", "saves": "also saved at", "writes": "also written at", "events": "also at"}
_LISTED_PLACES = 8
_DIFF_LINES = 12

_Printed = dict[tuple[Edit, ...], tuple[Fix, Site]]  # each edit that the report has shown, and for which line


def render(report: Report, *, colour: bool = False) -> str:
    printed: _Printed = {}
    lines = [line for finding in report.findings for line in (*_finding(finding, printed), [])]
    return joined([*lines, *closing(report)], colour=colour)


def plain_text(findings: Iterable[Finding]) -> str:
    return render(cells.by_cell(Report(list(findings)))).rstrip("\n")


def _finding(finding: Finding, printed: _Printed) -> Iterator[Line]:
    shown = list(marks(finding, _SITE_LIMITS))
    edits = [edit for _, fix in choices(finding) for edit in fix.edits]
    ends = [edit.line + max(len(edit.old), len(edit.new)) - 1 for edit in edits]
    gutter = Gutter([*ends, *(last_line(mark.frame) for mark in shown)])
    yield [(f"error[{finding.code}]", Style.ERROR), (f": {finding.message}", Style.STRONG)]
    yield from snippets(shown, gutter)
    for topic, text in _notes(finding, shown):
        yield from _note(topic, text, gutter)
    primary_file = next((mark.frame.file for mark in shown if mark.primary), "")
    for word, fix in choices(finding):
        if fix.edits in printed:
            earlier, site = printed[fix.edits]
            yield from _help(word, f"{fix.title} (the edit shown above for {paths.shown(site.file)}:{site.line})")
            yield from () if fix == earlier else _remarks(fix, gutter)
            continue
        if fix.edits and finding.primary:
            printed[fix.edits] = fix, finding.primary
        yield from _help(word, fix.title + _how_to_apply(fix, finding))
        yield from _edits(fix, primary_file, gutter)
        yield from _remarks(fix, gutter)
    if not finding.fixes:
        yield from _help("help", catalogue.entry(finding.code).advice)


def _notes(finding: Finding, shown: list[Mark]) -> Iterator[tuple[str, str]]:
    if callers := unshown_callers(finding, shown):
        yield "calls", ", ".join(f"{event} under {paths.shown(frame.file)}:{frame.line}" for event, frame in callers)
    for role, topic in _LEFT_OUT.items():
        kept = chosen(finding, role, _SITE_LIMITS[role])
        lines = {(site.innermost.file, site.innermost.line) for site in kept}
        if rest := [s.innermost for s in getattr(finding, role) if (s.innermost.file, s.innermost.line) not in lines]:
            places = list(dict.fromkeys(f"{paths.shown(frame.file)}:{frame.line}" for frame in rest))
            more = f" and {len(places) - _LISTED_PLACES} more" if len(places) > _LISTED_PLACES else ""
            suspects = role == "writes" and finding.confidence != "observed"
            yield "other suspects" if suspects else topic, ", ".join(places[:_LISTED_PLACES]) + more
    if finding.tensor and (tensor := _tensor(finding.tensor)):
        yield "tensor", tensor
    yield from finding.notes.items()
    if seen := repeats(finding):
        yield "seen", seen
    if finding.confidence != "observed" and "confidence" not in finding.notes:
        yield "confidence", finding.confidence


def _tensor(tensor: TensorInfo) -> str:
    layout = tensor.dtype + ("" if tensor.shape is None else str(list(tensor.shape)))
    layout += f" on {tensor.device}" if tensor.device else ""
    name = f"{tensor.kind} `{tensor.name}`" if tensor.name else "" if tensor.kind == "tensor" else f"a {tensor.kind}"
    return ", ".join(filter(None, [name, layout.strip()]))


def _note(topic: str, text: str, gutter: Gutter) -> Iterator[Line]:
    first, *rest = _wrapped(text, gutter.room - len(topic) - 2)
    yield gutter.row("=", (f"{topic}: ", Style.STRONG), (first, Style.PLAIN))
    yield from (gutter.row(" ", (" " * (len(topic) + 2) + part, Style.PLAIN)) for part in rest)


def _help(word: str, text: str) -> Iterator[Line]:
    first, *rest = _wrapped(text, WIDTH - len(f"{word:>4}: "))
    yield [(f"{word:>4}", Style.HELP), (f": {first}", Style.PLAIN)]
    yield from ([(" " * len("help: ") + part, Style.PLAIN)] for part in rest)


def _wrapped(text: str, width: int) -> list[str]:
    """Keeps the text's own line breaks, and paths and commands whole."""
    wrapper = textwrap.TextWrapper(max(width, 40), break_long_words=False, break_on_hyphens=False)
    return [part for line in text.split("\n") for part in wrapper.wrap(printable(line))] or [""]


def _edits(fix: Fix, primary_file: str, gutter: Gutter) -> Iterator[Line]:
    diff: list[Line] = []
    file, shift = primary_file, 0
    for edit in sorted(fix.edits, key=lambda edit: (edit.file != primary_file, edit.file, edit.line)):
        if edit.file != file:
            file, shift = edit.file, 0
            diff.append([(" " * gutter.width + "::: ", Style.FRAME), (paths.shown(file), Style.PLAIN)])
        diff += _diff(edit, shift, gutter)
        shift += len(edit.new) - len(edit.old)
    if len(diff) > _DIFF_LINES + 1:
        diff[_DIFF_LINES:] = [[(f"... and {len(diff) - _DIFF_LINES} more lines", Style.FRAME)]]
    yield from diff


def _remarks(fix: Fix, gutter: Gutter) -> Iterator[Line]:
    if fix.unsafe:
        yield from _note("caution", fix.unsafe, gutter)
    if fix.verdict != "untested" and fix.evidence:
        yield from _note(VERDICTS[fix.verdict], fix.evidence, gutter)


def _how_to_apply(fix: Fix, finding: Finding) -> str:
    if fix.verdict != "untested":
        return "" if fix.evidence else f" ({VERDICTS[fix.verdict]})"
    if live.shell() or not fix.edits or not all(os.path.isfile(cells.split(edit.file)[0]) for edit in fix.edits):
        return ""  # `gradsan fix` can run neither a live session nor pasted code
    if any(owner(edit.file) is not Owner.PROJECT for edit in fix.edits):
        return " (in the package; `gradsan fix` checks this and gives the patch)"
    entry = catalogue.entry(finding.code)
    if finding.observed.get("ends_the_run") or entry.detector != "inplace" or (fix.unsafe and entry.group == "refused"):
        return " (`gradsan fix` tries this; `--pick 2` applies it)"  # the original has no numbers to compare with
    if fix.unsafe:
        return " (`gradsan fix` measures this; `--pick 2` applies it)"
    return " (`gradsan fix` checks and applies this)"


def _diff(edit: Edit, shift: int, gutter: Gutter) -> Iterator[Line]:
    """The lines that change. New lines are numbered as in the edited file, `shift` lines on."""
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(None, edit.old, edit.new).get_opcodes():
        if tag == "equal":
            continue
        old = [printable(text) for text in edit.old[old_start:old_end]]
        new = [printable(text) for text in edit.new[new_start:new_end]]
        same = len(os.path.commonprefix(old + new)) if old and new else 0  # noqa: RUF071 (text, not paths)
        window = same - LEAD_IN if same > gutter.room and max(map(len, old + new)) > 2 * gutter.room else 0
        for sign, style, first, lines in (
            ("-", Style.REMOVED, edit.line + old_start, old),
            ("+", Style.ADDED, edit.line + shift + new_start, new),
        ):
            for number, text in enumerate(lines, first):
                shown = clipped(text, 2 * gutter.room, window)  # code to copy may wrap rather than be cut
                yield [(f"{number:>{gutter.width}} ", Style.FRAME), (f"{sign} {shown}", style)]
