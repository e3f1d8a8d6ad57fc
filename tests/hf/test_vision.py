"""Whole multimodal models against transformers, which gets each sample alone."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, LayoutError, ModuleGroups, ProcessGroupCollection, hf
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.cli import main
from pgkit.families.multimodal import text_config
from pgkit.hf.vision.joining import read_joint
from pgkit.testing import run_ranks
from pgkit.training import compute_log_probs, get_optimizer, pack, train_step, unpack
from tests.hf import oracle, tiny, tiny_vision

pytestmark = pytest.mark.warm("transformers")
ADAMW = oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
APART = {"vision": Layout(ranks=[0, 1]), "language": Layout(ranks=[2, 3], pp=2)}
PROCESSOR = {"preprocessor_config.json": "{}", "tokenizer.json": "[]", "chat_template.jinja": "x"}
NESTED = ("model.language_model.", "model.visual.", "lm_head.")
MAKERS_NAMES = {
    "qwen2_5_vl": ("model.embed_tokens.", "model.layers.", "model.norm.", "visual."),
    "gemma3": ("language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."),
}


def load(folder, groups, **options):
    return hf.from_pretrained(folder, groups=groups, progress=False, **{"dtype": "fp32"} | options)


def without_batch_axis(sample):
    per_token = ("input_ids", "labels", "attention_mask", "mm_token_type_ids", "token_type_ids")
    return {key: value[0] if key in per_token else value for key, value in sample.items()}


def train_everywhere(kind, folder):
    source, found = folder / "source", {}

    def train(name, model, optimizer, batch_of, steps=range(3)):
        for step in steps:
            if name == "shared" and step == 2:
                save_checkpoint(folder / "checkpoints", 2, model, optimizer)
            result = train_step(model, optimizer, batch_of(tiny_vision.samples(kind, step)))
            found.setdefault(name, []).append((result.loss, result.grad_norm))
        hf.save_pretrained(model, folder / name, progress=False)

    with ProcessGroupCollection.create(Layout(tp=2, pp=2), timeout=120) as groups:
        model = load(source, groups, vision=True, megatron_config=RECOMPUTE)
        optimizer = get_optimizer(model, ADAMW)
        train("shared", model, optimizer, lambda given: pack(given, 50, groups=groups))
        save_checkpoint(folder / "checkpoints", 3, model)

    language = Layout(4, cp=2, ep=2 if "moe" in kind else 1)
    with ModuleGroups.create({"vision": Layout(3), "language": language}, timeout=120) as groups:
        model = load(source, groups)

        def packed(given):
            return pack(map(without_batch_axis, given), 64, groups=groups)

        train("context", model, get_optimizer(model, ADAMW), packed)

    with ModuleGroups.create(APART, timeout=120) as groups:
        model = load(source, groups)
        optimizer = get_optimizer(model, ADAMW)

        def unpacked(given):
            return given if groups["language"] else []

        train("apart", model, optimizer, unpacked)
        load_checkpoint(folder / "checkpoints", model, optimizer, iteration=2)
        train("resumed", model, optimizer, unpacked, [2])
        weights = dict(hf.iter_weights(model))
        assert [each.name for each in hf.weight_metadata(model)] == list(weights)
        tiny.assert_same_bits(weights, tiny.stored(folder / "resumed"))
    return found


def put_inputs_first(folder):
    """Qwen3-VL's experts as its makers store them, which transformers 5 does not."""
    tensors = tiny.stored(folder)
    for name, tensor in tensors.items():
        if name.endswith(("gate_up_proj", "experts.down_proj")):
            inputs = 32 if name.endswith("gate_up_proj") else 12
            tensors[name] = (tensor if tensor.size(1) == inputs else tensor.mT).contiguous()
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")


def for_each(work, cases):
    """A launch's ranks import the towers' code, which takes longer than a case does."""
    return {name: work(name, *arguments) for name, arguments in cases.items()}


@pytest.mark.slow
def test_they_train_resume_and_export_as_in_transformers(tmp_path):
    references, kinds = {}, tiny_vision.MODELS
    for kind in kinds:
        source = tmp_path / kind / "source"
        references[kind] = tiny_vision.saved(tiny_vision.config_of(kind), source)
        if kind == "qwen3_vl_moe":
            put_inputs_first(source)
        for name, text in PROCESSOR.items():
            (source / name).write_text(text)
    cases = {kind: [tmp_path / kind] for kind in kinds}
    by_rank = run_ranks(for_each, 4, train_everywhere, cases, timeout=900)
    for kind, reference in references.items():
        compare(kind, reference, [found[kind] for found in by_rank], tmp_path / kind)


