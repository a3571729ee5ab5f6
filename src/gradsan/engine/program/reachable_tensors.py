"""The tensors that a function can read without being passed them: its module's state, its closure, its globals."""

from dataclasses import dataclass, field
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor
from torch.nn import Module

from gradsan.engine.compat import NormBase
from gradsan.source.owners import Owner, owner

_MOST_OBJECTS = 5000
_LONGEST_CONTAINER = 512  # longer ones are data sets and logs
_DEEPEST = 4  # through plain objects and containers; modules nest freely
INERT = frozenset({type(None), bool, int, float, complex, str, bytes, type, ModuleType})
_CONTAINERS = (dict, list, tuple)
MODULE_MACHINERY = frozenset(vars(Module()))


class Binding(NamedTuple):
    """A place that holds a value, and may be given another. Reading it runs no code of a container's subclass."""

    container: Any  # a mapping, a sequence or a cell
    key: Any
    name: str

    def get(self) -> Any:
        container, key, _ = self
        try:
            if (kind := _builtin_of(container)) is None:
                return container.cell_contents if type(container) is CellType else None
            return dict.get(container, key) if kind is dict else kind.__getitem__(container, key)
        except (LookupError, ValueError):
            return None

    def set(self, value: object) -> None:
        if type(self.container) is CellType:
            self.container.cell_contents = value
        else:
            self.container[self.key] = value


@dataclass
class Reach:
    """What a function can read."""

    tensors: list[tuple[Binding, Tensor]] = field(default_factory=list)
    modules: list[Module] = field(default_factory=list)
    is_whole: bool = True  # the search was not cut short


def within_reach(*roots: object) -> Reach:
    reach = Reach()
    waiting: list[tuple[Any, int]] = [(roots, 0)]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        parent, depth = waiting.pop()
        for container, key, value in members_of(parent):
            if type(value) in INERT or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                reach.tensors.append((Binding(container, key, key if isinstance(key, str) else ""), value))
            elif issubclass(type(value), Module):
                reach.modules.append(value)
                waiting.append((value, min(depth, 2)))
            elif depth < _DEEPEST + 2:
                waiting.append((value, depth + 1))
    reach.is_whole = not waiting
    return reach


def free_variables(function: FunctionType) -> list[Binding]:
    """The closure's cells, and the globals that the function names."""
    code, scope = function.__code__, function.__globals__
    cells = [Binding(cell, name, name) for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)]
    if owner(code.co_filename) is not Owner.PROJECT:
        return cells
    return cells + [Binding(scope, name, name) for name in _names_in(code) if name in scope]


def members_of(parent: Any) -> list[tuple[Any, Any, Any]]:
    kind = type(parent)
    if issubclass(kind, Module):
        return _module_members(parent)
    if kind is FunctionType:
        members = [(binding.container, binding.key, binding.get()) for binding in free_variables(parent)]
        return [*members, (None, None, parent.__defaults__)]
    if kind is MethodType:
        return _items((parent.__self__, parent.__func__))
    if kind is partial:
        return _items((parent.func, parent.args, parent.keywords))
    if builtin := _builtin_of(parent):
        return _items(parent) if builtin.__len__(parent) <= _LONGEST_CONTAINER else []
    return members_of(attributes_of(parent)) if str(kind.__module__).partition(".")[0] != "torch" else []


def attributes_of(value: object) -> dict[str, Any]:
    """Runs none of the object's own code. Classes, modules and functions count as having none."""
    if type(value).__module__ == "builtins" or issubclass(type(value), type):
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def is_programs_function(value: object) -> TypeGuard[FunctionType]:
    """Whether it is a function from the project or a library, and not from PyTorch or Python."""
    return type(value) is FunctionType and owner(value.__code__.co_filename) in (Owner.PROJECT, Owner.LIBRARY)


def _module_members(module: Module) -> list[tuple[Any, Any, Any]]:
    state = vars(module)
    members: list[tuple[Any, Any, Any]] = [(state, name, state[name]) for name in state.keys() - MODULE_MACHINERY]
    only_writes_buffers = state.get("training") and issubclass(type(module), NormBase)
    is_scripted = type(module).__module__.startswith("torch.jit")  # its tables are in C++
    for name in ("_parameters", "_modules") if only_writes_buffers else ("_parameters", "_modules", "_buffers"):
        members += _items(dict(state[name].items()) if is_scripted and name in state else state.get(name))
    forward = getattr(type(module), "forward", None)
    if type(forward) is FunctionType and owner(forward.__code__.co_filename) is Owner.PROJECT:
        members.append((None, None, forward))
    return members


def _items(container: Any) -> list[tuple[Any, Any, Any]]:
    if (kind := _builtin_of(container)) is None or not kind.__len__(container):
        return []
    pairs = list(dict.items(container)) if kind is dict else enumerate(kind.__iter__(container))
    return [(container, key, value) for key, value in pairs]


def _builtin_of(container: object) -> Any:
    """The built-in container whose methods read this one. DeepSpeed's own `__getitem__` would gather a weight."""
    if (kind := type(container)) in _CONTAINERS:
        return kind
    return next((each for each in _CONTAINERS if issubclass(kind, each)), None)


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*nested)
