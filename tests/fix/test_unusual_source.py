"""Edits of source in a less common spelling: each suggestion runs, and keeps the numbers or has a caution."""

import runpy

import programs
import pytest
import torch
from two_networks import HEAD, run

import gradsan
from gradsan.detectors import candidates
from gradsan.edits.patch import Patch
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Edit


def patched(file, candidate):
    return Patch().edited(candidate.edits).contents[file].decode()


@programs.each(__file__, "unusual.txt", head=HEAD)
def test_each_suggestion_keeps_the_numbers(project, program):
    file = program.write(project)
    [finding, *_], reference = run(file)
    suggested = [each for each in candidates(finding) if not (each.is_guess or each.by_design)]
    assert bool(suggested) == program.facts.get("has_edit", True)
    patches = [(patched(file, each), each.as_fix(finding).unsafe) for each in suggested]
    for number, (source, caution) in enumerate(patches):
        findings, numbers = run(project.write(f"patched_{number}.py", source))
        assert not findings, source
        if not caution:
            torch.testing.assert_close(numbers, reference, msg=source)


def first_edit(project, source):
    """The source after the first edit for its second backward."""
    file = project.write("main.py", HEAD + source)
    with gradsan.watch() as watcher, pytest.raises(RuntimeError, match="a second time"):
        runpy.run_path(file)
    return patched(file, next(candidates(watcher.findings[0])))


TRAINING = """
model = Table(4)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    opt.zero_grad()
    model(x).sum().backward()
    opt.step()
"""


def test_a_computation_that_is_repeated_keeps_its_strings(project):
    source = """
class Table(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.freqs = nn.Parameter(torch.ones(n))
        self.table = torch.einsum("n,d->nd", torch.ones(n), self.freqs).exp()

    def forward(self, x):
        return x @ self.table
"""
    expected = "self.table = torch.einsum('n,d->nd', torch.ones(self.n), self.freqs).exp()\n        return"
    assert expected in first_edit(project, source + TRAINING)


def test_a_cache_that_is_dropped_keeps_its_comment_once(project):
    source = """
class Table(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.freqs, self.table = nn.Parameter(torch.ones(n)), None

    def forward(self, x):
        if self.table is None:
            self.table = self.freqs.exp()  # positive
        return x * self.table
"""
    expected = "x):\n        self.table = self.freqs.exp()  # positive\n        return"
    assert expected in first_edit(project, source + TRAINING)


def test_a_string_over_several_lines_is_never_indented(project):
    source = 'y = net(x).exp() * len("""a\nb""") * (scale := torch.ones(4))\nscale += 1\ny.sum().backward()\n'
    file = project.write("main.py", HEAD + source)
    [finding], _ = run(file)
    texts = [patched(file, each) for each in candidates(finding) if each.edits[0].file == file]
    assert texts
    assert all('"""a\nb"""' in text for text in texts)


def test_a_full_disk_names_the_users_file(project, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    file = project.write("main.py", "x += 1\n")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(GradsanError, match=r"cannot write .*main\.py: No space left"):
        Patch().edited([Edit(file, 1, ("x += 1",), ("x = x + 1",))]).write()
    assert [(path.name, path.read_text()) for path in project.folder.iterdir()] == [("main.py", "x += 1\n")]
