"""Which of a project's classes and functions the logged program can have used, from its imports and the names in it."""

import ast
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from enum import IntEnum

from gradsan.model.findings import Frame
from gradsan.source import files
from gradsan.source.nodes import FUNCTIONS
from gradsan.static import project
from gradsan.static.project import Definition, Source, dotted, top_level

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_MOST_BYTES = 6 << 20  # of imported source; past that, nothing is ruled out
# With these, a program can reach code that it does not name: by a setting, a registry or a pickle.
_LOOKUPS = frozenset({"import_module", "__import__", "load_source", "exec_module", "instantiate", "locate"})
_LOOKUPS |= {"globals", "locals", "__dict__", "__subclasses__", "getmembers", "run_path", "run_module"}
_CALLED_BY_FRAMEWORKS = re.compile(r"__\w+__|forward\w*|backward|\w+_step|on_\w+|compute_loss|message|aggregate|update")
_PLAIN_DECORATORS = re.compile(r"^torch\.|no_grad|dataclass|cache|contextmanager|wraps")


class Use(IntEnum):
    NEVER = 0
    POSSIBLE = 1  # nothing names it, but the program looks code up as it runs, or the log lacks its start
    NAMED = 2  # code that the traceback leads to names it


class Usage:
    def __init__(self, frames: Sequence[Frame], project_files: Sequence[str], roots: Sequence[str]) -> None:
        """`frames` are those of the log's frames that were found in the source."""
        self._project, self._roots = set(project_files), roots
        self.imported: dict[str, Source] = {}  # nearest to the traceback first
        self._named: set[tuple[str, int]] = set()  # definitions, by file and first line
        self._mentioned: set[str] = set()  # names that the file which has them does not define
        self._unnamed: defaultdict[str, list[tuple[Source, ast.stmt]]] = defaultdict(list)  # by the name awaited
        self._waiting: deque[tuple[Source, ast.stmt]] = deque()
        self._room = _MOST_BYTES
        self._logged = {frame.file for frame in frames}
        self._is_open = not any(frame.function == "<module>" for frame in frames)
        for frame in reversed(frames):
            if source := self._import(project.load(frame.file)):
                self._name(source, [node for node in _definitions(source) if _holds(node, frame.line)])
        while self._waiting:
            self._read(*self._waiting.popleft())

    def of_file(self, file: str) -> Use:
        return Use.NAMED if file in self.imported else Use.POSSIBLE if self._is_open else Use.NEVER

    def of_line(self, file: str, line: int) -> Use:
        """Installed packages are read only as far as the project calls them, so all of their lines count as named."""
        if file not in self.imported:
            return self.of_file(file) if file in self._project else Use.NAMED
        definition = next((node for node in _definitions(self.imported[file]) if _holds(node, line)), None)
        if definition is None:
            return Use.NAMED
        if (file, definition.lineno) not in self._named:
            return Use.POSSIBLE if self._is_open else Use.NEVER
        members = definition.body if isinstance(definition, ast.ClassDef) else []
        method = next((node.name for node in members if isinstance(node, FUNCTIONS) and _holds(node, line)), "")
        is_called = not method or method in self._mentioned or _CALLED_BY_FRAMEWORKS.fullmatch(method)
        return Use.NAMED if is_called else Use.POSSIBLE

    def _import(self, source: Source | None) -> Source | None:
        if not source or source.file in self.imported:
            return source and self.imported[source.file]
        if source.file not in self._project and source.file not in self._logged:
            return None
        self._room -= sum(map(len, files.lines(source.file)))
        if self._room < 0:
            self._is_open = True
            return None
        self.imported[source.file] = source
        for statement in source.tree.body:
            is_main = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
            if not is_main or source.file in self._logged:
                self._waiting += ((source, s) for s in top_level([statement]) if not isinstance(s, _DEFINITIONS))
        for definition in _definitions(source):
            self._unnamed[definition.name].append((source, definition))
            if definition.name in self._mentioned:
                self._name(source, [definition])
            self._is_open |= _is_registered(definition)
        return source

    def _name(self, source: Source, definitions: Sequence[ast.stmt]) -> None:
        for definition in definitions:
            if (source.file, definition.lineno) not in self._named:
                self._named.add((source.file, definition.lineno))
                self._waiting.append((source, definition))

    def _mention(self, name: str) -> None:
        self._mentioned.add(name)
        self._is_open |= name in _LOOKUPS
        for source, definition in self._unnamed.pop(name, ()):
            self._name(source, [definition])

    def _read(self, source: Source, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            match node:
                case ast.Name(id=name) if own := _definitions_of(name, source):
                    self._name(source, own)
                case ast.Name(id=name) | ast.Attribute(attr=name):
                    self._mention(name)
                case ast.Call(func=ast.Name(id="getattr"), args=[holder, _, *_]):
                    self._is_open |= self._is_own_module(source, holder)
                case ast.Call(func=ast.Name(id="eval")):
                    self._is_open = True
                case ast.Import() | ast.ImportFrom():
                    self._read_import(source, node)

    def _read_import(self, source: Source, node: ast.Import | ast.ImportFrom) -> None:
        start, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
        for alias in node.names:
            parts = f"{start}.{alias.name}".strip(".").split(".")
            modules = (".".join(parts[:end]) for end in range(not level, len(parts) + 1))
            found = [self._import(project.imported(source.file, module, level, self._roots)) for module in modules]
            if alias.asname:
                self._mention(alias.name)
            if not any(found):  # as after `sys.path.append`: any file of that name may be meant
                for file in self._project if parts[0] not in ("torch", "*") else ():
                    if file.replace("\\", "/").removesuffix(".py").rpartition("/")[2] in parts:
                        self._import(project.load(file))

    def _is_own_module(self, source: Source, holder: ast.expr) -> bool:
        """Whether the object may be one of the project's modules, as against `self` or one of PyTorch's."""
        root = dotted(holder).partition(".")[0]
        imports = (s for s in source.bindings.get(root, ()) if isinstance(s, ast.Import | ast.ImportFrom))
        return any(not re.match(r"\w+ torch\b", ast.unparse(statement)) for statement in imports)


def _definitions(source: Source) -> list[Definition | ast.ClassDef]:
    return [node for node in top_level(source.tree.body) if isinstance(node, _DEFINITIONS)]


def _definitions_of(name: str, source: Source) -> list[ast.stmt]:
    return [statement for statement in source.bindings.get(name, ()) if isinstance(statement, _DEFINITIONS)]


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _is_registered(definition: Definition | ast.ClassDef) -> bool:
    """Whether a decorator or a base class may hand it to code that does not name it."""
    if any(getattr(member, "name", "") == "__init_subclass__" for member in definition.body):
        return True
    return any(not _PLAIN_DECORATORS.search(dotted(decorator)) for decorator in definition.decorator_list)
