"""The kernel that runs in front of one writing operator. It runs very often, so it sees a harmless write quickly."""

from collections.abc import Callable
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradsan.engine import compat
from gradsan.engine.adapters import numbers
from gradsan.engine.adapters.numbers import NUMBERS
from gradsan.engine.compat import is_inside_an_op, watch_elementary, watch_writes, watching_elementary
from gradsan.engine.patching import hide_own_frames
from gradsan.engine.signals import operators
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.operators import Operator
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.storage_log import LOG, Save
from gradsan.engine.signals.switch import Switch
from gradsan.engine.signals.writes import Hit
from gradsan.engine.values import memory
from gradsan.engine.values.memory import PLAIN
from gradsan.model.events import Channel
from gradsan.source.owners import Owner, owner


def kernel_for(signals: Signals, operator: Operator, qualified: str, handle: Any) -> Callable[..., Any]:
    """Makes the kernel. It switches its keys off and calls the operator anew, which is quicker than redispatching."""
    tensors, saves, switch = operator.tensors, signals.saves, signals.switch
    anew: Callable[..., Any] = partial(compat.call_operator, handle)
    with_numbers = numbers.caller(qualified, anew)
    is_elementary = operators.is_elementary(qualified)
    if qualified.startswith("c10d::"):
        anew = partial(_without_hooks, saves, anew)
    positional = operator.channel is not Channel.OUT_ARGUMENT
    written = tuple(position for position, _ in operator.written)
    saved_inside = tensors if operator.may_save else ()
    is_self_contained = not written and operator.channel is Channel.OP
    is_batch_norm = operator.channel is Channel.BATCH_NORM

    def kernel(*args: Any, **kwargs: Any) -> Any:
        call = anew
        for position in tensors:
            if position < len(args) and type(args[position]) in NUMBERS:
                call = with_numbers
        inside_op = is_inside_an_op()  # another op is filling its own result
        watch_writes(False)  # what this op calls is part of the same write
        if with_elementary := is_elementary or watching_elementary():
            watch_elementary(False)
        try:
            if is_elementary and not inside_op and switch.is_thorough:
                _note_caller(switch, _getframe().f_back)
            if is_batch_norm and (statistics := operator.targets(args, kwargs)):
                call = partial(_train_batch_norm, call)
                inside_op = inside_op or _saved_only_in_training(saves, statistics)
            if inside_op or is_self_contained or (positional and is_harmless(saves, args, written, saved_inside)):
                return call(*args, **kwargs)
            return _watched(signals, operator, call, args, kwargs)
        except BaseException as error:
            if isinstance(error, RuntimeError) and (targets := operator.targets(args, kwargs)):
                caller = _caller_of(signals, _getframe())
                signals.watchers.tell(signals.writes.failed, error, targets, operator, caller, args)
            hide_own_frames(error)
            raise
        finally:
            watch_writes(True)
            if with_elementary:
                watch_elementary(True)

    return kernel


def _without_hooks(saves: Saves, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    took_off = saves.take_hooks_off()
    try:
        return call(*args, **kwargs)
    finally:
        if took_off:
            compat.push_saved_hooks(*saves.hooks)


def _note_caller(switch: Switch, caller: FrameType | None) -> None:
    """Keeps elementary writes watched everywhere, if one comes by `torch.ops`, a function or a C++ extension."""
    file = caller.f_code.co_filename if caller else compat.OPS_FILE
    if file == compat.OPS_FILE or owner(file) in (Owner.PROJECT, Owner.LIBRARY):
        switch.stay_thorough()


def _train_batch_norm(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its frame marks the saves of a train-mode pass, which never reads the running statistics that it saves."""
    return call(*args, **kwargs)


def _saved_only_in_training(saves: Saves, statistics: list[Tensor]) -> bool:
    logs = [log for each in statistics for _, log in saves.logs_affected_by(each)]
    marker = _train_batch_norm.__code__
    return all(not log.guards and all(save.stack[0] is marker for save in log.saves()) for log in logs)


def _caller_of(signals: Signals, kernel: FrameType) -> FrameType:
    """The frame that called the operator. On a device's thread that is the one which called backward."""
    running = None if kernel.f_back else signals.backward.current()
    return kernel.f_back or (running.frame if running else kernel)


def is_harmless(saves: Saves, args: tuple[Any, ...], written: tuple[int, ...], read: tuple[int, ...]) -> bool:
    """The common case, decided quickly: nothing has saved what is written, and this op can't either."""
    try:
        for position in written:
            if type(target := args[position]) not in PLAIN:
                return False
            storage = target.untyped_storage()
            if (log := getattr(storage, LOG, None)) and log.matters():
                return False
            if (saves.pending or saves.tells_aliased_writes) and _may_matter_later(saves, target, storage):
                return False
            for at in read:
                is_recorded = target.requires_grad or getattr(args[at], "requires_grad", False)
                if is_recorded and (args[at] is target or memory.aliases_in(storage)):
                    return False
    except (RuntimeError, IndexError):
        return False
    return not saves.hooks_refused


def _may_matter_later(saves: Saves, target: Tensor, storage: UntypedStorage) -> bool:
    """Whether a pending save rests on the target, or PyTorch may refuse its other views, which `landed` is to know."""
    if not memory.aliases_in(storage):
        return saves.is_listed(storage)
    return saves.tells_aliased_writes or target.requires_grad or saves.has_pending(target, storage)


def _watched(signals: Signals, operator: Operator, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frame = _caller_of(signals, _getframe(1))
    targets = operator.targets(args, kwargs)
    hits: list[Hit] = []
    for target in targets:
        hits += signals.writes.announce(target, operator, frame)
    observer = None
    if operator.may_save and len(args) > 1 and targets and torch.is_grad_enabled():
        signals.saves.observers.append(observer := _saves_inside(signals, operator, targets, frame, hits))
    try:
        result = call(*args, **kwargs)
    except Exception:
        for hit in hits:
            hit.failed()
        raise
    finally:
        if observer:
            signals.saves.observers.remove(observer)
    for hit in hits:
        hit.landed()
    for listener in signals.writes.landed:
        listener(targets, operator, frame)
    return result


def _saves_inside(
    signals: Signals, operator: Operator, targets: list[Tensor], frame: FrameType, hits: list[Hit]
) -> Callable[[Save], None]:
    """An observer of what the op itself saves: `y *= y` saves `y` after the write has been announced."""
    version = memory.version_of(targets[0])

    def observe(save: Save) -> None:
        if memory.version_of(targets[0]) != version:
            return  # the op is saving its result
        saved = memory.storages(save.tensor)
        for target in targets:
            if any(storage is other for storage in memory.storages(target) for other in saved):
                while hits:  # the write is counted once
                    hits.pop().failed()
                hits.extend(signals.writes.announce(target, operator, frame))

    return observe
