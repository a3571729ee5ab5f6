"""Reorders forward, backward and update, for a weight or buffer that changes too early."""

import ast
from collections.abc import Iterable, Iterator

from gradsan.detectors.inplace.rewrites.updates import (
    backward_of,
    clears,
    early_steps,
    in_order,
    limited,
    move,
    networks_of,
    optimizer_in,
    optimizers_after,
    steps_in,
    two_optimizers,
    with_inputs,
)
from gradsan.detectors.inplace.rewrites.writes import writes_of
from gradsan.edits import detach_shapes, editing
from gradsan.edits.editing import Candidate, edits, insert_after, insert_before, keyword, remove
from gradsan.edits.reused_results import MOST_RECOMPUTED
from gradsan.edits.timeline import Timeline, backward_calls, binds, calls, timeline_of, without_retain_graph
from gradsan.model.findings import Finding
from gradsan.source import aliases
from gradsan.source.nodes import FUNCTIONS, Expression
from gradsan.source.syntax import called_name


def cut_unneeded_path(finding: Finding) -> Iterator[Candidate]:
    """Detaches what the stepped network made, where the second loss does not train through it."""
    line, first, _ = two_optimizers(finding)
    if _needs_stale_path(finding, line) is not False:
        return
    trained = _trained_last(line)
    needed = line.feeding(line.use)
    stale = _downstream(line, needed)
    shared = set(line.feeding(first))
    names = {name for index in stale if index in shared for name in binds(line[index].node)}
    uses = [
        line[index].at(node)
        for index in needed
        if index not in shared
        for node in ast.walk(line[index].node)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names
    ]
    if uses and not any(trained & aliases.reads(line[index].node) for index in stale if index in shared):
        splices = [editing.suffix(use, ".detach()") for use in uses] + without_retain_graph(backward_of(line, first))
        yield Candidate(
            f"detach `{uses[0].text}`, which this loss is not meant to train", edits(splices), reorders=True
        )
    yield from limit_backward(finding)


def _trained_last(line: Timeline) -> set[str]:
    return set().union(*map(networks_of, optimizers_after(line, line.use)))


def _needs_stale_path(finding: Finding, line: Timeline) -> bool | None:
    """Whether the second loss reaches its weights through the updated ones. None if neither run nor source tells."""
    if (observed := finding.observed.get("leads_to_other_optimizer")) is not None:
        return bool(observed)
    if not (line.saves and (trained := _trained_last(line))):
        return None
    upstream = [index for index in line.feeding(line.use) if index <= line.saves[-1] and _feeds_save(line, index)]
    if any(trained & aliases.reads(line[index].node) for index in upstream):
        return True
    # A method of the same object, such as `self.evaluate(state)`, may run any of its networks.
    called = {aliases.key(call.func) for index in upstream for call in calls(line[index].node, "")}
    methods = {f"self.{node.name}" for node in ast.walk(line.backward.tree) if isinstance(node, FUNCTIONS)}
    return None if called & methods else False


def _feeds_save(line: Timeline, index: int) -> bool:
    from_here = binds(line[index].node)
    for later in range(index + 1, line.saves[-1]):
        if from_here & aliases.reads(line[later].node):
            from_here |= binds(line[later].node)
    return index in line.saves or bool(from_here & aliases.reads(line[line.saves[-1]].node))


def _downstream(line: Timeline, among: list[int]) -> list[int]:
    """Those of the statements that save the old weights, or use a result of one that does."""
    found, names = [], set[str]()
    for index in among:
        if index in line.saves or names & aliases.reads(line[index].node):
            found.append(index)
            names |= binds(line[index].node)
    return found


def limit_backward(finding: Finding) -> Iterator[Candidate]:
    """Skips the stale part of the graph, unless the second optimizer's weights lie beyond it."""
    line, _, _ = two_optimizers(finding)
    if is_needed := _needs_stale_path(finding, line):
        return
    title = f"backpropagate only to the weights of {_listed(optimizers_after(line, line.use))}"
    yield Candidate(title, edits(limited(line, line.use)), reorders=True, is_guess=is_needed is None)


def limit_to_own_turn(finding: Finding) -> Iterator[Candidate]:
    """For networks that learn in turn, each with its own optimizer, on results that all of them made before."""
    line = timeline_of(finding)
    _, optimizer = optimizer_in(line, range(line.use, line.writes[0] + 1))
    turns = {aliases.key(name) for loop in optimizer.loops[:1] for name, _ in aliases.bindings(loop)}
    is_of_turn = finding.observed.get("stage_has_own_optimizer", bool(turns & aliases.reads(optimizer.node)))
    steps = [call for node in line.nodes[line.use :] for call in calls(node, "step")]
    if line.saves or not is_of_turn or len(steps) > 1 or line[line.writes[0]].at(steps[0]).loops != line.backward.loops:
        return
    backward = backward_calls(finding)[0]
    is_same_object = (
        optimizer.text.startswith("self.") and backward.at(backward.scope).parent is line[0].at(line[0].scope).parent
    )
    if isinstance(backward.node, ast.Call) and (backward.scope is optimizer.scope or is_same_object):
        title = f"backpropagate only to the weights of `{optimizer.text}`"
        why = "each loss no longer adds to the gradients of the other networks"
        yield Candidate(title, edits(with_inputs(backward.at(backward.node), optimizer)), why, reorders=True)


