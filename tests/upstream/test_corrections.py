"""With Megatron's own spec, DDP, schedule and optimizer, two ranks get one rank's gradients.

Each case also runs without its correction. When that gives them too, drop the correction.
"""

import sys
from unittest import mock

import attrs
import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer import MLATransformerConfig, multi_latent_attention
from megatron.core.transformer.spec_utils import ModuleSpec

from pgkit import Layout, ProcessGroupCollection
from pgkit.kernels.zigzag import context_positions
from pgkit.models.layers.attention import TorchAttention
from pgkit.training import get_model
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron.padding import PADDING_LOGIT
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import turned_off
from tests.models import MOE, VOCAB, full_weights, global_batch, provider, tiny_config

pytestmark = [pytest.mark.newest, pytest.mark.patches]
create = ProcessGroupCollection.create
LENGTH = 8
PADDING = torch.arange(LENGTH) >= torch.tensor([[7], [2]])
NO_SP = {"sequence_parallel": False}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "rope_type": "rope"}
LATENT |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4}
LATENT |= {"v_head_dim": 8, "kv_channels": 8, "num_query_groups": 8}
DELTA = {"linear_conv_kernel_dim": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "normalization": "RMSNorm"}
DELTA |= {"deterministic_mode": True} | (
    {"gdn_kernel_backend": "torch"} if MEGATRON > (0, 19) else {}
)
Z_LOSS = MOE | {"moe_z_loss_coeff": 1.0}


@attrs.frozen
class Case:
    """`fixed_in` is the first minor of Megatron that needs no correction."""

    correction: str
    config: dict = attrs.Factory(dict)
    fixed_in: int = 99
    layout: Layout = attrs.Factory(lambda: Layout(tp=2))
    spec: dict = attrs.Factory(dict)
    forward: dict = attrs.Factory(dict)
    smoothing: float = 0.0
    trained: str = ""


CASES = {
    "smoothing": Case("label_smoothing", smoothing=0.2),
    "gathered": Case("labels_with_gathered_logits", forward={"runtime_gather_output": True}),
    "rotary key": Case("latent_rotary_key", LATENT),
    "rotary key, no SP": Case("latent_rotary_key", LATENT | NO_SP),
    "latent query norm": Case("replicated_norms", LATENT | NO_SP),
    "delta net's norm": Case("replicated_norms", DELTA | NO_SP, fixed_in=21),
    "sinks": Case(
        "split_parameters_in_the_norm", {"softmax_type": "learnable"}, 21, trained="softmax_offset"
    ),
    "undrawn weights": Case("split_parameters_in_the_norm", {"perform_initialization": False}, 18),
    "z-loss": Case("z_loss_over_real_tokens", Z_LOSS, forward={"padding_mask": PADDING}),
    "z-loss, CP": Case(
        "z_loss_over_real_tokens", Z_LOSS, layout=Layout(cp=2), forward={"padding_mask": PADDING}
    ),
    "z-loss per token": Case(
        "z_loss_over_real_tokens",
        Z_LOSS | {"calculate_per_token_loss": True},
        fixed_in=19,
        forward={"padding_mask": PADDING},
    ),
}
if MEGATRON < (0, 17):  # later ones refuse a norm that the config does not ask for
    CASES["spec's query norm"] = Case("replicated_norms", NO_SP, spec={"qk_layernorm": True})


def local_spec(case, config):
    wanted = {"qk_layernorm": config.qk_layernorm, "normalization": config.normalization}
    wanted |= {"multi_latent_attention": config.multi_latent_attention} | case.spec
    spec = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts, **wanted)
    layer = spec.submodules
    parts = layer.self_attention.submodules
    if config.multi_latent_attention or case.layout.cp > 1:  # Megatron's own takes neither
        parts.core_attention = TorchAttention
    if "linear_conv_kernel_dim" in case.config:
        linears = {"in_proj": parts.linear_qkv, "out_proj": parts.linear_proj}
        inside = gated_delta_net.GatedDeltaNetSubmodules(out_norm=layer.input_layernorm, **linears)
        layer.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=inside)
    return spec


def lacking_packages():
    """Megatron's latent attention asks for Transformer Engine, and its delta net for `fla`."""
    net = gated_delta_net.GatedDeltaNet
    homes = {sys.modules[kind.__module__] for kind in net.__mro__ if "delta" in kind.__module__}
    fla = {"HAVE_FLA": True, "l2norm": lambda x: torch.nn.functional.normalize(x, dim=-1)}
    return Bindings((multi_latent_attention, {"HAVE_TE": False}), *((h, fla) for h in homes))


