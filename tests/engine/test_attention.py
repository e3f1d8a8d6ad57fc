"""Attention of Transformer Engine on a CPU, against its definition with all scores written out."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from pgkit import ConfigError
from pgkit.emulation.engine.attention import CPLoadBalancingStrategy, DotProductAttention
from pgkit.emulation.engine.packed import thd_get_partitioned_indices
from pgkit.kernels import attention as kernels
from tests.engine.comparing import assert_same_function, leaves

pytestmark = pytest.mark.newest
HEADS, GROUPS, SIZES = 4, 2, (8, 6)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "_ELEMENTS_ON_CPU", 1)


def attention(**settings):
    return DotProductAttention(HEADS, SIZES, GROUPS, **settings).cpu()


def inputs(queries, keys, *batch):
    shapes = (queries, HEADS, SIZES[0]), (keys, GROUPS, SIZES[0]), (keys, GROUPS, SIZES[1])
    return leaves(*((length, *batch, heads, size) for length, heads, size in shapes))


def band(queries, keys, back=99, ahead=99, shift=0):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    return (distance >= -back) & (distance <= ahead)


def packed_mask(starts, lengths, tokens, **window):
    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for start, length in zip(starts, lengths, strict=False):
        visible[start : start + length, start : start + length] = band(length, length, **window)
    return visible


def by_definition(query, key, value, visible, softcap=0, bias=0, sinks=None):
    """The context and the largest scores. Takes [sequence, batch, heads, size]."""
    key, value = (each.repeat_interleave(HEADS // GROUPS, 2) for each in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) / SIZES[0] ** 0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (1e-12 if sinks is None else sinks.exp()[:, None, None])
    context = torch.einsum("bhqk,kbhd->qbhd", weights / total, value).flatten(-2)
    return context, scores.masked_fill(~visible, -torch.inf).amax((0, 2, 3))


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (20, 40), (40, 20)])
def test_every_type_of_mask_and_window(queries, keys):
    q, k, v = inputs(queries, keys, 2)
    shift, hidden = keys - queries, torch.rand(2, 1, queries, keys) < 0.3
    for mask_type, window, visible in (
        ("no_mask", None, band(queries, keys)),
        ("no_mask", (3, 2), band(queries, keys, 3, 2, shift)),
        ("causal", None, band(queries, keys, ahead=0)),
        ("causal", (5, 0), band(queries, keys, 5, 0)),
        ("causal_bottom_right", None, band(queries, keys, 99, 0, shift)),
        ("arbitrary", None, ~hidden),
    ):
        found = attention(attn_mask_type=mask_type, window_size=window)(q, k, v, hidden)
        assert_same_function(found, by_definition(q, k, v, visible)[0], [q, k, v])


def test_padding_by_masks_or_by_lengths_and_with_the_batch_first():
    q, k, v = inputs(20, 24, 2)
    lengths = (20, 7), (13, 24)
    masks = [torch.arange(max(n)) >= torch.tensor(n).view(2, 1, 1, 1) for n in lengths]
    bounds = [torch.tensor([0, n[0], sum(n)], dtype=torch.int32) for n in lengths]
    real = ~masks[0].mT & ~masks[1]
    ends = torch.stack([band(20, 24, 99, 0, m - n) for n, m in zip(*lengths, strict=True)])[:, None]
    for mask_type, visible in (
        ("padding", real),
        ("padding_causal", real & band(20, 24, ahead=0)),
        ("padding_causal_bottom_right", real & ends),
    ):
        layer = attention(attn_mask_type=mask_type, attention_type="cross")
        expected, _ = by_definition(q, k, v, visible)
        assert_same_function(layer(q, k, v, masks), expected, [q, k, v])
        found = layer(*(x.transpose(0, 1) for x in (q, k, v)), None, "bshd", *bounds)
        assert_close(found.transpose(0, 1), expected)


def test_a_softcap_a_bias_sinks_and_the_largest_scores():
    q, k, v = inputs(20, 20, 2)
    (bias,) = leaves((1, HEADS, 20, 20))
    layer = attention(softcap=1.5, softmax_type="learnable", return_max_logit=True)
    sinks = torch.nn.init.normal_(layer.softmax_offset)
    found = layer(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    expected = by_definition(q, k, v, band(20, 20, ahead=0), 1.5, bias, sinks)
    assert_same_function(found[0], expected[0], [q, k, v, bias, sinks])
    assert_close(found[1], expected[1])


def test_dropout_is_only_for_training():
    layer, (q, k, v) = attention(attention_dropout=0.5), inputs(20, 20, 1)
    expected, _ = by_definition(q, k, v, band(20, 20, ahead=0))
    assert not torch.allclose(layer(q, k, v), expected, atol=0.1)
    assert_close(layer.eval()(q, k, v), expected)


def test_dropout_moves_the_generator_alike_whatever_the_length():
    def state_after(length):
        layer, (q, k, v) = attention(attention_dropout=0.5), inputs(length, length, 1)
        torch.manual_seed(0)
        assert not torch.equal(layer(q, k, v), layer(q, k, v))
        return torch.get_rng_state()

    assert torch.equal(state_after(4), state_after(20))


def check_packed(layer, rows, window):
    """Sequences with padding between them, an empty one, and tokens after the last."""
    starts, lengths = [0, 8, 8, 32, 36], [5, 0, 24, 3]
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    padded = torch.tensor(starts, dtype=torch.int32)
    q, k, v = inputs(44, 44)
    visible = packed_mask(starts, lengths, 44, **window)
    expected, _ = by_definition(q[:, None], k[:, None], v[:, None], visible)
    own = rows(padded)
    found = layer(q[own], k[own], v[own], None, "thd", bounds, bounds, padded, padded)
    check_share(found, expected[:, 0], own, [q, k, v])


def check_share(found, expected, own, inputs):
    assert_close(found, expected[own])
    grad = torch.randn_like(expected)
    sums = torch.autograd.grad(found, inputs, grad[own])
    for each in sums if dist.is_initialized() else ():
        dist.all_reduce(each)
    assert_close(sums, torch.autograd.grad(expected, inputs, grad), atol=1e-5, rtol=1e-4)


def test_packed_rows():
    for settings, window in (
        ({"attn_mask_type": "padding"}, {}),
        ({"attn_mask_type": "padding_causal"}, {"ahead": 0}),
        ({"attn_mask_type": "padding_causal", "window_size": (4, 0)}, {"back": 4, "ahead": 0}),
    ):
        check_packed(attention(**settings), lambda _: torch.arange(44), window)


def zigzag(start, stop):
    pieces = torch.arange(start, stop).view(2 * dist.get_world_size(), (stop - start) // 4)
    return torch.cat([pieces[dist.get_rank()], pieces[-1 - dist.get_rank()]])


@pytest.mark.ranks(2)
def test_two_context_parallel_ranks_equal_one():
    torch.manual_seed(0)
    world, own = dist.group.WORLD, zigzag(0, 40)
    alone, _ = dist.new_subgroups(1)
    for way, group, settings, window in (
        ("p2p", world, {}, {"ahead": 0}),
        ("a2a+p2p", [alone, world], {"attn_mask_type": "no_mask"}, {}),
        ("a2a", world, {"window_size": (4, 0)}, {"back": 4, "ahead": 0}),
    ):
        layer = attention(cp_group=group, cp_comm_type=way, return_max_logit=True, **settings)
        q, k, v = inputs(40, 40, 2)
        found, expected = (
            layer(q[own], k[own], v[own]),
            by_definition(q, k, v, band(40, 40, **window)),
        )
        check_share(found[0], expected[0], own, [q, k, v])
        assert_close(found[1], expected[1])

    def rows(padded):
        ends = [*padded.tolist(), 44]
        expected = torch.cat([zigzag(*pair) for pair in itertools.pairwise(ends)])
        assert_close(thd_get_partitioned_indices(padded, 44, 2, dist.get_rank()), expected.int())
        return expected

    layer = attention(cp_group=world, attn_mask_type="padding_causal")
    check_packed(layer, rows, {"ahead": 0})
    layer.set_context_parallel_group(
        world, [0, 1], None, "all_gather", CPLoadBalancingStrategy.NO_LOAD_BALANCE
    )
    check_packed(layer, lambda _: torch.arange(44).chunk(2)[dist.get_rank()], {"ahead": 0})

    for settings, message in (
        ({"window_size": (4, 0)}, "sliding window .* cp_comm_type='p2p'"),
        ({"softmax_type": "off-by-one", "cp_comm_type": "all_gather"}, "off-by-one softmax"),
        ({"attn_mask_type": "arbitrary"}, "arbitrary"),
    ):
        with pytest.raises(ConfigError, match=message):
            attention(cp_group=world, **settings)(*inputs(4, 4, 1))
