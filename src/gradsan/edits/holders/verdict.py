"""The answer for a whole patch: who else may hold the memory that it splits."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gradsan.edits.holders.callers import Callers
from gradsan.edits.holders.effects import Effects
from gradsan.edits.holders.flow import Flow
from gradsan.edits.holders.memory import NOTHING
from gradsan.edits.holders.project import Project, Unshown, class_around, place
from gradsan.edits.holders.splits import FlagOff, Split
from gradsan.source import aliases, lineage
from gradsan.source.nodes import FUNCTIONS, SourceNode
from gradsan.source.syntax import parameters, passed_to


def other_holder(changes: Iterable[Split | FlagOff], project: Project) -> str:
    """A clause that says who may miss a write after these changes. Empty if it is shown that nobody does."""
    effects = Effects(project)
    try:
        waiting = [split for change in changes for split in _splits(change, effects)]
        checked: set[tuple[str, tuple[int, int], str]] = set()
        while waiting:
            scope = waiting[0].tensor.at(waiting[0].tensor.scope)
            here = [split for split in waiting if split.tensor.scope is scope.node]
            waiting = [split for split in waiting if split not in here]
            flow = Flow(scope, effects.of_call, here).run()
            for split in set(here) - flow.met.keys():
                raise Unshown(f"the code at {place(split.tensor)} could not be followed")
            for parameter in sorted(flow.state.left_behind):
                if (key := (scope.file, scope.start, parameter)) not in checked:
                    checked.add(key)
                    waiting += _in_callers(scope, parameter, effects)
    except Unshown as unshown:
        return str(unshown)
    except RecursionError:
        return "the code is nested too deeply to follow"
    return ""


def may_be_no_tensor(split: Split) -> bool:
    """Whether its file shows a way for the value to be a number, None or a list, which have no `clone`."""
    tensor, effects = split.tensor, Effects(Project([]))
    function = tensor.at(tensor.scope)
    flow = Flow(function, effects.of_call, [split])
    with suppress(Unshown, RecursionError):  # what it has met by then is all that is known
        flow.run()
    met = flow.met.get(split, NOTHING)
    if any(part.kind in ("constant", "container") for part in met):
        return True
    name = aliases.key(tensor.node)
    tests = (node.test for node in tensor.scope_nodes() if isinstance(node, ast.If | ast.IfExp | ast.Assert))
    if not aliases.is_variable(tensor.node) or any(name in aliases.reads(test) for test in tests):
        return False
    given: list[ast.expr | None] = []
    if name.startswith("self.") and (owner := class_around(tensor)) and not aliases.definition(tensor):
        given += lineage.assigned_to(owner, name)
    if isinstance(function.node, FUNCTIONS) and any(part.parameter == name for part in met):
        given += [default for arg, default in parameters(function.node.args) if arg.arg == name]
        with suppress(Unshown, RecursionError):
            given += [passed_to(function.node, call.node).get(name) for call in Callers(effects).of_function(function)]
    return any(isinstance(value, ast.Constant) for value in given)


def _splits(change: Split | FlagOff, effects: Effects) -> Iterator[Split]:
    if isinstance(change, Split):
        yield change
        return
    for call in Callers(effects).of_value(change.constructor):
        given = [*call.node.args, *(keyword.value for keyword in call.node.keywords)]
        yield from (Split(call.at(value), is_written=True) for value in given[:1])


def _in_callers(function: SourceNode[ast.AST], parameter: str, effects: Effects) -> Iterator[Split]:
    for call in Callers(effects).of_function(function):
        spread: list[ast.expr] = [value for value in call.node.args if isinstance(value, ast.Starred)]
        spread += [keyword.value for keyword in call.node.keywords if not keyword.arg]
        given = passed_to(function.node, call.node).get(parameter)
        yield from (Split(call.at(value), is_written=True) for value in ([given] if given else spread))
