"""`agree`: members check that they want the same thing, and get a new name. `leave` ends its use.

Members may have different histories, or even different ideas of who the members are, so on torch's
own stores they share no `Board`. Each posts a request under its own rank, and deletes it when it
goes. The lowest member answers once all have come; if time runs out first, one of those waiting
does. A request is answered by whoever takes it with `compare_set`, so it gets one reply. All
requests are taken before any reply is written, so a member that has gone with its reply is not
mistaken for an absent one.
"""

import hashlib
import itertools
import json
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta

from torch.distributed import PrefixStore, Store

from pgkit.arguments import Json
from pgkit.errors import LayoutError, PgkitError, absence_error
from pgkit.layout.ranks import describe_ranks, spans
from pgkit.meeting.board import Board, Generation, is_plain, reply_seconds, wait_for_count
from pgkit.polling import polls

_Answer = dict[str, str]
_STRAGGLER_SECONDS = 5.0


def agree(
    store: Store, rank: int, members: Sequence[int], terms: Mapping[str, object], timeout: timedelta
) -> str:
    """Wait for all `members`, and return a name that is theirs alone.

    Raises:
        LayoutError: On every member, if their `terms` or `members` differ.
        GroupError: If some do not come within `timeout`.
    """
    members, seconds = sorted(members), timeout.total_seconds()
    own = {"id": uuid.uuid4().hex, "members": spans(members), "terms": terms}
    ask = _ask_on_a_board if is_plain(store) else _ask
    reply = ask(store, rank, members, own, seconds)
    if "difference" in reply:
        raise LayoutError(reply["difference"])
    if "absence" in reply:
        raise absence_error(reply["absence"])
    return reply["name"]


def leave(store: PrefixStore, size: int, seconds: float) -> None:
    """Wait up to `seconds` for all `size` members to leave. The last one empties `store`."""
    if is_plain(store):  # it cannot delete keys
        if size > 1:  # a rank that is alone may have a store that does nothing
            store.add("closed", 1)
            wait_for_count(store, "closed", size, seconds)
    elif store.add("closed", 1) == size:
        for key in sorted(store.list_keys(), key=lambda key: key == "closed"):
            store.delete_key(key)
    else:
        for _ in polls(seconds):
            if not store.check(["closed"]):
                return


def withdraw(store: Store, rank: int) -> None:
    """Take back the request of `rank`, if it has one. A thread that waits on it raises."""
    if request := _posted(store, rank):
        _take(store, rank, request)  # reply even if it is taken: the taker may be the one lost
        reply = {"absence": f"Rank {rank} stopped waiting for the other members."}
        store.compare_set(_reply_key(request), "", json.dumps(reply))
        if (_posted(store, rank) or {}).get("id") != request["id"]:  # it has left meanwhile
            store.delete_key(_reply_key(request))


def _ask_on_a_board(
    store: Store, rank: int, members: Sequence[int], own: Json, seconds: float
) -> _Answer:
    """For a plain store. Ranks that differ in `members` only find each other absent."""
    series = hashlib.sha256(json.dumps(own["members"]).encode()).hexdigest()
    generation, size = Generation(store, f"pgkit/meetings/{series}"), len(members)

    def judge(notes: list[tuple[int, Json]]) -> _Answer:
        generation.end()  # before the verdict, so that no member's next meeting is this one
        here = dict(sorted(notes, key=lambda note: note[0]))
        return _absence(members, here, seconds) if len(here) < size else _verdict(here)

    board = Board(generation.store, "requests")
    try:
        return board.meet((rank, own), judge, size=size, seconds=seconds, crowd=size)
    except TimeoutError:
        raise _fell_silent(rank, members) from None


def _ask(store: Store, rank: int, members: Sequence[int], own: Json, seconds: float) -> _Answer:
    reply_key = _reply_key(own)
    deadline = time.monotonic() + seconds
    store.set(_request_key(rank), json.dumps(own))
    try:
        for _ in polls(seconds + reply_seconds(len(members)), crowd=len(members)):
            if time.monotonic() >= deadline:
                _give_up(store, rank, members, own, seconds)
            elif rank == members[0]:
                _answer_all(store, members, own)
            if store.check([reply_key]):
                reply: _Answer = json.loads(store.get(reply_key))
                return reply
        store.delete_key(_speaker_key(own))  # so that it does not hold up a second try
        raise _fell_silent(rank, members)
    finally:
        store.delete_key(_request_key(rank))
        store.delete_key(reply_key)


def _absence(members: Sequence[int], here: Collection[int], seconds: float) -> _Answer:
    absent = [member for member in members if member not in here]
    return {
        "absence": f"Ranks {describe_ranks(absent)} did not join ranks {describe_ranks(here)} "
        f"within {seconds:g} s. Every member must make this call with the same layout, "
        "and ranks that belong to several collections must create them in the same order."
    }


def _fell_silent(rank: int, members: Sequence[int]) -> PgkitError:
    return absence_error(
        f"One of ranks {describe_ranks(members)} began to answer rank {rank}, then fell "
        "silent. Look for a process that died or is frozen."
    )


def _request_key(rank: int) -> str:
    return f"pgkit/request/{rank}"


def _reply_key(request: Json) -> str:
    return f"pgkit/reply/{request['id']}"


