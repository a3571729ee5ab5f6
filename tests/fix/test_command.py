import json
import os
import py_compile
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

LOOP = """
    import torch
    net = torch.nn.Linear(4, 4)

    def train(steps):
        for step in range(steps):
            forward(net(torch.randn(3, 4))).sum().backward()
            with torch.no_grad():
                for weight in net.parameters():
                    weight -= 0.01 * weight.grad
"""
FAULTY = """
    def forward(x):
        y = x.exp()
        y += 1
        return y
"""


def fix(project, *arguments, **options):
    done = project.gradsan("fix", "--output-format", "json", "--output-file", "report.json", *arguments, **options)
    assert done.returncode < 2, done.stderr
    return done, json.loads(Path("report.json").read_text())["findings"]


def verdicts(findings):
    return [finding["fixes"][0]["verdict"] for finding in findings]


def test_the_diff_covers_two_files_and_no_file_is_touched(project):
    model = project.write("model.py", FAULTY.replace("forward", "inner"))
    py_compile.compile(model)
    main = project.write(
        "main.py",
        LOOP
        + """
    import inspect, model, os
    def forward(x):
        y = model.inner(x).tanh()
        y *= 2
        return y
    assert ("y + 1" in inspect.getsource(model)) == ("y * 2" in inspect.getsource(forward))
    try:
        open("train.log", "w").write("new")
        os.mkdir("staging"); open("staging/a", "w").write("a"); os.rename("staging", "results")
        os.symlink("results", "latest")
        for epoch in range(100):
            train(1)
            torch.save(net.state_dict(), "last.pt")
            torch.save(net.state_dict(), f"epoch{epoch}.pt")
    finally:
        os.remove("last.pt")
    """,
    )
    for name in ("last.pt", "train.log"):
        project.write(name, "precious")
    before = {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()}
    done, findings = fix(project, "main.py")
    assert (done.returncode, verdicts(findings)) == (1, ["verified"] * 2)
    assert "2 faults in 2 runs" in done.stderr
    os.remove("report.json")
    assert {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()} == before
    subprocess.run(["git", "apply"], input=done.stdout, text=True, check=True)
    assert "y = y + 1" in Path(model).read_text()
    assert "y = y * 2" in Path(main).read_text()


def test_a_fault_behind_a_refused_write_is_fixed_too(project):
    source = LOOP.replace("with torch.no_grad():", "if True:") + FAULTY.replace("y += 1", "if late: y += 1")
    main = Path(project.write("main.py", source + "\n    late = False; train(1)\n    late = True; train(100)"))
    done, findings = fix(project, "--write", "main.py")
    assert (done.returncode, verdicts(findings)) == (0, ["not-compared", "verified"])
    assert [finding["writes"][0]["line"] for finding in findings] == [9, 13]
    assert project.python(str(main)).returncode == 0
    report = json.loads(Path("report.json").read_text())
    assert "of the first 7 backward calls" in report["summary"]
    assert "a fault that first appears later was not looked for" in report["warnings"][-1]


def test_a_program_that_is_not_repeatable(project):
    source = LOOP + FAULTY + "\n    import os\n    net.bias.data += int.from_bytes(os.urandom(4)) / 2**32\n    train(9)"
    project.write("main.py", source)
    done, findings = fix(project, "main.py")
    assert (done.stdout, verdicts(findings)) == ("", ["not-compared"])
    assert "not repeatable" in findings[0]["fixes"][0]["evidence"]


