"""`with` statements: PyTorch's grad modes, and the context managers of the project."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from gradsan.source.name_hints import Hint, suggests
from gradsan.static import protocols
from gradsan.static.project import dotted
from gradsan.static.run import Exit, Run
from gradsan.static.values import NONE, Call, Function, GradMode, Instance, Partial, Scope, Value, unknown

# Signs that a manager swallows errors, or enters a mode in a way that is not followed.
_UNFOLLOWED = re.compile(r"hook|\.__enter__|enter_context|Mode\b|\bexcept\b|torch\._C")
_EXPECTS_ERRORS = re.compile("[Rr]aises|suppress")


def enter(run: Run, items: Sequence[ast.withitem], body: Sequence[ast.stmt], scope: Scope) -> Exit:
    """Run the body inside the managers."""
    if not items:
        return run.execute(body, scope)
    item, tape = items[0], run.tape
    ended: list[Exit] = []
    raised = ""

    def inside(value: Value, doubt: bool = False) -> None:
        nonlocal raised
        if not ended:
            if item.optional_vars:
                run.bind(item.optional_vars, value, scope)
            tape.doubts += doubt
            ended.append(enter(run, items[1:], body, scope))
            tape.doubts -= doubt
            if run.raised and doubt:  # the manager may swallow it
                ended[0], run.raised = None, ""
            raised, run.raised = run.raised, ""  # so that the manager cleans up

    enabled, hooks = tape.grad_enabled, tape.hooks
    _manage(run, item.context_expr, scope, inside)
    inside(unknown(), doubt=True)  # if the manager was not followed as far as its `yield`
    tape.grad_enabled, tape.hooks = enabled, hooks
    run.raised = run.raised or raised
    return ended[0]


def call_mode(run: Run, mode: GradMode, name: str) -> Value:
    """`__enter__` or `__exit__` of a grad mode, called without `with`."""
    if name == "__enter__" and mode.enabled is not None:
        mode.outer, run.tape.grad_enabled = run.tape.grad_enabled, mode.enabled
    elif name == "__exit__" and mode.enabled is not None:
        run.tape.grad_enabled = mode.outer
    return unknown()


def _manage(run: Run, node: ast.expr, scope: Scope, inside: Callable[[Value, bool], None]) -> None:
    manager, at = run.evaluate(node, scope), scope.at(node)
    match manager:
        case GradMode(hooks=True):
            run.tape.hooks += 1
        case GradMode(enabled=bool(enabled)):
            run.tape.grad_enabled = enabled
        case _ if suggests(dotted(node), Hint.NO_GRAD):
            run.tape.grad_enabled = False
        case Partial(callee=Function() as generator):
            doubt = bool(_UNFOLLOWED.search(generator.closure.source.text(generator.node)))
            resumed = replace(generator, on_yield=lambda value: inside(value, doubt))
            run.call(resumed, Call(at, manager.args, manager.kwargs))
            return
        case Instance(cls=cls) if cls and manager.defines("__enter__"):
            doubt = any(_UNFOLLOWED.search(owner.closure.source.text(owner.node)) for owner in cls.lineage)
            inside(protocols.special(run, manager, "__enter__", at) or unknown(), doubt)
            protocols.special(run, manager, "__exit__", at, NONE, NONE, NONE)
            return
    is_unread = isinstance(manager, Instance) or bool(_EXPECTS_ERRORS.search(dotted(node)))
    inside(unknown(), is_unread or (isinstance(manager, GradMode) and manager.enabled is None and not manager.hooks))
