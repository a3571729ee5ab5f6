"""The op that first made a NaN or an Inf, found from what the probes saw of the graph."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf

from gradsan.detectors.nonfinite.events import HALF, Incident, Op, Reading, Singularity, Values

# Ops that can drop a bad value, or its gradient. A value behind one that was not probed may be harmless.
_SELECTORS = frozenset(
    {"where", "masked_fill", "masked_select", "nan_to_num", "nansum", "nll_loss", "nll_loss2d", "copy_slices"}
    | {"index", "index_put", "index_select", "gather", "select", "slice", "topk", "triu", "tril", "diagonal"}
    | {"relu", "threshold", "hardtanh", "clamp", "clamp_min", "clamp_max"}
    | {"max", "min", "maximum", "minimum", "amax", "amin"}
)
_MASKERS = frozenset({"masked_fill", "where", "index_put", "index_fill", "copy_slices"})
_TAKE_MINUS_INF = _SELECTORS | {"softmax", "log_softmax", "safe_softmax", "logsumexp", "logaddexp", "ctc_loss"}
_JOINERS = frozenset({"add", "sub", "rsub", "cat", "stack", "where", "copy_slices", "index_put", "lerp"})
_PRODUCTS = frozenset({"addmm", "mm", "bmm", "baddbmm", "mv", "dot", "convolution", "mul", "div"})
_GROWERS = _PRODUCTS | {"to_copy", "sum", "add", "sub", "cumsum"}
# Which input a saved tensor is, by the node's name for it. The last input is -1.
_INPUTS = {
    **dict.fromkeys(("self", "input", "query", "log_probs", "A", "x1"), 0),
    **dict.fromkeys(("other", "target", "weight", "key", "x2", "mat1", "batch1", "tensor1", "vec", "tensor"), 1),
    **dict.fromkeys(("value", "batch2", "tensor2"), 2),
    **dict.fromkeys(("mat2", "exponent"), -1),
    "pos_weight": 3,
}
_NEGATIVE_TARGET = Singularity("`kl_div` gives NaN for a finite target, as it does for a negative one", in_forward=True)


class Kind(Enum):
    SINGULAR = auto()  # the op's `singularity` says how
    OVERFLOW = auto()
    RESULT = auto()  # its result is bad, and its operands are not known to be
    CONSUMED = auto()  # it was given the infinities of a mask
    DATA = auto()  # it was given a bad tensor from outside the graph
    WEIGHT = auto()
    GRADIENT = auto()  # the gradient that it sent on was the first bad one that a probe saw
    UNKNOWN = auto()


@dataclass
class Origin:
    kind: Kind
    op: Op | None = None
    in_forward: bool = True
    sure: bool = True
    values: Values | None = None  # of the operand or result that is bad
    weight: Op | None = None
    mask: Op | None = None  # the op that put the infinities in
    spoiler: Op | None = None  # the op whose backward met a bad value of the forward pass, which the loss did not
    may_be_masked: bool = False  # its bad gradient was not followed all the way to a leaf
    may_be_given: bool = False  # only its result was seen, so an operand may have been bad already
    suspects: list[Op] = field(default_factory=list)  # where `op` is not known, likeliest first

    @property
    def is_overflow(self) -> bool:
        singularity = self.op.reading.singularity if self.op and self.kind is Kind.SINGULAR else None
        return singularity.overflow if singularity else self.kind in (Kind.OVERFLOW, Kind.GRADIENT)


def origin_of(incident: Incident) -> Origin:
    return _Forward(incident).origin(incident.roots) if incident.loss else _backward_origin(incident)


def _backward_origin(incident: Incident) -> Origin:
    """The last op in forward order whose bad gradient reached a leaf, and whose operands explain it."""
    distance = _distances_to_spoiled_leaves(incident.ops)
    hits = [op for op in incident.ops if not all(op.reading.gradients) and distance[op] < inf]
    held = [op for op in incident.ops if op.reading.saved and not op.reading.gradients and distance[op] < inf]
    singular = [op for op in hits + held if _can_spoil_a_gradient(op)]
    explained = [op for op in singular if not (distance[op] and op.reading.was_harmless)]
    hits = [op for op in hits if not (distance[op] and (op.reading.was_harmless or _is_a_root_of_relu(op)))]
    if not explained:
        origin = _unexplained(incident, hits, distance)
        origin.suspects += singular
        return origin
    op = min(explained, key=lambda op: (distance[op], -op.number))
    singularity = op.reading.singularity
    if singularity and not singularity.in_forward and not (_bad_operands(op) or _bad_result(op)):
        origin = Origin(Kind.SINGULAR, op, in_forward=False)
    else:
        origin = _Forward(incident).origin([op])
        origin.spoiler = op
    origin.may_be_masked = distance[op] > 0
    return origin


def _can_spoil_a_gradient(op: Op) -> bool:
    singularity = op.reading.singularity
    if op.name in _SELECTORS:
        return False
    if _bad_operands(op) or _bad_result(op):
        return True
    return singularity is not None and (singularity.in_forward or not _is_a_root_of_relu(op))


def _is_a_root_of_relu(op: Op) -> bool:
    """`relu` drops the gradient wherever it gave 0."""
    return op.name in ("sqrt", "pow") and any(source.name == "relu" for _, source in op.edges())


def _distances_to_spoiled_leaves(ops: list[Op]) -> dict[Op, float]:
    """For each op, the fewest unprobed selectors that its gradient passed to spoil a leaf; infinite if it cannot."""
    if not any(op.leaf and op.leaf.spoiled for op in ops):
        return dict.fromkeys(ops, 0)  # the gradients were returned or moved, or the leaves lie beyond the walk
    distance: dict[Op, float] = {}
    for op in reversed(ops):
        finite = op.reading.gradients
        onward = (distance.get(below, inf) for at, below in op.edges() if not (at < len(finite) and finite[at]))
        passed = min(onward, default=inf) + (op.name in _SELECTORS and not finite)
        distance[op] = 0 if op.leaf and op.leaf.spoiled else passed
    return distance


def _unexplained(incident: Incident, hits: list[Op], distance: dict[Op, float]) -> Origin:
    """No probed op was singular, so it was an overflow, or an op that has no probe."""
    first = max(hits, key=lambda op: op.number, default=None)
    unprobed = [op for op in incident.ops if distance[op] < inf and not op.reading.gradients]
    suspects = [op for op in unprobed if (first is None or op.number > first.number)]
    suspects = [op for op in suspects if op.is_function or (op.name in _PRODUCTS and None in op.inputs)]
    suspects.sort(key=lambda op: (not op.is_function, distance[op], -op.number))
    if first and not first.reading.saved:  # its operands were not looked at, as that would wait for the device
        return Origin(Kind.GRADIENT, first, in_forward=False, sure=False, suspects=suspects)
    if any(op.dtype in HALF and distance[op] < inf for op in incident.ops):
        overflowed = first if first and first.dtype in HALF else None
        return Origin(Kind.OVERFLOW, overflowed, in_forward=False, sure=False, suspects=suspects)
    if first and (first.is_function or not suspects):
        return Origin(Kind.GRADIENT, first, in_forward=False, sure=False)
    return Origin(Kind.UNKNOWN, in_forward=False, sure=False, suspects=[*suspects, *filter(None, [first])])


def first_selector_after(start: Op, ops: list[Op]) -> Op | None:
    """The op that can have kept a bad result of `start` from the loss."""
    after = {start}
    for op in reversed(ops):
        if any(below in after for _, below in op.edges()):
            if op.name in _SELECTORS:
                return op
            after.add(op)
    return None


def _determinant_in(op: Op) -> Op | None:
    """`logdet` is a `slogdet`, and a `where` that puts NaN for a negative sign."""
    return next((source for _, source in op.edges() if (op.name, source.name) == ("where", "slogdet")), None)


def _kl_div_in(op: Op) -> Op | None:
    """`kl_div` is `xlogy(target, target) - target * input`, whose first term is outside the graph."""
    product = op.inputs[1] if op.name == "sub" and op.inputs[0] is None else None
    if product and product.name == "mul" and any(frame.function == "kl_div" for frame in product.locate().frames[-1:]):
        return replace(product, name="kl_div", reading=Reading(singularity=_NEGATIVE_TARGET))
    return None


def _input_at(op: Op, name: str) -> int | None:
    """The index among `op.inputs` of a saved operand. None for one that can have no gradient."""
    at = _INPUTS[name]
    return len(op.inputs) - 1 if at < 0 else at if at < len(op.inputs) else None


def _bad_operands(op: Op) -> dict[str, Values]:
    operands = {name: values for name, values in op.reading.saved.items() if name in _INPUTS or op.is_function}
    tolerant = op.name in _TAKE_MINUS_INF and not op.name.startswith("nll_loss")
    return {
        name: values for name, values in operands.items() if values.bad and not (tolerant and values.is_like_a_mask)
    }


def _result(op: Op) -> Values | None:
    return op.reading.saved.get("result") or op.reading.saved.get("output")


def _bad_result(op: Op) -> Values | None:
    values = _result(op)
    return values if values and values.bad and not (op.name in _TAKE_MINUS_INF and values.is_like_a_mask) else None


class _Forward:
    """Follows a bad value of the forward pass back through the results that are not known to be finite."""

    def __init__(self, incident: Incident) -> None:
        self._ops = incident.ops
        self._known: dict[Op, list[Values]] = defaultdict(list)  # of each op's results, from those who saved them
        for op in self._ops:
            for name, values in op.reading.saved.items():
                if name in _INPUTS and (at := _input_at(op, name)) is not None and (source := op.inputs[at]):
                    self._known[source].append(values)
            if result := _result(op):
                self._known[op].append(result)

    def origin(self, starts: list[Op]) -> Origin:
        distance = self._reach(starts)
        follows_evidence: set[Op] = set()
        firsts = []
        for op in reversed(distance):
            singularity = op.reading.singularity
            is_made_here = singularity and singularity.in_forward and not singularity.by_result
            follows = any(source in follows_evidence for source in self._sources(op))
            if follows or self._shows_a_bad_value(op):
                follows_evidence.add(op)
                if not follows or (is_made_here and not _bad_operands(op) and self._saved_all(op)):
                    firsts.append(op)
        if not firsts:
            return self._made_unseen(starts[0], starts, None) if starts else Origin(Kind.UNKNOWN, sure=False)
        first = min(firsts, key=lambda op: (distance[op] + op.name.startswith("nll_loss"), op.number))
        origin = self._explain(first, distance)
        singularity = first.reading.singularity
        is_made_here = origin.kind is Kind.SINGULAR and singularity and not singularity.by_result
        if not is_made_here and any(op.is_last_walked for op in self._reach([first])):
            return Origin(Kind.UNKNOWN, sure=False)
        return origin

    def _reach(self, starts: list[Op]) -> dict[Op, float]:
        """The ops that may have passed a bad value to `starts`, latest first, with the fewest selectors in between."""
        distance: dict[Op, float] = dict.fromkeys(starts, 0)
        for op in self._ops:
            for source in self._sources(op) if op in distance else ():
                distance[source] = min(distance.get(source, inf), distance[op] + (op.name in _SELECTORS))
        return {op: distance[op] for op in self._ops if op in distance}

    def _sources(self, op: Op) -> list[Op]:
        return [source for _, source in op.edges() if not self._is_finite(source)]

    def _is_finite(self, op: Op) -> bool:
        if op.leaf:
            return not op.leaf.values
        return bool(self._known[op]) and not any(values.bad for values in self._known[op])

    @staticmethod
    def _saved_all(op: Op) -> bool:
        return {at for at, _ in op.edges()} <= {_input_at(op, name) for name in op.reading.saved if name in _INPUTS}

    @staticmethod
    def _shows_a_bad_value(op: Op) -> bool:
        if op.leaf:
            return bool(op.leaf.values and not (op.leaf.values.is_like_a_mask and op.dtype not in HALF))
        singularity = op.reading.singularity
        return bool((singularity and singularity.in_forward) or _bad_operands(op) or _bad_result(op))

    def _explain(self, op: Op, reached: dict[Op, float]) -> Origin:
        """Why the earliest op with a bad value has it."""
        if op.leaf:
            users = [user for user in reversed(reached) if op in user.inputs]
            while users and not users[0].reading.saved:  # past its transposes and casts
                later = [user for user in reversed(reached) if users[0] in user.inputs]
                if not later:
                    break
                users = later
            return Origin(Kind.WEIGHT, next(iter(users), None), values=op.leaf.values, weight=op)
        for name, values in _bad_operands(op).items():
            if op.is_function:
                return Origin(Kind.RESULT, op, sure=False, values=values)
            source = None if (at := _input_at(op, name)) is None else op.inputs[at]
            return self._made_unseen(op, [source], values) if source else Origin(Kind.DATA, op, values=values)
        if op.reading.singularity and op.reading.singularity.in_forward:
            mask = self._mask_among(self._reach([op])) if "softmax" in op.name else None
            may_be_given = op.reading.singularity.by_result and bool(self._sources(op))
            return Origin(Kind.SINGULAR, op, mask=mask, may_be_given=may_be_given)
        return Origin(Kind.RESULT, op, sure=not self._sources(op), values=_bad_result(op))

    def _made_unseen(self, user: Op, sources: list[Op], values: Values | None) -> Origin:
        """`user` got a bad value from ops of which nothing was seen. A NaN needs a bad operand, and an Inf does not."""
        chain = list(self._reach(sources))
        joiner = next((op for op in chain if op.name in _JOINERS and None in op.inputs), None)
        growers = [op for op in chain if op.name in _GROWERS and op.dtype in HALF]
        grower = min(growers, key=lambda op: (op.name not in _PRODUCTS, -op.number), default=None)
        divider = next((op for op in chain if op.name == "div" and not op.reading.saved), None)  # by a Python number
        mask = self._mask_among(chain)
        if values and values.is_like_a_mask and (mask or any(op.leaf or "softmax" in op.name for op in chain)):
            return Origin(Kind.CONSUMED, user, values=values, mask=mask)
        if grower and not (joiner and values and values.nan):
            return Origin(Kind.OVERFLOW, grower, sure=False, values=values)
        if joiner and (determinant := _determinant_in(joiner)):
            return Origin(Kind.RESULT, determinant, sure=False, values=values)
        if joiner and not any(map(self._known.get, chain)) and (divergence := _kl_div_in(joiner)):
            return Origin(Kind.SINGULAR, divergence)
        if joiner:
            return Origin(Kind.DATA, user if values else joiner, sure=False, values=values)
        if maker := divider or next((op for op in chain if op.is_function), None):
            return Origin(Kind.RESULT, maker, sure=False, values=values)
        return Origin(Kind.CONSUMED, user, sure=False, values=values) if values else Origin(Kind.UNKNOWN, sure=False)

    @staticmethod
    def _mask_among(ops: Iterable[Op]) -> Op | None:
        masks = [op for op in ops if op.name in _MASKERS or (op.name == "add" and None in op.inputs)]
        return min(masks, key=lambda op: op.name == "add", default=None)
