"""Runs a notebook's cells in order, in IPython and in the notebook's own folder: `python -m` this, then the file.

Their code is compiled under the notebook's name, with the line numbers of its script. The file is only read.
"""

import ast
import os
import sys
import tempfile
import traceback
import warnings
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import gradsan
from gradsan.source import files, magics, notebooks
from gradsan.source.owners import Owner, owner, package

_MARK = "_gradsan_file"  # on a syntax node: the file that its position is in


class _Compiler(CachingCompiler):
    """Gives code its place in the running cell, also when a magic such as `%%time` compiles it."""

    file = ""
    cell: notebooks.Cell
    lines: list[str]  # the cell's, as they stand in the script

    def ast_parse(self, source: str, filename: str = "<unknown>", symbol: str = "exec") -> ast.AST:
        try:
            tree = super().ast_parse(source, filename, symbol)
        except SyntaxError as error:
            error.filename = f"{self.file}:cell {self.cell.number}"
            raise
        if (places := magics.places(notebooks.source_lines(source), self.lines)) is not None:
            # A magic's call is left out of reports, as IPython's own frames are.
            file = self.file if any(shift is not None for _, shift in places) else __file__
            for node in ast.walk(tree):
                self._move(node, places)
                setattr(node, _MARK, file)
        return tree

    def __call__(self, source: Any, filename: str, *arguments: Any, **options: Any) -> Any:
        nodes = ast.walk(source) if isinstance(source, ast.AST) else ()
        filename = next((getattr(node, _MARK) for node in nodes if hasattr(node, _MARK)), filename)
        return super().__call__(source, filename, *arguments, **options)

    def _move(self, node: Any, places: list[tuple[int, int | None]]) -> None:
        for line, column in (("lineno", "col_offset"), ("end_lineno", "end_col_offset")):
            if getattr(node, column, None) is not None:
                index, shift = places[getattr(node, line) - 1]
                setattr(node, line, self.cell.first_line + index)
                setattr(node, column, 0 if shift is None else max(0, getattr(node, column) + shift))


class _Shell(InteractiveShell):
    """A shell without a front end, in which gradsan is watching already."""

    compiler_class = _Compiler
    system = InteractiveShell.system_raw

    def init_magics(self) -> None:
        super().init_magics()  # type: ignore[no-untyped-call]
        self.register_magic_function(lambda _: None, "line", "autosave")
        # A watcher of the notebook's own would keep its findings from the launcher.
        self.register_magic_function(self._run_body, "line_cell", "gradsan")
        vars(gradsan).update(load_ipython_extension=lambda _: None, unload_ipython_extension=lambda _: None)

    def _run_body(self, line: str, cell: str = "") -> None:
        if cell:
            self.run_cell(cell)  # type: ignore[no-untyped-call]

    def enable_gui(self, gui: object = None) -> None:
        """There is no window to serve."""

    def enable_matplotlib(self, gui: object = None) -> Any:
        return super().enable_matplotlib("inline")  # type: ignore[no-untyped-call]

    def showtraceback(self, *_: object, **__: object) -> None:
        error = sys.exception()
        if error and not isinstance(error, SystemExit):
            print(_traceback(error), end="", file=sys.__stderr__, flush=True)  # `%%capture` replaces sys.stderr

    showsyntaxerror = showindentationerror = showtraceback


def _traceback(error: BaseException) -> str:
    """The traceback as Python prints it, with places by cell and without the frames that run the cells."""
    whole = traceback.TracebackException.from_exception(error)
    pending = [whole]
    while pending:
        part = pending.pop()
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
        part.stack[:] = [_by_cell(frame) for frame in part.stack if not _runs_cells(frame.filename)]
    return "".join(whole.format())


def _runs_cells(file: str) -> bool:
    return owner(file) is Owner.GRADSAN or package(file) in ("IPython", "decorator")


def _by_cell(frame: traceback.FrameSummary) -> traceback.FrameSummary:
    if not notebooks.is_notebook(frame.filename):
        return frame
    name, _, line = files.place(frame.filename, frame.lineno or 0).rpartition(":")
    return traceback.FrameSummary(name, int(line), frame.name, line=magics.unmasked(frame.line or ""))


def _warning(message: object, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
    quoted = "".join(f"  {magics.unmasked(text).strip()}\n" for text in files.lines(filename)[lineno - 1 : lineno])
    return f"{files.place(filename, lineno)}: {category.__name__}: {message}\n{quoted}"


def _run(file: str, shell: Any) -> int:
    """Runs the cells up to the first that fails. Returns the exit status."""
    notebook = files.notebook(file)
    failures: list[BaseException] = []
    # The event also comes for a cell within a cell, whose failure `%%capture` does not pass on.
    shell.events.register(
        "post_run_cell", lambda done: failures.extend(filter(None, [done.error_before_exec, done.error_in_exec]))
    )
    shell.compile.file = file
    for cell in notebook.cells:
        if "skip-execution" in cell.tags or not cell.source.strip():
            continue
        shell.compile.cell = cell
        shell.compile.lines = notebook.lines[cell.first_line - 1 :][: len(notebooks.source_lines(cell.source))]
        failures.clear()
        shell.run_cell("".join(notebooks.source_lines(cell.source)), store_history=True)
        for failure in failures:
            if isinstance(failure, SystemExit):
                raise failure
            if isinstance(failure, KeyboardInterrupt):
                return 130
            if "raises-exception" not in cell.tags:
                sys.last_value = failure  # as Python leaves the error that ends a program, which the detectors read
                return 1
    return 0


def main() -> int:
    file = os.path.abspath(sys.argv[1])
    os.chdir(os.path.dirname(file))
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")  # as Jupyter's kernel does
    warnings.formatwarning = _warning
    warnings.filterwarnings("ignore", "To exit: use")
    config = Config({"HistoryManager": {"enabled": False}, "DisplayFormatter": {"active_types": ["text/plain"]}})
    with tempfile.TemporaryDirectory(prefix="gradsan-ipython-", ignore_cleanup_errors=True) as folder:
        shell: Any = _Shell.instance(config=config, ipython_dir=folder)
        shell.extension_manager.load_extension("IPython.extensions.storemagic")
        sys.argv[:] = [file]
        sys.path.insert(0, "")
        return _run(file, shell)


if __name__ == "__main__":
    sys.exit(main())
