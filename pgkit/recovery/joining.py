"""Start on a store that may hold the keys of processes that have ended."""

import logging
import uuid
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from pgkit.collections.agreement import absence_error
from pgkit.collections.backends import backend_of, is_fake, is_nccl
from pgkit.collections.plain_store import is_plain
from pgkit.errors import ConfigError
from pgkit.layout.ranks import describe_ranks
from pgkit.polling import polls
from pgkit.upstream.torch import aborting, internals

# Starting takes as long as torch allows, however short the timeout of a step is.
START_TIMEOUT: timedelta = dist.default_pg_timeout


def prepare_world(backend: str | None) -> None:
    """Have a default group, and one that lets this process outlive its peers."""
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


def _join_world(backend: str | None) -> None:
    """`init_process_group` from the environment, under a prefix that no earlier attempt used.

    `torchrun` keeps its store across restarts, where gloo would find the addresses of dead ranks.
    Its restart count is no prefix, because nodes count separately.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
    store = PrefixStore(fresh_name(store, rank, range(world_size)), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def fresh_name(store: Store, rank: int, ranks: Sequence[int]) -> str:
    """Wait for all `ranks`, and return a new name that they share, whatever is in `store`.

    Each leaves a random word, and believes only an answer to that word.
    """
    word = uuid.uuid4().hex
    store.set(_key("hello", rank), word)
    for _ in polls(START_TIMEOUT.total_seconds()):
        if rank == min(ranks) and store.check(hellos := [_key("hello", each) for each in ranks]):
            for heard in store.multi_get(hellos):
                store.set(_key("answer", heard.decode()), word)
        if store.check([_key("answer", word)]):
            name = store.get(_key("answer", word)).decode()
            store.set(_key("knows", name, rank), "")
            if store.check([_key("knows", name, each) for each in ranks]):
                return f"pgkit.recovery.{name}"
    raise absence_error(
        f"Not all of ranks {describe_ranks(ranks)} came within {START_TIMEOUT}. "
        "Each of the layout's ranks and each spare must make the trainer."
    )


def _key(*parts: object) -> str:
    return "/".join(["pgkit/recovery", *map(str, parts)])
