"""A checkpoint of an adapter alone knows its base, on any layout and in any dtype."""

import functools

import pytest

from pgkit import Layout, ProcessGroupCollection, hf
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.wrappers import unwrap
from tests.hf import tiny


def save_and_load(folder):
    load = functools.partial(hf.from_pretrained, lora={"r": 2}, wrap_with_ddp=False, progress=False)
    with ProcessGroupCollection.create(Layout(2, tp=2, ep=2, expt_tp=1)) as groups:
        save_checkpoint(
            folder / "saves", 1, load(folder / "base", groups=groups), adapter_only=True
        )
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        for dtype, change in (("fp32", 1e-5), ("bf16", 5.0)):
            model = load(folder / "base", dtype=dtype, groups=groups)
            assert not load_checkpoint(folder / "saves", model).missing_keys
            if groups.pp.rank():
                unwrap(model[0]).decoder.layers[0].self_attention.linear_proj.weight[3] += change
            with pytest.raises(
                CheckpointError, match=r"values of \S*\.1\.\S*linear_proj.weight than"
            ):
                load_checkpoint(folder / "saves", model)
            assert len(load_checkpoint(folder / "saves", model, strict=False).missing_keys) == 1


def test_another_base_is_refused(tmp_path):
    tiny.reference("qwen3_moe", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    run_ranks(save_and_load, 2, tmp_path)
