"""Megatron's layer, with the corrections that latent attention, gates and routers need."""

import copy
import functools
from typing import Any

import torch
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe import moe_utils, router
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from pgkit.models.layers.attention import TorchAttention
from pgkit.protocols import Config
from pgkit.upstream.megatron.corrections import share_rotary_key
from pgkit.upstream.megatron.versions import has_transformer_engine
from pgkit.upstream.patches import Patch, Scope, under, wrapping

_LATENT = ".transformer.multi_latent_attention"
_ROUTING = Patch(
    "sigmoid_routing",
    "glue",
    Scope.STEP,
    "Chooses and weighs experts by DeepSeek's rule, at the sizes where Megatron's is another.",
    under(
        ".transformer.moe.",
        "router:topk_routing_with_score_function",
        "moe_utils:group_limited_topk",
    ),
)
# The keys that Transformer Engine's layers have, where a norm is part of the linear after it.
MLP_NORM_KEYS = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
_LATENT_KEYS = {
    f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_"
    for x in ("q", "kv")
}


def adapted_spec(spec: ModuleSpec, config: Config, router_normalizes: bool | None) -> ModuleSpec:
    """A deep copy of the spec of one layer, which a family is free to change."""
    spec = copy.deepcopy(spec)
    spec.params["router_normalizes"] = router_normalizes
    layer, attention = spec.submodules, spec.submodules.self_attention
    if config.multi_latent_attention:
        if config.transformer_impl == "local":
            layer.sharded_state_dict_keys_map = MLP_NORM_KEYS | _LATENT_KEYS
        has_rank = getattr(config, "q_lora_rank", 0) is not None
        if attention.module is multi_latent_attention.MLASelfAttention:
            attention.module = LatentAttention if has_rank else LatentAttentionWithoutQueryRank
    if config.attention_output_gate:
        attention.module = GatedAttention
    return spec


@functools.cache
def adapted_class(layer_class: type) -> type:
    """`AdaptedLayer`, mixed into a family's subclass of `TransformerLayer` if it has one."""
    if layer_class is TransformerLayer:
        return AdaptedLayer
    bases = (layer_class, AdaptedLayer)
    return type(layer_class.__name__, bases, {"__module__": layer_class.__module__})


class LatentAttention(multi_latent_attention.MLASelfAttention):  # type: ignore[misc]
    def _run_core_attention(self, *args: object, **kwargs: object) -> object:
        with uncut_latent_values():
            return super()._run_core_attention(*args, **kwargs)


@wrapping("glue", Scope.STEP, f"{_LATENT}:_prepare_mla_core_attention_value", since=(0, 18))
def uncut_latent_values(stock: Any) -> object:
    """Keeps the width of packed values in pgkit's latent attention. Megatron would give them the
    queries' width, and so cut wider ones."""

    def prepare(attention: Any, query: Tensor, value: Tensor, packed: object) -> object:
        width = value.size(-1)
        if width < query.size(-1) and not isinstance(attention.core_attention, TorchAttention):
            return stock(attention, query, value, packed)  # for Transformer Engine's kernels
        return value, False, width, width

    return prepare


@wrapping("glue", Scope.BUILD, f"{_LATENT}:HAVE_TE", before=(0, 17))
def latent_attention_knows_what_is_installed(stock: bool) -> object:
    """Tells latent attention when Transformer Engine is absent. Older Megatron says that it is
    there, and asks for its classes."""
    return stock and has_transformer_engine()


class LatentAttentionWithoutQueryRank(LatentAttention):
    def _resolve_qk_norm_config(self, submodules: object) -> dict[str, object]:
        """From 0.19, Megatron would norm the query's input along with the keys' latent."""
        return vars(submodules)


class AdaptedLayer(TransformerLayer):  # type: ignore[misc]
    """With `router_normalizes`, a `SigmoidRouter` takes the place of Megatron's router."""

    def __init__(self, *args: object, router_normalizes: bool | None, **kwargs: object) -> None:
        with latent_attention_knows_what_is_installed():
            super().__init__(*args, **kwargs)
        if self.config.multi_latent_attention:
            share_rotary_key(self.self_attention)  # for good: the model may run outside activate()
        if router_normalizes is not None and hasattr(self.mlp, "router"):
            self.mlp.router.__class__ = SigmoidRouter
            self.mlp.router.normalizes = router_normalizes


class GatedAttention(SelfAttention):  # type: ignore[misc]
    """With fewer key-value heads than ranks, older Megatron leaves a rank its peers' gates too."""

    def get_query_key_value_tensors(self, *args: object, **kwargs: object) -> object:
        query, key, value, gate = super().get_query_key_value_tensors(*args, **kwargs)
        gates = gate.split(query.size(2), dim=2)
        return query, key, value, gates[self.pg_collection.tp.rank() % len(gates)]


class SigmoidRouter(router.TopKRouter):  # type: ignore[misc]
    """DeepSeek's rule, for the sizes at which Megatron's is another."""

    normalizes: bool  # whether the chosen experts' weights add up to 1

    def routing(self, *args: object, **kwargs: object) -> object:
        _ROUTING.require()
        stock, config = router.topk_routing_with_score_function, self.config

        def route(logits: Tensor, *args: object, **kwargs: object) -> object:
            probs, chosen = stock(logits, *args, **kwargs)
            weights = logits.float().sigmoid() * chosen
            if self.normalizes:
                weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
            return (weights * config.moe_router_topk_scaling_factor).type_as(probs), chosen

        with _ROUTING.apply(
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
