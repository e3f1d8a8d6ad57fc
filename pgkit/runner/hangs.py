"""Decide from the ranks' notes whether they can ever go on, and say why not."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pgkit.layout.ranks import name_ranks

MEETING = "meeting"  # the kind of a wait in the store, before pgkit makes groups
_SHOWN_ROLES = 3


@dataclass(frozen=True)
class Wait:
    """A call in which `ranks` wait for those that are `missing`.

    Attributes:
        call: In words, such as "all_reduce" or "recv from rank 2".
        roles: All that the group has. `members` are its ranks.
        line: The line of the user's program, as "train.py:12".
        inside: The function of Megatron or pgkit that made the call, if one did.
    """

    call: str
    members: list[int]
    roles: list[str] = field(default_factory=list)
    line: str | None = None
    inside: str | None = None
    in_backward: bool = False
    ranks: list[int] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        role = " = ".join(self.roles[:_SHOWN_ROLES])
        group = f"the {role} group ({_ranks(self.members)})"
        return "".join([
            f"{name_ranks(self.ranks)} {'wait' if len(self.ranks) > 1 else 'waits'} ",
            f"in {self.call} on {group if role else f'the group of {_ranks(self.members)}'}",
            f", at {self.line}" if self.line else "",
            ", in the backward pass" if self.in_backward else "",
            f", inside {self.inside}" if self.inside else "",
            f". Missing: {_ranks(self.missing)}.",
        ])  # fmt: skip


@dataclass(frozen=True)
class Hang:
    """Ranks that wait for each other. `ended` says how each missing rank that is gone has ended."""

    waits: list[Wait]
    ended: dict[int, str]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        ended = {int(rank): how for rank, how in data["ended"].items()}
        return cls([Wait(**wait) for wait in data["waits"]], ended)

    def __str__(self) -> str:
        gone = defaultdict(list)
        for rank, how in self.ended.items():
            gone[how].append(rank)
        lines = [*map(str, self.waits), *(f"{name_ranks(r)} {how}." for how, r in gone.items())]
        return "\n  ".join(["The ranks hang: none of these calls can ever finish.", *lines])


@dataclass(frozen=True)
class Blocked:
    """One thread's wait: the `number`th call on a `channel` of a group, as its ledger has them."""

    group: str
    kind: str
    channel: str
    number: int
    wait: Wait


@dataclass(frozen=True)
class Note:
    """What a rank says of itself while none of its threads can run. A running rank has no note.

    Attributes:
        stall: Changes whenever the rank has moved.
        beat: Grows with each note, so that a frozen rank's is not believed.
        counts: By group and channel, the calls that it has begun.
        recent: By group, the kinds of its last collectives.
        ended: How it ended, if it has.
    """

    stall: int = 0
    beat: int = 0
    blocked: list[Blocked] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    recent: dict[str, list[str]] = field(default_factory=dict)
    ended: str | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        blocked = [Blocked(**each | {"wait": Wait(**each["wait"])}) for each in data["blocked"]]
        fields: dict[str, Any] = data | {"blocked": blocked}
        return cls(**fields)

    def count(self, group: str, channel: str) -> int:
        return self.counts.get(group, {}).get(channel, 0)

    def kind_of(self, group: str, number: int) -> str | None:
        recent, back = self.recent.get(group, []), self.count(group, "") - number
        return recent[-1 - back] if 0 <= back < len(recent) else None


def find_hang(notes: Mapping[int, Note]) -> Hang | None:
    """The waits of the largest set of ranks that all wait only for ranks of that set."""
    waits = {
        rank: [
            replace(each.wait, ranks=[rank], missing=_missing(rank, each, notes))
            for each in note.blocked
        ]
        for rank, note in sorted(notes.items())
    }
    stuck = set(notes)
    while free := {
        rank
        for rank in stuck
        if not all(wait.missing and stuck.issuperset(wait.missing) for wait in waits[rank])
    }:
        stuck -= free
    alike: dict[str, Wait] = {}
    for wait in (wait for rank in sorted(stuck) for wait in waits[rank]):
        first = alike.setdefault(repr(replace(wait, ranks=[])), replace(wait, ranks=[]))
        first.ranks.extend(set(wait.ranks).difference(first.ranks))
    missing = sorted({rank for wait in alike.values() for rank in wait.missing})
    ended = {rank: how for rank in missing if (how := notes[rank].ended)}
    return Hang(list(alike.values()), ended) if alike else None


def _missing(rank: int, blocked: Blocked, notes: Mapping[int, Note]) -> list[int]:
    """The ranks that may not have done their part. With none, the call is only taking its time."""
    group, number = blocked.group, blocked.number
    peers = {peer: notes.get(peer, Note()) for peer in blocked.wait.members if peer != rank}
    if blocked.kind == MEETING:  # ranks in different meetings find that out themselves
        return [p for p, note in peers.items() if all(b.kind != MEETING for b in note.blocked)]
    if not blocked.channel:
        late = [peer for peer, note in peers.items() if note.count(group, "") < number]
        kinds = {peer: note.kind_of(group, number) for peer, note in peers.items()}
        other = [peer for peer, kind in kinds.items() if kind and _differ(kind, blocked.kind)]
        return sorted(late + other)
    direction, name, tag = blocked.channel.split(" ", 2)
    sent = {peer: note.count(group, f"to {rank} {tag}") for peer, note in peers.items()}
    if name == "any":
        unclaimed = (max(0, sent[p] - notes[rank].count(group, f"from {p} {tag}")) for p in peers)
        return list(peers) if sum(unclaimed) < number else []
    if not name.isdigit() or (peer := int(name)) not in peers:
        return []
    if direction == "from":
        return [peer] if sent[peer] < number else []
    receives = sum(peers[peer].count(group, f"from {source} {tag}") for source in (rank, "any"))
    return [peer] if receives < number else []


def _differ(kind: str, other: str) -> bool:
    """A group's own methods can be given a root in ways that the ledger does not read."""
    return kind != other and other != kind.split()[0] and kind != other.split()[0]


def _ranks(ranks: list[int]) -> str:
    return name_ranks(ranks).lower()
