"""An optimizer step makes several writes a parameter. When nothing that it writes is saved, they go unwatched."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_hooks

from gradsan.capture import ledgers, saves
from gradsan.capture.internals import watch_writes, watching_writes
from gradsan.capture.ledgers import Save
from gradsan.capture.patching import Patches, transparent


class _Thread(threading.local):
    paused = False


_thread = _Thread()


def install(patches: Patches) -> None:
    patches.on_undo(optimizer_hooks.register_optimizer_step_pre_hook(_before_step).remove)
    patches.on_undo(optimizer_hooks.register_optimizer_step_post_hook(_after_step).remove)
    patches.on_undo(_resume)


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not _is_well_known(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return _pause(optimizer)
    return args[:1], kwargs | {"closure": transparent(_run_closure, closure, optimizer)}


def _run_closure(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
    loss = closure()
    _pause(optimizer)
    return loss


def _after_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _resume()


def _is_well_known(optimizer: Any) -> bool:
    """PyTorch's own optimizers write only their parameters, gradients and state. LBFGS runs the model in between."""
    kind = type(optimizer)
    ours = kind.__module__.startswith("torch.optim.") and kind.__name__ != "LBFGS"
    return ours and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def _pause(optimizer: Optimizer) -> None:
    hooks = (
        *optimizer_hooks._global_optimizer_pre_hooks.values(),
        *optimizer_hooks._global_optimizer_post_hooks.values(),
    )
    if not watching_writes() or len(hooks) > 2 or optimizer.defaults.get("differentiable"):
        return
    at_stake = ledgers.at_stake
    for group in optimizer.param_groups:
        # These forms also work on the gradients in place.
        writes_gradients = group.get("nesterov") or group.get("fused")
        for parameter in group["params"]:
            if at_stake(parameter) or (writes_gradients and parameter.grad is not None and at_stake(parameter.grad)):
                return
    watch_writes(False)
    _thread.paused = True
    saves.observers.append(_resume)  # a step that raises runs no hook after it; the next save notices


def _resume(_: Save | None = None) -> None:
    if _thread.paused:
        _thread.paused = False
        saves.observers.remove(_resume)
        watch_writes(True)
