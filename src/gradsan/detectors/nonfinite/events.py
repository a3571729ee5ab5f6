"""What was seen of one backward that met a NaN or an Inf. It holds no tensor and no node."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gradsan.model.events import Frames
from gradsan.source.op_lines import Located

HALF = ("float16",)


@dataclass(frozen=True)
class Values:
    """How many of a tensor's elements are not finite."""

    total: int
    nan: int = 0
    plus_inf: int = 0
    minus_inf: int = 0

    @property
    def bad(self) -> int:
        return self.nan + self.plus_inf + self.minus_inf

    @property
    def is_like_a_mask(self) -> bool:
        return 0 < self.minus_inf == self.bad

    @property
    def word(self) -> str:
        return "NaN" if self.nan else "-Inf" if self.is_like_a_mask else "Inf"

    @property
    def share(self) -> str:
        """As in ` in 3 of 64 elements`. Empty for a single number."""
        return share(self.nan or self.bad, self.total)


def share(count: int, total: int) -> str:
    return f" in {count:,} of {total:,} elements" if total > 1 else ""


@dataclass(frozen=True)
class Singularity:
    """An op met operands at which it, or only its slope, is not finite."""

    sentence: str  # as in "`sqrt` of 0 in 3 of 64 elements has an infinite slope"
    in_forward: bool
    overflow: bool = False  # the operands were merely large
    by_result: bool = False  # only the result was seen, so an operand may have been bad already


@dataclass
class Reading:
    """What a probe saw at one node."""

    gradients: tuple[bool, ...] = ()  # for each input, whether the gradient that it was sent is finite
    saved: dict[str, Values] = field(default_factory=dict)  # by the node's name for each, as `self` or `result`
    singularity: Singularity | None = None
    was_harmless: bool = False  # its line has sent a bad gradient before, which reached no leaf


@dataclass(eq=False)
class Op:
    """A node of the graph."""

    name: str
    locate: Callable[[], Located]
    number: int = 0  # larger for a later op
    dtype: str = ""  # of its result
    reading: Reading = field(default_factory=Reading)
    inputs: list["Op | None"] = field(default_factory=list)  # None for one that needs no gradient
    leaf: "Leaf | None" = None
    is_function: bool = False  # a custom Function, whose saves may be anything
    is_derived: bool = False  # an earlier backward made it, with `create_graph`
    is_last_walked: bool = False  # the graph is too large, and goes on below it

    def edges(self) -> Iterator[tuple[int, "Op"]]:
        return ((at, op) for at, op in enumerate(self.inputs) if op)


@dataclass(frozen=True)
class Leaf:
    """A weight, or another tensor that gradients are computed for."""

    key: int
    values: Values | None  # None where they are finite, or cannot be read
    spoiled: Values | None  # the same for its gradient
    is_new: bool  # no earlier backward is known to have reached it


@dataclass
class Incident:
    """One backward whose loss or gradients were not finite, or a result on which the program stopped."""

    roots: list[Op]
    ops: list[Op]  # each before its inputs
    called_at: Frames
    step: int  # 0 where an error came before any backward could
    loss: Values | None  # None where it is finite
    earlier_losses: tuple[float, ...]  # the first from this line, then the latest ones
    earliest_bad_save: Frames = ()  # where a graph was too large to be looked at whole
    is_distributed: bool = False
    updates: int = 0  # by optimizers, before it
    previous: "Incident | None" = None  # of the backward just before, if that had one

    @property
    def leaves(self) -> list[Leaf]:
        return [op.leaf for op in reversed(self.ops) if op.leaf]
