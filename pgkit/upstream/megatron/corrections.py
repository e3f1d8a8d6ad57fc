"""Faults of Megatron that silently give several ranks other gradients than one rank gets.

`activate()` corrects them for any spec and any training loop. Megatron runs without them, unlike
the patches in `fixes`, and `turned_off("correction")` leaves them out.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig, multi_latent_attention
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.moe import router as router_module
from megatron.core.utils import get_pg_size, get_tensor_model_parallel_group_if_none
from torch import Tensor

from pgkit.protocols import Chunk
from pgkit.upstream.bindings import Bindings, Change
from pgkit.upstream.megatron.padding import PADDING_LOGIT
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import Feature, Scope, models_with, wrapping

_TEST = "test_two_ranks_get_one_ranks_gradients_and_only_with_each_correction"
_SMOOTHED_LOSSES = Feature(
    (".tensor_parallel:vocab_parallel_cross_entropy",),
    lambda vocab_parallel_logits, target, label_smoothing=0, *rest, **more: label_smoothing,
)
_SPLIT_MODELS = models_with(lambda config: config.tensor_model_parallel_size > 1)
_LATENT_MODELS = models_with(
    lambda config: config.multi_latent_attention and config.tensor_model_parallel_size > 1
)
_DELTA_NETS = {"GatedDeltaNet", "_GDNBase"}  # by name, since their module may import fla
_SPLIT_WEIGHTS = (
    (tensor_parallel.ColumnParallelLinear, 0),
    (tensor_parallel.VocabParallelEmbedding, 0),
    (tensor_parallel.RowParallelLinear, 1),
)


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".tensor_parallel.cross_entropy:_VocabParallelCrossEntropy.apply",
    needed_by=_SMOOTHED_LOSSES,
    test=_TEST,
)
def label_smoothing(stock: Any) -> object:
    """Smooths labels over all real words, where Megatron takes one TP rank's part of the vocabulary
    for the whole."""

    def apply(logits: Tensor, target: Tensor, smoothing: float = 0.0, *rest: Any) -> object:
        if not 0 < smoothing < 1:
            return stock(logits, target, smoothing, *rest)
        tp = get_tensor_model_parallel_group_if_none(rest[0] if rest else None)
        lead = _lead_over_other_words(logits.float(), target, tp)
        overwritten = logits.to(torch.float32, copy=True)
        return stock(overwritten, target, 0.0, *rest) + smoothing * lead

    return staticmethod(apply)


def _lead_over_other_words(logits: Tensor, target: Tensor, tp: dist.ProcessGroup) -> Tensor:
    """The target's logit less the mean of the others. Rows that pad the vocabulary are no words."""
    width = logits.size(-1)
    column = target - tp.rank() * width
    held = (column >= 0) & (column < width)
    of_target = logits.gather(-1, column.where(held, 0)[..., None]).squeeze(-1).where(held, 0)
    is_word = logits > PADDING_LOGIT / 2
    own = torch.stack([of_target, logits.where(is_word, 0).sum(-1), is_word.sum(-1).float()])
    of_target, of_all, words = tensor_parallel.reduce_from_tensor_model_parallel_region(own, tp)
    lead: Tensor = of_target - (of_all - of_target) / (words - 1)
    return lead


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".models.common.language_module.language_module:LanguageModule.compute_language_model_loss",
    needed_by=_SPLIT_MODELS,
    test=_TEST,
)
def labels_with_gathered_logits(stock: Any) -> object:
    """Splits gathered logits again, since a model's loss takes them for one rank's part."""

    @functools.wraps(stock)
    def loss(self: Any, labels: Tensor, logits: Tensor, *args: object, **kwargs: object) -> object:
        layer, tp = getattr(self, "output_layer", None), self.pg_collection.tp
        whole = getattr(layer, "output_size", getattr(self, "vocab_size", None))
        if tp.size() > 1 and logits.size(-1) == whole:
            logits = tensor_parallel.scatter_to_tensor_model_parallel_region(logits, tp)
        # The loss overwrites fp32 logits, which autograd refuses for a gather over one rank.
        if logits._is_view() and logits.dtype == torch.float32:
            logits = logits.clone()
        return stock(self, labels, logits, *args, **kwargs)

    return loss


