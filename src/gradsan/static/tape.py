"""Records what one run of a program saves and writes, and finds the conflicts that each backward would meet."""

import ast
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from gradsan.static.graph import (
    CallPath,
    Conflict,
    Fault,
    Grad,
    History,
    Memory,
    Node,
    PredictedWrite,
    Refusal,
    Save,
    Tensor,
    writes_of,
)


class Tape:
    """What one run of a program did."""

    def __init__(self) -> None:
        self.grad_enabled = True
        self.doubts = 0  # reasons, now in force, not to be sure of anything
        self.cut_loops = 0  # running loops of which only the first rounds are followed
        self.conditions = 0  # unknown ones that the running statement stands under
        self.hooks = 0  # saved-tensor hooks in force, under which PyTorch checks nothing
        self.kept_graphs = 0
        self.nodes = 0
        self.stays_on_cpu = False  # nothing so far may have given a model another device or type
        self.gradients: dict[Memory, Tensor] = {}  # each `.grad` that was read, until it is dropped
        self.assumed: set[Node] = set()  # of the arguments that are only taken to require grad
        self.used_as_data: list[Node] = []  # of tensors used where only a tensor without a graph makes sense
        self.parameters: list[Tensor] = []
        self.saves: list[Save] = []
        self.writes: list[PredictedWrite] = []
        self.conflicts: list[Conflict] = []
        self.refusals: list[Refusal] = []
        self.backwards: list[CallPath | None] = []
        self.uses: dict[ast.AST | None, int] = {}  # for each backward, the number of writes before its last run

    def parameter(self, grad: Grad = Grad.YES, shape: tuple[int, ...] | None = None) -> Tensor:
        memory = Memory("parameter")
        made = Tensor(History(grad, Node(leaf=memory)), known=True, memory=memory, shape=shape, as_made=True)
        self.parameters.append(made)
        return made

    def record(self, op: str, inputs: Iterable[Tensor]) -> History:
        """The history of a result computed from the inputs."""
        grad, parents = Grad.NO, []
        if self.grad_enabled:
            for tensor in inputs:
                history = tensor.history
                if history.grad:
                    grad = history.grad if history.grad > grad else grad
                    if history.node:
                        parents.append(history.node)
        self.nodes += 1
        return History(grad, Node(op, parents, self.nodes)) if grad else History()

    def use_as_data(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors that serve as indices, labels or the like."""
        self.used_as_data += (tensor.history.node for tensor in tensors if tensor.history.node)

    def save(self, node: Node, tensor: Tensor, at: CallPath, role: str, sure: bool) -> None:
        if self.hooks:
            return
        save = Save(
            tensor,
            at,
            node.op,
            role,
            sure and not self.doubts,
            len(tensor.memory.writes),
            len(self.saves),
            tensor.history.node,
            node,
            tensor.storage,
        )
        tensor.memory.awaited = (tensor.memory.awaited or 0) + 1
        node.saves.append(save)
        self.saves.append(save)

    def forget_since(self, first_save: int, inputs: Sequence[Tensor]) -> None:
        """Turn saves into a checkpoint's: what was computed inside is computed again, and so is safe from writes."""
        kept = {tensor.memory for tensor in inputs}
        for save in self.saves[first_save:]:
            tensor = save.tensor
            if tensor.memory in kept:
                continue
            computed = save.role == "result" or (save.producer and not save.producer.leaf) or not tensor.known
            save.checkpointed = "recomputed" if computed else "reread"
            if computed:
                save.tensor = replace(tensor, memory=Memory(writes=tensor.memory.writes[:]))

    def write(self, write: PredictedWrite) -> None:
        write.repeated, write.conditions = self.cut_loops > 0, self.conditions
        write.after_last_use, write.storage = write.tensor.memory.awaited == 0, write.tensor.storage
        write.sure &= not self.doubts
        write.tensor.memory.writes.append(write)
        self.writes.append(write)

    def next_round(self, first_write: int, conditions: int) -> None:
        """Start a loop's next round. The last began at this write, and the loop stands under so many conditions."""
        self.conditions = conditions
        for write in self.writes[first_write:]:
            write.perhaps_final |= write.conditions > conditions

    def backward(
        self,
        roots: Iterable[Tensor],
        at: CallPath | None,
        *,
        retain: bool = False,
        inputs: Sequence[Tensor] | None = None,
        accumulate: bool = True,
    ) -> None:
        """Walk the graph from the roots, note its conflicts, and free its saves unless it is retained."""
        starts = [tensor.history.node for tensor in roots if tensor.history.node]
        nodes = list(ancestors(starts, sure_only=False))
        sure = set() if self.doubts else set(ancestors(starts, sure_only=True))
        self.kept_graphs += retain
        if inputs is not None:
            targets = {tensor.history.node for tensor in inputs if tensor.history.node}
            needed = _descendants(targets, nodes)
            if targets & set(nodes):
                nodes = [node for node in nodes if node in needed or (node.leaf and node in targets)]
            sure &= needed
        newest: dict[Memory, int] = {}
        for save in (save for node in nodes for save in node.saves):
            newest[save.tensor.memory] = max(save.version, newest.get(save.tensor.memory, 0))
        added_below = self._add_to_gradients(nodes, sure, at) if accumulate and at else {}
        self.backwards.append(at)
        self.uses[at.node if at else None] = len(self.writes)
        for node in nodes:
            if node.leaf:
                node.leaf.has_grad |= accumulate
                continue
            for save in node.saves:
                writes = save.tensor.memory.writes[save.version :]
                if writes and added_below.get(writes[-1], self.nodes + 1) <= node.order:
                    writes.pop()
                if writes:
                    stale = newest[save.tensor.memory] > save.version
                    reached = node in sure and not all(write.perhaps_final for write in writes)
                    self.conflicts.append(Conflict(save, writes, at, reached, node.entered_by if stale else None))
            node.entered_by = at
            while node.saves and not retain:
                memory = node.saves.pop().tensor.memory
                memory.awaited = memory.awaited and memory.awaited - 1

    def sure_faults(self) -> list[Fault]:
        refusals = [refusal for refusal in self.refusals if refusal.sure and refusal.write.sure]
        refused = {refusal.write for refusal in refusals}
        return [*refusals, *(c for c in self.conflicts if (writes := c.sure_writes) and refused.isdisjoint(writes))]

    def sure_writes(self) -> set[Hashable]:
        """The keys of the writes that the sure faults blame."""
        return {write.key for fault in self.sure_faults() for write in writes_of(fault)}

    def _add_to_gradients(self, nodes: Sequence[Node], sure: set[Node], at: CallPath) -> dict[PredictedWrite, int]:
        """Write each saved `.grad` that backward adds to. Gives each write with the order of the node before it."""
        added = {}
        for leaf in nodes if self.gradients else ():
            if leaf.leaf and (gradient := self.gradients.get(leaf.leaf)) and gradient.memory.awaited:
                write = PredictedWrite(gradient, at, "accumulate_grad", leaf in sure)
                self.write(write)
                added[write] = min((node.order for node in nodes if leaf in node.parents), default=0)
        return added


def ancestors(starts: Sequence[Node], *, sure_only: bool) -> Iterator[Node]:
    """The nodes and all that they were computed from."""
    seen, waiting = set(starts), list(starts)
    while waiting:
        node = waiting.pop()
        if node.sure or not sure_only:
            yield node
            for parent in node.parents:
                if parent not in seen:
                    seen.add(parent)
                    waiting.append(parent)


def _descendants(targets: set[Node], nodes: Sequence[Node]) -> set[Node]:
    """The nodes that a backward limited to the targets runs."""
    children: dict[Node, list[Node]] = {}
    for node in nodes:
        for parent in node.parents:
            children.setdefault(parent, []).append(node)
    found: set[Node] = set()
    waiting = list(targets)
    while waiting:
        fresh = [child for child in children.get(waiting.pop(), ()) if child not in found]
        found.update(fresh)
        waiting += fresh
    return found
