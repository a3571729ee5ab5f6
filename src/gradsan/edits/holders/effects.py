"""What a call does with the memory that it is given: whether it writes it, keeps it or returns it."""

import ast
import builtins
from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.edits.holders.callees import Callees, Function, Step
from gradsan.edits.holders.flow import Flow
from gradsan.edits.holders.memory import NOTHING, Memory, Value, container, for_caller, items, one, outside, union
from gradsan.edits.holders.project import UNKNOWN_LAYER, Project, Unshown, imported_path, place
from gradsan.edits.holders.state import State
from gradsan.source import aliases, ops
from gradsan.source.name_hints import Hint, suggests
from gradsan.source.nodes import SourceNode
from gradsan.source.syntax import IMPLICIT_PARAMETERS, called_name, parameters_of, passed_to, sets_inplace

Call = SourceNode[ast.Call]
Arguments = dict[ast.expr, Value]

_MAKE_A_NUMBER = frozenset({"len", "range", "int", "float", "bool", "str", "print", "round", "isinstance", "hasattr"})
_FORWARD_HOOKS = ("register_forward_hook", "register_forward_pre_hook", "register_module_forward_hook")
_COLLECTIVES = ("all_reduce", "broadcast", "reduce", "recv", "irecv", "all_gather", "scatter", "reduce_scatter")


@dataclass(frozen=True)
class _Summary:
    returned: Value
    kept: dict[str, str]  # parameters, each with the clause that says how
    written: set[str]
    writes_outside: bool


