"""Members meet in a store that has only `set`, `get` and `add`, such as one written in Python.

A set of members numbers its meetings. The first to find that all have come, or that time is up,
opens the next meeting and then writes the reply to this one. Such a store cannot delete keys.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from pgkit.collections.agreement import absence, fell_silent, name_in, reply_polls, verdict
from pgkit.layout.ranks import spans
from pgkit.polling import polls


def is_plain(store: Store) -> bool:
    """Whether `store` may lack what `agree` needs. torch passes few calls on to a subclass."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return not isinstance(store, dist.TCPStore | dist.FileStore | dist.HashStore)


def agree_plainly(
    store: Store, rank: int, members: Sequence[int], terms: Mapping[str, object], timeout: timedelta
) -> str:
    """As `agree`, but members who differ in `members` only find each other absent."""
    members, seconds = sorted(members), timeout.total_seconds()
    deadline = time.monotonic() + seconds
    own = {"id": uuid.uuid4().hex, "members": spans(members), "terms": terms}
    series = f"pgkit/meetings/{hashlib.sha256(json.dumps(own['members']).encode()).hexdigest()}"
    meeting = PrefixStore(f"{series}/{store.add(series, 0)}", store)
    meeting.set(f"request/{rank}", json.dumps(own))
    meeting.add(f"here/{rank}", 1)
    meeting.add("count", 1)
    for _ in reply_polls(seconds, members):
        due = meeting.add("count", 0) >= len(members) or time.monotonic() >= deadline
        if due and meeting.add("speaker", 1) == 1:
            store.add(series, 1)
            meeting.set("reply", json.dumps(_reply(meeting, members, seconds)))
            meeting.add("replied", 1)
        if meeting.add("replied", 0):
            return name_in(json.loads(meeting.get("reply")))
    raise fell_silent(rank, members)


def leave_plainly(store: Store, count: int, patience: float) -> None:
    """Wait a moment for all `count` members to leave."""
    store.add("closed", 1)
    for _ in polls(patience):
        if store.add("closed", 0) >= count:
            return


def _reply(meeting: Store, members: Sequence[int], seconds: float) -> dict[str, str]:
    here = [rank for rank in members if meeting.add(f"here/{rank}", 0)]
    if len(here) < len(members):
        return absence(members, here, seconds)
    return verdict({rank: json.loads(meeting.get(f"request/{rank}")) for rank in members})
