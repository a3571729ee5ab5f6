"""A run that also notes where tensors are stored and read, and what each backward goes through."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsan.logs.following import GuidedRun
from gradsan.logs.traces import LoggedLines
from gradsan.source.name_hints import Hint
from gradsan.static.branches import Branches
from gradsan.static.graph import CallPath, Memory, Node, Tensor
from gradsan.static.project import Source
from gradsan.static.tape import Tape
from gradsan.static.values import Call, Instance, Optimizer, Ref, Scope, Seq, Value, tensors_in


@dataclass(frozen=True, eq=False)
class Access:
    """A variable, an attribute or an item is given a value, or is read."""

    at: CallPath
    name: str  # as the source spells it, without an index
    tensors: Sequence[Tensor]
    nodes: set[Node]  # their places in the graph, at that time
    order: int  # among all stores and reads
    passes: int  # the backward calls before it
    writes: int  # the in-place writes before it
    checkpoint: CallPath | None  # the one that is running
    grows: bool = False  # a value is appended


@dataclass(eq=False)
class Pass:
    """One backward."""

    at: CallPath
    number: int
    roots: list[Node]
    accumulates: bool  # as `backward` does, and `autograd.grad` does not
    nodes: dict[Node, "Pass | None"] = field(default_factory=dict)  # those that it ran, and the pass that did before


class RecordingTape(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.passes: list[Pass] = []
        self.freed_by: dict[Node, Pass] = {}  # nodes that had surely saved something
        self._savers: set[Node] = set()
        self._run_by: dict[Node, Pass] = {}

    def save(self, node: Node, tensor: Tensor, at: CallPath, role: str, sure: bool) -> None:
        super().save(node, tensor, at, role, sure)
        self._savers.update([node] if sure else [])

    def backward(self, roots: Iterable[Tensor], at: CallPath | None, **options: Any) -> None:
        roots = list(roots)
        super().backward(roots, at, **options)
        if at is None:
            return
        nodes = [tensor.history.node for tensor in roots if tensor.history.node]
        made = Pass(at, len(self.passes), nodes, options.get("accumulate", True))
        self.passes.append(made)
        waiting = made.roots[:]
        while waiting:
            if (node := waiting.pop()).entered_by is at and node not in made.nodes:
                made.nodes[node], self._run_by[node] = self._run_by.get(node), made
                waiting += node.parents
                if node in self._savers and not node.saves:
                    self.freed_by.setdefault(node, made)


class RecordingRun(GuidedRun):
    tape: RecordingTape

    def __init__(
        self, roots: Sequence[str], logged: Sequence[LoggedLines], branches: Branches, focus: Source | None
    ) -> None:
        super().__init__(roots, logged, branches, focus)
        self.tape = self.tensors.tape = RecordingTape()
        self.stores: list[Access] = []
        self.reads: list[Access] = []
        self.made_at: dict[Node, CallPath] = {}
        self.steps: list[tuple[CallPath, Optimizer, int]] = []  # each with the number of backward calls before it
        self.checkpoints: list[Call] = []
        self.initial_weights: list[Tensor] = []  # what was given to `nn.Parameter`
        self.sharded: set[Value] = set()  # the modules given to `fully_shard`
        self.outputs: dict[Memory, list[tuple[Instance, CallPath, int]]] = {}  # of modules, with the writes by then
        self._checkpoint: CallPath | None = None

    def evaluate(self, node: ast.expr, scope: Scope) -> Value:
        value = super().evaluate(node, scope)
        if isinstance(node, ast.Name | ast.Attribute):
            if self._checkpoint or any(tensor.history.node for tensor in tensors_in(value)):
                self.reads.append(self._access(scope.at(node), node, value))
        elif isinstance(value, Tensor) and value.history.node:
            self.made_at.setdefault(value.history.node, scope.at(node))
        return value

    def bind(self, target: ast.expr, value: Value, scope: Scope) -> None:
        writes = len(self.tape.writes)
        super().bind(target, value, scope)
        if isinstance(target, ast.Subscript):  # a tensor that is assigned to by index now holds the graph too
            value = Seq([value, *(write.tensor for write in self.tape.writes[writes:])])
        if isinstance(target, ast.Name | ast.Attribute | ast.Subscript):
            self.stores.append(self._access(scope.at(target), target, value))

    def call(self, callee: Value, call: Call) -> Value:
        outer, name = self._checkpoint, callee.name if isinstance(callee, Ref) else ""
        if name.endswith(".checkpoint"):
            self._checkpoint = call.at
            self.checkpoints.append(call)
        elif name.endswith(".Parameter"):
            self.initial_weights += call.tensors()
        elif name.endswith(".fully_shard"):
            self.sharded.update(call.args[:1])
        result = super().call(callee, call)
        self._checkpoint = outer
        if isinstance(callee, Instance) and callee.kind:
            for tensor in tensors_in(result):
                self.outputs.setdefault(tensor.memory, []).append((callee, call.at, len(tensor.memory.writes)))
        return result

    def call_method(self, receiver: Value, name: str, call: Call) -> Value:
        holder = getattr(getattr(call.at.node, "func", None), "value", None)
        if isinstance(receiver, Optimizer) and name == "step":
            self.steps.append((call.at, receiver, len(self.tape.passes)))
        elif holder and name in Hint.STORES.words and _may_be_container(receiver):
            self.stores.append(self._access(call.at, holder, Seq(call.args), grows=True))
        return super().call_method(receiver, name, call)

    def _access(self, at: CallPath, variable: ast.expr, value: Value, grows: bool = False) -> Access:
        while isinstance(variable, ast.Subscript):
            variable = variable.value
        tensors = tensors_in(value)
        nodes = {tensor.history.node for tensor in tensors if tensor.history.node}
        order, passes, writes = len(self.stores) + len(self.reads), len(self.tape.passes), len(self.tape.writes)
        return Access(at, ast.unparse(variable), tensors, nodes, order, passes, writes, self._checkpoint, grows)


def _may_be_container(value: Value) -> bool:
    return isinstance(value, Seq) or (isinstance(value, Tensor) and not value.known)
