"""Whether a patch moves statements past code whose results a trial does not compare."""

import ast
import math
import os
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice

from gradsan.edits.holders.project import Project
from gradsan.model.findings import Edit, Frame
from gradsan.source import aliases, files, ops
from gradsan.source.name_hints import Hint, suggests
from gradsan.source.nodes import FUNCTIONS, SourceNode, Statement
from gradsan.source.syntax import called_name

# What these do shows in the recorded gradients and weights.
_TRAINING = frozenset({"zero_grad", "backward", "manual_backward", "step", "clip_grad_norm_", "clip_grad_value_"})
# These read no weights and draw no random numbers, so they commute with an update.
_PLAIN = frozenset({"item", "detach", "float", "int", "len", "append", "print", "format", "round", "tolist", "cpu"})


def unchecked_crossing(edits: Sequence[Edit], project: Project, helpers: Collection[str] = ()) -> str:
    """Names a statement that now runs on the other side of a moved one and may notice. Empty if there is none.

    `helpers` are functions of other files that are known to run a backward.
    """
    for file in dict.fromkeys(edit.file for edit in edits):
        left, arrived = _moves([edit for edit in edits if edit.file == file])
        span = _statements(file, min(*left, *arrived), max(*left, *arrived)) if left and arrived else []
        compared = _compared(span[0], helpers) if span else set()
        for statement in span:
            is_seen = statement.node in compared and not _may_act_only_later(statement, project)
            if not (statement.node.lineno in left or is_seen or _only_logs(statement, compared)):
                where = files.place(file, statement.node.lineno, os.path.basename(file))
                return f"the code at {where} now runs in another order, and not all that it does can be compared"
    return ""


def _moves(edits: Sequence[Edit]) -> tuple[list[int], list[float]]:
    """The lines that move, and the places between lines that they move to."""
    left: dict[int, str] = {}
    arrived: list[tuple[float, str]] = []
    for edit in edits:
        old, new = ([text.strip() for text in lines] for lines in (edit.old, edit.new))
        for tag, start, stop, new_start, new_stop in SequenceMatcher(None, old, new).get_opcodes():
            if tag != "equal":
                left |= dict(enumerate(old[start:stop], edit.line + start))
                arrived += [(edit.line + start - 0.5, text) for text in new[new_start:new_stop]]
    moved = {*left.values()} & {text for _, text in arrived} - {""}
    return [line for line, text in left.items() if text in moved], [at for at, text in arrived if text in moved]


def _statements(file: str, first: float, last: float) -> list[Statement]:
    """Those between two places, in the innermost block that holds both."""
    numbered = islice(enumerate(files.lines(file), 1), math.ceil(first) - 1, None)
    code = next((number for number, text in numbered if text.strip()[:1] not in ("", "#")), math.ceil(first))
    path = files.nodes_at(Frame(file, code))
    for node in reversed(path[1:]):
        assert isinstance(path[0], ast.Module)
        statement = SourceNode(file, path[0], node)
        if (statement.block[-1].end_lineno or 0) >= int(last) or node is path[1]:
            return [statement.at(s) for s in statement.block if s.lineno <= last and (s.end_lineno or 0) >= first]
    return []


def _compared(statement: Statement, helpers: Collection[str]) -> set[ast.stmt]:
    """Of its block, the statements that train, and those whose results one that trains depends on."""
    trainers = {*_TRAINING, *helpers} | {
        node.name
        for node in ast.walk(statement.tree)
        if isinstance(node, FUNCTIONS) and any(called_name(call) in _TRAINING for call in _calls(node))
    }
    found, needed = set[ast.stmt](), set[str]()
    for node in reversed(statement.block):
        if _bound(node) & needed or any(called_name(call) in trainers for call in _calls(node)):
            found.add(node)
            needed |= aliases.reads(node)
    return found


def _may_act_only_later(statement: Statement, project: Project) -> bool:
    """Whether it, or a function that it calls, may do past the compared steps what it does not do in them."""
    for code in _with_callees(statement, project):
        steps = (code.at(call) for call in _calls(code.node) if called_name(call) == "step")
        if _has_condition(code.node) or not all(_is_an_optimizers(step, project) for step in steps):
            return True
    return False


def _with_callees(statement: Statement, project: Project) -> Iterator[SourceNode[ast.AST]]:
    """The statement, and each of the project's functions that has the name of one that it leads to."""
    waiting, followed = list[SourceNode[ast.AST]]([statement]), set(_TRAINING)
    while waiting:
        yield (code := waiting.pop())
        for name in {called_name(call) for call in _calls(code.node)} - followed:
            followed.add(name)
            if not ops.find(name):
                waiting += (spot for spot in project.named(name, code) if isinstance(spot.node, FUNCTIONS))


def _is_an_optimizers(step: SourceNode[ast.Call], project: Project) -> bool:
    """Any other `step` keeps a count of its own, as a scheduler's does. Without a trial, only the name tells."""
    if not project.is_strict:
        return not suggests(step.text, Hint.SCHEDULER)
    return (step.file, step.node.end_lineno, step.node.end_col_offset) in project.module_calls.steps


def _has_condition(node: ast.AST) -> bool:
    """Whether it has a condition that may first hold past the compared steps, unlike a test for None."""
    tests = (part.test for part in ast.walk(node) if isinstance(part, ast.If | ast.IfExp | ast.While))
    return any(not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.IsNot)) for test in tests)


def _only_logs(statement: Statement, compared: set[ast.stmt]) -> bool:
    """Whether it reads nothing but the step's own results and its counters."""
    calls = _calls(statement.node)
    known = _bound(statement.node).union(*map(_bound, compared))
    known |= {aliases.key(name) for loop in statement.loops for name, _ in aliases.bindings(loop)}
    known |= {name for call in calls if called_name(call) == "append" for name in aliases.reads(call.func)}
    names = {node.id for node in ast.walk(statement.node) if isinstance(node, ast.Name)}
    return all(called_name(call) in _PLAIN for call in calls) and names <= known | _PLAIN


def _bound(node: ast.stmt) -> set[str]:
    variables = [variable for part in ast.walk(node) for variable, _ in aliases.bindings(part)]
    variables += [part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    return set(map(aliases.key, variables))


def _calls(node: ast.AST) -> list[ast.Call]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Call)]
