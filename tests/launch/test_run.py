"""`gradsan run` on real PyTorch."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

FAULT = """\
import torch

def step(weight):
    y = weight.exp()
    y += 1
    y.sum().backward()

weight = torch.zeros(2, requires_grad=True)
"""
posix = pytest.mark.skipif(os.name == "nt", reason="needs fork and POSIX signals")


def write(project, rest):
    project.write("main.py", FAULT + textwrap.dedent(rest))


def run_json(project, *arguments):
    done = project.gradsan("run", "--output-format", "json", "--output-file", "out.json", *arguments)
    return done, json.loads((project.folder / "out.json").read_text())


def test_stops_after_the_faulty_backward_and_reports_last(project):
    write(project, "step(weight)\nprint('went on')")
    done = project.gradsan("run", "main.py")
    traceback, report = done.stderr.split("error[overwritten-output]")
    assert (done.returncode, done.stdout) == (1, "")
    assert "InplaceError: one of the variables needed for gradient computation" in traceback
    assert "--> main.py:5:5 in step" in report
    assert "+     y = y + 1" in report
    assert report.endswith("\ngradsan: 1 fault in 1 backward call\n")


def test_a_correct_program_may_probe_and_use_the_api(project):
    source = """
        import importlib.util
        assert importlib.util.find_spec("torch")
        from gradsan import watch  # before torch
        import torch
        weight = torch.zeros(2, requires_grad=True)
        try:
            weight += 1
        except RuntimeError:
            weight.exp().sum().backward()
    """
    done = project.gradsan("run", project.write("main.py", source))
    assert (done.returncode, done.stderr) == (0, "gradsan: no faults in 1 backward call\n")


def test_importing_torch_alone_is_no_check(project):
    done = project.gradsan("run", project.write("main.py", "import torch"))
    assert (done.returncode, done.stderr) == (2, "gradsan: nothing was checked: no backward ran\n")


@posix
def test_forked_and_spawned_children_count_once_each(project):
    rest = """
        import multiprocessing
        if __name__ == "__main__":
            step(weight)
            for method in ("fork", "spawn"):
                process = multiprocessing.get_context(method).Process(target=step, args=[weight])
                process.start()
                process.join()
    """
    write(project, rest)
    done, report = run_json(project, "--keep-going", "main.py")
    assert done.returncode == 66
    assert [(finding["writes"][0]["file"], finding["count"]) for finding in report["findings"]] == [("main.py", 3)]
    assert report["summary"] == "1 fault in 3 backward calls across 3 processes"


@posix
def test_torchrun_ranks_merge(project):
    rest = """
        torch.distributed.init_process_group("gloo")
        step(weight)
        torch.distributed.barrier()  # and no destroy_process_group, as in many programs
    """
    write(project, rest)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done, report = run_json(project, "--keep-going", "--", *torchrun, *rendezvous, "main.py")
    assert done.returncode == 66, done.stderr
    assert [finding["ranks"] for finding in report["findings"]] == [[0, 1]]


@posix
def test_a_killed_job_keeps_its_findings_and_the_source_that_ran(project):
    write(project, "import os\nfor _ in range(3): step(weight)\nos.remove(__file__)\nos.kill(os.getpid(), 9)")
    done = project.gradsan("run", "--keep-going", "main.py")
    assert done.returncode == -signal.SIGKILL
    assert " 5 |     y += 1" in done.stderr
    assert done.stderr.endswith("1 fault in 3 backward calls, until the program was ended by signal 9\n")


def test_a_long_job_shows_each_fault_once_while_it_runs(project):
    write(
        project,
        "import faulthandler\nfaulthandler.dump_traceback_later(120, exit=True)\nstep(weight)\ninput()\nstep(weight)",
    )
    command = [sys.executable, "-m", "gradsan", "run", "--keep-going", "main.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        assert launcher.stderr.readline() == "\n"
        assert launcher.stderr.readline().startswith("error[overwritten-output]")
        launcher.stdin.write("\n")
        launcher.stdin.close()
        rest = launcher.stderr.read()
    assert launcher.returncode == 66
    assert rest.count("--> main.py:5:5") == 1
    assert rest.splitlines()[-2].startswith("main.py:5:5: error[overwritten-output]")
    assert "2 times" in rest.splitlines()[-2]


def test_the_output_file_is_current_while_the_job_runs(project):
    rest = """
        import time
        assert "has not finished" in open("out.json").read()
        step(weight)
        deadline = time.monotonic() + 120
        while "so far" not in (report := open("out.json").read()) and time.monotonic() < deadline:
            time.sleep(0.05)
        print(report)
    """
    write(project, rest)
    project.write("out.json", "an earlier report")
    done, report = run_json(project, "--keep-going", "main.py")
    assert json.loads(done.stdout)["findings"] == report["findings"] != []
    assert done.stderr == "gradsan: 1 fault in 1 backward call (report in out.json)\n"


def test_settings_reach_a_program_that_changes_folder(project):
    project.write("pyproject.toml", "[tool.gradsan]\nignore-paths = ['main.py']")
    source = """
        import os
        os.chdir(os.path.dirname(os.getcwd()))
        import torch
        weight = torch.zeros(1, requires_grad=True)
        y = weight.exp()
        y.data += 1
        y.backward()
        print(weight.grad.item())
    """
    done = project.gradsan("run", "--keep-going", project.write("main.py", source))
    assert (done.returncode, done.stdout) == (0, "2.0\n")  # as wrong as on plain PyTorch


def test_pdb_stops_before_the_write_and_steps_over_it(project):
    write(project, "for _ in range(4): step(weight)\nprint('finished')")
    commands = "p 'before', y.tolist()\nn\np 'after', y.tolist()\nc\n"
    done = project.gradsan("run", "--pdb", "main.py", input=commands)
    assert "main.py(5)step()\n-> y += 1" in done.stdout
    assert "('before', [1.0, 1.0])" in done.stdout
    assert "('after', [2.0, 2.0])" in done.stdout
    assert (done.returncode, done.stdout.count("-> y += 1")) == (66, 1)
    assert done.stdout.endswith("finished\n")


def test_quitting_pdb_ends_the_program(project):
    write(project, "for _ in range(4): step(weight)\nprint('finished')")
    done = project.gradsan("run", "--pdb", "main.py", input="q\n")
    assert done.returncode == 66
    assert "finished" not in done.stdout
    assert "Traceback" not in done.stderr


@posix
def test_a_finding_survives_a_full_disk(project):
    rest = """
        import resource
        weight.exp().sum().backward()
        resource.setrlimit(resource.RLIMIT_FSIZE, (16500, 16500))
        step(weight)
    """
    write(project, rest)
    done, report = run_json(project, "--keep-going", "main.py")
    assert (done.returncode, report["findings"][0]["writes"][0]["line"]) == (66, 5)
    (warning,) = report["warnings"]
    assert warning.endswith("(File too large), so findings may be missing")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_stage_out_of_reach_and_a_job_left_running_are_named(project):
    source = """
        import os, subprocess, sys, torch
        read, write = os.pipe()
        if job := os.fork():
            os.read(read, 1)
            subprocess.run([sys.executable, "stage.py"], env={})
            print(job)
        else:
            torch.ones(1, requires_grad=True).backward()
            os.write(write, b".")
            os.execvp("sh", ["sh", "-c", "exec sleep 600 >&- 2>&-"])
    """
    project.write("stage.py", "import time, torch; time.sleep(1.5)")
    done, report = run_json(project, project.write("main.py", source))
    os.kill(int(done.stdout), signal.SIGKILL)
    stage, job = report["warnings"]
    assert " stage.py` imported torch out of gradsan's reach" in stage
    assert job.startswith(f"process {int(done.stdout)} outlives the command")
    assert report["summary"] == "not everything was checked; no fault was seen in 1 backward call"


@posix
def test_an_error_counts_when_it_ends_a_process_of_a_command_that_succeeds(project):
    source = """
        import multiprocessing, traceback, torch
        def twice():
            y = torch.zeros(1, requires_grad=True).exp()
            y.backward(); y.backward()
        def logged():
            try:
                torch.zeros(1, requires_grad=True).add_(1)
            except RuntimeError:
                traceback.print_exc()
        for work in (twice, logged):
            process = multiprocessing.get_context("fork").Process(target=work)
            process.start(); process.join()
        torch.ones(1, requires_grad=True).mul_(2)
    """
    project.write("main.py", source)
    done, report = run_json(project, "--", "sh", "-c", f"{sys.executable} main.py | cat")
    assert done.returncode == 66
    assert sorted(finding["code"] for finding in report["findings"]) == ["freed-graph", "leaf-write"]
    (warning,) = report["warnings"]
    assert warning.startswith("the program caught PyTorch's error, so this is not counted: main.py:7:")


@pytest.mark.parametrize("event", ["backward.finished", "watch_ending"])
def test_a_failure_of_a_detector_does_not_end_in_no_faults(project, event):
    source = f"""
        import torch
        from gradsan.watching.watcher import session
        session().{event}.append(lambda _: 1 / 0)
        torch.ones(1, requires_grad=True).backward()
    """
    _, report = run_json(project, project.write("main.py", source))
    assert report["summary"] == "not everything was checked; no fault was seen in 1 backward call"


def test_another_import_hook_for_torch_still_runs(project):
    source = """
        import sys
        from importlib.machinery import PathFinder
        class Hook:
            def find_spec(self, name, *_):
                if name == "torch":
                    spec = PathFinder.find_spec(name)
                    execute = spec.loader.exec_module
                    spec.loader.exec_module = lambda module: (execute(module), print("hooked"))
                    return spec
        sys.meta_path.insert(sys.meta_path.index(PathFinder), Hook())
        import torch
        torch.ones(1, requires_grad=True).backward()
    """
    done = project.gradsan("run", project.write("main.py", source))
    assert (done.stdout, done.stderr) == ("hooked\n", "gradsan: no faults in 1 backward call\n")
