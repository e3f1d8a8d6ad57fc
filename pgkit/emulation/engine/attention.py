"""`DotProductAttention`.

Under context parallelism a rank keeps its queries and gathers all keys and values, whatever the
`cp_comm_type`. It refuses what the library cannot run with that type, but for fp32, which it runs.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from pgkit.emulation.engine import exchanges
from pgkit.emulation.engine.base import TransformerEngineBaseModule, placed, refuse
from pgkit.emulation.engine.packed import places
from pgkit.errors import ConfigError
from pgkit.kernels.attention import Attention
from pgkit.kernels.zigzag import in_order

_MASK_TYPES = (
    "no_mask", "padding", "arbitrary", "causal", "padding_causal", "causal_bottom_right",
    "padding_causal_bottom_right",
)  # fmt: skip
_Window = tuple[int, int]


class CPLoadBalancingStrategy(enum.Enum):
    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"


@attrs.frozen
class _Band:
    """The keys that a query sees around its own position. `None` stands for all on that side.

    With `bottom_right`, a sequence's last query lines up with its last key, and otherwise its first
    with its first.
    """

    back: int | None
    ahead: int | None
    bottom_right: bool

    def spans(self, position: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Each query's first key and the end of its keys, given the lengths of its sequence."""
        own = position + (keys - queries) * self.bottom_right
        first = torch.zeros_like(own) if self.back is None else (own - self.back).clamp(min=0)
        end = keys.expand_as(own) if self.ahead is None else keys.minimum(own + self.ahead + 1)
        return torch.stack([first, end])


def _mask_type(given: str) -> str:
    name = given.replace(",", "_").replace("causal_padding", "padding_causal")
    if name not in _MASK_TYPES:
        raise ValueError(f"attn_mask_type={given!r} is none of {_MASK_TYPES}.")
    return name


def _window(mask_type: str, given: _Window | None) -> _Window:
    """The window as the library reads it: whether it looks ahead follows the mask's type."""
    back, ahead = given or (-1, -1)
    if back == -1 and ahead in (-1, 0):
        return -1, 0 if "causal" in mask_type else -1
    if back < 0 or (ahead < 0 and "causal" not in mask_type):
        raise ValueError(f"window_size={given} does not fit attn_mask_type={mask_type!r}.")
    return back, 0 if "causal" in mask_type else ahead


def _pardon_extra_state(module: torch.nn.Module, keys: Any) -> None:
    """Megatron leaves attention's extra state out of its checkpoints."""
    own = "core_attention._extra_state"
    keys.missing_keys[:] = [key for key in keys.missing_keys if own not in key]


