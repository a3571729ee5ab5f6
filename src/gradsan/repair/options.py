"""The tested patches for one fault: the one that keeps the program's results, and the usual one where that differs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradsan.edits.editing import Candidate, Inapplicable
from gradsan.edits.holders.project import ModuleCalls, Project
from gradsan.model.findings import Finding, Fix
from gradsan.repair import records
from gradsan.repair.trial import Run, Runner
from gradsan.repair.verify import Verdict, is_refused, judge, lost_gradient

_TRIALS = 8  # for each fault
KEEPS_RESULTS, USUAL = 1, 2  # the numbers of the choices


class Attempt(NamedTuple):
    run: Run
    verdict: Verdict


@dataclass(frozen=True)
class Option:
    candidate: Candidate
    run: Run
    fix: Fix  # with lines numbered as in the user's files


@dataclass
class Options:
    safe: Option | None = None  # it changes no result, and is applied by default
    usual: Option | None = None  # it mends the fault, but changes results or is not shown to keep them
    is_usual_better: bool = False  # it ranks first, and its other numbers are probably what the author meant
    refused: dict[Candidate, str] = field(default_factory=dict)


class Tester:
    """Tries candidates on top of one run's patch, with that run as their reference."""

    def __init__(self, runner: Runner, reference: Run, sources: Iterable[str]) -> None:
        self._runner, self._reference = runner, reference
        self._project = Project(sources, ModuleCalls.read(reference.folder))
        self._runs: dict[Hashable, Run] = {}
        self._doubts: dict[Candidate, str] = {}
        self._is_repeatable: bool | None = None

    def doubt(self, candidate: Candidate) -> str:
        """Why it may change a result even if the compared steps match."""
        if candidate not in self._doubts:
            why = candidate.why_numbers_differ if candidate.by_design else ""
            self._doubts[candidate] = why or candidate.why_results_may_change(self._project)
        return self._doubts[candidate]

    def options(
        self, finding: Finding, ranked: Sequence[Candidate], is_shown_only: Callable[[Candidate], bool]
    ) -> Options:
        """Tries a fault's candidates in order, and keeps the best of each kind.

        `is_shown_only` is true of a patch that is never written, and so needs no safer one.
        """
        found, trials = Options(), 0
        for candidate in ranked:
            if trials >= _TRIALS or not self._is_worth_trying(candidate, finding, found):
                continue
            if not (tested := self.attempt(candidate, [finding])):
                continue
            trials += 1
            run, verdict = tested
            if verdict.label == "differs" and not candidate.by_design and not self._repeats():
                why = "the program is not repeatable: two runs of it from the same seeds give different numbers"
                verdict = Verdict("not-compared", why)
            # A private write changes a value in forward. If only gradients differ, the patch cut the graph.
            is_meant = candidate.by_design or (candidate.why_numbers_differ and not verdict.only_in_backward)
            if verdict.label == "refused" or (verdict.label == "differs" and not is_meant):
                found.refused[candidate] = verdict.evidence
                continue
            option = Option(candidate, run, self.fix_of(candidate, run, verdict))
            is_safe = option.fix.verdict == "verified" or (is_refused(finding) and not option.fix.unsafe)
            _add(found, option, is_safe or (verdict.label == "matches" and is_shown_only(candidate)))
            if verdict.label == "not-compared":
                break  # nor could any other be
        return found

    def _is_worth_trying(self, candidate: Candidate, finding: Finding, found: Options) -> bool:
        if found.safe:  # for weights, the usual edit is another way to train, which the user should see
            is_weight = bool(finding.tensor and finding.tensor.kind == "parameter")
            return is_weight and candidate.by_design and not (found.usual or candidate.is_guess)
        if found.usual and not candidate.by_design:
            is_unmatched = found.usual.fix.verdict == "changes-training"
            return not self.doubt(candidate) or (is_unmatched and _is_same_intent(candidate, found.usual.candidate))
        return not found.usual

    def attempt(self, candidate: Candidate, targets: Sequence[Finding]) -> Attempt | None:
        """Runs the program with the candidate, and judges that run. None if its edits do not apply."""
        try:
            patch = self._reference.patch.edited(candidate.edits)
        except Inapplicable:
            return None
        if (key := tuple(patch.contents.items())) not in self._runs:
            self._runs[key] = self._runner.run(patch, candidate.title, self._reference.faults)
        run = self._runs[key]
        return Attempt(run, judge(self._reference, run, targets, reorders=candidate.reorders))

    def _repeats(self) -> bool:
        if self._is_repeatable is None:
            again = self._runner.run(self._reference.patch, "is the program repeatable?", self._reference.faults)
            self._is_repeatable = not records.compare(self._reference.records, again.records).difference
        return self._is_repeatable

    def fix_of(self, candidate: Candidate, run: Run, verdict: Verdict) -> Fix:
        """The candidate as the report shows it, with its label. The verdict must not be a refusal."""
        patch = self._reference.patch
        edits = tuple(replace(edit, line=patch.original_line(edit.file, edit.line)) for edit in candidate.edits)
        if verdict.label == "differs":
            return Fix(candidate.title, edits, candidate.why_numbers_differ, "changes-training", verdict.evidence)
        doubt = self.doubt(candidate) or lost_gradient(self._reference, run, may_cut=candidate.may_cut)
        if verdict.label == "not-compared":
            return Fix(candidate.title, edits, doubt, "not-compared", verdict.evidence)
        return Fix(candidate.title, edits, doubt, "may-change-results" if doubt else "verified", verdict.evidence)


def _add(found: Options, option: Option, is_safe: bool) -> None:
    """Enters a tested patch as the safe or the usual one."""
    differs = option.fix.verdict == "changes-training"
    first = found.usual if found.usual and found.usual.fix.verdict == "changes-training" else None
    if first and not differs and _is_same_intent(option.candidate, first.candidate):
        # Only the first spelling made the numbers differ, as when an out-of-place operator promotes the dtype.
        found.refused[first.candidate] = first.fix.evidence
        found.usual, found.is_usual_better = None, False
    if is_safe:
        found.safe = option
    elif not found.usual:
        found.usual, found.is_usual_better = option, differs and not found.safe


def _is_same_intent(candidate: Candidate, other: Candidate) -> bool:
    return bool(candidate.why_numbers_differ) and candidate.why_numbers_differ == other.why_numbers_differ
