"""Megatron's optimizer for a model on a collection."""

import copy
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from pgkit._errors import ConfigError
from pgkit.collections import ProcessGroupCollection
from pgkit.collections._resolve import resolve_collection
from pgkit.mcore import building
from pgkit.mcore.bystanders import bystanders_of
from pgkit.mcore.refit import note_cpu_offload
from pgkit.mcore.wrappers import Model, chunks_of, is_ddp, require_on_device
from pgkit.training import _configs


def get_optimizer(
    model: Model, optimizer_config: Any, *, groups: ProcessGroupCollection | None = None
) -> Any:
    """Megatron's optimizer for `model`. All members call it.

    Precision and `overlap_param_gather` follow the model, whatever the config says.

    Args:
        model: Chunks in DDP, from `get_model` or `wrap_model`.
        optimizer_config: An `OptimizerConfig`, or what `init_megatron_optim_config` takes.
        groups: The model's collection.
    """
    groups = resolve_collection(groups, model)
    groups._require("mp", "tp_ep_pp", "intra_dist_opt", "tp_cp")
    chunks = require_trainable(model)
    trained, ddp = chunks[0].config, chunks[0].ddp_config
    dtype = torch.float16 if trained.fp16 else torch.bfloat16 if trained.bf16 else torch.float32
    if isinstance(optimizer_config, OptimizerConfig):
        config = copy.copy(optimizer_config)
    else:
        distributed = ddp.use_distributed_optimizer
        config = _configs.optimizer_config(optimizer_config, dtype, distributed=distributed)
    if config.lr is None:
        raise ConfigError("The optimizer config has no learning rate. Set lr, such as lr=1e-5.")
    if config.use_distributed_optimizer != ddp.use_distributed_optimizer:
        raise ConfigError(
            f"use_distributed_optimizer is {config.use_distributed_optimizer} for the optimizer "
            f"but {ddp.use_distributed_optimizer} in the model's ddp_config. Make them agree."
        )
    if config.optimizer == "sgd" and config.use_distributed_optimizer:
        raise ConfigError(
            "Megatron's distributed optimizer cannot run SGD. Use Adam, or build the model with "
            "ddp_config={'use_distributed_optimizer': False}."
        )
    config.fp16, config.bf16, config.params_dtype = trained.fp16, trained.bf16, dtype
    config.overlap_param_gather = ddp.overlap_param_gather
    with groups.activate():
        optimizer = get_megatron_optimizer(
            config, chunks, use_gloo_process_groups=False, pg_collection=groups
        )
    building.count_experts_over_expert_tp(optimizer, groups)
    building.leave_min_lr_to_the_scheduler(optimizer)
    if config.optimizer_cpu_offload:
        note_cpu_offload(chunks)
    show_to_bystanders(optimizer, chunks)
    return optimizer


def show_to_bystanders(optimizer: Any, chunks: list[Any]) -> None:
    for bystander in bystanders_of(chunks):
        bystander.watch(optimizer)


def require_trainable(model: Model) -> list[Any]:
    chunks = chunks_of(model)
    if not all(map(is_ddp, chunks)):
        raise ConfigError("Training needs a model in DDP. Pass it through wrap_model() first.")
    require_on_device(chunks, with_grads=True)
    return chunks
