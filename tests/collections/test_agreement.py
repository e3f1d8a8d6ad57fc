"""The meeting in the store, with threads for ranks and drawn delays before each store call."""

import functools
import json
import random
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import FileStore, PrefixStore, TCPStore

from pgkit import GroupError, PgkitError
from pgkit.layout.ranks import describe_ranks
from pgkit.meeting import agreement, board
from pgkit.meeting.agreement import agree, withdraw

pytestmark = pytest.mark.newest
LONG, SHORT = timedelta(seconds=20), timedelta(seconds=0.01)
seeds = st.integers(0, 2**32)


@functools.cache
def tcp_store():
    """One connection for all threads, so a call that waited for a key would stall them all."""
    store = TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    store.set_timeout(timedelta(seconds=5))
    return store


def new_store():
    return PrefixStore(uuid.uuid4().hex, tcp_store())


@pytest.fixture(autouse=True)
def clients_count_as_torchs_stores(monkeypatch):
    monkeypatch.setattr(agreement, "is_plain", lambda _: False)


class Client:
    """A real store that runs `before(call)` ahead of each call."""

    def __init__(self, store, before):
        self.store, self.before = store, before

    def __getattr__(self, call):
        self.before(call)
        return getattr(self.store, call)


def on_threads(store, ranks, seed, script, together=False):
    """Each rank's `script(meet, rank)`. With `together`, nobody goes on until all have posted."""
    posted = threading.Barrier(len(ranks) if together else 1)

    def run(rank):
        delays, calls = random.Random(f"{seed}/{rank}"), []

        def dawdle(call):
            if calls == ["set"]:
                posted.wait()
            calls.append(call)
            time.sleep(delays.choice([0, 0, 0, 0.001, 0.005]))

        client = Client(store, dawdle)

        def meet(members, timeout=LONG, **terms):
            try:
                return agree(client, rank, members, terms, timeout)
            except PgkitError as error:
                return f"{type(error).__name__}: {error}"

        return script(meet, rank)

    with ThreadPoolExecutor(len(ranks)) as pool:
        return dict(zip(ranks, pool.map(run, ranks), strict=True))


@settings(max_examples=25)
@given(st.sets(st.integers(0, 5), min_size=2, max_size=5).map(sorted), seeds)
def test_members_that_time_out_together_name_the_absent_and_leave_no_key(present, seed):
    store = new_store()
    told = on_threads(store, present, seed, lambda meet, _: meet(range(6), SHORT), together=True)
    absent = describe_ranks(sorted(set(range(6)) - set(present)))
    expected = f"GroupError: Ranks {absent} did not join ranks {describe_ranks(present)} within"
    assert all(message.startswith(expected) for message in told.values()), told
    assert store.list_keys() == []


@settings(max_examples=15)
@given(seeds)
def test_a_slow_member_does_not_spoil_the_second_try_of_the_others(seed):
    store, failed = new_store(), threading.Event()

    def script(meet, rank):
        first = meet(range(4), SHORT)
        failed.set()
        return first, meet(range(4))

    def latecomer():
        failed.wait()
        return agree(store, 3, range(4), {}, LONG)

    with ThreadPoolExecutor() as pool:
        name = pool.submit(latecomer)
        told = on_threads(store, [0, 1, 2], seed, script, together=True)
    assert all("Ranks 3 did not join" in first for first, _ in told.values()), told
    assert {second for _, second in told.values()} == {name.result()}
    assert store.list_keys() == []


@settings(max_examples=15)
@given(st.lists(st.sets(st.integers(0, 4), min_size=2), min_size=2, max_size=6), seeds)
def test_overlapping_meetings_held_in_one_order_each_get_their_own_name(meetings, seed):
    store = new_store()

    def script(meet, rank):
        return {n: meet(members) for n, members in enumerate(meetings) if rank in members}

    told = on_threads(store, range(5), seed, script)
    names = {(n, name) for by_meeting in told.values() for n, name in by_meeting.items()}
    assert len(names) == len({name for _, name in names}) == len(meetings), told
    assert all(re.fullmatch("[0-9a-f]{32}", name) for _, name in names), told
    assert store.list_keys() == []


