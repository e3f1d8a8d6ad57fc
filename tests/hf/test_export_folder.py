"""What a save does with the files that its folder has already."""

import functools
import json
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf
from pgkit.hf.folder import ExportFolder
from tests.hf import tiny

load = functools.partial(hf.from_pretrained, progress=False, wrap_with_ddp=False)
save = functools.partial(hf.save_pretrained, progress=False)
GENERATION = "generation_config.json"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    text = tiny.reference("gemma3_text", num_hidden_layers=2)
    tiny.multimodal_gemma(text.config).save_pretrained(root / "multimodal")
    tiny.reference("qwen2", num_hidden_layers=2).save_pretrained(root / "deep")
    tiny.reference("qwen2", num_hidden_layers=1).save_pretrained(root / "bare")
    (root / "bare" / GENERATION).unlink()
    return root


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.ranks(1)
def test_what_the_model_cannot_replace_is_refused_and_stays(models, tmp_path):
    def copy(name, files=()):
        folder = shutil.copytree(models / name, tmp_path / str(len(names(tmp_path))))
        for file, text in dict(files).items():
            (folder / file).write_text(text)
        return folder

    def refused(model, folder, message):
        before = contents(folder)
        with pytest.raises(ConfigError, match=message):
            save(model, folder)
        assert contents(folder) == before

    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        bare = load(models / "bare")
        refused(load(whole := copy("multimodal")), whole, "which this model cannot replace")
        refused(bare, copy("deep"), r"model\.layers\.1\..* cannot replace")
        refused(load(models / "bare", lora={}), copy("bare"), "holds a model")
        refused(bare, copy("bare", {"adapter_model.safetensors": ""}), "holds an adapter")
        refused(bare, copy("bare", {"config.json": '{"lr": 1}'}), "config.json that is no model's")
        strays = ("pytorch_model.bin", "consolidated.safetensors", "hf_quant_config.json")
        for name in (*strays, "model-00001-of-00002.safetensors", GENERATION):
            refused(bare, copy("bare", {name: "{}"}), name)
        save(bare, own := tmp_path / "own")
        refused(load(own, head="value"), own, r"lm_head\.weight, which this model cannot replace")
        save(deep := load(models / "deep"), edited := tmp_path / "edited")
        (edited / GENERATION).write_text('{"eos_token_id": [2, 7]}')
        refused(deep, edited, "was edited after it was exported")


@pytest.mark.ranks(1)
def test_nothing_of_an_earlier_model_stays_and_the_users_files_do(models, tmp_path):
    own, given = tmp_path / "own", shutil.copytree(models / "bare", tmp_path / "given")
    written = {"config.json", "model.safetensors"}
    with ProcessGroupCollection.create(Layout()) as groups, groups.activate():
        bare = load(models / "bare")
        save(load(models / "deep"), own, max_file_bytes=9000)
        assert {GENERATION, "model.safetensors.index.json"} < names(own)
        save_file({"vectors": torch.ones(2)}, own / "steering.safetensors")
        save(bare, own)
        assert names(own) == {*written, "steering.safetensors"}
        (own / GENERATION).write_text('{"top_k": 3}')
        save(bare, own)
        assert (own / GENERATION).read_text() == '{"top_k": 3}'

        (given / "model.safetensors").rename(given / "part.safetensors")
        index = {"weight_map": dict.fromkeys(tiny.stored(given), "part.safetensors")}
        (given / "model.safetensors.index.json").write_text(json.dumps(index))
        save(load(given), given)
        assert names(given) == written
        tiny.assert_same_bits(tiny.stored(given), tiny.stored(models / "bare"))


def export_of(folder, value):
    return ExportFolder(folder, {"config.json": {"model_type": "llama", "v": value}}, {}, False)


def write(export, value, ready=lambda: None):
    with export.staging() as staging:
        for n in (1, 2):
            file = staging / f"model-0000{n}-of-00002.safetensors"
            save_file({f"w{n}": torch.tensor([value])}, file, export.metadata)
        ready()
        export.publish(staging)


def values(folder):
    config = json.loads((folder / "config.json").read_text())
    return [config["v"], *(each.item() for each in tiny.stored(folder).values())]


@pytest.mark.parametrize("failing", range(7))  # the staging folder, three old files, three new
def test_a_save_that_fails_at_any_move_leaves_the_earlier_model(failing, tmp_path):
    write(export_of(tmp_path, 1), 1)
    rename, calls = Path.rename, iter(range(99))

    def rename_or_fail(source, target):
        if next(calls) == failing:
            raise OSError("Input/output error")
        return rename(source, target)

    with mock.patch.object(Path, "rename", rename_or_fail), pytest.raises(OSError, match="Input/"):
        write(export_of(tmp_path, 2), 2)
    assert values(tmp_path) == [1] * 3
    assert [values(saved) for saved in tmp_path.glob("saved-*")] == [[2] * 3] * bool(failing)


def test_saves_to_one_folder_take_turns(tmp_path):
    rename, staged, paused = Path.rename, threading.Event(), threading.Event()

    def wait_for_first():
        staged.set()
        paused.wait()

    second = threading.Thread(target=write, args=(export_of(tmp_path, 2), 2, wait_for_first))

    def rename_after_pause(source, target):
        if target.name.startswith("model-00002") and not paused.is_set():
            paused.set()
            second.join(1)  # which is long enough for it to finish, if nothing holds it back
        return rename(source, target)

    with mock.patch.object(Path, "rename", rename_after_pause):
        second.start()
        staged.wait()
        write(export_of(tmp_path, 1), 1)
        second.join()
    assert values(tmp_path) == [2] * 3
    assert len(names(tmp_path)) == 3
