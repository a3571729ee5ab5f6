"""Reading and assigning `tensor[key]`."""

import ast
from collections.abc import Sequence

from gradsan.static.graph import CallPath, Grad, History, PredictedWrite, Tensor
from gradsan.static.tensors import Tensors
from gradsan.static.values import Const, Seq, Value, constant, key_of, tensors_in


def index(tensors: Tensors, source: Tensor, key: Value, at: CallPath) -> Value:
    """`source[key]`: a view, a copy, or an item of what may be no tensor."""
    source.known |= isinstance(key, Seq) and source.dtype != "number"
    if isinstance(constant(key), str):
        return tensors.part(source, key_of(key))
    if not source.known:
        item = tensors.part(source, key_of(key), at)
        if isinstance(item, Tensor) and item.aliases and not item.known and _is_later_item(at):
            item.history.grad = min(item.history.grad, Grad.MAYBE)
        return item
    indices = tensors_in(key)
    if _selects_by_list(key) or any(index.known for index in indices):
        result = Tensor(tensors.tape.record("index", [source]), True, source.dtype)
        _save_indices(tensors, result.history, indices, at)
        return result
    view = tensors.alias(source, "select", at, not indices, key_of(key))
    _save_indices(tensors, view.history if indices else History(), indices, at)
    return view


def assign(tensors: Tensors, target: Tensor, key: Value, value: Value, at: CallPath) -> None:
    """`target[key] = value`."""
    if not target.known and not isinstance(key, Seq):
        target.parts[key_of(key)] = value
    indices, inputs = tensors_in(key), tensors_in(value)
    name = "index_put_" if any(index.known for index in indices) else "setitem"
    history = tensors.tape.record(name, [target, *inputs])
    if isinstance(constant(key), str):  # a dictionary, which now holds the value
        target.history = history if history.node else target.history
        return
    _save_indices(tensors, history, indices, at)
    tensors.write(PredictedWrite(target, at, name, index=key_of(key)), inputs, history)


def _save_indices(tensors: Tensors, history: History, indices: Sequence[Tensor], at: CallPath) -> None:
    tensors.tape.use_as_data(indices)
    if history.node:
        for index in indices:
            tensors.tape.save(history.node, index, at, "indices", sure=history.grad is Grad.YES and index.known)


def _is_later_item(at: CallPath) -> bool:
    """Whether it is like `inputs[1]`, which may be the mask or the lengths in a tuple."""
    index = getattr(at.node, "slice", None)
    return isinstance(index, ast.Constant) and bool(index.value)


def _selects_by_list(key: Value) -> bool:
    """Whether the index is, or holds, a list of positions, which makes indexing copy."""
    if not isinstance(key, Seq):
        return False
    if key.kind == "tuple" and key.exact:  # one of unknown length may hold an array of positions for each axis
        return any(isinstance(item, Seq) for item in key.items)
    return not any(isinstance(item, Const) and not isinstance(item.value, int) for item in key.items)
