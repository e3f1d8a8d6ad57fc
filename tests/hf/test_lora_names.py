"""LoRA's names and patterns on a multimodal model, against PEFT."""

import functools

import pytest
import torch
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.testing import run_ranks
from tests.hf import oracle, tiny

load = functools.partial(hf.from_pretrained, progress=False, wrap_with_ddp=False)
USUAL = {"r": 3, "lora_alpha": 5, "init_lora_weights": False}
LAYERS = "model.language_model.layers"
NESTED = [
    {
        "target_modules": [
            "down_proj",
            f"{LAYERS}.1.self_attn.q_proj",
            "model.layers.0.mlp.up_proj",
        ],
        "exclude_modules": [f"{LAYERS}.0.mlp.down_proj"],
        "alpha_pattern": {f"^{LAYERS}.1.mlp.down_proj": 20},
        "rank_pattern": {"language_model.layers.1.self_attn.q_proj": 2},
    },
    {"target_modules": "all-linear", "exclude_modules": r"^(?!.*language_model.*mlp).*"},
    {
        "target_modules": ["o_proj", "up_proj"],
        "layers_to_transform": 1,
        "layers_pattern": "language_model.layers",
    },
]
ALONE = {"target_modules": r"model\.layers\.1\..*_proj", "alpha_pattern": {"^model.*up_proj": 20}}


def both_ways(folder, cases):
    found = []
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        for number, fields in enumerate(cases):
            models = [load(folder, lora=x) for x in (folder / f"peft{number}", USUAL | fields)]
            shapes = [hf.weight_metadata(model, merge_lora=False) for model in models]
            assert shapes[0] == shapes[1]
            hf.save_pretrained(models[1], folder / f"own{number}", progress=False)
            models.append(load(folder, lora=folder / f"own{number}"))
            found.append([training.compute_log_probs(each, oracle.batch(0)) for each in models])
        with pytest.raises(ConfigError, match=r"alpha_pattern has .* PEFT would pass over"):
            load(folder, lora=NESTED[0] | {"alpha_pattern": {"^model.layers.1.mlp.down_proj": 2}})
        with pytest.raises(ConfigError, match=r"names model\.language_model\.embed_tokens"):
            load(folder, lora={"target_modules": ["up_proj", "language_model.embed_tokens"]})
    return found


def multimodal_qwen(text_config):
    import transformers

    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        text_config.model_type.removesuffix("_text"),
        text_config=text_config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.slow
def test_names_mean_what_they_mean_to_peft_in_both_directions(family, tmp_path):
    import peft
    import transformers

    text, is_qwen = tiny.reference(family, num_hidden_layers=2), family == "qwen3_5_text"
    whole = (multimodal_qwen if is_qwen else tiny.multimodal_gemma)(text.config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    # From Qwen's folder, the second builds only the text model.
    classes = (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM)
    cases, expected = [*NESTED, *[ALONE] * is_qwen], []
    for number, fields in enumerate(cases):
        base = classes[fields is ALONE].from_pretrained(tmp_path)
        adapted = peft.get_peft_model(base, peft.LoraConfig(**USUAL, **fields)).eval()
        adapted.save_pretrained(tmp_path / f"peft{number}")
        expected.append(oracle.log_probs(adapted, 0))
    (found,) = run_ranks(both_ways, 1, tmp_path, cases)
    for number, (loaded, fresh, again) in enumerate(found):
        torch.testing.assert_close([loaded, again], [expected[number], fresh], atol=1e-4, rtol=0)
        base = classes[cases[number] is ALONE].from_pretrained(tmp_path)
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / f"own{number}")
        torch.testing.assert_close(fresh, oracle.log_probs(adapted, 0), atol=1e-4, rtol=0)


def with_experts(folder, cases):
    found = []
    with ProcessGroupCollection.create(Layout(2, ep=2)) as groups, groups.activate():
        for number, fields in enumerate(cases):
            loaded, fresh = (
                load(folder, lora=x) for x in (folder / f"peft{number}", USUAL | fields)
            )
            hf.save_pretrained(fresh, folder / f"own{number}", progress=False)
            found.append([training.compute_log_probs(x, oracle.batch(0)) for x in (loaded, fresh)])
        for name in ("gate", "experts", "gate_up_proj", "experts.down_proj"):
            with pytest.raises(ConfigError, match=rf"{name}, which is no linear\. Give 'mlp\."):
                load(folder, lora={"target_modules": ["q_proj", name]})
    return found


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.slow
def test_only_target_parameters_reach_the_experts_of_qwen3_5(tmp_path):
    import peft
    import transformers

    text = tiny.reference("qwen3_5_moe_text", num_hidden_layers=2)
    whole = multimodal_qwen(text.config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
    cases = [{"target_modules": ["up_proj", "down_proj", "in_proj_qkv"]} | experts, ALONE]
    classes = (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM)

    def base(number):
        return tiny.with_eager_experts(classes[number].from_pretrained(tmp_path))

    expected = []
    for number, fields in enumerate(cases):
        adapted = peft.get_peft_model(base(number), peft.LoraConfig(**USUAL, **fields)).eval()
        adapted.save_pretrained(tmp_path / f"peft{number}")
        expected.append(oracle.log_probs(adapted, 0))
    for number, found in enumerate(run_ranks(with_experts, 2, tmp_path, cases)[0]):
        own = peft.PeftModel.from_pretrained(base(number), tmp_path / f"own{number}")
        wanted = [expected[number], oracle.log_probs(own, 0)]
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def save_an_adapter(folder):
    with ProcessGroupCollection.create(Layout()) as groups:
        model = load(folder, groups=groups, lora=USUAL)
        hf.save_pretrained(model, folder / "own", progress=False)
        return training.compute_log_probs(model, oracle.batch(0))


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_the_config_decides_the_class_whatever_names_the_files_have(tmp_path):
    import peft
    import transformers

    tiny.reference("qwen3_5_text", num_hidden_layers=2).save_pretrained(tmp_path)
    nested = {
        k.replace("model.", "model.language_model."): v for k, v in tiny.stored(tmp_path).items()
    }
    save_file(nested, tmp_path / "model.safetensors")
    (found,) = run_ranks(save_an_adapter, 1, tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "own")
    torch.testing.assert_close(found, oracle.log_probs(adapted, 0), atol=1e-4, rtol=0)
