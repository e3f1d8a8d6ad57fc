"""Choose the state to go on from. It depends only on the reports, so all survivors agree."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import attrs

from pgkit.arguments import Json
from pgkit.layout import Layout


@attrs.frozen(order=True)
class StateVersion:
    """The model after `iteration` steps, as the run's layout number `generation` cuts it."""

    iteration: int
    generation: int


@attrs.frozen
class HeldState:
    """A rank has its part of `version`, untouched by any later step.

    Attributes:
        replicated: False under the distributed optimizer, where only its instances hold the same.
        result: Of the last step. `None` if the state was built or loaded.
        settled: Whether that step's `after_step` and save have finished here.
    """

    version: StateVersion
    replicated: bool
    result: Json | None = None
    settled: bool = True


@attrs.frozen
class RankReport:
    """A rank's answer to the roll call.

    Attributes:
        iteration: How far it had come, whether or not it still holds that state. `None` on a spare.
        error: What it raised, if anything.
        own_fault: Whether that came from its own code, and not from waiting for others.
        is_new: Whether it has joined the run, and has yet to finish a step.
    """

    holdings: tuple[HeldState, ...] = ()
    iteration: int | None = None
    error: str | None = None
    own_fault: bool = False
    is_new: bool = False

    @classmethod
    def from_dict(cls, data: Json) -> Self:
        holdings = (
            HeldState(**h | {"version": StateVersion(**h["version"])}) for h in data["holdings"]
        )
        return cls(**{**data, "holdings": tuple(holdings)})


@attrs.frozen
class StateSource:
    """Ranks that between them hold all of `version`."""

    version: StateVersion
    ranks: tuple[int, ...]
    result: Json | None
    settled: bool


def choose_source(
    reports: Mapping[int, RankReport], layouts: Sequence[Layout]
) -> StateSource | None:
    """The latest version that is whole on the survivors.

    So a step that only some ranks applied is either copied to all, or undone on all.
    """
    holders: dict[StateVersion, dict[int, HeldState]] = defaultdict(dict)
    for rank, report in sorted(reports.items()):
        for holding in report.holdings:
            holders[holding.version][rank] = holding
    for version in sorted(holders, reverse=True):
        held = holders[version].values()
        replicated = all(holding.replicated for holding in held)
        if _is_whole(layouts[version.generation], holders[version], replicated):
            reached = (report.iteration for report in reports.values())
            behind = any(at is not None and at < version.iteration for at in reached)
            settled = not behind and all(holding.settled for holding in held)
            return StateSource(version, tuple(holders[version]), next(iter(held)).result, settled)
    return None


def _is_whole(layout: Layout, ranks: Collection[int], replicated: bool) -> bool:
    """Whether `ranks` hold every part. The distributed optimizer also cuts across replicas."""
    parts = 1 if replicated else layout.dp * layout.cp // layout.optimizer_instances
    expert_parts = 1 if replicated else layout.expt_dp // layout.expt_optimizer_instances
    dense, experts = set(), set()
    for rank in ranks:
        at = layout.coords(rank)
        dense.add((at.tp, at.pp, (layout.group_of("dp_cp", rank) or ()).index(rank) % parts))
        experts.add((at.expt_tp, at.ep, at.pp, at.expt_dp % expert_parts))
    return (len(dense), len(experts)) == (
        layout.tp * layout.pp * parts,
        layout.expt_tp * layout.ep * layout.pp * expert_parts,
    )
