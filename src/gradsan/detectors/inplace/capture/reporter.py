"""Gathers the faults that each backward meets, and decides when they stop the program."""

import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType
from typing import NamedTuple

from torch.nn import Parameter

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose.faults import bare, diagnose
from gradsan.detectors.inplace.events import Fault
from gradsan.engine import compat
from gradsan.engine.program import graph, stacks
from gradsan.engine.program.graph import Node
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.storage_log import Write
from gradsan.engine.watchers import CAREFUL_BACKWARDS, Watch
from gradsan.model.errors import InplaceError
from gradsan.model.findings import Finding
from gradsan.source import files

# How many backward calls a run that would stop goes on for, with right gradients, to learn the line of a NumPy write.
_PATIENCE = 20
_NEAREST_NODES = 100


class Found(NamedTuple):
    """A fault that a backward has met."""

    finding: Finding
    sentence: str  # as PyTorch would put it
    why_no_copy: str = ""  # empty if backward went on with the right values


@dataclass
class _Known:
    """What one watch has learnt."""

    diagnosed: dict[Hashable, Finding | None] = field(default_factory=dict)  # None for a fault that is ignored
    confirmed: set[int] = field(default_factory=set)  # the ids of those that were shown to change a gradient
    records: dict[int, Finding] = field(default_factory=dict)  # by a finding's id, the one that stands for its fault
    passed: dict[Hashable, list[Found]] = field(default_factory=dict)  # raised faults that were passed with a copy
    writes: dict[Hashable, Finding] = field(default_factory=dict)  # by the identity of the writing stack
    put_off: list[Found] = field(default_factory=list)
    stop_by: int = 0
    watches_engine: bool = False


