"""Settings."""

from dataclasses import dataclass

from gradsan.findings import Finding


@dataclass(frozen=True)
class Config:
    keep_going: bool = False
    copy_limit: int = 2 << 30  # bytes of copies that `keep_going` may hold at once

    def ignores(self, finding: Finding) -> bool:
        """Whether the team has accepted this fault."""
        return False
