"""Edits for a module whose weights or buffers are overwritten as a whole while its graph still needs them."""

import ast
from collections.abc import Iterator

from gradsan.detectors.inplace.codes import Code
from gradsan.edits import editing
from gradsan.edits.editing import Candidate, Inapplicable, Splice, edits, insert_before
from gradsan.edits.timeline import calls, statements_above
from gradsan.model.findings import Finding, Site
from gradsan.source import aliases, ops
from gradsan.source.nodes import SourceNode, call_chain, spot_of
from gradsan.source.syntax import called_name, receiver


def copied(finding: Finding) -> Iterator[Candidate]:
    """Runs the saving module on copies of its weights or buffers. Gradients still reach the weights."""
    kind = finding.tensor.kind if finding.tensor else ""
    if kind not in ("parameter", "buffer"):
        return
    splices: list[Splice] = []
    passes = [_module_call(site, finding) for site in finding.saves]
    for call in passes:
        module = call.at(call.node.func).text.removesuffix(".forward")
        torch, imports = editing.torch_name(call)
        positional = ", ".join(call.at(value).text for value in call.node.args) + "," * (len(call.node.args) == 1)
        named = ", ".join((f"{k.arg}=" if k.arg else "**") + call.at(k.value).text for k in call.node.keywords)
        arguments = f"{module}, snapshot, ({positional})" + (f", dict({named})" if named else "")
        if "snapshot" in aliases.reads(call.scope):
            raise Inapplicable
        if call.start[1] + len(arguments) + len("torch.func.functional_call()") > editing.WIDTH:
            arguments = f"\n{call.indent}{editing.indent_step(call.statement)}{arguments}\n{call.indent}"
        splices += [
            *imports,
            insert_before(call.statement, f"snapshot = {{k: v.clone() for k, v in {module}.named_{kind}s()}}"),
            editing.replace(call, f"{torch}.func.functional_call({arguments})"),
        ]
    if splices:
        yield Candidate(f"run this pass on a copy of the {kind}s", edits(splices), doubt=_lost_update(finding, passes))


def _lost_update(finding: Finding, passes: list[SourceNode[ast.Call]]) -> str:
    """Why a pass may itself write what it is given a copy of, if only past the compared steps."""
    if finding.code == Code.BATCHNORM_STATISTICS and not all(map(_follows_eval, passes)):
        return "if this pass ever runs in training mode, it updates only the copy of the running statistics"
    if finding.code == Code.EMBEDDING_MAX_NORM:
        return "if this pass looks up a row that is too long, `max_norm` shortens only its copy"
    return ""


def _follows_eval(call: SourceNode[ast.Call]) -> bool:
    """Whether the last statement above it that sets a mode is a plain `eval()` of its module."""
    above = statements_above(call.statement)
    switches = [node for node in above if any(calls(node, "eval")) or any(calls(node, "train"))]
    return bool(switches) and ast.unparse(switches[-1]) == f"{aliases.key(call.node.func)}.eval()"


def _module_call(site: Site, finding: Finding) -> SourceNode[ast.Call]:
    """The save's innermost call of a module that is made in a function which also leads to the write."""
    scopes = {spot.scope for write in finding.writes for spot in call_chain(write)}
    chain = call_chain(site)
    for inner, spot in zip([None, *chain], chain, strict=False):
        call = spot.node
        if not (spot.scope in scopes and isinstance(call, ast.Call) and _calls_module(call, inner)):
            continue
        if editing.can_hoist(spot.at(call.func)):
            return spot.at(call)
    raise Inapplicable


def _calls_module(call: ast.Call, inner: SourceNode[ast.AST] | None) -> bool:
    """`inner` is the next frame that has source. Below the last one is only PyTorch."""
    name, own = called_name(call), receiver(call)
    if name == "apply" or name.startswith("checkpoint") or isinstance(own, ast.Call):  # the last as in `super()`
        return False
    if inner:
        return getattr(inner.scope, "name", "") == "forward"
    if own is not None and aliases.key(own) == "self":
        return True
    return (own is not None or not isinstance(call.func, ast.Attribute)) and not ops.find(name)


def restore_buffers_only(finding: Finding) -> Iterator[Candidate]:
    """For a `load_state_dict` that undoes passes which trained nothing, and so has only buffers to put back."""
    load = spot_of(finding.writes[0].innermost) if len(finding.writes) == 1 else None
    if not load or not isinstance(call := load.node, ast.Call):
        return
    module = receiver(call)
    if called_name(call) != "load_state_dict" or module is None or len(call.args) != 1 or call.keywords:
        return
    state, name = load.at(call.args[0]), load.at(module).text
    taken = aliases.definition(state)
    if not (
        taken and isinstance(load.parent, ast.Expr) and f"{aliases.key(module)}.state_dict" in aliases.reads(taken.node)
    ):
        return
    between = (load.at(node) for ending in ("step", "backward") for node in calls(load.scope, ending))
    if any(taken.end <= spot.start < load.start for spot in between) or "buffers" in aliases.reads(load.scope):
        return
    buffers = f"buffers = {{k: {state.text}[k].clone() for k, _ in {name}.named_buffers() if k in {state.text}}}"
    restore = editing.replace(load, f"{name}.load_state_dict(buffers, strict=False, assign=True)")
    splices = [insert_before(load.statement, buffers), restore]
    yield Candidate("restore only the buffers, as new tensors, since the weights have not changed", edits(splices))
