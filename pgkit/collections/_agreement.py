"""Members meet in torch's store, check that they want the same thing, and get a fresh name.

Each posts a request under its own rank. The lowest member reads them all, deletes them and replies
to each. Nothing is counted and no key stays, so a rank's earlier groups and failures do not matter.
"""

import itertools
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import Store

from pgkit._errors import GroupError, LayoutError

_Request = dict[str, Any]
_STRAGGLER_SECONDS = 5.0


def agree(
    store: Store, rank: int, members: Sequence[int], terms: Mapping[str, Any], timeout: timedelta
) -> str:
    """Wait for all `members`, and return a name that is theirs alone.

    Raises:
        LayoutError: On every member, if their `terms` or `members` differ.
        GroupError: If some do not come within `timeout`.
    """
    members = sorted(members)
    own = {"id": uuid.uuid4().hex, "members": spans(members), "terms": terms}
    reply_key = _reply_key(own)
    store.set(_request_key(rank), json.dumps(own))
    try:
        for _ in polls(timeout.total_seconds()):
            if rank == members[0] and not store.check([reply_key]):
                _chair(store, members, own)
            if store.check([reply_key]):
                break
        else:
            _give_up(store, members, own, timeout)
        reply = json.loads(store.get(reply_key))
    finally:
        store.delete_key(_request_key(rank))
        store.delete_key(reply_key)
    if "difference" in reply:
        raise LayoutError(reply["difference"])
    if "absence" in reply:
        raise GroupError(reply["absence"])
    return str(reply["name"])


def withdraw(store: Store, rank: int) -> None:
    """Take back the open request of `rank`, if it has one. A thread that waits on it raises."""
    if requests := _posted(store, [rank]):
        _reply(store, requests, {"absence": f"Rank {rank} stopped waiting for the other members."})


def polls(seconds: float) -> Iterator[None]:
    """Yield until `seconds` have passed: often at first, then sparing the store."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.0005 + waited / 20, 0.25))
        yield


def spans(ranks: Iterable[int]) -> list[list[int]]:
    """Runs of consecutive ranks as [first, last], so that a large layout is a small message."""
    if isinstance(ranks, range) and ranks.step == 1:
        return [[ranks[0], ranks[-1]]]
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def describe_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a person would write them: '0-3, 7'."""
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans(ranks))


def _request_key(rank: int) -> str:
    return f"pgkit/request/{rank}"


def _reply_key(request: _Request) -> str:
    return f"pgkit/reply/{request['id']}"


def _members_of(request: _Request) -> set[int]:
    return set(itertools.chain(*(range(first, last + 1) for first, last in request["members"])))


def _read(store: Store, ranks: Sequence[int]) -> dict[int, _Request]:
    """A request that another chair deletes meanwhile reads as empty, and is left out."""
    values = store.multi_get([_request_key(rank) for rank in ranks])
    return {rank: json.loads(value) for rank, value in zip(ranks, values, strict=True) if value}


def _posted(store: Store, ranks: Iterable[int]) -> dict[int, _Request]:
    """The requests that are there now. Unlike `get`, `compare_set` does not wait for a key."""
    values = {rank: store.compare_set(_request_key(rank), "absent", "") for rank in ranks}
    return {rank: json.loads(value) for rank, value in values.items() if value.startswith(b"{")}


def _reply(store: Store, requests: Mapping[int, _Request], reply: Mapping[str, str]) -> None:
    for rank in requests:
        store.delete_key(_request_key(rank))
    keys = [_reply_key(request) for request in requests.values()]
    store.multi_set(keys, [json.dumps(reply)] * len(keys))  # type: ignore[attr-defined]


def _chair(store: Store, members: Sequence[int], own: _Request) -> None:
    """Reply to everyone if all have come, or if they are waiting for each other in vain."""
    if not store.check([_request_key(rank) for rank in members]):
        return
    requests = _read(store, members)
    here = {rank for rank, request in requests.items() if request["members"] == own["members"]}
    if len(here) < len(members):
        # A member may first have business with other ranks. It is stuck only if it needs one of us.
        elsewhere = (_members_of(request) for rank, request in requests.items() if rank not in here)
        stuck = [others for others in elsewhere if others & here]
        if not stuck or requests != _posted(store, members):
            return
        concerned = sorted(set(members).union(*stuck))
        for _ in polls(_STRAGGLER_SECONDS):
            if store.check([_request_key(rank) for rank in concerned]):
                break
        requests = _posted(store, concerned)
    difference = _difference(requests)
    _reply(store, requests, {"difference": difference} if difference else {"name": own["id"]})


def _give_up(store: Store, members: Sequence[int], own: _Request, timeout: timedelta) -> None:
    """Tell all who are waiting which ranks did not come."""
    posted = _posted(store, members)
    here = {
        rank: request for rank, request in posted.items() if request["members"] == own["members"]
    }
    if len(here) == len(members) or own["id"] not in [request["id"] for request in here.values()]:
        return  # all came just now, or another member gave up first: a reply is on its way
    absent = describe_ranks(rank for rank in members if rank not in here)
    message = (
        f"Ranks {absent} did not join ranks {describe_ranks(here)} within "
        f"{timeout.total_seconds():g} s. Every member must make this call with the same layout, "
        "and ranks that belong to several collections must create them in the same order."
    )
    _reply(store, here, {"absence": message})


def _difference(requests: Mapping[int, _Request]) -> str | None:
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
