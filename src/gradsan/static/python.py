"""The built-in functions, lists and dictionaries, as far as tensors and layers travel through them."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gradsan.static import attributes, constants, iterables, names, operators, project, protocols
from gradsan.static.graph import Tensor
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
    Partial,
    Ref,
    Scope,
    Seq,
    Span,
    Super,
    Value,
    about,
    const,
    constant,
    key_of,
    name_of,
    number,
    tuple_of,
    unknown,
)

_PLAIN_RESULTS = frozenset({"int", "float", "str", "bool", "round", "print", "repr", "any", "all", "id", "type"})
_PLAIN_MODULES = (
    *("math.", "os.", "time.", "json.", "logging.", "random.rand", "warnings."),
    *("numpy.", "scipy.", "pandas.", "sklearn.", "matplotlib.", "cv2.", "PIL."),
)
_MAPPINGS = frozenset({"dict", "Mapping", "OrderedDict"})
_OTHER_ITERABLES = frozenset({"Sequence", "set", "frozenset", "deque", "range", "Iterator", "Generator"})
_ABSTRACT_NUMBERS = {"int": ("Number", "Real", "Integral"), "float": ("Number", "Real")}


def call(run: Run, name: str, call: Call) -> Value | None:
    """The result, or None if the function is not one of Python's."""
    is_plain = name in constants.FUNCTIONS and not (call.kwargs or call.open_ended)
    if is_plain and (result := constants.computed(constants.FUNCTIONS[name], call.args)):
        return result
    if handler := _FUNCTIONS.get(name):
        return handler(run, call)
    return number() if name in _PLAIN_RESULTS or name.startswith(_PLAIN_MODULES) else None


def call_method(run: Run, receiver: Seq | Map, name: str, call: Call) -> Value:
    """A method of a list, a deque, a set or a dictionary."""
    if name == "copy":
        return replace(receiver, items=receiver.items.copy())  # type: ignore[arg-type]
    if name == "clear":
        receiver.items.clear()
        return NONE
    if isinstance(receiver, Map):
        return _call_dictionary(run, receiver, name, call)
    return _call_list(run, receiver, name, call)


def _call_list(run: Run, receiver: Seq, name: str, call: Call) -> Value:
    items, first = receiver.items, call.get(0, "")
    match name:
        case "append" | "extend" | "add":
            operators.extend(run, receiver, run.items(first, call.at) if name == "extend" else Seq([first]))
        case "insert" if isinstance(index := constant(first), int):
            items.insert(index, call.get(1, ""))
        case "insert":
            items.append(call.get(1, ""))
            operators.blur(run, items, call.at)
        case "reverse":
            items.reverse()
        case "sort":
            iterables.sort(run, items, call)
        case "pop" | "popleft" | "remove" if items:
            if (index := _index_to_remove(items, name, first)) is None:
                operators.blur(run, items, call.at)
            return items.pop(index or 0)
    return unknown()


def _index_to_remove(items: list[Value], method: str, argument: Value) -> int | None:
    if method == "remove":
        return next((index for index, item in enumerate(items) if key_of(item) == key_of(argument)), None)
    index = 0 if method == "popleft" else -1 if argument is NONE else constant(argument)
    return index if isinstance(index, int) and -len(items) <= index < len(items) else None


def _call_dictionary(run: Run, receiver: Map, name: str, call: Call) -> Value:
    key, default = key_of(call.get(0, "")), call.get(1, "default")
    if name in ("get", "pop", "setdefault"):
        if key not in receiver.items:
            missing = default if receiver.exact and not isinstance(key, Tensor) else unknown()
            return receiver.items.setdefault(key, missing) if name == "setdefault" else missing
        return receiver.items.pop(key) if name == "pop" else receiver.items[key]
    if name == "update":
        operators.update(receiver, _dictionary(run, call))
        return NONE
    keys = run.items(receiver, call.at)
    values = [operators.get_item(run, receiver, key, call.at) for key in keys.items]
    pairs: list[Value] = [tuple_of(*pair) for pair in zip(keys.items, values, strict=True)]
    return Seq(pairs if name == "items" else values if name == "values" else keys.items, receiver.exact)


