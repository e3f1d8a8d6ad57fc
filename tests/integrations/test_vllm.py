"""`ModelSource` under the `WeightSource` of vLLM's own wheel, which `make test-vllm` fetches."""

import itertools
import os
import sys
import types
import zipfile

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.testing import run_ranks
from tests.hf import tiny
from tests.words import save_as_multimodal

pytestmark = pytest.mark.skipif("VLLM_WHEEL" not in os.environ, reason="run `make test-vllm`")


def import_from_the_wheel():
    """The packages above that module need CUDA to be imported, and it uses them only as types."""
    for name in ("", ".config", ".config.parallel", ".config.weight_transfer", ".distributed"):
        sys.modules[f"vllm{name}"] = types.ModuleType(name)
    with zipfile.ZipFile(os.environ["VLLM_WHEEL"]) as wheel:
        exec(wheel.read("vllm/_version.py"), vars(sys.modules["vllm"]))
    sys.modules["vllm.config.parallel"].ParallelConfig = object
    sys.modules["vllm.config.weight_transfer"].WeightTransferConfig = object
    name = "vllm.distributed.weight_transfer"
    package = sys.modules[name] = types.ModuleType(name)
    package.__path__ = [f"{os.environ['VLLM_WHEEL']}/vllm/distributed/weight_transfer"]
    from vllm.distributed.weight_transfer import base

    return base


def pull(layout, folder, options):
    base = import_from_the_wheel()
    from pgkit.integrations.vllm import ModelSource

    found = []
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = hf.from_pretrained(folder, groups=groups, progress=False, **options)
        expected = dict(hf.iter_weights(model, dtype="bf16"))
        for sharded in (False, True):
            source = ModelSource(model, dtype="bf16", sharded=sharded)
            assert isinstance(source, base.WeightSource)
            assert source.implements_iter_full()
            listed = {each.name: (each.dtype, each.shape) for each in source.metadata}
            assert listed == {k: (v.dtype, v.shape) for k, v in expected.items()}
            torch.distributed.all_gather_object(everyones := [None] * 4, repr(source.metadata))
            assert len(set(everyones)) == 1
            # As vLLM's sharded engine, which stops at the last weight that it expects.
            owned = source.owned_names(torch.distributed.get_rank())
            given = dict(itertools.islice(source.iter_full(), len(owned)))
            assert list(given) == owned
            torch.testing.assert_close(
                given, {name: expected[name] for name in given}, atol=0, rtol=0
            )
            found.append(set(given))
    return found


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("qwen3", Layout(tp=2, pp=2, vpp=2), {"lora": {"init_lora_weights": False}}),
        ("gpt_oss", Layout(4, pp=2, ep=2), {}),
        ("qwen3_moe", Layout(tp=2, pp=2, ep=2, expt_tp=1), {}),
    ],
    ids=["merged LoRA", "stacked experts", "experts apart"],
)
def test_ranks_give_every_weight_or_only_their_own(family, layout, options, tmp_path):
    tiny.reference(family).save_pretrained(tmp_path)
    whole, own = zip(*run_ranks(pull, 4, layout, tmp_path, options), strict=True)
    assert set().union(*own) == whole[0] == whole[3] == tiny.stored(tmp_path).keys()
    assert not [name for name in own[0] & own[3] if ".layers." in name]
    if family == "qwen3_moe":
        assert not [name for name in own[0] & own[1] if ".experts." in name]


def names_and_weights(folder):
    import_from_the_wheel()
    from pgkit.integrations.vllm import ModelSource

    with ProcessGroupCollection.create(Layout(pp=2), timeout=60) as groups:
        model = hf.from_pretrained(folder, groups=groups, progress=False)
        whole, own = (ModelSource(model, sharded=sharded) for sharded in (False, True))
        assert list(dict(own.iter_full())) == own.owned_names(torch.distributed.get_rank())
        assert {each.owners for each in own.metadata} == {(0,), (1,)}  # the embedding is tied
        return dict(whole.iter_full())


def test_the_text_part_of_a_multimodal_model_has_that_models_names(tmp_path):
    expected = save_as_multimodal(tmp_path)
    tiny.assert_same_bits(run_ranks(names_and_weights, 2, tmp_path)[0], expected)


def meaning_at_the_call(folder):
    import_from_the_wheel()
    from pgkit.integrations.vllm import ModelSource

    with ProcessGroupCollection.create(Layout(tp=2), timeout=60) as groups:
        lora = {"init_lora_weights": False}
        model = hf.from_pretrained(folder, groups=groups, progress=False, lora=lora)
        merged, outside = dict(hf.iter_weights(model)), ModelSource(model)
        with hf.adapter_disabled(model):
            inside = ModelSource(model, sharded=True)
            tiny.assert_same_bits(dict(outside.iter_full()), merged)
        tiny.assert_same_bits(dict(inside.iter_full()), tiny.stored(folder))

        for source in (outside, inside):
            weights = source.iter_full()
            if groups.tp.rank() == 1:
                training.unwrap_model(model)[0].decoder.final_layernorm.weight.data.add_(1)
            with pytest.raises(ConfigError, match="have changed"):
                dict(weights)


def test_a_source_keeps_its_adapters_and_a_pass_its_weights(tmp_path):
    tiny.reference("qwen3", num_hidden_layers=1).save_pretrained(tmp_path)
    run_ranks(meaning_at_the_call, 2, tmp_path)


def import_under(version):
    import_from_the_wheel()
    sys.modules["vllm"].__version_tuple__ = tuple(map(int, version.split(".")))
    sys.modules["vllm"].__version__ = version
    with pytest.raises(ImportError, match=f"needs vLLM 0.33 to 0.36, and this is {version}"):
        from pgkit.integrations.vllm import ModelSource  # noqa: F401


@pytest.mark.parametrize("version", ["0.32.1", "0.37.0"])
def test_another_version_gets_the_range(version):
    run_ranks(import_under, 1, version)
