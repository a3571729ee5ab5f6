"""Where to start reading: the scripts, methods and functions of a file that could hold a fault."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from gradsan.source import files
from gradsan.source.name_hints import Hint, ends_with
from gradsan.static import arguments, attributes, calls, layers, names, project
from gradsan.static.graph import Memory
from gradsan.static.project import Definition, Source, top_level
from gradsan.static.run import Run
from gradsan.static.values import TRUE, Call, Class, Const, Instance, Scope, Value, tensors_in

_TRAINS = (
    "backward(",
    "autograd.grad(",
    ".fit(",
    "def compute_loss(self, model",
    "requires_grad=True",
    "requires_grad_()",
)
_STARTS = (*_TRAINS, "def forward", "def training_step", "loss", "Sequential", "__main__", "nn.")
_ACTIONS = (ast.For, ast.While, ast.With, ast.Expr, ast.Assign, ast.AugAssign)
_CALLED = re.compile(r"(?<![\w.@])(\w+)\(")
_DIFFERENTIATED = ("forward", "forward_train", "training_step")  # by the framework that calls them
_FUNCTIONAL = re.compile(r"(^|[\\/])functional[\\/.]")  # named after `torch.nn.functional`


@dataclass(frozen=True)
class Entry:
    """A script, a function or a method that a run starts from."""

    source: Source
    cls: ast.ClassDef | None = None
    function: Definition | None = None  # with neither, the file runs as a script
    trains: bool = False  # it is a program, as against a part of a model
    # What its caller is taken to differentiate: the result, or only what was computed from the arguments themselves.
    differentiated: Literal["", "result", "arguments"] = ""
    any_settings: bool = False  # the class is built with unknown arguments in place of its defaults
    takes_data: bool = False  # no argument is taken to require grad

    def run(self, run: Run, twice: bool) -> None:
        """Run it once. With `twice`, call it again before backward; faults found only that way count as unsure."""
        run.tape.stays_on_cpu = self.function is None
        module = run.module(self.source)
        given: set[Memory] = set()
        if self.function is None:
            module.names["__name__"] = Const("__main__")
            run.execute(self.source.tree.body, module)
            results = list(module.names.values()) if twice and not run.tape.uses else []
        elif prepared := self._prepare_call(run, self.function, module, twice):
            callee, call = prepared
            given = {tensor.memory for tensor in call.tensors()}
            results = [run.call(callee, call)]
            if twice:
                run.tape.doubts += 1
                results.append(run.call(callee, call))
            if run.tape.uses or not (twice or self.differentiated):
                results = []
        else:
            return
        results += [
            layers.call(run, stack, Call(stack.built_at, [arguments.activation()])) for stack in _never_called(run)
        ]
        if results:
            run.tape.backward((tensor for result in results for tensor in tensors_in(result)), None)
        if self.differentiated == "arguments" and not twice:
            run.tape.conflicts = [conflict for conflict in run.tape.conflicts if conflict.save.tensor.memory in given]
            run.tape.refusals = []

    def _prepare_call(self, run: Run, function: Definition, module: Scope, twice: bool) -> tuple[Value, Call] | None:
        """The function, bound to a new instance of its class, and made-up arguments. None in an autograd Function."""
        at, defined = module.at(function), self.cls or function
        names.define(run, defined, module)
        callee = module.names[defined.name]
        if isinstance(callee, Class):
            if callee.is_autograd_function:
                return None
            made = calls.instantiate(run, callee, Call(at, open_ended=self.any_settings))
            callee = attributes.attribute(run, made, function.name, at)
        assumes = bool(self.differentiated) and not self.takes_data
        kwargs = arguments.made_up(run.tape, function, self.cls, assumes_grad=assumes, all_given=twice or self.trains)
        call = Call(at, kwargs=kwargs)
        if not self.cls and any(parameter.arg == "self" for parameter in function.args.args):
            call.args = [Instance(None, "nn.Module", at)]  # a method that was pasted without its class
        return callee, call


def _never_called(run: Run) -> Iterator[Instance]:
    """The Sequentials whose use was not seen, outermost first."""
    return (
        stack for stack in run.sequentials[::-1] if not stack.called and stack.attributes.get("training", TRUE) is TRUE
    )


def may_train(text: str) -> bool:
    """Whether a file with this text may hold a program that trains."""
    return any(map(text.__contains__, _TRAINS))


def could_start(file: str, text: str) -> bool:
    """Whether a file with this text may have an entry."""
    return any(map(text.__contains__, _STARTS)) or ("Tensor" in text and bool(_FUNCTIONAL.search(file)))


def entries(source: Source, roots: Sequence[str], thorough: bool) -> Iterator[Entry]:
    """The entries of a file. With `thorough`, also the functions that nothing suggests are ever differentiated."""
    script = [s for s in top_level(source.tree.body) if isinstance(s, _ACTIONS) and not _is_docstring(s)]
    acts = not all(isinstance(statement, ast.Assign) for statement in script)
    if script and (thorough or (acts and _reaches(_trains, source, None, roots, steps=1))):
        yield Entry(source, trains=True)
    elif any(source.may_write([statement]) for statement in script) and "torch" in source.text():
        yield Entry(source)
    helpers = cache(partial(_backward_helpers, source, roots))
    for statement in top_level(source.tree.body):
        cls = statement if isinstance(statement, ast.ClassDef) else None
        functions = (node for node in (top_level(cls.body) if cls else [statement]) if isinstance(node, Definition))
        found = [entry for function in functions if (entry := _entry(source, cls, function, thorough, helpers))]
        if found and (any(entry.trains for entry in found) or _reaches(_writes, source, statement, roots, steps=2)):
            yield from found


def _entry(
    source: Source, cls: ast.ClassDef | None, function: Definition, thorough: bool, helpers: Callable[[], set[str]]
) -> Entry | None:
    if function.name == "__init__":
        return None
    text, differentiated = source.text(function), _differentiated(source, cls, function)
    trains = _calls_backward(text)
    if not trains and (thorough or (("loss" in text or "optim" in text) and function.name != "forward")):
        trains = any(f"{name}(" in text for name in helpers())
    builds = not cls and "Sequential" in text
    wanted = trains or builds or differentiated or (thorough and _writes(source, function))
    return Entry(source, cls, function, trains, differentiated) if wanted else None


def _differentiated(
    source: Source, cls: ast.ClassDef | None, function: Definition
) -> Literal["", "result", "arguments"]:
    name = function.name
    if name in _DIFFERENTIATED or ends_with(name, Hint.LOSS):
        return "result"
    if cls:
        return "result" if name == "__call__" and _is_called_like_a_layer(source, cls) else ""
    is_public = not name.startswith("_") and not name.endswith("_")
    return "arguments" if is_public and _FUNCTIONAL.search(source.file) else ""


def _is_called_like_a_layer(source: Source, cls: ast.ClassDef) -> bool:
    """Whether its `__call__` is a layer's, and not a transform of data or a wrapper around a `forward`."""
    bases, text = " ".join(map(project.dotted, cls.bases)), source.text(cls)
    is_module = re.search(r"\bnn\.|\bModule\b", bases) or (bases and re.search(r"self\.\w+ = (torch\.)?nn\.", text))
    return bool(is_module or ends_with(cls.name, Hint.LOSS)) and "def forward(" not in text


def _calls_backward(text: str) -> bool:
    return "backward(" in text or "autograd.grad(" in text


def _backward_helpers(source: Source, roots: Sequence[str]) -> set[str]:
    """The names of the functions and methods that call backward, in the file and in those that it imports."""
    near = {source.file, *project.imported_files(source, roots)}
    packages = filter(None, (project.load(file) for file in near if file.endswith("__init__.py")))
    near |= {file for package in packages for file in project.imported_files(package, roots)}
    homes = (project.load(file) for file in near if _calls_backward("".join(files.lines(file))))
    return {
        function.name
        for home in filter(None, homes)
        for statement in top_level(home.tree.body)
        for function in (top_level(statement.body) if isinstance(statement, ast.ClassDef) else [statement])
        if isinstance(function, Definition) and _calls_backward(home.text(function))
    } - {"forward", "__init__"}


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _trains(source: Source, node: ast.stmt | None) -> bool:
    return may_train(source.text(node))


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
