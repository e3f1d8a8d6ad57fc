"""A witnessed run in which processes die and new ones take their ranks.

A new process has only the launcher's variables, and waits for the end of the one before it. So that
the run does not finish first, a shrunken one holds each step until some joiner has connected.
"""

import fcntl
import functools
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import attrs
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pgkit import Layout, PgkitError
from pgkit.collections.collective import Collective
from pgkit.recovery import ResilientTrainer, joining, replica
from pgkit.recovery.membership import Membership
from pgkit.testing import run_ranks
from tests.recovery import faults

STEPS = 14  # a join, or a failed one, takes two
OF_A_JOIN = ("connect", "roll call", "build", "transfer")
OF_A_JOINER = ("rehearsal", "connected", *OF_A_JOIN)
OPTIONS = {"dp_cp": {"gloo": True}}
_COLD = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer).train(), sys.stdout.buffer)"


@attrs.frozen
class Life:
    """One process. It starts once those numbered in `after` have ended.

    Attributes:
        dies_in: A moment of a join, or the number of a step.
        mistake: What it does unlike the others.
        twin: The process that it lets start when it connects, and then waits for.
        is_cold: Whether it is a new interpreter, which has imported nothing.
    """

    rank: int
    after: tuple[int, ...] = ()
    dies_in: str | int | None = None
    mistake: str | None = None
    twin: int | None = None
    is_cold: bool = False


@attrs.frozen
class Story:
    """`lives` begin with the first processes, by rank. `build` has more for `faults.build`.

    Attributes:
        makes_world: Whether the first processes call `init_process_group` themselves.
    """

    layout: Layout
    lives: tuple[Life, ...]
    build: dict = attrs.Factory(dict)
    steps_a_call: int = STEPS
    makes_world: bool = False
    spares: tuple[int, ...] = ()
    ends_on: Layout = attrs.Factory(lambda self: self.layout, takes_self=True)

    @property
    def world_size(self):
        return self.layout.world_size + len(self.spares)

    @classmethod
    def of(cls, layout, deaths, **fields):
        """`deaths` has, by rank, where each of its processes dies. One more then stays alive."""
        lives = [Life(rank, dies_in=deaths.get(rank, [None])[0]) for rank in layout.ranks]
        for rank, moments in deaths.items():
            before = rank
            for moment in [*moments[1:], None]:
                lives.append(Life(rank, (before,), moment))
                before = len(lives) - 1
        return cls(layout, tuple(lives), **fields)


