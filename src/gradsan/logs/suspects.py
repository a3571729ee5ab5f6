"""Ranks the writes that the source allows by how well each would give the logged error."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gradsan.logs import weights
from gradsan.logs.checkout import Checkout
from gradsan.logs.early_steps import step_after, steps_before
from gradsan.logs.errors import LoggedError
from gradsan.logs.fit import Fit
from gradsan.logs.following import GuidedRun
from gradsan.logs.inquiry import Inquiry
from gradsan.logs.traces import LoggedLines, Match, is_in_constructor
from gradsan.logs.usage import Use
from gradsan.source.owners import package
from gradsan.static.graph import Alias, Conflict, PredictedWrite, Save, calls_to, surely_share

MOST_SUSPECTS = 3


@dataclass(frozen=True)
class Suspect:
    """Writes that may have caused the error, scored by how well they fit the log."""

    score: float
    writes: list[PredictedWrite]
    conflict: Conflict | None = None  # none if no path from a save to this write was found
    anchored: bool = False  # its save or its backward is the logged one, or it is a step beside that
    use: Use = Use.NAMED
    beside: frozenset[Hashable] = field(default_factory=frozenset)  # the other harmful writes of the same run

    @property
    def rank(self) -> float:
        return self.score + weights.NOT_NAMED * (self.use is not Use.NAMED)


class SuspectRanking(Inquiry[GuidedRun]):
    """Which write changed the saved tensor?"""

    run_type = GuidedRun

    def __init__(self, error: LoggedError, pasted: str, checkout: Checkout | None) -> None:
        super().__init__(error, pasted, checkout)
        self._fit = Fit(error.message)
        self._saver = LoggedLines(self.forward.frames[-1:])
        self._best: dict[Hashable, Suspect] = {}
        self._steps_too_late = False
        steps = [(weights.STEP_AFTER_THE_LOSS, write) for write in steps_before(self.logged.local)]
        if error.keeps_graph and (following := step_after(self.logged.local)):
            steps.append((weights.STEP_AFTER_A_KEPT_GRAPH, following))
        for score, write in steps:
            if self._fit.of_lone_write(write) is not None:
                self._best[write.key] = Suspect(score, [write], anchored=True)
        self.aliases: list[Alias] = []  # made of the tensor that the log's saving line saves

    def ranked(self) -> list[Suspect]:
        """The suspects that are worth reading, likeliest first."""
        ranked = sorted((s for s in self._best.values() if s.score >= weights.PLAUSIBLE), key=lambda s: -s.rank)
        if not ranked:
            return []
        first = ranked[0]
        if first.score >= weights.CONVINCING:
            return [s for s in ranked if s.rank >= first.rank - weights.TIE and s.anchored >= first.anchored]
        ranked = [s for s in ranked if s.rank > first.rank - weights.CLOSE and (s.conflict or not first.conflict)]
        if first.conflict:
            return ranked
        ranked = [s for s in ranked if s.anchored >= first.anchored]
        return [] if _is_crowded(ranked) else ranked

    @property
    def is_crowded(self) -> bool:
        return _is_crowded(self.ranked())

    @property
    def is_sure(self) -> bool:
        """Whether the first suspect convinces, is code that ran, and has no equal in code that may have run instead."""
        ranked = self.ranked()
        if not (ranked and ranked[0].conflict and ranked[0].score >= weights.CONVINCING):
            return False
        first, *rest = ranked
        has_rival = any(other.writes[0].key not in first.beside for other in rest)
        return not has_rival and (first.anchored or first.use is Use.NAMED or not self.logged.local)

    @property
    def is_answered(self) -> bool:
        return any(s.anchored and s.score >= weights.CONVINCING for s in self._best.values())

    @property
    def has_lead(self) -> bool:
        return any(suspect.score >= weights.CONVINCING for suspect in self._best.values())

    @property
    def clears_weights(self) -> bool:
        """The suspects write other tensors, or the program updates its weights only after backward is done."""
        kinds = {suspect.writes[0].tensor.memory.kind for suspect in self.ranked()}
        return "parameter" not in kinds and (self._steps_too_late or bool(kinds))

    def consider(self, run: GuidedRun) -> None:
        tape = run.tape
        if any(self.logged.match(at) is Match.SAME for at in tape.backwards) and not self.error.keeps_graph:
            self._steps_too_late |= any(write.optimizer and write.after_last_use for write in tape.writes)
        for suspect in (*self._on_paths(run), *self._alone(run)):
            known = self._best.setdefault(suspect.writes[0].key, suspect)
            if suspect.rank > known.rank:
                self._best[suspect.writes[0].key] = suspect
        for save in tape.saves if self._saver.frames and not self.aliases else ():
            if self._saver.passes_through(save.at) and (self._fit.of_node(save, []) or 0) > weights.ANY_NODE:
                later = [step for step in save.tensor.memory.aliases if step.sure and step not in save.tensor.aliases]
                self.aliases = self.aliases or later

    def _on_paths(self, run: GuidedRun) -> Iterator[Suspect]:
        conflicts = [*run.tape.conflicts, *self._from_logged_save(run)]
        harmful = frozenset(write.key for conflict in conflicts for write in conflict.writes)
        matches = {at: self.logged.match(at) for at in run.tape.backwards} if self.error.in_backward else {}
        for conflict in sorted(conflicts, key=lambda conflict: -conflict.save.order):  # as backward meets them
            if conflict.use is None:  # a part of a model returned it, and the log shows that some backward followed
                conflict = replace(conflict, reached=True)
            writes = [write for write in conflict.writes if not write.silent]
            match = matches.get(conflict.use, Match.UNKNOWN)
            if not writes or match is Match.OTHER or (fit := self._fit.of_path(conflict.save, writes)) is None:
                continue
            blamed = [write for write in conflict.sure_writes if not write.silent] or writes
            write, saved = blamed[0], self._of_save(conflict.save)
            at_backward = match is Match.SAME or self._is_compiled(write)
            anchored = at_backward or saved == weights.AT_LOGGED_SAVE
            use = Use.NAMED if anchored else self._use(write, run)
            if use is Use.NEVER or (is_in_constructor(write.at) and not conflict.sure_writes):
                continue
            score = fit + saved + self._of_path(conflict, writes) + weights.AT_LOGGED_BACKWARD * at_backward
            yield Suspect(score + self._of_place(write), blamed, conflict, anchored, use, harmful)

    def _from_logged_save(self, run: GuidedRun) -> Iterator[Conflict]:
        """The log shows that backward got to its saving line, even if the source does not show how."""
        for save in run.tape.saves if self._saver.frames else ():
            writes = [write for write in save.tensor.memory.writes[save.version :] if not write.after_last_use]
            if writes and save.tensor.memory.kind != "parameter" and self._saver.passes_through(save.at):
                yield Conflict(save, writes, use=None, reached=True, carried_from=None)

    def _alone(self, run: GuidedRun) -> Iterator[Suspect]:
        for write in run.tape.writes:
            if write.silent or not self._may_follow_a_save(write, run):
                continue
            if (fit := self._fit.of_lone_write(write)) is None or (use := self._use(write, run)) is Use.NEVER:
                continue
            near = self._saver.is_in_function(write.at) and not self._saver.runs_above(write.at)
            if near or not package(write.at.file):
                score = weights.LONE_WRITE + fit + weights.LONE_NEAR_SAVE * near + self._of_place(write)
                yield Suspect(score, [write], use=use)

    def _may_follow_a_save(self, write: PredictedWrite, run: GuidedRun) -> bool:
        """For a write that no path leads to: whether a save that the source does not show could come before it."""
        memory = write.tensor.memory
        if is_in_constructor(write.at):
            return False
        if write.at.file == self.pasted:  # a post shows little but what its author suspects
            return bool(write.optimizer) or self._fit.is_last_writer(write)
        if memory.kind != "parameter":
            return memory not in run.computed or memory.awaited is not None
        if write.optimizer and self.error.keeps_graph:  # then the step after a backward precedes the next one
            return any(map(self.logged.is_in_function, calls_to(write.at)))
        return not write.after_last_use and self.logged.runs_above(write.at)

    def _is_compiled(self, write: PredictedWrite) -> bool:
        """torch.compile raises in the forward call, which therefore holds the write."""
        return not self.error.in_backward and LoggedLines(self.logged.frames[-1:]).passes_through(write.at)

    def _use(self, write: PredictedWrite, run: GuidedRun) -> Use:
        use = min(self.use_of(call.file, call.node.lineno) for call in calls_to(write.at))
        return min(use, Use.POSSIBLE) if run.has_guessed_settings else use

    def _of_place(self, write: PredictedWrite) -> float:
        above = self.logged.is_in_function(write.at) and self.logged.runs_above(write.at)
        return weights.RAN_ABOVE * (above and write.tensor.known)

    def _of_save(self, save: Save) -> float:
        if not self._saver.frames:
            return 0
        if self._saver.passes_through(save.at):
            return weights.AT_LOGGED_SAVE
        return weights.UNDER_LOGGED_SAVE if not save.op and self.forward.has(save.at) else weights.AT_OTHER_SAVE

    def _of_path(self, conflict: Conflict, writes: Sequence[PredictedWrite]) -> float:
        save, first = conflict.save, writes[0]
        in_model = any(call.function.endswith("forward") for call in calls_to(first.at))
        is_stray = not (save.op or in_model or first.optimizer or self.logged.is_in_function(first.at))
        return (
            weights.PATH
            + weights.SURE_PATH * bool(conflict.sure_writes)
            + weights.SURE_SAVE * save.sure
            + weights.SURELY_SHARED * any(surely_share(save.tensor, write.tensor) for write in writes)
            + weights.SURE_WRITE * any(write.sure for write in writes)
            + weights.MAY_BE_A_LIST * all(write.op == "setitem" and not write.tensor.known for write in writes)
            + weights.OUTSIDE_THE_MODEL * is_stray
        )


def _is_crowded(ranked: Sequence[Suspect]) -> bool:
    """Whether more suspects are level with the first than a report names."""
    return len(ranked) > MOST_SUSPECTS and ranked[MOST_SUSPECTS].rank >= ranked[0].rank - weights.TIE
