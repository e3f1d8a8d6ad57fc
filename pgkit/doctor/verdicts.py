"""Judge all ranks' notes on one of the doctor's steps: what is wrong, and on which ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pgkit.arguments import Json
from pgkit.doctor.meeting import absent_ranks
from pgkit.layout.ranks import describe_ranks, name_ranks


def judge_roll_call(notes: list[Json], timeout: float) -> Json:
    """Each note has a `host`, `versions`, what is `broken`, and either `settings` or an `error`."""
    problems = []
    if absent := absent_ranks(notes):
        problems.append(_problem("missing", absent, f"did not start within {timeout:g} s."))
    for rank, count in Counter(note["rank"] for note in notes).items():
        if count > 1:
            where = ", ".join(sorted({note["host"] for note in notes if note["rank"] == rank}))
            what = f"was claimed by {count} processes, on {where}. Give each its own RANK."
            problems.append(_problem("duplicate", [rank], what))
    broken = _by_value((what, note) for note in notes for what in note.get("broken", ()))
    for what, there in broken.items():
        problems.append(_problem("broken", _ranks(there), f"{_on_hosts(there)} cannot run. {what}"))
    problems += _failures(notes, "could not begin")
    problems += _dissent(notes, lambda note: {"WORLD_SIZE": note["world_size"]})
    problems += _dissent([note for note in notes if "settings" in note], lambda n: n["settings"])
    problems += _dissent(notes, lambda note: note["versions"])
    hosts = _by_value((note["host"], note) for note in notes)
    return _verdict(notes, problems) | {
        "hosts": {host: describe_ranks(_ranks(there)) for host, there in hosts.items()},
        "versions": {
            name: _commonest(_by_value((note["versions"].get(name), note) for note in notes))
            for name in notes[0]["versions"]
        },
    }


def judge_step(notes: list[Json], doing: str) -> Json:
    """A note has an `error` if its rank failed at `doing`."""
    if absent := absent_ranks(notes):
        # The others' errors only say that a peer is gone.
        return _verdict(notes, [_problem("missing", absent, f"stopped answering while {doing}.")])
    return _verdict(notes, _failures(notes, f"failed while {doing}"))


def judge_role(notes: list[Json], role: str) -> Json:
    """A member's note has its `group` (the first rank), the `size`, its `host` and its figures."""
    verdict = judge_step(notes, f"checking {role}")
    if verdict["problems"]:
        return verdict
    groups = _by_value((note["group"], note) for note in notes if "group" in note).values()
    timed = [note for group in groups for note in group if "latency" in note]
    slowest = min(timed, key=lambda note: note["bandwidth"], default=None)
    return verdict | {
        "role": {
            "size": max(map(len, groups)),
            "groups": len(groups),
            "hosts": max(len({note["host"] for note in group}) for group in groups),
            "latency_seconds": max((note["latency"] for note in timed), default=None),
            "bytes_per_second": slowest and slowest["bandwidth"],
            "slowest_rank": slowest and slowest["rank"],
        }
    }


def _verdict(notes: list[Json], problems: list[Json]) -> Json:
    return {"problems": problems, "present": len(notes), "reporter": notes[0]["rank"]}


def _problem(kind: str, ranks: Sequence[int], what: str) -> Json:
    return {"kind": kind, "ranks": list(ranks), "message": f"{name_ranks(ranks)} {what}"}


def _on_hosts(notes: list[Json]) -> str:
    hosts = sorted({note["host"] for note in notes})
    return f"(on {', '.join(hosts) if len(hosts) <= 4 else f'{len(hosts)} hosts'})"


def _failures(notes: list[Json], what: str) -> list[Json]:
    failed = _by_value((note["error"], note) for note in notes if "error" in note)
    rarest_first = sorted(failed.items(), key=lambda item: len(item[1]))  # the likeliest cause
    return [
        _problem("failed", _ranks(there), f"{_on_hosts(there)} {what}. {error}")
        for error, there in rarest_first
    ]


def _dissent(notes: list[Json], terms_of: Callable[[Json], Json]) -> list[Json]:
    """For each set of ranks that departs from the commonest values, a problem that lists them."""
    clauses: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for term in dict.fromkeys(term for note in notes for term in terms_of(note)):
        holders = _by_value((terms_of(note).get(term), note) for note in notes)
        usual = _commonest(holders)
        others = describe_ranks(_ranks(holders.pop(usual)))
        for value, there in holders.items():
            clause = f"{term} is {value or 'absent'}, but {usual or 'absent'} on {others}"
            clauses[tuple(_ranks(there))].append(clause)
    problems = []
    for ranks, differences in clauses.items():
        members = set(ranks)
        where = _on_hosts([note for note in notes if note["rank"] in members])
        verb = "disagree" if len(ranks) > 1 else "disagrees"
        problems.append(_problem("disagrees", ranks, f"{where} {verb}: {'; '.join(differences)}."))
    return problems


def _by_value(pairs: Iterable[tuple[object, Json]]) -> dict[Any, list[Json]]:
    holders = defaultdict(list)
    for value, note in pairs:
        holders[value].append(note)
    return dict(holders)


def _commonest(holders: dict[object, list[Json]]) -> object:
    return max(holders, key=lambda value: len(holders[value]))


def _ranks(notes: list[Json]) -> list[int]:
    return sorted({note["rank"] for note in notes})
