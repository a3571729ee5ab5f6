"""A collective carries the thread's state, with our hooks in it, to a worker thread, which needs the GIL to drop them.

If the interpreter has begun to shut down by then, the process aborts. So a rank gives up the GIL before it exits.
"""

import atexit
import time

import torch

from gradsan.capture.patching import Patches


def install(patches: Patches) -> None:
    """Not undone, since the last collective may come just before the watch ends."""
    atexit.unregister(_let_workers_finish)
    atexit.register(_let_workers_finish)


def _let_workers_finish() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        time.sleep(0.1)
