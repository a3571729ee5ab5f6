"""The numbers, flags and lengths that a checkpointed function can reach, in forward and when it runs again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradsan.detectors.node_error.diagnose.state_changes import StateChange
from gradsan.engine.program.reachable_tensors import is_programs_function, members_of
from gradsan.engine.program.stacks import Stack
from gradsan.model.findings import Frame

_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({list, dict, set})
_MOST_OBJECTS = 500
_DEEPEST = 6

State = dict[tuple[int, Any], object]  # by the container's id and the key


class _Length(int):
    def __repr__(self) -> str:
        return f"of length {int(self)}"


class _AnyTensor:
    def __repr__(self) -> str:
        return "a tensor"


_TENSOR = _AnyTensor()


class Region:
    """One checkpointed call. It holds only what PyTorch's own record of the call holds."""

    def __init__(
        self, function: object, args: object, stack: Stack, on_rerun: Callable[["Region"], None], *, is_early: bool
    ) -> None:
        self.stack, self._roots, self._on_rerun = stack, (function, args), on_rerun
        self._before = self._state() if is_early else None  # reading it costs as much as a small layer
        self._ended_by: object = None  # stands for the error that its latest recomputation ended with

    def forward_ended(self, saved: Sequence[object]) -> None:
        if saved:  # a reentrant checkpoint may offload its arguments
            self._roots = (self._roots[0], None)

    def recomputing(self, scope: ExitStack, rerun: object) -> None:
        self._on_rerun(self)
        scope.push(self._ended)

    def _ended(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended_by = kind, id(error)

    def has_raised(self, error: BaseException) -> bool:
        """Whether the error came out of the function itself, when it ran again."""
        return self._ended_by == (type(error), id(error))

    def changes(self) -> list[StateChange]:
        """What differs by now, after the function has run again. Without the old values, all that may differ."""
        now = self._state()
        if self._before is None:
            return list({name: StateChange(name, "", repr(value)) for (_, name), value in now.items()}.values())
        differing = [(key, old) for key, old in self._before.items() if key in now and repr(now[key]) != repr(old)]
        return [StateChange(key[1], repr(old), repr(now[key])) for key, old in differing]

    def functions(self) -> list[Frame]:
        """Where the functions that it can reach start, without PyTorch's."""
        values = [self._roots[0], *(value for _, _, value in self._members())]
        values += [getattr(type(value), "forward", None) for value in values if issubclass(type(value), Module)]
        codes = dict.fromkeys(value.__code__ for value in filter(is_programs_function, values))
        return [Frame(code.co_filename, code.co_firstlineno) for code in codes]

    def _state(self) -> State:
        state: State = {}
        for container, key, value in self._members():
            if type(key) is str:
                if (kind := type(value)) in _SCALARS:
                    state[id(container), key] = value
                elif kind in _CONTAINERS:
                    state[id(container), key] = _Length(len(value))
                elif issubclass(kind, Tensor):
                    state[id(container), key] = _TENSOR
        return state

    def _members(self) -> Iterator[tuple[Any, Any, Any]]:
        waiting: list[tuple[Any, int]] = [(self._roots, 0)]
        seen: set[int] = set()
        while waiting and len(seen) < _MOST_OBJECTS:
            parent, depth = waiting.pop()
            if is_module := issubclass(type(parent), Module):
                yield vars(parent), "training", parent.training
            for member in members_of(parent):
                yield member
                kind = type(value := member[2])
                if not (kind in _SCALARS or id(value) in seen or issubclass(kind, Tensor | type | ModuleType)):
                    seen.add(id(value))
                    if depth < _DEEPEST:
                        waiting.append((value, 2 if is_module and issubclass(kind, Module) else depth + 1))
