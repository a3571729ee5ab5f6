"""Candidates, and the small changes of text that they are made of. Text outside a change is never regenerated."""

import ast
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from gradsan.edits.crossings import unchecked_crossing
from gradsan.edits.holders.project import Project
from gradsan.edits.holders.splits import FlagOff, Split
from gradsan.edits.holders.verdict import other_holder
from gradsan.model.findings import Edit, Finding, Fix
from gradsan.source import aliases, notebooks
from gradsan.source.nodes import Expression, Position, SourceNode, Statement, lines_of

ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
WIDTH = 100  # columns, past which new code goes on a line of its own


class Inapplicable(Exception):
    """The source has a form that the rule can't edit."""


@dataclass(frozen=True)
class Splice:
    file: str
    start: Position
    end: Position
    text: str


@dataclass(frozen=True)
class Candidate:
    """An edit that may mend a fault, and what it would take for it to change no result past the compared steps.

    With `splits`, a write goes to new memory or backward gets a copy, and no other code may hold the old memory. With
    `reorders`, what the moved statements pass must not depend on them. With neither, it is equal by construction.
    """

    title: str
    edits: tuple[Edit, ...]
    # Why other numbers than the original's may be what its author meant. Without it, they must match.
    why_numbers_differ: str = ""
    by_design: bool = False  # they are sure to differ
    reorders: bool = False  # backward calls or steps move, so only what the steps see can be compared
    is_guess: bool = False  # worth a trial, but not sure enough to be suggested without one
    splits: tuple[Split | FlagOff, ...] = ()
    doubt: str = ""  # why it may change a result that no trial and no reading of the source can rule out
    may_cut: bool = False  # it takes a gradient from whatever parameter the written value is computed from
    may_promote: bool = False  # unlike the write, its result may have a wider dtype than the tensor had
    helpers: tuple[str, ...] = ()  # with `reorders`, the functions that run the backward calls

    def why_results_may_change(self, project: Project) -> str:
        """Empty if the source shows that they stay the same, given that the compared steps do."""
        if self.doubt:
            return self.doubt
        if holder := other_holder(self.splits, project):
            return f"the write no longer reaches any other holder of the tensor: {holder}"
        if self.may_promote and project.autocasts_only_later:
            return "the result may get a wider dtype under `autocast`, which the compared steps did not use"
        return unchecked_crossing(self.edits, project, self.helpers) if self.reorders else ""

    def as_fix(self, finding: Finding) -> Fix:
        """The untested suggestion. Callers are looked for only in the files that the finding passes through."""
        if self.by_design:
            return Fix(self.title, self.edits, self.why_numbers_differ)
        if self.reorders and self.why_numbers_differ:
            return Fix(self.title, self.edits, f"this may change training, since {self.why_numbers_differ}")
        frames = (frame for site in finding.sites for frame in (*site.stack, *site.callers))
        doubt = self.why_results_may_change(Project({frame.file for frame in frames}))
        return Fix(self.title, self.edits, doubt and f"this may change the program's results, since {doubt}")


Rule = Callable[[Finding], Iterator[Candidate]]


def guessing(rule: Rule) -> Rule:
    """The rule, with all of its candidates left to trials."""
    return lambda finding: (dataclasses.replace(candidate, is_guess=True) for candidate in rule(finding))


def edits(splices: Iterable[Splice]) -> tuple[Edit, ...]:
    """Whole-line edits. Splices that share a line become one."""
    groups: list[list[Splice]] = []
    for splice in sorted(dict.fromkeys(splices), key=lambda splice: (splice.file, splice.start, splice.end)):
        last = groups[-1][-1] if groups else None
        if last is None or last.file != splice.file or last.end[0] < splice.start[0]:
            groups.append([splice])
        elif splice.start < last.end:
            raise Inapplicable
        else:
            groups[-1].append(splice)
    return tuple(edit for edit in map(_edit, groups) if edit.new != edit.old)


def _edit(group: Sequence[Splice]) -> Edit:
    file, first = group[0].file, group[0].start[0]
    old = lines_of(file, first, group[-1].end[0])
    text = "\n".join(old) + "\n"

    def offset(position: Position) -> int:
        return sum(len(line) + 1 for line in old[: position[0] - first]) + position[1]

    for splice in reversed(group):
        text = text[: offset(splice.start)] + splice.text + text[offset(splice.end) :]
    edit = Edit(file, first, tuple(old), tuple(text.split("\n")[:-1]))
    if notebooks.is_notebook(file) and not notebooks.can_take(edit):
        raise Inapplicable
    return edit


def replace(spot: SourceNode[ast.AST], text: str) -> Splice:
    return Splice(spot.file, spot.start, spot.end, text)


def prefix(spot: SourceNode[ast.AST], text: str) -> Splice:
    return Splice(spot.file, spot.start, spot.start, text)


def suffix(spot: Expression, text: str) -> Splice:
    """Appends a method call, with parentheses where the expression needs them."""
    if isinstance(spot.node, ATOMS):
        return Splice(spot.file, spot.end, spot.end, text)
    return replace(spot, f"({spot.text}){text}")


def can_hoist(spot: SourceNode[ast.AST]) -> bool:
    """Whether a line above its statement runs each time that it does, and sees the variables that it reads."""
    statement = spot.statement
    around = takewhile(lambda node: node is not statement.node, spot.outwards())
    loops = (loop for node in around for loop in getattr(node, "generators", ()))
    own = {aliases.key(variable) for loop in loops for variable, _ in aliases.bindings(loop)}
    is_later_test = isinstance(statement.node, ast.While) or _is_elif(statement)
    return not (spot.is_deferred or is_later_test or own & aliases.reads(spot.node))


