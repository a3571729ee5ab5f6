"""Registers a Python kernel for each operator that writes. All other operators fall through the key at no cost."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from gradsan.engine import compat
from gradsan.engine.adapters import elementary
from gradsan.engine.adapters.write_kernel import kernel_for
from gradsan.engine.patching import Patches
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.operators import decomposes, handle_of, is_elementary, operator_of

_UPDATES_UNDECLARED = "aten::instance_norm"  # its running statistics


def install(signals: Signals, patches: Patches) -> None:
    _fallthrough(compat.KEY_NAME)
    _fallthrough(compat.ELEMENTARY_KEY_NAME)
    registry = _Registry(signals)
    patches.callback(registry.close)
    patches.callback(signals.switch.set, False)
    patches.callback(signals.switch.resume)
    patches.replace(signals.writes, "is_installed", True)
    patches.listen(signals.operators_added, registry.add)
    patches.listen(signals.backward.finished, registry.catch_up_with_imports)
    registry.add()


class _Registry:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._libraries: dict[str, Any] = {}  # one for all of aten, and one for each other operator
        self._registered: set[str] = set()
        self._modules_seen = 0

    def add(self, defined: str = "") -> None:
        """Registers the operator that was just `defined`, perhaps anew, or else all that are new."""
        if stale := self._libraries.pop(defined, None):
            stale.reset()
        for qualified in [defined] if defined else set(compat.all_operator_names()) - self._registered:
            self._registered.add(qualified)
            namespace = qualified.partition("::")[0]
            builtin = namespace == "aten"
            if found := (_builtin_kernel if builtin and not defined else _kernel)(self._signals, qualified):
                group = namespace if builtin else qualified
                if group not in self._libraries:
                    self._libraries[group] = compat.dispatch_library("IMPL", namespace, "")
                key = compat.ELEMENTARY_KEY if is_elementary(qualified) else compat.KEY
                self._libraries[group].impl(qualified, key, *found)

    def catch_up_with_imports(self, _: Backward) -> None:
        """Looks for new operators, as an extension module registers its own unannounced."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self.add()

    def close(self) -> None:
        while self._libraries:
            self._libraries.popitem()[1].reset()


def _kernel(signals: Signals, qualified: str) -> tuple[Callable[..., Any], bool] | None:
    """The operator's kernel, if it needs one, and whether that takes the set of keys."""
    handle = handle_of(qualified)
    operator = handle and operator_of(handle.schema())
    # The writes of these are seen as those of the operators that they call.
    if qualified == _UPDATES_UNDECLARED or (operator and operator.written and decomposes(qualified)):
        return elementary.kernel_for(handle), True
    return (kernel_for(signals, operator, qualified, handle), False) if operator else None


_builtin_kernel = cache(_kernel)  # making them takes longer than registering them


@cache
def _fallthrough(key: str) -> Any:
    """Lets other operators pass the key. It stays for good, as other threads may still have the key on."""
    library = compat.dispatch_library("IMPL", "_", key)
    library.fallback_fallthrough()
    return library
