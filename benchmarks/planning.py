"""How a checkpoint's CPU time grows from 12 to 48 layers of 128 experts, with optimizer state.

The weights are tiny, so the time goes to the keys and chunks, which are a real model's.
"""

import gc
import tempfile
import time
from pathlib import Path

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch.distributed.checkpoint import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from benchmarks.table import Row, print_table
from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.checkpoint.targets import ShardsPlanner
from pgkit.tensors.model import model_shards
from pgkit.tensors.optimizer import optimizer_shards
from pgkit.testing import run_ranks
from pgkit.training import get_model, gpt_layer_spec

SMALL, LARGE, EXPERTS = 12, 48, 128


def build(layers, groups):
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=160,  # more than the experts, as in every real model
        num_attention_heads=2,
        kv_channels=4,
        num_moe_experts=EXPERTS,
        ffn_hidden_size=2,
        gated_linear_unit=True,
        add_bias_linear=False,
    )

    def provide(**stage):
        return GPTModel(config, gpt_layer_spec(config), 32, 32, **stage)

    model = get_model(provide, wrap_with_ddp=False, groups=groups)
    return model, torch.optim.AdamW(model[0].parameters())


def cpu_seconds(call, *args):
    gc.collect()
    start = time.process_time()
    call(*args)
    return time.process_time() - start


def plan(reader, weights, state):
    planner = ShardsPlanner(reader, strict=True)
    planner.add_weights(weights, from_masters=False)
    planner.add_optimizer_state(state)
    assert len(planner.reads()) == len(weights) + len(state)


def plan_with_torch(reader, weights):
    for key in {shard.key for shard in weights}:
        boxes = [shard.box for shard in weights if shard.key == key]
        chunks = [ChunkStorageMetadata(torch.Size(b.offset), torch.Size(b.shape)) for b in boxes]
        create_read_items_for_chunk_list(key, reader.tensors[key], chunks)


def on_rank(layers):
    with ProcessGroupCollection.create(Layout(1)) as groups, tempfile.TemporaryDirectory() as root:
        model, optimizer = build(layers, groups)
        seconds = {"save": cpu_seconds(save_checkpoint, root, 1, model, optimizer)}
        seconds["load"] = cpu_seconds(load_checkpoint, root, model, optimizer)
        reader = CheckingReader(next(Path(root).glob("iter_*")))
        weights = model_shards(model, groups)
        state = optimizer_shards(optimizer, weights)
        seconds["plan a load"] = cpu_seconds(plan, reader, weights, state)
        if layers == SMALL:  # torch's would take many minutes for the large one
            seconds["weights"] = cpu_seconds(plan, reader, weights, [])
            seconds["torch"] = cpu_seconds(plan_with_torch, reader, weights)
        return seconds, len(weights) + len(state)


def measure() -> list[Row]:
    (small, _), (large, chunks) = (run_ranks(on_rank, 1, n, timeout=900)[0] for n in (SMALL, LARGE))
    scale = LARGE // SMALL
    linear = f"{scale} x the time for {SMALL} layers"
    rows = [
        Row(f"{what}, {chunks:,} chunks", "CPU s", seconds, linear, scale * small[what])
        for what, seconds in large.items()
    ]
    what = f"plan a load, {SMALL} layers' weights"
    return [*rows, Row(what, "CPU s", small["weights"], "torch's planner", small["torch"])]


if __name__ == "__main__":
    print_table({"planning": measure()})
