"""`iter_weights` means what it meant at the call, however late it is consumed."""

import functools
import itertools

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, training
from pgkit.testing import run_ranks
from tests.hf import tiny
from tests.models import OVERLAP

load = functools.partial(hf.from_pretrained, progress=False)


def consume_late(folder):
    base, lora = tiny.stored(folder), {"init_lora_weights": False}

    def step(model, **options):
        optimizer = training.get_optimizer(model, {"lr": 0.1})
        return lambda: training.train_step(model, optimizer, [tiny.BATCH], **options)

    with ProcessGroupCollection.create(Layout(2)) as groups, groups.activate():
        model, adapted = load(folder, ddp_config=OVERLAP), load(folder, lora=lora)
        merged = dict(outside := hf.iter_weights(adapted))
        with pytest.raises(ConfigError, match="have been iterated over"):
            dict(outside)
        outside = hf.iter_weights(adapted)
        with hf.adapter_disabled(adapted):
            inside = hf.iter_weights(adapted)
            tiny.assert_same_bits(dict(outside), merged)
        tiny.assert_same_bits(dict(inside), base)

        weights = hf.iter_weights(adapted)
        training.offload_megatron_param_and_grad(adapted)
        training.load_megatron_param_and_grad(adapted, groups.device, load_grad=True)
        slices = iter(lambda: list(itertools.islice(weights, 4)), [])
        tiny.assert_same_bits(dict(itertools.chain.from_iterable(slices)), merged)

        for each in (model, adapted):
            train = step(each)
            unread, begun = (hf.iter_weights(each, bucket_bytes=1) for _ in range(2))
            next(begun)
            train()
            for weights in (unread, begun):
                with pytest.raises(ConfigError, match="changed since they were asked for"):
                    dict(weights)

        critic = load(folder, lora={}, head="value")
        start = dict(hf.iter_weights(critic)), training.compute_log_probs(critic, [tiny.BATCH])
        step(critic, loss_fn=lambda values, _: (values - 1).square())()
        with hf.adapter_disabled(critic):
            weights, values = (
                hf.iter_weights(critic),
                training.compute_log_probs(critic, [tiny.BATCH]),
            )
        torch.testing.assert_close((dict(weights), values), start, atol=0, rtol=0)
        assert not dict(hf.iter_weights(critic))["score.weight"].equal(start[0]["score.weight"])


def test_late_weights_are_those_of_the_call_or_raise(tmp_path):
    tiny.reference("qwen3", num_hidden_layers=1).save_pretrained(tmp_path)
    run_ranks(consume_late, 2, tmp_path)
