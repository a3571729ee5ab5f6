"""A write as it stands in the source, and whether its author meant anyone else to see it."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gradsan.detectors.inplace.codes import Code
from gradsan.edits.editing import Inapplicable, Splice, insert_after
from gradsan.edits.holders.splits import FlagOff, Split
from gradsan.model.findings import Finding, Site
from gradsan.source import aliases
from gradsan.source.name_hints import Hint, suggests
from gradsan.source.nodes import Expression, SourceNode, call_chain
from gradsan.source.syntax import Form, called_name, written_at

_NEVER_SEEN = (Code.LEAF_WRITE, Code.LEAF_VIEW_WRITE, Code.OVERLAPPING_WRITE, Code.SHARED_GRADIENT)


@dataclass(frozen=True)
class WriteInSource:
    spot: SourceNode[ast.AST]
    form: Form
    target: Expression  # `x.data` in `x.data[i] = y`
    caller: SourceNode[ast.AST] | None  # the call of the function that it is in

    @property
    def root(self) -> Expression:
        """The variable that the target starts from."""
        layers = [self.target.at(layer) for layer in aliases.layers(self.target.node)]
        return next(filter(aliases.can_rebind, layers), layers[-1])

    @property
    def name(self) -> str:
        return aliases.key(self.root.node)

    @property
    def through_argument(self) -> "WriteInSource | None":
        """The write as one to an argument, where it goes through a view that is made only to be written."""
        value = aliases.definition(self.root)
        if not value or aliases.is_read_again(self.root) or not aliases.base_of(value.node):
            return None
        write = replace(self, spot=value, form="indexed", target=value)
        return write if write.is_on_argument else None

    @property
    def split(self) -> Split:
        """Where its out-of-place form leaves the old memory behind."""
        target, statement = self.target, self.spot.statement
        while isinstance(target.node, ast.Call) and aliases.is_in_place(target.node):
            target = target.at(aliases.base_of(target.node) or target.node.func)
        rebound = {aliases.key(variable) for variable, _ in aliases.bindings(statement.node)}
        is_own_statement = self.form in ("augmented", "indexed", "rebind") or isinstance(statement.node, ast.Expr)
        is_rebound = aliases.can_rebind(target) and not self.spot.is_deferred
        is_rebound &= (is_own_statement and _is_outermost(self.spot)) or aliases.key(target.node) in rebound
        return Split(target, is_written=True, before=statement if is_rebound else None)

    @property
    def is_refill(self) -> bool:
        """Whether it reuses the tensor's memory for other values, as with a staging buffer."""
        return isinstance(self.spot.node, ast.Call) and called_name(self.spot.node) == "copy_"

    @property
    def no_grad_block(self) -> ast.With | None:
        """The `with no_grad()` that it is in, if its tensor was made outside. Rebinding there would cut the graph."""
        for node in self.spot.outwards():
            if node is self.spot.scope or not isinstance(self.root.node, ast.Name):
                break
            if isinstance(node, ast.With) and "no_grad" in aliases.key(node.items[0]):
                return None if aliases.is_bound_in(self.root.node, node) else node
        return None

    @property
    def is_on_argument(self) -> bool:
        return aliases.is_parameter(self.root) and not aliases.definition(self.root)

    @property
    def must_reach_others(self) -> bool:
        """Whether the write would be lost on a copy: it updates state, or a variable that is not read again."""
        root = self.root
        if not isinstance(root.node, ast.Name):
            return True
        drops_result = isinstance(self.spot.statement.node, ast.Expr | ast.AugAssign) or self.form == "indexed"
        if self.is_on_argument:
            return self._updates_argument or (drops_result and not aliases.is_read_again(root))
        if any(isinstance(loop, ast.For) and self.name in _names(loop.target) for loop in root.loops):
            return True
        value = aliases.definition(root)
        if value is None:  # unpacked from a tuple, or else a global or a closure's, or an earlier cell's
            return not (isinstance(root.scope, ast.Module) or aliases.is_bound_in(root.node, root.scope))
        sources = list(aliases.sources(value.node))
        if not aliases.is_detached(value.node) and any(not isinstance(source, ast.Name) for source in sources):
            return True
        return bool(sources) and drops_result and not aliases.is_read_again(root)

    @property
    def _updates_argument(self) -> bool:
        """Whether its function is called for its effect on the argument."""
        results = [node.value for node in self.spot.scope_nodes() if isinstance(node, ast.Return) and node.value]
        name = getattr(self.spot.scope, "name", "")
        is_dropped = self.caller and isinstance(self.caller.parent, ast.Expr) and name in self.caller.text
        if not results or is_dropped or name.rstrip("_") + "_" == name:
            return True
        returned = {aliases.key(part) for result in results for part in getattr(result, "elts", [result])}
        return suggests(self.name, Hint.STATE) and self.name not in returned


