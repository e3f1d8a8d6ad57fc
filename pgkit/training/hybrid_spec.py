"""The layers of a hybrid model: Mamba's, and each half of a GPT's."""

import copy
import dataclasses
from typing import Any, Literal

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from pgkit.collections import ProcessGroupCollection
from pgkit.errors import ConfigError
from pgkit.families.built import own_layers_of
from pgkit.training.layer_spec import gpt_layer_spec
from pgkit.training.refusals import check_hybrid_config

_ATTENTION = ("input_layernorm", "self_attention", "self_attn_bda")
_MLP = ("pre_mlp_layernorm", "mlp", "mlp_bda")


def hybrid_stack_spec(
    config: TransformerConfig,
    *,
    groups: ProcessGroupCollection | None = None,
    layers: Literal["torch", "transformer_engine"] | None = None,
) -> ModuleSpec:
    """The spec for a `HybridModel`, or a `MambaModel`, whose pattern has `M`, `*`, `-` and `E`.

    Those are Mamba-2, attention, a dense MLP and experts. Mamba runs on torch's operations, unless
    mamba-ssm and causal-conv1d are installed and the model is on a GPU.

    Args:
        config: A `TransformerConfig`. A setting that the layers cannot run raises `ConfigError`.
        groups: As in `gpt_layer_spec`.
        layers: As in `gpt_layer_spec`.
    """
    # These are slow to import, and a GPT needs none of them.
    from megatron.core.ssm.mamba_block import MambaStackSubmodules

    from pgkit.models.layers.hybrid_stack import Stack

    check_hybrid_config(config)
    if config.multi_latent_attention or own_layers_of(config).adapt:
        what = "multi_latent_attention=True" if config.multi_latent_attention else "this family"
        raise ConfigError(f"hybrid_stack_spec has no layers for {what}. Use gpt_layer_spec.")
    block = gpt_layer_spec(_with_both_kinds(config), groups=groups, layers=layers)
    dense, sparse = block.layer_specs
    kinds = MambaStackSubmodules(
        mamba_layer=_mamba(dense.submodules),
        attention_layer=_half(dense, _ATTENTION),
        mlp_layer=_half(dense, _MLP),
        moe_layer=_half(sparse, _MLP),
    )
    return ModuleSpec(module=Stack, params={"norm": block.layer_norm}, submodules=kinds)


def _with_both_kinds(config: TransformerConfig) -> TransformerConfig:
    """That of a GPT with two layers on each stage. The second has the experts, if there are any."""
    gpt, stages = copy.copy(config), config.pipeline_model_parallel_size
    gpt.num_layers, gpt.moe_layer_freq = 2 * stages, [0, int(bool(config.num_moe_experts))] * stages
    gpt.virtual_pipeline_model_parallel_size = gpt.pipeline_model_parallel_layout = None
    gpt.num_layers_in_first_pipeline_stage = gpt.num_layers_in_last_pipeline_stage = None
    gpt.account_for_embedding_in_pipeline_split = gpt.account_for_loss_in_pipeline_split = False
    return gpt


def _half(layer: ModuleSpec, parts: tuple[str, ...]) -> ModuleSpec:
    kept = {n: getattr(layer.submodules, n) for n in (*parts, "sharded_state_dict_keys_map")}
    return dataclasses.replace(layer, submodules=type(layer.submodules)(**kept))


def _mamba(gpt: Any) -> ModuleSpec:
    """With attention's linears. Transformer Engine's first has the norm in it, under this key."""
    from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
    from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules

    from pgkit.models.layers.hybrid_stack import with_epsilon
    from pgkit.models.layers.mamba import Mixer

    attention = gpt.self_attention.submodules
    linears = MambaMixerSubmodules(in_proj=attention.linear_qkv, out_proj=attention.linear_proj)
    parts = MambaLayerSubmodules(
        norm=with_epsilon(gpt.input_layernorm),
        mixer=ModuleSpec(module=Mixer, submodules=linears),
        mamba_bda=gpt.self_attn_bda,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    return ModuleSpec(module=MambaLayer, submodules=parts)
