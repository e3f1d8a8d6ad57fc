"""Rebindings and version differences that building a model and its optimizer needs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.timers import Timers

from pgkit._core.compat.bindings import Bindings
from pgkit._core.compat.megatron import ddp_settings, fixes
from pgkit._core.compat.megatron.wrappers import inner_optimizers

_SPLIT_AXIS = (
    (tensor_parallel.ColumnParallelLinear, 0),
    (tensor_parallel.VocabParallelEmbedding, 0),
    (tensor_parallel.RowParallelLinear, 1),
)


def around_gpt_init(before: Callable[[Any], None], after: Callable[[Any], None]) -> Bindings:
    """Call `before(config)` and `after(model)` for each `GPTModel` that is made.

    Megatron has no hook between a model's initialisation and its provider's own changes to it.
    """
    stock = GPTModel.__init__

    @functools.wraps(stock)
    def init(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        before(config)
        stock(self, config, *args, **kwargs)
        after(self)

    return Bindings((GPTModel, {"__init__": init}))


def set_tensor_parallel_attributes(chunk: torch.nn.Module) -> None:
    """With `perform_initialization=False` split weights go unmarked, and out of the grad norm."""
    gated = getattr(getattr(chunk, "config", None), "gated_linear_unit", False)
    for name, module in chunk.named_modules():
        stride = 2 if gated and name.endswith("linear_fc1") else 1  # gate and up are split apart
        for kind, axis in _SPLIT_AXIS:
            weight = getattr(module, "weight", None) if isinstance(module, kind) else None
            if weight is not None and not hasattr(weight, "tensor_model_parallel"):
                vars(weight).update(
                    tensor_model_parallel=True, partition_dim=axis, partition_stride=stride
                )
    for parameter in chunk.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)


def wrap_in_ddp(chunk: Any, config: Any, ddp_config: Any, groups: Any, *, first: bool) -> Any:
    ddp_settings.check_ddp_fits(ddp_config, config, groups)
    ddp_settings.resolve_num_buckets(ddp_config, chunk)
    if not ddp_config.reduce_scatter_with_fp32_accumulation:
        return _ddp(chunk, config, ddp_config, groups, first=first)
    # That reduction takes one bucket at a time, and older DDP joins those of a later chunk.
    with ddp_settings.restoring_reduce_scatter():
        wrapped = _ddp(chunk, config, ddp_config, groups, first=True)
    ddp_settings.accumulate_in_fp32(wrapped)
    return wrapped


def _ddp(chunk: Any, config: Any, ddp_config: Any, groups: Any, *, first: bool) -> Any:
    # Later chunks and stages reduce while earlier ones compute, so only the first needs buckets.
    options: dict[str, Any] = {"disable_bucketing": not first, "pg_collection": groups}
    if ddp_config.use_distributed_optimizer and hasattr(
        DistributedOptimizer, "compute_full_param_layout"
    ):
        bucketed = first and ddp_config.overlap_grad_reduce and groups.pp.rank() == 0
        if bucketed and ddp_config.bucket_size is None:
            return DistributedDataParallel(config, ddp_config, chunk, **options)  # it picks a size
        fixes.mark_experts(chunk)  # DDP would only after the layout, which goes by these marks
        options["full_param_layout"] = DistributedOptimizer.compute_full_param_layout(
            [parameter for parameter in chunk.parameters() if parameter.requires_grad],
            ddp_config.bucket_size if bucketed else None,
            groups.intra_dp_cp.size(),
            ddp_config,
            expert_data_parallel_world_size=groups.intra_expt_dp.size(),
        )
    return DistributedDataParallel(config, ddp_config, chunk, **options)


def validate(config: Any) -> None:
    """Run Megatron's checks of a config, which may have changed since it was made."""
    for name in ("__post_init__", "validate"):  # newer Megatron has only the second
        if hasattr(config, name):
            getattr(config, name)()


def has_transformer_engine_adam() -> bool:
    return bool(megatron_optimizer.Adam.__module__.startswith("transformer_engine"))


def measures_optimizer(timers: object) -> bool:
    """The optimizer's timers are of level 1, and Megatron hands out idle ones above its own."""
    return isinstance(timers, Timers) and timers._log_level >= 1


def group_overrides(config: Any, model_config: Any) -> Any:
    """The settings by parameter group. Only Megatron's training script adds those of muP."""
    overrides = megatron_optimizer.get_standard_config_overrides(config)
    if getattr(model_config, "use_mup", False):
        overrides |= megatron_optimizer.get_mup_config_overrides(
            config, model_config.mup_width_mult, config.optimizer
        )
    return overrides


def apply_group_settings(optimizer: Any) -> None:
    """Megatron only notes each group's rate and share of the decay, for a scheduler to apply."""
    for group in optimizer.param_groups:
        group["lr"] = group["max_lr"]
        group["weight_decay"] = optimizer.config.weight_decay * group["wd_mult"]
        # A group's min_lr outranks the scheduler's even when it is None, which then fails.
        if group.get("min_lr", 0) is None:
            del group["min_lr"]


def count_experts_over_expert_tp(optimizer: Any, groups: Any) -> None:
    """The gradient norm takes an unsplit parameter from TP rank 0 alone, even if it is an expert's
    and the other TP ranks hold other experts."""
    for inner in inner_optimizers(optimizer):
        if any(group.get("is_expert_parallel") for group in inner.param_groups):
            inner.tp_group = groups.expt_tp
