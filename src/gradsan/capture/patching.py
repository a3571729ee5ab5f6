"""Replacing parts of PyTorch so that the program can't tell, and putting them back."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType, TracebackType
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


def hide_from_dynamo(package: str) -> None:
    """Keep Dynamo from compiling the callbacks that PyTorch calls while compiled code runs. Costs nothing per call."""
    frames = C._dynamo.eval_frame
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(package)]
    for code in (code for module in modules for code in _code_in(module, module.__name__)):
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(code)


def _code_in(holder: object, module: str) -> Iterator[CodeType]:
    if isinstance(holder, CodeType):
        yield holder
        members: Iterable[object] = (constant for constant in holder.co_consts if isinstance(constant, CodeType))
    elif isinstance(holder, ModuleType | type):
        members = (inspect.unwrap(each) for each in vars(holder).values() if getattr(each, "__module__", "") == module)
    else:
        members = [holder.__code__] if isinstance(holder, FunctionType) else []
    for member in members:
        yield from _code_in(member, module)


def transparent(function: F, *bound: object) -> F:
    """`function`, with leading arguments bound, leaving no frame of gradsan in a traceback."""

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
