"""What backward gets when it asks for a save that was touched, and whether that is a fault."""

from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from gradsan.detectors.inplace.capture import rerun_node
from gradsan.detectors.inplace.capture.function_reads import FunctionReads
from gradsan.detectors.inplace.capture.reporter import Found
from gradsan.detectors.inplace.capture.to_events import Examiner
from gradsan.detectors.inplace.events import saved_as
from gradsan.engine import compat
from gradsan.engine.program import graph, stacks
from gradsan.engine.program.graph import Node
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.signals import node_saves
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.storage_log import Save
from gradsan.engine.values.quiet import quiet
from gradsan.engine.values.snapshots import stand_in
from gradsan.model.errors import InplaceError
from gradsan.model.events import SavedBy


class Judge:
    def __init__(self, session: Session, on: Subscriptions, examiner: Examiner, functions: FunctionReads) -> None:
        self._session, self._examiner, self._functions = session, examiner, functions
        self._reporter = examiner.reporter
        self._reruns: WeakKeyDictionary[Backward, int] = WeakKeyDictionary()
        on.listen(session.saves.judges, self._value_for_backward)

    def _value_for_backward(self, save: Save, live: Tensor) -> Tensor:
        tripped = save.has_tripped(live)
        if tripped and (call := self._session.backward.current()) and (right := _copy_of(save)) is not None:
            found = self._reporter.passed_by(call).get(_lines_of(save, call), ())
            self._reporter.add(call, found)
            if found:
                return right
        with ExitStack() as later, quiet():  # a mode can be entered only once `quiet` has put the others back
            return self._judge(save, self._as_pytorch_sees(save, live), tripped, later)

    def _judge(self, save: Save, live: Tensor, tripped: bool, later: ExitStack) -> Tensor:
        snapshot = save.snapshot
        blamed = [cause for cause in save.causes if not cause.excused] if save.causes else [save]
        if not tripped and not (blamed and snapshot and snapshot.differs(live)):
            return live
        found = self._examiner.examine(save, blamed, live, tripped)
        if not found:  # the team accepts this fault
            if tripped:
                raise RuntimeError(save.sentence(live))
            return live
        right = snapshot.values if snapshot else None
        if tripped and snapshot and snapshot.over_limit and not snapshot.differs(live):  # only the version tripped
            right, found = live, [each._replace(why_no_copy="") for each in found]
        call = self._session.backward.current()
        if call is None:  # the program reads the save by hand
            if watch := self._session.watchers.current():
                watch.take(each.finding for each in found)
            raise _error(found)
        handed_out = live if right is None else right
        if tripped or all(self._reporter.is_confirmed(call, each.finding) for each in found):
            self._reporter.add(call, found)
            if tripped and (right is None or not call.watch.config.keep_going):
                self._session.watchers.tell([self._add_faults_ahead], call)
                raise _error(found)
            if tripped and call.step and _copy_of(save) is not None:
                self._reporter.passed_by(call)[_lines_of(save, call)] = found
            return handed_out
        self._reruns[call] = self._reruns.get(call, 0) + 1
        if self._reruns[call] > graph.MOST_NODES:
            many = f"past {graph.MOST_NODES:,} harmless changes in one backward"
            self._session.watchers.blind_spot(f"{many}, the rest were not checked")
            return live
        if rerun_node.is_possible(node := compat.current_node()):
            report = partial(self._reporter.add, call, found)
            rerun_node.afterwards(self._session.saves, node, save, live, stand_in(snapshot, live), report)
        elif (reads := self._functions.of(node)) and handed_out.shape == live.shape:
            later.callback(reads.unpacked, save, handed_out, stand_in(None, live) if right is None else live, found)
        else:
            self._reporter.add(call, found)
        return handed_out

    def _add_faults_ahead(self, call: Backward) -> None:
        """Finds the faults of the nodes that are yet to run, without running backward on.

        PyTorch stops here, and a program that catches the error must find its gradients and its graph as PyTorch
        leaves them.
        """
        saves, running = self._session.saves, compat.current_node()
        for node in sorted(graph.nodes_below(call.roots), key=lambda node: -node._sequence_nr()):
            for _, save in list(node_saves.suspects_of(saves, node)):
                if save.holder is not SavedBy.NODE or not (node is running or compat.will_run_node(node)):
                    continue
                live = self._as_pytorch_sees(save, save.tensor, node)
                if not (tripped := save.has_tripped(live)):
                    can_tell = node is not running and rerun_node.is_possible(node) and not save.retired
                    if not (can_tell and save.snapshot and save.snapshot.differs(live)):
                        continue
                    if not rerun_node.depends_on(saves, node, save, live, stand_in(save.snapshot, live)):
                        continue
                self._reporter.add(call, self._examiner.examine(save, [save], live, tripped, node))

    def _as_pytorch_sees(self, save: Save, live: Tensor, node: Node = None) -> Tensor:
        """The values that plain PyTorch would use. It follows `.data = …` on an input, and not on an output."""
        if (
            save.rebound is None
            or saved_as(node_saves.field_of(self._session.saves, node or compat.current_node(), save)) == "output"
        ):
            return live
        return save.rebound


def _copy_of(save: Save) -> Tensor | None:
    """The old values of a save to which nothing more unusual than a write has happened."""
    return (
        save.snapshot.values if save.snapshot and save.rebound is None and not (save.causes or save.outside) else None
    )


def _lines_of(save: Save, call: Backward) -> Hashable:
    return stacks.identity(save.stack), tuple([write.key for write, _ in save.writes()]), call.line


def _error(found: list[Found]) -> InplaceError:
    return InplaceError(found[0].sentence, [each.finding for each in found])
