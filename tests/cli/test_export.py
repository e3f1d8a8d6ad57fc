"""`pgkit export` against `save_pretrained` of the same model, and against transformers."""

import argparse
import json
import shutil
import tarfile

import attrs
import pytest
from safetensors.torch import load_file, save_file

from pgkit import Layout, ProcessGroupCollection, hf, training
from pgkit.checkpoint import load_checkpoint, origin, save_checkpoint
from pgkit.cli import main
from pgkit.hf.from_checkpoint import assembly
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.wrappers import unwrap
from tests.checkpoint.helpers import flip
from tests.checkpoint.released import run as released
from tests.checkpoint.stock_runs import metadata_for, model_state, save_state
from tests.checkpoint.test_released import ARCHIVES
from tests.hf import tiny
from tests.hf.test_prediction_layers import add_prediction_layer

SMALL = {"num_hidden_layers": 2, "mlp_only_layers": [0], "num_experts": 4}
LORA = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
SHARDED = 20_000


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(assembly, "_BLOCK", 1000)


def export(*words):
    return main(["export", *map(str, words)])


def assert_same_folder(found, expected, besides=()):
    names = {file.name for file in expected.iterdir()}
    assert {file.name for file in found.iterdir()} == names | set(besides)
    for name in names:
        if name.endswith(".json"):
            assert json.loads((found / name).read_text()) == json.loads(
                (expected / name).read_text()
            )
        else:
            tiny.assert_same_bits(load_file(found / name), load_file(expected / name))


