"""Attention in blocks equals the textbook's, and builds nothing of tokens by tokens."""

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pgkit import Layout, ProcessGroupCollection
from pgkit.kernels import attention as attention_kernels
from pgkit.kernels.zigzag import context_positions
from pgkit.models.layers.attention import TorchAttention
from tests.models import tiny_config

CASES = {
    "plain": {},
    "a window": {"window": (5, 0)},
    "a window beyond the sequence": {"window": (10_000, 0)},
    "a window on both sides": {"window": (5, 3), "causal": False},
    "not causal": {"causal": False},
    "sinks": {"sinks": True, "window": (20, 0)},
    "a softcap": {"softcap": 2.0},
    "narrow values": {"width": 2},
    "wide values": {"width": 6},
    "padding": {"padding": True},
    "packed": {"packed": True, "window": (5, 0)},
    "packed, with sinks": {"packed": True, "sinks": True},
}


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def layer_of(groups, case):
    settings = {"window_size": case.get("window"), "attention_dropout": case.get("dropout", 0.0)}
    settings["softmax_type"] = "learnable" if case.get("sinks") else "vanilla"
    config = tiny_config(groups.layout, **settings)
    config.attn_logit_softcapping = case.get("softcap")
    kind = AttnMaskType.causal if case.get("causal", True) else AttnMaskType.padding
    layer = TorchAttention(config, 1, kind, "self", pg_collection=groups)
    if case.get("sinks"):
        layer.softmax_offset.data = torch.linspace(-1, 2, 8)
    return layer


def inputs_of(case, tokens):
    draw = torch.Generator().manual_seed(0)
    shapes = ((8, 4), (4, 4), (4, case.get("width", 4)))
    return [torch.randn(tokens, 1, *shape, generator=draw).requires_grad_() for shape in shapes]


def lengths_of(case, tokens):
    return [4, 0, tokens - 12, 8] if case.get("packed") else [tokens]


def attend(layer, groups, case, inputs):
    """This rank's positions, and its output."""
    lengths = lengths_of(case, tokens := len(inputs[0]))
    pieces = (piece for piece in torch.arange(tokens).split(lengths) if len(piece))
    own = torch.cat(
        [p[context_positions(len(p), groups.cp.size())[groups.cp.rank()]] for p in pieces]
    )
    if case.get("packed"):
        bounds = torch.tensor([0, *lengths]).cumsum(0).int()
        packed = PackedSeqParams("thd", bounds, bounds)
        return own, layer(*(each[own, 0] for each in inputs), None, packed_seq_params=packed)
    hidden = (torch.arange(tokens) % 7 == 3).view(1, 1, 1, -1) if case.get("padding") else None
    return own, layer(*(each[own] for each in inputs), hidden)[:, 0]


def textbook(case, query, key, value, sinks):
    query, key, value = (x[:, 0].repeat_interleave(8 // x.size(2), 1) for x in (query, key, value))
    positions, lengths = torch.arange(len(query)), torch.tensor(lengths_of(case, len(query)))
    behind, sequence = positions[:, None] - positions, torch.repeat_interleave(lengths)
    back, ahead = case.get("window", (len(query), len(query)))
    visible = (behind <= back) & (-behind <= (0 if case.get("causal", True) else ahead))
    visible &= sequence[:, None] == sequence
    if case.get("padding"):
        visible &= positions % 7 != 3
    scores = torch.einsum("qhd,khd->hqk", query, key) / 2
    if cap := case.get("softcap"):
        scores = cap * (scores / cap).tanh()
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value).flatten(1)


def compare(groups, case):
    layer, inputs = layer_of(groups, case), inputs_of(case, 76)
    leaves = inputs + list(layer.parameters())
    expected = textbook(case, *inputs, layer.softmax_offset)
    own, found = attend(layer, groups, case, inputs)
    torch.testing.assert_close(found, expected[own])
    gradients = torch.autograd.grad(found.square().sum(), leaves)
    for gradient in gradients:
        torch.distributed.all_reduce(gradient, group=groups.cp)
    wanted = torch.autograd.grad(expected.square().sum(), leaves)
    torch.testing.assert_close(gradients, wanted, atol=1e-4, rtol=1e-5)


def elements_of(groups, case, tokens):
    """In the largest tensor of both passes, and in all that is kept between them."""
    layer, inputs, kept = layer_of(groups, case), inputs_of(case, tokens), []

    def keep(tensor):
        kept.append(tensor.numel())
        return tensor

    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        output = attend(layer, groups, case, inputs)[1]
        between = sum(kept)
        output.sum().backward()
    return largest.elements, between


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_every_path_is_right_and_linear_also_under_context_parallelism():
    attention_kernels._ELEMENTS_ON_CPU = 1  # so that short sequences have several blocks
    for cp in (1, 2):
        with ProcessGroupCollection.create(Layout(2, cp=cp), backend="gloo") as groups:
            groups.rng.seed(1)
            with groups.activate():
                for case in CASES.values():
                    compare(groups, case)
                for name, case in (CASES | {"dropout": {"dropout": 0.5}}).items():
                    short, long = (elements_of(groups, case, tokens) for tokens in (76, 304))
                    assert all(b < 5 * a for a, b in zip(short, long, strict=True)), name


@pytest.mark.ranks(1)
def test_backward_drops_what_forward_dropped_and_a_cache_has_the_last_queries():
    attention_kernels._ELEMENTS_ON_CPU = 1
    with ProcessGroupCollection.create(Layout(), backend="gloo") as groups, groups.activate():
        groups.rng.seed(1)
        case = {"dropout": 0.5}
        query, key, value = inputs_of(case, 40)
        first, second = (layer_of(groups, case)(query, key, value, None) for _ in range(2))
        assert not first.equal(second)
        state = torch.get_rng_state()
        (gradient,) = torch.autograd.grad(first.square().sum(), value)
        assert torch.get_rng_state().equal(state)
        # The output is linear in the values, so this holds only for the same dropped weights.
        torch.testing.assert_close((gradient * value).sum(), 2 * first.square().sum())

        for case in ({}, {"window": (5, 0)}):
            found = layer_of(groups, case)(query[-19:], key, value, None)[:, 0]
            torch.testing.assert_close(found, textbook(case, query, key, value, None)[-19:])


@pytest.mark.newest
@pytest.mark.patches
def test_a_delta_net_in_segments_equals_the_recurrence():
    from pgkit.families.qwen3_5_text import delta_net

    draw, tokens = torch.Generator().manual_seed(0), delta_net._SEGMENT + 7
    query, key, value = (torch.randn(1, tokens, 1, 4, generator=draw) / 3 for _ in range(3))
    decay, beta = torch.rand(2, 1, tokens, 1, generator=draw)
    inputs = [each.clone().requires_grad_() for each in (query, key, value, -decay / 20, beta)]
    state, expected = torch.zeros(4, 4), []
    for q, k, v, g, b in zip(*(each[0, :, 0] for each in inputs), strict=True):
        state = state * g.exp()
        state = state + k.outer(b * (v - k @ state))
        expected.append(q @ state / 2)
    outputs = (delta_net._in_segments(None, *inputs)[0][0, :, 0], torch.stack(expected))
    found, wanted = ((y, torch.autograd.grad(y.square().sum(), inputs)) for y in outputs)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)
