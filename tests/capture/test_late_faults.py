"""Faults that start after the careful steps, when gradsan has taken its quick paths."""

import runpy
from importlib.machinery import SourceFileLoader
from pathlib import Path

import numpy as np
import programs
import pytest
import torch

import gradsan
from gradsan.engine.program import unwrapped_writes
from gradsan.watching.watcher import session

LOOP = """
    import torch
    {imports}
    x, w = torch.zeros(2, requires_grad=True), torch.ones(2)
    for step in range(9):
        loss = (x * w).sum()
        if step == 8: {write}
        loss.backward()
"""
UNWRAPPED = ["torch.fill_(w.data, 2)", "torch.ops.aten.zero_.default(w.data)", "torch.Tensor.copy_(w.data, x.data)"]


@pytest.fixture
def watcher(monkeypatch):
    monkeypatch.setattr("gradsan.engine.compat.has_compiled_anything", lambda: False)  # an earlier test may have
    with gradsan.watch(keep_going=True) as running:
        for _ in range(4):
            torch.ones(1, requires_grad=True).exp().backward()
        assert not session().switch.is_thorough
        yield running


def report_on(project, source, **env):
    return project.gradsan("run", "--output-format", "concise", project.write("train.py", source), env=env).stderr


@pytest.mark.filterwarnings("ignore::UserWarning")  # on sparse and nested tensors
@programs.each(__file__, "late_faults.txt", head=programs.IMPORTS)
def test_the_lines_of_a_late_fault(program, project, monkeypatch, watcher):
    main = program.write(project)
    monkeypatch.syspath_prepend(project.folder)
    try:
        runpy.run_path(main)
    except RuntimeError as error:
        watcher.explain(error)
    for role, sites in (("write", "writes"), ("saved", "saves")):
        named = {(Path(site.file).name, site.line) for each in watcher.findings for site in getattr(each, sites)}
        assert named == program.marked(role)
    assert not [spot for spot in watcher.blind_spots if "torch.func" not in spot]


@pytest.mark.parametrize(
    ("source", "is_spelled"),
    [
        ("import torch as th\nth.fill_(w, 2)", True),
        ("ops = torch.ops.aten  # shorter\nops.fill_(w, 2)", True),
        ("from torch import (\n    exp,\n    zero_,\n)", True),
        ("import torch\nw.real = x", True),
        ("import torch as th\nw = th.ones(2)\nw.fill_(2)\nw[0].zero_()", False),
        ("w = torch.Tensor(2)\nw.zero_()", False),
        ("mask_tensor = torch.ones(2)\nmask_tensor.zero_()", False),
    ],
)
def test_which_source_spells_a_write_that_is_no_method_call(project, source, is_spelled):
    assert unwrapped_writes.is_in_file(project.write("site-packages/some.py", source)) == is_spelled


def test_a_block_without_grad_is_paused_again_once_a_thread_has_ended(project):
    """In a process of its own, as a graph that an earlier test has left would rule out a pause."""
    source = """
        import concurrent.futures, gradsan, torch
        from gradsan.engine.compat import watching_writes
        with gradsan.watch():
            for _ in range(4):
                torch.ones(1, requires_grad=True).exp().backward()
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(int).result()
            with torch.no_grad():
                print(watching_writes())
            print(watching_writes())
    """
    assert project.python(project.write("train.py", source)).stdout.split() == ["False", "True"]


@pytest.mark.parametrize("write", UNWRAPPED)
def test_a_write_that_is_no_method_call(project, write):
    assert "train.py:6:" in report_on(project, LOOP.format(imports="", write=write))


def test_such_a_write_under_another_name(project):
    assert "train.py:6:" in report_on(project, LOOP.format(imports="import torch as th", write="th.fill_(w.data, 2)"))


def test_such_a_write_in_an_installed_package(project):
    project.write("site-packages/filler.py", "from torch import fill_\ndef fill(w):\n    fill_(w.data, 2)\n")
    source = LOOP.format(imports="import filler", write="filler.fill(w)")
    assert "data-write" in report_on(project, source, PYTHONPATH=str(project.folder / "site-packages"))


def test_a_module_is_loaded_late_from_a_path_object(watcher, tmp_path):
    (path := tmp_path / "late.py").write_text("answer = 42")
    exec(SourceFileLoader("late", path).get_code("late"), scope := {})
    assert scope["answer"] == 42


def test_such_a_write_in_a_cell(project):
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.instance().run_cell(open("cell.txt").read())
    """
    project.write("cell.txt", LOOP.format(imports="", write=UNWRAPPED[0]))
    assert "data-write" in report_on(project, source, IPYTHONDIR=str(project.folder))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.addmv_(torch.eye(2), torch.ones(2)),
        lambda w: w.add_(1, alpha=2),
        lambda w: w.div_(2, rounding_mode="floor"),
        lambda w: w.copy_(3),
    ],
)
def test_a_method_that_writes(watcher, write):
    x, w = torch.zeros(2, requires_grad=True), torch.ones(2)
    loss = (x * w).sum()
    write(w.data)
    loss.backward()
    assert [finding.code for finding in watcher.findings] == ["untracked-alias"]
    assert (x.grad.tolist(), w.tolist()) == ([1, 1], write(torch.ones(2)).tolist())


@pytest.mark.parametrize(("column", "codes"), [(0, ["numpy-write"]), (1, [])])
def test_a_numpy_write_to_a_saved_column_or_beside_it(watcher, column, codes):
    x, table = torch.zeros(3, requires_grad=True), np.arange(6, dtype=np.float32).reshape(3, 2)
    loss = (x * torch.from_numpy(table[:, 0])).sum()
    table[:, column] = 9
    loss.backward()
    assert ([finding.code for finding in watcher.findings], x.grad.tolist()) == (codes, [0, 2, 4])


def test_a_write_in_a_later_call_of_a_closure(watcher):
    x, calls = torch.ones(2, requires_grad=True), []

    def closure():
        calls.append(scale := torch.tensor([1.0, 3.0]))
        x.grad, loss = None, (x.square() * scale).sum()
        if len(calls) == 3:
            scale.data.mul_(2)
        loss.backward()
        return loss

    torch.optim.LBFGS([x], 0.1, max_iter=5).step(closure)
    assert [finding.writes[0].op for finding in watcher.findings] == ["mul_"]


def test_a_backward_that_creates_a_graph_and_fails_leaves_the_quick_path_as_it_was(watcher):
    x = torch.ones(1, requires_grad=True)
    (y := x.exp()).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(y, x, create_graph=True)
    assert session().saves.on_each_unpack is None