@pytest.mark.parametrize("home", ["site-packages", ".cache"], ids=["copied", "linked"])
def test_an_installed_package_gets_an_upstream_diff_and_a_workaround(project, home):
    real = project.write(f"{home}/zoo/__init__.py", "def scale(x):\n    x *= 2\n    return x\n")
    library = project.folder / "site-packages/zoo/__init__.py"
    if not library.exists():
        library.parent.mkdir(parents=True)
        library.symlink_to(real)
    source = "\n    from zoo import scale\n    def forward(x):\n        return scale(x.exp())\n    train(100)"
    main = Path(project.write("main.py", LOOP + source))
    done, findings = fix(project, "--write", "main.py", env={"PYTHONPATH": str(library.parent.parent)})
    assert (done.returncode, verdicts(findings)) == (0, ["verified"])
    assert "--- a/zoo/__init__.py" in done.stderr
    assert "x *= 2" in library.read_text()
    assert "scale(x.exp().clone())" in main.read_text()


def test_spawned_ranks_run_the_patch_and_the_parent_never_goes_on(project):
    source = """
    def worker(rank):
        train(100)
    if __name__ == "__main__":
        try:
            torch.multiprocessing.spawn(worker, nprocs=2)
        finally:
            os.mkfifo("reached")
    """
    project.write("main.py", "    import os" + LOOP + FAULTY + source)
    _, findings = fix(project, "--steps", "2", "main.py")
    assert "on 2 processes" in findings[0]["fixes"][0]["evidence"]
    assert not os.path.exists("reached")


def test_a_program_that_fails_first_is_no_clean_result(project):
    project.write("main.py", "raise ValueError('no data')")
    done = project.gradsan("fix", "main.py")
    assert (done.returncode, "ValueError: no data" in done.stderr) == (2, True)


def test_a_patch_that_cuts_the_graph_is_not_taken_for_another_reading(project):
    source = """
    @torch.no_grad()
    def clipped(y):
        y.clamp_(max=1)
        return y
    def forward(x):
        return clipped(x.exp()) * x
    train(100)
    """
    main = Path(project.write("main.py", LOOP + source))
    _, findings = fix(project, "--write", "--unsafe-fixes", "main.py")
    assert (verdicts(findings), "x.exp().clone()" in main.read_text()) == (["verified"], True)


def test_a_fault_with_no_patch_says_so(project):
    source = """
    def forward(x):
        return eval("x.exp().add_(1)")
    train(100)
    """
    project.write("main.py", LOOP + source)
    done, [finding] = fix(project, "--write", "main.py")
    assert (done.returncode, finding["fixes"]) == (1, [])
    assert finding["notes"]["tried"] == "no rewrite applies to this code"


def test_a_package_line_that_two_of_the_users_lines_reach_is_patched_once(project):
    source = "def scaled(x):\n    y = x.exp()\n    y *= 2\n    return y\n"
    library = Path(project.write("site-packages/zoo/__init__.py", source))
    source = """
    from zoo import scaled
    def forward(x):
        x = scaled(x)
        return scaled(-x)
    train(100)
    """
    project.write("main.py", LOOP + source)
    done, findings = fix(project, "main.py", env={"PYTHONPATH": str(library.parent.parent)})
    assert (verdicts(findings), done.stderr.count("+    y = y * 2")) == (["verified"] * 2, 1)


def test_a_step_in_a_package_is_reordered_in_short_lines(project):
    source = """
    def learn(actor, critic, actor_optimizer, critic_optimizer, x):
        value = critic(actor(x))
        actor_loss, critic_loss = -value.mean(), value.square().mean()
        critic_optimizer.zero_grad()
        critic_loss.backward(retain_graph=True)
        critic_optimizer.step()
        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()
    """
    library = Path(project.write("site-packages/agents/__init__.py", source))
    source = """
    import agents, torch
    nets = [torch.nn.Linear(4, 4) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in nets]
    for step in range(3):
        agents.learn(*nets, *optimizers, torch.randn(3, 4))
    """
    project.write("main.py", source)
    _, [finding] = fix(project, "--write", "main.py", env={"PYTHONPATH": str(library.parent.parent)})
    patch, usual = finding["fixes"]
    assert (patch["verdict"], patch["title"].startswith("step after both")) == ("verified", True)
    assert usual["verdict"] == "changes-training"
    assert finding["notes"]["choice"].startswith("choice 1 is in the upstream patch. For choice 2, add `--pick ")
    assert max(len(line) for edit in patch["edits"] for line in edit["new"]) <= 100


