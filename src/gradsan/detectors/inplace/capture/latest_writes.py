"""The latest write to memory on which no save rests. PyTorch may refuse a view of that memory much later."""

from sys import _getframe
from types import FrameType
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from gradsan.engine.program import stacks
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.signals.operators import Operator
from gradsan.engine.signals.storage_log import Write
from gradsan.engine.values import memory
from gradsan.model.events import Channel

_STEP = Operator("step", Channel.STEP)
_MOST_ASKED_FOR = 10_000  # a program that never calls backward must get its fast writes too


class LatestWrites:
    """Notes each optimizer's line, the writes that a kernel looks at anyway, and at first all that have a view."""

    def __init__(self, session: Session, on: Subscriptions) -> None:
        self._session, self._noted = session, 0
        self._by_storage: WeakKeyDictionary[UntypedStorage, tuple[stacks.Stack, Operator, int]] = WeakKeyDictionary()
        self._steps: WeakKeyDictionary[Optimizer, Write] = WeakKeyDictionary()
        session.saves.tells_aliased_writes = True
        on.at_end(self._stop_asking)
        on.listen(session.writes.landed, self._note)
        on.listen(session.steps.updating, self._note_step)
        on.listen(session.backward.careful_steps_ended, self._stop_asking)

    def to(self, tensor: Tensor) -> Write | None:
        """The write that gave the tensor its present version, or else the step of the optimizer that trains it."""
        for storage in memory.storages(tensor):
            if (noted := self._by_storage.get(storage)) and noted[2] == memory.version_of(tensor):
                return Write((), noted[0], noted[1].name, noted[1].channel, (0, 0))
        steps = list(self._steps.items())
        return next((write for optimizer, write in steps if _trains(optimizer, tensor)), None)

    def _note(self, targets: list[Tensor], operator: Operator, frame: FrameType) -> None:
        for target in targets:
            if type(target) in memory.PLAIN and memory.is_dense(target):
                self._by_storage[target.untyped_storage()] = stacks.stack_of(frame), operator, memory.version_of(target)
        self._noted += 1
        if self._noted == _MOST_ASKED_FOR:
            self._stop_asking()

    def _note_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._steps:
            self._steps[optimizer] = self._session.writes.describe(None, None, _STEP, _getframe())

    def _stop_asking(self) -> None:
        self._session.saves.tells_aliased_writes = False


def _trains(optimizer: Optimizer, tensor: Tensor) -> bool:
    """Compares memory, as FSDP gives the optimizer views of its flat parameter."""
    own = memory.storages(tensor)
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return any(storage in own for weight in weights for storage in memory.storages(weight))
