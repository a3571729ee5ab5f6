"""Puts each error of a log together with its tracebacks, and merges ranks, repeats and quotations."""

import re
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from gradsan.logs.frames import frames
from gradsan.logs.lines import Line, attributed
from gradsan.model.findings import Frame
from gradsan.source.backward_errors import Failure, Kind, failures
from gradsan.source.messages import Found, Message, messages
from gradsan.source.ops import canonical
from gradsan.source.sites import shown, site_of

_MOST_COMPARED = 64  # faults that a quotation is held against
_COMPILERS = ("call_user_compiler", "_call_user_compiler", "aot_module_simplified")
_BACKWARD_CALLS = ("backward", "grad", "_engine_run_backward")
_VMAP = "_flat_vmap"
_LACKS_THE_BATCH = re.compile(r"output with shape \[([\d, ]*)\] doesn't match the broadcast shape \[\d+(?:, )?\1\]")
_RECOMPUTING = ("in recompute_fn", "ctx.run_function(")  # in the frames of the two kinds of checkpoint
FRAME_NEEDLES = (*_RECOMPUTING, _VMAP)  # of errors that only their frames tell from any other
_OF_THE_DEVICE = re.compile("out of memory|CUDA error|NCCL")
_ALSO_IN_FORWARD = (Kind.OPERAND_DTYPES, Kind.NO_STORAGE)
_EXCEPTION = re.compile(r"\s*[\w.]*(?:Error|Exception): \S")
_MARKERS = re.compile(
    r"(?:Errordetectedin(?P<node>[\w:<>]{1,80})\.)?(?P<forward>Tracebackofforwardcallthatcausedtheerror)"
    r"|Errordetectedin(?P<untraced>[\w:<>]{1,80})\.Noforwardpassinformation"
    r"|(?P<induced>Tracebackofforwardcallthatinduced)"
    r"|(?P<traceback>Traceback\(mostrecentcalllast\))"
    r"|(?P<closed>\(function_?print_stack\)|\(print_stackat|\(Triggeredinternallyat)"
    r"|FSDP2-wrappedmodule\((?P<view_returner>[\w,]{1,200})\)returnedaviewtensor"
    r"|(?P<compiled>fromusercode:)"
    r"|--Process(?P<spawned>\d{1,6})terminatedwith"
)


@dataclass
class Trace:
    """One traceback, of an exception or from anomaly mode."""

    node: str = ""  # for anomaly mode's traceback of the forward call: the node that failed
    frames: list[Frame] = field(default_factory=list)
    process: str = ""
    headless: bool = False  # its first line is missing
    exception: str = ""  # the line that ends it
    warning: "Trace | None" = None  # the last of anomaly mode's before it

    @property
    def is_in_backward(self) -> bool:
        return any(frame.function in _BACKWARD_CALLS or ".backward(" in frame.text for frame in self.frames)

    @property
    def is_in_recomputation(self) -> bool:
        """Whether a checkpointed function, which had passed in forward, raised when it ran again."""
        reruns = any(piece in f"in {f.function} {f.text}" for f in self.frames for piece in _RECOMPUTING)
        return reruns and not _OF_THE_DEVICE.search(self.exception)


@dataclass
class LoggedError:
    """An error with all that the log says of it."""

    message: Message  # empty if it is no in-place error
    frames: list[Frame]  # of the exception
    forward: Trace | None = None
    ranks: set[int] = field(default_factory=set)
    count: int = 1
    cut_short: bool = False
    failure: Failure | None = None  # what it is instead
    text: str = ""  # its line, if the wording is unknown
    view_returners: set[str] = field(default_factory=set)  # the classes of which FSDP warns that they return a view

    @property
    def all_frames(self) -> list[Frame]:
        return [*self.frames, *(self.forward.frames if self.forward else ())]

    @property
    def keeps_graph(self) -> bool:
        """Whether the failing call says `retain_graph=True`."""
        return any(re.search(r"retain_graph *= *True", frame.text) for frame in shown(self.frames))

    @property
    def in_backward(self) -> bool:
        """False if torch.compile raised it in the forward call, while tracing the backward."""
        return not any(frame.function in _COMPILERS for frame in self.frames)


