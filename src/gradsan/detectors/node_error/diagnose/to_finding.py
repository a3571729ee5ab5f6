"""The reports on errors that backward raises."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsan.detectors.node_error.diagnose import state_changes, wording
from gradsan.detectors.node_error.diagnose.state_changes import StateChange
from gradsan.model.events import Frames
from gradsan.model.findings import Finding, Frame, Site
from gradsan.source import files, nodes, syntax
from gradsan.source.backward_errors import Failure
from gradsan.source.op_lines import Located
from gradsan.source.sites import shown, site_of

_SHOWN_CHANGES = 3


@dataclass(frozen=True)
class FailedNode:
    op: str  # empty where only the line is known
    place: Located
    doubt: str = ""  # why it may not be the node that failed
    backward: Frame | None = None  # where a custom Function's `backward` starts
    raised_at: Frames = ()  # the part of the traceback that is in it


def of_node(failure: Failure | None, error: str, node: FailedNode, called_at: Frames) -> Finding:
    site = site_of(node.place.frames)
    op = node.op or (_called_at(site.innermost) if site else "")
    made = site and replace(site, label=f"`{op}` runs here in forward" if op else "runs here in forward", op=op)
    code = wording.code_of(failure)
    inside = site_of(node.raised_at, label="its backward raises here")
    if not inside and node.backward and code == "invalid-gradient":
        inside = site_of(_returns_of(node.backward)[-1:], label="its backward returns the gradients here")
    finding = _finding(
        code,
        wording.headline(failure, failure.subject or op if failure and node.doubt else op),
        [made, inside],
        called_at,
    )
    if code == "backward-error":
        finding.notes["error"] = error
    if reasons := "; ".join(filter(None, [node.doubt, node.place.doubt])):
        finding.confidence = "low" if node.place.confidence == "low" else "medium"
        finding.notes["confidence"] = f"{finding.confidence}: {reasons}"
    return finding


def of_recomputation(
    failure: Failure, at: Frames, called_at: Frames, changes: Sequence[StateChange], reached: Sequence[Frame]
) -> Finding:
    """`reached` has the starts of the functions that the checkpointed call can reach."""
    checkpoint = site_of(at, label="runs here, and again in backward")
    functions = list(state_changes.functions_at(reached))
    writers = {change: site for change in changes if (site := _writer(change, at, called_at, functions))}
    named = [*writers, *(change for change in changes if change.before and change not in writers)][:_SHOWN_CHANGES]
    is_certain = any(change.before for change in named)
    label = "draws a number that the checkpoint does not rewind"
    draws = [] if is_certain else [site_of((*at, draw), label=label) for draw in state_changes.random_draws(functions)]
    sites = [*filter(None, [*draws[:1], *map(writers.get, named)])]
    finding = _finding("recomputation-differs", wording.headline(failure, ""), [checkpoint, *sites], called_at)
    finding.causes = [*sites, *filter(None, [checkpoint])]
    if is_certain:
        finding.message = f"`{named[0].name}` has changed when a checkpointed function runs again in backward"
        described = (f"`{each.name}` was {each.before} and is now {each.after}" for each in named)
        finding.notes["changed"] = ", ".join(described)
    if failure.expected and failure.got:
        unit = " tensors" * failure.expected.isdigit()
        finding.notes["saved"] = f"{failure.expected}{unit} in forward, {failure.got} in backward"
    if sites:
        finding.confidence = "high" if is_certain else "medium"
        finding.notes["confidence"] = f"{finding.confidence}: the line that makes the change was read from the source"
    elif not is_certain:
        finding.notes["state"] = "what has changed was not found"
    return finding


def _writer(
    change: StateChange, at: Frames, called_at: Frames, functions: Sequence[state_changes.Function]
) -> Site | None:
    if found := state_changes.writers_inside(change.name, functions):
        return site_of((*at, found[0]), label=f"changes `{change.name}` each time it runs")
    found = state_changes.writers_between(change.name, shown(at), shown(called_at))
    if change.before and not found:
        found = state_changes.writers_elsewhere(change.name, shown((*called_at, *at)))
    return site_of(found[:1], label=f"changes `{change.name}` before backward")


def of_ready_twice(
    failure: Failure, checkpoints: Sequence[Frames], use: FailedNode | None, called_at: Frames
) -> Finding:
    label = "a reentrant checkpoint runs a backward of its own"
    sites = [site_of(frames, label=label) for frames in dict.fromkeys(checkpoints)][:2]
    sites += [site_of(use.place.frames, label="the parameter is last used here")] if use else []
    finding = _finding("ready-twice", wording.headline(failure, ""), sites, called_at)
    finding.events.sort(key=lambda site: site.line)
    return finding


def _finding(code: str, message: str, sites: list[Site | None], called_at: Frames) -> Finding:
    events = [*filter(None, sites)]
    uses = [*filter(None, [site_of(called_at, label="raised in this backward")])]
    return Finding(code, message, events=events, causes=list(events), uses=uses)


def _called_at(frame: Frame) -> str:
    path = files.nodes_at(frame)
    call = path[-1] if path and isinstance(path[-1], ast.Call) else None
    if call and isinstance(call.func, ast.Attribute) and call.func.attr == "apply":
        return ast.unparse(call.func.value)
    return syntax.called_name(call) if call else ""


def _returns_of(start: Frame) -> list[Frame]:
    own = [function for _, function in state_changes.functions_at([start])][:1]
    returns = (node for function in own for node in nodes.own_nodes(function) if isinstance(node, ast.Return))
    return [files.frame_of(start.file, node, start.function) for node in returns]
