"""A hint corrects a misspelling, and never leads to another thing."""

import pytest

from pgkit import ConfigError
from pgkit.errors import did_you_mean
from pgkit.families.fields import family_fields
from pgkit.families.registry import FAMILIES
from pgkit.layout.roles import ALL_ROLES

SETTINGS = ["lr", "min_lr", "weight_decay", "adam_beta1", "adam_eps", "bf16", "clip_grad"]
SETTINGS += ["overlap_grad_reduce", "tensor_model_parallel_size", "use_distributed_optimizer"]
SETTINGS += ["param_dtype", "params_dtype"]
KEYS = ["layers.16.linear_fc1.weight", "layers.16.q_layernorm.weight"]


def refusal(model_type):
    with pytest.raises(ConfigError, match="is not supported") as caught:
        family_fields({"model_type": model_type})
    return str(caught.value)


@pytest.mark.newest
def test_no_other_model_type_gets_a_hint():
    from transformers import CONFIG_MAPPING

    others = {*CONFIG_MAPPING.keys(), "smollm3", "qwen", "qwen4", "llama2", "llada"} - {*FAMILIES}
    assert len(others) > 300
    assert not [name for name in others if "Did you mean" in refusal(name)]


@pytest.mark.parametrize(
    ("meant", "misspellings"),
    {
        "llama": ["Llama", "lama", "llamma", "lamma", "llmaa"],
        "mistral": ["mistrl", "mistrall", "mistarl"],
        "mixtral": ["mixtal", "mixtrel"],
        "qwen2": ["qwen-2", "qwne2", "quen2", "qwn2"],
        "qwen3_moe": ["Qwen3-MoE", "qwen3_meo"],
    }.items(),
)
def test_a_misspelled_model_type_gets_its_hint(meant, misspellings):
    for written in misspellings:
        assert f"Did you mean {meant!r}?" in refusal(written)


def test_a_misspelling_of_two_families_gets_no_hint():
    assert "Did you mean" not in refusal("miztral")


@pytest.mark.parametrize(
    ("choices", "others"),
    [
        (ALL_ROLES, ["etp", "edp", "sp", "vpp", "fsdp", "tp_pp", "dp_tp", "inter_dp_cp", ""]),
        (SETTINGS, ["max_lr", "adam_beta3", "fp16", "lr_decay", "overlap_param_gather"]),
        (SETTINGS, ["expert_tensor_parallel_size", "clip_ratio", "start_weight_decay"]),
        (["float32", "bfloat16", "float16"], ["float64", "float8", "int16", "tfloat32"]),
        (["gloo", "xccl"], ["nccl", "ucc"]),
        (KEYS, ["layers.17.linear_fc1.weight", "layers.16.linear_fc2.weight"]),
        (KEYS, ["layers.16.linear_fc1.bias", "layers.16.k_layernorm.weight"]),
    ],
)
def test_the_name_of_another_thing_gets_no_hint(choices, others):
    assert not [name for name in others if did_you_mean(name, choices)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("weight_decy", "weight_decay"),
        ("weightdecay", "weight_decay"),
        ("adam_esp", "adam_eps"),
        ("clip_grads", "clip_grad"),
        ("use_distrbuted_optimiser", "use_distributed_optimizer"),
        ("overlap_grad_reduction", "overlap_grad_reduce"),
        ("tensor_parallel_size", "tensor_model_parallel_size"),
        ("tensor_modle_parallel_size", "tensor_model_parallel_size"),
        ("expert_tp", "expt_tp"),
        ("param_dtyp", "param_dtype"),
        ("dpcp", "dp_cp"),
        ("tpp", "tp"),
    ],
)
def test_a_misspelling_gets_its_hint(written, meant):
    assert did_you_mean(written, [*SETTINGS, *ALL_ROLES]) == f" Did you mean {meant!r}?"
