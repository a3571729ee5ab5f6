"""Finds the optimizers and backward calls of a step in its source, and moves or limits them."""

import ast
import re
from typing import NamedTuple

from gradsan.edits import editing
from gradsan.edits.editing import Inapplicable, Splice, insert_after, insert_before, keyword, remove
from gradsan.edits.timeline import Timeline, calls, subject, timeline_of
from gradsan.model.findings import Finding
from gradsan.source import aliases
from gradsan.source.name_hints import Hint, suggests
from gradsan.source.nodes import Expression, SourceNode
from gradsan.source.syntax import called_name, receiver


def in_order(finding: Finding) -> tuple[Timeline, int | None]:
    """The step, if it runs save, write, backward, and the position of an earlier backward that the write follows."""
    line = timeline_of(finding)
    if not line.is_in_order:
        raise Inapplicable
    earlier = line.calling("backward", range(line.saves[0] + 1 if line.saves else 0, line.writes[0]))
    if (call := line.backward_at(line.writes[0])) and line.is_helper(call.node):
        return line, line.writes[0]
    return line, earlier[-1] if earlier else None


def steps_in(line: Timeline, among: range) -> dict[int, Expression]:
    """What these statements call `step` of, by position."""
    subjects = {index: subject(next(calls(line[index].node, "step"))) for index in line.calling("step", among)}
    return {index: line[index].at(node) for index, node in subjects.items() if node}


def optimizer_in(line: Timeline, among: range) -> tuple[int, Expression]:
    """The first of these statements that makes a step, and its optimizer."""
    for found in steps_in(line, among).items():
        return found
    raise Inapplicable


def optimizers_after(line: Timeline, backward: int) -> list[Expression]:
    """Those that step on the gradients of the backward at this position."""
    index, first = optimizer_in(line, range(backward, len(line.statements)))
    end = min(line.calling("backward", range(index + 1, len(line.statements))), default=len(line.statements))
    found = {first.text: first}
    for other in steps_in(line, range(index + 1, end)).values():
        signs = bool(networks_of(other)), suggests(other.text, Hint.OPTIMIZER)
        if all(signs):
            found.setdefault(other.text, other)
        elif any(signs):
            raise Inapplicable  # it may need these gradients, or be a moving average or a scheduler
    return list(found.values())


def two_optimizers(finding: Finding) -> tuple[Timeline, int, Expression]:
    """For a step between the losses of two optimizers: the timeline, the first backward, and its optimizer."""
    line, first = in_order(finding)
    _, early = optimizer_in(line, range(line.writes[0], line.use))
    _, late = optimizer_in(line, range(line.use, len(line.statements)))
    if first is None or early.text == late.text:
        raise Inapplicable
    return line, first, early


class EarlyStep(NamedTuple):
    """The numbers are positions in the timeline."""

    backward: int
    start: int
    end: int
    optimizer: Expression


def early_steps(finding: Finding) -> tuple[Timeline, list[EarlyStep]]:
    """The fault's own step, and those of the other networks that the saving line runs, such as a twin critic."""
    line, first, early = two_optimizers(finding)
    start = line.writes[0]
    end = max(index for index in line.writes if not line.calling("backward", range(start + 1, index)))
    found = [EarlyStep(first, start, end, early)]
    used = set().union(*(aliases.reads(line[index].node) for index in line.saves))
    for index, optimizer in steps_in(line, range(min(line.saves, default=line.use), line.use)).items():
        is_other = (index in line.writes or networks_of(optimizer) & used) and not start <= index <= end
        if is_other and (backwards := line.calling("backward", range(line.saves[0], index))):
            found.append(EarlyStep(backwards[-1], index, index, optimizer))
    return line, sorted(found, key=lambda step: step.start)


def _parameters(optimizer: Expression) -> str:
    """The source of a list of the optimizer's parameters. `inputs=` raises for one that is frozen, now or later."""
    made = aliases.definition(optimizer)
    if made and isinstance(made.node, ast.Call) and made.node.args:
        given = made.node.args[0]
        if isinstance(given, ast.Call) and called_name(given) == "parameters":
            return f"[p for p in {made.at(given).text} if p.requires_grad]"
    return f'[p for g in {optimizer.text}.param_groups for p in g["params"] if p.requires_grad]'


def networks_of(optimizer: Expression) -> set[str]:
    """Those whose `parameters()` it is made from, in this function or, for an attribute, anywhere in the file."""
    name, made = aliases.key(optimizer.node), aliases.definition(optimizer)
    bound = (pair for node in ast.walk(optimizer.tree) for pair in aliases.bindings(node))
    values = [made.node] if made else [value for target, value in bound if aliases.key(target) == name]
    return {aliases.key(own) for value in values for call in calls(value, "parameters") if (own := receiver(call))}


def backward_of(line: Timeline, index: int) -> SourceNode[ast.Call]:
    if call := line.backward_at(index):
        return call
    raise Inapplicable


def limited(line: Timeline, index: int) -> list[Splice]:
    """Limits the backward at this position to the weights that are stepped after it."""
    call = backward_of(line, index)
    if line.is_helper(call.node):
        raise Inapplicable
    return with_inputs(call, *optimizers_after(line, index))


def with_inputs(call: SourceNode[ast.Call], *optimizers: Expression) -> list[Splice]:
    """Limits a backward to the optimizers' weights."""
    if keyword(call.node, "inputs"):
        return []
    first, *rest = parts = [_parameters(optimizer) for optimizer in optimizers]
    words = re.findall(r"[^\W\d_][^\W_]*", "" if rest else optimizers[0].text)
    name = "_".join([*[w for w in words if w != "self" and not suggests(w, Hint.OPTIMIZER)][-2:], "weights"])
    weights = " + ".join(parts)
    if call.end[1] + len(f", inputs={weights}") <= editing.WIDTH or name in aliases.reads(call.scope):
        return [editing.set_keywords(call, inputs=weights)]
    lines = []
    for sign, part in [("=", first), *(("+=", part) for part in rest)]:
        if len(call.statement.indent + (line := f"{name} {sign} {part}")) <= editing.WIDTH:
            lines.append(line)
        else:
            lines += [f"{name} {sign} [", editing.indent_step(call.statement) + part[1:-1], "]"]
    return [insert_before(call.statement, *lines), editing.set_keywords(call, inputs=name)]


def clears(line: Timeline, index: int, optimizer: Expression) -> bool:
    """Whether the statement clears the optimizer's gradients, through it or through its network."""
    names = {aliases.key(optimizer.node), *networks_of(optimizer)}
    return any(aliases.key(own) in names for call in calls(line[index].node, "zero_grad") if (own := receiver(call)))


def move(line: Timeline, runs: list[tuple[int, int]], after: int) -> list[Splice]:
    """Moves runs of statements, each given by its first and last position, below another statement."""
    splices, lines = [], []
    for first, last in runs:
        gone = remove(line[first], line[last])
        above, below = editing.neighbouring_lines(gone)
        if not above.strip() and not below.strip():  # a paragraph of its own stays one
            gone = Splice(gone.file, gone.start, (gone.end[0] + 1, len(below) + 1), "")
            lines.append("")
        splices.append(gone)
        lines += editing.dedented(line[first], line[last])
    return [*splices, insert_after(line[after], *lines)]