def _is_elif(statement: Statement) -> bool:
    return isinstance(statement.node, ast.If) and statement.text.startswith("elif")


def insert_before(statement: Statement, *lines: str) -> Splice:
    """Adds lines at the statement's own indentation."""
    if not _has_own_lines(statement):
        if len(lines) > 1 or hasattr(statement.node, "body"):
            raise Inapplicable
        return prefix(statement, lines[0] + "; ")
    return prefix(statement, "".join(f"{line}\n{statement.indent}" for line in lines))


def insert_after(statement: Statement, *lines: str) -> Splice:
    end = whole_lines(statement, statement).end
    text = "".join(f"{statement.indent}{line}\n" if line else "\n" for line in lines)
    return Splice(statement.file, end, end, text)


def whole_lines(first: Statement, last: Statement) -> Splice:
    """The lines of a run of statements, with their comments, as a splice that changes nothing."""
    if not (_has_own_lines(first) and _has_own_lines(last)):
        raise Inapplicable
    lines = lines_of(first.file, first.start[0], last.end[0])
    return Splice(first.file, (first.start[0], 0), (last.end[0], len(lines[-1]) + 1), "\n".join(lines) + "\n")


def remove(first: Statement, last: Statement) -> Splice:
    lines = whole_lines(first, last)
    return Splice(lines.file, lines.start, lines.end, "")


def dedented(first: Statement, last: Statement) -> list[str]:
    """The statements' lines, ready to be inserted elsewhere."""
    block = first.block
    run = block[block.index(first.node) : block.index(last.node) + 1]
    if any(_is_text_over_lines(first.at(part)) for node in run for part in ast.walk(node)):
        raise Inapplicable  # another indentation would change its value
    return [line.removeprefix(first.indent) for line in whole_lines(first, last).text.split("\n")[:-1]]


def _is_text_over_lines(spot: SourceNode[ast.AST]) -> bool:
    node = spot.node
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)) or isinstance(spot.parent, ast.Expr):
        return False
    return "\n" in node.value and node.end_lineno != node.lineno


def wrap(first: Statement, last: Statement, header: str) -> Splice:
    """Puts a run of statements under a `with`."""
    lines = whole_lines(first, last)
    step = indent_step(first)
    body = "".join(f"{first.indent}{step}{line}\n" if line else "\n" for line in dedented(first, last))
    return Splice(lines.file, lines.start, lines.end, f"{first.indent}{header}\n{body}")


def indent_step(statement: Statement) -> str:
    blocks = (node.body for node in statement.tree.body if hasattr(node, "body"))
    return next(filter(None, (statement.at(body[0]).indent for body in blocks)), "    ")


def _has_own_lines(statement: Statement) -> bool:
    (_, left), (last, right) = statement.start, statement.end
    rest = lines_of(statement.file, last, last)[0][right:].strip()
    return left == len(statement.indent) and (not rest or rest.startswith("#")) and not _is_elif(statement)


def torch_name(spot: SourceNode[ast.AST]) -> tuple[str, list[Splice]]:
    """What the file calls `torch`, and the import to add if it has no name for it."""
    imports = [node for node in spot.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in (*imports, *spot.scope_nodes()):
        for alias in node.names if isinstance(node, ast.Import) else ():
            if alias.name == "torch" or (alias.name.startswith("torch.") and not alias.asname):
                return alias.asname or "torch", []
    beside = next((node for node in imports if "torch" in ast.unparse(node)), None)
    if beside:
        return "torch", [insert_before(spot.at(beside), "import torch")]
    # With no sign of torch in the file, this is a notebook's cell, or the name comes from a star import.
    return "torch", [insert_after(spot.at(imports[-1]), "import torch")] if imports else []


def set_keywords(call: SourceNode[ast.Call], without: Sequence[ast.expr] = (), **values: str) -> Splice:
    """Sets keyword arguments, and drops the arguments whose values are in `without`, keeping the layout."""
    import libcst as cst  # slow to import, and most edits do without

    parsed = cst.parse_expression(f"({call.text})").with_changes(lpar=(), rpar=())
    assert isinstance(parsed, cst.Call)
    given = sorted(
        [*call.node.args, *(keyword.value for keyword in call.node.keywords)],
        key=lambda node: (node.lineno, node.col_offset),
    )
    arguments = []
    for argument, node in zip(parsed.args, given, strict=True):
        if argument.keyword and argument.keyword.value in values:
            arguments.append(argument.with_changes(value=cst.parse_expression(values.pop(argument.keyword.value))))
        elif node not in without:
            arguments.append(argument)
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    added = [cst.Arg(cst.parse_expression(value), cst.Name(name), tight) for name, value in values.items()]
    if added and arguments and arguments[-1].value is parsed.args[-1].value:
        between = parsed.args[-2].comma if len(parsed.args) > 1 else cst.MaybeSentinel.DEFAULT
        arguments[-1] = arguments[-1].with_changes(comma=between, whitespace_after_arg=cst.SimpleWhitespace(""))
    arguments += added
    if arguments and parsed.args:  # the last argument holds the space before the closing parenthesis
        last = parsed.args[-1]
        arguments[-1] = arguments[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    return replace(call, cst.Module([]).code_for_node(parsed.with_changes(args=arguments)))


def keyword(call: ast.Call, name: str | None) -> ast.expr | None:
    """The value of a keyword argument, or with None that of `**options`."""
    return next((given.value for given in call.keywords if given.arg == name), None)


def neighbouring_lines(splice: Splice) -> tuple[str, str]:
    def line(number: int) -> str:
        return next(iter(lines_of(splice.file, number, number)), "#")

    return line(splice.start[0] - 1), line(splice.end[0] + 1)
