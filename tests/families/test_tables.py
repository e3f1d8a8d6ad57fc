"""The tables against the installed transformers."""

import functools

import attrs
import pytest

from pgkit import ConfigError
from pgkit.families.family import REQUIRED
from pgkit.families.registry import FAMILIES
from pgkit.families.settings import read_settings
from pgkit.families.weights import Address, address_of, weights_of
from pgkit.families.writing import portable_config
from tests.hf import tiny

pytestmark = pytest.mark.newest
# They change no output, or are read under another name.
ACCOUNTED_FOR = {
    *("use_cache", "pretraining_tp", "pad_token_id", "bos_token_id", "eos_token_id"),
    *("rope_scaling", "rope_parameters", "layer_types", "num_experts", "model_type"),
    *("n_routed_experts", "num_mtp_layers", "qk_head_dim", "_sliding_window_pattern"),
}


def config_class(family):
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return functools.partial(transformers.AutoConfig.for_model, family)


def described(settings):
    return attrs.asdict(settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_of_transformers_is_unknown(family):
    import transformers

    own, known = config_class(family)().to_dict().keys(), FAMILIES[family]
    common = transformers.PretrainedConfig().to_dict().keys()
    assert not own - common - {*known.defaults, *known.only, *REQUIRED, *ACCOUNTED_FOR}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dict_means_what_transformers_makes_of_it(family):
    import transformers

    config_class(family)
    sizes = dict.fromkeys(REQUIRED, 64) | {"model_type": family, "hidden_size": 128}
    windows = {"use_sliding_window": True, "output_router_logits": True}
    if family == "gpt_oss":
        windows["router_aux_loss_coef"] = 0.001  # the default of transformers 5; that of 4 is 0.9
    for written in (sizes, sizes | windows, tiny.config_of(family)):
        expected = described(read_settings(written))
        config = transformers.AutoConfig.for_model(**written)
        assert described(read_settings(config)) == expected
        assert described(read_settings(config.to_dict())) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_names_and_shapes_are_those_on_disk(family, tmp_path):
    tiny.reference(family).save_pretrained(tmp_path)
    weights = weights_of(read_settings(tmp_path).architecture)
    on_disk = {name: tuple(tensor.shape) for name, tensor in tiny.stored(tmp_path).items()}
    assert {weight.name: weight.shape for weight in weights} == on_disk


def test_both_kinds_of_key_have_one_address():
    norm = Address("mlp.linear_fc1.layer_norm_weight", 3)
    assert address_of("decoder.layers.mlp.linear_fc1.layer_norm_weight", (3,)) == norm
    assert address_of("decoder.layers.3.mlp.linear_fc1.layer_norm_weight", ()) == norm


@pytest.mark.parametrize("rope_type", ["default", "linear"])
def test_a_config_of_transformers_5_is_written_for_both(rope_type):
    import transformers

    newer = tiny.config_of("qwen3_moe", num_local_experts=6, num_experts_per_tok=2)
    del newer["rope_theta"], newer["num_experts"]
    newer["rope_parameters"] = {"rope_type": rope_type, "rope_theta": 77.0, "factor": 2.0}
    expected, written = described(read_settings(newer)), portable_config(newer, "float32")
    assert described(read_settings(transformers.AutoConfig.for_model(**written))) == expected
    del written["rope_parameters"], written["num_local_experts"]
    assert described(read_settings(written)) == expected


def rope(**settings):
    return {"rope_scaling": settings}


@pytest.mark.parametrize(
    ("family", "overrides", "named"),
    [
        ("llama", rope(type="dynamic", factor=2), "rope_scaling.rope_type='dynamic'"),
        ("mistral", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ("mistral", {"rope_parameters": {"full_attention": {}}}, "rope_parameters="),
        ("llama", rope(**tiny.LLAMA3), "original_max_position_embeddings=16384"),
        ("llama", rope(**tiny.LLAMA3 | {"low_freq_factor": 2}), "low_freq_factor=2"),
        ("llama", rope(**tiny.LLAMA3 | {"high_freq_factor": 8}), "high_freq_factor=8"),
        ("llama", rope(rope_type="linear"), "factor=None"),
        ("qwen2", rope(type="yarn", factor=1, attention_factor=2), "attention_factor=2"),
        ("qwen2", {"rope_parameters": {"rope_theta": 1e6}}, "rope_theta=1000000.0 is hidden"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config="),
        ("llama", rope(**tiny.YARN, type="linear"), "type='linear' and rope_type='yarn' differ"),
        ("llama", {"configuration_files": ["config.4.0.json"]}, "configuration_files="),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps='small'"),
        ("mistral", {"layer_types": ["full_attention"] * 5}, "layer_types="),
        ("qwen2", {"layer_types": ["linear_attention"] * 5}, "layer_types="),
        ("qwen3", {"layer_types": ["sliding_attention"] * 5}, "layer_types="),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ("qwen3_moe", {"attention_bias": True}, "attention_bias=True"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop=0.1"),
        ("glm4_moe_lite", {"rope_interleave": False}, "rope_interleave=False"),
        ("glm4_moe_lite", {"attention_bias": True}, "attention_bias=True"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("glm4_moe_lite", {"head_dim": 10}, "head_dim=10 and qk_rope_head_dim=4 differ"),
        ("glm4_moe_lite", {"first_k_dense_replace": 2}, "first_k_dense_replace=2"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse"] * 4}, "mlp_layer_types=.* Give 5 of"),
        ("glm4_moe_lite", {"mlp_layer_types": ["moe"] * 5}, "mlp_layer_types="),
        ("glm4_moe_lite", {"n_shared_experts": 0}, "n_shared_experts=0"),
        ("qwen3_5_moe_text", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers="),
        ("qwen3_5_moe_text", {"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 0}, "intermediate_size=0"),
        ("qwen3_5_moe_text", {"mtp_use_dedicated_embeddings": True}, "embeddings=True"),
    ],
)
def test_a_field_without_an_equivalent_is_refused_by_name(family, overrides, named):
    with pytest.raises(ConfigError, match=named):
        read_settings(tiny.config_of(family, **overrides))


def test_a_null_truncate_is_off_as_in_transformers():
    described = tiny.config_of("qwen2", **rope(**tiny.YARN, truncate=None))
    assert read_settings(described).yarn["yarn_correction_range_round_to_int"] is False


@pytest.mark.parametrize(
    "overrides",
    [
        rope(**tiny.YARN, rope_theta=77.0),
        rope(**tiny.YARN | {"factor": None}),
        rope(**tiny.YARN) | {"original_max_position_embeddings": 512},
        rope(**tiny.LLAMA3) | {"max_position_embeddings": 8192},
    ],
)
def test_what_only_transformers_5_works_out_is_written_for_both(overrides):
    import torch
    import transformers
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    given = tiny.config_of("llama", **overrides)
    settings, written = read_settings(given), portable_config(given, "float32")
    assert described(read_settings(written)) == described(settings)
    scaling = tiny.LLAMA3 | {"original_max_position_embeddings": 8192}
    if settings.yarn:
        scaling = tiny.YARN | {
            "factor": settings.yarn["yarn_rotary_scaling_factor"],
            "original_max_position_embeddings": settings.yarn[
                "yarn_original_max_position_embeddings"
            ],
        }
    explicit = tiny.config_of("llama", rope_theta=settings.gpt["rotary_base"], **rope(**scaling))
    found, expected = (
        ROPE_INIT_FUNCTIONS[scaling["rope_type"]](transformers.AutoConfig.for_model(**form), "cpu")
        for form in (written, explicit)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
