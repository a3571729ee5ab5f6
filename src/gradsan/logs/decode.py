"""What an error's message implies, with no source: what was saved, what the named node is, and the likely causes."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose.wording import called_op
from gradsan.logs.errors import LoggedError
from gradsan.source import ops
from gradsan.source.messages import Message
from gradsan.static.graph import PredictedWrite

_OPERATORS = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/=", "pow": "**="}
_INDEX_WRITES = {
    "copyslices": "an assignment by index, or a write to a view",
    "indexput": "an assignment by mask or index",
}
_VIEW_NODES = {"asstrided", "slice", "select", "reshapealias", "alias"}
_VIEW_NODES |= {ops.canonical(node) for op in map(ops.find, ops.VIEWS) if op for node in op.nodes}
_MATRIX_PRODUCTS = ("", "addmm", "mm", "linear", "matmul")


class Cause(NamedTuple):
    code: Code
    text: str


@dataclass(frozen=True)
class MessageMeaning:
    subject: str  # the tensor, for a headline
    of_node: str  # what the node that the message names means, or its absence
    causes: list[Cause]  # likeliest first
    saved_as: Literal["", "input", "output"] = "input"
    confidence: Literal["medium", "low"] = "medium"


_STEP = Cause(
    Code.STEP_BEFORE_BACKWARD,
    "`optimizer.step()` ran between this forward and its backward, as happens with two losses or two networks",
)
_STALE = Cause(
    Code.STALE_GRAPH,
    "a state or a loss is carried into the next step without `detach()`, so backward meets weights updated since",
)
_BY_HAND = Cause(Code.PARAMETER_UPDATE, "a weight is clipped, averaged or reloaded between forward and backward")
_BUFFER = Cause(Code.BUFFER_UPDATE, "a buffer, a queue or a reused input is refilled after the forward that read it")
_DDP = Cause(
    Code.DDP_BUFFER_BROADCAST,
    "the model is called twice before backward, and DistributedDataParallel rewrites its buffers at each call",
)
_AUGMENTED = Cause(Code.OVERWRITTEN_OUTPUT, "`+=` or an underscore method is applied to that result")
_FLAG = Cause(Code.INPLACE_FLAG, "a following layer has `inplace=True`, such as a Dropout")
_INDEXED = Cause(Code.INDEXED_WRITE, "it is assigned to by index, as in `x[i] = ...` or `x[mask] = ...`")
_THROUGH_VIEW = Cause(Code.WRITE_THROUGH_VIEW, "its base, or another view of that, gets `+=` or an underscore method")
DETACHED = Cause(
    Code.WRITE_THROUGH_DETACH,
    "it is written through `detach()` or under `no_grad`, often by code that logs, draws or rescales it",
)


def read(error: LoggedError, weights_in_question: bool = True) -> MessageMeaning:
    """What the message implies. Without `weights_in_question`, the source has shown that no weight was written."""
    message = error.message
    saver = error.forward.node if error.forward else ""
    if message.node is None:
        return _without_details(saver)
    if not message.node:
        return _without_history(error, saver, weights_in_question)
    node, name = ops.canonical(message.node), called_as(message.node)
    makers = _makers(node)
    subject = f"the input of {called_as(saver)}" if saver else "a saved tensor"
    if node in _INDEX_WRITES:
        causes = [_INDEXED, _THROUGH_VIEW]
        return MessageMeaning(subject, f"{message.node} is its last writer: {_INDEX_WRITES[node]}", causes)
    wrote = ops.is_in_place_node(message.node)
    role = f"{name} is its last writer" + ("" if wrote else ", or else made it")
    if node in _VIEW_NODES and not wrote:
        return _of_view(error, subject, node, ops.canonical(saver), weights_in_question)
    takes_flag = any("inplace" in op.params for op in makers)
    if saves_result(node) and ops.canonical(saver) in ((node,) if wrote else ("", node)):
        return _of_result(error, name, may_be_writer=takes_flag and not saver)
    if takes_flag:
        cause = Cause(Code.INPLACE_FLAG, f"{name} has `inplace=True`, and another op had saved its input")
        return MessageMeaning(subject, role, [cause, DETACHED])
    if node == "copy" or any(op.name.endswith("_") for op in makers):
        forms = f"`{_OPERATORS[node]}` or `{name}_()`" if node in _OPERATORS else f"`{name}_()`"
        causes = [Cause(Code.OVERWRITTEN_INPUT, f"{forms} is applied to a tensor that an earlier op has saved")]
        if node == "mul":
            causes.append(Cause(Code.INPLACE_FLAG, "a Dropout has `inplace=True`, which multiplies in place"))
        return MessageMeaning(subject, role, [*causes, DETACHED])
    if saver and ops.canonical(saver) == node and not makers:
        return _of_result(error, name, may_be_writer=False)
    if not makers:
        meaning = f"{name} made it; it may be a custom Function that saves its result, or autograd missed the write"
        return MessageMeaning(subject, meaning, [_AUGMENTED, DETACHED, _INDEXED], "", "low")
    meaning = f"{name} made it and is still its grad_fn, so autograd did not record the write"
    return MessageMeaning(
        subject, meaning, [DETACHED, Cause(Code.ARGUMENT_WRITE, "a function under `no_grad` writes its argument")]
    )


def cause_of(write: PredictedWrite) -> Cause | None:
    """What the fault would be if this write were the one, where the write alone tells."""
    steps = {step.op for step in write.tensor.aliases}
    if write.optimizer:
        return _STEP
    if write.tensor.memory.kind != "tensor":
        return _BY_HAND if write.tensor.memory.kind == "parameter" else _BUFFER
    if "detach" in steps:
        return DETACHED
    if write.op in ("setitem", "index_put_"):
        return _INDEXED
    return _THROUGH_VIEW if steps & ops.VIEWS else None


def is_view(node: str) -> bool:
    return node in _VIEW_NODES


def may_be_weight(message: Message) -> bool:
    """A weight has no grad_fn, unless it is seen through the view that a Linear layer saves."""
    node = ops.canonical(message.node or "")
    is_transposed = node in ("asstrided", "t") and len(message.shape or (0, 0)) == 2
    return (not node or is_transposed) and not message.sparse


def saves_result(node: str) -> bool:
    return any("result" in op.saves for op in _makers(node))


def may_save_result(node: str) -> bool:
    """Also true of a node that is not known, and so may be a custom Function's."""
    return saves_result(node) or not (_makers(node) or is_view(node) or node in (*_INDEX_WRITES, "copy", ""))