@attrs.define
class Outcome:
    losses: dict[int, float] = attrs.Factory(dict)
    times: dict[int, float] = attrs.Factory(dict)
    lost: list[int] = attrs.Factory(list)
    recoveries: tuple = ()
    layout: Layout | None = None
    audit: object = None
    error: str | None = None


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def before_each_call(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


class Process:
    """The user's script, and the faults that strike it."""

    def __init__(self, story, directory, number):
        self.story, self.directory, self.number = story, Path(directory), number
        self.life, self.outcome = story.lives[number], Outcome()
        self.trainer = self.witness = None
        self.is_new, self.is_joining = number >= story.world_size, False

    def await_end(self, number):
        wait_for((self.directory / f"started-{number}").exists)
        with (self.directory / f"alive-{number}").open() as alive:
            fcntl.flock(alive, fcntl.LOCK_SH)

    def held(self, rank):
        return self.directory / f"held-{rank}-on-layout-{len(self.trainer._run.layouts)}"

    def chance(self, moment):
        if moment == self.life.dies_in:
            (self.directory / f"struck-{self.number}").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_connect(self):
        if threading.current_thread() is threading.main_thread():
            return
        if self.life.twin:
            (self.directory / f"go-{self.life.twin}").touch()
            self.await_end(self.life.twin)
        if self.life.dies_in == "connect" and not self.is_new:
            # A death while the members' own thread connects would cost them a timeout.
            wait_for(lambda: all(self.held(rank).exists() for rank in self.trainer.layout.ranks))
        self.chance("connect")

    def set_traps(self):
        def in_a_join(moment):
            return lambda: self.is_joining and self.chance(moment)

        def on_log(record):
            if "is connected" in record.getMessage():
                self.chance("connected")

        before_each_call(c10d, "_new_process_group_helper", self.on_connect)
        before_each_call(Membership, "admit", lambda: setattr(self, "is_joining", True))
        before_each_call(Membership, "roll_call", in_a_join("roll call"))
        before_each_call(replica, "move_shards", in_a_join("transfer"))
        logging.getLogger("pgkit.recovery").setLevel(logging.INFO)
        logging.getLogger("pgkit.recovery").addFilter(on_log)

    def build(self, groups):
        mistake, options = self.life.mistake, dict(self.story.build)
        if dist.get_backend(groups.tp) == "fake":
            self.chance("rehearsal")
        else:
            Collective.of(groups).maxima("finish connecting", tuple)
            if self.is_joining:
                self.chance("build")
            if mistake == "bug":
                raise KeyError("typo")
        assert groups.dp_cp_gloo is not None
        options |= {"model": {"layers": 4}, "optimizer": {"optimizer": {"adam_beta2": 0.9}}}.get(
            mistake, {}
        )
        *built, self.witness = faults.build(groups, steps=STEPS, **options)
        return tuple(built)

    def batches(self, step):
        run, self.is_joining = self.trainer._run, False
        if isinstance(self.life.dies_in, int) and step >= self.life.dies_in:
            self.chance(self.life.dies_in)
        if self.trainer.layout.world_size < self.story.layout.world_size:
            self.held(self.life.rank).touch()
            wait_for(lambda: run._door.ready_offer() or run._membership.interrupted)
        ids = self.witness.allocate(faults.SAMPLES, optimizer=self.trainer.optimizer)
        return faults.batch_with_ids(0 if self.life.mistake == "data" else step, ids)

    def after_step(self, step, result):
        if self.life.mistake == "logging":
            raise KeyError("set at step 0")
        self.outcome.losses[step], self.outcome.times[step] = result.loss, time.monotonic()
        if step == STEPS - 1:
            self.outcome.audit = self.witness.audit(range(STEPS * faults.SAMPLES))

    def train(self):
        story, outcome, layout = self.story, self.outcome, self.story.layout
        self.set_traps()
        if story.makes_world and not self.is_new:
            dist.init_process_group("gloo")
        if self.life.mistake == "layout":
            layout = Layout(layout.world_size, pp=layout.world_size)
        checkpoints = self.directory / "checkpoints"
        given = {"save_every": 5, "timeout": 300, "options": OPTIONS, "spares": story.spares}
        try:
            with ResilientTrainer(layout, self.build, checkpoints, **given) as self.trainer:
                for until in [*range(story.steps_a_call, STEPS, story.steps_a_call), STEPS]:
                    self.trainer.train(
                        self.batches,
                        until - (self.life.mistake == "until"),
                        after_step=self.after_step,
                        on_rank_lost=lambda error: outcome.lost.extend(error.ranks),
                    )
                    assert self.trainer.iteration == until
                outcome.recoveries, outcome.layout = self.trainer.recoveries, self.trainer.layout
        except (PgkitError, KeyError) as error:
            if not self.life.mistake:
                raise
            outcome.error = f"{type(error).__name__}: {error}"
        return outcome

    def live(self):
        os.environ.update(RANK=str(self.life.rank), WORLD_SIZE=str(self.story.world_size))
        with (self.directory / f"alive-{self.number}").open("w") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            (self.directory / f"started-{self.number}").touch()
            for number in self.life.after:
                self.await_end(number)
            if self.life.mistake == "twin":
                joining._SILENT_SECONDS = 300  # or a slow twin would lose its seat to this one
                wait_for((self.directory / f"go-{self.number}").exists)
            if not self.life.is_cold:
                return self.train()
            command, own = [sys.executable, "-c", _COLD], pickle.dumps(self)
            return pickle.loads(subprocess.check_output(command, input=own))


def _live(story, directory):
    return Process(story, directory, int(os.environ["RANK"])).live()


@functools.cache
def _expected(options):
    return run_ranks(faults.train_plainly, 1, STEPS, pickle.loads(options))[0]


def run_and_check(story, directory):
    """Assert that the run grew back and is the unbroken one. Returns each process's outcome."""
    doomed = [number for number, life in enumerate(story.lives) if life.dies_in is not None]
    outcomes = run_ranks(
        _live, len(story.lives), story, directory, backend=None, expendable=doomed, timeout=290
    )
    assert all(Path(directory, f"struck-{number}").exists() for number in doomed)
    finishers = [outcome for outcome in outcomes if outcome and not outcome.error]
    assert [outcome.layout for outcome in finishers] == [story.ends_on] * story.layout.world_size
    expected = _expected(pickle.dumps(story.build))
    for outcome in finishers:
        assert outcome.audit.ok, outcome.audit
        assert max(abs(loss - expected[step]) for step, loss in outcome.losses.items()) <= 1e-5
    return outcomes
