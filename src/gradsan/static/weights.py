"""Finds the parameters and buffers of a module, and stands in for those of one that was not read."""

from collections.abc import Iterator

from gradsan.static.graph import CallPath, Grad, Layer, PredictedWrite, Tensor
from gradsan.static.run import Run
from gradsan.static.values import FALSE, Call, Const, Instance, Value, constant

STAND_IN = "<weights>"  # the part of an unknown value that stands for its parameters, should it be a model
_BROADCAST = "<broadcast>"


def stand_in(run: Run, model: Tensor | Instance) -> Tensor:
    """The one tensor that stands for the weights of a model that was not read."""
    parts = model.parts if isinstance(model, Tensor) else model.attributes
    if not isinstance(weights := parts.get(STAND_IN), Tensor):
        weights = parts[STAND_IN] = run.tape.parameter(Grad.MAYBE)
        weights.as_made = False
    return weights


def contents(module: Value, seen: set[Value]) -> Iterator[Instance | Tensor]:
    """The module, and the modules and tensors in it."""
    if isinstance(module, Instance | Tensor) and module not in seen:
        seen.add(module)
        yield module
        if isinstance(module, Instance) and module.kind:
            for value in (*module.attributes.values(), *module.children.items):
                yield from contents(value, seen)


def state(run: Run, module: Instance | Tensor, *kinds: str) -> list[Tensor]:
    """The module's tensors of these kinds. One stands for all the weights of a part that was not read."""
    tensors = [value for value in contents(module, set()) if isinstance(value, Tensor)]
    unread = [stand_in(run, value) for value in tensors if value is module or not (value.known or value.dtype)]
    if not any(tensor.memory.kind == "parameter" for tensor in tensors):
        for weights in unread:  # it has turned out to be a model, and these are all the weights that it can have
            if weights.history.grad is Grad.MAYBE:
                weights.history.grad = Grad.YES
    return [tensor for tensor in (*tensors, *unread) if tensor.memory.kind in kinds]


def a_weight(run: Run, module: Value) -> Tensor | None:
    """A weight that stands for all of a module's, when its methods are not followed."""
    if not (isinstance(module, Instance) and module.kind):
        return None
    tensors = (value for value in contents(module, set()) if isinstance(value, Tensor))
    return next((t for t in tensors if t.memory.kind == "parameter"), None) or stand_in(run, module)


def distribute(run: Run, call: Call) -> Value:
    """`DistributedDataParallel`, which is seen through."""
    module = call.get(0, "module")
    broadcasts = FALSE not in map(call.kwargs.get, ("broadcast_buffers", "forward_sync_buffers"))
    if isinstance(module, Instance) and broadcasts:
        module.attributes[_BROADCAST] = Const(Layer("DistributedDataParallel", call.at))
    return module


def broadcast_buffers(run: Run, module: Instance, at: CallPath) -> None:
    """Write the buffers of a module that `DistributedDataParallel` wraps, as each of its calls does."""
    if _BROADCAST in module.attributes and run.tape.grad_enabled:
        wrapper = constant(module.attributes[_BROADCAST])
        for buffer in state(run, module, "buffer"):
            run.tensors.write_unrecorded(PredictedWrite(buffer, at, "broadcast", sure=False, layer=wrapper))
