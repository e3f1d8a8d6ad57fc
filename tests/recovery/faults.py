"""A tiny witnessed run, faults to strike it with, and the same run without faults or a trainer."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import attrs
import torch
import torch.distributed as dist
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from pgkit import Layout, ProcessGroupCollection
from pgkit.recovery import EvictedError, ResilientTrainer
from pgkit.testing import run_ranks
from pgkit.training import get_model, get_optimizer, train_step, unwrap_model, wrap_model
from pgkit.upstream.megatron.wrappers import inner_optimizers
from pgkit.witness import install_witness
from tests import models

STEPS, SAVE_EVERY = 5, 2
SHAPES = ((2, 16),) * 4
SAMPLES = 8  # in a step
MOMENTS = ("forward", "backward", "optimizer step", "save")
LONGEST_DELAY = {"forward": 1, "backward": 1, "optimizer step": 1, "save": 5}


@attrs.frozen
class Fault:
    """`rank` is killed or frozen in `step`, or in the first later one that it takes part in.

    Attributes:
        moment: One of `MOMENTS`; or "build" or "connect", in the first recovery.
        delay: How many chances to let pass first: microbatches, hooks, or a save's messages.
    """

    rank: int
    step: int
    moment: str
    kind: str = "kill"
    delay: int = 0


@attrs.frozen
class Scenario:
    layout: Layout
    faults: tuple[Fault, ...] = ()
    distributed_optimizer: bool = False
    moe: bool = False
    layers: int = 2
    spares: tuple[int, ...] = ()
    use_every_rank: bool = False
    timeout: float = 60.0


@attrs.define
class Outcome:
    """What one rank saw. `resumed` has the time at which training went on, by who was lost."""

    losses: dict[int, float] = attrs.Factory(dict)
    lost: list[tuple[int, ...]] = attrs.Factory(list)
    steps: list[int] = attrs.Factory(list)
    resumed: dict[tuple[int, ...], float] = attrs.Factory(dict)
    recoveries: tuple = ()
    audit: object = None
    iteration: int = 0
    is_spare: bool = False
    groups_left: int = 0  # of the layouts before the last
    evicted: bool = False


class Saboteur:
    """Strikes this process at its fault's moment, and leaves the time in a file."""

    def __init__(self, faults, directory):
        self.faults, self.directory, self.step, self.chances = faults, Path(directory), -1, 0

    def chance(self, moment):
        for fault in self.faults:
            due = (fault.rank, fault.moment) == (dist.get_rank(), moment)
            if due and self.step >= fault.step and not self.record().exists():
                self.chances += 1
                if self.chances > fault.delay:
                    self.record().write_text(f"{time.time()} {os.getpid()}")
                    os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)

    def record(self):
        return self.directory / f"struck-{dist.get_rank()}"

    def hook(self, model, optimizer):
        def in_forward(module, args, output):
            self.chance("forward")
            output.register_hook(lambda _: self.chance("backward"))

        for chunk in unwrap_model(model):
            chunk.decoder.register_forward_hook(in_forward)
        torch_optimizer = inner_optimizers(optimizer)[0].optimizer
        torch_optimizer.register_step_pre_hook(lambda *_: self.chance("optimizer step"))
        torch_optimizer.register_step_post_hook(lambda *_: self.chance("optimizer step"))

    def watch_calls(self, moment, names):
        def on_call(frame, event, argument):
            if event == "call" and frame.f_code.co_name in names:
                self.chance(moment)

        if any((f.rank, f.moment) == (dist.get_rank(), moment) for f in self.faults):
            sys.setprofile(on_call)


def struck(directory):
    """The time and the process id of each fault so far, by rank."""
    records = {path.name: path.read_text().split() for path in Path(directory).glob("struck-*")}
    return {int(name[7:]): (float(at), int(pid)) for name, (at, pid) in records.items()}


def build(
    groups,
    *,
    moe=False,
    layers=2,
    distributed_optimizer=False,
    overlap=False,
    steps=STEPS,
    config=None,
    optimizer=None,
):
    groups.rng.seed(7)
    settings = (models.MOE if moe else {}) | (config or {})
    config = models.tiny_config(groups.layout, num_layers=layers, **settings)
    model = get_model(models.provider(config), wrap_with_ddp=False, groups=groups)
    witness = install_witness(model, 2 * steps * SAMPLES)
    ddp = {"use_distributed_optimizer": distributed_optimizer} | (models.OVERLAP if overlap else {})
    model = wrap_model(model, ddp_config=ddp)
    optimizer = get_optimizer(model, {"lr": 1e-3, "min_lr": 1e-4} | (optimizer or {}))
    scheduler = OptimizerParamScheduler(
        optimizer, 1e-3, 1e-3, 1e-4, 0, steps, "linear", 0.01, 0.01, steps, "constant"
    )
    return model, optimizer, scheduler, witness


