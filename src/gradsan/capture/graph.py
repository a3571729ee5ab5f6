"""Reading the autograd graph, which is done only once something is suspect."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

Node = Any


def nodes_below(roots: Sequence[Any]) -> Iterator[Node]:
    """Every node that a backward from these tensors or gradient edges can reach."""
    waiting = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen = set()  # holds the nodes, whose Python objects are otherwise made anew
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [child for child, _ in node.next_functions]
