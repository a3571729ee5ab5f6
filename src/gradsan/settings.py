"""Settings, from `[tool.gradsan]` in pyproject.toml."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from gradsan.model import catalogue
from gradsan.model.catalogue import parse_code
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Site
from gradsan.model.words import did_you_mean
from gradsan.source.owners import package
from gradsan.source.suppressions import suppresses


@dataclass(frozen=True)
class Settings:
    keep_going: bool = False
    copy_limit: int = 2 << 30  # bytes of copies that `keep_going` may hold at once
    ignore: tuple[str, ...] = ()  # codes
    ignore_packages: tuple[str, ...] = ()
    ignore_paths: tuple[str, ...] = ()  # patterns, from `root`
    select: tuple[str, ...] = field(default_factory=catalogue.detectors)  # by their folders' names
    root: str = ""  # the folder of the pyproject.toml

    def ignores(self, finding: Finding) -> bool:
        """Whether the team has accepted this fault: its code, the line that set it up, or each of its writes."""
        if catalogue.entry(finding.code).detector not in self.select:
            return True
        if finding.code in self.ignore or any(suppresses(origin, finding.code) for origin in finding.origins):
            return True
        sites = finding.causes[:1] or finding.writes or finding.saves
        return bool(sites) and all(self._accepts(site, finding.code) for site in sites)

    def ignores_path(self, file: str) -> bool:
        """Whether a pattern matches the file, or a folder that holds it."""
        if not self.ignore_paths or not (path := Path(os.path.realpath(file))).is_relative_to(self.root):
            return False
        relative = path.relative_to(self.root)
        globs = [glob for each in self.ignore_paths for glob in (each, each.replace(f"**{os.sep}", ""))]
        return any(fnmatch(str(part), glob) for part in (relative, *relative.parents) for glob in globs)

    def _accepts(self, site: Site, code: str) -> bool:
        return (
            package(site.innermost.file).lower() in self.ignore_packages
            or self.ignores_path(site.innermost.file)
            or any(suppresses(frame, code) for frame in site.stack or (site,))
        )


def load(start_dir: str | os.PathLike[str] = ".") -> Settings:
    """The settings of the nearest pyproject.toml that has any, from `start_dir` up to the repository's root."""
    try:
        start = Path(start_dir).resolve()
    except FileNotFoundError:
        raise GradsanError("cannot look for settings: the working folder has been removed") from None
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if os.path.isfile(file) and (table := _table(file)) is not None:
            return Settings(**dict(_setting(key, value, file) for key, value in table.items()), root=str(folder))
        if os.path.exists(folder / ".git"):
            break
    return Settings()


def _table(file: Path) -> dict[str, Any] | None:
    try:
        content = file.read_bytes()
        if b"gradsan" not in content:  # a broken file that does not concern gradsan must not stop it
            return None
        import tomllib

        tool = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise GradsanError(f"cannot read {file}: {error}") from None
    table = tool.get("gradsan") if isinstance(tool, dict) else None
    if not isinstance(table, dict | None):
        raise GradsanError(f"{file}: `tool.gradsan` must be a table")
    return table


def _setting(key: str, value: object, file: Path) -> tuple[str, Any]:
    if key not in _PARSERS:
        hint = did_you_mean(key, list(_PARSERS)) or f"; the keys are {', '.join(_PARSERS)}"
        raise GradsanError(f"{file}: unknown key `{key}` in [tool.gradsan]{hint}")
    return key.replace("-", "_"), _PARSERS[key](value, f"{file}: `{key}`")


def _flag(value: object, where: str) -> bool:
    if not isinstance(value, bool):
        raise GradsanError(f"{where} must be true or false, not {value!r}")
    return value


def parse_size(value: object, where: str) -> int:
    """Bytes, from a text such as `512 MiB` or `1.5GB`."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])(I?)B?|B)", str(value).strip().upper())
    if not found:
        raise GradsanError(f'{where} must be a size with its unit, such as "4 GiB", not {value!r}')
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def _each(parse: Callable[[str, str], str]) -> Callable[[object, str], tuple[str, ...]]:
    def parse_list(value: object, where: str) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(item, str) and item for item in value):
            raise GradsanError(f"{where} must be a list of names, not {value!r}")
        return tuple(parse(item, where) for item in value)

    return parse_list


def _detector(name: str, where: str) -> str:
    known = list(catalogue.detectors())
    if name.replace("-", "_") not in known:
        hint = did_you_mean(name, known) or f"; the detectors are {', '.join(known)}"
        raise GradsanError(f"{where}: unknown detector `{name}`{hint}")
    return name.replace("-", "_")


def _selection(value: object, where: str) -> tuple[str, ...]:
    if value == []:
        raise GradsanError(f"{where} is empty, so nothing would be checked")
    return tuple(dict.fromkeys(_each(_detector)(value, where)))


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "keep-going": _flag,
    "copy-limit": parse_size,
    "select": _selection,
    "ignore": _each(parse_code),
    "ignore-packages": _each(lambda name, _: name.lower().replace("-", "_")),
    "ignore-paths": _each(lambda pattern, _: os.path.normpath(pattern)),
}
