"""Turning live objects into the plain events that `diagnose` reads, once for each distinct fault."""

from collections.abc import Iterable
from functools import partial
from types import FrameType

from torch import Tensor
from torch.nn import Module

from gradsan.detectors.inplace.capture.carried_graphs import CarriedGraphs, Surroundings
from gradsan.detectors.inplace.capture.numpy_writes import NumpyWrites
from gradsan.detectors.inplace.capture.reporter import Found, Reporter
from gradsan.detectors.inplace.events import Fault, ModuleInfo, WriteEvent
from gradsan.engine import compat
from gradsan.engine.program import hidden_lines, stacks
from gradsan.engine.program.graph import Node
from gradsan.engine.program.naming import Names
from gradsan.engine.session import Session
from gradsan.engine.signals import node_saves
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.storage_log import Save, Write
from gradsan.engine.values import memory
from gradsan.model.events import Channel, SavedBy


class Examiner:
    """Describes the saves that have been written."""

    def __init__(self, session: Session, reporter: Reporter, numpy_writes: NumpyWrites, carried: CarriedGraphs) -> None:
        self.reporter = reporter
        self._session, self._numpy_writes, self._carried = session, numpy_writes, carried

    def examine(
        self, save: Save, blamed: list[Save], live: Tensor, tripped: bool = False, node: Node = None
    ) -> list[Found]:
        """What to report if `node`, or else the running one, uses `save`: a finding for each save to blame."""
        found = []
        call = self._session.backward.outermost()
        for culprit in blamed:
            tensor = live if culprit is save else culprit.unpack()
            writes = _relevant_writes(culprit, tensor, tripped)
            again = culprit is not save and any(storage in memory.storages(live) for storage in memory.storages(tensor))
            saved_again = save.stack if again else None  # the op that saves the changed tensor itself, when recomputed
            signature = (
                stacks.identity(culprit.stack),
                culprit.name,
                stacks.identity(saved_again),
                tripped,
                tuple(write.key for write, _ in writes),
                call and call.line,
            )
            describe = partial(self._fault, culprit, tensor, writes, tripped, call, node, saved_again)
            if finding := self.reporter.once(signature, describe, (write for write, _ in writes)):
                if culprit.outside:
                    self._numpy_writes.note_fault(culprit.stack, located=bool(writes))
                found.append(Found(finding, culprit.sentence(tensor), self._why_no_copy(culprit)))
        return found

    def _why_no_copy(self, save: Save) -> str:
        if save.snapshot and save.snapshot.over_limit:
            limit = self._session.saves.budget.limit
            return f"a copy would have passed the memory limit for copies, {limit / 2**20:g} MiB (`copy-limit`)"
        return "" if save.snapshot and save.snapshot.values is not None else "no copy could be made before the write"

    def _fault(
        self,
        save: Save,
        live: Tensor,
        writes: list[tuple[Write, int]],
        tripped: bool,
        call: Backward | None,
        node: Node,
        saved_again: stacks.Stack | None,
    ) -> Fault:
        node = node or compat.current_node()  # only now; see `graph.MOST_NODES`
        names = names_around(self._session, call.frame if call else None, [write for write, _ in writes])
        change = save.snapshot.change(live) if save.snapshot else None
        only_reshaped = bool(writes) and all(write.channel is Channel.RESHAPE for write, _ in writes)
        by_node = save.holder in (SavedBy.NODE, SavedBy.HOOKS, SavedBy.RECOMPUTATION)
        tensor = names.tensor_info(live, gradient=save.holder is SavedBy.ENGINE)
        around = self._carried.around(call, node, live) if call and tensor.kind != "tensor" else Surroundings()
        return Fault(
            saved_at=hidden_lines.resolve(save.stack),
            writes=tuple(write_event(self._session, names, write, count) for write, count in writes),
            used_at=stacks.resolve(call.stack if call else None),
            tensor=tensor,
            holder=save.holder,
            node=node.name() if node is not None else "",
            field=node_saves.field_of(self._session.saves, node, save) if by_node else save.name,
            requires_grad=live.requires_grad or save.source != id(live),
            versions=(save.version, live._version if tripped else save.version),
            silent=not tripped,
            change=change,
            intact=only_reshaped or (change is None and save.snapshot is not None and memory.is_readable(live)),
            outside=save.outside,
            rebound_name=save.holder is SavedBy.CHECKPOINT and not writes and not save.outside,
            saved_again_at=stacks.resolve(saved_again),
            carried_from=around.carried_from,
            graph_holders=around.graph_holders,
            observed=around.observed,
            step=call.step if call else 0,
        )


def _relevant_writes(save: Save, live: Tensor, tripped: bool) -> list[tuple[Write, int]]:
    """The writes that reached the saved values, or moved their version."""
    writes = sorted(save.writes(), key=lambda counted: counted[0].order)
    if not memory.is_dense(live):
        return writes
    low, high = memory.Window.of(live).extent
    return [
        (write, count)
        for write, count in writes
        if (tripped and write.bumps_version)
        or write.channel is Channel.REBIND
        or (write.extent[0] < high and low < write.extent[1] and write.channel is not Channel.RESHAPE)
    ] or writes


def names_around(session: Session, frame: FrameType | None, writes: Iterable[Write]) -> Names:
    """The program's names as seen from a frame, also for the modules that were running at these writes."""
    return session.names(frame, [module for write in writes for module in _running(write)])


def write_event(session: Session, names: Names, write: Write, count: int = 1) -> WriteEvent:
    modules = tuple(
        ModuleInfo(
            type(module).__name__,
            names.path_of(module),
            vars(module).get("inplace") is True,
            stacks.resolve(session.built_at.get(module)),
        )
        for module in _running(write)
    )
    frames = hidden_lines.resolve(write.stack)
    return WriteEvent(
        frames, write.op, write.channel, count, write.bumps_version, write.detached, modules, write.optimizer
    )


def _running(write: Write) -> list[Module]:
    return [module for known in write.modules if (module := known()) is not None]