class Reporter:
    def __init__(self, session: Session, on: Subscriptions, can_find_lines: Callable[[], bool]) -> None:
        self._session, self._can_find_lines = session, can_find_lines
        self._thread, self._first_node = threading.get_ident(), compat.next_sequence_number()
        self._found: dict[Backward, dict[int, Found]] = {}  # by the finding's id, latest in forward first
        on.listen(session.backward.starting, self._begin)
        on.listen(session.backward.finished, self._finish)
        on.listen(session.writes.hitting, self._before_write)

    def once(self, signature: Hashable, describe: Callable[[], Fault], writes: Iterable[Write] = ()) -> Finding | None:
        """The finding for a fault, which is diagnosed only the first time. None if the settings ignore it."""
        watch = self._session.watchers.current()
        known = self._known_to(watch)
        if signature not in known.diagnosed:
            fault = describe()
            try:
                finding = diagnose(fault)
            except Exception as error:
                finding = bare(fault, error)
            ignored = watch is not None and watch.config.ignores(finding)
            known.diagnosed[signature] = None if ignored else finding
            known.writes.update((write.key[0], finding) for write in writes if not ignored)
        return known.diagnosed[signature]

    def add(self, call: Backward, found: Iterable[Found]) -> None:
        """Counts these faults against a backward."""
        for each in found:
            self._known_to(call.watch).confirmed.add(id(each.finding))
            gathered = self._found.setdefault(call, {})
            earlier = gathered.pop(id(each.finding), each)
            gathered[id(each.finding)] = each._replace(why_no_copy=each.why_no_copy or earlier.why_no_copy)

    def passed_by(self, call: Backward) -> dict[Hashable, list[Found]]:
        """The raised faults that the backward's watch has gone on from, by the lines of their events."""
        return self._known_to(call.watch).passed

    def is_confirmed(self, call: Backward, finding: Finding) -> bool:
        """Whether this very save and write have already been shown to change a gradient."""
        return id(finding) in self._known_to(call.watch).confirmed

    def _before_write(self, frame: FrameType) -> None:
        watch = self._session.watchers.current()
        writes = self._known_to(watch).writes if watch and watch.on_write else {}
        if watch and writes and (finding := writes.get(stacks.identity(stacks.stack_of(frame)))):
            watch.debug(frame, finding)

    def _known_to(self, watch: Watch | None) -> _Known:
        if watch is None:
            return _Known()
        known: _Known = watch.learnt.get(_Known) or watch.learnt.setdefault(_Known, _Known())
        return known

    def _begin(self, call: Backward) -> None:
        known = self._known_to(call.watch)
        if call.step == 1 and call.thread == self._thread and self._is_older_than_the_watch(call):
            self._session.watchers.blind_spot(
                "in a graph from before the watch, only the faults that PyTorch raises were checked"
            )
        if call.step and call.watch.backwards <= CAREFUL_BACKWARDS and self._is_a_gradient_saved():
            known.watches_engine = True
        call.watches_engine |= known.watches_engine

    def _is_older_than_the_watch(self, call: Backward) -> bool:
        """Whether nodes near the roots hold saves that our hooks did not make."""
        nearest = islice(graph.nodes_below(call.roots), _NEAREST_NODES if self._first_node else 0)
        older = (node for node in nearest if node._sequence_nr() < self._first_node)
        return any(map(_has_unhooked_save, older))

    def _is_a_gradient_saved(self) -> bool:
        """Whether the engine's own additions to `.grad` could be faults."""
        weights = (vars(module).get("_parameters", {}).values() for module in list(self._session.built_at))
        gradients = [weight.grad for some in weights for weight in some if type(weight) is Parameter]
        return any(self._session.saves.logs_affected_by(gradient) for gradient in gradients if gradient is not None)

    def _take(self, call: Backward) -> list[Found]:
        """Hands a backward's faults to its watch, or to the backward that it runs in."""
        if not (gathered := self._found.pop(call, None)):
            return []
        if not call.step and (outer := self._session.backward.current()):
            self.add(outer, gathered.values())
            return []
        found, records = list(reversed(gathered.values())), self._known_to(call.watch).records
        if gathered.keys() <= records.keys():  # nothing is new
            for record in {id(records[key]): records[key] for key in gathered}.values():
                record.count += 1
            return found
        if any(each.finding.code == Code.UNKNOWN_WRITE for each in found):  # look everywhere, in case it recurs
            self._known_to(call.watch).watches_engine = True
            self._session.switch.stay_thorough()
        call.watch.take(each.finding for each in found)
        records.update((id(each.finding), call.watch.merged.of(each.finding)) for each in found)
        return found

    def backward_failed(self, call: Backward, error: BaseException) -> None:
        """Takes the faults of a backward that raised."""
        found = self._take(call)
        call.is_explained |= isinstance(error, InplaceError) or any(each.why_no_copy for each in found)
        if found and isinstance(error, InplaceError):  # one fault has stopped the backward, and the error names all
            whole = self._error(call.watch, found)
            error.args, error.findings = whole.args, whole.findings

    def _finish(self, call: Backward) -> None:
        watch, found = call.watch, self._take(call) if self._found else []
        if not (found or (call.step and watch.postponed)):
            return
        if any(each.why_no_copy for each in found):
            raise self._error(watch, found)
        if not watch.config.keep_going:
            known = self._known_to(watch)
            if not known.put_off:
                known.put_off, known.stop_by = found, watch.backwards + _PATIENCE
                watch.postponed = partial(self._error, watch, found)
            unlocated = all(each.finding.code == Code.NUMPY_WRITE and not each.finding.writes for each in found)
            if not (unlocated and self._can_find_lines() and watch.backwards < known.stop_by):
                raise self._error(watch, found or known.put_off)

    def _error(self, watch: Watch, found: list[Found]) -> InplaceError:
        self._known_to(watch).put_off, watch.postponed = [], None
        findings = list(
            {id(finding): finding for finding in (watch.merged.of(each.finding) for each in found)}.values()
        )
        stuck = next((each for each in found if each.why_no_copy), None)
        text = (stuck or found[0]).sentence
        if stuck and watch.config.keep_going:
            finding = watch.merged.of(stuck.finding)
            finding.notes["stopped"] = reason = f"there are no right values to go on with, as {stuck.why_no_copy}"
            text += f" gradsan stops: {reason}."
            if watch.on_finding:
                watch.on_finding(finding)
        places = ", ".join(files.place(site.file, site.line) for finding in findings for site in finding.writes[:1])
        return self._session.watchers.error(InplaceError, text, findings, places and f"Written at {places}.")


def _has_unhooked_save(node: Node) -> bool:
    raw = (graph.raw_save(node, field) for field in graph.saved_fields(type(node)) if field != "tensors")
    return any(getattr(each, "unpack_hook", True) is None and each.data is not None for each in raw)
