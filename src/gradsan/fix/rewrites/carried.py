"""Cutting a graph that outlives its step: a carried state, a sum that is never reset, a result made too early."""

import ast
import re
from collections.abc import Iterator

from gradsan.diagnose.syntax import called_name
from gradsan.findings import Finding
from gradsan.fix import aliases, editing
from gradsan.fix.editing import Candidate, Splice, edits, insert_after, insert_before, keyword
from gradsan.fix.spots import FUNCTIONS, Expression, Spot, Statement, call_chain
from gradsan.fix.timeline import Timeline, binds, calls, feeding, inputs, loss_names, timeline_of

_CONSTANT = re.compile(r"old|prev|target|adv|return|ref|teacher|baseline|fixed")
_TRUNCATION = (
    "gradients no longer flow into earlier steps, whose weights have changed since (truncated backpropagation)"
)


def _one_use_only(call: Spot[ast.AST]) -> list[Splice]:
    flag = keyword(call.node, "retain_graph") if isinstance(call.node, ast.Call) else None
    return (
        [editing.set_keywords(call.at(call.node), without=[flag])] if flag and isinstance(call.node, ast.Call) else []
    )


def _with_and_without_retain(
    title: str, splices: list[Splice], backward: Spot[ast.AST], reading: str
) -> Iterator[Candidate]:
    if dropped := _one_use_only(backward):
        yield Candidate(f"{title}, and drop `retain_graph`", edits(splices + dropped), reading, by_design=True)
    yield Candidate(title, edits(splices), reading, by_design=True)


def reset_between_passes(finding: Finding) -> Iterator[Candidate]:
    """For a loss that is backpropagated, then added to and backpropagated again in one step."""
    line = timeline_of(finding)
    names = loss_names(line.backward.node)
    for first in line.calling("backward", range(min(line.writes[0], line.use))):
        earlier = line[first].at(next(calls(line[first].node, "backward")))
        for name in sorted(names & loss_names(earlier.node) & inputs(line.nodes[first : line.use], names)):
            adding = [index for index in range(first, line.use) if name in binds(line[index].node)]
            if adding and (blank := _initial(line[first], name)):
                reset = insert_before(line[adding[0]], f"{name} = {blank.text}")
                reading = f"`{name}` no longer includes the terms that were already backpropagated"
                yield from _with_and_without_retain(f"start `{name}` afresh", [reset], earlier, reading)


def _initial(before: Statement, name: str) -> Expression | None:
    """The constant or empty value that the variable starts from."""
    for node in before.scope_nodes():
        for target, value in aliases.bindings(node):
            is_blank = not aliases.reads(value) or (isinstance(value, ast.Call) and "zeros" in called_name(value))
            if aliases.key(target) == name and (is_blank or ast.unparse(value).startswith("torch.tensor(0")):
                return before.at(value)
    return None


def cut(finding: Finding) -> Iterator[Candidate]:
    line = timeline_of(finding)
    if line.saves and line.saves[0] < line.writes[0] < line.use:
        return
    body, names = _loop_body(line), loss_names(line.backward.node)
    top = next(index for index, statement in enumerate(body) if line.backward.is_in(statement.node))
    nodes = [statement.node for statement in body]
    outer = inputs(nodes[:top], names)
    carried = sorted(outer & {name for node in nodes for name in binds(node)})
    last = line[max(line.use, line.writes[-1])]
    if splices := [splice for name in carried for splice in _release(name, body, last)]:
        shown = ", ".join(f"`{name}`" for name in carried if _release(name, body, last))
        verb = "start {} afresh" if all(_is_sum(name, nodes) for name in carried) else "detach {}"
        yield from _with_and_without_retain(
            f"{verb.format(shown)} after each step", splices, line.backward, _TRUNCATION
        )
    yield from _made_before_loop(finding, line, body, outer - set(carried))
    yield from _kept_in_attribute(finding, line)


def _loop_body(line: Timeline) -> list[Statement]:
    loops = line[line.use].loops
    loops = [loop for loop in loops if loop is not line[line.use].node]
    return [line.backward.at(node) for node in (loops[0].body if loops else line.backward.scope.body)]


def _is_sum(name: str, nodes: list[ast.stmt]) -> bool:
    """Whether the variable is only ever added or appended to."""
    values = [value for node in nodes for part in ast.walk(node) for target, value in aliases.bindings(part)
              if aliases.key(target) == name]  # fmt: skip
    return all(isinstance(v, ast.BinOp) and isinstance(v.op, ast.Add) and aliases.key(v.left) == name for v in values)


