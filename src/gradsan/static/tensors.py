"""What an op, an index or a write does to the model of autograd."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import takewhile

from gradsan.source import ops
from gradsan.source.name_hints import Hint, suggests
from gradsan.static import refusals
from gradsan.static.graph import (
    CUTS,
    Alias,
    CallPath,
    Grad,
    History,
    Layer,
    Memory,
    Node,
    PredictedWrite,
    Tensor,
)
from gradsan.static.tape import Tape
from gradsan.static.values import (
    FALSE,
    NONE,
    Call,
    Instance,
    Seq,
    Span,
    Value,
    constant,
    dtype_named,
    key_of,
    number,
    size_of,
    tensors_in,
)

_KEEP_DENSE = frozenset({"view", "view_as", "unsqueeze", "squeeze", "unflatten", "detach", "data"})
_DATA_ROLES = frozenset({"index", "indices", "mask", "condition", "target"})
_TAKE_INTEGERS = frozenset({"nn.Embedding", "F.embedding", "F.embedding_bag"})
_POWER_OF_A_NUMBER = ops.Op("pow", saves={"input": ["input"], "result": ["input"]}, nodes=["PowBackward2"])
# Ops that return a named tuple. Each saves its indices, or else all of its results.
_FIELDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("max", "min", "topk", "sort", "kthvalue", "mode", "cummax", "cummin"), ("values", "indices")),
    **dict.fromkeys(("linalg.eig", "linalg.eigh"), ("eigenvalues", "eigenvectors")),
    "linalg.svd": ("U", "S", "Vh"),
    "linalg.qr": ("Q", "R"),
}


class Tensors:
    """Makes, views and writes tensors, and records that on a tape."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def apply(
        self, op: ops.Op, call: Call, weight: Tensor | None = None, *, layer: Layer | None = None, sure: bool = True
    ) -> Value:
        """Run a function, a method or a layer. An op whose name ends in `_` writes its first argument."""
        first = call.get(0, "input")
        writes = op.name.endswith("_")
        if op.returns == "value":
            return number()
        if isinstance(first, Tensor) and not writes and op.returns not in ("new", "tuple"):
            return self._shared(op, first, call)
        operands = _operands(op, call)
        out = operands.pop("out")[0] if "out" in operands else None
        if weight:
            operands["weight"] = [weight]
        inputs: list[Tensor] = []
        for role, found in operands.items():
            inputs += found
            # `out=` refuses operands that require grad, so it records nothing.
            if out or role in _DATA_ROLES or (role == "input" and op.name in _TAKE_INTEGERS):
                self.tape.use_as_data(found)
        history = self.tape.record(op.name, inputs if op.nodes and not out else ())
        self._save(op, history, operands, operands, call.at)
        if writes and isinstance(first, Tensor):
            result = self.write(PredictedWrite(first, call.at, op.name, sure, layer), inputs, history)
        elif out:
            self.tape.use_as_data([out])
            result = self.write(PredictedWrite(out, call.at, op.name, out=True), inputs)
        else:
            known = op.returns == "new" and (sure or any(tensor.known for tensor in inputs))
            result = Tensor(history, known, op.dtype, dense=bool(weight) or all(tensor.dense for tensor in inputs))
            result.as_made = not op.dtype and (weight.as_made if weight else _keep_their_type(inputs))
        results = self._fields(op, result, inputs, call.at) if op.returns == "tuple" else None
        self._save(op, history, {"result": results or [result]}, operands, call.at)
        return result

    def _fields(self, op: ops.Op, whole: Tensor, inputs: Sequence[Tensor], at: CallPath) -> list[Tensor]:
        """Make the tensors of the named tuple that an op returned, if its fields are known."""
        may_compare_two = op.name in ("max", "min") and len(inputs) > 1
        names = _FIELDS.get(op.name, ()) if inputs and inputs[0].known and not may_compare_two else ()
        for index, name in enumerate(names):
            made = Tensor(known=True, dtype="int") if name == "indices" else Tensor(replace(whole.history), known=True)
            whole.parts[index] = whole.parts[name] = made
            if made.dtype and whole.history.node:
                self.tape.save(whole.history.node, made, at, name, whole.history.grad is Grad.YES)
        return [whole.parts[name] for name in names]

    def _save(
        self,
        op: ops.Op,
        history: History,
        saved: dict[str, list[Tensor]],
        operands: dict[str, list[Tensor]],
        at: CallPath,
    ) -> None:
        if not history.node:
            return
        for role, tensors in saved.items():
            need = _need(op.saves[role], operands) if role in op.saves else Grad.NO
            if not (need or (role in op.may_save and _need(op.may_save[role], operands))):
                continue
            sure = need is Grad.YES
            # The other operand may turn out to be a number, and then only what that form saves too is sure.
            if sure and len(operands) > 1 and role in ("input", "result") and (unary := ops.find(op.name, True)):
                sure = role in unary.saves or sum(t.known for found in operands.values() for t in found) > 1
            for tensor in tensors:
                self.tape.save(history.node, tensor, at, role, sure and (role != "result" or tensor.known))

    def _shared(self, op: ops.Op, source: Tensor, call: Call) -> Value:
        name = op.name.rpartition(".")[2]
        if name.startswith("unsafe_"):
            return Tensor(self.tape.record(name, [source]))
        if op.returns == "pieces":
            return self.pieces(source, name, call.at)
        settings = call.args[1].items if len(call.args) == 2 and isinstance(call.args[1], Seq) else call.args[1:]
        splits = name == "reshape" and not source.dense and _only_splits(source, settings)
        sure = op.returns == "view" or (op.returns == "view-if-dense" and source.dense) or splits
        view = self.alias(source, name, call.at, sure, tuple(map(key_of, settings)))
        view.dense |= name == "contiguous"
        return view

    def pieces(self, source: Tensor, op: str, at: CallPath, count: int = 2) -> Seq:
        return Seq([self.alias(source, op, at) for _ in range(count)], exact=False, kind="tuple")

    def alias(self, source: Tensor, op: str, at: CallPath, sure: bool = True, key: Hashable = None) -> Tensor:
        """A tensor on the same memory, or that may be."""
        step = Alias(op, at, source, sure, not self.tape.grad_enabled and op not in CUTS, key)
        source.memory.aliases.append(step)
        if op in CUTS:
            history = History()
        else:
            history = source.history if sure and self.tape.grad_enabled else self.tape.record(op, [source])
        takes_rows = op == "select" and (isinstance(key, int) or (isinstance(key, Span) and key.step is None))
        dense = source.dense and (op in _KEEP_DENSE or op in ops.MAY_RETURN_INPUT or takes_rows)
        steps = (*source.aliases, step)
        return Tensor(
            history, source.known, source.dtype, source.memory, steps, dense, None, source.as_made, source.storage
        )

    def set_data(self, tensor: Tensor, data: Value) -> None:
        """`tensor.data = data`. It keeps its history and its version, and takes the values and the layout."""
        given = data if isinstance(data, Tensor) else Tensor()
        steps = set(given.aliases) ^ set(tensor.aliases)
        if given.memory is tensor.memory and given.storage is tensor.storage and all(s.op in CUTS for s in steps):
            return  # as in `p.data = p.data.clamp_(0, 1)`
        tensor.storage, tensor.memory.expanded = object(), None
        tensor.dense, tensor.as_made = given.dense, False

    def write(self, write: PredictedWrite, inputs: Sequence[Tensor] = (), history: History | None = None) -> Tensor:
        """Record the write, and make it the target's grad_fn if it has a history."""
        target = write.tensor
        write.silent |= any(step.op == "data" for step in target.aliases)
        target.dense &= write.op not in ("t_", "transpose_")
        self.tape.write(write)
        self.tape.refusals += refusals.of_write(write, inputs, self.tape.grad_enabled)
        if history and history.node:
            write.recorded = True
            target.history.grad, target.history.node = history.grad, history.node
        return target

    def write_unrecorded(self, write: PredictedWrite) -> None:
        """Record a write that is made under `no_grad`."""
        enabled, self.tape.grad_enabled = self.tape.grad_enabled, False
        self.write(write)
        self.tape.grad_enabled = enabled

    def operate(self, name: str, left: Value, right: Value, at: CallPath) -> Value:
        """A binary operator, of which at least one side may be a tensor."""
        tensors = [side for side in (left, right) if isinstance(side, Tensor) and side.dtype != "number"]
        op = ops.find(name, len(tensors) < 2)
        if name == "matmul":
            for tensor in tensors:
                tensor.known = True
        if name == "pow" and tensors == [right]:
            return self.apply(_POWER_OF_A_NUMBER, Call(at, [right]), sure=tensors[0].known)
        known = any(tensor.known for tensor in tensors)
        if op is None:  # the bitwise operators
            self.tape.use_as_data(tensors)
            if name.endswith("_") and isinstance(left, Tensor):
                return self.write(PredictedWrite(left, at, name, left.known))
            return Tensor(known=known, dtype=tensors[0].dtype)
        if name == "div" and tensors == [right]:  # `1 / x` is `x.reciprocal() * 1`
            return self.apply(ops.Op(name, nodes=op.nodes), Call(at, [right]), sure=known)
        return self.apply(op, Call(at, [left, right]), sure=tensors[0].known if name.endswith("_") else known)

    def opaque(self, name: str, call: Call, weight: Tensor | None = None) -> Tensor:
        """The result of code that was not read. It may have saved its arguments or its result."""
        inputs = call.tensors()
        if self.tape.stays_on_cpu and any(isinstance(value, Instance) for value in (*call.args, *call.kwargs.values())):
            self.tape.stays_on_cpu = False
        if suggests(name, Hint.CUTS_GRAPH):
            return Tensor()
        if len(inputs) == 1 and suggests(name, Hint.MAY_BE_IDENTITY):
            return self.alias(inputs[0], name.rpartition(".")[2], call.at, sure=False)
        result = Tensor(self.tape.record("", [*inputs, weight] if weight else inputs))
        if node := result.history.node:
            if suggests(name.rpartition(".")[2], Hint.DISCRETE):
                result.history.grad = Grad.MAYBE
            node.sure = not any(parent.entered_by for parent in node.parents)  # it may be there to cut the old graph
            for tensor in inputs:
                self.tape.save(node, tensor, call.at, "input", sure=False)
            self.tape.save(node, result, call.at, "result", sure=False)
            if weight:
                self.tape.save(node, weight, call.at, "weight", sure=weight.history.grad is Grad.YES)
        elif self.tape.grad_enabled:
            result.history.grad = Grad.MAYBE
        return result

    def part(self, whole: Tensor, key: Hashable, at: CallPath | None = None) -> Value:
        """An attribute or item of an unknown value. With `at`, it may also be a view of it."""
        if key not in whole.parts:
            if whole.dtype == "number":
                whole.parts[key] = number()
            elif at:
                whole.parts[key] = self.alias(whole, "item", at, sure=False)
            else:
                node = Node(parents=[whole.history.node]) if whole.history.node else None
                # Beside activations, a state or a result holds masks, counters and indices.
                whole.parts[key] = Tensor(History(min(whole.history.grad, Grad.MAYBE), node))
        part: Value = whole.parts[key]
        return part

    def set_requires_grad(self, tensor: Tensor, flag: Value) -> None:
        history = tensor.history
        wanted = constant(flag, ...)
        if history.node is None:
            history.node = Node(leaf=tensor.memory if history.grad is Grad.NO else None)
        history.grad = Grad.MAYBE if wanted is ... else Grad.YES if wanted else Grad.NO

    def detach_in_place(self, tensor: Tensor) -> None:
        """Drop the tensor's history, and that of a tuple that it may be an item of, whose other items fare the same."""
        for owner in (tensor, *(step.source for step in tensor.aliases if step.op == "item")):
            owner.history = History()
            owner.parts.clear()

    def fresh(self, call: Call) -> Tensor:
        """The result of a factory such as `torch.zeros`."""
        made = Tensor(known=True, dtype=dtype_named(call.kwargs.get("dtype", NONE)) or "")
        if (flag := call.kwargs.get("requires_grad", FALSE)) is not FALSE:
            self.set_requires_grad(made, flag)
        return made

    def held(self, container: Instance, item: Value) -> Value:
        """What a container keeps of an item. Those for parameters make one of a plain tensor."""
        is_plain = isinstance(item, Tensor) and item.known and item.memory.kind != "parameter"
        return self.parameter_of(item) if is_plain and container.kind.startswith("nn.Parameter") else item

    def parameter_of(self, data: Value) -> Tensor:
        """`nn.Parameter(data)`."""
        made = self.tape.parameter()
        made.as_made = isinstance(data, Tensor) and data.as_made
        if isinstance(data, Tensor) and data.aliases and data.aliases[-1].op == "expand":
            made.memory.expanded = data.aliases[-1]
        return made

    def copy(self, tensor: Tensor) -> Tensor:
        """The copy that `copy.deepcopy` makes."""
        if tensor.memory.kind == "parameter":
            return self.tape.parameter(tensor.history.grad, tensor.shape)
        return Tensor(known=tensor.known, dtype=tensor.dtype, memory=Memory(tensor.memory.kind, tensor.memory.name))


