"""Trying candidates until every fault has a patch or has run out of them."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from gradsan.detectors import candidates
from gradsan.edits.editing import Candidate, Inapplicable
from gradsan.edits.patch import Patch
from gradsan.model.findings import Edit, Finding, Fix
from gradsan.repair.options import KEEPS_RESULTS, USUAL, Options, Tester
from gradsan.repair.trial import Run, Runner
from gradsan.repair.verify import identity, is_refused, stops_at

_CANDIDATES = 24  # for each fault, of which few get a trial
_FAULTS = 100  # which also ends a search in which patches keep uncovering new ones


@dataclass(frozen=True)
class Policy:
    """Which patches may be taken."""

    unsafe: bool  # also those that are not shown to keep the results
    pick: Callable[[Finding], int]  # the user's choice among a finding's fixes, or 0 for none
    may_edit: Callable[[str], bool]
    is_written: Callable[[str], bool]  # false for an installed package, whose patch is only shown


@dataclass
class Settled:
    """A fault and what became of it, with lines numbered as in the user's files."""

    finding: Finding
    is_patched: bool = False
    tried: list[str] = field(default_factory=list)  # the candidates that failed, and why
    refused_suggestion: str = ""  # the same, for the one that `gradsan run` prints
    still_fails: bool = False  # with its patch, the program fails at another fault before it gets any further

    @property
    def has_patch(self) -> bool:
        """Whether a patch was found, taken or not."""
        return any(fix.edits for fix in self.finding.fixes)


