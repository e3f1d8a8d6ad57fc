"""What a step does for speed gives what Megatron's plain path gives."""

import collections
import gc
import itertools
from unittest import mock

import psutil
import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from torch.utils._python_dispatch import TorchDispatchMode

from pgkit import Layout, ProcessGroupCollection, checkpoint, training
from pgkit.models import pinned
from pgkit.models.layers import attention
from pgkit.models.record import sync_params
from pgkit.training import compute_log_probs, train_step, unwrap_model
from pgkit.training.fast_paths import main_copies, swiglu
from tests.models import BF16, MOE, OVERLAP, build, global_batch, train

pytestmark = pytest.mark.newest
BATCH = global_batch(0, ((2, 16),))
WIDE = MOE | {"num_moe_experts": 64, "moe_aux_loss_coeff": 0.0}  # so that some get no token


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = collections.Counter(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names[operation.overloadpacket.__name__] += 1
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def by_stock_megatron(groups, **options):
    (model,), _ = build(groups, **options)
    ids, labels = (BATCH[0][key].to(groups.device) for key in ("input_ids", "labels"))
    with groups.activate():
        positions = torch.arange(16, device=groups.device).expand(2, 16)
        model(ids, positions, None, labels=labels).mean().backward()
    return [p.main_grad for p in model.parameters()]


@pytest.mark.slow
@pytest.mark.patches
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "products"),
    [
        (WIDE, 2 * 6),
        (WIDE | {"add_bias_linear": True, "gated_linear_unit": False}, 2 * 6),
        (WIDE | {"moe_ffn_hidden_size": 6}, 0),
    ],
    ids=["gated", "biases", "a width that the kernel refuses"],
)
def test_grouped_experts_give_the_gradients_of_the_loop(options, products):
    with ProcessGroupCollection.create(Layout()) as groups:
        model, optimizer = build(groups, **options)
        with Calls() as calls:
            training.forward_backward(model, optimizer, BATCH)
        found = [p.main_grad for p in model[0].parameters()]
        assert any(not grad.any() for grad in found)
        torch.testing.assert_close(
            found, by_stock_megatron(groups, **options), rtol=1e-4, atol=1e-6
        )
        assert calls.names["_grouped_mm"] == products
        with Calls() as calls:
            training.optimizer_step(model, optimizer)
        assert calls.names["_fused_adamw_"] + calls.names["_fused_adam_"] <= len(
            optimizer.param_groups
        )
        assert calls.names["addcdiv_"] == calls.names["_foreach_addcdiv_"] == 0


@pytest.mark.patches
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "lean"),
    [
        ({}, True),
        (BF16, True),
        ({"add_bias_linear": True}, True),
        ({"glu_linear_offset": 1.0}, False),
        (
            MOE | {"moe_shared_expert_intermediate_size": 16, "activation_func_clamp_value": 0.01},
            False,
        ),
    ],
    ids=["fp32", "bf16", "biases", "offset", "clamped"],
)
def test_swiglu_keeps_less_and_gives_megatrons_gradients(options, lean):
    def gradients_and_bytes_kept():
        model, optimizer = build(groups, **options)
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            training.forward_backward(model, optimizer, BATCH)
        return [p.main_grad for p in model[0].parameters()], sum(kept.values())

    with ProcessGroupCollection.create(Layout()) as groups:
        found, kept = gradients_and_bytes_kept()
        with mock.patch.object(swiglu, "_forward", MLP.forward):
            expected, stock_kept = gradients_and_bytes_kept()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (kept < stock_kept) == lean


@pytest.mark.patches
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
def test_copies_by_bucket_give_the_bits_of_megatrons_own(precision):
    def weights_and_calls():
        model, optimizer = build(groups, ddp=OVERLAP, **MOE | precision)
        train(model, optimizer, groups, range(2))
        training.forward_backward(model, optimizer, BATCH)
        with Calls() as calls:
            training.optimizer_step(model, optimizer)
        with groups.activate():
            sync_params(model)
        return list(model[0].parameters()), calls.names.total()

    with ProcessGroupCollection.create(Layout(2)) as groups:
        found, calls = weights_and_calls()
        with mock.patch.object(main_copies, "_pairs", return_value=None):
            expected, stock_calls = weights_and_calls()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert calls < stock_calls


