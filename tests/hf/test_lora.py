"""LoRA against PEFT."""

import copy
import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, ProcessGroupCollection, checkpoint, hf, training
from pgkit.models import lora as lora_module
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from tests.hf import oracle, tiny
from tests.models import OVERLAP, own_share

load = functools.partial(hf.from_pretrained, progress=False)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
OTHER = Layout(pp=2)


def with_adapter(family, kind="CausalLM", base=None, **fields):
    """Neither of its matrices starts at zero."""
    import peft

    base = base or tiny.reference(family, kind, attention_dropout=0.0)
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | fields)
    return peft.get_peft_model(base, config)


def resume_and_merge(model, folder):
    """Take the trained model to OTHER: its adapter by a checkpoint, and merged by a Resharder."""
    if torch.distributed.get_rank() not in OTHER.ranks:
        with Resharder(model, None, target=OTHER, bucket_bytes=20_000) as resharder:
            resharder.run()
        return
    with ProcessGroupCollection.create(OTHER, timeout=60) as others:
        plain = load(folder / "source", groups=others)
        with Resharder(model, plain, bucket_bytes=20_000) as resharder:
            resharder.run()
        resumed = load(folder / "source", groups=others, lora=folder / "adapter")
        state = training.get_optimizer(resumed, oracle.ADAMW)
        assert checkpoint.load_checkpoint(folder / "saves", resumed, state).optimizer_restored
        for each in (resumed, plain):
            found, merged = dict(hf.iter_weights(each)), tiny.stored(folder / "merged")
            torch.testing.assert_close(found, merged, check_device=False)


def train_and_hand_over(layout, folder, options):
    lora_module._CPU_BLOCK = lora_module._GPU_BLOCK = 100
    source, lora = folder / "source", folder / "adapter"
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = load(source, groups=groups, lora=lora, **options)
        tiny.assert_same_bits(dict(hf.iter_weights(model, merge_lora=False)), tiny.stored(lora))
        optimizer = training.get_optimizer(model, oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM})
        for chunk in model:
            assert all(
                ("lora_" in n) == hasattr(p, "main_grad") for n, p in chunk.named_parameters()
            )
        log_probs = training.compute_log_probs(model, oracle.batch(0))
        steps = [
            training.train_step(model, optimizer, own_share(oracle.batch(n), groups))
            for n in range(3)
        ]
        hf.save_pretrained(model, folder / "trained", progress=False)
        hf.save_pretrained(model, folder / "merged", merge_lora=True, progress=False)
        checkpoint.save_checkpoint(folder / "saves", 3, model, optimizer, adapter_only=True)
        resume_and_merge(model, folder)
        with hf.adapter_disabled(model):
            of_base = training.compute_log_probs(model, oracle.batch(0))
            tiny.assert_same_bits(dict(hf.iter_weights(model)), tiny.stored(source))
    return log_probs, of_base, [(step.loss, step.grad_norm) for step in steps]


