"""Predicts the writes that PyTorch refuses on the spot: to leaves, to certain views, and to overlapping memory."""

import ast
import re
from collections.abc import Hashable, Sequence

from gradsan.detectors.inplace.codes import Code
from gradsan.static.graph import CUTS, EXPANSIONS, Alias, Grad, PredictedWrite, Refusal, Tensor, surely_share
from gradsan.static.values import Span

_REFUSED_VIEWS = {
    **dict.fromkeys(("chunk", "split", "split_with_sizes", "unbind"), Code.MULTI_OUTPUT_VIEW_WRITE),
    "hook": Code.HOOK_VIEW_WRITE,
}
_ALLOW_OVERLAP = re.compile(r"fill|zero|index|item|squeeze|transpose|^t_|tri[lu]")
_CHECK_THEIR_SOURCE = frozenset({"setitem", "copy_", "add_", "sub_", "mul_", "div_"})
_TRANSPOSES = frozenset({"t", "T", "mT", "transpose", "permute"})
_WHOLE = Span(None, None, None)


def of_write(write: PredictedWrite, inputs: Sequence[Tensor], grad_enabled: bool) -> list[Refusal]:
    """Each reason for which PyTorch may refuse the write, whose op reads the inputs."""
    return [*_of_overlap(write, inputs), *(_of_autograd(write, inputs) if grad_enabled and not write.out else ())]


def _refusal(code: Code, write: PredictedWrite, step: Alias | None, sure: bool, detail: str = "") -> Refusal:
    steps = write.tensor.aliases
    later = steps[steps.index(step) :] if step in steps else ()
    sure = sure and write.sure and write.tensor.known and all(alias.sure for alias in later)
    return Refusal(code, write, step, sure, detail)


def _of_autograd(write: PredictedWrite, inputs: Sequence[Tensor]) -> list[Refusal]:
    target = write.tensor
    grad = max(tensor.history.grad for tensor in (target, *inputs))
    cut = max((index + 1 for index, step in enumerate(target.aliases) if step.op in CUTS), default=0)
    views = target.aliases[cut:]
    for step in views:
        code = Code.NO_GRAD_VIEW_WRITE if step.under_no_grad else _REFUSED_VIEWS.get(step.op)
        if code and max(grad, step.source.history.grad):
            return [_refusal(code, write, step, grad is Grad.YES)]
    if target.history.grad and target.history.node and target.history.node.leaf:
        code = Code.LEAF_VIEW_WRITE if views or write.op == "setitem" else Code.LEAF_WRITE
        return [_refusal(code, write, None, target.history.grad is Grad.YES)]
    return []


def _of_overlap(write: PredictedWrite, inputs: Sequence[Tensor]) -> list[Refusal]:
    target = write.tensor
    if target.storage:  # its views no longer tell its layout
        return []
    step = next((step for step in target.aliases if step.op.startswith(EXPANSIONS)), None)
    if (step := step or target.memory.expanded) and not _ALLOW_OVERLAP.search(write.op):
        is_written_whole = all(later is step for later in target.aliases[-1:])
        return [_refusal(Code.OVERLAPPING_WRITE, write, step, is_written_whole and _repeats(step), "itself")]
    for source in inputs if write.op in _CHECK_THEIR_SOURCE else ():
        is_view = source.memory is target.memory and source.aliases and not source.storage
        if is_view and _partly_overlaps(write, source):
            return [_refusal(Code.OVERLAPPING_WRITE, write, None, surely_share(source, target), "source")]
    return []


def _repeats(step: Alias) -> bool:
    """Whether an `expand` surely repeats elements. `expand_as`, and sizes that start with 1, often change nothing."""
    sizes = step.at.node.args if isinstance(step.at.node, ast.Call) else []
    return step.op == "expand" and bool(sizes) and getattr(sizes[0], "value", None) != 1


def _partly_overlaps(write: PredictedWrite, source: Tensor) -> bool:
    """Whether the source is the written part transposed, or shifted along its first dimension.

    PyTorch notices this only where both are contiguous, so `x[:, 1:] = x[:, :-1]` passes.
    """
    written, read = _route(write.tensor), _route(source)
    if write.op == "setitem" and write.index != _WHOLE:
        written.append(("select", write.index))
    if not read or not source.aliases[-1].source.dense:
        return False
    if read[-1][0] in _TRANSPOSES:
        return read[:-1] == written
    if read[:-1] != written[:-1] or not written:
        return False
    match sorted((read[-1][1], written[-1][1]), key=lambda index: getattr(index, "stop", None) is None):
        case [Span(None | 0, int(stop), None), Span(int(start), None, None)]:
            return start == -stop == 1  # a longer shift may clear the part that it reads
    return False


def _route(tensor: Tensor) -> list[tuple[str, Hashable]]:
    """The views that lead to the tensor. Equal routes on one memory give the same elements."""
    return [(step.op, step.key) for step in tensor.aliases if step.key != _WHOLE and step.op not in CUTS]
