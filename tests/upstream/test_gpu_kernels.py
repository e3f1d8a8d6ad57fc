"""On the simulated GPU, pgkit's layers give torch's kernels what those can take."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams

from pgkit import Layout, ProcessGroupCollection, training
from pgkit.kernels import attention
from pgkit.models.heads import ScoreHead
from tests.models import MOE, build, global_batch
from tests.upstream.test_attention_memory import CASES, inputs_of, layer_of, lengths_of, textbook

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.ranks(1, backend="nccl")]
TOKENS = 24


def kernels_of(groups, case, dtype, size=4):
    """Both passes. With the case's own head size, the result is held to the textbook's."""
    from tests.simulated_gpu.records import attention_kernels

    layer, exact = layer_of(groups, case), [x.to(dtype).float() for x in inputs_of(case, TOKENS)]
    sinks = layer.softmax_offset.detach().cpu() if case.get("sinks") else None
    inputs = [x.repeat(1, 1, 1, size // 4).to(groups.device, dtype) for x in exact]
    hidden = packed = None
    if case.get("padding"):
        hidden = (torch.arange(TOKENS, device=groups.device) % 7 == 3).view(1, 1, 1, -1)
    if case.get("packed"):
        bounds = torch.tensor([0, *lengths_of(case, TOKENS)]).cumsum(0).int().to(groups.device)
        inputs, packed = [x[:, 0] for x in inputs], PackedSeqParams("thd", bounds, bounds)
    with attention_kernels() as kernels:
        output = layer.to(groups.device)(*inputs, hidden, packed_seq_params=packed)
        output.sum().backward()
    if size == 4 and "dropout" not in case:
        found, rounding = output.flatten(1).float().cpu(), max(8 * torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(found, textbook(case, *exact, sinks), atol=rounding, rtol=0)
    return {kernel for _, kernel in kernels}


@contextlib.contextmanager
def on_a_gpu():
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        groups.rng.seed(1)
        yield groups


def test_no_attention_takes_the_kernel_that_keeps_all_scores():
    cases = [*CASES.values(), {"dropout": 0.5}, {"dropout": 0.5, "packed": True}]
    dtypes, found = (torch.bfloat16, torch.float32, torch.float64), set()
    with on_a_gpu() as groups:
        for case, dtype, size in itertools.product(cases, dtypes, (4, 8, 264)):
            found |= kernels_of(groups, case, dtype, size)
            assert "math" not in found, (case, dtype, size)
    assert found >= {"flash", "efficient"}


def test_smaller_gpus_get_only_what_their_kernels_take():
    """FlashAttention alone takes grouped heads, and no fused kernel takes bf16 before Ampere."""
    stock = attention.scaled_dot_product_attention
    with on_a_gpu() as groups:
        for capability, grouped in {(9, 0): [True], (8, 6): [False], (7, 5): []}.items():
            with (
                mock.patch("torch.cuda.get_device_capability", return_value=capability),
                mock.patch.object(attention, "scaled_dot_product_attention", wraps=stock) as spy,
            ):
                kernels_of(groups, {}, torch.bfloat16, 224)
            assert [call.kwargs["enable_gqa"] for call in spy.call_args_list] == grouped


def test_an_expert_with_no_tokens_has_a_gradient_of_zero():
    stock = torch.nn.functional.grouped_mm

    def leaves_it_unwritten(left, right, offs):
        product = stock(left, right, offs=offs)
        if product.dim() == 3:
            product[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return product

    with on_a_gpu() as groups, mock.patch("torch.nn.functional.grouped_mm", leaves_it_unwritten):
        model, optimizer = build(groups, **MOE | {"num_moe_experts": 64, "num_layers": 1})
        training.forward_backward(model, optimizer, global_batch(0, ((1, 8),)))
        gradients = [parameter.main_grad for parameter in model[0].parameters()]
        assert any(not each.any() for each in gradients)
        assert all(each.isfinite().all() for each in gradients)


def test_a_head_that_is_added_to_a_wrapped_model_moves_to_its_gpu():
    with on_a_gpu() as groups:
        model, _ = build(groups, num_layers=1)
        chunk = training.unwrap_model(model[0])
        chunk.output_layer = ScoreHead(chunk, 1, bias=True, dropout=0.0)
        batch = global_batch(0, ((1, 8),))
        (values,) = training.compute_log_probs(model, batch, output_fn=lambda x, _: x[..., 0])
        assert values.shape == (1, 8)
