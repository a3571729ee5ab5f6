"""In `x *= 2` the dispatcher wraps 2 as a tensor, and a Python kernel receives it as a number again.

The dispatcher then refuses such a number. Each function here gets it through, with our key switched off.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from gradsan.engine import compat
from gradsan.engine.values.memory import PLAIN

NUMBERS = frozenset({int, float, bool, complex, torch.SymInt, torch.SymFloat, torch.SymBool})


def caller(qualified: str, call_operator: Callable[..., Any]) -> Callable[..., Any]:
    """Like `call_operator`, for a call that has a number in a tensor's place."""
    namespace, _, name = qualified.partition(".")[0].partition("::")
    is_method = namespace == "aten" and name.endswith("_") and compat.takes_numbers(name)
    method = getattr(compat.TensorBase, name, None) if is_method else None

    def call(*args: Any, **kwargs: Any) -> Any:
        if method and type(args[0]) in PLAIN and not compat.function_mode_is_on():
            return method(*args, **kwargs)  # quicker, where no `__torch_function__` would see the op a second time
        return inside_a_prim(call_operator, *args, **kwargs)

    return call


def inside_a_prim(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call from inside a `prims::` operator, where PyTorch wraps any number."""
    run, job, _ = _prim()
    job.call = partial(call, *args, **kwargs)
    try:
        if compat.function_mode_is_on():
            with compat.no_torch_function():
                run(compat.KEY)
        else:
            run(compat.KEY)
        return job.result
    finally:
        vars(job).clear()


@cache
def _prim() -> tuple[Any, threading.local, Any]:
    """The operator, the job that it runs on each thread, and the library that keeps it defined."""
    job = threading.local()
    library = compat.dispatch_library("FRAGMENT", "prims", "")
    library.define("gradsan_pass_numbers() -> ()")
    library.impl("gradsan_pass_numbers", compat.KEY, lambda: setattr(job, "result", job.call()), False)
    return compat.operator_overload("prims::gradsan_pass_numbers", "")[1], job, library
