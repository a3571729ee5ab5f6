"""Where to start reading: the scripts, methods and functions of a file that could hold a fault."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gradsan.source.flow import calls, layers, names, project
from gradsan.source.flow.graph import Grad, History, Node, Tensor
from gradsan.source.flow.interpreter import Interpreter
from gradsan.source.flow.project import Definition, Source, top_level
from gradsan.source.flow.values import TRUE, Call, Class, Const, Instance, Value, tensors_in, unknown

_STARTS = re.compile(
    r"def (?:forward|training_step|\w*loss)|backward\(|autograd\.grad|Sequential|requires_grad"
    r"|__main__|(?m:^\S.*nn\.[A-Z]\w+\()"
)
_TRAINS = re.compile(r"backward\(|autograd\.grad\(|requires_grad(?:_\(\)|_\(True|=True)")
_CALLS_BACKWARD = re.compile(r"backward\(|autograd\.grad\(")
_BUILDS = re.compile(r"Sequential.*(?:inplace|True)|inplace.*Sequential", re.DOTALL)
_ACTIONS = (ast.For, ast.While, ast.With, ast.Expr, ast.Assign, ast.AugAssign)
_CALLED = re.compile(r"(?<![\w.])(\w+)\(")
_DIFFERENTIATED = re.compile(r"forward(_train)?|training_step|\w*loss(es)?(_fn|_func)?")  # by whoever calls it
_NEVER_NEEDS_GRAD = re.compile(r"target|label|gt|true|truth|mask|ids?$|ind(ex|ic)|idx|batch|len|size|shape|pos|^[yt]$")
_NEEDS_GRAD = re.compile(r"pred|logit|hidden|feat|embed")


@dataclass(frozen=True)
class Entry:
    source: Source
    cls: ast.ClassDef | None = None
    function: Definition | None = None  # with neither, the file runs as a script
    trains: bool = False  # it is a program, as against a part of a model

    def run(self, run: Interpreter, twice: bool) -> None:
        """With `twice`, it is called again before backward, in the doubt that any caller does so."""
        module = run.module(self.source)
        if self.function is None:
            module.names["__name__"] = Const("__main__")
            run.execute(self.source.tree.body, module)
            results: list[Value] = list(module.names.values()) if twice and not run.tape.uses else []
        else:
            at = module.at(self.function)
            names.define(run, self.cls or self.function, module)
            callee = module.names[(self.cls or self.function).name]
            if isinstance(callee, Class):
                if calls.is_autograd_function(callee):
                    return
                made = calls.instantiate(run, callee, Call(at))
                callee = names.attribute(run, made, self.function.name, at)
            call = Call(at, kwargs=_arguments(self.function))
            if not self.cls and any(parameter.arg == "self" for parameter in self.function.args.args):
                call.args = [Instance(None, "nn.Module", at)]  # a method that was pasted without its class
            results = [run.call(callee, call)]
            if twice:
                run.tape.doubts += 1
                results.append(run.call(callee, call))
            if run.tape.uses or not (twice or _DIFFERENTIATED.fullmatch(self.function.name)):
                results = []
        results += [layers.call(run, stack, Call(stack.built_at, [_activation()])) for stack in _never_called(run)]
        if results:
            run.tape.backward((tensor for result in results for tensor in tensors_in(result)), None)


def _never_called(run: Interpreter) -> Iterator[Instance]:
    """Sequentials whose use was not seen. The outermost was built last."""
    return (
        stack for stack in run.sequentials[::-1] if not stack.called and stack.attributes.get("training", TRUE) is TRUE
    )


def _activation(known: bool = True) -> Tensor:
    return Tensor(History(Grad.YES, Node()), known)


def _arguments(function: Definition) -> dict[str, Value]:
    """Unknown values, but for flags and numbers that have defaults. What looks like an activation requires grad."""
    made: dict[str, Value] = {}
    for parameter, default in project.parameters(function.args):
        name = parameter.arg
        if name in ("self", "cls") or (default and getattr(default, "value", ...) is not None):
            continue
        annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
        is_tensor = not default and re.fullmatch(r"(torch\.)?(Float)?Tensor", annotation) is not None
        plausible = not _NEVER_NEEDS_GRAD.search(name) and (
            not annotation or re.search(r"(?<!Long|Bool)Tensor", annotation)
        )
        if plausible and _DIFFERENTIATED.fullmatch(function.name) and (not made or _NEEDS_GRAD.search(name)):
            made[name] = _activation(is_tensor)
        else:
            made[name] = value = unknown()
            value.known = is_tensor
    return made


def could_start(text: str) -> bool:
    """Whether a file with this text may have an entry."""
    return _STARTS.search(text) is not None


def entries(source: Source, roots: Sequence[str], thorough: bool) -> Iterator[Entry]:
    """With `thorough`, also the functions that nothing suggests are ever differentiated."""
    script = [s for s in top_level(source.tree.body) if isinstance(s, _ACTIONS)]
    writes = any(source.may_write([statement]) for statement in script) and "torch" in source.text()
    trains = any(not isinstance(s, ast.Assign) and not _is_docstring(s) for s in script) and _reaches(
        _trains, source, None, roots, 1
    )
    if trains or writes or (script and thorough):
        yield Entry(source, trains=trains or thorough)
    for statement in top_level(source.tree.body):
        cls = statement if isinstance(statement, ast.ClassDef) else None
        starts = []
        for function in top_level(cls.body) if cls else [statement]:
            if isinstance(function, Definition) and function.name != "__init__":
                text = source.text(function)
                wanted = _DIFFERENTIATED.fullmatch(function.name) or _CALLS_BACKWARD.search(text)
                if wanted or (not cls and _BUILDS.search(text)) or (thorough and source.may_write(function.body)):
                    starts.append(function)
        if starts and _reaches(_writes, source, statement, roots, 2):
            yield from (
                Entry(source, cls, function, _CALLS_BACKWARD.search(source.text(function)) is not None)
                for function in starts
            )


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _trains(source: Source, node: ast.stmt | None) -> bool:
    return _TRAINS.search(source.text(node)) is not None


def _writes(source: Source, node: ast.stmt | None) -> bool:
    return source.may_write([node] if node else source.tree.body)


def _reaches(
    test: Callable[[Source, ast.stmt | None], bool],
    source: Source,
    node: ast.stmt | None,
    roots: Sequence[str],
    steps: int,
) -> bool:
    """Whether the definition passes the test, or one that it calls within so many steps."""
    if test(source, node):
        return True
    for name in set(_CALLED.findall(source.text(node))) & source.bindings.keys() if steps else ():
        home, definition = source, source.bindings[name][0]
        if isinstance(definition, ast.ImportFrom):
            original = next(alias.name for alias in definition.names if (alias.asname or alias.name) == name)
            other = project.imported(source.file, definition.module or "", definition.level, roots)
            if not other or original not in other.bindings:
                continue
            home, definition = other, other.bindings[original][0]
        # A class that writes is an entry itself, so only its direct users need to be.
        further = steps - 1 if isinstance(definition, Definition) and home is source else 0
        if (
            isinstance(definition, Definition | ast.ClassDef)
            and definition is not node
            and _reaches(test, home, definition, roots, further)
        ):
            return True
    return False