class Effects:
    def __init__(self, project: Project) -> None:
        self.project, self.callees = project, Callees(project)
        self._summaries: dict[ast.AST, _Summary | None] = {}
        self._hooks: list[Call] | None = None

    def of_call(self, call: Call, own: Value, given: Arguments, state: State) -> Value:
        """`own` is the value of the receiver, or of a callee that is no attribute."""
        node, name = call.node, called_name(call.node)
        path = imported_path(call.at(node.func))
        if path.startswith("torch.") and name == "checkpoint" and node.args:
            called, inner = node.args[0], without_checkpoint(call)
            return self.of_call(inner, given[called], {k: v for k, v in given.items() if k is not called}, state)
        if path.startswith("torch."):
            return _of_op(node, path, next(iter(given.values()), NOTHING), given, state)
        is_method = isinstance(node.func, ast.Attribute) and not path
        is_op = is_method and aliases.key(node.func) != f"self.{name}" and _is_tensor_method(node)
        if is_method and own and all(part.kind == "tensor" for part in own):
            return _of_op(node, name, own, given, state)
        if is_method and own and all(part.kind in ("container", "constant") for part in own):
            state.store(own, union(items(v) if name in ("extend", "update") else v for v in given.values()), call)
            return own | items(own) | union(given.values())
        results = [self._of_module(call, steps, given, state) for steps in self.callees.modules(call)]
        is_module = bool(results)
        for function in () if is_module else self.callees.functions(call.at(node.func)):
            results.append(self._of_function(call, function, _by_name(function, node, given), own, state))
        results += [_of_op(node, name, own, given, state)] if is_op and not is_module else []
        return union(results) if results else self._of_unknown(call, own, given, state)

    def _of_module(self, call: Call, steps: list[Step], given: Arguments, state: State) -> Value:
        value = first = union(given.values())
        for index, step in enumerate(steps):
            if step == UNKNOWN_LAYER:
                value = self._given_away(call, value, state)
            elif isinstance(step, str):
                is_in_place = step.endswith("_") or sets_inplace(call.node)
                state.write(value if is_in_place else NOTHING)
                value = value if is_in_place or may_return_input(step) else one(Memory("tensor", has_pieces=True))
            else:
                passed = _by_name(step, call.node, given) if not index else dict.fromkeys(_inputs(step)[:1], value)
                value = self._of_function(call, step, passed, NOTHING, state)
        if hook := self.hook_on(call.node.func, call):
            state.keep(first | value, f"the forward hook at {place(hook)} may keep it")
        return value

    def _of_function(self, call: Call, function: Function, passed: dict[str, Value], own: Value, state: State) -> Value:
        if not (summary := self.summary(function)):
            return self._given_away(call, union(passed.values()), state)
        state.write(union(passed.get(name, NOTHING) for name in summary.written))
        if summary.writes_outside:
            state.write(outside("the callee's state") | items(own))
        for name, kept_by in summary.kept.items():
            state.keep(passed.get(name, NOTHING), kept_by)
        if "*" in passed:
            return for_caller(summary.returned, passed) | self._given_away(call, passed["*"], state)
        return for_caller(summary.returned, passed)

    def summary(self, function: Function) -> _Summary | None:
        """None if the function calls itself, or is too long to follow."""
        if function.node not in self._summaries:
            self._summaries[function.node] = None
            try:
                flow = Flow(function, self.of_call).run()
            except Unshown:
                return None
            kept = {part.parameter: part.kept_by for part in union(flow.parameters.values()) if part.kept_by}
            state = flow.state
            self._summaries[function.node] = _Summary(flow.returned, kept, state.written, state.writes_outside)
        return self._summaries[function.node]

    def _of_unknown(self, call: Call, own: Value, given: Arguments, state: State) -> Value:
        name, values = called_name(call.node), union(given.values())
        is_plain = isinstance(call.node.func, ast.Name)
        if is_plain and name == "setattr":
            state.store(next(iter(given.values())), values, call)
        if is_plain and hasattr(builtins, name):
            return _of_builtin(name, list(given.values()))
        if self.callees.classes(name, call):
            state.keep(values, f"the object made at {place(call)} may keep it")
            return outside(f"the object made at {place(call)} may hold it")
        if imported_path(call.at(call.node.func)):  # a library's function, as opposed to an object, keeps nothing
            return items(values) | one(Memory("tensor"))
        if suggests(name, Hint.STORES) and not is_plain:
            state.store(own, values, call)
        if self.project.is_strict:
            return self._given_away(call, values, state) | own
        return values if suggests(name, Hint.MAY_BE_IDENTITY) else one(Memory("tensor", has_pieces=True))

    def _given_away(self, call: Call, value: Value, state: State) -> Value:
        """What a call that cannot be followed returns."""
        if not self.project.is_strict:
            return value
        kept_by = f"`{aliases.key(call.node.func)}` at {place(call)} could not be followed, and may hold it"
        state.keep(value, kept_by)
        return value | outside(kept_by)

    def hook_on(self, module: ast.expr | None, near: SourceNode[ast.AST]) -> Call | None:
        """A forward hook that may keep the module's input or output. It may be registered only after training."""
        if self._hooks is None:
            self._hooks = []
            methods = (spot for name in _FORWARD_HOOKS for spot in self.project.named(name, near))
            calls = (spot.at(spot.parent) for spot in methods if isinstance(spot.parent, ast.Call))
            self._hooks = [call for call in calls if not self._keeps_nothing(call)]
        for call in self._hooks:
            hooked = getattr(call.node.func, "value", None)
            if not (isinstance(hooked, ast.Attribute) and isinstance(module, ast.Attribute)):
                return call
            if hooked.attr == module.attr or not self.project.module_calls.by_attribute.get(("Module", hooked.attr)):
                return call
            if any(len(layers) > 1 for layers in self.project.module_calls.by_attribute["Module", hooked.attr]):
                return call  # its last layer's output is its own
        return None

    def _keeps_nothing(self, registration: Call) -> bool:
        hooks = [
            hook for given in registration.node.args[:1] for hook in self.callees.functions(registration.at(given))
        ]
        summaries = [(self.summary(hook), _inputs(hook)[1:]) for hook in hooks]
        return bool(hooks) and all(
            summary and tensors and not {*summary.kept, *summary.written} & {*tensors} for summary, tensors in summaries
        )


