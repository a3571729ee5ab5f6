"""Sharing the stack of saved-tensor hooks with the program. Only the top pair runs, and some features refuse any."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from sys import _getframe
from typing import Any, cast
from weakref import ref

from torch import Tensor, UntypedStorage

from gradsan.engine import compat
from gradsan.engine.patching import Patches, transparent
from gradsan.engine.program import stacks
from gradsan.engine.signals.hub import Signals
from gradsan.engine.signals.operators import tensors_in
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.storage_log import Save, log_of
from gradsan.engine.values import memory
from gradsan.model.events import SavedBy

_MODIFIED_BY_HOOK = (
    "A saved tensor pack hook is modifying its input in place. Tensors provided as input to pack hook cannot be "
    "modified by in-place operations as this can lead to unexpected side-effects. Please open an issue if you need to "
    "perform in-place operations on the input to a pack hook."
)


class HookedSave(Save):
    """A save under the program's own hooks. It holds only what they keep, or offloading would save no memory."""

    packed: Any
    unpack_hook: Callable[[Any], Tensor]
    storage: ref[UntypedStorage] | None = None
    window: memory.Window
    siblings: list[bool]  # non-empty once a save under the same hooks has been written

    def unpack(self) -> Tensor:
        tensor = self.unpack_hook(self.packed)
        if self.siblings:
            self.tensor = tensor  # running the node again must not call the hook again
        storage = self.storage() if self.storage else None
        if self.snapshot and not (self.causes or id(tensor) == self.source or storage in memory.storages(tensor)):
            self.snapshot = None  # the hook made a copy
        return tensor

    def tensor_on(self, storage: UntypedStorage) -> Tensor:
        self.siblings[:] = [True]
        return self.window.on(storage)

    def hand_over(
        self, saves: Saves, tensor: Tensor, pack: Callable[[Tensor], Any], unpack: Any, siblings: list[bool]
    ) -> None:
        self.holder, self.suspect, self.unpack_hook, self.siblings = SavedBy.HOOKS, True, unpack, siblings
        self.packed = pack(tensor)
        kept = list(tensors_in(self.packed))
        with compat.no_torch_function():
            storage = tensor.untyped_storage() if memory.is_dense(tensor) else None
            if storage is not None and (not kept or any(own is storage for t in kept for own in memory.storages(t))):
                self.storage, self.window = ref(storage), memory.Window.of(tensor)
                saves.track(self, tensor)
                saves.file_pending()
            else:
                for observer in tuple(saves.observers):
                    observer(self)
                self.snapshot = self.snapshot if self.causes else None
        del self.tensor


def install(signals: Signals, patches: Patches) -> None:
    saves = signals.saves
    patches.replace(saves, "is_installed", True)
    patches.callback(setattr, saves, "hooks_refused", False)
    patches.callback(saves.full_collections.restore)
    patches.adapt(compat.PUSH_HOOKS, _push_wrapped, saves)
    patches.adapt(compat.POP_HOOKS, _pop_wrapped, saves)
    patches.adapt(compat.TOP_HOOKS, _top_foreign, saves)
    patches.adapt(compat.DISABLE_HOOKS, _step_aside, signals)
    patches.adapt(compat.ENABLE_HOOKS, _step_back, saves)
    patches.adapt(compat.HOOKS_ON_ONE, _register_on_one, saves)


def push_own(saves: Saves, undo: ExitStack) -> None:
    """Sets gradsan's hooks on the calling thread, unless it has them."""
    if saves.thread.has_hooks:
        return
    theirs = compat.top_saved_hooks(True)
    compat.push_saved_hooks(*(_wrapped(saves, *theirs) if theirs else saves.hooks))
    saves.thread.has_hooks, saves.thread.foreign_hooks = True, int(bool(theirs))
    undo.callback(_pop_own, saves, threading.get_ident())


def _pop_own(saves: Saves, thread: int) -> None:
    if threading.get_ident() == thread:
        if not saves.thread.stepped_aside:
            compat.pop_saved_hooks()
        saves.thread.has_hooks = saves.thread.stepped_aside = False


def _wrapped(saves: Saves, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> tuple[Any, Any]:
    siblings: list[bool] = []

    def pack_and_watch(tensor: Tensor) -> Save:
        save = HookedSave.of(tensor, stacks.stack_of(_getframe(1)))
        save.hand_over(saves, tensor, pack, unpack, siblings)
        return save

    wrapper: Any = transparent(pack_and_watch)
    wrapper.theirs = pack, unpack
    return wrapper, saves.hooks[1]


def _push_wrapped(saves: Saves, original: Callable[..., None], pack: Any, unpack: Any) -> None:
    watched = pack is saves.hooks[0] or getattr(unpack, "watches_itself", False)
    original(*((pack, unpack) if watched else _wrapped(saves, pack, unpack)))
    saves.thread.foreign_hooks += 1


def _pop_wrapped(saves: Saves, original: Callable[[], None]) -> None:
    original()
    saves.thread.foreign_hooks -= 1


def _top_foreign(saves: Saves, original: Callable[[bool], Any], ignore_tracing: bool) -> Any:
    """Shows the program's top pair, and not ours, to compilation and selective checkpointing."""
    top = original(ignore_tracing)
    return None if not top or top[0] is saves.hooks[0] else getattr(top[0], "theirs", top)


def _step_aside(signals: Signals, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Takes our hooks off while `torch.func` runs, which raises if any are set."""
    saves = signals.saves
    signals.switch.resume()  # no save would end a pause
    try:
        original(*args, **kwargs)
    except RuntimeError:
        if saves.thread.foreign_hooks or saves.thread.stepped_aside:
            raise
        compat.enable_saved_hooks()
        compat.pop_saved_hooks()
        saves.thread.stepped_aside = True
        original(*args, **kwargs)
        saves.hooks_refused = True
        if "torch.func" in str(args):
            signals.watchers.blind_spot(
                "inside torch.func transforms, only the faults that PyTorch raises were checked"
            )


def _step_back(saves: Saves, original: Callable[[], None]) -> None:
    original()
    if saves.thread.stepped_aside:
        saves.thread.stepped_aside = False
        saves.hooks_refused = False
        compat.push_saved_hooks(*saves.hooks)


def _register_on_one(saves: Saves, original: Callable[..., None], saved: Any, pack: Any, unpack: Any) -> None:
    """Hands one save over to the program's hooks. PyTorch takes one pair, and ours would count as that one."""
    try:
        save = saved.data
    except (AttributeError, RuntimeError):
        save = None
    if type(save) is not Save:
        return original(saved, pack, unpack)
    saves.file_pending()
    for storage in memory.storages(save.tensor):
        log_of(storage).forget(save)
    save.__class__ = HookedSave
    tensor = save.tensor.detach()
    version = tensor._version
    cast(HookedSave, save).hand_over(saves, tensor, pack, unpack, [])
    if tensor._version != version:
        raise RuntimeError(_MODIFIED_BY_HOOK)
    return None