def _speaker_key(request: Json) -> str:
    return f"pgkit/speaker/{zlib.crc32(json.dumps(request['members']).encode())}"


def _members_of(request: Json) -> set[int]:
    return set(itertools.chain(*(range(first, last + 1) for first, last in request["members"])))


def _posted(store: Store, rank: int) -> Json | None:
    """The request that is there now. Unlike `get`, `compare_set` does not wait for a key."""
    value = store.compare_set(_request_key(rank), "absent", "")
    return json.loads(value) if value.startswith(b"{") else None


def _is_open(request: Json) -> bool:
    return "taken" not in request


def _open_requests(store: Store, ranks: Iterable[int]) -> dict[int, Json]:
    posted = {rank: _posted(store, rank) for rank in ranks}
    return {rank: request for rank, request in posted.items() if request and _is_open(request)}


def _take(store: Store, rank: int, request: Json) -> bool:
    """Whether this call won the right to answer `request`."""
    taken = json.dumps(request | {"taken": uuid.uuid4().hex})
    return _is_open(request) and (
        store.compare_set(_request_key(rank), json.dumps(request), taken) == taken.encode()
    )


def _answer(store: Store, rank: int, requests: Mapping[int, Json], reply: _Answer) -> None:
    """Reply to the `requests` that nobody else has taken, if that of `rank` is among them."""
    if not _take(store, rank, requests[rank]):
        return
    won = {peer for peer in requests if peer == rank or _take(store, peer, requests[peer])}
    if "name" in reply and (gone := sorted(requests.keys() - won)):
        reply = {
            "absence": f"Ranks {describe_ranks(gone)} stopped waiting just as the last member "
            "came. Give a longer timeout."
        }
    keys = [_reply_key(requests[peer]) for peer in won]
    store.multi_set(keys, [json.dumps(reply)] * len(keys))  # type: ignore[attr-defined]


def _verdict(requests: Mapping[int, Json]) -> _Answer:
    difference = _difference(requests)
    return {"difference": difference} if difference else {"name": requests[min(requests)]["id"]}


def _answer_all(store: Store, members: Sequence[int], own: Json) -> None:
    """Answer everyone if all have come, or if they are waiting for each other in vain."""
    if not store.check([_request_key(rank) for rank in members]):
        return
    requests = _open_requests(store, members)
    if len(requests) < len(members):
        return
    if any(request["members"] != own["members"] for request in requests.values()):
        if not (concerned := _deadlocked(store, requests, own)):
            return
        for _ in polls(_STRAGGLER_SECONDS):
            all_came = store.check([_request_key(rank) for rank in concerned])
            if all_came or store.check([_reply_key(own)]):
                break
        requests = dict(sorted((_open_requests(store, concerned) | requests).items()))
    _answer(store, members[0], requests, _verdict(requests))


def _deadlocked(store: Store, requests: Mapping[int, Json], own: Json) -> list[int]:
    """The ranks concerned, if a member waits with other ranks for one who is waiting here."""
    here = {rank for rank, request in requests.items() if request["members"] == own["members"]}
    elsewhere = (_members_of(request) for rank, request in requests.items() if rank not in here)
    stuck = [others for others in elsewhere if others & here]
    # The requests were read one by one, so some may be from before a meeting that has since ended.
    if not stuck or requests != _open_requests(store, requests):
        return []
    return sorted(set(requests).union(*stuck))


def _give_up(store: Store, rank: int, members: Sequence[int], own: Json, seconds: float) -> None:
    """Tell the members who did not come. They time out together, so only one speaks at a time."""
    speaker = _speaker_key(own)
    if store.compare_set(speaker, "", own["id"]).decode() != own["id"]:
        return
    try:
        if _open_requests(store, [rank]):
            _name_the_absent(store, rank, members, own, seconds)
    finally:
        store.delete_key(speaker)


def _name_the_absent(
    store: Store, rank: int, members: Sequence[int], own: Json, seconds: float
) -> None:
    posted = ((member, _posted(store, member)) for member in members)
    here = {
        member: request
        for member, request in posted
        if request and request["members"] == own["members"]
        # One that has a reply is from an earlier meeting, and its rank is slow or dead.
        if _is_open(request) or not store.check([_reply_key(request)])
    }
    if rank not in here:
        return
    if len(here) < len(members):
        _answer(store, rank, here, _absence(members, here, seconds))
    elif all(map(_is_open, here.values())):  # otherwise the lowest member is answering
        _answer(store, rank, here, _verdict(here))


def _difference(requests: Mapping[int, Json]) -> str | None:
    clauses = []
    wanted = {
        rank: {**request["terms"], "members": request["members"]}
        for rank, request in requests.items()
    }
    for term in dict.fromkeys(itertools.chain(*wanted.values())):
        holders = defaultdict(list)
        for rank, terms in wanted.items():
            holders[repr(terms.get(term))].append(rank)
        if len(holders) > 1:
            sides = (
                f"{value} on ranks {describe_ranks(ranks)}" for value, ranks in holders.items()
            )
            clauses.append(f"{term} is {' but '.join(sides)}")
    if not clauses:
        return None
    return f"The members disagree: {'; '.join(clauses)}. Pass the same values on every member."