def _release(name: str, body: list[Statement], last: Statement) -> list[Splice]:
    nodes = [statement.node for statement in body]
    blank = _initial(last, name)
    if _is_sum(name, nodes):
        updates = [part for node in nodes for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
        if any(aliases.key(update.target) == name and isinstance(update.value, ast.Constant) for update in updates):
            return []  # a counter
        if blank and (isinstance(blank.node, ast.List) or "loss" in name or isinstance(blank.node, ast.Constant)):
            is_read_later = any(name in aliases.reads(s.node) for s in body if s.start > last.end)
            after = body[-1] if is_read_later and last.node in nodes else last
            return [insert_after(after, f"{name} = {blank.text}")]
    return [insert_after(last, f"{name} = {_detached(name, _is_tuple(name, last))}")]


def _detached(value: str, is_tuple: bool) -> str:
    return f"tuple(part.detach() for part in {value})" if is_tuple else f"{value}.detach()"


def _is_tuple(name: str, spot: Spot[ast.AST]) -> bool:
    """An LSTM's state is a pair, unless its halves have names of their own."""
    pairs = [(t, v) for node in ast.walk(spot.tree) for t, v in aliases.bindings(node) if aliases.key(t) == name]
    if any(isinstance(value, ast.Tuple) for _, value in pairs):
        return True
    if any(isinstance(value, ast.Call) and aliases.key(value.func).startswith("torch.") for _, value in pairs):
        return False
    halves = (node for node in ast.walk(spot.tree) if isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Load))
    is_half = any(name in map(aliases.key, node.elts) and isinstance(spot.at(node).parent, ast.Call) for node in halves)
    return not is_half and any("LSTM" in called for called in aliases.reads(spot.tree))


def _made_before_loop(finding: Finding, line: Timeline, body: list[Statement], names: set[str]) -> Iterator[Candidate]:
    """A result that each step reuses was meant either as a constant or to be computed anew."""
    saves = [spot for site in finding.saves for spot in call_chain(site)]
    for loop in body[0].loops:
        block = line.backward.at(loop).block
        above = block[: block.index(loop)]
        needed = [above[index] for index in feeding(above, names)]
        saving = [index for index, node in enumerate(needed) if any(save.is_in(node) for save in saves)]
        if not saving:
            continue
        stale, made = [], set[str]()
        for index, node in enumerate(needed):
            if index in saving or made & aliases.reads(node):
                stale.append(line.backward.at(node))
                made |= binds(node)
        reused = sorted(made & names)
        shown = ", ".join(f"`{name}`" for name in reused)
        lines = [text for statement in stale for text in editing.dedented(statement, statement)]
        moved = [*(editing.remove(s, s) for s in stale), insert_before(body[0], *lines)]
        fixed = [insert_after(stale[-1], *(f"{name} = {name}.detach()" for name in reused))]
        options = [
            (f"compute {shown} in each step", moved, f"{shown} now follows the weights; detach it to keep it fixed"),
            (f"detach {shown}", fixed, f"{shown} is now a constant; compute it in the loop to train what makes it"),
        ]
        for title, splices, reading in options[:: -1 if any(map(_CONSTANT.search, made)) else 1]:
            yield from _with_and_without_retain(title, splices, line.backward, reading)


def _kept_in_attribute(finding: Finding, line: Timeline) -> Iterator[Candidate]:
    """For a module that reads `self.x` and then stores a result in it."""
    saving = (spot.at(spot.scope) for site in finding.saves for spot in call_chain(site))
    functions = (node for node in ast.walk(line.backward.tree) if isinstance(node, FUNCTIONS))
    forwards = (line.backward.at(node) for node in functions if node.name == "forward")
    for scope in dict.fromkeys(scope for scope in (*saving, *forwards) if not isinstance(scope.node, ast.Module)):
        body = [scope.at(node) for node in scope.node.body]
        stored = {name for statement in body for name in binds(statement.node) if name.startswith("self.")}
        carried = sorted(stored & inputs(scope.node.body, stored))
        counters = {aliases.key(n.target) for n in ast.walk(scope.node) if isinstance(n, ast.AugAssign)
                    and isinstance(n.value, ast.Constant)}  # fmt: skip
        if not (carried := [name for name in carried if name not in counters]):
            continue
        title = f"detach {', '.join(f'`{name}`' for name in carried)} between steps"
        pairs = [(name, _is_tuple(name, scope)) for name in carried]
        for model in _receivers(finding, scope, line):
            renamed = [(model + name.removeprefix("self"), is_tuple) for name, is_tuple in pairs]
            lines = [f"{name} = {_detached(name, is_tuple)}" for name, is_tuple in renamed]
            splice = insert_after(line[max(line.use, line.writes[-1])], *lines)
            yield from _with_and_without_retain(title, [splice], line.backward, _TRUNCATION)
        last = [statement for statement in body if binds(statement.node) & set(carried)][-1]
        if not any(set(carried) & aliases.reads(s.node) for s in body if s.start > last.end):
            splice = insert_after(last, *(f"{name} = {_detached(name, is_tuple)}" for name, is_tuple in pairs))
        else:
            guarded = (f"{name} = None if {name} is None else {_detached(name, pair)}" for name, pair in pairs)
            splice = insert_before(next(s for s in body if set(carried) & aliases.reads(s.node)), *guarded)
        yield from _with_and_without_retain(title, [splice], line.backward, _TRUNCATION)


def _receivers(finding: Finding, scope: Spot[ast.AST], line: Timeline) -> set[str]:
    """What the training loop calls the module whose method this is."""
    found = set()
    for chain in map(call_chain, finding.saves):
        for inner, outer in zip(chain, chain[1:], strict=False):  # noqa: RUF007
            if inner.scope is scope.node and outer.scope is line.backward.scope and isinstance(outer.node, ast.Call):
                called = aliases.key(outer.node.func)
                found.add(called.removesuffix("." + getattr(scope.node, "name", "")))
    return found
