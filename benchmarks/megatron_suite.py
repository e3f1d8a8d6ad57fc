"""Count how many of Megatron-LM's own unit tests pass under `pytest --replace-mpu` on CPUs.

    PYTHONPATH=Megatron-LM python -m benchmarks.megatron_suite Megatron-LM results.jsonl

The tests need `pytest-mock`, `mock`, `six` and `triton`.

It goes on from what the results file holds. A test that fails on some ranks leaves the others
waiting, so those are ended, and new ranks take up the rest of that file. A failure also leaves
state behind for later tests, so `--again` runs each failed test once more, on fresh ranks. Limits
are in CPU seconds of all ranks together, so that a busy machine gives the same count.
"""

import argparse
import contextlib
import faulthandler
import json
import multiprocessing.forkserver
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from pgkit.testing import RankError, run_ranks

RANKS = 8
AREAS = (
    *("test_parallel_state.py", "tensor_parallel", "pipeline_parallel", "distributed"),
    *("test_optimizer*.py", "optimizer", "transformer", "models"),
)
LEFT_OUT = "test_optimizer_cpu_offloading.py"  # 72 slow tests that use no groups
IDLE_SECONDS = 4  # of the clock, in which no rank computes: they wait for each other
NOT_RUN = "not run"
WORST_LAST = (NOT_RUN, "passed", "skipped", "unfinished", "not collected", "failed")
IMPORTS = re.compile(r"^\s*(?:from|import) ((?:megatron|torch)[\w.]*)", re.MULTILINE)
PLUGINS = ("pytest_mock", "pgkit.testing.plugin")
Note = dict[str, str]


