"""Published configs with only their sizes shrunk, beside tensors in their makers' form."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from pgkit import Layout, ProcessGroupCollection, hf, training
from pgkit.testing import run_ranks
from tests.families.test_published import PUBLISHED
from tests.hf import oracle, tiny
from tests.hf.test_published_files import OF_DEEPSEEK, OF_QWEN, load

pytestmark = pytest.mark.newest
SIZES = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "moe_intermediate_size": 12}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "num_experts": 10}
# With the published epsilon, narrower heads magnify rounding beyond 1e-4 in transformers itself.
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
QWEN |= {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 20, "eos_token_id": 1}
GLM = {"num_key_value_heads": 4, "n_routed_experts": 6, "q_lora_rank": 12, "kv_lora_rank": 16}
GLM |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
GLM |= {"pad_token_id": 1, "eos_token_id": [1, 2]}


def apart(tensors):
    """With tensors of its own for each expert."""
    found = {}
    for name, tensor in tensors.items():
        if not (fused := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)):
            found[name] = tensor
        for expert, matrix in enumerate(tensor if fused else ()):
            kinds = fused[2].split("_")
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                found[f"{fused[1]}.{expert}.{kind}_proj.weight"] = part
    return found


def prediction_layer(tensors, layer, outer, names):
    last = {k: v for k, v in apart(tensors).items() if k.startswith("model.layers.1.")}
    found = {k.replace("model.layers.1.", layer): v + 0.01 for k, v in last.items()}
    found |= {f"{outer}{name}.weight": torch.rand(32) for name in names[:3]}
    return found | {f"{outer}{names[3]}.weight": torch.randn(32, 64) / 5}


def as_qwen_has_them(tensors):
    """The files, and the export. The decoder's experts are fused, but not those that predict."""
    ahead = prediction_layer(tensors, "mtp.layers.0.", "mtp.", OF_QWEN)
    nested = {k.replace("model.", "model.language_model."): v for k, v in tensors.items()}
    return nested | ahead | {"model.visual.pos_embed.weight": torch.ones(2)}, apart(tensors) | ahead


def as_glm_has_them(tensors):
    layer = "model.layers.2."
    found = apart(tensors) | prediction_layer(tensors, layer, layer, OF_DEEPSEEK)
    found[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    found[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"]
    return found, found


def train_and_predict(folder):
    with ProcessGroupCollection.create(Layout(tp=2, ep=2, expt_tp=1), timeout=60) as groups:
        model = load(folder, groups=groups, dtype="fp32")
        optimizer = training.get_optimizer(model, oracle.ADAMW | {"max_grad_norm": oracle.MAX_NORM})
        steps = [training.train_step(model, optimizer, oracle.batch(n)) for n in range(3)]
        hf.save_pretrained(model, folder / "trained", progress=False)
        model = load(folder, groups=groups, megatron_config={"mtp_num_layers": 1})
        hf.save_pretrained(model, folder / "predicting", progress=False)
        optimizer = training.get_optimizer(model, oracle.ADAMW)
        assert training.train_step(model, optimizer, oracle.batch(0)).metrics["mtp_loss"] > 0
    return [(step.loss, step.grad_norm) for step in steps]


@pytest.mark.parametrize(
    ("name", "sizes", "form"),
    [
        ("Qwen--Qwen3.5-35B-A3B", QWEN, as_qwen_has_them),
        ("zai-org--GLM-4.7-Flash", GLM, as_glm_has_them),
    ],
    ids=["qwen3_5_moe", "glm4_moe_lite"],
)
def test_it_loads_trains_and_exports(name, sizes, form, tmp_path):
    import transformers

    config = json.loads((PUBLISHED / f"{name}.json").read_text())
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {config['model_type']}")
    text = config.get("text_config", config)
    text |= {field: size for field, size in (SIZES | sizes).items() if field in text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    described = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    drawn = transformers.AutoModelForCausalLM.from_config(described, dtype=torch.float32)
    wide = ("e_score_correction_bias", "A_log", "linear_attn.norm.weight")
    files, exported = (
        {k: v.to(torch.float32 if k.endswith(wide) else torch.bfloat16) for k, v in each.items()}
        for each in form(tiny.randomised(drawn).state_dict())
    )
    save_file({k: v.clone() for k, v in files.items()}, tmp_path / "model.safetensors")

    found = run_ranks(train_and_predict, 2, tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, config=described, dtype=torch.float32, attn_implementation="eager"
    )
    expected = oracle.three_steps(tiny.with_eager_experts(reference))
    torch.testing.assert_close(found, [expected] * 2, atol=1e-4, rtol=0)
    trained = tiny.reload(tmp_path / "trained")
    torch.testing.assert_close(trained.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    logits = map(tiny.expected_logits, (trained, reference))  # with the config as it was written
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
    tiny.assert_same_bits(tiny.stored(tmp_path / "predicting"), exported)
