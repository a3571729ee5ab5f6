"""Edits for a result that is computed once and meets several backward calls: make it a constant, or compute it anew."""

import ast
from collections.abc import Iterator, Sequence

from gradsan.edits import detach_shapes, editing
from gradsan.edits.carriers import Carrier, carriers_of, listed, reads_of
from gradsan.edits.editing import Candidate, Inapplicable, Splice, insert_after, insert_before
from gradsan.edits.steps import Step, cutting, runs_once
from gradsan.edits.stores import classes_of
from gradsan.edits.timeline import backward_calls, binds, calls, feeding, statements_above
from gradsan.model.findings import Finding
from gradsan.source import aliases
from gradsan.source.nodes import FUNCTIONS, SourceNode, Statement, call_chain
from gradsan.source.syntax import called_name

MOST_RECOMPUTED = 8  # statements


def _reused(finding: Finding) -> tuple[list[Carrier], SourceNode[ast.AST]]:
    """The carriers, if all were computed once, and the backward call."""
    carriers = carriers_of(finding)
    if not carriers or any(carrier.is_handed_on or not carrier.store for carrier in carriers):
        raise Inapplicable
    return carriers, next(iter(backward_calls(finding)), carriers[0].step.call)


def as_constant(finding: Finding) -> Iterator[Candidate]:
    """Only where no weight is left without a gradient: they are not trained, or each step runs them again."""
    carriers, backward = _reused(finding)
    is_constant = finding.observed.get("is_constant")
    if is_constant if is_constant is not None else all(map(_is_run_again, carriers)):
        splices = [s for each in carriers for s in detach_shapes.detached_at(filter(None, [each.store]), each.variable)]
        why = f"{listed(carriers)} is now a constant; to train what makes it, compute it in each step"
        yield from cutting(f"detach {listed(carriers)} where it is made", splices, backward, why)


def _is_run_again(carrier: Carrier) -> bool:
    """Whether the step calls each network that the stored value came from."""
    assert carrier.store
    in_step = [each for each in carrier.step.feeding if carrier.region and each.is_in(carrier.region)]
    networks = _networks(carrier.store.statement)
    return bool(networks) and networks <= set().union(*map(_networks, in_step))


def _networks(statement: Statement) -> set[str]:
    names = (call.func for call in calls(statement.node, "") if not any(calls(call.func, "")))
    return {name for name in map(aliases.key, names) if not name.startswith(("torch.", "F."))}


def in_each_step(finding: Finding) -> Iterator[Candidate]:
    carriers, backward = _reused(finding)
    splices = [splice for carrier in carriers for splice in _in_each_step(finding, carrier)]
    why = f"{listed(carriers)} now follows the weights"
    yield from cutting(f"compute {listed(carriers)} in each step", splices, backward, why)


def _in_each_step(finding: Finding, carrier: Carrier) -> list[Splice]:
    store, call = carrier.store, carrier.step.call
    assert store
    if any(map(_makes_a_leaf, calls(store.statement.node, ""))):
        raise Inapplicable  # each step would start from a new weight
    if carrier.is_cache:
        return _without_cache(finding, carrier)
    if store.statement.scope is not call.scope:
        return _in_the_reader(carrier)
    loop = next((loop for loop in call.loops if not store.statement.is_in(loop)), None)
    if loop is None or (isinstance(loop, ast.For) and carrier.name in aliases.reads(loop.iter)):
        raise Inapplicable
    if carrier.region is not loop or loop is not call.loops[0] or not runs_once(call, call_chain(finding.uses[0])):
        raise Inapplicable  # one pass of the loop would still use it for several steps
    return recomputed(finding, carrier.step, call.at(loop), call.at(loop.body[0]))


def _makes_a_leaf(call: ast.Call) -> bool:
    has_flag = editing.keyword(call, "requires_grad") is not None
    return has_flag or called_name(call).endswith(("Parameter", "requires_grad_"))


