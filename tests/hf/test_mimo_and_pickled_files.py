"""Files in other forms than Megatron's weights or safetensors have."""

import json

import pytest
import torch

from pgkit import Layout, ProcessGroupCollection, checkpoint, hf, training
from pgkit.hf.from_checkpoint.export import export_checkpoint
from pgkit.hf.pickled import PickledFile
from pgkit.testing import run_ranks
from tests.hf import tiny

MIMO = "model.mtp_layers.0."


def load_and_save(folder):
    with ProcessGroupCollection.create(Layout(tp=2), timeout=60) as groups:
        asked = {"megatron_config": {"mtp_num_layers": 1}, "progress": False}
        model = hf.from_pretrained(folder / "model", groups=groups, **asked)
        checkpoint.save_checkpoint(folder / "saved", 1, model)
        return training.unwrap_model(model)[0].mtp.layers[0].eh_proj.weight.detach().clone()


def test_mimo_loads_from_pickled_shards_and_its_projection_keeps_its_order(tmp_path):
    model = tiny.reference("qwen2", num_hidden_layers=1, tie_word_embeddings=False)
    model.config.save_pretrained(folder := tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    own = {MIMO + name: -each for name, each in model.model.layers[0].state_dict().items()}
    own |= {f"{MIMO}{x}_layernorm.weight": torch.rand(32) for x in ("token", "hidden", "final")}
    own[f"{MIMO}input_proj.weight"] = projection = torch.randn(32, 64)
    files = {"pytorch_model-1.bin": dict(model.state_dict()), "pytorch_model-2.bin": own}
    for name, tensors in files.items():
        torch.save(tensors, folder / name)
    index = {"weight_map": {key: name for name, tensors in files.items() for key in tensors}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))

    assert torch.cat(run_ranks(load_and_save, 2, tmp_path)).equal(projection.roll(32, 1))
    export_checkpoint(str(tmp_path / "saved"), str(tmp_path / "out"), base=str(folder))
    tiny.assert_same_bits(tiny.stored(tmp_path / "out"), dict(model.state_dict()) | own)


@pytest.mark.parametrize("content", [b"", b"version https", {"a": Layout()}, [torch.ones(1)]])
def test_a_pickled_file_with_anything_but_tensors_is_refused(content, tmp_path):
    path = tmp_path / "pytorch_model.bin"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with pytest.raises(hf.PretrainedError, match=r"pytorch_model\.bin"):
        PickledFile(path)
