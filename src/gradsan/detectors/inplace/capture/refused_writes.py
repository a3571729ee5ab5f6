"""Explains the errors by which PyTorch refuses a write, or a view whose base was written."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradsan.detectors.inplace.capture.latest_writes import LatestWrites
from gradsan.detectors.inplace.capture.to_events import names_around, write_event
from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose import refusals
from gradsan.detectors.inplace.events import Refusal, TensorName, WriteEvent
from gradsan.engine.program import hidden_lines, stacks
from gradsan.engine.program.reachable_tensors import members_of
from gradsan.engine.program.tensor_holders import Held, held_by
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.shared import errors
from gradsan.engine.signals.operators import Operator, tensors_in
from gradsan.engine.signals.storage_log import Write
from gradsan.engine.values import memory
from gradsan.engine.values.quiet import quiet
from gradsan.model.events import Channel
from gradsan.model.findings import Frame, TensorInfo
from gradsan.source import aliases, messages, syntax
from gradsan.source.messages import Message
from gradsan.source.owners import Owner, owner

_UNKNOWN_OP = Operator("", Channel.OP)
# Their origin is an assignment that may be far from the write.
_LOOKED_UP = (Code.INFERENCE_WRITE, Code.OVERLAPPING_WRITE, Code.VIEW_BASE_WRITE)
_BROADCAST = re.compile(r"output with shape \[(.*?)\] doesn't match the broadcast shape \[(.*?)\]")


class RefusedWrites:
    """Reports each such error once, from the kernel that it passes or else from its traceback. The error goes on."""

    def __init__(self, session: Session, on: Subscriptions) -> None:
        self._session, self._latest = session, LatestWrites(session, on)
        on.listen(session.writes.failed, self._from_kernel)
        on.listen(session.program_failed, self._from_traceback)
        on.listen(on.share(errors.Errors).printed, self._from_traceback)

    def _from_kernel(
        self, error: RuntimeError, targets: list[Tensor], operator: Operator, frame: FrameType, args: Sequence[Any]
    ) -> None:
        if message := _refusal_in(error, frame):
            with quiet():
                target = next(filter(_overlaps_itself, targets), targets[0])
                write = self._session.writes.describe(target, None, operator, frame)
            write.stack = hidden_lines.extended(write.stack, hidden_lines.in_compiler())
            values = (value for value in tensors_in(args) if all(value is not each for each in targets))
            needs_grad = any(value.requires_grad for value in values)
            self._report(error, message, write, target, frame, value_requires_grad=needs_grad)

    def _from_traceback(self, error: BaseException) -> None:
        """For a transform's refusal, a write in a step that runs unwatched, and the use of a view."""
        raised = errors.raised_by_an_op(error) if type(error) is RuntimeError else None
        if raised and (message := _refusal_in(error, raised[0])):
            frame, stack = raised
            with quiet():
                write = replace(self._session.writes.describe(None, None, _UNKNOWN_OP, frame), stack=stack)
                target = _written_in(frame, stack)
                if message.detail == "itself" and (target is None or not _overlaps_itself(target)):
                    found = [held.tensor for held in _tensors_around(frame, error) if _overlaps_itself(held.tensor)]
                    target = max(found, key=lambda tensor: isinstance(tensor, Parameter), default=None)
            self._report(error, message, write, target, frame)

    def _report(
        self,
        error: BaseException,
        message: Message,
        raised: Write,
        target: Tensor | None,
        frame: FrameType,
        **observed: bool,
    ) -> None:
        session, write = self._session, None if message.at_use else raised
        errors.mark_explained(error)
        with quiet():
            held = list(_tensors_around(frame, error)) if message.refusal in _LOOKED_UP else []
            view = next((each.tensor for each in held if message.at_use and _raises(each.tensor, error)), None)
            if message.at_use:
                target = None if view is None else memory.base_of(view)
                write = None if target is None else self._latest.to(target)
            base = None if target is None else memory.base_of(target)
            holders = [each for wanted in (view, target, base) for each in held if each.tensor is wanted]
            names = names_around(session, frame, [raised])
            refusal = Refusal(
                "",
                write_event(session, names, write) if write else WriteEvent(()),
                TensorInfo() if target is None else names.tensor_info(target),
                stacks.resolve(session.callbacks.last_module_hook),
                stacks.resolve(raised.stack) if message.at_use else (),
                tuple(dict.fromkeys(TensorName(each.name, near) for each in holders for near in each.near)),
                message.detail or "",
            )
        finding = refusals.of_code(Code(message.refusal or ""), refusal)
        finding.observed |= observed
        is_live = raised.op != _UNKNOWN_OP.name
        if (merged := session.watchers.report(finding, error)) and is_live and (watch := session.watchers.current()):
            watch.debug(frame, merged)


def _refusal_in(error: BaseException, frame: FrameType) -> Message | None:
    if errors.is_explained(error):
        return None
    if (shapes := _BROADCAST.match(text := str(error))) and _adds_the_batch(shapes[1], shapes[2], frame):
        return Message(Code.TRANSFORM_WRITE, detail="unbatched")
    message = messages.parse(text)
    return message if message and message.refusal else None


def _adds_the_batch(written: str, wanted: str, frame: FrameType) -> bool:
    """Whether a running `vmap` is why `+=` needs a larger tensor. PyTorch then speaks only of broadcasting."""
    running = (above for above in stacks.live_frames(frame) if above.f_code.co_name == "_flat_vmap")
    return wanted.count(",") + 1 > len(written.split()) and any(
        wanted.partition(",")[0] == str(above.f_locals.get("batch_size")) for above in running
    )


def _tensors_around(frame: FrameType, error: BaseException) -> Iterator[Held]:
    """The tensors that the variables of a stack lead to, from the innermost frame outwards."""
    roots: list[tuple[object, str, tuple[Frame, ...]]] = []
    passed = [entry.tb_frame for entry in reversed(errors.entries_of(error))]  # a generator's frame has no caller now
    for running in dict.fromkeys([*stacks.live_frames(frame), *passed]):
        file = running.f_code.co_filename
        if (whose := owner(file)) in (Owner.PROJECT, Owner.LIBRARY, Owner.TORCH):
            near = () if whose is Owner.TORCH else (Frame(file, running.f_lineno),)
            roots += [(value, name, near) for name, value in list(running.f_locals.items()) if name[:2] != "__"]
    return held_by(roots)


def _written_in(frame: FrameType, stack: stacks.Stack) -> Tensor | None:
    """The tensor that the frame's line writes, if a variable or a chain of attributes names it."""
    written = syntax.written_at(stacks.resolve(stack)[-1])
    if written.target is None or (written.form == "call" and not written.by_name):
        return None
    first, *attributes = ast.unparse(aliases.root_of(written.target)).split(".")
    value = frame.f_locals.get(first, frame.f_globals.get(first))
    for attribute in attributes:
        value = next((member for _, key, member in members_of(value) if key == attribute), None)
    return value if isinstance(value, Tensor) else None


def _overlaps_itself(tensor: Tensor) -> bool:
    return memory.is_dense(tensor) and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _raises(tensor: Tensor, error: BaseException) -> bool:
    """Whether it is the view that the error is about. Asking a view for its node is what raises."""
    try:
        _ = tensor.grad_fn
    except RuntimeError as own:
        return str(own).partition("\n")[0] == str(error).partition("\n")[0]
    return False
