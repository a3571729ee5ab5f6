"""Explaining PyTorch's own error, for saves that gradsan's hooks did not see.

Those are saves under `torch.func`, which refuses hooks, and saves from before the watch.
"""

import math
import re
from collections import deque
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from gradsan.capture import backward, faults, memory, stacks, writes
from gradsan.capture.ledgers import Write
from gradsan.capture.naming import Names
from gradsan.capture.operators import Operator
from gradsan.capture.patching import Patches
from gradsan.capture.quiet import quiet
from gradsan.diagnose.events import Fault
from gradsan.errors import PYTORCH_SENTENCE, InplaceError
from gradsan.findings import TensorInfo

_DETAILS = re.compile(r"\[([\d, ]*)\]\].* is at version (\d+); expected version (\d+)")


class Recent(NamedTuple):
    write: Write
    memory: tuple[int, ...]
    version: int  # after the write
    numel: int  # of the whole tensor, if a view of it was written


recent_writes: deque[Recent] | None = None  # kept only while hooks are refused


def install(patches: Patches) -> None:
    backward.on_pytorch_error.append(_explain)
    patches.on_undo(backward.on_pytorch_error.clear)
    patches.on_undo(lambda: keep_writes(False))


def keep_writes(keep: bool) -> None:
    global recent_writes
    recent_writes = deque(maxlen=1024) if keep else None


def remember(targets: list[Tensor], operator: Operator, frame: FrameType) -> None:
    recent = recent_writes
    with quiet():
        for target in targets if recent is not None else ():
            whole = target if target._base is None else target._base
            where = tuple(storage._cdata for storage in memory.storages(target))
            write = writes.describe(None, None, operator, frame)
            write.bumps_version = True
            recent.append(Recent(write, where, writes.version_of(target), whole.numel()))  # type: ignore[union-attr]


def _explain(error: RuntimeError, call: backward.Backward) -> None:
    message = str(error)
    details = _DETAILS.search(message)
    # Ours lack PyTorch's hint: they are reported already, or ignored.
    if isinstance(error, InplaceError) or not (message.startswith(PYTORCH_SENTENCE) and details and "Hint:" in message):
        return
    shape, now, saved = tuple(map(int, re.findall(r"\d+", details[1]))), int(details[2]), int(details[3])
    names = Names(call.frame)
    events = tuple(names.write_event(write) for write in _writes_between(saved, now, shape))
    fault = Fault(
        (), events, stacks.resolve(call.stack), TensorInfo(shape=shape), versions=(saved, now), step=call.step
    )
    if finding := faults.once((stacks.identity(call.stack), message), lambda: fault):
        call.add(backward.Found(finding, message, "the save was not seen"))


def _writes_between(saved: int, now: int, shape: tuple[int, ...]) -> list[Write]:
    """The error names no tensor, so take the latest one that reached its version, and had its size if one did."""
    recent = list(recent_writes or ())
    numel = math.prod(shape)
    reached = [each for each in reversed(recent) if each.version == now]
    last = next((each for each in reached if each.numel == numel), reached[0] if reached else None)
    by_version = {each.version: each.write for each in recent if last and each.memory == last.memory}
    return list({write.key: write for version, write in by_version.items() if saved < version <= now}.values())
