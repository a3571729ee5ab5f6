"""The training step around a call that leads to backward: what its loss is made from, and where the step ends."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradsan.edits.editing import Candidate, Inapplicable, Splice, edits
from gradsan.edits.timeline import calls, feeding, inputs, statements_above, without_retain_graph
from gradsan.source import aliases
from gradsan.source.nodes import LOOPS, SourceNode, Statement
from gradsan.source.syntax import called_name

_OF_A_STEP = ("backward", "step", "zero_grad")


@dataclass(frozen=True)
class Step:
    call: SourceNode[ast.AST]

    @cached_property
    def _trace(self) -> tuple[list[Statement], dict[ast.AST, set[str]]]:
        node = self.call.node
        is_backward = isinstance(node, ast.Call) and called_name(node).endswith("backward")
        given = [node.func, *node.args] if isinstance(node, ast.Call) and is_backward else [node]
        wanted: set[str] = set().union(*map(aliases.reads, given))
        made_by: list[Statement] = []
        read_first: dict[ast.AST, set[str]] = {}
        for statement in self.levels:
            above = statements_above(statement)
            made_by[:0] = (statement.at(above[index]) for index in feeding(above, wanted))
            wanted = inputs(above, wanted)
            if isinstance(loop := statement.parent, ast.For):
                own = {aliases.key(target) for target, _ in aliases.bindings(loop)}
                wanted = wanted - own | (aliases.reads(loop.iter) if own & wanted else set())
            if isinstance(loop, LOOPS) or loop is self.call.scope:
                read_first[loop] = wanted
        return made_by, read_first

    @property
    def levels(self) -> list[Statement]:
        """The call's statement, then each compound statement around it in its function."""
        nodes = list(self.call.outwards())
        return [self.call.at(node) for node in nodes[: nodes.index(self.call.scope)] if isinstance(node, ast.stmt)]

    @property
    def feeding(self) -> list[Statement]:
        """The statements above the call that its loss is computed from, in order."""
        return self._trace[0]

    def inputs(self, region: ast.AST) -> set[str]:
        """The variables that the loss depends on and that one pass of this loop or function does not set first."""
        return self._trace[1][region]

    def region_reading(self, name: str) -> ast.AST | None:
        """The innermost loop, or else the function, that the variable's value comes into from outside."""
        return next((region for region, names in self._trace[1].items() if name in names), None)

    def end(self, region: ast.AST | None = None) -> Statement:
        """The statement after which the backward and its update are over, once in each pass of `region`."""
        inner_loops = self.call.loops[: self.call.loops.index(region)] if region in self.call.loops else []
        own = self.call.at(inner_loops[-1]) if inner_loops else self.call.statement
        rest = own.block[own.block.index(own.node) :]
        last = [node for node in rest if node is own.node or any(any(calls(node, name)) for name in _OF_A_STEP)][-1]
        if isinstance(last, ast.Return):
            raise Inapplicable
        return own.at(last)

    def end_before(self, later: SourceNode[ast.AST]) -> Statement:
        """The last statement of this backward and its update that comes before a later call in the same function."""
        own = next(level for level in self.levels if any(map(later.is_in, level.block)))
        between = [node for node in own.block if own.start < own.at(node).start and own.at(node).end <= later.start]
        return next((own.at(node) for node in reversed(between) if any(calls(node, "step"))), own)


def runs_once(call: SourceNode[ast.AST], chain: Sequence[SourceNode[ast.AST]]) -> bool:
    """Whether one run of this call makes one step, as `fabric.backward(loss)` does and `trainer.fit()` does not.

    `chain` has the calls that lead to backward, innermost first.
    """
    depth = next((depth for depth, spot in enumerate(chain) if spot.scope is call.scope), None)
    return depth is not None and not any(spot.loops for spot in chain[:depth])


def cutting(title: str, splices: list[Splice], backward: SourceNode[ast.AST], why: str) -> Iterator[Candidate]:
    """The candidates for an edit that ends a graph with its step, after which `retain_graph` is seldom needed."""
    if dropped := without_retain_graph(backward):
        yield Candidate(f"{title}, and drop `retain_graph`", edits(splices + dropped), why, by_design=True)
    yield Candidate(title, edits(splices), why, by_design=True)
