"""Place a microbatch as a tree, in which a shared token has one slot. It needs no processes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pgkit.families.built import own_layers_of
from pgkit.models.layers.tree import Branch, Tree
from pgkit.protocols import Chunk
from pgkit.training.microbatch import Microbatch
from pgkit.training.model_inputs import own_inputs
from pgkit.training.options import StepOptions
from pgkit.training.placement import PADDING, Placement, Sharing, Split
from pgkit.training.sharing.obstacles import head_needs_whole_samples
from pgkit.training.sharing.prefixes import in_tree_order, key_of
from pgkit.upstream.megatron.language_models import CLASSES
from pgkit.upstream.torch.copies import to_host


def shared_placement(
    microbatch: Microbatch,
    unshared: Placement,
    also_read: Sequence[Tensor],
    chunk: Chunk,
    options: StepOptions,
    split: Split,
    device: torch.device,
) -> Placement | None:
    """`None` if no token is shared. `also_read` has further inputs, as [batch, sequence, ...], and
    `chunk` is this rank's last."""
    kept, lengths = microbatch.kept, microbatch.real_lengths
    if len(lengths) < 2:
        return None
    depth = (getattr(chunk.config, "mtp_num_layers", None) or 0) if options.trains else 0
    read = to_host([*_read_by_the_model(microbatch, chunk, depth), *also_read])
    key = key_of([each.flatten(0, 1)[kept] for each in read])
    order, common = in_tree_order(np.split(key, np.cumsum(lengths[:-1])))
    if not any(common):
        return None

    samples = kept.split(lengths)
    pieces: list[Tensor] = []
    forks: list[tuple[int, int | None]] = []
    sample_lengths, branch_of, path = [], [0] * len(samples), list[int]()
    for number, first in zip(order, common, strict=True):
        if first < lengths[number]:
            while path and forks[path[-1]][0] >= first:
                path.pop()
            forks.append((first, path[-1] if path else None))
            path.append(len(pieces))
            pieces.append(samples[number][None, first:])
            sample_lengths.append(lengths[number])
        branch_of[number] = len(pieces) - 1

    index, padded = split.cut(pieces)
    branches = [Branch(length, *fork) for length, fork in zip(padded, forks, strict=True)]
    tree = Tree(branches, split.cp_size, split.cp_rank, device)
    slot_of = torch.full((sum(padded),), PADDING)
    slot_of[tree.held[split.cp_rank]] = torch.arange(index.size(1))
    places = torch.cat([tree.paths[at][:n] for at, n in zip(branch_of, lengths, strict=True)])
    slots = slot_of[places]
    copies = kept[slots != PADDING], slots[slots != PADDING]
    outputs, sources = unshared, None
    if not head_needs_whole_samples(chunk):
        outputs, sources = _outputs(microbatch, copies, index.size(1), split, depth)
    computed = torch.cat(pieces, dim=1)[0]
    tokens = unshared.index.T.chunk(split.sp_size)[split.sp_rank]
    sharing = Sharing(tree, computed, sample_lengths, outputs, sources, (kept, places), tokens)
    return Placement(index, padded, padded=True, copies=copies, sharing=sharing)


def _read_by_the_model(microbatch: Microbatch, chunk: Chunk, depth: int) -> list[Tensor]:
    """All that decides a token's hidden states, apart from the tokens before it."""
    own = [microbatch.input_ids]
    if chunk.position_embedding_type == "learned_absolute" or type(chunk) not in CLASSES:
        own.append(microbatch.positions)  # a rotary embedding counts from each sample's start
    # Each layer of multi-token prediction takes the embedding of one more token ahead.
    read = own + [microbatch.shifted(each, n + 1) for each in own for n in range(depth)]
    if microbatch.routed_experts is not None:
        read.append(microbatch.routed_experts.sort().values)
    if (context := own_layers_of(chunk.config).short_context) is not None:
        lengths = torch.tensor(microbatch.real_lengths)
        is_long = torch.zeros(microbatch.input_ids.numel(), dtype=torch.bool)
        is_long[microbatch.kept] = (lengths > context).repeat_interleave(lengths)
        read.append(is_long.view_as(microbatch.input_ids))
    inputs = own_inputs(microbatch, chunk).values()
    return read + [value for value in inputs if isinstance(value, Tensor) and value.numel()]


def _outputs(
    microbatch: Microbatch, copies: tuple[Tensor, Tensor], count: int, split: Split, depth: int
) -> tuple[Placement, Tensor | None]:
    """The output layer's slots, and where this rank's part of them takes its hidden states from.

    The copies of a token may have different labels or temperatures. The first of those is scored
    in the token's own slot. The rest get further slots, at the end of the part of the row that
    sequence parallelism leaves the token in, so that no rank needs another's hidden states.
    """
    tokens, slots = copies
    given = [microbatch.labels, microbatch.temperature]
    if depth:  # a token without a label may still predict further ahead
        ahead = (microbatch.labels_ahead(number + 1) for number in range(depth))
        given += [microbatch.has_label, *ahead]
    else:
        has_label = microbatch.has_label.flatten()[tokens]
        tokens, slots = tokens[has_label], slots[has_label]
    differences = [each.flatten()[tokens] for each in given if each is not None]
    scored = slots  # it ends as a number for each distinct score, which rises with the slot
    for each in differences:
        values, which = each.unique(return_inverse=True)
        distinct, scored = (scored * len(values) + which).unique(return_inverse=True)
    token_of, slot_of = (torch.zeros_like(distinct).scatter_(0, scored, x) for x in (tokens, slots))

    size = count // split.sp_size
    part, within = slot_of // size, slot_of % size
    is_further = slot_of == slot_of.roll(1)
    is_further[:1] = False
    further = torch.bincount(part[is_further], minlength=split.sp_size)
    width = size + int(further.max())
    turn = is_further.cumsum(0) - 1 - (further.cumsum(0) - further)[part]
    place = part * width + torch.where(is_further, size + turn, within)
    index = torch.full((split.sp_size * width,), PADDING).index_put_((place,), token_of)
    outputs = Placement(index[None], None, padded=True, copies=(tokens, place[scored]))
    if width == size:
        return outputs, None
    sources = (torch.arange(width) % size).repeat(split.sp_size).index_put_((place,), within)
    return outputs, sources.view(split.sp_size, width)[split.sp_rank]
