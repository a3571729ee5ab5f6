"""A copy: before the write, or for the op that saves the tensor."""

import ast
from collections.abc import Iterable, Iterator

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.rewrites.writes import (
    WriteInSource,
    all_writes_of,
    checked,
    handed_back,
    saves_between,
    why_private,
    writes_of,
)
from gradsan.edits import editing
from gradsan.edits.editing import Candidate, Inapplicable, Splice, edits, insert_before, suffix
from gradsan.edits.holders.splits import Split
from gradsan.edits.holders.verdict import may_be_no_tensor
from gradsan.model.findings import Finding, Site
from gradsan.source import aliases, ops
from gradsan.source.nodes import FUNCTIONS, Expression, SourceNode, Statement, call_chain, spot_of
from gradsan.source.syntax import called_name, passed_to, receiver

_GUESSES = 3  # of which operand is the saved tensor
_DEPTH = 4  # calls above the save in which to look for it
_RELATED, _PARTIAL, _NAMED = 8, 4, 6  # how much each sign of being the written tensor counts


def before_write(finding: Finding) -> Iterator[Candidate]:
    """Gives the writer its own tensor."""
    yield from _before(finding, all_writes_of(finding))


def of_argument(finding: Finding) -> Iterator[Candidate]:
    """Gives a function its own tensor, where it writes its argument through a view."""
    writes = [write.through_argument for write in all_writes_of(finding)]
    if all(writes):
        yield from _before(finding, list(filter(None, writes)))


def _before(finding: Finding, writes: list[WriteInSource]) -> Iterator[Candidate]:
    saves = [spot for site in finding.saves for spot in call_chain(site)]
    if any(save.is_in(write.spot.statement.node) for save in saves for write in writes if write.form != "call"):
        raise Inapplicable  # the copy would be saved, and then written
    method = ".copy()" if finding.code == Code.NUMPY_WRITE else ".clone()"
    copied: list[WriteInSource] = []
    for write in sorted(writes, key=lambda write: write.spot.start):
        earlier = [other for other in copied if (other.spot.scope, other.name) == (write.spot.scope, write.name)]
        if not earlier or saves_between(finding, earlier[-1], write):
            copied.append(write)
    splices, splits = zip(*(_own_copy(write, saves, method) for write in copied), strict=True)
    # A write other than `+=` and its kin shows that the value is a tensor.
    doubt = _no_tensor(split for split, write in zip(splits, copied, strict=True) if write.form == "augmented")
    yield Candidate(
        f"write to a copy of `{writes[0].name}`",
        edits([*splices, *handed_back(finding, writes[0])]),
        why_private(finding, writes[0]),
        is_guess=bool(doubt),
        splits=checked(finding, splits),
        doubt=doubt,
    )


def _no_tensor(splits: Iterable[Split]) -> str:
    names = (_short(split.tensor) for split in splits if may_be_no_tensor(split))
    return next((f"`{name}` may also be a number, None or a list, which have no `clone`" for name in names), "")


def _own_copy(write: WriteInSource, saves: list[SourceNode[ast.AST]], method: str) -> tuple[Splice, Split]:
    root, statement = write.root, write.spot.statement
    is_argument = write.form in ("call", "flag") and not isinstance(statement.node, ast.Expr)
    if is_argument or not aliases.can_rebind(root) or not editing.can_hoist(root):
        return suffix(write.target, method), Split(write.target, is_written=True)
    local_saves = [save for save in saves if save.scope is root.scope]
    if isinstance(root.node, ast.Name):  # one copy serves a whole loop that saves nothing
        for loop in root.loops:
            if aliases.is_bound_in(root.node, loop) or any(save.is_in(loop) for save in local_saves):
                break
            statement = root.at(loop)
    if (block := write.no_grad_block) and statement.is_in(block):
        statement = root.at(block)
    value = aliases.definition(root)
    if value and aliases.base_of(value.node) and _follows_directly(statement, value.statement, local_saves):
        return suffix(value, method), Split(value, is_written=True)
    splice = insert_before(statement, f"{root.text} = {root.text}{method}")
    return splice, Split(root, is_written=True, before=statement)


def _follows_directly(statement: Statement, definition: Statement, saves: list[SourceNode[ast.AST]]) -> bool:
    between = any(definition.end <= save.start < statement.end for save in saves)
    return statement.node in definition.block and not between


def in_caller(finding: Finding) -> Iterator[Candidate]:
    """Gives a copy to a function that writes its argument, if that is its job or it is not the user's."""
    for site, write in zip(finding.writes[:1], writes_of(finding), strict=False):
        for call in call_chain(site)[1 : max(len(site.stack), 2)]:
            if not isinstance(call.node, ast.Call):
                continue
            arguments = _arguments_for(call.at(call.node), write)
            for argument in arguments[:_GUESSES]:
                if not isinstance(call.parent, ast.Expr):
                    splice, split = suffix(argument, ".clone()"), Split(argument, is_written=True)
                elif aliases.is_variable(argument.node):
                    splice = insert_before(call.statement, f"{argument.text} = {argument.text}.clone()")
                    split = Split(argument, is_written=True, before=call.statement)
                else:
                    continue
                name, doubt = _short(argument), _no_tensor([split])
                why = f"the call also changes `{name}`, which is read again afterwards. That is rarely meant"
                yield Candidate(
                    f"pass a copy of `{name}`",
                    edits([splice]),
                    why * bool(why_private(finding, write)),
                    is_guess=len(arguments) > 1 or not write.is_on_argument or bool(doubt),
                    splits=(split,),
                    doubt=doubt,
                )


