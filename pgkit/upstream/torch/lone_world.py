"""A default group for a process that comes when the world's other ranks have long made theirs."""

import contextlib
import importlib
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d


def make_lone_world(store: Store, rank: int, world_size: int, backend: str) -> None:
    """It connects to nobody, so a collective on it raises. New groups get `store` and `backend`."""
    world, name = ProcessGroup(store, rank, world_size), c10d._process_group_name([], False)
    world._set_group_name(name)
    world._set_group_desc("default_pg")
    c10d._register_process_group(name, world)
    c10d._world.pg_names[world], c10d._world.pg_to_tag[world] = name, f"ptd:{name}"
    c10d._world.tags_to_pg.setdefault(f"ptd:{name}", []).append(world)
    c10d._world.pg_group_ranks[world] = {each: each for each in range(world_size)}
    _label(world, store, backend)
    c10d._update_default_pg(world)


@contextlib.contextmanager
def posing_as_fake() -> Iterator[None]:
    """Inside the block, new groups have torch's fake backend, which needs no other rank."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # it registers that
    world = c10d._get_default_group()
    backend, store = c10d._world.pg_map[world]
    _label(world, store, "fake")
    try:
        yield
    finally:
        _label(world, store, backend)


def _label(world: ProcessGroup, store: Store, backend: str) -> None:
    c10d._world.pg_map[world] = (dist.Backend(backend), store)
    c10d._world.pg_backend_config[world] = str(dist.BackendConfig(dist.Backend(backend)))
