"""Relates a backward call's graph to the earlier calls: which of them met it, and which variables kept it since."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

from gradsan.engine.program import graph, graph_owners, stacks
from gradsan.engine.program.graph import Node
from gradsan.engine.program.graph_owners import Holder, Owners
from gradsan.model.variables import Variable
from gradsan.source.sites import shown


@dataclass(frozen=True)
class Survey:
    """What one of a line's first backward calls found before it ran."""

    reached: frozenset[int] | None  # sequence numbers; None if the graph is too large to walk
    versions: dict[int, int]  # of each leaf, by its id
    owners: Owners


@dataclass(slots=True)
class Call:
    """A backward call, in numbers only. Autograd numbers its nodes in the order in which they are made."""

    stack: stacks.Stack
    line: int
    thread: int
    number: int  # among all calls, from 1
    keeps_graph: bool
    accumulates: bool  # into `.grad`, as `autograd.grad` does not
    root: int
    next_node: int
    survey: Survey | None = None

    def is_from(self, stack: stacks.Stack) -> bool:
        """Whether the program made both calls by the same way. L-BFGS runs its closure from several lines."""
        return shown(stacks.resolve(self.stack)) == shown(stacks.resolve(stack))


class CurrentGraph:
    """The graph of the backward that is running or has just failed, as far as it can be walked."""

    def __init__(self, frame: FrameType, roots: Sequence[Any]) -> None:
        self._frame = frame
        self.roots = graph.root_nodes(roots)
        nodes = list(graph.nodes_below(roots))
        self.is_complete = len(nodes) < graph.MOST_NODES
        known = set(nodes)
        self._children = {node: [child for child, _ in node.next_functions if child in known] for node in nodes}
        self.by_number = {graph.number(node): node for node in nodes if not graph.is_leaf(node)}

    @cached_property
    def owners(self) -> Owners:
        return graph_owners.find(self._frame)

    def below(self, tops: Iterable[Node], stop: Iterable[Node] = ()) -> set[Node]:
        """The nodes that these lead to, themselves included, without going past those in `stop`."""
        return _closure(tops, self._children, set(stop))

    def above(self, bottoms: Iterable[Node]) -> set[Node]:
        """The nodes that lead to these, themselves included."""
        return _closure(bottoms, self._parents, set())

    def parents(self, nodes: Iterable[Node]) -> list[Node]:
        return [parent for node in nodes for parent in self._parents[node]]

    @cached_property
    def _parents(self) -> dict[Node, list[Node]]:
        parents: dict[Node, list[Node]] = {node: [] for node in self._children}
        for node, children in self._children.items():
            for child in children:
                parents[child].append(node)
        return parents

    def weight_uses(self, nodes: Iterable[Node]) -> set[tuple[int, str]]:
        """The id of each leaf that these nodes take directly, with the name of the node that takes it."""
        return {(id(leaf), node.name()) for node in nodes for leaf in graph.leaves(self._children[node])}

    def takes_any(self, node: Node, weights: Container[int]) -> bool:
        return any(weight in weights for weight, _ in self.weight_uses([node]))

    def made_since(self, earlier: Call) -> list[Node]:
        return [node for number, node in self.by_number.items() if number >= earlier.next_node]

    def runs_again(self, old: set[Node], earlier: Call) -> bool:
        """Whether the nodes made since the earlier call are another pass through all the weights that `old` takes."""
        before, since = self.weight_uses(old), self.weight_uses(self.made_since(earlier))
        weights = {weight for weight, _ in before}
        alike = {weight for weight, _ in before & since}  # a penalty on the weights takes them in another way
        return bool(weights) and weights <= {weight for weight, _ in since} and 2 * len(alike) >= len(weights)

    def reached_by(self, earlier: Call) -> set[Node] | None:
        """The nodes that both calls reach, or None if that is not known."""
        if earlier.survey and earlier.survey.reached is not None:
            return {self.by_number[number] for number in earlier.survey.reached & self.by_number.keys()}
        return self.below([self.by_number[earlier.root]]) if earlier.root in self.by_number else None

    def holders(self, among: set[Node], earlier: Call) -> dict[Node, list[Variable]]:
        """The variables of the topmost of these nodes that any variable holds, or held at the earlier call."""
        then = earlier.survey.owners.holders if earlier.survey else None
        now = self.owners.holders
        names: defaultdict[Node, dict[object, Holder]] = defaultdict(dict)
        for holder in (*now, *(then or ())):
            for node in among.intersection(map(self.by_number.get, holder.nodes)):
                names[node].setdefault(holder.key, holder)
        held_now, held_then = ({holder.key: holder.nodes for holder in holders} for holders in (now, then or ()))

        def described(holder: Holder, number: int) -> Variable:
            present = held_now.get(holder.key, frozenset())
            grows = number in present and max(present) >= earlier.next_node
            if number not in present:
                return holder.resolved(held="then")
            stayed = then is None or (holder.key in held_then and held_then[holder.key] & present)
            return holder.resolved(held="throughout" if stayed else "now", grows=grows)

        tops = sorted(self.below(self.roots, stop=names) & names.keys(), key=graph.number)
        return {node: [described(holder, graph.number(node)) for holder in names[node].values()] for node in tops}

    def carriers(self, old: Iterable[Node], earlier: Call) -> list[list[Variable]]:
        """Groups of names for what links this graph to these nodes from before the earlier call.

        The last group has the variables that hold something newer which is made from them, for when no name is known
        for the link itself.
        """
        links = self.above(old)
        newer = {number for number in map(graph.number, links) if number >= earlier.next_node}
        groups = self.holders({node for node in links if graph.number(node) not in newer}, earlier)
        return [*groups.values(), list(self._derived(newer, earlier))]

    def _derived(self, newer: set[int], earlier: Call) -> Iterator[Variable]:
        for holder in self.owners.holders:
            if holder.nodes & newer or not self.is_complete:
                yield holder.resolved(held="derived", grows=min(holder.nodes) < earlier.next_node <= max(holder.nodes))


def _closure(start: Iterable[Node], edges: dict[Node, list[Node]], stop: set[Node]) -> set[Node]:
    found = {node for node in start if node in edges}
    waiting = list(found)
    while waiting:
        node = waiting.pop()
        fresh = [] if node in stop else [other for other in edges[node] if other not in found]
        found.update(fresh)
        waiting += fresh
    return found
