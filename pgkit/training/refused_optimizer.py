"""Settings of the optimizer and of DDP that Megatron would ignore, or fail on in mid-step."""

import math

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig

from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.protocols import Chunk, Config
from pgkit.refusals import Refusal, SettingsView, refuse
from pgkit.training import building
from pgkit.upstream.megatron.hybrid import OFFLOADS_ONLY_PRECISION_AWARE

_QUANTIZED = "is not supported: pgkit does not train weights kept in fp8 or fp4. Turn it off"
_NOT_DISTRIBUTED = "needs use_distributed_optimizer=True. Change one of them"
_WAITS_FOR_THE_WORLD = (
    "makes Megatron wait for the whole world, and this collection holds only part of it. "
    "Turn it off"
)


def _in_range(name: str, least: float, below: float, wanted: str) -> Refusal:
    reason = f"is out of range. Give {wanted}"
    return Refusal(name, reason, lambda c: not least <= getattr(c, name) < below, allowed=(None,))


def _is_dynamic(c: SettingsView) -> bool:
    return c.fp16 and not c.loss_scale


def _whole_steps(name: str) -> Refusal:
    def applies(c: SettingsView) -> bool:
        steps = getattr(c, name)
        return _is_dynamic(c) and (steps < 1 or (math.isfinite(steps) and steps % 1))

    return Refusal(name, "is not a number of steps. Give 1 or more", applies, allowed=())


def _mixes_float64(c: SettingsView) -> bool:
    mixed = any(p.dtype != torch.float64 for chunk in c.chunks for p in chunk.parameters())
    return bool(mixed or c.use_distributed_optimizer)


# Megatron's own builders take these, so `init_megatron_optim_config` lets them through.
NOT_BUILT = (
    Refusal(
        "optimizer",
        "is not supported. Give 'adam', 'sgd' or 'muon'",
        allowed=("adam", "sgd", "muon", "dist_muon"),
    ),
    Refusal("reuse_grad_buf_for_mxfp8_param_ag", _QUANTIZED),
    Refusal(
        "use_layer_wise_distributed_optimizer",
        "serves only Muon. Turn it off",
        lambda c: c.optimizer in ("adam", "sgd"),
    ),
    Refusal(
        "optimizer_cuda_graph",
        "is not supported: only Megatron's training script captures that graph. Turn it off",
    ),
    Refusal(
        "exp_avg_dtype exp_avg_sq_dtype",
        "is not supported. Give 'fp32', 'bf16' or 'fp16'",
        allowed=(torch.float32, torch.bfloat16, torch.float16),
    ),
    Refusal(
        "main_params_dtype",
        "is not supported. Give 'fp32' or 'fp16'",
        allowed=(torch.float32, torch.float16),
    ),
    Refusal(
        "main_grads_dtype",
        "is not supported. Give 'fp32' or 'bf16'",
        allowed=(torch.float32, torch.bfloat16),
    ),
)

OUT_OF_RANGE = (
    *(
        _in_range(name, 0, math.inf, "a finite number that is not negative")
        for name in (
            "lr",
            "min_lr",
            "decoupled_lr",
            "decoupled_min_lr",
            "weight_decay",
            "adam_eps",
            "sgd_momentum",
            "loss_scale",
        )
    ),
    _in_range("adam_beta1", 0, 1, "0 to below 1"),
    _in_range("adam_beta2", 0, 1, "0 to below 1"),
    _in_range("optimizer_offload_fraction", 0, math.nextafter(1, 2), "0 to 1"),
    Refusal(
        "grad_norm_skip_threshold",
        "skips every step unless it is above 0. Leave it out",
        lambda c: c.grad_norm_skip_threshold <= 0,
        allowed=(None,),
    ),
    Refusal(
        "decoupled_min_lr",
        "is ignored by Megatron without decoupled_lr. Set that too",
        lambda c: c.decoupled_lr is None,
        allowed=(None,),
    ),
)

