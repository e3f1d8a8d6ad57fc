import json
import subprocess
import sys

import pytest
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from megatron.core.models.gpt import GPTModel

from pgkit import ConfigError, Layout, LayoutError, ProcessGroupCollection
from pgkit.families.blocks import rank_blocks
from pgkit.families.fields import read_architecture
from pgkit.reshard import Resharder, plan_reshard
from pgkit.tensors.model import model_shards
from pgkit.tensors.transfer.exchange import block_of
from pgkit.testing import layouts, run_ranks
from pgkit.training import convert_config, get_model, gpt_layer_spec, gpt_model_kwargs

LLAMA_405B = {
    "model_type": "llama",
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PARAMETERS_405B = 405_853_388_800  # as published with the model's weights
TRAINER = Layout(1024, tp=8, pp=16)
TINY = {
    "num_hidden_layers": 9,  # divides by no pipeline
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,  # fewer than TP 4
    "head_dim": 8,
    "vocab_size": 67,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": {"attention_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 12, "mlp_only_layers": [0, 4]},
}


def tiny(family):
    return {"model_type": family, **TINY, **CONFIGS[family]}


def build(hf_config, groups, dtype):
    config = convert_config(hf_config, {"param_dtype": dtype}, groups=groups)

    def provide(**chunk):
        spec = gpt_layer_spec(config, chunk["vp_stage"])
        return GPTModel(config, spec, **gpt_model_kwargs(hf_config), **chunk)

    return get_model(provide, wrap_with_ddp=False, groups=groups)


def check_against_real_models(config, source_layout, target_layout):
    rank, create = dist.get_rank(), ProcessGroupCollection.create
    plan = plan_reshard(config, source_layout, target_layout, dtype="fp32", target_dtype="bf16")
    cost = plan.ranks[rank]
    with create(source_layout) as source, create(target_layout) as target:
        built = build(config, source, "fp32"), build(config, target, "bf16")
        for model, groups, dtype, nbytes in (
            (built[0], source, "fp32", cost.source_bytes),
            (built[1], target, "bf16", cost.target_bytes),
        ):
            real = set(map(block_of, model_shards(model, groups)))
            planned = set(rank_blocks(read_architecture(config), groups.layout, rank, dtype))
            assert real == planned, (real - planned, planned - real)
            assert nbytes == sum(p.nbytes for chunk in model for p in chunk.parameters())
        with Resharder(*built) as resharder:
            assert resharder.sent_bytes == cost.sent_bytes
            assert resharder.received_bytes == cost.received_bytes


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
@settings(max_examples=3, phases=[Phase.generate])  # shrinking would start ranks for minutes
@given(data=st.data())
def test_the_plan_is_that_of_real_models(family, data):
    experts = ["ep", "expt_tp"] if "num_local_experts" in CONFIGS[family] else []
    drawn = layouts(world_size=4, vary=["tp", "pp", "vpp", "ranks", "order", *experts])
    drawn = drawn.filter(lambda layout: layout.dp < 4 or layout.ep > 1)
    run_ranks(check_against_real_models, 4, tiny(family), data.draw(drawn), data.draw(drawn))


@pytest.mark.slow
@pytest.mark.newest
def test_the_plan_is_that_of_real_models_with_everything_on():
    sides = Layout(4, pp=2, vpp=2, ep=2), Layout(4, tp=4, ep=2, expt_tp=2)
    run_ranks(check_against_real_models, 4, tiny("qwen3_moe"), *sides)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tp": 16}, {"tp": 8, "pp": 2}], ids=str)
def test_405b_to_separate_ranks(sizes):
    plan = plan_reshard(LLAMA_405B, TRAINER, Layout(ranks=range(1024, 1040), **sizes))
    trainers = [plan.ranks[rank] for rank in range(1024)]
    rollouts = [plan.ranks[rank] for rank in range(1024, 1040)]
    norms = (2 * 126 + 1) * 16384  # on every TP rank
    whole = 2 * (PARAMETERS_405B + (sizes["tp"] - 1) * norms)
    assert sum(cost.target_bytes for cost in rollouts) == whole
    assert all(cost.received_bytes == cost.target_bytes for cost in rollouts)
    assert sum(cost.sent_bytes for cost in trainers) == whole
    assert all(cost.sent_bytes == pytest.approx(cost.source_bytes / 8, 1e-3) for cost in trainers)
    assert {cost.buffer_bytes for cost in plan.ranks.values()} == {2 * 256 * 2**20}
    assert str(plan).splitlines()[-1].split()[:2] == ["received", "16"]


def test_nothing_moves_between_equal_layouts():
    plan = plan_reshard(tiny("mixtral"), Layout(8, tp=2, ep=2), Layout(8, tp=2, ep=2))
    assert {(c.sent_bytes, c.received_bytes, c.buffer_bytes) for c in plan.ranks.values()} == {
        (0, 0, 0)
    }


def test_planning_from_a_path_loads_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny("llama")))
    code = (
        "import sys; from pgkit import Layout; from pgkit.reshard import plan_reshard\n"
        "print(plan_reshard(sys.argv[1], Layout(tp=2), Layout(pp=2)))\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], check=True, capture_output=True)
    assert done.stdout.decode().strip() == str(
        plan_reshard(tiny("llama"), Layout(tp=2), Layout(pp=2))
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": Layout(tp=3)}, LayoutError, "tp=3 does not fit.*1, 2, 4"),
        ({"source": {"tp": 2}}, LayoutError, "source=.* is not a Layout"),
        ({"source": Layout(2**20)}, LayoutError, "at most 65536"),
        ({"dtype": "bf61"}, ConfigError, "'bf61' is not a dtype"),
        ({"bucket_bytes": "1GB"}, ConfigError, "bucket_bytes='1GB'"),
        ({"config": tiny("mixtral") | {"num_local_experts": 2**20}}, ConfigError, "the limit is"),
        (
            {
                "config": tiny("mixtral") | {"num_local_experts": 2**13, "num_hidden_layers": 32},
                "source": Layout(tp=4),
            },
            ConfigError,
            "different shards",
        ),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    good = {"config": tiny("llama"), "source": Layout(tp=2), "target": Layout(pp=2)}
    with pytest.raises(error, match=message):
        plan_reshard(**good | arguments)
