"""Senders that share a world, and receivers that are in none, from one `run_ranks` call."""

import contextlib
import os

import torch.distributed as dist

from pgkit import ProcessGroupCollection, hf
from pgkit.testing import run_ranks


@contextlib.contextmanager
def trainer(store, layout, source, **options):
    world = {"rank": int(os.environ["RANK"]), "world_size": layout.world_size}
    dist.init_process_group("gloo", store=dist.PrefixStore("trainer", store), **world)
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        yield hf.from_pretrained(source, groups=groups, progress=False, **options), groups


def either_end(send, receive, layout, args):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    index = int(os.environ["RANK"]) - layout.world_size
    return send(store, layout, *args) if index < 0 else receive(store, index, *args)


def run_ends(send, receive, layout, receivers, *args, **options):
    """The senders' results, and the receivers'."""
    size = layout.world_size
    found = run_ranks(
        either_end, size + receivers, send, receive, layout, args, backend=None, **options
    )
    return found[:size], found[size:]
