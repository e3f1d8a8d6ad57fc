"""Multi-token prediction with a tied embedding."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from pgkit import Layout, ProcessGroupCollection, hf, training
from pgkit.testing import run_ranks
from pgkit.upstream.megatron import tied_prediction
from tests.hf import oracle, tiny

pytestmark = pytest.mark.newest
ASKED = {"megatron_config": {"mtp_num_layers": 1}, "progress": False}


def train_and_export(folder):
    found = []
    for layout in (Layout(ranks=[dist.get_rank()]), Layout(pp=2)):
        with ProcessGroupCollection.create(layout) as groups, groups.activate():
            model = hf.from_pretrained(folder, **ASKED)
            optimizer = training.get_optimizer(model, oracle.ADAMW)
            steps = [training.train_step(model, optimizer, oracle.batch(n)) for n in range(2)]
            results = [(step.loss, step.grad_norm, step.metrics["mtp_loss"]) for step in steps]
            found.append((results, dict(hf.iter_weights(model))))
    with ProcessGroupCollection.create(Layout(pp=2)) as groups, groups.activate():
        for name, options in {"with": ASKED, "without": {"progress": False}}.items():
            hf.save_pretrained(hf.from_pretrained(folder, **options), folder / name, progress=False)
        with (
            mock.patch.object(tied_prediction, "drop_spare_output_weight"),
            pytest.raises(hf.PretrainedError, match="AssertionError"),
        ):
            hf.from_pretrained(folder, **ASKED)
    return found


def add_prediction_layer(folder):
    """To the files of a glm4_moe with two layers."""
    tensors, layer = tiny.stored(folder), "model.layers.2."
    last = {name: each for name, each in tensors.items() if ".layers.1." in name}
    tensors |= {name.replace(".layers.1.", ".layers.2."): -each for name, each in last.items()}
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{layer}{name}.weight"] = torch.rand(32)
    for name in ("embed_tokens", "shared_head.head"):
        tensors[f"{layer}{name}.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{layer}eh_proj.weight"] = torch.randn(32, 64) / 5
    tensors |= {name: each.abs() for name, each in tensors.items() if "e_score" in name}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def test_a_pipeline_trains_and_exports_as_one_stage_does(tmp_path):
    fields = {"num_hidden_layers": 2, "tie_word_embeddings": True, "attention_dropout": 0.0}
    tiny.reference("glm4_moe", **fields).save_pretrained(tmp_path)
    tensors = add_prediction_layer(tmp_path)
    for alone, staged in run_ranks(train_and_export, 2, tmp_path):
        torch.testing.assert_close(staged, alone, atol=1e-5, rtol=1e-5)
    tiny.assert_same_bits(tiny.stored(tmp_path / "with"), tensors)
    for name, layers in {"with": 1, "without": 0}.items():
        written = json.loads((tmp_path / name / "config.json").read_text())
        assert (
            written["num_nextn_predict_layers"] == written.get("num_mtp_layers", layers) == layers
        )
