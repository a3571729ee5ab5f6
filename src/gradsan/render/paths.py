"""File names as reports give them."""

import os
from pathlib import Path, PurePath

from gradsan.model.findings import Frame
from gradsan.render import cells, live


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # the program has removed it, so no file is under it
        return Path(os.devnull)


def project_root() -> Path:
    """The repository that holds the working directory, else the Python project, else that directory."""
    here = _working_folder()
    folders = (here, *here.parents)
    return next((f for marker in (".git", "pyproject.toml") for f in folders if os.path.exists(f / marker)), here)


def relative(name: str, root: Path) -> str:
    """The path from `root` with forward slashes for a file under it, else the absolute path."""
    file, _ = cells.split(name)
    if not os.path.isabs(file) and not os.path.exists(file):
        return name  # `<string>`, or a path from another machine's log
    # After a link, `..` is not the folder that the text suggests.
    whole = os.path.realpath(file) if os.pardir in PurePath(file).parts else os.path.abspath(file)
    inside = (path for path in (PurePath(whole), PurePath(os.path.realpath(file))) if path.is_relative_to(root))
    return next((path.relative_to(root).as_posix() for path in inside), whole) + name.removeprefix(file)


def shown(file: str) -> str:
    """The name for a reader: a live notebook's cell by its number, or the path from the working directory."""
    return live.cell_name(file) or relative(file, _working_folder())


def position(name: str, frame: Frame) -> str:
    return ":".join([name, *(str(number) for number in (frame.line, frame.column) if number)])
