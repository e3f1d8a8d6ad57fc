"""Programs with loops, layers and groups of their own. `python by_hand.py WAY TP` runs one."""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import mpu, tensor_parallel
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig


def rows(step, seed=0):
    return torch.randn(4, 2, 8, generator=torch.Generator().manual_seed(step + 100 * seed))


class Pair(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2)
        config.use_cpu_initialization = True
        how = {"config": config, "init_method": torch.nn.init.normal_, "tp_group": group}
        how |= {"bias": False, "skip_bias_add": False}
        self.up = tensor_parallel.ColumnParallelLinear(8, 16, **how)
        self.down = tensor_parallel.RowParallelLinear(16, 8, input_is_parallel=True, **how)

    def forward(self, rows):
        return self.down(torch.nn.functional.dropout(self.up(rows)[0].tanh()))[0]


def loop(way="sound", tp=2, steps=2):
    """`way` says how it goes astray."""
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    mpu.initialize_model_parallel(tp)
    group = mpu.get_tensor_model_parallel_group()
    model = Pair(group).cuda().bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        batch = rows(step, group.size() if way == "data by layout" else 0).bfloat16()
        for _ in range(group.size() if way == "microbatches by layout" else 1):
            model(batch).square().mean().backward()
        if way == "fails" or (way == "fails alone" and group.size() == 1):
            raise ValueError("out of luck")
        if way == "clips its own part":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if way == "no step":
            return
        if way == "no optimizer":
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
            continue
        optimizer.step()
        if way == "saves":
            print("step", step)
            torch.save(model.state_dict(), os.environ["SAVED"])


def without_megatron():
    dist.init_process_group("nccl")
    model = torch.nn.Linear(8, 8)
    model(rows(0)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def on_a_grid():
    """It never initializes `mpu`."""
    dist.init_process_group("nccl")
    grid = HyperCommGrid([2, 1, dist.get_world_size() // 2, 1], ["tp", "cp", "dp", "pp"])
    groups = ProcessGroupCollection(**{axis: grid.create_pg(axis) for axis in grid.dim_names})
    groups.embd = None
    torch.manual_seed(0)
    ranks = {"tp_rank": groups.tp.rank(), "ep_rank": 0, "etp_rank": 0}
    tensor_parallel.model_parallel_cuda_manual_seed(0, **ranks)
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2)
    config.tensor_model_parallel_size = 2
    model = GPTModel(
        config,
        get_gpt_layer_with_transformer_engine_spec(),
        16,
        4,
        post_process=False,
        pg_collection=groups,
    )
    tokens = torch.arange(8).view(2, 4)
    (model(tokens, tokens % 4, None) * rows(0)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def own_pipeline():
    """Each stage numbers its layers from 0."""
    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(1, 2)
    pp, rank = mpu.get_pipeline_model_parallel_group(), dist.get_rank()
    stage = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4 // pp.size())))
    given, behind = rows(0), rows(1)
    if pp.rank():
        dist.recv(given, rank - 1)
    output = stage(given.requires_grad_())
    if pp.rank() < pp.size() - 1:
        dist.send(output.detach(), rank + 1)
        dist.recv(behind, rank + 1)
    output.backward(behind)
    if pp.rank():
        dist.send(given.grad, rank - 1)
    torch.optim.SGD(stage.parameters(), 0.1).step()


if __name__ == "__main__":
    loop(sys.argv[1], int(sys.argv[2]), steps=10**9)
