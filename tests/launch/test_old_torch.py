"""A PyTorch below the floor. The version matrix runs this file on a real one; elsewhere the version is made up."""

import json
from importlib.metadata import version

from packaging.version import Version

PRETEND = """\
import importlib.machinery, sys
find = importlib.machinery.PathFinder.find_spec
class Older(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module.__version__ = "2.4.1"
class Finder:
    def find_spec(name, path, target=None):
        if name == "torch.version":
            spec = find(name, path)
            spec.loader = Older(name, spec.origin)
            return spec
sys.meta_path.insert(0, Finder)
"""
FAULT = "import torch\ny = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()\n"


def test_run_refuses_in_one_line(project):
    project.write("main.py", PRETEND * (Version(version("torch")) >= Version("2.5")) + FAULT)
    done = project.gradsan("run", "--output-format", "json", "--output-file", "out.json", "main.py")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert line.startswith("gradsan: error: gradsan needs PyTorch 2.5 or later, and this is 2.")
    assert json.loads((project.folder / "out.json").read_text())["summary"].startswith("nothing was checked")


def test_explain_and_check_work_on_any_torch(project):
    project.write("main.py", FAULT)
    log = project.python("main.py").stderr
    for done in (project.gradsan("check", "."), project.gradsan("explain", "--source", ".", "-", input=log)):
        assert (done.returncode, "--> main.py:3:1" in done.stdout) == (1, True)
