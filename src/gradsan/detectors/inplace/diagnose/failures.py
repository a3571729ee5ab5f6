"""The findings for writes that make backward fail with an error that does not mention them."""

import ast
from collections.abc import Collection, Iterator, Sequence

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose import origins
from gradsan.detectors.inplace.events import TensorName, WriteEvent
from gradsan.model.events import Frames
from gradsan.model.findings import Finding, Frame, Site
from gradsan.source import aliases, calls, files, lineage, syntax
from gradsan.source.nodes import SourceNode
from gradsan.source.sites import shown

_ADDING = ("append", "appendleft", "extend", "insert")
_JOINING = ("cat", "concat", "concatenate", "stack", "hstack", "vstack")

_Store = tuple[SourceNode[ast.AST], ast.expr]  # what stores, and the variable that it stores in


def dropped_hook(write: WriteEvent, hooked_at: Frames, used_at: Frames) -> Finding:
    name, module = syntax.name_of(write.target), origins.in_place_module(write)
    label = f"{module.type} writes it" if module else "written"
    site = origins.write_site(write, f"{label} here, which drops the hook")
    finding = Finding(
        Code.DROPPED_HOOK,
        f"writing to {f'`{name}`' if name else 'a view'} drops the hook by which FSDP gathers weights for backward",
        [site] if site else [],
        origins=origins.of_inplace_flag(module, write.frames) if module else [],
        aliases=origins.sites_of(hooked_at, "a sharded module returns a view, and FSDP puts its hook on that"),
        uses=origins.sites_of(used_at, "backward reads weights that were not gathered"),
        notes={"why": "a write to a view gives it a new node in the graph, and its hooks stay on the old one"},
        observed={"ends_the_run": True},
    )
    finding.causes = [*finding.writes]
    return finding


def growing_cache(
    state: Collection[TensorName], called_at: Frames, used_at: Frames, passed: Sequence[Frame]
) -> Finding | None:
    """None unless the checkpointed code adds to state that it also reads. `state` is what holds tensors now."""
    frames = shown(called_at)
    if not (path := files.nodes_at(frames[-1]) if frames else []):
        return None
    trees = dict(calls.trees([*frames[::-1], *(variable.near for variable in state), *passed], libraries=True))
    run = calls.run_by(path[-1], trees.values())
    code = [SourceNode(file, tree, node) for file, tree in trees.items() for node in ast.walk(tree) if node in run]
    stores = [(spot, target) for spot in code for target in _stored_in(spot.node) if _is_state(spot, target, state)]
    written = {target for _, target in stores}
    read = {_name(spot.node) for spot in code if _is_read(spot) and spot.node not in written}
    stores = [(spot, target) for spot, target in stores if _name(target) in read]
    growing = [store for store in stores if _grows(store)]
    if not growing and any(_is_joining(spot.node) for spot in code):  # one method gets, the caller joins, another puts
        growing = [store for store in stores if _puts_an_argument(store)]
    if not growing:
        return None
    growing.sort(key=lambda store: (store[0].file, store[0].start))
    writes = [_site(spot) for spot, _ in growing]
    return Finding(
        Code.CHECKPOINT_CACHE,
        f"`{aliases.key(growing[0][1])}` grows inside a checkpoint, so the recomputation differs from the forward",
        writes,
        origins.sites_of(called_at, "the checkpoint runs the function here"),
        uses=origins.sites_of(used_at, "and runs it again here, on what the first run has added"),
        causes=[*writes],
        notes={"why": "a checkpoint keeps only its inputs, and needs its function to give the same tensors twice"},
    )


def _stored_in(node: ast.AST) -> Iterator[ast.expr]:
    """The variables or attributes that a statement assigns or adds to, also in one of their items."""
    targets: list[ast.expr] = []
    match node:
        case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _ADDING:
            targets = [container]
        case ast.Assign():
            targets = [part for target in node.targets for part in getattr(target, "elts", [target])]
        case ast.AugAssign(target=target):
            targets = [target]
    for stored in targets:
        yield _container_of(stored)


def _container_of(item: ast.expr) -> ast.expr:
    match item:
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner, attr="setdefault" | "get")):
            return _container_of(inner)
    return item


def _name(node: ast.AST) -> str:
    """`.keys` for an attribute of any object, and `keys` for a variable."""
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _is_state(spot: SourceNode[ast.AST], target: ast.expr, state: Collection[TensorName]) -> bool:
    """Whether the target is one of the variables that hold tensors, and not another of the same name."""
    if aliases.key(target).removeprefix("self.") == getattr(target, "attr", None):
        own = (variable for variable in state if variable.name == aliases.key(target))
        return any(spot.is_in(scope) for variable in own if (scope := lineage.scope_of(variable.name, variable.near)))
    names = {variable.name.removeprefix("self") for variable in state}
    if not isinstance(target, ast.Name):
        return _name(target) in names - {""}
    if aliases.is_parameter(spot.at(target)):
        return "" in names and isinstance(target.ctx, ast.Load)  # a list or a dictionary that was passed in
    return target.id in names and (not aliases.is_bound_in(target, spot.scope) or _is_shared(spot, target))


def _is_shared(spot: SourceNode[ast.AST], variable: ast.Name) -> bool:
    declared = (node for node in spot.scope_nodes() if isinstance(node, ast.Global | ast.Nonlocal))
    return any(variable.id in node.names for node in declared)


def _is_read(spot: SourceNode[ast.AST]) -> bool:
    return isinstance(spot.node, ast.Name | ast.Attribute) and isinstance(spot.node.ctx, ast.Load)


def _is_joining(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and syntax.called_name(node) in _JOINING


def _grows(store: _Store) -> bool:
    spot, target = store
    match spot.node:
        case ast.Call() | ast.AugAssign(value=ast.List() | ast.Tuple()):
            return True
        case ast.Assign(value=value):
            joined = [node for node in spot.scope_nodes() if _is_joining(node)]
            made = {aliases.key(variable) for node in joined for variable in _assigned(spot.at(node))}
            is_joined = any(node in joined for node in ast.walk(value)) or bool(made & aliases.reads(value))
            own = (node for node in spot.scope_nodes() if _is_read(spot.at(node)) and node is not target)
            return is_joined and any(_name(node) == _name(target) for node in own)
    return False


def _assigned(spot: SourceNode[ast.AST]) -> list[ast.expr]:
    return [variable for variable, _ in aliases.bindings(spot.statement.node)]


def _puts_an_argument(store: _Store) -> bool:
    spot, _ = store
    if not isinstance(spot.node, ast.Assign):
        return False
    values = getattr(spot.node.value, "elts", [spot.node.value])
    return all(aliases.is_parameter(spot.at(aliases.root_of(value))) for value in values)


def _site(spot: SourceNode[ast.AST]) -> Site:
    statement = spot.statement.node
    frame = files.frame_of(spot.file, statement, syntax.function_at(spot.file, statement.lineno))
    return Site.at(frame, "each run adds to it here")
