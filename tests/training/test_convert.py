import argparse
import copy
import pickle

import pytest
import torch
from megatron.core import ModelParallelConfig
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from omegaconf import OmegaConf

from pgkit import ConfigError, Layout, LayoutError, MissingGroupError, ProcessGroupCollection
from pgkit.training import (
    compute_log_probs,
    convert_config,
    get_model,
    gpt_layer_spec,
    gpt_model_kwargs,
)
from tests.hf.tiny import BATCH, VOCAB, config_of

LLAMA, MIXTRAL = config_of("llama"), config_of("mixtral")


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_sizes_come_from_the_collection():
    with ProcessGroupCollection.create(Layout(tp=2, pp=2, vpp=2, ep=2, expt_tp=1)) as groups:
        config = convert_config(MIXTRAL, groups=groups)
        assert config.tensor_model_parallel_size == config.expert_model_parallel_size == 2
        assert config.pipeline_model_parallel_size == 2
        assert config.virtual_pipeline_model_parallel_size == 2
        assert config.expert_tensor_parallel_size == 1
        assert config.sequence_parallel
        assert config.attention_dropout == 0.25
        with groups.activate():
            layers = [len(gpt_layer_spec(config, chunk).layer_specs) for chunk in range(2)]
            assert gpt_model_kwargs(MIXTRAL)["vocab_size"] == VOCAB + 1
        assert layers == ([1, 1], [2, 1])[groups.pp.rank()]
        with pytest.raises(LayoutError, match="Set ep to 1"):
            convert_config(LLAMA, groups=groups)


@pytest.mark.ranks(2)
def test_settings_as_users_write_them():
    written = {"param_dtype": "bf16", "sequence_parallel_enabled": "true"}
    forms = [
        written,
        OmegaConf.create(written),
        argparse.Namespace(**written),
        {"params_dtype": torch.bfloat16, "sequence_parallel": True},
        ModelParallelConfig(bf16=True, sequence_parallel=True, tensor_model_parallel_size=2),
    ]
    with ProcessGroupCollection.create(Layout(tp=2)) as groups, groups.activate():
        for form in forms:
            config = convert_config(OmegaConf.create(LLAMA), form)
            assert config.params_dtype == config.pipeline_dtype == torch.bfloat16
            assert config.bf16
            assert config.sequence_parallel
        assert convert_config(LLAMA | {"torch_dtype": "float16"}).fp16
        assert convert_config(LLAMA, {}).params_dtype == torch.float32
        assert not convert_config(LLAMA).sequence_parallel
        assert convert_config(MIXTRAL, {"moe_aux_loss_coeff": 0.5}).moe_aux_loss_coeff == 0.5
        for message, form in {
            "Did you mean 'param_dtype'": {"param_dtyp": "bf16"},
            "num_layers=3 contradicts the model": {"num_layers": 3},
            "tensor_model_parallel_size=4 contradicts Layout": {"tensor_model_parallel_size": 4},
            "cannot train in torch.int8": {"param_dtype": "int8"},
            "megatron_config is a str": "bf16",
        }.items():
            with pytest.raises(ConfigError, match=message):
                convert_config(LLAMA, form)
    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        assert not convert_config(LLAMA, written, groups=groups).sequence_parallel
        config = convert_config(LLAMA, {"num_layers_in_first_pipeline_stage": 1}, groups=groups)
        assert len(gpt_layer_spec(config, groups=groups).layer_specs) == (1, 4)[groups.pp.rank()]


def test_without_a_collection():
    assert gpt_model_kwargs(LLAMA)["vocab_size"] == VOCAB
    with pytest.raises(MissingGroupError):
        convert_config(LLAMA)


@pytest.mark.newest
@pytest.mark.ranks(4)
def test_padding_has_no_probability_where_megatron_gives_it_some():
    described = config_of("qwen3", vocab_size=5)  # the last rank holds nothing but padding
    tokens = BATCH["input_ids"] % 5
    with ProcessGroupCollection.create(Layout(tp=4)) as groups:
        groups.rng.seed(0)
        config = convert_config(described, groups=groups)
        kwargs = gpt_model_kwargs(described, groups=groups)
        kwargs = pickle.loads(pickle.dumps(copy.deepcopy(kwargs)))
        for size, hidden in [(kwargs["vocab_size"], True), (8, False)]:
            with groups.activate():
                model = GPTModel(config, gpt_layer_spec(config), **kwargs | {"vocab_size": size})
                logits = model(tokens, None, None, runtime_gather_output=True)
            assert (logits.softmax(-1)[..., 5:] == 0).all() == hidden
            assert (logits.softmax(-1) * logits).isfinite().all()

        model = get_model(
            lambda **chunk: GPTModel(config, gpt_layer_spec(config), **kwargs, **chunk),
            groups=groups,
        )
        batches = [{"input_ids": tokens, "labels": torch.full_like(tokens, n)} for n in range(6)]
        total = torch.stack(compute_log_probs(model, batches[:5])).exp().sum(0)
        torch.testing.assert_close(total, torch.ones_like(total))
        with pytest.raises(ConfigError, match="labels"):
            compute_log_probs(model, batches[5:])


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_megatron_still_needs_help_with_biases_yarn_and_a_lone_expert():
    described = config_of("qwen3")
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        groups.rng.seed(0)
        config = convert_config(described)
        for absent in (config.absent_biases, ()):
            config.absent_biases = absent
            model = GPTModel(config, gpt_layer_spec(config), **gpt_model_kwargs(described))
            assert model.decoder.layers[0].mlp.linear_fc2.bias.requires_grad == (not absent)
        with pytest.raises(ValueError, match="topk is 1"):
            TransformerConfig.__post_init__(convert_config(MIXTRAL | {"num_experts_per_tok": 1}))
    torch.cuda.current_device = lambda: 0
    with pytest.raises(RuntimeError, match=r"accelerator|CUDA|NVIDIA"):
        YarnRotaryEmbedding(8)
