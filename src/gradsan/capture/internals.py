"""The dispatch key on which writes are watched, and untyped access to PyTorch's private interfaces."""

from functools import partial
from typing import Any

import torch

C: Any = torch._C

# A key that PyTorch keeps for its own tests. It ranks above autograd, and costs nothing while a thread has it off.
KEY_NAME = "TESTING_ONLY_GenericMode"
KEY = C._parse_dispatch_key(KEY_NAME)

watch_writes = partial(C._dispatch_tls_set_dispatch_key_included, KEY)
watching_writes = partial(C._dispatch_tls_is_dispatch_key_included, KEY)
