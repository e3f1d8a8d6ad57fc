"""Time from a fault until training goes on, and the pause for a join, beside a `torchrun` restart.

`python -m benchmarks.recovery --faults 100` is the soak. It stops at the first run whose audit is
not clean, or whose loss in any step is not within 1e-5 of a run without faults.
"""

import argparse
import random
import statistics
import tempfile
from collections import Counter, defaultdict

from benchmarks.table import Row
from pgkit import Layout
from tests.recovery import faults, joins
from tests.recovery.faults import MOMENTS, Fault, Scenario

FREEZE_TIMEOUT = 4.0
LAYOUTS = [
    Layout(4),
    Layout(4, tp=2),
    Layout(4, pp=2),
    Layout(4, pp=2, vpp=2),
    Layout(4, tp=2, pp=2),
    Layout(4, cp=2),
    Layout(4, ep=2),
]


def time_recoveries(scenario: Scenario) -> tuple[dict[int, float], list[faults.Outcome]]:
    """For each victim, the seconds until the next step began; and the outcomes."""
    with tempfile.TemporaryDirectory() as directory:
        outcomes = list(filter(None, faults.run_and_check(scenario, directory)))
        struck = faults.struck(directory)
    seconds = {}
    for rank, (at, _) in struck.items():
        resumed = [t for o in outcomes for lost, t in o.resumed.items() if rank in lost]
        seconds[rank] = min(resumed, default=float("nan")) - at
    return seconds, outcomes


def time_restart(scenario: Scenario) -> float:
    with tempfile.TemporaryDirectory() as directory:
        outcomes = faults.run_under_torchrun(scenario, directory)
        ((at, _),) = faults.struck(directory).values()
    faults.check(outcomes, layers=scenario.layers)
    return min(outcome.resumed[()] for outcome in outcomes) - at


def time_join(distributed_optimizer: bool) -> float:
    """The longest time that a living rank takes for the step in which a new interpreter joins."""
    first = (joins.Life(rank, dies_in=1 if rank == 1 else None) for rank in range(4))
    lives = (*first, joins.Life(1, (1,), is_cold=True))
    build = {"layers": 4, "distributed_optimizer": distributed_optimizer}
    with tempfile.TemporaryDirectory() as directory:
        outcomes = joins.run_and_check(joins.Story(Layout(4, tp=2), lives, build), directory)
    step = outcomes[2].recoveries[-1].iteration
    return max(outcome.times[step] - outcome.times[step - 1] for outcome in outcomes[2:4])


def measure() -> list[Row]:
    def scenario(distributed_optimizer: bool) -> Scenario:
        return Scenario(
            Layout(4, tp=2), (Fault(1, 3, "backward"),), distributed_optimizer, layers=4
        )

    restart = time_restart(scenario(True))
    pause = statistics.median(time_join(True) for _ in range(3))
    return [
        Row(
            f"recover from a killed rank, from {source}",
            "s",
            statistics.median(time_recoveries(scenario(distributed))[0][1] for _ in range(3)),
            "torchrun restart",
            restart,
        )
        for source, distributed in (("replicas", False), ("the checkpoint", True))
    ] + [
        Row("pause for a new process, with its first step", "s", pause, "torchrun restart", restart)
    ]


def draw_scenario(chance: random.Random, count: int) -> Scenario:
    layout = chance.choice(LAYOUTS)
    drawn = tuple(
        Fault(
            rank,
            chance.randrange(faults.STEPS - 1),
            moment := chance.choice(MOMENTS),
            chance.choice(["kill", "freeze"]),
            chance.randint(0, faults.LONGEST_DELAY[moment]),
        )
        for rank in chance.sample(layout.ranks, count)
    )
    return Scenario(
        layout,
        drawn,
        distributed_optimizer=chance.random() < 0.5,
        moe=layout.ep > 1,
        layers=4,
        use_every_rank=chance.random() < 0.5,
        timeout=FREEZE_TIMEOUT if any(fault.kind == "freeze" for fault in drawn) else 60,
    )


def soak(wanted: int, seed: int) -> None:
    """Runs of one or two drawn faults each, until `wanted` faults have struck."""
    chance, worst, count = random.Random(seed), 0.0, 0
    seconds, sources, moments = defaultdict(list), Counter(), Counter()
    while count < wanted:
        scenario = draw_scenario(chance, min(chance.choice([1, 2, 2]), wanted - count))
        print(f"{count} faults so far; next {scenario}", flush=True)
        by_victim, outcomes = time_recoveries(scenario)
        worst = max(worst, faults.check(outcomes, scenario.moe, scenario.layers))
        count += len(by_victim)
        sources.update(each.source for each in max((o.recoveries for o in outcomes), key=len))
        for fault in (fault for fault in scenario.faults if fault.rank in by_victim):
            moments[fault.kind, fault.moment] += 1
            if len(scenario.faults) == 1 and by_victim[fault.rank] > 0:
                seconds[fault.kind].append(by_victim[fault.rank])
    print(f"{count} faults, every audit clean, largest error of a loss {worst:.1e}")
    print(f"faults: {dict(sorted(moments.items()))}\nstate from: {dict(sources)}")
    for kind, times in seconds.items():
        print(f"a lone {kind}: median {statistics.median(times):.2f} s, most {max(times):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, help="run the soak, with this many faults")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.faults:
        soak(arguments.faults, arguments.seed)
    else:
        print(*measure(), sep="\n")
