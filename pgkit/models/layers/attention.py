"""Attention in plain torch that takes packed sequences and context parallelism."""

import contextlib
import copy
import inspect
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from pgkit.errors import ConfigError
from pgkit.kernels.attention import Attention, fits_flash_attention
from pgkit.kernels.gathering import gathered
from pgkit.kernels.zigzag import in_order, own_runs
from pgkit.models.layers.tree import Tree, tree_of

_PACKED_OPTIONS = inspect.signature(varlen_attn).parameters.keys()


def packed_bounds(packed: PackedSeqParams) -> Tensor:
    padded: Tensor | None = packed.cu_seqlens_q_padded
    return packed.cu_seqlens_q if padded is None else padded


def packed_lengths(packed: PackedSeqParams) -> list[int]:
    """Those between `packed_bounds`. A step gives them, so that the host need not wait."""
    return getattr(packed, "padded_lengths", None) or packed_bounds(packed).diff().tolist()


def packed_tree(packed: PackedSeqParams | None) -> Tree | None:
    """If the row's sequences are branches that share their prefixes."""
    return None if packed is None else tree_of(packed_bounds(packed))


def number_samples(packed: PackedSeqParams) -> None:
    """Note each token's sample. Without it, Mamba's state crosses samples in 0.17 to 0.19."""
    bounds = packed_bounds(packed)
    tokens = torch.arange(sum(packed_lengths(packed)), device=bounds.device, dtype=bounds.dtype)
    packed.seq_idx = torch.searchsorted(bounds[1:], tokens, right=True, out_int32=True)[None]


def refused_by_torch_attention(config: TransformerConfig) -> list[str]:
    """The settings that `TorchAttention` would pass over."""
    layout = getattr(config, "attention_cp_layout", "zigzag")
    refused = {
        "qk_clip": config.qk_clip,
        "use_kitchen_attention": config.use_kitchen and config.use_kitchen_attention,
        "attention_cp_layout": config.context_parallel_size > 1 and layout != "zigzag",
    }
    return [name for name, applies in refused.items() if applies]


def require_torch_attention(config: TransformerConfig) -> None:
    for name in refused_by_torch_attention(config):
        raise ConfigError(
            f"torch's attention cannot run {name}={getattr(config, name)!r}. Leave it out."
        )