@settings(max_examples=15)
@given(seeds)
def test_two_lowest_members_that_both_see_a_deadlock_answer_each_rank_once(seed):
    store, wanted = new_store(), {0: [0, 1, 2], 1: [1, 2], 2: [0, 1, 2]}
    told = on_threads(store, range(3), seed, lambda meet, rank: meet(wanted[rank]), together=True)
    assert all(message.startswith("LayoutError") for message in told.values()), told
    assert store.list_keys() == []


def test_a_file_store_serves_too(tmp_path):
    store = FileStore(str(tmp_path / "store"))
    told = on_threads(store, [1, 2], 0, lambda meet, _: meet(range(3), SHORT), together=True)
    assert all("Ranks 0 did not join" in message for message in told.values()), told
    names = set(on_threads(store, range(3), 0, lambda meet, _: meet(range(3))).values())
    assert [bool(re.fullmatch("[0-9a-f]{32}", name)) for name in names] == [True]


@pytest.mark.parametrize("withdrawn", [False, True])
def test_nobody_waits_for_ever_for_a_member_that_froze_while_answering(monkeypatch, withdrawn):
    monkeypatch.setattr(board, "_REPLY_SECONDS", 0.05)
    store, frozen, thawed = new_store(), threading.Event(), threading.Event()

    def freeze(call):
        if call == "multi_set":
            frozen.set()
            thawed.wait()

    def once_frozen(call):
        if call != "set":
            frozen.wait()
            if withdrawn:
                withdraw(store, 1)

    with ThreadPoolExecutor() as pool:
        pool.submit(agree, Client(store, freeze), 0, [0, 1], {}, LONG)
        try:
            with pytest.raises(GroupError, match="stopped waiting" if withdrawn else "fell silent"):
                agree(Client(store, once_frozen), 1, [0, 1], {}, SHORT)
        finally:
            thawed.set()


@settings(max_examples=40)
@given(st.floats(0, 0.03), seeds)
def test_a_member_that_comes_at_the_deadline_is_met_by_all_or_by_none(lateness, seed):
    store = new_store()

    def script(meet, rank):
        time.sleep(0 if rank else lateness)
        return meet(range(4), SHORT)

    told = on_threads(store, range(4), seed, script).values()
    assert len(set(told)) == 1 or all(each.startswith("GroupError") for each in told), told
    assert store.list_keys() == []


@settings(max_examples=25)
@given(seeds)
def test_withdrawing_again_and_again_leaves_no_key(seed):
    store, delays = new_store(), random.Random(seed)
    watcher = Client(store, lambda _: time.sleep(delays.choice([0, 0, 0.003])))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(agree, store, 1, [0, 1], {}, LONG)
        while not waiting.done():
            withdraw(watcher, 1)
    assert "Rank 1 stopped waiting" in str(waiting.exception())
    assert store.list_keys() == []


def test_a_member_that_died_while_waiting_is_named_at_the_next_try():
    store = new_store()
    store.set("pgkit/request/0", json.dumps({"id": "dead", "members": [[0, 3]], "terms": {}}))
    for present, absent in ([1, 2], 3), ([1, 2, 3], 0):
        told = on_threads(store, present, 0, lambda meet, _: meet(range(4), SHORT), together=True)
        assert all(f"Ranks {absent} did not join" in message for message in told.values()), told


def test_hundreds_that_time_out_together_all_name_the_absent():
    store, present = new_store(), range(200, 400)
    told = on_threads(store, present, 0, lambda meet, _: meet(range(400), SHORT), together=True)
    assert all("Ranks 0-199 did not join ranks 200-399" in message for message in told.values())
    assert store.list_keys() == []