class _Reader:
    """Goes through one passage, keeping the open traceback of each process."""

    def __init__(self) -> None:
        self.errors: list[LoggedError] = []
        self._open: dict[str, Trace] = {}
        self._raised: dict[str, Trace] = {}  # tracebacks whose exception has not been read yet
        self._warned: list[Trace] = []  # likewise, from anomaly mode
        self._ended: list[Trace] = []  # tracebacks of errors whose wording may be unknown
        self._view_returners: set[str] = set()
        self._spawned: int | None = None

    def marker(self, found: re.Match[str], line: Line) -> None:
        trace = Trace(found["node"] or found["untraced"] or "", process=line.process)
        if found["forward"] or found["untraced"]:
            self._open[line.process] = trace
            self._warned.append(trace)
        elif found["induced"]:
            self._open[line.process] = trace
        elif found["traceback"]:
            trace.warning = self._warning_for(line)
            self._open[line.process] = self._raised[line.process] = trace
        elif found["closed"]:
            closed = self._open.pop(line.process, None)
            if closed and closed.headless:  # only anomaly mode ends a traceback so; its first line was not pasted
                self._warned.append(self._raised.pop(line.process, closed))
        elif found["compiled"]:  # torch.compile prints the program's own frames after the message
            later = self._raised.get(line.process)  # a traceback that began since is that of another error
            trace.frames = self.errors[-1].frames if self.errors and (not later or later.headless) else []
            self._open[line.process] = trace
        elif found["view_returner"]:
            self._view_returners.update(found["view_returner"].split(","))
        else:
            self._spawned = int(found["spawned"])

    def frame(self, frame: Frame, line: Line) -> None:
        if line.process not in self._open:
            self._open[line.process] = self._raised[line.process] = Trace(process=line.process, headless=True)
        self._open[line.process].frames.append(frame)

    def exception(self, line: Line) -> None:
        if (trace := self._raised.get(line.process)) and not trace.exception:
            trace.exception = line.text.strip()
            self._ended.append(trace)

    def message(self, found: Found | Failure, line: Line) -> None:
        process = line.process if line.process in self._raised else next(reversed(self._raised), "")
        raised = self._raised.pop(process, Trace())
        self._open.pop(process, None)
        self._ended = [trace for trace in self._ended[-64:] if trace is not raised]
        if isinstance(found, Found):
            error = LoggedError(found.message, raised.frames, cut_short=found.cut_short)
            takes_warning = not found.message.refusal and (found.anomaly_mode or found.cut_short or raised.frames)
        elif found.kind not in _ALSO_IN_FORWARD or raised.is_in_backward:
            error = LoggedError(Message(), raised.frames, failure=found, view_returners=self._view_returners)
            takes_warning = raised.frames or found.kind is Kind.NAN
        else:
            return
        rank = self._spawned if line.rank is None else line.rank
        error.ranks.update([] if rank is None else [rank])
        if takes_warning:
            error.forward = self._take(self._warning_for(line))
        self.errors.append(error)

    def finish(self) -> None:
        """Takes in the errors that are known by their frames, and finds a use for the warnings that are left."""
        for trace in self._ended:
            warning = trace.warning if any(trace.warning is warning for warning in self._warned) else None
            if trace.is_in_backward and (warning or trace.is_in_recomputation):
                failure = Failure(Kind.RECOMPUTATION if trace.is_in_recomputation else Kind.OTHER)
                error = LoggedError(Message(), trace.frames, self._take(warning), failure=failure, text=trace.exception)
            elif _LACKS_THE_BATCH.search(trace.exception) and any(f.function == _VMAP for f in trace.frames):
                error = LoggedError(Message("transform-write", detail="unbatched"), trace.frames)
            else:
                continue
            error.ranks.update(map(int, filter(str.isdecimal, [trace.process])))
            self.errors.append(error)
        # One that came after its error, as in Colab or in a post, goes to the last error that has none.
        waiting = [error for error in self.errors if not error.forward and not error.message.refusal]
        waiting.sort(key=lambda error: bool(error.frames))
        if self._warned and waiting:
            waiting[-1].forward = self._warned[-1]

    def _warning_for(self, line: Line) -> Trace | None:
        own = [trace for trace in self._warned if trace.process == line.process] or self._warned
        return own[-1] if own else None

    def _take(self, warning: Trace | None) -> Trace | None:
        self._warned = [trace for trace in self._warned if trace is not warning][-1024:]
        return warning


