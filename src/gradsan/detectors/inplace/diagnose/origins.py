"""The lines that configured a write, and the sites of writes."""

import ast
from dataclasses import replace

from gradsan.detectors.inplace.events import ModuleInfo, WriteEvent
from gradsan.model.events import Channel, Frames
from gradsan.model.findings import Frame, Site
from gradsan.source import calls, files, lineage, ops, syntax
from gradsan.source.sites import shown, site_of


def sites_of(frames: Frames, label: str, op: str = "") -> list[Site]:
    """The site of a stack, or none if all of it is PyTorch's."""
    site = site_of(frames, label=label, op=op)
    return [site] if site else []


def write_site(write: WriteEvent, label: str) -> Site | None:
    frames = write.frames
    knows_only_the_line = frames and not frames[-1].column and frames[-1] in shown(frames)
    if knows_only_the_line or (frames and write.channel is Channel.OUTSIDE):
        frames = (*frames[:-1], _statement_at(frames[-1]))
    module = write.modules[0] if write.modules else ModuleInfo("")
    return site_of(frames, label=label, op=write.op, module=module.path, module_type=module.type)


def _statement_at(frame: Frame) -> Frame:
    statements = [node for node in files.nodes_at(replace(frame, column=0)) if isinstance(node, ast.stmt)]
    simple = statements and not hasattr(statements[-1], "body")
    return files.frame_of(frame.file, statements[-1], frame.function) if simple else Frame(frame.file, frame.line)


def in_place_module(write: WriteEvent) -> ModuleInfo | None:
    """The running module, if it writes because it was built with `inplace=True`."""
    if not (write.modules and write.modules[0].inplace and write.frames):
        # In TorchScript no module runs, but such a layer has no other reason to write.
        layer = ops.find(f"nn.{write.writer.layers[0]}") if write.writer.layers else None
        return ModuleInfo(write.writer.layers[0], inplace=True) if layer and "inplace" in layer.settings else None
    return write.modules[0] if write.writer.function or _mentions_inplace(write.frames) else None


def _mentions_inplace(frames: Frames) -> bool:
    """A module of the program's own may have the flag and write for another reason."""
    return any(
        "inplace" in ast.unparse(scope[-1])
        for frame in frames[-2:]
        if len(scope := syntax.scope_path(files.nodes_at(frame))) > 1
    )


def of_inplace_flag(module: ModuleInfo, near: Frames) -> list[Site]:
    """The constructor, or for a module that was built with no flag, the lines that set `.inplace` afterwards."""
    label = "`inplace=True` is set here"
    built = constructor(module, near, label, "inplace")
    path = files.nodes_at(built[0].innermost) if built else []
    call = path[-1] if path else None
    if isinstance(call, ast.Call) and syntax.called_name(call) == module.type and not _may_pass_a_flag(call):
        return rebindings("inplace", module.built_at + near, label) or built
    return built


def _may_pass_a_flag(call: ast.Call) -> bool:
    literal = all(isinstance(arg, ast.Constant) and arg.value is not True for arg in call.args)
    return not literal or syntax.sets_inplace(call) or any(keyword.arg is None for keyword in call.keywords)


def constructor(module: ModuleInfo, near: Frames, label: str, setting: str = "") -> list[Site]:
    """Where the module was built. One from before the watch is looked up in the files of the stack `near`."""
    frames = module.built_at or _found_in_source(module, near, setting)
    site = site_of(frames, label=label, module=module.path, module_type=module.type)
    return [site] if site else []


def _found_in_source(module: ModuleInfo, near: Frames, setting: str) -> Frames:
    frames = shown(near)
    call = next(reversed(files.nodes_at(frames[-1])), None) if frames else None
    called = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
    attribute = "self." + module.path.rpartition(".")[2] if module.path else called
    for file, tree in calls.trees(near[::-1]):
        made = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        made = [call for call in made if syntax.called_name(call) == module.type and _sets(call, setting)]
        scope = lineage.scope_of(attribute, frames[-1]) if attribute == called and file == frames[-1].file else None
        assigned = lineage.assigned_to(scope or tree, attribute)
        if likely := [call for call in made if call in assigned] or made:
            frame = files.frame_of(file, likely[0], syntax.function_at(file, likely[0].lineno))
            return (frame,) if len(likely) == 1 else ()
    return ()


def _sets(call: ast.Call, setting: str) -> bool:
    if setting == "inplace":
        return syntax.sets_inplace(call)
    return not setting or any(keyword.arg == setting for keyword in call.keywords)


def rebindings(name: str, near: Frames, label: str) -> list[Site]:
    """The assignments that can give a variable or an attribute another object while the program runs."""
    sites = []
    for file, tree in calls.trees(near[::-1]):
        for node in ast.walk(tree):
            if not (isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)):
                continue
            if name == (node.id if isinstance(node, ast.Name) else node.attr):
                frame = files.frame_of(file, node)
                if _can_rebind(node, syntax.scope_path(files.nodes_at(frame))[-1], near):
                    sites.append(Site.at(frame, label))
    return sorted(sites, key=lambda site: (site.file, site.line))


def _can_rebind(target: ast.AST, scope: ast.AST, near: Frames) -> bool:
    if isinstance(target, ast.Attribute):
        return getattr(scope, "name", "") != "__init__"
    return any(scope is path[-1] for frame in near if (path := syntax.scope_path(files.nodes_at(frame))))
