"""`gradsan check` as a user meets it."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import ipynb
import pytest

from gradsan import detectors
from gradsan.cli import check as command
from gradsan.static import calls, paths
from gradsan.static.tape import Tape


def places(findings, role):
    return [(Path(site["file"]).name, site["line"]) for finding in findings for site in finding[role]]


def test_check_follows_an_import(package, reading):
    found = reading.check("net/model.py")
    assert [finding["code"] for finding in found] == ["argument-write"]
    assert (places(found, "writes"), places(found, "saves")) == ([("blocks.py", 2)], [("model.py", 9)])
    assert reading.command("check").exit_code == 1


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
        lambda text: (
            text.replace("import torch", "import torch  # coding: latin-1")
            .replace("import torch  #", "#")
            .encode("latin-1")
        ),
    ],
)
def test_source_as_people_save_it(package, reading, saved):
    clean = reading.check()
    Path("net/model.py").write_bytes(saved(Path("net/model.py").read_text("utf-8")))
    assert [places(reading.check(), role) for role in ("writes", "saves")] == [
        places(clean, "writes"),
        [("model.py", 9)],
    ]


def test_files_that_cannot_be_read_are_named_and_the_rest_is_checked(package, reading):
    package.write("broken.py", "x = 1\ndef f(:\n")
    Path("binary.py").write_bytes(b"\x80\x00\xff")
    done = reading.command("check")
    assert done.exit_code == 1
    assert all(
        part in done.output for part in ("broken.py was not checked: line 2", "binary.py was not", "1 fault in 3 files")
    )
    assert reading.command("check", "broken.py").exit_code == 2


def test_a_folder_that_cannot_be_listed_is_named(project, reading, monkeypatch):
    project.write("main.py", "import torch\n")
    project.write("locked/model.py", "import torch\n")

    def scandir(path, real=os.scandir):  # permissions do not bind root
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    done = reading.command("check")
    assert (done.exit_code, "locked was not checked" in done.output) == (2, True)


def test_check_of_nothing_does_not_look_clean(reading):
    assert "no Python file" in reading.command("check").output
    assert reading.command("check", "missing.py").exit_code == 2


def test_environments_are_skipped(project, reading):
    project.write("main.py", "import torch\n")
    project.write("env/pyvenv.cfg", "")
    project.write("env/lib/broken.py", "def f(:\n")
    assert reading.command("check").exit_code == 0


def test_an_accepted_fault_is_left_out(package, reading):
    package.write(
        "net/blocks.py", Path("net/blocks.py").read_text().replace("/= 2", "/= 2  # gradsan: ignore[argument-write]")
    )
    assert reading.command("check").exit_code == 0


def test_a_stack_of_layers_that_nothing_calls(project, reading):
    project.write(
        "zoo.py",
        "from torch import nn\ndef head():\n"
        "    return nn.Sequential(\n        nn.ReLU(),\n        nn.Dropout(inplace=True),\n    )\n",
    )
    assert places(reading.check(), "origins") == [("zoo.py", 5)]
    project.write(
        "main.py",
        "import zoo\nimport torch\nout = zoo.head()(torch.ones(2, requires_grad=True))\nout.sum().backward()\n",
    )
    assert places(reading.check(), "writes") == [("main.py", 3)]


def test_several_processes_find_the_same(package, reading):
    model = Path("net/model.py").read_text("utf-8")
    for index in range(40):
        package.write(f"net/model_{index}.py", model.replace("squash(größe)", "größe.mul_(2)"))
    alone = reading.check()
    program = "import gradsan.static.check as s, gradsan.cli as c; s._SECONDS_ALONE = 0; c.main()"
    assert json.loads(package.python("-c", program, "check", "--output-format", "json").stdout)["findings"] == alone
    assert len(alone) == 41


def test_progress_shows_on_a_terminal_only_and_is_erased(capsys, monkeypatch):
    monkeypatch.setattr(command, "_QUIET_SECONDS", -1)
    for is_terminal, expected in ((False, []), (True, ["gradsan: checked 3 of 7 files", " " * 29, ""])):
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        with command._progress(7) as progress:
            progress(3)
        assert capsys.readouterr().err.split("\r")[1:] == expected


def test_a_failure_of_the_analysis_shows_in_the_summary(package, reading, monkeypatch):
    monkeypatch.setattr(paths, "certain", lambda *_: 1 / 0)
    done = reading.command("check")
    assert done.exit_code == 2
    assert "model.py was not checked: gradsan failed on it with ZeroDivisionError" in done.output
    assert "1 file could not be checked" in done.output


def test_a_failure_in_looking_for_an_edit_is_reported(package, reading, monkeypatch):
    monkeypatch.setattr(detectors, "candidates", lambda _: 1 / 0)
    done = reading.command("check")
    assert (done.exit_code, "no edit is suggested for `argument-write`" in done.output) == (1, True)


def test_a_program_that_is_too_deep_is_said_to_be_checked_in_part(project, reading):
    terms = sys.getrecursionlimit() * 3 // 5  # torch.compile raises the limit for the rest of the process
    project.write("main.py", "import torch\nx = torch.ones(1)" + " + 1" * terms + "\nx.backward()\n")
    output = reading.command("check").output
    assert "main.py was checked in part" in output
    assert "some code was left out" in output


LIBRARY = """\
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)

    def forward(self, x):
        return self.fc(x).relu()
