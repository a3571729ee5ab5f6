"""The findings for an error that a node raised in backward, anomaly mode's NaN among them."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from gradsan.detectors.inplace.diagnose import failures
from gradsan.detectors.inplace.events import WriteEvent
from gradsan.detectors.node_error.diagnose import wording
from gradsan.detectors.nonfinite.diagnose.remedies import remedy_for
from gradsan.logs.decode import called_as
from gradsan.logs.fit import node_names
from gradsan.logs.inquiry import Inquiry, numbered, rated
from gradsan.logs.overwritten import suspect_sites
from gradsan.logs.recording import RecordingRun
from gradsan.logs.suspects import MOST_SUSPECTS
from gradsan.logs.traces import Match
from gradsan.model.findings import Finding, Site
from gradsan.source import files, ops
from gradsan.source.backward_errors import Failure, Kind
from gradsan.source.nodes import FUNCTIONS, own_nodes
from gradsan.source.sites import site_of
from gradsan.static import project
from gradsan.static.graph import CallPath, PredictedWrite
from gradsan.static.to_events import frames_of, site_at

_RETURNED_BY_A_FUNCTION = (Kind.GRADIENT_SHAPE, Kind.GRADIENT_TYPE, Kind.GRADIENT_COUNT, Kind.GRADIENT_FOR_NON_TENSOR)
_MIXES_DTYPES = re.compile("mseloss|l1loss|huberloss|^bceloss|binarycrossentropy$|softmarginloss")  # in forward only
_LIKELY = {
    Kind.RECOMPUTATION: (
        "the function adds to a key-value cache or a list that it also reads (`use_cache=True` in Transformers)",
        "a flag, a counter or a module's mode changes between forward and backward",
        "it takes another path each time, by Python's or NumPy's random numbers",
    ),
    Kind.READY_TWICE: (
        "a checkpoint with `use_reentrant=True` covers a parameter that is also used elsewhere",
        "such a checkpoint is combined with `find_unused_parameters=True`",
        "the parameter is used outside the wrapped module's `forward`",
    ),
    Kind.NO_STORAGE: (
        "the output of a module that FSDP shards is a view, and is written in place, which drops FSDP's hook",
        "a sharded weight is used outside its module's `forward`",
    ),
}


class FailedNode(Inquiry[RecordingRun]):
    """Which line made the node? Anomaly mode's traceback says so; without it, the source may have few such calls."""

    run_type = RecordingRun
    _calls: tuple[CallPath, ...] = ()  # of the op, in a run that gets to the logged backward

    @cached_property
    def failure(self) -> Failure:
        return self.error.failure or Failure(Kind.OTHER)

    @cached_property
    def _node(self) -> str:
        return self.failure.node or (self.error.forward.node if self.error.forward else "")

    @property
    def is_answered(self) -> bool:
        is_findable = self._node or self.failure.subject or self.failure.kind is Kind.OPERAND_DTYPES
        return bool(self.forward.frames or self._calls) or not is_findable or self.failure.kind is Kind.READY_TWICE

    @property
    def has_lead(self) -> bool:
        return True

    def consider(self, run: RecordingRun) -> None:
        for made in () if self._calls else run.tape.passes:
            if self.logged.match(made.at) is Match.SAME:
                calls = (run.made_at[node] for node in made.nodes if node in run.made_at and self._fits(node.op))
                self._calls = self._calls or tuple({at.node: at for at in calls}.values())

    def _fits(self, op: str) -> bool:
        if sought := ops.canonical(self._node or self.failure.subject):
            return sought in node_names(op)
        return _MIXES_DTYPES.search(ops.canonical(op)) is not None

    def finding(self) -> Finding:
        failure = self.failure
        op = (failure.subject if failure.kind is not Kind.READY_TWICE else "") or called_as(self._node)
        is_nan = failure.kind is Kind.NAN
        made = Finding("nan-gradient", f"the backward of {op} returns NaN") if is_nan else self._worded(op)
        called = f"{op or 'the op'} is called here"
        made.events = self.forward.site(f"{called}, and its backward {'returns NaN' if is_nan else 'raises'}", op)
        if not made.events and len(self._calls) <= MOST_SUSPECTS:
            made.events = [site for at in self._calls for site in site_at(at, f"{called}, on the way to the loss", op)]
        made.causes = made.events[:]
        made.uses = self.logged.site("PyTorch raises in the backward that starts here")
        if failure.kind in _LIKELY:
            made.notes["likely"] = numbered(_LIKELY[failure.kind])
        if is_nan:
            return self._of_nan(made, op)
        if failure.kind in _RETURNED_BY_A_FUNCTION and (returns := list(self._returns())):
            made.events, made.causes = made.events + returns, returns
            if len(returns) == 1:
                return rated(made, "high", "the log names this Function, whose backward returns in one place")
            return rated(made, "medium", "the log names this Function, but not which `return` ran")
        if self.forward.frames and failure.kind not in _LIKELY:
            return rated(made, "high", "anomaly mode's traceback names the line that made the failing node")
        if made.causes:
            return rated(made, "medium", "this line makes such a node; the log does not show what went wrong there")
        made.causes = made.uses
        return rated(made, "low", "from the message alone, which does not say which line made the failing node")

    def _worded(self, op: str) -> Finding:
        made = Finding(wording.code_of(self.failure), wording.headline(self.failure, op))
        if self.error.text:
            made.notes["log"] = self.error.text
        elif self.failure.kind is Kind.RECOMPUTATION and self.failure.got:
            saved = "the number of saved tensors" if self.failure.got.isdecimal() else "a saved tensor"
            made.notes["log"] = f"{saved} is {self.failure.expected} in forward, and {self.failure.got} in backward"
        return made

    def _of_nan(self, made: Finding, op: str) -> Finding:
        """Anomaly mode stops at the first NaN in a gradient, which is often not where the trouble began."""
        made.notes["log"] = (
            "this is the first gradient with a NaN; an Inf from an op nearer to the loss, or a NaN of the forward "
            "pass, may be its cause, and under GradScaler it may be harmless"
        )
        remedy = remedy_for(op)
        made.notes |= {"if it starts here": remedy} if remedy else {}
        made.causes = made.causes or made.uses
        return rated(made, "low", "a log cannot show where a NaN began; `gradsan run` can")

    def _returns(self) -> Iterator[Site]:
        """The `return` statements in the backward of the project's Function that the node is named after."""
        name = self._node.removesuffix("Backward")  # PyTorch's own nodes end in a number
        near = [frame.file for frame in self.forward.local[::-1]] + [self.pasted]
        for file in dict.fromkeys([*near, *(self.checkout.files if self.checkout else ())]):
            source = project.load(file) if name and f"class {name}" in "".join(files.lines(file)) else None
            for statement in _backward_returns(source.tree, name) if source else ():
                frame = files.frame_of(file, statement, f"{name}.backward")
                yield from filter(None, [site_of([frame], label="its backward returns the gradients here")])


