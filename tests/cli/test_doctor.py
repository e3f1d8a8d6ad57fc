import contextlib
import io
import json
import os
import signal
import socket
import sys
import threading
import time
from functools import partial

import attrs
import pytest
import torch
import torch.distributed as dist

from pgkit import GroupError, Layout
from pgkit.cli import main
from pgkit.doctor import probes, verdicts
from pgkit.doctor.installation import check_installation
from pgkit.layout.roles import ROLES
from pgkit.testing import run_ranks
from tests.ports import reserved_port


@attrs.frozen
class Start:
    """How one process is started."""

    flags: str = ""
    environment: dict = attrs.Factory(dict)
    before: object = None


@attrs.frozen
class Outcome:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)

    @property
    def problems(self):
        return [(problem["kind"], problem["ranks"]) for problem in self.report["problems"]]


def run_doctor(starts, shared):
    start = starts[int(os.environ["RANK"])]
    if start is None:
        return None
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"], os.environ["LOCAL_RANK"]
    # torch asks DNS for the name of 127.0.0.1, and a lost answer outlasts these tests' timeouts.
    os.environ["RES_OPTIONS"] = "attempts:0"
    os.environ.update(shared | start.environment)
    if start.before:
        start.before()
    with contextlib.redirect_stdout(io.StringIO()) as out:  # noqa: SIM117
        with contextlib.redirect_stderr(io.StringIO()) as err:
            status = main(["doctor", "--megabytes", "0.1", *start.flags.split()])
    return Outcome(status, out.getvalue(), err.getvalue())


def by_hand(*starts, expendable=(), **environment):
    """Processes with only the usual variables, so rank 0 hosts the store. `None` never starts."""
    with reserved_port() as port:
        arguments = (starts, {"MASTER_PORT": port, **environment})
        return run_ranks(run_doctor, len(starts), *arguments, backend=None, expendable=expendable)


