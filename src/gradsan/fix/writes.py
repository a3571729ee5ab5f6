"""A write as it stands in the source, and whether its author meant anyone else to see it."""

import ast
from dataclasses import dataclass

from gradsan.codes import Code
from gradsan.diagnose.syntax import Form, called_name, written_at
from gradsan.findings import Finding, Site
from gradsan.fix import aliases
from gradsan.fix.spots import FUNCTIONS, Expression, Spot, spot_of


@dataclass(frozen=True)
class Write:
    spot: Spot[ast.AST]
    form: Form
    target: Expression  # `x.data` in `x.data[i] = y`

    @property
    def root(self) -> Expression:
        """The variable that the target starts from."""
        layers = [self.target.at(layer) for layer in aliases.layers(self.target.node)]
        return next(filter(aliases.can_rebind, layers), layers[-1])

    @property
    def name(self) -> str:
        return aliases.key(self.root.node)

    @property
    def is_refill(self) -> bool:
        """Whether it reuses the tensor's memory for other values, as with a staging buffer."""
        return isinstance(self.spot.node, ast.Call) and called_name(self.spot.node) == "copy_"

    @property
    def is_on_argument(self) -> bool:
        return aliases.is_parameter(self.root) and not aliases.definition(self.root)

    @property
    def is_in_procedure(self) -> bool:
        """Whether its function is called for its effect on its arguments."""
        scope = self.spot.scope
        returns = any(isinstance(node, ast.Return) and node.value for node in self.spot.scope_nodes())
        return isinstance(scope, FUNCTIONS) and (not returns or scope.name.rstrip("_") + "_" == scope.name)

    @property
    def must_reach_others(self) -> bool:
        """Whether the write would be lost on a copy: it updates state, or a view that is not read again."""
        root = self.root
        if not isinstance(root.node, ast.Name):
            return True
        if self.is_on_argument:
            return self.is_in_procedure or (self.form != "augmented" and aliases.looks_like_state(root.node))
        if any(isinstance(loop, ast.For) and self.name in _names(loop.target) for loop in root.loops):
            return True
        value = aliases.definition(root)
        if value is None:  # unpacked from a tuple, or else a global or a closure's
            return not aliases.is_bound_in(root.node, root.scope)
        if aliases.is_detached(value.node):
            return False
        if any(not isinstance(source, ast.Name) for source in aliases.sources(value.node)):
            return True
        used = not isinstance(self.spot.statement.node, ast.Expr | ast.AugAssign) and self.form != "indexed"
        return aliases.base_of(value.node) is not None and not used and not aliases.is_read_after(root)


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def write_at(site: Site) -> Write | None:
    spot, written = spot_of(site.innermost), written_at(site.innermost)
    if spot and isinstance(spot.node, ast.AugAssign) and aliases.can_rebind(spot.at(spot.node.target)):
        return Write(spot, "augmented", spot.at(spot.node.target))
    return Write(spot, written.form, spot.at(written.target)) if spot and written.target else None


def writes_of(finding: Finding) -> list[Write]:
    """The writes that have source. From a log or from source alone, only the likeliest suspect."""
    sites = finding.writes if finding.confidence == "observed" else finding.writes[:1]
    return [write for site in sites if (write := write_at(site))]


def private_reading(finding: Finding, write: Write) -> str:
    """Why making the write private is the likely intent even if other code read its result. Empty if it is not."""
    if write.must_reach_others or (finding.tensor and finding.tensor.kind == "parameter"):
        return ""
    if finding.code is Code.DATA_WRITE and aliases.is_detached(write.target.node) and not write.is_on_argument:
        return ""
    value = aliases.definition(write.root)
    if value and aliases.is_partial(value.node) and not aliases.is_detached(value.node):
        return ""  # a slice is often taken in order to write through it
    whose = "the caller's tensor" if write.is_on_argument else "a tensor that goes by another name"
    return (
        f"the write to `{write.name}` also changes {whose}, which is read again afterwards. That is rarely meant, "
        "so this patch keeps the write to itself. If it was meant, copy the tensor where it is saved instead"
    )
