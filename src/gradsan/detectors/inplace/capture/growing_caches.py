"""A checkpointed function that adds to a cache finds it longer when it runs again, and its recomputation fails."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch.utils.checkpoint
from torch import OutOfMemoryError, Tensor

from gradsan.detectors.inplace.diagnose import failures
from gradsan.detectors.inplace.events import TensorName
from gradsan.engine.program import stacks
from gradsan.engine.program.tensor_holders import held_by
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.shared import errors
from gradsan.engine.signals.backward import Backward
from gradsan.model.errors import FaultError
from gradsan.model.findings import Frame


class _Call:
    """One checkpointed call. It holds only what PyTorch holds for the recomputation."""

    def __init__(self, caches: "GrowingCaches", function: object, args: object, stack: stacks.Stack) -> None:
        self.caches, self.function, self.stack = caches, function, stack
        self.args = [arg for arg in args if not isinstance(arg, Tensor)] if isinstance(args, tuple) else args

    def forward_ended(self, saved: Sequence[object]) -> None:
        pass

    def recomputing(self, scope: ExitStack, *_: object) -> None:
        self.caches.latest = self


class GrowingCaches:
    """Looks at what the function can reach only once its recomputation has failed."""

    def __init__(self, session: Session, on: Subscriptions) -> None:
        self._session = session
        self.latest: _Call | None = None
        on.listen(session.checkpoint_begins, lambda *call: _Call(self, *call))
        on.listen(session.backward.finished, self._forget)
        on.listen(session.backward.failed, self._explain)

    def _forget(self, call: Backward) -> None:
        self.latest = None

    def _explain(self, call: Backward, error: BaseException) -> None:
        failed, self.latest = self.latest, None
        if failed and not call.is_explained and _is_from_a_recomputation(error):
            held = list(held_by([(failed.function, "", ()), (failed.args, "", ())]))
            state = (TensorName(each.name, near) for each in held for near in each.near or [Frame("", 0)])
            called_at, used_at = stacks.resolve(failed.stack), stacks.resolve(call.stack)
            passed = [Frame(entry.tb_frame.f_code.co_filename, 0) for entry in errors.entries_of(error)]
            if finding := failures.growing_cache(set(state), called_at, used_at, passed):
                errors.mark_explained(error)
                self._session.watchers.report(finding, error)
        call.is_explained |= errors.is_explained(error)


def _is_from_a_recomputation(error: BaseException) -> bool:
    files = (entry.tb_frame.f_code.co_filename for entry in errors.entries_of(error))
    is_own_kind = isinstance(error, FaultError | OutOfMemoryError) or not isinstance(error, Exception)
    return not is_own_kind and torch.utils.checkpoint.__file__ in files
