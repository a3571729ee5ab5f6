"""What a trial may do to files. Most programs here need no torch, which keeps them quick."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from gradsan.cli import main
from gradsan.edits.patch import Patch
from gradsan.launch.target import Target
from gradsan.model.findings import Edit
from gradsan.repair.isolation import limits
from gradsan.repair.isolation.copying import COPY_LIMIT
from gradsan.repair.isolation.limits import Limits
from gradsan.repair.isolation.plan import Ban
from gradsan.repair.trial import Runner
from gradsan.settings import Settings

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lays changes over the real files")
FILES = ["a.txt", "out/old.txt", "out/1/2/3/4/5/6/deep.txt", "out/1/other.txt", "../home/ckpt.pt", "../data/x.txt"]


def populate(folder):
    for name in FILES:
        file = Path(os.path.normpath(folder / "project" / name))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name + "\n")
    (folder / "project/data").symlink_to("../data")
    (folder / "project/best").symlink_to(folder / "home/ckpt.pt")
    os.link(folder / "home/ckpt.pt", folder / "project/twin")
    with open(folder / "sparse", "wb") as file:
        file.write(b"start")
        file.seek(3 << 30)
        file.write(b"middle")
        file.truncate(5 << 30)
    (folder / "tmp").mkdir()
    return folder / "project"


def state(folder):
    """All that can be known of the files, including when each was last changed in any way."""
    return {
        path: (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_uid)
        for path in (folder, *folder.rglob("*"))
        for status in [path.lstat()]
    }


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """Runs a command in a project, checks that no file has changed, and returns the run and what it printed."""
    files = tmp_path.resolve() / "files"
    monkeypatch.chdir(populate(files))
    monkeypatch.setenv("HOME", str(files / "home"))

    def run(*command, patch=None, **settings):
        before = state(files)
        with tempfile.TemporaryDirectory() as scratch:
            runner = Runner(
                Target(command, command), Settings(), 5, Path(scratch), lambda *_: nullcontext(), Limits(**settings)
            )
            done = runner.run(patch or Patch(), "")
            assert state(files) == before
            return done, (done.folder / "output").read_text()

    return run


def python(source):
    return sys.executable, "-c", textwrap.dedent(source)


def shell(source):
    return "bash", "-c", textwrap.dedent(source)


PROGRAMS = {
    "clears and refills": shell("rm -rf out; ls; mkdir -p out/new; echo 1 >out/new/f; find out | sort; cat out/new/f"),
    "overwrites": shell("echo 1 >a.txt; echo 2 | tee -a out/old.txt; : >data/x.txt; cat a.txt out/*.txt ../data/*"),
    "through links": shell("echo 1 >best; cat ~/ckpt.pt; echo 2 >twin; cat twin; rm data/x.txt; ls ../data; rm data"),
    "absolute paths": shell('cd "$PWD/out"; cp old.txt ~/ckpt.pt; mkdir -p ~/a/b; mv "$PWD/1" ~/a/b; find ~ | sort'),
    "new folder": shell("mkdir -p r/s; cd r/s; /bin/pwd; echo 1 >f; (cd ..; cat s/f ../a.txt; ls); cd ../..; ls r/s"),
    "moved directory": shell("mv out o; cd o/1/2; /bin/pwd; cat ../../old.txt; cd ../../..; mv o out; ls -R out"),
    "modes and times": shell("chmod 600 a.txt best; touch -d 2001-01-01 a.txt ~/ckpt.pt; stat -Lc '%a %Y' a.txt best"),
    "tar": shell("tar cf t.tar out; rm -r out; tar xf t.tar; cp -a out c; sed -i s/old/new/ c/old.txt; cat c/*.txt"),
    "pipes": shell("mkfifo p; cat p & echo through >p; wait; cat <(echo 1) >/dev/null; cat <<<here; ln -s p q; ls -F"),
    "temporary files": shell('d=$(mktemp -d); mkdir $d/x; echo 1 >$d/x/f; mv a.txt $d; mv $d kept; cat kept/{x/f,a*}'),
    "both names of the temporary folder": shell("""
        echo 1 >$REAL_TMP/a; mkdir $TMPDIR/d; cat $TMPDIR/a; mv $REAL_TMP/a $REAL_TMP/d; mv $REAL_TMP/d $TMPDIR/e
        cat $REAL_TMP/e/a; ls $REAL_TMP; rm -r $REAL_TMP/e; ls $TMPDIR
    """),
    "new scripts": shell("""
        printf '#!/usr/bin/env bash\\n[[ $1 ]] && echo $0 $1\\n' >a.txt; chmod +x a.txt; ./a.txt one
        mkdir n; printf '#!/bin/sh\\ncd $(dirname $0); ls\\n' >n/job; chmod +x n/job; n/job; sh -c n/job
    """),
    "holes": python("""
        with open("../sparse", "r+b") as file:
            for position in (0, 3 << 30, (5 << 30) - 4):
                file.seek(position); print(file.read(8))
            file.write(b"more"); print(file.tell())
    """),
    "errors": python("""
        import os
        for call in '''mkdir("out") rmdir("out") remove("out") rmdir("a.txt") remove("absent") mkdir("absent/x")
            rename("out","out/1/x") rename("a.txt","out") rename("out","a.txt") rename("out/1/2","../data")
            open("a.txt",os.O_CREAT|os.O_EXCL) open("out",os.O_WRONLY) open("a.txt/x",os.O_CREAT) stat("a.txt/")
            symlink("loop","loop") stat("loop") link("out","l") truncate("absent",0) chdir("a.txt") mkdir("x"*300)
            remove("a.txt") stat("a.txt") chdir("a.txt") open("",os.O_CREAT) chmod("a.txt",0) mkdir("n/") rmdir("n/")
            '''.split():
            try:
                eval("os." + call)
            except OSError as error:
                print(call, error.strerror)
    """),
    "python": python("""
        import glob, importlib, os, pathlib, shutil, subprocess, sys, tempfile
        shutil.copytree("out", "copy"); shutil.rmtree("out"); os.makedirs("runs/0")
        with tempfile.NamedTemporaryFile("w", dir="runs", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "a.txt"); os.link("a.txt", "b.txt"); os.remove("a.txt"); os.truncate("data/x.txt", 2)
        pathlib.Path("made.py").write_text("print(__file__)"); import made
        os.chdir(os.path.abspath("runs/0")); open("log", "a").close(); tempfile.TemporaryFile(dir=".").close()
        print(os.getcwd(), open("../../b.txt").read(), open("../../data/x.txt").read(), flush=True)
        subprocess.run("ls", cwd="..")
        print(sorted(map(str, pathlib.Path("../..").rglob("*.txt"))), shutil.disk_usage(".").free > 0)
    """),
    "random calls": python("""
        import os, random, tempfile
        from os import chdir, listdir, mkdir, readlink, remove, rename, rmdir, symlink
        from pathlib import Path
        from shutil import rmtree
        choose, home = random.Random(int(os.environ.get("GRADSAN_SEED", 0))).choice, os.getcwd()
        with tempfile.TemporaryDirectory() as temporary:
            roots = [home + "/out/1", home + "/out/1/2/3", temporary + "/t"]
            mkdir(roots[2])
            def path(depth):
                return "/".join([choose(roots), *(choose(["2", "4", "5", "other.txt"]) for _ in range(depth))])
            for number in range(2000):
                a, b = path(choose([1, 1, 2])), path(choose([1, 1, 2]))
                call = choose('''mkdir(a) mkdir(a) os.makedirs(a) rmdir(a) remove(a) rename(a,b) rename(a,b)
                    symlink(a,b) symlink("4",b) readlink(a) sorted(listdir(a)) Path(a).read_text() os.path.realpath(a)
                    Path(a).write_text(str(number)) open(a,"a").write("+") os.lstat(a).st_mode rmtree(a)
                    chdir(a),os.getcwd(),sorted(listdir()),os.path.exists("../4"),chdir(home)'''.split())
                try:
                    print(number, call, str(eval(call)).replace(temporary, "T"))
                except OSError as error:
                    print(number, call, error.strerror)
    """),
    "long listings": python("""
        import os
        for number in range(600):
            open(f"out/{number:040}", "w").close()
        next(os.scandir("out"))
        print(sum(len(os.listdir("out/1")) for _ in os.scandir("out")), len(os.listdir("out")), flush=True)
        os.system("rm -r out; ls")
    """),
    "sqlite": python("""
        import sqlite3
        one, other = sqlite3.connect("../home/runs.db"), sqlite3.connect("../home/runs.db")
        one.executescript("pragma journal_mode=wal; create table t(x); insert into t values (7)")
        print(other.execute("select * from t").fetchall())
    """),
    "processes": python("""
        import multiprocessing
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=8)
        with multiprocessing.Manager() as manager, multiprocessing.Pool(1) as pool:
            print(pool.map(abs, [-1]), manager.list([1]), SharedMemory(memory.name).size)
        memory.unlink()
    """),
}  # fmt: skip


@linux
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_what_it_would_and_changes_nothing(trial, name, monkeypatch):
    if name == "both names of the temporary folder":
        monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())  # the scratch folder stays where it was
        for variable in ("TMPDIR", "REAL_TMP"):
            monkeypatch.setenv(variable, os.path.realpath("../tmp"))
    done, printed = trial(*PROGRAMS[name])
    really = subprocess.run(PROGRAMS[name], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    assert (printed.splitlines(), done.error) == (really.stdout.splitlines(), "")
    assert printed


@linux
def test_what_landlock_does_not_guard_is_not_changed_either(trial):
    source = """
        import contextlib, os
        for name in ("a.txt", "best", "twin", "out", "large"):
            descriptor = os.open(name, os.O_RDONLY)
            for target in (descriptor, f"/proc/self/fd/{descriptor}", f"/dev/fd/{descriptor}", name):
                os.chmod(target, 0o700); os.utime(target, (1, 1)); os.chown(target, os.getuid(), os.getgid())
                with contextlib.suppress(OSError):
                    os.setxattr(target, "user.note", b"1")
        with contextlib.suppress(OSError):
            open(f"/proc/self/fd/{descriptor}", "w")
        with contextlib.suppress(OSError):
            os.truncate(f"/proc/self/fd/{descriptor}", 0)
    """
    Path("large").write_bytes(bytes(2 << 20))
    assert trial(*python(source))[0].error == ""


@linux
def test_a_huge_checkpoint_is_moved_and_replaced_but_never_copied(trial):
    with open("last.pt", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, COPY_LIMIT + 1)
    done, printed = trial(
        *shell("mv last.pt old.pt; wc -c old.pt; echo 1 >>old.pt; echo 1 >old.pt; wc -c old.pt; false")
    )
    assert printed.startswith(f"{COPY_LIMIT + 1} old.pt\n")
    assert printed.endswith("\n2 old.pt\n")
    assert f"cannot change a part of {os.getcwd()}/old.pt" in done.error
    os.remove("last.pt")  # pytest keeps its folders


@linux
def test_what_a_trial_cannot_do_is_named(trial):
    socket = "import socket; socket.socket(socket.AF_UNIX).bind('s')"
    done, _ = trial(*shell(f'cp /bin/true mine; ./mine; {sys.executable} -c "{socket}"'))
    program, socket = done.outcome.warnings
    assert (f"{os.getcwd()}/mine;" in program, f"{os.getcwd()}/s;" in socket) == (True, True)


@linux
def test_shared_memory_is_not_left_behind(trial):
    name = f"/dev/shm/left-by-a-trial-{os.getpid()}"
    _, printed = trial(*shell(f"echo 1 >{name}; exec 3<{name}; readlink /proc/self/fd/3"))
    assert printed.startswith("/dev/shm/")
    assert not os.path.exists(name)
    assert not os.path.exists(os.path.dirname(printed))


@linux
def test_data_in_the_temporary_folder_is_still_there(trial, monkeypatch):
    monkeypatch.setenv("TMPDIR", os.path.realpath("data"))
    assert trial(*shell('cat "$TMPDIR/x.txt"; rm "$TMPDIR/x.txt"; ls "$TMPDIR"'))[1] == "../data/x.txt\n"


@pytest.mark.parametrize("ban", [Limits().ban, Ban.NONE])
def test_patched_files_are_what_runs_wherever_they_are_imported_from(trial, ban):
    package = Path("../data/package.py").resolve()
    package.write_text("print('old')\n")
    Path("main.py").write_text("print('old')\nimport package; open('a.txt', 'w')\n")
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
    edits = [Edit(str(file), 1, ("print('old')",), ("print('new')",)) for file in (package, Path("main.py").resolve())]
    command = shell(f"PYTHONPATH=$PYTHONPATH:{package.parent} {sys.executable} main.py; rm -r out; cat ../data/x.txt")
    assert trial(*command, patch=Patch().edited(edits), ban=ban)[1] == "new\nnew\n../data/x.txt\n"


@linux
def test_a_job_in_the_background_is_waited_for_and_a_daemon_is_ended(trial):
    _, printed = trial(*shell("(sleep 0.2; echo done) & setsid sleep 600 & echo $!"), search_time=1.5)
    daemon, done = printed.split()
    assert (done, psutil.pid_exists(int(daemon))) == ("done", False)


def test_a_program_that_never_trains_is_stopped(trial):
    done, _ = trial(*python("import time; time.sleep(600)"), search_time=0.02)
    assert done.obstacle == "the program ran no backward in 0.2 s; raise --search-time"


@linux
def test_killing_fix_ends_the_trial_and_leaves_nothing(project):
    project.write("train.sh", "setsid sleep 600 &\necho 1 >model.pt\nsleep 600")
    os.mkdir("tmp")
    command = [sys.executable, "-m", "gradsan", "fix", "--", "sh", "train.sh"]
    env = os.environ | {"TMPDIR": str(project.folder / "tmp")}
    with psutil.Popen(command, env=env, start_new_session=True, stderr=subprocess.DEVNULL) as fix:
        sleeping, deadline = [], time.monotonic() + 60
        while len(sleeping) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
            sleeping = [each for each in fix.children(recursive=True) if each.as_dict(["name"])["name"] == "sleep"]
        os.killpg(fix.pid, 9)
    assert (len(sleeping), psutil.wait_procs(sleeping, timeout=60)[1]) == (2, [])
    while os.listdir("tmp") and time.monotonic() < deadline:
        time.sleep(0.1)
    assert (sorted(os.listdir()), os.listdir("tmp")) == (["tmp", "train.sh"], [])


@pytest.mark.skipif(not shutil.which("sh"), reason="there is no ban on Windows")
def test_this_system_isolates():
    assert limits.why_no_isolation() == ""


def test_without_a_ban_nothing_is_run(project, monkeypatch):
    monkeypatch.setattr("gradsan.cli.fix.why_no_isolation", lambda: "Landlock is not available")
    project.write("main.py", f"open({str(project.folder / 'ran')!r}, 'w')")
    refused = CliRunner().invoke(main, ["fix", "main.py"])
    assert (refused.exit_code, os.path.exists("ran")) == (2, False)
    assert "Landlock is not available; nothing was run. --no-isolation" in refused.output
    allowed = CliRunner().invoke(main, ["fix", "--no-isolation", "main.py"])
    assert ("the runs are not isolated" in allowed.output, os.path.exists("ran")) == (True, True)
