"""The state of one run, and what the models of Python and PyTorch may ask of the interpreter."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto

from gradsan.source import files
from gradsan.static.branches import Branches
from gradsan.static.graph import CallPath, Tensor
from gradsan.static.project import Source
from gradsan.static.tape import Tape
from gradsan.static.tensors import Tensors
from gradsan.static.values import ROUNDS, Call, Function, Instance, Scope, Seq, Value

_PROGRAM_BUDGET = 12000  # statements in one run
_PART_BUDGET = 2000  # the same for a part of a model
_LARGE = 500  # lines of imported code
_LONG_RUN = 600  # statements


class Effort(Enum):
    """What a run may leave out, once it is long or has opened much of a project."""

    FULL = auto()
    HURRY = auto()  # the further rounds of a loop, after a harmless one
    SKIM = auto()  # also shared functions that write nothing


class Jump(Enum):
    BREAK = auto()
    CONTINUE = auto()


Exit = Value | Jump | None  # how a block ended: a returned value, a jump, or by running to its end


class Run(ABC):
    """One run of an entry: its variables, its budget and its tape."""

    def __init__(self, roots: Sequence[str], branches: Branches, focus: Source | None) -> None:
        self.roots = roots
        self.branches = branches
        self.focus = focus  # when a part of a model is read: its file. Far from it, less is followed
        self.building = 0  # constructors that are running
        # Statements left. Without any, calls are no longer entered and loops run once.
        self.budget = self._whole_budget = _PROGRAM_BUDGET if focus is None else _PART_BUDGET
        self.effort = Effort.FULL
        self.sought: frozenset[Hashable] = frozenset()  # the keys of the writes whose faults it is there to confirm
        self.skimmed = False  # it has passed over a function
        self._lines = 0  # of the files that it has opened, but for the first
        self.too_deep = False  # it ended early, at an expression that is nested hundreds deep
        self.entered: set[ast.AST] = set()  # the functions that it called
        self.idle: set[ast.AST] = set()  # those that, while it skimmed, wrote no known tensor and ran no backward
        self.retained = False  # a backward in the first file was told to keep its graph
        self.tape: Tape = Tape()
        self.tensors = Tensors(self.tape)
        self.modules: dict[str, Scope] = {}  # by file; the first is the entry's
        self.stack: list[Function] = []
        self.handlers: tuple[ast.ExceptHandler, ...] = ()  # of the `try` blocks that are running
        self.raised = ""  # the error that is on its way to one of them. Until it gets there, nothing runs
        self.sequentials: list[Instance] = []
        self.loops = 0  # that are running
        self.guesses = 0  # at the truth of unknown values
        self.guesses_at_values = 0  # those of them that were about the numbers in a tensor
        self.loop_conditions = 0  # the unknown conditions that the innermost loop stands under
        self.unknowns: dict[Hashable, Tensor] = {}  # for `step % 100` and foreign names, so each is guessed once
        self.done_once: set[ast.If] = set()  # branches that wrote the tensor that their condition reads

    @property
    def spent(self) -> int:
        """The statements run so far."""
        return self._whole_budget - self.budget

    @property
    def skims(self) -> bool:
        """Whether it now passes over the functions of other files that write nothing."""
        return self.effort is Effort.SKIM and self._lines > _LARGE

    @property
    def hurries(self) -> bool:
        """Whether it now ends a loop after a harmless round."""
        return self.skims or (self.effort is not Effort.FULL and self.spent > _LONG_RUN)

    @property
    def home(self) -> str:
        """The entry's file."""
        return next(iter(self.modules))

    def module(self, source: Source) -> Scope:
        if source.file not in self.modules:
            self._lines += len(files.lines(source.file)) if self.modules else 0
            self.modules[source.file] = Scope(source)
            self.tape.stays_on_cpu = self.tape.stays_on_cpu and source.keeps_defaults
        return self.modules[source.file]

    @abstractmethod
    def evaluate(self, node: ast.expr, scope: Scope) -> Value:
        """The value of an expression."""

    @abstractmethod
    def execute(self, body: Iterable[ast.stmt], scope: Scope) -> Exit:
        """Run statements, and tell how they ended."""

    @abstractmethod
    def bind(self, target: ast.expr, value: Value, scope: Scope) -> None:
        """Assign to a name, an attribute, an item or a tuple of them."""

    @abstractmethod
    def call(self, callee: Value, call: Call) -> Value:
        """The result of calling any value."""

    @abstractmethod
    def call_method(self, receiver: Value, name: str, call: Call) -> Value:
        """The result of calling a method of any value."""

    @abstractmethod
    def holds(self, branch: ast.AST, test: ast.expr, scope: Scope) -> bool:
        """The side of the branch that this run takes."""

    @abstractmethod
    def items(self, value: Value, at: CallPath, count: int = ROUNDS) -> Seq:
        """What iterating over the value gives."""
