"""Drawn trees under drawn layouts equal the unshared step, and transformers on each sample."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from pgkit import Layout, ModuleGroups, ProcessGroupCollection, hf
from pgkit.families.registry import FAMILIES
from pgkit.testing import run_ranks
from pgkit.training import get_optimizer, pack, unpack
from tests.hf import tiny, tiny_vision
from tests.sharing import drawn

RANKS, NO_DROPOUT = 4, {"attention_dropout": 0.0}
WAYS = ({}, {"lora": {"r": 2, "target_modules": "all-linear"}}, {"head": "value"})


def layout_for(family, draw):
    tp, pp, cp = draw.choice([(2, 1, 2), (1, 2, 2), (2, 2, 1), (1, 1, 2), (2, 1, 1), (1, 1, 4)])
    more = {"vpp": 2} if pp > 1 and family in tiny.ALL and draw.random() < 0.5 else {}
    if family in tiny.WITH_EXPERTS or family in tiny.HYBRIDS:
        more |= {"ep": 2, "expt_tp": 1}
    return Layout(RANKS, tp=tp, pp=pp, cp=2 if cp > 2 and family in tiny.HYBRIDS else cp, **more)


def load(folder, groups, **options):
    options |= {"dtype": "fp32", "ddp_config": drawn.WHOLE_GRADIENTS, "progress": False}
    model = hf.from_pretrained(folder, groups=groups, **options)
    return model, get_optimizer(model, drawn.STILL)


def step_family(family, folder, seed):
    draw = random.Random(f"{family} {seed}")
    samples = drawn.samples_of(draw, count=14)
    way = draw.choice(WAYS) if family in tiny.ALL else {}
    recompute = drawn.RECOMPUTE if family in tiny.ALL and draw.random() < 0.5 else {}
    predicting = {"mtp_num_layers": 1} if family == "mimo" else {}
    if "head" in way:
        samples = [{k: v for k, v in each.items() if k != "temperature"} for each in samples]
    with ProcessGroupCollection.create(layout_for(family, draw), timeout=120) as groups:
        fields = recompute | predicting | NO_DROPOUT
        model, optimizer = load(folder, groups, megatron_config=fields, **way)
        batch = pack(samples, 45, groups=groups, share_prefixes=True)
        options = {"loss_fn": drawn.policy_loss, "entropy": "head" not in way}
        values = drawn.assert_sharing_changes_nothing(model, optimizer, batch, **options)
        if "head" in way:
            return [], []
        return samples, unpack([log_probs for log_probs, _ in values], batch, groups=groups)


def for_each(work, cases):
    found = []
    for case in cases:
        try:
            found.append(work(*case))
        except Exception as error:
            error.add_note(f"in {case}")
            raise
    return found


@torch.no_grad()
def log_probs_of(reference, sample):
    logits = reference(sample["input_ids"][None], use_cache=False).logits[0]
    each = (logits / sample["temperature"]).log_softmax(-1)
    return each.gather(1, sample["labels"].clamp(min=0)[:, None])[:, 0] * (sample["labels"] >= 0)


def saved(family, folder):
    """transformers has no MiMo, which is Qwen2 with a layer of multi-token prediction."""
    if family != "mimo":
        (model := tiny.reference(family)).save_pretrained(folder)
        return model
    model = tiny.reference("qwen2", use_sliding_window=False, tie_word_embeddings=False)
    config = model.config.to_dict() | {"model_type": "mimo", "num_nextn_predict_layers": 1}
    own = {name: -each for name, each in model.model.layers[0].state_dict().items()}
    own |= {f"{x}_layernorm.weight": torch.rand(32) for x in ("token", "hidden", "final")}
    own["input_proj.weight"] = torch.randn(32, 64) / 8
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    predicting = {f"model.mtp_layers.0.{name}": each for name, each in own.items()}
    save_file(model.state_dict() | predicting, folder / "model.safetensors")
    return model


def check_families(families, folder, seeds):
    torch.manual_seed(0)
    references = {family: saved(family, folder / family) for family in families}
    cases = [(family, folder / family, seed) for family in families for seed in seeds]
    found, *_ = run_ranks(for_each, RANKS, step_family, cases, timeout=900)
    for (family, *_), (samples, values) in zip(cases, found, strict=True):
        expected = [log_probs_of(references[family], sample) for sample in samples]
        torch.testing.assert_close({family: values}, {family: expected}, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_every_family(tmp_path):
    check_families(FAMILIES, tmp_path, seeds=[0])


@pytest.mark.slow
@pytest.mark.verl_lane
def test_the_layers_that_differ_between_versions(tmp_path):
    check_families(["deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h"], tmp_path, seeds=[1])


def answers_about_images(kind):
    """Three answers to a prompt, then the same text about another image, and a prompt of text."""
    first = tiny_vision.sample(kind, 1, (1, 4, 6), (2, 2, 6))
    other = first | {"pixel_values": first["pixel_values"].flip(-1)}
    prompts = [first, first, first, other, *[tiny_vision.sample(kind, 2)] * 2]
    if kind == "qwen2_5_vl":  # the same frames, at another speed
        prompts.append(first | {"second_per_grid_ts": torch.tensor([3.0])})
    samples = []
    for number, prompt in enumerate(prompts):
        answer = torch.arange(3 + number, 6 + 2 * number)[None]
        more = {"input_ids": answer, "labels": answer, "attention_mask": torch.ones_like(answer)}
        more |= {key: torch.zeros_like(answer) for key in prompt if key.endswith("token_type_ids")}
        longer = {key: torch.cat([prompt[key], value], dim=1) for key, value in more.items()}
        samples.append({key: value.clone() for key, value in prompt.items()} | longer)
    return samples


def step_with_images(kind, folder):
    samples, draw = answers_about_images(kind), random.Random(kind)
    language = Layout(
        4, **draw.choice([{"tp": 2, "cp": 2}, {"pp": 2, "cp": 2}, {"tp": 2, "pp": 2}])
    )
    with ModuleGroups.create({"vision": Layout(2), "language": language}, timeout=120) as groups:
        model, optimizer = load(folder, groups, megatron_config=drawn.RECOMPUTE)
        (batch,) = pack(samples, 999, groups=groups, share_prefixes=True)
        values = drawn.assert_sharing_changes_nothing(model, optimizer, [batch])
        return unpack(values, [batch], groups=groups)


@pytest.mark.slow
def test_every_model_with_images(tmp_path):
    kinds = tiny_vision.MODELS
    references = {k: tiny_vision.saved(tiny_vision.config_of(k), tmp_path / k) for k in kinds}
    cases = [(kind, tmp_path / kind) for kind in kinds]
    found, *_ = run_ranks(for_each, RANKS, step_with_images, cases, timeout=900)
    for kind, values in zip(kinds, found, strict=True):
        with torch.no_grad():
            samples = answers_about_images(kind)
            expected = [tiny_vision.log_probs(references[kind], each)[0] for each in samples]
        torch.testing.assert_close({kind: values}, {kind: expected}, atol=1e-4, rtol=0)