def called_as(node: str) -> str:
    """What the program called: `max_pool2d` for one of PyTorch's nodes, and the class's own name for a Function's."""
    is_own = re.search(r"Backward\d|::", node) or _makers(ops.canonical(node))
    return called_op(re.sub(r"(?<=[a-z])\d$", "", node)) if is_own else node.removesuffix("Backward")


def _makers(node: str) -> list[ops.Op]:
    """The ops that leave this node. One such as `adjoint` leaves another's, so a node of its name is not its own."""
    return [op for op in ops.making(node) if node in map(ops.canonical, op.nodes)]


def _without_details(saver: str) -> MessageMeaning:
    meaning = "this PyTorch, or the paste, does not say which tensor it was"
    if saves_result(ops.canonical(saver)):
        return MessageMeaning(
            f"the result of {called_as(saver)}", meaning, [_AUGMENTED, _FLAG, _INDEXED], "output", "low"
        )
    causes = [_INDEXED, Cause(Code.OVERWRITTEN_INPUT, "it gets `+=` or an underscore method"), _FLAG, _STEP]
    return MessageMeaning("a saved tensor", meaning, causes, "", "low")


def _of_result(error: LoggedError, name: str, may_be_writer: bool) -> MessageMeaning:
    causes = [_AUGMENTED, _FLAG, _INDEXED] if error.message.writes <= 1 else [_INDEXED, _AUGMENTED, DETACHED]
    if may_be_writer:
        causes[1:2] = [Cause(Code.INPLACE_FLAG, f"{name} itself, or a layer after it, has `inplace=True`")]
    meaning = f"{name} made it, and keeps its result for its own gradient; the write comes later"
    return MessageMeaning(f"the result of {name}", meaning, causes, "output")


def _of_view(error: LoggedError, subject: str, node: str, saver: str, weights_in_question: bool) -> MessageMeaning:
    message = error.message
    saved = message.versions[0] if message.versions else 1
    is_matrix = may_be_weight(message) and saver in _MATRIX_PRODUCTS
    # Initialisation leaves a weight at version 1 or more, and a step adds one, or two with weight decay.
    if weights_in_question and is_matrix and saved and (message.writes <= 2 or node == "t"):
        meaning = f"{message.node} on a matrix is how a Linear layer's transposed weight appears"
        return MessageMeaning("the weight of a Linear layer", meaning, [*_weight_causes(error), _INDEXED])
    meaning = f"{message.node} means a view, which shares its version with its base and all other views of that"
    if message.writes > 1 or saved > 1:
        loop = "a loop assigns by index (`x[i] = ...`) into the tensor that this is a view or a slice of"
        return MessageMeaning(subject, meaning, [Cause(Code.INDEXED_WRITE, loop), _THROUGH_VIEW, *[_STEP] * is_matrix])
    return MessageMeaning(subject, meaning, [_INDEXED, _THROUGH_VIEW, *[_STEP] * is_matrix])


def _is_unlike_a_weight(message: Message) -> bool:
    return bool(message.versions and (not message.versions[0] or message.writes > 2))


def _weight_causes(error: LoggedError) -> list[Cause]:
    """The first backward of two keeps its graph and passes; one that keeps it and fails meets an older step's."""
    return [_STALE, _STEP, _BY_HAND] if error.keeps_graph else [_STEP, _STALE, _BY_HAND]


def _without_history(error: LoggedError, saver: str, weights_in_question: bool) -> MessageMeaning:
    message = error.message
    of_saver = f" that {called_as(saver)} saved" if saver else ""
    if message.dtype in ("bool", "uint8"):
        cause = Cause(
            Code.INDEXED_WRITE, "one mask is updated in place after `masked_fill`, `where` or indexing read it"
        )
        return MessageMeaning(f"a mask{of_saver}", "it has no grad_fn and is a mask", [cause, _BUFFER])
    if (message.dtype or "").startswith("int"):
        edited = "they are edited (`ids[mask] = ...`, `clamp_`) after an embedding, a loss or indexing read them"
        return MessageMeaning(
            f"an index or label tensor{of_saver}",
            "it has no grad_fn and holds integers",
            [Cause(Code.INDEXED_WRITE, edited), _BUFFER],
        )
    causes = _weight_causes(error) if weights_in_question and may_be_weight(message) else [_BY_HAND]
    causes.insert(0 if len(causes) == 1 or _is_unlike_a_weight(message) else 2, _BUFFER)
    distributed = error.ranks or any(
        re.search(r"distributed|ddp|multiprocessing", frame.file) for frame in error.all_frames
    )
    if len(message.shape or (0,)) == 1 and ("batchnorm" in ops.canonical(saver) or not saver):
        causes.insert(0 if distributed else 1, _DDP)
    return MessageMeaning(
        f"a weight, a buffer or an input{of_saver}", "it has no grad_fn, so no recorded op made or wrote it", causes[:3]
    )
