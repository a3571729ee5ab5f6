"""FSDP frees a weight's storage after forward and fills it again for backward. That refill is no fault."""

from collections.abc import Callable
from typing import Any

from torch import UntypedStorage

from gradsan.capture import ledgers
from gradsan.capture.patching import Patches


def install(patches: Patches) -> None:
    patches.wrap(UntypedStorage, "resize_", _resize)


def _resize(original: Callable[..., Any], storage: UntypedStorage, size: int) -> Any:
    if size == 0 or storage.nbytes() == 0:
        ledgers.file_saves()
        with ledgers.lock:
            ledgers.ledger_of(storage).retire()
    return original(storage, size)
