"""Arithmetic, comparisons, truth and indexing, on any value."""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradsan.static import attributes, constants, indexing, protocols
from gradsan.static.graph import CallPath, Tensor
from gradsan.static.run import Run
from gradsan.static.values import (
    ROUNDS,
    Call,
    Const,
    Instance,
    Map,
    Ref,
    Scope,
    Seq,
    Span,
    Value,
    about,
    const,
    constant,
    key_of,
    name_of,
    number,
    unknown,
)

# The tensor op behind each operator, and how to compute it on numbers where that is quick for any of them.
_ARITHMETIC: dict[type, tuple[str, Callable[[Any, Any], Any] | None]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("pow", None),
    ast.MatMult: ("matmul", None),
    ast.BitAnd: ("bitwise_and", None),
    ast.BitOr: ("bitwise_or", None),
    ast.BitXor: ("bitwise_xor", None),
    ast.LShift: ("bitwise_left_shift", None),
    ast.RShift: ("bitwise_right_shift", None),
}
METHODS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul"}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
}
_NEGATIONS: dict[type, type] = {
    ast.NotEq: ast.Eq,
    ast.IsNot: ast.Is,
    ast.GtE: ast.Lt,
    ast.LtE: ast.Gt,
    ast.NotIn: ast.In,
}
_LONGEST_LIST = 2000
_LARGEST_NUMBER = 1 << 64


def _is_tensor(value: Value) -> bool:
    return isinstance(value, Tensor) and value.dtype != "number"


def binary(run: Run, op: ast.operator, left: Value, right: Value, at: CallPath, in_place: bool = False) -> Value:
    name, compute = _ARITHMETIC[type(op)]
    if isinstance(left, Instance) and (method := METHODS.get(type(op))):
        own = f"__i{method}__" if in_place and left.defines(f"__i{method}__") else f"__{method}__"
        if result := protocols.special(run, left, own, at, right):
            return result
    if name == "remainder" and isinstance(template := constant(left), str):
        return constants.interpolated(template, right)
    if isinstance(left, Seq) or isinstance(right, Seq):
        return _on_lists(run, name, left, right, at, in_place)
    if isinstance(left, Instance) and name == "add" and in_place:
        run.call_method(left, "extend", Call(at, [right]))
        return left
    if _is_tensor(left) or _is_tensor(right):
        if name in ("remainder", "floor_divide") and not any(getattr(side, "known", False) for side in (left, right)):
            return about(left, (name, key_of(right)))
        return run.tensors.operate(name + "_" * (in_place and _is_tensor(left)), left, right, at)
    if isinstance(left, Const) and isinstance(right, Const):
        if name == "remainder" and run.loops:  # `step % 100` must be allowed to come out as in a later round
            return run.unknowns.setdefault((left.value, right.value), number())
        numbers = all(
            isinstance(side.value, int | float) and abs(side.value) < _LARGEST_NUMBER for side in (left, right)
        )
        if compute and (numbers or (name == "add" and isinstance(left.value, str) and len(left.value) < _LONGEST_LIST)):
            with suppress(ArithmeticError, TypeError):
                counts = in_place and numbers and run.tape.cut_loops > 0  # and gets further than it is followed
                return Const(compute(left.value, right.value), left.loose or right.loose or counts)
    return about(left, (name, key_of(right)))


def _on_lists(run: Run, name: str, left: Value, right: Value, at: CallPath, in_place: bool) -> Value:
    if name == "add":
        first, second = run.items(left, at), run.items(right, at)
        grows = in_place and first is left and first.kind != "tuple"
        made = first if grows else Seq(first.items[:], first.exact, kind=first.kind or second.kind)
        extend(run, made, second)
        return made
    items, count = (left, constant(right)) if isinstance(left, Seq) else (right, constant(left))
    if name != "mul" or not isinstance(items, Seq):
        return unknown()
    exact = isinstance(count, int) and count <= 2 * ROUNDS
    return items.like((items.items * (count if exact else ROUNDS))[:_LONGEST_LIST], exact)


def extend(run: Run, target: Seq, more: Seq) -> None:
    """Add to a list of the program's. In a loop that is cut short, the real one gets more."""
    join(target, more)
    target.exact &= not run.tape.cut_loops


