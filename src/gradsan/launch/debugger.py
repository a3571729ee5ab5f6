"""In a watched process: pdb at an offending write, for `run --pdb`."""

import pdb
import sys
from types import FrameType

from gradsan.findings import Finding


def stop_at(frame: FrameType, finding: Finding) -> None:
    debugger = pdb.Pdb(stdout=sys.stderr, nosigint=True)
    debugger.reset()
    debugger.interaction(frame, None)
