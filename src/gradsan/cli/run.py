"""`gradsan run`."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from gradsan import render, settings
from gradsan.cli import MISUSE
from gradsan.cli.options import TargetCommand, output_options, write_report
from gradsan.detectors import suggest
from gradsan.launch.launcher import launch
from gradsan.launch.outcome import FINDINGS, Outcome
from gradsan.launch.process import exit_as
from gradsan.launch.target import Target
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Fix, Report
from gradsan.render import files


@click.command("run", cls=TargetCommand)
@click.option(
    "--keep-going", is_flag=True, help="Train on with right gradients from copies, and report each fault once."
)
@click.option("--copy-limit", metavar="SIZE", help="Stop before the copies take more memory. [default: 2GiB]")
@click.option("--pdb", "debug", is_flag=True, help="Stop in pdb at an offending write. Implies --keep-going.")
@output_options
def command(
    target: Target, keep_going: bool, copy_limit: str | None, debug: bool, output_format: str, output_file: Path | None
) -> None:
    """Run a program, and name each line that overwrites a tensor that backward needs.

    It also names the line behind a NaN or Inf, behind a second backward through a freed graph, and behind any other
    error that backward raises.

    SCRIPT may be a notebook. Everything after the script, module or command belongs to it. The report goes to stderr.
    The exit status is the program's own if it failed, else 66 with findings, else 2 if nothing was checked, else 0.
    """
    chosen = settings.load(Path.cwd())
    chosen = replace(chosen, keep_going=chosen.keep_going or keep_going or debug)
    if copy_limit is not None:
        chosen = replace(chosen, copy_limit=settings.parse_size(copy_limit, "--copy-limit"))
    reporter = _Reporter(output_format, output_file, live=chosen.keep_going and not debug)
    reporter.begin()
    on_write = "gradsan.launch.debugger:Debugger" if debug else ""
    outcome = launch(target, chosen, on_write=on_write, on_news=reporter.news)
    if debug and outcome.findings and not outcome.debugged:
        outcome.warnings.append("--pdb did not stop, as the write did not happen again; put `breakpoint()` before it")
    try:
        reporter.finish(outcome)
    except Exception as error:
        if not outcome.returncode:
            raise
        with suppress(OSError):  # the program's own failure decides the exit status
            click.echo(f"gradsan: error: {error if isinstance(error, GradsanError) else repr(error)}", err=True)
    exit_as(outcome.returncode or _verdict(outcome))


def _verdict(outcome: Outcome) -> int:
    """The exit status for a program that succeeded."""
    if outcome.findings:
        return FINDINGS
    return MISUSE if outcome.failures or outcome.why_unchecked() else 0


class _Reporter:
    """Reports while the job runs, so that its findings are out even if the launcher is killed with it."""

    def __init__(self, output_format: str, output_file: Path | None, *, live: bool) -> None:
        self._format = output_format
        self._file = output_file
        self._prints_live = live and output_file is None and output_format in render.FOR_PEOPLE
        self._live_file = output_file if output_file and files.rewritable(output_file) else None
        self._printed: set[Hashable] = set()
        self._first_printed_at = 0  # in backward calls
        self._suggested: dict[Hashable, list[Fix]] = {}

    def begin(self) -> None:
        """Replaces an earlier run's report, which could pass for this one's."""
        if self._live_file:
            files.save(Outcome().report(), self._format, self._live_file)

    def news(self, outcome: Outcome) -> None:
        with suppress(Exception):  # the job goes on, and `finish` meets the same failure and tells of it
            if self._live_file:
                files.save(self._with_help(outcome), self._format, self._live_file)
            elif self._prints_live and any(finding.key not in self._printed for finding in outcome.findings):
                fresh = [finding for finding in self._with_help(outcome).findings if finding.key not in self._printed]
                self._print(Report(fresh))
                self._printed |= {key for finding in fresh for key in (finding.key, _state(finding))}
                self._first_printed_at = self._first_printed_at or outcome.backwards

    def finish(self, outcome: Outcome) -> None:
        report = self._with_help(outcome)
        if outcome.refused and not outcome.watched:
            if self._file:
                files.save(report, self._format, self._file)
            raise GradsanError(outcome.failures[0])
        printed = [finding for finding in report.findings if _state(finding) in self._printed]
        unprinted = [finding for finding in report.findings if _state(finding) not in self._printed]
        if printed and self._format == "full" and outcome.backwards > self._first_printed_at:
            self._print(Report(unprinted))
            write_report(replace(report, findings=printed), "concise", None, err=True)  # they have scrolled away
        else:
            self._print(replace(report, findings=unprinted))

    def _with_help(self, outcome: Outcome) -> Report:
        """The report, with a suggested edit for each finding."""
        outcome.use_sources()
        outcome.warnings += suggest(outcome.findings, self._suggested)
        return outcome.report()

    def _print(self, report: Report) -> None:
        if report.findings and self._file is None and self._format == "full":
            click.echo(err=True)  # apart from the program's traceback or progress bar
        write_report(report, self._format, self._file, err=True)


def _state(finding: Finding) -> Hashable:
    """What was printed of a finding. It changes when the finding gains a line that writes."""
    return finding.key, frozenset(site.place for site in finding.writes)
