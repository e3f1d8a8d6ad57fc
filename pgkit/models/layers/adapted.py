"""Megatron's layer, with what a model family adds to it."""

import copy
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe import moe_utils, router
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from pgkit.models.layers.long_rope import LongRopeAttention
from pgkit.protocols import Config
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron.converted import additions_of
from pgkit.upstream.megatron.corrections import share_rotary_key
from pgkit.upstream.megatron.norms import NormOverHeads, ZeroCenteredNorm
from pgkit.upstream.megatron.versions import HAS_TRANSFORMER_ENGINE

# The keys that Transformer Engine's layers have, where a norm is part of the linear after it.
_LATENT_KEYS = {
    f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_"
    for x in ("q", "kv")
}
_DELTA_KEYS = {"input_layernorm.": "self_attention.in_proj.layer_norm_"}


def adapted_spec(spec: ModuleSpec, config: Config, *, linear: bool = False) -> ModuleSpec:
    """A copy of the spec of one of torch's layers. A `linear` one has a gated delta net."""
    added, spec = additions_of(config), copy.copy(spec)
    spec.module, spec.submodules = AdaptedLayer, (layer := copy.copy(spec.submodules))
    layer.self_attention = attention = copy.copy(layer.self_attention)
    attention.submodules = parts = copy.copy(attention.submodules)
    keys = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    if config.multi_latent_attention:
        layer.sharded_state_dict_keys_map = keys | _LATENT_KEYS
        has_rank = getattr(config, "q_lora_rank", 0) is not None
        attention.module = LatentAttention if has_rank else LatentAttentionWithoutQueryRank
    if added.zero_centered_norms:
        layer.input_layernorm = layer.pre_mlp_layernorm = ZeroCenteredNorm
        parts.q_layernorm = parts.k_layernorm = ZeroCenteredNorm
    if added.long_rope:
        parts.core_attention = LongRopeAttention
    if config.attention_output_gate:
        attention.module = GatedAttention
    if linear:
        from megatron.core.ssm import gated_delta_net as stock  # it may import fla

        from pgkit.models.layers.delta_net import DeltaNet

        linears = {"in_proj": parts.linear_qkv, "out_proj": parts.linear_proj}
        inside = stock.GatedDeltaNetSubmodules(out_norm=ZeroCenteredNorm, **linears)
        layer.self_attention = ModuleSpec(module=DeltaNet, submodules=inside)
        layer.sharded_state_dict_keys_map = keys | _DELTA_KEYS
    return spec


class LatentAttention(multi_latent_attention.MLASelfAttention):  # type: ignore[misc]
    def _run_core_attention(self, *args: object, **kwargs: object) -> object:
        """From 0.18, Megatron gives packed values the queries' width, and so cuts wider ones."""
        with Bindings((multi_latent_attention, {"_prepare_mla_core_attention_value": _as_it_is})):
            return super()._run_core_attention(*args, **kwargs)


def _as_it_is(_attention: object, _query: Tensor, value: Tensor, _packed: object) -> object:
    return value, False, value.size(-1), value.size(-1)


class LatentAttentionWithoutQueryRank(LatentAttention):
    def _resolve_qk_norm_config(self, submodules: object) -> dict[str, object]:
        """From 0.19, Megatron would norm the query's input along with the keys' latent."""
        return vars(submodules)


