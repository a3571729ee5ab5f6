"""The values that a program has when it is read and not run."""

import ast
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from gradsan.static.graph import CallPath, Grad, History, Save, Tensor
from gradsan.static.project import Definition, Source

ROUNDS = 2  # of a loop whose length is unknown: enough for one round to overwrite what another saved
SPREAD = "**"  # the keyword under which a call holds an unknown dictionary of further arguments


@dataclass(slots=True, eq=False)
class Const:
    """A value that is known exactly."""

    value: Any
    loose: bool = False  # an index in a loop that was cut short, which must not be compared with the loop's end


class Span(NamedTuple):
    """A slice, as the value of a `Const`."""

    start: Any
    stop: Any
    step: Any


@dataclass(slots=True, eq=False)
class Seq:
    """The items of a list, a tuple or any other iterable."""

    items: "list[Value]" = field(default_factory=list)
    exact: bool = True  # else the real one may be longer
    ahead: list[Save] | None = None  # for an iterator, the saves that it would make only as its items are asked for
    longest: int | None = None  # a deque's `maxlen`
    kind: Literal["list", "tuple", ""] = ""  # empty for any other iterable

    def like(self, items: "list[Value]", exact: bool = True) -> "Seq":
        """A new one of the same type, with items that come from this one's."""
        return Seq(items, self.exact and exact, kind=self.kind)


@dataclass(slots=True, eq=False)
class Map:
    """A dictionary."""

    items: "dict[Hashable, Value]" = field(default_factory=dict)
    exact: bool = True
    missing: "Value | None" = None  # what a `defaultdict` calls for a new key


@dataclass(slots=True, eq=False)
class Ref:
    """Something outside the project, by its dotted name."""

    name: str


@dataclass(slots=True, eq=False)
class Scope:
    """The variables of a module, or of one call of a function."""

    source: Source
    parent: "Scope | None" = None
    function: str = "<module>"
    caller: CallPath | None = None
    owner: "Class | None" = None  # for `super()`
    receiver: "Value | None" = None
    names: "dict[str, Value]" = field(default_factory=dict)
    outer_names: tuple[str, ...] = ()  # declared `global` or `nonlocal`
    yielded: Seq | None = None
    on_yield: "Callable[[Value], None] | None" = None

    def at(self, node: ast.expr | ast.stmt) -> CallPath:
        return CallPath(self.source.file, node, self.function, self.caller)


@dataclass(slots=True, eq=False)
class Function:
    """A function of the project's."""

    node: Definition | ast.Lambda
    closure: Scope
    name: str
    owner: "Class | None" = None
    is_wrapped: bool = False  # the project's decorators have been applied, and call this
    on_yield: "Callable[[Value], None] | None" = None  # for a context manager, runs the body of the `with`


@dataclass(slots=True, eq=False)
class Class:
    """A class of the project's."""

    node: ast.ClassDef
    closure: Scope
    lineage: "list[Class]" = field(default_factory=list)  # itself, then its bases in the project
    foreign: list[str] = field(default_factory=list)  # the dotted names of its other bases
    members: dict[str, ast.stmt] = field(default_factory=dict)
    attributes: "dict[str, Value]" = field(default_factory=dict)  # the values of those that were read or assigned

    @property
    def is_autograd_function(self) -> bool:
        return any(base.endswith("Function") for base in self.foreign)


@dataclass(slots=True, eq=False)
class Instance:
    """An object of a project's class, a torch.nn layer, or both."""

    cls: Class | None
    kind: str  # the torch.nn class that it is or extends, as in `nn.Linear`; empty if it is no module
    built_at: CallPath
    attributes: "dict[str, Value]" = field(default_factory=dict)
    children: Seq = field(default_factory=Seq)  # of a Sequential, a ModuleList or a named tuple
    hooked: CallPath | None = None  # where it was given a backward hook
    # Functions that run before and after its `forward`. Each is alone in a list, which its handle empties.
    forward_hooks: tuple[tuple[Literal["before", "after"], Seq], ...] = ()
    doubtful: bool = False  # it was built in a loop under an unknown condition, which other rounds may not share
    called: bool = False
    in_sequential: bool = False

    def defines(self, name: str) -> bool:
        """Whether one of its classes in the project has a member of this name."""
        return self.cls is not None and any(name in owner.members for owner in self.cls.lineage)


@dataclass(slots=True, eq=False)
class Optimizer:
    """One of torch.optim's optimizers. Without parameters, it may step any."""

    name: str
    parameters: list[Tensor]
    fused: bool = False

    @property
    def groups(self) -> Seq:
        return Seq([Map({"params": Seq([*self.parameters], exact=False, kind="list")}, exact=False)], kind="list")


