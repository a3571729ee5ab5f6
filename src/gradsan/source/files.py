"""Source text and syntax trees, by file name."""

import ast
import linecache
import warnings
from functools import lru_cache

from gradsan.model.findings import Frame
from gradsan.source import notebooks


def lines(file: str) -> list[str]:
    """The file's lines with their ends, or none if it can't be read.

    A notebook gives its script. The cells of a live notebook are found too, by the names that IPython gave them.
    """
    if notebooks.is_notebook(file) and not _is_remembered(file):
        try:
            return notebook(file).lines
        except notebooks.Unreadable:
            remember(file, [])
    return linecache.getlines(file)


def notebook(file: str) -> notebooks.Notebook:
    """Reads a notebook, whose script `lines` gives from now on. Raises `notebooks.Unreadable`."""
    found = notebooks.read(file)
    remember(file, found.lines)
    return found


def remember(file: str, source: list[str]) -> None:
    """Makes these the file's lines, whatever is on disk."""
    linecache.cache[file] = (sum(map(len, source)), None, source, file)


def _is_remembered(file: str) -> bool:
    return linecache.cache.get(file, ())[1:2] == (None,)


def place(file: str, line: int, name: str = "") -> str:
    """A line for a message, as `model.py:12` or `train.ipynb:cell 3:2`. `name` is shown in place of `file`."""
    cell, line = notebooks.cell_at(lines(file), line) if notebooks.is_notebook(file) else (0, line)
    return f"{name or file}:cell {cell}:{line}" if cell else f"{name or file}:{line}"


def tree(file: str) -> ast.Module | None:
    return _parse("".join(lines(file)))


@lru_cache(maxsize=128)
def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the program's invalid escapes are not ours to report
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two for deep nesting
        return None


def column(file: str, line: int, byte_offset: int) -> int:
    """The column, in characters from 1, of the UTF-8 offset that `ast` and code objects give."""
    source = lines(file)
    if not 0 < line <= len(source):
        return 0
    return len(source[line - 1].encode()[:byte_offset].decode(errors="ignore")) + 1


def frame_of(file: str, node: ast.expr | ast.stmt | ast.arg, function: str = "") -> Frame:
    end_line = node.end_lineno or node.lineno
    start, end = column(file, node.lineno, node.col_offset), column(file, end_line, node.end_col_offset or 0)
    return Frame(file, node.lineno, start, end_line, end, function)


def nodes_at(frame: Frame) -> list[ast.AST]:
    """The nodes that hold the frame's span, from the module down to the smallest. Empty without source."""
    node: ast.AST | None = tree(frame.file)
    path: list[ast.AST] = []
    while node is not None:
        path.append(node)
        node = next((child for child in _children_by_line(node).get(frame.line, ()) if _holds(child, frame)), None)
    return path


@lru_cache(maxsize=4096)
def _children_by_line(node: ast.AST) -> dict[int, list[ast.expr | ast.stmt]]:
    by_line: dict[int, list[ast.expr | ast.stmt]] = {}
    for child in _positioned_children(node):
        for line in range(child.lineno, (child.end_lineno or child.lineno) + 1):
            by_line.setdefault(line, []).append(child)
    return by_line


def _positioned_children(node: ast.AST) -> list[ast.expr | ast.stmt]:
    children: list[ast.expr | ast.stmt] = []
    for child in ast.iter_child_nodes(node):
        children += [child] if isinstance(child, ast.expr | ast.stmt) else _positioned_children(child)
    return children


def _holds(node: ast.expr | ast.stmt, frame: Frame) -> bool:
    if not frame.column:
        return isinstance(node, ast.stmt)
    span = frame_of(frame.file, node)
    starts_before = (span.line, span.column) <= (frame.line, frame.column)
    return starts_before and (frame.end_line, frame.end_column) <= (span.end_line, span.end_column)
