"""The command line, one file for each command."""

import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from gradsan.model.errors import GradsanError
from gradsan.render.text import printable

MISUSE = 2
_COMMANDS = {
    "run": "Run a program, and name the lines that break its backward.",
    "fix": "Write a patch for each fault, checked by its gradients.",
    "explain": "Find the likely causes of the errors in a log.",
    "check": "Report the faults that the source alone makes nearly certain.",
}


class _Commands(click.Group):
    """Loads only the command that is asked for, and turns every failure into exit status 2."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"gradsan.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GradsanError as error:
            _fail(str(error))
        except click.UsageError as error:
            _fail(f"{error.format_message()} (see `{(error.ctx or ctx).command_path} --help`)")
        except (KeyboardInterrupt, click.Abort):  # the latter is Ctrl-C at a question
            sys.exit(130)  # click would exit with 1, which means findings
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            _fail("internal failure; the traceback above is a bug in gradsan")


def _fail(message: str) -> NoReturn:
    click.echo(f"gradsan: error: {printable(message)}", err=True)
    sys.exit(MISUSE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="gradsan", message="%(prog)s %(version)s")
def main() -> None:
    """Find the line that overwrote a tensor that PyTorch's backward needs.

    gradsan also names the line behind a NaN or Inf, a second backward through a freed graph, and any other error that
    backward raises, and so takes the place of anomaly mode. Start with `gradsan run train.py`.
    """
