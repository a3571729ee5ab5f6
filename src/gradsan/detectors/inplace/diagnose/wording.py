"""What a report says about a fault that backward met."""

import ast
import re
from collections.abc import Collection

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose import origins
from gradsan.detectors.inplace.events import Fault, Task, WriteEvent
from gradsan.model.events import Change, Channel, SavedBy
from gradsan.source import files, ops, syntax
from gradsan.source.aliases import Kind
from gradsan.source.sites import shown

_NEEDED = "before backward can use it"
_HEADLINES = {
    Code.INDEXED_WRITE: "part of {name} is overwritten " + _NEEDED,
    Code.OUT_ARGUMENT: "`out=` overwrites {name} " + _NEEDED,
    Code.INPLACE_FLAG: "`inplace=True` makes {writer} overwrite {name} " + _NEEDED,
    Code.WRITE_THROUGH_VIEW: "writing to {name}, a view, overwrites a tensor that backward needs",
    Code.WRITE_THROUGH_DETACH: "writing to {name}, detached but not copied, overwrites a tensor that backward needs",
    Code.ARGUMENT_WRITE: "`{function}` overwrites its argument {name}, which backward still needs",
    Code.STEP_BEFORE_BACKWARD: "{writer} updates {name} between a forward and its backward",
    Code.FUSED_STEP: "fused {writer} updates {name} between a forward and its backward",
    Code.STATE_DICT_LOAD: "`load_state_dict` overwrites {name} between a forward and its backward",
    Code.PARAMETER_UPDATE: "{name} is updated between a forward and its backward",
    Code.BUFFER_UPDATE: "{name} is updated between a forward and its backward",
    Code.STALE_GRAPH: "backward reaches the graph of an earlier pass, and {name} has been updated since",
    Code.EMBEDDING_MAX_NORM: "`max_norm` makes a lookup renormalise {name} in place " + _NEEDED,
    Code.DDP_BUFFER_BROADCAST: "DistributedDataParallel broadcasts into {name} between a forward and its backward",
    Code.UNKNOWN_WRITE: "{name} is overwritten " + _NEEDED + ", by a write that gradsan did not see",
    Code.DATA_WRITE: "{name} is overwritten through `.data` " + _NEEDED,
    Code.DATA_REBIND: "assigning to `.data` replaces the values of {name} " + _NEEDED,
    Code.NUMPY_WRITE: "{name} is overwritten through NumPy " + _NEEDED,
    Code.UNTRACKED_ALIAS: "writing to {name} changes a saved tensor without moving its version",
    Code.COLLECTIVE_WRITE: "a collective overwrites {name} " + _NEEDED,
    Code.BATCHNORM_STATISTICS: "a train-mode pass updates {name} while an eval-mode pass waits for backward",
    Code.HOOKED_SAVE: "{name} is overwritten under saved-tensor hooks, which switch PyTorch's check off",
    Code.CHECKPOINT_WRITE: "{name} is overwritten inside a checkpoint, which switches PyTorch's check off",
    Code.CHECKPOINT_STATE: "{name} changes between a checkpoint's forward and its recomputation",
    Code.CTX_ATTRIBUTE: "{name} is overwritten while `ctx.{field}` keeps it for backward",
    Code.SHARED_GRADIENT: "{name} is edited in place while another branch waits for the same gradient",
    Code.COMPILED_SAVE: "{name} is overwritten while compiled code keeps it for backward",
}
# For a write whose own expression makes the alias, as in `x.t().mul_(2)`, so that the variable is not the alias.
_INLINE_HEADLINES: dict[tuple[Code, Kind], str] = {
    (Code.WRITE_THROUGH_VIEW, "view"): "writing to a view of {name} overwrites a tensor that backward needs",
    (Code.WRITE_THROUGH_DETACH, "detach"): "writing to {name} through `detach()` overwrites what backward needs",
}
# Nodes that are named after a kernel, and not after what was called.
_CALLED_AS = {
    "addmm": "linear",
    "convolution": "conv",
    "nll_loss": "the loss",
    "nll_loss2d": "the loss",
    "mm": "matmul",
    "sparse_addmm": "sparse matmul",
    "vector_norm": "norm",
}
_KEPT_AS = {"self": "its input", "mat1": "its input", "tensor": "its input"}
_OPERANDS = ("mat2", "other", "vec", "batch1", "batch2", "tensor1", "tensor2")