def compare(kind, reference, by_rank, tmp_path):
    steps = oracle.three_steps(reference, tiny_vision.loss)
    expected = dict.fromkeys(("shared", "context", "apart"), steps) | {"resumed": steps[2:]}
    torch.testing.assert_close(by_rank, [expected] * 4, atol=1e-4, rtol=0)
    for name in expected:
        trained = tiny_vision.reload(tmp_path / name)
        torch.testing.assert_close(trained.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    with torch.no_grad():  # with the config as it was written
        losses = [tiny_vision.loss(model, 3) for model in (trained, reference)]
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)

    written = tiny.stored(tmp_path / "shared")
    assert all(name.startswith(MAKERS_NAMES.get(kind, NESTED)) for name in written)
    for name, tensor in tiny.stored(tmp_path / "source").items() if kind == "qwen3_vl_moe" else ():
        assert ".experts." not in name or written[name].shape == tensor.shape
    assert main(["export", str(tmp_path / "checkpoints"), str(tmp_path / "offline")]) == 0
    tiny.assert_same_bits(tiny.stored(tmp_path / "offline"), written)
    for folder in (tmp_path / "shared", tmp_path / "offline"):
        assert {name: (folder / name).read_text() for name in PROCESSOR} == PROCESSOR
    configs = (tmp_path / name / "config.json" for name in ("shared", "offline"))
    assert len({file.read_text() for file in configs}) == 1


@pytest.mark.parametrize("kind", [kind for kind in tiny_vision.MODELS if kind != "gemma3"])
def test_at_the_published_size_each_frequency_turns_by_the_axis_of_transformers(kind):
    """The slow frequencies hardly show in a tiny model's loss."""
    import transformers

    config = transformers.AutoConfig.for_model(**tiny_vision.published(kind))
    config.text_config.num_hidden_layers = config.vision_config.depth = 0
    config.text_config.layer_types = []
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    rotary = type(model.language_model.rotary_emb)(config.text_config)
    _, sines = rotary(torch.ones(1), torch.eye(3, dtype=torch.long)[:, None])
    joint = read_joint(text_config(tiny_vision.published(kind)))
    assert joint.adapt.keywords["axes"] * 2 == sines[0].argmax(0).tolist()


def padded_rows(given):
    """As a processor gives several samples at once, padded on the left."""
    longest, batch = max(each["input_ids"].size(1) for each in given), {}
    for key in {key for each in given for key in each}:
        values = [each[key] for each in given if key in each]
        if key in given[1]:  # which has no image
            values = [torch.nn.functional.pad(v, (longest - v.size(1), 0)) for v in values]
        batch[key] = torch.cat(values)
    return batch


def score(_kind, folder, given):
    with ProcessGroupCollection.create(Layout(cp=2), timeout=120) as groups:
        model = load(folder, groups, vision=True, megatron_config=RECOMPUTE)
        hf.save_pretrained(model, folder / "export", progress=False)
        microbatches = pack(given, 200, groups=groups)
        packed = unpack(compute_log_probs(model, microbatches), microbatches, groups=groups)
        (rows,) = compute_log_probs(model, [batch := padded_rows(given)])
        (alone,) = compute_log_probs(model, given[:1])
        norm = train_step(model, get_optimizer(model, ADAMW), microbatches).grad_norm
    scores = torch.cat(packed).cpu(), rows.cpu()[batch["attention_mask"] == 1], alone[0].cpu()
    return *scores, norm


def scored_by_transformers(kind, tmp_path):
    """The files and the config are as transformers saves them, and Qwen's rotary is YaRN's."""
    config = tiny_vision.config_of(kind)
    text = config.get("text_config", config)
    if sections := text["rope_scaling"].get("mrope_section"):
        text["rope_scaling"] = {"mrope_section": sections, "rope_type": "yarn", "factor": 4.0}
        text["rope_scaling"] |= {"original_max_position_embeddings": 32}
        text["max_position_embeddings"] = 128
    reference = tiny_vision.saved(config, tmp_path)
    reference.save_pretrained(tmp_path)
    given = tiny_vision.samples(kind, 0)
    is_exact = Version(version("transformers")) >= Version("5.27")  # older ones round the seconds
    if kind == "qwen2_5_vl" and is_exact:  # a long video, with 1.6 positions between its frames
        given[3] = tiny_vision.sample(kind, 0, (5, 2, 4))
        given[3]["second_per_grid_ts"] = torch.tensor([0.8])
    each = [tiny_vision.log_probs(reference, sample)[0] for sample in given]
    (scores := torch.cat(each)).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1).item()
    return given, (scores, scores, each[0], norm)


@pytest.mark.newest
def test_each_token_is_scored_alike_in_any_microbatch(tmp_path):
    cases, expected = {}, {}
    for kind in ("qwen2_5_vl", "qwen3_vl_moe", "gemma3"):
        given, expected[kind] = scored_by_transformers(kind, tmp_path / kind)
        cases[kind] = tmp_path / kind, given
    found = run_ranks(for_each, 2, score, cases, timeout=600)
    torch.testing.assert_close(found, [expected] * 2, atol=1e-4, rtol=0)
    for kind, (folder, given) in cases.items():
        again = tiny_vision.log_probs(tiny_vision.reload(folder / "export"), given[0])[0]
        torch.testing.assert_close(again, expected[kind][2], atol=1e-5, rtol=0)
        written = json.loads((folder / "export" / "config.json").read_text())
        tied = written.get("text_config", written).get("tie_word_embeddings", True)
        assert tied == (kind != "qwen3_vl_moe")  # where transformers 4 reads it


