"""Replacing parts of PyTorch so that the program can't tell, and putting them back."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from gradsan.capture.internals import C
from gradsan.source.owners import Owner, owner

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = object()


class Patches:
    """A set of changes that are undone together, newest first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, holder: object, name: str, new: object) -> None:
        old = vars(holder).get(name, _ABSENT)

        def restore() -> None:
            if vars(holder).get(name) is not new:
                return  # someone has patched over ours and calls it; removing it would remove theirs
            if old is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, old)

        setattr(holder, name, new)
        self.on_undo(restore)

    def wrap(self, holder: object, name: str, around: Callable[..., Any]) -> None:
        """Route calls of `holder.name` through `around(original, *args, **kwargs)`, where this PyTorch has the name."""
        if original := getattr(holder, name, None):
            self.replace(holder, name, functools.wraps(original)(transparent(around, original)))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def untraced(function: F) -> F:
    """Keep Dynamo from compiling a callback that PyTorch calls while compiled code runs. Costs nothing per call."""
    frames = C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
    return function


def transparent(function: F, *bound: object) -> F:
    """`function`, with leading arguments bound, leaving no frame of gradsan in a traceback."""

    @untraced
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*bound, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return cast(F, call)


def hide_own_frames(error: BaseException) -> None:
    """Follow this with a bare `raise`, which adds no frame."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        if owner(entry.tb_frame.f_code.co_filename) is not Owner.GRADSAN:
            kept.append(entry)
        entry = entry.tb_next
    for above in reversed(kept):
        above.tb_next, entry = entry, above
    error.__traceback__ = entry