def _operands(op: ops.Op, call: Call) -> dict[str, list[Tensor]]:
    """The tensors in each argument that has any, by the op's name for it."""
    operands, named = {}, len(op.params)
    for index, value in enumerate(call.args):
        if found := tensors_in(value):
            operands[op.params[index] if index < named else str(index)] = found
    for name, value in call.kwargs.items():
        if found := tensors_in(value):
            operands[name] = found
    return operands


def _need(roles: Sequence[str], operands: dict[str, list[Tensor]]) -> Grad:
    """Whether a gradient is needed for one of these operands. It is sure only for a known tensor."""
    need = Grad.NO
    for role in roles:
        for tensor in operands.get(role, ()):
            if tensor.known and tensor.history.grad is Grad.YES:
                return Grad.YES
            if tensor.history.grad:
                need = Grad.MAYBE
    return need


def _keep_their_type(inputs: Sequence[Tensor]) -> bool:
    """Whether an op on these gives the default type on the default device."""
    return any(tensor.as_made for tensor in inputs) and all(tensor.as_made or tensor.dtype for tensor in inputs)


def _only_splits(source: Tensor, sizes: Sequence[Value]) -> bool:
    """Whether a reshape of a permuted tensor keeps all its sizes but one, which never takes a copy."""
    step = source.aliases[-1] if source.aliases else None
    if not (step and step.op == "permute" and isinstance(step.key, tuple) and len(sizes) > len(step.key)):
        return False
    axes = [(size_of(source, new), size_of(step.source, old)) for new, old in enumerate(step.key)]
    leading = takewhile(lambda pair: pair[0] in pair[1], zip(sizes, axes, strict=False))
    trailing = takewhile(lambda pair: pair[0] in pair[1], zip(sizes[::-1], axes[::-1], strict=False))
    return len([*leading, *trailing]) >= len(axes) - 1
