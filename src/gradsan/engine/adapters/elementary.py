"""Watches `copy_`, `fill_` and their like where the program calls them, and not where operators do.

Operators call them on their own results so often that their kernels would be most of gradsan's cost. So the kernels are
on a key of their own, which after the careful steps is on only inside the calls that are wrapped here. A program that
reaches them in another way during those steps keeps the key on for good.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import Tensor, UntypedStorage

from gradsan.engine import compat
from gradsan.engine.adapters import numbers
from gradsan.engine.adapters.numbers import NUMBERS
from gradsan.engine.adapters.write_kernel import is_harmless
from gradsan.engine.compat import watch_elementary, watching_elementary, watching_writes
from gradsan.engine.patching import Patches, transparent
from gradsan.engine.program.unwrapped_writes import ELEMENTARY, is_in_file
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.switch import Switch

_MAY_SAVE = {"addmv_": (1, 2)}  # the positions of arguments


def install(signals: Signals, patches: Patches) -> None:
    for name in (*ELEMENTARY, "__setitem__"):
        patches.wrap_on_instances(Tensor, name, _call_method, signals.saves, _MAY_SAVE.get(name, ()))
    for name in ("copy_", "fill_", "__setitem__"):
        patches.wrap_on_instances(UntypedStorage, name, _call)
    for target in compat.ELEMENTARY_CALLERS:
        patches.adapt(target, _call)
    patches.adapt(compat.MODULE_LOAD, _load_module, signals.switch)


def kernel_for(handle: Any) -> Callable[..., Any]:
    """The kernel of an operator that writes only by calling others."""
    with_numbers = partial(numbers.inside_a_prim, handle.redispatch_boxed)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        redispatch = handle.redispatch_boxed if NUMBERS.isdisjoint(map(type, args)) else with_numbers
        return _call(redispatch, keys & compat.KEYS_BELOW, *args, **kwargs)

    return cast(Callable[..., Any], transparent(kernel))


def _load_module(switch: Switch, original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Reads a module that is imported late before it runs."""
    if not switch.is_thorough and is_in_file(str(getattr(loader, "path", ""))):
        switch.stay_thorough()
    return original(loader, *args, **kwargs)


def _call_method(
    saves: Saves, saved: tuple[int, ...], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Spares a harmless write its way through the kernel."""
    if not (watching_elementary() or compat.function_mode_is_on()) and is_harmless(saves, args, (0,), saved):
        try:
            return original(*args, **kwargs)
        except RuntimeError:
            pass  # nothing was written, and the kernel is to see the refusal
    return _call(original, *args, **kwargs)


def _call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if watching_elementary() or not watching_writes():
        return original(*args, **kwargs)
    watch_elementary(True)
    try:
        return original(*args, **kwargs)
    finally:
        watch_elementary(False)
