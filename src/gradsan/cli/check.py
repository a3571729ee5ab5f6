"""`gradsan check`."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from gradsan import settings
from gradsan.cli import MISUSE
from gradsan.cli.options import output_options, write_report
from gradsan.detectors import suggest
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Report
from gradsan.model.words import counted
from gradsan.static.check import CheckResult, check
from gradsan.static.project import installed_folders, python_files

_QUIET_SECONDS = 1.0


@click.command("check")
@output_options
@click.argument("paths", nargs=-1, type=click.Path(exists=True, readable=False))
def command(paths: tuple[str, ...], output_format: str, output_file: Path | None) -> None:
    """Report the faults that the source alone makes nearly certain.

    PATHS are Python files, notebooks and folders, by default the current one. Nothing is imported or run.
    """
    paths = paths or (os.curdir,)
    chosen = settings.load()
    sources = python_files(paths)
    if not sources:
        raise GradsanError(f"there is no Python file or notebook in {', '.join(paths)}")
    sources = [file for file in sources if not chosen.ignores_path(file)]
    with _progress(len(sources)) as progress:
        result = check(sources, [*(path for path in paths if os.path.isdir(path)), os.curdir], progress)
    findings = [finding for finding in result.findings() if not chosen.ignores(finding)]
    checked = result.files - len(result.unread) - len(result.foreign)
    installed = (folder for path in paths for folder in installed_folders(path, environments=False))
    skipped = [f"{folder} holds installed packages, which are checked only if you name them" for folder in installed]
    warnings = [*result.unread, *result.foreign, *result.omissions, *skipped, *suggest(findings)]
    summary = _summary(result, checked, len(findings))
    write_report(Report(findings, summary, warnings, incomplete=bool(result.unread)), output_format, output_file)
    sys.exit(1 if findings else MISUSE if result.unread or (result.foreign and not checked) else 0)


def _summary(result: CheckResult, checked: int, faults: int) -> str:
    if not checked:
        return "no file was checked"
    found = counted(faults, "fault") if faults else "no sure fault"
    parts = [f"{found} in {counted(checked, 'file')} ({counted(result.lines, 'line')})"]
    if result.unread:
        parts.append(f"{counted(len(result.unread), 'file')} could not be checked")
    if result.omissions:
        parts.append("some code was left out")
    return "; ".join(parts if faults else [*parts, "`gradsan run` also finds those that depend on values"])


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Count the files on a terminal's last line, once the check has taken a while."""
    started, shown = time.monotonic(), ""

    def show(done: int) -> None:
        nonlocal shown
        if sys.stderr.isatty() and time.monotonic() - started > _QUIET_SECONDS:
            shown = f"gradsan: checked {done:,} of {total:,} files"
            click.echo(f"\r{shown}", nl=False, err=True)

    try:
        yield show
    finally:
        if shown:
            click.echo(f"\r{' ' * len(shown)}\r", nl=False, err=True)
