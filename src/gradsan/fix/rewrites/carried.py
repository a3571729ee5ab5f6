"""Cutting a graph that outlives its step: a carried state, a sum that is never reset, a result made too early."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from gradsan.diagnose.syntax import called_name
from gradsan.findings import Finding
from gradsan.fix import aliases, editing
from gradsan.fix.editing import Candidate, Inapplicable, Splice, edits, insert_after, insert_before
from gradsan.fix.spots import FUNCTIONS, Expression, Spot, Statement, call_chain
from gradsan.fix.timeline import (
    backward_calls,
    binds,
    calls,
    feeding,
    inputs,
    loss_names,
    timeline_of,
    without_retain_graph,
)
from gradsan.source.owners import Owner, owner

_CONSTANT = re.compile(r"old|prev|target|adv|return|ref|teacher|baseline|fixed")
_TRUNCATION = (
    "gradients no longer flow into earlier steps, whose weights have changed since (truncated backpropagation)"
)


def _with_and_without_retain(
    title: str, splices: list[Splice], backward: Spot[ast.AST], reading: str
) -> Iterator[Candidate]:
    if dropped := without_retain_graph(backward):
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
    """Looks for what is carried in each function that leads to the backward, then in the modules' attributes."""
    chain = backward_calls(finding)
    ends = {call.scope: call.statement for call in reversed(chain)}  # where a step is over, in each function
    with suppress(Inapplicable):
        line = timeline_of(finding)
        if line.saves and line.is_in_order:
            return
        ends[line.backward.scope] = line[max(line.use, line.writes[-1])]
    for call in chain:
        body = [call.at(node) for node in (call.loops[0] if call.loops else call.scope).body]
        nodes = [statement.node for statement in body]
        above = [node for node in nodes if call.at(node).end <= call.start]
        outer = inputs(above, loss_names(call.node) if call is chain[0] else aliases.reads(call.node))
        carried = sorted(outer & {name for node in nodes for name in binds(node)})
        if released := {name: splices for name in carried if (splices := _release(name, body, ends[call.scope]))}:
            verb = "start {} afresh" if all(_is_sum(name, nodes) for name in released) else "detach {}"
            splices = [splice for splices in released.values() for splice in splices]
            title = verb.format(_listed(released)) + " after each step"
            yield from _with_and_without_retain(title, splices, chain[0], _TRUNCATION)
        yield from _made_before_loop(finding, chain[0], body[0], outer - set(carried))
    if chain:
        yield from _kept_in_attribute(finding, chain[0], list(ends.values()))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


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


def _made_before_loop(
    finding: Finding, backward: Spot[ast.AST], first: Statement, names: set[str]
) -> Iterator[Candidate]:
    """A result that each step reuses was meant either as a constant or to be computed anew."""
    saves = [spot for site in finding.saves for spot in call_chain(site)]
    for loop in first.loops:
        block = first.at(loop).block
        above = block[: block.index(loop)]
        needed = [above[index] for index in feeding(above, names)]
        saving = [index for index, node in enumerate(needed) if any(save.is_in(node) for save in saves)]
        if not saving:
            continue
        stale, made = [], set[str]()
        for index, node in enumerate(needed):
            if index in saving or made & aliases.reads(node):
                stale.append(first.at(node))
                made |= binds(node)
        reused = sorted(made & names)
        shown = _listed(reused)
        lines = [text for statement in stale for text in editing.dedented(statement, statement)]
        moved = [*(editing.remove(s, s) for s in stale), insert_before(first, *lines)]
        fixed = [insert_after(stale[-1], *(f"{name} = {name}.detach()" for name in reused))]
        options = [
            (f"compute {shown} in each step", moved, f"{shown} now follows the weights; detach it to keep it fixed"),
            (f"detach {shown}", fixed, f"{shown} is now a constant; compute it in the loop to train what makes it"),
        ]
        for title, splices, reading in options[:: -1 if any(map(_CONSTANT.search, made)) else 1]:
            yield from _with_and_without_retain(title, splices, backward, reading)


def _kept_in_attribute(finding: Finding, backward: Spot[ast.AST], ends: list[Statement]) -> Iterator[Candidate]:
    """For a module that reads `self.x` and then stores a result in it."""
    saving = [spot for site in finding.saves for spot in call_chain(site) if owner(spot.file) is Owner.PROJECT]
    functions = (node for node in ast.walk(backward.tree) if isinstance(node, FUNCTIONS))
    forwards = (backward.at(node) for node in functions if node.name == "forward")
    for scope in dict.fromkeys([*(spot.at(spot.scope) for spot in saving), *forwards]):
        if isinstance(scope.node, FUNCTIONS) and (carried := _carried_attributes(scope.node)):
            values = {name: _detached(name, _is_tuple(name, scope)) for name in sorted(carried)}
            lines = [f"{name} = {value}" for name, value in values.items()]
            options = [
                insert_after(end, *(line.replace("self.", f"{model}.") for line in lines))
                for inner, outer in pairwise(saving)
                if inner.scope is scope.node and isinstance(outer.node, ast.Call)
                for model in [aliases.key(outer.node.func).removesuffix(f".{scope.node.name}")]
                for end in ends
                if end.scope is outer.scope
            ]
            reader = next(node for node in scope.node.body if carried & aliases.reads(node))
            guarded = (f"{name} = None if {name} is None else {value}" for name, value in values.items())
            for splice in (*options, insert_before(scope.at(reader), *guarded)):
                title = f"detach {_listed(sorted(carried))} between steps"
                yield from _with_and_without_retain(title, [splice], backward, _TRUNCATION)


def _carried_attributes(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    """Those that the function reads, and later sets to something that it has computed."""
    bound = (pair for node in ast.walk(function) for pair in aliases.bindings(node))
    stored = {aliases.key(target) for target, value in bound if aliases.reads(value) - {"self", aliases.key(target)}}
    stored = {name for name in stored if name.startswith("self.")}
    return stored & inputs(function.body, stored)
