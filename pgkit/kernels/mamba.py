"""Mamba-2's convolution, scan and gate in plain torch. Memory is linear in the tokens."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus
from torch.utils.checkpoint import checkpoint

from pgkit.kernels.segments import TreeSegment, along_segments

_CHUNKS_IN_A_SEGMENT = 4
_Carried = tuple[Tensor, Tensor, Tensor]  # the state, the last inputs, and their samples


def split_conv1d_scan(
    projected: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    *,
    chunk_size: int,
    headdim: int | None,
    ngroups: int,
    seq_idx: Tensor | None = None,
    tree: Sequence[TreeSegment] = (),
    **unused: object,
) -> Tensor:
    """mamba-ssm's `mamba_split_conv1d_scan_combined`, as Megatron's mixer calls it.

    Backward recomputes each segment of a few chunks, so only inputs and one state each are kept.

    Args:
        projected: [batch, tokens, features], where the features are z, x, B, C and dt.
        conv_weight: [the features of x, B and C, width].
        conv_bias: For the same features.
        dt_bias: For each head.
        A: Each head's rate of decay, which is negative.
        D: The weight of the skip connection, as [heads] or [heads, head size].
        chunk_size: How many tokens are mixed in one product.
        headdim: A head's size, unless `D` shows it.
        ngroups: How many B and C there are for the heads to share.
        seq_idx: [batch, tokens]: each token's sample. No state passes from one to the next.
        tree: If given, it takes the place of `seq_idx`.
        **unused: Options that Megatron never varies.
    """
    batch, heads, (mixed, width) = len(projected), len(A), conv_weight.shape
    size = headdim or D.size(1)
    state_size = (mixed - heads * size) // (2 * ngroups)
    shape = (batch, ngroups, heads // ngroups, size, state_size)
    state = projected.new_zeros(shape, dtype=torch.float32)
    weights = [each.float() for each in (conv_weight, conv_bias, dt_bias, A, D.view(heads, -1))]
    run = functools.partial(_segment, chunk_size)
    if torch.is_grad_enabled():
        run = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)

    length = chunk_size * _CHUNKS_IN_A_SEGMENT

    def scan(row: Tensor, carried: _Carried) -> tuple[Tensor, _Carried]:
        state, before, samples = carried
        of_row = samples.new_zeros(row.shape[:2]) if tree or seq_idx is None else seq_idx
        outputs = []
        for own, of_own in zip(row.split(length, 1), of_row.split(length, 1), strict=True):
            samples = torch.cat([samples[:, -width:], of_own], 1)
            output, state = run(state, before, own, samples, *weights)
            before = (own if own.size(1) >= width else torch.cat([before, own], 1))[:, -width:]
            outputs.append(output)
        return torch.cat(outputs, dim=1), (state, before, samples)

    # A segment also gets the tokens just before it. At first those are of no sample.
    nothing = projected.new_zeros(batch, width, projected.size(2))
    start = state, nothing, projected.new_full((batch, width), -1, dtype=torch.int32)
    if not tree:
        return scan(projected, start)[0]
    return along_segments(projected, tree, scan, start, dim=1)


def _segment(
    chunk_size: int, state: Tensor, before: Tensor, own: Tensor, samples: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The output for `own`, and the state after it. `samples` covers `before` too."""
    conv_weight, conv_bias, dt_bias, A, D = weights
    (_, groups, per_group, size, state_size), width = state.shape, before.size(1)
    heads = groups * per_group
    z, mixed, dt = (
        torch.cat([before, own], 1).float().split([heads * size, len(conv_bias), heads], 2)
    )
    mixed = silu(_convolved(mixed, samples, conv_weight) + conv_bias)
    x, B, C = mixed.split([heads * size, groups * state_size, groups * state_size], dim=-1)
    x, dt = x.unflatten(-1, (heads, size)), softplus(dt[:, width:] + dt_bias)
    y, state = _scan(
        state,
        (x * dt[..., None]).unflatten(2, (groups, per_group)),
        (dt * A).unflatten(2, (groups, per_group)),
        B.unflatten(2, (groups, state_size)),
        C.unflatten(2, (groups, state_size)),
        samples[:, width - 1 :],
        min(chunk_size, own.size(1)),
    )
    gated = (y.flatten(2, 3) + x * D).flatten(2) * silu(z[:, width:])
    return gated.type_as(own), state


def _convolved(inputs: Tensor, samples: Tensor, weight: Tensor) -> Tensor:
    """For all but the first `width` tokens. Each sees only those of its own sample."""
    width, total = weight.size(1), inputs.new_zeros(())
    for tap in range(width):
        seen = slice(tap + 1, inputs.size(1) - width + tap + 1)
        same = samples[:, seen] == samples[:, width:]
        total = total + inputs[:, seen].where(same[..., None], 0) * weight[:, tap]
    return total


def _scan(
    state: Tensor, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, samples: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """`state = exp(log_decay) * state + x B` and `y = state C`, a chunk of tokens at a time.

    `samples` begins with the sample that `state` is of. The axes are b for the batch, c for chunks,
    t and s for tokens, g for groups, h for a group's heads, p for a head's size, n for the state's.
    """
    tokens = x.size(1)
    spare = -tokens % chunk  # these neither decay the state nor add to it
    x, log_decay, B, C = (
        pad(each, (0, 0) * (each.dim() - 2) + (0, spare)).unflatten(1, (-1, chunk))
        for each in (x, log_decay, B, C)
    )
    samples = torch.cat([samples, samples[:, -1:].expand(-1, spare)], dim=1)
    of_state = samples[:, :-1:chunk, None, None, None]
    of_token = samples[:, 1:].unflatten(1, (-1, 1, 1, chunk))
    log_decay = log_decay.movedim(2, -1)

    # Summed for each pair, since a difference of two running sums would lose digits.
    between = log_decay[..., None].expand(*log_decay.shape, chunk).tril(-1).cumsum(-2)
    decay = between.exp() * (of_token[..., None] == of_token[..., None, :]).tril()
    from_start = log_decay.cumsum(-1).exp() * (of_token == of_state)

    scores = torch.einsum("bctgn,bcsgn->bcgts", C, B)[:, :, :, None] * decay
    within = torch.einsum("bcghts,bcsghp->bctghp", scores, x)
    at_end = x * decay[..., -1, :].movedim(-1, 2)[..., None]
    added, entering = torch.einsum("bcsghp,bcsgn->bcghpn", at_end, B), []
    for kept, new in zip(from_start[..., -1].unbind(1), added.unbind(1), strict=True):
        entering.append(state)
        state = state * kept[..., None, None] + new
    carried = torch.einsum("bcghpn,bctgn->bctghp", torch.stack(entering, dim=1), C)
    y = within + carried * from_start.movedim(-1, 2)[..., None]
    return y.flatten(1, 2)[:, :tokens], state
