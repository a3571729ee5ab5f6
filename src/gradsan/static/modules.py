"""What a module inherits from torch.nn: its weights, its modes, its children, and being wrapped."""

import re

from gradsan.static import attributes, conversions, layers, operators, training, weights
from gradsan.static.graph import PredictedWrite, Tensor
from gradsan.static.run import Run
from gradsan.static.values import (
    FALSE,
    NONE,
    TRUE,
    Call,
    Const,
    Function,
    Instance,
    Map,
    Optimizer,
    Seq,
    Value,
    bound,
    name_of,
    number,
    tuple_of,
    unknown,
)

_RECONFIGURES = re.compile("inplace|requires_grad|setattr")  # unlike the usual initialisation of weights
_CONVERSIONS = frozenset({"to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type"})


def call_inherited(run: Run, module: Instance | Tensor, name: str, call: Call) -> Value:
    """A method that the project's own code does not define."""
    if isinstance(module, Instance) and isinstance(base := module.attributes.get(training.BASE), Optimizer):
        return training.call_optimizer(run, base, name, call)
    if isinstance(module, Instance) and name == "train" and training.is_trainer(module):
        return training.train(run, module, call.at)
    match name:
        case "parameters" | "buffers":
            return Seq([*weights.state(run, module, name.removesuffix("s"))], exact=False)
        case "named_parameters" | "named_buffers":
            tensors = weights.state(run, module, name.removeprefix("named_").removesuffix("s"))
            return Seq([tuple_of(number(), tensor) for tensor in tensors], exact=False)
        case "zero_grad":
            return training.call_optimizer(run, Optimizer("", weights.state(run, module, "parameter")), name, call)
        case "state_dict":
            tensors = weights.state(run, module, "parameter", "buffer")
            return Map({number(): run.tensors.alias(t, "detach", call.at) for t in tensors}, exact=False)
        case "load_state_dict":
            for tensor in weights.state(run, module, "parameter", "buffer"):
                run.tensors.write_unrecorded(PredictedWrite(tensor, call.at, name, sure="assign" not in call.kwargs))
            return NONE
    return _call_module(run, module, name, call) if isinstance(module, Instance) else unknown()


def _call_module(run: Run, module: Instance, name: str, call: Call) -> Value:
    first, second = call.get(0, "name"), call.get(1, "tensor", call.kwargs.get("module", NONE))
    match name:
        case "__init__" if module.cls and any(base.startswith("torch.optim") for base in module.cls.foreign):
            training.extend_optimizer(run, module, call)
        case "__init__":
            layers.initialise(run, module, call)
        case "forward" | "__call__":
            return layers.forward(run, module, call)
        case "train" | "eval":
            mode = FALSE if name == "eval" else call.get(0, "mode", TRUE)
            for inner in _modules(module):
                inner.attributes["training"] = mode
        case "requires_grad_":
            for tensor in weights.state(run, module, "parameter"):
                run.tensors.set_requires_grad(tensor, call.get(0, "requires_grad", TRUE))
        case "register_buffer" | "register_parameter":
            if name == "register_buffer" and isinstance(second, Tensor) and second.dtype != "number":
                second.known, second.memory.kind = True, "buffer"
            attributes.store_attribute(module, name_of(first), second)
        case "add_module":
            is_new, count = name_of(first) not in module.attributes, len(module.children.items)
            attributes.store_attribute(module, name_of(first), second)  # which appends a known layer to a Sequential
            is_unlisted = is_new and len(module.children.items) == count
            operators.extend(run, module.children, Seq([second] if is_unlisted else []))
        case "__setattr__":
            attributes.store_attribute(module, name_of(first), call.get(1, "value"))
        case "__getattr__":
            return module.attributes.get(name_of(first)) or unknown()
        case "append" | "extend" | "insert":
            run.call_method(module.children, name, call)
            module.children.items[:] = [run.tensors.held(module, item) for item in module.children.items]
        case "update" if module.kind in layers.DICTIONARIES and isinstance(first, Map):
            module.attributes |= {str(key): run.tensors.held(module, item) for key, item in first.items.items()}
        case "items" | "keys" | "values" if module.kind in layers.DICTIONARIES:
            return run.call_method(entries(module), name, call)
        case "modules" | "named_modules":
            return Seq([m if name == "modules" else tuple_of(number(), m) for m in _modules(module)], exact=False)
        case "children" if module.children.items:
            return Seq(module.children.items[:], module.children.exact, ahead=[])
        case "children" | "named_children" if children := _children(module):
            return Seq([m if name == "children" else tuple_of(Const(key), m) for key, m in children], exact=False)
        case "register_forward_hook" | "register_forward_pre_hook":
            kept = Seq([call.get(0, "hook")])
            module.forward_hooks += (("before" if "pre" in name else "after", kept),)
            return Instance(None, "", call.at, {"remove": bound(kept, "clear")})
        case "register_full_backward_hook" | "register_full_backward_pre_hook":
            module.hooked = call.at
        case "reset_parameters" | "reset_running_stats" if not module.cls:
            kinds = ("buffer", "parameter") if name == "reset_parameters" else ("buffer",)
            for tensor in weights.state(run, module, *kinds):
                run.tensors.write_unrecorded(PredictedWrite(tensor, call.at, name))
        case "apply" if run.tape.saves or _reconfigures(first):
            for inner in _modules(module):
                run.call(first, Call(call.at, [inner]))
        case "manual_backward":
            return training.backward(run, call)
        case "optimizers":
            return training.configured_optimizers(run, module, call.at)
        case "toggle_optimizer":  # freezes the other optimizers' parameters
            run.tape.doubts += 1
        case _ if name in _CONVERSIONS:
            if not conversions.asks_for_defaults(name, call):
                run.tape.stays_on_cpu = False
                for parameter in run.tape.parameters:
                    parameter.memory.expanded = None  # a copy has memory of its own
        case _ if name not in ("apply", "share_memory"):
            return run.call(attributes.attribute(run, module, name, call.at), call)
    return module


def _reconfigures(function: Value) -> bool:
    return isinstance(function, Function) and bool(_RECONFIGURES.search(function.closure.source.text(function.node)))


def _modules(module: Instance) -> list[Instance]:
    return [value for value in weights.contents(module, set()) if isinstance(value, Instance)]


def _children(module: Instance) -> list[tuple[str, Value]]:
    named: dict[Value, str] = {item: str(index) for index, item in enumerate(module.children.items)}
    named |= {value: name for name, value in module.attributes.items() if isinstance(value, Instance) and value.kind}
    return [(name, value) for value, name in named.items()]


def entries(module: Instance) -> Value:
    """The dictionary that a `ModuleDict` or a `ParameterDict` is, if its keys are known."""
    held = {name: value for name, value in module.attributes.items() if isinstance(value, Instance | Tensor)}
    known = held and module.children.exact and not any(name.startswith("<") for name in held)
    return Map(dict(held.items())) if known else unknown()
