"""The running watches, and which of them gets this thread's findings."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from types import FrameType
from typing import Any, TypeVar

import torch

from gradsan.engine import compat
from gradsan.engine.program import stacks
from gradsan.model.errors import OWN_FAILURE, FaultError
from gradsan.model.findings import Finding
from gradsan.model.merging import MergedFindings
from gradsan.settings import Settings
from gradsan.source.owners import Owner, owner

E = TypeVar("E", bound=FaultError)

# For this many backward calls, a watch also makes the checks that are too slow to leave on without a reason.
CAREFUL_BACKWARDS = 3


class Watch:
    """What one watch has seen. `gradsan.Watcher` adds starting and stopping."""

    def __init__(
        self,
        config: Settings,
        *,
        on_finding: Callable[[Finding], None] | None = None,
        on_write: Callable[[FrameType, Finding], None] | None = None,
        report_in_error: bool = True,
    ) -> None:
        self.config = config
        self.on_finding, self.on_write = on_finding, on_write
        self.report_in_error = report_in_error
        self.merged = MergedFindings()
        self.findings = self.merged.findings
        self.backwards = 0
        self.blind_spots: list[str] = []
        self.after_backward: list[Callable[[], None]] = []
        self.postponed: Callable[[], FaultError] | None = None  # makes an error that is due by the watch's end
        self.thread = 0
        self.steps: dict[Hashable, int] = {}  # how often each line has called backward
        self.learnt: dict[type, Any] = {}  # a detector's own record of this watch, by its class

    def take(self, findings: Iterable[Finding]) -> list[Finding]:
        """Counts these as met once more. Returns the findings that stand for their faults."""
        met: dict[int, Finding] = {}
        news: dict[int, Finding] = {}
        for finding in findings:
            merged, grew = self.merged.add(finding, self._first_record)
            met[id(merged)] = merged
            if grew:
                news[id(merged)] = merged
        for merged in met.values():
            merged.count += 1
        if self.on_finding:
            for merged in news.values():
                self.on_finding(merged)
        return list(met.values())

    def debug(self, frame: FrameType, finding: Finding) -> None:
        """Hands a write that is known to be a fault to `on_write`, with the program's own innermost frame."""
        if self.on_write:
            own = (above for above in stacks.live_frames(frame) if owner(above.f_code.co_filename) is Owner.PROJECT)
            self.on_write(next(own, frame), self.merged.of(finding))

    def _first_record(self, finding: Finding) -> Finding:
        ranks = [torch.distributed.get_rank()] if compat.is_distributed() else []
        return replace(deepcopy(finding), count=0, backward=self.backwards, ranks=ranks)


class Watchers(list[Watch]):
    """The running watches, oldest first. `describe` gives the report on some findings, for the text of an error."""

    def __init__(self, describe: Callable[[Sequence[Finding]], str]) -> None:
        super().__init__()
        self._describe = describe

    def current(self) -> Watch | None:
        """The innermost one that this thread started, or else the latest of all."""
        if len(self) < 2:
            return self[0] if self else None
        thread = threading.get_ident()
        return next((each for each in reversed(self) if each.thread == thread), self[-1])

    def report(self, finding: Finding, error: BaseException | None = None) -> Finding | None:
        """Records a finding, and adds its report to the `error` that PyTorch is raising for it.

        Returns the finding that stands for its fault, or None if the settings ignore it.
        """
        watch = self.current()
        if watch is None or watch.config.ignores(finding):
            return None
        if error and threading.current_thread() is threading.main_thread():
            finding.may_have_been_caught = True
        elif error:  # it may end the thread, and the program would still succeed
            finding.notes["thread"] = f"raised in thread {threading.current_thread().name}"
        (merged,) = watch.take([finding])
        if error and watch.report_in_error:
            error.add_note("\n" + self._describe([finding]))
        return merged

    def error(self, kind: type[E], sentence: str, findings: Sequence[Finding], brief: str = "") -> E:
        """The error that stops the program. Where the report is printed elsewhere, `brief` takes its place."""
        watch = self.current()
        in_error = watch is None or watch.report_in_error
        return kind(
            f"{sentence}\n\n{self._describe(findings)}" if in_error else f"{sentence} {brief}".rstrip(), findings
        )

    def stop_at(self, finding: Finding, kind: type[FaultError], sentence: str) -> None:
        """Reports a fault that PyTorch lets pass, and raises unless it is ignored or the watch keeps going."""
        if (merged := self.report(finding)) and (watch := self.current()) and not watch.config.keep_going:
            raise self.error(kind, sentence, [merged])

    def blind_spot(self, sentence: str) -> None:
        """Notes, for the closing summary, something that the run used and gradsan cannot see."""
        for watch in self:
            if sentence not in watch.blind_spots:
                watch.blind_spots.append(sentence)

    def failed(self, doing: str, error: Exception) -> None:
        """Notes a failure of gradsan's own, which must neither stop the program nor pass unseen."""
        self.blind_spot(f"{OWN_FAILURE} while {doing}, so a fault may have been missed: {error!r}")

    def tell(self, listeners: Iterable[Callable[..., object]], *arguments: object) -> None:
        """Calls an event's listeners. Only a `FaultError` of theirs reaches the program."""
        for listener in listeners:
            try:
                listener(*arguments)
            except FaultError:
                raise
            except Exception as error:
                self.failed(f"running {getattr(listener, '__qualname__', listener)}", error)
