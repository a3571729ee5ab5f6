"""The program to run."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Self

from gradsan.model.errors import GradsanError
from gradsan.source import notebooks


@dataclass(frozen=True)
class Target:
    command: tuple[str, ...]  # what is executed
    words: tuple[str, ...]  # what the user typed

    @staticmethod
    def starts_at(word: str) -> bool:
        """Whether this word of a command line begins the program, and so ends gradsan's own options."""
        return word in ("--", "-") or word.startswith("-m") or not word.startswith("-")

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """From `script args…`, a notebook, `-m module args…` or `-- command…`. Refuses what could not start."""
        if list(words) in ([], ["--"], ["-m"]):
            raise GradsanError("nothing to run: give a script, `-m module` or `-- command`")
        first = words[0]
        if first == "--" and (program := shutil.which(words[1])):
            # Windows finds a `.bat` file only by its whole name.
            return cls((program if os.name == "nt" else words[1], *words[2:]), tuple(words))
        if first == "--" and not words[1].endswith((".py", ".ipynb")):
            raise GradsanError(f"no such command, or it is not executable: {words[1]}")
        arguments = words[1:] if first == "--" else words
        if first.startswith("-m"):
            _check_module(first[2:] or words[1])
        elif first != "-":
            _check_script(arguments[0])
            if notebooks.is_notebook(arguments[0]):
                _check_notebook(*arguments)
                arguments = ["-P", "-m", "gradsan.launch.notebook", *arguments]
        if not find_spec("torch"):
            raise GradsanError(
                f"PyTorch is not installed for {sys.executable}; to use another Python, put it after `--`, "
                "as in `-- python train.py`"
            )
        return cls((sys.executable, *arguments), tuple(words))


def _check_script(script: str) -> None:
    if not os.path.exists(script):
        hint = f"; to run the command, write `-- {script}`" if shutil.which(script) else ""
        raise GradsanError(f"no such script: {script}{hint}")
    if script.endswith((".sh", ".bash")):
        raise GradsanError(f"{script} is not Python; to run it, write `-- bash {script}`")


def _check_notebook(file: str, *arguments: str) -> None:
    if arguments:
        raise GradsanError(f"a notebook takes no arguments, but got `{arguments[0]}`; gradsan's options go before it")
    if not any(cell.source.strip() for cell in notebooks.read(file).cells):
        raise GradsanError(f"{file} has no code to run")
    if not find_spec("IPython"):
        raise GradsanError(f"running a notebook needs IPython, which is not installed for {sys.executable}")


def _check_module(module: str) -> None:
    """Refuses a missing top package. It looks no further, since finding a submodule would run its parents."""
    top = module.partition(".")[0]
    if not top or not (PathFinder.find_spec(top, [os.getcwd()]) or top in sys.modules or find_spec(top)):
        raise GradsanError(f"no such module: {module}")
