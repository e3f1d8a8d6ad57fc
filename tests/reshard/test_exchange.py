"""Shards other than a model's weights."""

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout
from pgkit.collections.collective import Collective, gather
from pgkit.collections.members import Members
from pgkit.tensors.box import Box
from pgkit.tensors.model import model_shards
from pgkit.tensors.optimizer import optimizer_shards
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.exchange import move_shards
from tests import models
from tests.reshard.sides import assert_same, side


def shard(key, whole, box, tensor):
    return Shard(key, tuple(whole.shape), box, 0, tensor, tensor, (0,), padded=False)


@pytest.mark.ranks(2)
def test_odd_tensors():
    """Mixed dtypes in one stream, a scalar, an empty tensor, strides, and a box needed twice."""
    torch.manual_seed(0)
    tensors = {
        "flags": torch.rand(7) > 0.5,
        "count": torch.tensor(2**40 + 1),
        "empty": torch.zeros(0, 3),
        "half": torch.randn(5, 3).half(),
        "turned": torch.randn(9, 11, 13).permute(2, 0, 1),
    }
    sending = dist.get_rank() == 0
    shards = [
        shard(key, whole, Box.whole(whole.shape), whole if sending else torch.zeros_like(whole))
        for key, whole in [*tensors.items(), ("half", tensors["half"])]
    ]
    sides = (shards, []) if sending else ([], shards)
    move_shards(*sides, Collective(Members.of(dist.group.WORLD)), bucket_bytes=200)
    for arrived in shards:
        assert_same(arrived.tensor, tensors[arrived.key])


def state_of(built):
    return optimizer_shards(built.optimizer, model_shards(built.model, built.groups))


def assembled(shards):
    own = [(s.key, s.global_shape, s.box, s.tensor.cpu().clone()) for s in shards]
    everyone = gather(own, dist.group.WORLD).values()
    whole = {}
    for key, shape, box, tensor in (entry for entries in everyone for entry in entries):
        whole.setdefault(key, torch.full(shape, torch.nan))[box.slices_in(Box.whole(shape))] = (
            tensor
        )
    return whole


@pytest.mark.newest
@pytest.mark.ranks(3)
def test_a_distributed_optimizers_state():
    with (
        side(Layout(3), seed=1, trainable=True, **models.BF16) as a,
        side(Layout(tp=2, ranks=[2, 0]), seed=2, trainable=True, **models.BF16) as b,
    ):
        models.train(a.model, a.optimizer, a.groups, [0], lambda s: models.global_batch(s)[:3])
        held, needed = state_of(a), state_of(b) if b.model else []
        move_shards(held, needed, Collective(Members.of(dist.group.WORLD)), bucket_bytes=30_000)
        expected = assembled(held)
        assert any("exp_avg_sq" in key and tensor.any() for key, tensor in expected.items())
        assert_same(assembled(needed), expected)
