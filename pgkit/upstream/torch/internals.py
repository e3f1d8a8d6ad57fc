"""The private torch calls that the core makes.

Those that only recovery needs are in aborting.py, and only checkpoints in dist_checkpoint.py.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store, device_mesh
from torch.distributed import distributed_c10d as c10d

from pgkit.upstream.patches import Scope, editing

ASIDE = "aside/"
_aside: ContextVar[tuple[Store | None, str]] = ContextVar("aside", default=(None, ""))


def default_store() -> Store:
    store, _ = _aside.get()
    return c10d._get_default_store() if store is None else store


@contextlib.contextmanager
def aside(store: Store, tag: str) -> Iterator[None]:
    """Inside the block, this thread's groups meet in `store`, and are named `ASIDE + tag + ...`."""
    token = _aside.set((store, f"{ASIDE}{tag}/"))
    try:
        yield
    finally:
        _aside.reset(token)


def default_timeout(backend: str) -> timedelta:
    return c10d._get_default_timeout(dist.Backend(backend))


def nccl_binds_at_creation() -> bool:
    """Whether torch has `nccl2`, which connects at once, on `LOCAL_RANK`'s GPU unless given one.

    The older backend connects at a group's first call, on the GPU of that call's tensor.
    """
    return hasattr(c10d, "_nccl2_device")


def new_named_group(
    name: str,
    ranks: Sequence[int],
    backend: str,
    timeout: timedelta,
    description: str,
    device: torch.device | None = None,
    backend_options: object = None,
) -> ProcessGroup:
    """Create a group with only its members taking part, keeping the order of `ranks`.

    `new_group` names a group by counting the groups that this process has made, so members with
    different histories never meet. Here the members supply the name.
    """
    world = c10d._get_default_group()
    # The whole world's table is by far the largest. torch has it already, and only reads it.
    listed, rank_in_group = list(ranks), c10d._world.pg_group_ranks[world]
    if len(listed) != len(rank_in_group) or listed != list(rank_in_group):
        rank_in_group = dict(zip(ranks, range(len(ranks)), strict=True))
    # With a bound device torch would split the world's NCCL communicator, which needs every rank.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        group: ProcessGroup = c10d._new_process_group_helper(
            len(ranks),
            rank_in_group[world.rank()],
            listed,
            dist.Backend(backend),
            default_store(),
            c10d.GroupName(_aside.get()[1] + name),
            backend_options=backend_options,
            timeout=timeout,
            device_id=device,
            group_desc=description,
        )[0]
    finally:
        world.bound_device_id = bound_device
    c10d._world.pg_group_ranks[group] = rank_in_group
    return group


def unbind_world() -> None:
    """For good, so that several threads can be in `new_named_group` at once."""
    c10d._get_default_group().bound_device_id = None


@editing("glue", Scope.PROCESS, "torch.distributed:init_process_group")
def replace_gloo_in_new_worlds(replacement: str) -> None:
    """Gives a test's ranks the backend of `pytest --rank-backend` when they ask for gloo."""
    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        replaced = backend is None or backend.lower() == "gloo"
        original(replacement if replaced else backend, *args, **kwargs)

    for module in (dist, c10d, device_mesh):
        vars(module)["init_process_group"] = init_process_group


def is_alive(group: ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def destroy_group(group: ProcessGroup, *, abort: bool = False) -> None:
    """Destroy `group`. With `abort`, do not wait for collectives that a lost rank left open."""
    if not is_alive(group):
        return
    tag, name = c10d._world.pg_to_tag[group], group.group_name
    try:
        if abort:
            c10d._abort_process_group(group)
        else:
            dist.destroy_process_group(group)
    except KeyError as error:
        # torch's last step asks for the name, which its threaded backend has forgotten by then.
        if error.args != (group,):
            raise
        c10d._unregister_process_group(name)
    c10d._world.tags_to_pg.pop(tag, None)  # torch leaves an empty list behind for each group


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def own_tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its own parameters and buffers, by name."""
    return [module._parameters, module._buffers]


def current_cuda_index() -> int:
    """`torch.cuda.current_device()`, also while a CPU collection has patched it."""
    torch.cuda.init()
    return torch._C._cuda_getDevice()


def gpu_was_chosen() -> bool:
    """Whether this thread has left GPU 0, or the process has selected or used it.

    That CUDA is initialised shows nothing: importing Megatron or Transformer Engine does it, by
    asking for a GPU's properties. Unlike `set_device`, that makes no context.
    """
    if not torch.cuda.is_initialized():
        return False
    return current_cuda_index() != 0 or torch._C._cuda_hasPrimaryContext(0)  # type: ignore[attr-defined]
