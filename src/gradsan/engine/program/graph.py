"""Reading the autograd graph, which is done only once something is suspect."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from torch import Tensor

Node = Any

# A node keeps the Python object that it is once given, and PyTorch frees a chain of such nodes by recursion, which
# overflows the stack at about 50,000. So no walk, and no backward, may look at more nodes than this.
MOST_NODES = 10_000
_DEEPEST_NEAR = 1500
_RAW = "_raw_saved_"


def nodes_below(roots: Sequence[Any]) -> Iterator[Node]:
    """The nodes that a backward from these tensors or gradient edges can reach, nearest first."""
    return islice(chain.from_iterable(_levels(roots)), MOST_NODES)


def nodes_near(roots: Sequence[Any]) -> tuple[list[Node], bool]:
    """Like `nodes_below`, and whether those are all. It runs in correct programs, so it suits a small stack."""
    nodes: list[Node] = []
    for depth, level in enumerate(_levels(roots)):
        if depth > _DEEPEST_NEAR or (nodes and len(nodes) + len(level) > MOST_NODES // 2):
            return nodes, False
        nodes += level
    return nodes, True


def _levels(roots: Sequence[Any]) -> Iterator[Collection[Node]]:
    """The roots' nodes, then those that are one edge further, and so on."""
    seen: set[Node] = set()
    level = dict.fromkeys(root_nodes(roots))
    while level:
        yield level
        seen.update(level)
        children = (child for node in level for child, _ in node.next_functions)
        level = {child: None for child in children if child is not None and child not in seen}


def root_nodes(roots: Sequence[Any]) -> list[Node]:
    """The nodes at which a backward from these tensors or gradient edges starts."""
    nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    return [node for node in nodes if node is not None]


def node_of(tensor: Tensor) -> Node | None:
    """The node that made the tensor, or its base if it is a view that has been written."""
    if not tensor.requires_grad or tensor.is_inference():
        return None
    # Asking such a view for its `grad_fn` makes a new node, which changes the order of backward, or raises.
    base = tensor._base
    return base.grad_fn if base is not None and tensor._version else tensor.grad_fn


def number(node: Node) -> int:
    """Autograd numbers the nodes of a thread in the order in which they are made."""
    return int(node._sequence_nr())


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def leaves(nodes: Iterable[Node]) -> list[Tensor]:
    """The tensors into whose `.grad` these nodes add."""
    return [node.variable for node in nodes if is_leaf(node)]


def saved_fields(kind: type) -> tuple[str, ...]:
    """The names under which a class of node saves tensors, in the order in which it unpacks them."""
    return tuple(name.removeprefix(_RAW) for each in kind.__mro__ for name in vars(each) if name.startswith(_RAW))


def raw_save(node: Node, field: str) -> Any:
    """PyTorch's record of a saved tensor, or a tuple of them. Reading it unpacks nothing."""
    return getattr(node, _RAW + field)