def test_seeds_from_anywhere_and_unordered_sums_are_verified(project):
    source = """
    import datetime, os, random, time, numpy as np
    torch.manual_seed(time.time_ns())
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = True
    assert torch.are_deterministic_algorithms_enabled() and not torch._C._get_cudnn_benchmark()
    random.seed(time.time())
    np.random.seed(os.getpid())
    state = np.random.RandomState(seed=datetime.datetime.now().microsecond)
    assert isinstance(np.random.mtrand._rand, np.random.RandomState)
    net.bias.data += sum([
        random.random(), random.Random().random(), np.random.rand(), state.rand(), np.random.default_rng().random(),
        np.random.default_rng(int.from_bytes(os.urandom(4))).random(),
        np.random.Generator(np.random.PCG64(np.random.SeedSequence(os.getpid()))).random(),
        torch.rand((), generator=torch.Generator().manual_seed(os.getpid())), torch.rand(()), torch.seed() % 100 / 100,
    ]) / 10  # more would make `exp` overflow
    train(9)
    """
    project.write("main.py", LOOP + FAULTY + source)
    assert verdicts(fix(project, "main.py")[1]) == ["verified"]


def test_ranks_that_have_only_a_variable_are_compared_one_by_one(project):
    project.write("main.py", LOOP + FAULTY + "\n    train(100)")
    script = f"LOCAL_RANK=1 {sys.executable} main.py & SLURM_PROCID=2 {sys.executable} main.py >log &"
    _, [finding] = fix(project, "--", "sh", "-c", script)
    assert (verdicts([finding]), "on 2 processes" in finding["fixes"][0]["evidence"]) == (["verified"], True)


@pytest.mark.parametrize(
    ("source", "verdict"),
    [(LOOP + FAULTY, "verified"), (LOOP.replace("with torch.no_grad():", "if True:"), "not-compared")],
    ids=["overwritten", "refused"],
)
def test_a_trial_runs_on_to_a_fault_in_the_second_stage_of_a_script(project, source, verdict):
    for name, stage in (("first.py", LOOP), ("second.py", source)):
        project.write(name, "    from torch import tanh as forward" + stage + "\n    train(20)")
    _, findings = fix(project, "--", "sh", "-c", f"{sys.executable} first.py; {sys.executable} second.py")
    checked = re.search(r"of the first (\d+) backward calls", json.loads(Path("report.json").read_text())["summary"])
    assert (verdicts(findings), int(checked[1]) > 20) == ([verdict], True)


def test_a_faultless_program_is_not_trained_for_days(project):
    project.write("main.py", LOOP + "\n    forward = torch.tanh\n    train(10**9)")
    done = project.gradsan("fix", "--search-time", "3", "main.py")
    assert (done.returncode, "what they write is discarded" in done.stderr) == (0, True)
    assert re.search(r"stopped after 3 s of training.*\ngradsan: no faults in the first [\d,]+ backward", done.stderr)


def test_a_copy_of_the_project_gives_the_real_paths(project):
    main = Path(project.write("main.py", LOOP + FAULTY + "\n    open('log', 'w')\n    train(9)"))
    _, [finding] = fix(project, "--no-isolation", "--write", str(main))
    assert (verdicts([finding]), finding["writes"][0]["file"]) == (["verified"], "main.py")
    assert ("y = y + 1" in main.read_text(), os.path.exists("log")) == (True, False)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP needs an accelerator there")
def test_weights_that_fsdp_has_freed_do_not_fail_a_trial(project):
    source = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    net = torch.nn.Linear(4, 4)
    fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    y = net(torch.randn(3, 4, requires_grad=True)).exp()
    y += 1
    y.sum().backward()
    dist.destroy_process_group()
    """
    project.write("main.py", source)
    assert verdicts(fix(project, "main.py")[1]) == ["verified"]
