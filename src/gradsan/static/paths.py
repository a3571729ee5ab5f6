"""Runs an entry along several of its paths."""

import ast
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

from gradsan.static import arguments
from gradsan.static.branches import Branches
from gradsan.static.entries import Entry
from gradsan.static.graph import Fault, PredictedWrite, Refusal, writes_of
from gradsan.static.interpreter import Interpreter
from gradsan.static.project import Source
from gradsan.static.run import Effort
from gradsan.static.tape import Tape

_RUNS = 3
_CROSS_CHECKS = 40  # further runs to confirm a fault

AnyRun = TypeVar("AnyRun", bound=Interpreter)
Start: TypeAlias = Callable[[Branches, Source | None], AnyRun]  # makes an interpreter from its branches and its focus


def runs(entry: Entry, start: Start[AnyRun], twice: bool = True) -> Iterator[AnyRun]:
    """Finished runs of the entry, each along another path. `twice` is as in `Entry.run`."""
    branches = Branches()
    for _ in range(_RUNS):
        yield (run := _run(entry, start, branches, {}, twice))
        if not branches.untried(None if entry.trains and not run.hurries else entry.source):
            break


def certain(entry: Entry, roots: Sequence[str], effort: Effort) -> Iterator[tuple[Interpreter, list[Fault]]]:
    """Each run with its sure faults: those that stay whichever way any one unknown condition goes.

    `effort` is for programs. One that was skimmed is run again with its shared functions, if it shows signs of a fault.
    """
    seen: set[Hashable] = set()
    start = partial(_interpreter, roots, Effort.HURRY if entry.trains else Effort.FULL)
    for run in runs(entry, partial(_interpreter, roots, effort if entry.trains else Effort.FULL), twice=False):
        if run.skimmed and _is_suspect(run):
            run = _run(entry, start, Branches(), run.branches.chosen, twice=False)
        faults = [fault for fault in run.tape.sure_faults() if _write_of(fault).key not in seen]
        seen.update(_write_of(fault).key for fault in faults)
        yield run, _whichever_way(entry, start, run, _even_on_data(entry, start, run, faults))


def _even_on_data(entry: Entry, start: Start[Interpreter], run: Interpreter, faults: list[Fault]) -> list[Fault]:
    """Drop the faults that need an argument to require grad, where its use suggests that it is data."""
    doubted = [fault for fault in faults if run.tape.assumed and arguments.may_be_data(run.tape, fault)]
    if not doubted:
        return faults
    other = _run(replace(entry, takes_data=True), start, Branches(), run.branches.chosen, twice=False)
    still = other.tape.sure_writes()
    return [fault for fault in faults if fault not in doubted or _write_of(fault).key in still]


def _whichever_way(entry: Entry, start: partial[Interpreter], run: Interpreter, faults: list[Fault]) -> list[Fault]:
    """Drop the faults that go away when one of the run's guesses is turned round."""
    files = {_write_of(fault).at.file for fault in faults}
    alternatives = run.branches.alternatives() if faults else []
    for _, choices in sorted(alternatives, key=lambda found: found[0].file not in files)[:_CROSS_CHECKS]:
        if faults:
            sought = frozenset(_write_of(fault).key for fault in faults)
            other = _run(entry, partial(start, sought=sought), Branches(), choices, twice=False).tape
            still = other.sure_writes()
            faults = [fault for fault in faults if _write_of(fault).key in still or not _exercised(fault, other)]
    return faults


def _interpreter(
    roots: Sequence[str],
    effort: Effort,
    branches: Branches,
    focus: Source | None,
    sought: frozenset[Hashable] = frozenset(),
) -> Interpreter:
    made = Interpreter(roots, branches, focus)
    made.effort, made.sought = effort, sought
    return made


def _run(
    entry: Entry, start: Start[AnyRun], branches: Branches, choices: Mapping[ast.AST, bool], twice: bool
) -> AnyRun:
    branches.start_run(choices)
    run = start(branches, None if entry.trains else entry.source)
    try:
        entry.run(run, twice)
    except RecursionError:  # what came before it stands
        run.too_deep = True
    return run


def _is_suspect(run: Interpreter) -> bool:
    """Whether it kept a graph, or wrote what may be a saved tensor. An item assignment may be a dictionary's."""
    writes = [write for conflict in run.tape.conflicts for write in conflict.writes]
    writes += (refusal.write for refusal in run.tape.refusals)
    return run.retained or any(write.tensor.known or (write.recorded and write.op != "setitem") for write in writes)


def _write_of(fault: Fault) -> PredictedWrite:
    return writes_of(fault)[0]


def _exercised(fault: Fault, tape: Tape) -> bool:
    """Whether the run made the same write, and then the same backward call."""
    before = len(tape.writes) if isinstance(fault, Refusal) else tape.uses.get(fault.use.node if fault.use else None, 0)
    key = _write_of(fault).key
    return any(write.key == key for write in tape.writes[:before])
