"""The finding for "Trying to backward through the graph a second time": the variable that carried the old graph."""

from gradsan.detectors.freed_graph.diagnose import CODE, WORDS
from gradsan.detectors.freed_graph.events import Cure
from gradsan.logs.carriers import Carrier, carriers_into
from gradsan.logs.decode import called_as
from gradsan.logs.inquiry import Inquiry, numbered, rated
from gradsan.logs.recording import RecordingRun
from gradsan.logs.traces import Match
from gradsan.model.findings import Finding, Fix, Site
from gradsan.static.to_events import site_at

_ENTERS = "needs the graph again"
_ENTERS_AGAIN = "needs it again in the next step"
_LIKELY = (
    "a state or a running sum is carried into the next step without `detach()`",
    "a tensor that was computed once, before the loop, is part of every step's loss",
    "two losses share a result, and the first backward freed its graph",
)
_IN_CHECKPOINT = "a reentrant checkpoint reads a tensor that it is not passed; pass it, or set `use_reentrant=False`"


class SecondBackward(Inquiry[RecordingRun]):
    """Which tensor was computed before an earlier backward, and is part of the logged one's loss?"""

    run_type = RecordingRun
    _carriers: tuple[Carrier, ...] = ()

    @property
    def is_answered(self) -> bool:
        return any(found.sure and self.logged.match(found.second.at) is Match.SAME for found in self._carriers[:1])

    def consider(self, run: RecordingRun) -> None:
        passes = (made for made in run.tape.passes if self.logged.match(made.at) is not Match.OTHER)
        # The program dies at the first backward that meets a freed node.
        found = next(filter(None, (sorted(carriers_into(run, made), key=lambda c: not c.sure) for made in passes)), [])
        if found and not self.is_answered and (not self._carriers or found[0].sure):
            self._carriers = tuple(found)

    def finding(self) -> Finding:
        if not self._carriers:
            return self._by_message()
        carrier = self._carriers[0]
        made = _explained(carrier)
        made.uses = site_at(carrier.second.at, _ENTERS_AGAIN if carrier.repeats else _ENTERS)
        others = dict.fromkeys(other.store.name for other in self._carriers if other.store.name != carrier.store.name)
        if others:
            made.notes["also carried by"] = ", ".join(f"`{name}`" for name in others)
        if self.is_answered:
            return rated(made, "high", "the source leads from the first backward to the logged one")
        return rated(made, "medium", "the source may lead this way from one backward to the next")

    def _by_message(self) -> Finding:
        made = Finding(CODE, "backward goes through a graph that an earlier backward freed")
        saver = called_as(self.error.forward.node) if self.error.forward and self.error.forward.node else "this call"
        made.events = self.forward.site(f"{saver} saves tensors here, which an earlier backward frees", saver)
        made.uses = self.logged.site(_ENTERS)
        made.causes = made.uses or made.events
        made.notes["log"] = "it shows neither the earlier backward nor the variable that carried the graph"
        is_reentered = any(frame.file.endswith("checkpoint.py") for frame in self.error.frames)
        made.notes["likely"] = numbered([*[_IN_CHECKPOINT] * is_reentered, *_LIKELY])
        if self.error.keeps_graph:
            made.notes["note"] = "`retain_graph=True` on this call is too late: an earlier backward freed the graph"
        return rated(made, "low", f"from the message alone; {self.lacking('the variable')}")


def _explained(carrier: Carrier) -> Finding:
    name, cure = f"`{carrier.store.name}`", carrier.cure
    stored = site_at(carrier.store.at, f"{name} is stored here, with its graph")
    freed = site_at(carrier.first.at, "frees the graph")
    before: list[Site] = []
    after: list[Site] = []
    if cure is Cure.DETACH_IN_FIRST:
        before = site_at(carrier.use_in(carrier.first), "the first loss takes it here")
    elif cure is Cure.DETACH_IN_SECOND:
        after = site_at(carrier.use_in(carrier.second), "the second loss takes it here")
    elif cure is Cure.RESTART_SUM:
        stored, after = [], site_at(carrier.continuation, "adds to the loss that was backpropagated")
    headline, advice = (text.format(name=name, why_constant="") for text in WORDS[cure])
    if cure is Cure.MAKE_CONSTANT:  # which of the two was meant takes a run to tell
        advice = f"detach {name} where it is made if it is a constant, or else compute it in each step"
    events = freed + stored if carrier.store.passes > carrier.first.number else stored + before + freed
    causes = freed if cure is Cure.KEEP_GRAPH else before or after or stored
    return Finding(CODE, headline, events=events + after, causes=causes, fixes=[Fix(advice)])
