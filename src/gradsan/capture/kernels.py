"""A Python kernel for each operator that writes. All other operators fall through the key at no cost."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsan.capture import backward, memory, refusals, saves, unhooked, writes
from gradsan.capture.internals import KEY, KEY_NAME, C, watch_writes
from gradsan.capture.ledgers import ATTRIBUTE, Save, may_be_unfiled
from gradsan.capture.memory import PLAIN
from gradsan.capture.operators import Operator, decomposes, handle_of, operator_of
from gradsan.capture.patching import Patches, hide_own_frames
from gradsan.diagnose.events import Channel

_BELOW = C._dispatch_keyset_full_after(KEY)
_IN_PLACE_KEY = C.DispatchKey.ADInplaceOrView
_NUMBERS = frozenset({int, float, bool, complex, torch.SymInt, torch.SymFloat, torch.SymBool})
_ELEMENTARY = ("copy_", "fill_", "zero_", "resize_", "as_strided_")  # what ops call most
_excluded = C._dispatch_tls_is_dispatch_key_excluded

_kernels: dict[str, Callable[..., Any] | None] = {}  # by operator; making them takes longer than registering them
_libraries: dict[str, Any] = {}  # one for all of aten, and one for each other operator, which may be defined anew
_registered: set[str] = set()
_modules_seen = 0


def install(patches: Patches) -> None:
    _number_passer()
    register_new_operators()
    patches.on_undo(_unregister_all)


def register_new_operators() -> None:
    for qualified in C._dispatch_get_all_op_names():
        if qualified not in _registered:
            register(qualified)


def catch_up_with_imports() -> None:
    """An extension module registers its operators unannounced, as it is imported."""
    global _modules_seen
    if len(sys.modules) != _modules_seen:
        _modules_seen = len(sys.modules)
        register_new_operators()


def register(qualified: str, *, redefined: bool = False) -> None:
    namespace = qualified.partition("::")[0]
    builtin = namespace == "aten"
    if redefined and (stale := _libraries.pop(qualified, None)):
        stale.reset()
    _registered.add(qualified)
    if redefined or not builtin or qualified not in _kernels:
        handle = handle_of(qualified)
        operator = handle and operator_of(handle.schema())
        _kernels[qualified] = _kernel(operator, handle) if operator and not decomposes(qualified) else None
    if kernel := _kernels[qualified]:
        group = namespace if builtin else qualified
        if group not in _libraries:
            _libraries[group] = C._dispatch_library("IMPL", namespace, "")
        _libraries[group].impl(qualified, KEY, kernel, True)


def _unregister_all() -> None:
    while _libraries:
        _libraries.popitem()[1].reset()
    _registered.clear()


def _kernel(operator: Operator, handle: Any) -> Callable[..., Any]:
    redispatch = handle.redispatch_boxed
    tensors = operator.tensors
    calls_others = operator.name not in _ELEMENTARY
    positional = operator.channel is not Channel.OUT_ARGUMENT
    written = tuple(position for position, _ in operator.written)
    saved_inside = tensors if operator.channel is Channel.OP else ()

    def with_numbers(*args: Any, **kwargs: Any) -> Any:
        return _accepting_numbers(partial(redispatch, *args, **kwargs))

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = redispatch
        for position in tensors:
            if position < len(args) and type(args[position]) in _NUMBERS:
                call = with_numbers
        inside_op = _excluded(_IN_PLACE_KEY)  # another op is filling its own result
        if pauses := calls_others or not inside_op:
            watch_writes(False)  # what this op calls is part of the same write
        try:
            if inside_op or (positional and _is_harmless(args, written, saved_inside)):
                return call(keys & _BELOW, *args, **kwargs)
            return _watched(operator, call, keys & _BELOW, args, kwargs)
        except BaseException as error:
            if isinstance(error, RuntimeError) and (targets := operator.targets(args, kwargs)):
                frame = _caller_of(_getframe())
                with suppress(Exception):  # a failure to explain the error must not replace it
                    refusals.report(
                        error, targets[0], partial(writes.describe, targets[0], None, operator, frame), frame
                    )
            hide_own_frames(error)
            raise
        finally:
            if pauses:
                watch_writes(True)

    return kernel


def _caller_of(kernel: FrameType) -> FrameType:
    """On a device's thread no Python has called; the engine works there for the line that called backward."""
    running = None if kernel.f_back else backward.current()
    return kernel.f_back or (running.frame if running else kernel)


def _is_harmless(args: tuple[Any, ...], written: tuple[int, ...], read: tuple[int, ...]) -> bool:
    """The common case, decided quickly: nothing has saved what is written, and this op can't either."""
    try:
        for position in written:
            if type(target := args[position]) not in PLAIN:
                return False
            storage = target.untyped_storage()
            if hasattr(storage, ATTRIBUTE) or may_be_unfiled(storage):
                return False
            for other in read:
                if args[other] is target:  # any other alias would have raised the storage's use count
                    return False
    except (RuntimeError, IndexError):
        return False
    return not unhooked.hooks_refused


def _watched(operator: Operator, call: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frame = _caller_of(_getframe(1))
    targets = operator.targets(args, kwargs)
    hits: list[writes.Hit] = []
    for target in targets:
        hits += writes.before_write(target, operator, frame)
    observer = None
    if operator.channel is Channel.OP and len(args) > 1 and targets and torch.is_grad_enabled():
        saves.observers.append(observer := _saves_inside(operator, targets, frame, hits))
    try:
        result = call(keys, *args, **kwargs)
    except Exception:
        for hit in hits:
            hit.failed()
        raise
    finally:
        if observer:
            saves.observers.remove(observer)
    for hit in hits:
        hit.landed()
    unhooked.remember(targets, operator, frame)
    return result


def _saves_inside(
    operator: Operator, targets: list[Tensor], frame: FrameType, hits: list[writes.Hit]
) -> Callable[[Save], None]:
    """`y *= y` saves `y` after the write has been announced and before it lands."""
    version = writes.version_of(targets[0])

    def observe(save: Save) -> None:
        if writes.version_of(targets[0]) != version:
            return  # the op is saving its result
        saved = memory.storages(save.tensor)
        for target in targets:
            if any(storage is other for storage in memory.storages(target) for other in saved):
                while hits:  # the write is counted once
                    hits.pop().failed()
                hits.extend(writes.before_write(target, operator, frame))

    return observe


class _Job(threading.local):
    call: Callable[[], Any]
    result: Any


_job = _Job()


def _accepting_numbers(call: Callable[[], Any]) -> Any:
    """In `x *= 2` the dispatcher wraps 2 as a tensor, and a Python kernel receives it as a number again.

    PyTorch wraps it once more only while a `prims::` operator is being called from Python, so call from inside one.
    """
    _job.call = call
    try:
        if C._is_torch_function_mode_enabled():
            with C.DisableTorchFunction():
                _number_passer()(KEY)
        else:
            _number_passer()(KEY)
        return _job.result
    finally:
        vars(_job).clear()


@cache
def _number_passer() -> Any:
    """Registers what stays for the life of the process: other threads may still have the key on after a watch."""

    def run_job() -> None:
        _job.result = _job.call()

    fallthrough, prims = C._dispatch_library("IMPL", "_", KEY_NAME), C._dispatch_library("FRAGMENT", "prims", "")
    fallthrough.fallback_fallthrough()
    prims.define("gradsan_pass_numbers() -> ()")
    prims.impl("gradsan_pass_numbers", KEY, run_job, False)
    _permanent.extend([fallthrough, prims])
    return C._get_operation_overload("prims::gradsan_pass_numbers", "")[1]


_permanent: list[Any] = []
