"""The linear layers and norms of Transformer Engine on a CPU, against `torch.nn.functional`."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import layer_norm, linear, rms_norm
from torch.testing import assert_close

from pgkit import ConfigError
from pgkit.emulation.engine.activations import CudaRNGStatesTracker, checkpoint
from pgkit.emulation.engine.linear import GroupedLinear, LayerNormLinear, Linear
from pgkit.emulation.engine.norms import LayerNorm, RMSNorm
from pgkit.emulation.engine.products import general_gemm
from tests.engine.comparing import assert_same_function, leaves

pytestmark = pytest.mark.newest


def built(layer, *args, **settings):
    module = layer(*args, device="cpu", **settings)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("centered", [False, True])
def test_norms_alone_and_before_a_linear_layer(centered):
    (x,) = leaves((3, 2, 8))
    norm = built(LayerNorm, 8, eps=0.1, zero_centered_gamma=centered)
    expected = layer_norm(x, [8], norm.weight + centered, norm.bias, 0.1)
    assert_same_function(norm(x), expected, [x, *norm.parameters()])
    norm = built(RMSNorm, hidden_size=8, eps=0.1, zero_centered_gamma=centered)
    assert_same_function(norm(x), rms_norm(x, [8], norm.weight + centered, 0.1), [x, norm.weight])
    assert norm.bfloat16()(x).dtype == torch.bfloat16

    returns = {"return_bias": True, "return_layernorm_output": True}
    layer = built(LayerNormLinear, 8, 4, 0.1, zero_centered_gamma=centered, **returns)
    out, bias, normal = layer(x)
    expected = layer_norm(x, [8], layer.layer_norm_weight + centered, layer.layer_norm_bias, 0.1)
    assert_close(normal, expected)
    expected = linear(expected, layer.weight, layer.bias)
    assert_same_function(out + bias, expected, [x, *layer.parameters()])


@pytest.mark.parametrize("rows", [[2, 0, 3], [0, 0, 0]])
def test_each_expert_takes_its_own_rows_and_an_empty_one_gets_a_gradient(rows):
    layer, (x,) = built(GroupedLinear, 3, 8, 4), leaves((sum(rows), 8))
    weights = list(layer.parameters())
    expected = [linear(part, *weights[2 * i : 2 * i + 2]) for i, part in enumerate(x.split(rows))]
    assert_same_function(layer(x, torch.tensor(rows)), torch.cat(expected), [x, *weights])


@pytest.mark.parametrize("delayed", [False, True])
def test_a_fused_gradient_is_summed_in_main_grad_and_a_first_microbatch_replaces_it(delayed):
    settings = {"params_dtype": torch.bfloat16, "delay_wgrad_compute": delayed}
    layer = built(Linear, 8, 4, bias=False, fuse_wgrad_accumulation=True, **settings)
    weight, batches = layer.weight, torch.randn(3, 5, 8).bfloat16()
    weight.main_grad, weight.grad_added_to_main_grad = torch.ones(4, 8), False
    for batch, first in zip(batches, (None, True, False), strict=True):
        layer(batch, is_first_microbatch=first).sum().backward()
    assert weight.main_grad.eq(1).all() == delayed
    for _ in batches:
        layer.backward_dw()
    assert_close(weight.main_grad, batches[1:].float().sum((0, 1)).expand(4, 8))
    assert weight.grad_added_to_main_grad
    assert not weight.grad.any()


def test_dtypes_may_differ_only_under_autocast():
    layer, x = built(Linear, 8, 4, bias=False), torch.randn(2, 8)
    with pytest.raises(TypeError, match=r"bfloat16 and 'weight' is torch\.float32"):
        layer(x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = layer(x), linear(x, layer.weight)
    assert_same_function(found, expected, [layer.weight])


def test_what_is_lacking_is_refused_by_name():
    with pytest.raises(ConfigError, match="ub_overlap_ag"):
        Linear(8, 4, True, tp_size=2, parallel_mode="column", ub_overlap_ag=True)
    with pytest.raises(ConfigError, match="single_grouped_weight"):
        GroupedLinear(2, 8, 4, single_grouped_weight=True)
    with pytest.raises(ConfigError, match="fp8_output"):
        built(Linear, 8, 4)(torch.ones(8), fp8_output=True)


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_a_general_product_of_bf16_is_not_rounded_on_its_way_to_fp32(layout):
    a, b = torch.randn(2, 6, 6).bfloat16()
    left, right = (
        x.double().T if how == "T" else x.double()
        for x, how in zip((b, a), layout[::-1], strict=True)
    )
    assert_close(general_gemm(a, b, torch.float32, layout=layout)[0], (left @ right).float())


def test_weights_and_recomputed_dropout_draw_from_the_trackers_streams(monkeypatch):
    for name in ("get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch, name))
    monkeypatch.setattr(torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tracker = CudaRNGStatesTracker()
    tracker.add("experts", 7)
    layer = Linear(
        8, 4, get_rng_state_tracker=lambda: tracker, rng_tracker_name="experts", device="meta"
    )
    layer.reset_parameters()
    seeded = torch.Generator().manual_seed(7)
    assert_close(layer.weight, torch.empty(4, 8).normal_(0, 0.023, generator=seeded))

    def dropped(x):
        with tracker.fork("experts"):
            return torch.nn.functional.dropout(x)

    for reentrant in (True, False):
        x = torch.ones(64, requires_grad=True)
        y = checkpoint(dropped, x, get_rng_state_tracker=lambda: tracker, use_reentrant=reentrant)
        dropped(x)
        after = tracker.get_states()
        y.sum().backward()
        assert_close((x.grad, tracker.get_states()), (y, after))


@pytest.mark.ranks(2)
def test_two_ranks_equal_one_with_and_without_sequence_parallelism():
    rank, world = dist.get_rank(), dist.group.WORLD
    for in_sequence, first in itertools.product((False, True), (Linear, LayerNormLinear)):
        torch.manual_seed(0)
        whole = torch.nn.Sequential(built(first, 8, 6), built(Linear, 6, 8))
        split = {"tp_group": world, "sequence_parallel": in_sequence}
        parts = torch.nn.Sequential(
            built(first, 8, 6, parallel_mode="column", **split),
            built(Linear, 6, 8, parallel_mode="row", **split),
        )

        def share(tensor, parameter):
            is_split = getattr(parameter, "tensor_model_parallel", False)
            return tensor.chunk(2, parameter.partition_dim)[rank] if is_split else tensor

        pairs = list(zip(whole.parameters(), parts.parameters(), strict=True))
        for full, part in pairs:
            part.data.copy_(share(full, part))
        x, grad = leaves((4, 2, 8), (4, 2, 8))
        own_x, rows = copy.deepcopy(x), slice(2 * rank, 2 * rank + 2) if in_sequence else slice(4)
        expected, found = whole(x), parts(own_x[rows])
        expected.backward(grad)
        found.backward(grad[rows])
        assert_close((found, own_x.grad[rows]), (expected[rows], x.grad[rows]))
        for full, part in pairs:
            if getattr(part, "sequence_parallel", False):  # as Megatron does with the mark
                dist.all_reduce(part.grad)
            assert_close(part.grad, share(full.grad, part), atol=1e-5, rtol=1e-5)
