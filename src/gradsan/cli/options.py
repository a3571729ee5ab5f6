"""What the commands share: the program to run, and where and how the report goes."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gradsan import render
from gradsan.launch.target import Target
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Report
from gradsan.render import files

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
        type=click.Path(readable=False, path_type=Path),
        callback=lambda _context, _option, file: file and files.writable(file),
        help="Write the report to this file.",
    )(function)
    return click.option(
        "--output-format", type=click.Choice(render.FORMATS), default="full", help="How to write it. [default: full]"
    )(function)


def write_report(report: Report, output_format: str, output_file: Path | None, *, err: bool = False) -> None:
    """Writes to the file, else to stdout, or to stderr with `err`. With a file, stderr still gets the summary."""
    if output_file is None:
        _echo(report, output_format, err=err)
        return
    try:
        files.save(report, output_format, output_file)
    except GradsanError:
        _echo(report, "full", err=True)  # the work is not lost
        raise
    _echo(Report([], f"{report.summary} (report in {output_file})".lstrip(), report.warnings), "full", err=True)


def _echo(report: Report, output_format: str, *, err: bool) -> None:
    stream = sys.stderr if err else sys.stdout
    colour = render.wants_colour(stream)
    text = render.render(report, output_format, colour=colour)
    encoding = stream.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding), nl=False, err=err, color=colour)