SOME = {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj"], "use_rslora": True}
SOME |= {"layers_to_transform": [1, 4], "rank_pattern": {"4.self_attn.v_proj": 2}}
BY_PATTERN = SOME | {"layers_to_transform": [1, 3], "layers_pattern": "layers"}
BY_PATTERN |= {"rank_pattern": {"3.self_attn.v_proj": 2}, "alpha_pattern": {"o_proj": 2}}
BY_PATTERN |= {"exclude_modules": ["1.mlp.up_proj"]}
EVERY = {"target_modules": "all-linear"}
OF_EXPERTS = EVERY | {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
SPLIT = {"megatron_config": {"sequence_parallel": True}}


@pytest.mark.parametrize(
    ("family", "fields", "layout", "options"),
    [
        ("qwen2", EVERY, Layout(tp=4), {}),
        slow("gemma3_text", SOME, Layout(tp=2, pp=2, vpp=2), SPLIT),
        slow("phi3", EVERY, Layout(4, tp=2), {"ddp_config": OVERLAP}),
        slow("qwen3_next", EVERY, Layout(tp=2, cp=2, ep=2), {}),
        slow("deepseek_v3", EVERY, Layout(tp=2, pp=2, ep=2, expt_tp=1), {}),
        ("gpt_oss", OF_EXPERTS, Layout(4, ep=2), {}),
        slow("mixtral", {"target_modules": ["k_proj", "w2"]}, Layout(4, tp=2), {}),
        slow("qwen3", BY_PATTERN, Layout(pp=2, vpp=2, cp=2), {}),
        slow("qwen3", BY_PATTERN, Layout(tp=2, cp=2), SPLIT),
    ],
    ids=lambda value: str(value) if isinstance(value, str | Layout) else "",
)
def test_it_equals_peft(family, fields, layout, options, tmp_path):
    import peft

    # Two layers have every kind, but for Qwen2's, and three are uneven on two stages.
    layers = 5 if "layers_to_transform" in fields else 2 + (layout.pp > 1 or family == "qwen2")
    base = tiny.reference(family, attention_dropout=0.0, num_hidden_layers=layers)
    base.save_pretrained(tmp_path / "source")
    reference = with_adapter(family, base=copy.deepcopy(base), **fields)
    reference.save_pretrained(tmp_path / "adapter")
    ranks = run_ranks(train_and_hand_over, 4, layout, tmp_path, options)
    expected = (
        oracle.log_probs(reference, 0),
        oracle.log_probs(base, 0),
        oracle.three_steps(reference),
    )
    torch.testing.assert_close(ranks, [expected] * 4, atol=1e-4, rtol=1e-5)
    trained = peft.PeftModel.from_pretrained(base, tmp_path / "trained")
    torch.testing.assert_close(trained.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    merged = tiny.reload(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, trained.merge_and_unload().state_dict(), atol=1e-5, rtol=0)
    (saved,) = (tmp_path / "saves").glob("iter_*")
    stored = (
        torch.distributed.checkpoint.FileSystemReader(saved).read_metadata().state_dict_metadata
    )
    assert not [key for key in stored if key.endswith("weight")]


def fresh_adapters(source, target, lora):
    found = []
    for layout in (Layout(tp=2, ep=2, expt_tp=1), Layout(pp=2)):
        with ProcessGroupCollection.create(layout) as groups:
            groups.rng.seed(7)
            model = load(source, groups=groups, lora=lora, dtype="bf16")
            found.append(dict(hf.iter_weights(model, merge_lora=False)))
            listed = [
                (m.name, m.shape, m.dtype) for m in hf.weight_metadata(model, merge_lora=False)
            ]
            assert listed == [(name, each.shape, each.dtype) for name, each in found[-1].items()]
            assert not training.train_step(
                model, training.get_optimizer(model, {"lr": 0.1}), [tiny.BATCH]
            ).skipped
            hf.save_pretrained(model, target, progress=False)
    tiny.assert_same_bits(*found)
    return found[0]


@pytest.mark.parametrize("modules", ["all-linear", r".*\.(q|down)_proj", ["gate_proj", "up_proj"]])
@pytest.mark.slow
def test_one_seed_gives_one_adapter_with_pefts_names_and_shapes(modules, tmp_path):
    tiny.reference("qwen3_moe").save_pretrained(tmp_path / "source")
    with_adapter("qwen3_moe", target_modules=modules).save_pretrained(tmp_path / "peft")
    lora = {"r": "3", "lora_alpha": "5", "target_modules": modules, "use_dora": "false"}
    found = run_ranks(fresh_adapters, 2, tmp_path / "source", tmp_path / "own", lora)[0]
    expected = tiny.stored(tmp_path / "peft")
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in expected.items()}
    assert all(tensor.any() == ("lora_A" in name) for name, tensor in found.items())
    assert all(tensor.any() for tensor in tiny.stored(tmp_path / "own").values())


def refusals(folder):
    named = {
        "use_dora=True": {"use_dora": True},
        "bias='all'": {"bias": "all"},
        "Did you mean 'lora_alpha'": {"lora_alph": 2},
        "modules_to_save": {"modules_to_save": ["norm"]},
        "init_lora_weights='pissa'": {"init_lora_weights": "pissa"},
        "names lm_head": {"target_modules": ["q_proj", "lm_head"]},
        "target_modules names lm_head": {"target_modules": ".*(q_proj|lm_head)"},
        "o_proj.weight, and": {
            "target_modules": ["q_proj"],
            "target_parameters": ["o_proj.weight"],
        },
        "match nothing": {"target_modules": ["query"]},
        "no regular expression": {"target_modules": "("},
        "gate_proj without up_proj": {"target_modules": ["gate_proj"]},
        "experts together": {"target_modules": ["experts.0.down_proj"]},
        "lora_dropout=0.1": EVERY | {"lora_dropout": 0.1},
        "needs a head": {"task_type": "SEQ_CLS"},
    }
    with ProcessGroupCollection.create(Layout(pp=2)) as groups:
        for message, lora in named.items():
            with pytest.raises(ConfigError, match=message):
                load(folder / "source", groups=groups, lora=lora)
        with pytest.raises(hf.PretrainedError, match="an adapter for each expert"):
            load(folder / "source", groups=groups, lora=folder)
        plain, adapted = (load(folder / "source", groups=groups, lora=x) for x in (None, {}))
        with pytest.raises(ConfigError, match="no adapter"), hf.adapter_disabled(plain):
            pass
        checkpoint.save_checkpoint(folder / "saves", 1, adapted, adapter_only=True)
        with pytest.raises(ConfigError, match="of a LoRA model"):
            checkpoint.load_checkpoint(folder / "saves", plain)
        with pytest.raises(ConfigError, match="holds an adapter"):
            hf.save_pretrained(adapted, folder, merge_lora=True)
        louder = load(folder / "source", groups=groups, lora={"lora_alpha": 64})
        with pytest.raises(checkpoint.CheckpointError, match=r"lora_alpha=8.* the model has 64"):
            checkpoint.load_checkpoint(folder / "saves", louder)
        moving = {"megatron_config": {"moe_router_bias_update_rate": 0.02}}
        with pytest.raises(ConfigError, match="would change the base"):
            load(folder / "biased", groups=groups, lora={}, **moving)
        hf.save_pretrained(adapted, folder / "usual", dtype="bf16", generation_config={"top_k": 3})


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    import peft

    tiny.reference("qwen3_moe").save_pretrained(tmp_path / "source")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"target_modules": ["down_proj"]}))
    apart = "base_model.model.model.layers.1.mlp.experts.0.down_proj.lora_A.weight"
    save_file({apart: torch.ones(8, 12)}, tmp_path / "adapter_model.safetensors")
    tiny.reference("glm4_moe").save_pretrained(tmp_path / "biased")
    run_ranks(refusals, 2, tmp_path)
    peft.PeftModel.from_pretrained(tiny.reference("qwen3_moe"), usual := tmp_path / "usual")
    assert {tensor.dtype for tensor in tiny.stored(usual).values()} == {torch.bfloat16}
    assert json.loads((usual / "generation_config.json").read_text()) == {"top_k": 3}


