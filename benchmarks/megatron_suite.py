"""Count how many of Megatron-LM's own unit tests pass under `pytest --replace-mpu` on CPUs.

    PYTHONPATH=Megatron-LM python -m benchmarks.megatron_suite Megatron-LM results.jsonl

It goes on from what the results file holds. A test that fails on some ranks leaves the others
waiting, so those are ended, and new ranks take up the rest of that file. A failure also leaves
state behind for later tests, so `--again` runs each failed test once more, on fresh ranks.
"""

import argparse
import contextlib
import faulthandler
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from pgkit.testing import RankError, run_ranks

RANKS = 8
AREAS = (
    *("test_parallel_state.py", "tensor_parallel", "pipeline_parallel", "distributed"),
    *("test_optimizer*.py", "optimizer", "transformer", "models"),
)
SECONDS_PER_TEST, SECONDS_AFTER_A_FAILURE = 75, 6
# What the error or the skip says when a test needs something that only exists for CUDA.
CUDA_ONLY = re.compile(
    r"transformer.?engine|\bTE\b|'TE[A-Z]\w+'|\bte_|apex|flash.?attn|triton|grouped.?gemm|deep.?ep"
    r"|mamba.?ssm|causal.?conv1d|\bfla\b|hadamard|modelopt|kitchen|nvshmem|need a GPU"
    r"|FP8GlobalStateManager|get_te_version|cudagraphs|not_none\(TE|Mock object has no",
    re.IGNORECASE,
)


class Recorder:
    """A plugin that notes each test's outcome, and has the fixtures of Megatron's conftest.py.

    That file cannot be used, since it downloads data.
    """

    def __init__(self, folder: Path, done: set[str]) -> None:
        self.folder, self.done, self.running = folder, done, None
        self.notes = (folder / f"{os.environ['RANK']}.jsonl").open("a", buffering=1)
        threading.Thread(target=self.watch, daemon=True).start()

    def note(self, test: str, outcome: str, why: str = "") -> None:
        print(json.dumps({"test": test, "outcome": outcome, "why": why}), file=self.notes)

    def watch(self) -> None:
        while not time.sleep(1):
            if self.running:
                test, began = self.running
                failure = self.folder / "failure"
                left = failure.exists() and failure.read_text() == test
                waited = time.time() - (failure.stat().st_mtime if left else began)
                if waited > (SECONDS_AFTER_A_FAILURE if left else SECONDS_PER_TEST):
                    faulthandler.dump_traceback(self.stacks)
                    os._exit(1)

    def pytest_configure(self) -> None:
        self.stacks = (self.folder / f"{os.environ['RANK']}.stack").open("w")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.note(report.nodeid, "not collected", why_of(report))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.running = nodeid, time.time()
        self.note(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            (self.folder / "failure").write_text(report.nodeid)
        if report.when == "call" or not report.passed:
            self.note(report.nodeid, report.outcome, why_of(report))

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


def on_rank(checkout: Path, file: str, folder: Path, done: set[str], more: list[str]) -> None:
    os.chdir(checkout)
    sys.path.insert(0, str(checkout))  # its `tests` package, and not pgkit's
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # as in Megatron's CI
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    flags = ["--replace-mpu", "--noconftest", "--tb=short", "-p", "no:cacheprovider"]
    flags += ["-o", "addopts=", "-m", "not flaky and not flaky_in_dev"]  # as in Megatron's CI
    pytest.main([*flags, *more, file], plugins=[Recorder(folder, done)])


def run_file(
    checkout: Path, file: str, done: set[str], more: list[str]
) -> tuple[list[dict[str, str]], bool]:
    """Each test's worst outcome on any rank, and whether the ranks reached the file's end."""
    worst: dict[str, dict[str, str]] = {}
    order = ["passed", "skipped", "unfinished", "not collected", "failed"]
    with tempfile.TemporaryDirectory() as name:
        folder, finished = Path(name), False
        with contextlib.suppress(RankError):
            run_ranks(
                on_rank, RANKS, checkout, file, folder, done, more, backend=None, timeout=3600
            )
            finished = True
        ranks = []
        for path in sorted(folder.glob("*.jsonl")):
            own: dict[str, dict[str, str]] = {}
            for note in map(json.loads, path.read_text().splitlines()):
                if own.get(note["test"], {}).get("outcome") != "failed":
                    own[note["test"]] = note
            ranks.append(own)
        stacks = "".join(path.read_text()[-1500:] for path in folder.glob("*.stack"))
    for note in (note for own in ranks for note in own.values()):
        if all(note["test"] in own for own in ranks):  # or else some ranks were left behind
            note["why"] = note["why"] or stacks * (note["outcome"] == "unfinished")
            known = worst.get(note["test"], note)
            worst[note["test"]] = max(known, note, key=lambda n: order.index(n["outcome"]))
    return list(worst.values()), finished


def kind_of(note: dict[str, str]) -> str:
    needs_cuda = note["outcome"] != "passed" and CUDA_ONLY.search(note["why"])
    return f"{note['outcome']}, needs CUDA" if needs_cuda else note["outcome"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("results", type=Path)
    parser.add_argument("areas", nargs="*", default=AREAS)
    parser.add_argument("--again", action="store_true")
    arguments = parser.parse_intermixed_args()
    root, results = arguments.checkout / "tests" / "unit_tests", arguments.results
    results.touch()
    notes = list(map(json.loads, results.read_text().splitlines()))
    found = (path for area in arguments.areas for path in sorted(root.glob(area)))
    paths = (file for each in found for file in sorted(each.rglob("test_*.py")) or [each])
    files = [str(path.relative_to(arguments.checkout)) for path in paths]
    if arguments.again:
        failed = [
            note for note in notes if kind_of(note) in ("failed", "unfinished", "not collected")
        ]
        failed = [note for note in failed if note["test"].partition("::")[0] in files]
        notes = [note for note in notes if note not in failed]
        files = sorted({note["test"].partition("::")[0] for note in failed})
    for file in files:
        finished = False
        while not finished:
            done = {note["test"] for note in notes}
            new, finished = run_file(arguments.checkout, file, done, ["-x"] * arguments.again)
            new = [note for note in new if note["test"] not in done]
            notes += new
            results.write_text("".join(json.dumps(note) + "\n" for note in notes))
            print(file, dict(Counter(map(kind_of, new))), flush=True)
            finished = (finished and not arguments.again) or not new
    print(dict(Counter(map(kind_of, notes))))


if __name__ == "__main__":
    main()
