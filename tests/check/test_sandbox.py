"""Programs that write in every way leave the user's files as they were."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pgkit.check import sandbox
from pgkit.check.sandbox import SandboxError, sandboxed
from pgkit.runner.local import launch

ENTER = "from pgkit.check.sandbox import enter; enter()\n"
MOCK_TRACKER = "open(__file__ + '.reached', 'w').close()"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A real run's output, under an awkward name."""
    home = tmp_path / "my run, v:2"
    for step in ("iter_1", "iter_2"):
        (home / "ckpt" / step).mkdir(parents=True)
        (home / "ckpt" / step / "model.pt").write_text(step)
    (home / "train.log").write_text("old\n")
    (home / "latest").symlink_to(home / "ckpt" / "iter_2")
    (home / "Makefile").write_text("helpers.so:\n\techo built > $@\n")
    for tracker in ("wandb", "mlflow"):
        (home / f"{tracker}.py").write_text(MOCK_TRACKER)
    monkeypatch.setenv("PYTHONPATH", str(Path(sandbox.__file__).parents[2]))
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # of the `make` that runs the tests
    monkeypatch.chdir(home)
    before = state_of(home)
    yield home
    assert state_of(home) == before


def state_of(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in folder.rglob("*")
    }


@pytest.fixture
def server():
    """It stands for a tracker's, and nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture
def no_overlay(monkeypatch):
    monkeypatch.setattr(sandbox, "_overlay_held", lambda *args: contextlib.nullcontext())


@contextlib.contextmanager
def overlaid(folder, **options):
    with sandboxed(folder, **options) as box:
        if not box.has_overlay:
            pytest.skip("this machine allows no namespaces")
        yield box


def run(box, program, *words):
    command = [sys.executable, "-c", ENTER + program, *map(str, words)]
    return subprocess.run(command, env=os.environ | box.environment, capture_output=True, text=True)


WRITING = """
import os, pathlib, shutil, socket, sqlite3, subprocess, sys
assert open("train.log").read() == "old\\n" and sorted(os.listdir("ckpt")) == ["iter_1", "iter_2"]
with open("train.log", "a") as log:
    log.write("new\\n")
pathlib.Path("latest/model.pt").write_text("overwritten")
shutil.rmtree("ckpt/iter_1")
os.rename("ckpt", "ckpt.old")
os.chmod("Makefile", 0o600)
sqlite3.connect("runs.db").execute("create table runs (loss)")
subprocess.run("make -s && rm latest", shell=True, check=True)
if not os.fork():
    pathlib.Path("forked").touch()
    os._exit(0)
os.wait()
assert socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1])))
assert open("train.log").read() == "old\\nnew\\n" and os.listdir("ckpt.old") == ["iter_2"]
assert open("ckpt.old/iter_2/model.pt").read() == "overwritten"
assert os.path.exists("helpers.so") and os.path.exists("forked")
with open(sys.argv[2] + "/record", "a") as record:
    record.write("x")
"""


def write_twice(folder, port):
    (records := folder / "records").mkdir()
    for _ in range(2):
        with overlaid(folder / "box", writable=[records]) as box:
            assert run(box, WRITING, port, records).stderr == ""
    assert (records / "record").read_text() == "xx"
    assert not list((folder / "box").iterdir())


def test_a_program_reads_back_its_changes_and_the_next_run_sees_none(home, tmp_path, server):
    write_twice(tmp_path, server)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="the last test did this")
def test_the_same_without_roots_privilege(home, tmp_path, server, monkeypatch):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec setpriv --bounding-set -sys_admin {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    write_twice(tmp_path, server)


LOGGING = """
import argparse, importlib.util, os, wandb, mlflow.pytorch
from wandb.sdk.wandb_run import Run
run: Run | None = wandb.init(mode="online", config=argparse.Namespace(lr=0.5))
wandb.config.update({"steps": 2}, allow_val_change=True)
wandb.log({"loss": 1.0})
run.summary["best"] = os.path.join(run.dir, "best.pt")
mlflow.config.enable_async_logging(isinstance(run, wandb.Table))
with mlflow.start_run() as active:
    mlflow.pytorch.log_model(None, f"{active.info.run_id}")
