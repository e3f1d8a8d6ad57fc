"""pgkit's Transformer Engine path against transformers and PEFT, in one launch of four ranks."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from pgkit import Layout
from tests.hf import oracle, tiny
from tests.hf.test_lora import OF_EXPERTS, with_adapter
from tests.hf.test_prediction_layers import add_prediction_layer

pytestmark = pytest.mark.slow
SITE = Path(__file__).parents[2] / "simulated_gpu" / "site"
# Heads of a size that the fused kernels take.
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "attention_dropout": 0.0}
LATENT = {"num_key_value_heads": 4, "qk_nope_head_dim": 12, "v_head_dim": 8}
GROUPED, PERMUTE = "moe_grouped_gemm", "moe_permute_fusion"
ROPE, SWIGLU = "apply_rope_fusion", "bias_activation_fusion"
DENSE, EXPERTS = {ROPE, SWIGLU}, {GROUPED, PERMUTE, ROPE, SWIGLU}
RING, TORCH = ["p2p", "p2p"], [None, None]
# No token's choice of experts is so close that fp16 would change it.
# name: the fields that differ from tiny's, the defaults that are on, and each layer's exchange
MODELS = {
    "llama": ({}, DENSE, RING),
    "mistral": ({"head_dim": 8}, {ROPE}, ["a2a", "a2a"]),
    "qwen2": ({"max_window_layers": 1}, {SWIGLU}, ["p2p", "all_gather"]),
    "qwen3": ({}, DENSE, RING),
    "smollm3": ({}, DENSE, ["p2p", "all_gather"]),
    "phi3": ({"rope_scaling": None}, DENSE, ["all_gather", "all_gather"]),
    "phi3 LongRoPE": ({}, {SWIGLU}, TORCH),
    "mixtral": ({}, EXPERTS, ["all_gather", "all_gather"]),
    "qwen2_moe": ({"use_sliding_window": False, "num_experts_per_tok": 2}, EXPERTS, RING),
    "qwen3_moe": ({"mlp_only_layers": [0]}, EXPERTS, ["all_gather", "all_gather"]),
    "olmoe": ({}, EXPERTS, RING),
    "glm4_moe": ({}, EXPERTS, RING),
    "deepseek_v3": (LATENT, EXPERTS - {ROPE}, RING),
    "deepseek_v3 without a query rank": (LATENT | {"q_lora_rank": None}, EXPERTS - {ROPE}, RING),
    "glm4_moe_lite": (LATENT | {"v_head_dim": 16}, EXPERTS - {ROPE}, RING),
    "gpt_oss": ({"num_key_value_heads": 4}, {GROUPED, PERMUTE}, ["a2a", "a2a"]),
    # These get torch's layers, with the fusions.
    "gemma3_text": ({}, {ROPE}, TORCH),
    "qwen3_next": ({}, EXPERTS - {GROUPED}, TORCH),
    "qwen3_5_text": ({}, DENSE, TORCH),
    "qwen3_5_moe_text": ({}, EXPERTS - {GROUPED}, TORCH),
}
MODELS = {
    name: row for name, row in MODELS.items() if name.split()[0] in transformers.CONFIG_MAPPING
}
ON_TORCHS_LAYERS = ("gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# fp32 has no fused attention, so the engine's runs in fp16, which rounds less than bf16.
TOLERANCES = {"fp32": 256 * torch.finfo().eps, "fp16": 16 * torch.finfo(torch.float16).eps}
STEPS = [(name, dtype, None) for name in MODELS for dtype in TOLERANCES]
STEPS += [("mixtral", "fp16", "an_older_engine")]
STEPS += [("gpt_oss", "fp16", "no_backend"), ("deepseek_v3", "fp16", "only_the_unfused_backend")]
LOSS_SCALE = 128  # as on the ranks
CROSSING, ADAPTED = ("deepseek_v3", "gpt_oss"), "qwen3_moe"


def reference(name):
    """With weights that fp16 holds exactly."""
    model = tiny.reference(name.split()[0], **SMALL | MODELS[name][0])
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half())
    return model


def adapted():
    return with_adapter(ADAPTED, base=reference(ADAPTED), **OF_EXPERTS)


def layout_of(name, dtype):
    sizes = {"tp": 2, "cp": 2 if dtype == "fp16" else 1}
    if name.split()[0] in tiny.WITH_EXPERTS:
        sizes |= {"ep": 2, "expt_tp": 1 if name == "gpt_oss" or dtype == "fp16" else 2}
    return Layout(4, **sizes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    for name in MODELS:
        reference(name).save_pretrained(folder / name)
    adapted().save_pretrained(folder / "adapter")
    reference("glm4_moe").save_pretrained(folder / "predicting")
    add_prediction_layer(folder / "predicting")
    return folder


@pytest.fixture(scope="module")
def found(folder):
    calls = {
        (name, dtype, why): ("backward", folder / name, layout_of(name, dtype), dtype, why)
        for name, dtype, why in STEPS
    }
    calls |= {name: ("crossing", folder / name, folder / f"{name} saves") for name in CROSSING}
    calls["lora"] = ("with_lora", folder / ADAPTED, folder / "adapter", folder / "merged")
    calls["prediction"] = ("with_prediction", folder / "predicting")
    calls |= {name: (name,) for name in ("own_configs", "refusals")}
    torch.save(calls, folder / "calls.pt")
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.on_a_gpu.launch", folder],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(SITE), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "found.pt", weights_only=False)


def has_engine_layers(described):
    ours, theirs = ({f"{prefix}RowParallelLinear"} & described["parts"] for prefix in ("", "TE"))
    assert not (ours and theirs)
    return bool(theirs)


def gradients_of(model, folder):
    """Under the names of its files. It also returns the loss and the gradients' norm."""
    loss = oracle.language_loss(model, 0).float()
    (loss * LOSS_SCALE).backward()
    holder = copy.deepcopy(model).float()
    for own, parameter in zip(holder.parameters(), model.parameters(), strict=True):
        own.data.copy_(0 if parameter.grad is None else parameter.grad).div_(LOSS_SCALE)
    holder.save_pretrained(folder)
    norm = torch.nn.utils.get_total_norm(list(holder.parameters()))
    return tiny.stored(folder), (loss.item(), norm.item())