class DotProductAttention(TransformerEngineBaseModule):
    softmax_offset: Tensor | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: _Window | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: ProcessGroup | list[ProcessGroup] | None = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._join(tp_group, tp_size)
        sizes = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = sizes
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        self.num_gqa_groups_per_partition = self.num_gqa_groups // self.tp_size
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.attn_mask_type = _mask_type(attn_mask_type)
        self.window_size = _window(self.attn_mask_type, window_size)
        self.bottom_right_diagonal, self.softcap = bottom_right_diagonal, softcap
        self.softmax_scale = sizes[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.attention_dropout, self.return_max_logit = attention_dropout, return_max_logit
        self.layer_number = layer_number or 1
        # Under sequence parallelism Megatron's block has forked the tracker already.
        self._tracker = None if sequence_parallel else get_rng_state_tracker
        DotProductAttention.set_context_parallel_group(
            self, cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )

        self.softmax_type = softmax_type
        if softmax_type == "vanilla":
            self.softmax_offset = None
        elif softmax_type in ("off-by-one", "learnable"):
            offset = torch.zeros(num_attention_heads // self.tp_size, device=placed())
            learns = softmax_type == "learnable"
            self.softmax_offset = torch.nn.Parameter(offset) if learns else offset
        else:
            raise ValueError(f"softmax_type={softmax_type!r} is unknown.")
        self.fused_attention = torch.nn.Module()  # Megatron puts a hook on it
        self.register_load_state_dict_post_hook(_pardon_extra_state)  # type: ignore[no-untyped-call]

    def set_context_parallel_group(
        self,
        cp_group: ProcessGroup | list[ProcessGroup] | None,
        cp_global_ranks: list[int] | None,
        cp_stream: object,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        self.cp_group, self.cp_global_ranks, self.cp_stream = cp_group, cp_global_ranks, cp_stream
        self.cp_comm_type, self.load_balancing_strategy = cp_comm_type, load_balancing_strategy

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: _Window | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: object = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: object = None,
        score_mod_bprop: object = None,
        score_mod_tensors: object = None,
        score_mod_bprop_tensors: object = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: object = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Any:
        """As in the library's fused kernels, only the padding and arbitrary types read the mask."""
        refuse(
            "DotProductAttention",
            alibi_slopes=alibi_slopes,
            inference_params=inference_params,
            fp8_output=fp8_output,
            score_mod=score_mod,
            qkv_layer=qkv_layer,
            kv_layer=kv_layer,
            thd_attention_policies=thd_attention_policies,
        )
        if core_attention_bias_type not in ("no_bias", "post_scale_bias"):
            refuse("DotProductAttention", **{core_attention_bias_type: True})
        bias = None if core_attention_bias_type == "no_bias" else core_attention_bias
        layout, mask_type = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        mask_type = _mask_type(mask_type)
        query, key, value = self._checked(layout, query_layer, key_layer, value_layer)
        band = self._band(mask_type, window_size, bottom_right_diagonal)
        if self._cp_place[0] > 1:
            self._check_exchange(layout, mask_type, band, bias, query, key)

        largest: list[Tensor] = []
        attention = Attention(
            runs=[range(len(query))],
            back=None,
            ahead=None,
            hidden=attention_mask if mask_type == "arbitrary" else None,
            scale=self.softmax_scale,
            dropout=self.attention_dropout if self.training else 0.0,
            softcap=(self.softcap if softcap is None else softcap) or None,
            watch=largest.append if self.return_max_logit else None,
            bias=bias,
        )
        both = self._from_all_ranks(torch.cat([key, value], dim=-1))
        if layout == "thd":
            if "padding" not in mask_type or bias is not None:
                raise ValueError("qkv_format='thd' needs a mask type with 'padding', and no bias.")
            of_queries = _bounds(cu_seqlens_q, cu_seqlens_q_padded)
            of_keys = _bounds(cu_seqlens_kv, cu_seqlens_kv_padded)
            attention = attrs.evolve(
                attention, spans=self._packed_spans(band, len(query), of_queries, of_keys)
            )
            both = self._packed_in_order(both, of_keys[0])
        else:
            both = in_order(both)
            if "padding" in mask_type:
                masks = attention_mask
                if not isinstance(masks, tuple | list):
                    masks = masks, masks
                pads = (
                    _padding(query, masks[0], cu_seqlens_q),
                    _padding(key, masks[1], cu_seqlens_kv),
                )
                attention = _with_padding(attention, band, *pads)
            else:
                attention = self._with_band(attention, band, query, both)
        context = self._attend(attention, query, *both.split([key.size(-1), value.size(-1)], -1))
        context = context.squeeze(1) if layout == "thd" else context
        context = (context.transpose(0, 1) if layout == "bshd" else context).flatten(-2)
        if not self.return_max_logit:
            return context.contiguous()
        most = torch.stack(largest).amax(0)
        for group in self._cp_groups:
            dist.all_reduce(most, dist.ReduceOp.MAX, group=group)
        return context.contiguous(), most.to(context.dtype)

    @property
    def _cp_groups(self) -> list[ProcessGroup]:
        """Of two groups, the first has neighbouring ranks."""
        groups = self.cp_group if isinstance(self.cp_group, list) else [self.cp_group]
        return [group for group in groups if group is not None and group.size() > 1]

    @property
    def _cp_place(self) -> tuple[int, int]:
        size, rank = 1, 0
        for group in self._cp_groups:
            size, rank = size * group.size(), rank + size * group.rank()
        return size, rank

    @property
    def _zigzag(self) -> bool:
        return self.load_balancing_strategy is CPLoadBalancingStrategy.DUAL_CHUNK_SWAP

    def _checked(self, layout: str, *inputs: Any) -> list[Tensor]:
        """The query, key and value, as [sequence, batch, heads, size]."""
        if layout not in ("sbhd", "bshd", "thd") or any(x.dim() != len(layout) for x in inputs):
            shapes = [list(each.shape) for each in inputs]
            raise ValueError(f"qkv_format={layout!r} does not fit the shapes {shapes}.")
        if len(dtypes := {each.dtype for each in inputs}) > 1:
            raise TypeError(f"The query, key and value need one dtype, and have {dtypes}.")
        query, key, value = inputs
        found = key.size(-2), query.size(-1), key.size(-1), value.size(-1)
        sizes = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        if found != (self.num_gqa_groups_per_partition, sizes[0], *sizes):
            raise ValueError(
                f"Attention was built for {self.num_gqa_groups_per_partition} key-value heads of "
                f"sizes {sizes}, and got {found[0]} with queries, keys and values of {found[1:]}."
            )
        if layout == "thd":
            return [each[:, None] for each in inputs]
        return [each.transpose(0, 1) if layout == "bshd" else each for each in inputs]

    def _band(self, mask_type: str, window: _Window | None, bottom_right: bool | None) -> _Band:
        back, ahead = _window(mask_type, window or self.window_size)
        if "causal" in mask_type:
            bottom_right = "bottom_right" in mask_type
        elif bottom_right is None:
            bottom_right = self.bottom_right_diagonal is not False
        return _Band(None if back == -1 else back, None if ahead == -1 else ahead, bottom_right)

    def _check_exchange(
        self, layout: str, mask: str, band: _Band, bias: Tensor | None, query: Tensor, key: Tensor
    ) -> None:
        way, groups = self.cp_comm_type, self.cp_group
        if way not in ("p2p", "all_gather", "a2a", "a2a+p2p"):
            raise ConfigError(f"cp_comm_type={way!r} is unknown.")
        if isinstance(groups, list) != (way == "a2a+p2p"):
            raise ConfigError("cp_comm_type='a2a+p2p', and no other, takes a list of two groups.")
        sharing = groups[0].size() if isinstance(groups, list) else self._cp_place[0]
        packed = layout == "thd"
        refuse("DotProductAttention under CP", padding_masks="padding" in mask and not packed)
        rules = (
            (mask == "arbitrary" or "bottom_right" in mask, f"attn_mask_type={mask!r}"),
            ("causal" in mask and len(query) != len(key), "fewer or more queries than keys"),
            (not packed and len(query) % 2, f"an odd number of tokens on a rank ({len(query)})"),
            (band.back is not None and "p2p" in way, "a sliding window"),
            (self.softmax_type != "vanilla" and way != "a2a", f"a {self.softmax_type} softmax"),
            (bias is not None and way != "p2p", "a bias"),
            ("a2a" in way and key.size(2) % sharing, f"{key.size(2)} key-value heads on a rank"),
            (not (self._zigzag or (packed and way == "all_gather")), "NO_LOAD_BALANCE"),
        )
        for applies, what in rules:
            if applies:
                raise ConfigError(
                    f"Transformer Engine cannot run {what} at context-parallel size "
                    f"{self._cp_place[0]} with cp_comm_type={way!r}. Change one of them."
                )

    def _from_all_ranks(self, tensor: Tensor) -> Tensor:
        """With a new first axis for the rank."""
        tensor = tensor[None]
        for group in self._cp_groups:
            tensor = exchanges.gathered(tensor, group)
        return tensor

    def _places(self, starts: Tensor, tokens: int, rank: int) -> tuple[Tensor, Tensor]:
        size = self._cp_place[0]
        if self._zigzag:
            return places(starts, tokens, size, rank)
        sequence, position = places(starts, tokens * size, 1, 0)
        return sequence.view(size, -1)[rank], position.view(size, -1)[rank]

    def _packed_in_order(self, by_rank: Tensor, starts: Tensor) -> Tensor:
        if len(by_rank) == 1:
            return by_rank[0]
        held = [self._places(starts, by_rank.size(1), rank) for rank in range(len(by_rank))]
        slots = torch.cat([starts[sequence] + position for sequence, position in held])
        return by_rank.flatten(0, 1).index_select(0, slots.argsort())

    def _packed_spans(
        self, band: _Band, tokens: int, queries: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor]
    ) -> Tensor:
        sequence, position = self._places(queries[0], tokens, self._cp_place[1])
        spans = band.spans(position, queries[1][sequence], keys[1][sequence])
        return ((spans + keys[0][sequence]) * (position < queries[1][sequence]))[:, None]

    def _with_band(
        self, attention: Attention, band: _Band, query: Tensor, key: Tensor
    ) -> Attention:
        size, rank = self._cp_place
        runs = [range(len(query))]
        if size > 1:
            piece = len(query) // 2
            runs = [range(at * piece, (at + 1) * piece) for at in (rank, 2 * size - 1 - rank)]
        if len(query) * size == len(key) or (band.back is None and band.ahead is None):
            return attrs.evolve(attention, runs=runs, back=band.back, ahead=band.ahead)
        position = torch.cat([torch.arange(run.start, run.stop, device=key.device) for run in runs])
        lengths = (position.new_full((1, 1), count) for count in (len(query) * size, len(key)))
        return attrs.evolve(attention, spans=band.spans(position, *lengths))

    def _attend(self, attention: Attention, *inputs: Tensor) -> Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in inputs)
        sinks = self.softmax_offset
        for group in self._cp_groups:  # the library gives every rank the sinks' whole gradient
            sinks = sinks if sinks is None else exchanges.with_summed_gradient(sinks, group)
        tracker = self._tracker if attention.dropout else None
        with (
            tracker().fork() if tracker else contextlib.nullcontext(),
            _as_one_draw() if attention.dropout and query.is_cpu else contextlib.nullcontext(),
        ):
            context = attention(query, key, value, sinks)
        if attention.spans is not None:  # padding, and any other query that sees no key
            first, end = attention.spans[:, :, None, :, None]
            context = context.masked_fill(first >= end, 0)
        return context.permute(2, 0, 1, 3)


@contextlib.contextmanager
def _as_one_draw() -> Iterator[None]:
    """Move the generator alike on every rank, as the library's kernels do, however many keys its
    queries see. Megatron's checkpoints keep one state for all DP and CP ranks."""
    generator, seed = torch.default_generator, int(torch.randint(1 << 62, ()))
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def _bounds(cu_seqlens: Tensor | None, padded: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where each packed sequence starts, and its length. What follows the last has length 0."""
    if cu_seqlens is None or cu_seqlens.dtype != torch.int32:
        raise TypeError("qkv_format='thd' needs cu_seqlens_q and cu_seqlens_kv, as torch.int32.")
    return cu_seqlens if padded is None else padded, pad(cu_seqlens.diff(), (0, 1))


def _padding(tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """[batch, sequence], true for padding."""
    length, batch = tokens.shape[:2]
    if cu_seqlens is not None:
        return torch.arange(length, device=tokens.device) >= cu_seqlens.diff()[:, None]
    if mask is None or mask.shape != (batch, 1, 1, length):
        raise ValueError(
            f"A padding mask must have the shape {[batch, 1, 1, length]}, and is "
            f"{mask if mask is None else list(mask.shape)}."
        )
    return mask[:, 0, 0].bool()


def _with_padding(attention: Attention, band: _Band, queries: Tensor, keys: Tensor) -> Attention:
    """The padding may be on either side: a row's length is taken up to its last real token."""

    def ends(padding: Tensor) -> Tensor:
        counts = torch.arange(1, padding.size(1) + 1, device=padding.device)
        return (counts * ~padding).amax(1, keepdim=True)

    position = torch.arange(queries.size(1), device=queries.device)
    spans = band.spans(position, ends(queries), ends(keys)) * ~queries
    return attrs.evolve(attention, spans=spans, hidden=keys[:, None, None])
