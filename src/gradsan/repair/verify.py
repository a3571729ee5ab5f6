"""The verdict on a patched run, against the run before the patch."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from gradsan.model import catalogue
from gradsan.model.findings import Finding
from gradsan.model.words import counted
from gradsan.repair import records
from gradsan.repair.trial import Run


@dataclass(frozen=True)
class Verdict:
    label: Literal["matches", "differs", "not-compared", "refused"]
    evidence: str
    only_in_backward: bool = False


def is_refused(finding: Finding) -> bool:
    """Whether the fault is a write that PyTorch refuses to make."""
    return catalogue.entry(finding.code).group == "refused"


def identity(run: Run, finding: Finding) -> Hashable:
    """Equal for one fault in two versions of the source."""
    sites = [*filter(None, [finding.primary]), *finding.origins[:1]]
    return tuple((s.innermost.file, run.patch.original_line(s.innermost.file, s.innermost.line)) for s in sites)


def stops_at(run: Run, finding: Finding) -> bool:
    """Whether the run failed without finishing a backward call that lies past the fault."""
    if not run.error or _backwards(run) > finding.backward:
        return False
    finished = max((record.backward for own in run.records.values() for record in own), default=0)
    return is_refused(finding) or finished < max(finding.backward, 1)


def _backwards(run: Run) -> int:
    return run.outcome.backwards // max(run.outcome.processes, 1)


def judge(reference: Run, trial: Run, targets: Sequence[Finding], *, reorders: bool = False) -> Verdict:
    """Compares a patched run with its reference.

    `targets` are the reference's findings that the patch is meant to remove. The others go on from copies.
    """
    if objection := _objection(reference, trial, targets, reorders):
        return Verdict("refused", objection)
    if any(map(is_refused, targets)):
        return _without_reference(trial, targets, "PyTorch refuses the original's write, so it has no numbers")
    if any(stops_at(reference, finding) for finding in targets):
        return _without_reference(trial, targets, "the original stops at the fault, with no right values to go on from")
    comparison = records.compare(reference.records, trial.records, reorders=reorders)
    if comparison.difference:
        return Verdict("differs", comparison.difference, comparison.only_in_backward)
    if comparison.agreement:
        return Verdict("matches", comparison.agreement)
    return _without_reference(trial, targets, reference.obstacle or comparison.why_void)


def _objection(reference: Run, trial: Run, targets: Sequence[Finding], reorders: bool) -> str:
    """Why the patch is refused whatever its numbers, or an empty string."""
    fixed = {identity(reference, finding) for finding in targets}
    allowed = Counter(identity(reference, f) for f in reference.findings if all(f is not t for t in targets))
    unexpected = Counter(identity(trial, finding) for finding in trial.findings) - allowed
    if fixed & unexpected.keys():
        return "the fault remains"
    # A run that failed can't have seen the faults that lie beyond its failure.
    may_uncover = bool(reference.error) and not reorders and _backwards(trial) >= _backwards(reference)
    if unexpected and not may_uncover:
        return "another fault takes its place"
    was_fatal = any(stops_at(reference, finding) for finding in targets)
    failed_as_before = reference.error == trial.error and not was_fatal
    failed_at_a_fault = bool(reference.error) and any(stops_at(trial, finding) for finding in trial.findings)
    if trial.error and not (failed_as_before or failed_at_a_fault):
        return f"the program fails: {trial.error}"
    if not (trial.outcome.backwards or trial.findings):
        return "the program runs no backward"
    if not (trial.was_stopped or trial.error or reorders or was_fatal) and _backwards(trial) < _backwards(reference):
        return "the program ends sooner"
    starved = records.starved_optimizers(trial.records) - records.starved_optimizers(reference.records)
    if starved and not any(map(is_refused, targets)):
        return "an optimizer no longer gets any gradient"
    return ""


def _without_reference(trial: Run, targets: Sequence[Finding], why: str) -> Verdict:
    """The verdict where there are no numbers to compare with, for the reason `why`."""
    recorded = next(iter(trial.records.values()), [])
    moved, weights = records.weights_that_moved(recorded)
    has_steps = any(record.kind == records.Kind.STEP_WEIGHT for record in recorded)
    # A write that is refused after a backward is most likely the update itself.
    if weights and not moved and any(is_refused(finding) and (has_steps or finding.backward) for finding in targets):
        return Verdict("refused", "the program runs, but no weight is ever updated")
    ran = f"Patched, it ran {counted(trial.outcome.backwards, 'backward call')} without this fault"
    return Verdict("not-compared", f"{why}. {ran}" + (f" and updated {moved} of {weights} weights" if weights else ""))


def lost_gradient(reference: Run, trial: Run, *, may_cut: bool) -> str:
    """Why a parameter may be cut off from its gradient. With `may_cut`, the trial must show that none is."""
    if lost := records.cut_off(reference.records, trial.records):
        return f"{lost[0]} no longer gets a gradient"
    held, reached = records.held_by_optimizers(trial.records), records.with_gradient(trial.records)
    if may_cut and (missed := sorted(held - reached)):
        return f"{missed[0]} gets no gradient, and this may be what cuts it off"
    if may_cut and not held:
        return "the tensors that the written value is computed from get no gradient through it"
    return ""
