"""Follows expressions and assignments, to see which memory each value may refer to."""

import ast
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from gradsan.edits.holders import memory
from gradsan.edits.holders.memory import NOTHING, Memory, Value, container, items, one, outside, union
from gradsan.edits.holders.project import Unshown, imported_path, place
from gradsan.edits.holders.splits import Split
from gradsan.edits.holders.state import STALE, State, Variables, is_stale, joined
from gradsan.source import aliases, ops
from gradsan.source.nodes import Expression, SourceNode
from gradsan.source.syntax import called_name, parameters_of

_LAYOUT = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "requires_grad"})
_MOST_STEPS = 200_000  # expressions that are followed in one function
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)

# What a call returns, given the values of what is called or of its receiver, and of its arguments.
CallEffect = Callable[[SourceNode[ast.Call], Value, dict[ast.expr, Value], State], Value]


class Evaluator:
    """The part of a `Flow` that is below the statement."""

    def __init__(self, scope: SourceNode[ast.AST], call: CallEffect, splits: Sequence[Split]) -> None:
        self._scope, self._call, self._splits = scope, call, splits
        self._steps = 0
        self._closures: dict[str, list[Memory]] = {}  # by a variable that they read
        self._is_reshaped = any(_reshapes(split) for split in splits)
        self.state = State()
        self.returned = NOTHING
        self.met: dict[Split, Value] = {}  # with the values that it split

    def _go_on(self, *branches: Variables | None) -> bool:
        """Joins the branches. Returns whether any of them gets here."""
        variables = joined(*branches)
        self.state.variables = variables or {}
        return variables is not None

    def _test(self, test: ast.expr) -> None:
        """A variable that is tested is taken to be a tensor wherever it is then used as one."""
        self._value(test)
        for name in aliases.reads(test) & self.state.variables.keys():
            value = self.state.variables[name]
            self.state.variables[name] = frozenset(part for part in value if part.kind != "constant" or part is STALE)

    def _assign(self, target: ast.expr, value: Value, *, rebinds: bool = False) -> None:
        match target:
            case ast.Name(id=name):
                self._bind(name, value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                is_starred = any(isinstance(part, ast.Starred) for part in targets)
                parts = [items(value)] * len(targets) if is_starred else memory.unpacked(value, len(targets))
                for part, item in zip(targets, parts, strict=True):
                    self._assign(part, item)
            case ast.Starred(value=rest):
                self._assign(rest, container([value]))
            case ast.Attribute(value=base):
                self.state.store(self._value(base), value, self._scope.at(target))
            case ast.Subscript(value=base, slice=index):
                holder, _ = self._values([base, index])
                if aliases.base_of(target) and not rebinds:
                    self.state.write(frozenset(part for part in holder if part.kind != "container"))
                if isinstance(index, ast.Tuple | ast.Slice):
                    holder = frozenset(part for part in holder if part.kind == "container")
                self.state.store(holder, value, self._scope.at(target))

    def _bind(self, name: str, value: Value) -> None:
        self.state.variables[name] = value
        for closure in self._closures.get(name, ()):
            if closure.kept_by:
                self.state.keep(value, closure.kept_by)
            else:
                closure.contents |= value

    def _split(self, split: Split, old: Value) -> Value:
        self.met[split] = self.met.get(split, NOTHING) | old
        return self.state.split(old, is_written=split.is_written)

    def _values(self, nodes: Iterable[ast.AST]) -> list[Value]:
        """Operands wait in variables of their own, since a later one may write what an earlier one gave."""
        waiting = {f"<{id(node)}>": node for node in nodes if isinstance(node, ast.expr)}
        for name, node in waiting.items():
            self.state.variables[name] = self._value(node)
        return [self._fresh(self.state.variables.pop(name), node) for name, node in waiting.items()]

    def _fresh(self, value: Value, node: ast.expr) -> Value:
        if is_stale(value) and (self._is_reshaped or not _asks_for_layout(self._scope.at(node))):
            raise Unshown(f"`{aliases.key(node)}` may share its memory, and is read at {place(self._scope.at(node))}")
        return value - {STALE}

    def _value(self, node: ast.expr) -> Value:
        value = self._evaluate(node)
        for split in self._splits:
            if split.tensor.node is node and not split.before:
                value = self._split(split, value)
        return value

    def _evaluate(self, node: ast.expr) -> Value:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Unshown(f"the code around {place(self._scope.at(node))} is too long to follow")
        match node:
            case ast.Constant():
                return one(Memory("constant"))
            case ast.Name(id=name) if name in self.state.variables:
                return self._fresh(self.state.variables[name], node)
            case ast.Name(id=name):
                return outside(f"other code may hold `{name}`")
            case ast.Attribute() if imported_path(self._scope.at(node)).startswith(("torch.", "numpy.", "math.")):
                return NOTHING
            case ast.Attribute(value=base, attr=name):
                holder = self._value(base)
                if name in _LAYOUT:
                    return NOTHING
                is_state = isinstance(base, ast.Name) and base.id == "self"
                return outside(f"other code may hold `self.{name}`") if is_state else items(holder)
            case ast.Subscript(value=base, slice=index):
                holder, _ = self._values([base, index])
                return holder if isinstance(index, ast.Slice) else items(holder)
            case ast.Call(func=function):
                called = function.value if isinstance(function, ast.Attribute) else function
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
                own, *values = self._values([called, *given])
                if called_name(node) in _LAYOUT:
                    return NOTHING
                return self._call(self._scope.at(node), own, dict(zip(given, values, strict=True)), self.state)
            case ast.Tuple(elts=parts) if not any(isinstance(part, ast.Starred) for part in parts):
                values = self._values(parts)
                return one(Memory("container", contents=union(values), parts=values))
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict():
                return container(self._values(ast.iter_child_nodes(node)))
            case ast.Starred(value=inner):
                return items(self._value(inner))
            case ast.NamedExpr(target=target, value=source):
                self._assign(target, value := self._value(source))
                return value
            case ast.IfExp():
                self._test(node.test)
                start = dict(self.state.variables)
                value, after = self._value(node.body), self.state.variables
                self.state.variables = start
                value |= self._value(node.orelse)
                self._go_on(after, self.state.variables)
                return value
            case ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._in_own_scope(node)
        values = self._values(ast.iter_child_nodes(node))
        match node:
            case ast.BoolOp() | ast.Await():
                return union(values)
            case ast.Yield() | ast.YieldFrom():
                self.state.keep(union(values), f"it is yielded at {place(self._scope.at(node))}")
                self.returned |= outside("a generator may keep it")
            case ast.BinOp() if lists := [part for part in union(values) if part.kind == "container"]:
                return container(part.contents for part in lists)
        return one(Memory("tensor"))

    def _in_own_scope(self, node: ast.expr) -> Value:
        """A comprehension, or a lambda, which is taken to run where it stands and holds what it reads."""
        loops = node.generators if isinstance(node, _COMPREHENSIONS) else []
        own = {name.id for loop in loops for name in ast.walk(loop.target) if isinstance(name, ast.Name)}
        own |= {*parameters_of(node), *rest_parameters(node)}
        hidden = {name: self.state.variables.get(name, NOTHING) for name in own & self.state.variables.keys()}
        results: list[Value] = []
        if isinstance(node, ast.Lambda):
            self.state.variables |= {name: outside(f"the lambda's caller may hold `{name}`") for name in own}
            results = [self.state.variables.get(name, NOTHING) for name in free_names(node)]
            self._value(node.body)
        sources = {loops[0]: self._value(loops[0].iter)} if loops else {}
        for _ in range(2 * bool(loops)):
            for loop in loops:
                self._assign(loop.target, items(sources[loop] if loop in sources else self._value(loop.iter)))
                self._values(loop.ifs)
            results += self._values(ast.iter_child_nodes(node))
        for name in own:
            self.state.variables.pop(name, None)
        stale = {name for name, value in hidden.items() if any(memory.overlap(value, v) for v in self.met.values())}
        self.state.variables |= {name: value | {STALE} if name in stale else value for name, value in hidden.items()}
        return container(results)


def rest_parameters(scope: ast.AST) -> list[str]:
    signature = getattr(scope, "args", None)
    return [arg.arg for arg in (signature.vararg, signature.kwarg) if arg] if signature else []


@lru_cache(maxsize=1024)
def free_names(scope: ast.AST) -> frozenset[str]:
    """The variables of the enclosing scopes that a function, a lambda or a class reads."""
    read: set[str] = set()
    own, declared = {*parameters_of(scope), *rest_parameters(scope)}, set[str]()
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda() | ast.ClassDef():
                read |= free_names(node)
            case ast.Name(id=name):
                (read if isinstance(node.ctx, ast.Load) else own).add(name)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                declared.update(names)
            case _:
                waiting += ast.iter_child_nodes(node)
    return frozenset((read - own) | declared)


def _asks_for_layout(spot: Expression) -> bool:
    """Whether only the tensor's shape or type is read, as in `x.shape`, `x.size(0)`, `len(x)` or `zeros_like(x)`."""
    match spot.parent:
        case ast.Attribute(attr=name):
            return name in _LAYOUT or name.startswith("new_")
        case ast.Call() as call:
            name = called_name(call)
            return name in ("len", "isinstance") or (name.endswith(("_like", "_as")) and spot.node in call.args[:1])
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
    return False


def _reshapes(split: Split) -> bool:
    """Whether the write is one such as `unsqueeze_`, which other holders see in the tensor's shape."""
    calls = (node for node in ast.walk(split.tensor.statement.node) if isinstance(node, ast.Call))
    names = (called_name(call)[:-1] for call in calls if aliases.is_in_place(call))
    return split.is_written and any(name in ops.VIEWS or name.startswith(("resize", "set")) for name in names)
