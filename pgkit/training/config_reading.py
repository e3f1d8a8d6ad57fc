"""Read settings, as users write them, into Megatron's config classes."""

import argparse
import contextlib
import copy
import dataclasses
import math
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from megatron.core import ModelParallelConfig
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

from pgkit.arguments import as_count, as_flag, as_number, dtype_spelled
from pgkit.errors import ConfigError, did_you_mean
from pgkit.layout import Layout
from pgkit.refusals import SettingsView, refuse
from pgkit.training import building
from pgkit.training.refused_optimizer import ANY_DDP

DTYPE_ALIASES = dict.fromkeys(("dtype", "param_dtype", "torch_dtype"), "params_dtype")
PARALLEL_ALIASES = DTYPE_ALIASES | {"sequence_parallel_enabled": "sequence_parallel"}


def as_dict(settings: object, what: str) -> dict[str, object]:
    if not isinstance(settings, Mapping):
        raise ConfigError(f"{what} is a {type(settings).__name__}. Pass a dict or a DictConfig.")
    return dict(settings)


def read_fields(
    config_class: type, settings: Mapping[str, object], aliases: Mapping[str, str]
) -> dict[str, Any]:
    """`settings` under their field names, with their fields' types. `None` means absent."""
    hints = {field.name: field.type for field in dataclasses.fields(config_class) if field.init}
    fields: dict[str, object] = {}
    written_as: dict[str, str] = {}
    for key, written in settings.items():
        name = key if key in hints else aliases.get(key)
        if name not in hints:
            raise ConfigError(
                f"{key!r} is not a setting of {config_class.__name__}."
                f"{did_you_mean(key, [*hints, *aliases])} Rename it or leave it out."
            )
        value = convert(key, written, hints[name])
        if value is None:
            continue
        if fields.setdefault(name, value) != value:
            raise ConfigError(
                f"{written_as[name]}={fields[name]!r} and {key}={value!r} set the same thing "
                "differently. Keep one of them."
            )
        written_as[name] = key
    return fields


def convert(key: str, value: object, hint: object) -> object:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        kinds = [option for option in options if option is not types.NoneType]
        if len(kinds) < len(options) and isinstance(value, str) and value in ("None", "null"):
            return None
        return convert(key, value, kinds[0] if len(kinds) == 1 else object)
    if value is None:
        return None
    if hint is bool:
        return as_flag(key, value)
    if hint is int:
        return as_count(key, value, least=-math.inf)
    if hint is float:
        return as_number(key, value)
    if hint is torch.dtype:
        return as_dtype(key, value)
    if origin is Literal and value not in options:
        raise ConfigError(f"{key}={value!r} is not a choice. Give one of {options}.")
    if options == (str, ...):
        if not isinstance(value, Sequence) or not all(isinstance(each, str) for each in value):
            raise ConfigError(f"{key}={value!r} is not valid. Give a list of strings.")
        return (value,) if isinstance(value, str) else tuple(value)
    if isinstance(value, Sequence) and not isinstance(value, str | tuple):
        return list(value)  # from a ListConfig
    return value


def as_dtype(key: str, value: object) -> torch.dtype:
    dtype = vars(torch).get(dtype_spelled(value))
    if not isinstance(dtype, torch.dtype):
        raise ConfigError(f"{key}={value!r} is not a dtype. Give 'bf16', 'fp16' or 'fp32'.")
    return dtype


def with_precision(fields: dict[str, object], default: torch.dtype) -> dict[str, Any]:
    """Make `params_dtype`, `bf16` and `fp16` say the same thing."""
    flags = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = fields.get("params_dtype")
    if dtype is None:
        turned_off = [flags[flag] for flag in flags if fields.get(flag) is False]
        fallback = torch.float32 if default in turned_off else default
        dtype = next((flags[flag] for flag in flags if fields.get(flag)), fallback)
    if dtype not in (*flags.values(), torch.float32):
        raise ConfigError(f"Megatron cannot train in {dtype}. Give 'bf16', 'fp16' or 'fp32'.")
    settled = {flag: dtype == flags[flag] for flag in flags}
    for flag, value in settled.items():
        if fields.get(flag, value) != value:
            raise ConfigError(
                f"{flag}={fields[flag]} contradicts the dtype, {dtype}. Give the dtype alone."
            )
    return {**fields, **settled, "params_dtype": dtype}


