"""The fused functions of Transformer Engine on a CPU, against Megatron's unfused ones and torch."""

import itertools

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd
from megatron.core.transformer.moe import moe_utils
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from pgkit.emulation.engine import permutation, rotary, router
from pgkit.emulation.engine.cross_entropy import parallel_cross_entropy
from tests.engine.comparing import assert_same_function, leaves

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_in_every_layout(interleaved):
    def turned(x, angles):
        return _apply_rotary_pos_emb_bshd(x, angles, rotary_interleaved=interleaved)

    def found(x, *args, **settings):
        return rotary.apply_rotary_pos_emb(x, freqs, *args, interleaved=interleaved, **settings)

    (x,), freqs = leaves((12, 2, 3, 8)), torch.randn(16, 1, 1, 6)
    expected = turned(x, freqs[:12])
    assert_same_function(found(x, fused=True), expected, [x])
    assert_close(found(x.transpose(0, 1), "bshd").transpose(0, 1), expected)
    assert_close(found(x, "sbhd", torch.tensor([0, 3]))[:, 1:], turned(x[:, 1:], freqs[3:15]))
    assert_close(found(x[3:9], cp_size=2, cp_rank=1), expected[3:9])

    row, bounds = x[:, 0], torch.tensor([0, 4, 12], dtype=torch.int32)
    expected = torch.cat([turned(part[:, :1], freqs[: len(part)]) for part in x.split([4, 8])])[
        :, 0
    ]
    assert_close(found(row, "thd", cu_seqlens=bounds), expected)
    own = [0, 3, 4, 5, 10, 11]
    assert_close(found(row[own], "thd", cu_seqlens=bounds, cp_size=2), expected[own])

    qkv = torch.randn(12, 2, 2, 32)
    parts = rotary.apply_fused_qkv_rotary_pos_emb(
        qkv, freqs, -freqs, [16, 8, 8], interleaved=interleaved
    )
    query, key = qkv[..., :16].reshape(12, 2, 4, 8), qkv[..., 16:24]
    assert_close(parts, (turned(query, freqs[:12]), turned(key, -freqs[:12]), qkv[..., 24:]))


@pytest.mark.parametrize("tokens", [0, 9])
def test_tokens_go_to_their_experts_and_back(tokens):
    x, probs = leaves((tokens, 4), (tokens, 5))
    chosen = (torch.rand(tokens, 5) < 0.5) & torch.tensor([True, True, False, True, True])
    rows = int(chosen.sum())
    expected, expected_probs, order, *_ = moe_utils.permute(x, chosen, probs, rows)
    moved, moved_probs, row_map = permutation.moe_permute_with_probs(x, probs, chosen, rows)
    assert_same_function(
        moved * moved_probs[:, None], expected * expected_probs[:, None], [x, probs]
    )

    expected = moe_utils.unpermute(expected.sin(), order, x.shape, probs, chosen)
    found = permutation.moe_unpermute(moved.sin(), row_map, probs, x.shape)
    assert_same_function(found, expected, [x, probs])

    counts = chosen.sum(0)
    padded, _, row_map, offsets, sizes = permutation.moe_permute_and_pad_with_probs(
        x, probs, chosen, counts, 4
    )
    assert sizes.tolist() == [-(-count // 4) * 4 for count in counts.tolist()]
    runs = zip(padded.split(sizes.tolist()), counts, strict=True)
    assert_close(torch.cat([run[:count] for run, count in runs]), moved)
    assert_close(
        permutation.moe_unpermute(padded.sin(), row_map, probs, x.shape, pad_offsets=offsets),
        expected,
    )

    order = torch.tensor([3, 2, 0, 4, 1])
    found = permutation.moe_sort_chunks_by_index_with_probs(moved, moved_probs, counts, order)
    assert_close(found, moe_utils.sort_chunks_by_idxs(moved, counts, order, moved_probs))


def test_the_router_and_its_auxiliary_loss():
    (logits,) = leaves((12, 8))
    kinds = ("softmax", False, None), ("softmax", True, None), ("sigmoid", False, torch.randn(8))
    for (function, early, bias), (topk, *groups) in itertools.product(
        kinds, [(1, None, None), (4, 4, 2)]
    ):
        arguments = logits, topk, early, *groups, 2.5, function, bias
        found = router.fused_topk_with_score_function(*arguments)
        expected = moe_utils.topk_routing_with_score_function(*arguments)
        assert_close(found[1], expected[1])
        assert_same_function(found[0], expected[0], [logits])

        found = router.fused_compute_score_for_moe_aux_loss(logits, topk, function)
        chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, topk, function)
        assert_close(found, (chosen, scores))
        assert_same_function(
            router.fused_moe_aux_loss(found[1], chosen.sum(0), 24, 8, topk, 0.5),
            moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(0), 24, topk, 8, 0.5),
            [logits],
        )


@pytest.mark.ranks(2)
def test_cross_entropy_on_one_rank_and_over_two():
    torch.manual_seed(0)
    (logits,), labels = leaves((5, 2, 12)), torch.randint(12, (5, 2))
    labels[0] = -100
    for smoothing, mean, ranks in itertools.product((0.0, 0.2), (False, True), (1, 2)):
        expected = cross_entropy(
            logits.mT, labels, label_smoothing=smoothing, reduction="mean" if mean else "none"
        )
        own = logits.chunk(ranks, -1)[dist.get_rank() % ranks]
        group = dist.group.WORLD if ranks > 1 else None
        found, best = parallel_cross_entropy(
            own, labels, smoothing, mean, group, return_argmax=True
        )
        assert_close((found.squeeze(), best), (expected, logits.argmax(-1)))
        (whole,) = torch.autograd.grad(expected.square().sum(), logits)
        (part,) = torch.autograd.grad(found.square().sum(), own)
        assert_close(part, whole.chunk(ranks, -1)[dist.get_rank() % ranks])
