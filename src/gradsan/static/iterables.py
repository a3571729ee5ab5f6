"""The functions of Python that make, combine and consume iterables."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from gradsan.static import operators
from gradsan.static.run import Run
from gradsan.static.values import (
    ROUNDS,
    Call,
    Const,
    Function,
    Instance,
    Seq,
    Value,
    constant,
    number,
    tensors_in,
    tuple_of,
    unknown,
)


def _range(run: Run, call: Call) -> Value:
    bounds = [constant(arg) for arg in call.args[:3]]
    if bounds and all(isinstance(bound, int) for bound in bounds) and 0 not in bounds[2:]:
        first = range(*bounds)[: ROUNDS + 2]
        if len(first) <= ROUNDS + 1 and not any(isinstance(arg, Const) and arg.loose for arg in call.args):
            return Seq([Const(index) for index in first])
        return Seq([Const(index, loose=True) for index in first[:ROUNDS]], exact=False)
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if step == -1 and isinstance(bounds[1], int):  # only the last rounds are known
        start = bounds[1] + ROUNDS
    if isinstance(start, int) and isinstance(step, int):
        return Seq([Const(start + step * index, loose=True) for index in range(ROUNDS)], exact=False)
    return Seq([number() for _ in range(ROUNDS)], exact=False)


def _listed(run: Run, call: Call, kind: Literal["list", "tuple", ""] = "") -> Seq:
    items = run.items(call.args[0], call.at) if call.args else Seq()
    return Seq(items.items[:], items.exact, kind=kind)


def sort(run: Run, items: list[Value], call: Call) -> None:
    """Names and layers keep their order. Which tensor comes first depends on values."""
    if len(items) > 1 and any(tensor.known or tensor.history.node for tensor in tensors_in(Seq(items), depth=1)):
        operators.blur(run, items, call.at)


def _sorted(run: Run, call: Call) -> Value:
    made = _listed(run, call, "list")
    sort(run, made.items, call)
    return made


def _filter(run: Run, call: Call) -> Value:
    """Drops the items for which the function is known to be false."""
    function, items = call.get(0, ""), call.get(1, "")
    if not (isinstance(items, Seq) and isinstance(function, Function)):
        return items

    def may_pass(item: Value) -> bool:
        guesses = run.guesses
        return bool(constant(run.call(function, Call(call.at, [item])), True)) or run.guesses != guesses

    return replace(items, items=list(filter(may_pass, items.items)), kind="")


def _deque(run: Run, call: Call) -> Value:
    longest = constant(call.get(1, "maxlen"))
    return replace(_listed(run, call), longest=longest if isinstance(longest, int) else None)


def _reversed(run: Run, call: Call) -> Value:
    items = _listed(run, call)
    indices = not items.exact and all(isinstance(item, Const) for item in items.items)
    return Seq([number() for _ in items.items] if indices else items.items[::-1], items.exact)


def _enumerate(run: Run, call: Call) -> Value:
    items, start = run.items(call.get(0, "iterable"), call.at), constant(call.get(1, "start"))
    numbered = enumerate(items.items, start if isinstance(start, int) else 0)
    pairs: list[Value] = [tuple_of(Const(index, loose=not items.exact), item) for index, item in numbered]
    return replace(items, items=pairs, kind="")


def _zip(run: Run, call: Call) -> Value:
    longest = max((len(arg.items) for arg in call.args if isinstance(arg, Seq)), default=ROUNDS)
    lists = [run.items(arg, call.at, longest) for arg in call.args]
    rows = zip(*(items.items for items in lists), strict=False)
    made = Seq([tuple_of(*row, exact=not call.open_ended) for row in rows], all(items.exact for items in lists))
    made.ahead = [save for items in lists for save in items.ahead or ()]
    return made


def _product(run: Run, call: Call) -> Value:
    """Its first rounds, in which only the last factor moves."""
    repeat = constant(call.kwargs.get("repeat", Const(1)))
    if call.open_ended or not call.args or repeat not in (1, 2, 3):
        return unknown()
    *outer, last = [run.items(arg, call.at).items for arg in call.args] * int(repeat)
    firsts = [items[0] for items in outer if items]
    return Seq([tuple_of(*firsts, item) for item in last] if len(firsts) == len(outer) else [], exact=False)


def _chain(run: Run, call: Call) -> Value:
    made = Seq()
    for arg in call.args:
        operators.join(made, run.items(arg, call.at))
    return made


def _map(run: Run, call: Call) -> Value:
    first_save = len(run.tape.saves)
    lists = [run.items(arg, call.at) for arg in call.args[1:]]
    rows = zip(*(items.items for items in lists), strict=False)
    results = [run.call(call.get(0, ""), Call(call.at, list(row))) for row in rows]
    return Seq(results, all(items.exact for items in lists), run.tape.saves[first_save:])


def _sum(run: Run, call: Call) -> Value:
    items, total = _listed(run, call), call.get(1, "start", Const(0))
    for item in items.items:
        total = operators.binary(run, ast.Add(), total, item, call.at)
    return number() if isinstance(total, Const) and not items.exact else total


def _reduce(run: Run, call: Call) -> Value:
    items = run.items(call.get(1, ""), call.at)
    total, *rest = [*call.args[2:3], *items.items] or [unknown()]
    for item in rest:
        total = run.call(call.get(0, ""), Call(call.at, [total, item]))
    return number() if isinstance(total, Const) and not items.exact else total


def _iterator(run: Run, call: Call) -> Value:
    if not isinstance(source := call.get(0, ""), Seq | Instance):
        return unknown()
    items = run.items(source, call.at)
    return items if items.ahead is not None else Seq(items.items[:], items.exact, ahead=[])


def _next(run: Run, call: Call) -> Value:
    source = call.get(0, "")
    if not (isinstance(source, Seq) and source.items):
        return unknown()
    if source.ahead is None:
        return source.items[0]
    for save in source.ahead:  # those for the later items may never be made
        save.sure = False
    return source.items.pop(0)


FUNCTIONS: dict[str, Callable[[Run, Call], Value | None]] = {
    "list": partial(_listed, kind="list"),
    "tuple": partial(_listed, kind="tuple"),
    "set": _listed,
    "sorted": _sorted,
    "collections.deque": _deque,
    **dict.fromkeys(("range", "tqdm.trange", "tqdm.auto.trange"), _range),
    **dict.fromkeys(("tqdm.tqdm", "tqdm.auto.tqdm"), lambda run, call: call.get(0, "iterable", unknown())),
    "reversed": _reversed,
    "enumerate": _enumerate,
    "zip": _zip,
    "itertools.product": _product,
    "itertools.chain": _chain,
    "map": _map,
    "filter": _filter,
    "sum": _sum,
    "functools.reduce": _reduce,
    "iter": _iterator,
    "next": _next,
}
