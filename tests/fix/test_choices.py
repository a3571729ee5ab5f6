"""Which patch `fix` takes, and what it says of the others. The trials here run in-process, and record one backward."""

import runpy
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import click
import programs
import pytest
from click.testing import CliRunner

import gradsan
from gradsan.cli import picks
from gradsan.launch.outcome import Outcome
from gradsan.repair import job, module_calls
from gradsan.repair.recorder import sketch
from gradsan.repair.records import Kind, Record
from gradsan.repair.trial import Run
from gradsan.source import files

HEAD = """\
import torch
from torch import nn
torch.manual_seed(0)
net, other, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(4, 4)
"""


class Runner:
    def __init__(self, file):
        self.file, self.source, self.runs = Path(file), Path(file).read_bytes(), 0

    def run(self, patch, purpose, faults=()):
        self.runs += 1
        shown, folder = files.lines(str(self.file)), Path(tempfile.mkdtemp(dir=self.file.parent))
        self.file.write_bytes(patch.contents.get(str(self.file), self.source))
        files.remember(str(self.file), self.file.read_text().splitlines(keepends=True))
        error, records = "", {}
        with module_calls.start(folder), gradsan.watch(keep_going=True) as watcher:
            try:
                names = runpy.run_path(str(self.file))
                weights = enumerate([*names["net"].parameters(), *names["other"].parameters()])
                gradients = {f"leaf {n}": sketch(w.grad) for n, w in weights if w.grad is not None}
                loss = Record(Kind.LOSS, "backward 1", 1, {"loss": sketch(names["loss"])})
                records = {"main": [loss, Record(Kind.GRADIENT, "backward 1", 1, gradients)]}
            except (RuntimeError, AttributeError) as raised:
                error = str(raised)
        self.file.write_bytes(self.source)
        files.remember(str(self.file), shown)
        outcome = Outcome(int(bool(error)), findings=watcher.findings, backwards=watcher.backwards, watched=True)
        return Run(patch, outcome, records, [], error, folder=folder)


def fix(project, source, *, unsafe=False, pick=None):
    """The patched text, and the report."""
    file = project.write("main.py", HEAD + textwrap.dedent(source).lstrip("\n"))
    with mock.patch.object(job, "_sources", lambda _: [file]):  # this file is on the stack too
        result = job.find_fixes(Runner(file), unsafe=unsafe, pick=picks.Picker(pick or {}, may_ask=False))
    report = job.report(result, written=True)
    picks.explain_choices(result.settled, written=False)
    return result.own.contents.get(file, b"").decode(), report


def verdicts(finding):
    return [(fix.choice, fix.verdict) for fix in finding.fixes]


READ_IN_TRAINING = """
    def shifted(y):
        y += 1
        return y.sin()
    y = net(x).exp()
    loss = (shifted(y) * y).sum()
    loss.backward()
"""
READ_LATER = """
    y = net(x).exp()
    kept = y.view(-1)
    y += 1
    loss = y.square().sum()
    loss.backward()
    exported = kept.tolist()
"""


def test_the_patch_that_keeps_the_numbers_is_the_default(project):
    text, report = fix(project, READ_IN_TRAINING)
    [finding] = report.findings
    assert ("y += 1" in text, verdicts(finding)) == (True, [(1, "verified"), (2, "changes-training")])
    assert "the loss differs by about" in finding.fixes[1].evidence
    assert finding.notes["choice"].endswith("`--pick main.py:6=2`")


@pytest.mark.parametrize("how", [{"unsafe": True}, {"pick": {"": 2}}, {"pick": {"main.py:6": 2, "": 1}}])
def test_the_likely_intent_can_be_chosen(project, how):
    text, report = fix(project, READ_IN_TRAINING, **how)
    assert ("y = y + 1" in text, verdicts(report.findings[0])) == (True, [(2, "changes-training"), (1, "verified")])


@pytest.mark.parametrize("unsafe", [False, True])
def test_a_holder_that_is_read_after_training_keeps_its_write(project, unsafe):
    text, report = fix(project, READ_LATER, unsafe=unsafe)
    [finding] = report.findings
    assert "net(x).exp().clone()" in text
    assert verdicts(finding) == [(1, "verified"), (2, "may-change-results")]
    assert "`kept` may share its memory, and is read at main.py:10" in finding.fixes[1].unsafe


def test_a_suggestion_that_was_refused_is_named(project):
    source = """
    with torch.autocast("cpu", torch.bfloat16):
        y = net(x).exp()
    y += x
    loss = y.float().square().sum()
    loss.backward()
    """
    text, report = fix(project, source)
    assert ("y = y.clone()" in text, verdicts(report.findings[0])) == (True, [(0, "verified")])
    assert report.findings[0].notes["refused"].startswith('"write it out of place", which `gradsan run` suggests: at')


