"""`freeze`: raise at the line of any later write."""

import sys
from typing import TypeVar
from weakref import ref

from torch import Tensor

from gradsan.capture import installation, ledgers, memory, stacks
from gradsan.capture.ledgers import Frozen
from gradsan.capture.quiet import quiet
from gradsan.capture.selftest import require_supported_torch

T = TypeVar("T", bound=Tensor)


def freeze(tensor: T) -> T:
    """Make any later write to the tensor, also through a view or `.data`, raise `InplaceError`. Returns the tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"gradsan.freeze takes a tensor, not {type(tensor).__name__}")
    require_supported_torch()
    stack = stacks.stack_of(sys._getframe(1))
    with quiet():
        base = ref(memory.base_of(tensor))
        for part in memory.parts(tensor):
            installation.WRITES.acquire()
            ledger = ledgers.ledger_of(part.untyped_storage())
            ledger.frozen.append(Frozen(memory.Window.of(part), base, stack))
            ledgers.frozen_ledgers.add(ledger)
    return tensor


def thaw(tensor: T) -> T:
    """Undo `freeze`. Returns the tensor."""
    with quiet():
        for part in memory.parts(tensor):
            frozen = ledgers.ledger_of(part.untyped_storage()).frozen
            for record in [record for record in frozen if record.window == memory.Window.of(part)]:
                frozen[:] = [other for other in frozen if other is not record]
                installation.WRITES.release()
    return tensor
