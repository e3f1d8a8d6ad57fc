"""Let Megatron's own layers take a row that is a tree."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.models.layers.attention import packed_tree
from pgkit.models.layers.engine_fallback import attend_for, is_engine_attention, stand_in_for
from pgkit.models.layers.tree import tree_of
from pgkit.models.record import record_of
from pgkit.protocols import Chunk
from pgkit.training.placement import Sharing
from pgkit.training.sharing.obstacles import head_needs_whole_samples
from pgkit.training.sharing.watching import Report
from pgkit.training.sharing.whole import WholeSamples
from pgkit.upstream.bindings import Change
from pgkit.upstream.megatron.decoder import PreDecoderHook
from pgkit.upstream.patches import Scope, patch, under, wrapping
from pgkit.upstream.torch.copies import to_device

_TURNING = ("attention:apply_rotary_pos_emb", "multi_latent_attention:apply_rotary_pos_emb")


@wrapping("glue", Scope.STEP, *under(".transformer.", *_TURNING))
def rotary_of_branches(stock: Any) -> object:
    """Turns a token after a shared prefix by its position in the sample, and not in its branch."""

    def turn(heads: Tensor, table: Tensor, *, cu_seqlens: Any = None, **options: object) -> object:
        if (tree := tree_of(cu_seqlens)) is None:
            return stock(heads, table, cu_seqlens=cu_seqlens, **options)
        return stock(heads[:, None], table[tree.positions], **options).squeeze(1)

    return turn


@patch("glue", Scope.STEP, uses=(".transformer.attention:SelfAttention.forward",))
def attention_to_prefixes(chunks: Sequence[Chunk]) -> list[Change]:
    """Where prefixes are shared, gives torch's attention the calls of Transformer Engine's, and
    turns off the fused rotary embedding of latent attention. Both know only whole sequences."""
    changes: list[Change] = []
    modules: list[Any] = [module for chunk in chunks for module in chunk.modules()]
    for module in modules:
        if is_engine_attention(getattr(module, "core_attention", None)):
            core = module.core_attention
            attend = functools.partial(_attend, core, core.forward, stand_in_for(module))
            changes.append((core, {"forward": attend}))
    if chunks[0].config.multi_latent_attention:
        changes += [(chunk.config, {"apply_rope_fusion": False}) for chunk in chunks]
    return changes


def _attend(core: Any, stock: Any, stand_in: Any, *inputs: Any, **options: Any) -> object:
    if packed_tree(packed := options.get("packed_seq_params")) is None:
        return stock(*inputs, **options)
    query, key, value, *_ = inputs
    return attend_for(core, stand_in, query, key, value, options["attn_mask_type"], packed)


@contextlib.contextmanager
def taking_trees(chunks: Sequence[Chunk]) -> Iterator[None]:
    with rotary_of_branches(), attention_to_prefixes(chunks):
        yield


@contextlib.contextmanager
def feeding_hooks_and_head(
    chunk: Chunk, sharing: Sharing, hooks: int, groups: ProcessGroupCollection, report: Report
) -> Iterator[None]:
    """For one pass, give pre-decoder hooks and the output layer the rows that they need."""
    cut_by = [groups.tp] * chunk.config.sequence_parallel + [groups.cp]
    samples = WholeSamples(sharing, cut_by, hooks, report)

    def widen(_layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, *others = inputs
        if sharing.sources is None:
            return samples.spread(hidden), *others
        return hidden.index_select(0, to_device(sharing.sources, hidden.device)), *others

    with contextlib.ExitStack() as undo:
        record_of(chunk).call_on_samples = samples.call
        undo.callback(setattr, record_of(chunk), "call_on_samples", None)
        if hooks:
            PreDecoderHook(chunk, samples.catch_up).attach(undo)
        if head_needs_whole_samples(chunk) or (chunk.post_process and sharing.sources is not None):
            undo.enter_context(chunk.output_layer.register_forward_pre_hook(widen, prepend=True))
        yield
