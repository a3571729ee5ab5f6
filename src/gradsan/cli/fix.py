"""`gradsan fix`."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from gradsan import render, settings
from gradsan.cli import picks
from gradsan.cli.options import TargetCommand, output_options, write_report
from gradsan.edits.patch import Patch
from gradsan.launch.target import Target
from gradsan.model.errors import GradsanError
from gradsan.render.text import printable
from gradsan.repair import job
from gradsan.repair.isolation.limits import SEARCH_TIME, SYSTEMS_BAN, Limits, why_no_isolation
from gradsan.repair.isolation.plan import Ban
from gradsan.repair.trial import Runner


@click.command("fix", cls=TargetCommand)
@click.option("--write", is_flag=True, help="Apply the patch instead of printing it.")
@click.option("--unsafe-fixes", is_flag=True, help="Include fixes that are not shown to keep the program's results.")
@click.option(
    "--pick",
    multiple=True,
    metavar="[FILE:LINE=]N",
    callback=picks.parse,
    help="Where a fault has two patches, take 1, which keeps the results, or 2, the usual edit. May be repeated.",
)
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=5,
    metavar="N",
    help="Steps to compare from the last fault on, after which each run is stopped. [default: 5]",
)
@click.option(
    "--search-time",
    type=click.FloatRange(min=0, min_open=True),
    default=SEARCH_TIME,
    metavar="SECONDS",
    help=f"How long to train in search of a first fault. [default: {SEARCH_TIME:g}]",
)
@click.option("--no-isolation", is_flag=True, help="Run the program without the system's protection of your files.")
@output_options
def command(
    target: Target, write: bool, unsafe_fixes: bool, pick: dict[str, int], steps: int,
    no_isolation: bool, search_time: float, output_format: str, output_file: Path | None,
) -> None:  # fmt: skip
    """Write a patch for each fault, and prove it by comparing gradients."""
    limits = Limits(Ban.NONE if no_isolation else _working_ban(), search_time)
    # Anything else on stderr would spoil a report that a program is to read from there.
    console = Console(stderr=True, soft_wrap=True, quiet=output_format not in render.FOR_PEOPLE and not output_file)
    console.print(Text(f"gradsan: the program will be run several times, each until {steps} steps past its last fault"))
    console.print(Text(f"gradsan: {limits.notice}"))
    picker = picks.Picker(pick, may_ask=not (unsafe_fixes or console.quiet))
    with tempfile.TemporaryDirectory(prefix="gradsan-fix-", ignore_cleanup_errors=True) as folder:
        runner = Runner(target, settings.load(Path.cwd()), steps, Path(folder), partial(_progress, console), limits)
        result = job.find_fixes(runner, unsafe=unsafe_fixes, pick=picker)
    console.print()
    report = job.report(result, written=write)
    report.warnings += picker.warnings()
    picks.explain_choices(result.settled, written=write)
    root = os.path.commonpath([os.path.realpath(os.curdir), *result.own.files])
    if root != os.path.realpath(os.curdir):
        report.warnings.append(f"the diff's paths start at {root}")
    if write:
        result.own.write()
        result.own.unedited().show_to_linecache()  # the report quotes the faults as they were
    write_report(report, output_format, output_file, err=True)
    if result.upstream.files:
        _print_upstream(console, result.upstream)
    if not write:
        click.echo(result.own.diff(root), nl=False)
    sys.exit(int(bool(result.unpatched if write else result.settled)))


def _working_ban() -> Ban:
    """This system's ban on writing. If it does not hold, asks on a terminal to go without, and otherwise refuses."""
    if not (why := why_no_isolation()):
        return SYSTEMS_BAN
    problem = f"the program cannot be kept from changing your files here: {printable(why)}"
    question = f"gradsan: {problem}.\nRun it several times all the same, in a copy of the project?"
    if picks.is_terminal() and click.confirm(question, err=True):
        return Ban.NONE
    raise GradsanError(f"{problem}; nothing was run. --no-isolation runs it in a copy of the project")


@contextmanager
def _progress(console: Console, number: int, purpose: str) -> Iterator[None]:
    console.print(Text(f"gradsan: run {number}: {printable(purpose)}"))
    with console.status(Text("running")):
        yield


def _print_upstream(console: Console, patch: Patch) -> None:
    """Prints the patch for installed packages, with paths as in each package's own repository."""
    console.print(Text("\ngradsan: the upstream patch, which is never applied to an installed package:"))
    for path in patch.files:
        diff = patch.only([path]).diff(str(_import_root(Path(path))))
        for line in diff.decode(errors="replace").splitlines():
            console.print(Text(line if line.replace("\t", " ").isprintable() else printable(line)))


def _import_root(file: Path) -> Path:
    """The folder that holds the file's top package. A link may have led out of site-packages, as into uv's cache."""
    installed = [folder for folder in file.parents if folder.name.endswith(("site-packages", "dist-packages", ".egg"))]
    return next(iter(installed or (folder for folder in file.parents if not (folder / "__init__.py").exists())))
