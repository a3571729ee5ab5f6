"""A training step as a run of statements: where the save, the write and the backward fall, and what feeds what."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradsan.diagnose.syntax import called_name, receiver
from gradsan.findings import Finding, Site
from gradsan.fix import aliases
from gradsan.fix.editing import Inapplicable, Splice, keyword, set_keywords
from gradsan.fix.spots import Spot, Statement, call_chain
from gradsan.source.owners import Owner, owner

_GROWS = ("append", "extend", "add_")


@dataclass(frozen=True)
class Timeline:
    """The innermost block that holds both the write and the backward. The numbers are positions in it."""

    statements: list[Statement]
    saves: list[int]
    writes: list[int]
    use: int
    backward: Spot[ast.AST]

    def __getitem__(self, index: int) -> Statement:
        return self.statements[index]

    @property
    def nodes(self) -> list[ast.stmt]:
        return [statement.node for statement in self.statements]

    @property
    def is_in_order(self) -> bool:
        """Whether the write falls between the save and the backward of one pass through the block."""
        return self.writes[-1] < self.use and all(save < self.writes[0] for save in self.saves[:1])

    def calling(self, name: str, among: range) -> list[int]:
        return [index for index in among if any(calls(self[index].node, name))]

    def feeding(self, index: int) -> list[int]:
        """The statements above that the loss of the backward at `index` is computed from."""
        return feeding(self.nodes[:index], set().union(*map(loss_names, calls(self[index].node, "backward"))))


def backward_calls(finding: Finding) -> list[Spot[ast.AST]]:
    """The calls that lead to the backward, innermost first. A framework's own loop is not the one to edit."""
    chain = call_chain(finding.uses[0]) if finding.uses else []
    return [spot for spot in chain if owner(spot.file) is Owner.PROJECT]


def timeline_of(finding: Finding) -> Timeline:
    for backward in backward_calls(finding):
        for node in backward.outwards():
            if node is backward.scope:
                break
            if isinstance(node, ast.stmt) and (writes := _positions(finding.writes, block := backward.at(node).block)):
                statements = [backward.at(statement) for statement in block]
                return Timeline(statements, _positions(finding.saves, block), writes, block.index(node), backward)
    raise Inapplicable


def _positions(sites: Sequence[Site], block: list[ast.stmt]) -> list[int]:
    spots = [spot for site in sites for spot in call_chain(site)]
    return sorted({block.index(node) for spot in spots for node in block if spot.is_in(node)})


def calls(node: ast.AST, ending: str) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call) and called_name(part).endswith(ending))


def subject(call: ast.Call) -> ast.expr | None:
    """`opt` in `opt.step()` and `scaler.step(opt)`, or `loss` in `loss.backward()` and `fabric.backward(loss)`."""
    own = receiver(call)
    by_helper = own is None or aliases.key(own).endswith(("self", "scaler", "accelerator", "fabric", "autograd"))
    return next(iter(call.args), None) if by_helper else own


def without_retain_graph(backward: Spot[ast.AST]) -> list[Splice]:
    if isinstance(backward.node, ast.Call) and (flag := keyword(backward.node, "retain_graph")):
        return [set_keywords(backward.at(backward.node), without=[flag])]
    return []


def loss_names(backward: ast.AST) -> set[str]:
    loss = subject(backward) if isinstance(backward, ast.Call) else None
    return aliases.reads(loss) if loss else set()


def binds(node: ast.AST) -> set[str]:
    """The variables that a statement sets or adds to."""
    names = set()
    for part in ast.walk(node):
        if not isinstance(part, ast.comprehension):
            names |= {aliases.key(target) for target, _ in aliases.bindings(part)}
        if isinstance(part, ast.AugAssign):
            names.add(aliases.key(aliases.root_of(part.target)))
        elif isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store):
            names.add(aliases.key(aliases.root_of(part)))
        elif isinstance(part, ast.Call) and called_name(part) in _GROWS and (own := receiver(part)):
            names.add(aliases.key(own))
    return names


def feeding(statements: Sequence[ast.stmt], names: set[str]) -> list[int]:
    return _trace(statements, names)[0]


def inputs(statements: Sequence[ast.stmt], names: set[str]) -> set[str]:
    """The variables that the names are computed from and that these statements do not set afresh."""
    return _trace(statements, names)[1]


def _trace(statements: Sequence[ast.stmt], names: set[str]) -> tuple[list[int], set[str]]:
    found, wanted = [], set(names)
    for index, statement in reversed(list(enumerate(statements))):
        if binds(statement) & wanted:
            found.append(index)
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                wanted -= {aliases.key(target) for target, _ in aliases.bindings(statement)}
                wanted |= aliases.reads(statement)
            elif isinstance(statement, ast.For | ast.With) and not aliases.reads(statement).isdisjoint(wanted | names):
                own = {aliases.key(target) for target, _ in aliases.bindings(statement)}
                head = aliases.reads(statement.iter) if isinstance(statement, ast.For) else set()
                wanted = (inputs(statement.body, wanted | binds(statement) & wanted) - own) | head
            else:
                wanted |= aliases.reads(statement)
    return found[::-1], wanted
