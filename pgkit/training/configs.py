"""Megatron's optimizer, parallel and DDP configs from a dict or a DictConfig."""

from collections.abc import Mapping, Sequence

import torch
from megatron.core import ModelParallelConfig
from megatron.core.optimizer import OptimizerConfig

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.resolve import find_collection
from pgkit.errors import ConfigError
from pgkit.layout import Layout
from pgkit.refusals import SettingsView, refuse
from pgkit.training.config_reading import (
    DTYPE_ALIASES,
    PARALLEL_ALIASES,
    as_dict,
    build,
    defaults_of,
    naming_settings,
    parallel_sizes,
    read_fields,
    read_object,
    with_precision,
)
from pgkit.training.precision_aware import checking_config
from pgkit.training.refused_optimizer import NOT_BUILT, OUT_OF_RANGE
from pgkit.training.timers import FakeTimers

_OPTIMIZER_ALIASES = DTYPE_ALIASES | {
    "learning_rate": "lr",
    "eps": "adam_eps",
    "betas[0]": "adam_beta1",
    "betas[1]": "adam_beta2",
    "momentum": "sgd_momentum",
    "max_grad_norm": "clip_grad",
    "max_norm": "clip_grad",
    "grad_clip": "clip_grad",
}
# From Megatron's 2**32, the first 16 or so steps overflow and are skipped.
_INITIAL_LOSS_SCALE = 2.0**15


def init_megatron_optim_config(optim_config: Mapping[str, object]) -> OptimizerConfig:
    """Megatron's `OptimizerConfig` from a dict or a DictConfig.

    Keys are its field names, or `learning_rate`, `betas`, `eps`, `momentum`, `max_grad_norm` and
    `dtype`. The defaults are Adam, weight decay 0.01, the distributed optimizer and bf16. An fp16
    loss scale starts at 2**15.

    Raises:
        ConfigError: A key is unknown, a value is invalid, or two settings contradict each other.
    """
    return optimizer_config(optim_config, torch.bfloat16, distributed=True, to_build=False)


def optimizer_config(
    optim_config: object, dtype: torch.dtype, *, distributed: bool, to_build: bool = True
) -> OptimizerConfig:
    """A fresh config. `dtype` and `distributed` are for a dict that does not give them.

    Without `to_build` it may be meant for Megatron's own builders, which take more than pgkit's.
    """

    def check(settings: dict[str, object]) -> None:
        refuse(NOT_BUILT + OUT_OF_RANGE if to_build else OUT_OF_RANGE, SettingsView(settings))

    if isinstance(optim_config, OptimizerConfig):
        config = read_object(OptimizerConfig, optim_config)
        config.optimizer = _optimizer_name(config.optimizer)
        if optim_config.initial_loss_scale is OptimizerConfig.initial_loss_scale:  # left unset
            config.initial_loss_scale = max(_INITIAL_LOSS_SCALE, config.min_loss_scale)
        check(vars(config))
        return config
    settings = as_dict(optim_config, "The optimizer config")
    if (betas := settings.pop("betas", None)) is not None:
        pair = betas.strip("()[] ").split(",") if isinstance(betas, str) else betas
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ConfigError(f"betas={betas!r} is not a pair. Give one like [0.9, 0.999].")
        settings |= {"betas[0]": pair[0], "betas[1]": pair[1]}
    fields = with_precision(read_fields(OptimizerConfig, settings, _OPTIMIZER_ALIASES), dtype)
    if fields.get("clip_grad", 0) < 0:
        raise ConfigError(f"clip_grad={fields['clip_grad']} is negative. Give zero or more.")
    fields["optimizer"] = _optimizer_name(fields.get("optimizer", "adam"))
    fields = {"weight_decay": 0.01, "use_distributed_optimizer": distributed} | fields
    if "muon" in fields["optimizer"]:  # before 0.20, the default depends on the TP size
        fields.setdefault("muon_tp_mode", "duplicated")
    if fields.get("optimizer_cpu_offload"):  # as Megatron's flag; its class would offload nothing
        fields.setdefault("optimizer_offload_fraction", 1.0)
    least_scale = fields.get("min_loss_scale", 1)
    fields.setdefault("initial_loss_scale", max(_INITIAL_LOSS_SCALE, least_scale))
    check(defaults_of(OptimizerConfig) | fields)
    with naming_settings(OptimizerConfig, fields), checking_config(fields):
        return OptimizerConfig(**fields)


def _optimizer_name(written: object) -> str:
    name = str(written).strip().lower()
    return "adam" if name == "adamw" else name  # Megatron's Adam is AdamW


def init_model_parallel_config(
    config: Mapping[str, object], *, groups: ProcessGroupCollection | None = None
) -> ModelParallelConfig:
    """Megatron's `ModelParallelConfig` from a dict or a DictConfig.

    Keys are its field names, or `dtype`. Absent sizes come from the collection, if there is one.
    The defaults are bf16 and `FakeTimers`. Sequence parallelism is turned off when TP is 1.

    Raises:
        ConfigError: A key is unknown, a value is invalid, or two settings contradict each other.
    """
    given = read_fields(
        ModelParallelConfig, as_dict(config, "The parallel config"), PARALLEL_ALIASES
    )
    for name in parallel_sizes(Layout()):
        if given.get(name, 1) < 1:
            raise ConfigError(f"{name}={given[name]} is out of range. Give 1 or more.")
    found = find_collection(groups)
    fields = (parallel_sizes(found.layout) if found else {}) | with_precision(given, torch.bfloat16)
    if fields.get("tensor_model_parallel_size", 1) == 1:
        fields["sequence_parallel"] = False
    if fields.get("virtual_pipeline_model_parallel_size") == 1:
        fields["virtual_pipeline_model_parallel_size"] = None
    defaults = {"pipeline_dtype": fields["params_dtype"], "timers": FakeTimers()}
    return build(ModelParallelConfig, defaults | fields)
