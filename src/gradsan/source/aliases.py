"""Which expressions in a function may share memory, and where its variables come from."""

import ast
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from gradsan.source import ops
from gradsan.source.nodes import Expression, SourceNode
from gradsan.source.syntax import called_name, makes_a_tensor, parameters_of, receiver

# How an expression gets its tensor from another. A `call` may or may not return its argument; a `source` makes its own.
Kind = Literal["name", "view", "detach", "data", "numpy", "untracked", "conversion", "argument", "call", "source"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(ops.MAY_RETURN_INPUT | {"rearrange"}, "conversion"),
    **dict.fromkeys(ops.VIEWS | {"reshape", "reshape_as", "flatten", "ravel", "real", "imag"}, "view"),
    **dict.fromkeys(("numpy", "from_numpy", "asarray", "from_dlpack", "to_dlpack"), "numpy"),
    **dict.fromkeys(("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"), "untracked"),
    "detach": "detach",
    **dict.fromkeys(("values", "_values"), "name"),  # a sparse tensor's, or a dictionary's
}
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_COPIES = frozenset({"clone", "copy", "tensor", "deepcopy"})


def is_in_place(call: ast.Call) -> bool:
    name = called_name(call)
    return name.endswith("_") and not name.endswith("__")


def step_back(node: ast.expr) -> tuple[Kind, str, ast.expr | None]:
    """How the expression gets its tensor, by which op or name, and from which other expression."""
    match node:
        case ast.Attribute(attr="data", value=inner):
            return "data", ".data", inner
        case ast.Attribute(attr=name, value=inner) if name in _VIEW_ATTRIBUTES:
            return "view", name, inner
        case ast.Subscript(slice=ast.Constant(value=str())):
            return "source", "", None  # an entry of a dictionary is a variable of its own
        case ast.Subscript(value=inner):
            return "view", "indexing", inner
        case ast.Name() | ast.Attribute():
            return "name", key(node), None
        case ast.Call(args=args):
            name, own = called_name(node), receiver(node)
            first = args[0] if args and not isinstance(args[0], ast.Starred) else None
            if name == "repeat" and own is None:  # that of einops expands, where the method copies
                return "conversion", name, first
            if _is_known_to_share(node) and not (own and key(own) == "self"):
                kind = _KINDS.get(name, "name")
                return kind, "" if kind == "name" else name, own or first
            if name in _COPIES or makes_a_tensor(node):
                return "source", name, None
            return "call", key(node.func), first
    return "source", "", None


def _is_known_to_share(call: ast.Call) -> bool:
    return called_name(call) in _KINDS or is_in_place(call)


def base_of(node: ast.expr) -> ast.expr | None:
    """The expression whose memory this one shares: `x` in `x[0]`, `x.t()`, `x.add_(y)` or `self.flatten(x)`."""
    return step_back(node)[2] if not isinstance(node, ast.Call) or _is_known_to_share(node) else None


def layers(node: ast.expr) -> Iterator[ast.expr]:
    """The expression, its base, and so on down to its root."""
    layer: ast.expr | None = node
    while layer is not None:
        yield layer
        layer = base_of(layer)


def root_of(node: ast.expr) -> ast.expr:
    *_, root = layers(node)
    return root


def is_variable(node: ast.expr) -> bool:
    """Whether it can be read and rebound: `x`, `self.x` or `cache["x"]`."""
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and base_of(node) is None


def can_rebind(spot: Expression) -> bool:
    """Whether assigning to it replaces a tensor, instead of writing into one: a variable, or an item of a list."""
    if is_variable(spot.node):
        return True
    if not isinstance(spot.node, ast.Subscript):
        return False
    name, made = key(spot.node.value), definition(spot.at(spot.node.value))
    if made and isinstance(made.node, ast.Call):
        return called_name(made.node) in ("list", "dict", "defaultdict", "OrderedDict")
    is_literal = made and isinstance(made.node, ast.List | ast.ListComp | ast.Dict | ast.DictComp)
    return bool(is_literal or {f"{name}.append", f"{name}.items"} & reads(spot.scope))


def is_partial(node: ast.expr) -> bool:
    return any(isinstance(layer, ast.Subscript) and base_of(layer) for layer in layers(node))