def test_a_dtype_that_only_evaluation_widens_is_kept(project):
    source = """
    def forward():
        y = net(x).exp()
        y += x
        return y
    loss = forward().square().sum()
    loss.backward()
    def evaluate():
        with torch.autocast("cpu", torch.bfloat16):
            return forward()
    """
    assert "y = y.clone()" in fix(project, source)[0]


@pytest.mark.parametrize(("between", "is_moved"), [("idle.step()", True), ("decay.step()", False)])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_step_moves_past_an_optimizer_but_not_past_its_scheduler(project, between, is_moved):
    source = f"""
    first, second = torch.optim.SGD(other.parameters(), 0.1), torch.optim.SGD(net.parameters(), 0.1)
    idle, decay = torch.optim.SGD([nn.Parameter(x)]), torch.optim.lr_scheduler.StepLR(first, 30)
    score = other(net(x))
    loss = score.sum()
    score.square().sum().backward(retain_graph=True, inputs=list(other.parameters()))
    first.step()
    {between}
    loss.backward(inputs=list(net.parameters()))
    second.step()
    """
    text, report = fix(project, source)
    assert report.findings[0].fixes[0].verdict == "verified"
    assert (text.index("first.step()") > text.index(between)) == is_moved


@pytest.mark.parametrize(
    ("mode", "edit"), [("eval()", "functional_call"), ("train(not len(x))", "saved_tensors_hooks")]
)
def test_a_pass_that_may_train_later_keeps_its_own_statistics(project, mode, edit):
    source = f"""
    net = nn.Sequential(net, nn.BatchNorm1d(4))
    net.{mode}
    loss = net(x).square().sum()
    net.train()
    net(x + 1)
    loss.backward()
    """
    text, report = fix(project, source)
    assert (edit in text, report.findings[0].fixes[0].verdict) == (True, "verified")


@pytest.mark.parametrize("batch", ["x * 0", "x * float('nan')"])
def test_zeros_and_nans_verify_nothing(project, batch):
    text, report = fix(project, f"y = net(x).exp()\ny += 1\nloss = (y * ({batch})).sum()\nloss.backward()")
    assert (text, verdicts(report.findings[0])) == ("", [(0, "not-compared")])


@pytest.mark.parametrize("unsafe", [False, True])
def test_nothing_is_fixed_unless_the_program_ran_past_it(project, unsafe):
    source = """
    left, right = net(x).chunk(2, 1)
    left *= 2
    eval("right.mul_(2)")
    loss = (left * right).sum()
    loss.backward()
    """
    text, report = fix(project, source, unsafe=unsafe)
    assert (bool(text), "fixed" in report.summary) == (unsafe, False)
    assert "1 with a patch after which the program still fails" in report.summary


def test_a_forward_that_updates_a_weight_from_others_is_not_cut(project):
    source = """
    class Adapted(nn.Module):
        def forward(self, y):
            net.weight += other.weight
            return net(y)
    loss = Adapted()(x).sum()
    loss.backward()
    """
    text, report = fix(project, source)
    assert (text, "get no gradient" in report.findings[0].fixes[0].unsafe) == ("", True)


def test_two_unpatched_faults_of_one_line_are_both_reported(project):
    _, report = fix(
        project, "a, b = net(x).exp(), other(x).exp()\na += 1; b += 1\nloss = (a * b * 0).sum()\nloss.backward()"
    )
    assert [finding.writes[0].column for finding in report.findings] == [1, 9]


def test_a_nan_keeps_its_own_advice(project):
    source = "loss = (net(x) * 0).sqrt().sum()\nloss.backward()\ntorch.optim.SGD(net.parameters(), 0.1).step()"
    text, report = fix(project, source)
    [advice] = report.findings[0].fixes
    assert (text, advice.edits, report.summary) == ("", (), "1 fault in 1 run: 1 without a patch")


def test_a_terminal_is_asked(project, monkeypatch):
    _, report = fix(project, READ_LATER)
    monkeypatch.setattr(picks, "is_terminal", lambda: True)
    ask = click.command()(lambda: click.echo(picks.Picker({}, may_ask=True)(report.findings[0])))
    done = CliRunner().invoke(ask, input="3\n2\n")
    assert (done.stdout.split()[-1], "y = y + 1" in done.stderr, "exp().clone()" in done.stderr) == ("2", True, True)


@pytest.mark.parametrize("given", ["3", "main.py=2", "main.py:4"])
def test_a_malformed_pick_is_refused(given):
    with pytest.raises(click.BadParameter, match="FILE:LINE=2"):
        picks.parse(None, None, (given,))


def test_a_pick_that_meets_no_fault_is_reported():
    assert "no fault at main.py:3 has a choice" in picks.Picker({"main.py:3": 2}, may_ask=False).warnings()[0]


@programs.needs_torchscript
def test_a_scripted_module_is_tried_like_any_other(project):
    source = """
    scripted = torch.jit.script(nn.Sequential(net, nn.Tanh()))
    y = scripted(x)
    y += 1
    loss = y.square().sum()
    loss.backward()
    """
    assert fix(project, source)[1].findings[0].fixes[0].verdict == "verified"