def _arguments_for(call: SourceNode[ast.Call], write: WriteInSource) -> list[Expression]:
    names = aliases.sharing(write.spot, write.target.node)
    if (argument := _argument(call, write.spot, names)) is not None:
        return [argument]
    return [operand for operand in _operands(call) if operand.node is not receiver(call.node)]


def _argument(call: SourceNode[ast.Call], callee: SourceNode[ast.AST], names: set[str]) -> Expression | None:
    """What the call passes for the callee's parameter that has one of these names."""
    scope = callee.scope
    if not isinstance(scope, FUNCTIONS) or (called_name(call.node) != scope.name != "forward"):
        return None
    return next((call.at(value) for name, value in passed_to(scope, call.node).items() if name in names), None)


def of_saved_slice(finding: Finding) -> Iterator[Candidate]:
    """The cheapest copy of all, where the save is known to hold only a part of the written tensor."""
    yield from _for_saves(finding, least=_RELATED + _PARTIAL)


def of_saved_operand(finding: Finding) -> Iterator[Candidate]:
    """Where the source shows which operand is the written tensor."""
    yield from _for_saves(finding, least=_NAMED)


def of_any_saved(finding: Finding) -> Iterator[Candidate]:
    yield from _for_saves(finding, least=0)


def _for_saves(finding: Finding, least: int) -> Iterator[Candidate]:
    ranked = [_saved_expressions(finding, site) for site in finding.saves]
    if not ranked or not all(guesses and guesses[0][0] >= least for guesses in ranked):
        return
    for rank in range(_GUESSES if not least else 1):
        chosen = [guesses[min(rank, len(guesses) - 1)][1] for guesses in ranked]
        if not rank:  # an op may save two parts of one tensor, as in `x[0] * x[1]`
            chosen += [value for guesses in ranked for score, value in guesses if score == _RELATED + _PARTIAL]
        splits = tuple(Split(value, is_written=False) for value in dict.fromkeys(chosen))
        title = f"let backward keep a copy of `{_short(chosen[0])}`"
        doubt = _no_tensor(splits)
        is_sure = not rank and all(_is_sure(finding, guesses) for guesses in ranked)
        yield Candidate(
            "go on with a copy of the saved result" if finding.saved_as == "output" else title,
            edits(suffix(value, ".clone()") for value in chosen),
            is_guess=not is_sure or bool(doubt),
            splits=splits,
            doubt=doubt,
        )


def _is_sure(finding: Finding, guesses: list[tuple[int, Expression]]) -> bool:
    """Whether the source ties the first operand to the write, or the op has no other that it could have saved."""
    is_only = sum(score == 0 for score, _ in guesses) == 1 and bool(finding.tensor and finding.tensor.kind == "tensor")
    # A module that writes too may have saved a tensor of its own.
    writers = {spot.statement.node for site in finding.writes for spot in call_chain(site)[1:]}
    is_only &= guesses[0][1].statement.node not in writers
    return guesses[0][0] >= _NAMED or (is_only and guesses[0][0] == 0 and finding.saved_as == "input")


def _saved_result(finding: Finding, op: Expression) -> list[tuple[int, Expression]]:
    """Nothing if the result is dropped, is a tuple, or is written inside the same call."""
    if (isinstance(op.parent, ast.Attribute) and op.parent.attr in ("values", "indices")) or (
        isinstance(op.parent, ast.Subscript) and isinstance(op.parent.slice, ast.Constant)
    ):
        op = op.at(op.parent)
    is_unpacked = isinstance(op.parent, ast.Assign) and isinstance(op.parent.targets[0], ast.Tuple | ast.List)
    is_writer = any(write.spot.node is op.node for write in writes_of(finding)[:1])
    return [] if is_unpacked or is_writer or isinstance(op.parent, ast.Expr) else [(_NAMED, op)]


