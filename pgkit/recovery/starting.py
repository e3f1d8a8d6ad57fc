"""Begin a run with the other ranks, or find the one that they are in.

The store may hold the keys of processes that have ended, and keys cannot say whether a run lives.
So a process waits for the others to begin one, and meanwhile watches the last run's pulse.
"""

import json
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from pgkit.collections.backends import backend_of, gpu_to_bind, is_fake, is_nccl
from pgkit.errors import ConfigError, absence_error
from pgkit.layout.ranks import describe_ranks
from pgkit.meeting.board import is_plain
from pgkit.meeting.lobby import invitations, invite
from pgkit.recovery.errors import RecoveryError
from pgkit.recovery.roster import Roster, read
from pgkit.upstream.torch import aborting, internals
from pgkit.upstream.torch.lone_world import make_lone_world

# Starting takes as long as torch allows, however short the timeout of a step is.
START_TIMEOUT: timedelta = dist.default_pg_timeout
_LEAST_SILENCE_SECONDS = 60.0
_RUN_OF, _WORLD_OF = "pgkit/recovery/run of", "pgkit/recovery/world of"

own_runs: set[str] = set()  # the names of those that this process has been in


def prepare_world(backend: str | None, timeout: float = 0.0) -> None:
    """Make the default group if there is none, and let this process survive NCCL's errors."""
    if not dist.is_initialized():
        backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
        if is_nccl(backend):
            aborting.outlive_nccl_errors()
        _join_world(backend, timeout)
        return
    if is_nccl(backend_of()) and aborting.nccl_dumps_on_timeout():
        logging.getLogger("pgkit.recovery").warning(
            "torch will end this process some minutes after an NCCL timeout. Set "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=0 before init_process_group, or let the trainer call that."
        )
    if is_nccl(backend or backend_of()):
        aborting.outlive_nccl_errors()


def require_real_peers(ranks: Sequence[int]) -> None:
    """Refuse a world in which the ranks could not regroup."""
    if len(ranks) > 1 and is_fake(backend_of()):
        raise ConfigError(
            "The default group's backend is torch's fake one, so no other rank will come. "
            "Call train_step yourself, or use gloo or NCCL."
        )
    if is_plain(internals.default_store()):
        raise ConfigError(
            "Ranks regroup with calls that only torch's TCPStore, FileStore and HashStore have. "
            "Give init_process_group one of those as store=, or an init_method."
        )


def find_run(ranks: Sequence[int], timeout: float) -> tuple[str, bool]:
    """The name of this rank's run, and whether it is under way already."""
    store, rank = internals.default_store(), dist.get_rank()
    lookout = _Lookout(rank, timeout)
    name = _fresh_name(store, rank, ranks, lambda: lookout.sees_run(store))
    return name or lookout.found, name is None


def advertise(name: str, ranks: Sequence[int]) -> None:
    """Let later processes of `ranks` find the run, also those that have no default group."""
    world = root = internals.default_store()
    for rank in ranks:
        world.set(f"{_RUN_OF} {rank}", name)
    while isinstance(root, PrefixStore):
        root = root.underlying_store
    if isinstance(root, dist.TCPStore):
        world.set(mark := uuid.uuid4().hex, "")  # a `PrefixStore` does not tell its prefix
        key = next(key for key in root.list_keys() if key.endswith(mark))
        address = json.dumps([key.removesuffix(f"/{mark}"), dist.get_backend()])
        for rank in ranks:
            root.set(f"{_WORLD_OF} {rank}", address)


def ended_error(rank: int) -> RecoveryError:
    return RecoveryError(
        f"The run has ended or fallen silent, so rank {rank} cannot join it. To go on from its "
        "last checkpoint, start all ranks again on a new store."
    )


def _join_world(backend: str, timeout: float) -> None:
    """`init_process_group` from the environment, under a prefix that no earlier attempt used.

    `torchrun` keeps its store across restarts, where gloo would find the addresses of dead ranks.
    Its restart count cannot be the prefix, because each node counts for itself.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
    lookout, key = _Lookout(rank, timeout), f"{_WORLD_OF} {rank}"

    def sees_run() -> bool:
        address = read(store, key)
        return address is not None and lookout.sees_run(PrefixStore(json.loads(address)[0], store))

    if name := _fresh_name(store, rank, range(world_size), sees_run):
        world, gpu = PrefixStore(name, store), gpu_to_bind(backend)
        dist.init_process_group(
            backend, store=world, rank=rank, world_size=world_size, device_id=gpu
        )
    else:
        prefix, backend = json.loads(store.get(key))
        make_lone_world(PrefixStore(prefix, store), rank, world_size, backend)


def _fresh_name(
    store: Store, rank: int, ranks: Sequence[int], sees_run: Callable[[], bool]
) -> str | None:
    """Wait for all `ranks`, and return a new name that they share. `None` once it `sees_run`."""
    lobby, seconds = PrefixStore("pgkit/recovery", store), START_TIMEOUT.total_seconds()
    if rank == min(ranks):
        guests = (str(each) for each in ranks if each != rank)
        name, absent = invite(lobby, guests, seconds, is_off=sees_run)
        if not absent:
            lobby.set(f"{name}/complete", "")
            return f"pgkit.recovery.{name}"
    else:
        names = set()  # the leader of an attempt that is being ended may answer too
        for (latest,) in invitations(lobby, str(rank), seconds, sees_run):
            names.add(latest)
            for name in names:
                if lobby.check([f"{name}/complete"]):
                    return f"pgkit.recovery.{name}"
    if sees_run():
        return None
    raise absence_error(
        f"Not all of ranks {describe_ranks(ranks)} came within {START_TIMEOUT}. "
        "Each of the layout's ranks and each spare must make the trainer."
    )


class _Lookout:
    """Watches the last run that had `rank`. `found` is its name, once it is seen to live."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._patience = rank, max(timeout, _LEAST_SILENCE_SECONDS)
        self._first_looks: dict[str, tuple[int, float]] = {}
        self.found = ""

    def sees_run(self, world: Store) -> bool:
        name = read(world, f"{_RUN_OF} {self._rank}")
        if self.found or name is None or name in own_runs:
            return bool(self.found)
        run, now = PrefixStore(name, world), time.monotonic()
        pulse = run.add("pulse", 0)
        first, since = self._first_looks.setdefault(name, (pulse, now))
        if pulse != first:
            self.found = name
        elif dist.is_torchelastic_launched():  # which starts all ranks again on one store
            return False
        elif now - since > self._patience or Roster.all_of(run)[-1].is_finished():
            raise ended_error(self._rank)
        return bool(self.found)
