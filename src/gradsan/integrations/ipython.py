"""`%load_ext gradsan`, `%gradsan` and `%%gradsan`."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from gradsan import render, settings
from gradsan.integrations import timed_cells
from gradsan.integrations.scoped_watch import ScopedWatch
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Report
from gradsan.render import full, live
from gradsan.settings import Settings

_notebooks: "WeakKeyDictionary[Any, _Notebook]" = WeakKeyDictionary()


def load_ipython_extension(shell: Any) -> None:
    add_magics(shell).magic("on")


def unload_ipython_extension(shell: Any) -> None:
    add_magics(shell).magic("off")


def add_magics(shell: Any) -> "_Notebook":
    if shell not in _notebooks:
        notebook = _notebooks[shell] = _Notebook()
        shell.register_magic_function(notebook.magic, "line", "gradsan")
        shell.input_transformers_cleanup.append(_as_line_magic)
        shell.events.register("pre_run_cell", notebook.before_cell)
        shell.events.register("post_run_cell", notebook.after_cell)
    return _notebooks[shell]


def _as_line_magic(lines: list[str]) -> list[str]:
    """Turns `%%gradsan` into a line magic.

    A true cell magic would run the cell itself, and lose its line numbers, its value, `await` and its failure.
    """
    return [re.sub(r"^%%gradsan\b", "%gradsan cell", line) for line in lines[:1]] + lines[1:]


class _Notebook:
    """One shell's watch: the magic, and the reports at the end of each cell."""

    def __init__(self) -> None:
        self._watch = ScopedWatch(report_in_error=True)
        self._every_cell: Settings | None = None
        self._asked = False  # this cell starts with %%gradsan
        self._depth = 0  # magics such as %%capture run a cell within a cell
        self._earlier_error = _last_shown_error()  # from before this cell
        self._told: set[str] = set()
        self._undo_timing: Callable[[], None] | None = None

    def magic(self, line: str) -> None:
        """Watch PyTorch's autograd, and name the line behind each fault.

        %gradsan on [--keep-going]    watch the following cells
        %gradsan off                  stop
        %%gradsan [--keep-going]      watch this cell
        """
        from IPython.core.error import UsageError

        words = line.split()
        keep_going = "--keep-going" in words
        try:
            match [word for word in words if word != "--keep-going"]:
                case ["off"]:
                    self._every_cell = None
                    self._report()
                    self._stop()
                case [] | ["on"]:
                    self._every_cell = self._begin(keep_going)
                case ["cell"]:
                    self._begin(keep_going)
                    self._asked = True
                case _:
                    raise GradsanError(
                        "write `%gradsan on [--keep-going]`, `%gradsan off` or `%%gradsan [--keep-going]`"
                    )
        except GradsanError as error:
            raise UsageError(f"gradsan: {error}") from None

    def before_cell(self, info: object) -> None:
        self._depth += 1
        if self._depth == 1:
            self._earlier_error = _last_shown_error()
            if self._every_cell:
                self._watch.begin(self._every_cell)

    def after_cell(self, result: object) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth:
            return
        # The result lacks an error that `%%capture`, or `%%time` in IPython 7, has shown and not passed on.
        error = None if _last_shown_error() is self._earlier_error else _last_shown_error()
        self._earlier_error = None
        self._report(error)
        if not self._every_cell:
            self._stop()

    def _report(self, error: BaseException | None = None) -> None:
        """Ends the running stretch, and prints what it saw that its error has not shown."""
        printed = _as_printed(error)  # before the watch can add a note
        if (seen := self._watch.end(error)) is None:
            return
        seen.findings = [finding for finding in seen.findings if error or not finding.may_have_been_caught]
        whole = seen.report()
        report = Report(
            [finding for finding in whole.findings if _opening(finding) not in printed],
            whole.summary if self._asked and not error else "",
            [warning for warning in whole.warnings if self._asked or warning not in self._told],
        )
        self._asked = False
        self._told.update(report.warnings)
        colour = render.wants_colour(sys.stderr, understood="ipykernel" in sys.modules)
        sys.stderr.write(render.render(report, "full", colour=colour))

    def _begin(self, keep_going: bool) -> Settings:
        if not find_spec("torch"):
            raise GradsanError("PyTorch is not installed")
        chosen = settings.load()
        chosen = replace(chosen, keep_going=chosen.keep_going or keep_going)
        self._report()
        self._watch.begin(chosen)
        self._undo_timing = self._undo_timing or timed_cells.keep_their_source(live.shell())
        return chosen

    def _stop(self) -> None:
        self._watch.stop()
        if self._undo_timing:
            self._undo_timing()
            self._undo_timing = None


def _last_shown_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _opening(finding: Finding) -> str:
    """Its report's headline and first place."""
    return "\n".join(full.plain_text([finding]).splitlines()[:2])


def _as_printed(error: BaseException | None) -> str:
    """What the shell has shown of the error and its causes. That depends on its version: IPython 7 drops notes."""
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    formatter = live.shell().InteractiveTB
    return "".join(line for each in chain for line in formatter.get_exception_only(type(each), each))
