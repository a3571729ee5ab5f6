"""Running gradsan's own tensor ops out of everyone's sight."""

from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gradsan.capture.internals import KEY, C

_HIDDEN_FROM = C.DispatchKeySet(KEY) | C.DispatchKeySet(C._parse_dispatch_key("Tracer"))
_hide_from_keys = partial(C._ExcludeDispatchKeyGuard, _HIDDEN_FROM)
_leave_inference_mode = partial(C._InferenceMode, False)


class quiet:
    """Inside, ops reach no autograd graph, mode, transform, tracer or watcher."""

    __slots__ = ("_guards", "_had_grad", "_tracing")

    def __enter__(self) -> None:
        kinds = [C.DisableTorchFunction, _hide_from_keys]
        if torch.is_inference_mode_enabled():
            kinds.insert(0, _leave_inference_mode)  # backward can't take a copy that was made in it
        if C._len_torch_dispatch_stack():
            kinds.append(_disable_current_modes)
        if C._are_functorch_transforms_active():
            kinds.append(C._DisableFuncTorch)
        self._guards = []
        for kind in kinds:  # one at a time: some act when they are made, and each restores what it found
            self._guards.append(guard := kind())
            guard.__enter__()
        self._tracing, self._had_grad = C._get_tracing_state(), torch.is_grad_enabled()
        if self._tracing:
            C._set_tracing_state(None)
        C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        C._set_grad_enabled(self._had_grad)
        if self._tracing:
            C._set_tracing_state(self._tracing)
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()`, unseen by dispatch modes. The alias shares the tensor's memory and version, and not its graph."""
    hidden = C._len_torch_dispatch_stack() and not C._dispatch_keys(tensor).has(C.DispatchKey.Python)
    if hidden and not C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY):  # a tracer would take it for a constant
        with C._DisableTorchDispatch():
            return tensor.detach()
    return tensor.detach()
