"""The node that raised in a backward. PyTorch does not tell, so it is worked out from what is left of the graph."""

import re
import warnings
from collections.abc import Iterator
from traceback import walk_tb
from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from gradsan.engine import compat
from gradsan.engine.program import graph
from gradsan.engine.program.graph import Node
from gradsan.engine.shared.node_lines import Lines
from gradsan.engine.signals.backward import Backward
from gradsan.engine.signals.saves import Saves
from gradsan.engine.values.quiet import quiet
from gradsan.model.events import SavedBy

UNNUMBERED = (1 << 64) - 1  # the sequence number of leaves, and of the nodes that stand for a missing derivative
_RERUN_MISSES = 50  # past the first node that still has its saves, as `inputs=` leaves nodes out
_DEVICE_ERRORS = ("CUDA error", "can't allocate memory")
_COLLECTIVE_ERROR = re.compile(r"gloo[/\\]|\bNCCL |Connection (closed|reset) by peer")


class Suspects(NamedTuple):
    """The nodes that had not finished, in the order in which backward runs them."""

    nodes: list[Node]
    intact: set[int]  # the sequence numbers of those whose saves gradsan holds itself
    has_started: bool  # some node is known to have finished
    first_users: dict[Node, int]  # for the nodes that only raise, the sequence number of the earliest user

    @property
    def nearest(self) -> Iterator[Node]:
        """Up to the first that still has its saves, which ran last or had not run yet."""
        for node in self.nodes:
            yield node
            if node._sequence_nr() in self.intact:
                return


def suspects(call: Backward, lines: Lines, saves: Saves) -> Suspects:
    live = saves.live()
    held = {save.sequence - 1 for save in live}
    nodes = [node for node in graph.nodes_below(call.roots) if not graph.is_leaf(node)]
    first_users = {node: compat.next_sequence_number() for node in nodes if node._sequence_nr() == UNNUMBERED}
    for node in nodes if first_users else ():
        for source, _ in node.next_functions:
            if source in first_users:
                first_users[source] = min(first_users[source], node._sequence_nr())
    places = {node: first_users[node] - 0.5 if node in first_users else node._sequence_nr() for node in nodes}
    finished = [place for place in places.values() if lines.has(place) and place not in held]
    limit = min(finished, default=UNNUMBERED)
    waiting = sorted((node for node in nodes if places[node] < limit), key=lambda node: -places[node])
    intact = held - {save.sequence - 1 for save in live if save.holder is not SavedBy.NODE}
    return Suspects(waiting, intact, bool(finished), first_users)


def function_in(error: BaseException) -> Node | None:
    """The custom Function whose `backward` the error came out of."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    applying = [frame for frame in frames if frame.f_code.co_qualname.startswith("BackwardCFunction.")]
    return applying[-1].f_locals.get("self") if applying else None


def is_of_the_device(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _DEVICE_ERRORS)


def is_of_a_collective(error: BaseException) -> bool:
    return isinstance(error, getattr(torch.distributed, "DistError", ())) or bool(_COLLECTIVE_ERROR.search(str(error)))


def reproducing(error: BaseException, among: Suspects, saves: Saves, *, keeps_graph: bool) -> Node | None:
    """The first of PyTorch's own nodes that raises the same error when it is run again, on gradients of 1."""
    if is_of_the_device(error):  # running anything more would only add to it
        return None
    nearest = len(list(among.nearest))
    with quiet(), saves.answering(), warnings.catch_warnings(action="ignore"):
        for node in among.nodes if keeps_graph else among.nodes[: nearest + _RERUN_MISSES]:
            if _has_no_side_effect(node, among) and _first_line(_rerun(node)) == _first_line(error):
                return node
    return None


def is_under_checkpoint(node: Node, lines: Lines) -> bool:
    """Whether it may have saves, of which none was seen in forward."""
    return _may_save(node) and not lines.has(node._sequence_nr())


def _may_save(node: Node) -> bool:
    """Early releases cannot tell a saved tensor from one that was not needed."""
    fields = () if isinstance(node, BackwardCFunction) else graph.saved_fields(type(node))
    try:
        return any(getattr(graph.raw_save(node, field), "unpack_hook", True) for field in fields)
    except RuntimeError:  # it has run, and freed a list of them
        return True


def _has_no_side_effect(node: Node, among: Suspects) -> bool:
    is_own = not isinstance(node, BackwardCFunction) and hasattr(compat.NODE_TYPES, type(node).__name__)
    return is_own and (node._sequence_nr() in among.intact or not _may_save(node))


def _rerun(node: Node) -> Exception | None:
    try:
        node(*(torch.ones(each.shape, dtype=each.dtype, device=each.device) for each in node._input_metadata))
    except Exception as error:
        return error
    return None


def _first_line(error: BaseException | None) -> str | None:
    return None if error is None else str(error).partition("\n")[0]
