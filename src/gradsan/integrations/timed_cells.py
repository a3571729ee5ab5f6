"""Source for the code under `%%time` and `%time`, which IPython compiles as `<timed exec>` and does not keep."""

import ast
from collections.abc import Callable
from typing import Any

from gradsan.source import magics, notebooks

_MARK = "_gradsan_source"  # on a syntax node: the text that it was parsed from


def keep_their_source(shell: Any) -> Callable[[], None]:
    """Has the shell keep timed code as it keeps a cell's. Returns the function that undoes this."""
    plain: Any = type(shell.compile)

    class Compiler(plain):  # type: ignore[misc]
        def ast_parse(self, source: str, filename: str = "<unknown>", symbol: str = "exec") -> Any:
            if filename != "<unknown>":  # a cell
                return super().ast_parse(source, filename, symbol)
            source = _at_its_line(source, shell.history_manager.input_hist_raw[-1])
            tree = super().ast_parse(source, filename, symbol)
            for node in ast.walk(tree):
                setattr(node, _MARK, source)
            return tree

        def __call__(self, tree: Any, filename: str, *arguments: Any, **options: Any) -> Any:
            if filename.startswith("<timed "):
                for source in {getattr(node, _MARK) for node in ast.walk(tree) if hasattr(node, _MARK)}:
                    filename = self.cache(source, len(shell.history_manager.input_hist_raw) - 1)
            return super().__call__(tree, filename, *arguments, **options)

    shell.compile.__class__ = Compiler
    return lambda: setattr(shell.compile, "__class__", plain)


def _at_its_line(source: str, cell: str) -> str:
    """The source, with as many empty lines before it as it has lines above it in the cell."""
    places = magics.places(notebooks.source_lines(source), magics.masked(notebooks.source_lines(cell))) or ()
    return "\n" * next((index - own for own, (index, shift) in enumerate(places) if shift is not None), 0) + source