@pytest.mark.ranks(2)
def test_hooks_on_the_output_layer_or_an_expert_still_run_and_count():
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        plain, hooked, seen = build(groups, **MOE), build(groups, **MOE), []
        (inner,) = unwrap_model(hooked[0])
        inner.output_layer.register_forward_hook(lambda _, __, out: (out[0] * 2, None))
        experts = next(m for m in inner.modules() if isinstance(m, SequentialMLP))
        experts.local_experts[2].linear_fc2.register_forward_hook(lambda *_: seen.append(1))

        def loss_fn(values, _):
            return values.entropy - values.log_probs

        for options in ({}, {"entropy": True, "loss_fn": loss_fn}):
            expected = train_step(*plain, BATCH, temperature=0.5, **options)
            found = train_step(*hooked, BATCH, **options)
            assert (found.loss, found.grad_norm) == pytest.approx(
                (expected.loss, expected.grad_norm), rel=1e-5
            )
        assert seen == [1, 1]


@pytest.mark.ranks(4)
def test_a_rank_whose_experts_get_no_token_reduces_in_step_with_its_peers():
    def batches(step):
        batch = global_batch(step, ((2, 16),) * 4)
        for microbatch in batch[:2]:
            microbatch["routed_experts"] = torch.tensor([0, 1]).expand(2, 16, 2, 2)
        return batch

    with ProcessGroupCollection.create(Layout(4, ep=2), timeout=60) as groups:
        found, expected = (
            train(
                *build(groups, ddp=ddp, **MOE | {"num_moe_experts": 8}), groups, range(3), batches
            )
            for ddp in ({"overlap_grad_reduce": True, "bucket_size": 2048}, None)
        )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.ranks(1)
def test_log_probabilities_heed_neither_the_default_dtype_nor_a_hook_on_the_wrapper():
    with ProcessGroupCollection.create(Layout()) as groups:
        (model, _), seen = build(groups), []
        expected = [compute_log_probs(model, BATCH, temperature=each) for each in (1, 0.7)]
        torch.set_default_dtype(torch.bfloat16)
        found = [compute_log_probs(model, BATCH, temperature=each) for each in (1, 0.7)]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        torch.set_default_dtype(torch.float32)
        model[0].register_forward_hook(lambda _, __, output: seen.append(-output))
        torch.testing.assert_close([compute_log_probs(model, BATCH), seen], [expected[0]] * 2)


@pytest.mark.ranks(1)
def test_no_tensor_is_as_large_as_the_logits():
    with ProcessGroupCollection.create(Layout()) as groups:
        model, optimizer = build(groups, vocab=20_000, tied=True)
        batch = global_batch(0, ((16, 32),))
        with Calls() as calls:
            training.forward_backward(model, optimizer, batch, entropy=True, temperature=0.5)
            compute_log_probs(model, batch, entropy=True)
        assert calls.largest < 16 * 32 * 20_000 / 2


def attend_in_pieces(query, key, value, bounds, _bounds, *_longest, scale, window_size, **options):
    """What torch documents for its kernel, which needs a GPU."""
    assert query.size(-1) == value.size(-1)
    pieces = []
    for start, stop in itertools.pairwise(bounds.tolist()):
        behind = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        back, ahead = (stop if side < 0 else side for side in window_size)
        own = (each[start:stop].transpose(0, 1) for each in (query, key, value))
        mask = (behind <= back) & (-behind <= ahead)
        pieces.append(
            torch.nn.functional.scaled_dot_product_attention(*own, mask, scale=scale, **options)
        )
    return torch.cat(pieces, dim=1).transpose(0, 1)


