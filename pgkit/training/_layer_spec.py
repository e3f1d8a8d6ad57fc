"""The layers of a GPT: Transformer Engine's, or Megatron's in plain torch."""

from typing import Literal

from megatron.core.extensions.kitchen import HAVE_KITCHEN
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from pgkit._core.compat.megatron.attention import TorchAttention, require_torch_attention
from pgkit._core.compat.megatron.building import block_spec
from pgkit._core.compat.megatron.converted import additions_of
from pgkit._core.compat.megatron.engine_attention import engine_attention, why_no_backend
from pgkit._core.compat.megatron.versions import HAS_TRANSFORMER_ENGINE
from pgkit._core.groups.resolve import resolve_collection
from pgkit._errors import ConfigError, did_you_mean
from pgkit.collections import ProcessGroupCollection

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
        groups: Says which pipeline stage and device this is.
        layers: "transformer_engine", or "torch" for Megatron's plain layers with an attention
            that takes packed sequences and context parallelism. By default they are Transformer
            Engine's on a GPU where it is installed, unless `config.transformer_impl` is "local",
            and torch's attention fills in for settings that it has no kernel for.
    """
    groups = resolve_collection(groups)
    use_engine = _uses_engine(layers, config, groups)
    _require_gpt_layers(config)
    attention = _attention(config, groups, use_engine, may_fill_in=layers is None)
    with groups.activate():
        return block_spec(config, attention, vp_stage, groups.pp.rank(), use_engine=use_engine)


def _uses_engine(layers: object, config: TransformerConfig, groups: ProcessGroupCollection) -> bool:
    if layers is None:
        return _why_no_engine(config, groups) is None and config.transformer_impl != "local"
    if layers not in _LAYERS:
        raise ConfigError(
            f"layers={layers!r} is unknown.{did_you_mean(layers, _LAYERS)} "
            "Give 'torch', 'transformer_engine' or None."
        )
    if layers == "transformer_engine" and (reason := _why_no_engine(config, groups)):
        raise ConfigError(f"layers='transformer_engine' {reason}, or pass layers='torch'.")
    return layers == "transformer_engine"


def _why_no_engine(config: TransformerConfig, groups: ProcessGroupCollection) -> str | None:
    if additions_of(config):
        return "lacks what this model's family adds to a layer. Leave it out"
    if not HAS_TRANSFORMER_ENGINE:
        return "needs Transformer Engine, which is not installed. Install it"
    if groups.device.type != "cuda":
        return f"needs a GPU, and the collection is on {groups.device}. Create it on NCCL"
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


def _attention(
    config: TransformerConfig,
    groups: ProcessGroupCollection,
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
                f"Transformer Engine has no attention for {settings}. Change one of them, or "
                "leave layers out, which puts torch's attention in its layers."
            )
    require_torch_attention(config)
    return TorchAttention