def recomputed(finding: Finding, step: Step, since: Statement, before: Statement) -> list[Splice]:
    """Runs again, in front of `before`, what the loss takes with a graph from the statements above `since`."""
    stale = [
        statement
        for statement in step.feeding
        if statement.end <= since.start
        and any(detach_shapes.layout(finding, name, statement) for name in binds(statement.node))
    ]
    made: set[str] = set()
    given: set[str] = set()
    for statement in stale:
        given |= _free_reads(statement) - made
        made |= binds(statement.node)
    if not stale or len(stale) > MOST_RECOMPUTED or any(_makes_a_leaf(c) for s in stale for c in calls(s.node, "")):
        raise Inapplicable
    last = since.end if before.is_in(since.node) else before.start
    statements = (step.call.at(node) for node in step.call.scope_nodes() if isinstance(node, ast.stmt))
    others = [each for each in statements if each.start > stale[0].start and not any(each.is_in(s.node) for s in stale)]
    rebound = {aliases.key(name) for each in others if each.start < last for name, _ in aliases.bindings(each.node)}
    if given & (made | rebound):
        raise Inapplicable  # its inputs are no longer what they were
    splices = [insert_before(before, *(line for each in stale for line in editing.dedented(each, each)))]
    simple = [each.node for each in others if each.end <= before.start] + [getattr(since.node, "iter", ast.Pass())]
    needed = set().union(*map(aliases.reads, simple))
    for statement in reversed(stale):  # an original stays if anything else reads it first
        is_skipped = before.parent is not statement.parent and not before.is_in(since.node)
        if binds(statement.node) & needed or is_skipped or len(statement.block) == 1:
            needed |= aliases.reads(statement.node)
        else:
            splices.append(editing.remove(statement, statement))
    return splices


def _free_reads(statement: Statement) -> set[str]:
    """Without what a loop or a `with` sets before it reads it."""
    own = binds(statement.node) if hasattr(statement.node, "body") else set()
    return aliases.reads(statement.node) - own


def _without_cache(finding: Finding, carrier: Carrier) -> list[Splice]:
    """Drops the `if` that skips the computation, or else empties the cache after each step."""
    store = carrier.store
    assert store
    guard = store.statement.parent
    is_only_way = isinstance(guard, ast.If) and not guard.orelse and not isinstance(guard.body[-1], ast.Return)
    if isinstance(guard, ast.If) and is_only_way and carrier.name in aliases.reads(guard.test):
        whole = store.statement.at(guard)
        body = editing.dedented(whole.at(guard.body[0]), whole.at(guard.body[-1]))
        return [editing.remove(whole, whole), insert_after(whole, *body)]
    blank = next((each for each in carrier.stores if each.is_blank and not aliases.reads(each.value.node)), None)
    if not (blank and carrier.is_cache and carrier.variable.attribute):
        raise Inapplicable
    if not runs_once(carrier.step.call, call_chain(finding.uses[0])):
        raise Inapplicable
    path = carrier.variable.path.rpartition("[")[0] if blank.part else carrier.variable.path
    return [insert_after(carrier.step.end(), f"{path} = {blank.value.text}")]


def _in_the_reader(carrier: Carrier) -> list[Splice]:
    """Repeats an attribute's assignment in each other method that reads it. Its plain inputs become attributes."""
    store, classes = carrier.store, classes_of(carrier.variable)
    assert store
    made_in = store.statement.scope
    if not store.target.startswith("self.") or store.form != "whole" or store.part:
        raise Inapplicable
    methods = (kind.at(node) for kind in classes for node in kind.node.body if node is not made_in)
    readers = [reader for method in methods if (reader := _first_reader(method, store.target))]
    own = {getattr(node, "arg", "") for node in ast.walk(made_in)} | binds(made_in)
    inputs = sorted(name for name in aliases.reads(store.value.node) & own - {"self"} if name.isidentifier())
    above = statements_above(store.statement)
    may_have_graph = any("self" in aliases.reads(above[index]) for index in feeding(above, set(inputs)))
    kept = {aliases.key(value): aliases.key(target) for node in above for target, value in aliases.bindings(node)}
    names = {name: kept[name] if kept.get(name, "").startswith("self.") else f"self.{name}" for name in inputs}
    new = [name for name in inputs if kept.get(name) != names[name]]
    taken = {aliases.key(node) for kind in classes for node in ast.walk(kind.node) if isinstance(node, ast.Attribute)}
    if not readers or may_have_graph or any(names[name] in taken for name in new):
        raise Inapplicable
    value = _renamed(store.value.node, names) if names or "\n" in store.value.text else store.value.text
    splices = [insert_before(reader, f"{store.target} = {value}") for reader in readers]
    return splices + [insert_before(store.statement, *(f"{names[name]} = {name}" for name in new))] * bool(new)


def _renamed(value: ast.expr, names: dict[str, str]) -> str:
    copy = ast.parse(ast.unparse(value), mode="eval")
    for node in ast.walk(copy):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return ast.unparse(copy)


def _first_reader(method: SourceNode[ast.stmt], name: str) -> Statement | None:
    body: Sequence[ast.stmt] = method.node.body if isinstance(method.node, FUNCTIONS) else ()
    return next((method.at(node) for node in body if any(reads_of(method.at(node), [name], []))), None)
