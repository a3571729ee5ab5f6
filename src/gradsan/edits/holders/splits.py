"""The changes by which a patch turns one tensor into two."""

import ast
from dataclasses import dataclass

from gradsan.source.nodes import Expression, SourceNode, Statement


@dataclass(frozen=True)
class Split:
    """A place where a patch turns one tensor into two."""

    tensor: Expression  # from here on, it gives new memory
    is_written: bool  # the write goes to the new memory. Otherwise that is a copy for backward to keep.
    before: Statement | None = None  # the variable is rebound ahead of this statement, instead of copied in place


@dataclass(frozen=True)
class FlagOff:
    """A module that no longer writes its input, wherever it is called."""

    constructor: SourceNode[ast.Call]
