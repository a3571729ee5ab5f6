"""PyTorch's functions and tensor methods, and calls on values that may be tensors, models or optimizers."""

import re

from gradsan.source import ops
from gradsan.source.name_hints import Hint, suggests
from gradsan.static import conversions, layers, libraries, modules, torch_functions, training, weights
from gradsan.static.graph import Grad, PredictedWrite, Tensor
from gradsan.static.project import dotted
from gradsan.static.run import Run
from gradsan.static.values import (
    FALSE,
    NONE,
    TRUE,
    Call,
    Const,
    GradMode,
    Instance,
    Optimizer,
    Seq,
    Value,
    about,
    constant,
    key_of,
    size_of,
    tensors_in,
    tuple_of,
    unknown,
)

_FACTORY = re.compile(
    r"(new_)?(zeros|ones|empty|full|tensor|rand|randn|randint|randperm|arange|linspace|eye|from_numpy|\w*Tensor"
    r"|sparse_\w+_tensor)(_like)?"
)
_INTEGER_FACTORY = re.compile("randint|randperm|arange|LongTensor")
_PLAIN_METHODS = frozenset({"size", "dim", "numel", "item", "tolist", "numpy", "stride", "ndimension", "nelement"})
_NOT_WRITES = frozenset({"share_memory_", "rename_", "clip_grad_norm_", "clip_grad_value_", "unscale_"})
_FLOAT_FACTORIES = frozenset({"zeros", "ones", "empty", "rand", "randn", "eye", "linspace"})
_SPARSE_PARTS = frozenset({"values", "_values", "coalesce"})
_DROPOUT_SETTINGS = ((1, "p", Const(0.5)), (2, "training", TRUE), (3, "inplace", FALSE))
_WRAPPERS = frozenset({"prepare", "setup", "unwrap_model"})  # of Accelerate and Fabric, which return what they get


def call(run: Run, path: str, call: Call) -> Value:
    """A function from outside the project."""
    package, _, name = path.rpartition(".")
    if not path.startswith("torch."):
        return libraries.call(run, path, call)
    if handler := torch_functions.FUNCTIONS.get(name):
        return handler(run, call)
    if package.startswith("torch.optim") and name[0].isupper() and "scheduler" not in package:
        return training.optimizer(run, name, call)
    if package.startswith("torch.nn") and name[0].isupper():
        return layers.build(run, f"nn.{name}", call)
    if package == "torch.nn.init" or name.startswith("_foreach_"):
        return _write_all(run, name, call, recorded=package == "torch")
    if package == "torch" and _FACTORY.fullmatch(name):
        return _make(run, name, call)
    prefix = "F." if package == "torch.nn.functional" else f"{package}.".removeprefix("torch.").removeprefix("Tensor.")
    return _run_op(run, prefix + name, call) or run.tensors.opaque(path, call)


def call_method(run: Run, receiver: Tensor, name: str, call: Call) -> Value:
    """A method of a tensor, or of an unknown value."""
    if name == "size" and receiver.dtype != "number":
        axis = call.get(0, "dim")
        return about(receiver, "shape") if axis is NONE else size_of(receiver, key_of(axis))
    if name in _PLAIN_METHODS or receiver.dtype == "number":
        run.tape.use_as_data([receiver] if name == "numpy" else ())
        return about(receiver, (name, *map(key_of, call.args)))
    if name == "backward":
        return training.backward(run, call if call.args and not receiver.history.node else call.after(receiver))
    if name == "detach":
        return run.tensors.alias(receiver, name, call.at).as_known()
    if name == "detach_":
        run.tensors.detach_in_place(receiver)
        return receiver
    if name == "requires_grad_":
        run.tensors.set_requires_grad(
            receiver.parts.get(weights.STAND_IN, receiver), call.get(0, "requires_grad", TRUE)
        )
        return receiver
    if not receiver.known and (result := _call_helper(run, receiver, name, call)):
        return result
    if name in ops.CONVERSIONS:
        return conversions.convert(run, receiver, name, call)
    if name in _SPARSE_PARTS and receiver.known:
        return run.tensors.alias(receiver, name, call.at, sure=name != "coalesce")
    if name.startswith("new") and (name == "new" or _FACTORY.fullmatch(name)):
        return _make(run, name, call)
    if name == "where" and call.args:
        return _run_op(run, name, Call(call.at, [call.args[0], receiver, *call.args[1:]])) or unknown()
    if _is_tensor_method(receiver, name, call) and (result := _run_op(run, name, call.after(receiver))):
        return result
    if receiver.known:
        return run.tensors.opaque(name, call.after(receiver))
    callee = run.tensors.part(receiver, name)
    if isinstance(callee, Tensor) and receiver.history.node:  # a method of a distribution, say
        return run.tensors.opaque(name, call.after(receiver) if name != "sample" else Call(call.at))
    return run.call(receiver if name == "forward" else callee, call)


def _is_tensor_method(receiver: Tensor, name: str, call: Call) -> bool:
    """Whether the receiver is the op's operand, as in `x.relu()` and not in `model.relu(x)`."""
    if receiver.known or not any(tensor.known or tensor.history.node for tensor in call.tensors()):
        return receiver.known or name not in receiver.parts
    return name.endswith("_") or ops.takes_two_tensors(name)