def is_detached(node: ast.expr) -> bool:
    names = (
        called_name(layer) if isinstance(layer, ast.Call) else getattr(layer, "attr", "") for layer in layers(node)
    )
    return any(name in ("detach", "data") for name in names)


def is_parameter(variable: Expression) -> bool:
    return key(variable.node) in parameters_of(variable.scope)


def key(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)


def bindings(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The variables that a node binds, each with the expression that it is, or is an item of."""
    match node:
        case ast.Assign():
            for target in node.targets:
                yield from _unpacked(target, node.value)
        case ast.AnnAssign(value=ast.expr() as value) | ast.NamedExpr(value=value):
            yield node.target, value
        case ast.For() | ast.comprehension():
            yield from _unpacked(node.target, node.iter)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield from [(target, value)] if is_variable(target) else []
    elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
        for part, item in zip(target.elts, value.elts, strict=True):
            yield from _unpacked(part, item)
    else:
        for part in target.elts:
            yield from _unpacked(part, value)


def definition(variable: Expression) -> Expression | None:
    """The value last given to the variable above this point, if it was given to it alone."""
    here = _position(variable.statement.node)
    values = _values_by_name(variable.at(variable.scope)).get(key(variable.node), [])
    above = bisect_left(values, here, key=lambda value: _position(variable.at(value).statement.node))
    for value in map(variable.at, reversed(values[:above])):
        statement = value.statement
        if isinstance(value.parent, ast.stmt | ast.Tuple):
            is_unpacked = isinstance(value.parent, ast.Assign) and isinstance(
                value.parent.targets[0], ast.Tuple | ast.List
            )
            return None if is_unpacked or isinstance(statement.node, ast.For) else value
    return None


def _position(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset


def is_bound_in(variable: ast.expr, region: ast.AST) -> bool:
    return key(variable) in _bound_in(region)


@lru_cache(maxsize=1024)
def _bound_in(region: ast.AST) -> frozenset[str]:
    return frozenset(key(target) for node in ast.walk(region) for target, _ in bindings(node))


def sources(value: ast.expr) -> Iterator[ast.expr]:
    """The variables whose memory the value may share."""
    match root := root_of(value):
        case ast.IfExp():
            yield from sources(root.body)
            yield from sources(root.orelse)
        case ast.ListComp():
            yield from sources(root.elt)
        case _ if is_variable(root):
            yield root


def sharing(spot: SourceNode[ast.AST], value: ast.expr) -> set[str]:
    """The variables that the value may have its memory from, through any assignments in the spot's scope."""
    values = _values_by_name(spot.at(spot.scope))
    names: set[str] = set()
    waiting = [value]
    while waiting:
        for name in {key(source) for source in sources(waiting.pop())} - names:
            names.add(name)
            waiting += values.get(name, [])
    return names


@lru_cache(maxsize=32)
def _values_by_name(scope: SourceNode[ast.AST]) -> dict[str, list[ast.expr]]:
    values: dict[str, list[ast.expr]] = {}
    for node in scope.scope_nodes():
        for target, value in bindings(node):
            values.setdefault(key(target), []).append(value)
    return values


def reads(node: ast.AST) -> set[str]:
    """The names and dotted names that are read in it."""
    return set(_reads(node))


@lru_cache(maxsize=4096)
def _reads(node: ast.AST) -> frozenset[str]:
    parts = list(ast.walk(node))
    loaded = (part for part in parts if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load))
    updated = (part.target for part in parts if isinstance(part, ast.AugAssign))
    return frozenset(map(key, (*loaded, *updated)))


def is_read_again(variable: Expression) -> bool:
    """Whether a later statement reads it, or any other in a loop that does not bind it afresh."""
    statement, name = variable.statement, key(variable.node)
    loops = [loop for loop in variable.loops if not is_bound_in(variable.node, loop)]
    first = loops[-1].lineno if loops else statement.end[0]
    uses = (variable.at(node) for node in variable.scope_nodes() if isinstance(node, ast.Name) and node.id == name)
    return any(use.node.lineno >= first and not use.is_in(statement.node) for use in uses)
