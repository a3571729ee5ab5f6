"""Times each of gradsan's interfaces as a whole command, on small and large inputs, beside a plain baseline.

    python benchmarks/interfaces.py [-k TEXT] [--repeats N] [--cpu]

The two commands of a row take turns, and the table gives the fastest run of each. The baseline of a faulty program is
its corrected form on plain PyTorch. Needs the test dependencies, and POSIX.
"""

import argparse
import compileall
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

PROGRAM = """\
import contextlib, sys, torch

shape, size, faulty = sys.argv[1], int(sys.argv[2]), "faulty" in sys.argv
weight = torch.zeros(4, requires_grad=True)

def layer(x):
    y = x.tanh()
    if faulty:
        y += 1
        return y
    return y + 1

def steps():
    for _ in range(size):
        layer(weight).sum().backward()

def layers():
    x = weight
    for _ in range(size):
        x = layer(x)
    x.sum().backward()

def nodes():
    x = layer(weight)
    for _ in range(size):
        x = x.tanh()
    x.sum().backward()

with __import__("gradsan").watch(keep_going=True) if "watch" in sys.argv else contextlib.nullcontext():
    globals()[shape]()
"""
TESTS = """\
import os, pytest, torch

@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_step(number):
    torch.zeros(4, requires_grad=True).exp().sum().backward()
"""
NOTEBOOK = """\
import sys
from jupyter_client.manager import run_kernel

with run_kernel() as kernel:
    step = "torch.zeros(4, requires_grad=True).exp().sum().backward()"
    for cell in ["%load_ext gradsan" * ("load" in sys.argv), "import torch", *[step] * int(sys.argv[1])]:
        assert kernel.execute_interactive(cell)["content"]["status"] == "ok"
"""
PROGRESS = "epoch 3 step 1200/9000 loss 0.4312 lr 3.0e-04 grad_norm 1.27 tokens/s 48211\n"


@dataclass(frozen=True)
class Row:
    interface: str
    input: str
    arguments: str  # for Python
    status: int
    baseline: str = ""
    tests: int = 0


def rows() -> Iterator[Row]:
    for label, arguments in {
        "start-up: one correct step": "steps 1",
        "one fault": "steps 1 faulty",
        "1,000,000 nodes, correct": "nodes 1000000",
        "1,000,000 nodes, one fault": "nodes 1000000 faulty",
        "one fault in 100,000 steps": "steps 100000 faulty",
        "one fault 100,000 times in one graph": "layers 100000 faulty",
    }.items():
        plain = "program.py " + arguments.removesuffix(" faulty")
        yield Row("run", label, f"-m gradsan run --keep-going program.py {arguments}", 66 * ("fault" in label), plain)
        yield Row("watch", label, f"program.py {arguments} watch", 0, plain)
    yield Row("run", "300 different faults", "-m gradsan run --keep-going faults_300.py", 66, "correct_300.py")
    pytest = "-m pytest -q test_steps.py"
    yield Row("pytest", "1 test, plugin off", pytest, 0, f"{pytest} -p no:gradsan", tests=1)
    for tests in (1, 2000):
        yield Row("pytest", f"{tests:,} tests".replace("1 tests", "1 test"), f"{pytest} --gradsan", 0, pytest, tests)
    for cells in (3, 500):
        yield Row("notebook", f"{cells} cells", f"notebook.py {cells} load", 0, f"notebook.py {cells}")
    yield Row("fix", "one fault", "-m gradsan fix faults_1.py", 1, "correct_1.py")
    yield Row("fix", "30 different faults", "-m gradsan fix faults_30.py", 1, "correct_30.py")
    yield Row("fix", "one fault in 100,000 steps", "-m gradsan fix program.py steps 100000 faulty", 1)
    yield Row("explain", "one traceback", "-m gradsan explain --source . one.log", 1)
    yield Row("explain", "100,000 repeats of it", "-m gradsan explain --source . repeats.log", 1)
    yield Row("explain", "a 300 MB log that ends in it", "-m gradsan explain --source . long.log", 1)
    yield Row("check", "one fault", "-m gradsan check faults_1.py", 1)
    yield Row("check", "300 different faults", "-m gradsan check faults_300.py", 1)
    for package in ("accelerate", "lightning"):
        folder = Path(find_spec(package).origin).parent
        lines = sum(file.read_bytes().count(b"\n") for file in folder.rglob("*.py"))
        yield Row("check", f"{package}, {lines:,} lines", f"-m gradsan check {shlex.quote(str(folder))}", 0)


def write_inputs(folder: Path, *, logs: bool) -> None:
    for name, text in {"program.py": PROGRAM, "test_steps.py": TESTS, "notebook.py": NOTEBOOK}.items():
        (folder / name).write_text(text)
    for count in (1, 30, 300):
        for name, write in {"faults": "y += 1", "correct": "y = y + 1"}.items():
            layers = f"y = torch.tanh(y)\n{write}\n" * count
            source = (
                f"import torch\nweight = torch.zeros(4, requires_grad=True)\ny = weight\n{layers}y.sum().backward()\n"
            )
            (folder / f"{name}_{count}.py").write_text(source)
    if logs:
        log = subprocess.run([sys.executable, "faults_1.py"], cwd=folder, capture_output=True, text=True).stderr
        (folder / "one.log").write_text(log)
        # Line by line, since a child's peak memory starts from its parent's.
        with (folder / "repeats.log").open("w") as file:
            file.writelines(log for _ in range(100_000))
        with (folder / "long.log").open("w") as file:
            file.writelines(PROGRESS * 1000 for _ in range(300_000 // len(PROGRESS)))
            file.write(log)


def measure(arguments: str, status: int, row: Row, folder: Path, *, cpu: bool) -> tuple[float, float]:
    """Seconds, and the largest process's peak in MB."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "TESTS": str(row.tests)}
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        command = [sys.executable, *shlex.split(arguments)]
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        _, wait_status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode != status:
            output.seek(0)
            sys.exit(f"{output.read()[-3000:].decode(errors='replace')}\n`{arguments}` gave {process.returncode}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return usage.ru_utime + usage.ru_stime if cpu else wall, megabytes


def main() -> None:
    compileall.compile_dir(Path(find_spec("gradsan").origin).parent, quiet=1)  # as an installed package is
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="TEXT", help="only rows whose `interface: input` holds TEXT")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    args = parser.parse_args()
    chosen = [row for row in rows() if args.k in f"{row.interface}: {row.input}"]
    print("| interface | input | gradsan, s | plain, s | added, s | gradsan, MB | plain, MB |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, logs=any(row.interface == "explain" for row in chosen))
        for row in chosen:
            commands = [(row.arguments, row.status), *([(row.baseline, 0)] if row.baseline else [])]
            turns = [[measure(*each, row, folder, cpu=args.cpu) for each in commands] for _ in range(args.repeats)]
            (seconds, peak), *plain = map(min, zip(*turns, strict=True))
            cells = [row.interface, row.input, f"{seconds:.2f}", "", "", f"{peak:.0f}", ""]
            for plain_seconds, plain_peak in plain:
                cells[3:5], cells[6] = [f"{plain_seconds:.2f}", f"{seconds - plain_seconds:.2f}"], f"{plain_peak:.0f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
