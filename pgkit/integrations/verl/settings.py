"""verl's configs as pgkit's. A setting that would change the result is honoured or refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer.enums import AttnBackend
from verl.utils.megatron.optimizer import adamw_rms_match_scale_factor
from verl.workers.config import McoreEngineConfig

from pgkit.arguments import Json, as_weight_dtype, dtype_spelled
from pgkit.errors import ConfigError
from pgkit.families.fields import config_dict, read_architecture
from pgkit.integrations.refused_verl import REFUSED
from pgkit.layout import Layout
from pgkit.refusals import SettingsView, refuse

_BRIDGE_LORA: Json = {
    **{"rank": 0, "adapter_path": None, "type": "lora", "alpha": 32, "dropout": 0.0, "dtype": None},
    **{"exclude_modules": [], "lora_A_init_method": "xavier", "lora_B_init_method": "zero"},
    "target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],
}
_CONTENTS = {"model", "optimizer", "extra", "hf_model"}
_BIAS_UPDATE_RATES = {"deepseek_v3": 1e-3, "kimi_k2": 1e-3}
_PRECISION_AWARE = (
    "use_precision_aware_optimizer",
    "main_grads_dtype",
    "exp_avg_dtype",
    "exp_avg_sq_dtype",
)
_WITH_SINKS = ("gpt_oss",)
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}


@dataclasses.dataclass
class EngineConfig(McoreEngineConfig):  # type: ignore[misc]
    """The settings of verl's Megatron engine, under the same names. `dtype` may also be fp32.

    Attributes:
        default_hdfs_dir: The PPO trainer's, which Hydra copies here so that a start can refuse it.
        checkpoint_engine_backend: The rollout's, likewise.
    """

    strategy: str = "pgkit"
    default_hdfs_dir: str | None = None
    checkpoint_engine_backend: str = "naive"

    def __post_init__(self) -> None:
        as_weight_dtype(self.dtype)


def _read(config: Any, path: str, absent: object = None) -> Any:
    for name in path.split("."):
        config = absent if config is None else config.get(name, absent)
    return config


def refuse_unhonoured(**configs: object) -> None:
    values = {name: _read(configs, name) for row in REFUSED for name in row.names.split()}
    refuse(REFUSED, SettingsView(values))
    _refuse_what_a_start_cannot_honour(configs["model"], configs["engine"])
    refuse_hdfs("trainer.default_hdfs_dir", _read(configs["engine"], "default_hdfs_dir"))
    for name in ("save_contents", "load_contents"):
        listed = set(_read(configs["checkpoint"], name) or ())
        if listed - _CONTENTS or ("optimizer" in listed and not listed & {"model", "hf_model"}):
            raise ConfigError(
                f"checkpoint.{name}={sorted(listed)} cannot be used. Choose from "
                f"{sorted(_CONTENTS)}, and give 'model' with 'optimizer'."
            )


def refuse_hdfs(name: str, path: str | None) -> None:
    if path:
        raise ConfigError(
            f"pgkit's engine cannot honour {name}={path!r}. Use a shared file system."
        )


def _refuse_what_a_start_cannot_honour(model: Any, engine: Any) -> None:
    adapts = bool(model.lora_rank or model.lora_adapter_path)
    for name, usual in (_BRIDGE_LORA if adapts else {"rank": 0, "adapter_path": None}).items():
        if (value := _read(model, f"lora.{name}", usual)) != usual:
            raise ConfigError(
                f"model.lora.{name}={value!r} is for Megatron-Bridge's adapters. pgkit's are "
                "PEFT's, so give model.lora_rank, lora_alpha and target_modules, or "
                "model.lora_adapter_path."
            )
    backend = _read(engine, "checkpoint_engine_backend", "naive")
    if adapts and backend != "naive" and not _read(model, "lora.merge"):
        raise ConfigError(
            f"With rollout.checkpoint_engine.backend={backend!r}, verl asks only for the base "
            "model, so the rollout would never get the adapter. Set model.lora.merge=True."
        )
    from_shards = engine.use_dist_checkpointing and engine.dist_checkpointing_path
    if from_shards and (adapts or model.model_type == "value_model"):
        raise ConfigError(
            "pgkit's engine cannot honour use_dist_checkpointing for a critic or with LoRA. Leave "
            "it out: each rank reads only its own slices of model.path."
        )


def layout_of(engine: EngineConfig, world_size: int) -> Layout:
    return Layout(
        world_size,
        tp=engine.tensor_model_parallel_size,
        pp=engine.pipeline_model_parallel_size,
        vpp=engine.virtual_pipeline_model_parallel_size,
        cp=engine.context_parallel_size,
        ep=engine.expert_model_parallel_size,
        expt_tp=engine.expert_tensor_parallel_size,
    )


def megatron_fields(engine: EngineConfig, model: Any) -> Json:
    fields = {k: v for k, v in engine.override_transformer_config.items() if v is not None}
    if isinstance(backend := fields.get("attention_backend"), str):
        if backend not in AttnBackend.__members__:
            raise ConfigError(f"attention_backend={backend!r} is unknown. Give 'flash' or 'auto'.")
        fields["attention_backend"] = AttnBackend[backend]
        # "flash" is verl's default, and FlashAttention has no attention sinks.
        if backend == "flash" and read_architecture(model.hf_config).family in _WITH_SINKS:
            del fields["attention_backend"]
    if model.enable_gradient_checkpointing and "recompute_granularity" not in fields:
        fields = _RECOMPUTE | {"recompute_num_layers": 1} | fields
    return {"sequence_parallel": engine.sequence_parallel} | _with_routing(fields, model)


def _with_routing(fields: Json, model: Any) -> Json:
    """As verl's Megatron engine trains routers, whatever `output_router_logits` says."""
    described, fields = config_dict(model.hf_config), dict(fields)
    shape = read_architecture(described)
    if not shape.experts:
        return fields
    balancing = fields.setdefault("moe_router_load_balancing_type", "none")
    if balancing == "none":  # verl's default, under which the coefficient has no effect
        del fields["moe_router_load_balancing_type"]
        fields["moe_aux_loss_coeff"] = 0.0
    weight = described.get("router_aux_loss_coef") or described.get("aux_loss_alpha") or 0.0
    fields.setdefault("moe_aux_loss_coeff", weight if "aux_loss" in balancing else 0.0)
    if shape.family in _BIAS_UPDATE_RATES and not (model.lora_rank or model.lora_adapter_path):
        fields.setdefault("moe_router_bias_update_rate", _BIAS_UPDATE_RATES[shape.family])
    return fields


