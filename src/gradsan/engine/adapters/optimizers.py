"""Tells of optimizers' steps. Where that is safe, a step's many writes to a parameter count as one."""

import inspect
import threading
from collections.abc import Callable
from functools import cache, partial
from sys import _getframe
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsan.engine import compat
from gradsan.engine.compat import watching_writes
from gradsan.engine.patching import Patches, transparent
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.operators import Operator
from gradsan.engine.signals.writes import Hit
from gradsan.model.events import Channel

_STEP, _FUSED_STEP = Operator("step", Channel.STEP), Operator("_fused_step", Channel.STEP)
_NO_GRAD = torch.no_grad()(lambda: None).__code__


def install(signals: Signals, patches: Patches) -> None:
    steps = _Steps(signals)
    patches.callback(register_optimizer_step_pre_hook(transparent(steps.before)).remove)
    patches.callback(register_optimizer_step_post_hook(transparent(steps.after)).remove)
    # A step that raises runs no hook after it, but it does leave its `record_function` block.
    steps.sees_failures = "record_function" in compat.OPTIMIZER_STEP.co_names and patches.adapt(
        compat.PROFILED_BLOCK_END, steps.leave_block
    )


class _Thread(threading.local):
    def __init__(self) -> None:
        self.endings: dict[int, list[Callable[[], None]]] = {}  # what to do after each running step, by optimizer


class _Steps:
    sees_failures = False

    def __init__(self, signals: Signals) -> None:
        self._signals, self._thread = signals, _Thread()

    def before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        step, can_wrap = type(optimizer).step, closure is not None and len(args) <= 2
        if can_wrap and _is_pytorchs(step):
            run = self._run_closure
        else:
            self._update(optimizer, may_pause=closure is None)
            if not (can_wrap and step is LBFGS.step):
                return None
            run = self._run_between_updates
        return args[:1], kwargs | {"closure": transparent(run, closure, optimizer)}

    def _run_closure(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        loss = closure()
        self._update(optimizer, may_pause=True)
        return loss

    def _run_between_updates(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        """L-BFGS calls its closure again and again, and writes much in between."""
        signals = self._signals
        signals.switch.resume()
        loss = closure()
        if watching_writes() and self._may_pause(optimizer) and not signals.saves.is_anything_followed():
            self._thread.endings.setdefault(id(optimizer), []).append(self._pause([]))
        return loss

    def after(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._finish(optimizer)
            self._signals.watchers.tell(self._signals.steps.finished, optimizer)

    def leave_block(self, original: Callable[..., Any], block: object, *error: Any) -> Any:
        if error[1] is not None and (caller := _getframe(2)).f_code is compat.OPTIMIZER_STEP:
            self._finish(optimizer := caller.f_locals["self"])
            self._signals.watchers.tell(self._signals.steps.failed, optimizer, error[1])
        return original(block, *error)

    def _finish(self, optimizer: Optimizer) -> None:
        for ending in reversed(self._thread.endings.pop(id(optimizer), [])):
            ending()

    def _update(self, optimizer: Optimizer, *, may_pause: bool) -> None:
        signals, step = self._signals, type(optimizer).step
        signals.watchers.tell(signals.steps.updating, optimizer)
        if not watching_writes():
            return
        is_followed, is_pytorchs = signals.saves.is_anything_followed(), _is_pytorchs(step)
        may_pause = may_pause and self._may_pause(optimizer)
        if may_pause and is_pytorchs and not (is_followed and self._writes_saved_gradients(optimizer)):
            ending = self._pause(self._announce(optimizer, is_fused=False) if is_followed else [])
        elif may_pause and not is_followed and _runs_without_grad(step) and not compat.is_distributed():
            ending = self._pause([])
        elif is_followed and not step.__module__.startswith("torch.optim."):
            # Its kernels may write through raw pointers. If they write through operators, those lines say more.
            ending = partial(_drop_where_seen, self._announce(optimizer, is_fused=True))
        else:
            return
        self._thread.endings.setdefault(id(optimizer), []).append(ending)

    def _may_pause(self, optimizer: Optimizer) -> bool:
        return self.sees_failures and not (_has_other_hooks(optimizer) or optimizer.defaults.get("differentiable"))

    def _pause(self, hits: list[Hit]) -> Callable[[], None]:
        saves, switch = self._signals.saves, self._signals.switch
        without_hooks = compat.is_distributed() and saves.take_hooks_off()

        def resumed() -> None:
            if without_hooks:
                compat.push_saved_hooks(*saves.hooks)
            for hit in hits:
                hit.landed()

        switch.pause(resumed)
        return switch.resume

    def _writes_saved_gradients(self, optimizer: Optimizer) -> bool:
        groups = (group for group in optimizer.param_groups if group.get("nesterov") or group.get("fused"))
        gradients = (weight.grad for group in groups for weight in group["params"] if weight.grad is not None)
        return any(map(self._signals.saves.logs_affected_by, gradients))

    def _announce(self, optimizer: Optimizer, *, is_fused: bool) -> list[Hit]:
        """Records the step as one write to each parameter that has a gradient."""
        frame, announce = _getframe(4), self._signals.writes.announce
        return [
            hit
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.grad is not None
            for hit in announce(weight, _FUSED_STEP if is_fused or group.get("fused") else _STEP, frame)
        ]


def _drop_where_seen(hits: list[Hit]) -> None:
    for hit in hits:
        if hit.is_superseded():
            hit.failed()
        hit.landed()


def _has_other_hooks(optimizer: Any) -> bool:
    """Whether the program has hooks on the step, which run between ours and may write anything."""
    shared = sum(map(len, compat.STEP_HOOKS))
    return shared > 2 or bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


@cache
def _is_pytorchs(step: Any) -> bool:
    """Whether it writes only its parameters, gradients and state, as all of PyTorch's but LBFGS do."""
    return bool(step.__module__.startswith("torch.optim.") and not step.__qualname__.startswith("LBFGS"))


@cache
def _runs_without_grad(step: Any) -> bool:
    """Whether it is under `no_grad`, where PyTorch refuses no write to a leaf, which would have to be explained."""
    return (
        getattr(inspect.unwrap(step, stop=lambda layer: getattr(layer, "__code__", None) is _NO_GRAD), "__code__", None)
        is _NO_GRAD
    )
