"""Where a tensor's values live."""

from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from gradsan.engine import compat

PLAIN = (Tensor, torch.nn.Parameter)
_UNSHARED = 2  # the references to a storage from one tensor and from the storage's Python object


def storages(tensor: Tensor) -> list[UntypedStorage]:
    if type(tensor) in PLAIN:
        try:
            return [tensor.untyped_storage()]
        except (NotImplementedError, RuntimeError):
            pass
    with compat.no_torch_function():
        return [part.untyped_storage() for part in parts(tensor)]


def aliases_in(storage: UntypedStorage) -> int:
    """How many tensors lie in the storage besides one."""
    return compat.storage_use_count(storage._cdata) - _UNSHARED  # type: ignore[no-any-return]


def parts(tensor: Tensor) -> list[Tensor]:
    """The tensors with a storage that hold this one's values: itself, or what it wraps."""
    if is_dense(tensor):
        return [tensor]
    if compat.is_transformed(tensor):
        return parts(compat.unwrap_transformed(tensor))
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for member in inner if isinstance(member, Tensor) for part in parts(member)]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout is not torch.strided or tensor.is_nested:
        return [] if tensor.is_mkldnn else [tensor.detach().values()]
    return [tensor] if compat.has_storage(tensor) else []


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is a run of bytes that can be read, as most are. It is a quick test for the general cases."""
    if not has_plain_keys(tensor):
        return False
    end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    return tensor.is_contiguous() and bool(end <= tensor.untyped_storage().nbytes())


def has_plain_keys(tensor: Tensor) -> bool:
    """Whether it is dense, of no subclass, and neither conjugated nor wrapped."""
    return type(tensor) in PLAIN and compat.dispatch_keys(tensor) in compat.PLAIN_KEYS


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is a strided window on its storage."""
    if has_plain_keys(tensor):
        return True
    wrapped = (
        compat.is_transformed(tensor)
        or not compat.has_storage(tensor)
        or (type(tensor) not in PLAIN and _dispatches_in_python(tensor))
    )
    return tensor.layout is torch.strided and not (wrapped or tensor.is_nested or tensor.is_quantized)


def is_readable(tensor: Tensor) -> bool:
    """False where a read would crash: meta and fake tensors, and storage that was freed, as FSDP frees it."""
    pieces = parts(tensor)
    return bool(pieces) and all(
        not piece.is_meta
        and (type(piece) in PLAIN or not _dispatches_in_python(piece))
        and _end_of(piece) <= piece.untyped_storage().nbytes()
        for piece in pieces
    )


def _dispatches_in_python(tensor: Tensor) -> bool:
    return bool(compat.dispatch_keys(tensor).has(compat.PYTHON_KEY))


def _end_of(tensor: Tensor) -> int:
    if tensor.is_contiguous() and (size := tensor.nbytes):
        return int(tensor.storage_offset()) * tensor.itemsize + size
    return Window.of(tensor).extent[1]


class Window(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Window":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 0 if 0 in self.shape else 1 + sum(map(mul, self.shape, self.strides)) - sum(self.strides)

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte and the one past the last."""
        span = self.span
        return (self.offset * self.dtype.itemsize, (self.offset + span) * self.dtype.itemsize) if span else (0, 0)


def version_of(tensor: Tensor) -> int:
    """The count of writes that PyTorch's own check goes by, or -1 for an inference tensor, which has none."""
    try:
        if type(tensor) in PLAIN:
            return tensor._version
        with compat.no_torch_function():
            return tensor._version
    except RuntimeError:
        return -1


def is_pytorchs_own(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether PyTorch allocated this memory on the CPU, and has not marked it as shared with NumPy."""
    if storage.resizable() or storage.is_shared():
        return True
    with compat.no_torch_function(), compat.no_torch_dispatch():
        return type(tensor) in PLAIN and tensor.is_pinned()


def base_of(tensor: Tensor) -> Tensor:
    """What a view is a view of, and any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_same_window(tensor: Tensor, other: Tensor) -> bool:
    same_storage = is_dense(tensor) and is_dense(other) and tensor.untyped_storage() is other.untyped_storage()
    return same_storage and Window.of(tensor) == Window.of(other)


def unexpanded(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` adds."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def overlap(first: Window, second: Window) -> bool:
    """Whether two windows on one storage have an element in common."""
    (low, high), (other_low, other_high) = first.extent, second.extent
    if high <= other_low or other_high <= low:
        return False
    if first.dtype.itemsize != second.dtype.itemsize:
        return True
    start = min(first.offset, second.offset)
    marks = torch.zeros(max(high, other_high) // first.dtype.itemsize - start, dtype=torch.bool, device="cpu")
    unexpanded(marks.as_strided(first.shape, first.strides, first.offset - start)).fill_(True)
    return bool(marks.as_strided(second.shape, second.strides, second.offset - start).any())
