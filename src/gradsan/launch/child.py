"""In a watched process: wait for `import torch`, then start watching.

This runs before the program's own folder is on `sys.path`, so a module imported here could take the place of one of
the program's. Everything else is imported after torch.
"""

import os
import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from gradsan.launch.alarm import Alarm

BOOT = "GRADSAN_BOOT"  # read by gradsan.pth
FOLDER = "GRADSAN_FOLDER"
CONFIG = "GRADSAN_CONFIG"
ON_START = "GRADSAN_ON_START"
ON_WATCH = "GRADSAN_ON_WATCH"
ON_WRITE = "GRADSAN_ON_WRITE"

# Files in the folder that all processes share.
STARTED = "started"
WATCHED = "watched"
UNWATCHED = "unwatched"  # written by `boot`
REFUSED = "refused"
FAILED = "failed"
DEBUGGED = "debugged"


def begin(folder: str) -> None:
    """What `boot` calls, with the folder that the command's processes share."""
    process = _Process(folder)
    process.start()
    if "torch" in sys.modules:  # a .pth file was first
        process.watch()
    else:
        sys.meta_path.insert(0, _AfterTorch(process))


class _AfterTorch:
    """Starts the watch once torch has been executed. Programs also ask for its spec without importing it."""

    def __init__(self, process: "_Process") -> None:
        self._process = process

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module  # perhaps that of another import hook

        def exec_module(module: "ModuleType") -> None:
            loader.exec_module = execute
            self._process.map_alarm()
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._process.watch()

        loader.exec_module = exec_module


class _Process:
    """Starts this process's watch, and leaves the launcher notes on how that went."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._environment = dict(os.environ)  # the program may clear its own before it imports torch
        self._alarm: Alarm | None = None

    def start(self) -> None:
        self._leave_note(STARTED)
        try:
            if on_start := self._hook(ON_START):
                on_start()
        except Exception as error:
            self._leave_note(FAILED, f"gradsan failed to start: {error!r}")

    def map_alarm(self) -> "Alarm | None":
        """Maps the alarm. Do so before torch is loaded: a process with torch and no alarm counts as unreached."""
        from gradsan.launch.alarm import Alarm

        try:
            self._alarm = self._alarm or Alarm(self._folder)
        except OSError as error:
            self._leave_note(FAILED, f"a process could not report to gradsan: {error}")
        return self._alarm

    def watch(self) -> None:
        from gradsan.model.errors import GradsanError

        try:
            if alarm := self.map_alarm():
                self._start_watcher(alarm)
                self._leave_note(WATCHED)
        except GradsanError as error:  # the user asked for a check, so a long job must not go on without one
            self._leave_note(FAILED, str(error))
            self._leave_note(REFUSED)
            raise SystemExit(2) from None
        except Exception as error:  # a bug in gradsan must not hide what the program does
            self._leave_note(FAILED, f"gradsan failed to start: {error!r}")

    def _start_watcher(self, alarm: "Alarm") -> None:
        import json

        from gradsan.launch.journal import Writer
        from gradsan.settings import Settings
        from gradsan.watching.watcher import Watcher

        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(self._environment[CONFIG]).items()
        }
        journal = Writer(self._folder, alarm)
        make_on_write = self._hook(ON_WRITE)
        on_write = make_on_write() if make_on_write else None
        watcher = Watcher(Settings(**fields), on_finding=journal.add, on_write=on_write, report_in_error=False)
        watcher.start()
        journal.follow(watcher)
        if on_watch := self._hook(ON_WATCH):
            on_watch(watcher)

    def _hook(self, variable: str) -> "Callable[..., Any] | None":
        module, _, function = self._environment.get(variable, "").partition(":")
        return getattr(import_module(module), function) if module else None

    def _leave_note(self, name: str, line: str = "") -> None:
        try:
            with open(os.path.join(self._folder, name), "a", encoding="utf-8", errors="replace") as file:
                file.write(line and line + "\n")
        except OSError:  # the disk is full, or the launcher has gone
            if line and self._alarm:
                self._alarm.sound(line)