def packed_call(groups, device, dtype, **options):
    (model,) = unwrap_model(build(groups, kv_channels=8, **options)[0])
    layer = model.decoder.layers[0].self_attention.core_attention
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randn(20, heads, 8, generator=draw).to(device, dtype) for heads in (8, 4, 4)]
    bounds = torch.tensor([0, 3, 12, 20], dtype=torch.int32, device=device)
    packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=9, max_seqlen_kv=9)
    return layer, inputs, bounds, lambda: layer(*inputs, None, packed_seq_params=packed)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("window", [None, (2, 0)])
def test_off_the_cpu_packed_attention_is_one_call_that_reads_nothing_back(window):
    with ProcessGroupCollection.create(Layout()) as groups:
        # A meta tensor has no values, so any read by the host would raise.
        *_, call = packed_call(groups, "meta", torch.bfloat16, window_size=window)
        with Calls() as calls:
            assert call().shape == (20, 64)
        assert calls.names["_varlen_attn"] == 1
        layer, inputs, bounds, call = packed_call(groups, "cpu", torch.float32, window_size=window)
        attention.varlen_attn = attend_in_pieces
        torch.testing.assert_close(
            layer._attend_packed(*inputs, None, (bounds, bounds, 9, 9), True).flatten(1), call()
        )
        inputs[2] = inputs[2][..., :4]  # as in latent attention
        torch.testing.assert_close(
            layer._attend_packed(*inputs, None, (bounds, bounds, 9, 9), True).flatten(1), call()
        )


@pytest.mark.cuda
@pytest.mark.ranks(1)
@pytest.mark.parametrize("window", [None, (2, 0)])
def test_the_packed_kernel_gives_what_the_loop_gives(window):
    with ProcessGroupCollection.create(Layout()) as groups:
        *_, loop = packed_call(groups, "cuda", torch.float32, window_size=window)
        *_, kernel = packed_call(groups, "cuda", torch.bfloat16, window_size=window)
        torch.testing.assert_close(kernel().float(), loop(), atol=3e-2, rtol=0)


def noting_pool(cap):
    locks = []
    return pinned.Pool(cap, lambda *block: not locks.append(block), lambda _: locks.pop(0)), locks


def test_a_pinned_buffer_is_reused_once_its_last_view_is_gone_and_the_cap_holds():
    pool, locks = noting_pool(3 << 20)
    view = pool.take(2 << 20).view(torch.float32)[5:]
    address = view.untyped_storage().data_ptr()
    assert pool.take(2 << 20) is None
    del view
    assert pool.take(2 << 20).data_ptr() == address
    assert locks == [(address, 2 << 20)]
    assert len(pool.take(3 << 20)) == 3 << 20
    assert ([size for _, size in locks], pool.locked) == ([3 << 20], 3 << 20)


def test_the_default_cap_is_shared_by_rays_actors_and_fits_the_container(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert pinned.default_cap({}, 4, tmp_path) == psutil.virtual_memory().total // 8
    (tmp_path / "memory.max").write_text("1600\n")
    under_verl = {"LOCAL_WORLD_SIZE": "1", "RAY_LOCAL_WORLD_SIZE": "8"}
    assert pinned.default_cap(under_verl, 1, tmp_path) == 100


@pytest.mark.ranks(1)
def test_offload_and_background_saves_lock_memory_once(tmp_path):
    pool, locks = noting_pool(1 << 30)
    pinned.pool_for = lambda device: pool
    with ProcessGroupCollection.create(Layout()) as groups:
        expected = train(*build(groups), groups, range(3))
        (model, optimizer), found, counts = build(groups), [], []
        for step in range(3):
            found += train(model, optimizer, groups, [step])
            training.offload_megatron_optimizer(optimizer)
            training.offload_megatron_param_and_grad(model, offload_grad=True)
            training.load_megatron_param_and_grad(model, groups.device, load_grad=True)
            training.load_megatron_optimizer(optimizer)
            checkpoint.save_checkpoint(tmp_path, step, model, optimizer, async_save=True).wait()
            gc.collect()
            counts.append(len(locks))
    assert found == expected
    assert counts[0] == counts[2] >= 3
