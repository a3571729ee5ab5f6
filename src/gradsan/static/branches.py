"""Which way to go where a condition is unknown. One run follows one path, and later runs take the other sides."""

import ast
from collections.abc import Mapping, Sequence

from gradsan.static.project import Source


class Branches:
    """The guesses of the present run, and the sides that earlier runs took."""

    def __init__(self) -> None:
        self.chosen: dict[ast.AST, bool] = {}  # in this run; a loop's rounds all go the same way
        self.guessed: dict[ast.AST, Source] = {}  # where the choice mattered in this run
        self._taken: set[tuple[ast.AST, bool]] = set()

    def start_run(self, choices: Mapping[ast.AST, bool] | None = None) -> None:
        self.chosen, self.guessed = dict(choices or {}), {}

    def wanted(self, node: ast.AST, source: Source) -> bool:
        """The side to take if the condition is unknown: one that no run has taken, and first one that writes."""
        if node not in self.chosen:
            sides = sorted(_open_sides(node), key=lambda side: not _writes(node, side, source))
            self.chosen[node] = next((side for side in sides if (node, side) not in self._taken), sides[-1])
        return self.chosen[node]

    def took(self, node: ast.AST, source: Source) -> None:
        self.guessed[node] = source
        self._taken.add((node, self.chosen[node]))

    def catches(self, handler: ast.ExceptHandler, source: Source) -> bool:
        """Whether the handler is to run in place of its `try` block. It does only as an alternative to a run."""
        self.guessed[handler] = source
        self._taken |= {(handler, True), (handler, False)}
        return self.chosen.setdefault(handler, False)

    def untried(self, focus: Source | None) -> bool:
        """Whether a guess of this run has a side that no run has taken. With `focus`, one on the way to its writes."""
        return any(
            focus is None or (source is focus and (_writes(node, side, source) or _returns(node, not side)))
            for node, source in self.guessed.items()
            for side in _open_sides(node)
            if (node, side) not in self._taken
        )

    def alternatives(self) -> list[tuple[Source, dict[ast.AST, bool]]]:
        """This run's choices with one guess turned round, for each guess, with the file that it is in."""
        turnable = ((node, source) for node, source in self.guessed.items() if len(_open_sides(node)) == 2)
        return [(source, self.chosen | {node: not self.chosen[node]}) for node, source in turnable]


def _writes(node: ast.AST, side: bool, source: Source) -> bool:
    return isinstance(node, ast.If) and source.may_write(node.body if side else node.orelse)


def _returns(node: ast.AST, side: bool) -> bool:
    return isinstance(node, ast.If) and any(isinstance(s, ast.Return) for s in (node.body if side else node.orelse))


def _open_sides(node: ast.AST) -> Sequence[bool]:
    if isinstance(node, ast.If) and _leads_nowhere(node.body):
        return (False,)
    if isinstance(node, ast.If) and _leads_nowhere(node.orelse):
        return (True,)
    return (True, False)


def _leads_nowhere(body: Sequence[ast.stmt]) -> bool:
    match body:
        case [*_, ast.Raise()] | [ast.Break() | ast.Continue() | ast.Return(value=None)]:
            return True
    return False