def save_runs(root):
    with ProcessGroupCollection.create(Layout(tp=2, ep=2, expt_tp=1)) as groups:
        options = {"groups": groups, "dtype": "bf16", "progress": False}
        model = hf.from_pretrained(root / "base", **options)
        optimizer = training.get_optimizer(model, {"lr": 0.1})
        save_checkpoint(root / "run", 0, model)
        training.train_step(model, optimizer, [tiny.BATCH])
        save_checkpoint(root / "run", 1, model, optimizer)
        hf.save_pretrained(model, root / "trained", max_file_bytes=SHARDED, progress=False)
        args = argparse.Namespace(layernorm_epsilon=unwrap(model[0]).config.layernorm_epsilon)
        stock = model_state(model, groups, metadata_for(None)) | {"args": args}
        save_state(root / "stock/global_step_1/actor/model/dist_ckpt", stock, groups, None)

        critic = hf.from_pretrained(root / "base", head="value", lora=LORA, **options)
        save_checkpoint(root / "lora", 0, critic)
        save_checkpoint(root / "adapter_only", 0, critic, adapter_only=True)
        hf.save_pretrained(critic, root / "adapter", progress=False)
        hf.save_pretrained(critic, root / "merged", merge_lora=True, progress=False)

        origin._encoded.clear()
        config = unwrap(critic[0]).config
        config.origin, known = attrs.evolve(config.origin, config={}), config.origin
        save_checkpoint(root / "unusable", 0, critic)
        origin._encoded.clear()
        config.origin, config.rotary_interleaved = known, True
        save_checkpoint(root / "changed", 0, critic)
        origin._encoded[critic[0]] = None  # as releases saved it
        save_checkpoint(root / "unrecorded", 0, critic, adapter_only=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    tiny.reference("qwen3_moe", **SMALL).save_pretrained(root / "base")
    (root / "base" / "tokenizer.json").write_text("{}")
    run_ranks(save_runs, 2, root)
    return root


def test_the_files_are_those_of_save_pretrained(root, tmp_path, capsys):
    assert export(root / "run", tmp_path, "--max-file-bytes", SHARDED) == 0
    assert len(list(tmp_path.glob("model-*"))) > 2
    assert_same_folder(tmp_path, root / "trained", ["tokenizer.json"])
    tiny.reload(tmp_path)

    (tmp_path / "tokenizer.json").write_text("mine")
    assert export(root / "run" / "iter_0000000", tmp_path, "--dtype", "fp32") == 0
    expected = {name: each.bfloat16().float() for name, each in tiny.stored(root / "base").items()}
    tiny.assert_same_bits(tiny.stored(tmp_path), expected)
    assert (tmp_path / "tokenizer.json").read_text() == "mine"
    assert capsys.readouterr().err.count("keeps its tokenizer") == 1


def test_megatrons_and_verls_checkpoints(root, tmp_path, capsys):
    run, out = root / "stock", tmp_path / "out"
    (run / "latest_checkpointed_iteration.txt").write_text("1")
    assert export(run, out, "--base", root / "base", "--max-file-bytes", SHARDED) == 0
    assert_same_folder(out, root / "trained", ["tokenizer.json"])
    assert export(run / "global_step_1", out, "--base", root / "base", "--iteration", 2) == 1
    assert "holds iteration 1" in capsys.readouterr().err
    other = tiny.config_of("qwen3_moe", **SMALL | {"rms_norm_eps": 0.25})
    (tmp_path / "config.json").write_text(json.dumps(other))
    assert export(run, out, "--config", tmp_path / "config.json") == 2
    assert "layernorm_epsilon=0.25" in capsys.readouterr().err


@pytest.mark.parametrize("run", ["lora", "adapter_only"])
def test_an_adapter_goes_alone_or_merged(root, run, tmp_path):
    assert export(root / run, tmp_path / "adapter") == 0
    assert_same_folder(tmp_path / "adapter", root / "adapter", ["tokenizer.json"])
    assert export(root / run, tmp_path / "merged", "--merge-lora") == 0
    assert_same_folder(tmp_path / "merged", root / "merged", ["tokenizer.json"])


def test_a_base_that_has_moved_is_named_and_another_is_refused(root, tmp_path, capsys):
    moved, out = (root / "base").rename(tmp_path / "moved"), tmp_path / "out"
    try:
        assert export(root / "adapter_only", out, "--merge-lora") == 2
        assert "with --base" in capsys.readouterr().err
        assert export(root / "adapter_only", out, "--merge-lora", "--base", moved) == 0
        assert export(root / "lora", tmp_path / "adapter") == 0
        assert "Could not check" in capsys.readouterr().err
        assert export(root / "run", tmp_path / "whole") == 0
        assert "has no tokenizer" in capsys.readouterr().err
        other = shutil.copytree(moved, tmp_path / "other")
    finally:
        moved.rename(root / "base")
    weights = tiny.stored(other)
    weights["model.layers.1.self_attn.k_proj.weight"][3, 4] += 1
    save_file(weights, other / "model.safetensors")
    assert export(root / "adapter_only", out, "--merge-lora", "--base", other) == 2
    assert export(root / "adapter_only", tmp_path / "adapter", "--base", other) == 2
    assert export(root / "lora", tmp_path / "adapter", "--base", other) == 2
    assert capsys.readouterr().err.count("trained on other values") == 3
    assert_same_folder(out, root / "merged", ["tokenizer.json"])


def test_flags_give_what_is_not_recorded(root, tmp_path, capsys):
    words = [root / "unrecorded", tmp_path / "out", "--merge-lora"]
    settings = tmp_path / "lora.json"
    settings.write_text(json.dumps(LORA | {"lora_alpha": 7}))
    for more, said in [
        ([], "--base"),
        (["--base", root / "base"], "--lora"),
        (["--lora", settings], "lora_alpha=6"),
    ]:
        words += more
        assert export(*words) == 2
        assert said in capsys.readouterr().err
    settings.write_text(json.dumps(LORA))
    assert export(*words) == 0
    assert_same_folder(tmp_path / "out", root / "merged", ["tokenizer.json"])


def test_what_would_be_another_model_or_would_destroy_one_is_refused(root, tmp_path, capsys):
    def config(**changes):
        file = tmp_path / f"{min(changes)}.json"
        file.write_text(json.dumps(tiny.config_of("qwen3_moe", **SMALL | changes)))
        return "--config", file

    run, out = root / "run", tmp_path / "out"
    for words, said in [
        ((root / "changed", out), "rotary_interleaved=True"),
        ((root / "unusable", out), "--config"),
        ((run, out, *config(num_hidden_layers=1)), "no place for"),
        ((run, out, *config(num_experts=5)), "the config makes it"),
        ((run, out, *config(attention_bias=True, num_experts=0)), "does not hold"),
        ((run, out, "--dtype", "int8"), "cannot hold weights"),
        ((run, root / "base"), "started from"),
        ((run, root / "base", "--base", root / "trained"), "started from"),
        ((run, run), "holds a checkpoint"),
        ((run, run / "iter_0000001"), "holds a checkpoint"),
        ((run, root / "base" / "config.json"), "is a file"),
        ((run / "iter_0000001", out, "--iteration", 5), "holds iteration 1"),
        ((root / "base", out), "holds no checkpoint"),
    ]:
        assert export(*words)
        assert said in capsys.readouterr().err
    assert not out.exists()


def test_damage_leaves_the_earlier_export(root, tmp_path, capsys):
    run = shutil.copytree(root / "run" / "iter_0000000", tmp_path / "run")
    out = shutil.copytree(root / "trained", tmp_path / "out")
    file = next(run.glob("__1_*"))
    blocks = json.loads((run / "pgkit.json").read_text())["files"][file.name]
    first_tensor = next(number for number, block in enumerate(blocks) if block[2])
    flip(file, sum(block[0] for block in blocks[:first_tensor]) + blocks[first_tensor][2])
    assert export(run, out) == 1
    assert "is damaged" in capsys.readouterr().err
    assert_same_folder(out, root / "trained")


def save_every_way(folder, groups, **options):
    options |= {"dtype": "bf16", "lora": LORA, "wrap_with_ddp": False, "progress": False}
    model = hf.from_pretrained(folder / "base", groups=groups, **options)
    save_checkpoint(folder / "whole", 0, model)
    save_checkpoint(folder / "adapter_only", 0, model, adapter_only=True)
    hf.save_pretrained(model, folder / "merged", merge_lora=True, progress=False)
    hf.save_pretrained(model, folder / "adapter", progress=False)


def save_every_family(root):
    for first, layout in enumerate((Layout(2, tp=2, expt_tp=1), Layout(2, pp=2, vpp=2))):
        with ProcessGroupCollection.create(layout) as groups:
            for family in list(tiny.ALL)[first::2]:
                save_every_way(root / family, groups)
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        save_every_way(root / "predicts", groups, megatron_config={"mtp_num_layers": 1})
    with ProcessGroupCollection.create(Layout(2)) as groups:
        for archive in ARCHIVES:
            run = released.Run(groups, seed=6)
            load_checkpoint(root / archive.name, *run.state)
            hf.save_pretrained(run.model, root / archive.name / "expected", progress=False)


@pytest.mark.slow
def test_every_family_and_every_release(tmp_path, monkeypatch):
    monkeypatch.undo()
    for family in tiny.ALL:
        layers = {"num_hidden_layers": 4}
        tiny.reference(family, **layers).save_pretrained(tmp_path / family / "base")
    predicts = tiny.reference("glm4_moe", num_hidden_layers=2, tie_word_embeddings=True)
    predicts.save_pretrained(tmp_path / "predicts" / "base")
    add_prediction_layer(tmp_path / "predicts" / "base")
    for archive in ARCHIVES:
        with tarfile.open(archive) as packed:
            packed.extractall(tmp_path / archive.name, filter="data")
    run_ranks(save_every_family, 2, tmp_path, timeout=600)

    for folder in map(tmp_path.joinpath, [*tiny.ALL, "predicts"]):
        for run, kind in [("whole", "merged"), ("adapter_only", "merged"), ("whole", "adapter")]:
            out = folder / f"{kind}_of_{run}"
            assert export(folder / run, out, *["--merge-lora"] * (kind == "merged")) == 0
            assert_same_folder(out, folder / kind)
    (config := tmp_path / "config.json").write_text(json.dumps(released.LLAMA))
    for folder in (tmp_path / archive.name for archive in ARCHIVES):
        assert export(folder, folder / "found", "--config", config) == 0
        assert_same_folder(folder / "found", folder / "expected")
