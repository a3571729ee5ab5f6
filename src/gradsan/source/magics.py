"""IPython's own syntax, masked so that a cell parses as Python.

Masking keeps the number of lines and the columns of all Python code, and `unmasked` undoes it line by line.
"""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence

_STATEMENT = "get_ipython()  #<magic>"  # stands for a magic, a shell command or a request for help
_SKIPPED = "#<skipped>"
_TIME, _TIMED = "%time ", '"%t"; '  # of equal length, so that the timed statement keeps its columns

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_RUN_THEIR_BODY = frozenset({"time", "timeit", "capture", "prun", "debug", "gradsan", "memit", "wandb"})
_ESCAPED = re.compile(r"\s*(?:[\w.,\[\]() ]+= *(?=[!%]))?(?=[!%?/,;])|\s*(?=[\w.*]+\?\??\s*$)")
_WITHOUT_PERCENT = re.compile(r"(pip|conda|uv|cd|ls|ll|cat|cp|mv|rm|mkdir|run|env|matplotlib|load_ext|time|timeit) ")
_NOT_EVEN_IN_COMMENTS = re.compile("[\0\ud800-\udfff]")
_STRING = r"""'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*\""""
_TOKEN = re.compile(rf"#[^\n]*|{_STRING}|\\\n|[][(){{}}\n]", re.DOTALL)


def masked(lines: Sequence[str]) -> list[str]:
    """A cell's lines, each with its `\\n`, as Python. It may still have a syntax error of the user's."""
    if not syntax_error(lines):
        return list(lines)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if filled and (magic := _CELL_MAGIC.match(lines[filled[0]])):
        body = filled[0] + 1
        return skipped(lines[:body]) + (masked if magic[1] in _RUN_THEIR_BODY else skipped)(lines[body:])
    if len(filled) == 1 and _WITHOUT_PERCENT.match(lines[filled[0]].lstrip()):
        return skipped(lines)
    return list(_masked_statements(lines))


def skipped(lines: Sequence[str]) -> list[str]:
    return [_SKIPPED + _NOT_EVEN_IN_COMMENTS.sub("?", line) for line in lines]


def unmasked(line: str) -> str:
    """The line as the user wrote it. It may have been indented since it was masked."""
    code = line.lstrip()
    indent = line[: len(line) - len(code)]
    if code.startswith(_SKIPPED):
        return indent + code.removeprefix(_SKIPPED)
    if code.startswith(_TIMED):
        return indent + _TIME + code.removeprefix(_TIMED)
    return line.replace(_STATEMENT, "", 1)


def can_be_unmasked(line: str) -> bool:
    """False for a line whose mask an edit has cut through."""
    return not any(mark in unmasked(line) for mark in ("#<magic>", _SKIPPED, _TIMED))


def places(compiled: Sequence[str], cell: Sequence[str]) -> list[tuple[int, int | None]] | None:
    """Where the lines that IPython made of a masked cell, or of a part of it, stand in it. None if they do not.

    Each has its index in the cell, and the bytes by which its columns shift, or None if IPython wrote it.
    """
    wanted = [_squeezed(line.lstrip().removeprefix(_TIMED)) for line in cell]
    found: list[tuple[int, int | None]] = []
    start = 0
    for line in compiled:
        if line.strip() and _squeezed(line) in wanted[start:]:
            start = wanted.index(_squeezed(line), start) + 1
            found.append((start - 1, _code_start(cell[start - 1]) - _code_start(line)))
        elif line.strip() and "get_ipython()" not in line:
            return None
        else:
            found.append((min(start, len(cell) - 1), None))
    return found


def _squeezed(line: str) -> str:
    return "".join(line.split())


def _code_start(line: str) -> int:
    return len(line.encode()) - len(line.lstrip().removeprefix(_TIMED).lstrip().encode())


def syntax_error(lines: Sequence[str]) -> SyntaxError | None:
    """Why the lines do not parse as Python, if they do not."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse("".join(lines))
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxError(str(error) or "it is nested too deeply")
    return None


def _masked_statements(lines: Sequence[str]) -> Iterator[str]:
    """Only the start of a statement can be IPython's: elsewhere `%` and `!=` are operators, or text."""
    text = "".join(lines)
    start = statement_end = 0
    continued = False
    for line in lines:
        if continued:
            yield _SKIPPED + line
            continued = line.endswith("\\\n")
        elif start >= statement_end and (escape := _ESCAPED.match(line)):
            yield _masked_line(line[: escape.end()], line[escape.end() :])
            continued = line.endswith("\\\n")
        else:
            statement_end = statement_end if start < statement_end else _end_of_statement(text, start)
            yield line
        start += len(line)


def _masked_line(before: str, magic: str) -> str:
    timed = _TIMED + magic.removeprefix(_TIME)
    if magic.startswith(_TIME) and not before.strip() and not syntax_error([timed]):
        return before + timed
    return before + _STATEMENT + magic


def _end_of_statement(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(text)
