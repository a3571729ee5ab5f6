"""Turning off a setting that makes a module or a function write: `inplace=True`, or DDP's broadcast of buffers."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.rewrites.out_of_place import out_of_place
from gradsan.detectors.inplace.rewrites.writes import checked, write_at
from gradsan.edits import editing
from gradsan.edits.editing import Candidate, Inapplicable, Splice, edits, keyword, prefix, replace, set_keywords
from gradsan.edits.holders.project import imported_path
from gradsan.edits.holders.splits import FlagOff, Split
from gradsan.model.findings import Finding, Site
from gradsan.source import aliases, ops
from gradsan.source.nodes import SourceNode, call_chain, spot_of
from gradsan.source.syntax import called_name, inplace_flag, sets_inplace

_TITLE = "turn `inplace` off"
_WHY_NUMBERS_DIFFER = (
    "with `inplace=True`, other code that reads the same tensor afterwards gets the result instead of the input. "
    "That is rarely meant. If it was, pass the result to that code too"
)
_EVERY_CALL = "other code may rely on the write at a call of the module that was not followed"


def clear_flag(finding: Finding) -> Iterator[Candidate]:
    """`inplace=False`, where the first write comes from that flag. The fault's other writes go out of place too."""
    if not finding.writes:
        return
    splices, splits = _without_flag(finding, finding.writes[0])
    doubt = "" if splits else _EVERY_CALL
    for site in finding.writes[1:] if finding.confidence == "observed" else ():
        with suppress(Inapplicable):  # it then follows the first one's result to new memory
            more, their_splits = _without_write(finding, site)
            splices, splits = splices + more, splits + their_splits
    yield Candidate(_TITLE, edits(splices), _WHY_NUMBERS_DIFFER, splits=checked(finding, splits), doubt=doubt)


def _without_write(finding: Finding, site: Site) -> tuple[list[Splice], list[Split | FlagOff]]:
    with suppress(Inapplicable):
        return _without_flag(finding, site)
    if write := write_at(site):
        return out_of_place(write), [write.split]
    raise Inapplicable


def _without_flag(finding: Finding, site: Site) -> tuple[list[Splice], list[Split | FlagOff]]:
    write, spot = write_at(site), spot_of(site.innermost)
    call = spot.at(spot.node) if spot and isinstance(spot.node, ast.Call) else None
    # A result that was dropped is needed now.
    rebinding = (
        [prefix(call, f"{write.target.text} = ")] if write and call and isinstance(call.parent, ast.Expr) else []
    )
    if rebinding and write and not aliases.can_rebind(write.target):
        raise Inapplicable
    if write and call and sets_inplace(call.node):
        return [_flag_off(call), *rebinding], [write.split]
    for origin in finding.origins if call or site.module_type else ():
        made = spot_of(origin.innermost)
        if made and isinstance(made.node, ast.Call) and _configures(finding, origin, made.at(made.node), site):
            constructor = made.at(made.node)
            return [_flag_off(constructor), *rebinding], [FlagOff(constructor)]
        setting = made.statement.node if made else None
        if made and isinstance(setting, ast.Assign) and getattr(made.node, "attr", "") == "inplace":
            return [replace(made.at(setting.value), "False"), *rebinding], []
    raise Inapplicable


def _configures(finding: Finding, origin: Site, call: SourceNode[ast.Call], write: Site) -> bool:
    """Whether the call builds the module that makes this write, and takes the flag."""
    if origin.module and write.module and origin.module != write.module:
        return False
    if origin.module_type != write.module_type and finding.confidence == "observed":
        return False
    if sets_inplace(call.node):
        return True
    layer = ops.find(f"nn.{origin.module_type}")
    takes_flag = finding.code == Code.INPLACE_FLAG or bool(layer and "inplace" in layer.settings)
    # The flag comes from `**options` or a partial, unless the module came from `deepcopy`, `load` or a library.
    is_constructor = called_name(call.node) == origin.module_type or not imported_path(call.at(call.node.func))
    return takes_flag and is_constructor and bool(origin.module_type)


def _flag_off(call: SourceNode[ast.Call]) -> Splice:
    positional = (value for value in call.node.args[-1:] if getattr(value, "value", None) is True)
    if given := inplace_flag(call.node) or next(positional, None):
        return replace(call.at(given), "False")
    if not (options := keyword(call.node, None)):
        return set_keywords(call, inplace="False")
    value = aliases.definition(call.at(options))
    if value and isinstance(value.node, ast.Dict) and [ast.unparse(k) for k in value.node.keys if k] == ["'inplace'"]:
        return set_keywords(call, without=[options])
    return replace(call.at(options), f'{{**{call.at(options).text}, "inplace": False}}')


def clear_flags_of_model(finding: Finding) -> Iterator[Candidate]:
    """For a model that a package builds: turn the flags off once it is built."""
    for origin in finding.origins[:1] if finding.code in (Code.INPLACE_FLAG, Code.HOOK_VIEW_WRITE) else ():
        chain = call_chain(origin)[len(origin.stack) - 1 :] if len(origin.stack) > 1 else []
        for statement in (spot.statement for spot in chain[:1]):
            for model, _ in aliases.bindings(statement.node):
                step = editing.indent_step(statement)
                loop = editing.insert_after(
                    statement,
                    f"for layer in {aliases.key(model)}.modules():",
                    f'{step}if hasattr(layer, "inplace"):',
                    f"{step * 2}layer.inplace = False",
                )
                title = f"{_TITLE} in the model once it is built"
                yield Candidate(title, edits([loop]), _WHY_NUMBERS_DIFFER, doubt=_EVERY_CALL)


def keep_buffers_local(finding: Finding) -> Iterator[Candidate]:
    why = "each rank now keeps its own buffers, such as BatchNorm's statistics, instead of taking rank 0's"
    for spot in (spot_of(origin.innermost) for origin in finding.origins[:1]):
        if spot and isinstance(spot.node, ast.Call):
            changed = edits([set_keywords(spot.at(spot.node), broadcast_buffers="False")])
            yield Candidate("stop DDP from broadcasting the buffers", changed, why, doubt=why)
