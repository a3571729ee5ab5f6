"""What each code means: the one text behind `gradsan explain CODE`, docs/codes.md and the default `help:`."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gradsan.codes import Code


@dataclass(frozen=True)
class Entry:
    code: Code
    group: str  # who raises, and when
    title: str
    advice: str  # one line
    explanation: str
    faulty: str  # a program that has this fault, once `prelude()` has run
    fixed: str


@cache
def _data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def prelude() -> str:
    """The lines that every example assumes."""
    return str(_data()["prelude"]).strip()


def entry(code: Code) -> Entry:
    fields = {name: text.strip() for name, text in _data()["codes"][code].items()}
    return Entry(code, **fields | {"group": _data()["groups"][fields["group"]]})


def markdown(code: Code, heading: str = "#") -> str:
    """The entry as Markdown that also reads well on a terminal."""
    found = entry(code)
    parts = (
        f"{heading} {code}",
        f"{found.title}. {found.group}.",
        found.explanation,
        f"```python\n{found.faulty}\n```",
        f"Fix: {found.advice}.",
        f"```python\n{found.fixed}\n```",
    )
    return "\n\n".join(parts) + "\n"
