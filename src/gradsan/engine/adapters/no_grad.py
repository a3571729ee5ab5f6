"""Pauses the watching of writes in a `no_grad` block that starts with nothing saved, as an update by hand does."""

import threading
from collections.abc import Callable
from functools import wraps
from sys import _getframe
from typing import Any

import torch

from gradsan.engine.compat import watching_writes
from gradsan.engine.patching import Patches
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.switch import Switch

_ENTER = torch.no_grad.__enter__.__code__


def install(signals: Signals, patches: Patches) -> None:
    # `no_grad` itself stays as it is, as TorchScript compiles its source.
    original, switch, saves = torch.set_grad_enabled.__init__, signals.switch, signals.saves
    block = threading.local()

    def set_grad_enabled(self: Any, mode: bool) -> None:
        original(self, mode)
        if mode:
            if vars(block).pop("is_paused", False):
                switch.resume()
                switch.set(True)  # also if a save ended the pause inside a guard that put the key back
        elif (
            not (switch.is_thorough or saves.pending or saves.hooks_refused)
            and self.prev
            and _getframe(1).f_code is _ENTER
            and signals.backward.threads == switch.threads == {threading.get_ident()}  # else another may save
            and watching_writes()
            and not saves.is_anything_followed()
        ):
            block.is_paused = True
            switch.pause()

    patches.replace(torch.set_grad_enabled, "__init__", wraps(original)(set_grad_enabled))
    patches.wrap(torch.inference_mode, "__exit__", _leave_inference_mode, switch)


def _leave_inference_mode(switch: Switch, original: Callable[..., None], *args: Any) -> None:
    """It puts back the keys that it found, which would bring back a pause that has ended."""
    is_on = watching_writes()
    original(*args)
    switch.set(is_on)
