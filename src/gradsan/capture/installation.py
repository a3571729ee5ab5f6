"""Putting gradsan into PyTorch, and taking it out again."""

import threading
from collections.abc import Callable, Sequence

from gradsan.capture import backward, kernels, outside, unhooked
from gradsan.capture.adapters import (
    checkpoint,
    compiled,
    custom_ops,
    data_rebind,
    elementwise,
    exports,
    functions,
    gradient_hooks,
    higher_order,
    modules,
    optimizers,
    shutdown,
    storage_resize,
    tensor_hooks,
    threads,
    unseen,
    warning_sites,
)
from gradsan.capture.internals import watch_writes
from gradsan.capture.patching import Patches, hide_from_dynamo

_lock = threading.RLock()


class Layer:
    """Patches that stay in place while anyone needs them."""

    def __init__(self, installers: Sequence[Callable[[Patches], None]]) -> None:
        self._installers = installers
        self._patches = Patches()
        self._users = 0

    def acquire(self) -> None:
        with _lock:
            if self._users == 0:
                try:
                    for install in self._installers:
                        install(self._patches)
                except BaseException:
                    self._patches.undo()
                    raise
            self._users += 1
        watch_writes(True)

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                self._patches.undo()


def _prepare(patches: Patches) -> None:
    hide_from_dynamo("gradsan.capture")
    patches.on_undo(lambda: watch_writes(False))


WRITES = Layer(
    [
        kernels.install,
        higher_order.install,
        custom_ops.install,
        compiled.install,
        data_rebind.install,
        elementwise.install,
        storage_resize.install,
        warning_sites.install,
        threads.install,
        _prepare,
    ]
)
SAVES = Layer(
    [
        tensor_hooks.install,
        backward.install,
        unhooked.install,
        functions.install,
        gradient_hooks.install,
        checkpoint.install,
        exports.install,
        modules.install,
        optimizers.install,
        shutdown.install,
        unseen.install,
        lambda patches: patches.on_undo(outside.reset),
    ]
)
