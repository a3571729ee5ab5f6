"""Calls: into the project's functions and classes, or on to the models of Python and PyTorch."""

import ast
import re
from dataclasses import replace

from gradsan.source.name_hints import Hint, suggests
from gradsan.source.syntax import parameters
from gradsan.static import (
    attributes,
    constants,
    contexts,
    layers,
    modules,
    names,
    protocols,
    python,
    pytorch,
    training,
    weights,
)
from gradsan.static.graph import CallPath, Grad, History, Tensor
from gradsan.static.project import Source, dotted
from gradsan.static.run import Run
from gradsan.static.values import (
    NONE,
    SPREAD,
    Call,
    Class,
    Const,
    Function,
    GradMode,
    Instance,
    Map,
    Optimizer,
    Partial,
    Ref,
    Scope,
    Seq,
    Super,
    Value,
    tensors_in,
    tuple_of,
    unknown,
)

_BUILT = re.compile(r"nn\.[A-Z]\w+\(")
_COPIES = re.compile(r"clone\b|detach\b|deepcopy")
_DEEPEST_CALL = 14
_DEEPEST_PART = 2  # levels of submodules; those below are read as entries of their own


def call(run: Run, callee: Value, call: Call) -> Value:
    match callee:
        case Ref():
            return python.call(run, callee.name, call) or pytorch.call(run, callee.name, call)
        case Instance():
            return layers.call(run, callee, call)
        case Partial():
            return run.call(
                callee.callee, Call(call.at, callee.args + call.args, callee.kwargs | call.kwargs, call.open_ended)
            )
        case Function():
            return _enter(run, callee, call)
        case Class():
            return instantiate(run, callee, call)
        case Tensor():
            return pytorch.call_unknown(run, callee, dotted(call.at.node), call)
    return unknown()


def call_method(run: Run, receiver: Value, name: str, call: Call) -> Value:
    match receiver:
        case Tensor():
            return pytorch.call_method(run, receiver, name, call)
        case Seq() | Map():
            return python.call_method(run, receiver, name, call)
        case Optimizer():
            return training.call_optimizer(run, receiver, name, call)
        case Const():
            return constants.call_method(receiver, name, call)
        case GradMode():
            return contexts.call_mode(run, receiver, name)
        case Class() if name == "apply" and receiver.is_autograd_function:
            return _apply(run, receiver, call)
        case Instance() | Super():
            if (found := attributes.own_attribute(run, receiver, name, call.at)) is not None:
                return run.call(found, call)
            return modules.call_inherited(
                run, receiver.receiver if isinstance(receiver, Super) else receiver, name, call
            )
    return run.call(attributes.attribute(run, receiver, name, call.at), call)


def instantiate(run: Run, cls: Class, call: Call) -> Value:
    if run.focus and run.building > _DEEPEST_PART:
        return unknown()
    made = Instance(cls, layers.kind_of(cls, names.member(run, cls, "forward") is not None), call.at)
    if made.kind or any(suggests(base, Hint.OPTIMIZER) for base in cls.foreign) or made.defines("__init__"):
        run.building += 1
        call_method(run, made, "__init__", call)
        run.building -= 1
    else:
        protocols.fill_record(run, made, cls, call)
    return made


def _enter(run: Run, function: Function, call: Call) -> Value:
    marks = names.decorators(function)
    if "contextmanager" in marks and not function.on_yield:  # the `with` statement runs it
        return GradMode(None) if call.open_ended else Partial(function, call.args, call.kwargs)
    if marks and not function.is_wrapped and (wrapper := _wrapped(run, function, call.at)):
        return run.call(wrapper, call)
    if run.focus and _is_bookkeeping(run.focus, function, call):
        return unknown()
    if run.skims and _can_be_skimmed(run, function):
        run.skimmed = True
        return run.tensors.opaque(function.name, call, weights.a_weight(run, call.get(0, "")))
    recursions = sum(running.node is function.node for running in run.stack)
    if run.budget < 0 or len(run.stack) >= _DEEPEST_CALL or recursions > 1 or (recursions and _is_blind(call)):
        return run.tensors.opaque(function.name, call)
    run.entered.add(function.node)
    closure = function.closure
    receiver = call.args[0] if function.owner and call.args else closure.receiver
    scope = Scope(closure.source, closure, function.name, call.at, function.owner or closure.owner, receiver)
    scope.on_yield = function.on_yield
    _bind(run, function.node.args, call, scope)
    enabled, doubt = run.tape.grad_enabled, False
    if marks:
        run.tape.grad_enabled, doubt = _under_decorators(run, function, marks)
    run.tape.doubts += doubt
    run.stack.append(function)
    body, first_write, backwards = function.node.body, len(run.tape.writes), len(run.tape.backwards)
    first_save = len(run.tape.saves)
    result = run.execute(body, scope) if isinstance(body, list) else run.evaluate(body, scope)
    run.stack.pop()
    if (
        run.skims
        and len(run.tape.backwards) == backwards
        and not any(write.tensor.known for write in run.tape.writes[first_write:])
    ):
        run.idle.add(function.node)
    run.tape.doubts -= doubt
    if marks:
        run.tape.grad_enabled = enabled
    if scope.yielded:
        scope.yielded.ahead = run.tape.saves[first_save:]
    return scope.yielded or result or NONE  # type: ignore[return-value]


