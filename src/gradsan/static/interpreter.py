"""Follows one path through a program's statements, with tensors that have no values."""

import ast
from collections.abc import Callable, Iterable
from typing import Any

from gradsan.static import (
    attributes,
    calls,
    contexts,
    exceptions,
    expressions,
    layers,
    loops,
    modules,
    names,
    operators,
    protocols,
)
from gradsan.static.graph import CallPath, PredictedWrite, Tensor
from gradsan.static.project import bound_names
from gradsan.static.run import Exit, Jump, Run
from gradsan.static.values import (
    NONE,
    ROUNDS,
    Call,
    Const,
    Instance,
    Map,
    Scope,
    Seq,
    Value,
    constant,
    unknown,
)

_LONGEST_CODE = 16  # characters of a text that is gone through, as a list of layers in the form "CBR" is


class Interpreter(Run):
    """Runs statements itself, and hands expressions and calls to the modules that model them."""

    def evaluate(self, node: ast.expr, scope: Scope) -> Value:
        return expressions.EVALUATORS.get(type(node), expressions.unread)(self, node, scope)

    def call(self, callee: Value, call: Call) -> Value:
        return unknown() if self.raised else calls.call(self, callee, call)

    def call_method(self, receiver: Value, name: str, call: Call) -> Value:
        return unknown() if self.raised else calls.call_method(self, receiver, name, call)

    def holds(self, branch: ast.AST, test: ast.expr, scope: Scope) -> bool:
        before = self.guesses
        result = operators.truth_of(self, test, scope, self.branches.wanted(branch, scope.source))
        if self.guesses != before:
            self.branches.took(branch, scope.source)
        return result

    def execute(self, body: Iterable[ast.stmt], scope: Scope) -> Exit:
        for statement in body:
            if self.raised:
                break
            self.budget -= 1
            if (handler := _HANDLERS.get(type(statement))) and (ended := handler(self, statement, scope)) is not None:
                return ended
        return unknown() if self.raised else None

    def items(self, value: Value, at: CallPath, count: int = ROUNDS) -> Seq:
        match value:
            case Seq():
                return value
            case Map():
                keys = (key if isinstance(key, Tensor) else Const(key) for key in value.items)
                return Seq(list(keys), value.exact) if value.items or value.exact else self.items(unknown(), at, count)
            case Instance() if value.kind in layers.LISTS:
                return value.children
            case Instance() if value.kind in layers.DICTIONARIES:
                return self.items(modules.entries(value), at, count)
            case Instance(kind="", children=Seq(items=[_, *_])):  # a named tuple
                return value.children
            case Instance() if isinstance(own := protocols.special(self, value, "__iter__", at), Seq):
                return own
            case Const(value=str(text)) if len(text) <= _LONGEST_CODE:
                return Seq(list(map(Const, text)))
            case Tensor(known=True):
                return self.tensors.pieces(value, "unbind", at, count)
            case Tensor():
                shared_at = at if value.history.node else None  # batches from a loader are separate tensors
                return Seq([self.tensors.part(value, index, shared_at) for index in range(count)], exact=False)
        return Seq([unknown() for _ in range(count)], exact=False)

    def bind(self, target: ast.expr, value: Value, scope: Scope) -> None:
        if self.raised:
            return
        match target:
            case ast.Name():
                names.assign(scope, target.id, value)
                if scope.parent is None and isinstance(value, Map) and not value.items:
                    names.fill_registry(self, scope, target.id)
            case ast.Attribute():
                attributes.set_attribute(self, self.evaluate(target.value, scope), target.attr, value, scope.at(target))
            case ast.Subscript():
                container, key = self.evaluate(target.value, scope), self.evaluate(target.slice, scope)
                operators.set_item(self, container, key, value, scope.at(target))
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value, scope.at(target), scope)

    def _unpack(self, targets: list[ast.expr], value: Value, at: CallPath, scope: Scope) -> None:
        if isinstance(value, Tensor) and not value.known:  # more often a tuple than a tensor
            items = [
                self.tensors.part(value, i, at if i == 0 and value.history.node else None) for i in range(len(targets))
            ]
        else:
            items = self.items(value, at, len(targets)).items
        star = next((index for index, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        if star is not None and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - star - 1)
            items = [*items[:star], Seq(items[star:end], exact=False, kind="list"), *items[end:]]
        elif len(items) != len(targets):
            items = [operators.any_item(self, Seq(items), at, again=True) for _ in targets]
        for target, item in zip(targets, items, strict=True):
            self.bind(target.value if isinstance(target, ast.Starred) else target, item, scope)

    def _assign(self, node: ast.Assign | ast.AnnAssign, scope: Scope) -> None:
        if node.value:
            value = self.evaluate(node.value, scope)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.bind(target, value, scope)

    def _augment(self, node: ast.AugAssign, scope: Scope) -> None:
        target = node.target
        if not isinstance(target, ast.Subscript):
            left = self.evaluate(target, scope)
            result = self._updated(left, node, scope)
            if result is not left:
                self.bind(target, result, scope)
            return
        container, key = self.evaluate(target.value, scope), self.evaluate(target.slice, scope)
        left = operators.get_item(self, container, key, scope.at(target))
        result = self._updated(left, node, scope)
        if not self.raised:
            operators.set_item(self, container, key, result, scope.at(node))

    def _updated(self, left: Value, node: ast.AugAssign, scope: Scope) -> Value:
        right = self.evaluate(node.value, scope)
        return left if self.raised else operators.binary(self, node.op, left, right, scope.at(node), in_place=True)

    def _delete(self, node: ast.Delete, scope: Scope) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                operators.delete_item(self.evaluate(target.value, scope), self.evaluate(target.slice, scope))

    def _expression(self, node: ast.Expr, scope: Scope) -> None:
        self.evaluate(node.value, scope)

    def _return(self, node: ast.Return, scope: Scope) -> Exit:
        return self.evaluate(node.value, scope) if node.value else NONE

    def _if(self, node: ast.If, scope: Scope) -> Exit:
        """Run one side. Its writes are not sure if they wait for certain numbers in a tensor, or happen only once."""
        guesses_at_values = self.guesses_at_values
        body = node.body if self.holds(node, node.test, scope) else node.orelse
        guessed, first_write = node in self.branches.guessed, len(self.tape.writes)
        is_rare = node in self.done_once or self.guesses_at_values > guesses_at_values
        self.tape.conditions += guessed
        ended = self.execute(body, scope)
        if not isinstance(node.body[-1], ast.Continue):  # else the rest of the round stands under it
            self.tape.conditions -= guessed
        if guessed and (writes := self.tape.writes[first_write:]):
            if _reads_any(node.test, writes):
                self.done_once.add(node)  # as `if not self.initialised:` is
            for write in writes if is_rare else ():
                write.sure &= bool(write.optimizer)
        return ended

    def _loop(self, node: ast.For | ast.While, scope: Scope) -> Exit:
        if isinstance(node, ast.For):
            items = self.items(self.evaluate(node.iter, scope), scope.at(node.iter))
        else:
            items = Seq([NONE] * ROUNDS, exact=False)
        for item in loops.rounds(self, items):
            if isinstance(node, ast.For):
                self.bind(node.target, item, scope)
            elif not operators.truth_of(self, node.test, scope, wanted=True):
                break
            ended = self.execute(node.body, scope)
            if ended is Jump.BREAK:
                return None
            if ended is not None and ended is not Jump.CONTINUE:
                return ended
        return self.execute(node.orelse, scope)

    def _with(self, node: ast.With, scope: Scope) -> Exit:
        return contexts.enter(self, node.items, node.body, scope)

    def _match(self, node: ast.Match, scope: Scope) -> Exit:
        subject = constant(self.evaluate(node.subject, scope), ...)
        for case in node.cases:
            pattern = case.pattern
            value = self.evaluate(pattern.value, scope) if isinstance(pattern, ast.MatchValue) else None
            if isinstance(value, Const) and subject is not ...:
                taken = value.value == subject
            elif not (taken := case is node.cases[-1]):
                taken = self.branches.wanted(case, scope.source)
                self.branches.took(case, scope.source)
            if taken and (case.guard is None or self.holds(case.guard, case.guard, scope)):
                return self.execute(case.body, scope)
        return None

    def _declare(self, node: ast.Global | ast.Nonlocal, scope: Scope) -> None:
        scope.outer_names += tuple(node.names)

    def _define(self, node: ast.stmt, scope: Scope) -> None:
        # A module's names are looked up when they are first used, unless it binds them anew, as notebooks do.
        if scope.parent or any(len(scope.source.bindings.get(name, ())) > 1 for name in bound_names(node)):
            names.define(self, node, scope)


def _reads_any(test: ast.expr, writes: Iterable[PredictedWrite]) -> bool:
    """Whether the condition names a buffer or a parameter that one of the writes changed."""
    written = {write.tensor.memory.name for write in writes} - {""}
    return bool(written) and any(isinstance(node, ast.Attribute) and node.attr in written for node in ast.walk(test))


_HANDLERS: dict[type, Callable[[Interpreter, Any, Scope], Exit]] = {
    ast.Assign: Interpreter._assign,
    ast.AnnAssign: Interpreter._assign,
    ast.AugAssign: Interpreter._augment,
    ast.Delete: Interpreter._delete,
    ast.Expr: Interpreter._expression,
    ast.Return: Interpreter._return,
    ast.Raise: exceptions.throw,
    ast.If: Interpreter._if,
    ast.For: Interpreter._loop,
    ast.While: Interpreter._loop,
    ast.Break: lambda *_: Jump.BREAK,
    ast.Continue: lambda *_: Jump.CONTINUE,
    ast.With: Interpreter._with,
    ast.Try: exceptions.attempt,
    ast.Match: Interpreter._match,
    ast.Global: Interpreter._declare,
    ast.Nonlocal: Interpreter._declare,
    **dict.fromkeys((ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom), Interpreter._define),
}