def _is_outermost(write: SourceNode[ast.AST]) -> bool:
    """Whether its statement is just this write, or a chain of in-place calls that it is in."""
    statement = write.statement.node
    if not isinstance(statement, ast.Expr):
        return True
    return write.node in (statement.value, *in_place_chain(statement.value))


def in_place_chain(node: ast.expr) -> list[ast.Call]:
    """The calls in `x.mul_(a).add_(b)`, last first."""
    chain = []
    for layer in aliases.layers(node):
        if not (isinstance(layer, ast.Call) and aliases.is_in_place(layer)):
            break
        chain.append(layer)
    return chain


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def write_at(site: Site) -> WriteInSource | None:
    spot, caller, *_ = *call_chain(site, 2), None, None
    written = written_at(site.innermost)
    if spot and isinstance(spot.node, ast.AugAssign) and aliases.can_rebind(spot.at(spot.node.target)):
        return WriteInSource(spot, "augmented", spot.at(spot.node.target), caller)
    return WriteInSource(spot, written.form, spot.at(written.target), caller) if spot and written.target else None


def writes_of(finding: Finding) -> list[WriteInSource]:
    """The writes that have source. From a log or from source alone, only the likeliest suspect."""
    return [write for site in _sites(finding) if (write := write_at(site))]


def all_writes_of(finding: Finding) -> list[WriteInSource]:
    """For an edit at the writer, which is no fix unless the first write is among them."""
    if not (finding.writes and write_at(finding.writes[0])):
        raise Inapplicable
    return writes_of(finding)


def _sites(finding: Finding) -> list[Site]:
    return finding.writes if finding.confidence == "observed" else finding.writes[:1]


def saves_between(finding: Finding, first: WriteInSource, later: WriteInSource) -> bool:
    """Whether an op saves the tensor after one write in a function, and before another."""
    saves = (spot for site in finding.saves for spot in call_chain(site) if spot.scope is first.spot.scope)
    return any(first.spot.statement.end <= save.start < later.spot.statement.end for save in saves)


def checked(finding: Finding, splits: Iterable[Split | FlagOff]) -> tuple[Split | FlagOff, ...]:
    """Nobody can rely on a write that never reaches its memory, nor on one to a gradient that autograd shares."""
    return () if finding.code in _NEVER_SEEN else tuple(dict.fromkeys(splits))


def handed_back(finding: Finding, write: WriteInSource) -> list[Splice]:
    """A hook that no longer edits its gradient in place must return the new one."""
    if finding.code != Code.SHARED_GRADIENT or any(isinstance(n, ast.Return) for n in write.spot.scope_nodes()):
        return []
    is_hook = write.is_on_argument and not write.spot.is_deferred
    return [insert_after(write.spot.at(write.spot.scope.body[-1]), f"return {write.name}")] if is_hook else []


def why_private(finding: Finding, write: WriteInSource) -> str:
    """Why making the write private is the likely intent even if other code read its result. Empty if it is not."""
    if write.must_reach_others or (finding.tensor and finding.tensor.kind == "parameter"):
        return ""
    if finding.code == Code.DATA_WRITE and aliases.is_detached(write.target.node) and not write.is_on_argument:
        return ""
    value = aliases.definition(write.root)
    if value and aliases.is_partial(value.node) and not aliases.is_detached(value.node):
        return ""  # a slice is often taken in order to write through it
    whose = "the caller's tensor" if write.is_on_argument else "a tensor that goes by another name"
    return (
        f"the write to `{write.name}` also changes {whose}, which is read again afterwards. That is rarely meant, "
        "so this patch keeps the write to itself. If it was meant, copy the tensor where it is saved instead"
    )
