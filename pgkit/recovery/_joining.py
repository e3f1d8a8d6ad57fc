"""Start on a store that may hold the keys of processes that have ended."""

import logging
import uuid
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from pgkit._errors import GroupError
from pgkit.collections._agreement import polls
from pgkit.layout._spans import describe_ranks
from pgkit.mcore import severing

# Starting takes as long as torch allows, however short the timeout of a step is.
START_TIMEOUT: timedelta = dist.default_pg_timeout


def prepare_world(backend: str | None) -> None:
    """Have a default group, and one that lets this process outlive its peers."""
    if not dist.is_initialized():
        backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    elif "nccl" in dist.get_backend() and severing.nccl_dumps_on_timeout():
        logging.getLogger("pgkit.recovery").warning(
            "torch will end this process some minutes after an NCCL timeout. Set "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=0 before init_process_group, or let the trainer call that."
        )
    if "nccl" in (backend or dist.get_backend()):
        severing.outlive_nccl_errors()
    if not dist.is_initialized():
        _join_world(backend)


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
    raise GroupError(
        f"Not all of ranks {describe_ranks(ranks)} came within {START_TIMEOUT}. "
        "Each of the layout's ranks and each spare must make the trainer."
    )


def _key(*parts: object) -> str:
    return "/".join(["pgkit/recovery", *map(str, parts)])
