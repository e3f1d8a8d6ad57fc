"""A Megatron GPT on Transformer Engine on a CPU, with all fusions, against its local layers."""

import dataclasses
import re

import pytest
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from torch.testing import assert_close

import pgkit
from pgkit import Layout
from tests.models import MOE, VOCAB, global_batch, tiny_config

pytestmark = [pytest.mark.newest, pytest.mark.slow, pytest.mark.warm("engine")]
FUSIONS = {
    "gradient_accumulation_fusion": True,
    "apply_rope_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
}
EXPERT_FUSIONS = {"moe_grouped_gemm": True, "moe_permute_fusion": True, "moe_router_fusion": True}
AUXILIARY = {"moe_aux_loss_coeff": 0.1, "moe_router_dtype": "fp32"}
CASES = (
    (Layout(tp=2), {"add_bias_linear": True, "qk_layernorm": True}),
    (Layout(tp=2), {"sequence_parallel": False, "normalization": "RMSNorm"}),
    (Layout(ep=2), MOE | AUXILIARY | {"add_bias_linear": True}),
    (Layout(tp=2), MOE | AUXILIARY | {"moe_token_dispatcher_type": "allgather"}),
)


def local_name(name):
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
    return re.sub(r"(linear_fc.)\.(weight|bias)(\d+)", r"local_experts.\3.\1.\2", name)


def wrapped(config, spec):
    model = GPTModel(config, spec, VOCAB, 16, position_embedding_type="rope").cuda()
    settings = distributed.DistributedDataParallelConfig()
    return distributed.DistributedDataParallel(config, settings, model)


def stepped(model):
    """The losses, the gradient norm and each gradient, after two microbatches."""
    adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1e-3), [model])
    losses = []
    for batch in global_batch(parallel_state.get_data_parallel_rank())[:2]:
        loss = model(batch["input_ids"].cuda(), None, None, labels=batch["labels"].cuda())
        loss.mean().backward()
        losses.append(loss.detach())
    distributed.finalize_model_grads([model])
    grads = {local_name(name): p.main_grad.clone() for name, p in model.named_parameters()}
    return losses, float(adam.step()[1]), grads


@pytest.mark.ranks(2)
def test_losses_and_gradients_equal_those_of_the_local_layers():
    with pgkit.replace_mpu():
        for layout, settings in CASES:
            parallel_state.initialize_model_parallel(
                layout.tp, expert_model_parallel_size=layout.ep
            )
            tensor_parallel.model_parallel_cuda_manual_seed(0)
            config = tiny_config(layout, num_layers=1, **settings)
            experts = config.num_moe_experts
            shape = {"num_experts": experts, "qk_layernorm": config.qk_layernorm}
            local = wrapped(config, gpt_layer_specs.get_gpt_layer_local_spec(**shape))
            fused = wrapped(
                dataclasses.replace(config, **FUSIONS, **EXPERT_FUSIONS if experts else {}),
                gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
                    **shape, moe_grouped_gemm=bool(experts)
                ),
            )
            assert any(hasattr(module, "num_gemms") for module in fused.modules()) == bool(experts)
            weights = dict(local.named_parameters())
            for name, weight in fused.named_parameters():
                weight.data.copy_(weights[local_name(name)].data.add_(0.01))
            assert_close(stepped(fused), stepped(local), atol=1e-5, rtol=1e-4)
            parallel_state.destroy_model_parallel()
