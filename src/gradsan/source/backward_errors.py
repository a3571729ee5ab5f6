"""PyTorch's wording for the failures of backward that are no in-place error, in each release since 1.0.

As in `messages`, the text is read with all its white space removed, so that wraps do not matter.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    FREED_GRAPH = auto()  # a second backward through a graph
    NAN = auto()  # raised by anomaly mode
    GRADIENT_SHAPE = auto()
    GRADIENT_TYPE = auto()  # its dtype, device or layout, or it is no tensor
    GRADIENT_COUNT = auto()
    GRADIENT_FOR_NON_TENSOR = auto()  # a Function returned a gradient for an argument that is no tensor
    OPERAND_DTYPES = auto()  # an op got two dtypes; forward calls raise this too
    NO_DERIVATIVE = auto()
    NO_SECOND_DERIVATIVE = auto()
    RECOMPUTATION = auto()  # a checkpoint's second run differs from its first
    READY_TWICE = auto()  # DistributedDataParallel got two gradients for one parameter
    NO_STORAGE = auto()  # a tensor's memory was released, as FSDP does with weights; forward calls raise this too
    OTHER = auto()  # no wording gives this; it is for callers that know an error to come from a node


@dataclass(frozen=True)
class Failure:
    """What an error says. Whatever it leaves out is empty."""

    kind: Kind
    node: str = ""  # as PyTorch names it: `SqrtBackward0`
    subject: str = ""  # the op that has no derivative, or the parameter that was ready twice
    index: int | None = None  # of the gradient among the node's, or of DDP's parameter; from 0
    expected: str = ""  # a shape, a type or a count; for a checkpoint, as in the forward pass
    got: str = ""


_NODE = r"(?P<node>[A-Za-z_][\w:<>]{0,120}?)"
_INVALID = rf"(?:Function{_NODE}returnedan)?invalidgradientatindex(?P<index>\d{{1,6}})"
_SHAPE = r"\[[\d,]{0,120}\]"
_TYPE = (
    r"TensorOptions\(.{0,240}?memory_format=\(?\w+\)?\)|torch\.[\w.]{0,30}?Tensor|[A-Z]{3}\w{1,14}?Type"
    r"|(?:cuda|xpu|mps|xla|npu)(?::\d)?|cpu|meta|Strided|Sparse(?:Cs[rc]|Bs[rc])?"
)
_SCALAR = r"(?:Complex)?(?:Float|Double|Half)|BFloat16|Long|Int|Short|Char|Byte|Bool"
_METADATA = r"\{[^{}]{0,200}\}"

# Each wording with a piece of it that is quick to look for, as it is printed. The first that matches at a place counts.
_WORDINGS: tuple[tuple[Kind, str, str], ...] = (
    (Kind.FREED_GRAPH, "backward through the graph", r"[Tt]ryingtobackwardthroughthegrapha?secondtime"),
    (Kind.NAN, "returned nan values", rf"Function\W?{_NODE}\W?returnednanvalues(?:inits(?P<index>\d{{1,6}})th)?"),
    (
        Kind.GRADIENT_SHAPE,
        "invalid gradient at index",
        rf"{_INVALID}-got(?P<got>{_SHAPE})butexpectedshapecompatiblewith(?P<expected>{_SHAPE})",
    ),
    (
        Kind.GRADIENT_SHAPE,
        "invalid gradient at index",
        rf"{_INVALID}-expectedshape(?P<expected>{_SHAPE})butgot(?P<got>{_SHAPE})",
    ),
    (
        Kind.GRADIENT_TYPE,
        "invalid gradient at index",
        rf"{_INVALID}(?:-expected(?:d?type|device|layout)(?P<expected>{_TYPE})butgot(?P<got>{_TYPE}))?",
    ),
    (Kind.GRADIENT_TYPE, " or None (got ", r"expected(?:Variable|[Tt]ensor)orNone\(got(?P<got>[\w.]{1,60})\)"),
    (
        Kind.GRADIENT_COUNT,
        " number of gradients",
        rf"[Ff]unction{_NODE}returnedan(?:incorrect|invalid)numberofgradients"
        r"[(-]expected(?P<expected>\d{1,6}),(?:but)?got(?P<got>\d{1,6})",
    ),
    (
        Kind.GRADIENT_FOR_NON_TENSOR,
        "returned a gradient different",
        rf"function{_NODE}returnedagradientdifferent(?:thanNone|thatisdefined)atposition(?P<position>\d{{1,6}})",
    ),
    (Kind.OPERAND_DTYPES, "Found dtype ", rf"Founddtype(?P<got>{_SCALAR})butexpected(?P<expected>{_SCALAR})"),
    (
        Kind.NO_SECOND_DERIVATIVE,
        "derivative for ",
        r"derivativefor\W?(?:aten::)?(?P<subject>\w{1,80}?)_backward(?:_\w{1,20}?)?\W?isnotimplemented",
    ),
    (
        Kind.NO_DERIVATIVE,
        "derivative for ",
        r"derivativefor\W?(?:aten::)?(?P<subject>[\w:.]{1,80}?)\W?isnotimplemented",
    ),
    (Kind.NO_DERIVATIVE, "You must implement ", r"Youmustimplement(?:eitherthebackwardorvjp|thebackwardfunction)"),
    (
        Kind.NO_DERIVATIVE,
        "no autograd formula",
        r"Tryingtobackwardthrough(?P<subject>[\w:.]{1,120}?)butnoautogradformula",
    ),
    (Kind.NO_SECOND_DERIVATIVE, "differentiate twice a", r"tryingtodifferentiatetwiceafunctionthatwasmarked"),
    (
        Kind.NO_SECOND_DERIVATIVE,
        "support double backward",
        r"(?P<subject>torch\.compile)withaot_autograddoesnotcurrentlysupportdoublebackward",
    ),
    (
        Kind.RECOMPUTATION,
        "torch.utils.checkpoint: ",
        r"Recomputedvaluesforthefollowingtensorshavedifferentmetadata"
        rf"(?:.{{0,120}}?savedmetadata:(?P<expected>{_METADATA}).{{0,20}}?recomputedmetadata:(?P<got>{_METADATA}))?",
    ),
    (
        Kind.RECOMPUTATION,
        "torch.utils.checkpoint: ",
        r"Adifferentnumberoftensorswassavedduringtheoriginalforwardandrecomputation"
        r"(?:.{0,60}?forward:(?P<expected>\d{1,9}).{0,60}?recomputation:(?P<got>\d{1,9}))?",
    ),
    (Kind.RECOMPUTATION, "torch.utils.checkpoint: ", r"tryingtosavemoretensorsduringrecomputation"),
    (Kind.NO_STORAGE, "for storage of size 0", r"outofboundsforstorageofsize0"),
    (Kind.NO_STORAGE, "is not allocated yet", r"elements,butitsdataisnotallocatedyet"),
    (
        Kind.READY_TWICE,
        "variable ready only once",
        r"Expectedtomarkavariablereadyonlyonce(?:.{0,1200}?Parameteratindex(?P<index>\d{1,9})"
        r"(?:withname(?P<subject>[\w.]{1,200}?))?hasbeenmarkedasreadytwice)?",
    ),
)
NEEDLES = tuple(dict.fromkeys(needle for _, needle, _ in _WORDINGS))


def parse(error: str) -> Failure | None:
    """What the text of one error says, or None if it is none of these."""
    return next((failure for _, failure in failures("".join(error.split()))), None)


def failures(squeezed: str) -> Iterator[tuple[int, Failure]]:
    """Each failure in a text that has no white space, with its offset."""
    matches = [
        (found, kind)
        for kind, needle, pattern in _WORDINGS
        if needle.replace(" ", "") in squeezed
        for found in re.finditer(pattern, squeezed)
    ]
    end = 0
    for found, kind in sorted(matches, key=lambda match: match[0].start()):
        if found.start() >= end:
            end = found.end()
            yield found.start(), _failure(kind, found.groupdict(""))


def _failure(kind: Kind, parts: dict[str, str]) -> Failure:
    index = int(parts["index"]) if parts.get("index") else None
    if "position" in parts:  # which counts from 1
        index = int(parts["position"]) - 1
    expected, got = _differing(parts.get("expected", ""), parts.get("got", ""))
    return Failure(kind, parts.get("node", ""), parts.get("subject", ""), index, expected, got)


def _differing(expected: str, got: str) -> tuple[str, str]:
    """Of two descriptions of a tensor, the fields that differ, spaced as PyTorch printed them."""
    field = r"(?:shape|dtype|device|layout)(?:=|':)(?:torch\.Size\(|torch\.|device\(type=')?(\[[\d,]*\]|[\w:]+)"
    pairs = [
        pair for pair in zip(re.findall(field, expected), re.findall(field, got), strict=False) if len({*pair}) > 1
    ]
    if pairs:
        expected, got = (" ".join(side) for side in zip(*pairs, strict=True))
    return expected.replace(",", ", "), got.replace(",", ", ")
