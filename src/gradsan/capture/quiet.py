"""Running gradsan's own tensor ops out of everyone's sight."""

from contextlib import AbstractContextManager, ExitStack

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gradsan.capture.internals import KEY, C

_HIDDEN_FROM = C.DispatchKeySet(KEY) | C.DispatchKeySet(C._parse_dispatch_key("Tracer"))


def quiet() -> AbstractContextManager[object]:
    """Inside, ops reach no autograd graph, mode, transform, tracer or watcher."""
    guards = ExitStack()
    if torch.is_inference_mode_enabled():
        guards.enter_context(C._InferenceMode(False))  # backward can't take a copy that was made in inference mode
    if C._len_torch_dispatch_stack():
        guards.enter_context(_disable_current_modes())
    if C._are_functorch_transforms_active():
        guards.enter_context(C._DisableFuncTorch())
    if tracing := C._get_tracing_state():
        guards.callback(C._set_tracing_state, tracing)
        C._set_tracing_state(None)
    guards.enter_context(C.DisableTorchFunction())
    guards.enter_context(C._ExcludeDispatchKeyGuard(_HIDDEN_FROM))
    guards.callback(C._set_grad_enabled, torch.is_grad_enabled())
    C._set_grad_enabled(False)
    return guards


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()`, unseen by dispatch modes. The alias shares the tensor's memory and version, and not its graph."""
    hidden = C._len_torch_dispatch_stack() and not C._dispatch_keys(tensor).has(C.DispatchKey.Python)
    if hidden and not C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY):  # a tracer would take it for a constant
        with C._DisableTorchDispatch():
            return tensor.detach()
    return tensor.detach()