def _dictionary(run: Run, call: Call) -> Map:
    made, source = Map(exact=not call.open_ended), call.get(0, "", Map())
    if isinstance(source, Seq):
        pairs = [pair.items for pair in source.items if isinstance(pair, Seq) and len(pair.items) == 2]
        source = Map({key_of(key): value for key, value in pairs}, source.exact and len(pairs) == len(source.items))
    operators.update(made, source)
    operators.update(made, Map(dict(call.kwargs.items())))
    return made


def _namespace(run: Run, call: Call) -> Value:
    return Instance(None, "", call.at, dict(call.kwargs))


def _field(run: Run, call: Call) -> Value:
    factory = call.kwargs.get("default_factory")
    return run.call(factory, Call(call.at)) if factory else call.kwargs.get("default") or unknown()


def _operate(op: ast.operator, in_place: bool, run: Run, call: Call) -> Value:
    return operators.binary(run, op, call.get(0, ""), call.get(1, ""), call.at, in_place)


def _absolute(run: Run, call: Call) -> Value | None:
    value = call.get(0, "")
    return run.call_method(value, "abs", Call(call.at)) if isinstance(value, Tensor) and value.known else None


def _length(run: Run, call: Call) -> Value:
    value = call.get(0, "")
    if own := protocols.special(run, value, "__len__", call.at):
        return own
    items = value.children if isinstance(value, Instance) and value.children.items else value
    if isinstance(items, Seq | Map) and items.exact:
        return Const(len(items.items))
    return about(value, len)


def _is_instance(run: Run, call: Call) -> Value:
    value, wanted = call.get(0, ""), call.get(1, "")
    classes = wanted.items if isinstance(wanted, Seq) else [wanted]
    named = {cls.name.rpartition(".")[2] for cls in classes if isinstance(cls, Ref)}
    if any(isinstance(cls, Tensor) for cls in classes):
        return number()
    match value:
        case Tensor(known=True):
            is_parameter = value.memory.kind == "parameter" and not value.aliases
            return const("Tensor" in named or (is_parameter and "Parameter" in named))
        case Tensor():
            return about(value, (isinstance, key_of(wanted)))
        case Const():
            own = {cls.__name__ for cls in type(value.value).__mro__}
            return const(bool(named & own.union(*(_ABSTRACT_NUMBERS.get(name, ()) for name in own))))
        case Seq(kind="list" | "tuple"):
            return const(bool(named & {value.kind, value.kind.title(), "Sequence", "Iterable"}))
        case Seq():
            return TRUE if "Iterable" in named else number() if named & _OTHER_ITERABLES else FALSE
        case Map():
            return const(bool(named & _MAPPINGS))
        case Instance(kind="", children=Seq(items=[_, *_])) if "tuple" in named:
            return TRUE
        case Instance():
            own = {value.kind.removeprefix("nn."), "Module" if value.kind else ""}
            stems = (name.strip("_").removesuffix("Nd") for name in named if name.startswith("_"))  # as in `_ConvNd`
            is_layer = bool(named & own) or any(stem in value.kind for stem in stems)
            return const(is_layer or any(cls in classes for cls in (value.cls.lineage if value.cls else ())))
    return number()


def _get_attribute(run: Run, call: Call) -> Value:
    name = constant(call.get(1, ""))
    return attributes.attribute(run, call.args[0], name, call.at) if isinstance(name, str) else unknown()


def _set_attribute(run: Run, call: Call) -> Value:
    attributes.set_attribute(run, call.get(0, ""), name_of(call.get(1, "")), call.get(2, ""), call.at)
    return NONE


def _slice(run: Run, call: Call) -> Value:
    bounds = [None, *call.args] if len(call.args) == 1 else call.args
    return Const(Span(*(bound and key_of(bound) for bound in [*bounds, None, None, None][:3])))


