"""Two hosts made of network namespaces. Their only link is to each other."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from functools import partial

import pytest

from tests.cli.test_doctor import Start, by_hand

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples
LINK = "wire"
NEW_NAME, NEW_NETWORK = 0x04000000, 0x40000000  # CLONE_NEWUTS, CLONE_NEWNET


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2's `ip`, to make network namespaces")
    names = [f"pgkit-{uuid.uuid4().hex[:8]}-{side}" for side in "ab"]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this machine forbids network namespaces: {error.stderr}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {LINK}")
            ip(f"-n {name} link set {LINK} up")
            ip(f"-n {name} link set lo up")
        yield names


def move_to(host):
    """Give this process the host's network, and its name."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{host}") as namespace:
        if libc.setns(namespace.fileno(), NEW_NETWORK) or libc.unshare(NEW_NAME):
            raise OSError(ctypes.get_errno(), f"cannot enter {host}")
    socket.sethostname(host)


def two_on_each(hosts, flags, interface=LINK):
    starts = [Start(flags, before=partial(move_to, host)) for host in hosts for _ in range(2)]
    return by_hand(*starts, MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME=interface)


@pytest.mark.slow
def test_under_torchrun(hosts):
    with contextlib.ExitStack() as cleanup:
        agents = []
        for node, host in enumerate(hosts):
            torchrun = (
                f"-m torch.distributed.run --nnodes 2 --node-rank {node} --nproc-per-node 1 "
                f"--master-addr {ADDRESSES[0]} --master-port 29500 "
                "-m pgkit doctor --pp 2 --backend gloo --megabytes 1 --json"
            )
            named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
            agent = subprocess.Popen(
                ["ip", "netns", "exec", host, *named, sys.executable, *torchrun.split()],
                env=os.environ | {"GLOO_SOCKET_IFNAME": LINK},
                stdout=subprocess.PIPE,
                text=True,
            )
            agents.append(cleanup.enter_context(agent))
            cleanup.callback(agent.terminate)  # an agent ends its workers
        first, second = (agent.communicate(timeout=240)[0] for agent in agents)
    assert ([agent.returncode for agent in agents], second) == ([0, 0], "")
    report = json.loads(first)
    assert report["hosts"] == {hosts[0]: "0", hosts[1]: "1"}
    assert report["roles"]["pp"]["hosts"] == 2
    assert report["roles"]["pp"]["bytes_per_second"] > 0


@pytest.mark.slow
def test_tp_across_the_hosts_is_warned_of(hosts):
    first, *_ = two_on_each(hosts, "--tp 4 --expt-tp 2 --json")
    assert first.status == 0
    assert first.report["hosts"] == {hosts[0]: "0-1", hosts[1]: "2-3"}
    assert [first.report["roles"][role]["hosts"] for role in ("tp", "expt_tp")] == [2, 1]
    assert [warning.split()[0] for warning in first.report["warnings"]] == ["tp"]


@pytest.mark.slow
def test_with_the_link_down_each_host_names_the_other(hosts):
    ip(f"-n {hosts[1]} link set {LINK} down")
    first, _, third, _ = two_on_each(hosts, "--timeout 4 --json")
    assert first.problems == [("missing", [2, 3])]
    assert third.problems == [("unreachable", [0])]


@pytest.mark.slow
def test_gloo_on_the_wrong_interface_fails_with_a_report(hosts):
    outcomes = two_on_each(hosts, "--timeout 4 --json", interface="lo")
    assert [outcome.status for outcome in outcomes] == [1] * 4
    assert {kind for kind, _ in outcomes[0].problems} == {"failed"}
    assert "failed while creating the groups" in outcomes[2].err
