"""Finds the variables and attributes of the running program that hold a graph, and the optimizers among them.

The search runs none of the program's code, and its result keeps no tensor or node alive.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, ModuleList, Sequential
from torch.optim import Optimizer

from gradsan.engine import compat
from gradsan.engine.program import graph, stacks
from gradsan.engine.program.reachable_tensors import INERT, MODULE_MACHINERY, attributes_of, is_programs_function
from gradsan.model.findings import Frame
from gradsan.model.variables import Variable
from gradsan.source.owners import Owner, owner

_MOST_OBJECTS = 5000
_DEEPEST = 4  # through plain objects and containers; modules nest freely
_NESTING = 3  # of the containers in one variable
_ITEMS = 16  # from each end of a container, which may be a replay buffer
_INERT = INERT - {ModuleType} | {FunctionType}  # a module's variables may hold a graph
_UNRESOLVED = Frame("", 0)


class Holder(NamedTuple):
    variable: Variable  # without its frame, which is slow to resolve
    stack: stacks.Stack
    nodes: frozenset[int]  # the sequence numbers of the nodes that made its tensors

    @property
    def key(self) -> tuple[object, str]:
        return self.stack[0], self.variable.path

    def resolved(self, **details: Any) -> Variable:
        return replace(self.variable, frame=stacks.resolve(self.stack)[-1], **details)


@dataclass
class Owners:
    holders: list[Holder] = field(default_factory=list)
    trained: list[frozenset[int]] = field(default_factory=list)  # for each optimizer, the ids of its weights

    def layouts(self) -> dict[str, str]:
        """As in `Finding.graph_holders`."""
        layouts = {}
        for variable, (code, _, _), _ in reversed(self.holders):
            if not (variable.model or variable.classes):  # a result in a dictionary or a distribution
                layouts[f"{code.co_name}:{variable.root}"] = "other"
            layouts[variable.attribute or f"{code.co_name}:{variable.path}"] = variable.layout
        return layouts


class _Place(NamedTuple):
    """A value, and the way to it from a frame."""

    value: Any
    path: str
    depth: int = 0
    holder: Any = None  # the object whose attribute it is, or is an entry of
    attribute: str = ""
    model: str = ""


def find(frame: FrameType | None) -> Owners:
    """An object is named from the innermost of the project's frames that reaches it."""
    found = Owners()
    frames = [(owner(live.f_code.co_filename), live) for live in stacks.live_frames(frame)]
    own = [live for whose, live in frames if whose is Owner.PROJECT]
    seen = {id(live.f_globals) for live in own}  # a notebook's shell leads to them again, under names of its own
    scopes = [(live, _locals(live) | _globals_named(live)) for live in own]
    scopes += [(live, _of_training(_locals(live))) for whose, live in frames if whose is Owner.LIBRARY]
    with compat.no_torch_function():
        for live, variables in scopes:
            for place in _reachable(variables, seen):
                if _is(place.value, Optimizer):
                    found.trained.append(weights_of(place.value))
                elif nodes := frozenset(_nodes_in(place.value)):
                    found.holders.append(Holder(_variable(place, live), (live.f_code, live.f_lasti, None), nodes))
    return found


def weights_of(optimizer: Optimizer) -> frozenset[int]:
    return frozenset(id(weight) for group in vars(optimizer).get("param_groups", ()) for weight in group["params"])