def _import_module(run: Run, call: Call) -> Value:
    name, importer = constant(call.get(0, "name")), project.load(call.at.file)
    found = names.import_module(run, run.module(importer), name, 0) if importer and isinstance(name, str) else None
    return found if isinstance(found, Scope) else unknown()


def _environment(run: Run, call: Call) -> Value:
    """A variable is taken to have its default, if that is a text."""
    default = call.get(1, "default")
    return default if isinstance(constant(default), str) and constant(default) else number()


def _has_attribute(run: Run, call: Call) -> Value:
    value, name = call.get(0, ""), key_of(call.get(1, ""))
    if isinstance(value, Instance) and (name in value.attributes or value.defines(str(name))):
        return TRUE
    return about(value, (hasattr, name))


def _super(run: Run, call: Call) -> Value:
    owner, receiver = call.get(0, ""), call.get(1, "")
    return Super(receiver, owner) if isinstance(owner, Class) and isinstance(receiver, Instance) else unknown()


def _deep_copy(run: Run, value: Value, depth: int = 8) -> Value:
    run.budget -= 1
    if not depth or run.budget < 0:
        return unknown()
    match value:
        case Tensor():
            return run.tensors.copy(value) if value.known else unknown()
        case Seq():
            return value.like([_deep_copy(run, item, depth - 1) for item in value.items])
        case Map():
            return Map({key: _deep_copy(run, item, depth - 1) for key, item in value.items.items()}, value.exact)
        case Instance():
            attributes = {name: _deep_copy(run, item, depth - 1) for name, item in value.attributes.items()}
            children = [_deep_copy(run, item, depth - 1) for item in value.children.items]
            return replace(value, attributes=attributes, children=Seq(children, value.children.exact))
    return value


def _shallow_copy(run: Run, call: Call) -> Value | None:
    if isinstance(value := call.get(0, ""), Instance):
        return replace(value, attributes=dict(value.attributes))
    return call_method(run, value, "copy", call) if isinstance(value, Seq | Map) else None


def _call_bound(run: Run, call: Call) -> Value:
    """Call what `values.bound` made."""
    receiver, name, *args = call.args
    return run.call_method(receiver, constant(name), replace(call, args=args))


def _keep(run: Run, call: Call) -> Value:
    """Adds its other arguments to the first, as `ctx.save_for_backward` does to its list."""
    kept, *values = call.args
    return run.call_method(kept, "extend", Call(call.at, [Seq(values)]))


_FUNCTIONS: dict[str, Callable[[Run, Call], Value | None]] = {
    **iterables.FUNCTIONS,
    **dict.fromkeys(("dict", "collections.OrderedDict"), _dictionary),
    "collections.defaultdict": lambda run, call: Map(missing=call.get(0, "")),
    "collections.namedtuple": lambda run, call: Partial(Ref("<namedtuple>"), [call.get(1, "field_names")]),
    "<namedtuple>": protocols.named_tuple,
    **dict.fromkeys(("types.SimpleNamespace", "argparse.Namespace"), _namespace),
    "dataclasses.field": _field,
    **{
        f"operator.{'i' * in_place}{name}": partial(_operate, op(), in_place)
        for op, name in operators.METHODS.items()
        for in_place in (False, True)
    },
    "abs": _absolute,
    "len": _length,
    "isinstance": _is_instance,
    "getattr": _get_attribute,
    "setattr": _set_attribute,
    "hasattr": _has_attribute,
    "super": _super,
    "globals": lambda run, call: run.modules.get(call.at.file),
    "slice": _slice,
    "importlib.import_module": _import_module,
    "json.loads": lambda run, call: constants.from_json(call.get(0, "s")),
    **dict.fromkeys(("os.getenv", "os.environ.get"), _environment),
    "typing.cast": lambda run, call: call.get(1, ""),
    "functools.partial": lambda run, call: Partial(call.get(0, ""), call.args[1:], call.kwargs),
    "copy.deepcopy": lambda run, call: _deep_copy(run, call.get(0, "")),
    "copy.copy": _shallow_copy,
    "<keep>": _keep,
    "<bound>": _call_bound,
}
