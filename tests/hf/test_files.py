"""Folders as users have them, sound and broken."""

import json
import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, LayoutError, PgkitError, ProcessGroupCollection
from pgkit.hf import PretrainedError, from_pretrained, iter_weights, save_pretrained
from pgkit.hf import load as load_module
from pgkit.testing import run_ranks
from pgkit.training import (
    convert_config,
    get_model,
    gpt_layer_spec,
    gpt_model_kwargs,
    offload_megatron_param_and_grad,
)
from tests.hf import tiny

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = tiny.reference("qwen3")
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(folder)
    return folder


def variant(source, folder, weights=None, **config):
    """A copy of `source`, made by the first rank."""
    if dist.get_rank() == 0:
        shutil.copytree(source, folder)
        if weights is not None:
            save_file(weights, folder / "model.safetensors")
        original = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(original | config))
    dist.barrier()
    return folder


def load(folder, groups, **options):
    return from_pretrained(folder, groups=groups, wrap_with_ddp=False, progress=False, **options)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_other_forms_of_the_same_weights_load(source, tmp_path):
    weights = tiny.stored(source)
    rest = {name: tensor for name, tensor in weights.items() if name != EMBEDDING}
    forms = {
        "both": weights | {"lm_head.weight": weights[EMBEDDING].clone()},
        "head": rest | {"lm_head.weight": weights[EMBEDDING]},
        "base": {name.removeprefix("model."): tensor for name, tensor in weights.items()},
        "old": weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    }
    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        for name, form in forms.items():
            model = load(variant(source, tmp_path / name, form), groups)
            tiny.assert_same_bits(dict(iter_weights(model)), weights)


def weights_under_expert_tp(folder):
    with ProcessGroupCollection.create(Layout(ep=2, expt_tp=2)) as groups:
        return dict(iter_weights(load(folder, groups)))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_load_as_transformers_holds_them_in_memory(family, tmp_path):
    model = tiny.reference(family)
    model.save_pretrained(tmp_path)
    usual = tiny.stored(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    for weights in run_ranks(weights_under_expert_tp, 4, tmp_path):
        tiny.assert_same_bits(weights, usual)


@pytest.mark.ranks(2)
def test_wrong_tensors_are_named_on_every_rank(source, tmp_path):
    weights = tiny.stored(source)
    head = weights[EMBEDDING].clone()
    head[-1, -1] += 1  # in the slice of the second rank only
    cases = {
        f"lacks {NORM}": {name: tensor for name, tensor in weights.items() if name != NORM},
        "unexpected tensors: score.weight": weights | {"score.weight": torch.ones(1)},
        rf"{NORM} is \[31\] in .* makes it \[32\]": weights | {NORM: torch.ones(31)},
        f"{NORM} is stored as I8": weights | {NORM: torch.ones(32, dtype=torch.int8)},
        "set tie_word_embeddings to false": weights | {"lm_head.weight": head},
    }
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        for number, (message, form) in enumerate(cases.items()):
            with pytest.raises(PretrainedError, match=message):
                load(variant(source, tmp_path / str(number), form), groups)


@pytest.mark.ranks(2)
def test_files_broken_on_one_rank_raise_on_both(source, tmp_path):
    def index(folder, *names):
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        content = {"weight_map": dict(enumerate(names))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content))

    on_second = {
        "config.json as JSON": lambda f: (f / "config.json").write_text("{"),
        "generation_config.json as JSON": lambda f: (f / "generation_config.json").write_text("["),
        "Cannot read .*config.json": shutil.rmtree,
        "Cannot read .*model.safetensors": lambda f: (f / "model.safetensors").unlink(),
        "Download or copy it again": lambda f: os.truncate(f / "model.safetensors", 9000),
    }
    on_both = {
        "There is no config.json": shutil.rmtree,
        "has neither model.safetensors": lambda f: (f / "model.safetensors").unlink(),
        "There is no b.safetensors": lambda f: index(f, "a.safetensors", "b.safetensors"),
        "does not list files beside it": lambda f: index(f, "../a.safetensors"),
    }
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        for number, (message, damage) in enumerate((on_second | on_both).items()):
            folder = shutil.copytree(source, tmp_path / f"{number}-{dist.get_rank()}")
            if dist.get_rank() == 1 or message in on_both:
                damage(folder)
            with pytest.raises(PgkitError, match=message):
                load(folder, groups)
        tiny.assert_same_bits(dict(iter_weights(load(source, groups))), tiny.stored(source))