def swap_helpers(finding: Finding) -> Iterator[Candidate]:
    """Lets the second network learn first, where a function such as `update(optimizer, loss)` makes each update."""
    line, _ = in_order(finding)
    called = {index: line.backward_at(index) for index in range(line.saves[-1] + 1 if line.saves else 0, line.use + 1)}
    updates = {index: line.helpers[called_name(c.node)] for index, c in called.items() if c and line.is_helper(c.node)}
    early = [index for index in updates if index < line.use]
    if not (line.saves and early and all(map(_clears_gradients_first, updates.values()))):
        return
    needed = line.feeding(line.use)
    if needed[-1:] >= early[:1] or any(_shares_graph(finding, line, index, needed) for index in early):
        return
    if line.use in updates and any(calls(updates[line.use], "step")):
        lines = editing.dedented(line[line.use], line[line.use])
        splices = [remove(line[line.use], line[line.use]), insert_after(line[early[0] - 1], *lines)]
    else:
        step, _ = optimizer_in(line, range(line.use, len(line.statements)))
        made = set().union(*(binds(node) for node in line.nodes[early[0] : early[-1] + 1]))
        if any(made & aliases.reads(node) for node in line.nodes[early[-1] + 1 : step + 1]):
            return
        splices = move(line, [(early[0], early[-1])], step)
    title = f"update from `{_loss_name(line)}` first, while the weights that it saved are unchanged"
    yield Candidate(title, edits(splices), reorders=True, helpers=tuple(line.helpers))


def _clears_gradients_first(helper: ast.AST) -> bool:
    """Else what the other loss leaves in `.grad` would count."""
    backward = min(call.lineno for call in calls(helper, "backward"))
    return any(call.lineno < backward for call in calls(helper, "zero_grad"))


def _shares_graph(finding: Finding, line: Timeline, update: int, needed: list[int]) -> bool:
    own = line.feeding(update)
    shared = {name for index in own if index in needed for name in binds(line[index].node)}
    uses = (line[i].at(node) for i in (*own, update) if i not in needed for node in ast.walk(line[i].node))
    return any(
        getattr(use.parent, "attr", "") not in ("detach", "data") and detach_shapes.layout(finding, use.node.id, use)
        for use in uses
        if isinstance(use.node, ast.Name) and use.node.id in shared
    )


def _loss_name(line: Timeline) -> str:
    names = line.losses(line.use)
    made = {name for index in _downstream(line, line.feeding(line.use)) for name in binds(line[index].node)}
    return min(sorted(names & made or names), key=len, default="the loss")


def swap_updates(finding: Finding) -> Iterator[Candidate]:
    """Lets the second network learn first, if the two losses share no graph."""
    line, early = early_steps(finding)
    for first, _, end, optimizer in early:
        if set(line.saves) & set(line.feeding(first)) or keyword(backward_of(line, first).node, "retain_graph"):
            return
        if not (first and clears(line, first - 1, optimizer)):
            return  # what the other loss leaves in `.grad` would count
        if any(binds(line[index].node) & aliases.reads(line[line.use].node) for index in range(first - 1, end + 1)):
            return
    step, _ = optimizer_in(line, range(line.use, len(line.statements)))
    splices = move(line, [(each.backward - 1, each.end) for each in early], step)
    names = _listed(each.optimizer for each in early)
    title = f"update with {names} last, once the other loss no longer needs the old weights"
    yield Candidate(title, edits(splices), reorders=True)


def _listed(optimizers: Iterable[Expression]) -> str:
    return " and ".join(f"`{optimizer.text}`" for optimizer in optimizers)


