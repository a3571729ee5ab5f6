"""One run of the program, patched or not: isolated, seeded, recorded, and stopped a few steps past its last fault."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from gradsan.edits.holders.project import CALLS
from gradsan.edits.patch import Patch
from gradsan.launch.launcher import launch
from gradsan.launch.outcome import Outcome
from gradsan.launch.target import Target
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding
from gradsan.render.paths import project_root
from gradsan.repair import overlay, records
from gradsan.repair.isolation import stopping
from gradsan.repair.isolation.limits import Limits
from gradsan.repair.isolation.plan import Ban, Ending, Plan, Reason
from gradsan.repair.isolation.project_copy import ProjectCopy
from gradsan.repair.isolation.scratch import remove_tree
from gradsan.settings import Settings

_SLOWEST = 10  # times the longest run so far, and a minute more, before a patched program counts as hung
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Interrupt)\b.*)", re.MULTILINE)
_OUTPUT_TAIL = 1 << 14
_REFUSALS = 3  # that are reported

# A trial is no experiment to log. What these would write to disk is discarded anyway.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}


@dataclass(frozen=True)
class Run:
    """What one trial gave."""

    patch: Patch
    outcome: Outcome
    records: records.Records
    faults: list[int]  # the backward calls that met a new fault
    error: str = ""  # why the program failed
    obstacle: str = ""  # why it was stopped before it trained
    ran_out_of_time: bool = False  # it was stopped after the search time, having met no fault
    folder: Path = Path()  # what its processes recorded

    @property
    def findings(self) -> list[Finding]:
        return self.outcome.findings

    @property
    def was_stopped(self) -> bool:
        return self.outcome.was_stopped


class Runner:
    """Runs the trials of one program. `folder` is an empty one, and the only place that they can write to."""

    def __init__(
        self, target: Target, config: Settings, steps: int, folder: Path,
        progress: Callable[[int, str], AbstractContextManager[object]], limits: Limits | None = None,
    ) -> None:  # fmt: skip
        self._target, self._config, self._steps = target, replace(config, keep_going=True), steps
        self._scratch, self._progress, self._limits = folder.resolve(), progress, limits or Limits()
        self._longest: float | None = None
        self.runs = 0

    def run(self, patch: Patch, purpose: str, faults: Iterable[int] = ()) -> Run:
        """Runs the patched program. `faults` are those of the run to compare with, to record the same steps."""
        self.runs += 1
        began = time.monotonic()
        try:
            plan = self._plan(patch, faults)
            with self._progress(self.runs, purpose):
                outcome = self._launch(plan, patch, self._environment(plan))
        except OSError as error:
            raise GradsanError(f"cannot set up a trial in {self._scratch}: {error}") from None
        ending = Ending.read(plan.folder)
        if outcome.signals or ending.reason == Reason.INTERRUPTED:
            raise KeyboardInterrupt
        if ending.reason == Reason.FAILED:
            raise GradsanError(f"a trial could not be run: {ending.failure}")
        if outcome.failures and not outcome.watched:
            raise GradsanError(outcome.failures[0])
        self._longest = max(self._longest or 0, 0 if ending.reason == Reason.HUNG else time.monotonic() - began)
        return _result(patch, outcome, plan, ending)

    def _plan(self, patch: Patch, faults: Iterable[int]) -> Plan:
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self._scratch))
        for fault in faults:
            (folder / f"{records.FAULT}{fault}").touch()
        return Plan(
            command=list(self._target.command),
            directory=os.getcwd(),
            ban=self._limits.ban,
            scratch=str(self._scratch),
            folder=str(folder),
            parent=os.getpid(),
            search_time=self._limits.search_time,
            time_limit=None if self._longest is None else _SLOWEST * self._longest + 60,
            patched=overlay.save(patch.contents, str(folder)),
        )

    def _environment(self, plan: Plan) -> dict[str, str]:
        mlflow = {"MLFLOW_TRACKING_URI": f"sqlite:///{plan.temporary / 'mlflow.db'}"}
        return {
            **_TRACKERS_OFF,
            **(mlflow if mlflow.keys() <= os.environ.keys() else {}),
            overlay.FOLDER: plan.folder,
            records.STEPS: str(self._steps),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),  # for repeatable sums
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch / "torchinductor_trials"),  # compiled once for all runs
        }

    def _launch(self, plan: Plan, patch: Patch, env: dict[str, str]) -> Outcome:
        if plan.ban == Ban.LANDLOCK:
            return self._launch_keeper(plan, self._config, env)
        copy = ProjectCopy(project_root(), plan.workspace / "copy")
        remove_tree(plan.workspace)
        copy.make(patch.contents, self._scratch)
        plan = replace(plan, command=[*map(copy.path_in_copy, plan.command)], directory=copy.path_in_copy(os.getcwd()))
        env |= {"PYTEST_ADDOPTS": os.environ.get("PYTEST_ADDOPTS", "") + " --assert=plain"}  # it skips the overlay
        config = replace(self._config, root=copy.path_in_copy(self._config.root))
        outcome = self._launch_keeper(plan, config, env, on_start="gradsan.repair.overlay:install")
        return _with_real_paths(outcome, Path(plan.folder), copy)

    def _launch_keeper(self, plan: Plan, config: Settings, env: dict[str, str], on_start: str = "") -> Outcome:
        with Path(plan.folder, "output").open("ab") as output:
            return launch(
                replace(self._target, command=plan.keeper_command()),
                config,
                env=env,
                within=plan.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                on_start=on_start,
                on_watch="gradsan.repair.recorder:start",
            )


def _with_real_paths(outcome: Outcome, folder: Path, copy: ProjectCopy) -> Outcome:
    """The outcome of a run in a copy, as if it had run in the project. Rewrites its notes of module calls likewise."""
    in_copy, real = (json.dumps(os.path.join(path, ""))[1:-1] for path in (copy.parent, copy.real_parent))
    for file in folder.glob("*" + CALLS):
        file.write_text(file.read_text().replace(in_copy, real))
    seen = [[finding.to_json() for finding in outcome.findings], outcome.sources, outcome.blind_spots]
    findings, sources, blind_spots = json.loads(json.dumps(seen).replace(in_copy, real))
    return replace(outcome, findings=[*map(Finding.from_json, findings)], sources=sources, blind_spots=blind_spots)


def _result(patch: Patch, outcome: Outcome, plan: Plan, ending: Ending) -> Run:
    folder, refusals = Path(plan.folder), ending.refusals[:_REFUSALS]
    outcome.warnings += refusals
    error = obstacle = ""
    if ending.reason == Reason.HUNG:
        error = "it did not finish"
    elif outcome.returncode:
        error = "; ".join([_last_error(folder / "output") or f"exit status {outcome.returncode}", *refusals[-1:]])
    elif ending.reason == Reason.NO_BACKWARD_IN_TIME:
        obstacle = f"the program ran no backward in {stopping.START_UP * plan.search_time:g} s; raise --search-time"
    elif ending.reason == Reason.NO_FAULT_IN_TIME:
        outcome.warnings.append(
            f"the program was stopped after {plan.search_time:g} s of training, and a fault that first appears later "
            "was not looked for; raise --search-time, or use `gradsan run`"
        )
    outcome.was_stopped = ending.reason not in (Reason.FINISHED, Reason.HUNG)
    # A fault that ends its process leaves no mark, as no backward follows it.
    last = records.last_backward_of_ended(folder)
    faults = records.faults(folder) or [max(finding.backward, last) + 1 for finding in outcome.findings]
    ran_out_of_time = ending.reason == Reason.NO_FAULT_IN_TIME
    return Run(patch, outcome, records.read(folder), faults, error, obstacle, ran_out_of_time, folder)


def _last_error(output: Path) -> str:
    """The program's last exception, or else its last line."""
    with output.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_TAIL))
        text = file.read().decode(errors="replace")
    lines: list[str] = ["", *text.strip().splitlines()[-1:], *_ERROR_LINE.findall(text)]
    return lines[-1].strip()