@pytest.mark.newest
def test_local_ranks(capsys):
    flags = "--nproc 4 --pp 4 --backend gloo --megabytes 0.1 --json"
    assert main(["doctor", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["problems"]) == (True, [])
    assert report["warnings"] == check_installation().warnings
    assert Layout.from_dict(report["layout"]) == Layout(4, pp=4)
    assert report["versions"]["torch"] == torch.__version__
    assert report["hosts"] == {socket.gethostname(): "0-3"}
    assert report["roles"].keys() == ROLES.keys()
    shapes = {role: (found["groups"], found["size"]) for role, found in report["roles"].items()}
    assert [shapes[role] for role in ("tp", "pp", "embd")] == [(4, 1), (1, 4), (1, 2)]
    for found in report["roles"].values():
        for figure in (found["latency_seconds"], found["bytes_per_second"]):
            assert figure > 0 if found["size"] > 1 else figure is None


@pytest.mark.cuda
def test_local_gpus(capsys):
    assert main(["doctor", "--nproc", str(torch.cuda.device_count()), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backend"] == "nccl"
    assert report["versions"]["nccl"]


def test_ranks_started_by_hand_print_one_report():
    first, second = by_hand(Start("--tp 2"), Start("--tp 2"))
    assert (first.status, second) == (0, Outcome(0, "", ""))
    assert "Layout(world_size=2, tp=2) on gloo" in first.out
    assert all(word in first.out for word in ("megatron-core 0.", " us ", " MB/s ", "OK: "))


@pytest.mark.slow
def test_a_rank_that_never_starts_is_named_to_all():
    start = Start("--timeout 4 --json")
    first, second, _, fourth = by_hand(start, start, None, start)
    assert first.problems == [("missing", [2])]
    assert second == fourth == Outcome(1, "", "Problem: Rank 2 did not start within 4 s.\n")


def test_rank_0_is_named_when_its_store_never_comes():
    _, second = by_hand(None, Start("--timeout 1 --json"))
    assert (second.status, second.problems) == (1, [("unreachable", [0])])


def test_under_an_agent_another_rank_reports_for_rank_0():
    _, second = run_ranks(
        run_doctor,
        2,
        [None, Start("--timeout 1 --json")],
        {"TORCHELASTIC_USE_AGENT_STORE": "True"},
        backend=None,
    )
    assert second.problems == [("missing", [0])]


def check_two_layouts():
    outcomes = []
    for flags in ("--tp 2 --json", "--pp 2 --json"):
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        outcomes.append(run_doctor([Start(flags)] * 2, {"TORCHELASTIC_USE_AGENT_STORE": "True"}))
    return outcomes


def test_a_second_run_on_an_agents_store_starts_afresh():
    first, second = run_ranks(check_two_layouts, 2, backend=None)
    assert [outcome.status for outcome in (*first, *second)] == [0] * 4
    assert [outcome.report["layout"]["pp"] for outcome in first] == [1, 2]


def test_another_layout_and_an_impossible_one_are_named():
    starts = [Start(f"--json {flags}") for flags in ("--pp 2", "--tp 2", "--tp 2", "--tp 3")]
    first, *others = by_hand(*starts)
    assert first.problems == [("failed", [3]), ("disagrees", [0])]
    for other in others:
        assert other.status == 1
        assert "tp is 1, but 2 on 1-2; pp is 2, but 1 on 1-2" in other.err
        assert "world_size=4 is not a multiple" in other.err


def put_on_path(folder):
    sys.path.insert(0, folder)


def test_other_versions_are_named(tmp_path):
    installed = tmp_path / "megatron_pgkit-9.9.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: megatron-pgkit\nVersion: 9.9[/b]\x1b[2J\n")
    first, _, _ = by_hand(Start(), Start(before=partial(put_on_path, str(tmp_path))), Start())
    assert first.status == 1
    said = rf"Rank 1 (on {socket.gethostname()}) disagrees: pgkit is 9.9[/b]\x1b[2J, but"
    assert said in first.out


@pytest.mark.slow
def test_a_rank_claimed_twice_and_a_wrong_world_size_are_named():
    flags = "--timeout 4 --json"
    twin, lost = Start(flags, {"RANK": "1"}), Start(flags, {"WORLD_SIZE": "5"})
    first, *_ = by_hand(Start(flags), Start(flags), twin, lost)
    assert first.problems == [("missing", [2, 4]), ("duplicate", [1]), ("disagrees", [3])]


def freeze_once_connected():
    def watch():
        while not dist.is_initialized():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGSTOP)

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.slow
def test_a_rank_that_freezes_midway_is_named_and_its_peers_are_not():
    flags = "--timeout 4 --json"
    starts = Start(flags), Start(flags, before=freeze_once_connected), Start(flags)
    first, _, third = by_hand(*starts, expendable=[1])
    assert first.problems == [("missing", [1])]
    assert "Rank 1 stopped answering while" in third.err


@pytest.mark.ranks(2)
def test_members_in_another_order_fail_the_check():
    with pytest.raises(GroupError, match="holds ranks 0-1, not 1, 0"):
        probes.check_members(dist.group.WORLD, (1, 0), torch.device("cpu"))


def test_a_role_reports_its_slowest_group():
    notes = [
        {"rank": rank, "world_size": 4, "group": rank // 2, "host": host}
        | {"latency": latency, "bandwidth": bandwidth}
        for rank, (host, latency, bandwidth) in enumerate(
            [("a", 1, 90), ("a", 7, 80), ("a", 2, 10), ("b", 3, 20)]
        )
    ]
    assert verdicts.judge_role(notes, "tp")["role"] == {
        **{"size": 2, "groups": 2, "hosts": 2},
        **{"latency_seconds": 7, "bytes_per_second": 10, "slowest_rank": 2},
    }


AS_A_RANK = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ("", {}, "Run this under torchrun"),
        ("", AS_A_RANK | {"RANK": "2"}, "RANK='2': give 0 to 1"),
        ("", AS_A_RANK | {"MASTER_PORT": "http"}, "MASTER_PORT='http'"),
        ("--nproc 0", {}, "--nproc is 0"),
        ("--nproc 2 --timeout nan", {}, "--timeout is nan"),
        ("--nproc 2 --world-size 4", {}, "the job has 2 ranks"),
        ("--nproc 2 --tp 4", {}, "World sizes 4 and 8 fit"),
        ("--nproc 2", {"TORCHELASTIC_RUN_ID": "job"}, "leave it out"),
    ],
)
def test_bad_input_gets_a_message(flags, environment, message, capsys, monkeypatch):
    for name in AS_A_RANK:
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", *flags.split()]) == 2
    assert message in capsys.readouterr().err
