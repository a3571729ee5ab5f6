"""A whole `gradsan fix`: the patch for the user's files, the one for installed packages, and the report on both."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradsan.edits.holders.project import ModuleCalls
from gradsan.edits.patch import Patch
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Report
from gradsan.model.words import counted
from gradsan.render.paths import project_root
from gradsan.repair.search import Policy, Search, Settled
from gradsan.repair.trial import Run, Runner
from gradsan.source.owners import Owner, owner
from gradsan.static.project import python_files

_LABELS = {
    "verified": "verified",
    "may-change-results": "may change later results",
    "changes-training": "changing training",
    "not-compared": "not compared",
}


@dataclass
class Result:
    """What the search for patches came to."""

    first: Run
    last: Run  # of the program with the patch for the user's files
    runs: int
    settled: list[Settled] = field(default_factory=list)
    own: Patch = field(default_factory=Patch)  # for the user's files
    upstream: Patch = field(default_factory=Patch)  # for installed packages, which are never written

    @property
    def unpatched(self) -> list[Finding]:
        return [fault.finding for fault in self.settled if not fault.is_patched]


def _is_own(file: str) -> bool:
    return owner(file) is Owner.PROJECT and owner(os.path.realpath(file)) is Owner.PROJECT


def is_upstream(finding: Finding) -> bool:
    """Whether its patch is for an installed package."""
    return any(not _is_own(edit.file) for fix in finding.fixes[:1] for edit in fix.edits)


def _sources(first: Run) -> list[str]:
    """The files in which to look for other callers: those that the faults pass through, and the rest of the project."""
    frames = (frame for finding in first.findings for site in finding.sites for frame in (*site.stack, *site.callers))
    callers = (file for file, *_ in ModuleCalls.read(first.folder).by_call)
    seen = list(dict.fromkeys([*(frame.file for frame in frames), *callers]))
    folders = {str(project_root()), *(os.path.dirname(file) for file in seen if _is_own(file) and os.path.isfile(file))}
    roots = [folder for folder in folders if not any(folder.startswith(other + os.sep) for other in folders)]
    return [*seen, *python_files(roots)]


def find_fixes(runner: Runner, *, unsafe: bool, pick: Callable[[Finding], int]) -> Result:
    """Runs the program as it is, and searches for a patch for each fault that it meets."""
    first = runner.run(Patch(), "the program as it is, with right gradients from copies")
    if not first.findings:
        if why := first.obstacle or (first.error and f"the program failed before any fault: {first.error}"):
            raise GradsanError(why)
        if why := first.outcome.why_unchecked():
            raise GradsanError(f"nothing was checked: {why}")
        return Result(first, first, runner.runs)
    sources = _sources(first)
    policy = Policy(unsafe, pick, lambda file: owner(file) in (Owner.PROJECT, Owner.LIBRARY), _is_own)
    anywhere = Search(runner, first, sources, policy)
    anywhere.run()
    patch = anywhere.current.patch
    installed = sorted({os.path.realpath(name) for name in patch.spellings if not _is_own(name)})
    if not installed:
        return Result(first, anywhere.current, runner.runs, anywhere.settled, patch)
    # What is written must hold without the upstream patch, so it is searched for and proved on its own.
    local = Search(runner, first, sources, replace(policy, may_edit=_is_own))
    local.run()
    settled = [_with_workaround(fault, local.settled) for fault in anywhere.settled]
    return Result(first, local.current, runner.runs, settled, local.current.patch, patch.only(installed))


def _with_workaround(fault: Settled, local: list[Settled]) -> Settled:
    """The fault with what the search in the user's own files, which settled `local`, made of it."""
    finding = fault.finding
    twin = next((other for other in local if other.finding.key == finding.key), None)
    if not is_upstream(finding):
        return twin or Settled(finding, False, ["its patch was checked only together with the upstream patch"])
    if twin and twin.is_patched:
        finding.fixes = [replace(fix, choice=0) for fix in (finding.fixes[0], twin.finding.fixes[0])]
        finding.notes["workaround"] = f"{twin.finding.fixes[0].title} ({_LABELS[twin.finding.fixes[0].verdict]})"
    else:
        finding.notes["workaround"] = (
            "no edit of your own files was found; `gradsan run --keep-going` trains from copies"
        )
    return Settled(finding, bool(twin and twin.is_patched))


def report(result: Result, *, written: bool) -> Report:
    for fault in result.settled:
        if not fault.has_patch:
            fault.finding.notes["tried"] = "\n".join(fault.tried) or "no rewrite applies to this code"
        elif fault.refused_suggestion:
            fault.finding.notes["refused"] = fault.refused_suggestion
    as_it_is, last = result.first.outcome.report(), result.last
    warnings = [*as_it_is.warnings, *filter(None, dict.fromkeys([result.first.obstacle, last.obstacle]))]
    if last.was_stopped and not (last.obstacle or last.ran_out_of_time):
        warnings.append("a fault that first appears later was not looked for; raise --steps, or use `gradsan run`")
    elif last.error and not result.unpatched:
        warnings.append(f"nothing was checked past the point where the program fails: {last.error}")
    findings = [fault.finding for fault in result.settled]
    summary = _summary(result, written) if findings else as_it_is.summary
    return Report(findings, summary, warnings, incomplete=as_it_is.incomplete or bool(last.obstacle))


def _summary(result: Result, written: bool) -> str:
    fates = Counter(_fate(fault, written) for fault in result.settled)
    parts = ", ".join(f"{number} {fate}" for fate, number in fates.items())
    advice = "; apply with --write or `git apply`" if result.own.files and not written else ""
    last = result.last
    reach = f" of the first {counted(last.outcome.backwards, 'backward call')}" if last.was_stopped else ""
    return f"{counted(len(result.settled), 'fault')} in {counted(result.runs, 'run')}{reach}: {parts}{advice}"


def _fate(fault: Settled, written: bool) -> str:
    if not fault.has_patch:
        return "without a patch"
    label = _LABELS[fault.finding.fixes[0].verdict]
    if is_upstream(fault.finding):
        return f"with an upstream patch ({label})" + (" and a workaround" if fault.is_patched else "")
    if fault.still_fails:
        held_back = "" if fault.is_patched else " (needs --unsafe-fixes)"
        return f"with a patch after which the program still fails{held_back}"
    if fault.is_patched:
        choice = " and with a second choice" if fault.finding.fixes[0].choice else ""
        return f"{'fixed' if written else 'with a patch'} ({label}){choice}"
    return f"with a patch that needs --unsafe-fixes ({label})"