def headline(code: Code, fault: Fault, variable: str, function: str, inline: Collection[Kind]) -> str:
    """The finding's message. `function` is the one that writes, and `inline` is as from `sharing.kinds_in`."""
    tensor = fault.tensor
    if tensor and tensor.name:
        name = f"{tensor.kind} `{tensor.name}`"
    elif variable or fault.rebound_name:
        name = f"`{variable or fault.field}`"
    elif fault.writes and _is_accumulation(fault.writes[0]):
        name = "a `.grad`"
    elif (tensor and tensor.kind == "parameter") or _kept(fault) == "its weight":
        name = f"a weight of {saver(fault)}"
    else:
        is_plain = _kept(fault) in ("its input", "its result")
        name = f"the {fault.saved_as} of {saver(fault)}" if is_plain else "a saved tensor"
    writer = _writer(fault.writes[0]) if fault.writes else ""
    is_reshape = bool(fault.writes) and all(write.channel is Channel.RESHAPE for write in fault.writes)
    template = _HEADLINES.get(code, f"{{name}} is {'reshaped in place' if is_reshape else 'overwritten'} {_NEEDED}")
    template = next((_INLINE_HEADLINES[code, kind] for kind in inline if (code, kind) in _INLINE_HEADLINES), template)
    if code is Code.STALE_GRAPH and (carrier := next(iter(fault.carriers), "")):
        return f"`{carrier}` carries the graph of an earlier pass, and {name} has been updated since"
    return template.format(name=name, writer=writer, function=function, field=fault.field)


def saver(fault: Fault) -> str:
    """What saved the tensor, as the program knows it: a layer, an op, or an op inside one of those."""
    if fault.node.startswith("CompiledFunction"):
        return "the compiled graph"
    if fault.node.endswith("Backward"):  # a custom Function; PyTorch numbers its own nodes
        return _bare(fault.node)
    op = called_op(fault.node)
    outer = fault.layer.lstrip("_") if fault.layer not in ("", "Sequential") else _called(fault)
    if not outer:
        return op
    if fault.tensor and fault.tensor.name:
        return outer
    if _is_one_op(outer, op) or op == "the op" or not fault.node[-1:].isdecimal():
        return outer if fault.layer or op in ("the op", "matmul", "linear") else op
    return f"{op} (in {outer})"


def _called(fault: Fault) -> str:
    """The function of PyTorch's that the saving line calls, if its source shows one."""
    frames = shown(fault.saved_at)
    call = next(reversed(files.nodes_at(frames[-1])), None) if frames else None
    if not isinstance(call, ast.Call) or getattr(syntax.receiver(call), "id", "") == "self":
        return ""
    name = syntax.called_name(call)
    return name if ops.find(name) or ops.find(f"F.{name}") else ""


def _is_one_op(outer: str, op: str) -> bool:
    """Whether what the op saves as its input or result is also that of the layer or function around it."""
    outer, op = (re.sub(r"\dd", "", ops.canonical(name)) for name in (outer, op))
    if op.endswith(("matmul", "linear")):
        return outer in ("linear", "mm", "addmm", "matmul")
    return op in outer or outer in op or op == "the loss"


def _bare(node: str) -> str:
    return re.sub(r"Backwards?\d*$", "", node.rpartition("::")[2])


def called_op(node: str) -> str:
    """What was called, for a node such as `MaxPool2DWithIndicesBackward0`."""
    op = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=D)(?=[A-Z][a-z])", "_", _bare(node)).lower()
    op = re.sub(r"^(native|cudnn|mkldnn|linalg)_|_with_indices$", "", op)
    return "the op" if op in ("", "copy_slices") else _CALLED_AS.get(op, op)


