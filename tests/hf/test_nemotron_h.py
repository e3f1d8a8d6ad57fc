"""Nemotron's hybrids train as they do in transformers, resume elsewhere and export whole."""

import json
import math

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.families.settings import read_settings
from pgkit.testing import run_ranks
from tests.hf import oracle, tiny
from tests.hf.test_newer_families import check, load

DENSE = {"hybrid_override_pattern": "M-M*-"}
# The config.json of NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, with smaller sizes and a shorter pattern.
NANO = json.loads("""{
    "architectures": ["NemotronHForCausalLM"], "attention_bias": false, "attention_dropout": 0.0,
    "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}, "bos_token_id": 1,
    "chunk_size": 128, "conv_kernel": 4, "eos_token_id": 2, "expand": 2, "head_dim": 8,
    "hidden_dropout": 0.0, "hidden_size": 24, "hybrid_override_pattern": "MEM*E",
    "initializer_range": 0.02, "intermediate_size": 16, "layer_norm_epsilon": 1e-05,
    "mamba_head_dim": 4, "mamba_hidden_act": "silu", "mamba_num_heads": 16,
    "mamba_proj_bias": false, "mamba_ssm_cache_dtype": "float32",
    "max_position_embeddings": 262144, "mlp_bias": false, "mlp_hidden_act": "relu2",
    "model_type": "nemotron_h", "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 32, "n_group": 1, "n_groups": 8, "n_routed_experts": 8,
    "n_shared_experts": 1, "norm_eps": 1e-05, "norm_topk_prob": true, "num_attention_heads": 4,
    "num_experts_per_tok": 6, "num_hidden_layers": 5, "num_key_value_heads": 2,
    "num_logits_to_keep": 1, "pad_token_id": 0, "partial_rotary_factor": 1.0,
    "rescale_prenorm_residual": true, "residual_in_fp32": false, "rope_theta": 10000,
    "routed_scaling_factor": 2.5, "sliding_window": null, "ssm_state_size": 8,
    "tie_word_embeddings": false, "time_step_floor": 0.0001, "time_step_max": 0.1,
    "time_step_min": 0.001, "topk_group": 1, "torch_dtype": "bfloat16", "use_bias": false,
    "use_cache": true, "use_conv_bias": true, "use_mamba_kernels": true, "vocab_size": 67
}""")
pytestmark = pytest.mark.newest


@pytest.mark.parametrize(
    ("layout", "overrides"),
    [
        (Layout(tp=2, pp=2), {}),
        (Layout(cp=2, ep=2), {}),
        pytest.param(Layout(tp=2, pp=2), DENSE, marks=pytest.mark.slow),
        pytest.param(Layout(cp=2), DENSE, marks=pytest.mark.slow),
    ],
)
def test_it_trains_resumes_moves_and_exports(layout, overrides):
    check("nemotron_h", layout, move=True, **overrides)


def train_as_published(folder):
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        for name, value in (("lora", {"r": 2}), ("head", "value")):
            with pytest.raises(ConfigError, match=f"{name}=.* not supported in a hybrid"):
                load(folder / "source", groups=groups, **{name: value})
        with pytest.raises(ConfigError, match="mtp_num_layers=1 is not supported in a hybrid"):
            load(folder / "source", groups=groups, megatron_config={"mtp_num_layers": 1})
        model = load(folder / "source", groups=groups)
        hf.save_pretrained(model, folder / "target", progress=False)
        optimizer = training.get_optimizer(model, oracle.ADAMW)
        return training.train_step(model, optimizer, oracle.batch(0)).loss


def test_a_published_config_loads_as_it_is(tmp_path):
    import transformers

    if "nemotron_h" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no nemotron_h")
    torch.manual_seed(0)
    config = transformers.NemotronHConfig.from_dict(NANO | {"initializer_range": 0.1})
    transformers.NemotronHForCausalLM(config).bfloat16().save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "config.json").write_text(json.dumps(NANO))
    losses = run_ranks(train_as_published, 2, tmp_path)
    source, target = (tiny.reload(tmp_path / name) for name in ("source", "target"))
    tiny.assert_same_bits(target.state_dict(), source.state_dict())
    assert losses == pytest.approx([oracle.language_loss(source, 0).item()] * 2, abs=0.02)


@pytest.mark.parametrize(
    "fields",
    [
        {"hybrid_override_pattern": "M|E"},
        {"layers_block_type": ["mamba", "conv"]},
        {"time_step_limit": [0.0, 0.1]},
        {"moe_latent_size": 8},
        {"conv_kernel": 3},
        {"n_groups": 3},
    ],
)
def test_what_megatron_cannot_follow_is_refused_by_name(fields):
    read_settings(NANO | {"time_step_limit": [0.0, math.inf]})
    with pytest.raises(ConfigError, match=f"{next(iter(fields))}="):
        read_settings(NANO | fields)
