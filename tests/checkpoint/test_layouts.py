"""Real models from one layout to another."""

import tempfile

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.testing import layouts, run_ranks
from tests.checkpoint.helpers import assert_identical, full_state, scheduler_for
from tests.models import (
    BF16,
    DROPOUT,
    MOE,
    OVERLAP,
    SIZES,
    build,
    full_weights,
    global_batch,
    layers_for,
    train,
)

PLAIN = {"use_distributed_optimizer": False}


def batches(step):
    return global_batch(step, ((1, 8),) * 4)


def run(model, optimizer, scheduler, groups, steps):
    results = []
    for step in steps:
        results += train(model, optimizer, groups, [step], batches)
        scheduler.step(1)
    return results


def train_and_save(layout, directory, options):
    with ProcessGroupCollection.create(layout) as groups:
        model, optimizer = build(groups, **options)
        scheduler = scheduler_for(optimizer)
        run(model, optimizer, scheduler, groups, [0])
        save_checkpoint(directory, 1, model, optimizer, scheduler, extra={"samples": 8})
        state = full_state(model, optimizer, groups)
        return state, run(model, optimizer, scheduler, groups, [1, 2])


def load_and_train(layout, directory, options):
    with ProcessGroupCollection.create(layout) as groups:
        model, optimizer = build(groups, seed=99, **options)
        scheduler = scheduler_for(optimizer)
        loaded = load_checkpoint(directory, model, optimizer, scheduler)
        assert (loaded.iteration, loaded.extra, scheduler.num_steps) == (1, {"samples": 8}, 1)
        assert loaded.optimizer_restored
        assert groups.rng.initial_seed == 7
        state = full_state(model, optimizer, groups)
        return state, run(model, optimizer, scheduler, groups, [1, 2]), loaded.rng_restored


def move(source, target, saved_with, loaded_with):
    """The losses of the uninterrupted and the resumed run, and whether the streams went on."""
    with tempfile.TemporaryDirectory() as directory:
        saved = run_ranks(train_and_save, source.world_size, source, directory, saved_with)
        loaded = run_ranks(load_and_train, target.world_size, target, directory, loaded_with)
    assert_identical(loaded[0][0], saved[0][0])
    return saved[0][1], loaded[0][1], loaded[0][2]


def fits_the_model(layout):
    """It has at most four layers, and Megatron's experts need `tp` before `ep`."""
    routed = 1 in (layout.ep, layout.expt_tp) or layout.order.index("tp") < layout.order.index("ep")
    return routed and layout.pp * (layout.vpp or 1) <= 4


drawn = layouts(4, sizes=SIZES).filter(fits_the_model)


def check_move(source, target, saved_ddp, loaded_ddp):
    model = {**MOE, "tied": True, "num_layers": layers_for(source, target)}
    went_on, resumed, _ = move(
        source, target, model | {"ddp": saved_ddp}, model | {"ddp": loaded_ddp}
    )
    for (expected, _), (loss, _) in zip(went_on, resumed, strict=True):
        assert loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("source", "target", "saved_ddp"),
    [
        (Layout(4, tp=2, pp=2, ep=2, expt_tp=1), Layout(4, cp=2, expt_tp=2, ep=2), None),
        (Layout(4, pp=2, vpp=2), Layout(2, tp=2), OVERLAP),
    ],
    ids=["experts", "interleaved"],
)
def test_a_run_resumes_on_another_layout(source, target, saved_ddp):
    check_move(source, target, saved_ddp, None)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])  # shrinking takes minutes
@given(drawn, drawn, st.sampled_from([None, PLAIN, OVERLAP]), st.sampled_from([None, PLAIN]))
def test_any_layout_loads_on_any_other(source, target, saved_ddp, loaded_ddp):
    check_move(source, target, saved_ddp, loaded_ddp)


@pytest.mark.newest
@pytest.mark.slow
def test_masters_move_with_biases_and_a_stage_without_experts():
    model = {**MOE, **BF16, "moe_layer_freq": [0, 1], "add_qkv_bias": True}
    model |= {"positions": "learned_absolute"}
    source, target = Layout(4, pp=2, ep=2), Layout(2, tp=2)
    _, _, rng_restored = move(source, target, model, model | {"ddp": PLAIN})
    assert not rng_restored


@pytest.mark.newest
def test_resuming_with_ep_2_and_dropout_is_bit_for_bit():
    layout, model = Layout(4, tp=2, ep=2, expt_tp=1), {**MOE, **DROPOUT}
    went_on, resumed, rng_restored = move(layout, layout, model, model)
    assert rng_restored
    assert resumed == went_on


@pytest.mark.ranks(2)
def test_a_vocabulary_padded_for_another_tp(tmp_path):
    key = "embedding.word_embeddings.weight"
    with ProcessGroupCollection.create(Layout(2)) as groups:
        model, optimizer = build(groups, vocab=72)
        train(model, optimizer, groups, [0], batches)
        save_checkpoint(tmp_path, 1, model, optimizer)
        saved = full_state(model, optimizer, groups)
        with ProcessGroupCollection.create(Layout(2, tp=2)) as other:
            wider, its_optimizer = build(other, vocab=80, seed=8)
            load_checkpoint(tmp_path, wider, its_optimizer, vocab_size=72)
            weights = full_weights(wider, other)[key]
            assert weights[:72].equal(saved["weights"][key])
            assert not weights[72:].any()
            save_checkpoint(tmp_path, 2, wider, its_optimizer)
        train(model, optimizer, groups, [1], batches)
        assert load_checkpoint(tmp_path, model, optimizer).iteration == 2
        assert_identical(full_state(model, optimizer, groups), saved)


@pytest.mark.ranks(4)
def test_two_collections_save_at_once_and_swap(tmp_path):
    half = dist.get_rank() // 2
    layout = [Layout(tp=2, ranks=[1, 0]), Layout(pp=2, ranks=[2, 3])][half]
    with ProcessGroupCollection.create(layout) as groups:
        model, optimizer = build(groups, seed=half, tied=True)
        torch.save(full_weights(model, groups), tmp_path / f"{dist.get_rank()}.pt")
        save_checkpoint(tmp_path, half, model, optimizer)
        dist.barrier()
        load_checkpoint(tmp_path, model, optimizer, iteration=1 - half)
        assert_identical(full_weights(model, groups), torch.load(tmp_path / f"{2 * (1 - half)}.pt"))


@pytest.mark.cuda
@pytest.mark.ranks(1, backend="nccl")
@pytest.mark.parametrize("async_save", [False, True])
def test_a_gpu_run_resumes(tmp_path, async_save):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        model, optimizer = build(groups, **BF16, **DROPOUT)
        train(model, optimizer, groups, [0])
        save_checkpoint(tmp_path, 1, model, optimizer, async_save=async_save)
        went_on = train(model, optimizer, groups, [1])
        model, optimizer = build(groups, seed=8, **BF16, **DROPOUT)
        assert load_checkpoint(tmp_path, model, optimizer).rng_restored
        assert train(model, optimizer, groups, [1])[0][0] == went_on[0][0]
