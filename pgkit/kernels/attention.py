"""Attention whose memory is linear in the tokens, whatever its mask and its settings.

torch's fused kernels keep no scores, but take a window only as a whole mask, and silently give way
to one that keeps them all. So whatever they cannot run in one call goes a block of queries at a
time, and backward computes each block again. Tensors here are [batch, heads, tokens, size].
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from pgkit.kernels.pieces import InPieces, Rectangle

# How many scores, or entries of a mask, a block may have. A GPU needs more to be kept busy.
_ELEMENTS_ON_CPU, _ELEMENTS_ON_GPU = 1 << 20, 1 << 26
_FEWEST_QUERIES, _MOST_QUERIES = 16, 1024
_GPU_ALIGNMENT = 8


class Branches(NamedTuple):
    """For keys that are a tree, in which each run of queries is on one path.

    Attributes:
        paths: For each run, where the key of each position is.
        pieces: The same as causal attention along those.
    """

    paths: Sequence[Tensor]
    pieces: Sequence[Rectangle]


@attrs.frozen(eq=False)
class _Block:
    """Some queries, the position of the first, and the keys that any of them can see.

    With a `path`, `keys` is a part of that.
    """

    queries: slice
    position: int
    keys: slice
    path: Tensor | None


@attrs.frozen(eq=False)
class Attention:
    """One call's settings.

    Attributes:
        runs: The queries' positions among the keys, as runs of consecutive ones.
        back: How many keys before its own position a query sees, or `None` for all.
        ahead: The same, after its position. It is 0 for causal attention.
        hidden: A further mask, true where a query must not see a key.
        watch: Called with each head's largest score in each block.
        spans: [2, batch or 1, queries]: a further limit, as each query's first key and the end of
            its keys. The result for a query that sees none is arbitrary, and finite.
        bias: Added to the scores. It is as large as they are, so they are then kept.
        branches: If given, positions count along each run's own path.
    """

    runs: list[range]
    back: int | None
    ahead: int | None
    hidden: Tensor | None
    scale: float
    dropout: float
    softcap: float | None
    watch: Callable[[Tensor], None] | None
    spans: Tensor | None = None
    bias: Tensor | None = None
    branches: Branches | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """`sinks` has, for each head, the score of one more key, which has no value."""
        kind, length = query.device.type, max(self._lengths(key))
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)  # backward runs without autocast
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if self.bias is not None:
            return self._with_bias(self.bias, query, key, value, sinks)
        causal = self.ahead == 0 and (self.branches is not None or self.runs == [range(length)])
        sees_all_before = self.spans is None and (self.back is None or self.back >= length - 1)
        plain = sees_all_before and (causal or self.ahead is None) and self.hidden is None
        wider = value if value.size(-1) > query.size(-1) else query
        fused = _has_general_kernel(query) or fits_flash_attention(wider)
        if plain and fused and not (self._changes_scores(sinks) or (self.dropout and query.is_cpu)):
            if self.branches is None:
                return self._fused(query, key, value, None, causal=causal)
            if query.is_cpu:
                return self._in_pieces(self.branches.pieces, query, key, value)
        context: Tensor = _InBlocks.apply(self, query, key, value, sinks)  # type: ignore[no-untyped-call]
        return context

    def _lengths(self, key: Tensor) -> list[int]:
        """How many keys each run has."""
        if self.branches is None:
            return [key.size(2)] * len(self.runs)
        return list(map(len, self.branches.paths))

    def blocks(self, query: Tensor, key: Tensor, sinks: Tensor | None) -> Iterator[_Block]:
        copies = query.size(0) * (query.size(1) if self._needs_scores(query, sinks) else 1)
        elements = _ELEMENTS_ON_CPU if query.is_cpu else _ELEMENTS_ON_GPU
        row = 0
        for number, (run, length) in enumerate(zip(self.runs, self._lengths(key), strict=True)):
            path = None if self.branches is None else self.branches.paths[number]
            back, ahead = (length if side is None else side for side in (self.back, self.ahead))
            widest = min(length, back + ahead + _MOST_QUERIES)
            size = min(max(elements // max(widest * copies, 1), _FEWEST_QUERIES), _MOST_QUERIES)
            for first in run[::size]:
                count = min(size, run.stop - first)
                keys = slice(  # there may be more queries than keys
                    0 if self.back is None else max(first - back, 0),
                    length if self.ahead is None else min(first + count + ahead, length),
                )
                yield self._narrowed(_Block(slice(row, row + count), first, keys, path))
                row += count

    def _in_pieces(self, pieces: Sequence[Rectangle], *inputs: Tensor) -> Tensor:
        width, size = inputs[-1].size(-1), max(each.size(-1) for each in inputs)
        widened = (_widened(each, size) for each in inputs)
        context: Tensor = InPieces.apply(pieces, self.scale, *widened)  # type: ignore[no-untyped-call]
        return context if width == size else context[..., :width]

    def _narrowed(self, block: _Block) -> _Block:
        """Leave out the keys that `spans` hides from all, where reading it is no wait."""
        if self.spans is None or not self.spans.is_cpu:
            return block
        first, end = self.spans[..., block.queries].clamp(block.keys.start, block.keys.stop)
        first, end = first[first < end], end[first < end]
        keys = slice(int(first.min()), int(end.max())) if len(first) else slice(0, 1)
        return attrs.evolve(block, keys=keys)

    def _with_bias(
        self, bias: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        contexts = []
        for block in self.blocks(query, key, sinks):
            own = attrs.evolve(self, bias=_within(block, bias))
            contexts.append(own.of_block(block, *_parts(block, query, key, value, sinks)))
        return torch.cat(contexts, dim=2)

    def of_block(
        self, block: _Block, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        visible = self._visible(block, query, key)
        if self._needs_scores(query, sinks):
            return self._by_scores(query, key, value, sinks, visible)
        return self._fused(query, key, value, visible, causal=False)

    def _changes_scores(self, sinks: Tensor | None) -> bool:
        return any(each is not None for each in (sinks, self.softcap, self.watch, self.bias))

    def _needs_scores(self, query: Tensor, sinks: Tensor | None) -> bool:
        """Backward must drop what forward did, and two of torch's kernels would not."""
        return self._changes_scores(sinks) or self.dropout > 0 or not _has_general_kernel(query)

    def _visible(self, block: _Block, query: Tensor, key: Tensor) -> Tensor:
        visible = query.new_ones(query.size(2), key.size(2), dtype=torch.bool)
        own = block.position - block.keys.start  # the diagonal of each query's own key
        if self.ahead is not None:
            visible.tril_(own + self.ahead)
        if self.back is not None:
            visible.triu_(own - self.back)
        if self.spans is not None:
            first, end = self.spans[:, :, None, block.queries, None]
            keys = torch.arange(block.keys.start, block.keys.stop, device=key.device)
            visible = visible & (first <= keys) & (keys < end)
        return visible if self.hidden is None else visible & ~_within(block, self.hidden).bool()

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, *, causal: bool
    ) -> Tensor:
        """Give torch inputs that one of its fused kernels takes."""
        width, size = value.size(-1), max(query.size(-1), value.size(-1))
        if not query.is_cpu:
            size += -size % _GPU_ALIGNMENT
        query, key, value = (_widened(each, size) for each in (query, key, value))
        if not (query.is_cpu or (visible is None and fits_flash_attention(query))):
            key, value = _for_each_head(key, query), _for_each_head(value, query)
        context = scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=visible,
            dropout_p=self.dropout,
            is_causal=causal,
            scale=self.scale,
            enable_gqa=query.size(1) != key.size(1),
        )
        return context if width == size else context[..., :width]

    def _by_scores(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, visible: Tensor
    ) -> Tensor:
        scores = _grouped_product(query * self.scale, key.mT)
        scores = scores.to(_at_least_fp32(scores))
        if self.softcap is not None:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.bias is not None:
            scores = scores + self.bias
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
        if self.watch and scores.numel():
            self.watch(scores.detach().amax((0, 2, 3)))
        if sinks is not None:
            sinks = sinks.to(scores).view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : key.size(2)].to(value.dtype)
        return _grouped_product(dropout(weights, self.dropout), value)


