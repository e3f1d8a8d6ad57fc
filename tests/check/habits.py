"""One small program, in the habits of other libraries. `ways` says which it has."""

import copy
import dataclasses
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml
from megatron.core import mpu
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor


class Mixer(nn.Module):
    """It splits its heads by hand."""

    def __init__(self, tp, ways):
        super().__init__()
        self.ways = ways
        generator = torch.Generator().manual_seed(mpu.get_tensor_model_parallel_rank())
        self.up = nn.Parameter(torch.randn(16 // tp, 8, generator=generator) / 3)
        self.down = nn.Parameter(torch.randn(8, 16 // tp, generator=generator) / 3)
        if "marked" in ways:
            for axis, weight in enumerate((self.up, self.down)):
                vars(weight).update(tensor_model_parallel=True, partition_dim=axis)

    def forward(self, rows):
        heads = F.linear(copy_to_tensor_model_parallel_region(rows), self.up)
        heads = heads.unflatten(-1, (-1, 4)).transpose(1, 2)
        rate = 0.1 if "attention dropout" in self.ways else 0.0
        heads = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=rate)
        rows = F.linear(heads.transpose(1, 2).flatten(2), self.down)
        return rows if "no sum" in self.ways else reduce_from_tensor_model_parallel_region(rows)


class Net(nn.Module):
    def __init__(self, tp, ways):
        super().__init__()
        self.ways = ways
        self.norm, self.mixer, self.head = nn.LayerNorm(8), Mixer(tp, ways), nn.Linear(8, 8)
        self.unused = nn.Linear(8, 8) if "unused" in ways else None

    def forward(self, rows):
        for _ in range(2):
            rows = rows + self.mixer(self.norm(rows))
        if "noise" in self.ways:
            rows = rows + torch.randn_like(rows)
        return Output(self.head(rows)) if "dataclass" in self.ways else {"hidden": self.head(rows)}


def train(*ways):
    dist.init_process_group("nccl")
    tp = 1 if "no tp" in ways else 2
    if "yaml" in ways:
        tp = yaml.safe_load("parallel: {tp_size: 2}")["parallel"]["tp_size"]
    if "environment" in ways:
        tp = int(os.getenv("TENSOR_PARALLEL_SIZE", "2"))
    mpu.initialize_model_parallel(tp)
    if not {"constant", "yaml", "environment"}.intersection(ways):
        tp = mpu.get_tensor_model_parallel_world_size()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if "bf16" in ways else torch.float32
    net = model = Net(tp, ways).to(dtype)
    torch.randn(8 // tp)  # as a split layer draws
    teacher = copy.deepcopy(net).requires_grad_(False)
    teacher.mixer.ways = ["no sum"] if "no sum in the teacher" in ways else []
    if "ddp" in ways:
        model = nn.parallel.DistributedDataParallel(
            net, process_group=mpu.get_data_parallel_group()
        )
    scale = nn.Parameter(torch.ones(8))
    optimizer = torch.optim.AdamW([*model.parameters(), scale])
    data = TensorDataset(torch.randn(16, 4, 8, generator=torch.Generator().manual_seed(1)))
    sampler = DistributedSampler(
        data, mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank()
    )
    if "evaluates" in ways:
        with torch.inference_mode():
            model(torch.randn(1, 4, 8))
    loader = DataLoader(data, 2, sampler=sampler, num_workers=int("workers" in ways))
    for number, (rows,) in enumerate(loader):
        rows = wanted = rows.to("cuda", dtype)
        if "teacher" in ways:
            with torch.no_grad():
                wanted = teacher(rows * 2)["hidden"]
        output = model(rows)
        hidden = output.hidden if "dataclass" in ways else output["hidden"]
        if "loose" in ways:
            hidden = hidden * scale
        F.mse_loss(hidden, wanted).backward()
        if number % 2:
            if "loose one is summed" in ways:
                dist.all_reduce(scale.grad, group=mpu.get_tensor_model_parallel_group())
            optimizer.step()
            optimizer.zero_grad()


def stages_under_one_name():
    """Each stage has a fixed share of the layers, so the reference has half the model."""
    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(1, 2)
    torch.manual_seed(dist.get_rank())
    stage = nn.Linear(8, 8)
    stage(torch.ones(2, 8)).sum().backward()
    torch.optim.SGD(stage.parameters()).step()


class Experts(nn.Module):
    """Its weights are stacked, and say nothing of their split. All ranks have the same rows."""

    def __init__(self, group):
        super().__init__()
        whole = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0))
        self.weight = nn.Parameter(whole.chunk(group.size())[group.rank()].clone())
        self.group = group

    def forward(self, rows):
        return reduce_from_tensor_model_parallel_region((rows @ self.weight).sum(0), self.group)


def own_experts():
    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(expert_model_parallel_size=2)
    model = Experts(mpu.get_expert_model_parallel_group())
    model(torch.ones(2, 8)).square().sum().backward()
    torch.optim.SGD(model.parameters()).step()
