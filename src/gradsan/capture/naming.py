"""The program's own names for its modules, parameters and buffers."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from types import FrameType
from typing import Literal

from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from gradsan.capture import memory, stacks
from gradsan.capture.ledgers import Write
from gradsan.diagnose.events import ModuleInfo, WriteEvent
from gradsan.findings import TensorInfo
from gradsan.source.owners import Owner, owner

built_at = WeakIdKeyDictionary()  # the stack of each module's constructor call


class Names:
    """Looks models up among the variables of a live stack."""

    def __init__(self, frame: FrameType | None, writes: Sequence[Write] = ()) -> None:
        self._frame = frame
        self._running = [module for write in writes for known in write.modules if (module := known()) is not None]

    def write_event(self, write: Write, count: int = 1) -> WriteEvent:
        modules = (self._module_info(module) for known in write.modules if (module := known()) is not None)
        frames = stacks.resolve(write.stack)
        return WriteEvent(
            frames, write.op, write.channel, count, write.bumps_version, write.detached, tuple(modules), write.optimizer
        )

    def tensor_info(self, tensor: Tensor, *, gradient: bool = False) -> TensorInfo:
        kind: Literal["tensor", "parameter", "buffer", "gradient"] = "gradient" if gradient else "tensor"
        name = ""
        if isinstance(tensor, Parameter) or isinstance(tensor._base, Parameter):
            kind = "parameter"
        own = {id(storage): storage for storage in memory.storages(tensor)}
        for path, module in self._paths.values():
            for member, state in (*module._parameters.items(), *module._buffers.items()):
                if state is not None and not name and any(id(storage) in own for storage in _storages(state)):
                    name, kind = _join(path, member), "parameter" if member in module._parameters else "buffer"
                    tensor = state  # a Linear saves its weight transposed
        shape = None if tensor.is_nested else tuple(tensor.shape)
        return TensorInfo(str(tensor.dtype).removeprefix("torch."), shape, str(tensor.device), name, kind)

    def _module_info(self, module: Module) -> ModuleInfo:
        path = self._paths.get(id(module), ("", module))[0]
        inplace = vars(module).get("inplace") is True
        return ModuleInfo(type(module).__name__, path, inplace, stacks.resolve(built_at.get(module)))

    @cached_property
    def _paths(self) -> dict[int, tuple[str, Module]]:
        """Each module's path from the largest model that holds it."""
        roots = {id(root): (name, root) for name, root in [*(("", module) for module in self._running), *self._roots()]}
        trees = [list(root.named_modules(prefix=name)) for name, root in roots.values()]
        return {id(module): (path, module) for tree in sorted(trees, key=len) for path, module in tree}

    def _roots(self) -> Iterator[tuple[str, Module]]:
        """The best names come last: the project's, and of those the outermost."""
        frames = list(stacks.live_frames(self._frame))
        for whose in (Owner.LIBRARY, Owner.PROJECT):
            for frame in frames:
                if owner(frame.f_code.co_filename) is whose:
                    variables = {**(frame.f_globals if whose is Owner.PROJECT else {}), **frame.f_locals}
                    if not _is_module(variables.get("self")):
                        variables |= getattr(variables.get("self"), "__dict__", {})
                    for name, value in reversed(variables.items()):
                        if _is_module(value):
                            yield "" if name == "self" else name, value


def _is_module(value: object) -> bool:
    return issubclass(type(value), Module) and "_modules" in vars(value)  # `isinstance` would wake lazy proxies


def _storages(state: Tensor) -> Sequence[object]:
    return () if hasattr(state, "materialize") else memory.storages(state)  # a lazy module's has none yet


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
