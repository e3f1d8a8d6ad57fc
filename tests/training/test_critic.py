"""The value head of docs/training.md, on tied and untied models under every layout."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.tensors.model import model_shards
from pgkit.training import (
    compute_log_probs,
    get_model,
    get_optimizer,
    train_step,
    unwrap_model,
    wrap_model,
)
from tests.models import BF16, OVERLAP, full_weights, global_batch, provider, tiny_config

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
FIRST = {"output_fn": lambda values, _: values[..., 0]}


def value_head(config):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    names = {"torch": torch}
    exec(re.search(r"```python\n([^`]*class ValueHead[^`]*)```", page)[1], names)
    return names["ValueHead"](config)


def critic(groups, *, tied=True, late=False, wrap=True, ddp=None, **options):
    config = tiny_config(groups.layout, **options)

    def provide(**arguments):
        chunk = provider(config, tied=tied)(**arguments)
        if chunk.post_process and not late:
            chunk.output_layer = value_head(config)
        return chunk

    groups.rng.seed(1)
    model = get_model(provide, wrap_with_ddp=False, groups=groups)
    if late and unwrap_model(model[-1]).post_process:
        torch.manual_seed(groups.tp.rank())  # as in a script that sets no seed
        model[-1].output_layer = value_head(config)  # in bf16, this is the wrapper
    if not wrap:
        return model
    model = wrap_model(model, ddp_config=ddp)
    return model, get_optimizer(model, {"lr": 1e-3})


def unlabelled(step):
    return [{"input_ids": m["input_ids"]} for m in global_batch(step, ((2, 8), (1, 6)))]


def regression(values, microbatch):
    return (values - microbatch["input_ids"] / 64) ** 2


def fit(model, optimizer, steps=(0, 1)):
    options = FIRST | {"loss_fn": regression}
    results = [train_step(model, optimizer, unlabelled(step), **options) for step in steps]
    return [(result.loss, result.grad_norm) for result in results]


def alone():
    return create(Layout(ranks=[dist.get_rank()]))


@pytest.mark.ranks(4)
def test_a_critic_gives_the_single_rank_answer():
    for layout, options in [
        (Layout(tp=2, cp=2), {"tied": False}),
        (Layout(tp=2, pp=2), {}),
        (Layout(tp=2, pp=2, vpp=2), {"late": True, "ddp": OVERLAP, "num_layers": 4}),
        (Layout(pp=4), {"late": True, "num_layers": 4}),
    ]:
        with alone() as groups:  # an untied model has the same embedding, and nothing to get wrong
            expected = fit(*critic(groups, **options | {"tied": False}))
        with create(layout, timeout=60) as groups:
            torch.testing.assert_close(fit(*critic(groups, **options)), expected, rtol=1e-5, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("late", [False, True])
def test_a_tied_critic_in_bf16_trains_and_its_checkpoint_crosses_layouts(late, tmp_path):
    with alone() as groups:
        exact = fit(*critic(groups, late=late), [0])
    with create(Layout(pp=2), timeout=60) as groups:
        model, optimizer = critic(groups, late=late, **BF16)
        torch.testing.assert_close(fit(model, optimizer, [0]), exact, rtol=3e-2, atol=0)  # bf16
        save_checkpoint(tmp_path, 1, model, optimizer)
        weights = full_weights(model, groups)
        values = compute_log_probs(model, unlabelled(1), **FIRST)
        went_on = fit(model, optimizer, [1, 2])
        assert weights["output_layer.weight"].shape == (1, 32)
        with pytest.raises(ConfigError, match="Pass output_fn"):
            train_step(model, optimizer, global_batch(0))

        model, optimizer = critic(groups, late=late, **BF16)
        load_checkpoint(tmp_path, model, optimizer)
        assert fit(model, optimizer, [1, 2]) == went_on

        unwrapped = critic(groups, late=late, wrap=False, **BF16)
        compute_log_probs(unwrapped, unlabelled(1), **FIRST)
        load_checkpoint(tmp_path, unwrapped, weights_only=True)
        found = compute_log_probs(unwrapped, unlabelled(1), **FIRST)
        torch.testing.assert_close(found, values, rtol=0, atol=0)
    with create(Layout(tp=2), timeout=60) as groups:
        model, optimizer = critic(groups, late=late, **BF16)
        load_checkpoint(tmp_path, model, optimizer)
        torch.testing.assert_close(full_weights(model, groups), weights, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_megatron_takes_a_head_for_the_copy_of_a_tied_embedding():
    with create(Layout(pp=2)) as groups:
        model = critic(groups, wrap=False)
        if groups.pp.rank() == 1:
            head = model[0].output_layer.weight
            with groups.activate():
                state = model[0].sharded_state_dict(metadata={"dp_cp_group": groups.dp_cp})
            assert state["output_layer.weight"].key == "embedding.word_embeddings.weight"
            keys = [s.key for s in model_shards(model, groups) if s.owner is head]
            assert keys == ["output_layer.weight"]
