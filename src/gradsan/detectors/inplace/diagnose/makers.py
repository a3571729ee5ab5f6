"""The line that made a tensor which PyTorch refuses to write: the `expand`, the `chunk`, the inference block."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradsan.detectors.inplace.events import Refusal, TensorName
from gradsan.model.findings import Frame, Site
from gradsan.source import aliases, calls, files, lineage, syntax
from gradsan.source.lineage import Link, Trail
from gradsan.source.nodes import FUNCTIONS
from gradsan.source.ops import PIECES
from gradsan.source.sites import shown

_EXPANDING = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid", "as_strided", "unfold", "repeat"}
_MOST_SHOWN = 2

SEVERAL_VIEWS = "returns several views of one tensor"
UNDER_NO_GRAD = "the view is made here, with gradients off"
EXPANDED = "repeats its elements without copying them"
LEAF, VIEW = "the leaf comes from here", "the view comes from here"
SOURCE = "it comes from here"  # all that is known where the trail ends in a call


def source(refusal: Refusal, label: str = SOURCE) -> list[Site]:
    """The expression at which the written tensor's trail ends."""
    ends = [lineage.certain(trail)[-1] for trail in _trails(refusal)[:1]]
    return [_site(link, label) for link in ends if link.kind in ("call", "source")]


def several_views(refusal: Refusal) -> list[Site]:
    links = (link for trail in _trails(refusal) for link in lineage.certain(trail) if link.name in PIECES)
    return [_site(link, SEVERAL_VIEWS) for link in links][:1] or source(refusal, VIEW)


def view_without_grad(refusal: Refusal) -> list[Site]:
    links = (link for trail in _trails(refusal) for link in lineage.certain(trail) if link.kind == "view")
    made = [_site(link, UNDER_NO_GRAD) for link in links if _has_grad_off(link.frame)]
    return made[:1] or source(refusal, VIEW)


def expansion(refusal: Refusal) -> list[Site]:
    """An expanding op on the tensor's trail, or else the only one in the class that keeps the tensor."""
    links = [link for trail in _trails(refusal) for link in trail if _expands(link)]
    for variable in () if links else refusal.kept_in:
        if len(in_scope := [link for link in _ops_beside(variable) if _expands(link)]) == 1:
            links += in_scope
    return [_site(link, EXPANDED) for link in links[:1]] or source(refusal)


def _expands(link: Link) -> bool:
    return link.kind in ("view", "conversion") and link.name in _EXPANDING  # the method `repeat` copies


def stale_view(refusal: Refusal) -> list[Site]:
    """Where the view was made whose base was then written. `kept_in` names the view, and then its base."""
    frames = shown(refusal.used_at)
    path = files.nodes_at(frames[-1]) if frames else []
    trails = [trail for variable in refusal.kept_in for trail in lineage.of_variable(variable.name, variable.near)]
    if not refusal.kept_in and path:
        trails = [trail for operand in syntax.operands(path[-1]) for trail in lineage.trails(operand, frames)]
    links = [link for trail in trails for link in lineage.certain(trail)]
    for variable in refusal.kept_in:
        links += [link for link in _ops_beside(variable) if _is_view_of(link, variable.name)]
    pieces = [_site(link, SEVERAL_VIEWS) for link in links if link.name in PIECES]
    without_grad = [_site(link, UNDER_NO_GRAD) for link in links if link.kind == "view" and _has_grad_off(link.frame)]
    return {"pieces": pieces, "no_grad": without_grad}.get(refusal.detail, [])[:1]


def _is_view_of(link: Link, name: str) -> bool:
    return link.kind == "view" and isinstance(link.node, ast.expr) and aliases.key(aliases.root_of(link.node)) == name


def inference(refusal: Refusal) -> list[Site]:
    """The assignment that an `inference_mode` block runs, and that block."""
    ends = (lineage.certain(trail)[-1] for trail in _trails(refusal))
    links = list({end.node: end for end in ends if end.kind in ("call", "source")}.values())
    near = [*refusal.write.frames[::-1], *(link.frame for link in links)]
    trees = dict(calls.trees(near, libraries=True))
    blocks = [
        (files.frame_of(file, opener), calls.run_by(block, trees.values()))
        for file, tree in trees.items()
        for block in ast.walk(tree)
        for opener in _openers(block)
        if "inference_mode" in ast.unparse(opener)
    ]
    made = [(link, opener) for link in links for opener, run in blocks if link.node in run]
    if made:
        (link, opener), label = made[0], "every tensor made under this is an inference tensor"
        is_sure = all(other is link for other, _ in made)
        block = Site.at(opener, label, "inference_mode")
        return [_site(link, f"it {'is' if is_sure else 'may be'} made here, under inference mode"), block]
    later = [link for link in links if not _is_in_constructor(link.frame)]  # as when a trainer validates
    return [_site(link, "it may have been made here") for link in later or links][:_MOST_SHOWN]


def _trails(refusal: Refusal) -> list[Trail]:
    """The trails of the written expression, and of the variables that hold the tensor."""
    target, variables = refusal.write.target, list(refusal.kept_in)
    trails = []
    for trail in lineage.trails(target, shown(refusal.write.frames)) if target else ():
        if isinstance(end := trail[-1].node, ast.Subscript):  # an entry of a dictionary
            variables.insert(0, TensorName(aliases.key(end), trail[-1].frame))
        else:
            trails.append(trail)
    return trails + [trail for variable in variables for trail in lineage.of_variable(variable.name, variable.near)]


def _ops_beside(variable: TensorName) -> Iterator[Link]:
    """Each call and indexing in the class or the function that has the variable."""
    scope = lineage.scope_of(variable.name, variable.near)
    for node in ast.walk(scope) if scope else ():
        if isinstance(node, ast.Call | ast.Subscript):
            kind, name, _ = aliases.step_back(node)
            yield Link(kind, node, files.frame_of(variable.near.file, node), name)


def _openers(node: ast.AST) -> Sequence[ast.expr]:
    """The context managers of a `with`, or the decorators of a function."""
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return node.decorator_list if isinstance(node, FUNCTIONS) else ()


def _has_grad_off(frame: Frame) -> bool:
    openers = (ast.unparse(opener) for node in files.nodes_at(frame) for opener in _openers(node))
    return any("no_grad" in opener or "inference_mode" in opener for opener in openers)


def _is_in_constructor(frame: Frame) -> bool:
    return syntax.function_at(frame.file, frame.line).endswith("__init__")


def _site(link: Link, label: str) -> Site:
    frame = replace(link.frame, function=link.frame.function or syntax.function_at(link.frame.file, link.frame.line))
    return Site.at(frame, label, link.name)
