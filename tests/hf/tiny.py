"""Tiny random models in transformers, which is the oracle. Ranks never import it."""

import functools
import json

import torch
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from safetensors.torch import load_file

from pgkit.training import compute_log_probs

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
TOKENS = torch.randint(VOCAB, (2, 25), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS[:, :-1], "labels": TOKENS[:, 1:]}


def config_of(family, **overrides):
    """As a plain dict."""
    return json.loads(json.dumps({"model_type": family} | BASE | FAMILIES[family] | overrides))


def reference(family, **overrides):
    """Every weight is random, norms and biases too, so that none can stand in for another."""
    import transformers

    config = transformers.AutoConfig.for_model(**config_of(family, **overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.2, generator=generator)
    return model.eval()


def reload(folder, **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", **options
    )
    assert not any(report.values()), report
    return model


def expected_logits(model, batch=BATCH):
    with torch.no_grad():
        return model(batch["input_ids"]).logits


def logits_of(model, groups, batch=BATCH):
    """With the vocabulary's padding."""

    def whole(logits, _labels):
        return gather_from_tensor_model_parallel_region(logits.float(), groups.tp)

    return compute_log_probs(model, [batch], output_fn=whole)[0].cpu()


def stored(folder):
    return functools.reduce(dict.__or__, map(load_file, folder.glob("*.safetensors")))


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert found[name].cpu().view(torch.uint8).equal(tensor.view(torch.uint8)), name
