"""State that a checkpointed method reads through `self`, and so reads again in backward."""

import ast
from collections.abc import Iterator

from gradsan.detectors.inplace.rewrites.writes import writes_of
from gradsan.edits import editing
from gradsan.edits.editing import Candidate, Inapplicable, Splice, edits
from gradsan.edits.holders.project import class_around
from gradsan.model.findings import Finding
from gradsan.source import aliases
from gradsan.source.nodes import FUNCTIONS, SourceNode, spot_of
from gradsan.source.syntax import called_name


def pass_state(finding: Finding) -> Iterator[Candidate]:
    """Makes a copy of the attribute an argument, which the checkpoint keeps."""
    call = spot_of(finding.saves[0].innermost) if finding.saves else None
    if not (call and isinstance(call.node, ast.Call) and called_name(call.node) == "checkpoint" and call.node.args):
        return
    function = call.node.args[0]
    method = _method(call.at(function))
    known = [finding.tensor.name if finding.tensor else "", *(write.name for write in writes_of(finding))]
    for name in dict.fromkeys(path.rpartition(".")[2] for path in known):
        uses = [
            method.at(n)
            for n in ast.walk(method.node)
            if isinstance(n, ast.Attribute) and aliases.key(n) == f"self.{name}"
        ]
        taken = {getattr(node, "id", getattr(node, "arg", "")) for node in ast.walk(method.node)}
        is_written = any(write.spot.is_in(method.node) for write in writes_of(finding))
        if uses and name not in taken and not is_written and all(isinstance(u.node.ctx, ast.Load) for u in uses):
            splices = [editing.replace(use, name) for use in uses]
            splices.append(_new_parameter(method, len(call.node.args), name))
            splices += [
                _new_argument(caller, f"self.{name}" + ".clone()" * (called_name(caller.node) == "checkpoint"))
                for caller in _callers(call.at(function))
            ]
            yield Candidate(f"pass a copy of `self.{name}` to the checkpoint", edits(splices))


def _class_of(spot: SourceNode[ast.AST]) -> ast.ClassDef:
    if found := class_around(spot):
        return found
    raise Inapplicable


def _method(function: SourceNode[ast.expr]) -> SourceNode[ast.FunctionDef | ast.AsyncFunctionDef]:
    for node in _class_of(function).body:
        if isinstance(node, FUNCTIONS) and aliases.key(function.node) == f"self.{node.name}" != "self.forward":
            return function.at(node)
    raise Inapplicable


def _callers(function: SourceNode[ast.expr]) -> Iterator[SourceNode[ast.Call]]:
    """Each use of the method must be a call or a checkpoint of it, in its own class."""
    name = aliases.key(function.node)
    for node in ast.walk(function.tree):
        if isinstance(node, ast.Attribute) and f"self.{node.attr}" == name:
            use = function.at(node)
            call = use.parent
            is_call = isinstance(call, ast.Call) and (call.func is node or called_name(call) == "checkpoint")
            if aliases.key(node) == name and _class_of(use) is not _class_of(function):
                continue  # another class's method of the same name
            if not (isinstance(call, ast.Call) and is_call and aliases.key(node) == name):
                raise Inapplicable
            if len(call.args) + (call.func is node) != len(_method(function).node.args.args):
                raise Inapplicable
            yield function.at(call)


def _new_parameter(method: SourceNode[ast.FunctionDef | ast.AsyncFunctionDef], given: int, name: str) -> Splice:
    parameters = method.node.args
    if parameters.defaults or parameters.vararg or len(parameters.args) != given or given < 2:
        raise Inapplicable
    return _after(method.at(parameters.args[-1]), name)


def _new_argument(call: SourceNode[ast.Call], value: str) -> Splice:
    return _after(call.at(call.node.args[-1]), value)


def _after(last: SourceNode[ast.AST], text: str) -> Splice:
    return Splice(last.file, last.end, last.end, f", {text}")