def adapt(folder, given):
    layouts = {"vision": Layout(ranks=[0]), "language": Layout(ranks=[1])}
    with ModuleGroups.create(layouts, timeout=120) as groups:
        model = load(folder / "base", groups, lora={"r": 2, "target_modules": ["q_proj", "v_proj"]})
        batch = given if groups["language"] else []
        train_step(model, get_optimizer(model, ADAMW), batch)
        hf.save_pretrained(model, folder / "adapter", progress=False)
        hf.save_pretrained(model, folder / "merged", merge_lora=True, progress=False)
        again = load(folder / "base", groups, lora=folder / "adapter", dtype="bf16")
        found = compute_log_probs(model, batch), compute_log_probs(again, batch)
        if (tower := again.encoders["vision"]) is not None:
            tower.multi_modal_projector.mm_soft_emb_norm.weight.add_(1)
        with pytest.raises(ConfigError, match=r"no place for the tower's \S*mm_soft_emb_norm"):
            hf.save_pretrained(again, folder / "adapter", progress=False)
        with hf.adapter_disabled(model):
            return *found, compute_log_probs(model, batch)


def test_an_adapter_loads_in_peft_onto_the_whole_model(tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny_vision.saved(tiny_vision.config_of("gemma3"), tmp_path / "base")
    given = tiny_vision.samples("gemma3", 0)[:1]
    (found,), (rounded,), (off,) = run_ranks(adapt, 2, tmp_path, given, timeout=600)[1]
    torch.testing.assert_close(off.cpu(), tiny_vision.log_probs(base, given[0]), atol=1e-4, rtol=0)
    assert not torch.allclose(found.cpu(), tiny_vision.log_probs(base, given[0]), atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    for model in (adapted, tiny_vision.reload(tmp_path / "merged")):
        expected = tiny_vision.log_probs(model, given[0])
        torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(rounded, found, atol=0.3, rtol=0)


def refuse(folder):
    config = json.loads((folder / "config.json").read_text())
    tower = config["vision_config"]
    layouts = {"vision": Layout(ranks=[0]), "language": Layout(ranks=[1])}
    with ModuleGroups.create(layouts, timeout=120) as groups:
        for change, named in (
            ({"model_type": "llava"}, "model_type='llava' does not load with a vision tower"),
            ({"image_token_id": 61}, "image_token_id=61"),
            ({"vision_config": tower | {"out_hidden_size": 16}}, "out_hidden_size=16"),
            ({"vision_config": tower | {"depth": 3}}, "lacks visual.blocks.2"),
            ({"vision_config": tower | {"depth": 1}}, r"unexpected tensors: \S*visual.blocks.1"),
            ({"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}}, "mrope_section="),
        ):
            with pytest.raises((ConfigError, hf.PretrainedError), match=named):
                load(folder, groups, hf_config=config | change)
        for name, value in {"head": "value", "vision": False}.items():
            with pytest.raises(ConfigError, match=f"{name}={value!r}"):
                load(folder, groups, **{name: value})

        model, good = load(folder, groups), tiny_vision.samples("qwen2_5_vl", 0)
        optimizer, first = get_optimizer(model, ADAMW), good[0]
        grids, types = first["image_grid_thw"], first["mm_token_type_ids"]
        for change, named in (
            ({"image_grid_thw": grids.flip(0)}, "[Ss]ample 1"),
            ({"image_grid_thw": grids[:1]}, "28 patches"),
            ({"pixel_values": first["pixel_values"][:, :6]}, r"ends in \[24\]"),
            ({"mm_token_type_ids": types.roll(1)}, "mm_token_type_ids of sample 1"),
        ):
            with pytest.raises(ConfigError, match=named):
                train_step(model, optimizer, pack([good[1], first | change], 99, groups=groups))
        assert train_step(model, optimizer, pack(good, 99, groups=groups)).loss > 0
    with (
        ModuleGroups.create({"images": Layout(2), "language": Layout(2)}) as groups,
        pytest.raises(LayoutError, match="Name them"),
    ):
        load(folder, groups)
    with ProcessGroupCollection.create(Layout(2)) as groups:
        with pytest.raises(ConfigError, match="vision=True"):
            load(folder, groups)
        for forgotten in (good, [first], [without_batch_axis(first)]):
            with pytest.raises(ConfigError, match="vision=True"):
                pack(forgotten, 99, groups=groups)


@pytest.mark.slow
def test_what_does_not_fit_is_refused_by_name_on_every_rank(tmp_path):
    tiny_vision.saved(tiny_vision.config_of("qwen2_5_vl"), tmp_path)
    run_ranks(refuse, 2, tmp_path, timeout=600)


@pytest.mark.slow
def test_the_example_learns_to_name_colours(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "finetune_on_images.py"
    command = [sys.executable, example, tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert printed.returncode == 0, printed.stderr
    answers = [f"The {name} image is {name}." for name in ("red", "green", "blue")]
    assert printed.stdout.splitlines()[-3:] == answers