def step_after_both(finding: Finding) -> Iterator[Candidate]:
    """Moves the early steps. Each backward is limited to its own weights, or one loss would leak into another's."""
    line, early = early_steps(finding)
    moved = [(step.start, step.end + clears(line, step.end + 1, step.optimizer)) for step in early]
    for index in line.calling("zero_grad", range(early[0].start, line.use)):
        waiting = {step.optimizer.text for step in early if step.start < index}
        later = [
            each for each in steps_in(line, range(index, len(line.statements))).values() if each.text not in waiting
        ]
        if not (any(start <= index <= end for start, end in moved) or any(clears(line, index, each) for each in later)):
            return  # it might clear the gradients that a moved step is waiting with
    backwards = [*line.calling("backward", range(early[0].end + 1, line.use)), line.use]
    passes_others = not {*backwards} <= {line.use, *(step.backward for step in early)}
    if keyword(backward_of(line, early[0].backward).node, "retain_graph"):
        backwards.append(early[0].backward)
    splices = [splice for index in backwards for splice in limited(line, index)] + move(line, moved, line.use)
    title = f"step after {'all' if len(early) > 1 else 'both'} backward calls, each limited to its own weights"
    yield Candidate(title, edits(splices), reorders=True, is_guess=passes_others)


def drop_surplus_step(finding: Finding) -> Iterator[Candidate]:
    """For one optimizer that steps after each of two losses, while their gradients are left to add up."""
    line, first = in_order(finding)
    index, early = optimizer_in(line, range(line.writes[0], line.use))
    _, late = optimizer_in(line, range(line.use, len(line.statements)))
    if first is None or early.text != late.text or line.writes != [index] or not isinstance(line[index].node, ast.Expr):
        return
    if not line.calling("zero_grad", range(first, line.use)) and not line.runs_again(finding, range(index, line.use)):
        why = "the weights are now updated once, from the sum of both gradients, and the first no longer counts twice"
        splices = [remove(line[index], line[index])]
        yield Candidate("step once, after both backward calls", edits(splices), why, by_design=True)


def write_after_backward(finding: Finding) -> Iterator[Candidate]:
    """Moves the write, if nothing between it and the backward depends on it."""
    line, first = in_order(finding)
    moved = range(line.writes[0], line.writes[-1] + 1)
    made = {name for index in moved for name in binds(line[index].node)}
    rest = {name for index in range(moved.stop, line.use + 1) for name in aliases.reads(line[index].node)}
    is_forward = any(index in line.feeding(line.use) for index in moved if not _is_bare(line[index].node))
    if line.runs_again(finding, range(moved.stop, line.use)) and not line.calling("step", moved):
        return  # that pass is meant to see the update
    if first is not None or is_forward or (made & rest and not all(_is_bare(line[index].node) for index in moved)):
        return
    changed, title = edits(move(line, [(moved.start, moved.stop - 1)], line.use)), "move the update after backward"
    if line.calling("step", moved):
        why = "the step came before its backward, so it never used this loss's gradients"
        yield Candidate(title, changed, why, by_design=True, reorders=True)
    else:
        yield Candidate(title, changed, reorders=True, is_guess=_loss_reads_the_write(finding, line))


def _loss_reads_the_write(finding: Finding, line: Timeline) -> bool:
    written = {write.name for write in writes_of(finding) if write.spot.scope is line.backward.scope}
    later = [index for index in (*line.feeding(line.use), line.use) if index > line.writes[-1]]
    return any(written & aliases.reads(line[index].node) for index in later)


def _is_bare(node: ast.stmt) -> bool:
    return not isinstance(node, ast.Assign) or not isinstance(node.targets[0], ast.Name | ast.Tuple)


def recompute(finding: Finding) -> Iterator[Candidate]:
    """Runs the second loss's forward after the update."""
    line, first = in_order(finding)
    stale = _downstream(line, line.feeding(line.use))
    if first is None or not stale or len(stale) > MOST_RECOMPUTED:
        return
    early = [index for index in stale if index < line.writes[0]]
    kept: list[int] = []
    for index in reversed(early):  # what anything else above the update reads stays, and is repeated
        others = (i for i in range(index + 1, line.writes[-1] + 1) if i not in early or i in kept)
        if any(binds(line[index].node) & aliases.reads(line[other].node) for other in others):
            kept.append(index)
    if any(binds(line[index].node) & aliases.reads(line[index].node) and index in kept for index in early):
        return  # running `x = f(x)` again would apply it twice
    lines = [text for index in early for text in editing.dedented(line[index], line[index])]
    following = line[min([line.use, *(index for index in stale if index > line.writes[-1])])]
    splices = [remove(line[index], line[index]) for index in early if index not in kept]
    splices.append(insert_before(following, *lines))
    still_shared = set(line.feeding(first)) & set(line.feeding(line.use)) - set(early)
    splices += (
        [] if any(_calls_module(line[i].node) for i in still_shared) else without_retain_graph(backward_of(line, first))
    )
    loss = _loss_name(line)
    why = (
        f"`{loss}` is now computed with the updated weights, as when updates alternate. To keep the old weights, "
        "take both gradients before either update"
    )
    yield Candidate(f"compute `{loss}` after the update", edits(splices), why, by_design=True)


def _calls_module(node: ast.AST) -> bool:
    return any(not aliases.key(call.func).startswith("torch.") for call in calls(node, ""))
