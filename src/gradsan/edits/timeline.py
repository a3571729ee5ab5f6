"""A training step as a run of statements: where the save, the write and the backward fall, and what feeds what."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from gradsan.edits.editing import Inapplicable, Splice, keyword, set_keywords
from gradsan.model.findings import Finding, Site
from gradsan.source import aliases
from gradsan.source.nodes import FUNCTIONS, SourceNode, Statement, call_chain
from gradsan.source.owners import Owner, owner
from gradsan.source.syntax import called_name, receiver

_GROWS = ("append", "extend", "add_")


@dataclass(frozen=True)
class Timeline:
    """The innermost block that holds both the write and the backward. The numbers are positions in it."""

    statements: list[Statement]
    saves: list[int]
    writes: list[int]
    use: int
    backward: SourceNode[ast.AST]
    helpers: dict[str, ast.AST]  # the functions, called from the block, that run a backward for it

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

    def backward_at(self, index: int) -> SourceNode[ast.Call] | None:
        """The statement's call of `backward`, or of a helper that makes one."""
        found = (c for c in calls(self[index].node, "") if called_name(c).endswith("backward") or self.is_helper(c))
        return next(map(self[index].at, found), None)

    def is_helper(self, call: ast.Call) -> bool:
        return called_name(call) in self.helpers

    def losses(self, index: int) -> set[str]:
        """The variables that the backward at `index` starts from."""
        names = set().union(*map(loss_names, calls(self[index].node, "backward")))
        for call in filter(self.is_helper, calls(self[index].node, "")):
            names = names.union(*map(aliases.reads, (*call.args, *call.keywords)))
        return names

    def feeding(self, index: int) -> list[int]:
        """The statements above that the loss of the backward at `index` is computed from."""
        return feeding(self.nodes[:index], self.losses(index))

    def runs_again(self, finding: Finding, among: range) -> bool:
        """Whether one of these statements runs the saving network once more, for the same loss."""
        holder = finding.tensor.name.rpartition(".")[0] if finding.tensor else ""
        saving = {_callee(call.node) for call in _saving_calls(finding, self.backward.scope)}
        fresh = (index for index in self.feeding(self.use) if index in among and index not in self.saves)
        called = {_callee(call) for index in fresh for call in calls(self[index].node, "")}
        owners = {re.sub(r"^self\.|\.\w+$", "", name) for name in called} | called
        return bool(called & saving) or any(f".{name}." in f".{holder}." for name in owners)


def _callee(call: ast.Call) -> str:
    return aliases.key(call.func).removesuffix(".forward")


def _saving_calls(finding: Finding, scope: ast.AST) -> list[SourceNode[ast.Call]]:
    """The calls in this function that lead to a save."""
    spots = (spot for site in finding.saves for spot in call_chain(site) if spot.scope is scope)
    return [spot.at(spot.node) for spot in spots if isinstance(spot.node, ast.Call)]


def backward_calls(finding: Finding) -> list[SourceNode[ast.AST]]:
    """The calls that lead to the backward, innermost first. A framework's own loop is not the one to edit."""
    chain = call_chain(finding.uses[0]) if finding.uses else []
    return [spot for spot in chain if owner(spot.file) is Owner.PROJECT]


def timeline_of(finding: Finding) -> Timeline:
    """At the level where the stacks of the write and the backward part."""
    chain = call_chain(finding.uses[0]) if finding.uses else []
    for depth, backward in enumerate(chain):
        above = chain[depth + 1 :]
        for node in backward.outwards():
            if node is backward.scope:
                break
            block = backward.at(node).block if isinstance(node, ast.stmt) else []
            if isinstance(node, ast.stmt) and (writes := _positions(finding.writes, block, above)):
                statements, saves = [backward.at(part) for part in block], _positions(finding.saves, block, above)
                line = Timeline(statements, saves, writes, block.index(node), backward, _helpers(finding, backward))
                # A package's step is edited only if the whole fault is in it.
                if owner(backward.file) is Owner.PROJECT or (saves and line.is_in_order):
                    return line
    raise Inapplicable


def _positions(sites: Sequence[Site], block: list[ast.stmt], above: list[SourceNode[ast.AST]]) -> list[int]:
    """Of the sites that lie in this very call of the block's function, and not in another call of it."""
    index_of: dict[ast.AST, int] = {node: index for index, node in enumerate(block)}
    return sorted(
        {
            index_of[node]
            for chain in map(call_chain, sites)
            for depth, spot in enumerate(chain, 1)
            if all(own.node is other.node for own, other in zip(chain[depth:], above, strict=False))
            for node in spot.outwards()
            if node in index_of
        }
    )


def _helpers(finding: Finding, level: SourceNode[ast.AST]) -> dict[str, ast.AST]:
    helpers: dict[str, ast.AST] = {}
    for chain in map(call_chain, (*finding.writes, *finding.uses[:1])):
        below = [spot.scope for spot in takewhile(lambda spot: spot.scope is not level.scope, chain)]
        running = next((scope for scope in below if any(calls(scope, "backward"))), None)
        if running and isinstance(below[-1], FUNCTIONS) and not below[-1].name.endswith("backward"):
            helpers[below[-1].name] = running
    return helpers


def calls(node: ast.AST, ending: str) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call) and called_name(part).endswith(ending))


def statements_above(spot: SourceNode[ast.AST]) -> list[ast.stmt]:
    """Those before its own in the same block."""
    block = spot.block
    return block[: block.index(spot.statement.node)]


def subject(call: ast.Call) -> ast.expr | None:
    """`opt` in `opt.step()` and `scaler.step(opt)`, or `loss` in `loss.backward()` and `fabric.backward(loss)`."""
    own = receiver(call)
    by_helper = own is None or aliases.key(own).endswith(("self", "scaler", "accelerator", "fabric", "autograd"))
    return next(iter(call.args), None) if by_helper else own


def without_retain_graph(backward: SourceNode[ast.AST]) -> list[Splice]:
    flag = keyword(backward.node, "retain_graph") if isinstance(backward.node, ast.Call) else None
    if isinstance(backward.node, ast.Call) and isinstance(flag, ast.Constant):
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
            elif isinstance(statement, ast.If):
                branches = inputs(statement.body, wanted) | inputs(statement.orelse, wanted)
                wanted = branches | aliases.reads(statement.test)
            else:
                wanted |= aliases.reads(statement)
    return found[::-1], wanted