def _wrapped(run: Run, function: Function, at: CallPath) -> Value | None:
    """The function inside those of the project's decorators that may write, if it has any."""
    made: Value | None = None
    for decorator in reversed(getattr(function.node, "decorator_list", ())):
        own = names.look_up(run, name, function.closure) if (name := dotted(decorator)).isidentifier() else None
        if isinstance(own, Function) and isinstance(body := own.node.body, list) and own.closure.source.may_write(body):
            inner = made or replace(function, is_wrapped=True)
            result = run.call(run.evaluate(decorator, function.closure), Call(at, [inner]))
            made = result if isinstance(result, Function) else made
    return made


def _can_be_skimmed(run: Run, function: Function) -> bool:
    """Whether it is shared code that writes nothing itself. What it calls is checked from entries of its own file."""
    source, body = function.closure.source, function.node.body
    return (
        source.file != run.home and isinstance(body, list) and (function.node in run.idle or not source.may_write(body))
    )


def _is_blind(call: Call) -> bool:
    """Whether nothing is known of the first argument, so that a recursion has no structure to descend."""
    first = call.get(0, "")
    return isinstance(first, Tensor) and not (first.known or first.history.node)


def _under_decorators(run: Run, function: Function, marks: str) -> tuple[bool, bool]:
    """Whether its body records gradients, and whether it may get copies. The project's decorators are only searched."""
    enabled = "enable_grad" in marks or (run.tape.grad_enabled and not suggests(marks, Hint.NO_GRAD))
    may_copy = False
    for node, name in zip(getattr(function.node, "decorator_list", ()), marks.split(" "), strict=True):
        if name.endswith("set_grad_enabled"):
            found = run.evaluate(node, function.closure)
        else:
            found = names.look_up(run, name, function.closure) if name.isidentifier() else NONE
        if isinstance(found, GradMode) and found.enabled is not None:
            enabled = found.enabled
        elif isinstance(found, Function):
            text = found.closure.source.text(found.node)
            enabled &= "no_grad" not in text or "enable_grad" in marks
            may_copy |= bool(_COPIES.search(text))
    return enabled, may_copy


def _is_bookkeeping(focus: Source, function: Function, call: Call) -> bool:
    """Whether the call goes into another file with no tensor, and shows no sign of making a layer or a tensor."""
    source = function.closure.source
    if source is focus or function.name.endswith(".__init__") or any(t.known or t.history.node for t in call.tensors()):
        return False
    return not (
        suggests(function.name.rpartition(".")[2], Hint.BUILDS_LAYER) or _BUILT.search(source.text(function.node))
    )


def _bind(run: Run, signature: ast.arguments, call: Call, scope: Scope) -> None:
    positional = len(signature.posonlyargs) + len(signature.args)
    kwargs = dict(call.kwargs)
    spread = kwargs.pop(SPREAD, None)
    for index, (parameter, default) in enumerate(parameters(signature)):
        value = call.args[index] if index < min(len(call.args), positional) else kwargs.pop(parameter.arg, None)
        if value is None and isinstance(spread, Tensor):
            value = run.tensors.part(spread, parameter.arg)
        elif value is None:
            value = run.evaluate(default, scope.parent or scope) if default and not call.open_ended else unknown()
        scope.names[parameter.arg] = value
    if signature.vararg:
        scope.names[signature.vararg.arg] = tuple_of(*call.args[positional:], exact=not call.open_ended)
    if signature.kwarg:
        scope.names[signature.kwarg.arg] = Map(dict(kwargs.items()), exact=not call.open_ended)


def _apply(run: Run, cls: Class, call: Call) -> Value:
    """A custom autograd Function: its forward runs without gradients, and then it becomes one node."""
    forward = names.member(run, cls, "forward")
    if not isinstance(forward, Function):
        return run.tensors.opaque("", call)
    inputs, saved, dirty = call.tensors(), Seq(), Seq()
    context = Instance(None, "", call.at)
    for name, kept in (("save_for_backward", saved), ("mark_dirty", dirty)):
        context.attributes[name] = Partial(Ref("<keep>"), [kept])
    history = run.tape.record(cls.node.name, inputs)
    enabled, run.tape.grad_enabled = run.tape.grad_enabled, False
    if setup := names.member(run, cls, "setup_context"):
        result = run.call(forward, call)
        run.call(setup, Call(call.at, [context, tuple_of(*call.args), result]))
    else:
        result = run.call(forward, call.after(context))
    run.tape.grad_enabled = enabled
    if not history.node:
        return result
    for tensor in tensors_in(saved):
        role = "input" if tensor in inputs else "result"
        run.tape.save(history.node, tensor, call.at, role, sure=history.grad is Grad.YES)

    def output(value: Value) -> Value:
        if not isinstance(value, Tensor) or value.dtype:
            return value
        if value in inputs and value not in dirty.items:
            value = run.tensors.alias(value, "hook", call.at)
        elif value not in inputs:  # how it was made, inside, is no longer autograd's concern
            for step in value.aliases:
                step.under_no_grad = False
        value.history = History(history.grad, history.node)
        return value

    return result.like(list(map(output, result.items))) if isinstance(result, Seq) else output(result)
