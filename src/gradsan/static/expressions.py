"""The value of each kind of expression."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradsan.static import attributes, constants, loops, names, operators
from gradsan.static.graph import Tensor
from gradsan.static.run import Run
from gradsan.static.values import (
    NONE,
    SPREAD,
    Call,
    Const,
    Function,
    Map,
    Scope,
    Seq,
    Span,
    Value,
    const,
    constant,
    key_of,
    number,
    unknown,
)

_LARGEST_TABLE = 32  # a module's longer dictionaries are registries, not worth importing all that they name


def unread(run: Run, node: ast.expr, scope: Scope) -> Value:
    return unknown()


def _constant(run: Run, node: ast.Constant, scope: Scope) -> Value:
    return const(node.value)


def _name(run: Run, node: ast.Name, scope: Scope) -> Value:
    return scope.names.get(node.id) or names.look_up(run, node.id, scope)


def _attribute(run: Run, node: ast.Attribute, scope: Scope) -> Value:
    return attributes.attribute(run, run.evaluate(node.value, scope), node.attr, scope.at(node))


def _subscript(run: Run, node: ast.Subscript, scope: Scope) -> Value:
    return operators.get_item(run, run.evaluate(node.value, scope), run.evaluate(node.slice, scope), scope.at(node))


def _slice(run: Run, node: ast.Slice, scope: Scope) -> Value:
    return Const(Span(*(part and key_of(run.evaluate(part, scope)) for part in (node.lower, node.upper, node.step))))


def _binary(run: Run, node: ast.BinOp, scope: Scope) -> Value:
    left, right = run.evaluate(node.left, scope), run.evaluate(node.right, scope)
    return operators.binary(run, node.op, left, right, scope.at(node))


def _unary(run: Run, node: ast.UnaryOp, scope: Scope) -> Value:
    if isinstance(node.op, ast.Not):
        return const(run.holds(node, node, scope))
    operand = run.evaluate(node.operand, scope)
    if isinstance(node.op, ast.UAdd):
        return operand
    operator = ast.Sub() if isinstance(node.op, ast.USub) else ast.BitXor()
    return operators.binary(run, operator, Const(0 if isinstance(operator, ast.Sub) else -1), operand, scope.at(node))


def _boolean(run: Run, node: ast.BoolOp, scope: Scope) -> Value:
    for operand in node.values[:-1]:
        value, before = run.evaluate(operand, scope), run.guesses
        holds = operators.truth(run, value, run.branches.wanted(operand, scope.source))
        if run.guesses != before:
            run.branches.took(operand, scope.source)
        if holds == isinstance(node.op, ast.Or):
            return value
    return run.evaluate(node.values[-1], scope)


def _conditional(run: Run, node: ast.IfExp, scope: Scope) -> Value:
    return run.evaluate(node.body if run.holds(node, node.test, scope) else node.orelse, scope)


def _compare(run: Run, node: ast.Compare, scope: Scope) -> Value:
    if isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn):
        return const(run.holds(node, node, scope))
    value, negated = operators.compare(run, node, scope)
    if negated and isinstance(value, Tensor):  # a variable cannot hold "the opposite of", so it gets a truth of its own
        opposite: Value = value.parts.setdefault(ast.Not, Tensor(dtype=value.dtype))
        return opposite
    return value


def _sequence(run: Run, node: ast.Tuple | ast.List | ast.Set, scope: Scope) -> Value:
    made = _spread(run, node.elts, scope)
    made.kind = "tuple" if isinstance(node, ast.Tuple) else "list" if isinstance(node, ast.List) else ""
    return made


def _spread(run: Run, elements: Sequence[ast.expr], scope: Scope) -> Seq:
    made = Seq()
    for element in elements:
        if isinstance(element, ast.Starred):
            operators.join(made, run.items(run.evaluate(element.value, scope), scope.at(element)))
        else:
            made.items.append(run.evaluate(element, scope))
    return made


def _dictionary(run: Run, node: ast.Dict, scope: Scope) -> Value:
    made = Map()
    for key, expression in zip(node.keys, node.values, strict=True):
        if key is None:
            operators.update(made, run.evaluate(expression, scope))
        elif scope.parent is None and len(node.keys) > _LARGEST_TABLE:
            made.exact = False
        else:
            made.items[key_of(run.evaluate(key, scope))] = run.evaluate(expression, scope)
    return made


def _comprehension(run: Run, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, scope: Scope) -> Value:
    inner = Scope(scope.source, scope, scope.function, scope.caller, scope.owner, scope.receiver)
    made, first_save = Seq(), len(run.tape.saves)

    def rounds(generators: Sequence[ast.comprehension]) -> Iterator[None]:
        if not generators:
            yield
            return
        items = run.items(run.evaluate(generators[0].iter, inner), inner.at(generators[0].iter))
        made.exact &= items.exact
        for item in loops.rounds(run, items):
            run.budget -= 1
            run.bind(generators[0].target, item, inner)
            if all(run.holds(test, test, inner) for test in generators[0].ifs):
                yield from rounds(generators[1:])

    if isinstance(node, ast.DictComp):
        pairs = {
            key_of(run.evaluate(node.key, inner)): run.evaluate(node.value, inner) for _ in rounds(node.generators)
        }
        return Map(pairs, made.exact)
    made.items = [run.evaluate(node.elt, inner) for _ in rounds(node.generators)]
    made.kind = "list" if isinstance(node, ast.ListComp) else ""
    made.ahead = run.tape.saves[first_save:] if isinstance(node, ast.GeneratorExp) else None
    return made


def _call(run: Run, node: ast.Call, scope: Scope) -> Value:
    function = node.func
    target = run.evaluate(function.value if isinstance(function, ast.Attribute) else function, scope)
    args = _spread(run, node.args, scope)
    call = Call(scope.at(node), args.items, open_ended=not args.exact)
    for keyword in node.keywords:
        value = run.evaluate(keyword.value, scope)
        if keyword.arg:
            call.kwargs[keyword.arg] = value
        else:
            if isinstance(value, Tensor):
                call.kwargs[SPREAD] = value
            given = value.items if isinstance(value, Map) else {}
            call.kwargs |= {key: item for key, item in given.items() if isinstance(key, str)}
            call.open_ended |= not (isinstance(value, Map) and value.exact and all(isinstance(k, str) for k in given))
    if isinstance(function, ast.Attribute):
        return run.call_method(target, function.attr, call)
    if key_of(target) == "super" and scope.owner and scope.receiver:
        call.args = [scope.owner, scope.receiver]
    return run.call(target, call)


def _named(run: Run, node: ast.NamedExpr, scope: Scope) -> Value:
    value = run.evaluate(node.value, scope)
    run.bind(node.target, value, scope)
    return value


def _yield(run: Run, node: ast.Yield | ast.YieldFrom, scope: Scope) -> Value:
    value = run.evaluate(node.value, scope) if node.value else NONE
    if scope.on_yield:
        scope.on_yield(value)
        return NONE
    scope.yielded = scope.yielded or Seq(exact=False)
    scope.yielded.items += [value] if isinstance(node, ast.Yield) else run.items(value, scope.at(node)).items
    return NONE


def _formatted(run: Run, node: ast.JoinedStr, scope: Scope) -> Value:
    """An f-string. It is spelled out if it can be, since layers are often reached as `getattr(self, f"conv{i}")`."""
    values = [run.evaluate(part.value if isinstance(part, ast.FormattedValue) else part, scope) for part in node.values]
    if any(not isinstance(constant(value), str | int) for value in values):
        return number()
    texts = []
    for part, value in zip(node.values, values, strict=True):
        if spec := getattr(part, "format_spec", None):
            value = constants.formatted(value, run.evaluate(spec, scope))
        if not isinstance(value, Const) or getattr(part, "conversion", -1) != -1:
            return number()
        texts.append(str(value.value))
    return Const("".join(texts))


EVALUATORS: dict[type, Callable[[Run, Any, Scope], Value]] = {
    ast.Constant: _constant,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
    ast.Compare: _compare,
    ast.Dict: _dictionary,
    ast.Call: _call,
    ast.NamedExpr: _named,
    ast.JoinedStr: _formatted,
    ast.Lambda: lambda run, node, scope: Function(node, scope, scope.function),
    **dict.fromkeys((ast.Tuple, ast.List, ast.Set), _sequence),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), _comprehension),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), _yield),
}
