import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor

from pgkit import Layout, ProcessGroupCollection
from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.tensors.model import model_shards, shards_in
from pgkit.tensors.optimizer import MASTER_PREFIX, optimizer_shards
from pgkit.tensors.optimizer_settings import (
    load_optimizer_settings,
    merge_settings,
    optimizer_settings,
)
from pgkit.testing import run_ranks
from pgkit.upstream.megatron.optimizers import master_slots, slots_by_optimizer
from tests.models import BF16, MOE, build, full_weights, global_batch, train


def check_masters(layout, distributed):
    with ProcessGroupCollection.create(layout) as groups:
        ddp = {"use_distributed_optimizer": distributed}
        model, optimizer = build(groups, ddp=ddp, tied=True, **MOE, **BF16)
        train(model, optimizer, groups, [0], lambda n: global_batch(n, ((1, 8),) * 2))
        weights = full_weights(model, groups)
        shards = optimizer_shards(optimizer, model_shards(model, groups))
        for shard in shards:
            if shard.key.startswith(MASTER_PREFIX):
                whole = weights[shard.key.removeprefix(MASTER_PREFIX)]
                assert shard.tensor.bfloat16().equal(
                    whole[shard.box.slices_in(Box.whole(whole.shape))]
                )

        everyone = [None] * layout.world_size
        dist.all_gather_object(everyone, [(s.key, s.box) for s in shards if not any(s.replica_id)])
        for key, whole in weights.items():
            for name in ("fp32_param", "exp_avg", "exp_avg_sq"):
                wanted = f"optimizer.state.{name}.{key}"
                boxes = [box for held in everyone for found, box in held if found == wanted]
                assert tiling_fault(tuple(whole.shape), boxes) is None, wanted

        by_optimizer = [slot for _, slots in slots_by_optimizer(optimizer) for slot in slots]
        assert {(id(s.stepped), s.start) for s in master_slots(model)} == {
            (id(s.stepped), s.start) for s in by_optimizer if s.is_master
        }


@pytest.mark.newest
@pytest.mark.parametrize(
    ("layout", "distributed"),
    [(Layout(4, pp=2, ep=2), True), (Layout(4, tp=2, ep=2), True), (Layout(2, tp=2), False)],
    ids=str,
)
def test_masters_are_the_weights_and_tile_them(layout, distributed):
    run_ranks(check_masters, layout.world_size, layout, distributed, timeout=200)


@pytest.mark.ranks(2)
def test_a_fresh_optimizer_filled_from_another_takes_the_same_step():
    with ProcessGroupCollection.create(Layout(2)) as groups:
        model, optimizer = build(groups)
        train(model, optimizer, groups, [0])
        for group in optimizer.param_groups:
            group["lr"] = 0.02
        twin, fresh = build(groups, seed=8)
        source, target = model_shards(model, groups), model_shards(twin, groups)
        views = [None] * 2
        dist.all_gather_object(views, optimizer_settings(optimizer, source))
        pairs = zip(
            source + optimizer_shards(optimizer, source),
            target + optimizer_shards(fresh, target),
            strict=True,
        )
        for old, new in pairs:
            new.tensor.copy_(old.tensor)
        load_optimizer_settings(fresh, target, merge_settings(views))
        train(model, optimizer, groups, [1])
        train(twin, fresh, groups, [1])
        torch.testing.assert_close(
            full_weights(twin, groups), full_weights(model, groups), rtol=0, atol=0
        )


def test_parameters_of_one_group_keep_their_own_step_counts():
    def make():
        weights = {name: torch.nn.Parameter(torch.ones(2)) for name in ("unused", "late", "always")}
        shards = list(shards_in([ShardedTensor.from_rank_offsets(*w) for w in weights.items()]))
        return weights, torch.optim.Adam(weights.values()), shards

    weights, optimizer, shards = make()
    for name in ("always", "always", "late"):
        weights[name].grad = torch.ones(2)
        optimizer.step()
    settings = merge_settings([optimizer_settings(optimizer, shards)])
    weights, fresh, shards = make()
    optimizer_shards(fresh, shards)
    load_optimizer_settings(fresh, shards, settings)
    assert [fresh.state[weight]["step"] for weight in weights.values()] == [0, 1, 3]