def _backward_returns(module: ast.Module, name: str) -> list[ast.Return]:
    classes = (node for node in ast.walk(module) if isinstance(node, ast.ClassDef) and node.name == name)
    methods = (node for cls in classes for node in cls.body if isinstance(node, FUNCTIONS) and node.name == "backward")
    return [node for method in methods for node in own_nodes(method) if isinstance(node, ast.Return)]


class MissingWeight(FailedNode):
    """Backward met a weight without memory. Under FSDP, was a sharded module's output written in place?"""

    _writes: tuple[PredictedWrite, ...] = ()
    _returned_at: CallPath | None = None

    @property
    def is_answered(self) -> bool:
        return bool(self._writes)

    def consider(self, run: RecordingRun) -> None:
        for memory, outputs in () if self._writes else run.outputs.items():
            for module, at, version in outputs:
                is_named = bool(module.cls and f"FSDP{module.cls.node.name}" in self.error.view_returners)
                writes = [write for write in memory.writes[version:] if not write.silent]
                if writes and (is_named or (module in run.sharded and not self.error.view_returners)):
                    self._writes, self._returned_at = (*self._writes, writes[0]), self._returned_at or at

    def finding(self) -> Finding:
        warned = ", ".join(sorted(self.error.view_returners))
        if not (self._writes or warned):
            return super().finding()
        write = WriteEvent(frames_of(self._writes[0].at) if self._writes else ())
        made = failures.dropped_hook(write, frames_of(self._returned_at), tuple(self.error.frames))
        made.writes += suspect_sites(self._writes[1:], made.writes)
        if not warned:
            return rated(made, "medium", "this writes a sharded module's output, which may be a view")
        made.notes["log"] = f"FSDP warns that {warned} returned a view"
        if len(made.writes) == 1:
            return rated(made, "high", "this is the one write to the output of the module that FSDP warns of")
        return rated(made, "medium", "several writes fit" if made.writes else self.lacking("the write"))
