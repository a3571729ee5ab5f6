"""Call stacks, taken cheaply on every save and resolved to source only when there is something to report."""

import re
from collections.abc import Iterator
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from gradsan.engine.compat import MODULE_CALL, WRAPPED_MODULE_CALL
from gradsan.model.findings import Frame
from gradsan.source import files
from gradsan.source.owners import Owner, owner

# (code, instruction offset, the callers' stack). It holds no frame, so it keeps none of the program's objects alive.
Stack = tuple[CodeType, int, Any]

# Part of the function that holds it, as Python 3.12 and later show it.
_COMPREHENSION = re.compile(r"(\.<locals>)?\.?<(listcomp|dictcomp|setcomp|genexpr)>")
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR


class Callers(tuple[Any, ...]):
    """A frame's callers, remembered in its `f_trace`, the one slot that lives exactly as long as the frame.

    They can't change while the frame runs, so each frame is walked once, however deep the program is.
    """

    __slots__ = ()

    def __call__(self, *event: object) -> None:
        """Python calls `f_trace` if tracing starts later."""


def stack_of(frame: FrameType) -> Stack:
    callers = frame.f_trace
    return frame.f_code, frame.f_lasti, callers if type(callers) is Callers else callers_of(frame)


def callers_of(frame: FrameType) -> Callers:
    """Leaves out the two frames by which PyTorch calls a module's `forward`."""
    unknown: Any = None  # the frames passed on the way up, as a linked list
    while True:
        above = frame.f_back
        while above is not None and ((code := above.f_code) is MODULE_CALL or code is WRAPPED_MODULE_CALL):
            above = above.f_back
        if above is None:
            callers = Callers()
            break
        if type(known := above.f_trace) is Callers:
            callers = Callers((code, above.f_lasti, known))
            break
        unknown, frame = (frame, unknown), above
    while True:
        if frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = callers
        if unknown is None:
            return callers
        callers = Callers((frame.f_code, frame.f_lasti, callers))
        frame, unknown = unknown


def graft(frame: FrameType, callers: Stack) -> None:
    """Make stacks taken below the frame read as if `callers` had called it."""
    frame.f_trace = Callers(callers)


def identity(stack: Stack | None) -> int:
    """Equal for equal stacks, and 0 for none. Hashing a code object is slow, and its id may be used again."""
    key: list[object] = []
    while stack:
        code, offset, stack = stack
        key += code.co_filename, code.co_firstlineno, offset
    return hash(tuple(key)) if key else 0


def live_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def resolve(stack: Stack | None) -> tuple[Frame, ...]:
    """Outermost first, without gradsan's frames."""
    frames: list[Frame] = []
    in_comprehension = False
    while stack:
        code, offset, stack = stack
        if owner(code.co_filename) is not Owner.GRADSAN:
            frame = _frame_at(code, offset, code.co_filename)
            if not (in_comprehension and frame.function == frames[-1].function):
                frames.append(frame)
            in_comprehension = bool(_COMPREHENSION.search(code.co_name))
    return tuple(reversed(frames))


@lru_cache(maxsize=4096)
def _frame_at(code: CodeType, offset: int, file: str) -> Frame:  # code from two files can compare equal
    line, end_line, start, end = next(islice(code.co_positions(), max(offset, 0) // 2, None))
    line = line or code.co_firstlineno
    function = _COMPREHENSION.sub("", code.co_qualname) or "<module>"
    if end_line is None or start is None or end is None or owner(file) not in (Owner.PROJECT, Owner.LIBRARY):
        return Frame(file, line, function=function)
    columns = files.column(file, line, start), files.column(file, end_line, end)
    return Frame(file, line, columns[0], end_line, columns[1], function)
