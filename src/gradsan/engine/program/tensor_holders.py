"""The attributes and variables in which the program keeps its tensors, for finding their assignments in the source."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from gradsan.engine.program.reachable_tensors import is_programs_function, members_of
from gradsan.model.findings import Frame

_MOST_OBJECTS = 20_000
_DEEPEST = 16


class Held(NamedTuple):
    """A tensor, with the innermost name on the way to it that the program's own code gave."""

    tensor: Tensor
    name: str  # `self.keys` also for `self.keys[0]`; empty if the way led only through containers
    near: tuple[Frame, ...]  # a line of each class or function whose code may assign that name


def held_by(roots: Iterable[tuple[object, str, tuple[Frame, ...]]]) -> Iterator[Held]:
    """Each tensor in or below the roots, nearest first. A root comes with its own name and where that is known."""
    waiting = deque((*root, 0) for root in roots)
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        value, name, near, depth = waiting.popleft()
        if issubclass(type(value), Tensor):
            yield Held(value, name, near)  # type: ignore[arg-type]
        elif depth < _DEEPEST and id(value) not in seen:
            seen.add(id(value))
            code, prefix = lines_in(value), "" if type(value) is FunctionType else "self."
            for _, key, member in members_of(value):
                own = (prefix + key, code) if code and isinstance(key, str) else (name, near)
                waiting.append((member, *own, depth + 1))


def lines_in(value: Any) -> tuple[Frame, ...]:
    """A line of the function, or of each of the object's classes, as far as they are not PyTorch's or Python's."""
    methods: Iterator[Any] = (
        next(filter(is_programs_function, vars(base).values()), None) for base in type(value).__mro__
    )
    functions = filter(is_programs_function, [value] if type(value) is FunctionType else methods)
    return tuple(Frame(function.__code__.co_filename, function.__code__.co_firstlineno) for function in functions)
