"""How the doctor's ranks reach torch's store and meet there, with a limit on every wait."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Self, TypeVar

import attrs
import torch.distributed as dist

from pgkit.arguments import Json
from pgkit.errors import ConfigError
from pgkit.meeting.board import Board, Generation, wait_for_count

T = TypeVar("T")

_FAREWELL_SECONDS = 5.0
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@attrs.frozen
class RankEnvironment:
    """This process's place in the job, from the variables that `torchrun` sets."""

    rank: int
    world_size: int
    address: str
    port: int
    local_rank: int | None
    agent_hosts_store: bool
    attempt: str

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        if unset := [name for name in _VARIABLES if not environment.get(name)]:
            raise ConfigError(
                f"The environment lacks {', '.join(unset)}. Run this under torchrun, set "
                f"{', '.join(_VARIABLES)} on each rank, or pass --nproc N to use local ranks."
            )

        def number(name: str, allowed: range) -> int:
            value = environment[name].strip()
            if not (value.isdecimal() and len(value) < 10 and int(value) in allowed):
                raise ConfigError(f"{name}={value!r}: give {allowed[0]} to {allowed[-1]}.")
            return int(value)

        ranks = range(number("WORLD_SIZE", range(1, 2**20 + 1)))
        return cls(
            number("RANK", ranks),
            len(ranks),
            environment["MASTER_ADDR"],
            number("MASTER_PORT", range(1, 2**16)),
            number("LOCAL_RANK", ranks) if environment.get("LOCAL_RANK") else None,
            environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            environment.get("TORCHELASTIC_RESTART_COUNT", "0"),
        )

    @property
    def hosts_store(self) -> bool:
        return self.rank == 0 and not self.agent_hosts_store


def within(seconds: float, work: Callable[[], T]) -> T:
    """Return `work()`, or raise `TimeoutError`. torch's own timeouts do not cover every wait."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        atexit.register(_exit_at_once)
        raise TimeoutError(f"still waiting after {seconds:g} s")
    return outcome.result()


def _exit_at_once() -> None:
    """Python may abort if it shuts down around a thread that is stuck inside torch."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


class Meetings:
    """One meeting for each step. A lost or frozen store raises `DistError` or `TimeoutError`."""

    def __init__(self, env: RankEnvironment, timeout: float) -> None:
        self._env, self._timeout = env, timeout
        store = within(timeout, self._connect)
        # An agent's store outlives a run, and the job may check another layout next.
        self._run = within(timeout, lambda: Generation(store, f"pgkit/doctor/{env.attempt}"))
        self._store = self._run.store

    def _connect(self) -> dist.Store:
        return dist.TCPStore(
            self._env.address,
            self._env.port,
            is_master=self._env.hosts_store,
            timeout=timedelta(seconds=3 * self._timeout),  # on timing out, torch logs a C++ stack
            wait_for_workers=False,
        )

    def store_for_groups(self) -> dist.Store:
        """On a connection of its own, so that a rank stuck in it can still come to a meeting."""
        return dist.PrefixStore("world", self._store.clone())  # type: ignore[attr-defined]

    def meet(
        self, topic: str, note: Json, judge: Callable[[list[Json]], Json], deadline: float
    ) -> Json | None:
        """The verdict, or `None` if it was given before this rank came. `deadline` is monotonic."""
        seconds = max(deadline - time.monotonic(), 0)
        note = {**note, "rank": self._env.rank, "world_size": self._env.world_size}
        board = Board(self._store, topic)

        def meet() -> Json | None:
            if board.verdict() is not None:
                return None
            return board.meet(
                note,
                lambda notes: judge(sorted(notes, key=lambda each: each["rank"])),
                size=self._env.world_size,
                seconds=seconds,
                is_complete=lambda notes: not absent_ranks(notes),
            )

        return within(seconds + self._timeout, meet)

    def part(self, present: int) -> None:
        """Wait for the others: torchrun ends them when one fails, and rank 0 may hold the store."""

        def leave() -> None:
            self._store.add("printed", 1)
            wait_for_count(self._store, "printed", present, _FAREWELL_SECONDS)
            self._run.end()
            self._store.add("left", 1)
            if self._env.hosts_store:
                wait_for_count(self._store, "left", present, _FAREWELL_SECONDS)

        with contextlib.suppress(dist.DistError, TimeoutError):
            within(3 * _FAREWELL_SECONDS, leave)


def absent_ranks(notes: list[Json]) -> list[int]:
    """The ranks that anybody expects, and that posted no note."""
    expected = range(max(note["world_size"] for note in notes))
    return sorted(set(expected) - {note["rank"] for note in notes})
