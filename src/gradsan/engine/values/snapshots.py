"""A tensor's values at one moment: a copy while the memory limit allows, else a fingerprint. Use under `quiet`."""

import ctypes
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor, UntypedStorage

from gradsan.engine import compat
from gradsan.engine.values import memory
from gradsan.engine.values.quiet import quiet
from gradsan.model.events import Change

_SAMPLE_SIZE = 4096
_SMALL = 1 << 16  # bytes
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Budget:
    """The bytes that copies may take, and those that they do."""

    limit: int = 0
    used: int = 0


class Snapshot:
    """A copy or a fingerprint of a tensor's values, or nothing if the tensor could not be read."""

    values: Tensor | None = None
    _fingerprint: list[Tensor] | None = None
    _sample: Tensor | None = None
    _size = 0

    def __init__(self, tensor: Tensor, budget: Budget, *, limited: bool = True) -> None:
        self._budget = budget
        self.shape = None if tensor.is_nested else tensor.shape
        if memory.is_ordinary(tensor):
            pieces = [tensor]
        elif memory.is_readable(tensor):
            pieces = _pieces(tensor := tensor.detach())
        else:
            return
        size = sum([piece.nbytes for piece in pieces])
        if budget.used + size <= budget.limit or not limited:
            self.values = _copy(tensor)
            self._size = size
            budget.used += size
        else:
            self._fingerprint = _fingerprint(pieces)
            self._sample = _sample(pieces[-1])

    def __del__(self) -> None:
        self._budget.used -= self._size

    @property
    def over_limit(self) -> bool:
        return self._fingerprint is not None

    def is_surely_unchanged(self, tensor: Tensor) -> bool:
        """A quick test that needs no `quiet`. False says nothing."""
        return False

    def differs(self, tensor: Tensor) -> bool:
        """Whether the tensor is known to hold other values now. Waits for its device."""
        if not memory.is_readable(tensor):
            return False
        if self.values is not None:
            return not all(map(same, memory.parts(self.values), memory.parts(tensor)))
        if self._fingerprint is None:
            return False
        reshaped = self.shape is not None and tensor.shape != self.shape
        return reshaped or not all(map(same, self._fingerprint, _fingerprint(_pieces(tensor))))

    def change(self, tensor: Tensor) -> Change | None:
        """How it differs, if it does."""
        if not self.differs(tensor):
            return None
        if self.values is not None:
            return difference(self.values, tensor)
        assert self._sample is not None
        moved = difference(self._sample, _sample(_pieces(tensor)[-1])) or Change(total=self._sample.numel())
        return replace(moved, sampled=True)


class SmallSnapshot(Snapshot):
    """The bytes that a small tensor spans, in memory that PyTorch cannot free. Using it runs no operator."""

    def __init__(self, tensor: Tensor, size: int, budget: Budget) -> None:
        self._place = address, _, self.shape, _ = _place_of(tensor)
        self._memory = _bytes_type(size).from_address(address)
        self._budget, self._size, self._bytes = budget, size, self._memory.raw
        budget.used += size

    @classmethod
    def of(cls, tensor: Tensor, storage: UntypedStorage, budget: Budget) -> "SmallSnapshot | None":
        """None for any other tensor, and once the budget is spent."""
        if compat.function_mode_is_on() or storage.resizable() or not (memory.has_plain_keys(tensor) and tensor.is_cpu):
            return None
        size = tensor.nbytes if tensor.is_contiguous() else memory.Window.of(tensor).span * tensor.itemsize
        return cls(tensor, size, budget) if 0 < size <= _SMALL and budget.used < budget.limit else None

    def is_surely_unchanged(self, tensor: Tensor) -> bool:
        if compat.function_mode_is_on() or _place_of(tensor) != self._place:
            return False  # and the old memory may be gone
        return self._memory.raw == self._bytes

    @cached_property
    def values(self) -> Tensor:  # type: ignore[override]
        _, dtype, shape, strides = self._place
        with quiet():
            return torch.frombuffer(bytearray(self._bytes), dtype=dtype).clone().as_strided(shape, strides)


def _place_of(tensor: Tensor) -> tuple[int, torch.dtype, torch.Size, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@lru_cache(maxsize=256)
def _bytes_type(size: int) -> "type[ctypes.Array[ctypes.c_char]]":
    return ctypes.c_char * size


def _pieces(tensor: Tensor) -> list[Tensor]:
    return [memory.unexpanded(piece) for piece in memory.parts(tensor)]


def stand_in(snapshot: Snapshot | None, tensor: Tensor) -> Tensor:
    """The old values, or without them some others, which still show whether a gradient depends on the tensor."""
    if snapshot and snapshot.values is not None:
        return snapshot.values
    if tensor.is_floating_point() or tensor.is_complex():
        return 0.37 - 1.5 * tensor
    return ~tensor if tensor.dtype is torch.bool else tensor.roll(1)


def same(old: Tensor, new: Tensor) -> bool:
    """Bit for bit, so that NaN equals NaN."""
    return _alike(old, new) and torch.equal(_bits(old), _bits(new))


def difference(old: Tensor, new: Tensor) -> Change | None:
    for before, after in zip(memory.parts(old), memory.parts(new.detach()), strict=False):
        if not _alike(before, after):
            return Change(reshaped=True)
        if not same(before, after):
            changed = int((_bits(before) != _bits(after)).sum())
            before, after = _numbers(before), _numbers(after)
            largest, scale = (float(values.abs().nan_to_num(0).max()) for values in (after - before, before))
            return Change(min(changed, before.numel()), before.numel(), largest, scale)
    return None


def _alike(old: Tensor, new: Tensor) -> bool:
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _copy(tensor: Tensor) -> Tensor:
    """Keeps the strides where that is cheap: kernels round by layout, and compiled graphs assert it."""
    if memory.is_ordinary(tensor) or not memory.is_dense(tensor) or tensor.is_contiguous():
        return tensor.clone()
    compact = memory.unexpanded(tensor)
    if compact.is_contiguous() or memory.Window.of(compact).span > 4 * compact.numel():
        copy = compact.clone()
    else:
        window = memory.Window.of(compact)
        copy = compact.as_strided((window.span,), (1,)).clone().as_strided(window.shape, window.strides)
    return copy if compact is tensor else copy.expand(tensor.shape)


def _bits(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.int_repr()
    tensor = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.element_size()])


def _numbers(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.is_complex() or tensor.dtype is torch.float64 else tensor.float()


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Flat, with no copy if the tensor is a permutation of a contiguous one."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).reshape(-1)


def _fingerprint(pieces: list[Tensor]) -> list[Tensor]:
    """Wrapping sums of the bits over rows and over columns, which a reordering changes too."""
    sums = []
    for piece in pieces:
        flat = _in_memory_order(_bits(piece))
        width = max(math.isqrt(len(flat)), 1) | 1
        body, rest = flat[: len(flat) // width * width].view(-1, width), flat[len(flat) // width * width :]
        sums += [body.sum(0, dtype=flat.dtype), body.sum(1, dtype=flat.dtype), rest.clone()]
    return sums


def _sample(piece: Tensor) -> Tensor:
    return _in_memory_order(piece)[:: piece.numel() // _SAMPLE_SIZE | 1].clone()
