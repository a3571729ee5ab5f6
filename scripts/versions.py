"""Runs the tests over versions of Python and PyTorch, each pair in its own environment under .venvs/.

    python scripts/versions.py                              the default pairs
    python scripts/versions.py 3.12:2.13.0 -- tests/capture other pairs, and arguments for pytest

uv builds the environments, so they share their large files. UV_TORCH_BACKEND=cpu makes the downloads smaller.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOO_OLD = "3.12:2.4.1"  # here `run` must refuse, and `explain` and `check` still work
PAIRS = (TOO_OLD, "3.12:2.5.1", "3.11:2.13.0", "3.13:newest")
VERSIONS = "import platform, torch; print(platform.python_version(), torch.__version__)"


def uv(*arguments: str | Path) -> None:
    # pyenv's shims answer only for the selected version.
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    path = os.pathsep.join([*map(str, sorted(pyenv.glob("versions/*/bin"), reverse=True)), os.environ["PATH"]])
    subprocess.run([sys.executable, "-m", "uv", "-q", *arguments], env=os.environ | {"PATH": path}, check=True)


def environment(pair: str, extras: list[str]) -> Path:
    """Builds or updates the pair's environment, and returns its Python."""
    python_version, torch_version = pair.split(":")
    folder = ROOT / ".venvs" / f"py{python_version}-torch{torch_version}"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        uv("venv", "--python", python_version, folder)
    torch = ["--upgrade-package", "torch", "torch"] if torch_version == "newest" else [f"torch=={torch_version}"]
    uv("pip", "install", "--python", python, "--compile-bytecode", *torch, *extras, "--editable", f"{ROOT}[test]")
    return python


def row(pair: str, extras: list[str], pytest_arguments: list[str] | None) -> tuple[str, str, str]:
    """The versions that the pair came to, and the result. Without arguments, only builds."""
    print(f"== {pair}", flush=True)
    try:
        python = environment(pair, extras)
        python_version, torch_version = subprocess.check_output([python, "-c", VERSIONS], text=True).split()
    except subprocess.CalledProcessError:
        python_version, torch_version = pair.split(":")
        return python_version, torch_version, "FAILED to install"
    if pytest_arguments is None:
        return python_version, torch_version, "built"
    if pair == TOO_OLD:
        pytest_arguments = ["tests/launch/test_old_torch.py"]
    done = subprocess.run(
        [python, "-m", "pytest", "-q", "-n", "2", "--dist", "loadgroup", *pytest_arguments], cwd=ROOT, check=False
    )
    return python_version, torch_version, "FAILED" if done.returncode else "refused" if pair == TOO_OLD else "passed"


def main() -> int:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="*", default=PAIRS, metavar="PYTHON:TORCH", help=f"default: {' '.join(PAIRS)}")
    parser.add_argument("--with", dest="extras", action="append", default=[], metavar="PACKAGE")
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_args(sys.argv[1:split])
    if wrong := [pair for pair in args.pairs if pair.count(":") != 1]:
        parser.error(f"{wrong[0]} is not of the form PYTHON:TORCH")
    rows = [row(pair, args.extras, None if args.build_only else sys.argv[split + 1 :]) for pair in args.pairs]
    for cells in [("Python", "PyTorch", "tests"), ("---",) * 3, *rows]:
        print(f"| {' | '.join(cells)} |")
    return any(result.startswith("FAILED") for *_, result in rows)


if __name__ == "__main__":
    sys.exit(main())