def batch_with_ids(step, ids):
    rows = torch.tensor(ids).view(len(SHAPES), -1, 1)
    return [
        microbatch | {"witness_ids": own.expand_as(microbatch["input_ids"])}
        for microbatch, own in zip(models.global_batch(step, SHAPES), rows, strict=True)
    ]


def warm_up():
    """A process's first build and step import much, which a short timeout must not pay for."""
    with ProcessGroupCollection.create(Layout(ranks=[dist.get_rank()])) as groups:
        model, optimizer, *_ = build(groups)
        train_step(model, optimizer, models.global_batch(0, SHAPES))


def survive(scenario, directory, after_recovery=None):
    """The user's loop, on one rank."""
    outcome, saboteur, witness = Outcome(), Saboteur(scenario.faults, directory), None
    used = []
    if scenario.timeout < 10:
        warm_up()

    def build_with_faults(groups):
        nonlocal witness
        saboteur.chance("build")
        used.append(weakref.ref(groups.dp))
        *built, witness = build(
            groups,
            moe=scenario.moe,
            layers=scenario.layers,
            distributed_optimizer=scenario.distributed_optimizer,
        )
        saboteur.hook(*built[:2])
        return tuple(built)

    def batches(step):
        sys.setprofile(None)
        saboteur.step = step
        outcome.resumed.setdefault(outcome.lost[-1] if outcome.lost else (), time.time())
        return batch_with_ids(step, witness.allocate(SAMPLES, optimizer=trainer.optimizer))

    def after_step(step, result):
        outcome.losses[step] = result.loss
        outcome.steps.append(step)
        if after_recovery and trainer.recoveries:
            after_recovery()
        if step == STEPS - 1:
            outcome.audit = witness.audit(range(STEPS * SAMPLES))
        saboteur.watch_calls("save", ["send", "receive"])

    def on_rank_lost(error):
        sys.setprofile(None)
        outcome.lost.append(error.ranks)
        saboteur.watch_calls("connect", ["new_named_group"])

    with ResilientTrainer(
        scenario.layout,
        build_with_faults,
        Path(directory, "checkpoints"),
        save_every=SAVE_EVERY,
        timeout=scenario.timeout,
        spares=scenario.spares,
        fits=(lambda _: True) if scenario.use_every_rank else None,
    ) as trainer:
        try:
            trainer.train(batches, STEPS, after_step=after_step, on_rank_lost=on_rank_lost)
        except EvictedError:
            outcome.evicted = True
        outcome.recoveries, outcome.iteration = trainer.recoveries, trainer.iteration
        outcome.is_spare = trainer.model is None
    outcome.groups_left = sum(group() is not None for group in used[:-1])
    return outcome


def train_plainly(steps, options):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        model, optimizer, scheduler, _ = build(groups, steps=steps, **options)
        losses = []
        for step in range(steps):
            losses.append(train_step(model, optimizer, models.global_batch(step, SHAPES)).loss)
            scheduler.step(1)
        return losses


@functools.cache
def losses_without_faults(moe=False, layers=2):
    return run_ranks(train_plainly, 1, STEPS, {"moe": moe, "layers": layers})[0]


def check(outcomes, moe=False, layers=2):
    """Assert that every sample was trained on once. Returns the largest error of a loss.

    A loaded machine may have a slow rank evicted too. That must not change the result either.
    """
    finishers = [outcome for outcome in outcomes if outcome and not outcome.evicted]
    members = [outcome for outcome in finishers if not outcome.is_spare]
    assert members
    assert {outcome.iteration for outcome in finishers} == {STEPS}
    for member in members:
        assert member.audit.ok, member.audit
        assert STEPS - 1 in member.losses
    expected = losses_without_faults(moe, layers)
    error = max(abs(loss - expected[step]) for o in finishers for step, loss in o.losses.items())
    assert error <= 1e-5
    return error


def run_and_check(scenario, directory):
    """Each rank's outcome, or `None` for those that were struck."""
    world_size = scenario.layout.world_size + len(scenario.spares)
    victims = [fault.rank for fault in scenario.faults]
    outcomes = run_ranks(survive, world_size, scenario, directory, expendable=victims, timeout=170)
    check(outcomes, scenario.moe, scenario.layers)
    return outcomes


def run_under_torchrun(scenario, directory):
    """The outcomes of the processes that `torchrun` starts after the fault."""
    Path(directory, "scenario").write_bytes(pickle.dumps(scenario))
    size = scenario.layout.world_size
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={size}", "-m", "tests.recovery.worker", str(directory)),
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        command, cwd=root, env=environment, stderr=subprocess.PIPE, text=True
    ) as launcher:
        try:
            errors = launcher.communicate(timeout=600)[1]
        finally:
            launcher.terminate()  # it then ends its workers
    assert launcher.returncode == 0, errors
    return [pickle.loads(Path(directory, f"outcome-{rank}").read_bytes()) for rank in range(size)]
