"""Builds and calls torch.nn's layers and containers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from gradsan.source import ops
from gradsan.static import attributes, operators, weights
from gradsan.static.graph import CallPath, Layer, Memory, PredictedWrite, Tensor
from gradsan.static.run import Run
from gradsan.static.values import (
    FALSE,
    NONE,
    TRUE,
    Call,
    Class,
    Const,
    Instance,
    Map,
    Seq,
    Value,
    constant,
    number,
    tuple_of,
    unknown,
)

_SEVERAL_WEIGHTS = re.compile("LSTM|GRU|RNN|Attention|Transformer")  # for which one tensor stands
LISTS = ("nn.Sequential", "nn.ModuleList", "nn.ParameterList")
DICTIONARIES = ("nn.ModuleDict", "nn.ParameterDict")
# Layers that are not in the table and save as one that is.
_LIKE = {"nn.SyncBatchNorm": "nn.BatchNorm2d", "nn.Dropout1d": "nn.Dropout2d", "nn.Dropout3d": "nn.Dropout2d"}


def kind_of(cls: Class, has_forward: bool) -> str:
    """The torch.nn class that a class extends, as in `Instance.kind`."""
    for base in cls.foreign:
        if base.startswith("torch.nn."):
            return "nn." + base.rpartition(".")[2]
    return "nn.Module" if has_forward or any(base.endswith(("Module", "Model")) for base in cls.foreign) else ""


@cache
def _row(kind: str) -> ops.Op | None:
    return ops.find(_LIKE.get(kind, kind.replace("Lazy", "")))


def build(run: Run, kind: str, call: Call) -> Instance:
    made = Instance(None, kind, call.at, doubtful=run.tape.cut_loops > 0 and run.tape.conditions > run.loop_conditions)
    initialise(run, made, call)
    return made


def initialise(run: Run, layer: Instance, call: Call) -> None:
    """Run the constructor of the torch.nn class."""
    first = call.get(0, "modules")
    if layer.kind in (*LISTS, *DICTIONARIES) and isinstance(first, Map):
        items = {key: run.tensors.held(layer, item) for key, item in first.items.items()}
        named = {str(key): item for key, item in items.items() if isinstance(key, str | int)}
        for name, item in named.items():
            attributes.store_attribute(layer, name, item)
        layer.children = Seq(list(items.values()), first.exact and len(named) == len(items))
    elif layer.kind in DICTIONARIES:
        layer.children.exact = first is NONE
    elif layer.kind == "nn.Sequential":
        layer.children = Seq(call.args[:], not call.open_ended)
    elif layer.kind in LISTS and first is not NONE:
        given = run.items(first, call.at)
        operators.extend(run, layer.children, Seq([run.tensors.held(layer, item) for item in given.items], given.exact))
    if layer.kind == "nn.Sequential":
        run.sequentials.append(layer)
    if not (op := _row(layer.kind)):
        return
    layer.attributes |= dict(zip(op.settings, call.args, strict=False)) | call.kwargs
    if call.open_ended:
        layer.attributes |= {name: unknown() for name in op.settings if name not in layer.attributes}
    affine = layer.attributes.get("affine", layer.attributes.get("elementwise_affine", TRUE))
    if "Instance" in layer.kind:
        affine = layer.attributes.get("affine", FALSE)
    weighted = any("weight" in (role, *triggers) for role, triggers in op.saves.items()) and "Loss" not in layer.kind
    if weighted and affine is not FALSE:
        sizes = tuple(constant(layer.attributes.get(name, NONE)) for name in ("out_features", "in_features"))
        weight = run.tape.parameter(shape=sizes if all(isinstance(size, int) for size in sizes) else None)
        weight.as_made = not (call.open_ended or call.kwargs.keys() & {"device", "dtype"})
        attributes.store_attribute(layer, "weight", weight)
        if _SEVERAL_WEIGHTS.search(layer.kind):
            weight.memory.name = ""
        if isinstance(bias := layer.attributes.pop("bias", TRUE), Tensor) or bias is FALSE:
            layer.attributes["bias"] = NONE if bias is FALSE else unknown()
    if "BatchNorm" in layer.kind:
        layer.attributes["running_mean"] = Tensor(known=True, memory=Memory("buffer", "running_mean"))


def call(run: Run, module: Instance, call: Call) -> Value:
    """Call an object: its own `forward` or `__call__`, or that of its torch.nn class."""
    module.called = True
    weights.broadcast_buffers(run, module, call.at)
    if module.hooked:
        call = Call(call.at, [_hook(run, arg, module.hooked) for arg in call.args], call.kwargs, call.open_ended)
    own = attributes.own_attribute(run, module, "forward", call.at) if module.cls and module.kind else None
    own = own or (module.cls and attributes.own_attribute(run, module, "__call__", call.at))
    for hook in _forward_hooks(module, "before") if module.forward_hooks else ():
        if (changed := run.call(hook, Call(call.at, [module, tuple_of(*call.args)]))) is not NONE:
            call = replace(call, args=changed.items if isinstance(changed, Seq) else [changed])
    result = run.call(own, call) if own else forward(run, module, call)
    for hook in _forward_hooks(module, "after") if module.forward_hooks else ():
        if (changed := run.call(hook, Call(call.at, [module, tuple_of(*call.args), result]))) is not NONE:
            result = changed
    return _hook(run, result, module.hooked) if module.hooked else result


def _forward_hooks(module: Instance, when: str) -> list[Value]:
    return [hook for time, kept in module.forward_hooks if time == when for hook in kept.items]


def _hook(run: Run, value: Value, at: CallPath) -> Value:
    return run.tensors.alias(value, "hook", at) if isinstance(value, Tensor) and value.history.grad else value


def forward(run: Run, layer: Instance, call: Call) -> Value:
    """Run the `forward` of the torch.nn class."""
    first = call.get(0, "input")
    if layer.kind == "nn.Sequential":
        for child in layer.children.items[:]:
            run.budget -= 1
            if isinstance(child, Instance):
                child.in_sequential = True
            nested = child is layer or run.budget < 0
            first = run.call(unknown() if nested else child, Call(call.at, [first]))
        return first
    if layer.kind == "nn.Identity":
        return first
    weight = layer.attributes.get("weight_orig") or layer.attributes.get("weight")
    weight = weight if isinstance(weight, Tensor) and "Loss" not in layer.kind else None
    if not (op := _row(layer.kind)):
        return run.tensors.opaque("", call, weight or (weights.stand_in(run, layer) if layer.cls else None))
    if isinstance(first, Tensor) and first.dtype != "number" and op.returns != "tuple":
        first.known = True
    settings = layer.attributes
    if "Dropout" in layer.kind:
        return drop_out(run, op, call, settings, _writer(layer, inplace=True))
    if constant(flag := settings.get("inplace", FALSE), True) and (in_place := ops.find(f"{op.name}_")):
        return maybe_in_place(
            run, op, in_place, call, number() if layer.doubtful else flag, _writer(layer, inplace=True)
        )
    if weight and (limit := settings.get("max_norm", NONE)) is not NONE:
        writer = _writer(layer, inplace=False)
        run.tensors.write_unrecorded(
            PredictedWrite(weight, call.at, "embedding_renorm_", isinstance(limit, Const), writer)
        )
    result = run.tensors.apply(op, call, weight)
    statistics = settings.get("running_mean")
    if isinstance(statistics, Tensor) and isinstance(result, Tensor) and result.history.node:
        run.tape.save(result.history.node, statistics, call.at, "running_mean", sure=False)
    return result


def _writer(layer: Instance, inplace: bool) -> Layer:
    return Layer(layer.kind.removeprefix("nn."), layer.built_at, inplace, layer.in_sequential)


def drop_out(run: Run, op: ops.Op, call: Call, settings: Mapping[str, Value], layer: Layer | None) -> Value:
    """Run dropout. If it drops nothing, it returns its input itself."""
    source, flag = call.get(0, "input"), settings.get("inplace", FALSE)
    rate, training = settings.get("p", Const(0.5)), settings.get("training", TRUE)
    if not isinstance(source, Tensor):
        return unknown()
    if not (constant(rate, True) and constant(training, True)):
        return run.tensors.alias(source, "dropout", call.at)
    copying = ops.Op(op.name, nodes=("MulBackward0",))
    if constant(flag, True):
        return maybe_in_place(run, copying, ops.Op(f"{op.name}_", nodes=copying.nodes), call, flag, layer)
    if isinstance(rate, Const) and isinstance(training, Const):
        return run.tensors.apply(copying, Call(call.at, [source]))
    return run.tensors.alias(source, "dropout", call.at, sure=False)


def maybe_in_place(run: Run, op: ops.Op, in_place: ops.Op, call: Call, flag: Value, layer: Layer | None) -> Value:
    """Run an op whose `inplace` is true or unknown."""
    source = call.get(0, "input")
    if isinstance(flag, Const) or not isinstance(source, Tensor):
        return run.tensors.apply(in_place, call, layer=layer)
    run.tensors.write(PredictedWrite(source, call.at, in_place.name, sure=False, layer=layer))
    doubt = "result" not in op.saves  # in place, it would not save its input
    run.tape.doubts += doubt
    result = run.tensors.apply(op, call)
    run.tape.doubts -= doubt
    return result
