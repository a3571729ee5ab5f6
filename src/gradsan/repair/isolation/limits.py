"""What bounds the trials of one `gradsan fix`, and whether this system can isolate them."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gradsan.repair.isolation.plan import Ban, Ending, Plan

SEARCH_TIME = 60.0  # seconds
SYSTEMS_BAN = {"linux": Ban.LANDLOCK, "darwin": Ban.SANDBOX_EXEC}.get(sys.platform, Ban.NONE)
_TRY_TO_WRITE = 'echo changed > "$0"; read text < "$0"; echo "$text"'


@dataclass(frozen=True)
class Limits:
    ban: Ban = SYSTEMS_BAN
    search_time: float = SEARCH_TIME  # of training without a fault

    @property
    def notice(self) -> str:
        """What a user must know before the first trial."""
        if self.ban == Ban.NONE:
            return (
                "the runs are not isolated: they work in a copy of the project, but can change its large files and "
                "folders, anything outside it, and any file by its absolute path"
            )
        return "the runs cannot change your files, and what they write is discarded; their network calls are real"


def why_no_isolation() -> str:
    """Tries out the ban on a file of gradsan's own. Empty if it holds."""
    if SYSTEMS_BAN == Ban.NONE:
        return "that needs Linux or macOS"
    with tempfile.TemporaryDirectory(prefix="gradsan-") as folder:
        scratch, outside = Path(folder, "scratch").resolve(), Path(folder, "file")
        scratch.mkdir()
        outside.write_text("intact\n")
        command = ["/bin/sh", "-c", _TRY_TO_WRITE, str(outside)]
        plan = Plan(command, folder, SYSTEMS_BAN, str(scratch), str(scratch), os.getpid(), SEARCH_TIME)
        done = subprocess.run(plan.keeper_command(), stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if failure := Ending.read(plan.folder).failure:
            return failure
        if outside.read_text() != "intact\n":
            return "a write got past the ban"
        if done.stdout != (b"changed\n" if SYSTEMS_BAN == Ban.LANDLOCK else b"intact\n"):
            return f"a command does not work under the ban ({done.stderr.decode(errors='replace').strip()})"
    return ""
