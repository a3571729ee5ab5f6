"""Reads and sets the attributes of any value."""

import ast
from dataclasses import replace

from gradsan.static.graph import CallPath, Grad, Tensor
from gradsan.static.names import decorators, global_name, import_module, member
from gradsan.static.project import dotted
from gradsan.static.run import Run
from gradsan.static.values import (
    NONE,
    TRUE,
    Call,
    Class,
    Const,
    Function,
    Instance,
    Map,
    Optimizer,
    Partial,
    Ref,
    Scope,
    Seq,
    Super,
    Value,
    about,
    bound,
    const,
    unknown,
)

_PLAIN_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device", "is_cuda", "_version"})
_DEFAULTS: dict[str, Value] = {"dtype": Ref("torch.float32"), "device": Const("cpu")}
_VIEW_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


def own_attribute(run: Run, value: Instance | Class | Super, name: str, at: CallPath) -> Value | None:
    """What the project's code defines under this name, bound."""
    receiver = value.receiver if isinstance(value, Super) else value
    if isinstance(value, Instance) and name in value.attributes:
        return value.attributes[name]
    cls = receiver if isinstance(receiver, Class) else receiver.cls
    found = cls and member(run, cls, name, value.after if isinstance(value, Super) else None)
    if not (cls and isinstance(found, Function) and found.owner) or "staticmethod" in (marks := decorators(found)):
        return found or None
    if "classmethod" in marks:
        return Partial(found, [cls])
    if isinstance(receiver, Class):
        return found
    if "setter" in marks:  # the last definition of a property; the first is its getter
        definitions = (node for node in found.owner.node.body if isinstance(node, ast.FunctionDef))
        found = replace(found, node=next((node for node in definitions if node.name == name), found.node))
        marks = decorators(found)
    return run.call(found, Call(at, [receiver])) if "property" in marks else Partial(found, [receiver])


def attribute(run: Run, value: Value, name: str, at: CallPath) -> Value:
    match value:
        case Ref():
            return Ref(f"{value.name}.{name}")
        case Tensor():
            return _tensor_attribute(run, value, name, at)
        case Instance():
            return own_attribute(run, value, name, at) or _missing_attribute(run, value, name, at)
        case Class() | Function() if name == "__name__":
            return Const(getattr(value.node, "name", ""))
        case Class(is_autograd_function=True) if name == "apply":
            return bound(value, name)
        case Seq() | Optimizer() if name in ("append", "step", "zero_grad"):
            return bound(value, name)
        case Class() | Super():
            return own_attribute(run, value, name, at) or unknown()
        case Scope() if name == "__dict__":
            return value
        case Scope():
            submodule = global_name(run, name, value) or import_module(run, value, name, 1)
            return unknown() if isinstance(submodule, Ref) and submodule.name == name else submodule
        case Optimizer() if name in ("optimizer", "param_groups"):
            return value if name == "optimizer" else value.groups
    return unknown()


def _tensor_attribute(run: Run, tensor: Tensor, name: str, at: CallPath) -> Value:
    if name in _DEFAULTS and tensor.as_made and run.tape.stays_on_cpu:
        return _DEFAULTS[name]
    if name in _PLAIN_ATTRIBUTES:
        return about(tensor, name)
    if name in _VIEW_ATTRIBUTES and tensor.dtype != "number":
        return run.tensors.alias(tensor, name, at)
    if name == "requires_grad" and tensor.known and tensor.history.grad is not Grad.MAYBE:
        return const(bool(tensor.history.grad))
    if name == "training":
        return TRUE
    if name == "grad" and name not in tensor.parts:
        if tensor.memory.kind == "parameter" and not tensor.memory.has_grad:
            return NONE
        return run.tape.gradients.setdefault(tensor.memory, Tensor(known=True)) if tensor.memory.has_grad else unknown()
    return run.tensors.part(tensor, name)


