"""Holds places in the source against the lines of one traceback."""

import ast
import os
from collections.abc import Sequence
from enum import Enum, auto

from gradsan.model.findings import Frame, Site
from gradsan.source import files, magics
from gradsan.source.nodes import FUNCTIONS
from gradsan.source.owners import Owner, owner
from gradsan.source.sites import shown, site_of
from gradsan.static.graph import CallPath, calls_to


class Match(Enum):
    """Whether a call in the source is the one in which the traceback ends."""

    SAME = auto()
    OTHER = auto()
    UNKNOWN = auto()


class LoggedLines:
    """The frames of one traceback. Those that were found in a file on this machine are `local`."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.frames = shown(frames)
        self.local = [frame for frame in self.frames if _is_in_local_file(frame)]
        self._quoted = [frame.text for frame in self.frames if frame.text and frame not in self.local]
        self._bodies = [(frame, _body_lines(frame)) for frame in self.local]
        own = [frame for frame in self.frames if owner(frame.file) is Owner.PROJECT]
        self._ends_locally = bool(own) and own[-1] in self.local

    def site(self, label: str, op: str = "") -> list[Site]:
        """The line at which the traceback ends, if it has any."""
        site = site_of(self.frames, label=label, op=op)
        return [site] if site else []

    def has(self, place: CallPath) -> bool:
        """Whether the place is one of the lines. Pasted code has other line numbers, so its text decides."""
        first, last = place.node.lineno, place.node.end_lineno or 0
        if any(frame.file == place.file and first <= frame.line <= last for frame in self.local):
            return True
        texts = files.lines(place.file)[first - 1 : last] if self._quoted else ()
        return any(quotes(quoted, text) for quoted in self._quoted for text in texts)

    def passes_through(self, place: CallPath | None) -> bool:
        """Whether the place, or a call that led to it, is one of the lines."""
        return any(map(self.has, calls_to(place)))

    def match(self, place: CallPath | None) -> Match:
        """Each call on the way counts, which tells apart the callers of one helper."""
        calls = list(calls_to(place))
        if not calls:
            return Match.UNKNOWN
        if not self.has(calls[0]):
            return Match.OTHER if self._ends_locally else Match.UNKNOWN
        return Match.OTHER if any(self._frames_around(call) and not self.has(call) for call in calls) else Match.SAME

    def runs_above(self, place: CallPath) -> bool:
        """Whether a function of the traceback gets to the place from a line above the one at which it stopped."""
        for call in calls_to(place):
            if frames := self._frames_around(call):
                return not self.has(call) and any(call.node.lineno < frame.line for frame in frames)
        return False

    def is_in_function(self, place: CallPath) -> bool:
        return bool(self._frames_around(place))

    def side_taken(self, branch: ast.AST, file: str) -> bool | None:
        """The side of an `if` that holds a line of the traceback, if just one does."""
        if not isinstance(branch, ast.If):
            return None
        sides = [
            side
            for side, body in ((True, branch.body), (False, branch.orelse))
            if body
            and any(f.file == file and body[0].lineno <= f.line <= (body[-1].end_lineno or 0) for f in self.local)
        ]
        return sides[0] if len(sides) == 1 else None

    def _frames_around(self, place: CallPath) -> list[Frame]:
        name = place.function.rpartition(".")[2]
        return [
            frame
            for frame, lines in self._bodies
            if frame.file == place.file and place.node.lineno in lines and frame.function.rpartition(".")[2] == name
        ]


def is_in_constructor(place: CallPath) -> bool:
    return any(call.function.endswith("__init__") for call in calls_to(place))


def quotes(quoted: str, line: str) -> bool:
    """Whether a traceback's text is this line, whose end it may have lost."""
    return "".join(magics.unmasked(line).split()).startswith("".join(quoted.split()))


def _is_in_local_file(frame: Frame) -> bool:
    lines = files.lines(frame.file) if os.path.isfile(frame.file) else []
    return 0 < frame.line <= len(lines) and quotes(frame.text, lines[frame.line - 1])


def _body_lines(frame: Frame) -> range:
    """The lines of the function that holds the frame, or of its file."""
    functions = [node for node in files.nodes_at(frame) if isinstance(node, FUNCTIONS)]
    if not functions:
        return range(len(files.lines(frame.file)) + 1)
    return range(functions[-1].lineno, (functions[-1].end_lineno or 0) + 1)
