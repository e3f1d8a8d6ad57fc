"""States to save, and oracles that do not use the checkpoint code."""

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from pgkit.models.record import sync_params
from pgkit.tensors.model import model_shards
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.models import full_weights, global_batch, train

ROWS, COLUMNS = 12, 5


def whole(value):
    return torch.arange(ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS) + 1000 * value


def rows_of(groups, value):
    """A user's own sharded state dict: this rank's rows of `whole(value)`."""
    rank, size = groups.dp_cp.rank(), groups.dp_cp.size()
    rows = whole(value).chunk(size)[rank].clone()
    return {"table": ShardedTensor.from_rank_offsets("table", rows, (0, rank, size))}


def holds(state, groups, value):
    return state["table"].data.equal(rows_of(groups, value)["table"].data)


def step(model, optimizer, groups, number):
    return train(model, optimizer, groups, [number], lambda n: global_batch(n, ((1, 8),) * 2))


def scheduler_for(optimizer, **overrides):
    settings = {
        "init_lr": 1e-4,
        "max_lr": 1e-3,
        "min_lr": 1e-5,
        "lr_warmup_steps": 1,
        "lr_decay_steps": 8,
        "lr_decay_style": "cosine",
        "start_wd": 0.01,
        "end_wd": 0.1,
        "wd_incr_steps": 8,
        "wd_incr_style": "linear",
    }
    for group in optimizer.param_groups:
        group["min_lr"] = settings["min_lr"]  # it outranks the scheduler's, even as None
    return OptimizerParamScheduler(optimizer, **settings | overrides)


def full_state(model, optimizer, groups):
    """Whole weights, masters and moments, and the step counts.

    Each kind of state is put where the weights are, by Megatron's own copy to the model and its own
    gather, and read from there. A model in 16 bits shows them one byte at a time.
    """
    state = {"weights": _synced_weights(model, groups)}
    inners = inner_optimizers(optimizer)
    stepped = [(inner, p) for inner in inners for g in inner.param_groups for p in g["params"]]
    originals = [p.detach().clone() for _, p in stepped]
    frozen = {s.key for s in model_shards(model, groups) if not s.owner.requires_grad}
    in_fp32 = all(p.dtype == torch.float32 for chunk in model for p in chunk.parameters())

    def gathered(values):
        _show(model, groups, inners, stepped, values)
        return {k: v.float() for k, v in full_weights(model, groups).items() if k not in frozen}

    for name in ("master", "exp_avg", "exp_avg_sq"):
        values = [
            original if name == "master" else inner.optimizer.state[p][name]
            for (inner, p), original in zip(stepped, originals, strict=True)
        ]
        at_once = gathered(values) if in_fp32 else None
        for byte in range(4):
            if in_fp32:
                state[name, byte] = {key: _byte(value, byte) for key, value in at_once.items()}
            else:
                state[name, byte] = gathered([_byte(value, byte) for value in values])
    _show(model, groups, inners, stepped, originals)
    state["steps"] = sorted({int(inner.optimizer.state[p]["step"]) for inner, p in stepped})
    return state


def _byte(value, index):
    return (value.view(torch.int32) >> 8 * index & 255).float()


def _synced_weights(model, groups):
    with groups.activate():
        sync_params(model)
    return full_weights(model, groups)


def _show(model, groups, inners, stepped, values):
    for (_, p), value in zip(stepped, values, strict=True):
        p.detach().copy_(value)
    with groups.activate(), torch.no_grad():
        for inner in inners:
            if hasattr(inner, "_copy_main_params_to_model_params"):
                inner._copy_main_params_to_model_params()
        for chunk in model:
            if chunk.ddp_config.use_distributed_optimizer:
                chunk.start_param_sync(force_sync=True)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()
