"""Ends the graph of what one step hands to the next: detaches a state, resets a sum, or clears a list."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradsan.edits import editing, sums
from gradsan.edits.carriers import Carrier, carriers_of, listed, reads_of
from gradsan.edits.detach_shapes import detached, detached_at
from gradsan.edits.editing import Candidate, Inapplicable, Splice, insert_after, insert_before
from gradsan.edits.steps import cutting, runs_once
from gradsan.edits.stores import Store
from gradsan.edits.timeline import backward_calls
from gradsan.model.findings import Finding
from gradsan.source import aliases, ops
from gradsan.source.nodes import FUNCTIONS, SourceNode, Statement, call_chain
from gradsan.source.syntax import called_name

_TRUNCATION = "gradients no longer flow into earlier steps (truncated backpropagation)"
_AFRESH = "each loss no longer includes the terms of earlier steps"
_STORED = "what is stored is now a constant, so gradients do not flow into the step that made it"
_LOOP_VARIABLES = ("module", "layer", "submodule")


def cut(finding: Finding) -> Iterator[Candidate]:
    """One edit for all of the carriers, since the fault stays while any is left."""
    carriers = [carrier for carrier in carriers_of(finding) if carrier.is_handed_on]
    if not carriers:
        return
    chain = call_chain(finding.uses[0])
    stored = [carrier for carrier in carriers if _is_memory(carrier)]
    afresh = [carrier for carrier in carriers if carrier not in stored and sums.collects_terms(carrier)]
    states = [carrier for carrier in carriers if carrier not in (*stored, *afresh)]
    splices = [
        *(splice for carrier in stored for splice in detached_at(carrier.stores, carrier.variable)),
        *(sums.reset(carrier, chain) for carrier in afresh),
        *(splice for family in _families(states) for splice in _detached_after_step(family, chain)),
    ]
    parts = (
        (states, "detach {} after each step", _TRUNCATION),
        (afresh, "start {} afresh in each step", _AFRESH),
        (stored, "store {} without the graph", _STORED),
    )
    title = " and ".join(words.format(listed(some)) for some, words, _ in parts if some)
    why = "; ".join(why for some, _, why in parts if some)
    yield from cutting(title, splices, next(iter(backward_calls(finding)), chain[0]), why)


def _is_memory(carrier: Carrier) -> bool:
    """Whether it keeps a record of results that reach the loss by another way: a bank, or a running statistic."""
    store = carrier.store
    if store is None:
        return False
    if store.form in ("appended", "item") and not sums.is_recurrence(carrier, store):
        return any(_is_read_beside(store, name) for name in _stored_variables(store.value.node))
    blends = any(_is_complement(node) for node in ast.walk(store.statement.node))
    return carrier.variable.is_buffer and (blends or store.form == "in place")


def _stored_variables(value: ast.expr) -> Iterator[str]:
    if isinstance(value, ast.Tuple):
        yield from (name for part in value.elts for name in _stored_variables(part))
    elif isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and called_name(value) == "clone":
        yield from _stored_variables(value.func.value)
    elif isinstance(root := aliases.root_of(value), ast.Name):
        yield root.id


def _is_read_beside(store: Store, name: str) -> bool:
    scope = store.statement.at(store.statement.scope)
    is_given = any(isinstance(node, ast.arg) and node.arg == name for node in scope.scope_nodes())
    return is_given or any(not use.is_in(store.statement.node) for use in reads_of(scope, [name], []))


def _is_complement(node: ast.AST) -> bool:
    """`1 - momentum`, or the second of two constant weights in a sum."""
    match node:
        case ast.BinOp(ast.Constant(1), ast.Sub()):
            return True
        case ast.BinOp(ast.BinOp(ast.Constant(float(a)), ast.Mult()), ast.Add(), ast.BinOp(ast.Constant(float(b)))):
            return abs(a + b - 1) < 1e-9
    return isinstance(node, ast.Call) and called_name(node) == "lerp"


def _families(carriers: list[Carrier]) -> list[list[Carrier]]:
    """The attributes of like modules in one model belong together."""
    families: defaultdict[object, list[Carrier]] = defaultdict(list)
    for carrier in sorted(carriers, key=lambda carrier: carrier.variable.path):
        variable = carrier.variable
        key = (variable.model, variable.classes) if variable.model and variable.classes else variable.path
        families[key].append(carrier)
    return list(families.values())


def _detached_after_step(family: list[Carrier], chain: Sequence[SourceNode[ast.AST]]) -> list[Splice]:
    """After the update. Where a framework runs the loop, at the start of the method that it calls for each step."""
    first = family[0]
    variable = first.variable
    is_own_loop = runs_once(first.step.call, chain)
    place = first.end_of_step(chain) if is_own_loop else _start_of_training_step(first, chain)
    model = variable.model if is_own_loop else "self"
    if len({each.variable.path.removesuffix(each.variable.attribute) for each in family}) == 1:
        paths = {model + each.variable.path.removeprefix(variable.model): each for each in family}
        lines = [line for path, each in paths.items() for line in _detaching(each, path, place, has_run=is_own_loop)]
    else:
        lines = _for_each_module(family, model, place)
    torch, imports = editing.torch_name(place)
    needs_torch = any(f"{torch}.is_tensor" in line for line in lines)
    return [*imports * needs_torch, insert_after(place, *lines) if is_own_loop else insert_before(place, *lines)]


def _for_each_module(family: list[Carrier], model: str, place: Statement) -> list[str]:
    variable, indent = family[0].variable, editing.indent_step(place)
    module = next((name for name in _LOOP_VARIABLES if name not in aliases.reads(place.scope)), "each_module")
    test = f'type({module}).__name__ == "{variable.classes[0].function}"'
    if variable.class_name and place.file == variable.frame.file:
        test = f"isinstance({module}, {variable.class_name})"
    paths = {module + each.variable.attribute: each for each in family}
    body = [line for path, each in paths.items() for line in _detaching(each, path, place, has_run=False)]
    return [f"for {module} in {model}.modules():", f"{indent}if {test}:", *(2 * indent + line for line in body)]


def _detaching(carrier: Carrier, path: str, place: Statement, *, has_run: bool) -> list[str]:
    """The lines that detach the variable. `has_run` is whether a forward is sure to have stored in it by then."""
    if not (value := detached(path, carrier.variable.layout)):
        raise Inapplicable
    first = [store for store in carrier.stores if getattr(store.statement.scope, "name", "") == "__init__"]
    starts_as_tensor = bool(first) and all(aliases.reads(store.value.node) for store in first)
    if (has_run or starts_as_tensor) and not _may_be_no_tensor(carrier):
        return [f"{path} = {value}"]
    torch, _ = editing.torch_name(place)
    holder, _, name = path.rpartition(".")
    present = path if has_run or first or not name.isidentifier() else f'getattr({holder}, "{name}", None)'
    test = f"{torch}.is_tensor({present})" if carrier.variable.layout == "tensor" else f"{present} is not None"
    return [f"if {test}:", f"{editing.indent_step(place)}{path} = {value}"]


def _may_be_no_tensor(carrier: Carrier) -> bool:
    """Whether some step may leave a number or None in it, though the step that was observed left a tensor."""
    stores = [store for store in carrier.stores if store.may_keep_graph]
    constants = [store for store in carrier.stores if store.is_blank and not aliases.reads(store.value.node)]
    if any(_has_plain_branch(store.value.node) for store in stores):
        return True
    is_number = any(type(getattr(store.value.node, "value", None)) in (int, float) for store in constants)
    results = (store.value.node for store in stores if store.form in ("whole", "unpacked"))
    is_returned = any(isinstance(each, ast.Call) and not _is_an_op(each) for each in results)
    if is_returned and (is_number or carrier.variable.is_scalar):
        return True  # a function of the program's may return a number in its place
    backward = carrier.step.call
    may_be_skipped = all(any(not backward.is_in(guard) for guard in store.guards) for store in stores)
    last = stores[-1].statement
    is_reset = any(each.statement.scope is last.scope and each.statement.start > last.start for each in constants)
    return bool(constants) and (may_be_skipped or is_reset)


def _is_an_op(call: ast.Call) -> bool:
    return (
        isinstance(call.func, ast.Attribute)
        and aliases.key(call.func.value) != "self"
        and bool(ops.find(call.func.attr))
    )


def _has_plain_branch(value: ast.expr) -> bool:
    """Whether Python picks the value among several, as `max(0, x)` and `x if ok else None` do."""
    is_builtin = isinstance(value, ast.Call) and isinstance(value.func, ast.Name) and value.func.id in ("max", "min")
    return is_builtin or isinstance(value, ast.IfExp | ast.BoolOp)


def _start_of_training_step(carrier: Carrier, chain: Sequence[SourceNode[ast.AST]]) -> Statement:
    """The first statement of the model's `training_step`, which Lightning calls."""
    trees = {spot.file: spot for spot in (*chain[-1:], carrier.step.call, *(s.statement for s in carrier.stores))}
    methods = [
        spot.at(node)
        for spot in trees.values()
        for node in ast.walk(spot.tree)
        if isinstance(node, FUNCTIONS) and node.name == "training_step"
    ]
    if len(methods) != 1 or not carrier.variable.model:
        raise Inapplicable
    [method] = methods
    return method.at(method.node.body[ast.get_docstring(method.node) is not None])
