"""A board and a lobby, with threads for members."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import HashStore, Store

from pgkit import GroupError
from pgkit.meeting import board
from pgkit.meeting.agreement import agree
from pgkit.meeting.board import Board, Generation
from pgkit.meeting.lobby import invitations, invite


class PlainStore(Store):
    def __init__(self):
        super().__init__()
        self.inner = HashStore()

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)


def on_threads(work, members):
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(work, members))


@pytest.mark.parametrize("kind", [HashStore, PlainStore])
def test_members_that_come_around_the_deadline_get_one_verdict(kind):
    store = kind()

    def attend(rank):
        time.sleep(rank / 200)
        return Board(store, "topic").meet(rank, lambda _: rank, size=8, seconds=0.01)

    assert len(set(on_threads(attend, range(8)))) == 1
    assert sorted(Board(store, "topic").notes()) == [*range(8)]


@pytest.mark.parametrize("kind", [HashStore, PlainStore])
def test_a_generation_ends_once_however_many_end_it(kind):
    store = kind()
    first, slow = Generation(store, "runs"), Generation(store, "runs")
    first.store.add("visits", 1)
    first.end()
    assert Generation(store, "runs").store.add("visits", 5) == 5
    slow.end()
    assert Generation(store, "runs").store.add("visits", 0) == 5


def test_members_agree_again_and_again_on_a_plain_store():
    store, timeout = PlainStore(), timedelta(seconds=20)
    with pytest.raises(GroupError, match="Ranks 1-2 did not join ranks 0"):
        agree(store, 0, range(3), {}, timedelta(0))
    names = on_threads(lambda r: [agree(store, r, range(3), {}, timeout) for _ in "abc"], range(3))
    assert names[0] == names[1] == names[2]
    assert len(set(names[0])) == 3


def test_nobody_waits_for_ever_for_a_judge_that_died_on_a_plain_store(monkeypatch):
    monkeypatch.setattr(board, "_REPLY_SECONDS", 0.01)
    store = PlainStore()
    with pytest.raises(ZeroDivisionError):
        Board(store, "topic").meet(0, lambda _: 1 / 0, size=2, seconds=0)
    with pytest.raises(TimeoutError):
        Board(store, "topic").meet(1, len, size=2, seconds=0)


def test_a_guest_that_has_ended_is_absent_from_the_next_invitation():
    store = HashStore()
    with ThreadPoolExecutor() as pool:
        guest = pool.submit(next, invitations(store, "guest", 20))
        name, absent = invite(store, ["guest"], 20, "details")
    assert (guest.result(), absent) == ([name, "details"], [])
    assert invite(store, ["guest"], 0.01)[1] == ["guest"]
    assert not list(invitations(store, "guest", 0.01))
