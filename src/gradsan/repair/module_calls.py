"""In a trial's processes: notes which modules and optimizers each call runs, which the source alone rarely shows."""

import inspect
import json
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradsan.edits.holders.project import CALLS, UNKNOWN_LAYER
from gradsan.engine.patching import Patches
from gradsan.engine.program import stacks
from gradsan.engine.values.weak_table import WeakTable
from gradsan.source.owners import Owner, owner
from gradsan.watching.watcher import session

_Layer = str | tuple[str, int]  # a name of PyTorch's, or the file and line of a function
_MODULE_FILE = nn.Module.__call__.__code__.co_filename


def start(folder: Path) -> Patches:
    calls, hooks = _ModuleCalls(folder), Patches()
    hooks.callback(nn.modules.module.register_module_forward_pre_hook(calls.note).remove)
    hooks.listen(session().steps.finished, calls.note_step)  # a hook of our own would count as the program's
    return hooks


class _ModuleCalls:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._calls = WeakTable()  # for each module, the instructions that called it
        self._written: set[str] = set()

    def note(self, module: nn.Module, arguments: Any) -> None:
        if torch.compiler.is_compiling():
            return
        frame: FrameType | None = sys._getframe(1)
        while frame and _is_part_of_the_call(frame.f_code):
            frame = frame.f_back
        if module not in self._calls:
            self._note_attributes(module)
        if not frame or owner(frame.f_code.co_filename) is Owner.TORCH:
            return
        if (call := (frame.f_code, frame.f_lasti)) not in self._calls[module]:
            self._calls[module].add(call)
            self._write("call", [frame.f_code.co_filename, *_end(*call)], [*_layers(module)])
            if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
                self._write("autocast", [], [])

    def note_step(self, *_: Any) -> None:
        """Notes the calls that led to an optimizer's step, as a scheduler or an environment has a `step` too."""
        for frame in stacks.live_frames(sys._getframe()):
            if owner(file := frame.f_code.co_filename) is not Owner.TORCH:
                self._write("step", [file, *_end(frame.f_code, frame.f_lasti)], [])

    def _note_attributes(self, root: nn.Module) -> None:
        """Notes what each attribute of the modules runs, which covers the submodules that only evaluation calls."""
        for module in root.modules():
            self._calls.setdefault(module, set())
            parts = [(name, [*_layers(child)]) for name, child in module.named_children() if not name.isdecimal()]
            parts += [(name, [_function(value)]) for name, value in vars(module).items() if inspect.isroutine(value)]
            for name, layers in parts:
                for kind in type(module).__mro__[:-1]:
                    self._write("attribute", [kind.__name__, name], layers)

    def _write(self, kind: str, key: list[object], layers: list[_Layer]) -> None:
        if (line := json.dumps([kind, key, layers])) not in self._written:
            self._written.add(line)
            with (self._folder / f"{os.getpid()}{CALLS}").open("a") as file:
                file.write(line + "\n")


def _is_part_of_the_call(code: CodeType) -> bool:
    """Whether it is PyTorch's code between the program's call and the module's `forward`."""
    return code.co_filename == _MODULE_FILE or (code.co_name == "__call__" and owner(code.co_filename) is Owner.TORCH)


def _end(code: CodeType, instruction: int) -> tuple[int | None, int | None]:
    _, line, _, column = next(islice(code.co_positions(), instruction // 2, None))
    return line, column


def _function(function: Any) -> _Layer:
    """What a function runs: the place of its source, or its name if it is PyTorch's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and owner(code.co_filename) is not Owner.TORCH:
        return code.co_filename, code.co_firstlineno
    is_torch = (getattr(function, "__module__", None) or "").startswith("torch")
    return function.__name__ if is_torch else UNKNOWN_LAYER


def _layers(module: nn.Module) -> Iterator[_Layer]:
    """What a call of the module runs, in order. A trailing `_` marks a layer that works in place."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "gradsan.")) for hook in hooks):
        yield UNKNOWN_LAYER
        return
    wrapped = next((child for name, child in module.named_children() if name in ("_orig_mod", "module")), None)
    forward = _function(module.forward) if inspect.isroutine(module.forward) else UNKNOWN_LAYER
    if wrapped is not None and type(module).__module__.startswith("torch."):
        yield from _layers(wrapped)
    elif forward == UNKNOWN_LAYER or isinstance(forward, tuple):
        yield forward
    elif isinstance(module, nn.Sequential):
        for child in module:
            yield from _layers(child)
    else:
        layer = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.modules"))
        suffix = "_" if getattr(module, "inplace", False) else ""
        yield UNKNOWN_LAYER if layer is nn.Module else f"nn.{layer.__name__}{suffix}"