class _RotaryKeyForAllHeads:
    """A forward hook for the projection that makes latent attention's latent and rotary key."""

    def __init__(self, attention: Any) -> None:
        self._config, self._tp = attention.config, attention.pg_collection.tp

    def __call__(self, _linear: object, _inputs: object, outputs: Any) -> object:
        return self.shared(outputs[0]), *outputs[1:]

    def shared(self, projected: Tensor) -> Tensor:
        config, tp = self._config, self._tp
        widths = [config.kv_lora_rank, config.qk_pos_emb_head_dim]
        if projected.size(-1) != sum(widths):
            projected = tensor_parallel.gather_from_tensor_model_parallel_region(projected, tp)
            if config.sequence_parallel:
                projected = tensor_parallel.scatter_to_sequence_parallel_region(projected, tp)
        # Given whole features and part of the sequence, Megatron sums the key's gradient itself.
        if config.sequence_parallel or _copies_to_heads():
            return projected
        latent, key = projected.split(widths, dim=-1)
        key = tensor_parallel.copy_to_tensor_model_parallel_region(key, tp)
        if key.requires_grad:  # older Megatron loses the sum of a gradient that is a slice
            key.register_hook(Tensor.contiguous)
        return torch.cat([latent, key], dim=-1)


def _copies_to_heads() -> bool:
    """Whether this Megatron has the call that would sum the key's gradient. None does, to 0.21."""
    return hasattr(multi_latent_attention, "copy_to_tensor_model_parallel_region")


def share_rotary_key(attention: Any) -> contextlib.AbstractContextManager[object]:
    """Correct one latent attention from this call on, until the result is left as a context."""
    linear: torch.nn.Module = attention.linear_kv_down_proj
    done = any(isinstance(hook, _RotaryKeyForAllHeads) for hook in linear._forward_hooks.values())
    if done or attention.pg_collection.tp.size() == 1:
        return contextlib.nullcontext()
    return linear.register_forward_hook(_RotaryKeyForAllHeads(attention))


def _sharing_fused_rotary_key(attention: Any) -> Bindings:
    """For the attention that projects queries and keys down in one product."""
    stock, hook = attention._qkv_down_projection, _RotaryKeyForAllHeads(attention)

    def project(*args: object, **kwargs: object) -> object:
        query, projected = stock(*args, **kwargs)
        return query, hook.shared(projected)

    return latent_rotary_key.apply((attention, {"_qkv_down_projection": project}))


def _with_shared_rotary_key(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def tensors(self: Any, *args: object, **kwargs: object) -> object:
        if self.pg_collection.tp.size() == 1:
            return stock(self, *args, **kwargs)
        fused = hasattr(self, "linear_qkv_down_proj")
        with _sharing_fused_rotary_key(self) if fused else share_rotary_key(self):
            return stock(self, *args, **kwargs)

    return tensors


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".transformer.multi_latent_attention:MLASelfAttention.get_query_key_value_tensors",
    needed_by=_LATENT_MODELS,
    test=_TEST,
)
def latent_rotary_key(stock: Any) -> object:
    """Sums the gradient of latent attention's rotary key over TP. All heads share that key, and
    Megatron keeps only the part from a rank's own heads."""
    return _with_shared_rotary_key(stock)


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".transformer.experimental_attention_variant.absorbed_mla:"
    "AbsorbedMLASelfAttention.get_query_key_value_tensors",
    since=(0, 17),
    needed_by=_LATENT_MODELS,
    test=_TEST,
)
def absorbed_rotary_key(stock: Any) -> object:
    """Does the same for the absorbed form of latent attention."""
    return _with_shared_rotary_key(stock)


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".optimizer:_get_param_groups",
    needed_by=_SPLIT_MODELS,
    test=_TEST,
)
def split_parameters_in_the_norm(stock: Any) -> object:
    """Notes as split attention sinks (before 0.21), weights that Megatron did not draw (before
    0.18), and grouped experts, which Transformer Engine leaves unmarked from 2.13. Otherwise the
    gradient norm would count only TP rank 0's part of them. Notes that library's duplicated
    linears as whole (before 0.17), or it would count every rank's copy."""

    @functools.wraps(stock)
    def parameter_groups(model_chunks: list[Chunk], *args: object, **kwargs: object) -> object:
        for chunk in model_chunks:
            for parameter, axis in _split_parameters(chunk):
                if not getattr(parameter, "tensor_model_parallel", False):
                    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis)
                    vars(parameter).setdefault("partition_stride", 1)
            for module in chunk.modules():
                if type(module).__name__ == "TELinear" and module.parallel_mode is None:
                    vars(module.weight)["tensor_model_parallel"] = False
        return stock(model_chunks, *args, **kwargs)

    return parameter_groups


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".transformer.transformer_layer:TransformerLayer.__init__",
    needed_by=models_with(
        lambda config: config.softmax_type == "learnable" and config.context_parallel_size > 1
    ),
    test="test_the_engines_sinks_get_one_ranks_gradient_under_cp",
)
def engine_sinks_under_cp(stock: Any) -> object:
    """Divides the gradient of Transformer Engine's learnable attention sinks by the CP size. That
    library gives each CP rank the whole gradient, and Megatron sums over those ranks."""

    @functools.wraps(stock)
    def build(self: Any, *args: object, **kwargs: object) -> None:
        stock(self, *args, **kwargs)
        if self.config.softmax_type != "learnable" or self.config.context_parallel_size == 1:
            return
        for module in self.modules():
            if any(kind.__name__ == "TEDotProductAttention" for kind in type(module).__mro__):
                module.register_forward_pre_hook(_hide_sinks_behind_a_view)
                module.register_forward_hook(_show_sinks, always_call=True)

    return build