def errors_in(passage: Sequence[str]) -> list[LoggedError]:
    """The errors in cleaned lines. All is found in the text without its white space, and then read in order."""
    lines = attributed(list(passage))
    squeezed = ["".join(line.text.split()).replace("\u2502", "") for line in lines]
    text, ends = "".join(squeezed), list(accumulate(map(len, squeezed)))
    events: list[tuple[float, Found | Failure | Frame | re.Match[str] | None]] = [*failures(text)]
    events += [(found.offset, found) for found in messages(text)]
    if not events and not any(piece.replace(" ", "") in text for piece in ("Error detected in", *FRAME_NEEDLES)):
        return []
    events += [(marker.start(), marker) for marker in _MARKERS.finditer(text)]
    events += [(ends[index] - 0.5, frame) for index, frame in frames(lines)]  # after all else on its line
    exceptions = (index for index, line in enumerate(lines) if _EXCEPTION.match(line.text))
    events += [(ends[index] - len(squeezed[index]), None) for index in exceptions]
    reader = _Reader()
    for offset, event in sorted(events, key=lambda event: event[0]):
        line = lines[bisect_right(ends, offset)]
        if isinstance(event, Frame):
            reader.frame(event, line)
        elif isinstance(event, Found | Failure):
            reader.message(event, line)
        elif event:
            reader.marker(event, line)
        else:
            reader.exception(line)
    reader.finish()
    return reader.errors


def merged(errors: Iterable[LoggedError]) -> list[LoggedError]:
    """One for each fault. Repeats differ in shapes and versions; a quotation has no traceback and may be cut."""
    faults: dict[Hashable, LoggedError] = {}
    for error in errors:
        message = error.message
        places = [
            site and site.place for site in map(site_of, (error.frames, error.forward.frames if error.forward else []))
        ]
        what = (message.refusal, canonical(message.node or ""), message.dtype, _kind(error))
        first = faults.setdefault((*what, *places), error)
        if first is not error:
            first.count += error.count if error.frames or error.ranks or not (first.frames or error.cut_short) else 0
            first.ranks |= error.ranks
            first.cut_short &= error.cut_short
            first.message = first.message.completed(message)
    kept: list[LoggedError] = []
    for error in sorted(faults.values(), key=_evidence, reverse=True):
        fuller = next((known for known in kept[:_MOST_COMPARED] if _quotes(error, known)), None)
        if fuller:
            fuller.message = fuller.message.completed(error.message)
            fuller.ranks |= error.ranks
            fuller.count += error.count if error.frames or error.ranks else 0
        else:
            kept.append(error)
    order = {id(error): index for index, error in enumerate(faults.values())}
    return sorted(kept, key=lambda error: order[id(error)])


def _kind(error: LoggedError) -> Hashable:
    return error.failure and (error.failure.kind, error.failure.node)


def _evidence(error: LoggedError) -> tuple[bool, bool, bool, int]:
    return (
        bool(error.forward),
        bool(error.frames),
        not error.cut_short,
        sum(v is not None for v in vars(error.message).values()),
    )


def _quotes(error: LoggedError, fuller: LoggedError) -> bool:
    """Whether the error says nothing that the fuller one does not."""
    places = (site_of(error.frames), site_of(fuller.frames))
    same_place = not (places[0] and places[1]) or places[0].place == places[1].place
    same_error = _kind(error) == _kind(fuller) and error.message.agrees_with(fuller.message)
    return not error.forward and same_place and same_error
