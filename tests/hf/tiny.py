"""Tiny random models in transformers, which is the oracle. Ranks never import it."""

import functools
import json

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from safetensors.torch import load_file

from pgkit import Layout, training

VOCAB = 67  # a prime, so every TP pads it
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 5,  # so every PP is uneven
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,
    "rope_theta": 300.0,
    "attention_dropout": 0.25,
}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
FAMILIES = {
    "llama": {
        "head_dim": 8,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_theta": 5e4,
        "max_position_embeddings": 16384,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192},
    },
    "mistral": {"head_dim": 6, "sliding_window": 4, "hidden_act": "gelu", "num_key_value_heads": 4},
    "qwen2": WINDOW | {"max_window_layers": 2, "rope_scaling": YARN},
    "qwen3": {
        "head_dim": 8,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 7, "num_key_value_heads": 1},
    "qwen3_moe": WINDOW | EXPERTS | {"head_dim": 8, "mlp_only_layers": [0, 3]},
}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 20}
SIGMOID = {"n_routed_experts": 8, "moe_intermediate_size": 12, "first_k_dense_replace": 1}
SIGMOID |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "routed_scaling_factor": 1.7}
DELTA = {"head_dim": 8, "partial_rotary_factor": 0.5, "linear_conv_kernel_dim": 3}
DELTA |= {"linear_num_key_heads": 4, "linear_key_head_dim": 6, "full_attention_interval": 2}
DELTA |= {"linear_num_value_heads": 8, "linear_value_head_dim": 4}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]}
NEWER = {
    "qwen2_moe": WINDOW | SHARED | {"max_window_layers": 3, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 12},
    "deepseek_v3": SIGMOID
    | {"num_key_value_heads": 8, "q_lora_rank": 12, "kv_lora_rank": 16, "v_head_dim": 6}
    | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "n_shared_experts": 2}
    | {"rope_scaling": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7}},
    "glm4_moe": SIGMOID
    | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True, "num_experts_per_tok": 3},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}
    | {"head_dim": 8, "sliding_window": 5, "rope_scaling": YARN | {"truncate": False}},
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 5, "rope_local_base_freq": 20.0}
    | {"sliding_window": 5, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "phi3": {"num_attention_heads": 4, "partial_rotary_factor": 0.75, "sliding_window": 9}
    | {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 11},
    "smollm3": WINDOW | {"no_rope_layer_interval": 2},
    "qwen3_next": DELTA | SHARED,
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA | SHARED,
    "glm4_moe_lite": SIGMOID
    | {"num_key_value_heads": 8, "q_lora_rank": 12, "kv_lora_rank": 16, "v_head_dim": 10}
    | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "n_group": 1, "topk_group": 1},
}
ALL = FAMILIES | {
    family: fields | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    for family, fields in NEWER.items()
}
# Apart from the others, since it takes no LoRA, heads or virtual stages on every Megatron.
NEMOTRON = {"hybrid_override_pattern": "ME*-M", "head_dim": 8, "layer_norm_epsilon": 1e-2}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5}
NEMOTRON |= SIGMOID | {"num_experts_per_tok": 3, "moe_shared_expert_intermediate_size": 20}
# Without mamba-ssm, transformers 5.9 takes time_step_min for a limit, and errs after one chunk.
HYBRIDS = {"nemotron_h": NEMOTRON | {"chunk_size": 32, "time_step_min": 1e-9}}
WITH_EXPERTS = {family for family, fields in ALL.items() if "experts" in " ".join(fields)}
TOKENS = torch.randint(VOCAB, (2, 25), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS[:, :-1], "labels": TOKENS[:, 1:]}


def every_axis(family, **options):
    """A layout of eight ranks with TP, PP, VPP and CP, and with EP and expert TP for experts."""
    if family in WITH_EXPERTS:
        # Expert TP is refused for gpt-oss, whose experts have biases.
        options |= {"ep": 2, "expt_tp": 1 if family == "gpt_oss" else 2}
    return Layout(8, tp=2, pp=2, vpp=2, cp=2, **options)


def config_of(family, **overrides):
    """As a plain dict."""
    return json.loads(
        json.dumps({"model_type": family} | BASE | (ALL | HYBRIDS)[family] | overrides)
    )


def reference(family, kind="CausalLM", **overrides):
    """Every weight is random, norms and biases too, so that none can stand in for another."""
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    if family == "qwen2_moe" and transformers.__version__.startswith("4."):
        overrides["use_sliding_window"] = False  # its attention backends disagree on the layers
    config = transformers.AutoConfig.for_model(**config_of(family, **overrides))
    builder = getattr(transformers, f"AutoModelFor{kind}")
    return randomised(builder.from_config(config, attn_implementation="eager"))


def randomised(model):
    generator = torch.Generator().manual_seed(1)
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("bias")]
    with torch.no_grad():
        for name, parameter in (*model.named_parameters(), *biases):
            scales = "norm" in name and bool(parameter.any())  # a zero-centred norm adds its own 1
            # transformers 4 lets an expert outside the chosen groups win over a score below 0.
            raised = "e_score_correction" in name
            parameter.normal_(float(scales or raised), 0.2, generator=generator)
    return with_eager_experts(model).eval()


def with_eager_experts(model):
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # the other takes only aligned widths
    return model


def built(family, groups):
    """In Megatron, with the weights of its seed."""
    written = config_of(family, attention_dropout=0.0)
    config = training.convert_config(written, {"param_dtype": "fp32"}, groups=groups)

    def provide(**chunk):
        spec = training.gpt_layer_spec(config, chunk["vp_stage"])
        return GPTModel(config, spec, **training.gpt_model_kwargs(written), **chunk)

    groups.rng.seed(1)
    return training.get_model(provide, groups=groups)


def multimodal_gemma(text_config):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text_config.to_dict(),
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=VOCAB - 1,
    )
    torch.manual_seed(0)
    return transformers.Gemma3ForConditionalGeneration(config)


def reload(folder, **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", **options
    )
    assert not any(report.values()), report
    return with_eager_experts(model)


def expected_logits(model, batch=BATCH):
    with torch.no_grad():
        return model(batch["input_ids"]).logits


def logits_of(model, groups, batch=BATCH):
    """With the vocabulary's padding."""

    def whole(logits, _labels):
        return gather_from_tensor_model_parallel_region(logits.float(), groups.tp)

    return training.compute_log_probs(model, [batch], output_fn=whole)[0].cpu()


def stored(folder):
    tensors = functools.reduce(dict.__or__, map(load_file, folder.glob("*.safetensors")))
    # transformers 5.9 saves Nemotron's embedding under another name than its makers do.
    return {k.replace("backbone.embedding.", "backbone.embeddings."): v for k, v in tensors.items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert found[name].cpu().view(torch.uint8).equal(tensor.cpu().view(torch.uint8)), name