def build(config_class: type, fields: Mapping[str, object]) -> object:
    try:
        return config_class(**fields)
    except (AssertionError, ValueError) as error:
        stock = next(c for c in config_class.__mro__ if c.__module__.startswith("megatron."))
        raise ConfigError(f"Megatron refuses this {stock.__name__}: {error}") from error


def defaults_of(config_class: type) -> dict[str, object]:
    fields = dataclasses.fields(config_class)
    return {f.name: f.default for f in fields if f.init and f.default is not dataclasses.MISSING}


def read_object(config_class: type, given: object) -> Any:
    """A copy of a config object, with its values read as a dict's are. Dataclasses check none."""
    config = copy.copy(given)
    for field in dataclasses.fields(config_class):
        value = getattr(config, field.name, None)
        if value is None and field.type in (int, float) and field.default is not None:
            raise ConfigError(f"{field.name}=None is not valid. Give a number, or leave it out.")
        if field.init:
            setattr(config, field.name, convert(field.name, value, field.type))
    return config


@contextlib.contextmanager
def naming_settings(config_class: type, settings: Mapping[str, object]) -> Iterator[None]:
    """Megatron's own checks name a flag of its scripts, or nothing. Add what the user has set."""
    try:
        yield
    except ConfigError:
        raise
    except (AssertionError, ValueError) as error:
        changed = ", ".join(
            f"{name}={settings[name]!r}"
            for name, default in defaults_of(config_class).items()
            if settings.get(name, default) != default
        )
        raise ConfigError(
            f"Megatron refuses this {config_class.__name__}: {error} It has {changed}."
        ) from error


def parallel_sizes(layout: Layout) -> dict[str, int | None]:
    """A layout's sizes under their names in Megatron's configs."""
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.expt_tp,
    }


def ddp_config_from(ddp_config: object, instances: int = 1) -> DistributedDataParallelConfig:
    """A fresh config, since DDP writes to the one that it is given.

    A dict that does not say how many optimizer instances there are has `instances`.
    """
    kind = DistributedDataParallelConfig
    if isinstance(ddp_config, kind):
        config = read_object(kind, ddp_config)
    else:
        settings = {} if ddp_config is None else as_dict(ddp_config, "ddp_config")
        defaults = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
        config = kind()
        fields = defaults | read_fields(kind, settings, {})
        if fields["use_distributed_optimizer"]:
            fields.setdefault("num_distributed_optimizer_instances", instances)
        vars(config).update(fields)
    refuse(ANY_DDP, SettingsView(config))
    with naming_settings(kind, vars(config)):
        building.validate(config)
    return config


def declared_dtype(hf_config: dict[str, object]) -> torch.dtype | None:
    """transformers 4 called it `torch_dtype`."""
    names = (name for name in ("dtype", "torch_dtype") if hf_config.get(name) not in (None, "auto"))
    return next((as_dtype(name, hf_config[name]) for name in names), None)


def user_fields(megatron_config: object) -> dict[str, object]:
    """What the user set, under the field names of `TransformerConfig`."""
    if megatron_config is None:
        return {}
    if isinstance(megatron_config, TransformerConfig):  # a ModelParallelConfig, but with more
        raise ConfigError(
            "megatron_config is a TransformerConfig, which describes a model of its own. "
            "Pass a dict of the fields to set."
        )
    if isinstance(megatron_config, ModelParallelConfig):
        held = vars(megatron_config)
        fields = dataclasses.fields(ModelParallelConfig)
        chosen = {field.name for field in fields if held[field.name] != field.default}
        # Megatron derives these two from sizes that may have been left at 1.
        chosen -= {"expert_tensor_parallel_size", "microbatch_group_size_per_vp_stage"}
        chosen |= set() if held["bf16"] or held["fp16"] else {"params_dtype"}
        return {name: held[name] for name in chosen}
    if isinstance(megatron_config, argparse.Namespace | types.SimpleNamespace):
        megatron_config = vars(megatron_config)
    return read_fields(
        TransformerConfig, as_dict(megatron_config, "megatron_config"), PARALLEL_ALIASES
    )