class _InBlocks(torch.autograd.Function):
    """It keeps only its inputs. torch's `checkpoint` would make all keys' gradient per block."""

    @staticmethod
    def forward(
        ctx: Any,
        attention: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        ctx.attention = attrs.evolve(attention, watch=attention.watch and (lambda _: None))
        ctx.random_state = _generators(query).get_rng_state() if attention.dropout else None
        ctx.save_for_backward(query, key, value, sinks)
        context = query.new_empty(*query.shape[:-1], value.size(-1))
        for block in attention.blocks(query, key, sinks):
            parts = _parts(block, query, key, value, sinks)
            context[:, :, block.queries] = attention.of_block(block, *parts)
        return context

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, _, sinks = inputs = ctx.saved_tensors
        sums = [x if x is None else torch.zeros_like(x, dtype=_at_least_fp32(x)) for x in inputs]
        with _drawing_again(query, ctx.random_state):
            for block in ctx.attention.blocks(query, key, sinks):
                parts = [
                    part if part is None else part.detach().requires_grad_()
                    for part in _parts(block, *inputs)
                ]
                with torch.enable_grad():
                    context = ctx.attention.of_block(block, *parts)
                wanted = [part for part in parts if part is not None]
                grads = torch.autograd.grad(context, wanted, grad[:, :, block.queries])
                _add_parts(block, sums, grads)
        return None, *sums  # autograd casts each to its input's dtype


def fits_flash_attention(query: Tensor) -> bool:
    """It is the only fused kernel that takes grouped heads on every GPU and version of torch."""
    widest = 256
    if query.is_cuda:
        major, minor = torch.cuda.get_device_capability(query.device)
        if major < 8 or not torch.backends.cuda.flash_sdp_enabled():
            return False
        if major == 12 or (major == 8 and minor > 0):  # these have less shared memory
            widest = 192
    size = query.size(-1)
    return query.itemsize == 2 and size % _GPU_ALIGNMENT == 0 and size <= widest


def _has_general_kernel(query: Tensor) -> bool:
    """Whether torch has a fused kernel for any mask and head size: on CUDA, the efficient one."""
    if not query.is_cuda:
        return True
    lacks_bf16 = torch.cuda.get_device_capability(query.device) < (8, 0)
    lacking = (torch.float64, torch.bfloat16) if lacks_bf16 else (torch.float64,)
    return query.dtype not in lacking and torch.backends.cuda.mem_efficient_sdp_enabled()


def _parts(block: _Block, *tensors: Any) -> tuple[Any, ...]:
    query, key, value, sinks = tensors
    if block.path is None:
        key, value = key[:, :, block.keys], value[:, :, block.keys]
    else:
        key, value = (each.index_select(2, block.path[block.keys]) for each in (key, value))
    return query[:, :, block.queries], key, value, sinks


def _add_parts(block: _Block, totals: Sequence[Any], parts: Sequence[Tensor]) -> None:
    """The inverse of `_parts`."""
    totals[0][:, :, block.queries] += parts[0]
    for total, part in zip(totals[1:3], parts[1:3], strict=True):
        if block.path is None:
            total[:, :, block.keys] += part
        else:
            total.index_add_(2, block.path[block.keys], part.to(total.dtype))
    if totals[3] is not None:
        totals[3].add_(parts[3])


def _within(block: _Block, pairs: Tensor) -> Tensor:
    """A block's part of what has a value for each query, or one for all, and each key."""
    pairs = pairs[..., block.keys]
    return pairs[..., block.queries, :] if pairs.dim() > 1 and pairs.size(-2) > 1 else pairs


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _widened(tensor: Tensor, size: int) -> Tensor:
    if tensor.size(-1) < size:
        tensor = pad(tensor, (0, size - tensor.size(-1)))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    repeats = query.size(1) // shared.size(1)
    return shared if repeats == 1 else shared.repeat_interleave(repeats, 1)


def _grouped_product(of_heads: Tensor, shared: Tensor) -> Tensor:
    """Each head's rows times the matrix that its group of heads shares."""
    batch, heads, rows, columns = of_heads.shape
    groups = shared.size(1)
    product = of_heads.reshape(batch, groups, heads // groups * rows, columns) @ shared
    return product.view(batch, heads, rows, shared.size(-1))


def _generators(tensor: Tensor) -> Any:
    return torch if tensor.is_cpu else torch.get_device_module(tensor.device)


@contextlib.contextmanager
def _drawing_again(tensor: Tensor, state: Tensor | None) -> Iterator[None]:
    if state is None:
        yield
        return
    generators = _generators(tensor)
    present = generators.get_rng_state()
    generators.set_rng_state(state)
    try:
        yield
    finally:
        generators.set_rng_state(present)
