"""The specs of a chunk's layers, and of the prediction layers that follow them."""

import copy
import pkgutil

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from pgkit.errors import ConfigError
from pgkit.families.built import own_layers_of
from pgkit.models.layers.adapted import adapted_class, adapted_spec
from pgkit.models.layers.attention import TorchAttention
from pgkit.upstream.megatron.versions import has_transformer_engine


def block_spec(
    config: TransformerConfig,
    attention: object,
    vp_stage: int | None,
    stage: int,
    *,
    use_engine: bool,
) -> TransformerBlockSubmodules:
    """Megatron's layers for one chunk, with `attention` in place of its own."""
    config = copy.copy(config)
    config.transformer_impl = "transformer_engine" if use_engine else "local"
    # The weights of the grouped experts that are not Transformer Engine's cannot be resharded.
    config.moe_grouped_gemm = config.moe_grouped_gemm and use_engine
    config.moe_use_legacy_grouped_gemm = False
    try:
        kinds = (use_engine, config.normalization, config.qk_l2_norm)
        block = get_gpt_decoder_block_spec(config, *kinds, vp_stage=vp_stage, pp_rank=stage)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"Megatron cannot make the layers for {vp_stage=}: {error}") from error
    if not use_engine:  # before 0.20 it is Apex's wherever that is installed, which refuses RMSNorm
        rms_norm = config.normalization == "RMSNorm"
        block.layer_norm = LocalSpecProvider().layer_norm(rms_norm=rms_norm)
    if not (config.use_kitchen and config.use_kitchen_attention):
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = attention
    own = own_layers_of(config)
    if not (own or config.multi_latent_attention):
        return block
    block.layer_specs = [adapted_spec(s, config, own.router_normalizes) for s in block.layer_specs]
    if own.adapt:
        adapt = pkgutil.resolve_name(own.adapt) if isinstance(own.adapt, str) else own.adapt
        adapt(block, config, get_transformer_layer_offset(config, vp_stage, stage), **own.options)
    for spec in block.layer_specs:
        spec.module = adapted_class(spec.module)
    return block


def prediction_spec(
    config: TransformerConfig, block: TransformerBlockSubmodules, vp_stage: int | None, stage: int
) -> object:
    """Multi-token prediction after `block`, with full attention even if that ends in linear."""
    last = block.layer_specs[-1]
    own = own_layers_of(config)
    plain_norms = own.needs_torch or "Torch" in str(block.layer_norm)
    if own and config.linear_attention_freq:
        plain = copy.copy(config)
        plain.linear_attention_freq = [0] * config.num_layers
        last = block_spec(plain, TorchAttention, vp_stage, stage, use_engine=False).layer_specs[-1]
    layers = TransformerBlockSubmodules([last])
    use_engine = has_transformer_engine() and not plain_norms
    spec = get_gpt_mtp_block_spec(config, layers, use_engine, vp_stage, stage)
    for parts in (layer.submodules for layer in spec.layer_specs) if spec else ():
        parts.enorm = parts.hnorm = parts.layer_norm = block.layer_norm
    return spec