BY_THE_MODEL = (
    Refusal(
        "optimizer_cpu_offload",
        "cannot go with SGD from megatron-core 0.21 on. Turn it off, or use Adam",
        lambda c: c.optimizer == "sgd" and OFFLOADS_ONLY_PRECISION_AWARE,
    ),
    Refusal(
        "lr",
        "leaves the optimizer with no learning rate. Set it, such as lr=1e-5",
        lambda c: c.lr is None,
        allowed=(),
    ),
    Refusal(
        "use_distributed_optimizer",
        "for the optimizer but False in the model's ddp_config cannot be run. Make them agree",
        lambda c: not c.ddp.use_distributed_optimizer,
    ),
    Refusal(
        "use_distributed_optimizer",
        "for the optimizer but True in the model's ddp_config cannot be run. Make them agree",
        lambda c: c.ddp.use_distributed_optimizer,
        allowed=(True,),
    ),
    Refusal(
        "optimizer",
        "cannot be run by Megatron's distributed optimizer if it is SGD. Use Adam, or build the "
        "model with ddp_config={'use_distributed_optimizer': False}",
        lambda c: (
            c.optimizer == "sgd" and c.use_distributed_optimizer and not c.optimizer_cpu_offload
        ),
    ),
    Refusal(
        "params_dtype",
        "is not followed by Megatron's norms and its distributed optimizer if it is float64. "
        "Give torch.float32",
        lambda c: c.params_dtype == torch.float64 and _mixes_float64(c),
    ),
    Refusal(
        "embedding_min_norm use_precision_aware_optimizer optimizer_cpu_offload",
        _NOT_DISTRIBUTED,
        lambda c: not c.use_distributed_optimizer,
    ),
    Refusal(
        "use_precision_aware_optimizer",
        "cannot clip gradients that are kept in fp16. Set grad_reduce_in_fp32=True in the model's "
        "ddp_config",
        lambda c: c.fp16 and not c.ddp.grad_reduce_in_fp32,
    ),
    Refusal(
        "embedding_min_norm",
        "would be undone by the host's copy of the weights. Turn it or optimizer_cpu_offload off",
        lambda c: c.optimizer_cpu_offload,
    ),
    Refusal(
        "optimizer_cpu_offload",
        "needs decoupled_weight_decay=True. Set it",
        lambda c: not c.decoupled_weight_decay,
    ),
    Refusal(
        "main_grads_dtype",
        "has no effect, since the model's ddp_config has grad_reduce_in_fp32=True. Change one",
        lambda c: c.main_grads_dtype.itemsize < 4 and c.ddp.grad_reduce_in_fp32,
    ),
    Refusal(
        "min_loss_scale",
        "is out of range. Give a positive number",
        lambda c: _is_dynamic(c) and not c.min_loss_scale > 0,
        allowed=(),
    ),
    Refusal(
        "initial_loss_scale",
        "is out of range. Give one that is at least min_loss_scale, and fits in fp32",
        lambda c: _is_dynamic(c) and not c.min_loss_scale <= c.initial_loss_scale < 2.0**128,
        allowed=(),
    ),
    _whole_steps("loss_scale_window"),
    _whole_steps("hysteresis"),
    Refusal(
        "overlap_param_gather_with_optimizer_step",
        "needs vpp, and overlap_param_gather=True in the model's ddp_config. Set those, or turn it "
        "off",
        lambda c: len(c.chunks) < 2 or not c.ddp.overlap_param_gather,
    ),
    Refusal(
        "overlap_param_gather_with_optimizer_step",
        "gathers the first chunk's experts before their own optimizer has updated them. "
        "Turn it off",
        lambda c: c.has_experts_apart,
    ),
    Refusal(
        "barrier_with_L1_time",
        _WAITS_FOR_THE_WORLD,
        lambda c: building.measures_optimizer(c.timers) and c.is_part_of_world,
    ),
    Refusal(
        "timers",
        "cannot be called. Give Megatron's Timers",
        lambda c: not callable(c.timers),
        allowed=(None,),
    ),
    Refusal(
        "dsa_indexer_clip_grad",
        "is not supported on a model with sparse attention. Leave it out",
        lambda c: getattr(c.chunks[0].config, "experimental_attention_variant", None) == "dsa",
        allowed=(None,),
    ),
)

ANY_DDP = (
    Refusal(
        "use_megatron_fsdp use_custom_fsdp",
        "is not supported: pgkit wraps models in Megatron's DDP, never in FSDP. Turn it off",
    ),
    Refusal("reuse_grad_buf_for_mxfp8_param_ag fp8_param_gather fp4_param_gather", _QUANTIZED),
    _in_range("num_distributed_optimizer_instances", 1, math.inf, "1 or more"),
    Refusal(
        "overlap_param_gather reduce_scatter_with_fp32_accumulation",
        _NOT_DISTRIBUTED,
        lambda c: not c.use_distributed_optimizer,
    ),
    Refusal(
        "num_distributed_optimizer_instances",
        _NOT_DISTRIBUTED,
        lambda c: not c.use_distributed_optimizer,
        allowed=(1,),
    ),
    Refusal(
        "reduce_scatter_with_fp32_accumulation",
        "cannot go with average_in_collective, or num_distributed_optimizer_instances above 1. "
        "Change one of them",
        lambda c: c.average_in_collective or c.num_distributed_optimizer_instances > 1,
    ),
)

DDP_BY_THE_MODEL = (
    Refusal(
        "average_in_collective",
        "cannot go with the model's calculate_per_token_loss=True, which sums gradients. Turn one "
        "of them off",
        lambda c: c.model.calculate_per_token_loss,
    ),
    Refusal("nccl_ub", "needs GPUs. Turn it off", lambda c: not c.on_gpu),
    Refusal("nccl_ub", _WAITS_FOR_THE_WORLD, lambda c: c.is_part_of_world),
)


def check_ddp_fits(
    ddp_config: DistributedDataParallelConfig, model: Config, groups: ProcessGroupCollection
) -> None:
    refuse(DDP_BY_THE_MODEL, SettingsView(ddp_config, model=model, **_facts_of(groups)))


def check_optimizer_fits(
    config: OptimizerConfig, chunks: list[Chunk], groups: ProcessGroupCollection
) -> None:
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
    model, layout = chunks[0].config, groups.layout
    experts_apart = layout.ep > 1 or layout.expt_tp != layout.tp
    settings = SettingsView(
        config,
        chunks=chunks,
        ddp=chunks[0].ddp_config,
        params_dtype=model.params_dtype,
        has_experts_apart=getattr(model, "num_moe_experts", None) and experts_apart,
        **_facts_of(groups),
    )
    refuse(BY_THE_MODEL, settings)


def _facts_of(groups: ProcessGroupCollection) -> dict[str, bool]:
    is_part = groups.layout.world_size < dist.get_world_size()
    return {"on_gpu": groups.device.type == "cuda", "is_part_of_world": is_part}