def _hide_sinks_behind_a_view(attention: Any, inputs: object) -> None:
    view = attention.softmax_offset.view_as(attention.softmax_offset)
    if view.requires_grad:
        view.register_hook(lambda gradient: gradient / attention.config.context_parallel_size)
        vars(attention)["softmax_offset"] = view


def _show_sinks(attention: Any, inputs: object, output: object) -> None:
    vars(attention).pop("softmax_offset", None)


def _split_parameters(chunk: torch.nn.Module) -> Iterator[tuple[Tensor, int]]:
    for path, module in chunk.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if hasattr(module, "num_gemms") and path.endswith("linear_fc1"):
            yield from ((parameter, 0) for parameter in own.values())
        if hasattr(module, "num_gemms") and path.endswith("linear_fc2"):
            yield from ((own[name], 1) for name in own if name.startswith("weight"))
        if "softmax_offset" in own:
            yield own["softmax_offset"], 0
        for kind, axis in _SPLIT_WEIGHTS:
            if isinstance(module, kind) and "weight" in own:
                yield own["weight"], axis


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".distributed.finalize_model_grads:_allreduce_non_tensor_model_parallel_grads",
    adds=("torch.nn:Parameter.sequence_parallel",),
    needed_by=_SPLIT_MODELS,
    test=_TEST,
)
def replicated_norms(stock: Any) -> object:
    """Picks the norms whose gradients are summed over TP by their place in the layer. Megatron goes
    by names, so it misses a delta net's before 0.21, and those of queries and keys unless
    `qk_layernorm` is set. It also sums that of latent attention's queries, which is whole."""

    @functools.wraps(stock)
    def sum_over_tp(model: list[Chunk], config: TransformerConfig, tp_group: Any = None) -> None:
        if get_pg_size(get_tensor_model_parallel_group_if_none(tp_group)) == 1:
            return
        # Only the parameters' own attribute is left to decide.
        changes: list[Change] = [(config, {"sequence_parallel": True, "qk_layernorm": False})]
        changes += [
            (parameter, {"sequence_parallel": partial})
            for chunk in model
            for parameter, partial in _has_partial_gradient(chunk, config).items()
            if partial != getattr(parameter, "sequence_parallel", False)
        ]
        with replicated_norms.apply(*changes):
            stock(model, config, tp_group)

    return sum_over_tp


def _has_partial_gradient(chunk: torch.nn.Module, config: TransformerConfig) -> dict[Tensor, bool]:
    def by_sequence(parameter: Tensor) -> bool:
        return bool(config.sequence_parallel and getattr(parameter, "sequence_parallel", False))

    partial: dict[Tensor, bool] = {
        parameter: by_sequence(parameter)
        or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
        for name, parameter in chunk.named_parameters()
    }
    for module in chunk.modules():
        if isinstance(module, Attention) and hasattr(module, "kv_layernorm"):
            # Latent attention norms its queries before they are split into heads.
            partial |= dict.fromkeys(_in(module, "q_layernorm"), module.config.sequence_parallel)
        elif isinstance(module, Attention):
            one_head = (module.hidden_size_per_attention_head,)
            norms = _in(module, "q_layernorm", "k_layernorm")
            partial |= {parameter: True for parameter in norms if parameter.shape == one_head}
        elif "out_norm" in module._modules and _sums_nothing_itself(module):
            partial |= dict.fromkeys(_in(module, "out_norm"), True)
    return partial


