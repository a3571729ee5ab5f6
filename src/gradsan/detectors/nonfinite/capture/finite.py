"""Whether tensors are finite. Nothing here is seen by the program's modes, subclasses or graph."""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite

import torch
from torch import Tensor

from gradsan.detectors.nonfinite.events import Values
from gradsan.engine import compat
from gradsan.engine.values import memory
from gradsan.engine.values.quiet import is_unobserved, quiet

_HALVES = (torch.float16, torch.bfloat16)
_REALS = frozenset({*_HALVES, torch.float32, torch.float64})
_DTYPES = _REALS | {torch.complex64, torch.complex128}
_SMALL = 1024  # elements
_UNREAD_DEVICES = ("meta", "xla", "lazy")  # reading a lazy tensor would cut the program's graph in two


def pieces(tensor: object) -> list[Tensor]:
    """The dense tensors that hold a tensor's floating-point values here, if they can be read. Use `quiet`."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES or not memory.is_readable(tensor):
        return []
    return [part for part in memory.parts(tensor) if part.dtype in _DTYPES and part.device.type not in _UNREAD_DEVICES]


def is_hidden(tensor: Tensor | None) -> bool:
    """Whether it has values, which cannot be read: it is lazy, in `float8`, or of an opaque subclass."""
    with quiet():
        return tensor is not None and not (tensor.is_meta or isinstance(tensor, compat.FakeTensor) or pieces(tensor))


def is_dense(tensor: Tensor) -> bool:
    """Whether ops can be run on it as it is, whatever its dtype. Use `quiet`."""
    is_own_part = memory.is_readable(tensor) and any(part is tensor for part in memory.parts(tensor))
    return is_own_part and tensor.device.type not in _UNREAD_DEVICES


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a gradient or a loss is real, dense and of no subclass. Quicker than `pieces`."""
    return (
        type(tensor) is Tensor
        and tensor.dtype in _REALS
        and compat.has_storage(tensor)
        and (tensor.is_cpu or tensor.is_cuda)
        and not tensor.is_nested
    )


def can_read_now() -> bool:
    """False inside a `torch.func` transform, and while a CUDA graph is captured, which a wait would break."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or compat.transforms_are_on())


def loss_in(roots: Sequence[object]) -> float | None:
    """The sum of the roots that are single numbers and can be read. None if there is none."""
    if len(roots) == 1 and type(root := roots[0]) is Tensor and is_unobserved() and is_ordinary(root):
        return root.item() if root.numel() == 1 else None
    with quiet():
        parts = [each[0] for each in map(pieces, roots) if len(each) == 1 and each[0].numel() == 1]
        numbers = [part.item() for part in parts]
    return sum(abs(each) if isinstance(each, complex) else each for each in numbers) if numbers else None


def totals(tensor: Tensor | None) -> list[Tensor]:
    """Numbers on the tensor's device that are not finite if any element is not. It does not wait. Use `quiet`."""
    return [_total(piece) for piece in pieces(tensor)]


def _total(piece: Tensor) -> Tensor:
    return piece.sum(dtype=torch.float32) if piece.dtype in _HALVES and not piece.is_cpu else piece.sum()


def is_finite(tensor: Tensor | None) -> bool:
    """Exact. A tensor that cannot be read counts as finite."""
    with quiet():
        return all(map(_is_finite, pieces(tensor)))


def _is_finite(piece: Tensor) -> bool:
    if isfinite(abs(_total(piece).item())):
        return True
    real = torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece
    return all(isfinite(end.item()) for end in real.aminmax())  # the sum alone may have overflowed


def seem_finite(tensors: Sequence[Tensor | None]) -> bool:
    """Checks many tensors with one wait for each device. Values so large that their sum overflows also fail."""
    try:
        if is_unobserved() and (total := _sum_on_cpu(tensors)) is not None:
            return isfinite(abs(total))
    except RuntimeError:  # one is sparse or batched
        pass
    return _norms_are_finite([tensor for tensor in tensors if tensor is not None])


def _sum_on_cpu(tensors: Sequence[Tensor | None]) -> complex | None:
    """None if one is elsewhere or of a subclass. Small ones are joined first, as a call costs more than a copy."""
    total: complex = 0
    small = []
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor or not tensor.is_cpu:
            return None
        if tensor.numel() <= _SMALL:
            small.append(tensor)
        else:
            total += tensor.sum().item()
    if small:
        total += (compat.flatten_dense(small) if len(small) > 1 else small[0]).sum().item()
    return total


def _norms_are_finite(tensors: list[Tensor]) -> bool:
    groups: dict[torch.device, dict[torch.dtype, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    with quiet():
        for tensor in tensors:
            for piece in (tensor,) if is_ordinary(tensor) else pieces(tensor):
                groups[piece.device][piece.dtype].append(piece)
        sums = [
            torch.stack([norm for group in by_dtype.values() for norm in compat.foreach_norm(group)]).sum()
            for by_dtype in groups.values()
        ]
        return all(isfinite(each.item()) for each in sums)


def values_of(tensor: object) -> Values | None:
    """None for a tensor that cannot be read, or has no floating-point values."""
    with quiet():
        parts = pieces(tensor)
        bad = [part.abs() if part.is_complex() else part for part in parts if not _is_finite(part)]
        counts = [sum(int(test(part).sum()) for part in bad) for test in (torch.isnan, torch.isposinf, torch.isneginf)]
        return Values(sum(part.numel() for part in parts), *counts) if parts else None


def bad_values(tensor: object) -> Values | None:
    values = values_of(tensor)
    return values if values and values.bad else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
