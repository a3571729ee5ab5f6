"""Every `backward` and `autograd.grad` goes through one function, which this wraps."""

from collections.abc import Callable, Sequence
from sys import _getframe
from typing import Any

from gradsan.engine import compat
from gradsan.engine.patching import Patches
from gradsan.engine.program import stacks
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.hub import Signals
from gradsan.engine.watchers import CAREFUL_BACKWARDS


def install(signals: Signals, patches: Patches) -> None:
    patches.callback(signals.backward.threads.clear)
    patches.adapt(compat.RUN_BACKWARD, _run, signals)


def _options(
    grad_tensors: object = None,
    keep_graph: object = False,
    create_graph: object = False,
    inputs: Sequence[Any] = (),
    allow_unreachable: object = False,
    accumulate_grad: object = False,
    *_: object,
    **__: object,
) -> tuple[bool, bool, Sequence[Any], bool]:
    """Those of the engine's arguments that a `Backward` notes."""
    return bool(keep_graph), bool(create_graph), inputs or (), bool(accumulate_grad)


def _run(
    signals: Signals,
    engine: Callable[..., Any],
    roots: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    watchers, backwards, saves, switch = signals.watchers, signals.backward, signals.saves, signals.switch
    if (watch := watchers.current()) is None:
        return engine(roots, *args, **kwargs)
    stack = stacks.stack_of(frame := _getframe(2))
    call = Backward(watch, frame, stack, stacks.identity(stack), roots, *_options(*args, **kwargs))
    # A reentrant checkpoint calls backward from inside backward, and a compiler calls it to trace it.
    if compat.graph_task_id() == -1 and not compat.compiler_context():
        call.step = watch.steps[call.line] = watch.steps.get(call.line, 0) + 1
        watch.backwards += 1
        backwards.threads.add(call.thread)
    watchers.tell(backwards.starting, call)
    # The engine adds gradients in place all the time. Adapters switch the key on again around the program's own code.
    switch.resume()
    was_watching = compat.watching_writes()
    switch.set(was_watching and call.watches_engine)
    # The engine saves nothing unless it creates a graph, and would copy the hooks for each node and each collective.
    without_hooks = not call.creates_graph and saves.take_hooks_off()
    saves.backwards_without_hooks += without_hooks
    backwards.running.append(call)
    try:
        try:
            call.result = engine(roots, *args, **kwargs)
        finally:
            backwards.running.remove(call)
            if call.step and watch.backwards == CAREFUL_BACKWARDS:
                switch.relax()
                watchers.tell(backwards.careful_steps_ended)
            switch.catch_up_with_code()
            switch.set(was_watching)
            if without_hooks:
                saves.backwards_without_hooks -= 1
                compat.push_saved_hooks(*saves.hooks)
    except BaseException as error:
        watchers.tell(backwards.failed, call, error)
        raise
    if call.step and not call.keeps_graph:
        saves.full_collections.allow_for(len(saves.pending))
        saves.file_pending()  # cheap now that this graph's saves are gone
    watchers.tell(backwards.finished, call)
    if call.step:
        for callback in watch.after_backward:
            callback()
    return call.result
