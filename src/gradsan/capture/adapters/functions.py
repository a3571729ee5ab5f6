"""Custom autograd Functions: their backward is the program's code, and their `ctx` can keep tensors unchecked."""

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from gradsan.capture import backward, callbacks, faults, saves, session, stacks, verdict
from gradsan.capture.internals import C
from gradsan.capture.ledgers import Save
from gradsan.capture.operators import tensors_in
from gradsan.capture.patching import Patches, transparent, untraced
from gradsan.capture.quiet import quiet
from gradsan.capture.shadow import Shadow
from gradsan.diagnose.events import Holder
from gradsan.source.owners import Owner, owner

_KEPT = "_gradsan_kept"
_SAVED_TENSORS = vars(C._FunctionBase)["saved_tensors"]
_IN_BACKWARD = 1  # references that the engine holds to an unshared gradient
_set_attribute = C._FunctionBase.__setattr__


class Attribute(Save):
    """A tensor kept as `ctx.name`."""

    ctx = 0  # its id

    def expects(self, writer: FrameType) -> bool:
        """Forward may still be filling it, and backward functions pass state to each other in such tensors."""
        if C._current_graph_task_id() != -1:
            return True
        code = self.stack[0]
        running = (frame for frame in stacks.live_frames(writer) if frame.f_code is code)
        return any(id(value) == self.ctx for frame in running for value in frame.f_locals.values())


def install(patches: Patches) -> None:
    patches.replace(BackwardCFunction, "__setattr__", _keep)
    patches.replace(BackwardCFunction, "saved_tensors", property(transparent(_saved_tensors)))
    patches.wrap(BackwardCFunction, "apply", _run_backward)
    patches.wrap(BackwardCFunction, "apply_boxed", _run_backward)


@untraced
def _keep(ctx: Any, name: str, value: object) -> None:
    _set_attribute(ctx, name, value)
    if isinstance(value, Tensor | list | tuple | dict):
        frame = _getframe(1)
        if owner(frame.f_code.co_filename) is not Owner.TORCH:
            kept = vars(ctx).setdefault(_KEPT, {})[name] = []
            for tensor in tensors_in(list(value.values()) if isinstance(value, dict) else value):
                attribute = Attribute.of(tensor, stacks.stack_of(frame), Holder.CTX, name)
                attribute.ctx = id(ctx)
                kept.append(saves.enrol(attribute, tensor))


def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """Under hooks PyTorch returns new objects, without a Parameter's identity, class and attributes."""
    handed_out: list[tuple[Save, Tensor]] = []
    outer, saves.unpacked.saves = saves.unpacked.saves, handed_out
    try:
        tensors: tuple[Tensor | None, ...] = _SAVED_TENSORS.__get__(ctx)
    finally:
        saves.unpacked.saves = outer
    if len(handed_out) != sum(tensor is not None for tensor in tensors):
        return tensors
    originals = (
        value if save.holder is Holder.NODE and id(value) == save.source else None for save, value in handed_out
    )
    return tuple(tensor if tensor is None or (original := next(originals)) is None else original for tensor in tensors)


def _run_backward(original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    compiled = type(ctx).__name__ == "CompiledFunctionBackward"
    if compiled or not session.watchers or torch.compiler.is_compiling():
        return original(ctx, *gradients)
    held = [(gradient, _IN_BACKWARD) for gradient in gradients if isinstance(gradient, Tensor)]
    return callbacks.run(lambda: _with_attributes_checked(ctx, lambda: original(ctx, *gradients)), held)


def _with_attributes_checked(ctx: Any, run: Callable[[], Any]) -> Any:
    kept = vars(ctx).get(_KEPT)
    if not kept:
        return run()
    if not C._autograd._get_current_graph_task_keep_graph():
        del vars(ctx)[_KEPT]  # the ctx outlives its backward for as long as the loss does
    changed = verdict.changed([save for some in kept.values() for save in some])
    if not changed:
        return run()
    with Shadow(changed) as shadow:
        gradients = run()

    def right_gradient(gradient: Tensor) -> Tensor:
        wrong, running = shadow.right_values(gradient), backward.current()
        if wrong is None or running is None:
            return gradient
        with quiet():
            found = [each for cause in wrong[1] for each in faults.examine(cause, [cause], cause.unpack())]
        verdict.report(running, found)
        return wrong[0] if found else gradient

    return tree_map_only(Tensor, right_gradient, gradients)
