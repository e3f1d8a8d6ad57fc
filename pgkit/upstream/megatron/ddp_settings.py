"""The settings of Megatron's DDP that it does not honour unaided, or not for every model."""

from collections.abc import Callable
from typing import Any

from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    param_and_grad_buffer,
)

from pgkit.errors import ConfigError
from pgkit.upstream.megatron.parallel_state import NativeCollection
from pgkit.upstream.megatron.wrappers import bucket_groups
from pgkit.upstream.patches import Scope, editing, wrapping

_BUFFERS = ".distributed.param_and_grad_buffer"
_REDUCE_SCATTER = "dist_reduce_scatter_func"


def optimizer_instances(groups: NativeCollection) -> int:
    instances = int(groups.dp_cp.size() // groups.intra_dp_cp.size())
    for role in ("inter_dist_opt", "intra_expt_dp") if instances > 1 else ():
        getattr(groups, role)  # this names a missing one, where Megatron would only assert
    return instances


def _check_instances_line_up(groups: NativeCollection) -> None:
    """DDP joins the instances of dense weights and of experts over one group, the experts'."""
    instances = optimizer_instances(groups)
    experts = getattr(groups, "intra_expt_dp", None)
    if experts and (for_experts := groups.expt_dp.size() // experts.size()) != instances:
        raise ConfigError(
            f"Megatron's DDP cannot have {instances} optimizer instances for dense weights and "
            f"{for_experts} for experts. Leave expt_optimizer_instances out."
        )
    if instances == 1:
        return
    layout = groups.layout
    wanted = {
        replicas[first :: len(replicas) // instances]
        for replicas in layout.groups("dp_cp")
        for first in range(len(replicas) // instances)
    }
    if layout.optimizer_instances > 1 and wanted != set(layout.groups("inter_dist_opt")):
        raise ConfigError(
            f"With order={layout.order!r} and optimizer_instances={instances}, Megatron would add "
            "up gradients of different weights. Use the default order, or one instance."
        )


def check_instances(ddp_config: DistributedDataParallelConfig, groups: NativeCollection) -> None:
    """Refuse optimizer instances that these groups cannot run."""
    asked, held = ddp_config.num_distributed_optimizer_instances, optimizer_instances(groups)
    if asked != held and (asked > 1 or ddp_config.use_distributed_optimizer):
        raise ConfigError(
            f"ddp_config has num_distributed_optimizer_instances={asked}, but the collection's "
            f"groups were made for {held}. Set it to {held}, or create them with "
            f"Layout(optimizer_instances={asked})."
        )
    if ddp_config.use_distributed_optimizer:
        _check_instances_line_up(groups)


@editing("glue", Scope.OBJECT)
def resolve_num_buckets(
    ddp_config: DistributedDataParallelConfig, chunk: DistributedDataParallel
) -> None:
    """Turns `num_buckets` into a size, as Megatron's training script does. DDP never reads it."""
    if count := getattr(ddp_config, "num_buckets", None):
        elements = sum(p.numel() for p in chunk.parameters() if p.requires_grad)
        ddp_config.bucket_size, ddp_config.num_buckets = max(elements // count, 1), None


@wrapping("glue", Scope.BUILD, f"{_BUFFERS}:{_REDUCE_SCATTER}")
def restoring_reduce_scatter(stock: Any) -> object:
    """Puts back the function that `reduce_scatter_with_fp32_accumulation` replaces for the whole
    process. Any other model that overlaps its reductions would never wait for them."""
    return stock


@editing(
    "glue",
    Scope.OBJECT,
    f"{_BUFFERS}:_ParamAndGradBucketGroup.start_grad_sync",
    uses=(f"{_BUFFERS}:reduce_scatter_with_fp32_accumulation",),
)
def accumulate_in_fp32(chunk: DistributedDataParallel) -> None:
    """Accumulates in fp32 only while the model that asked for it starts a reduction."""
    reduce_scatter = param_and_grad_buffer.reduce_scatter_with_fp32_accumulation
    for group in bucket_groups(chunk):

        def start_grad_sync(
            *args: object, stock: Callable[..., None] = group.start_grad_sync, **kwargs: object
        ) -> None:
            with restoring_reduce_scatter.apply(
                (param_and_grad_buffer, {_REDUCE_SCATTER: reduce_scatter})
            ):
                stock(*args, **kwargs)

        group.start_grad_sync = start_grad_sync


@editing("glue", Scope.OBJECT, f"{_BUFFERS}:_ParamAndGradBucketGroup.check_grads")
def leave_nan_check_to_the_optimizer(chunk: DistributedDataParallel) -> None:
    """Moves DDP's check for NaN to the optimizer. DDP raises on the one rank that has a NaN, and
    its peers wait for it."""
    for group in bucket_groups(chunk):

        def check_grads(
            check_for_nan_or_inf: bool,
            check_for_large: bool,
            stock: Callable[..., None] = group.check_grads,
        ) -> None:
            if check_for_large:
                stock(check_for_nan_or_inf=False, check_for_large=True)

        group.check_grads = check_grads