def through_pgkit(folder):
    with ProcessGroupCollection.create(Layout()) as groups:
        model = load(folder / "source", groups=groups, lora=folder / "adapter")
        hf.save_pretrained(model, folder / "again", progress=False)
        return training.compute_log_probs(model, oracle.batch(0))


def test_an_adapter_of_a_multimodal_model_goes_both_ways(tmp_path):
    import peft
    import transformers

    text = tiny.reference("gemma3_text", attention_dropout=0.0)
    tiny.multimodal_gemma(text.config).save_pretrained(tmp_path / "source")
    base = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "source")
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(base(), lora).eval()).save_pretrained(tmp_path / "adapter")
    (found,) = run_ranks(through_pgkit, 1, tmp_path)
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "again")
    expected = [oracle.log_probs(each, 0) for each in (adapted, again)]
    torch.testing.assert_close([found] * 2, expected, atol=1e-4, rtol=0)
    assert (found[0] - oracle.log_probs(base(), 0)[0]).abs().max() > 1e-2


def losses_with_dropout(source):
    lora = EVERY | {"lora_dropout": 0.5, "init_lora_weights": False}
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        model = load(source, groups=groups, lora=lora)
        optimizer = training.get_optimizer(model, {"lr": 1e-2})
        quiet = [training.compute_log_probs(model, [tiny.BATCH])[0] for _ in range(2)]
        noisy = [training.forward_backward(model, optimizer, [tiny.BATCH]).loss for _ in range(2)]
        assert quiet[0].equal(quiet[1])
        assert noisy[0] != noisy[1]
        training.optimizer_step(model, optimizer)
        return {name: p.detach() for name, p in model[0].named_parameters() if p.requires_grad}


@pytest.mark.newest
def test_dropout_acts_in_training_and_leaves_the_ranks_one_adapter(tmp_path):
    tiny.reference("llama", attention_dropout=0.0).save_pretrained(tmp_path)
    tiny.assert_same_bits(*run_ranks(losses_with_dropout, 2, tmp_path))


def under_autocast(folder):
    with ProcessGroupCollection.create(Layout()) as groups:
        model = load(folder / "source", groups=groups, lora=folder / "adapter")
        merged = dict(hf.iter_weights(model))
        with torch.autocast(groups.device.type, torch.bfloat16):
            tiny.assert_same_bits(dict(hf.iter_weights(model)), merged)
            return training.compute_log_probs(model, oracle.batch(0))


def test_autocast_rounds_the_forward_pass_and_not_the_merged_weights(tmp_path):
    tiny.reference("qwen2", attention_dropout=0.0).save_pretrained(tmp_path / "source")
    (reference := with_adapter("qwen2", **EVERY)).save_pretrained(tmp_path / "adapter")
    (found,) = run_ranks(under_autocast, 1, tmp_path)
    exact = oracle.log_probs(reference, 0)[0]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = oracle.log_probs(reference, 0)[0].float()
    assert 0 < (found[0].cpu() - exact).norm() < 2 * (rounded - exact).norm()
