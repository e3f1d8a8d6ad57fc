"""State in a narrower form reads and writes as an fp32 tensor, with no fp32 copy of it all."""

import pytest
import torch
import torch.distributed as dist

from pgkit.collections.collective import Collective
from pgkit.collections.members import Members
from pgkit.emulation.engine.optimizers import FusedAdam
from pgkit.tensors import coded
from pgkit.tensors.box import Box
from pgkit.tensors.kinds import kind_of
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.exchange import move_shards
from pgkit.upstream.megatron.set_weights import adopt_set_weights


def test_a_master_halfway_between_two_weights_is_kept_however_it_was_rounded():
    master = torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 3 * 2**-8, 0.3, -0.0, 3.0])
    weight = master.bfloat16()
    weight[4:] = torch.tensor([0.0, 5.0])
    away_from_zero = weight.clone()
    away_from_zero[:2] *= 1 + 2**-7
    expected = torch.cat([master[:4], weight[4:].float()])
    for rounded, error in ((away_from_zero, 0), (weight, 2**-23)):
        view = coded.Remainders(torch.ones(6, dtype=torch.int16), rounded).as_tensor()
        torch.testing.assert_close(view.copy_(master).cpu(), expected, rtol=error, atol=0)
        adopt_set_weights([(rounded, plain := master.clone())])
        assert plain.equal(expected)


@pytest.mark.ranks(2)
def test_a_transfer_fills_fp16_state_with_one_tensor_at_a_time_in_fp32():
    def shards(tensors, box):
        return [Shard(str(n), (8, 6), box, 0, t, t, (0,), False) for n, t in enumerate(tensors)]

    torch.manual_seed(0)
    wholes = [torch.randn(8, 6) * size for size in (1e-12, 1, 1e9)]
    own = Box((0, 3 * dist.get_rank()), (8, 3))
    parameters = [torch.zeros(8, 6) for _ in wholes]
    adam = FusedAdam(parameters, exp_avg_dtype=torch.float16)
    kind = kind_of(adam)
    views = [kind.moments(p, {}, torch.zeros_like)["exp_avg"] for p in parameters]
    members, whole = Collective(Members.of(dist.group.WORLD)), Box.whole((8, 6))
    parts = [each[own.slices] for each in wholes]
    with pytest.MonkeyPatch.context() as changed:
        changed.setattr(coded, "_ELEMENTS_AT_ONCE", 5)
        move_shards(shards(parts, own), shards(views, whole), members, bucket_bytes=256)
        assert sum(view.coding._unscaled is not None for view in views) == 1
        kind.written()
        back = [torch.zeros(8, 6) for _ in wholes]
        halves = [view[own.slices] for view in views]
        move_shards(shards(halves, own), shards(back, whole), members, bucket_bytes=256)
    for parameter, expected, returned in zip(parameters, wholes, back, strict=True):
        for found in (adam.get_unscaled_state(parameter, "exp_avg"), returned):
            torch.testing.assert_close(found, expected, rtol=2**-9, atol=0)
