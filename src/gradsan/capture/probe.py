"""Whether a gradient really depends on a changed save, found by running its node again on both values.

A node unpacks all that it saved, also what it needs only for a shape, or for a gradient that nobody asked for.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradsan.capture.graph import Node
from gradsan.capture.internals import C
from gradsan.capture.ledgers import Save
from gradsan.capture.quiet import quiet
from gradsan.capture.snapshots import same


@dataclass
class Answers:
    """What unpacking returns while a node is being probed."""

    save: Save
    value: Tensor | None
    asked: list[Save] = field(default_factory=list)


class _State(threading.local):
    answers: Answers | None = None


state = _State()


def answer(save: Save, otherwise: Callable[[Save], Tensor]) -> Tensor:
    assert state.answers is not None
    state.answers.asked.append(save)
    return state.answers.value if save is state.answers.save and state.answers.value is not None else otherwise(save)


def can_run(node: Node) -> bool:
    """Python's backward functions may have side effects, and are left to `function_reads`."""
    return node is not None and not isinstance(node, BackwardCFunction) and "CppNode" not in node.name()


def after(node: Node, save: Save, live: Tensor, other: Tensor, if_read: Callable[[], None]) -> None:
    """The node is running and holds its lock, so the probe waits for it in a hook."""

    def hook(*_: object) -> None:
        handle.remove()
        with quiet():
            if _depends_on(node, save, live, other):
                if_read()

    handle = node.register_hook(hook)


def field_of(save: Save) -> str:
    """The running node's name for a save, such as `result` or `weight`."""
    node = C._current_autograd_node()
    for attribute in dir(node):
        if attribute.startswith("_raw_saved_") and attribute != "_raw_saved_tensors":
            with _answering(save, None) as answers:
                try:
                    getattr(node, attribute.removeprefix("_raw"))
                except (RuntimeError, AttributeError):
                    continue
            if save in answers.asked:
                return attribute.removeprefix("_raw_saved_")
    return ""


@contextmanager
def _answering(save: Save, value: Tensor | None) -> Iterator[Answers]:
    state.answers = Answers(save, value)
    try:
        yield state.answers
    finally:
        state.answers = None


def _depends_on(node: Node, save: Save, live: Tensor, other: Tensor) -> bool:
    def gradients(value: Tensor) -> list[Tensor]:
        with _answering(save, value) as answers:
            results = node(*map(_some_gradient, node._input_metadata))
        if save not in answers.asked:
            raise LookupError  # it was unpacked on another's behalf, as a checkpoint's input is
        results = results if isinstance(results, tuple) else (results,)
        return [result.to_dense() for result in results if result is not None]

    try:
        right, wrong = gradients(other), gradients(live)
        if all(map(same, right, wrong)):
            return False
        repeatable = all(map(same, right, gradients(other)))
        return repeatable or not all(map(_within_rounding, right, wrong))
    except Exception:  # a node that can't run twice, or not on these values
        return True


def _some_gradient(metadata: Any) -> Tensor | None:
    try:
        shape, dtype, device = metadata.shape, metadata.dtype, getattr(metadata, "device", None)
    except RuntimeError:  # an output that is not differentiable
        return None
    pattern = torch.arange(1, 1 + torch.Size(shape).numel(), device=device).sin().view(shape)  # draws no random number
    return (pattern * (1 + 0.5j) if dtype.is_complex else pattern).to(dtype)


def _within_rounding(right: Tensor, wrong: Tensor) -> bool:
    return bool((right - wrong).abs().max() <= 8 * torch.finfo(right.dtype).eps * right.abs().max())
