import json
import re

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.models.gpt import GPTModel

from pgkit import Layout, ProcessGroupCollection
from pgkit.cli import main
from pgkit.estimate.layouts import _crosses, possible_layouts
from pgkit.estimate.memory import stage_memory
from pgkit.families.blocks import rank_blocks
from pgkit.families.fields import read_architecture
from pgkit.layout.drawing.nodes import spread_of
from pgkit.testing import layouts, run_ranks
from pgkit.training import (
    convert_config,
    get_model,
    get_optimizer,
    gpt_layer_spec,
    gpt_model_kwargs,
    train_step,
)
from pgkit.upstream.megatron.wrappers import flat_buffers, inner_optimizers

LLAMA = {
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN2 = LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 2}
QWEN3_MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "mlp_only_layers": [0, 3],
}
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def storage_bytes(tensors, without=()):
    """The memory behind `tensors`. Views of one buffer count once."""
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    for tensor in without:
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def really_held(hf_config, layout, dtype, distributed):
    groups = ProcessGroupCollection.create(layout)
    groups.rng.seed(1)
    config = convert_config(hf_config, {"dtype": dtype}, groups=groups)

    def provide(vp_stage, **where):
        spec = gpt_layer_spec(config, vp_stage)
        kwargs = gpt_model_kwargs(hf_config)
        return GPTModel(config, spec, vp_stage=vp_stage, **where, **kwargs)

    model = get_model(provide, ddp_config={"use_distributed_optimizer": distributed}, groups=groups)
    optimizer = get_optimizer(model, {"lr": 1e-3})
    tokens = torch.arange(8)[None]
    train_step(model, optimizer, [{"input_ids": tokens, "labels": tokens + 1}] * 2)  # Adam is lazy

    weights = [parameter for chunk in model for parameter in chunk.parameters()]
    adams = [inner.optimizer for inner in inner_optimizers(optimizer)]
    state = [p for adam in adams for group in adam.param_groups for p in group["params"]]
    state += [t for adam in adams for own in adam.state.values() for t in own.values() if t.dim()]
    return groups.pp.rank(), {
        "parameters": sum(weight.numel() for weight in weights),
        "weights": storage_bytes(weights),
        "gradients": storage_bytes(b.grad_data for chunk in model for b in flat_buffers(chunk)),
        "optimizer": storage_bytes(state, without=weights),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hf_config", "layout", "dtype", "distributed"),
    [
        (LLAMA, Layout(4, tp=2, cp=2), "fp32", True),
        (QWEN2, Layout(4, pp=2, vpp=2), "bf16", True),
        (MIXTRAL, Layout(4, ep=2, expt_tp=2), "bf16", False),
        pytest.param(MIXTRAL, Layout(4, ep=2), "bf16", True, marks=pytest.mark.newest),
        (QWEN3_MOE, Layout(4, tp=2, pp=2, expt_tp=1), "bf16", True),
    ],
)
def test_the_estimate_is_what_real_ranks_hold(hf_config, layout, dtype, distributed):
    model, weight_bytes = read_architecture(hf_config), 4 if dtype == "fp32" else 2
    stages = stage_memory(model, layout, weight_bytes, distributed=distributed)
    for stage, held in run_ranks(really_held, 4, hf_config, layout, dtype, distributed):
        estimate = attrs.asdict(stages[stage])
        assert held.pop("parameters") == estimate["parameters"]
        for part, real in held.items():
            # The distributed optimizer pads each parameter to 64 elements and each bucket to 128.
            assert estimate[part] == pytest.approx(real, rel=0.005 if distributed else 0), part


@pytest.mark.parametrize("hf_config", [LLAMA, QWEN2, MIXTRAL, QWEN3_MOE])
def test_every_listed_layout_counts_the_blocks_of_its_ranks(hf_config):
    model = read_architecture(hf_config)
    for layout in possible_layouts(model, {"world_size": 8}):
        for memory, rank in zip(stage_memory(model, layout), layout.group_of("pp", 0), strict=True):
            assert memory.parameters == sum(b.box.numel for b in rank_blocks(model, layout, rank))


def test_the_list_is_complete_and_flags_narrow_it():
    dense = possible_layouts(read_architecture(LLAMA), {"world_size": 12})
    assert [(layout.tp, layout.pp) for layout in dense] == [
        *((1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (2, 3), (4, 1), (4, 3)),
    ]
    moe = possible_layouts(read_architecture(MIXTRAL), {"world_size": 4, "tp": 2, "pp": 2})
    assert [(layout.ep, layout.expt_tp) for layout in moe] == [(1, 1), (1, 2), (2, 1)]


@settings(max_examples=100)
@given(layouts(96), st.sampled_from(["tp", "expt_tp"]), st.integers(1, 24))
def test_the_quick_test_for_crossing_agrees_with_the_groups(layout, role, gpus_per_node):
    crossing = spread_of(layout, role, gpus_per_node).crossing
    assert _crosses(layout, role, gpus_per_node) == bool(crossing)


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    return ["layout", "--model", str(tmp_path)]


def test_llama_3_8b(llama, capsys):
    assert main([*llama, "--world-size", "16", "--pp", "1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    parameters = 8_030_261_248  # as published
    assert found["model"]["parameters"] == parameters
    assert [entry["layout"]["tp"] for entry in found["layouts"]] == [8, 4, 2, 1, 16]
    assert found["layouts"][3]["total"] == parameters * (2 + 4 + 12 / 16)
    assert found["layouts"][4]["crosses_nodes"] == ["tp"]

    assert main([*llama, "--dtype", "float32", "--no-distributed-optimizer", "--pp", "1"]) == 0
    assert re.search(r"\n +1 +1 +8 +29.92 +29.92 +59.83 +119.66", capsys.readouterr().out)
    assert main([*llama, "--limit", "3"]) == 0
    assert "and 7 more" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "Set tp to 1, 2, 4, 8, 16 or 32"),
        ("--ep 2", "the model has none"),
        ("--vpp 32", "pp*vpp = 2*32"),
        ("--dtype bf17", "Did you mean"),
        ("--order tp-xx", "not an axis"),
    ],
)
def test_sizes_that_the_model_cannot_take_get_a_message(llama, capsys, flags, message):
    assert main([*llama, *flags.split()]) == 2
    assert message in capsys.readouterr().err