def test_every_family_is_here():
    assert {name.split()[0] for name in MODELS} >= tiny.ALL.keys() & {*transformers.CONFIG_MAPPING}


@pytest.mark.parametrize(("name", "dtype", "circumstance"), STEPS)
def test_loss_and_gradients_equal_those_of_transformers(found, name, dtype, circumstance, tmp_path):
    own, (_, defaults, exchanges) = found[name, dtype, circumstance], MODELS[name]
    assert own["on"] == defaults
    assert has_engine_layers(own) == (name not in ON_TORCHS_LAYERS)
    assert ("TEGroupedMLP" in own["parts"]) == (GROUPED in defaults)
    by_torch = dtype == "fp32" or circumstance == "an_older_engine" or exchanges == TORCH
    assert own["exchanges"] == (TORCH if by_torch else exchanges)
    assert ("TEDotProductAttention" in own["parts"]) != by_torch
    assert "math" not in own["kernels"]

    gradients, step = gradients_of(reference(name), tmp_path)
    assert own["step"] == pytest.approx(step, rel=TOLERANCES[dtype])
    assert own["gradients"].keys() == gradients.keys()
    # Terms that cancel, as in a router's bias, magnify rounding in transformers' own fp16 too.
    rounded = gradients
    if dtype == "fp16":
        rounded, _ = gradients_of(reference(name).half(), tmp_path / "fp16")
    for key, expected in gradients.items():
        error, theirs = ((each[key] - expected).norm() for each in (own["gradients"], rounded))
        assert error <= max(TOLERANCES[dtype] * expected.norm(), 2 * theirs), key


@pytest.mark.parametrize("name", CROSSING)
def test_fused_adam_resumes_on_torchs_layers_and_back_then_exports(found, folder, name):
    steps, kinds, optimizers = found[name]
    assert [has_engine_layers(each) for each in kinds] == [True, False, True]
    assert optimizers == {"FusedAdam"}
    torch.testing.assert_close(
        steps, oracle.three_steps(model := reference(name)), atol=1e-4, rtol=0
    )
    trained = tiny.reload(folder / f"{name} saves" / "export")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_lora_on_dense_layers_and_experts_equals_peft(found, folder):
    steps, described = found["lora"]
    assert not has_engine_layers(described)
    assert described["on"] == EXPERTS
    torch.testing.assert_close(steps, oracle.three_steps(model := adapted()), atol=1e-4, rtol=0)
    merged, expected = tiny.reload(folder / "merged"), model.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_prediction_layers_equal_torchs(found):
    (step, parts), (expected, plain_parts) = found["prediction"]
    assert {"TEGroupedMLP", "TEColumnParallelLinear"} <= parts - plain_parts
    assert step == pytest.approx(expected, rel=TOLERANCES["fp32"])


def test_a_config_of_the_users_own_is_kept_and_one_seed_gives_one_model(found):
    values, kinds, warnings = found["own_configs"]
    assert [has_engine_layers(each) for each in kinds] == [True, False, True]
    assert ["TEGroupedMLP" in each["parts"] for each in kinds] == [False, False, True]
    assert warnings.count("one by one") == 1
    torch.testing.assert_close(values, [values[1]] * 3, atol=1e-4, rtol=0)


def test_what_the_engine_cannot_do_is_refused(found):
    """The ranks hold the assertions."""
    assert found["refusals"]