def _call_helper(run: Run, receiver: Tensor, name: str, call: Call) -> Value | None:
    """The methods of a model, an optimizer or a scaler whose definition was not found."""
    first = call.get(0, "")
    if name == "step" and isinstance(first, Optimizer):  # a scaler's
        return training.call_optimizer(run, first, name, call)
    if name == "step" and _may_step_an_optimizer(call):
        return training.call_optimizer(run, Optimizer("", []), name, call)
    if name in ("parameters", "named_parameters", "load_state_dict", "zero_grad"):
        return modules.call_inherited(run, receiver, name, call)
    if name in ("train", "eval", "cuda", "to") and not receiver.history.node and weights.STAND_IN in receiver.parts:
        return receiver
    if name == "fit" and isinstance(model := call.get(0, "model"), Instance):
        run.tape.stays_on_cpu &= constant(receiver.parts.get("accelerator", NONE)) == "cpu"
        return training.fit(run, model, call.at)
    if name in _WRAPPERS and call.args:
        run.tape.stays_on_cpu = False
        return first if len(call.args) == 1 else tuple_of(*call.args)
    if name == "enter_context" and isinstance(first, GradMode):  # the `with` of the `ExitStack` ends it
        return run.call_method(first, "__enter__", Call(call.at))
    if name == "get" and call.args:
        return run.tensors.part(receiver, key_of(first))
    if name in ("append", "extend", "update"):
        receiver.history = run.tape.record("", [receiver, *call.tensors()]) if call.tensors() else receiver.history
        return NONE
    return None


def _may_step_an_optimizer(call: Call) -> bool:
    named = " ".join(map(dotted, (call.at.node, *getattr(call.at.node, "args", ()))))
    return suggests(named, Hint.OPTIMIZER) and not suggests(dotted(call.at.node), Hint.SCHEDULER)


def call_unknown(run: Run, callee: Tensor, name: str, call: Call) -> Value:
    """Call an unknown value. It may be a model, whose weights an optimizer writes."""
    return run.tensors.opaque(name, call, weights.stand_in(run, callee) if call.tensors() else None)


def _run_op(run: Run, name: str, call: Call) -> Value | None:
    first = call.get(0, "input")
    writes = name.endswith("_") and not name.endswith("__")
    if name.rpartition(".")[2] in _NOT_WRITES:
        return first
    op = ops.find_bare(name) if len(call.args) == 1 and not (call.kwargs or call.open_ended) else None
    op = op or ops.find(name, one_tensor=len(call.tensors()) < 2 or isinstance(first, Seq))
    if op is None and not writes:
        return None
    op = op or ops.Op(name, nodes=(name,))
    if isinstance(first, Tensor) and first.dtype != "number":
        first.known |= first.history.grad is Grad.YES or "." in name or writes
    if name in ("max", "min") and len(call.args) > 1 and not any(t.known for t in tensors_in(call.args[1])):
        op = ops.find(name, one_tensor=True) or op
    if "dropout" in name:
        settings = {key: call.get(index, key, default) for index, key, default in _DROPOUT_SETTINGS}
        return layers.drop_out(run, op, call, settings, None)
    flag = call.get(op.params.index("inplace"), "inplace", FALSE) if "inplace" in op.params else FALSE
    if constant(flag, True) and (in_place := ops.find(f"{op.name}_", one_tensor=True)):
        return layers.maybe_in_place(run, op, in_place, call, flag, None)
    weight, limit = call.get(1, "weight"), call.get(3, "max_norm")
    if name == "F.embedding" and limit is not NONE and isinstance(weight, Tensor):
        run.tensors.write_unrecorded(PredictedWrite(weight, call.at, "embedding_renorm_", isinstance(limit, Const)))
    if name == "einsum":
        return run.tensors.apply(op, Call(call.at, [Seq([*call.tensors()])]))
    return run.tensors.apply(op, call, sure=not name.startswith("resize"))  # to the same size, it writes nothing


def _make(run: Run, name: str, call: Call) -> Tensor:
    data = call.get(0, "")
    if name.endswith("Tensor") and isinstance(data, Tensor) and data.known:  # the legacy constructors do not copy
        return run.tensors.alias(data, "alias", call.at, sure=False)
    made = run.tensors.fresh(call)
    if name.removeprefix("new_") in ("zeros", "ones", "empty", "rand", "randn") and not call.open_ended:
        made.memory.rank = len(call.args) if len(call.args) > 1 else 0  # one argument may be a whole shape
    made.as_made = name in _FLOAT_FACTORIES and not (call.open_ended or call.kwargs.keys() & {"device", "dtype"})
    if _INTEGER_FACTORY.match(name) and "dtype" not in call.kwargs:
        made.dtype = "int"
    if isinstance(out := call.kwargs.get("out"), Tensor):
        return run.tensors.write(PredictedWrite(out, call.at, name, out=True))
    return made


def _write_all(run: Run, name: str, call: Call, recorded: bool) -> Value:
    target = call.get(0, "tensor")
    if not name.endswith("_"):
        return run.tensors.opaque(name, call)
    for tensor in tensors_in(target):
        (run.tensors.write if recorded else run.tensors.write_unrecorded)(PredictedWrite(tensor, call.at, name))
    return target
