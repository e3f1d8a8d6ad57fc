"""A load gives all that the files mean to transformers, or refuses by name."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.families.peft_config import read_peft_config
from pgkit.families.settings import read_settings
from tests.hf import tiny
from tests.hf.test_files import variant

load = functools.partial(hf.from_pretrained, progress=False, wrap_with_ddp=False)
UP, INDEX = "model.layers.0.mlp.up_proj.weight", "model.safetensors.index.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny.reference("qwen2", num_hidden_layers=1).save_pretrained(folder)
    return folder


def weights_in(folder, **options):
    return dict(hf.iter_weights(load(folder, **options)))


@pytest.mark.ranks(1)
def test_nothing_in_the_folder_is_passed_over(source, tmp_path):
    weights = tiny.stored(source)
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        tuned = load(source, lora={"init_lora_weights": False})
        hf.save_pretrained(tuned, tmp_path / "adapter", progress=False)
        both = shutil.copytree(
            tmp_path / "adapter", variant(source, tmp_path / "both"), dirs_exist_ok=True
        )
        for lora in (None, {}, tmp_path / "adapter"):
            with pytest.raises(ConfigError, match="holds an adapter beside the model"):
                load(both, lora=lora)
        tiny.assert_same_bits(weights_in(both, lora=both), dict(hf.iter_weights(tuned)))
        tiny.assert_same_bits(weights_in(both, lora=False), weights)

        twice = variant(source, tmp_path / "twice")
        (twice / INDEX).write_text(json.dumps({"weight_map": {UP: "new.safetensors"}}))
        tiny.assert_same_bits(weights_in(twice), weights)  # the index's files are gone
        save_file({name: -each for name, each in weights.items()}, twice / "new.safetensors")
        with pytest.raises(hf.PretrainedError, match="two sets of weights"):
            load(twice)

        nested = {k.replace("model.", "model.language_model."): v for k, v in weights.items()}
        for number, name in enumerate(("model.language_model.gate.weight", "v_head.weight")):
            folder = variant(source, tmp_path / str(number), nested | {name: torch.ones(2)})
            with pytest.raises(hf.PretrainedError, match="unexpected tensors"):
                load(folder)


@pytest.mark.ranks(1)
def test_a_critic_takes_a_trained_head_whatever_class_the_config_names(source, tmp_path):
    weights, head = tiny.stored(source), {"score.weight": torch.randn(1, 32)}
    biased = head | {"score.bias": torch.ones(1)}
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        for name, stored in {"RewardModel": head, "Qwen2ForCausalLM": biased}.items():
            folder = variant(source, tmp_path / name, weights | stored, architectures=[name])
            found = weights_in(folder, head="value")
            expected = {"score.bias": torch.zeros(1)} | stored
            tiny.assert_same_bits({name: found[name] for name in expected}, expected)
        by_sequence = {"architectures": ["Qwen2ForSequenceClassification"], "num_labels": 1}
        apart = variant(source, tmp_path / "apart")
        save_file({"v_head.summary.weight": torch.ones(1, 32)}, apart / "value_head.safetensors")
        for message, folder in {
            r"score\.weight is \[3, 32\]": variant(
                source, tmp_path / "three", weights | {"score.weight": torch.ones(3, 32)}
            ),
            r"unexpected tensors: score\.bias": variant(
                source, tmp_path / "bias", weights | biased, **by_sequence
            ),
            "value_head.safetensors holds a trained head": apart,
        }.items():
            with pytest.raises(hf.PretrainedError, match=message):
                load(folder, head="value")


@pytest.mark.ranks(1)
def test_bytes_are_exponents_and_other_integers_are_no_scales(source, tmp_path):
    weights = tiny.stored(source)
    values, powers = weights[UP].to(torch.float8_e4m3fn), torch.arange(-3, 3).view(3, 2)
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}

    def scaled_by(dtype):
        stored = weights | {UP: values, f"{UP}_scale_inv": (powers + 127).to(dtype)}
        return weights_in(variant(source, tmp_path / str(dtype), stored, **fp8))[UP].cpu()

    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        factors = torch.kron(2.0**powers, torch.ones(16, 16))
        assert scaled_by(torch.uint8).equal(values.float() * factors)
        with pytest.raises(hf.PretrainedError, match="_scale_inv is stored as I32"):
            scaled_by(torch.int32)


@pytest.mark.ranks(1)
def test_a_config_in_place_of_the_models_needs_its_base_and_sane_sizes(source):
    described = tiny.config_of("qwen2", num_hidden_layers=1)
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        with pytest.raises(ConfigError, match="mtp_num_layers=1000000000"):
            training.convert_config(described, {"mtp_num_layers": 10**9})
        del described["rope_theta"]
        with pytest.raises(ConfigError, match=r"lacks rope_theta, which is 300\.0"):
            load(source, hf_config=described)


@pytest.mark.newest
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("scaling", [{"rope_type": "linear", "factor": 2.0}, None])
def test_an_override_of_the_scaling_keeps_the_base_or_is_refused(family, scaling):
    import transformers

    config = transformers.AutoConfig.for_model(**tiny.config_of(family))
    config.rope_scaling = scaling
    if transformers.__version__.startswith("4."):
        assert read_settings(config).gpt["rotary_base"] == 300
    else:
        with pytest.raises(ConfigError, match="rope_theta"):
            read_settings(config)


@pytest.mark.parametrize("name", ["r", "lora_alpha", "init_lora_weights"])
def test_a_null_that_is_no_default_to_peft_is_refused(name):
    with pytest.raises(ConfigError, match=rf"lora\.{name}=None"):
        read_peft_config({name: None})
