"""`torch.cond`, `flex_attention` and ops on script objects dispatch in Python, and raise on an unknown key."""

from collections.abc import Callable
from typing import Any

import torch

from gradsan.capture.internals import KEY
from gradsan.capture.patching import Patches


def install(patches: Patches) -> None:
    ops: Any = torch._ops
    # Not undone: it changes nothing while the key is off, and other threads may still have it on.
    if KEY not in ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS:
        ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(KEY)
        for operator in ops._higher_order_ops.values():
            operator.fallthrough(KEY)
    patches.wrap(ops.TorchBindOpOverload, "_fallthrough_keys", _with_our_key)


def _with_our_key(original: Callable[[object], list[object]], operator: object) -> list[object]:
    return [*original(operator), KEY]
