"""The calls on the path of every step: `get_pg_size`, `get_pg_rank` and `activate()`."""

import timeit

from megatron.core import utils as megatron

import pgkit
from benchmarks.table import Row, print_table
from pgkit.emulation import cpu
from pgkit.testing import run_ranks

ACTIVATE = "with groups.activate(): pass"
BUDGET = 50  # calls of Megatron's get_pg_size


def on_a_rank() -> list[Row]:
    groups = pgkit.ProcessGroupCollection.create(pgkit.Layout(1))
    groups.rng.seed(1)

    def microseconds(number: int, *statements: str, **names: object) -> list[float]:
        """Each statement's best time. They take turns, so that noise falls on all alike."""
        names |= {"groups": groups, "group": groups.tp}
        timers = [timeit.Timer(statement, globals=names) for statement in statements]
        runs = [[timer.timeit(number) / number * 1e6 for timer in timers] for _ in range(25)]
        return [min(times) for times in zip(*runs, strict=True)]

    def getter(name: str) -> Row:
        functions = {"ours": getattr(pgkit, name), "theirs": getattr(megatron, name)}
        ours, theirs = microseconds(20_000, "ours(group)", "theirs(group)", **functions)
        return Row(name, "us", ours, f"Megatron's {name}", theirs)

    def activation(what: str) -> Row:
        ours, one = microseconds(1000, ACTIVATE, "size(group)", size=megatron.get_pg_size)
        return Row(what, "us", ours, f"{BUDGET} of Megatron's get_pg_size", BUDGET * one)

    rows = [getter("get_pg_size"), getter("get_pg_rank"), activation("activate(), on a CPU")]
    # A GPU collection has no CUDA calls to redirect. Holding them redirected leaves that work out.
    cpu.switch(True)
    rows.append(activation("activate(), less the CPU stand-ins"))
    cpu.switch(False)
    with groups.activate():
        return [*rows, activation("activate(), already active")]


def measure() -> list[Row]:
    return run_ranks(on_a_rank, 1)[0]


if __name__ == "__main__":
    print_table({"calls": measure()})
