"""Each program in `reports.txt` has its expected report and patch beside it.

Comments mark the lines that the report must name, so that writing the reports anew, with GRADSAN_BLESS=1, cannot
approve a wrong line.
"""

import contextlib
import json
import os
import re
import runpy
import sys
from pathlib import Path

import programs
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradsan
from gradsan.detectors import suggest
from gradsan.render.full import plain_text

ROLES = {"write": "writes", "saved": "saves", "origin": "origins"}
# Random numbers, and so how far values move, differ between releases.
MEASURED = re.compile(r"= values: \d.*")


def findings_of(program, project, monkeypatch):
    """Runs the program, and checks that its findings name the marked lines and no others."""
    main = program.write(project)
    for name in program.files:
        monkeypatch.delitem(sys.modules, Path(name).stem, raising=False)
    monkeypatch.syspath_prepend(project.folder)
    torch.manual_seed(0)
    with contextlib.suppress(RuntimeError), gradsan.watch() as watcher:
        runpy.run_path(main)
    for role, sites in ROLES.items():
        named = {(Path(site.file).name, site.line) for each in watcher.findings for site in getattr(each, sites)}
        assert named == program.marked(role), role
    return watcher.findings


@programs.each(__file__, "reports.txt")
def test_report(program, project, monkeypatch):
    findings = findings_of(program, project, monkeypatch)
    suggest(findings)
    report = MEASURED.sub("= values: ...", plain_text(findings)) + "\n"
    if os.environ.get("GRADSAN_BLESS"):
        program.bless("report.txt", report)
    else:
        assert report == program.files["report.txt"]


@programs.each(__file__, "other_errors.txt", head=programs.IMPORTS)
def test_the_lines_and_the_headline(program, project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if "since" in program.facts and torch.__version__ < program.facts["since"]:
        pytest.skip("this PyTorch lacks the feature")
    (finding,) = findings_of(program, project, monkeypatch)
    assert finding.code == program.facts.get("code", finding.code)
    assert program.facts.get("says", "") in finding.message


REFUSED = """
import threading, traceback, torch, torch.multiprocessing as mp

def refused(*_):
    seen = torch.zeros(1)
    torch.func.grad(lambda w: seen.add_(w).sum())(torch.ones(1))

def in_thread():
    torch.func.grad(lambda w, seen=torch.zeros(1): seen.add_(w).sum())(torch.ones(1))

def printed():
    torch.func.grad(lambda w, seen=torch.ones(1): seen.mul_(w).sum())(torch.ones(1))

def last():
    torch.func.grad(lambda w, seen=torch.ones(1): seen.sub_(w).sum())(torch.ones(1))

try:
    mp.start_processes(refused, start_method="fork")
except mp.ProcessRaisedException:
    traceback.print_exc()
thread = threading.Thread(target=in_thread)
thread.start()
thread.join()
try:
    printed()
except RuntimeError:
    traceback.print_exc()
last()
"""


def test_run_sees_a_refusal_in_a_worker_a_thread_a_handler_and_at_the_end(project):
    project.write("main.py", REFUSED)
    project.gradsan("run", "--output-format", "json", "--output-file", "out.json", "main.py")
    findings = json.loads(Path("out.json").read_text())["findings"]
    assert sorted((each["writes"][0]["line"], each["count"]) for each in findings) == [(5, 1), (8, 1), (11, 1), (14, 1)]


def test_a_recomputation_that_differs_for_another_reason_blames_no_log():
    log, sizes = [], iter([2, 3])

    def block(x):
        log.append(x.detach())
        return torch.cat([x] * next(sizes)).exp()

    with pytest.raises(RuntimeError, match="different metadata"), gradsan.watch() as watcher:
        checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    assert "checkpoint-cache" not in [finding.code for finding in watcher.findings]


def test_a_function_that_returns_too_many_gradients():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad, grad

    with pytest.raises(RuntimeError, match="number of gradients"), gradsan.watch() as watcher:
        Twice.apply(torch.ones(2, requires_grad=True)).sum().backward()
    assert watcher.findings[0].message == "the backward of `Twice` returns 2 values, where its forward calls for 1"