def set_attribute(run: Run, target: Value, name: str, value: Value, at: CallPath) -> None:
    """`target.name = value`."""
    if isinstance(target, Instance) and (write := _setter(run, target, name)):
        run.call(write, Call(at, [target, value]))
    elif isinstance(target, Instance):
        setter = _special_method(run, target, "__setattr__", at)
        if setter:
            guesses = run.guesses
            target.attributes.pop(name, None)
            run.call(setter, Call(at, [Const(name), value]))
        if not setter or run.guesses != guesses:
            store_attribute(target, name, value)
    elif isinstance(target, Tensor) and name == "requires_grad":
        run.tensors.set_requires_grad(target, value)
    elif isinstance(target, Tensor) and name == "grad":
        target.memory.has_grad = value is not NONE
        run.tape.gradients.pop(target.memory, None)
    elif isinstance(target, Tensor) and name == "data":
        run.tensors.set_data(target, value)
    elif isinstance(target, Tensor):
        target.parts[name] = value
    elif isinstance(target, Class) and not isinstance(value, Function):
        target.attributes[name] = value
    elif isinstance(target, Scope):
        target.names[name] = value


def _setter(run: Run, target: Instance, name: str) -> Function | None:
    """The function that assigning to a property calls."""
    for owner in target.cls.lineage if target.cls else ():
        if isinstance(node := owner.members.get(name), ast.FunctionDef):
            found = Function(node, owner.closure, f"{owner.node.name}.{name}", owner)
            return found if "setter" in decorators(found) else None
    return None


def store_attribute(target: Instance, name: str, value: Value) -> None:
    """Set an attribute without asking the class's `__setattr__`."""
    layers = target.children.items
    if (old := target.attributes.get(name)) and old in layers:  # a Sequential's named layer
        layers[layers.index(old)] = value
    elif name.isdecimal() and int(name) < len(layers):
        layers[int(name)] = value
    elif target.kind == "nn.Sequential" and isinstance(value, Instance) and value.kind:
        layers.append(value)
    target.attributes[name] = value
    if isinstance(value, Tensor) and value.memory.kind != "tensor":
        value.memory.name = value.memory.name or name


def _special_method(run: Run, value: Instance, name: str, at: CallPath) -> Value | None:
    """The class's `__getattr__` or `__setattr__`, unless one is running."""
    if value.defines(name):
        is_running = any(function.name.endswith(name) for function in run.stack)
        return None if is_running else own_attribute(run, value, name, at)
    return None


def _missing_attribute(run: Run, value: Instance, name: str, at: CallPath) -> Value:
    if name in ("module", "forward", "__call__") and value.kind:  # `module` of a wrapper that was seen through
        return value
    if (
        name == "bias"
        and isinstance(weight := value.attributes.get("weight"), Tensor)
        and weight.memory.name
        and not value.cls
    ):
        store_attribute(value, name, run.tape.parameter(weight.history.grad))  # made on demand, since no op saves it
        return value.attributes[name]
    if name == "_modules" and value.kind in ("nn.Sequential", "nn.ModuleList"):
        named = {item: key for key, item in value.attributes.items()}
        layers = enumerate(value.children.items)
        return Map({named.get(item, str(index)): item for index, item in layers}, value.children.exact)
    if name == "__dict__":
        return Map(value.attributes)  # type: ignore[arg-type]
    if name != "training" and (getter := _special_method(run, value, "__getattr__", at)):
        return run.call(getter, Call(at, [Const(name)]))
    found = TRUE if name == "training" else _layer_built_later(run, value, name) or unknown()
    return value.attributes.setdefault(name, found)


def _layer_built_later(run: Run, value: Instance, name: str) -> Value | None:
    """The layer that a method other than the constructor, such as `setup`, gives to the attribute."""
    owners = value.cls.lineage if value.cls else []
    found = [
        (owner, line) for owner in owners for line in owner.closure.source.attribute_lines(owner.node).get(name, ())
    ]
    if len(found) != 1:
        return None
    owner, line = found[0]
    method = next((node for node in owner.members.values() if node.lineno <= line <= (node.end_lineno or 0)), None)
    for node in method.body if isinstance(method, ast.FunctionDef) and method.name != "__init__" else ():
        if isinstance(node, ast.Assign) and node.lineno == line and dotted(node.value).startswith(("nn.", "torch.nn.")):
            scope = Scope(owner.closure.source, owner.closure, owner.node.name, names={"self": value})
            return run.evaluate(node.value, scope)
    return None
