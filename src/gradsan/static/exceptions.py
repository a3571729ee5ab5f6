"""`try` and `raise`. A `raise` that is reached is followed to its handler; any other error is an unknown condition."""

import ast

from gradsan.static.project import dotted
from gradsan.static.run import Exit, Run
from gradsan.static.values import Scope, unknown

_ANY = frozenset({"Exception", "BaseException"})
# What ends work from outside, and so says nothing about whether the work is meant to run.
_INTERRUPTIONS = frozenset({"KeyboardInterrupt", "SystemExit", "StopIteration", "OutOfMemoryError"})


def attempt(run: Run, node: ast.Try, scope: Scope) -> Exit:
    """Run a `try` statement."""
    handler = next((h for h in node.handlers if _goes_on(h) and run.branches.catches(h, scope.source)), None)
    ended = None
    if not handler:
        ended = _run_body(run, node, scope)
        handler = next((h for h in node.handlers if run.raised and _catches(h, run.raised)), None)
    if handler:
        run.raised = ""
        if handler.name:
            scope.names[handler.name] = unknown()
        ended = run.execute(handler.body, scope)
    else:
        ended = ended or run.execute(node.orelse, scope)
    raised, run.raised = run.raised, ""
    if (last := run.execute(node.finalbody, scope)) is None:
        run.raised = raised
    return last or ended


def _run_body(run: Run, node: ast.Try, scope: Scope) -> Exit:
    may_be_cut = any(map(_expects_failure, node.handlers))
    outer, run.handlers = run.handlers, (*run.handlers, *node.handlers)
    run.tape.doubts += may_be_cut
    ended = run.execute(node.body, scope)
    run.tape.doubts -= may_be_cut
    run.handlers = outer
    return ended


def throw(run: Run, node: ast.Raise, scope: Scope) -> Exit:
    """Run a `raise` statement. Without a handler it only ends the function: it may be one that a subclass replaces."""
    error = _last_name(node.exc) if node.exc else "Exception"
    if any(_catches(handler, error) for handler in run.handlers):
        run.raised = error
    return unknown()


def _last_name(node: ast.expr) -> str:
    return dotted(node).rpartition(".")[2]


def _caught(handler: ast.ExceptHandler) -> set[str]:
    if handler.type is None:
        return {"BaseException"}
    return set(map(_last_name, handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]))


def _catches(handler: ast.ExceptHandler, error: str) -> bool:
    return not _caught(handler).isdisjoint({error, *_ANY})


def _goes_on(handler: ast.ExceptHandler) -> bool:
    """Whether the statements after the `try` may run after the handler."""
    last = handler.body[-1]
    exits = isinstance(last, ast.Expr) and _last_name(last.value) in ("exit", "quit")
    return not (exits or isinstance(last, ast.Raise))


def _expects_failure(handler: ast.ExceptHandler) -> bool:
    """Whether the body is a mere attempt: the handler names the error that it expects, or has another way."""
    caught, inner = _caught(handler) - _INTERRUPTIONS, list(ast.walk(handler))
    if not (caught and _goes_on(handler)) or any(isinstance(node, ast.Raise) for node in inner):
        return False
    return not caught <= _ANY or any(isinstance(node, ast.Assign | ast.Return) and node.value for node in inner)
