"""The stand-ins for Megatron's Triton kernels, through Megatron's own functions."""

import pytest
import torch
from megatron.core.fusions import fused_mla_yarn_rope_apply as rotary
from megatron.core.fusions.fused_indices_converter import fused_indices_to_multihot

from pgkit.emulation.triton_kernels import torch_for_triton

pytestmark = [pytest.mark.newest, pytest.mark.patches]


@pytest.mark.parametrize(
    ("shape", "packing", "positions"),
    [
        ((6, 2), (), [0, 1, 2, 3, 4, 5]),
        ((6,), (torch.tensor([0, 8, 12]), 0, 2), [0, 1, 6, 7, 0, 3]),
    ],
)
def test_latent_attentions_rotation_is_a_product_of_complex_numbers(shape, packing, positions):
    angles = torch.rand(8, 1, 1, 2)
    tables = angles.cos().repeat(1, 1, 1, 2), angles.sin().repeat(1, 1, 1, 2)
    query, kv, shared = (torch.randn(*shape, *rest) for rest in ((3, 9), (3, 7), (1, 4)))

    def turned(pairs):
        turns = torch.exp(1j * angles[positions]).view(6, *[1] * len(shape), 2)
        numbers = torch.complex(pairs[..., 0::2], pairs[..., 1::2]) * turns
        return torch.cat([numbers.real, numbers.imag], -1).expand(*shape, 3, 4)

    with torch_for_triton():
        rotated = rotary.fused_apply_mla_rope_for_q(query, *tables, 5, 4, *packing)
        key, value = rotary.fused_apply_mla_rope_for_kv(kv, shared, *tables, 4, 5, 2, *packing)
    torch.testing.assert_close(rotated, torch.cat([query[..., :5], turned(query[..., 5:])], -1))
    torch.testing.assert_close(key, torch.cat([kv[..., :5], turned(shared)], -1))
    assert torch.equal(value, kv[..., 5:])


def test_indices_become_a_routing_map_and_an_absent_one_gets_no_gradient():
    probs = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    with torch_for_triton():
        chosen, spread = fused_indices_to_multihot(torch.tensor([[2, 0], [-1, 1]]), probs, 3)
    spread.sum().backward()
    assert (spread.tolist(), probs.grad.tolist()) == ([[2, 0, 1], [0, 4, 0]], [[1, 1], [0, 1]])
    assert torch.equal(chosen, spread > 0)
