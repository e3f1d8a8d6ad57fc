"""Whatever `get_optimizer` builds can be saved and resumed. The rest is refused as it is built.

The cases are those of test_optimizer_fields.py, which fails if they leave out a field of Megatron's
optimizer or DDP config.
"""

import itertools

import pytest

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.models.record import sync_params
from pgkit.training import get_optimizer
from tests.models import BF16, global_batch, train
from tests.training import test_optimizer_fields as fields
from tests.training.test_optimizer import FP16, REPLICATED, model_on

pytestmark = [pytest.mark.newest, pytest.mark.slow]
AWARE, OFFLOAD = fields.PRECISION_AWARE, fields.OFFLOAD
NARROW = AWARE | {"exp_avg_dtype": "fp16", "exp_avg_sq_dtype": "bf16", "main_params_dtype": "fp16"}
SGD_ON_HOST = OFFLOAD | {"optimizer": "sgd", "sgd_momentum": 0.0}
KINDS = [SGD_ON_HOST, {"optimizer": "muon"}, NARROW, NARROW | OFFLOAD]


def cases():
    for settings, ddp in (*fields.CHANGE_THE_RESULT, *fields.KEEP_THE_RESULT, *fields.ON_GPUS):
        yield settings, ddp, BF16
    yield from itertools.product(KINDS, ({}, REPLICATED), ({}, FP16))


def batches(step):
    return global_batch(step, [(1, 8)])


@pytest.mark.ranks(1)
def test_each_setting_resumes_exactly_or_is_refused_at_the_start(tmp_path):
    def built(settings, ddp, precision):
        model = model_on(groups, ddp, num_layers=1, qk_layernorm=True, **precision)
        return model, get_optimizer(model, fields.BASE | settings)

    resumed = []
    with ProcessGroupCollection.create(Layout(1)) as groups:
        for number, case in enumerate(fields.known(cases())):
            try:
                first = built(*case)
            except ConfigError:
                continue
            train(*first, groups, [0], batches)
            save_checkpoint(tmp_path / str(number), 1, *first)
            load_checkpoint(tmp_path / str(number), *(second := built(*case)))
            for model, optimizer in (first, second):
                train(model, optimizer, groups, [1], batches)
                sync_params(model)
            pairs = zip(first[0][0].parameters(), second[0][0].parameters(), strict=True)
            assert all(one.equal(other) for one, other in pairs), case
            resumed.append(case[0])
    assert sum(kind in resumed for kind in KINDS) >= 3  # a version may lack one of the first two