def save_label(fault: Fault) -> str:
    if fault.holder is SavedBy.CHECKPOINT:
        return "the checkpoint reads it here, and keeps no copy"
    if fault.holder is SavedBy.CTX:
        return "kept for backward with no version check"
    version = f", at version {fault.versions[0]}" if _has_versions(fault) else ""
    return f"{saver(fault)} saves {_kept(fault)}{version}"


def write_label(fault: Fault, write: WriteEvent, *, last: bool) -> str:
    writer = _writer(write)
    if write.is_step:
        label = f"{writer} updates it"
    elif _is_accumulation(write):
        label = "backward adds to it"
    elif write.channel is Channel.BATCH_NORM:
        label = "batch norm, in training mode, updates it"
    elif write.channel is Channel.RESHAPE:
        label = "reshaped in place here"
    elif write.channel is Channel.REBIND:
        label = "given other values here"
    else:
        label = f"{writer} overwrites it" if origins.in_place_module(write) else "written here"
    times = {1: "", 2: " twice"}.get(write.count, f" {write.count:,} times")
    return label + times + (f", to version {fault.versions[1]}" if last and _has_versions(fault) else "")


def _is_accumulation(write: WriteEvent) -> bool:
    return write.writer.task is Task.BACKWARD or write.op == "accumulate_grad"


def _has_versions(fault: Fault) -> bool:
    """Source alone does not tell them."""
    return not fault.silent and fault.versions != (0, 0)


def use_label(fault: Fault) -> str:
    if fault.compiling:
        return "needed by the backward that is compiled for this call"
    verb = "computed again" if fault.holder is SavedBy.CHECKPOINT else "needed"
    if fault.step > 1:  # it may run several times in one step of training, or not in each
        return f"{verb} here, in run {fault.step:,} of this line"
    return f"{verb} here" + (", at step 1" if fault.step else "")


def why(fault: Fault) -> str:
    if fault.holder is SavedBy.CHECKPOINT:
        return "backward runs the checkpointed function again, and so differentiates it at the new values"
    if fault.holder is SavedBy.CTX:
        return f"the gradient that backward returns is computed from `ctx.{fault.field}`"
    if fault.holder is SavedBy.ENGINE:
        return f"{re.sub(r'Backward.*', '', fault.field)} hands one gradient tensor to both of its operands"
    if fault.field.startswith("running_") and not fault.silent:
        return "batch norm saves its running statistics, and PyTorch checks their version even in training mode"
    if "Pool" in fault.node and fault.field == "self":
        return f"{saver(fault)} keeps its input for its shape, and PyTorch checks the version of all that is kept"
    return f"the gradient of {saver(fault)} is computed from {_kept(fault)}" if fault.node else ""


def values(fault: Fault) -> str:
    if fault.intact and not fault.silent:
        return "at that step the values were still the same, but PyTorch checks only the version, which any write moves"
    return _moved(fault.change) if fault.silent and fault.change else ""


def _moved(change: Change) -> str:
    if change.reshaped:
        return "the tensor has another shape, type or device now"
    if not change.changed:
        return "some values changed"
    if change.total == 1:
        return f"its value changed by {change.largest:.3g}, from a magnitude of {change.scale:.3g}"
    among = f"{change.changed:,} of {change.total:,}{' sampled' if change.sampled else ''} values"
    return f"{among} changed, by up to {change.largest:.3g} (their largest magnitude was {change.scale:.3g})"


def _kept(fault: Fault) -> str:
    tensor = fault.tensor
    if tensor and tensor.name:
        return f"`{tensor.name}`"
    if not fault.field:
        return "it"
    if fault.saved_as == "output":
        return "one of its results" if re.fullmatch(r"result[1-9]", fault.field) else "its result"
    if fault.field == "mat2" and saver(fault).lower() == "linear":
        return "its weight"
    return (
        "an operand" if fault.field in _OPERANDS else _KEPT_AS.get(fault.field, f"its {fault.field.replace('_', ' ')}")
    )


def _writer(write: WriteEvent) -> str:
    if write.is_step:
        return f"`{write.optimizer}.step()`"
    if module := origins.in_place_module(write):
        return module.type
    return f"`{write.writer.function or write.op}`"
