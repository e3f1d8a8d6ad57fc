"""The private torch calls that the core makes.

Those that only recovery needs are in severing.py, and only checkpoints in dist_checkpoint.py.
"""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._dynamo import eval_frame
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d
from torch.utils import _device


def default_store() -> Store:
    return c10d._get_default_store()


def default_timeout(backend: str) -> timedelta:
    return c10d._get_default_timeout(dist.Backend(backend))


def new_named_group(
    name: str, ranks: Sequence[int], backend: str, timeout: timedelta, description: str
) -> ProcessGroup:
    """Create a group with only its members taking part, keeping the order of `ranks`.

    `new_group` names a group by counting the groups that this process has made, so members with
    different histories never meet. Here the members supply the name.
    """
    world = c10d._get_default_group()
    rank_in_group = dict(zip(ranks, range(len(ranks)), strict=True))
    # With a bound device torch would split the world's NCCL communicator, which needs every rank.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        group: ProcessGroup = c10d._new_process_group_helper(
            len(ranks),
            rank_in_group[world.rank()],
            list(ranks),
            dist.Backend(backend),
            default_store(),
            c10d.GroupName(name),
            timeout=timeout,
            group_desc=description,
        )[0]
    finally:
        world.bound_device_id = bound_device
    c10d._world.pg_group_ranks[group] = rank_in_group
    return group


def is_alive(group: ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def destroy_group(group: ProcessGroup, *, abort: bool = False) -> None:
    """Destroy `group`. With `abort`, do not wait for collectives that a lost rank left open."""
    if not is_alive(group):
        return
    tag = c10d._world.pg_to_tag[group]
    if abort:
        c10d._abort_process_group(group)
    else:
        dist.destroy_process_group(group)
    c10d._world.tags_to_pg.pop(tag, None)  # torch leaves an empty list behind for each group


def remember_tensor_factories() -> None:
    """Have `with torch.device(...)` cache the real factories before any is rebound."""
    _device._device_constructors()


def eager_stance() -> tuple[object, dict[str, object]]:
    """The binding behind `torch.compiler.set_stance("force_eager")`, which is slow to enter."""
    return eval_frame, {"_stance": eval_frame.DynamoStance("force_eager")}


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def current_cuda_index() -> int:
    """`torch.cuda.current_device()`, also while a CPU collection has it rebound."""
    torch.cuda.init()
    return torch._C._cuda_getDevice()
