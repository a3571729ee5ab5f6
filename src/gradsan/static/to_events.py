"""Hands what the source predicts to the diagnosis that `run` uses, as the events that a run would have seen."""

from collections.abc import Sequence

from gradsan.detectors.inplace import events
from gradsan.detectors.inplace.diagnose import faults, refusals
from gradsan.model.events import Channel, Frames, SavedBy
from gradsan.model.findings import Finding, Site, TensorInfo
from gradsan.source import files
from gradsan.source.sites import site_of
from gradsan.static.graph import CUTS, CallPath, Conflict, Grad, PredictedWrite, Refusal, Save, calls_to
from gradsan.static.project import dotted

_TASKS = {
    "step": events.Task.OPTIMIZER_STEP,
    "load_state_dict": events.Task.LOAD_STATE_DICT,
    "broadcast": events.Task.DDP_BROADCAST,
}
_HOLDERS = {"": SavedBy.NODE, "recomputed": SavedBy.RECOMPUTATION, "reread": SavedBy.CHECKPOINT}
_SILENT_STEP = "_fused_step"


def frames_of(place: CallPath | None) -> Frames:
    """The calls that lead to a place, outermost first."""
    return tuple(files.frame_of(call.file, call.node, call.function) for call in calls_to(place))[::-1]


def site_at(place: CallPath | None, label: str, op: str = "") -> list[Site]:
    site = site_of(frames_of(place), label=label, op=op)
    return [site] if site else []


def of_conflict(
    conflict: Conflict,
    writes: Sequence[PredictedWrite],
    tensor: TensorInfo | None = None,
    versions: tuple[int, int] = (0, 0),
) -> Finding:
    """The finding for a conflict and those of its writes to blame. A log may add the tensor and its versions."""
    save, memory = conflict.save, conflict.save.tensor.memory
    known = tensor or TensorInfo()
    name = memory.name if memory.kind != "tensor" and not memory.name.startswith("<") else ""
    fault = events.Fault(
        frames_of(save.at),
        tuple(map(_event, {write.key: write for write in writes}.values())),
        frames_of(conflict.use),
        TensorInfo(known.dtype, known.shape, known.device, name, memory.kind),
        node=save.op.rpartition(".")[2] or dotted(save.at.node).rpartition(".")[2],
        field="input" if save.role.isdecimal() else save.role,
        requires_grad=save.tensor.history.grad is not Grad.NO,
        versions=versions,
        holder=_HOLDERS[save.checkpointed],
        silent=writes[0].silent or bool(save.checkpointed),
        carried_from=frames_of(conflict.carried_from),
        layer=_layer_of(save),
    )
    return faults.diagnose(fault)


def of_refusal(refusal: Refusal) -> Finding:
    """The finding for a write that PyTorch would refuse."""
    event = events.Refusal("", _event(refusal.write), TensorInfo(), detail=refusal.detail)
    finding = refusals.of_code(refusal.code, event)
    if refusal.origin:
        made = site_at(refusal.origin.at, refusals.origin_label(refusal.code), refusal.origin.op)
        finding.origins = [*(site for site in finding.origins if site.module_type), *made]
    return finding


def _layer_of(save: Save) -> str:
    """The layer that saved the tensor: its type, or the variable that holds a model which was not read."""
    if save.op.startswith("nn."):
        return save.op.removeprefix("nn.").rstrip("_")
    return dotted(save.at.node).strip(".") if not save.op and save.tensor.memory.kind == "parameter" else ""


def _writer_of(write: PredictedWrite) -> events.Writer:
    if write.op in _TASKS:
        return events.Writer(_TASKS[write.op], write.op)
    if layer := write.layer:
        return events.Writer(
            function=f"{layer.type}.forward", layers=(layer.type, *["Sequential"] * layer.in_sequential)
        )
    return events.Writer()


def _event(write: PredictedWrite) -> events.WriteEvent:
    layer = write.layer
    channel = Channel.OUT_ARGUMENT if write.out else Channel.OP
    return events.WriteEvent(
        frames_of(write.at),
        _SILENT_STEP if write.optimizer and write.silent else write.op.rpartition(".")[2],
        Channel.COLLECTIVE if write.op == "all_reduce" else channel,
        bumps_version=not write.silent,
        detached=any(step.op in CUTS for step in write.tensor.aliases),
        modules=(events.ModuleInfo(layer.type, "", layer.inplace, frames_of(layer.built_at)),) if layer else (),
        optimizer=write.optimizer,
        writer=_writer_of(write),
    )
