"""Where a bad value from outside the graph may have been made, read backwards from the source.

No op is watched outside the graph, so this is a guess. The variables that still exist narrow it down.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradsan.detectors.nonfinite.events import Values
from gradsan.edits import carriers
from gradsan.model.events import Frames
from gradsan.model.findings import Frame
from gradsan.source import aliases, files, lineage, nodes, op_lines, syntax
from gradsan.source.owners import Owner, owner

# A variable's values now, by the frame of its function. None if it has gone, or holds no tensor or array.
LookUp = Callable[[Frame, str], Values | None]

_RISKS = {
    **dict.fromkeys(("std", "var", "corrcoef", "cov"), "of a single sample is NaN"),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit"), "is not finite at or beyond the edge of its domain"),
    **dict.fromkeys(("sqrt", "rsqrt"), "of a negative number is NaN"),
    **dict.fromkeys(("acos", "asin", "arccos", "arcsin", "atanh", "arctanh"), "is NaN outside -1 to 1"),
    **dict.fromkeys(("div", "div_", "divide", "true_divide", "reciprocal"), "by 0 is not finite"),
    "exp": "of a large number overflows",
    "half": "of a number above 65504 is Inf",
    **dict.fromkeys(("empty", "empty_like", "new_empty"), "leaves whatever was in the memory"),
}
_INFINITY = re.compile(r"""float\(.-?inf.\)|\.inf\b""", re.IGNORECASE)
_MOST_STEPS = 400


@dataclass(frozen=True)
class Clue:
    stack: Frames
    risk: str = ""  # why the expression may have made the value
    variable: str = ""  # or else, the earliest variable that is known to hold it
    values: Values | None = None

    @property
    def holds_nan(self) -> bool:
        return bool(self.values and self.values.nan)


def clues(
    stack: Frames, look_up: LookUp, in_graph: Collection[Frame], imported: Sequence[str], *, is_setting: bool
) -> list[Clue]:
    """For the operands of the stack's innermost expression, likeliest first. The `in_graph` spans are ruled out.

    `is_setting` says that the value is one that a module may have been made with, as a loss's class weights are.
    """
    path = files.nodes_at(stack[-1]) if stack else []
    trail = _Trail(look_up, {_span(frame) for frame in in_graph}, imported)
    callee = [node.func for node in path[-1:] if is_setting and isinstance(node, ast.Call)]
    operands = [*callee, *syntax.operands(path[-1])] if path else []
    found = [clue for operand in operands for clue in trail.back(operand, stack)]
    return sorted(found, key=lambda clue: clue.values is None)


def _span(frame: Frame) -> tuple[object, ...]:
    return frame.file, frame.line, frame.column, frame.end_line, frame.end_column


def _risk(node: ast.AST) -> str:
    match node:
        case ast.BinOp(op=ast.Div(), right=divisor) | ast.AugAssign(op=ast.Div(), value=divisor):
            return "" if _cannot_be_zero(divisor) else "a division by 0 is not finite"
        case ast.BinOp(op=ast.Mult()) if _INFINITY.search(ast.unparse(node)):
            return "0 times an infinity is NaN"
        case ast.BinOp(op=ast.Pow(), left=base, right=power):
            return _risk_of_power(base, power)
        case ast.Call(args=[*_, power]) if syntax.called_name(node) in ("pow", "pow_", "power"):
            return _risk_of_power(syntax.receiver(node) or node.args[0], power)
        case ast.Call() if (name := syntax.called_name(node)) in _RISKS:
            operands = syntax.operands(node)
            is_guarded = name.startswith(("log", "sqrt", "rsqrt")) and all(map(_cannot_be_zero, operands))
            return "" if is_guarded and operands else f"`{name}` {_RISKS[name]}"
    return ""


def _risk_of_power(base: ast.expr, power: ast.expr) -> str:
    match power:
        case _ if _cannot_be_zero(base):
            return ""
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return "a negative power of 0 is Inf"
        case ast.Constant(value=float(number)) if number % 1:
            return "a fractional power of a negative number is NaN"
    return ""


def _cannot_be_zero(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            return _cannot_be_zero(left) or _cannot_be_zero(right)
        case ast.Call():
            return syntax.called_name(node).startswith(("clamp", "clip"))
    return isinstance(node, ast.Constant)


class _Trail:
    def __init__(self, look_up: LookUp, in_graph: set[tuple[object, ...]], imported: Sequence[str]) -> None:
        self._look_up, self._in_graph, self._imported = look_up, in_graph, imported
        self._seen: dict[ast.AST, list[Clue]] = {}

    def back(self, node: ast.expr | ast.stmt, stack: Frames) -> list[Clue]:
        if node not in self._seen and len(self._seen) < _MOST_STEPS:
            self._seen[node] = []  # a loop leads back to it
            here = (*stack[:-1], files.frame_of(stack[-1].file, node, stack[-1].function))
            self._seen[node] = list(dict.fromkeys(self._clues(node, here)))
        return self._seen.get(node, [])

    def _clues(self, node: ast.expr | ast.stmt, here: Frames) -> list[Clue]:
        values = self._values_now(node, here[-1])
        if values and not values.bad:
            return []
        earlier = [clue for source, stack in self._sources(node, here) for clue in self.back(source, stack)]
        if proven := [clue for clue in earlier if clue.values]:
            return proven
        risk = "" if _span(here[-1]) in self._in_graph else _risk(node)
        found = [*([Clue(here, risk)] if risk else []), *earlier]
        if values:  # the value was made between the finite variables before it and this one
            name = aliases.key(node)
            return [Clue(clue.stack, clue.risk, name, values) for clue in found] or [Clue(here, "", name, values)]
        return found

    def _values_now(self, node: ast.AST, frame: Frame) -> Values | None:
        """Those of a variable that has not been given another tensor since."""
        spot = nodes.spot_of(frame)
        if not (spot and isinstance(node, ast.Name | ast.Attribute)):
            return None
        name, line = aliases.key(node), spot.statement.node.lineno
        stores = (each for each in spot.scope_nodes() if isinstance(getattr(each, "ctx", None), ast.Store))
        rebound = any(getattr(each, "lineno", 0) >= line and aliases.key(each) == name for each in stores)
        return None if rebound else self._look_up(frame, name)

    def _sources(self, node: ast.AST, here: Frames) -> Iterator[tuple[ast.expr | ast.stmt, Frames]]:
        """The expressions whose values go into this one."""
        if isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and aliases.key(node.value) == "self"):
            yield from _bindings(node, here)
            return
        if isinstance(node, ast.Call) and owner(here[-1].file) is Owner.PROJECT:
            known = list(dict.fromkeys(frame.file for frame in here if owner(frame.file) is Owner.PROJECT))
            name = syntax.called_name(node)
            found = list(op_lines.definitions(name, known))
            for file, definition in found or op_lines.definitions(name, _imported_by(here[-1].file, self._imported)):
                yield from _results(file, definition, here)
        children = syntax.operands(node) or [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        yield from ((child, here) for child in children)


def _imported_by(file: str, candidates: Sequence[str]) -> list[str]:
    imports = (
        node for node in ast.walk(files.tree(file) or ast.Pass()) if isinstance(node, ast.Import | ast.ImportFrom)
    )
    words = {word for node in imports for word in re.findall(r"\w+", ast.unparse(node))}
    return [each for each in candidates if Path(each).stem in words]


def _results(file: str, definition: ast.AST, here: Frames) -> Iterator[tuple[ast.expr, Frames]]:
    """What a function, or any method of a class such as a data set, returns or yields."""
    for function in ast.walk(definition):
        if isinstance(function, ast.FunctionDef):
            inside = (*here, files.frame_of(file, function, function.name))
            ends = (each for each in nodes.own_nodes(function) if isinstance(each, ast.Return | ast.Yield))
            yield from ((end.value, inside) for end in ends if end.value)


def _bindings(variable: ast.Name | ast.Attribute, here: Frames) -> Iterator[tuple[ast.expr | ast.stmt, Frames]]:
    """What the variable may have been given: by an assignment, as an argument, or at the top of its module."""
    spot = nodes.spot_of(here[-1])
    if spot is None:
        return
    name = aliases.key(variable)
    if isinstance(variable, ast.Attribute):
        classes = [node for node in spot.outwards() if isinstance(node, ast.ClassDef)]
        values = (value for each in classes[:1] for value in lineage.assigned_to(each, name))
        yield from ((value, (carriers.frame_of(spot.at(value)),)) for value in values)  # often in another method
        return
    for scope, stack in ((spot.scope, here), (spot.tree, (Frame(spot.file, 1, function="<module>"),))):
        given = [each for each in _given(name, scope) if scope is not spot.scope or _is_before(each, spot, variable)]
        yield from ((each, stack) for each in reversed(given[-3:]))
        if name in syntax.parameters_of(scope):
            call = files.nodes_at(here[-2])[-1:] if len(here) > 1 else []
            if call and isinstance(call[0], ast.Call) and (passed := syntax.passed_to(scope, call[0]).get(name)):
                yield passed, here[:-1]
            return
        if given:
            return


def _given(name: str, scope: ast.AST) -> Iterator[ast.expr | ast.stmt]:
    for node in nodes.own_nodes(scope):
        yield from (value for target, value in aliases.bindings(node) if aliases.key(target) == name)
        match node:
            case ast.AugAssign(target=target) if syntax.name_of(target) == name:
                yield node
            case ast.Assign(targets=[ast.Subscript() as target]) if syntax.name_of(target) == name:
                yield node.value
            case ast.Call(func=ast.Attribute(value=ast.Name(id=own), attr="append" | "insert" | "extend")) if (
                own == name
            ):
                yield from node.args[-1:]


def _is_before(value: ast.expr | ast.stmt, spot: nodes.SourceNode[ast.AST], use: ast.expr) -> bool:
    return value.lineno <= use.lineno and not spot.is_in(value)
