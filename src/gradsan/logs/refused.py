"""The findings for writes that PyTorch refused, at the write or when the written memory was next used."""

from gradsan.detectors.inplace import events
from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose import makers, refusals
from gradsan.logs.errors import LoggedError
from gradsan.logs.inquiry import Inquiry, rated
from gradsan.logs.overwritten import suspect_sites
from gradsan.logs.recording import RecordingRun
from gradsan.logs.traces import LoggedLines, is_in_constructor
from gradsan.logs.usage import Use
from gradsan.model.events import Frames
from gradsan.model.findings import Finding, TensorInfo
from gradsan.source import ops
from gradsan.static import to_events
from gradsan.static.graph import EXPANSIONS, Alias, CallPath, PredictedWrite


def _diagnosed(error: LoggedError, written_at: Frames, used_at: Frames = ()) -> Finding:
    write, detail = events.WriteEvent(written_at), error.message.detail or ""
    refusal = events.Refusal("", write, TensorInfo(), used_at=used_at, detail=detail)
    return refusals.of_code(Code(error.message.refusal or ""), refusal)


class RefusedWrite(Inquiry[RecordingRun]):
    """The traceback names the write. Where did the tensor come from?"""

    run_type = RecordingRun
    _predicted: Finding | None = None
    _expanded: CallPath | None = None  # where a weight or a gradient was given overlapping memory

    @property
    def is_answered(self) -> bool:
        is_modelled = self.error.message.refusal not in (Code.INFERENCE_WRITE, Code.TRANSFORM_WRITE)
        return bool(self._predicted or self._expanded) or not (self.logged.frames and is_modelled)

    @property
    def has_lead(self) -> bool:
        return True

    def consider(self, run: RecordingRun) -> None:
        code, last = self.error.message.refusal, LoggedLines(self.logged.frames[-1:])
        for refusal in () if self._predicted else run.tape.refusals:
            if refusal.code == code and last.passes_through(refusal.write.at):
                self._predicted = to_events.of_refusal(refusal)
                break
        if code == Code.OVERLAPPING_WRITE and any(last.passes_through(at) for at, *_ in run.steps):
            stored = (t for store in run.stores if store.name.endswith((".data", ".grad")) for t in store.tensors)
            steps = (step for tensor in (*run.initial_weights, *stored) for step in tensor.aliases)
            self._expanded = self._expanded or next((s.at for s in steps if s.op.startswith(EXPANSIONS)), None)

    def finding(self) -> Finding:
        made = _diagnosed(self.error, tuple(self.error.frames))
        if self._predicted and self._predicted.origins:
            made.writes, made.origins = self._predicted.writes, self._predicted.origins
        made.origins = made.origins or to_events.site_at(self._expanded, makers.EXPANDED)
        if made.writes:
            return rated(made, "high", "PyTorch raised at this line")
        return rated(made, "low", "the log has no traceback")


class RefusedUse(Inquiry[RecordingRun]):
    """The traceback names a later use. Which write came before it?"""

    run_type = RecordingRun
    _sure: tuple[tuple[PredictedWrite, Alias | None], ...] = ()  # the source leads from these to the logged line
    _possible: tuple[tuple[PredictedWrite, Alias | None], ...] = ()

    @property
    def is_answered(self) -> bool:
        return bool(self._sure)

    @property
    def has_lead(self) -> bool:
        return bool(self._sure or self._possible)

    def consider(self, run: RecordingRun) -> None:
        if self.error.message.refusal != Code.VIEW_BASE_WRITE:
            refused = (r.write for r in run.tape.refusals if r.code == self.error.message.refusal)
            self._possible += tuple((write, None) for write in refused if self._is_used(write))
            return
        last = LoggedLines(self.logged.frames[-1:])
        for read in (read for read in run.reads if last.has(read.at) and not self._sure):
            for tensor in read.tensors:
                view = next(filter(self._cannot_be_rebuilt, tensor.aliases), None)
                writes = [w for w in run.tape.writes[: read.writes] if w.tensor.memory is tensor.memory]
                self._sure += tuple(
                    (w, view) for w in writes[::-1] if view and not w.silent and not is_in_constructor(w.at)
                )
        steps = [PredictedWrite(p, at, "step", optimizer=opt.name) for at, opt, _ in run.steps for p in opt.parameters]
        for write in (*run.tape.writes, *steps):
            view = next(filter(self._cannot_be_rebuilt, write.tensor.memory.aliases), None)
            if view and not (write.silent or is_in_constructor(write.at)) and self._is_used(write):
                self._possible += ((write, view),)

    def _cannot_be_rebuilt(self, step: Alias) -> bool:
        if (detail := self.error.message.detail) == "no_grad":
            return step.under_no_grad
        return step.op in ops.PIECES if detail == "pieces" else step.op == "hook"

    def _is_used(self, write: PredictedWrite) -> bool:
        return self.use_of(write.at.file, write.at.node.lineno) is not Use.NEVER

    def finding(self) -> Finding:
        made = _diagnosed(self.error, (), tuple(self.error.frames))
        if self.error.message.refusal != Code.VIEW_BASE_WRITE:
            made.uses = self.logged.site("this backward meets the write, and PyTorch refuses")
        if not (found := self._sure or self._possible):
            return rated(made, "low", f"PyTorch raised only after the write; {self.lacking('the write')}")
        made.notes.pop("line", None)
        label = "the base, or another view of it, is written here" if self._sure else ""
        made.writes = suspect_sites([write for write, _ in found], label=label)
        if view := found[0][1]:
            made.origins = to_events.site_at(view.at, "the view is made here")
        if not self._sure:
            return rated(made, "medium", "this writes such a tensor, but the way to the logged line was not found")
        return rated(made, "high", "the source leads from this write to the logged line")