class AdaptedLayer(TransformerLayer):  # type: ignore[misc]
    def __init__(self, *args: object, **kwargs: object) -> None:
        # Older Megatron says that it has Transformer Engine here, and asks for its classes.
        with Bindings(
            (multi_latent_attention, {} if HAS_TRANSFORMER_ENGINE else {"HAVE_TE": False})
        ):
            super().__init__(*args, **kwargs)
        config, attention = self.config, self.self_attention
        added, epsilon, groups = (
            additions_of(config),
            config.layernorm_epsilon,
            attention.pg_collection,
        )
        if added.embedding_scale != 1 and self.layer_number == 1:
            self.register_forward_pre_hook(self._scale_input, with_kwargs=True)
        if added.post_norms:
            self.post_attention_layernorm = ZeroCenteredNorm(config, config.hidden_size, epsilon)
            self.post_mlp_layernorm = ZeroCenteredNorm(config, config.hidden_size, epsilon)
            for part in (attention, self.mlp):
                part.register_forward_hook(self._normalise_output)
        if added.window_rotary_base and attention.core_attention.scale_mask_softmax.window_size:
            self.window_rotary = RotaryEmbedding(
                config.kv_channels, 1.0, rotary_base=added.window_rotary_base, cp_group=groups.cp
            )
            attention.register_forward_pre_hook(self._turn_by_own_base, with_kwargs=True)
        wide = {"q_layernorm": config.num_attention_heads, "k_layernorm": config.num_query_groups}
        for name, heads in wide.items() if added.wide_qk_norm else ():
            norm = NormOverHeads(heads, config.kv_channels, epsilon, groups.tp)
            vars(norm.weight).update(vars(getattr(attention, name).weight))
            setattr(attention, name, norm)
        for name in ("q_layernorm", "kv_layernorm") if added.latent_epsilon else ():
            if hasattr(attention, name):
                getattr(attention, name).eps = added.latent_epsilon
        if config.multi_latent_attention:
            share_rotary_key(attention)  # for good, as the model may be run outside activate()
        if added.router_normalizes is not None and hasattr(self.mlp, "router"):
            self.mlp.router.__class__ = SigmoidRouter

    def _scale_input(self, _layer: object, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        scaled = hidden * torch.tensor(
            additions_of(self.config).embedding_scale, dtype=hidden.dtype
        )
        return ((scaled, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": scaled})

    def _normalise_output(self, part: object, _inputs: object, outputs: Any) -> object:
        norm = self.post_mlp_layernorm if part is self.mlp else self.post_attention_layernorm
        output, bias = outputs
        return norm(output if bias is None else output + bias), None

    def _turn_by_own_base(self, attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packed = kwargs.get("packed_seq_params") is not None
        length = len(kwargs["rotary_pos_emb"]) * (
            1 if packed else attention.pg_collection.cp.size()
        )
        return args, kwargs | {"rotary_pos_emb": self.window_rotary(length, packed_seq=packed)}


class GatedAttention(SelfAttention):  # type: ignore[misc]
    """With fewer key-value heads than ranks, older Megatron leaves a rank its peers' gates too."""

    def get_query_key_value_tensors(self, *args: object, **kwargs: object) -> object:
        query, key, value, gate = super().get_query_key_value_tensors(*args, **kwargs)
        gates = gate.split(query.size(2), dim=2)
        return query, key, value, gates[self.pg_collection.tp.rank() % len(gates)]


class SigmoidRouter(router.TopKRouter):  # type: ignore[misc]
    """DeepSeek's rule, for the sizes at which Megatron's is another."""

    def routing(self, *args: object, **kwargs: object) -> object:
        stock, config = router.topk_routing_with_score_function, self.config

        def route(logits: Tensor, *args: object, **kwargs: object) -> object:
            probs, chosen = stock(logits, *args, **kwargs)
            weights = logits.float().sigmoid() * chosen
            if additions_of(config).router_normalizes:
                weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
            return (weights * config.moe_router_topk_scaling_factor).type_as(probs), chosen

        with Bindings(
            (router, {"topk_routing_with_score_function": route}),
            (moe_utils, {"group_limited_topk": _within_best_groups}),
            (config, {"moe_router_fusion": False}),
        ):
            return super().routing(*args, **kwargs)


def _within_best_groups(
    scores: Tensor, topk: int, num_groups: int, group_topk: int, **unused: object
) -> object:
    """A group is as good as its two best experts together."""
    groups = scores.unflatten(1, (num_groups, -1))
    best = groups.topk(2).values.sum(-1).topk(group_topk).indices
    others = scores.new_ones(len(scores), num_groups, dtype=torch.bool).scatter(1, best, False)
    return groups.masked_fill(others[..., None], -torch.inf).flatten(1).topk(topk)
