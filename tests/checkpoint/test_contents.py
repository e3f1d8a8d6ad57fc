"""The kinds of state that go into a checkpoint."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.transformer import MegatronModule
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.training import (
    get_model,
    get_optimizer,
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
)
from pgkit.upstream.megatron.optimizers import grad_scalers
from tests.checkpoint.helpers import assert_identical, full_state, scheduler_for, step
from tests.models import BF16, MOE, build, full_weights, provider, tiny_config
from tests.witness.runs import SHAPES, start


@pytest.mark.ranks(2)
@pytest.mark.parametrize("pass_optimizer", [True, False])
def test_masters_follow_weights_that_were_saved_alone(tmp_path, pass_optimizer):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        source, its_optimizer = build(groups, **BF16)
        save_checkpoint(tmp_path, 0, source)
        model, optimizer = build(groups, seed=8, **BF16)
        loaded = load_checkpoint(
            tmp_path, model, optimizer if pass_optimizer else None, weights_only=True
        )
        assert not loaded.optimizer_restored
        assert step(model, optimizer, groups, 0) == step(source, its_optimizer, groups, 0)
        assert_identical(full_weights(model, groups), full_weights(source, groups))


@pytest.mark.ranks(4)
def test_every_element_has_one_writer_under_expert_tp_2(tmp_path):
    with ProcessGroupCollection.create(Layout(4, expt_tp=2)) as groups:
        model, optimizer = build(groups, **MOE)
        folder = save_checkpoint(tmp_path, 0, model, optimizer).path
        weights = full_weights(model, groups)
    index = FileSystemReader(folder).read_metadata()
    for key, weight in weights.items():
        for name in (key, f"optimizer.state.exp_avg.{key}"):
            writers = torch.zeros(weight.shape)
            for chunk in index.state_dict_metadata[name].chunks:
                spans = zip(chunk.offsets, chunk.sizes, strict=True)
                writers[tuple(slice(start, start + size) for start, size in spans)] += 1
            assert (writers == 1).all(), name
    on_disk = sum(path.stat().st_size for path in folder.glob("*.distcp"))
    # The index lists master weights under a second name too, for Megatron's optimizer.
    stored = {(at.relative_path, at.offset): at.length for at in index.storage_data.values()}
    assert on_disk == sum(stored.values())


class Annex(MegatronModule):
    """A parameter, a buffer and extra state, declared by the default `sharded_state_dict`."""

    def __init__(self, config, tp_group, value):
        super().__init__(config)
        self.tp_group, self.notes = tp_group, {"value": value}
        self.scale = torch.nn.Parameter(torch.full((3,), value), requires_grad=False)
        self.register_buffer("count", torch.tensor(int(value)))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def build_with_annex(groups, value):
    groups.rng.seed(int(value))
    config = tiny_config(groups.layout)

    def provide(pre_process, post_process, vp_stage=None, pg_collection=None):
        module = provider(config)(pre_process, post_process, vp_stage, pg_collection)
        module.annex = Annex(config, groups.tp, value)
        module.embedding.requires_grad_(False)
        return module

    model = get_model(provide, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-3}), model[0].module.annex


@pytest.mark.newest
@pytest.mark.patches
@pytest.mark.ranks(2)
def test_frozen_parameters_buffers_and_extra_state(tmp_path):
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        model, optimizer, _ = build_with_annex(groups, 3.0)
        step(model, optimizer, groups, 0)
        save_checkpoint(tmp_path, 1, model, optimizer)
        went_on = step(model, optimizer, groups, 1)
    with ProcessGroupCollection.create(Layout(2)) as groups:
        model, optimizer, annex = build_with_annex(groups, 4.0)
        load_checkpoint(tmp_path, model, optimizer)
        assert (annex.scale.tolist(), annex.count, annex.notes) == ([3] * 3, 3, {"value": 3})
        assert step(model, optimizer, groups, 1)[0] == pytest.approx(went_on[0], abs=1e-5)


@pytest.mark.ranks(1)
def test_weights_only_neither_needs_nor_touches_a_witness(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        saved, plain, same, larger = (start(groups, capacity=size) for size in (8, None, 8, 9))
        saved.step(saved.batch(0, SHAPES[:1])[1])
        save_checkpoint(tmp_path, 1, saved.model, saved.optimizer)
        load_checkpoint(tmp_path, plain.model, plain.optimizer, weights_only=True)
        save_checkpoint(tmp_path, 2, plain.model)
        assert_identical(*(run.model[0].module.output_layer.weight for run in (plain, saved)))
        for run, iteration in ((same, 1), (larger, 1), (same, 2)):
            load_checkpoint(tmp_path, run.model, iteration=iteration, weights_only=True)
            assert run.witness.allocated == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
def test_an_offloaded_model_and_optimizer_save_and_load(tmp_path, precision):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        model, optimizer = build(groups, **precision)
        step(model, optimizer, groups, 0)
        saved = full_state(model, optimizer, groups)
        other, fresh = build(groups, seed=8, **precision)
        for chunks, its_optimizer in ((model, optimizer), (other, fresh)):
            offload_megatron_param_and_grad(chunks, offload_grad=True)
            offload_megatron_optimizer(its_optimizer)
        save_checkpoint(tmp_path, 1, model, optimizer)
        load_checkpoint(tmp_path, other, fresh)
        load_megatron_param_and_grad(other, groups.device, load_grad=True)
        load_megatron_optimizer(fresh)
        assert_identical(full_state(other, fresh, groups), saved)


@pytest.mark.ranks(1)
def test_a_run_changes_precision_through_its_masters(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        model, optimizer = build(groups)
        step(model, optimizer, groups, 0)
        save_checkpoint(tmp_path, 1, model, optimizer)
        saved = full_state(model, optimizer, groups)
        half, its_optimizer = build(groups, seed=8, **BF16)
        load_checkpoint(tmp_path, half, its_optimizer)
        save_checkpoint(tmp_path, 2, half, its_optimizer)
        model, optimizer = build(groups, seed=9)
        load_checkpoint(tmp_path, model, optimizer)
        assert_identical(full_state(model, optimizer, groups), saved)


@pytest.mark.ranks(1)
def test_going_back_in_a_live_process_restores_schedule_and_loss_scale(tmp_path):
    fp16 = {"fp16": True, "params_dtype": torch.float16, "pipeline_dtype": torch.float16}
    with ProcessGroupCollection.create(Layout(1)) as groups:
        model, optimizer = build(groups, **fp16)
        scheduler = scheduler_for(optimizer)

        def advance():
            scheduler.step(2)
            for scaler in grad_scalers(optimizer):
                scaler.update(found_inf=True)
                scaler.update(found_inf=True)
            return now()

        def now():
            settings = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
            return scheduler.num_steps, settings, optimizer.get_loss_scale().item()

        saved = advance()
        save_checkpoint(tmp_path, 2, model, optimizer, scheduler)
        later = advance()
        assert all(a != b for a, b in zip(saved, later, strict=True))
        load_checkpoint(tmp_path, model, optimizer, scheduler, weights_only=True)
        assert now() == later
        load_checkpoint(tmp_path, model, optimizer, scheduler)
        assert now() == saved

        strict = scheduler_for(
            optimizer, lr_decay_steps=9, use_checkpoint_opt_param_scheduler=False
        )
        with pytest.raises(CheckpointError, match=r"with lr_decay_steps=8, .* lr_decay_steps=9"):
            load_checkpoint(tmp_path, model, optimizer, strict)
        save_checkpoint(tmp_path, 3, model, optimizer)
        with pytest.raises(CheckpointError, match="Missing from it: opt_param_scheduler"):
            load_checkpoint(tmp_path, model, optimizer, scheduler)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_a_plain_torch_module_optimizer_and_scheduler(tmp_path, kind):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def advance(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.randn(5, 4) + random.random() + np.random.rand()).pow(3).sum().backward()
        optimizer.step()
        scheduler.step()
        return model.state_dict()

    random.seed(0)
    np.random.seed(0)
    with ProcessGroupCollection.create(Layout(2)) as groups:
        run = make(0)
        advance(*run)
        save_checkpoint(tmp_path, 1, *run, groups=groups)
        went_on = advance(*run)
        run = make(1)
        assert load_checkpoint(tmp_path, *run, groups=groups).rng_restored
        assert_identical(advance(*run), went_on)


def own_state(value, axis):
    rank = dist.get_rank()
    # Over two chunks a rank, and cut across the way that it lies in memory.
    big = torch.arange(2100 * 4096, dtype=torch.float32).view(2100, 4096) * value
    return {
        "nested": [
            {
                "big": ShardedTensor.from_rank_offsets(
                    "big", big.chunk(2, axis)[rank], (axis, rank, 2)
                )
            }
        ],
        "flags": ShardedTensor.from_rank_offsets(
            "flags", torch.full((3,), bool(value)), replica_id=rank
        ),
        "scalar": ShardedTensor.from_rank_offsets("scalar", torch.tensor(value), replica_id=rank),
        "empty": ShardedTensor.from_rank_offsets("empty", torch.ones(0, 2), replica_id=rank),
        "cursor": ShardedObject("cursor", [value, rank], (2,), (rank,)),
        "local": LocalNonpersistentObject(value),
        "config": {"history": [value] * value},
        "plain": torch.full((2,), value),
    }


@pytest.mark.newest
@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_save", [False, True])
def test_a_users_own_sharded_state_dict(tmp_path, async_save):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        options = {"extra": dist.get_rank(), "async_save": async_save, "groups": groups}
        folder = save_checkpoint(tmp_path, 1, own_state(3, axis=1), **options).wait()
        state, expected = own_state(0, axis=0), own_state(3, axis=0)
        assert load_checkpoint(tmp_path, state, groups=groups).extra == dist.get_rank()
    assert state["nested"][0]["big"].data.equal(expected["nested"][0]["big"].data)
    for name in ("flags", "scalar", "empty", "cursor", "plain"):
        assert_identical(state[name].data, expected[name].data)
    assert (state["config"], state["local"].unwrap()) == (expected["config"], 0)
    if dist.get_rank() == 0:  # torch's own tools read it too
        dcp_to_torch_save(folder, tmp_path / "whole.pt")
        whole = torch.load(tmp_path / "whole.pt", weights_only=False)["big"]
        assert whole.flatten().equal(torch.arange(2100 * 4096, dtype=torch.float32) * 3)
        os.remove(tmp_path / "whole.pt")
