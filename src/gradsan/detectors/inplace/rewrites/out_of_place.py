"""The out-of-place form of a write: operators, underscore methods, `out=` and masks."""

import ast
from collections.abc import Iterator

from gradsan.detectors.inplace.rewrites.writes import (
    WriteInSource,
    all_writes_of,
    checked,
    handed_back,
    in_place_chain,
    saves_between,
    why_private,
    writes_of,
)
from gradsan.edits import editing
from gradsan.edits.editing import Candidate, Inapplicable, Splice, edits, prefix, replace, set_keywords
from gradsan.edits.holders.splits import Split
from gradsan.model import catalogue
from gradsan.model.findings import Finding
from gradsan.source import aliases
from gradsan.source.nodes import Expression, SourceNode
from gradsan.source.syntax import called_name, operands, receiver

_OPERATORS: dict[type, tuple[str, int]] = {  # with how tightly each binds
    ast.BitOr: ("|", 1), ast.BitXor: ("^", 2), ast.BitAnd: ("&", 3), ast.LShift: ("<<", 4), ast.RShift: (">>", 4),
    ast.Add: ("+", 5), ast.Sub: ("-", 5), ast.Mult: ("*", 6), ast.Div: ("/", 6), ast.FloorDiv: ("//", 6),
    ast.Mod: ("%", 6), ast.MatMult: ("@", 6), ast.Pow: ("**", 7),
}  # fmt: skip
_RANDOM = {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
_KEEP_THE_VALUES = {"requires_grad_", "share_memory_"}
_ONLY_IN_PLACE = {
    *_RANDOM, *_KEEP_THE_VALUES,
    "copy_", "zero_", "fill_", "fill_diagonal_", "set_", "resize_", "resize_as_", "apply_", "map_", "map2_",
}  # fmt: skip


def rewrite(finding: Finding) -> Iterator[Candidate]:
    first, *later = all_writes_of(finding)
    splices, splits = out_of_place(first), [first.split]
    for write in later:
        try:
            splices += out_of_place(write)
            splits.append(write.split)
        except Inapplicable:
            if not _follows_to_new_memory(finding, first, write):
                raise
    splices += handed_back(finding, first)
    why = why_private(finding, first)
    tensors = (
        sum(not isinstance(value, ast.Constant) for value in operands(write.spot.node)) for write in (first, *later)
    )
    may_promote = max(tensors) > 1 and catalogue.entry(finding.code).group != "refused"
    changed = edits(splices)
    yield Candidate("write it out of place", changed, why, splits=checked(finding, splits), may_promote=may_promote)


def _follows_to_new_memory(finding: Finding, first: WriteInSource, later: WriteInSource) -> bool:
    """Whether a later write is harmless once the first has given its variable a new tensor."""
    is_below = later.spot.scope is first.spot.scope and later.spot.start >= first.spot.statement.end
    is_rebound = bool(first.split.before) and later.name == first.name
    return is_below and is_rebound and not saves_between(finding, first, later)


def rewrite_item(finding: Finding) -> Iterator[Candidate]:
    """For `xs[i] += y`, should `xs` be a list that the source does not show."""
    for spot in (write.spot for write in writes_of(finding)[:1]):
        match spot.node:
            case ast.AugAssign(target=ast.Subscript(slice=ast.Name() | ast.Constant() | ast.UnaryOp() | ast.BinOp())):
                split = Split(spot.at(spot.node.target), is_written=True, before=spot.statement)
                changed = edits([_rebound(spot.at(spot.node))])
                yield Candidate("write it out of place", changed, is_guess=True, splits=(split,))


def _rebound(update: SourceNode[ast.AugAssign]) -> Splice:
    target = update.at(update.node.target).text
    return replace(update, f"{target} = {_operation(update, target)}")


def out_of_place(write: WriteInSource) -> list[Splice]:
    spot, node, statement = write.spot, write.spot.node, write.spot.statement.node
    if write.no_grad_block:
        raise Inapplicable
    if write.form == "indexed" and isinstance(statement, ast.Assign | ast.AugAssign):
        return _masked(write, statement)
    if isinstance(node, ast.Call) and write.form == "out":
        return _without_out(spot.at(node), write.target)
    if isinstance(node, ast.Call) and aliases.is_in_place(node):
        return _without_underscores(spot.at(node))
    if aliases.can_rebind(write.target):
        if isinstance(node, ast.AugAssign):
            return [_rebound(spot.at(node))]
        if write.form == "rebind":
            return [replace(spot, write.target.text)]
    raise Inapplicable


def _operation(update: SourceNode[ast.AugAssign], left: str) -> str:
    """`x / (n + eps)` for `x /= n + eps`. The right side keeps its own parentheses, line breaks and comments."""
    symbol, binding = _OPERATORS[type(update.node.op)]
    value = update.node.value
    after_target = update.text.partition(update.at(update.node.target).text)[2]
    right = after_target.partition(symbol + "=")[2].lstrip(" \t")
    is_bracketed = update.at(value).end != update.end
    if isinstance(value, ast.BinOp):
        is_tighter = _OPERATORS[type(value.op)][1] > binding
    else:
        is_sign = isinstance(value, ast.UnaryOp) and not isinstance(value.op, ast.Not)
        is_tighter = is_sign or isinstance(value, (*editing.ATOMS, ast.Constant))
    return f"{left} {symbol} {right if is_tighter or is_bracketed else f'({right})'}"


def _without_out(call: SourceNode[ast.Call], out: Expression) -> list[Splice]:
    if not aliases.can_rebind(out):
        raise Inapplicable
    rebinding = [prefix(call, f"{out.text} = ")] if isinstance(call.parent, ast.Expr) else []
    return [*rebinding, set_keywords(call, without=[out.node])]


def _without_underscores(call: SourceNode[ast.Call]) -> list[Splice]:
    """Rewrites a whole chain such as `x.mul_(a).add_(b)`, and rebinds `x` if the result was dropped."""
    while isinstance(method := call.parent, ast.Attribute):
        outer = call.at(method).parent
        if not (isinstance(outer, ast.Call) and aliases.is_in_place(outer)):
            break
        call = call.at(outer)
    chain = in_place_chain(call.node)
    while chain and called_name(chain[-1]) in _KEEP_THE_VALUES:
        chain.pop()
    if not (chain and (target := aliases.base_of(chain[-1]))):
        raise Inapplicable
    first = chain.pop()
    if any(aliases.key(target) in aliases.reads(value) for link in chain for value in (*link.args, *link.keywords)):
        raise Inapplicable  # as in `x.mul_(2).add_(x)`, where the second `x` is already doubled
    splices = _first_of_chain(call.at(first), call.at(target))
    splices += [_drop_underscore(call.at(link)) for link in chain if called_name(link) not in _ONLY_IN_PLACE]
    if not isinstance(call.parent, ast.Expr):
        return splices
    if not aliases.can_rebind(call.at(target)):
        raise Inapplicable
    return [prefix(call, f"{call.at(target).text} = "), *splices]


def _first_of_chain(call: SourceNode[ast.Call], target: Expression) -> list[Splice]:
    name, given = called_name(call.node), call.node.args
    if receiver(call.node) is None and "init" in ast.unparse(call.node.func):
        raise Inapplicable
    if name not in _ONLY_IN_PLACE:
        return [_drop_underscore(call)]
    if name == "copy_" and len(given) == 1 and not isinstance(target.node, ast.Name):
        return [replace(call, call.at(given[0]).text)]
    if name in ("zero_", "fill_") and not call.node.keywords:
        torch, imports = editing.torch_name(call)
        arguments = ", ".join([target.text, *(call.at(value).text for value in given)])
        return [*imports, replace(call, f"{torch}.{'full' if given else 'zeros'}_like({arguments})")]
    if name in _RANDOM:
        torch, imports = editing.torch_name(call)
        return [*imports, replace(target, f"{torch}.empty_like({target.text})")]
    return [editing.suffix(target, ".clone()")]


def _drop_underscore(call: SourceNode[ast.Call]) -> Splice:
    if isinstance(call.node.func, ast.Name):
        raise Inapplicable  # the other name may not be imported
    line, column = call.at(call.node.func).end
    return Splice(call.file, (line, column - 1), (line, column), "")


def _masked(write: WriteInSource, statement: ast.Assign | ast.AugAssign) -> list[Splice]:
    """`masked_fill` or `where`, if the index is an elementwise comparison of the tensor itself."""
    target, *others = [statement.target] if isinstance(statement, ast.AugAssign) else statement.targets
    if others or not (isinstance(target, ast.Subscript) and aliases.is_variable(target.value)):
        raise Inapplicable
    spot, tensor, value = write.spot.statement, write.target.text, statement.value
    mask = spot.at(target.slice)
    if not _is_mask_of(aliases.definition(mask) or mask, write.name):
        raise Inapplicable
    if isinstance(statement, ast.AugAssign) and _is_number(value):
        chosen = _operation(spot.at(statement), tensor)
    elif isinstance(value, ast.Subscript) and aliases.key(value.slice) == aliases.key(mask.node):
        chosen = spot.at(value.value).text
        if isinstance(statement, ast.AugAssign):
            raise Inapplicable
    elif isinstance(statement, ast.Assign) and _is_one_value(spot.at(value)):
        return [replace(spot, f"{tensor} = {tensor}.masked_fill({mask.text}, {spot.at(value).text})")]
    else:
        raise Inapplicable
    torch, imports = editing.torch_name(spot)
    return [*imports, replace(spot, f"{tensor} = {torch}.where({mask.text}, {chosen}, {tensor})")]


def _is_number(value: ast.expr) -> bool:
    return not aliases.reads(value) - {"float", "math", "math.inf"}


def _is_one_value(value: Expression) -> bool:
    """As `masked_fill` needs. A variable that this function computes may have a value for each masked element."""
    made = (aliases.definition(value) or value).node
    return _is_number(made) or isinstance(made, ast.Name | ast.Attribute)


def _is_mask_of(mask: Expression, name: str) -> bool:
    match mask.node:
        case ast.Compare(left=ast.Call() as call) if called_name(call) == "abs":
            return name in aliases.reads(call)
        case ast.Compare(left=left):
            return aliases.key(left) == name
        case ast.BinOp(left=inner) | ast.UnaryOp(operand=inner):
            return _is_mask_of(mask.at(inner), name)
        case ast.Call() if called_name(mask.node) in ("isnan", "isinf", "isfinite"):
            return name in aliases.reads(mask.node)
    return False
