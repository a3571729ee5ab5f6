"""Memory that NumPy or DLPack can write behind PyTorch's back: its saves are copied at once and compared later."""

from collections.abc import Hashable
from typing import Any
from weakref import ref

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from gradsan.capture import ledgers, line_watch, memory, session, stacks, writes
from gradsan.capture.internals import C
from gradsan.capture.ledgers import Ledger, Save
from gradsan.capture.quiet import quiet

# Weights loaded from a file look just like NumPy's memory, and copying them at every save would double a model.
_LARGEST_PARAMETER = 1 << 16

dlpack_exports: set[ref[Ledger]] = set()  # unlike sharing with NumPy, these leave the storage `resizable()`
# Holds False for the first steps, and True once memory is known to be shared. While empty, op results go unasked.
sharing: set[bool] = {False}
_suspects: dict[Hashable, bool] = {}  # by saving line: whether the writing line is still sought


def guard(save: Save, tensor: Tensor, storage: UntypedStorage) -> None:
    """For a new save of `tensor` whose storage may be shared."""
    ledger = ledgers.ledger_of(storage)
    if ref(ledger) in dlpack_exports or any(array() is not None for array in ledger.exports or ()):
        _protect([save], storage, ledger)
    elif (
        ledger.exports is None and not storage.resizable() and storage.device.type == "cpu" and not storage.is_shared()
    ):
        if _is_large_parameter(tensor):
            session.blind_spot(
                "writes from outside PyTorch to large parameters in mapped or NumPy memory were not checked"
            )
        else:
            _protect([save], storage, ledger)


def note_export(tensor: Tensor, array: Any = None, *, was_own: bool = False) -> None:
    """`array` shares the tensor's memory; without one, something does for good. `was_own`: nothing did before."""
    for storage in memory.storages(tensor):
        if storage.device.type != "cpu":
            session.blind_spot("writes by other libraries to device memory shared through DLPack were not checked")
            return
        sharing.add(True)
        ledger = ledgers.ledger_of(storage)
        if array is None:
            dlpack_exports.add(ref(ledger, dlpack_exports.discard))
        elif was_own or ledger.exports is not None:
            ledger.exports = [known for known in ledger.exports or () if known() is not None] + [ref(array)]
        ledgers.file_saves()
        if saves := [save for save in ledger.saves() if not save.outside]:
            _protect(saves, storage, ledger)


def note_fault(stack: stacks.Stack, *, located: bool) -> None:
    """If the writing line is not known for a save from here, look for it from the next save on."""
    line = stacks.identity(stack)
    if located:
        _suspects[line] = False
    elif line not in _suspects:
        _suspects[line] = True
        line_watch.extend()


def after_backward(count: int) -> None:
    if count == session.CAREFUL_BACKWARDS:
        sharing.discard(False)
        line_watch.narrow()


def reset() -> None:
    _suspects.clear()
    sharing.clear()
    sharing.add(False)
    line_watch.reset()


def _protect(saves: list[Save], storage: UntypedStorage, ledger: Ledger) -> None:
    sharing.add(True)
    with ledgers.lock, quiet():
        writes.preserve(saves, storage)
        ledger.follow(saves)
        for save in saves:
            save.outside = True
            suspected = bool(_suspects) and _suspects.get(stacks.identity(save.stack), False)
            line_watch.watch(save, storage, thoroughly=suspected)


def _is_large_parameter(tensor: Tensor) -> bool:
    with C.DisableTorchFunction():
        weight = isinstance(tensor, Parameter) or isinstance(tensor._base, Parameter)
        return weight and tensor.numel() * tensor.element_size() > _LARGEST_PARAMETER