def join(target: Seq, more: Seq) -> None:
    """Append the items. A deque drops its oldest, and a very long list its middle."""
    target.items += more.items
    del target.items[: -target.longest if target.longest else 0]
    target.exact &= more.exact and len(target.items) <= _LONGEST_LIST
    del target.items[_LONGEST_LIST // 2 : -_LONGEST_LIST // 2]


def update(target: Map, other: Value) -> None:
    if isinstance(other, Map):
        target.items |= other.items
    target.exact &= isinstance(other, Map) and other.exact


def compare(run: Run, node: ast.Compare, scope: Scope) -> tuple[Value, bool]:
    """The comparison's value. An unknown one is shared with its negation, and comes with whether to negate it."""
    left, right = run.evaluate(node.left, scope), run.evaluate(node.comparators[0], scope)
    kind: type = type(node.ops[0])
    negated, kind = kind in _NEGATIONS, _NEGATIONS.get(kind, kind)
    if len(node.ops) > 1:
        return number(), False
    result = _contains(left, right) if kind is ast.In else _ordered(kind, left, right)
    if result is not None:
        return const(result != negated), False
    if kind is ast.In or (kind is ast.Eq and _may_be_an_id(right)):
        run.tape.use_as_data(side for side in (left, right) if isinstance(side, Tensor))
    if kind not in (ast.Is, ast.In) and any(isinstance(side, Tensor) and side.known for side in (left, right)):
        return Tensor(known=True, dtype="bool"), False
    subject, other = (left, right) if isinstance(left, Tensor) else (right, left)
    if not isinstance(subject, Tensor):
        return number(), False
    if kind is ast.Eq and isinstance(other, Const):  # it cannot equal two different constants
        facts = subject.parts.items()
        if known := [key[1] for key, fact in facts if _is_equality(key) and fact.parts.get(bool)]:  # type: ignore[index]
            return const((known[0] == other.value) != negated), False
    dtype = "number" if subject.dtype == "number" or kind in (ast.Is, ast.In) else "bool"
    return subject.parts.setdefault((kind, key_of(other), subject is left), Tensor(dtype=dtype)), negated  # type: ignore[arg-type]


def _may_be_an_id(value: Value) -> bool:
    """Whether a tensor that is compared with it for equality seems to hold ids. Floats meet 0, floats and tensors."""
    return not value.known if isinstance(value, Tensor) else type(constant(value)) is int and constant(value) != 0


def _is_equality(key: object) -> bool:
    return isinstance(key, tuple) and len(key) == 3 and key[0] is ast.Eq and isinstance(key[1], str | int)


def _contains(item: Value, container: Value) -> bool | None:
    if isinstance(container, Map) and key_of(item) in container.items:
        return True
    if isinstance(container, Map | Seq) and isinstance(item, Const) and container.exact and not item.loose:
        keys = list(container.items) if isinstance(container, Map) else list(map(key_of, container.items))
        return None if any(isinstance(key, Tensor) for key in keys) else item.value in keys
    if isinstance(constant(item), str) and isinstance(constant(container), str):
        return constant(item) in constant(container)
    return None


def _ordered(kind: type, left: Value, right: Value) -> bool | None:
    if isinstance(left, Const) and isinstance(right, Const):
        if any(one.loose and other.value not in (0, None) for one, other in ((left, right), (right, left))):
            return None
        with suppress(TypeError):
            return bool(_COMPARISONS[kind](left.value, right.value))
        return None
    if kind not in (ast.Is, ast.Eq):
        return None
    if left is right and kind is ast.Is:
        return True
    if isinstance(left, Ref) and isinstance(right, Ref):
        return left.name == right.name
    for one, other in ((left, right), (right, left)):
        if isinstance(other, Const) and (other.value is None or not isinstance(one, Tensor | Ref)):
            computed = isinstance(one, Tensor) and (one.known or one.history.node)
            return False if computed or not isinstance(one, Tensor) else None
    return None


def truth(run: Run, value: Value, wanted: bool) -> bool:
    """Whether the value is true. If that is unknown, it is as wanted, and stays so."""
    if isinstance(value, Const):
        return bool(value.value)
    if isinstance(value, Seq | Map):
        return bool(value.items) or not value.exact
    if isinstance(value, Tensor | Ref):
        facts = value.parts if isinstance(value, Tensor) else run.unknowns.setdefault(value.name, number()).parts
        if bool not in facts:
            run.guesses += 1
            run.guesses_at_values += isinstance(value, Tensor) and value.known
            facts[bool] = wanted
        return bool(facts[bool])
    return True


def truth_of(run: Run, node: ast.expr, scope: Scope, wanted: bool) -> bool:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return not truth_of(run, node.operand, scope, not wanted)
    if isinstance(node, ast.BoolOp):
        operands = (truth_of(run, operand, scope, wanted) for operand in node.values)
        return all(operands) if isinstance(node.op, ast.And) else any(operands)
    value, negated = compare(run, node, scope) if isinstance(node, ast.Compare) else (run.evaluate(node, scope), False)
    return truth(run, value, wanted != negated) != negated


def get_item(run: Run, container: Value, key: Value, at: CallPath) -> Value:
    if isinstance(container, Tensor):
        return indexing.index(run.tensors, container, key, at)
    if isinstance(container, Map):
        if container.missing and key_of(key) not in container.items:
            container.items[key_of(key)] = run.call(container.missing, Call(at))
        return container.items.setdefault(key_of(key), unknown())
    if isinstance(container, Scope) and isinstance(name := constant(key), str):
        return attributes.attribute(run, container, name, at)
    if own := protocols.special(run, container, "__getitem__", at, key):
        return own
    if isinstance(container, Instance) and (isinstance(constant(key), str) or not container.children.items):
        return container.attributes.setdefault(name_of(key), unknown())
    if isinstance(text := constant(container), str):
        characters = Seq(list(map(Const, text[:_LONGEST_LIST])))
        return get_item(run, characters, key, at) if isinstance(constant(key), int) else number()
    if not isinstance(container, Seq | Instance):
        return container if isinstance(container, Ref) else unknown()
    items, index = container.children if isinstance(container, Instance) else container, constant(key)
    if isinstance(index, Span):
        plain = all(isinstance(bound, int | None) for bound in index) and index.step != 0
        part = items.like(items.items[slice(*index)] if plain else items.items[:], plain)
        return part if isinstance(container, Seq) else Instance(None, container.kind, at, children=part)
    if isinstance(index, int) and -len(items.items) <= index < len(items.items):
        return items.items[index]
    return any_item(run, items, at)


def any_item(run: Run, items: Seq, at: CallPath, again: bool = False) -> Value:
    """An item whose position is unknown. With `again`, others are taken from the same list."""
    last = items.items[-1] if items.items else None
    if isinstance(last, Tensor) and last.dtype != "number":
        if again and last.aliases:  # pieces, of which only the first few were made
            return run.tensors.alias(last.aliases[-1].source, last.aliases[-1].op, at, last.aliases[-1].sure)
        item = run.tensors.alias(last, "item", at, sure=False)
        if item.history.node and len(items.items) > 1:
            item.history.node.sure = False  # another item has another graph
        return item
    if isinstance(last, Instance) and all(
        isinstance(item, Instance) and (item.cls, item.kind) == (last.cls, last.kind) and item.kind != "nn.Sequential"
        for item in items.items
    ):
        # It is like the last, but its weights and its state are not known to be the last one's.
        return last if len(items.items) == 1 and items.exact else run.call(Ref("copy.deepcopy"), Call(at, [last]))
    return number() if isinstance(last, Const | Tensor) and constant(last, 0) is not None else unknown()


def set_item(run: Run, container: Value, key: Value, value: Value, at: CallPath) -> None:
    index = constant(key)
    if isinstance(container, Tensor) and container.dtype != "number":
        indexing.assign(run.tensors, container, key, value, at)
    elif isinstance(container, Map):
        container.items[key_of(key)] = value
    elif protocols.special(run, container, "__setitem__", at, key, value):
        return
    elif isinstance(container, Instance) and not isinstance(index, int):
        container.attributes[name_of(key)] = run.tensors.held(container, value)
    elif isinstance(container, Seq | Instance):
        items = (container.children if isinstance(container, Instance) else container).items
        if isinstance(index, int) and -len(items) <= index < len(items):
            items[index] = value
        else:
            blur(run, items, at, value)


def blur(run: Run, items: list[Value], at: CallPath, *others: Value) -> None:
    """Forget which item stands where. Each place now holds a value that may come from any of them, or of the others."""
    mixed = run.tensors.opaque("", Call(at, [*items, *others]))
    items[:] = [run.tensors.opaque("", Call(at, [mixed])) for _ in items]


def delete_item(container: Value, key: Value) -> None:
    items, index = container.children if isinstance(container, Instance) else container, constant(key)
    if isinstance(items, Map):
        items.items.pop(key_of(key), None)
    elif isinstance(items, Seq):
        try:
            del items.items[slice(*index) if isinstance(index, Span) else index]
        except (IndexError, TypeError, ValueError):
            items.items[:] = [unknown() for _ in items.items]
