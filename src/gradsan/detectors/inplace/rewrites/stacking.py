"""A list and `stack` in place of a tensor that a loop fills row by row."""

import ast
from collections.abc import Iterator

from gradsan.detectors.inplace.rewrites.writes import writes_of
from gradsan.edits import editing
from gradsan.edits.editing import Candidate, Inapplicable, edits, replace
from gradsan.edits.holders.splits import Split
from gradsan.model.findings import Finding
from gradsan.source import aliases


def rewrite(finding: Finding) -> Iterator[Candidate]:
    for write in writes_of(finding)[:1]:
        made, name = aliases.definition(write.root), write.name
        loop = next((loop for loop in write.root.loops if made and loop in made.block), None)
        if not (made and loop and isinstance(write.spot.node, ast.Subscript) and isinstance(write.root.node, ast.Name)):
            return
        axis, _ = _row(write.spot.node)
        torch, splices = editing.torch_name(made)
        splices.append(replace(made, f"list({made.text}.unbind({axis or ''}))"))
        for use in (made.at(node) for node in made.scope_nodes() if isinstance(node, ast.Name) and node.id == name):
            if made.end <= use.start < made.at(loop).end:
                if not isinstance(use.parent, ast.Subscript) or _row(use.parent)[0] != axis:
                    raise Inapplicable
                splices.append(replace(use.at(use.parent), f"{name}[{use.at(_row(use.parent)[1]).text}]"))
        stack = f"{name} = {torch}.stack({name}{f', {axis}' if axis else ''})"
        splices.append(editing.insert_after(made.at(loop), stack))
        split = Split(write.root, is_written=True, before=made.at(loop))
        yield Candidate("collect the rows in a list, and stack them after the loop", edits(splices), splits=(split,))


def _row(node: ast.Subscript) -> tuple[int, ast.expr]:
    """The axis and index of `x[:, t]`."""
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    indices = [(axis, part) for axis, part in enumerate(parts) if aliases.key(part) != ":"]
    if len(indices) != 1 or isinstance(indices[0][1], ast.Slice):
        raise Inapplicable
    return indices[0]
