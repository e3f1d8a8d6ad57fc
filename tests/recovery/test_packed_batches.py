"""`batches` may return what `pack` gives, which is one replica's share already."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from pgkit import Layout
from pgkit.recovery import ResilientTrainer
from pgkit.recovery.trial import _checksum
from pgkit.training import pack
from tests import models

ROWS = [torch.tensor([prompt] * 6 + [answer] * 3) for prompt in range(6) for answer in (7, 8)]
SAMPLES = [{"input_ids": row[:-1], "labels": row[1:]} for row in ROWS]
WAYS = [(SAMPLES, 16, False), (SAMPLES, 10, True), (SAMPLES[:2], 10, True), (SAMPLES, 16, False)]


@pytest.mark.ranks(3, expendable=[2])
def test_every_sample_is_trained_on_also_after_a_rank_is_lost_inside_pack():
    def batches(step):
        if (step, dist.get_rank()) == (3, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        samples, budget, share = WAYS[step]
        batch = pack(samples, budget, groups=trainer.groups, share_prefixes=share)
        assert _checksum(batch) == _checksum([])  # so a new process is not turned away
        return batch

    tokens = {}
    with ResilientTrainer(Layout(3), models.build) as trainer:
        trainer.train(batches, 4, after_step=lambda step, done: tokens.update({step: done.tokens}))
        assert trainer.groups.dp.size() == 2
    assert tokens == {0: 96, 1: 96, 2: 16, 3: 96}