@pytest.mark.ranks(3)
def test_bad_requests_raise_on_every_rank(source):
    with ProcessGroupCollection.create(Layout(tp=3)) as groups, pytest.raises(LayoutError):
        load(source, groups)
    cases = {
        "dtype is .* on rank 0 but .* on ranks 1-2": {
            "dtype": "bf16" if dist.get_rank() else "fp32"
        },
        "'fp7' is not a dtype": {"dtype": "fp7" if dist.get_rank() == 2 else None},
        "Keep one of them": {"dtype": "bf16", "megatron_config": {"param_dtype": "fp16"}},
        "is a TransformerConfig": {
            "megatron_config": TransformerConfig(
                num_layers=5, hidden_size=32, num_attention_heads=8
            )
        },
        "adds .*softmax_offset": {"megatron_config": {"softmax_type": "learnable"}},
    }
    with ProcessGroupCollection.create(Layout(pp=3)) as groups:
        for message, options in cases.items():
            with pytest.raises(ConfigError, match=message):
                load(source, groups, **options)
        with pytest.raises(ConfigError, match="None is not a model"):
            load(None, groups)
        sys.modules["safetensors"] = None
        with pytest.raises(ImportError, match=r"megatron-pgkit\[hf\]"):
            load(source, groups)


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_settings_that_would_make_it_another_model_are_refused():
    settings = {"softmax_scale": 0.5, "glu_linear_offset": 1.0, "apply_rope_fusion": True}
    with ProcessGroupCollection.create(Layout()) as groups:
        for name, value in settings.items():
            with pytest.raises(ConfigError, match=f"{name}={value} contradicts the model"):
                convert_config(tiny.config_of("qwen2"), {name: value}, groups=groups)


@pytest.mark.ranks(1)
def test_dtype_is_that_asked_for_else_declared_else_stored(source, tmp_path):
    half = {name: tensor.half() for name, tensor in tiny.stored(source).items()}
    undeclared = variant(source, tmp_path / "a", half, dtype=None, torch_dtype=None)
    declared = variant(source, tmp_path / "b", half, dtype=None, torch_dtype="bfloat16")
    with ProcessGroupCollection.create(Layout()) as groups:
        for model, dtype in [
            (load(undeclared, groups), torch.float16),
            (load(declared, groups, dtype="auto"), torch.bfloat16),
            (load(declared, groups, megatron_config={"bf16": False}), torch.float32),
            (load(declared, groups, dtype=torch.float32), torch.float32),
        ]:
            expected = {name: tensor.to(dtype) for name, tensor in half.items()}
            tiny.assert_same_bits(dict(iter_weights(model)), expected)


@pytest.mark.ranks(1)
def test_a_layer_added_on_the_models_config_is_initialised(source):
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        config = load(source, groups)[0].config
        head = ColumnParallelLinear(32, 1, config=config, init_method=torch.nn.init.ones_)
    assert head.weight.cpu().equal(torch.ones(1, 32))


def save_twice_on_part_of_the_world(source, folder):
    if dist.get_rank() == 0:
        return
    with ProcessGroupCollection.create(Layout(tp=2, ranks=[2, 1])) as groups:
        model = load(source, groups)
        save_pretrained(model, folder, progress=False)
        save_pretrained(model, folder, dtype="bf16", max_file_bytes=9000, progress=False)


