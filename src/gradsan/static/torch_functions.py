"""PyTorch's functions that are no plain ops: grad modes, checkpoints, wrappers of models and the like."""

from collections.abc import Callable

from gradsan.static import operators, training, weights
from gradsan.static.graph import PredictedWrite, Tensor
from gradsan.static.run import Run
from gradsan.static.values import (
    FALSE,
    NONE,
    TRUE,
    Call,
    Const,
    GradMode,
    Instance,
    Seq,
    Value,
    const,
    constant,
    number,
    tensors_in,
    tuple_of,
    unknown,
)


def _parameter(run: Run, call: Call) -> Value:
    made = run.tensors.parameter_of(call.get(0, "data"))
    run.tensors.set_requires_grad(made, call.get(1, "requires_grad", TRUE))
    return made


def _variable(run: Run, call: Call) -> Value:
    data = call.get(0, "")
    made = run.tensors.alias(data, "detach", call.at, sure=False).as_known() if isinstance(data, Tensor) else unknown()
    run.tensors.set_requires_grad(made, call.kwargs.get("requires_grad", FALSE))
    return made


def _set_grad_enabled(run: Run, call: Call) -> Value:
    run.tape.grad_enabled = operators.truth(run, call.get(0, "mode"), wanted=True)
    return GradMode(run.tape.grad_enabled)


def _grad(run: Run, call: Call) -> Value:
    outputs, inputs = tensors_in(call.get(0, "outputs")), tensors_in(call.get(1, "inputs"))
    higher = constant(call.get(4, "create_graph", FALSE), True)
    retain = bool(constant(call.get(3, "retain_graph"), True) or higher)
    run.tape.backward(outputs, call.at, retain=retain, inputs=inputs, accumulate=False)
    gradients = (Tensor(run.tape.record("", outputs if higher else ()), known=True) for _ in inputs)
    return tuple_of(*gradients, exact=False)


def _checkpoint(run: Run, call: Call) -> Value:
    kwargs = {name: value for name, value in call.kwargs.items() if name not in ("use_reentrant", "preserve_rng_state")}
    inner, first_save = Call(call.at, call.args[1:], kwargs, call.open_ended), len(run.tape.saves)
    result = run.call(call.get(0, "function"), inner)
    run.tape.forget_since(first_save, inner.tensors())
    return result


def _functional_call(run: Run, call: Call) -> Value:
    """Calls the module. Unless it is given its own weights, what it saves is not sure."""
    module, given = call.get(0, "module"), set(tensors_in(call.get(1, "parameter_and_buffer_dicts")))
    args, kwargs = call.get(2, "args", Seq()), call.get(3, "kwargs")
    inner = Call(call.at, args.items if isinstance(args, Seq) else [args], open_ended=kwargs is not NONE)
    doubt = not (
        given and isinstance(module, Instance) and given <= set(weights.state(run, module, "parameter", "buffer"))
    )
    run.tape.doubts += doubt
    result = run.call(module, inner)
    run.tape.doubts -= doubt
    return result


def _reparametrise(run: Run, call: Call) -> Value:
    """The layer itself. One tensor stands for those that its weight is now computed from."""
    layer = call.get(0, "module")
    if isinstance(layer, Instance) and isinstance(weight := layer.attributes.pop("weight", None), Tensor):
        layer.attributes["weight_orig"] = weight
        weight.shape, weight.memory.name = None, ""
    return layer


def _of_integers(run: Run, call: Call) -> Value:
    run.tape.use_as_data(tensors_in(call.get(0, "input")))
    return Tensor(known=True, dtype="int")


def _spawn(run: Run, call: Call) -> Value:
    args = run.items(call.get(1, "args", Seq()), call.at).items
    return run.call(call.get(0, "fn"), Call(call.at, [number(), *args]))


def _all_reduce(run: Run, call: Call) -> Value:
    for tensor in tensors_in(call.get(0, "tensor")):
        run.tensors.write_unrecorded(PredictedWrite(tensor, call.at, "all_reduce", silent=True))
    return NONE


def _as_tensor(run: Run, call: Call) -> Value:
    data = call.get(0, "data")
    if isinstance(data, Tensor) and data.dtype != "number":
        return run.tensors.alias(data, "as_tensor", call.at, sure=False).as_known()
    return Tensor(known=True)


FUNCTIONS: dict[str, Callable[[Run, Call], Value]] = {
    "no_grad": lambda run, call: GradMode(False),
    "inference_mode": lambda run, call: GradMode(call.get(0, "mode", TRUE) is FALSE),
    "enable_grad": lambda run, call: GradMode(True),
    "set_grad_enabled": _set_grad_enabled,
    "is_grad_enabled": lambda run, call: const(run.tape.grad_enabled),
    **dict.fromkeys(
        ("allow_mutation_on_saved_tensors", "saved_tensors_hooks", "save_on_cpu"), lambda *_: GradMode(None, hooks=True)
    ),
    **dict.fromkeys(("is_scripting", "is_tracing", "is_compiling", "is_in_onnx_export"), lambda *_: FALSE),
    "is_tensor": lambda run, call: TRUE if getattr(call.get(0, ""), "known", False) else number(),
    "Parameter": _parameter,
    "Variable": _variable,
    "as_tensor": _as_tensor,
    "detach": lambda run, call: run.call_method(call.get(0, "input"), "detach", Call(call.at)),
    "backward": training.backward,
    "grad": _grad,
    "checkpoint": _checkpoint,
    "functional_call": _functional_call,
    **dict.fromkeys(("weight_norm", "spectral_norm"), _reparametrise),
    "one_hot": _of_integers,
    "device": lambda run, call: call.get(0, "device") if isinstance(call.get(0, "device"), Const) else number(),
    "spawn": _spawn,
    "all_reduce": _all_reduce,
    "DistributedDataParallel": weights.distribute,
    **dict.fromkeys(("compile", "script", "DataParallel"), lambda run, call: call.get(0, "module", unknown())),
}