@dataclass(slots=True, eq=False)
class Partial:
    """A callable with some arguments given. A bound method is one."""

    callee: "Value"
    args: "list[Value]"
    kwargs: "dict[str, Value]" = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Super:
    """What `super()` returns in a method of the class `after`."""

    receiver: Instance
    after: Class


@dataclass(slots=True, eq=False)
class GradMode:
    """A context manager that sets whether gradients are recorded. None leaves that in doubt."""

    enabled: bool | None
    hooks: bool = False  # it installs saved-tensor hooks
    outer: bool = True  # if it was entered without `with`: whether gradients were recorded before


Value: TypeAlias = (
    Tensor | Const | Seq | Map | Ref | Scope | Function | Class | Instance | Optimizer | Partial | Super | GradMode
)
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)


@dataclass(slots=True)
class Call:
    """The place and the arguments of a call."""

    at: CallPath
    args: list[Value] = field(default_factory=list)
    kwargs: dict[str, Value] = field(default_factory=dict)
    open_ended: bool = False  # it also has `*args` or `**kwargs` whose contents are unknown

    def get(self, index: int, name: str, default: Value = NONE) -> Value:
        return self.args[index] if 0 <= index < len(self.args) else self.kwargs.get(name, default)

    def after(self, *first: Value) -> "Call":
        return Call(self.at, [*first, *self.args], self.kwargs, self.open_ended)

    def tensors(self) -> list[Tensor]:
        return [tensor for value in (*self.args, *self.kwargs.values()) for tensor in tensors_in(value)]


def const(value: Any) -> Const:
    """A known value. `None`, `True` and `False` are one object each, so that they can be told by `is`."""
    return NONE if value is None else TRUE if value is True else FALSE if value is False else Const(value)


def tuple_of(*items: Value, exact: bool = True) -> Seq:
    return Seq([*items], exact, kind="tuple")


def bound(receiver: Value, method: str) -> Partial:
    """A method that the project does not define, as a value."""
    return Partial(Ref("<bound>"), [receiver, Const(method)])


def unknown() -> Tensor:
    """A value of which nothing is known. It may be a tensor that requires grad."""
    return Tensor(History(Grad.MAYBE))


def number() -> Tensor:
    """An unknown size, flag or text."""
    return Tensor(dtype="number")


def about(value: Value, question: Hashable) -> Tensor:
    """A plain value that follows from another, such as its length. Asking again gives the same one."""
    if not isinstance(value, Tensor):
        return number()
    answer: Tensor = value.parts.get(question) or value.parts.setdefault(question, number())
    return answer


def size_of(tensor: Tensor, axis: Hashable) -> Tensor:
    """One value for `tensor.shape[axis]` and `tensor.size(axis)`."""
    return about(about(tensor, "shape"), axis)


def constant(value: Value, default: Any = None) -> Any:
    """The Python value, or the default if it is not known."""
    return value.value if isinstance(value, Const) else default


def key_of(value: Value) -> Hashable:
    """A key that is equal for values that are surely equal."""
    if isinstance(value, Seq):
        return tuple(map(key_of, value.items))
    return value.value if isinstance(value, Const) else value.name if isinstance(value, Ref) else value


class _NameOfUnknown(str):
    """A name made from a value's `id`. It keeps the value alive, so that no other gets the same."""

    value: Value


def name_of(value: Value) -> str:
    """The value as the name of an attribute. An unknown one gets a name of its own."""
    key = key_of(value)
    if isinstance(key, str | int):
        return str(key)
    name = _NameOfUnknown(f"<{id(value)}>")
    name.value = value
    return name


def tensors_in(value: Value, depth: int = 3) -> list[Tensor]:
    """What may be tensors in the value: itself, or the contents of its containers and plain objects."""
    if isinstance(value, Tensor):
        return [] if value.dtype == "number" else [value]
    items: Iterable[Value]
    if depth and isinstance(value, Seq):
        items = value.items
    elif depth and isinstance(value, Map):
        items = value.items.values()
    elif depth and isinstance(value, Instance) and not value.kind:
        items = value.attributes.values()
    else:
        return []
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)]


def dtype_named(value: Value) -> Literal["", "int", "bool"] | None:
    """The kind of type that a value such as `torch.long` stands for: empty for a float, and None if it is unknown."""
    if isinstance(value, Tensor):
        return value.dtype if value.dtype != "number" and (value.known or value.history.node) else None
    return dtype_called(value.name.rpartition(".")[2].lower()) if isinstance(value, Ref) else None


def dtype_called(name: str) -> Literal["", "int", "bool"] | None:
    """The same for a name, such as `long` or `float16`."""
    if name.startswith("bool"):
        return "bool"
    if name.startswith(("long", "int", "uint", "byte")):
        return "int"
    return "" if name.startswith(("float", "double", "half", "bfloat")) else None