class Recorder:
    """A plugin that notes each test's outcome, and has the fixtures of Megatron's conftest.py.

    That file cannot be used, since it downloads data.
    """

    def __init__(self, folder: Path, done: set[str], limits: argparse.Namespace) -> None:
        self.folder, self.done, self.limits = folder, done, limits
        self.rank, self.failed, self.test_began = os.environ["RANK"], False, None
        self.notes = (folder / f"{self.rank}.jsonl").open("a", buffering=1)
        self.store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self.ranks = [psutil.Process(int(pid)) for pid in self.gather("pid", os.getpid())]
        if self.rank == "0":
            threading.Thread(target=self.watch, daemon=True).start()

    def gather(self, key: str, own: object) -> list[bytes]:
        self.store.set(f"suite/{key}/{self.rank}", str(own))
        return self.store.multi_get([f"suite/{key}/{rank}" for rank in range(RANKS)])

    def note(self, test: str, outcome: str, why: str = "") -> None:
        self.notes.write(json.dumps({"test": test, "outcome": outcome, "why": why}) + "\n")

    def cpu_seconds(self) -> float:
        return sum(sum(rank.cpu_times()[:2]) for rank in self.ranks)

    def any_is_running(self) -> bool:
        """A rank may wait for a process of its own, as Megatron's saves do."""
        with contextlib.suppress(psutil.NoSuchProcess):
            family = (each for rank in self.ranks for each in (rank, *rank.children()))
            return any(each.status() == psutil.STATUS_RUNNING for each in family)
        return True

    def watch(self, sleep=time.sleep) -> None:  # a test may mock it
        before, idle_for = 0.0, 0
        while not sleep(1):
            now = self.cpu_seconds()
            (self.folder / "seconds").write_text(str(now))
            is_busy = now - before > 0.05 or self.any_is_running()
            before, idle_for = now, 0 if is_busy else idle_for + 1
            if self.test_began is None:
                continue
            is_idle = idle_for >= IDLE_SECONDS
            if is_idle or now - self.test_began > self.limits.seconds_per_test:
                with (self.folder / "stack").open("w") as stack:
                    print("Idle." if is_idle else "Too slow.", file=stack, flush=True)
                    faulthandler.dump_traceback(stack)
                os._exit(1)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.note(report.nodeid, "not collected", why_of(report))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self.note(item.nodeid, NOT_RUN)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.failed, self.test_began = False, self.cpu_seconds() if self.rank == "0" else None
        self.note(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.failed |= report.failed
        if report.when == "call" or not report.passed:
            self.note(report.nodeid, report.outcome, why_of(report))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """Ranks that failed alike go on together. Otherwise their collectives are out of step."""
        out_of_time = self.rank == "0" and self.cpu_seconds() > self.limits.seconds_left
        verdicts = set(self.gather(nodeid, "stop" if out_of_time else self.failed))
        if len(verdicts) > 1 or (self.failed and self.limits.again):
            pytest.exit("New ranks take up the rest.")

    @pytest.fixture(autouse=True)
    def own_environment(self):
        before = dict(os.environ)
        yield
        os.environ.clear()
        os.environ.update(before)

    @pytest.fixture(scope="session")
    def tmp_path_dist_ckpt(self) -> Path:
        (shared := self.folder / "checkpoints").mkdir(exist_ok=True)
        return shared


def why_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    return report.longreprtext[-2500:]


def on_rank(file: str, folder: Path, done: set[str], limits: argparse.Namespace) -> None:
    os.chdir(limits.checkout)
    sys.path.insert(0, str(limits.checkout))  # its `tests` package, and not pgkit's
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    flags = ["--replace-mpu", "--noconftest", "--tb=native", "--no-summary"]
    flags += [f"-p{plugin}" for plugin in (*PLUGINS, "no:cacheprovider")]
    flags += ["-o", "addopts=", "-m", "not flaky and not flaky_in_dev"]  # as in Megatron's CI
    recorder = Recorder(folder, done, limits)
    pytest.main([*flags, file], plugins=[recorder])
    if recorder.rank == "0":
        recorder.test_began = None
        (folder / "seconds").write_text(str(recorder.cpu_seconds()))


def run_file(file: str, done: set[str], limits: argparse.Namespace) -> tuple[list[Note], float]:
    """Each test's worst outcome on any rank, and the CPU seconds that the ranks took."""
    by_test: dict[str, dict[Path, Note]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.suppress(RankError):
            run_ranks(on_rank, RANKS, file, folder, done, limits, backend=None, timeout=3600)
        for rank in folder.glob("*.jsonl"):
            for note in map(json.loads, rank.read_text().splitlines()):
                notes = by_test.setdefault(note["test"], {})
                if notes.get(rank, {}).get("outcome") != "failed":
                    notes[rank] = note
        stack, seconds = (
            path.read_text() if path.exists() else ""
            for path in (folder / "stack", folder / "seconds")
        )
    return [worst_of(list(notes.values()), stack) for notes in by_test.values()], float(
        seconds or 0
    )


def worst_of(notes: list[Note], stack: str) -> Note:
    worst = max(notes, key=lambda note: WORST_LAST.index(note["outcome"]))
    passes = sum(note["outcome"] == "passed" for note in notes)
    if worst["outcome"] == "unfinished" or (worst["outcome"] == "passed" and passes < RANKS):
        return worst | {"outcome": "unfinished", "why": stack[:4000]}
    return worst


def start_forkserver(sources: list[Path]) -> None:
    """`run_ranks` takes the server that is running, and this one has what the tests import."""
    modules = {name for path in sources for name in IMPORTS.findall(path.read_text())}
    os.environ.update(
        MEGATRON_SUITE_IMPORTS=" ".join([*sorted(modules), *PLUGINS, "pgkit.testing.rank"]),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        HF_HUB_OFFLINE="1",
        CUDA_DEVICE_MAX_CONNECTIONS="1",  # as in Megatron's CI
    )
    multiprocessing.set_forkserver_preload(["benchmarks._megatron_preload"])
    multiprocessing.forkserver.ensure_running()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("results", type=Path)
    parser.add_argument("areas", nargs="*", default=AREAS)
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--seconds-per-test", type=float, default=60)
    parser.add_argument("--seconds-per-file", type=float, default=600)
    arguments = parser.parse_intermixed_args()
    root, results = arguments.checkout / "tests" / "unit_tests", arguments.results
    results.touch()
    notes = {note["test"]: note for note in map(json.loads, results.read_text().splitlines())}
    found = (path for area in arguments.areas for path in sorted(root.glob(area)))
    paths = [file for each in found for file in sorted(each.rglob("test_*.py")) or [each]]
    start_forkserver(paths)
    settled = ("passed", "skipped") if arguments.again else WORST_LAST[1:]
    done = {test for test, note in notes.items() if note["outcome"] in settled}
    for path in paths:
        file = str(path.relative_to(arguments.checkout))
        own = {test for test in notes if test.partition("::")[0] == file}
        if path.name == LEFT_OUT or (own and own <= done):
            continue
        arguments.seconds_left = arguments.seconds_per_file
        while arguments.seconds_left > 0:
            new, seconds = run_file(file, done, arguments)
            arguments.seconds_left -= seconds
            ran = {note["test"] for note in new if note["outcome"] != NOT_RUN}
            if new:
                notes.pop(file, None)  # it says that the file was not collected
            notes |= {n["test"]: n for n in new if n["test"] in ran or n["test"] not in notes}
            done |= ran
            results.write_text("".join(json.dumps(note) + "\n" for note in notes.values()))
            print(file, dict(Counter(n["outcome"] for n in new)), f"{seconds:.0f} s", flush=True)
            if len(ran) in (0, len(new)):
                break
    print(dict(Counter(note["outcome"] for note in notes.values())))


if __name__ == "__main__":
    main()
