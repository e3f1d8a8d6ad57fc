"""The kernels on a tree, and the layers that only a GPU or Transformer Engine would take."""

import functools
import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.models.gpt import GPTModel
from torch.nn.functional import scaled_dot_product_attention

from pgkit import Layout, ProcessGroupCollection, replace_mpu
from pgkit.kernels.attention import Attention
from pgkit.kernels.gathering import gathered
from pgkit.kernels.mamba import split_conv1d_scan
from pgkit.models.layers.tree import Branch, Tree
from pgkit.training import get_model, gpt_layer_spec, pack, train_step
from tests.models import BF16, VOCAB, tiny_config
from tests.sharing import drawn
from tests.sharing.test_step import RL, batch_on, chunks_on, trainable

CPU = torch.device("cpu")


@st.composite
def branches(draw, multiple=1):
    """In the order of a tree: each forks from the path of the one before, and no later than it."""
    found, path = [], []
    for number in range(draw(st.integers(1, 6))):
        first = draw(st.integers(0, found[-1].first + found[-1].length - 1)) if found else 0
        path = [each for each in path if found[each].first < first]
        length = multiple * draw(st.integers(1, 5))
        found.append(Branch(length, first, path[-1] if path else None))
        path.append(number)
    return found


def by_whole_samples(tree, compute, *inputs):
    """`inputs` and the result have the tokens first."""
    each = (compute(*(x[path] for x in inputs)) for path in tree.paths)
    return torch.cat([own[branch.first :] for own, branch in zip(each, tree.branches, strict=True)])


def assert_same_with_gradients(found, expected, inputs):
    weights = torch.randn_like(expected)
    grads = [torch.autograd.grad(each, inputs, weights) for each in (found, expected)]
    torch.testing.assert_close([found, grads[0]], [expected, grads[1]], atol=1e-4, rtol=0)


@settings(max_examples=40)
@given(branches(multiple=4), st.sampled_from([1, 2]), st.sampled_from([None, 3]))
def test_attention_in_a_tree_is_that_of_each_sample(drawn_branches, cp_size, back):
    def textbook(query, key, value):
        seen = torch.ones(len(key), len(key)).tril().triu(-(back or len(key))).bool()
        heads = (x.transpose(0, 1) for x in (query, key, value))
        return scaled_dot_product_attention(*heads, seen, scale=0.5, enable_gqa=True).transpose(
            0, 1
        )

    torch.manual_seed(0)
    trees = [Tree(drawn_branches, cp_size, rank, CPU) for rank in range(cp_size)]
    shapes = ((4, 6), (2, 6), (2, 3))
    inputs = [torch.randn(trees[0].starts[-1], *shape, requires_grad=True) for shape in shapes]
    query, key, value = (x.transpose(0, 1)[None] for x in inputs)
    outputs = []
    for tree in trees:
        runs, own = [run for _, run in tree.runs], query[:, :, tree.held[tree.cp_rank]]
        attention = Attention(
            runs, back, 0, None, 0.5, 0.0, None, None, branches=tree.for_attention
        )
        outputs.append(attention(own, key, value, None)[0].transpose(0, 1))
    found = torch.cat(outputs)[trees[0].in_order]
    assert_same_with_gradients(found, by_whole_samples(trees[0], textbook, *inputs), inputs)


@pytest.mark.newest
@settings(max_examples=12)
@given(branches(multiple=3))
def test_mamba_goes_on_from_each_fork(drawn_branches):
    from pgkit.models.layers.mamba import _on_whole_samples

    torch.manual_seed(0)
    tree = Tree(drawn_branches, 1, 0, CPU)
    row = torch.randn(tree.starts[-1], 18, requires_grad=True)
    weights = (
        torch.randn(10, 4) / 2,
        torch.randn(10),
        torch.randn(2),
        -torch.rand(2),
        torch.randn(2),
    )
    scan = functools.partial(split_conv1d_scan, chunk_size=2, headdim=3, ngroups=1)
    for found in (
        scan(row[None], *weights, tree=tree.segments),
        _on_whole_samples(scan, tree, row[None], *weights),
    ):
        expected = by_whole_samples(tree, lambda own: scan(own[None], *weights)[0], row)
        assert_same_with_gradients(found[0], expected, [row])


def test_gathered_keys_are_not_kept_for_backward():
    source, rows = torch.randn(3, 2, requires_grad=True), torch.tensor([0, 1, 0, 2])
    with gathered(rows, source) as copies:
        found, memory = copies[0].sin(), weakref.ref(copies[0].untyped_storage())
    del copies
    gc.collect()
    assert memory() is None
    assert_same_with_gradients(found, source[rows].sin(), [source])


@pytest.mark.newest
@pytest.mark.warm("engine")
@pytest.mark.ranks(2)
def test_transformer_engines_layers_share_under_pgkits_spec_and_megatrons():
    def own_spec(config):
        return gpt_layer_spec(config, layers="transformer_engine")

    def megatrons_spec(_config):
        from megatron.core.models.gpt import gpt_layer_specs

        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()

    with replace_mpu(), ProcessGroupCollection.create(Layout(2, tp=2), timeout=60) as groups:
        # In fp32, pgkit's spec has the library's attention only if that is asked for.
        both = {"attention_backend": "unfused", "apply_rope_fusion": True}
        for spec, fields in (
            (own_spec, {"softmax_type": "learnable"}),
            (megatrons_spec, {"window_size": (4, 0)}),
        ):
            config = tiny_config(groups.layout, **both | fields)

            def provide(config=config, spec=spec, **place):
                rotary = {"position_embedding_type": "rope"}
                return GPTModel(config, spec(config), VOCAB, 64, **rotary, **place)

            groups.rng.seed(1)
            (chunk,) = get_model(provide, wrap_with_ddp=False, groups=groups)
            assert "TEDot" in type(chunk.decoder.layers[0].self_attention.core_attention).__name__
            drawn.assert_sharing_changes_nothing(*trainable([chunk]), batch_on(groups), **RL)


def steps_on_a_gpu():
    """In fp32 and in bf16, with a window in every second layer and the samples on the GPU."""
    samples = drawn.samples_of(random.Random(0), count=8)
    sizes = {"num_attention_heads": 4, "num_query_groups": 2, "window_size": (4, 0)}
    sizes |= {"window_attn_skip_freq": 2}
    with ProcessGroupCollection.create(Layout(cp=dist.get_world_size())) as groups:
        on_device = [
            {k: v.to(groups.device) if torch.is_tensor(v) else v for k, v in each.items()}
            for each in samples
        ]
        batch = pack(on_device, 999, groups=groups, share_prefixes=True)
        for fields in ({}, BF16):
            yield *trainable(chunks_on(groups, **sizes | fields)), batch


@pytest.mark.cuda
@pytest.mark.ranks(2, backend="nccl")
def test_on_a_gpu_sharing_changes_nothing():
    # bf16 has eight bits, and the two steps round differently.
    for step, tolerance in zip(steps_on_a_gpu(), (1e-4, 2**-5), strict=True):
        drawn.assert_sharing_changes_nothing(*step, tolerance=tolerance, **RL)


@pytest.mark.simulated_gpu
@pytest.mark.ranks(1, backend="nccl")
def test_on_a_gpu_a_tree_takes_the_kernels_of_a_packed_row():
    from tests.simulated_gpu.records import attention_kernels

    for step, kernel in zip(steps_on_a_gpu(), ("efficient", "varlen"), strict=True):
        with attention_kernels() as kernels:
            train_step(*step)
        assert {name for _, name in kernels} == {kernel}