"""


@pytest.mark.parametrize(("line", "found"), [("out = out + 1", []), ("out += 1", [("main.py", 4)])])
def test_code_that_many_programs_share_is_read_only_on_a_sign_of_a_fault(project, reading, monkeypatch, line, found):
    project.write("library.py", LIBRARY + "#\n" * 600)
    project.write(
        "main.py", f"import torch\nfrom library import Net\nout = Net()(torch.ones(2))\n{line}\nout.sum().backward()\n"
    )
    others = [project.write(f"other_{index}.py", "loss.backward()\n") for index in range(10)]
    entered, bind = [], calls._bind
    monkeypatch.setattr(calls, "_bind", lambda *arguments: (entered.append(arguments), bind(*arguments)))
    assert places(reading.check("main.py", *others), "writes") == found
    assert bool(entered) == bool(found)
    assert places(reading.check("main.py"), "writes") == found
    assert entered


CELLS = (
    "## A title",
    "%matplotlib inline\n!pip install torch\nimport torch",
    "def squash(x):\n    return x + 1",
    "def squash(x):\n    return x.exp()",
    "%%time\ny = squash(torch.ones(2, requires_grad=True))\ny += 1",
    "y.sum().backward()",
)


def test_a_notebook_is_reported_by_cell_and_line(project, reading):
    ipynb.write(project, "train.ipynb", *CELLS)
    ipynb.write(project, ".ipynb_checkpoints/train-checkpoint.ipynb", *CELLS)
    (finding,) = reading.check()
    assert [(site["cell"], site["line"]) for site in (*finding["saves"], *finding["writes"])] == [(4, 2), (5, 3)]
    assert "1 fault in 1 file (11 lines)" in reading.command("check").output


def test_what_cannot_be_read_of_notebooks_is_named(project, reading):
    ipynb.write(project, "partly.ipynb", *CELLS, "def f(:")
    ipynb.write(project, "plots.ipynb", "x <- 1", language="R")
    done = reading.command("check")
    assert done.exit_code == 1
    assert all(part in done.output for part in ("cell 7, line 1", "plots.ipynb was not checked", "1 fault in 1 file"))
    assert reading.command("check", "plots.ipynb").exit_code == 2
    project.write("cut.ipynb", "{")
    done = reading.command("check", "cut.ipynb")
    assert (done.exit_code, "not JSON" in done.output) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked process inherits the patch")
def test_a_killed_process_gives_a_clear_error(package):
    program = (
        "import os, gradsan.static.check as s, gradsan.cli as c; s._SECONDS_ALONE = 0;"
        "os.sched_getaffinity = lambda _: {0, 1}; s._check_file = lambda *_: os._exit(9); c.main()"
    )
    done = package.python("-c", program, "check")
    assert (done.returncode, "was killed" in done.stderr) == (2, True)


def test_writes_in_a_row_are_one_finding_whose_edit_covers_each_save(project, reading):
    lines = [f"x[:, {column}] = x[:, {column}].sin()\n" for column in range(3)]
    start = "import torch\nx = torch.ones(2, 3, requires_grad=True) * 2\n"
    project.write("main.py", f"{start}{''.join(lines)}x.sum().backward()\n")
    (finding,) = reading.check()
    assert sorted(edit["line"] for edit in finding["fixes"][0]["edits"]) == [3, 4, 5]


def test_a_run_that_confirms_a_fault_ends_once_it_has_met_it(project, reading, monkeypatch):
    steps = []
    backward = Tape.backward
    monkeypatch.setattr(Tape, "backward", lambda tape, *a, **k: steps.append(tape) or backward(tape, *a, **k))
    project.write(
        "main.py",
        """\
import sys, torch
w = torch.ones(2, requires_grad=True)
for epoch in range(100):
    for step in range(100):
        y = w.exp() if sys.argv[1] else w.tanh()
        y += 1
        y.sum().backward()
""",
    )
    assert places(reading.check(), "writes") == [("main.py", 6)]
    assert list(Counter(steps).values()) == [4, 1, 4]  # the first path, its confirmation, the other path


@pytest.mark.parametrize(
    ("before", "between"),
    [("w.data = torch.zeros(2)", "pass"), ("data = w.data", "w.data = data")],
    ids=["before the save", "the same data"],
)
def test_a_silent_write_is_found_if_it_hits_the_data_that_was_saved(project, reading, before, between):
    start = "import torch\nw, x = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)"
    project.write("main.py", f"{start}\n{before}\nloss = (w * x).sum()\n{between}\nw.data.add_(1)\nloss.backward()\n")
    assert places(reading.check(), "writes") == [("main.py", 6)]
