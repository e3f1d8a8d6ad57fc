"""verl's configs as pgkit's. A setting that would change the result is honoured or refused."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from verl.utils.megatron.optimizer import adamw_rms_match_scale_factor

from pgkit.arguments import Json, as_count, as_flag, as_number, dtype_spelled
from pgkit.errors import ConfigError
from pgkit.families.fields import config_dict, plain_config, read_architecture
from pgkit.families.limits import PREDICTION_COUNTS
from pgkit.families.multimodal import text_config
from pgkit.families.registry import WITH_TOWER_ONLY
from pgkit.integrations.verl.kernels import without_absent_kernels
from pgkit.integrations.verl.lora import adapts
from pgkit.layout import Layout

_BIAS_UPDATE_RATES = {"deepseek_v3": 1e-3, "kimi_k2": 1e-3}
_PRECISION_AWARE = (
    "use_precision_aware_optimizer",
    "main_grads_dtype",
    "exp_avg_dtype",
    "exp_avg_sq_dtype",
)
_WITH_SINKS = ("gpt_oss",)
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}


def read(config: Any, path: str) -> Any:
    """`None` if a config on the way lacks it."""
    for name in path.split("."):
        config = None if config is None else config.get(name)
    return config


def text_config_of(model: Any) -> Json:
    whole = plain_config(model.hf_config)
    return text_config(whole) if whole.get("model_type") in WITH_TOWER_ONLY else config_dict(whole)


def freezes_routers(engine: Any, model: Any) -> bool:
    """verl's earlier releases read it from the model's overrides."""
    places = (engine.override_mcore_model_config, model.override_config)
    given = (read(each, "moe_config.freeze_moe_router") or False for each in places)
    return any(as_flag("moe_config.freeze_moe_router", each) for each in given)


def layout_of(engine: Any, world_size: int) -> Layout:
    """Unless it is given, the experts' TP is as much of TP as the ranks leave room for."""
    tp, pp = engine.tensor_model_parallel_size, engine.pipeline_model_parallel_size
    ep, expt_tp = engine.expert_model_parallel_size, engine.expert_tensor_parallel_size
    if expt_tp is None and all(type(size) is int and size > 0 for size in (tp, pp, ep)):
        expt_tp = math.gcd(tp, world_size // (pp * ep))
    return Layout(
        world_size,
        tp=tp,
        pp=pp,
        vpp=engine.virtual_pipeline_model_parallel_size,
        cp=engine.context_parallel_size,
        ep=ep,
        expt_tp=expt_tp,
    )


def megatron_fields(engine: Any, model: Any, device: torch.device) -> Json:
    fields = {k: v for k, v in engine.override_transformer_config.items() if v is not None}
    if isinstance(backend := fields.get("attention_backend"), str):
        if backend not in AttnBackend.__members__:
            raise ConfigError(f"attention_backend={backend!r} is unknown. Give 'flash' or 'auto'.")
        fields["attention_backend"] = AttnBackend[backend]
        # "flash" is verl's default, and FlashAttention has no attention sinks.
        if backend == "flash" and read_architecture(text_config_of(model)).family in _WITH_SINKS:
            del fields["attention_backend"]
    if model.enable_gradient_checkpointing and "recompute_granularity" not in fields:
        fields = _RECOMPUTE | {"recompute_num_layers": 1} | fields
    fields = _with_predictions(_with_routing(without_absent_kernels(fields, device), model), model)
    return {"sequence_parallel": engine.sequence_parallel} | fields


def _with_routing(fields: Json, model: Any) -> Json:
    """As verl's Megatron engine trains routers, whatever `output_router_logits` says."""
    described, fields = text_config_of(model), dict(fields)
    shape = read_architecture(described)
    if not shape.experts:
        return fields
    balancing = fields.setdefault("moe_router_load_balancing_type", "none")
    if balancing == "none":  # verl's default, under which the coefficient has no effect
        del fields["moe_router_load_balancing_type"]
        fields["moe_aux_loss_coeff"] = 0.0
    weight = described.get("router_aux_loss_coef") or described.get("aux_loss_alpha") or 0.0
    fields.setdefault("moe_aux_loss_coeff", weight if "aux_loss" in balancing else 0.0)
    if shape.family in _BIAS_UPDATE_RATES and not adapts(model):
        fields.setdefault("moe_router_bias_update_rate", _BIAS_UPDATE_RATES[shape.family])
    return fields


def _with_predictions(fields: Json, model: Any) -> Json:
    """As in verl's Megatron engine, `model.mtp.enable` alone decides whether there are any."""
    mtp, described = model.mtp, text_config_of(model)
    if not mtp.enable:
        return {name: value for name, value in fields.items() if not name.startswith("mtp_")}
    if not (count := next(filter(None, map(described.get, PREDICTION_COUNTS)), 0)):
        raise ConfigError(
            f"model.mtp.enable=True, and the model's config has none of {PREDICTION_COUNTS}. "
            "Leave it out."
        )
    own: Json = {"mtp_num_layers": count, "mtp_loss_scaling_factor": mtp.mtp_loss_scaling_factor}
    can_detach = hasattr(TransformerConfig, "mtp_detach_heads")
    if not mtp.enable_train:
        detached = {"mtp_detach_heads": True} if can_detach else {}
        return own | fields | detached | {"mtp_loss_scaling_factor": 0.0}
    if mtp.detach_encoder and not can_detach:
        raise ConfigError("model.mtp.detach_encoder=True needs megatron-core 0.19. Upgrade it.")
    return own | ({"mtp_detach_heads": True} if mtp.detach_encoder else {}) | fields


def optimizer_fields(optim: Any, dtype: object) -> Json:
    """What verl's Megatron engine would give Megatron, and `betas`."""
    name = str(optim.optimizer).lower()
    if hasattr(optim, "optimizer_impl") and name != "adamw":  # the config of verl's FSDP engine
        raise ConfigError(
            f"pgkit's engine cannot honour optim.optimizer={optim.optimizer!r}. Leave it out."
        )
    fields = {key: optim.get(key) for key in ("lr", "weight_decay", "betas", "clip_grad")}
    ratio = as_number("optim.min_lr_ratio", optim.get("min_lr_ratio") or 0)
    lowest = optim.get("min_lr") or ratio * as_number("optim.lr", optim.lr)
    overrides: Mapping[str, object] = optim.override_optimizer_config or {}
    if name == "muon":
        fields |= _muon_fields(optim)
    if dtype_spelled(dtype) == "float16":
        fields |= {"initial_loss_scale": 2**15, "min_loss_scale": 1}
    if dtype_spelled(dtype) == "bfloat16" and optim.get("use_precision_aware_optimizer"):
        fields |= {key: optim.get(key) for key in _PRECISION_AWARE}
    return fields | {"optimizer": name, "min_lr": lowest, **overrides}


def _muon_fields(optim: Any) -> Json:
    known = (field.name for field in dataclasses.fields(OptimizerConfig))
    names = [n for n in known if n.startswith(("muon_", "use_layer_wise_distributed"))]
    fields = {name: optim.get(name) for name in names if optim.get(name) is not None}
    if optim.get("muon_match_adamw_update_rms"):
        if (factor := optim.muon_extra_scale_factor) != 1:
            raise ConfigError(
                f"optim.muon_extra_scale_factor={factor!r} cannot go with "
                "optim.muon_match_adamw_update_rms=True, which sets it. Leave one out."
            )
        fields["muon_extra_scale_factor"] = adamw_rms_match_scale_factor(optim.betas[0])
    return fields


def ddp_fields(engine: Any, optim: Any) -> Json:
    """Gradients are summed in the optimizer's `main_grads_dtype`."""
    fields: Json = {"use_distributed_optimizer": engine.use_distributed_optimizer}
    optimizer = {} if engine.forward_only else optimizer_fields(optim, engine.dtype)
    if dtype_spelled(optimizer.get("main_grads_dtype") or "float32") != "float32":
        fields["grad_reduce_in_fp32"] = False
    return fields | dict(engine.override_ddp_config)


def scheduler_fields(optim: Any) -> Json:
    """From the config of verl's Megatron optimizer, or from that of its FSDP one."""
    steps = optim.get("lr_decay_steps") or optim.total_training_steps
    steps = steps and as_count("optim.lr_decay_steps", steps, -math.inf)
    warmup = max(as_count("optim.lr_warmup_steps", optim.lr_warmup_steps or 0, -math.inf), 0)
    ratio = as_number("optim.lr_warmup_steps_ratio", optim.lr_warmup_steps_ratio or 0)
    warmup = warmup or int(ratio * steps)
    style = (
        optim.get("lr_decay_style") or optim.get("warmup_style") or optim.get("lr_scheduler_type")
    )
    fields = {
        "init_lr": optim.get("lr_warmup_init"),
        "lr_warmup_steps": max(warmup, 0),
        "lr_decay_style": style,
        "lr_decay_steps": None if style == "constant" else steps,
        "override_opt_param_scheduler": not optim.get("use_checkpoint_opt_param_scheduler"),
    }
    wsd = {"wsd_decay_steps": "lr_wsd_decay_steps", "lr_wsd_decay_style": "lr_wsd_decay_style"}
    return fields | {name: optim.get(theirs) for name, theirs in wsd.items() if style == "WSD"}
