"""Refuse, by name, the optimizer settings that would be ignored or fail in mid-step."""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig

from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.protocols import Chunk
from pgkit.training import building
from pgkit.upstream.megatron.ddp_settings import QUANTIZED, refuse_flags

_REFUSED_FOR_OPTIMIZER = {
    "reuse_grad_buf_for_mxfp8_param_ag": QUANTIZED,
    "use_layer_wise_distributed_optimizer": "it serves only optimizers other than Adam and SGD",
    "optimizer_cuda_graph": "only Megatron's training script captures that graph",
}
_FINITE_AND_NOT_NEGATIVE = (
    *("lr", "min_lr", "decoupled_lr", "decoupled_min_lr", "weight_decay"),
    *("adam_eps", "sgd_momentum", "loss_scale"),
)


def check_optimizer_supported(settings: dict[str, object]) -> None:
    """What `get_optimizer` builds for no model. `settings` has a value for each field."""
    if settings["optimizer"] not in ("adam", "sgd"):
        raise ConfigError(
            f"optimizer={settings['optimizer']!r} is not supported. Give 'adam' or 'sgd'."
        )
    refuse_flags(settings, _REFUSED_FOR_OPTIMIZER)
    if settings["use_precision_aware_optimizer"] and not building.has_transformer_engine_adam():
        raise ConfigError(
            "use_precision_aware_optimizer=True needs GPUs and Transformer Engine. Turn it off."
        )


def check_optimizer_settings(settings: dict[str, Any]) -> None:
    """Values that mean nothing. `settings` has a value for each field."""
    for name in _FINITE_AND_NOT_NEGATIVE:
        if not 0 <= (settings[name] or 0) < math.inf:
            fault = "negative" if settings[name] < 0 else "not finite"
            raise ConfigError(f"{name}={settings[name]} is {fault}. Give zero or more.")
    for name in ("adam_beta1", "adam_beta2"):
        if not 0 <= settings[name] < 1:
            raise ConfigError(f"{name}={settings[name]} is out of range. Give 0 to below 1.")
    if (threshold := settings.get("grad_norm_skip_threshold", 1)) <= 0:
        raise ConfigError(f"grad_norm_skip_threshold={threshold} skips every step. Leave it out.")
    if settings["decoupled_min_lr"] is not None and settings["decoupled_lr"] is None:
        raise ConfigError("Megatron ignores decoupled_min_lr without decoupled_lr. Set that too.")


def check_optimizer_fits(
    config: OptimizerConfig, chunks: list[Chunk], groups: ProcessGroupCollection
) -> None:
    """What this model, or these groups, cannot run."""
    ddp, layout = chunks[0].ddp_config, groups.layout
    kinds = {
        "precision": {str(chunk.config.params_dtype) for chunk in chunks},
        "use_distributed_optimizer": {str(c.ddp_config.use_distributed_optimizer) for c in chunks},
        "overlap_param_gather": {str(chunk.ddp_config.overlap_param_gather) for chunk in chunks},
    }
    for name, values in kinds.items():
        if len(values) > 1:
            raise ConfigError(
                f"The chunks differ in {name} ({' and '.join(sorted(values))}), and one optimizer "
                "has one. Make an optimizer for each model."
            )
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
    if chunks[0].config.params_dtype == torch.float64:
        mixed = any(p.dtype != torch.float64 for chunk in chunks for p in chunk.parameters())
        if mixed or config.use_distributed_optimizer:
            raise ConfigError(
                "Megatron's norms and its distributed optimizer do not follow "
                "params_dtype=torch.float64. Give torch.float32."
            )
    for name in ("embedding_min_norm", "use_precision_aware_optimizer", "optimizer_cpu_offload"):
        if getattr(config, name, None) and not config.use_distributed_optimizer:
            raise ConfigError(
                f"{name}={getattr(config, name)} needs use_distributed_optimizer=True. "
                "Change one of them."
            )
    if config.use_precision_aware_optimizer and groups.device.type != "cuda":
        raise ConfigError("use_precision_aware_optimizer=True needs GPUs. Turn it off.")
    if config.optimizer_cpu_offload and not config.decoupled_weight_decay:
        raise ConfigError("optimizer_cpu_offload=True needs decoupled_weight_decay=True. Set it.")
    if config.main_grads_dtype.itemsize < 4 and ddp.grad_reduce_in_fp32:
        raise ConfigError(
            f"main_grads_dtype={config.main_grads_dtype} has no effect, since the model's "
            "ddp_config has grad_reduce_in_fp32=True. Change one of them."
        )
    if config.fp16 and not config.loss_scale:
        _check_dynamic_scale(config)
    if config.overlap_param_gather_with_optimizer_step:
        _check_gather_during_step(chunks, groups)
    waits = config.barrier_with_L1_time and building.measures_optimizer(config.timers)
    if waits and layout.world_size < dist.get_world_size():
        raise ConfigError(
            "With barrier_with_L1_time=True Megatron's timers wait for the whole world, and this "
            "collection holds only part of it. Turn it off."
        )
    if config.timers is not None and not callable(config.timers):
        raise ConfigError(f"timers={config.timers!r} cannot be called. Give Megatron's Timers.")
    sparse = getattr(chunks[0].config, "experimental_attention_variant", None) == "dsa"
    if sparse and getattr(config, "dsa_indexer_clip_grad", None) is not None:
        raise ConfigError("dsa_indexer_clip_grad is not supported. Leave it out.")


def _check_dynamic_scale(config: OptimizerConfig) -> None:
    if not 0 < config.min_loss_scale <= config.initial_loss_scale < 2.0**128:
        raise ConfigError(
            f"initial_loss_scale={config.initial_loss_scale} and min_loss_scale="
            f"{config.min_loss_scale} are out of range. Give a positive minimum, and a first scale "
            "that is no smaller and fits in fp32."
        )
    for name in ("loss_scale_window", "hysteresis"):
        steps = getattr(config, name)
        if steps < 1 or (math.isfinite(steps) and steps % 1):
            raise ConfigError(f"{name}={steps} is not a number of steps. Give 1 or more.")


def _check_gather_during_step(chunks: list[Chunk], groups: ProcessGroupCollection) -> None:
    name, layout = "overlap_param_gather_with_optimizer_step=True", groups.layout
    if len(chunks) < 2 or not chunks[0].ddp_config.overlap_param_gather:
        raise ConfigError(
            f"{name} needs vpp, and overlap_param_gather=True in the model's ddp_config. "
            "Set those, or turn it off."
        )
    if chunks[0].config.num_moe_experts and (layout.ep > 1 or layout.expt_tp != layout.tp):
        raise ConfigError(
            f"With {name} Megatron gathers the first chunk's experts before it has updated them. "
            "Turn it off."
        )
