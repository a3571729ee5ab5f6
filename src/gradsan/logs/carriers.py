"""In a run of the source: the variable through which a backward gets into a freed graph, and the cure that fits."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.detectors.freed_graph.events import Cure
from gradsan.logs.recording import Access, Pass, RecordingRun
from gradsan.source import files
from gradsan.static.graph import CallPath, Node, calls_to
from gradsan.static.tape import ancestors

_WITHOUT_GRAPH = (b".detach", b".data", b".size", b".shape", b".item")


@dataclass(frozen=True)
class Carrier:
    """A stored tensor through which the `second` backward gets into the graph that the `first` freed."""

    run: RecordingRun
    node: Node  # the newest that both backward calls run
    store: Access
    first: Pass
    second: Pass
    sure: bool

    @property
    def repeats(self) -> bool:
        """Whether the two backward calls are rounds of one loop."""
        return _lines(self.first.at) == _lines(self.second.at)

    @property
    def cure(self) -> Cure:
        after_first, after_second = self._steps_after(self.first), self._steps_after(self.second)
        if self.repeats and self._is_stored_again():
            return Cure.CUT_STATE
        if self.repeats:
            if after_first == {False} and self._has_another_loss():
                return Cure.DETACH_IN_FIRST
            return Cure.MAKE_CONSTANT if self.first.accumulates else Cure.KEEP_GRAPH
        if self.continuation:
            return Cure.RESTART_SUM
        if True in after_first:
            return Cure.DETACH_IN_SECOND if after_second == {False} else Cure.COMPUTE_AGAIN
        return Cure.DETACH_IN_FIRST if after_first else Cure.KEEP_GRAPH

    @property
    def continuation(self) -> CallPath | None:
        """Where the first loss is added to after its backward."""
        stores = (store for store in self.run.stores if store.passes == self.second.number)
        added = (s.at for s in stores if s.name == self.store.name and not s.nodes.isdisjoint(self.second.nodes))
        return next(added, None) if self.node in self.first.roots else None

    def use_in(self, made: Pass) -> CallPath | None:
        """The last line that takes the variable, with its graph, into the loss of that pass."""
        for read in reversed(self.run.reads):
            if self.node in read.nodes and read.passes <= made.number and read.name == self.store.name:
                result = next((s for s in self.run.stores if s.order > read.order and s.passes == read.passes), None)
                flows = not result.nodes.isdisjoint(made.nodes) if result else read.passes == made.number
                rest = files.lines(read.at.file)[read.at.node.lineno - 1].encode()[read.at.node.end_col_offset :]
                if flows and not rest.startswith(_WITHOUT_GRAPH):
                    return read.at
        return None

    def _steps_after(self, made: Pass) -> set[bool]:
        """For each optimizer that steps before the next backward: whether the tensor comes from its weights."""
        leaves = {node.leaf for node in ancestors([self.node], sure_only=False)}
        optimizers = (optimizer for _, optimizer, passes in self.run.steps if passes == made.number + 1)
        return {any(p.memory in leaves for p in each.parameters) for each in optimizers if each.parameters}

    def _is_stored_again(self) -> bool:
        """Whether the assignment runs in each round, as against once before the loop."""
        again = (store for store in self.run.stores if _lines(store.at) == _lines(self.store.at))
        return any(0 < store.passes - self.store.passes <= self.second.number - self.first.number for store in again)

    def _has_another_loss(self) -> bool:
        others = (made for made in self.run.tape.passes if _lines(made.at) != _lines(self.first.at))
        return any(self.node in made.nodes for made in others)


def carriers_into(run: RecordingRun, second: Pass) -> Iterator[Carrier]:
    """One for each node at which the pass gets from new nodes to old ones, if a freed one may lie behind it."""
    new = [node for node, earlier in second.nodes.items() if not earlier]
    for node in dict.fromkeys([*second.roots, *(parent for child in new for parent in child.parents)]):
        if not (earlier := second.nodes.get(node)):
            continue
        surely = _freed_behind(run, node, second, sure=True)
        first = surely or _freed_behind(run, node, second, sure=False)
        if not first and any(each.op for each in ancestors([node], sure_only=False)):
            first = earlier  # an op that saves only a number has been freed too
        if first and (store := _store_of(run, node, first, second)):
            sure = bool(surely) and (node in second.roots or any(node in c.parents and c.sure for c in new))
            yield Carrier(run, node, store, first, second, sure)


def _freed_behind(run: RecordingRun, start: Node, second: Pass, sure: bool) -> Pass | None:
    passes = (run.tape.freed_by.get(node, second) for node in ancestors([start], sure_only=sure))
    return max((made for made in passes if made.number < second.number), key=lambda made: made.number, default=None)


def _store_of(run: RecordingRun, node: Node, first: Pass, second: Pass) -> Access | None:
    """The last assignment of the old tensor to the variable from which the second pass's code reads it."""
    repeats = _lines(first.at) == _lines(second.at)
    turn = _next_round(run, first) if repeats else None
    before = [s for s in run.stores if (s.order < turn if turn else s.passes <= first.number)]
    after = [r for r in run.reads if (r.order >= turn if turn else r.passes > first.number)]
    # What is kept may be computed from the node and not used before, as an RNN's last state is.
    unused = {each for store in before for each in store.nodes if each in second.nodes and not second.nodes[each]}
    derived = {each for each in unused if node in ancestors([each], sure_only=False)}
    for nodes in ([] if repeats else [{node}]) + [{node, *derived}]:
        if stores := [store for store in before if nodes & store.nodes]:
            names = [_last_name(read) for read in after if nodes & read.nodes]
            found = next((s for name in names for s in reversed(stores) if _last_name(s) == name), stores[-1])
            return _tensor_behind(run, node, found, before)
    return None


def _tensor_behind(run: RecordingRun, node: Node, found: Access, before: list[Access]) -> Access:
    """A loader or a dataset only wraps the tensor that has the graph."""
    if node.op or node in run.tape.freed_by or any(tensor.known for tensor in found.tensors):
        return found
    behind = set(ancestors([node], sure_only=False))
    return next((s for s in reversed(before) if s.nodes & behind and any(t.known for t in s.tensors)), found)


def _next_round(run: RecordingRun, first: Pass) -> int | None:
    """The order of the first store or read, after the pass, that is at a place which had run before it."""
    accesses = sorted((*run.stores, *run.reads), key=lambda access: access.order)
    seen = {_lines(access.at) for access in accesses if access.passes == first.number}
    return next((each.order for each in accesses if each.passes > first.number and _lines(each.at) in seen), None)


def _lines(at: CallPath) -> tuple[ast.AST, ...]:
    return tuple(call.node for call in calls_to(at))


def _last_name(access: Access) -> str:
    return access.name.rpartition(".")[2]
