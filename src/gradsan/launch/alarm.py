"""Memory that the launcher shares with every watched process, for what cannot be written to a file.

Its room on disk is taken before the program starts. Having it mapped also marks a process as reached.
"""

import mmap
import os

NAME = "gradsan-alarm"
SIZE = 1 << 18


class Alarm:
    """Holds one reason why something was lost, and with it one finding."""

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, NAME), "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), SIZE)

    @classmethod
    def create(cls, folder: str) -> "Alarm":
        with open(os.path.join(folder, NAME), "wb") as file:
            file.write(bytes(SIZE))
        return cls(folder)

    def sound(self, reason: str, finding: str = "") -> None:
        """Stores the reason, and the finding's JSON if it fits.

        The first alarm stays, unless only a later one has a finding.
        """
        earlier_reason, earlier_finding = self.read()
        finding = finding if len(finding) < SIZE // 2 else ""
        text = f"{' '.join(reason.split())}\n{finding}\0".encode(errors="replace")
        if not earlier_reason or (finding and not earlier_finding):
            self._memory[: len(text)] = text

    def read(self) -> tuple[str, str]:
        """The reason and the finding's JSON. Each is empty if there is none."""
        reason, _, finding = self._memory[: self._memory.find(b"\0", 0)].decode(errors="replace").partition("\n")
        return reason, finding

    def close(self) -> None:
        self._memory.close()
