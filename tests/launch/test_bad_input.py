import sys
from unittest import mock

import click
import pytest
from click.testing import CliRunner

from gradsan.cli import main, run
from gradsan.launch import target


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to run"),
        (["--"], "nothing to run"),
        (["-m"], "nothing to run"),
        (["absent.py"], "no such script: absent.py"),
        (["ab\x1b[2Jsent.py"], r"no such script: ab\x1b[2Jsent.py"),
        (["python", "main.py"], "write `-- python`"),
        (["-m", "absent.sub"], "no such module: absent.sub"),
        (["--", "absent-command"], "no such command"),
        (["job.sh"], "write `-- bash job.sh`"),
        (["train.ipynb"], "no such script: train.ipynb"),
        (["--keep-goin", "main.py"], "--keep-going"),
        (["--output-format", "xml", "main.py"], "'xml' is not one of"),
        (["--output-file", "absent/report.json", "main.py"], "there is no folder absent"),
        (["--output-file", ".", "main.py"], "it is a folder"),
        (["--output-file", "main.py", "main.py"], "will not write the report over source code"),
        (["--output-file", "x" * 300, "main.py"], "cannot write the report"),
        (["--copy-limit", "lots", "main.py"], "--copy-limit must be a size"),
    ],
)
def test_one_line_before_the_program_runs(project, monkeypatch, arguments, message):
    monkeypatch.setattr(target.shutil, "which", lambda name: name if name == "python" else None)
    project.write("main.py", "open('ran', 'w')")
    project.write("job.sh", "")
    result = CliRunner().invoke(main, ["run", *arguments])
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    assert line.startswith("gradsan: error: ")
    assert message in line
    assert not (project.folder / "ran").exists()


def test_no_torch(project, monkeypatch):
    monkeypatch.setattr(target, "find_spec", lambda name: None)
    result = CliRunner().invoke(main, ["run", project.write("main.py", "")])
    assert result.exit_code == 2
    assert f"PyTorch is not installed for {sys.executable}" in result.output


@pytest.mark.parametrize(("status", "expected"), [(5, 5), (0, 2)])
def test_a_failure_while_reporting_keeps_the_programs_status(project, monkeypatch, status, expected):
    monkeypatch.setattr(run, "write_report", lambda *args, **kwargs: 1 / 0)
    result = CliRunner().invoke(main, ["run", project.write("main.py", f"raise SystemExit({status})")])
    assert result.exit_code == expected
    assert "ZeroDivisionError" in result.output


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, click.Abort])
def test_an_interrupt_does_not_pass_for_findings(project, monkeypatch, interrupt):
    monkeypatch.setattr(run, "launch", mock.Mock(side_effect=interrupt))
    assert CliRunner().invoke(main, ["run", project.write("main.py", "")]).exit_code == 130


def test_a_failure_at_start_up_leaves_the_program_its_own_error(project):
    project.write("torch.py", "")  # nothing that gradsan can watch
    project.write("main.py", "import torch\nraise ValueError('mine')")
    done = project.gradsan("run", "main.py")
    assert done.returncode == 1
    assert done.stderr.startswith(project.python("main.py").stderr + "warning: gradsan failed to start")
    assert "nothing was checked" in done.stderr


def test_the_launcher_imports_nothing_heavy(project):
    done = project.python("-X", "importtime", "-m", "gradsan", "run", project.write("main.py", ""))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "libcst", "rich", "importlib.metadata"}
