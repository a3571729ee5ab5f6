"""A passage as clean lines, each with the rank that printed it."""

import re
from typing import NamedTuple

_ESCAPES = re.compile(
    r"(?:\x1b|\\x1b|\\u001b|\\033|#033|\ufffd|\^\[)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff]")
_BRACKETED = r"\[(?:rank|default)(\d{1,6})\]: ?"
_GLUED = re.compile(r"(?<=[^\s\]:])(?=\[(?:rank|default)\d{1,6}\]:)")
_LOST_BREAK = re.compile(r'(?=File "|Traceback \(most|\(function |\(Triggered|\bRuntimeError|\^\^\^+ )')
# torchrun, srun, mpirun, Ray, a rendered R page, pytest and a quoted reply.
_PREFIX = re.compile(
    rf"(?:[^\[\n]{{0,48}}?{_BRACKETED}| {{0,4}}(\d{{1,5}}): (?=.)|"
    r"\[\d+,(\d{1,6})\]<std\w+>:|\((\w+ pid=\d+)[^)]*\) |#> ?|E {3}|> ?)"
)
_LONGEST_LINE = 4000  # only its end is read, where a message follows a progress bar


class Line(NamedTuple):
    text: str
    process: str  # empty if no prefix names one

    @property
    def rank(self) -> int | None:
        return int(self.process) if self.process.isdecimal() else None


def cleaned(passage: str) -> list[str]:
    """The lines as an editor numbers them, without colours or control characters."""
    text = _ESCAPES.sub("", passage).replace("\r\n", "\n").replace("\xa0", " ")
    lines = text.split("\n") if "\n" in text.rstrip() else text.split("\r")
    return [line if line.isprintable() else _CONTROLS.sub("", line.rstrip("\r").replace("\r", " ")) for line in lines]


def attributed(lines: list[str]) -> list[Line]:
    """Without their prefixes. Ranks that wrote into each other's lines are parted."""
    found = []
    for line in lines:
        if "\\n" in line and 'File \\"' in line:  # a traceback in a JSON string
            found += attributed(line.replace('\\"', '"').split("\\n"))
            continue
        if line.count('File "') > 1 and "]:" not in line:  # a paste that lost its line breaks
            found += [Line(part[:_LONGEST_LINE], "") for part in _LOST_BREAK.split(line)]
            continue
        line = line[-_LONGEST_LINE:]
        for part in _GLUED.split(line) if "]:" in line else (line,):
            process, start = "", 0
            while prefix := _PREFIX.match(part, start):
                process, start = next(filter(None, prefix.groups()), process), prefix.end()
            found.append(Line(part[start:], process))
    return found
