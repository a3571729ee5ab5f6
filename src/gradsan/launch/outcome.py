"""What the processes of a command saw, taken together."""

from dataclasses import dataclass, field

from gradsan.model.errors import OWN_FAILURE
from gradsan.model.findings import Finding, Report
from gradsan.model.words import counted
from gradsan.source import files

FINDINGS = 66  # the exit status, as of the compilers' thread sanitizer


@dataclass
class Outcome:
    returncode: int | None = None  # negative after death by a signal, None while the command runs
    signals: list[int] = field(default_factory=list)  # what the launcher was sent meanwhile, such as Ctrl-C's
    findings: list[Finding] = field(default_factory=list)  # merged over the processes
    backwards: int = 0
    processes: int = 0  # those that ran a backward
    started: bool = False  # some Python ran the start-up hook
    watched: bool = False  # some process imported torch, and was watched
    refused: bool = False  # some process was stopped, as its PyTorch can't be watched; `failures` says why
    debugged: bool = False  # some process stopped in pdb
    was_stopped: bool = False  # by gradsan, before the program's end
    unwatched: list[str] = field(default_factory=list)  # the Pythons that were out of reach, and why
    failures: list[str] = field(default_factory=list)  # of gradsan itself
    blind_spots: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sources: dict[str, list[str]] = field(default_factory=dict)  # the findings' files, as the processes read them

    def use_sources(self) -> None:
        """Makes reports quote the source that ran, whatever is on disk by now."""
        for name, lines in self.sources.items():
            files.remember(name, lines)

    def report(self) -> Report:
        warnings = [*self.failures, *self.unwatched, *self.blind_spots, *self.warnings]
        is_cut_short = self.returncode is None or self.returncode < 0 or (self.returncode > 0 and not self.findings)
        incomplete = is_cut_short or self._has_gaps() or bool(self.why_unchecked())
        return Report(self.findings, self._summary(), warnings, incomplete=incomplete)

    def why_unchecked(self) -> str:
        """Why nothing was checked, or an empty string if anything was."""
        if self.backwards or self.findings:
            return ""
        if self.watched:
            return "no backward ran"
        if self.failures or self.unwatched:
            return "gradsan could not watch the program"
        if self.started:
            return "no process imported torch"
        return (
            "the command started no Python that gradsan could reach; one with -S, with an emptied environment, or in "
            "a container needs `gradsan run` directly before its script"
        )

    def _has_gaps(self) -> bool:
        return bool(self.failures or self.unwatched) or any(spot.startswith(OWN_FAILURE) for spot in self.blind_spots)

    def _summary(self) -> str:
        if self.returncode is None and not self.findings:
            return "the program has not finished"
        if why := self.why_unchecked():
            return f"nothing was checked: {why}"
        calls = counted(self.backwards, "backward call")
        calls = f"the first {calls}" if self.was_stopped else calls
        reach = f"in {calls}" if self.backwards else "before any backward call"
        reach += f" across {self.processes} processes" if self.processes > 1 else ""
        if self.findings:
            summary = f"{counted(len(self.findings), 'fault')} {reach}"
        elif self._has_gaps():
            summary = f"not everything was checked; no fault was seen {reach}"
        else:
            summary = f"no faults {reach}"
        if self.returncode is None:
            return summary + " so far"
        if self.returncode < 0:
            return summary + f", until the program was ended by signal {-self.returncode}"
        return summary + (", until the program failed" if self.returncode and not self.findings else "")
