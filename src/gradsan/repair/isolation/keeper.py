"""The parent of a trial's processes: starts them under the ban, and ends them all, also if `gradsan fix` is killed."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

import psutil

from gradsan.launch.process import FORWARDED, exit_as, is_running
from gradsan.repair import overlay
from gradsan.repair.isolation.plan import Ban, Ending, Plan, Reason
from gradsan.repair.isolation.scratch import remove_tree
from gradsan.repair.isolation.stopping import StopRule

_POLL = 0.02  # seconds
_MACOS_BAN = '(version 1) (allow default) (deny file-write*) (allow file-write* (subpath (param "S")) (subpath "/dev"))'


def main(plan_file: str) -> NoReturn:
    """Runs the plan's command. Exits as that did, and with 0 if it was stopped at the intended point."""
    plan = Plan.read(plan_file)
    keeper = _Keeper(plan)
    try:
        with ExitStack() as cleanup:
            ending = keeper.keep(cleanup)
    except OSError as error:
        ending = Ending(Reason.FAILED, ": ".join(filter(None, [error.filename, error.strerror])))
    except Exception as error:
        ending = Ending(Reason.FAILED, f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}")
    if keeper.is_orphan():
        remove_tree(plan.scratch)
    else:
        ending.save(plan.folder)
    exit_as(keeper.returncode if ending.reason == Reason.FINISHED else int(ending.reason == Reason.HUNG))


class _Keeper:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_interrupted = False
        self.returncode = 0

    def is_orphan(self) -> bool:
        return not psutil.pid_exists(self._plan.parent) if os.name == "nt" else os.getppid() != self._plan.parent

    def keep(self, cleanup: ExitStack) -> Ending:
        """Starts the command and waits for the trial's end. Closing `cleanup` ends its processes."""
        plan = self._plan
        self._outlive_the_parent()
        cleanup.callback(remove_tree, plan.workspace)
        plan.temporary.mkdir(parents=True)
        environment = {**os.environ, "TMPDIR": str(plan.temporary)}
        if sys.platform == "linux" and plan.ban == Ban.LANDLOCK:
            from gradsan.repair.isolation.linux import Sandbox

            sandbox = Sandbox(plan, cleanup)
            cleanup.callback(self._kill_all)
            return Ending(self._wait(sandbox.start(environment), sandbox.check), refusals=sandbox.refusals)
        ban = [] if plan.ban == Ban.NONE else ["/usr/bin/sandbox-exec", "-D", f"S={plan.scratch}", "-p", _MACOS_BAN]
        cleanup.callback(self._kill_all)
        environment["PWD"] = plan.directory
        command = subprocess.Popen([*ban, *plan.command], cwd=plan.directory, env=environment, process_group=0)
        return Ending(self._wait(command, lambda: None))

    def _outlive_the_parent(self) -> None:
        for number in FORWARDED:
            signal.signal(number, self._interrupt)
        if sys.platform != "win32":
            os.setsid()  # out of reach of a signal to the whole job
        if sys.platform == "linux":
            from gradsan.repair.isolation import libc

            libc.set_option(libc.PARENT_DEATH_SIGNAL, 0)
            libc.set_option(libc.CHILD_SUBREAPER, 1)  # a process that detaches itself stays a descendant

    def _interrupt(self, *_: object) -> None:
        self._is_interrupted = True

    def _wait(self, command: "subprocess.Popen[bytes]", check: Callable[[], None]) -> Reason:
        rule = StopRule(self._plan)
        while not (self._is_interrupted or self.is_orphan()):
            returncode = command.poll()
            check()
            self.returncode = returncode or 0
            if reason := rule.reason(None if returncode is None else {process.pid for process in self._living()}):
                return reason
            time.sleep(_POLL if returncode is None else 10 * _POLL)
        return Reason.INTERRUPTED

    def _living(self) -> list[psutil.Process]:
        """The trial's processes, parents first."""
        processes = psutil.Process().children(recursive=True)
        if sys.platform != "linux":  # there, one that detaches itself is known only by its environment
            for process in psutil.process_iter(["environ"]):
                is_ours = (process.info["environ"] or {}).get(overlay.FOLDER) == self._plan.folder
                if is_ours and process not in (psutil.Process(), *psutil.Process().parents()):
                    processes.append(process)
        return [process for process in processes if is_running(process.pid)]

    def _kill_all(self) -> None:
        """Kills the trial's processes. All are suspended first, so that none sees its child die and goes on."""
        deadline = time.monotonic() + 30  # one may be stuck in a driver
        while (processes := self._living()) and time.monotonic() < deadline:
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):  # it has ended
                        act(process)
            time.sleep(_POLL)
        psutil.wait_procs(psutil.Process().children(), timeout=0)
