"""The user's choice between two patches for a fault: from `--pick`, or asked for on a terminal."""

import os
import shlex
import sys
from dataclasses import dataclass, field

import click

from gradsan.model.findings import Finding
from gradsan.render import full
from gradsan.repair.job import is_upstream
from gradsan.repair.options import KEEPS_RESULTS, USUAL
from gradsan.repair.search import Settled
from gradsan.source import files

_EVERY_FAULT = ""


def parse(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    """The choices by place."""
    picks = {}
    for text in given:
        place, _, number = text.rpartition("=")
        if number not in (str(KEEPS_RESULTS), str(USUAL)) or (place and not place.rpartition(":")[2].isdecimal()):
            raise click.BadParameter(f"{text!r} is neither 1 or 2, nor FILE:LINE=1 or FILE:LINE=2")
        picks[os.path.normpath(place) if place else _EVERY_FAULT] = int(number)
    return picks


def place_of(finding: Finding) -> str:
    """The fault's place, as `--pick` takes it."""
    site = finding.primary
    return files.place(site.file, site.line, os.path.relpath(site.file)) if site else _EVERY_FAULT


def is_terminal() -> bool:
    """Whether the user can be asked a question."""
    return sys.stdin.isatty() and sys.stderr.isatty()


@dataclass
class Picker:
    """Chooses among a fault's patches for the search."""

    picks: dict[str, int]
    may_ask: bool
    _used: set[str] = field(default_factory=set)

    def __call__(self, finding: Finding) -> int:
        """The number of the chosen fix, or 0 to leave the choice to the defaults."""
        for place in (place_of(finding), _EVERY_FAULT):
            if place in self.picks:
                self._used.add(place)
                return self.picks[place]
        if not (self.may_ask and len(finding.fixes) > 1 and is_terminal()):
            return 0
        click.echo("\n" + full.plain_text([finding]) + "\n", err=True)
        question = "gradsan: which patch? 1 keeps the program's results"
        return int(click.prompt(question, KEEPS_RESULTS, type=click.IntRange(KEEPS_RESULTS, USUAL), err=True))

    def warnings(self) -> list[str]:
        unused = (f"fault at {place}" if place else "fault" for place in self.picks if place not in self._used)
        return [f"--pick had no effect, as no {fault} has a choice" for fault in unused]


def explain_choices(faults: list[Settled], *, written: bool) -> None:
    """Adds a note on how to take the patch that was not taken."""
    for fault in faults:
        finding = fault.finding
        if not (len(finding.fixes) > 1 and (other := finding.fixes[1].choice)):
            continue
        how = f"add `--pick {shlex.quote(f'{place_of(finding)}={other}')}`"
        if is_upstream(finding):
            fate = "is in the upstream patch"
        elif not fault.is_patched:
            fate = "was tried"
        else:
            fate, how = ("was applied", f"undo it and {how}") if written else ("is in the patch", how)
        finding.notes["choice"] = f"choice {finding.fixes[0].choice} {fate}. For choice {other}, {how}"
