"""What the commands share: the program to run, and where and how the report goes."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gradsan import render
from gradsan.errors import GradsanError
from gradsan.findings import Report
from gradsan.launch.target import Target

_Function = TypeVar("_Function", bound=Callable[..., Any])


class TargetCommand(click.Command):
    """A command whose own options end where the program starts. Its function gets `target: Target`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        start = 0
        while start < len(args) and not Target.starts_at(args[start]):
            start += 2 if args[start] in valued else 1
        rest = super().parse_args(ctx, args[:start])
        if not ctx.resilient_parsing:
            ctx.params["target"] = Target.parse(args[start:])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "(SCRIPT | -m MODULE | -- COMMAND)", "[ARGS]..."]


def output_options(function: _Function) -> _Function:
    """Gives the command `output_format: str` and `output_file: Path | None`, for `write_report`."""
    function = click.option(
        "--output-file",
        type=click.Path(dir_okay=False, readable=False, path_type=Path),
        callback=_writable,
        help="Write the report to this file.",
    )(function)
    return click.option(
        "--output-format", type=click.Choice(render.FORMATS), default="full", help="How to write it. [default: full]"
    )(function)


def _writable(ctx: click.Context, param: click.Parameter, file: Path | None) -> Path | None:
    """Refuses before the work is done, and leaves the file as it is."""
    if file is None:
        return None
    if file.suffix in (".py", ".ipynb"):
        raise GradsanError(f"will not write the report over source code: {file}")
    if not os.path.isdir(file.parent):
        raise GradsanError(f"cannot write the report to {file}: there is no folder {file.parent}")
    if not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise GradsanError(f"cannot write the report to {file}: permission denied")
    return file


def write_report(report: Report, output_format: str, output_file: Path | None, *, err: bool = False) -> None:
    """Writes to the file, else to stdout, or to stderr with `err`. With a file, stderr still gets the summary."""
    if output_file is None:
        _echo(report, output_format, err=err)
        return
    try:
        save_report(report, output_format, output_file)
    except OSError as error:
        _echo(report, "full", err=True)
        raise GradsanError(f"cannot write the report to {output_file}: {error.strerror}") from None
    _echo(Report([], f"{report.summary} (report in {output_file})".lstrip(), report.warnings), "full", err=True)


def save_report(report: Report, output_format: str, output_file: Path) -> None:
    output_file.write_text(render.render(report, output_format), encoding="utf-8")


def _echo(report: Report, output_format: str, *, err: bool) -> None:
    stream = sys.stderr if err else sys.stdout
    colour = render.wants_colour(stream)
    text = render.render(report, output_format, colour=colour)
    encoding = stream.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding), nl=False, err=err, color=colour)
