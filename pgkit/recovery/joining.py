"""Start on a store that may hold the keys of processes that have ended."""

import logging
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from pgkit.collections.backends import backend_of, gpu_to_bind, is_fake, is_nccl
from pgkit.errors import ConfigError, absence_error
from pgkit.layout.ranks import describe_ranks
from pgkit.meeting.board import is_plain
from pgkit.meeting.lobby import invitations, invite
from pgkit.upstream.torch import aborting, internals

# Starting takes as long as torch allows, however short the timeout of a step is.
START_TIMEOUT: timedelta = dist.default_pg_timeout


def prepare_world(backend: str | None) -> None:
    """Make the default group if there is none, and let this process survive NCCL's errors."""
    if not dist.is_initialized():
        backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
        if is_nccl(backend):
            aborting.outlive_nccl_errors()
        _join_world(backend)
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


def _join_world(backend: str) -> None:
    """`init_process_group` from the environment, under a prefix that no earlier attempt used.

    `torchrun` keeps its store across restarts, where gloo would find the addresses of dead ranks.
    Its restart count cannot be the prefix, because each node counts for itself.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
    store = PrefixStore(fresh_name(store, rank, range(world_size)), store)
    gpu = gpu_to_bind(backend)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=gpu)


def fresh_name(store: Store, rank: int, ranks: Sequence[int]) -> str:
    """Wait for all `ranks`, and return a new name that they share, whatever is in `store`."""
    lobby, seconds = PrefixStore("pgkit/recovery", store), START_TIMEOUT.total_seconds()
    if rank == min(ranks):
        name, absent = invite(lobby, (str(each) for each in ranks if each != rank), seconds)
        if not absent:
            lobby.set(f"{name}/complete", "")
            return f"pgkit.recovery.{name}"
    else:
        names = set()  # the leader of an attempt that is being ended may answer too
        for (latest,) in invitations(lobby, str(rank), seconds):
            names.add(latest)
            for name in names:
                if lobby.check([f"{name}/complete"]):
                    return f"pgkit.recovery.{name}"
    raise absence_error(
        f"Not all of ranks {describe_ranks(ranks)} came within {START_TIMEOUT}. "
        "Each of the layout's ranks and each spare must make the trainer."
    )