class Search:
    """Builds up one patch, fault by fault. Each accepted candidate's run is the reference for the next."""

    def __init__(self, runner: Runner, first: Run, sources: Sequence[str], policy: Policy) -> None:
        self._runner, self._sources, self._policy = runner, sources, policy
        self._left: Counter[Hashable] = Counter()  # the faults that stay unpatched, by identity
        self._failed_together = False
        self._unproven: list[Settled] = []  # patched, in runs that never got past them
        self._proven = first
        self.current = first  # the run of the patch so far, which is the reference for the next candidate
        self.settled: list[Settled] = []

    def run(self) -> None:
        reference = None
        while unsettled := self._unsettled():
            self.current.patch.show_to_linecache()
            if len(self.settled) >= _FAULTS:
                self._leave(unsettled[0], []).tried = [f"nothing: one run of `gradsan fix` takes on {_FAULTS} faults"]
                continue
            if reference is not self.current:
                reference, tester = self.current, Tester(self._runner, self.current, self._sources)
            ranked = [(finding, self._candidates(finding)) for finding in unsettled]
            if not self._fix_together(tester, ranked):
                self._fix(tester, *ranked[0])
        self._take_back_unproven()
        Patch().show_to_linecache()

    def _unsettled(self) -> list[Finding]:
        """The faults that are still to be taken on. Those of one line share an identity, and are left in order."""
        left, unsettled = self._left.copy(), []
        for finding in self.current.findings:
            if left[key := identity(self.current, finding)]:
                left[key] -= 1
            else:
                unsettled.append(finding)
        return unsettled

    def _candidates(self, finding: Finding) -> list[Candidate]:
        editable = (c for c in candidates(finding) if all(self._policy.may_edit(edit.file) for edit in c.edits))
        return list(islice(editable, _CANDIDATES))

    def _fix_together(self, tester: Tester, ranked: list[tuple[Finding, list[Candidate]]]) -> bool:
        """Tries the best candidates of independent faults in one run. Returns whether they were taken."""
        if len(ranked) < 2 or self._failed_together:
            return False
        chosen: list[tuple[Finding, Candidate]] = []
        edits: tuple[Edit, ...] = ()
        for finding, best in ((finding, options[0]) for finding, options in ranked if options):
            if best.reorders or is_refused(finding) or tester.doubt(best):
                continue
            try:
                self.current.patch.edited(edits + best.edits)
            except Inapplicable:
                continue
            chosen.append((finding, best))
            edits += best.edits
        if len(chosen) < 2:
            return False
        tested = tester.attempt(Candidate(f"{len(chosen)} fixes together", edits), [finding for finding, _ in chosen])
        fixes = [(finding, [tester.fix_of(best, *tested)]) for finding, best in chosen] if tested else []
        if not (tested and tested.verdict.label == "matches" and all(fix.verdict == "verified" for _, [fix] in fixes)):
            self._failed_together = True
            return False
        self._accept(fixes, tested.run)
        return True

    def _fix(self, tester: Tester, finding: Finding, ranked: list[Candidate]) -> None:
        """Tries one fault's candidates, and settles it with the chosen one or with none."""
        options = tester.options(finding, ranked, self._is_shown_only)
        offered = {n: option for n, option in ((KEEPS_RESULTS, options.safe), (USUAL, options.usual)) if option}
        fixes = {n: replace(option.fix, choice=n if len(offered) > 1 else 0) for n, option in offered.items()}
        number = self._choose(finding, options, fixes)
        if number in offered:
            settled = self._accept([(finding, [fixes.pop(number), *fixes.values()])], offered[number].run)
        else:
            settled = self._leave(finding, list(fixes.values()))
        settled.tried = [f"{candidate.title}: {why}" for candidate, why in options.refused.items()]
        suggested = next((candidate for candidate in candidates(finding) if not candidate.is_guess), None)
        if suggested and (why := options.refused.get(suggested)):
            settled.refused_suggestion = f'"{suggested.title}", which `gradsan run` suggests: {why}'

    def _is_shown_only(self, candidate: Candidate) -> bool:
        return not any(self._policy.is_written(edit.file) for edit in candidate.edits)

    def _choose(self, finding: Finding, options: Options, fixes: dict[int, Fix]) -> int:
        if USUAL in fixes and (picked := self._policy.pick(self._as_on_disk(finding, list(fixes.values())))):
            return picked
        return USUAL if self._policy.unsafe and (options.is_usual_better or not options.safe) else KEEPS_RESULTS

    def _accept(self, fixes: list[tuple[Finding, list[Fix]]], run: Run) -> Settled:
        """Takes the run's patch for these faults, and for others that it removes. Returns the first one's record."""
        own = {id(finding): self._settle(finding, offered) for finding, offered in fixes}
        remaining = {identity(run, finding) for finding in run.findings}
        gone = [finding for finding in self._unsettled() if identity(self.current, finding) not in remaining]
        others = [self._settle(finding, fixes[0][1][:1]) for finding in gone if id(finding) not in own]
        self._unproven += [*own.values(), *others]
        self.current = run
        if not any(stops_at(run, settled.finding) for settled in self._unproven):
            self._unproven, self._proven = [], run
        return own[id(fixes[0][0])]

    def _take_back_unproven(self) -> None:
        """Takes back the patches that the program never ran past, or with `unsafe` only labels them."""
        for settled in self._unproven:
            settled.still_fails, settled.is_patched = True, self._policy.unsafe
            evidence = "with this patch the program fails at another fault before it finishes a further backward call"
            settled.finding.fixes[0] = replace(settled.finding.fixes[0], verdict="not-compared", evidence=evidence)
        if not self._policy.unsafe:
            self.current = self._proven

    def _leave(self, finding: Finding, fixes: list[Fix]) -> Settled:
        """Settles a fault without patching it. With no fix to show, it keeps its detector's advice."""
        self._left[identity(self.current, finding)] += 1
        advice = [fix for fix in finding.fixes if not fix.edits]
        return self._settle(finding, fixes or advice, is_patched=False)

    def _settle(self, finding: Finding, fixes: list[Fix], *, is_patched: bool = True) -> Settled:
        self.settled.append(Settled(self._as_on_disk(finding, list(fixes)), is_patched))
        return self.settled[-1]

    def _as_on_disk(self, finding: Finding, fixes: list[Fix]) -> Finding:
        """A copy of the finding with these fixes, and with lines numbered as in the unpatched files."""
        data = replace(finding, fixes=[], observed={}).to_json()
        self._renumber(data)
        return replace(Finding.from_json(data), fixes=fixes, observed=finding.observed)

    def _renumber(self, data: object) -> None:
        if isinstance(data, dict) and "end_line" in data:
            data |= {end: self.current.patch.original_line(data["file"], data[end]) for end in ("line", "end_line")}
        if isinstance(data, dict | list | tuple):
            for part in data.values() if isinstance(data, dict) else data:
                self._renumber(part)
