"""Files as models' makers publish them: quantised, in mixed precision, or with further parts."""

import copy
import functools
import json
import logging

import pytest
import torch
from safetensors.torch import save_file

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.families.settings import read_settings
from pgkit.testing import RankError, run_ranks
from tests.hf import oracle, tiny

load = functools.partial(hf.from_pretrained, progress=False)


def published(folder, family, change, **fields):
    """Save a tiny model, with its tensors and its config changed by `change`."""
    tiny.reference(family, attention_dropout=0.0, **fields).save_pretrained(folder / "plain")
    tensors, config = (
        tiny.stored(folder / "plain"),
        json.loads((folder / "plain/config.json").read_text()),
    )
    tensors, config = change(tensors, config)
    names, files = sorted(tensors), ("a.safetensors", "b.safetensors")
    for number, file in enumerate(files):  # so that scales lie apart from their values
        save_file({name: tensors[name].contiguous() for name in names[number::2]}, folder / file)
    index = {"weight_map": {name: files[number % 2] for number, name in enumerate(names)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def exported(layout, folder, megatron_config=None, train=False):
    notes = []
    logging.getLogger("pgkit.hf").addFilter(lambda record: notes.append(record.getMessage()))
    with ProcessGroupCollection.create(layout, timeout=60) as groups:
        model = load(folder, groups=groups, megatron_config=megatron_config)
        hf.save_pretrained(model, folder / "target", progress=False)
        listed = {each.name: (each.shape, each.dtype) for each in hf.weight_metadata(model)}
        assert listed == {k: (v.shape, v.dtype) for k, v in tiny.stored(folder / "target").items()}
        if train:
            optimizer = training.get_optimizer(model, {"lr": 1e-2})
            step = training.train_step(model, optimizer, oracle.batch(0))
            return step.loss, step.grad_norm, step.metrics
    return " ".join(notes)


def test_block_scaled_fp8_is_dequantised_and_fp32_tensors_stay_so(tmp_path):
    expected, block = {}, (5, 7)  # which divides no size, and no rank's part

    def quantise(tensors, config):
        for name, tensor in list(tensors.items()):
            wide = name.endswith("bias") or name == "model.layers.1.mlp.gate.weight"
            tensors[name] = expected[name] = tensor if wide else tensor.bfloat16()
            if "_proj" in name:
                scales = torch.rand(
                    *(-(-n // each) for n, each in zip(tensor.shape, block, strict=True))
                )
                tensors |= {name: tensor.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
                spread = torch.kron(scales, torch.ones(block))[: len(tensor), : tensor.size(1)]
                expected[name] = (tensors[name].float() * spread).bfloat16()
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
        return tensors, config | {
            "quantization_config": fp8,
            "dtype": "bfloat16",
            "model_type": "kimi_k2",
        }

    published(tmp_path, "deepseek_v3", quantise)
    run_ranks(exported, 4, Layout(tp=4, ep=2, expt_tp=2), tmp_path, None, True)
    tiny.assert_same_bits(tiny.stored(tmp_path / "target"), expected)
    assert not hasattr(tiny.reload(tmp_path / "target").config, "quantization_config")


def test_mxfp4_is_dequantised_as_transformers_does(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = {}

    def quantise(tensors, config):
        expected.update({name: tensor.bfloat16() for name, tensor in tensors.items()})
        tensors = dict(expected)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales)
        del config["dtype"]
        return tensors, config | {"quantization_config": {"quant_method": "mxfp4"}}

    published(tmp_path, "gpt_oss", quantise, intermediate_size=64)
    run_ranks(exported, 2, Layout(tp=2, ep=2, expt_tp=1), tmp_path)
    tiny.assert_same_bits(tiny.stored(tmp_path / "target"), expected)


@pytest.mark.parametrize(
    ("family", "whole", "prefix", "vision"),
    [
        ("gemma3_text", "gemma3", "language_model.model.", "vision_tower.patch.weight"),
        ("qwen3_5_text", "qwen3_5", "model.language_model.", "model.visual.patch.weight"),
    ],
)
def test_the_text_part_of_a_multimodal_model_loads(family, whole, prefix, vision, tmp_path):
    def wrap(tensors, config):
        tensors = {prefix + name.removeprefix("model."): each for name, each in tensors.items()}
        return tensors | {vision: torch.ones(2)}, {"model_type": whole, "text_config": config}

    published(tmp_path, family, wrap)
    assert vision in run_ranks(exported, 2, Layout(pp=2), tmp_path)[0]
    logits = (tiny.expected_logits(tiny.reload(tmp_path / name)) for name in ("target", "plain"))
    assert torch.equal(*logits)


OF_DEEPSEEK = ("enorm", "hnorm", "shared_head.norm", "eh_proj")
OF_QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")


@torch.no_grad()
def deepseeks_prediction_loss(model, tensors, prefix):
    """transformers has no such layer, so a copy of the decoder is cut down to one."""
    of_token, of_hidden, last, joined = (tensors[f"{prefix}{name}.weight"] for name in OF_DEEPSEEK)
    ahead, losses = copy.deepcopy(model), []
    ahead.model.layers = ahead.model.layers[3:4]
    ahead.model.norm.weight.copy_(last)
    for parameter in ahead.model.layers.state_dict().values():
        parameter += 0.01
    norm = functools.partial(torch.nn.functional.rms_norm, eps=model.config.rms_norm_eps)
    for each, (_, places) in zip(oracle.batch(0), oracle.SEQUENCES, strict=True):
        for row, start, stop in places:
            ids, labels = (each[key][row, None, start:stop] for key in ("input_ids", "labels"))
            hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
            tokens = model.model.embed_tokens(ids[:, 1:])
            both = torch.cat([norm(tokens, [32], of_token), norm(hidden, [32], of_hidden)], -1)
            logits = ahead(inputs_embeds=both @ joined.T, use_cache=False).logits
            losses.append(-logits.log_softmax(-1).gather(-1, labels[:, 1:, None]).flatten())
    return torch.cat(losses).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layer", "outer", "names"),
    [
        ("deepseek_v3", "model.layers.5.", "model.layers.5.", OF_DEEPSEEK),
        ("qwen3_next", "mtp.layers.0.", "mtp.", OF_QWEN),
    ],
)
def test_prediction_layers_are_skipped_with_a_note_or_loaded(family, layer, outer, names, tmp_path):
    def extend(tensors, config):
        last = {
            k.removeprefix("model.layers.3."): v for k, v in tensors.items() if ".layers.3." in k
        }
        tensors |= {layer + name: tensor + 0.01 for name, tensor in last.items()}
        tensors |= {f"{outer}{name}.weight": torch.rand(32) for name in names[:3]}
        tensors[f"{outer}{names[3]}.weight"] = torch.randn(32, 64) / 5
        if family == "deepseek_v3":
            tensors[f"{outer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{outer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        return tensors, config

    tensors, asked = published(tmp_path, family, extend), {"mtp_num_layers": 1}
    assert f"Skipped {outer}" in run_ranks(exported, 1, Layout(), tmp_path)[0]
    tiny.assert_same_bits(tiny.stored(tmp_path / "target"), tiny.stored(tmp_path / "plain"))
    written = json.loads((tmp_path / "target/config.json").read_text())
    assert not written.get("num_nextn_predict_layers")
    (expected,) = run_ranks(exported, 1, Layout(), tmp_path, asked, True)
    found = run_ranks(exported, 4, Layout(tp=2, pp=2, ep=2, expt_tp=1), tmp_path, asked, True)
    assert expected[2]["mtp_loss"] > 0
    if family == "deepseek_v3":
        by_hand = deepseeks_prediction_loss(tiny.reload(tmp_path / "plain"), tensors, outer)
        assert expected[2]["mtp_loss"] == pytest.approx(by_hand, rel=1e-5)
    torch.testing.assert_close(found, [expected] * 4, rtol=1e-5, atol=0)
    tiny.assert_same_bits(tiny.stored(tmp_path / "target"), tensors)


def test_surplus_decoder_layers_are_not_taken_for_prediction_layers(tmp_path):
    published(tmp_path, "deepseek_v3", lambda t, config: (t, config | {"num_hidden_layers": 2}))
    with pytest.raises(RankError, match=r"has unexpected tensors: model\.layers\.2\."):
        run_ranks(exported, 1, Layout(), tmp_path)


def test_a_tensor_that_is_rounded_is_named(tmp_path):
    def narrow(tensors, config):
        wide = {"model.norm.weight": tensors["model.norm.weight"]}
        return {k: v.bfloat16() for k, v in tensors.items()} | wide, config | {"dtype": "bfloat16"}

    published(tmp_path, "llama", narrow)
    assert "Rounded model.norm.weight to" in run_ranks(exported, 1, Layout(), tmp_path)[0]


def test_nulls_and_older_spellings_mean_what_they_mean_to_transformers():
    def config_of(family, **fields):
        return tiny.reference(family).config.to_dict() | {"rope_parameters": None} | fields

    unscaled = config_of("gpt_oss", rope_scaling=None, transformers_version="5.0.0")
    assert read_settings(unscaled).yarn
    assert not read_settings(unscaled | {"transformers_version": "4.57.0"}).yarn
    with pytest.raises(ConfigError, match="rope_interleave=None"):
        read_settings(config_of("deepseek_v3", rope_interleave=None))
    scaled = {"sliding_attention": {"type": "linear", "factor": 4}}
    with pytest.raises(ConfigError, match=r"sliding_attention\.type='linear'"):
        read_settings(config_of("gemma3_text", rope_parameters=scaled))


def test_a_reward_model_of_a_text_part_is_exported_under_the_text_class(tmp_path):
    reference = tiny.reference("gemma3_text", "SequenceClassification", num_labels=1)
    reference.save_pretrained(tmp_path)
    run_ranks(exported, 1, Layout(), tmp_path)
    written = json.loads((tmp_path / "target/config.json").read_text())
    assert written["architectures"] == [type(reference).__name__]
