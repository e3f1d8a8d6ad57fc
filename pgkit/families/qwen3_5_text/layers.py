"""Qwen3.5's layers: zero-centred norms, and a gated delta net in place of some attention."""

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from pgkit.models.layers.adapted import MLP_NORM_KEYS
from pgkit.models.layers.norms import ZeroCenteredNorm, use_zero_centered_norms

_DELTA_KEYS = {"input_layernorm.": "self_attention.in_proj.layer_norm_"}


def adapt(block: TransformerBlockSubmodules, config: TransformerConfig, first: int) -> None:
    use_zero_centered_norms(block)
    for number, spec in enumerate(block.layer_specs, first):
        if config.linear_attention_freq and config.linear_attention_freq[number]:
            layer = spec.submodules
            layer.self_attention = _delta_net_for(layer.self_attention)
            layer.sharded_state_dict_keys_map = MLP_NORM_KEYS | _DELTA_KEYS


def _delta_net_for(attention: ModuleSpec) -> ModuleSpec:
    from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules  # it may import fla

    from pgkit.families.qwen3_5_text.delta_net import DeltaNet

    linears = attention.submodules
    inside = GatedDeltaNetSubmodules(
        in_proj=linears.linear_qkv, out_norm=ZeroCenteredNorm, out_proj=linears.linear_proj
    )
    return ModuleSpec(module=DeltaNet, submodules=inside)
