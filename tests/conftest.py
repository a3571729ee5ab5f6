import linecache
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, on tiny tensors
for name in ("FORCE_COLOR", "NO_COLOR"):
    os.environ.pop(name, None)

pytest_plugins = ["pytester"]


class Project:
    """A user's folder, which is the working directory."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        file = Path(self.folder, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        linecache.checkcache(str(file))
        return str(file)

    def python(self, *arguments, env=None, **options):
        options = {"capture_output": True, "text": True, "timeout": 300, "env": os.environ | (env or {})} | options
        return subprocess.run([sys.executable, *arguments], check=False, **options)

    def gradsan(self, *arguments, **options):
        return self.python("-m", "gradsan", *arguments, **options)


@pytest.fixture(autouse=True)
def _relaxed_after_the_first_steps(monkeypatch):
    """The tests' own source would keep every watch on its slow path, and so leave the usual one untested."""
    if "torch" in sys.modules and sys.modules["torch"].__version__ >= "2.5":
        monkeypatch.setattr("gradsan.engine.program.unwrapped_writes.are_spelled", lambda: False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path.resolve())
