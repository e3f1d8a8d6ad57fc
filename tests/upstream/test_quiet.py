"""A correct program prints its own warnings, and of upstream's only those to act on."""

import subprocess
import sys

import pytest

from pgkit.upstream.megatron.versions import MEGATRON

SCRIPT = """
import sys, warnings, torch, torch.distributed as dist
from pgkit import Layout, ProcessGroupCollection, checkpoint, training
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
with ProcessGroupCollection.create(Layout(tp=2, ep=2, expt_tp=1)) as groups:
    config = TransformerConfig(
        num_layers=1, hidden_size=16, num_attention_heads=2,
        num_moe_experts=2, moe_ffn_hidden_size=16,
        add_bias_linear=False, moe_token_dispatcher_type="alltoall", sequence_parallel=True,
        tensor_model_parallel_size=2, expert_model_parallel_size=2, expert_tensor_parallel_size=1,
    )
    model = training.get_model(
        lambda **chunk: GPTModel(config, training.gpt_layer_spec(config), 64, 64, **chunk),
        groups=groups,
    )
    with groups.activate():
        GPTModel(config, training.gpt_layer_spec(config), 64, 64, pg_collection=groups)
    optimizer = training.get_optimizer(model, {"lr": 1e-3})
    tokens = torch.arange(8)[None]
    training.train_step(model, optimizer, [{"input_ids": tokens, "labels": tokens + 1}])
    checkpoint.save_checkpoint(f"{sys.argv[1]}/saved", 1, model, optimizer)
    checkpoint.load_checkpoint(f"{sys.argv[1]}/saved", model, optimizer)
    warnings.warn("the user's own")
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.patches
def test_a_plain_training_script_prints_only_its_own_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = ([sys.executable, "-c", SCRIPT, tmp_path, rank] for rank in "01")
    ranks = [subprocess.Popen(each, stderr=subprocess.PIPE, text=True) for each in commands]
    try:
        printed = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for rank, text in enumerate(printed):
        deprecations = int(rank == 0 and MEGATRON >= (0, 19))  # Megatron logs it on one rank
        assert text.count("GPTModel IS DEPRECATED") == deprecations, text
        assert len(text.splitlines()) == 1 + deprecations, text
        assert text.endswith("UserWarning: the user's own\n"), text


@pytest.mark.slow
def test_importing_leaves_no_filter_behind():
    check = """
import warnings, torch, pgkit.training
assert not [each for each in warnings.filters if "Apex" in str(each)], warnings.filters
"""
    subprocess.run([sys.executable, "-c", check], check=True, timeout=200)
