"""In `x *= 2` the dispatcher wraps 2 as a tensor, and a Python kernel receives it as a number again.

Redispatching refuses such a number. Each function here gets it through, with our key switched off.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from gradsan.capture.internals import KEY, C
from gradsan.capture.memory import PLAIN

NUMBERS = frozenset({int, float, bool, complex, torch.SymInt, torch.SymFloat, torch.SymBool})
_function_mode = C._is_torch_function_mode_enabled


def redispatcher(qualified: str, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Like `redispatch`, for a call that has a number in a tensor's place."""
    name, _, overload = qualified.partition(".")
    takes_numbers = name.startswith("aten::") and C._should_allow_numbers_as_tensors(name.removeprefix("aten::"))
    anew = C._get_operation_overload(name, overload)[0] if takes_numbers else None

    def call(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if anew and type(args[0]) in PLAIN and "out" not in kwargs and not _function_mode():
            return anew(*args, **kwargs)  # quicker, where no `__torch_function__` would see the op a second time
        return _inside_a_prim(partial(redispatch, keys, *args, **kwargs))

    return call


class _Job(threading.local):
    call: Callable[[], Any]
    result: Any


_job = _Job()


def _inside_a_prim(call: Callable[[], Any]) -> Any:
    """PyTorch wraps any number for as long as a `prims::` operator is being called from Python."""
    _job.call = call
    try:
        if _function_mode():
            with C.DisableTorchFunction():
                _prim()[0](KEY)
        else:
            _prim()[0](KEY)
        return _job.result
    finally:
        vars(_job).clear()


def _run_job() -> None:
    _job.result = _job.call()


@cache
def _prim() -> tuple[Any, Any]:
    """The operator, and the library that keeps it defined."""
    library = C._dispatch_library("FRAGMENT", "prims", "")
    library.define("gradsan_pass_numbers() -> ()")
    library.impl("gradsan_pass_numbers", KEY, _run_job, False)
    return C._get_operation_overload("prims::gradsan_pass_numbers", "")[1], library
