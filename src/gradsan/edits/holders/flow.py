"""Follows one function's statements along all of its paths, to see which variables share memory."""

import ast
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gradsan.edits.holders.expressions import CallEffect, Evaluator, free_names, rest_parameters
from gradsan.edits.holders.memory import NOTHING, Memory, Value, items, one, outside
from gradsan.edits.holders.project import place
from gradsan.edits.holders.splits import Split
from gradsan.edits.holders.state import Variables, is_stale, joined
from gradsan.source import aliases
from gradsan.source.nodes import SourceNode, own_nodes
from gradsan.source.syntax import parameters_of

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Flow(Evaluator):
    """Raises `Unshown` where a variable is read that misses a write because of one of the splits."""

    def __init__(self, scope: SourceNode[ast.AST], call: CallEffect, splits: Sequence[Split] = ()) -> None:
        super().__init__(scope, call, splits)
        self._depth = 0  # of loops
        self._jumps: list[Variables] = []  # at each `break` and `continue` of the present loop
        self.parameters = {name: _parameter(name) for name in parameters_of(scope.node)}

    def run(self) -> "Flow":
        node = self._scope.node
        self.state.variables = dict(self.parameters)
        for name in rest_parameters(node):
            self.state.variables[name] = outside(f"it comes from `{name}`, whose callers are not followed")
        for inner in () if isinstance(node, ast.Lambda) else _declarations(node):
            if isinstance(inner, ast.Global | ast.Nonlocal):
                for name in inner.names:
                    self._closures.setdefault(name, []).append(Memory("container", f"`{name}` outlives the function"))
            else:
                self._define(inner)
        for name, value in self.parameters.items():
            self._bind(name, value)
        if isinstance(node, ast.Lambda):
            self.returned = self._value(node.body)
            return self
        for statement in getattr(node, "body", []):
            if not self._statement(statement) or self._is_settled():
                break
        return self

    def _is_settled(self) -> bool:
        """Whether all splits are passed and have left nothing behind, so that no later statement can notice them."""
        if not self._splits or self.state.copies or any(split not in self.met for split in self._splits):
            return False
        return not any(map(is_stale, self.state.variables.values()))

    def _define(self, inner: _Definition) -> None:
        """A nested function holds the variables that it reads. One at the top of a file may be called from anywhere."""
        closure = Memory("container")
        if isinstance(self._scope.node, ast.Module):
            closure.kept_by = f"`{inner.name}` reads it"
        for name in free_names(inner):
            self._closures.setdefault(name, []).append(closure)
        self.state.variables[inner.name] = one(closure)

    def _block(self, body: Iterable[ast.stmt]) -> Variables | None:
        """Returns the variables at its end, or None if that is never reached."""
        return self.state.variables if all(map(self._statement, body)) else None

    def _from(self, variables: Variables, body: Iterable[ast.stmt]) -> Variables | None:
        self.state.variables = dict(variables)
        return self._block(body)

    def _statement(self, node: ast.stmt) -> bool:
        """Returns whether the next statement can be reached."""
        for split in self._splits:
            if split.before and split.before.node is node:
                self._assign(split.tensor.node, self._split(split, self._evaluate(split.tensor.node)), rebinds=True)
        match node:
            case ast.Assign(targets=targets, value=source):
                value = self._value(source)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as source):
                self._assign(target, self._value(source))
            case ast.AugAssign():
                self._update(node)
            case ast.Return():
                self.returned |= (value := self._value(node.value) if node.value else NOTHING)
                self.state.hand_out(value)
                return False
            case ast.Break() | ast.Continue():
                self._jumps.append(self.state.variables)
                return False
            case ast.If():
                self._test(node.test)
                start = self.state.variables
                return self._go_on(self._from(start, node.body), self._from(start, node.orelse))
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    value = self._value(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, value)
                return self._block(node.body) is not None
            case ast.Try() | ast.TryStar():
                return self._try(node)
            case ast.Match():
                self.state.keep(self._value(node.subject), f"it is matched at {place(self._scope.at(node))}")
                start = self.state.variables
                return self._go_on(start, *(self._from(start, case.body) for case in node.cases))
            case ast.Delete():
                for target in node.targets:
                    self.state.variables.pop(aliases.key(target), None)
            case ast.Expr() | ast.Assert() | ast.Raise():
                self._values(ast.iter_child_nodes(node))
        return not isinstance(node, ast.Raise)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        """Runs the body a few times, so that what one turn leaves meets the next ones."""
        outer, self._depth = self._jumps, self._depth + 1
        for _ in range(3 if self._depth < 3 else 2):
            self._jumps, start = [], dict(self.state.variables)
            if isinstance(node, ast.While):
                self._test(node.test)
            else:
                self._assign(node.target, items(self._value(node.iter)))
            self._go_on(start, self._block(node.body), *self._jumps)
        self._jumps, self._depth = outer, self._depth - 1
        start = self.state.variables
        return self._go_on(start, self._from(start, node.orelse))

    def _try(self, node: ast.Try | ast.TryStar) -> bool:
        anywhere, goes_on = dict(self.state.variables), True
        for statement in node.body:
            goes_on = goes_on and self._statement(statement)
            anywhere = joined(anywhere, self.state.variables) or {}
        ends = [self._block(node.orelse) if goes_on else None]
        ends += [self._from(anywhere, handler.body) for handler in node.handlers]
        if node.finalbody:
            ends.append(anywhere)
        return self._go_on(*ends) and self._block(node.finalbody) is not None

    def _update(self, node: ast.AugAssign) -> None:
        target, value = self._values([node.target, node.value])
        self.state.write(target)
        if isinstance(node.value, ast.List | ast.Tuple | ast.ListComp) or any(p.kind == "container" for p in target):
            self.state.store(target, items(value), self._scope.at(node))
        if isinstance(node.target, ast.Name):  # a number is replaced by the result
            is_number = any(part.kind == "constant" for part in target)
            kept = frozenset(part for part in target if part.kind != "constant")
            self._bind(node.target.id, kept | one(Memory("tensor")) if is_number else kept)


@lru_cache(maxsize=128)
def _declarations(scope: ast.AST) -> list[_Definition | ast.Global | ast.Nonlocal]:
    return [node for node in own_nodes(scope) if isinstance(node, _Definition | ast.Global | ast.Nonlocal)]


def _parameter(name: str) -> Value:
    if name == "ctx":  # what a custom Function puts there is for backward only
        return one(Memory("container"))
    return outside("other code may hold the object") if name == "self" else one(Memory("unknown", parameter=name))
