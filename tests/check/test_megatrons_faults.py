"""The silent faults that Megatron is known to have, and programs near them that have none."""

import pytest
import torch

from pgkit.upstream.megatron.versions import MEGATRON
from tests.check.stock import PADDING, Program
from tests.check.warm import check_main

pytestmark = pytest.mark.slow
SP = {"sequence_parallel": True}
PER_TOKEN = {"calculate_per_token_loss": True}
MOE = {"num_moe_experts": 4, "moe_token_dispatcher_type": "alltoall", "add_bias_linear": False}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "rope_type": "rope"}
LATENT |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4}
LATENT |= {"v_head_dim": 8, "kv_channels": 8}
LAYER = "decoder.layers.0."

# The program, the first minor of Megatron without the fault, the verdict's start, and the cure.
FAULTS = {
    "label smoothing": (
        Program(tp=2, smoothing=0.2),
        99,
        "the gradient of the output of GPTModel",
        "label_smoothing",
    ),
    "gathered logits": (
        Program(tp=2, forward={"runtime_gather_output": True}),
        99,
        "the output of GPTModel",
        "labels_with_gathered_logits",
    ),
    "rotary key": (
        Program(tp=2, config=LATENT, engine=True),
        99,
        f"the gradient of the output of {LAYER}self_attention.linear_kv_down_proj",
        "latent_rotary_key",
    ),
    "sinks": (
        Program(tp=2, config={"softmax_type": "learnable"}),
        21,
        f"the gradient norm counts 50% of {LAYER}self_attention.core_attention.softmax_offset",
        "split_parameters_in_the_norm",
    ),
    "norm inside a TP region": (
        Program(tp=2, spec={"qk_layernorm": True}),
        17,
        f"the gradient of {LAYER}self_attention.k_layernorm",
        "replicated_norms",
    ),
    "z-loss": (
        Program(
            tp=2, config=MOE | SP | {"moe_z_loss_coeff": 0.01}, forward={"padding_mask": PADDING}
        ),
        99,
        f"the gradient of {LAYER}mlp.router",
        "z_loss_over_real_tokens",
    ),
    "auxiliary loss per token": (
        Program(tp=2, config=MOE | SP | PER_TOKEN | {"moe_aux_loss_coeff": 0.01}),
        17,
        f"the gradient of {LAYER}mlp.router",
        None,
    ),
    "masked loss": (
        Program(cp=2, masked=True, engine=True),
        99,
        "the gradient of the output of GPTModel is 0.",
        None,
    ),
}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
OVERLAP = {"use_distributed_optimizer": True, "overlap_grad_reduce": True}
SOUND = {
    "masked loss per token": (Program(cp=2, masked=True, engine=True, config=PER_TOKEN), 2),
    "bf16, interleaved": (Program(pp=2, vpp=2, config=BF16), 2),
    "experts": (
        Program(tp=2, ep=2, config=MOE | SP, ddp=OVERLAP | {"overlap_param_gather": True}),
        4,
    ),
}


@pytest.mark.newest
@pytest.mark.oldest
@pytest.mark.parametrize("fault", FAULTS)
def test_it_names_the_fault_and_the_correction_that_cures_it(fault):
    program, fixed_in, start, cure = FAULTS[fault]
    if (0, fixed_in) <= MEGATRON:
        pytest.skip("this Megatron does not have it")
    verdict = check_main(program, 2, steps=1)
    assert str(verdict).startswith(f"differs: {start}"), verdict
    assert verdict.corrections == ((cure,) if cure else ()), verdict
    assert ("would cure this" in str(verdict)) == bool(cure)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_is_equal(name):
    verdict = check_main(*SOUND[name])
    assert verdict.outcome == "equal", verdict
    assert verdict.compared["steps"] == 2
    assert min(verdict.compared.values()) > 0
    assert len(verdict.compared) == 6
