"""Looks at the gradients that single nodes send on, while what they saved is still there.

The first steps probe the nodes that saved something, and so does the rest of a backward once a value is not finite.
Otherwise `choosing` decides. On a device the result is left there, and read only if a leaf's gradient is bad.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradsan.detectors.nonfinite.capture import choosing, finite, singular
from gradsan.detectors.nonfinite.events import Reading
from gradsan.engine import compat
from gradsan.engine.program import stacks
from gradsan.engine.program.graph import MOST_NODES, Node, nodes_below
from gradsan.engine.program.stacks import Stack
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.shared.node_lines import MOST_SAVES, NodeLines
from gradsan.engine.signals import node_saves
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.storage_log import Save
from gradsan.engine.values.quiet import quiet
from gradsan.model.events import SavedBy
from gradsan.source.op_lines import op_name

Key = tuple[int, str]  # a node's sequence number and name, as holding the node would hold its graph
_Gradients = Sequence[Tensor | None]

_FINITE = Reading((True,) * 16)
# While all is finite, far fewer nodes are looked at than `MOST_NODES`, which is too many for a thread's stack of 1 MiB.
_MOST_CAREFUL_SAVES, _MOST_NODES_WHILE_FINITE = 600, 1500
_ALARMS_OF_ONE_LINE = 3  # in a row; a line that goes on past this makes a value that the program masks or cleans


def key_of(node: Node) -> Key:
    return node._sequence_nr(), node.name()


def name_of(node: Node) -> str:
    """The op or the Function, as users write it."""
    name: str = node.name()
    return name.removesuffix("Backward") if isinstance(node, BackwardCFunction) else op_name(name)


class Probes:
    def __init__(self, session: Session, on: Subscriptions, lines: NodeLines) -> None:
        self._session = session
        self.readings: dict[Key, tuple[Stack, Reading]] = {}  # of the latest backward
        self.is_alarmed = False  # a value was not finite, so the saves are looked at too
        self.chooser = choosing.Chooser(session.saves)
        self.earliest_bad_save: Stack | None = None  # among the nodes that were too many to probe
        self._is_running = self._creates_graph = self._is_thorough = self._forward_is_bad = False
        self._nodes_seen = self._asked = 0
        self._running: dict[Key, list[Tensor]] = {}
        self._unread: list[tuple[Key, Stack, list[list[Tensor]]]] = []
        self._alarms: Counter[Any] = Counter()
        self.raised_alarm: set[Any] = set()  # the lines that did in the latest backward
        self._harmless: set[Any] = set()
        on.listen(lines.noted, self._choose)
        on.listen(session.saves.unpacking, self._unpacking)

    def begin(self, call: Backward, *, thorough: bool, loss_is_bad: bool) -> None:
        """Starts on a backward of the program's own."""
        # A graph that grows over many calls would otherwise get more nodes looked at than PyTorch can free.
        if not (call.creates_graph and self._creates_graph):
            self._nodes_seen = MOST_NODES if call.keeps_graph and self._asked > MOST_NODES else 0
        self._creates_graph, self._is_running = call.creates_graph, True
        self.readings, self._asked, self.earliest_bad_save = {}, 0, None
        self.is_alarmed = self._forward_is_bad = loss_is_bad
        if self._alarms:
            self._alarms = Counter({line: self._alarms[line] for line in self.raised_alarm})
            self.raised_alarm = set()
        if thorough or loss_is_bad:
            self._probe_everything()

    def found_no_harm(self) -> None:
        """The backward has left all gradients finite."""
        self._harmless |= self.raised_alarm

    def end(self) -> None:
        self._is_running, self._running, self._unread, self._is_thorough = False, {}, [], False
        self.chooser.release()

    def read_devices(self) -> None:
        """Fetches what the probes left on a device."""
        for key, stack, totals in self._unread:
            self.readings[key] = stack, Reading(tuple(all(map(finite.is_finite, each)) for each in totals))

    def reading_of(self, node: Node, key: Key) -> tuple[Stack | None, Reading]:
        """What is known of a node of the latest backward, and its stack if it has one."""
        if key in self.readings:
            stack, reading = self.readings[key]
        elif held := self.chooser.held.get(key[0]):
            (stack, tensors, _), reading = held, Reading()
            self._read_operands(node, reading, self.chooser.fields(stack, key[1]), tensors)
        else:
            return None, Reading()
        is_known = self._harmless and stacks.identity(stack) in self._harmless
        return stack, replace(reading, was_harmless=True) if is_known else reading

    def read_before_backward(self, roots: Sequence[Tensor]) -> None:
        """Reads what the nodes of a graph have saved, although no backward will run them."""
        by_node: dict[int, list[Save]] = {}
        for save in self._session.saves.live():
            if save.holder is SavedBy.NODE:
                by_node.setdefault(save.sequence - 1, []).append(save)
        self.readings, self.earliest_bad_save, self._forward_is_bad = {}, None, True
        for node in nodes_below(roots):
            if saves := by_node.get(node._sequence_nr()):
                self.readings[key_of(node)] = saves[0].stack, (reading := Reading())
                choosing.probe(saves)
                self._read_operands(
                    node, reading, node_saves.fields_of(self._session.saves, node), [save.tensor for save in saves]
                )

    def _probe_everything(self) -> None:
        self._is_thorough = True
        live = self._session.saves.live()
        choosing.probe(live if self._forward_is_bad else live[-MOST_SAVES:])

    def _choose(self, saves: Sequence[Save]) -> None:
        if self._is_thorough:
            choosing.probe(saves)
        else:  # a reentrant checkpoint's graph is gone before its gradients are checked
            self.chooser.choose(saves, may_hold=not self._session.backward.running)

    def _unpacking(self, save: Save, tensor: Tensor) -> None:
        if not (save.wanted and self._is_running):
            return
        self._asked += 1
        try:
            if self._may_probe(save) and (node := compat.current_node()) is not None:
                self._probe(node, save, tensor)
            elif self._forward_is_bad and (values := finite.bad_values(tensor)) and not values.is_like_a_mask:
                self.earliest_bad_save = save.stack
        except Exception as error:
            self._session.watchers.failed("probing a node for NaNs", error)

    def _may_probe(self, save: Save) -> bool:
        if self.is_alarmed:
            return self._nodes_seen < MOST_NODES
        is_needless = self._asked > _MOST_CAREFUL_SAVES and self.chooser.is_surely_plain(save.stack)
        return self._nodes_seen < _MOST_NODES_WHILE_FINITE and not is_needless

    def _probe(self, node: Node, save: Save, tensor: Tensor) -> None:
        key, stack = key_of(node), save.stack
        made_at = key[0] - key[1].endswith("CopySlices")  # which wraps the node before it
        if save.sequence <= made_at and save.holder is not SavedBy.RECOMPUTATION:
            return  # an input of a checkpoint, unpacked by the first node that needs it to run again
        is_function = isinstance(node, BackwardCFunction)
        if (saved := self._running.get(key)) is None:
            self._nodes_seen += 1
            if not (self.chooser.learn(node, key[1], stack) or self._is_thorough):
                return
            saved = self._running[key] = []
            handle: list[Any] = []
            handle.append(node.register_hook(partial(self._ran, key, stack, handle)))
        if not is_function:
            saved.append(tensor)
        elif self.is_alarmed and (values := finite.values_of(tensor)):  # compiled code frees its saves as it goes
            operands = self.readings.setdefault(key, (stack, Reading()))[1].saved
            operands[str(len(operands))] = values

    def _ran(self, key: Key, stack: Stack, handle: list[Any], gradients: _Gradients, given: _Gradients) -> None:
        handle.pop().remove()
        saved = self._running.pop(key, None)
        try:
            if saved is None:
                return
            if not self._is_thorough and not _can_wait(gradients):
                with quiet():
                    self._unread.append((key, stack, [finite.totals(gradient) for gradient in gradients]))
            elif not self.is_alarmed and finite.seem_finite(gradients):
                self.readings[key] = stack, _FINITE
            else:
                self._inspect(key, stack, gradients, given, saved)
        except Exception as error:
            self._session.watchers.failed("probing a node for NaNs", error)

    def _inspect(self, key: Key, stack: Stack, gradients: _Gradients, given: _Gradients, saved: list[Tensor]) -> None:
        earlier = self.readings.get(key, (stack, _FINITE))[1]
        reading = Reading(tuple(map(finite.is_finite, gradients)), dict(earlier.saved))
        self.readings[key] = stack, reading
        if all(reading.gradients) and not self.is_alarmed:
            return
        node = compat.current_node()
        self._read_operands(node, reading, node_saves.fields_of(self._session.saves, node), saved)
        if not reading.singularity and choosing.needs_gradients(node) and all(map(finite.is_finite, given)):
            reading.singularity = singular.by_gradients(name_of(node), gradients)
        if not self.is_alarmed:
            self._raise_alarm(stacks.identity(stack))

    def _read_operands(self, node: Node, reading: Reading, fields: Sequence[str], tensors: list[Tensor]) -> None:
        named = dict(zip(fields, tensors, strict=True)) if len(fields) == len(tensors) else {}
        with quiet():
            reading.saved |= {name: values for name, each in named.items() if (values := finite.values_of(each))}
            self._forward_is_bad |= any(values.nan or values.plus_inf for values in reading.saved.values())
            dense = {name: each for name, each in named.items() if finite.is_dense(each)}
            reading.singularity = singular.singularity(
                node, op_name(node.name()), dense, may_overflow=self._forward_is_bad
            )

    def _raise_alarm(self, line: object) -> None:
        self._alarms[line] += line not in self.raised_alarm
        self.raised_alarm.add(line)
        if self._alarms[line] <= _ALARMS_OF_ONE_LINE:
            self.is_alarmed = True
            self._probe_everything()


def _can_wait(gradients: _Gradients) -> bool:
    """Whether reading the gradients now holds up no device."""
    return all(gradient is None or (type(gradient) is Tensor and gradient.is_cpu) for gradient in gradients)
