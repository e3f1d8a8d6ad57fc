"""Moving tokens into the order of their experts, and back.

A `row_id_map` has the token and the expert of each moved row. A row of padding has the token after
the last. No function here reads a tensor's values on the host, unless the library's does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgkit.emulation.engine.base import refuse, widened


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    refuse("moe_permute", **{f"map_type={map_type!r}": map_type != "mask"})
    row_id_map = _row_id_map(inp, routing_map, num_out_tokens)
    return _moved(inp, row_id_map), row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    moved, row_id_map = moe_permute(inp, routing_map, num_out_tokens)
    return moved, _of_rows(probs, row_id_map), row_id_map


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Pads each expert's rows with zeros, to a multiple of `align_size`."""
    counts = tokens_per_expert.to(inp.device, torch.long)
    padding = -counts % align_size
    offsets, padded = padding.cumsum(0) - padding, counts + padding
    row_id_map = _row_id_map(inp, routing_map, int(padded.sum()), offsets[:, None])
    return _moved(inp, row_id_map), _of_rows(probs, row_id_map), row_id_map, offsets, padded


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """`pad_offsets` is not needed, since `row_id_map` knows the padding."""
    refuse("moe_unpermute", **{f"map_type={map_type!r}": map_type != "mask"})
    tokens, width = restore_shape or inp.shape
    rows, weights = widened(inp), merging_probs if probs is None else probs
    if weights is not None:
        rows = rows * _of_rows(weights, row_id_map)[:, None]
    sums = rows.new_zeros(tokens + 1, width).index_add(0, row_id_map[:, 0], rows)
    return sums[:-1].to(inp.dtype)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    return inp.index_select(0, _sorted_rows(inp, split_sizes, sorted_index))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    rows = _sorted_rows(inp, split_sizes, sorted_index)
    return inp.index_select(0, rows), probs.index_select(0, rows)


def _row_id_map(inp: Tensor, routing_map: Tensor, rows: int, offsets: Tensor | int = 0) -> Tensor:
    if rows is None or rows < 0:
        raise ValueError(f"num_out_tokens must be the number of rows to return, and is {rows}.")
    if len(inp) != len(routing_map):
        raise ValueError(f"routing_map has {len(routing_map)} rows, for {len(inp)} tokens.")
    rows, chosen = int(rows), routing_map.T.bool()
    targets = chosen.flatten().cumsum(0).view(chosen.shape) - 1 + offsets
    targets = targets.masked_fill(~chosen, rows).clamp(max=rows).flatten()
    pairs = torch.arange(len(targets), device=inp.device)
    sources = pairs.new_full((rows + 1,), -1).scatter(0, targets, pairs)[:rows]
    tokens = max(len(inp), 1)
    token = (sources % tokens).masked_fill(sources < 0, len(inp))
    return torch.stack([token, sources.clamp(min=0) // tokens], dim=1)


def _moved(inp: Tensor, row_id_map: Tensor) -> Tensor:
    """It goes through fp32, so that a token's gradients are summed in that."""
    return pad(widened(inp), (0, 0, 0, 1)).index_select(0, row_id_map[:, 0]).to(inp.dtype)


def _of_rows(probs: Tensor, row_id_map: Tensor) -> Tensor:
    pairs = row_id_map[:, 0] * probs.size(1) + row_id_map[:, 1]
    return pad(probs, (0, 0, 0, 1)).flatten().index_select(0, pairs)


def _sorted_rows(inp: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    """For each row of the result, the row of the input. Rows after the last chunk stay."""
    ends, sorted_ends = sizes.cumsum(0)[order], sizes[order].cumsum(0)
    rows = torch.arange(len(inp), device=inp.device)
    return rows + pad(ends - sorted_ends, (0, 1))[torch.searchsorted(sorted_ends, rows, right=True)]
