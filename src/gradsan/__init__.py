"""A sanitizer for PyTorch autograd. The public names load on first use, so importing gradsan costs nothing."""

from importlib import import_module

TYPE_CHECKING = False  # importing typing would slow every watched interpreter's start
if TYPE_CHECKING:
    from gradsan.capture.freeze import freeze, thaw
    from gradsan.capture.watcher import Watcher, watch
    from gradsan.errors import GradsanError, InplaceError
    from gradsan.findings import Finding

__all__ = ["Finding", "GradsanError", "InplaceError", "Watcher", "freeze", "thaw", "watch"]

_HOMES = {
    "Finding": "gradsan.findings",
    "GradsanError": "gradsan.errors",
    "InplaceError": "gradsan.errors",
    "Watcher": "gradsan.capture.watcher",
    "freeze": "gradsan.capture.freeze",
    "thaw": "gradsan.capture.freeze",
    "watch": "gradsan.capture.watcher",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradsan' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