def test_saving_replaces_the_old_model_and_keeps_the_rest(source, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    run_ranks(save_twice_on_part_of_the_world, 3, source, tmp_path)
    files = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(files) > 5
    assert {path.name for path in tmp_path.iterdir()} - {path.name for path in files} == {
        *("config.json", "generation_config.json", "tokenizer.json"),
        "model.safetensors.index.json",
    }
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    model = tiny.reload(tmp_path, dtype="auto")
    assert (model.dtype, model.generation_config.temperature) == (torch.bfloat16, 0.25)
    expected = {name: tensor.bfloat16() for name, tensor in tiny.stored(source).items()}
    tiny.assert_same_bits(tiny.stored(tmp_path), expected)


@pytest.mark.ranks(2)
def test_a_failed_save_raises_on_every_rank_and_loses_nothing(source, tmp_path):
    import resource
    import signal

    folder = variant(source, tmp_path / "model")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        model = load(source, groups)
        with pytest.raises(PretrainedError, match="FileExistsError"):
            save_pretrained(model, folder / "config.json")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # as a disk that fills up
        with pytest.raises(PretrainedError, match="File too large"):
            save_pretrained(model, folder, progress=False)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.ranks(2)
def test_export_refuses_what_it_would_get_wrong(source):
    described = tiny.config_of("qwen3")
    with ProcessGroupCollection.create(Layout(pp=2, vpp=2)) as groups:
        model = load(source, groups)
        cases = {
            "does not hold all of lm_head": {"hf_config": described | {"tie_word_embeddings": 0}},
            r"config makes it \[70, 32\]": {"hf_config": described | {"vocab_size": 70}},
            "no place for decoder.layers": {"hf_config": described | {"num_hidden_layers": 4}},
            "bucket_bytes is 1000 on rank 0 but 2000 on rank 1": {
                "bucket_bytes": 1000 * (1 + dist.get_rank())
            },
            "bucket_bytes=0": {"bucket_bytes": 0},
            "cannot hold weights": {"dtype": "int8"},
        }
        for message, options in cases.items():
            with pytest.raises(ConfigError, match=message):
                iter_weights(model, **options)
        with pytest.raises(ConfigError, match="Pass all its chunks"):
            iter_weights(model[0])

        if dist.get_rank() == 1:
            model[-1].value_head = torch.nn.Linear(32, 1)
        with pytest.raises(ConfigError, match=r"no place for value_head.bias, value_head.weight"):
            iter_weights(model)
        tiny.assert_same_bits(dict(iter_weights(model, ignore="value_head.*")), tiny.stored(source))

        if dist.get_rank() == 1:
            offload_megatron_param_and_grad(model)
        with pytest.raises(ConfigError, match="offloaded"):
            iter_weights(model)


def export_a_model_built_by_hand(folder, described):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = convert_config(described)
    model = get_model(
        lambda pre_process, post_process: GPTModel(
            config, gpt_layer_spec(config), **gpt_model_kwargs(described)
        )
    )
    del config.origin
    with pytest.raises(ConfigError, match="Pass it as hf_config="):
        iter_weights(model)
    save_pretrained(model, folder, hf_config=described)
    return tiny.logits_of(model, ProcessGroupCollection.from_mpu())


def test_a_model_built_on_mpu_from_a_handwritten_config_exports(tmp_path):
    described = tiny.config_of(
        "mixtral", rms_norm_eps="1e-3", hidden_size="32", initializer_range=0.2, dtype=None
    )
    logits = run_ranks(export_a_model_built_by_hand, 2, tmp_path, described)[0]
    expected = tiny.expected_logits(tiny.reload(tmp_path))
    torch.testing.assert_close(logits[..., : tiny.VOCAB], expected, atol=1e-4, rtol=0)


@pytest.mark.ranks(2)
def test_the_first_rank_shows_progress_with_the_name_as_text(source, tmp_path):
    import contextlib
    import io

    variant(source, tmp_path / "[red]")
    os.chdir(tmp_path)
    with (
        ProcessGroupCollection.create(Layout(tp=2)) as groups,
        contextlib.redirect_stderr(io.StringIO()) as shown,
    ):
        from_pretrained("[red]", groups=groups)
    assert ("Loading [red]" in shown.getvalue()) == (dist.get_rank() == 0)


@pytest.mark.ranks(2)
def test_a_save_to_the_folder_in_mid_load_is_refused_on_every_rank(source, tmp_path):
    folder, fill = variant(source, tmp_path / "shared"), load_module._fill

    def fill_then_replace(*arguments, **options):
        fill(*arguments, **options)
        if dist.get_rank() == 1:
            shutil.copy(source / "model.safetensors", tmp_path / "new")
            (tmp_path / "new").replace(folder / "model.safetensors")

    load_module._fill = fill_then_replace
    with (
        ProcessGroupCollection.create(Layout(tp=2)) as groups,
        pytest.raises(PretrainedError, match="changed while it was being loaded"),
    ):
        load(folder, groups)
