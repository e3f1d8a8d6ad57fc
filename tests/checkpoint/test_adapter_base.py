"""A checkpoint of an adapter alone knows its base, on any layout and in any dtype."""

import functools

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf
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


@pytest.mark.slow
def test_another_base_is_refused(tmp_path):
    tiny.reference("qwen3_moe", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    run_ranks(save_and_load, 2, tmp_path)


def with_other_bases(folder):
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        load = functools.partial(
            hf.from_pretrained, folder / "base", groups=groups, wrap_with_ddp=False, progress=False
        )
        export = functools.partial(hf.save_pretrained, progress=False)
        narrow = load(lora={"r": 2}, dtype="bf16")
        save_checkpoint(folder / "adapter_only", 1, narrow, adapter_only=True)
        save_checkpoint(folder / "whole", 1, narrow)
        for dtype, change in (("fp32", 1.001), ("fp16", 1.02)):
            model = load(lora={"r": 2}, dtype=dtype)
            load_checkpoint(folder / "adapter_only", model)
            unwrap(model[0]).decoder.layers[0].self_attention.linear_proj.weight.mul_(change)
            with pytest.raises(CheckpointError, match=r"values of \S*linear_proj.weight\S* than"):
                load_checkpoint(folder / "adapter_only", model)

        for dtype in ("bf16", "fp32"):  # a resume writes the same base, if only to within rounding
            load_checkpoint(folder / "whole", model := load(lora={"r": 2}, dtype=dtype))
            export(model, folder / "adapter")
        tuned = load()
        if groups.tp.rank():
            unwrap(tuned[0]).decoder.layers[0].mlp.linear_fc2.weight.data[0, 0] += 1e-3
        save_checkpoint(folder / "tuned", 1, tuned)
        load_checkpoint(folder / "tuned", model, strict=False)
        with pytest.raises(ConfigError, match=r"model's \S*linear_fc2.weight changed.*merge_lora"):
            export(model, folder / "adapter")
        export(model, folder / "merged", merge_lora=True)
        torch.testing.assert_close(tiny.stored(folder / "merged"), dict(hf.iter_weights(tuned)))


@pytest.mark.slow
def test_a_changed_base_is_noticed_in_another_dtype_and_by_an_export(tmp_path):
    tiny.reference("llama", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    run_ranks(with_other_bases, 2, tmp_path)
