"""Runs without a graph a pass that was never meant to be trained through: a rollout, or a target network's."""

import ast
from collections.abc import Iterator

from gradsan.edits.detach_shapes import without_graph
from gradsan.edits.editing import Candidate, Inapplicable, edits
from gradsan.edits.steps import cutting
from gradsan.edits.timeline import calls, feeding, statements_above, timeline_of
from gradsan.model.findings import Finding
from gradsan.source import aliases, ops
from gradsan.source.name_hints import Hint, suggests
from gradsan.source.nodes import SourceNode, Statement, call_chain
from gradsan.source.syntax import called_name

_COPIES_OR_BLENDS = ("load", "copy", "lerp", "mul_")  # as opposed to a step


def target_network(finding: Finding) -> Iterator[Candidate]:
    """For a network whose weights are copied in, and through which no gradient has to reach a trained weight."""
    is_copied_in = any(
        any(op in write.op.replace("addcmul", "") for op in _COPIES_OR_BLENDS) for write in finding.writes
    )
    if not (finding.saves and finding.writes and is_copied_in):
        return
    passes = [_call_of_network(finding, call_chain(site)) for site in finding.saves]
    trains = finding.observed.get("trains_weights")
    if trains or (trains is None and not all(map(_trains_nothing, passes))):
        return
    network = aliases.key(passes[0].node.func).removesuffix(".forward")
    splices = [splice for call in passes for splice in without_graph(call.statement)]
    why = f"no gradient flows through `{network}` any more, as is usual for a network whose weights are copied in"
    yield Candidate(f"run `{network}` without a graph", edits(splices), why, reorders=True)


def _call_of_network(finding: Finding, chain: list[SourceNode[ast.AST]]) -> SourceNode[ast.Call]:
    """The outermost call of an object that the weight's path, or the line that loads it, goes through."""
    loads = (spot.node for site in finding.writes[:1] for spot in call_chain(site, 1))
    paths = [finding.tensor.name if finding.tensor else ""]
    paths += [aliases.key(call.func) for call in loads if isinstance(call, ast.Call)]
    holders = {part for path in paths for part in path.split(".")[:-1]} - {"self"}
    for spot in reversed(chain):
        if isinstance(spot.node, ast.Call) and not any(spot.scope is each.scope for each in chain[: chain.index(spot)]):
            # What else the statement computes may be what is trained.
            others = (call for call in calls(spot.statement.node, "") if not spot.at(call).is_in(spot.node))
            name = aliases.key(spot.node.func).removesuffix(".forward").rpartition(".")[2]
            if name in holders and all(spot.is_in(call.func) for call in others) and _is_beside_loss(spot):
                return spot.at(spot.node)
    raise Inapplicable


def _is_beside_loss(call: SourceNode[ast.AST]) -> bool:
    """Whether its function also runs something else, so that the call is not all that the loss comes from."""
    others = (each for each in calls(call.scope, "") if not call.at(each).is_in(call.statement.node))
    return any(not ops.find(called_name(each)) and not called_name(each).endswith("backward") for each in others)


def _trains_nothing(call: SourceNode[ast.Call]) -> bool:
    """Whether the source shows that no optimizer gets the network's weights, and that its input is plain data."""
    network = aliases.key(call.node.func).removesuffix(".forward")
    given = (node for node in calls(call.tree, "") if not ops.find(called_name(node)) and called_name(node) != "zip")
    if any(f"{network}.parameters" in aliases.reads(argument) for node in given for argument in node.args):
        return False
    above = statements_above(call)
    names = set().union(*map(aliases.reads, call.node.args))
    made_by = [*call.node.args, *(above[index] for index in feeding(above, names))]
    return all(ops.find(called_name(each)) or not each.args for node in made_by for each in calls(node, ""))


def rollout(finding: Finding) -> Iterator[Candidate]:
    """For results that a loop stores with their graph, though the loss runs the same network afresh."""
    line = timeline_of(finding)
    if not finding.saves or line.saves or not line.runs_again(finding, range(line.use)):
        return
    training = call_chain(finding.uses[0])
    passes = [_stored_pass(call_chain(site), training) for site in finding.saves]
    splices = [splice for statement in passes for splice in without_graph(statement)]
    why = "what the rollout stores is now a constant, so gradients flow only through the pass that the loss makes"
    yield from cutting("store the rollout without its graph", splices, line.backward, why)


def _stored_pass(chain: list[SourceNode[ast.AST]], training: list[SourceNode[ast.AST]]) -> Statement:
    """The outermost statement that leads to the save from a loop which stores results, and does not train."""
    for spot in reversed(chain):
        for loop in spot.loops[:1]:
            stores = any(suggests(called_name(call), Hint.STORES) for call in calls(loop, "")) or any(
                isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in ast.walk(loop)
            )
            if stores and not any(call.is_in(loop) for call in training) and not any(calls(loop, "backward")):
                return spot.statement
    raise Inapplicable
