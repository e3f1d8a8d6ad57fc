"""Transformer Engine on a CPU also runs on a `cuda` device, and there the host never waits."""

import copy

import pytest
import torch
from torch.testing import assert_close

from pgkit.emulation.engine import multi_tensor, permutation, rotary, router
from pgkit.emulation.engine.attention import DotProductAttention
from pgkit.emulation.engine.cross_entropy import parallel_cross_entropy
from pgkit.emulation.engine.linear import GroupedLinear, LayerNormLinear
from pgkit.emulation.engine.optimizers import FusedAdam
from tests.simulated_gpu.records import attention_kernels, host_waits

pytestmark = pytest.mark.simulated_gpu


def step(layers, x, freqs, bounds, labels, sizes, order):
    """A row of two packed sequences through attention, two experts that both take all, and Adam."""
    projection, attention, experts = layers
    query, key, value = projection(x).view(12, 3, 2, 8).unbind(1)
    query = rotary.apply_rotary_pos_emb(query, freqs, "thd", fused=True, cu_seqlens=bounds)
    x = attention(query, key, value, None, "thd", bounds, bounds, max_seqlen_q=8, max_seqlen_kv=8)
    probs, chosen = router.fused_topk_with_score_function(
        x[:, :2], 2, False, None, None, None, "sigmoid", None
    )
    x, row_map = permutation.moe_permute(x, chosen, 24)
    x = permutation.moe_sort_chunks_by_index(experts(x, [12, 12]), sizes, order)
    x = permutation.moe_unpermute(x, row_map, probs, (12, 16))
    loss = parallel_cross_entropy(x[None], labels, reduce_loss=True)
    loss.backward()
    grads, flag = [p.grad for p in layers.parameters()], labels.new_zeros(1, dtype=torch.int)
    norm, _ = multi_tensor.multi_tensor_l2norm(0, flag, [grads])
    multi_tensor.multi_tensor_scale_tensor(0, flag, [grads, grads], 1 / norm)
    FusedAdam(layers.parameters(), 0.1, eps=0.01, exp_avg_dtype=torch.float16).step()
    return loss, list(layers.parameters())


def test_a_step_equals_the_cpus_and_makes_no_wait():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([
        LayerNormLinear(16, 48, normalization="RMSNorm", device="cpu"),
        DotProductAttention(2, 8, attn_mask_type="padding_causal"),
        GroupedLinear(2, 16, 16, device="cpu"),
    ])  # fmt: skip
    inputs = [torch.randn(12, 16), torch.randn(8, 1, 1, 8), torch.tensor([0, 3, 11]).int()]
    inputs += [torch.randint(16, (1, 12)), torch.tensor([12, 12]), torch.tensor([1, 0])]
    moved = [copy.deepcopy(layers).cuda(), *(each.cuda() for each in inputs)]
    with host_waits() as waits, attention_kernels() as kernels:
        found = step(*moved)
    assert not waits
    assert {kernel for _, kernel in kernels} == {"efficient"}
    assert_close(found, step(layers, *inputs), check_device=False)
