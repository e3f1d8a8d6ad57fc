"""Each file in published/ is the config.json that its makers publish under that hub name.

That of Qwen3.5-35B-A3B has the values which `transformers` printed for it, and is no exact copy.
"""

import json
from pathlib import Path

import pytest
import torch

from pgkit.cli import main

PUBLISHED = Path(__file__).with_name("published")


def planned(capsys, config, tmp_path, *flags):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["layout", "--model", str(tmp_path), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def counted_by_transformers(config):
    import transformers

    config = config | {"model_type": config["model_type"].replace("kimi_k2", "deepseek_v3")}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    return model.num_parameters()


@pytest.mark.parametrize("file", sorted(PUBLISHED.glob("*.json")), ids=lambda file: file.stem)
def test_the_parameters_are_those_of_transformers(file, capsys, tmp_path):
    config = json.loads(file.read_text())
    found = planned(capsys, config, tmp_path, "--pp", "1")["model"]["parameters"]
    assert found == counted_by_transformers(config.get("text_config", config))


@pytest.mark.parametrize(
    "family", ["glm4_moe", "qwen2_moe", "gemma3_text", "phi3", "olmoe", "qwen3_next"]
)
def test_so_are_those_of_a_familys_default_size(family, capsys, tmp_path):
    import transformers

    config = transformers.AutoConfig.for_model(family, head_dim=128).to_dict()
    found = planned(capsys, config, tmp_path, "--pp", "1")["model"]["parameters"]
    assert found == counted_by_transformers(config)


def test_deepseek_v3_is_planned_on_2048_ranks(capsys, tmp_path):
    config = json.loads((PUBLISHED / "deepseek-ai--DeepSeek-V3.json").read_text())
    found = planned(capsys, config, tmp_path, "--world-size", "2048")["layouts"]
    assert (1, 16, 64) in {
        tuple(each["layout"][axis] for axis in ("tp", "pp", "ep")) for each in found
    }