def _in(module: torch.nn.Module, *names: str) -> list[Tensor]:
    children = (child for name, child in module.named_children() if name in names)
    return [parameter for child in children for parameter in child.parameters()]


def _sums_nothing_itself(module: torch.nn.Module) -> bool:
    is_delta_net = not _DELTA_NETS.isdisjoint(kind.__name__ for kind in type(module).__mro__)
    return is_delta_net and not hasattr(module.out_norm, "sums_its_gradient")


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".transformer.moe.router:TopKRouter.apply_z_loss",
    uses=(".transformer.moe.router:z_loss_func",),
    needed_by=models_with(lambda config: config.moe_z_loss_coeff),
    test=_TEST,
)
def z_loss_over_real_tokens(stock: Any) -> object:
    """Weighs each rank's z-loss by its tokens, with one small all-reduce in each layer. Megatron
    averages over ranks that padding leaves unequal, and before 0.19 divides by them once more with
    `calculate_per_token_loss`."""

    @functools.wraps(stock)
    def apply_z_loss(self: Any, logits: Tensor, padding_mask: Any = None) -> object:
        alone = self.config.moe_z_loss_coeff is None or self.tp_cp_group.size() == 1
        if alone or hasattr(self, "_pgkit_z_loss_is_weighed"):
            return stock(self, logits, padding_mask)
        mean_of_own = router_module.z_loss_func

        def z_loss_func(*args: object, **kwargs: object) -> Tensor:
            tokens = len(logits) if padding_mask is None else (~padding_mask).sum()
            return _weighed_by_tokens(self, mean_of_own(*args, **kwargs), tokens)

        with z_loss_over_real_tokens.apply((router_module, {"z_loss_func": z_loss_func})):
            return stock(self, logits, padding_mask)

    return apply_z_loss


def z_loss_weighed_by_caller(router: Any) -> Change:
    """For a caller that knows every rank's tokens without asking them."""
    return router, {"_pgkit_z_loss_is_weighed": True}


def _weighed_by_tokens(router: Any, loss: Tensor, tokens: Tensor | int) -> Tensor:
    """Its value, which Megatron only logs, is the mean over all ranks' tokens."""
    config, own = router.config, loss.detach().float()
    # Where CP ranks run microbatches of their own, they would not all come here.
    apart = any(getattr(config, f"{kind}_context_parallel", 0) for kind in ("hybrid", "dynamic"))
    group = router.tp_group if apart else router.tp_cp_group
    totals = torch.stack([own, torch.ones_like(own)]) * tokens
    dist.all_reduce(totals, group=group)
    total_loss, total_tokens = totals[0], totals[1].clamp(min=1)
    if router.calculate_per_token_loss:  # Megatron goes on to multiply it by this rank's tokens
        weight = router.tp_cp_group.size() if MEGATRON < (0, 19) else 1
    else:
        weight = tokens * group.size() / total_tokens
    weighed: Tensor = (loss - loss.detach()) * weight + total_loss / total_tokens
    return weighed


@wrapping(
    "correction",
    Scope.ACTIVATE,
    ".transformer.moe.moe_layer:MoELayer.forward",
    needed_by=models_with(lambda config: config.num_moe_experts and config.sequence_parallel),
    test="test_a_later_stage_takes_its_part_of_the_padding_mask",
)
def padding_mask_on_every_stage(stock: Any) -> object:
    """Splits a padding mask for sequence parallelism in the MoE layer, since a model does so only
    on the first stage."""

    @functools.wraps(stock)
    def forward(self: Any, hidden_states: Tensor, *args: object, **kwargs: Any) -> object:
        mask, tp = kwargs.get("padding_mask"), self.attn_tp_group
        if mask is not None and mask.size(1) == len(hidden_states) * tp.size():
            kwargs["padding_mask"] = mask.chunk(tp.size(), dim=1)[tp.rank()]
        return stock(self, hidden_states, *args, **kwargs)

    return forward
