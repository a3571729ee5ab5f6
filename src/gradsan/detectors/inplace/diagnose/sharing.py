"""How the written tensor shares its memory with the saved one."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from gradsan.model.findings import Frame, Site
from gradsan.source import aliases, files, lineage, ops, syntax
from gradsan.source.aliases import Kind
from gradsan.source.lineage import Link, Trail

_MEANS: dict[Kind, str] = {
    "detach": "`detach()` shares the memory and its version",
    "data": "`.data` shares the memory but not its version",
    "numpy": "`{name}` shares the memory, and does not copy",
    "untracked": "`{name}` shares the memory but not its version",
    "call": "`{name}` returns its input, not a copy",
    "argument": "passed in as `{name}`, not copied",
}


@dataclass(frozen=True)
class Sharing:
    """Both sides, each from the tensor that they have in common to their own."""

    written: Trail = ()
    saved: Trail = ()
    common: str = ""
    meets: bool = False  # the source shows that tensor

    def has(self, kind: Kind) -> bool:
        return any(link.kind == kind for link in self.written)

    @property
    def argument(self) -> str:
        """The writing function's parameter through which the memory came in."""
        return next((link.name for link in reversed(self.written) if link.kind == "argument"), "")

    def sentence(self, name: str) -> str:
        common = f"`{self.common}`" if self.common and self.common != name else "the saved tensor"
        parts = []
        if (steps := _steps(self.written)) and steps != "`.data`":  # the headline says that much
            relation = "is a view of" if _only_views(self.written) else "shares the memory of"
            parts.append(f"{f'`{name}`' if name else 'the written tensor'} {relation} {common} ({steps})")
        if steps := _steps(self.saved):
            relation = "is a view of" if _only_views(self.saved) else "shares the memory of"
            parts.append(f"the saved tensor {relation} `{self.common or name}` ({steps})")
        return "; ".join(parts)

    def sites(self, apart_from: Sequence[Frame], *, arguments: bool) -> list[Site]:
        """A site for each line that makes an alias, unless the report shows that line anyway."""
        shown = {(frame.file, frame.line) for frame in apart_from}
        links = [link for link in (*self.saved, *self.written) if link.kind not in ("name", "source", "conversion")]
        passed = [link for link in links if link.kind == "argument"]
        links = [link for link in links if link.kind != "argument" or (arguments and link is passed[-1])]
        sites = []
        for place, group in groupby(links, lambda link: (link.frame.file, link.frame.line)):
            on_line = list(group)
            main = next((link for link in on_line[::-1] if link.kind != "view"), on_line[-1])
            if place not in shown or main.kind == "call":
                label = _MEANS.get(main.kind, f"a view ({_steps(tuple(on_line))})").replace("{name}", main.name)
                sites.append(Site.at(main.frame, label, main.name))
        return sites


def kinds_in(target: ast.expr | None) -> set[Kind]:
    """The steps that the written expression itself takes from its variable: `view` for `x.t()`, none for `x`."""
    layers = aliases.layers(target) if target else ()
    return {aliases.step_back(layer)[0] for layer in layers} - {"name", "source", "data"}


def between(
    target: ast.expr | None, write: Sequence[Frame], save: Sequence[Frame], *, is_output: bool, expected: Sequence[Kind]
) -> Sharing:
    """How `target`, in the last frame of `write`, leads to the saved tensor. Both stacks run outermost first.

    `expected` are kinds of link, one of which capture knows to be there.
    """
    if target is None:
        return Sharing()
    saved = _saved_trails(save, is_output)
    if not in_one_call(save, write):  # in another call of the same function, the same variables held other tensors
        scope = syntax.scope_path(files.nodes_at(write[-1]))
        own_nodes = set(ast.walk(scope[-1])) if len(scope) > 1 else set()
        saved = {identity: trail for identity, trail in saved.items() if identity not in own_nodes}
    options = [_along(trail, saved, is_output) for trail in lineage.trails(target, write)]
    best = max(options, key=lambda each: (any(map(each.has, expected)), each.meets, not _guesses(each.written)))
    if best.meets:
        return best
    # Without a meeting, only what capture confirms is known to lie between the two.
    confirmed = [at for at, link in enumerate(best.written) if link.kind in (*expected, "argument")]
    return Sharing(best.written[confirmed[0] :] if confirmed else ())


def _along(trail: Trail, saved: dict[object, Trail], is_output: bool) -> Sharing:
    """What one trail of the written tensor shows: up to where it meets the saved one's, or else all that is certain."""
    at = next((at for at, link in enumerate(trail) if link.identity in saved), None)
    if at is None or not _is_plausible(trail[:at], is_output):
        return Sharing(tuple(link for link in lineage.certain(trail) if link.kind != "call")[::-1])
    names = [link.name for link in trail[: at + 1] if link.kind == "name" and link.name]
    return Sharing(trail[:at][::-1], saved[trail[at].identity][::-1], names[-1] if names else "", meets=True)


def in_one_call(save: Sequence[Frame], write: Sequence[Frame]) -> bool:
    """Whether the save happened during the very call of the function that writes."""
    depth = len(write) - 1
    if len(save) <= depth or save[:depth] != write[:depth] or save[depth].function != write[depth].function:
        return False
    last_line = syntax.loop_end(files.nodes_at(write[depth])) or write[depth].end_line
    return save[depth].line <= (last_line or write[depth].line)


def _guesses(trail: Trail) -> bool:
    return any(link.kind == "call" for link in trail)


def _is_plausible(trail: Trail, is_output: bool) -> bool:
    """Whether the calls on the way may have returned their argument. Only a saved output pins the far end down."""
    calls = [link for link in trail if link.kind == "call"]
    return not calls or (is_output and not any(map(_is_layer_that_copies, calls)))


def _is_layer_that_copies(call: Link) -> bool:
    """Whether it calls an attribute that is only ever given a layer such as `nn.Linear`."""
    scope = lineage.scope_of(call.name, call.frame)
    values = lineage.assigned_to(scope, call.name) if scope else []
    layers = [value for value in values if isinstance(value, ast.Call) and not syntax.sets_inplace(value)]
    known = [op for layer in layers if (op := ops.find(f"nn.{syntax.called_name(layer)}")) and op.returns == "new"]
    return 0 < len(known) == len(values) and not any("Dropout" in op.name for op in known)


def _saved_trails(save: Sequence[Frame], is_output: bool) -> dict[object, Trail]:
    """For each expression that may hold the saved memory, the links from the saved tensor back to it."""
    nodes = [path[-1] for frame in save if (path := files.nodes_at(frame))]
    reached: dict[object, Trail] = {}
    if is_output or not nodes:
        return dict.fromkeys(nodes, ())
    for operand in syntax.operands(nodes[-1]):
        for trail in lineage.trails(operand, save):
            for at, link in enumerate(lineage.certain(trail)):
                reached.setdefault(link.identity, trail[:at])
    return reached


def _steps(trail: Trail) -> str:
    def spelled(link: Link) -> str:
        if link.kind == "call":
            return f"`{link.name}` returned its input"
        return link.name if link.name == "indexing" else f"`{link.name}`"

    links = [link for link in trail if link.kind not in ("name", "source", "argument")]
    return ", then ".join(name for name, _ in groupby(map(spelled, links)))


def _only_views(trail: Trail) -> bool:
    return all(link.kind in ("name", "source", "argument", "view") for link in trail)
