import math

import pytest
from omegaconf import OmegaConf

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.training import get_optimizer, get_scheduler
from tests.models import build

pytestmark = [pytest.mark.ranks(1), pytest.mark.newest]


def course(model, optimizer_config, config, steps=6):
    optimizer = get_optimizer(model, optimizer_config)
    scheduler, seen = get_scheduler(optimizer, config), []
    for _ in range(steps):
        seen.append(sorted({(g["lr"], g["weight_decay"]) for g in optimizer.param_groups}))
        scheduler.step(1)
    return seen


def test_rates_follow_the_config_and_the_rest_follows_the_optimizer():
    with ProcessGroupCollection.create(Layout()) as groups:
        model, _ = build(groups)
        base = {"lr": 0.4, "min_lr": 0.1, "weight_decay": 0.2}
        assert course(model, base, None) == [[(0.4, 0.0), (0.4, 0.2)]] * 6
        cosine = {"lr_warmup_steps": "2", "lr_decay_steps": 5, "lr_decay_style": "cosine"}
        decay = [0.1 + 0.3 * (1 + math.cos(math.pi * n / 3)) / 2 for n in range(4)]
        for config, rates in [
            (OmegaConf.create(cosine), [0, 0.2, *decay]),
            ({"lr_warmup_steps": 4}, [0, 0.1, 0.2, 0.3, 0.4, 0.4]),
            ({"max_lr": "8e-1", "min_lr": 0, "lr_decay_steps": 4}, [0.8, 0.6, 0.4, 0.2, 0, 0]),
        ]:
            assert [step[0][0] for step in course(model, base, config)] == pytest.approx(rates)
        decoupled = course(model, base | {"decoupled_lr": 0.3}, {"max_lr": 0.8}, steps=1)
        assert {rate for rate, _ in decoupled[0]} == {0.3, 0.8}
        rising = course(model, base, {"end_wd": 0.6, "wd_incr_steps": 2}, steps=4)
        assert [step[-1][1] for step in rising] == pytest.approx([0.2, 0.4, 0.6, 0.6])


def test_a_config_that_cannot_be_meant_is_named():
    with ProcessGroupCollection.create(Layout()) as groups:
        _, optimizer = build(groups)
        for config, message in [
            ({"lr_warmup_step": 1}, "Did you mean 'lr_warmup_steps'"),
            ({"lr_decay_style": "cos"}, "lr_decay_style='cos' is not a choice"),
            ({"lr_decay_style": "cosine"}, "needs lr_decay_steps"),
            ({"lr_decay_style": "WSD", "lr_decay_steps": 9}, "needs wsd_decay_steps"),
            ({"wsd_decay_steps": 2, "lr_decay_steps": 9}, "wsd_decay_steps has no effect"),
            ({"lr_warmup_steps": 5, "lr_decay_steps": 5}, "counts the warm-up too"),
            ({"lr_warmup_steps": -1}, "lr_warmup_steps=-1"),
            ({"min_lr": 1}, "min_lr=1.0 is above max_lr=0.001"),
            ({"end_wd": 1}, "needs wd_incr_steps"),
        ]:
            with pytest.raises(ConfigError, match=message):
                get_scheduler(optimizer, config)