doubled = mlflow.trace(lambda value: 2 * value)
print(doubled(wandb.config.lr), run.config["steps"], importlib.util.find_spec("swanlab"))
assert not os.path.exists("wandb.py.reached")
"""


def test_trackers_are_never_imported_and_the_program_runs(home, tmp_path):
    with sandboxed(tmp_path / "box") as box:
        done = run(box, LOGGING)
    assert (done.stdout, done.stderr) == ("1.0 2 None\n", "")


REFUSED = """
import multiprocessing, os, shutil, socket, sqlite3, subprocess, sys, tempfile
for change in (
    lambda: open("train.log", "a"),
    lambda: os.truncate("train.log", 0),
    lambda: os.chmod("train.log", 0o600),
    lambda: os.utime("train.log"),
    lambda: os.remove("latest/model.pt"),
    lambda: os.rename("ckpt", tempfile.gettempdir() + "/ckpt"),
    lambda: shutil.rmtree("ckpt"),
    lambda: sqlite3.connect("runs.db"),
    lambda: subprocess.run("echo > train.log || rm -r ckpt || make -s", shell=True, check=True),
    lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1]))),
):
    try:
        change()
    except (OSError, sqlite3.Error, subprocess.CalledProcessError):
        continue
    sys.exit(f"line {change.__code__.co_firstlineno} went through")
os.makedirs("ckpt/iter_1", exist_ok=True)
with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w"):
    shutil.copytree("ckpt", folder + "/ckpt")
    multiprocessing.Value("i")
print("all refused")
open("new.log", "w")
"""


def test_without_an_overlay_every_change_is_refused(home, tmp_path, server, no_overlay):
    with sandboxed(tmp_path / "box") as box:
        done = run(box, REFUSED, server)
    assert done.stdout == "all refused\n", done.stderr
    assert "$TMPDIR" in box.refused(done.stderr.splitlines()[-1])
    assert box.refused("ValueError: tp=3") is None


def test_where_writes_cannot_be_refused_nothing_runs(tmp_path, no_overlay, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from pgkit.check import read_only; read_only.forbid_writes = lambda writable: None"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(sandbox.__file__).parents[2]}")
    with pytest.raises(SandboxError, match="did not take effect"), sandboxed(tmp_path / "box"):
        pass


RANKS = """
import os, numpy, torch, torch.distributed as dist
from safetensors.torch import load_file, save_file
from pgkit.runner.watch import watched
with watched():
    dist.init_process_group("gloo")
    os.chdir(os.environ.get("OUTPUT") or os.environ["TMPDIR"])
    os.makedirs("latest", exist_ok=True)
    if dist.get_rank():
        torch.save(torch.ones(1), "latest/model.pt")
        save_file({"weight": torch.ones(1)}, "model.safetensors")
        numpy.memmap("train.log", "uint8", "w+", shape=1)[0] = 1
    dist.barrier()
    ones = torch.load("latest/model.pt"), load_file("model.safetensors")["weight"]
    (shared,) = torch.utils.data.DataLoader([torch.ones(1)], num_workers=1, timeout=120)
    dist.barrier()
    if dist.get_rank():
        raise ValueError(f"read {sum(ones).item() + numpy.fromfile('train.log', 'uint8')[0]}")
    dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_overlay", [True, False])
def test_ranks_meet_and_see_what_each_others_native_code_wrote(
    home, tmp_path, has_overlay, request
):
    (tmp_path / "entry.py").write_text(ENTER + RANKS)
    own = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}", "OUTPUT": "." * has_overlay}
    if not has_overlay:
        request.getfixturevalue("no_overlay")
    with (overlaid if has_overlay else sandboxed)(tmp_path / "box") as box:
        outcome = launch(2, "entry", [], environment=box.environment | own, log=tmp_path / "log")
    assert outcome.failure.error == "ValueError: read 3.0", (tmp_path / "log").read_text()
