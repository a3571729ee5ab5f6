"""Running gradsan's own tensor ops out of everyone's sight."""

import torch

from gradsan.engine import compat


class quiet:
    """Inside, ops reach no autograd graph, mode, transform, tracer or watcher."""

    __slots__ = ("_guards", "_had_grad", "_tracing")

    def __enter__(self) -> None:
        kinds = [compat.no_torch_function, compat.no_watching_or_tracing]
        if torch.is_inference_mode_enabled():
            kinds.insert(0, compat.no_inference_mode)  # backward can't take a copy that was made in it
        if compat.dispatch_modes():
            kinds.append(compat.no_dispatch_modes)
        if compat.transforms_are_on():
            kinds.append(compat.no_transforms)
        self._guards = []
        for kind in kinds:  # one at a time: some act when they are made, and each restores what it found
            self._guards.append(guard := kind())
            guard.__enter__()
        self._tracing, self._had_grad = compat.tracing_state(), torch.is_grad_enabled()
        if self._tracing:
            compat.set_tracing_state(None)
        compat.set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        compat.set_grad_enabled(self._had_grad)
        if self._tracing:
            compat.set_tracing_state(self._tracing)
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def is_unobserved() -> bool:
    """Whether an op that only reads a plain tensor can do without `quiet`."""
    return not (compat.dispatch_modes() or compat.function_mode_is_on() or compat.tracing_state())


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()`, unseen by dispatch modes. The alias shares the tensor's memory and version, and not its graph."""
    hidden = compat.dispatch_modes() and not compat.dispatch_keys(tensor).has(compat.PYTHON_KEY)
    if hidden and not compat.proxy_mode():  # a tracer would take it for a constant
        with compat.no_torch_dispatch():
            return tensor.detach()
    return tensor.detach()


def without_graph(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is a leaf, and else an alias, which does not keep its graph alive."""
    # Asking a view whether it is a leaf rebuilds its history, or raises, once its base has been written.
    has_graph = tensor.requires_grad and (not tensor.is_leaf if (base := tensor._base) is None else base.requires_grad)
    return alias_of(tensor) if has_graph else tensor
