"""`pgkit doctor`: check that a cluster can form a layout's groups."""

import argparse
import functools
import json
import os
import sys

from rich.console import Console

from pgkit.arguments import Json
from pgkit.cli.layout_flags import add_layout_flags, given_layout_flags
from pgkit.cli.terminal import new_console, print_notes, printable, table_of
from pgkit.doctor.installation import check_installation, local_report
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.layout.drawing.nodes import counted, distinct_roles
from pgkit.layout.ranks import MAX_LOCAL_RANKS

_LIMITS = {"nproc": MAX_LOCAL_RANKS, "timeout": 86_400, "megabytes": 4096}
_HOSTS_LISTED = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layout_flags(parser)
    check = parser.add_argument_group("check")
    check.add_argument("--nproc", type=int, metavar="N", help="start this many local ranks")
    check.add_argument(
        "--backend", choices=["gloo", "nccl"], help="default: nccl if there are GPUs, else gloo"
    )
    check.add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for the other ranks at each step (default: %(default)s)",
    )
    check.add_argument(
        "--megabytes",
        type=float,
        default=16,
        metavar="MB",
        help="size of the all-reduce that measures bandwidth (default: %(default)s)",
    )
    check.add_argument(
        "--json",
        action="store_true",
        help="print JSON: ok, layout, backend, versions, hosts, roles, warnings and problems. A "
        "problem has ranks, a message and a kind: missing, broken, disagrees, duplicate, failed, "
        "unreachable or late",
    )


def run(arguments: argparse.Namespace) -> int:
    for flag, most in _LIMITS.items():
        if (value := getattr(arguments, flag)) is not None and not 0 < value <= most:
            raise ConfigError(f"--{flag} is {value:g}. Give more than 0 and at most {most}.")
    if arguments.nproc and "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError("--nproc starts ranks of its own. Under torchrun, leave it out.")
    show = functools.partial(_show, as_json=arguments.json)
    flags, backend, nproc = given_layout_flags(arguments), arguments.backend, arguments.nproc
    installation = check_installation()
    is_rank = not nproc and "RANK" in os.environ
    # A rank takes what is broken to the roll call, so that the others need not wait for it.
    if installation.broken and not (is_rank and sys.modules.get("torch")):
        show(local_report(installation, backend), True)
        return 1
    if not (is_rank or nproc or arguments.json):  # the error below says how to check ranks too
        show(local_report(installation, backend), True)

    # Imported late, because it needs torch.
    from pgkit.doctor.cluster import DoctorOptions, check_cluster, check_local_ranks

    options = DoctorOptions(flags, backend, arguments.timeout, arguments.megabytes)
    if nproc:
        show(report := check_local_ranks(options, nproc), True)
    else:
        report = check_cluster(options, show)
    return 0 if report["ok"] else 1


def _show(report: Json, whole: bool, *, as_json: bool) -> None:
    if whole and as_json:
        print(json.dumps(report), flush=True)
        return
    console = new_console(stderr=not whole)
    if whole:
        _print_findings(console, report)
    print_notes(console, "Problem", "red", (problem["message"] for problem in report["problems"]))
    if whole and report["ok"]:
        print_notes(console, "OK", "green", ["Every group has the members that the layout says."])


def _print_findings(console: Console, report: Json) -> None:
    layout = Layout.from_dict(report["layout"] or {})
    if report["layout"]:
        console.print(f"{layout} on {report['backend']}", style="bold")
    found = (f"{name} {version}" for name, version in report["versions"].items() if version)
    console.print(printable(", ".join(found)))
    hosts = [f"{host}: ranks {ranks}" for host, ranks in report["hosts"].items()]
    for line in hosts[:_HOSTS_LISTED]:
        console.print(printable(line))
    if unlisted := len(hosts[_HOSTS_LISTED:]):
        console.print(f"and {counted(unlisted, 'more host')}")
    console.print()

    roles = {
        role: found for role, found in report["roles"].items() if role in distinct_roles(layout)
    }
    rows = [
        (
            role,
            found["size"],
            found["groups"],
            found["hosts"],
            f"{found['latency_seconds'] * 1e6:,.0f} us",
            f"{found['bytes_per_second'] / 1e6:,.1f} MB/s",
            f"rank {found['slowest_rank']}",
        )
        for role, found in roles.items()
        if found["size"] > 1
    ]
    if rows:
        headings = ("role", "size", "groups", "hosts", "latency", "bandwidth", "slowest")
        console.print(table_of(headings, rows, words=("role", "slowest")), "")
    if alone := [role for role, found in roles.items() if found["size"] == 1]:
        console.print(f"Of size 1, so not timed: {', '.join(alone)}.")
    print_notes(console, "Warning", "yellow", report["warnings"])
