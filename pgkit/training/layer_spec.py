"""The layers of a GPT: Transformer Engine's, or Megatron's in plain torch."""

import contextlib
import logging
from typing import Literal

import torch
from megatron.core.extensions.kitchen import HAVE_KITCHEN
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import members_of, open_collections
from pgkit.collections.resolve import find_collection, get_pg_size
from pgkit.emulation.engine.supply import engine_runs_on
from pgkit.errors import ConfigError, MissingGroupError, did_you_mean
from pgkit.families.built import own_layers_of
from pgkit.models.layers.attention import TorchAttention, require_torch_attention
from pgkit.models.layers.engine_attention import engine_attention, why_no_backend
from pgkit.models.layers.engine_versions import require_versions
from pgkit.training.block_spec import block_spec
from pgkit.upstream.megatron.converted import origin_of
from pgkit.upstream.megatron.versions import has_transformer_engine

_log = logging.getLogger("pgkit.training")
_LAYERS = ("torch", "transformer_engine")
# Each asks for a kind of layer that Megatron's GPT spec does not build, or that pgkit cannot run.
_OTHER_LAYERS = (
    "experimental_attention_variant",
    "heterogeneous_block_specs",
    "enable_mhc_connections",
    "wide_residual",
    "moe_shortcut_connection",
)


def gpt_layer_spec(
    config: TransformerConfig,
    vp_stage: int | None = None,
    *,
    groups: ProcessGroupCollection | None = None,
    layers: Literal["torch", "transformer_engine"] | None = None,
) -> TransformerBlockSubmodules:
    """The `transformer_layer_spec` for one chunk of a `GPTModel`, dense or MoE.

    A setting that the layers cannot run raises `ConfigError` here. `config` is not changed.

    Args:
        config: A `TransformerConfig`.
        vp_stage: The chunk's virtual stage, as `get_model` passes it.
        groups: Says which pipeline stage and device this is. Outside a provider and `activate()`,
            the default is an open collection with the config's sizes.
        layers: "transformer_engine", or "torch" for Megatron's plain layers with an attention
            that takes packed sequences and context parallelism. By default they are Transformer
            Engine's on a GPU where it is installed, unless `config.transformer_impl` is "local",
            and torch's attention fills in for settings that it has no kernel for.
    """
    groups = find_collection(groups) or _open_collection_for(config, layers)
    use_engine = _uses_engine(layers, config, groups.device if groups else _likely_device())
    _require_gpt_layers(config)
    if use_engine and config.num_moe_experts:
        _check_experts(config, groups)
    attention = _attention(config, groups, use_engine, may_fill_in=layers is None)
    with groups.activate() if groups else contextlib.nullcontext():
        stage = groups.pp.rank() if groups else 0
        return block_spec(config, attention, vp_stage, stage, use_engine=use_engine)


def _likely_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _sizes(groups: ProcessGroupCollection) -> tuple[int, ...]:
    """A borrowed collection may lack some of these groups, and a layout."""
    return tuple(get_pg_size(getattr(groups, role, None)) for role in ("tp", "pp", "cp"))


def _open_collection_for(
    config: TransformerConfig, layers: object
) -> ProcessGroupCollection | None:
    """One that the model could be built on, if they all lead to the same layers.

    `None` if none is open yet, and the layers depend on neither the stage nor the device.
    """
    stages = config.pipeline_model_parallel_size
    sizes = (config.tensor_model_parallel_size, stages, config.context_parallel_size)
    fitting = [groups for groups in open_collections if _sizes(groups) == sizes]
    if len({(groups.pp.rank(), groups.device.type) for groups in fitting}) == 1:
        return fitting[0]
    if stages == 1 and not _uses_engine(layers, config, _likely_device()):
        return None
    raise MissingGroupError(
        f"The layers depend on this rank's pipeline stage and device, and {len(fitting)} open "
        f"collections have the config's (tp, pp, cp) of {sizes}. Pass the collection as groups=, "
        "or call gpt_layer_spec inside the provider."
    )


def _uses_engine(layers: object, config: TransformerConfig, device: torch.device) -> bool:
    if layers is None:
        wanted = device.type == "cuda" and config.transformer_impl != "local"
        return wanted and _why_no_engine(config, device) is None
    if layers not in _LAYERS:
        raise ConfigError(
            f"layers={layers!r} is unknown.{did_you_mean(layers, _LAYERS)} "
            "Give 'torch', 'transformer_engine' or None."
        )
    if layers == "transformer_engine" and (reason := _why_no_engine(config, device)):
        raise ConfigError(f"layers='transformer_engine' {reason}, or pass layers='torch'.")
    return layers == "transformer_engine"


def _why_no_engine(config: TransformerConfig, device: torch.device) -> str | None:
    if own_layers_of(config).needs_torch:
        return "lacks what this model's family adds to a layer. Leave it out"
    if not engine_runs_on(device) and not torch.cuda.is_available():
        return (
            "needs Transformer Engine, which pgkit supplies with no GPU only inside replace_mpu(). "
            "Build and run the model there"
        )
    if not has_transformer_engine():
        return "needs Transformer Engine, which is not installed. Install it"
    if not engine_runs_on(device):
        return f"needs a GPU, and the collection is on {device}. Create it on NCCL"
    return None


def _require_gpt_layers(config: TransformerConfig) -> None:
    for name in _OTHER_LAYERS:
        if value := getattr(config, name, None):
            raise ConfigError(
                f"gpt_layer_spec does not build the layers for {name}={value!r}. Leave it out."
            )
    if config.use_kitchen and not HAVE_KITCHEN:
        raise ConfigError("use_kitchen=True needs Kitchen, which is not installed. Leave it out.")
    for name in ("moe_layer_freq", "window_attn_skip_freq"):
        value = getattr(config, name)
        if isinstance(value, list):
            spare = len(value) - config.num_layers  # a model that is cut short keeps its windows
            usable = spare == 0 or (spare > 0 and name == "window_attn_skip_freq")
        else:
            usable = value is None or (isinstance(value, int) and value != 0)
        if not usable:
            raise ConfigError(
                f"{name}={value!r} does not say which layers it means. Give a positive int, or a "
                f"list with a 0 or a 1 for each of the {config.num_layers} layers."
            )


def _check_experts(config: TransformerConfig, groups: ProcessGroupCollection | None) -> None:
    """In a config of the user's own, a False may be a choice or Megatron's default."""
    several = config.num_moe_experts > config.expert_model_parallel_size
    is_first = groups is not None and torch.distributed.get_rank() == members_of(groups).ranks[0]
    if config.moe_grouped_gemm:
        require_versions(["moe_grouped_gemm"])
    elif several and not origin_of(config) and is_first:
        _log.warning(
            "Transformer Engine's layers will run the experts one by one. Set "
            "moe_grouped_gemm=True in the config to run them in one product."
        )


def _attention(
    config: TransformerConfig,
    groups: ProcessGroupCollection | None,
    use_engine: bool,
    *,
    may_fill_in: bool,
) -> object:
    if use_engine:
        settings = why_no_backend(config)
        if settings is None:
            return engine_attention(config, groups)
        if not may_fill_in:
            raise ConfigError(
                f"Transformer Engine has no attention for {settings}. Change that, or "
                "leave layers out, which puts torch's attention in its layers."
            )
    require_torch_attention(config)
    return TorchAttention