def _locals(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Before 3.13, `f_locals` fills the one dictionary that `locals()` returns, and the frame then keeps its values.
    if not {"locals", "vars"}.isdisjoint(code.co_names):
        return {}
    snapshot = frame.f_locals
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return {name: snapshot.pop(name) for name in names if name in snapshot}


def _globals_named(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    names = (name for name in code.co_names if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars))
    return {name: frame.f_globals[name] for name in names if name in frame.f_globals}


def _of_training(variables: dict[str, Any]) -> dict[str, Any]:
    """A library's other objects lead to the whole of a test runner or a trainer."""
    return {name: value for name, value in variables.items() if _is(value, (Tensor, Module, Optimizer, tuple, list))}


def _is(value: object, kind: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kind)  # `isinstance` would wake lazy proxies


def _reachable(variables: dict[str, Any], seen: set[int]) -> Iterator[_Place]:
    """Nearest first. A value is given under each of its names, and searched under the first."""
    waiting = deque(_Place(value, name) for name, value in variables.items() if not name.startswith("__"))
    while waiting:
        place = waiting.popleft()
        if type(place.value) in _INERT:
            continue
        if not _is_record(place.value):
            yield place
        if id(place.value) not in seen and len(seen) < _MOST_OBJECTS and not _is(place.value, Tensor):
            seen.add(id(place.value))
            if place.depth < _DEEPEST or _is(place.value, Module):
                waiting.extend(_members(place))


def _is_record(value: Any) -> bool:
    """Whether it is a dictionary whose entries are variables of their own."""
    return _is(value, dict) and all(type(key) is str for key, _ in _entries(value))


def _members(place: _Place) -> Iterator[_Place]:
    value, path, depth = place.value, place.path, place.depth + 1
    if _is(value, (dict, list, tuple)):
        is_record = _is_record(value)
        for key, item in _entries(value):
            if is_record:
                end = _entry(place, key)
                start = path.removesuffix(place.attribute)
                yield _Place(item, start + end, depth, place.holder, end if place.attribute else "", place.model)
            elif type(key) in (int, str) and not _is(item, (Tensor, list, tuple)):
                yield _Place(item, f"{path}[{key!r}]", depth)
        return
    attributes, model = dict(attributes_of(value)), place.model
    if _is(value, Module):
        children = attributes.get("_modules", {})
        attributes = {name: attributes[name] for name in attributes if name not in MODULE_MACHINERY}
        attributes |= vars(value).get("_buffers", {})
        depth, model = min(depth, 2), model or path
        is_sequence = _is(value, (Sequential, ModuleList))
        for position, (name, child) in enumerate(list(children.items())):
            by_name = f".{name}" if name.isidentifier() else f'.get_submodule("{name}")'
            step = f"[{position}]" if is_sequence and not name.isidentifier() else by_name
            yield _Place(child, path + step, depth, model=model)
    elif _is(value, Optimizer):  # it may wrap another
        attributes = {name: member for name, member in attributes.items() if _is(member, Optimizer)}
    elif type(value) is ModuleType:
        file = vars(value).get("__file__")
        attributes = dict(vars(value)) if type(file) is str and owner(file) is Owner.PROJECT else {}
    for name, member in attributes.items():
        if type(member) not in _INERT and type(name) is str and name.isidentifier() and not name.startswith("__"):
            yield _Place(member, f"{path}.{name}", depth, value, f".{name}", model)


def _entry(record: _Place, key: object) -> str:
    """`.v` where a class serves `self.v` from a dictionary, and otherwise the dictionary's own name with `["v"]`."""
    methods = [method for kind in type(record.holder).__mro__ for method in _own_methods(kind)]
    serves = {"__getattr__", "__setattr__"} <= {method.__name__ for method in methods}
    if serves and any(key in method.__code__.co_names for method in methods):
        return f".{key}"
    text = repr(key) if type(key) is str else "..."
    return record.attribute + (f'["{key}"]' if text == f"'{key}'" and '"' not in text else f"[{text}]")


def _entries(container: Any) -> list[tuple[Any, Any]]:
    """The first and the last."""
    if _is(container, dict):
        items = dict.items(container)
        return list(dict([*islice(items, _ITEMS), *islice(reversed(items), _ITEMS)]).items())
    kind: Any = next((kind for kind in (list, tuple, deque) if _is(container, kind)), None)
    length = kind.__len__(container) if kind else 0
    positions = sorted({*range(length)[:_ITEMS], *range(length)[-_ITEMS:]})
    return [(at, kind.__getitem__(container, at)) for at in positions]


def _nodes_in(value: Any, nesting: int = _NESTING) -> Iterator[int]:
    if _is(value, Tensor):
        if (node := graph.node_of(value)) is not None:
            yield graph.number(node)
    elif nesting and type(value) not in _INERT:
        for _, item in _entries(value):
            yield from _nodes_in(item, nesting - 1)


def _layout(value: Any, nesting: int = _NESTING) -> str:
    if _is(value, Tensor):
        return "tensor"
    kind = "namedtuple" if _is(value, tuple) and hasattr(type(value), "_make") else type(value).__name__
    if kind not in ("list", "tuple", "namedtuple", "dict", "deque") or not nesting:
        return "other"
    layouts = {_layout(item, nesting - 1) for _, item in _entries(value)}
    return f"{kind} {layouts.pop() if len(layouts) == 1 else 'other'}"


def _variable(place: _Place, frame: FrameType) -> Variable:
    rows = [item for _, item in _entries(place.value) if _is(item, tuple)]
    fields = {
        at for row in rows for at, item in _entries(row) if _is(item, Tensor) and any(True for _ in _nodes_in(item))
    }
    is_scalar = _is(place.value, Tensor) and place.value.numel() == 1
    variable = Variable(
        place.path, _layout(place.value), _UNRESOLVED, is_scalar=is_scalar, fields=tuple(sorted(fields))
    )
    if not place.attribute:
        return variable
    kind = type(place.holder)
    methods = [(base, method.__code__) for base in kind.__mro__ for method in islice(_own_methods(base), 1)]
    is_frozen = getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
    return replace(
        variable,
        layout="other" if is_frozen else variable.layout,
        attribute=place.attribute,
        classes=tuple(Frame(code.co_filename, code.co_firstlineno, function=base.__name__) for base, code in methods),
        class_name=next(_names_of(kind, frame.f_globals), ""),
        model=place.model if _is(place.holder, Module) else "",
        is_buffer=place.attribute[1:] in vars(place.holder).get("_buffers", ()),
    )


def _own_methods(kind: type) -> Iterator[FunctionType]:
    """Those that the class's own source defines, unless it is PyTorch's."""
    for member in vars(kind).values():
        if is_programs_function(member) and member.__code__.co_qualname.startswith(kind.__qualname__):
            yield member


def _names_of(kind: type, scope: dict[str, Any]) -> Iterator[str]:
    for name, value in list(scope.items()):
        if value is kind:
            yield name
        elif type(value) is ModuleType and vars(value).get(kind.__name__) is kind:
            yield f"{name}.{kind.__name__}"