class TorchAttention(DotProductAttention):  # type: ignore[misc]
    """Under context parallelism a rank keeps its queries and gathers all keys and values."""

    def __init__(self, config: TransformerConfig, *args: object, **kwargs: object) -> None:
        unsplit = copy.copy(config)
        unsplit.context_parallel_size = 1  # the base class refuses any other
        for name in ("k_channels", "v_channels"):  # latent attention's, which the inputs show
            kwargs.pop(name, None)
        super().__init__(unsplit, *args, **kwargs)
        if isinstance(self.softmax_offset, torch.nn.Parameter):  # or the norm counts one rank's
            marks = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}
            vars(self.softmax_offset).update(marks)
        self.config = config
        self._softcap: float | None = getattr(config, "attn_logit_softcapping", None)
        # For each head, under the name that Megatron's `clip_qk` reads and resets.
        self.current_max_attn_logits: Tensor | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """Takes [sequence, batch, heads, size], or [tokens, heads, size] when packed."""
        cp_size = self.config.context_parallel_size
        if attention_bias is not None:
            raise ConfigError(
                "torch's attention takes no attention_bias. Leave it out, or build the model with "
                "layers='transformer_engine'."
            )
        causal = "causal" in (attn_mask_type or self.attn_mask_type).name
        if cp_size > 1:
            both = torch.cat([key, value], dim=-1)
            both = tensor_parallel.gather_from_sequence_parallel_region(
                both, tensor_parallel_output_grad=True, group=self.pg_collection.cp
            )
            key, value = both.split([key.size(-1), value.size(-1)], dim=-1)
        if tree := packed_tree(packed_seq_params):
            return self._attend_in_tree(query, key, value, tree).flatten(1)
        key, value = key.unflatten(0, (cp_size, -1)), value.unflatten(0, (cp_size, -1))
        if packed_seq_params is None:
            return self._attend(query, key, value, causal, attention_mask).flatten(-2)

        bounds = packed_bounds(packed_seq_params)
        if cp_size == 1 and not query.is_cpu and self._has_packed_kernel(query, value):
            longest = int(packed_seq_params.max_seqlen_q or len(query))
            bounds = bounds.int()
            sizes = bounds, bounds, longest, longest
            return self._attend_packed(query, key[0], value[0], None, sizes, causal).flatten(1)
        lengths = [length // cp_size for length in packed_lengths(packed_seq_params)]
        sequences = zip(
            query[:, None].split(lengths),
            key[:, :, None].split(lengths, dim=1),
            value[:, :, None].split(lengths, dim=1),
            strict=True,
        )
        return torch.cat([self._attend(q, k, v, causal, None) for q, k, v in sequences]).flatten(1)

    @property
    def _needs_scores(self) -> bool:
        changed = self._softcap is not None or self.softmax_offset is not None
        return changed or bool(self.config.log_max_attention_logit)

    @property
    def _scale(self) -> float:
        return float(self.softmax_scale * (self.scale_mask_softmax.scale or 1))

    def _has_packed_kernel(self, query: Tensor, value: Tensor) -> bool:
        """torch's is FlashAttention's, and has its limits."""
        fits = fits_flash_attention(query) and query.size(-1) >= value.size(-1)
        drops = self.training and self.attention_dropout.p > 0
        return fits and not (drops or self._needs_scores) and "window_size" in _PACKED_OPTIONS

    def _attend_in_tree(self, query: Tensor, key: Tensor, value: Tensor, tree: Tree) -> Tensor:
        if tree.cp_size > 1:
            key, value = key.index_select(0, tree.in_order), value.index_select(0, tree.in_order)
        attention = self._attention([run for _, run in tree.runs], causal=True, hidden=None)
        if not query.is_cpu and self._has_packed_kernel(query, value):
            # With fewer queries than keys, FlashAttention takes them for the last ones.
            places, *sizes = tree.gather(attention.back)
            return self._attend_packed(query, key, value, places, sizes, causal=True)
        attention = attrs.evolve(attention, branches=tree.for_attention)
        return self._run(attention, query[:, None], key[:, None], value[:, None])

    def _attend_packed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        places: Tensor | None,
        sizes: Sequence[Any],
        causal: bool,
    ) -> Tensor:
        """`places` picks the keys that `sizes` counts, if they are not all in order."""
        back, ahead = self.scale_mask_softmax.window_size or (-1, -1)
        options: dict[str, Any] = {"window_size": (back, 0 if causal else ahead)}
        if (repeats := query.size(1) // key.size(1)) > 1:
            if "enable_gqa" in _PACKED_OPTIONS:
                options["enable_gqa"] = True
            else:
                key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        width = value.size(-1)
        if width < query.size(-1):  # latent attention
            value = torch.nn.functional.pad(value, (0, query.size(-1) - width))
        as_they_are = contextlib.nullcontext([key, value])
        with as_they_are if places is None else gathered(places, key, value) as (key, value):
            context: Any = varlen_attn(query, key, value, *sizes, scale=self._scale, **options)
        return torch.as_tensor(context)[..., :width]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, hidden: Tensor | None
    ) -> Tensor:
        """`key` and `value` have a first axis for the rank that they came from."""
        cp_size, length = key.size(0), key.size(0) * key.size(1)
        # With a key-value cache there are fewer queries than keys: the last ones.
        runs = [range(length - len(query), length)]
        if cp_size > 1:
            runs = own_runs(length, cp_size, self.pg_collection.cp.rank())
        attention = self._attention(runs, causal, hidden)
        return self._run(attention, query, in_order(key), in_order(value))

    def _attention(self, runs: list[range], causal: bool, hidden: Tensor | None) -> Attention:
        window = self.scale_mask_softmax.window_size or (-1, -1)
        back, ahead = (None if side == -1 else side for side in window)
        return Attention(
            runs=runs,
            back=back,
            ahead=0 if causal else ahead,
            hidden=hidden,
            scale=self._scale,
            dropout=self.attention_dropout.p if self.training else 0.0,
            softcap=self._softcap,
            watch=self._note_logits if self.config.log_max_attention_logit else None,
        )

    def _run(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attention = self._adjusted(attention)
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        # Heads differ across TP. Under sequence parallelism the block has forked already.
        forks = attention.dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            return attention(query, key, value, self.softmax_offset).permute(2, 0, 1, 3)

    def _adjusted(self, attention: Attention) -> Attention:
        """For a subclass whose queries see other keys."""
        return attention

    def _note_logits(self, most: Tensor) -> None:
        before = self.current_max_attn_logits
        self.current_max_attn_logits = most if before is None else most.maximum(before)