def stock_model(case, groups):
    def provide(pg_collection, **settings):
        kind = MLATransformerConfig if "q_lora_rank" in case.config else None
        with mock.patch("tests.models.TransformerConfig", kind) if kind else Bindings():
            config = tiny_config(groups.layout, num_layers=1, **case.config | settings)
        how = {"position_embedding_type": "rope", "pg_collection": pg_collection}
        return GPTModel(config, local_spec(case, config), VOCAB, LENGTH, **how)

    groups.rng.seed(1)
    (drawn,) = get_model(
        lambda pg_collection, **_: provide(pg_collection, perform_initialization=True),
        wrap_with_ddp=False,
    )
    model = provide(groups)
    for (name, parameter), value in zip(model.named_parameters(), drawn.parameters(), strict=True):
        parameter.requires_grad_(case.trained in name).data.copy_(value)
    return model


def stock_step(case, layout):
    """The gradient norm, and the whole model's gradients, if all their replicas agree."""
    with create(layout, timeout=60) as groups, groups.activate(), lacking_packages():
        model = stock_model(case, groups)
        model.config.finalize_model_grads_func = finalize_model_grads
        ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        settings = OptimizerConfig(lr=0.0, clip_grad=1e9)
        optimizer = get_megatron_optimizer(settings, [ddp], use_gloo_process_groups=False)
        own = context_positions(LENGTH, layout.cp)[groups.cp.rank()]

        def forward(batches, ddp):
            given = next(batches) | case.forward
            given = {k: v[:, own] if torch.is_tensor(v) else v for k, v in given.items()}
            given |= {"position_ids": None, "attention_mask": None}
            if case.smoothing:
                labels = given.pop("labels")
                logits = ddp(**given)
                losses = tensor_parallel.vocab_parallel_cross_entropy(
                    logits, labels, case.smoothing
                )
            else:
                losses = ddp(**given)
            return losses, lambda losses: (losses.sum(), torch.tensor(losses.numel()), {})

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(global_batch(0, [(2, LENGTH)])),
            model=[ddp],
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=2,
        )
        norm = float(optimizer.step()[1])
        for parameter in model.parameters():
            parameter.data.copy_(getattr(parameter, "main_grad", 0))
        try:
            return norm, full_weights([model], groups)
        except AssertionError as error:
            return norm, str(error)


def agree(got, expected):
    if isinstance(got[1], str) or got[0] != pytest.approx(expected[0], rel=1e-5):
        return False
    return all((got[1][k] - g).norm() <= 1e-4 * g.norm() + 1e-7 for k, g in expected[1].items())


@pytest.mark.ranks(2)
def test_two_ranks_get_one_ranks_gradients_and_only_with_each_correction():
    found, wanted = {}, {}
    for name, case in CASES.items():
        # One rank cannot go back through its gathered logits without the correction.
        with turned_off(case.correction):
            alone = attrs.evolve(case, forward={}) if name == "gathered" else case
            expected = stock_step(alone, Layout(ranks=[dist.get_rank()]))
            uncorrected = stock_step(case, case.layout)
        found[name] = agree(stock_step(case, case.layout), expected), agree(uncorrected, expected)
        wanted[name] = True, (0, case.fixed_in) <= MEGATRON
    assert found == wanted, {name: got for name, got in found.items() if got != wanted[name]}
    stock_step(CASES["gathered"], Layout(ranks=[dist.get_rank()]))


@pytest.mark.ranks(2)
def test_smoothing_leaves_out_the_rows_that_pad_a_vocabulary():
    torch.manual_seed(0)
    words, target = torch.randn(3, 1, 7, requires_grad=True), torch.tensor([[0], [6], [3]])
    wanted = torch.full((3, 1, 7), 0.3 / 6).scatter(2, target[..., None], 0.7)
    expected = -(wanted * words.log_softmax(-1)).sum(-1)
    with create(Layout(tp=2)) as groups, groups.activate():
        padded = torch.nn.functional.pad(words, (0, 1), value=PADDING_LOGIT)
        own = tensor_parallel.scatter_to_tensor_model_parallel_region(padded)
        got = tensor_parallel.vocab_parallel_cross_entropy(own, target, label_smoothing=0.3)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), words) for x in (got, expected)))


@pytest.mark.ranks(2)
def test_a_later_stage_takes_its_part_of_the_padding_mask():
    def router_gradient(groups, mask):
        with groups.activate():
            groups.rng.seed(1)
            config = tiny_config(groups.layout, num_layers=1, **Z_LOSS)
            torch.manual_seed(1)
            last = provider(config)(False, True, pg_collection=groups)
            last.set_input_tensor(torch.randn(LENGTH // 2, 2, 32))
            tokens = torch.zeros(2, LENGTH, dtype=torch.long)
            last(tokens, tokens, None, padding_mask=mask).sum().backward()
            return last.decoder.layers[0].mlp.router.weight.grad

    with create(Layout(tp=2)) as groups:
        expected = router_gradient(groups, PADDING.chunk(2, dim=1)[groups.tp.rank()])
        torch.testing.assert_close(router_gradient(groups, PADDING), expected)
        with turned_off("padding_mask_on_every_stage"), pytest.raises(RuntimeError, match="size"):
            router_gradient(groups, PADDING)
