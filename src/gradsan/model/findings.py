"""Findings and their JSON: all that the parts of gradsan exchange."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

FORMAT_VERSION = 1

Confidence = Literal["observed", "high", "medium", "low"]  # surest first


@dataclass(frozen=True)
class Frame:
    """A span of source. Lines and columns count characters from 1, `end_column` is exclusive, and 0 is unknown."""

    file: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    function: str = ""  # qualified, as in `Refiner.forward`
    text: str = ""  # the line as a log quoted it, for when the file is not at hand


@dataclass(frozen=True)
class Site(Frame):
    """Where something happened: the innermost frame of the user's project, else the innermost outside torch."""

    label: str = ""  # what happened, as the report prints it under the span
    op: str = ""  # `add_` for a write, `relu` for a save
    module: str = ""  # the running nn.Module's path in its model, as in `head.refiner`
    module_type: str = ""
    stack: tuple[Frame, ...] = ()  # this frame, then the library frames below it, innermost last; none of torch
    callers: tuple[Frame, ...] = ()  # the frames above it, innermost first; none of torch

    @property
    def innermost(self) -> Frame:
        """The line that did it, which is in a library when the fault is."""
        return self.stack[-1] if self.stack else self

    @property
    def place(self) -> Hashable:
        """Equal for repeats of one event: the same line of the user's, and the same library line below it."""
        return self.file, self.line, self.innermost.file, self.innermost.line, self.innermost.column

    @classmethod
    def at(cls, frame: Frame, label: str, op: str = "") -> Self:
        """For a span that was read from the source, and so has no callers."""
        return cls(**vars(frame), label=label, op=op, stack=(frame,))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        frames: dict[str, Any] = {key: tuple(Frame(**frame) for frame in data[key]) for key in ("stack", "callers")}
        return cls(**data | frames)


@dataclass(frozen=True)
class TensorInfo:
    """The overwritten tensor."""

    dtype: str = ""
    shape: tuple[int, ...] | None = None
    device: str = ""
    name: str = ""  # its path in the model, for a parameter or a buffer
    kind: Literal["tensor", "parameter", "buffer", "gradient"] = "tensor"


@dataclass(frozen=True)
class Edit:
    """Replaces whole lines, from `line` on. The lines carry no line ends."""

    file: str
    line: int
    old: tuple[str, ...]
    new: tuple[str, ...]


@dataclass(frozen=True)
class Fix:
    title: str  # imperative, as in "write it out of place"
    edits: tuple[Edit, ...] = ()
    unsafe: str = ""  # how and why it changes training; empty when it should not
    verdict: Literal["untested", "verified", "may-change-results", "changes-training", "not-compared"] = "untested"
    evidence: str = ""  # what was compared, or why nothing could be
    choice: int = 0  # its number for `gradsan fix --pick`, where a fault has several tested patches

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        edits = tuple(Edit(e["file"], e["line"], tuple(e["old"]), tuple(e["new"])) for e in data["edits"])
        return replace(cls(**data), edits=edits)


@dataclass
class Finding:
    """One fault, with its repeats over steps, layers and ranks merged."""

    code: str
    message: str  # the headline; names from the program stand in backticks
    writes: list[Site] = field(default_factory=list)  # the first one is the primary location
    saves: list[Site] = field(default_factory=list)
    origins: list[Site] = field(default_factory=list)  # lines that configured a write, or made a refused tensor
    aliases: list[Site] = field(default_factory=list)  # lines that made the written tensor share the saved one's memory
    uses: list[Site] = field(default_factory=list)  # the backward calls that needed the value
    events: list[Site] = field(default_factory=list)  # what happened, in order, where it is not a save and a write
    causes: list[Site] = field(default_factory=list)  # of the other sites, the lines to change, best first
    tensor: TensorInfo | None = None
    notes: dict[str, str] = field(default_factory=dict)  # printed in order, as `= topic: text`
    fixes: list[Fix] = field(default_factory=list)  # best first
    silent: bool = False  # PyTorch would not have raised
    may_have_been_caught: bool = False  # PyTorch raised, and a program that then succeeds has handled that
    intact: bool = False  # the saved values are unchanged, and only the version tripped
    saved_as: Literal["", "input", "output"] = ""  # what the tensor was to the first op that saved it
    backward: int = 0  # the process's first backward call that met it, from 1; for a refused write, the calls before
    count: int = 1  # backward calls that met it, or repeats in a log
    ranks: list[int] = field(default_factory=list)
    confidence: Confidence = "observed"
    # For a fault in a model's state, what held a graph at the backward. Keys are `function:variable` or `.attribute`,
    # and values a layout from the outside in, such as `tensor`, `list tuple tensor` or `other`.
    graph_holders: dict[str, str] | None = None
    observed: dict[str, Any] = field(default_factory=dict)  # plain JSON, from a detector's capture to its rewrites

    @property
    def primary(self) -> Site | None:
        return next(iter([*self.causes, *self.writes, *self.saves, *self.events, *self.uses]), None)

    @property
    def sites(self) -> list[Site]:
        return [site for role in _SITE_LISTS for site in getattr(self, role)]

    @property
    def key(self) -> Hashable:
        """Equal for repeats of one fault: the same first write, configured by the same line."""
        origins = tuple(origin.place for origin in self.origins[:1])
        return (self.primary.place, self.code if self.causes else origins) if self.primary else self.message

    @property
    def keys(self) -> list[Hashable]:
        """Findings that share one of these are one fault, seen from saves that were made at different times."""
        return [
            self.key,
            *((self.code, write.place) for write in self.writes if self.confidence == "observed" and not self.origins),
        ]

    def absorb(self, other: "Finding") -> bool:
        """Take in the sites and ranks of a repeat, but not its count. Returns whether it had a new site."""
        grew = False
        for role in _SITE_LISTS:
            sites: list[Site] = getattr(self, role)
            for site in getattr(other, role):
                if all(site.place != known.place for known in sites):
                    sites.append(site)
                    grew = True
        self.ranks = sorted({*self.ranks, *other.ranks})
        self.intact &= other.intact
        self.silent &= other.silent
        return grew

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {role: [Site.from_json(site) for site in data.get(role, ())] for role in _SITE_LISTS}
        if tensor := data["tensor"]:
            parts["tensor"] = TensorInfo(
                **tensor | {"shape": None if tensor["shape"] is None else tuple(tensor["shape"])}
            )
        parts |= {"fixes": [Fix.from_json(fix) for fix in data["fixes"]]}
        return cls(**data | parts)


_SITE_LISTS = ("writes", "saves", "origins", "aliases", "uses", "events", "causes")


@dataclass
class Report:
    """What a command hands to a renderer."""

    findings: list[Finding] = field(default_factory=list)
    summary: str = ""  # the closing line: what was checked
    warnings: list[str] = field(default_factory=list)  # what was not, so that an unchecked run never looks clean
    incomplete: bool = False  # the work was cut short or failed, or nothing was checked
