"""Which nodes are looked at while all is finite: those of the lines whose op can be singular.

A line's op is learnt when it first runs. A probe costs more than a tiny op, so such an op's saves are held until
backward ends, and are read only if a gradient has turned out bad.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from weakref import ref

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradsan.detectors.nonfinite.capture import singular
from gradsan.engine import compat
from gradsan.engine.program.graph import Node
from gradsan.engine.program.stacks import Stack
from gradsan.engine.signals import node_saves
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.storage_log import BY_NODE, Save, alive
from gradsan.engine.values.memory import PLAIN
from gradsan.source.op_lines import op_name
from gradsan.source.owners import Owner, owner

_TINY, _MOST_HELD = 4 << 10, 256 << 10  # bytes, for one node and for one backward
_PROBED_OPAQUE = 4  # tiny nodes in one backward, of those that need their gradients read
_NODES_OF_ONE_CALL = 32
_op_name = cache(op_name)

# A node's stack and tensors, and its saves weakly, as a save that lives means a node that has not run.
Held = tuple[Stack, list[Tensor], list[ref[Save]]]


def probe(saves: Iterable[Save]) -> None:
    """Has backward tell of these saves when it unpacks them."""
    for save in saves:
        save.suspect = save.wanted = True


class Chooser:
    """Knows each line by its place: the address of the instruction that saved."""

    def __init__(self, saves: Saves) -> None:
        self._saves = saves
        self.held: dict[int, Held] = {}  # by the node's sequence number
        self.has_met_a_new_line = False
        # The stacks are kept so that the addresses are not used again.
        self._plain: dict[int, Stack] = {}
        self._singular: dict[int, Stack] = {}
        self._opaque: set[int] = set()  # see `needs_gradients`
        self._kernels: set[int] = set()  # gradsan's own, from which all in-place ops save
        self._nodes_met: Counter[int] = Counter()
        self._fields: dict[tuple[int, str], tuple[str, ...]] = {}  # by the place and the node's name

    def choose(self, saves: Sequence[Save], *, may_hold: bool) -> None:
        """Holds or probes the saves of each line that is not known to be plain. This runs at every step."""
        plain, kernels = self._plain, self._kernels
        by_node: dict[int, tuple[int, list[Save]]] = {}
        for save in saves:
            stack = save.stack
            while (place := id(stack[0]) + stack[1]) in kernels and stack[2]:
                stack = stack[2]
            if place not in plain:
                by_node.setdefault(save.sequence - 1, (place, []))[1].append(save)
        room, opaque_left = _MOST_HELD * may_hold, _PROBED_OPAQUE
        for number, (place, own) in reversed(by_node.items()):
            if opaque_left and place in self._opaque:
                opaque_left -= 1
            elif place in self._singular and (size := _bytes_held_by(own)) <= _TINY and size < room:
                self.held[number] = own[0].stack, [save.tensor for save in own], list(map(ref, own))
                room -= size
                continue
            probe(own)

    def release(self) -> None:
        """Lets go after a backward. The nodes that may still run get a probe."""
        for _, _, saves in self.held.values():
            if saves[0]() is not None:
                probe(alive(saves))
        self.held, self.has_met_a_new_line = {}, False

    def learn(self, node: Node, name: str, stack: Stack) -> bool:
        """Notes the op of a running node's line. Returns whether it can be singular."""
        place, is_opaque = self._place(stack), needs_gradients(node)
        can_be_singular = is_opaque or _op_name(name) in singular.PROBED
        self._nodes_met[place] += 1
        if (place, name) not in self._fields:
            self.has_met_a_new_line = True
            self._fields[place, name] = node_saves.fields_of(self._saves, node)
            self._opaque |= {place} if is_opaque else set()
            if can_be_singular or place in self._singular:  # one call may make several nodes
                self._singular[place] = stack
                self._plain.pop(place, None)
            else:
                self._plain[place] = stack
        return can_be_singular

    def is_surely_plain(self, stack: Stack) -> bool:
        return (place := self._place(stack)) in self._plain and self._nodes_met[place] > _NODES_OF_ONE_CALL

    def fields(self, stack: Stack, name: str) -> tuple[str, ...]:
        """`node_saves.fields_of` a node that has run."""
        return self._fields.get((self._place(stack), name), ())

    def _place(self, stack: Stack) -> int:
        while owner(stack[0].co_filename) is Owner.GRADSAN and stack[2]:
            self._kernels.add(id(stack[0]) + stack[1])
            stack = stack[2]
        return id(stack[0]) + stack[1]


def needs_gradients(node: Node) -> bool:
    """Whether what the node saved does not tell its slope."""
    return isinstance(node, BackwardCFunction) or _op_name(node.name()) in singular.BY_GRADIENTS


def _bytes_held_by(saves: list[Save]) -> int:
    """Too many for a save that cannot be held for its node: it is recomputed, offloaded, or has no plain storage."""
    size = 0
    for save in saves:
        if not (save.holder is BY_NODE and type(tensor := save.tensor) in PLAIN and compat.has_storage(tensor)):
            return _MOST_HELD
        size += tensor.untyped_storage().nbytes()
    return size
