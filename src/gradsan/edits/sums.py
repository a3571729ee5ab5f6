"""Starts afresh a sum or a list of the loss's terms, once they have been backpropagated."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradsan.edits.carriers import Carrier
from gradsan.edits.editing import Candidate, Inapplicable, Splice, insert_after, insert_before
from gradsan.edits.steps import Step, cutting
from gradsan.edits.stores import Store, stores_of, stores_of_local
from gradsan.edits.timeline import backward_calls, binds, calls, inputs, loss_names, statements_above
from gradsan.model.findings import Finding
from gradsan.source import aliases
from gradsan.source.nodes import SourceNode, Statement


class ContinuedSum(NamedTuple):
    backward: SourceNode[ast.AST]  # the earlier one
    adding: Statement
    blank: Store  # the sum's first value


def between_passes(finding: Finding) -> Iterator[Candidate]:
    """For a loss that is backpropagated, then added to and backpropagated again in one step."""
    for second in backward_calls(finding)[:1]:
        if continued := continued_sum(second):
            first, adding, blank = continued
            reset = insert_before(adding, f"{blank.target} = {blank.value.text}")
            why = f"`{blank.target}` no longer includes the terms that were already backpropagated"
            yield from cutting(f"start `{blank.target}` afresh", [reset], first, why)


def continued_sum(second: SourceNode[ast.AST]) -> ContinuedSum | None:
    """Finds a backward above this one that had the same loss, which was then added to."""
    above = (second.at(call) for call in calls(second.scope, "backward") if second.at(call).end <= second.start)
    first = max((call for call in above if call.scope is second.scope), key=lambda call: call.start, default=None)
    if first is None:
        return None
    since = [statement for statement in Step(second).feeding if statement.start >= first.end]
    for name in sorted(loss_names(first.node) & loss_names(second.node)):
        adding = [statement for statement in since if name in binds(statement.node)]
        blank = next((store for store in stores_of_local(name, second) if store.is_blank), None)
        if adding and blank and name in inputs([statement.node for statement in since], {name}):
            return ContinuedSum(first, adding[0], blank)
    return None


def is_recurrence(carrier: Carrier, store: Store) -> bool:
    """Whether what is stored is computed from the container itself, as in `states.append(cell(states[-1]))`."""
    return carrier.name in inputs(statements_above(store.statement), aliases.reads(store.value.node))


def collects_terms(carrier: Carrier) -> bool:
    """Whether it collects the terms of the loss."""
    stores = [store for store in carrier.stores if store.may_keep_graph]
    if stores and all(store.form == "appended" for store in stores):
        return not any(is_recurrence(carrier, store) for store in stores)
    is_sum = all(_adds_to_itself(store) for store in stores)
    return bool(stores) and is_sum and _initial(carrier) is not None and _is_term_of_loss(carrier)


def _adds_to_itself(store: Store) -> bool:
    node = store.statement.node
    if isinstance(node, ast.AugAssign):
        return isinstance(node.op, ast.Add | ast.Sub | ast.Div)
    return _is_term(store.target, store.value.node)


def _is_term(name: str, value: ast.AST) -> bool:
    """Whether the value is the variable, perhaps scaled, plus other terms."""
    match value:
        case ast.BinOp(left, ast.Add(), right):
            return _is_term(name, left) or _is_term(name, right)
        case ast.BinOp(left, ast.Div() | ast.Sub()):
            return _is_term(name, left)
    return isinstance(value, ast.Name | ast.Attribute) and aliases.key(value) == name


def _is_term_of_loss(carrier: Carrier) -> bool:
    losses = loss_names(carrier.step.call.node)
    made = (pair for statement in carrier.step.feeding for pair in aliases.bindings(statement.node))
    return carrier.name in losses or any(aliases.key(to) in losses and _is_term(carrier.name, v) for to, v in made)


def _initial(carrier: Carrier) -> Store | None:
    return next((store for store in carrier.stores if store.is_blank), None)


def reset(carrier: Carrier, chain: Sequence[SourceNode[ast.AST]]) -> Splice:
    """Empties the sum or list once a step, at a point where nothing still reads it."""
    path, blank, call = carrier.variable.path, _initial(carrier), carrier.step.call
    if carrier.store and carrier.store.form == "appended":
        if carrier.variable.layout.startswith("deque") and blank and "maxlen" in blank.value.text:
            raise Inapplicable  # a window, which is meant to span steps
        lines = [f"{name}.clear()" for name in (path, *_lists_beside(carrier))]
    else:
        assert blank
        lines = [f"{path} = {blank.value.text}"]
    end = carrier.end_of_step(chain)
    if not _is_read_after(carrier, end):
        return insert_after(end, *lines)
    if call.loops and carrier.region is call.loops[0] and call.statement.parent is carrier.region:
        return insert_before(call.at(call.loops[0].body[0]), *lines)
    return insert_after(end.at(end.block[-1]), *lines)


def _is_read_after(carrier: Carrier, end: Statement) -> bool:
    later = (node for node in end.scope_nodes() if isinstance(node, ast.expr) and end.at(node).start > end.end)
    return any(isinstance(node, ast.Name | ast.Attribute) and aliases.key(node) == carrier.name for node in later)


def _lists_beside(carrier: Carrier) -> Iterator[str]:
    """The other lists that the loss reads, that are filled at the same pace and never emptied, such as rewards."""
    call = carrier.step.call
    for name in sorted(carrier.step.inputs(carrier.region) - {carrier.variable.path} if carrier.region else ()):
        attribute = name[name.rindex(".") :] if "." in name else ""
        stores = stores_of(replace(carrier.variable, path=name, attribute=attribute), call)
        stores = [store for store in stores if store.target.endswith(attribute or name)]
        appends = [store.statement for store in stores if store.form == "appended"]
        assert carrier.store
        in_step = any(
            each.block is carrier.store.statement.block or (each.loops and not call.is_in(each.loops[0]))
            for each in appends
        )
        emptied = [node for node in call.scope_nodes() if isinstance(node, ast.Delete)] + [*calls(call.scope, "clear")]
        if in_step and len(stores) == len(appends) + 1 and not any(name in aliases.reads(node) for node in emptied):
            yield name
