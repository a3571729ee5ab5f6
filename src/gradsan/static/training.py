"""Backward calls, optimizers, and the trainers that call both."""

import re
from collections.abc import Iterator

from gradsan.static import attributes
from gradsan.static.graph import CallPath, Grad, PredictedWrite
from gradsan.static.run import Run
from gradsan.static.values import (
    FALSE,
    NONE,
    TRUE,
    Call,
    Function,
    Instance,
    Map,
    Optimizer,
    Partial,
    Seq,
    Value,
    constant,
    number,
    tensors_in,
    unknown,
)

BASE = "<optimizer>"  # the attribute that holds what a project's optimizer inherits


def backward(run: Run, call: Call) -> Value:
    retain = any(constant(call.kwargs.get(name, FALSE), True) for name in ("retain_graph", "create_graph"))
    run.retained |= call.kwargs.get("retain_graph") is TRUE and call.at.file == run.home
    if constant(call.kwargs.get("create_graph", FALSE), True):
        run.tape.gradients.clear()  # they are replaced, and not added to
    inputs = tensors_in(call.kwargs["inputs"]) if "inputs" in call.kwargs else None
    run.tape.backward(tensors_in(call.get(0, "tensors")), call.at, retain=retain, inputs=inputs)
    return NONE


def optimizer(run: Run, name: str, call: Call) -> Optimizer:
    parameters = [tensor for tensor in tensors_in(call.get(0, "params")) if tensor.known]
    return Optimizer(name, parameters, fused=call.kwargs.get("fused") is TRUE)


def call_optimizer(run: Run, optimizer: Optimizer, name: str, call: Call) -> Value:
    """A method of an optimizer. One whose parameters are unknown may step any."""
    if name == "zero_grad" and call.get(0, "set_to_none") is FALSE:
        for parameter in optimizer.parameters:
            if gradient := run.tape.gradients.get(parameter.memory):
                run.tensors.write_unrecorded(PredictedWrite(gradient, call.at, "zero_"))
    elif name == "zero_grad":
        run.tape.gradients.clear()  # all of them, since the optimizer may hold more than was seen
        for parameter in optimizer.parameters:
            parameter.memory.has_grad = False
    elif name == "add_param_group" and optimizer.parameters:
        optimizer.parameters += (tensor for tensor in tensors_in(call.get(0, "param_group")) if tensor.known)
    elif name == "step":
        if isinstance(closure := call.get(0, "closure"), Function | Partial):
            run.call(closure, Call(call.at))
        for parameter in optimizer.parameters or run.tape.parameters:
            if parameter.memory.has_grad:
                sure = bool(optimizer.parameters) and parameter.history.grad is Grad.YES
                write = PredictedWrite(
                    parameter, call.at, name, sure, optimizer=optimizer.name or "optimizer", silent=optimizer.fused
                )
                run.tensors.write_unrecorded(write)
    return NONE


def configured_optimizers(run: Run, module: Instance, at: CallPath) -> Value:
    """Lightning's `self.optimizers()`."""
    if "<optimizers>" not in module.attributes:
        found = list(_optimizers_in(run.call_method(module, "configure_optimizers", Call(at))))
        module.attributes["<optimizers>"] = Seq(found, kind="list") if found[1:] else found[0] if found else unknown()
    return module.attributes["<optimizers>"]


def _optimizers_in(value: Value, depth: int = 4) -> Iterator[Value]:
    if isinstance(value, Optimizer):
        yield value
    elif depth and isinstance(value, Seq | Map):
        for item in value.items if isinstance(value, Seq) else value.items.values():
            yield from _optimizers_in(item, depth - 1)


def extend_optimizer(run: Run, own: Instance, call: Call) -> None:
    """The inherited constructor of a project's optimizer."""
    assert own.cls
    base = own.attributes[BASE] = optimizer(run, own.cls.node.name, call)
    own.attributes["param_groups"] = base.groups


def fit(run: Run, model: Instance, at: CallPath) -> Value:
    """Lightning's `Trainer.fit`, for one step."""
    if step := attributes.own_attribute(run, model, "training_step", at):
        uses = len(run.tape.uses)
        loss = run.call(step, Call(at, [unknown(), number()]))
        if len(run.tape.uses) == uses:
            run.tape.backward(tensors_in(loss.items.get("loss", NONE) if isinstance(loss, Map) else loss), at)
    return NONE


def is_trainer(value: Instance) -> bool:
    """Whether it extends the `Trainer` of Transformers."""
    return value.cls is not None and any(re.fullmatch(r"transformers\..*Trainer", base) for base in value.cls.foreign)


def train(run: Run, trainer: Instance, at: CallPath) -> Value:
    """The `Trainer.train` of Transformers, for one step."""
    run.tape.stays_on_cpu = False
    if compute_loss := attributes.own_attribute(run, trainer, "compute_loss", at):
        loss = run.call(compute_loss, Call(at, [attributes.attribute(run, trainer, "model", at), unknown()]))
        run.tape.backward(tensors_in(loss), at)
    return unknown()
