"""The finding for a checkpoint whose recomputation differs: the state that changed between its two runs."""

import ast
import re

from gradsan.detectors.inplace.diagnose import failures
from gradsan.detectors.inplace.events import TensorName
from gradsan.logs.failed_node import FailedNode
from gradsan.logs.inquiry import rated
from gradsan.logs.recording import Access, RecordingRun
from gradsan.logs.traces import Match, is_in_constructor
from gradsan.model.findings import Finding
from gradsan.static.graph import CallPath
from gradsan.static.to_events import frames_of, site_at

_MOST_CHECKPOINTS = 8
_RUNS_TWICE = "runs its function now, and again in backward"


class Recomputed(FailedNode):
    """Which state does the checkpointed function read that is changed before it runs again?"""

    _changes: tuple[tuple[Access, CallPath], ...] = ()  # each with the checkpoint that reads the state, likeliest first
    _checkpoints: tuple[CallPath, ...] = ()
    _reaches_backward = False

    @property
    def is_answered(self) -> bool:
        return bool(self._changes) and self._reaches_backward

    def consider(self, run: RecordingRun) -> None:
        calls = [call.at for call in run.checkpoints if not self.forward.local or self.forward.has(call.at)]
        self._checkpoints = self._checkpoints or tuple({at.node: at for at in calls}.values())
        if self.is_answered:
            return
        changes = [(store, at) for at in calls[:_MOST_CHECKPOINTS] for store in _changes(run, at)]
        reaches = any(self.logged.match(made.at) is Match.SAME for made in run.tape.passes)
        if changes and (reaches or not self._changes):
            self._changes = tuple(sorted(changes, key=lambda change: not _holds_tensors(change[0])))
            self._reaches_backward = reaches

    def finding(self) -> Finding:
        made = super().finding()
        if not self._changes:
            if len(self._checkpoints) == 1:
                made.events = made.causes = site_at(self._checkpoints[0], _RUNS_TWICE)
            return made
        store, checkpoint = self._changes[0]
        caches = [TensorName(each.name, frames_of(each.at)[-1]) for each, _ in self._changes if _holds_tensors(each)]
        if cache := failures.growing_cache(caches, frames_of(checkpoint), tuple(self.error.frames), ()):
            cache.notes |= {topic: text for topic, text in made.notes.items() if topic == "log"}
            if self._reaches_backward and self._has_grown():
                return rated(cache, "high", "the source leads from this line to the logged backward, and a size grew")
            return rated(cache, "medium", "the checkpointed function adds to this state; the log does not name it")
        name = f"`{store.name}`"
        made.message = f"{name} changes between a checkpoint's two runs"
        made.causes = site_at(store.at, f"{name} is changed here, and the checkpointed function reads it")
        made.events = site_at(checkpoint, _RUNS_TWICE) + made.causes
        del made.notes["likely"], made.notes["confidence"]
        return rated(made, "medium", "the checkpointed function reads this state; the log does not name it")

    def _has_grown(self) -> bool:
        before, after = ([*map(int, re.findall(r"\b\d+", text))] for text in (self.failure.expected, self.failure.got))
        return after > before


def _changes(run: RecordingRun, checkpoint: CallPath) -> list[Access]:
    """Assignments to state that the checkpoint reads: inside it, or after it and before the next backward."""
    reads = [read for read in run.reads if read.checkpoint is checkpoint]
    inside = [store for store in run.stores if store.checkpoint is checkpoint]
    if not reads:
        return []
    own = {(store.at.function, store.name) for store in inside if isinstance(store.at.node, ast.Name)}
    after = [s for s in run.stores if s.order > reads[-1].order and s.passes == reads[0].passes and not s.checkpoint]
    found = []
    for store in (*inside, *after):
        name = store.name.rpartition(".")[2]
        is_local = isinstance(store.at.node, ast.Name) or (store.at.function, store.name) in own
        if is_local or is_in_constructor(store.at):
            continue
        # The second run sees the change only if it reads the state before it sets it.
        earlier = [r for r in reads if r.name.rpartition(".")[2] == name and (store.grows or r.order < store.order)]
        if any(not _is_part_of(read, store) for read in earlier):
            found.append(store)
    return found


def _is_part_of(read: Access, store: Access) -> bool:
    """Whether the read only finds the container to store into."""
    return read.at.node in ast.walk(store.at.node)


def _holds_tensors(store: Access) -> bool:
    return bool(store.checkpoint) and any(tensor.known or tensor.history.node for tensor in store.tensors)