def _saved_expressions(finding: Finding, site: Site) -> list[tuple[int, Expression]]:
    """The expressions that may be the saved tensor, likeliest first, each with its score."""
    chain = call_chain(site, _DEPTH)
    if not chain:
        return []
    if finding.saved_as == "output" and isinstance(chain[0].node, ast.expr):
        return _saved_result(finding, chain[0].at(chain[0].node))
    found: list[tuple[int, Expression]] = []
    operands = _operands(chain[0])
    if finding.tensor and "float" in finding.tensor.dtype:
        operands = [operand for operand in operands if operand.node is not _index_of(chain[0].node)]
    for depth, (spot, caller) in enumerate(zip(chain, [*chain[1:], None], strict=True)):
        for operand in operands:
            # A checkpoint's function runs again in backward, so its copy must be made outside it.
            if value := aliases.definition(operand) if operand.is_deferred and not spot.is_deferred else operand:
                found.append((_score(finding, operand) or -depth, _element(value)))
        if not (caller and isinstance(caller.node, ast.Call)):
            break
        passed = (_argument(caller.at(caller.node), spot, aliases.sharing(spot, given.node)) for given in operands)
        operands = [argument for argument in passed if argument and any(aliases.sources(argument.node))]
    return sorted(found, key=lambda pair: -pair[0])


def of_all_saves(finding: Finding) -> Iterator[Candidate]:
    """The last resort, which leaves forward as it is: autograd itself keeps copies of what the saving lines save."""
    spots = [spot_of(site) for site in finding.saves]
    statements = dict.fromkeys(spot.statement for spot in spots if spot and not hasattr(spot.statement.node, "body"))
    splices: list[Splice] = []
    for statement in statements if all(spots) else ():
        torch, imports = editing.torch_name(statement)
        header = f"with {torch}.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):"
        splices += [*imports, editing.wrap(statement, statement, header)]
    yield Candidate("let backward keep copies of all that this line saves", edits(splices), is_guess=True)


def _index_of(node: ast.AST) -> ast.expr | None:
    """The operand that holds positions or a mask, and so no floats."""
    if isinstance(node, ast.Subscript):
        return node.slice
    if not (isinstance(node, ast.Call) and (op := ops.find(called_name(node)))):
        return None
    given = dict(zip(op.params[receiver(node) is not None :], node.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
    return next((given[name] for name in ("index", "indices", "mask", "condition") if name in given), None)


def _score(finding: Finding, operand: Expression) -> int:
    names = aliases.sharing(operand, operand.node)
    value = _element(aliases.definition(operand) or operand)
    for write in writes_of(finding):
        if write.form == "call" and finding.tensor and finding.tensor.kind != "tensor":
            continue  # a module that writes its own state, and not its argument
        shared = names & aliases.sharing(write.spot, write.target.node)
        if shared and (write.spot.scope is operand.scope or not all(map(str.isidentifier, shared))):
            return _RELATED + _PARTIAL * (aliases.is_partial(operand.node) or aliases.is_partial(value.node))
    # Seen from outside, `self.queue` is `memory.queue`, or what `memory.read()` returns.
    paths = [finding.tensor.name if finding.tensor else "", *(w.name for w in writes_of(finding) if "." in w.name)]
    is_named = any(name.endswith("." + path.rpartition(".")[2]) for name in names for path in paths)
    if holder := _getter_of(value.node):
        callers = (write.caller.node for write in writes_of(finding) if write.caller)
        is_named |= any(isinstance(call, ast.Call) and _holder(call) == holder for call in callers)
    return _NAMED * (is_named or (finding.code == Code.NUMPY_WRITE and "numpy" in value.text))


def _holder(call: ast.Call) -> str:
    return aliases.key(call.func.value) if isinstance(call.func, ast.Attribute) else ""


def _getter_of(value: ast.expr) -> str:
    """`memory` in `memory.read().T`."""
    root = aliases.root_of(value)
    return _holder(root) if isinstance(root, ast.Call) and not root.args and not ops.find(called_name(root)) else ""


def _element(operand: Expression) -> Expression:
    """For a list that a comprehension made, the expression of its items."""
    value = aliases.definition(operand) or operand
    return value.at(value.node.elt) if isinstance(value.node, ast.ListComp) else operand


def _operands(spot: SourceNode[ast.AST]) -> list[Expression]:
    """What an op is given, as far as it could be an existing tensor."""
    given: list[ast.expr]
    match node := spot.node:
        case ast.Call():
            own = receiver(node)
            is_method = own is not None and not aliases.key(own).startswith("ctx") and aliases.key(own) != "self"
            given = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg not in (None, "out"))]
            given += [own] if own and is_method and called_name(node) != "apply" else []
        case ast.BinOp():
            given = [node.left, node.right]
        case ast.AugAssign():
            given = [node.value]
        case ast.Subscript() | ast.Attribute():
            statement = spot.statement.node
            given = [node.slice] if isinstance(node, ast.Subscript) else []
            given += [statement.value] if isinstance(statement, ast.Assign) and node in statement.targets else []
        case _:
            given = []
    parts = [part for value in given for part in _parts(value)]
    return [spot.at(part) for part in parts if any(aliases.sources(part)) or _getter_of(part)]


def _parts(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, ast.Lambda):  # as a checkpoint's function
        names = (node for node in ast.walk(value.body) if isinstance(node, ast.Name))
        return [name for name in names if name.id != "self"]
    return list(value.elts) if isinstance(value, ast.Tuple | ast.List) else [value]


def _short(value: Expression) -> str:
    return aliases.key(next(aliases.sources(value.node), value.node))
