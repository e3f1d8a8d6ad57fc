"""Save and load with Megatron's own functions, as its training script and verl's engine do."""

import argparse
import queue
import signal
import sys
from unittest import mock

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer.enums import AttnBackend

from pgkit.models.record import sync_params
from pgkit.upstream.megatron.wrappers import unwrap

BATCH = 4
DP_RESHARDABLE, FULLY_RESHARDABLE = "dp_reshardable", "fully_reshardable"


def metadata_for(form):
    metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    return metadata | ({"distrib_optim_sharding_type": form} if form else {})


def model_state(model, groups, metadata):
    names = ["model"] if len(model) == 1 else [f"model{n}" for n in range(len(model))]
    metadata = metadata | {"dp_cp_group": groups.dp_cp}
    return {
        name: unwrap(chunk).sharded_state_dict(metadata=metadata)
        for name, chunk in zip(names, model, strict=True)
    }


def stock_state(model, optimizer, groups, form):
    """The weights' sharded state dict, and the optimizer's."""
    with groups.activate():
        sync_params(model)
        weights = model_state(model, groups, metadata_for(form))
        state = optimizer.sharded_state_dict(weights, metadata=metadata_for(form))
    return weights, {"optimizer": state}


def save_state(folder, state, groups, form):
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    # Megatron 0.16 would start an interpreter on each rank, only to keep this queue.
    writer = sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async")
    in_process = mock.patch.dict(vars(writer) if writer else {}, _results_queue=queue.Queue())
    with groups.activate(), in_process:
        # In 0.21 that check pickles tensors in a way that torch 2.16 does not read.
        options = {"content_metadata": metadata_for(form), "validate_access_integrity": False}
        dist_checkpointing.save(state, str(folder), **options)


def save_as_the_script(folder, model, optimizer, scheduler, groups, form):
    weights, state = stock_state(model, optimizer, groups, form)
    args = argparse.Namespace(
        global_batch_size=BATCH,
        tensor_model_parallel_size=groups.layout.tp,
        attention_backend=AttnBackend.auto,
        exit_signal=signal.SIGTERM,
    )
    rest = {"args": args, "opt_param_scheduler": scheduler.state_dict(), "iteration": 2}
    save_state(folder, weights | state | rest, groups, form)


def as_grid(tensor):
    """A part of the state in two runs, as Megatron up to 0.15 stored a `flattened_range`."""
    key, flat = tensor.key.replace(".param.", ".fp32_param."), tensor.data.flatten()
    cell, grid = tensor.local_chunk_offset_in_global(), (*tensor.axis_fragmentations, len(flat))
    runs = {0: flat[:5], 5: flat[5:]}
    shaped = {at: run.clone().view(*(1 for _ in cell), -1) for at, run in runs.items()}
    return [
        ShardedTensor(key, run, run.dtype, run.shape, grid, (*cell, at), None, tensor.replica_id)
        for at, run in shaped.items()
    ]


def stock_load(folder, model, optimizer, scheduler, groups):
    with groups.activate():
        metadata = dist_checkpointing.load_content_metadata(str(folder))
        wanted = model_state(model, groups, metadata)
        names = list(wanted)
        state = optimizer.sharded_state_dict(wanted, is_loading=True, metadata=metadata)
        loaded = dist_checkpointing.load(wanted | {"optimizer": state}, str(folder))
        for name, chunk in zip(names, model, strict=True):
            unwrap(chunk).load_state_dict(loaded[name])
        optimizer.load_state_dict(loaded["optimizer"])
        scheduler.load_state_dict(loaded["opt_param_scheduler"])