def may_return_input(layer: str) -> bool:
    """Whether a layer of PyTorch's, such as `nn.Dropout`, may return its input's memory in some mode."""
    op = ops.find(layer)
    return layer.endswith("_") or "Dropout" in layer or not op or op.returns not in ("new", "tuple")


def without_checkpoint(call: Call) -> Call:
    """`f(x)` for `checkpoint(f, x)`, at the same place."""
    function, *arguments = call.node.args
    inner = ast.copy_location(ast.Call(function, arguments, []), call.node)
    return _InPlaceOf(call.file, call.tree, inner, call)


@dataclass(frozen=True)
class _InPlaceOf(SourceNode[ast.Call]):
    """A call that is not in the tree, and stands where another does."""

    real: Call

    @property
    def parent(self) -> ast.AST | None:
        return self.real.parent

    def outwards(self) -> Iterator[ast.AST]:
        return self.real.outwards()


def _inputs(function: Function) -> list[str]:
    return [name for name in parameters_of(function.node) if name not in IMPLICIT_PARAMETERS]


def _by_name(function: Function, call: ast.Call, given: Arguments) -> dict[str, Value]:
    """The values by parameter. Those whose parameter the call does not show are under `*`."""
    passed = {name: value for name, value in passed_to(function.node, call).items() if name in _inputs(function)}
    rest = union(value for node, value in given.items() if node not in passed.values())
    rest = frozenset(part for part in rest if part.kind != "constant")
    return {name: given[node] for name, node in passed.items()} | ({"*": rest} if rest else {})


def _is_tensor_method(call: ast.Call) -> bool:
    name = called_name(call)
    return bool(ops.find(name) or aliases.base_of(call) or name in ("backward", "tolist", "values", "indices"))


def _of_op(call: ast.Call, path: str, first: Value, given: Arguments, state: State) -> Value:
    """A function of PyTorch's, or a tensor's method. `first` is its first argument, or the receiver."""
    name, package = called_name(call), path.rpartition(".")[0].rpartition(".")[2]
    if out := next((given.get(keyword.value) for keyword in call.keywords if keyword.arg == "out"), None):
        state.write(out)
        return out
    if name == "set_":
        state.keep(first | union(given.values()), "`set_` makes two tensors share it")
    if aliases.is_in_place(call) or sets_inplace(call) or (package == "distributed" and name in _COLLECTIVES):
        state.write(NOTHING if name in ("requires_grad_", "detach_") else first)
        return first
    op = ops.find(f"{package}.{name}") or ops.find(name) or ops.find(f"F.{name}")
    if name in ops.PIECES:
        return one(Memory("tensor", within=first, has_pieces=name not in ("meshgrid", "broadcast_tensors")))
    if aliases.base_of(call) or (op and op.returns not in ("new", "tuple", "value")):
        return items(first)
    if (
        op
        or aliases.step_back(call)[0] == "source"
        or name in ("backward", "tolist", "grad")
        or name.endswith("indices")
    ):
        return one(Memory("tensor", has_pieces=True))
    return items(first | union(given.values())) | one(Memory("tensor"))


def _of_builtin(name: str, values: list[Value]) -> Value:
    match name:
        case _ if name in _MAKE_A_NUMBER:
            return NOTHING
        case "zip" | "enumerate":
            parts = [NOTHING, *map(items, values[:1])] if name == "enumerate" else list(map(items, values))
            return container([one(Memory("container", contents=union(parts), parts=parts))])
        case "list" | "tuple" | "set" | "sorted" | "reversed" | "iter":
            return container(map(items, values))
        case "dict":
            return container(values)
        case "sum" | "abs" | "pow":
            return one(Memory("tensor"))
        case "super":
            return outside("other code may hold the object")
    return union(values) | items(union(values))
