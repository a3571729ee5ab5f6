import io
import json
import runpy
import traceback
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradsan.cli import main
from gradsan.logs.explain import explain
from gradsan.settings import Settings

MODEL = """\
import torch
from torch import nn

from .blocks import squash


class Net(nn.Module):
    def forward(self, x):
        größe = x.exp()
        return squash(größe)
"""
BLOCKS = "def squash(t):\n    t /= 2\n    return t\n"


class Reading:
    """The two commands, in this process."""

    @staticmethod
    def command(*arguments, stdin=None):
        return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)

    def check(self, *paths):
        self.command("check", "--output-format", "json", "--output-file", "report.json", *paths)
        return json.loads(Path("report.json").read_text())["findings"]

    @staticmethod
    def explain(log, source=None):
        return explain(io.BytesIO(log if isinstance(log, bytes) else log.encode()), "job.log", source, Settings())

    @staticmethod
    def crash(file):
        """The traceback that the program dies with on plain PyTorch, if it does."""
        try:
            runpy.run_path(file, run_name="__main__")
        except RuntimeError as error:
            frames = error.__traceback__
            while frames.tb_frame.f_code.co_filename != file:
                frames = frames.tb_next
            return "".join(traceback.format_exception(type(error), error, frames))
        return ""


@pytest.fixture
def reading(project):
    return Reading()


@pytest.fixture
def package(project):
    """A model whose helper, in another file, overwrites a saved result."""
    project.write("net/__init__.py", "")
    project.write("net/model.py", MODEL)
    project.write("net/blocks.py", BLOCKS)
    return project
