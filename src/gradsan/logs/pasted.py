"""The code that was pasted among prose and tracebacks, as a source file with the paste's own line numbers."""

import re
from collections.abc import Sequence

from gradsan.source import files, magics

_STARTS_CODE = re.compile(
    r"\s*(?:(?:class|def|for|if|with|while|import|from|return|try)\b|@\w|[\w.\[\]:, ]+?[-+*/]?= *[^=\s]|[\w.]+[(\[])"
)
_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")  # forums curl them
_LONGEST_BLOCK = 1500
_ATTEMPTS = 600  # parses for a whole paste


def register(name: str, lines: Sequence[str]) -> bool:
    """Makes the code readable under `name`, with all other lines empty. Returns whether there is any."""
    text = [line.translate(_QUOTES).expandtabs(4) for line in lines]
    code = ["\n"] * len(text)
    start, attempts = 0, _ATTEMPTS
    while start < len(text) and attempts > 0:
        in_traceback = start > 0 and 'File "' in text[start - 1]
        block = _block_at(text, start) if not in_traceback and _STARTS_CODE.match(text[start][:200]) else []
        while block and attempts > 0 and (error := magics.syntax_error(block)):
            attempts -= 1
            block = block[: min(error.lineno or 1, len(block)) - 1]
        if attempts > 0:
            code[start : start + len(block)] = block
        start += len(block) or 1
    files.remember(name, code)
    return any(map(str.strip, code))


def _block_at(text: Sequence[str], start: int) -> list[str]:
    """The lines up to the first that is indented less, without that indentation."""
    indent = len(text[start]) - len(text[start].lstrip())
    block = []
    for line in text[start : start + _LONGEST_BLOCK]:
        if line[:indent].strip() or line.lstrip().startswith(("```", 'File "')):
            break
        block.append(line[indent:] + "\n")
    return block