def lora_fields(model: Any) -> Json | None:
    if not model.lora_rank:
        return None
    names = ("lora_alpha", "target_modules", "target_parameters", "exclude_modules")
    return {"r": model.lora_rank} | {name: model.get(name) for name in names}


def optimizer_fields(optim: Any, dtype: object) -> Json:
    """What verl's Megatron engine would give Megatron, and `betas`."""
    name = str(optim.optimizer).lower()
    if hasattr(optim, "optimizer_impl") and name != "adamw":  # the config of verl's FSDP engine
        raise ConfigError(
            f"pgkit's engine cannot honour optim.optimizer={optim.optimizer!r}. Leave it out."
        )
    fields = {key: optim.get(key) for key in ("lr", "weight_decay", "betas", "clip_grad")}
    lowest = optim.get("min_lr") or (optim.get("min_lr_ratio") or 0) * optim.lr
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


def ddp_fields(engine: EngineConfig, optim: Any) -> Json:
    """Gradients are summed in the optimizer's `main_grads_dtype`."""
    fields: Json = {"use_distributed_optimizer": engine.use_distributed_optimizer}
    optimizer = {} if engine.forward_only else optimizer_fields(optim, engine.dtype)
    if dtype_spelled(optimizer.get("main_grads_dtype") or "float32") != "float32":
        fields["grad_reduce_in_fp32"] = False
    return fields | dict(engine.override_ddp_config)


def scheduler_fields(optim: Any) -> Json:
    """From the config of verl's Megatron optimizer, or from that of its FSDP one."""
    steps = optim.get("lr_decay_steps") or optim.total_training_steps
    warmup = max(optim.lr_warmup_steps or 0, 0) or int((optim.lr_warmup_steps_ratio or 0) * steps)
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
