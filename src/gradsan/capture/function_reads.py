"""Whether a custom Function's gradients depend on a tensor that has changed.

Its backward may have side effects, so it can't be run twice, as `probe` runs other nodes. It runs once, shadowed.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradsan.capture import backward, faults, snapshots
from gradsan.capture.backward import Found
from gradsan.capture.ledgers import Save
from gradsan.capture.quiet import quiet
from gradsan.capture.shadow import Shadow

_UNFOLLOWED = "backward used the changed values outside PyTorch's operators"


class _Thread(threading.local):
    reads: "Reads | None" = None


_thread = _Thread()


class Reads:
    """Of one backward. `opaque` says that it may read memory where no mode sees it."""

    def __init__(self, ctx: Any, *, opaque: bool) -> None:
        self.ctx, self.opaque = ctx, opaque
        self._shadow: Shadow | None = None
        self._scope = ExitStack()
        self._unpacked: dict[Save, list[Found]] = {}

    def run(self, call: Callable[[], Any], attributes: list[Save]) -> Any:
        """Run backward, which may read these `ctx` attributes, and return its gradients with their faults undone."""
        outer, _thread.reads = _thread.reads, self
        try:
            with self._scope:
                for save in attributes:
                    with quiet():
                        old = snapshots.stand_in(save.snapshot, save.tensor)
                    self._follow(save, save.tensor, old)
                gradients = call()
        finally:
            _thread.reads = outer
        return gradients if self._shadow is None else self._settle(self._shadow, gradients, attributes)

    def unpacked(self, save: Save, handed_out: Tensor, other: Tensor, found: list[Found]) -> None:
        """Report `found` if backward would give other gradients for `other` than for what it was handed."""
        self._unpacked[save] = found
        self._follow(save, handed_out, other)

    def _follow(self, save: Save, tensor: Tensor, other: Tensor) -> None:
        self._shadow = self._shadow or self._scope.enter_context(Shadow())
        self._shadow.assume(tensor, other, save)

    def _settle(self, shadow: Shadow, gradients: Any, attributes: list[Save]) -> Any:
        found = [each for save in shadow.unfollowed | shadow.stored for each in self._unpacked.get(save, ())]
        for save in attributes:
            if save in shadow.unfollowed:
                found += [each._replace(why_no_copy=_UNFOLLOWED) for each in self._examine(save)]

        def right_gradient(gradient: Tensor) -> Tensor:
            right, causes = shadow.other_values(gradient) or (gradient, ())
            found.extend(each for save in causes for each in self._unpacked.get(save, ()))
            of_attributes = [each for save in causes if save not in self._unpacked for each in self._examine(save)]
            mixed = any(save in self._unpacked for save in causes)  # then neither run had only right values
            found.extend(each._replace(why_no_copy=_UNFOLLOWED) if mixed else each for each in of_attributes)
            return right if of_attributes else gradient

        gradients = tree_map_only(Tensor, right_gradient, gradients)
        if running := backward.current():
            faults.report(running, found)
        return gradients

    @staticmethod
    def _examine(save: Save) -> list[Found]:
        with quiet():
            return faults.examine(save, [save], save.tensor)


def of(node: Any) -> Reads | None:
    reads = _thread.reads
    return reads if reads and reads.ctx is node and not reads.opaque else None
