"""Metrics that are a maximum or a minimum."""

import math

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import Maximum, Minimum, train_step
from tests.models import build


def microbatch(scores, mask):
    ids = torch.arange(4).expand(len(scores), -1)
    given = {"score": torch.tensor(scores), "loss_mask": torch.tensor(mask)}
    return given | {"input_ids": ids, "labels": ids + 1}


def reporting(values, given):
    score = given["score"]
    return -values, {
        "token": Maximum(score),
        "sequence": Minimum(score[:, 0]),
        "scalar": Maximum(score[0, 0].item()),
        "mean": score,
    }


@pytest.mark.ranks(4)
def test_extremes_cover_what_counts_on_all_replicas():
    first = microbatch([[-5.0, 9, -3, math.nan], [-99, 99, 99, 99]], [[1, 0, 1, 0], [0] * 4])
    second = microbatch([[-4.0, -2, -8, -8]], [[1] * 4])
    empty = microbatch([[77.0] * 4], [[0] * 4])
    broken = microbatch([[-4.0, math.nan, -8, -8]], [[1] * 4])
    usual = {"token": -2, "sequence": -5, "scalar": -4, "mean": -5}
    nothing = {"token": -math.inf, "sequence": math.inf, "scalar": -math.inf, "mean": 0}
    with ProcessGroupCollection.create(Layout(4, cp=2), timeout=60) as groups:
        model, optimizer = build(groups)
        for by_replica, expected in (
            ([[first, empty], [second]], usual),
            ([[], [second, empty, first]], usual),  # now they have a place in the all-reduce
            ([[empty], []], nothing),
            ([[first], [broken]], usual | {"token": math.nan, "mean": math.nan}),
        ):
            step = train_step(model, optimizer, by_replica[groups.dp.rank()], loss_fn=reporting)
            assert step.metrics == pytest.approx(expected, nan_ok=True)

        mixed = (Maximum if groups.dp.rank() else Minimum)(dist.get_world_size())
        for metric, message in ((mixed, "a maximum and a minimum"), (Maximum("1"), "'a' is str")):
            with pytest.raises(ConfigError, match=message):
                train_step(model, optimizer, [second], loss_fn=lambda v, _, m=metric: (v, {"a": m}))
