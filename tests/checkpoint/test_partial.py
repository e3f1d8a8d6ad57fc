"""What a checkpoint lacks stays as it was, all of it."""

import copy

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.upstream.megatron.wrappers import unwrap
from tests.checkpoint.helpers import assert_identical, full_state, on_first_rank, rows_of, step
from tests.models import BF16, build

POSITIONS, WORDS = "embedding.position_embeddings.weight", "embedding.word_embeddings.weight"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_new_weight_and_new_rows_keep_their_values_masters_and_moments(tmp_path, weights_only):
    with ProcessGroupCollection.create(Layout(2)) as groups:
        small, its_optimizer = build(groups, num_layers=1, **BF16)
        step(small, its_optimizer, groups, 0)
        save_checkpoint(tmp_path, 1, small, its_optimizer)
        saved = full_state(small, its_optimizer, groups)
        larger = {"num_layers": 1, "vocab": 96, "positions": "learned_absolute"}
        model, optimizer = build(groups, seed=8, **larger, **BF16)
        for number in (1, 2):
            step(model, optimizer, groups, number)
        before = full_state(model, optimizer, groups)
        loaded = load_checkpoint(
            tmp_path, model, optimizer, strict=False, weights_only=weights_only
        )
        after = full_state(model, optimizer, groups)
    assert POSITIONS in loaded.missing_keys
    for kind in before.keys() - {"steps"}:
        assert_identical(after[kind][POSITIONS], before[kind][POSITIONS])
        assert_identical(after[kind][WORDS][64:], before[kind][WORDS][64:])
        if kind == "weights" or not weights_only:
            assert_identical(after[kind][WORDS][:64], saved[kind][WORDS])
    if weights_only:  # a master that follows a bf16 weight has no low bits
        assert not after["master", 0][WORDS][:64].any()


@pytest.mark.ranks(1)
def test_layers_that_were_frozen_keep_their_own_step_count(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        frozen, _ = build(groups, num_layers=2)
        unwrap(frozen[0]).decoder.layers[0].requires_grad_(False)
        optimizer = torch.optim.AdamW([p for p in frozen[0].parameters() if p.requires_grad])
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        save_checkpoint(tmp_path, 1, frozen, optimizer)

        model, _ = build(groups, seed=8, num_layers=2)
        optimizer = torch.optim.AdamW(model[0].parameters())
        with pytest.raises(
            CheckpointError, match=r"Missing from it: optimizer.state.exp_avg.*\[0\]"
        ):
            load_checkpoint(tmp_path, model, optimizer)
        load_checkpoint(tmp_path, model, optimizer, strict=False)
    for steps, layer in enumerate(unwrap(model[0]).decoder.layers):
        for state in (optimizer.state[parameter] for parameter in layer.parameters()):
            assert (state["step"], state["exp_avg"].any()) == (steps, bool(steps))


def torch_run(rates, steps, kind=torch.optim.AdamW):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in rates})
    optimizer = kind([{"params": model[name].parameters(), "lr": rates[name]} for name in rates])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    for _ in range(steps):
        sum(module(torch.ones(2)).sum() for module in model.values()).backward()
        optimizer.step()
        scheduler.step()
    return model, optimizer, scheduler


@pytest.mark.ranks(1)
def test_a_new_parameter_group_keeps_its_settings_state_and_schedule(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        save_checkpoint(tmp_path, 3, *torch_run({"body": 8.0}, 3), groups=groups)
        model, optimizer, scheduler = torch_run({"head": 64.0, "body": 2.0}, 1)
        before = copy.deepcopy(optimizer.state[model["head"].weight])
        load_checkpoint(
            tmp_path,
            model,
            optimizer,
            scheduler,
            strict=False,
            hyperparameters="saved",
            groups=groups,
        )
        assert_identical(optimizer.state[model["head"].weight], before)
        assert optimizer.state[model["body"].weight]["step"] == 3
        assert [group["lr"] for group in optimizer.param_groups] == [32, 1]
        scheduler.step()
        assert [group["lr"] for group in optimizer.param_groups] == [4, 0.5]

        save_checkpoint(tmp_path, 4, *torch_run({"body": 8.0}, 3, torch.optim.SGD), groups=groups)
        model, optimizer, _ = torch_run({"body": 2.0}, 1)
        before = copy.deepcopy(optimizer.state_dict())
        load_checkpoint(tmp_path, model, optimizer, strict=False, groups=groups)
        assert_identical(optimizer.state_dict()["state"], before["state"])
        assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.ranks(2)
def test_replicas_that_draw_apart_go_on_so_from_a_job_that_had_one(tmp_path):
    def save_alone():
        with ProcessGroupCollection.create(Layout(ranks=[0])) as alone:
            save_checkpoint(tmp_path, 1, rows_of(alone, 1), groups=alone)
            alone.rng.seed(3)
            save_checkpoint(tmp_path, 2, rows_of(alone, 1), groups=alone)

    def draws_differ(groups):
        both = [None, None]
        with groups.activate():
            dist.all_gather_object(both, torch.rand(2).tolist())
        return both[0] != both[1]

    on_first_rank(save_alone)
    for vary in (False, True):
        with ProcessGroupCollection.create(Layout(2)) as groups:
            torch.manual_seed(dist.get_rank() * vary)
            load_checkpoint(tmp_path, rows_of(groups, 0), iteration=1, groups=groups)
            assert draws_differ(groups) == vary
            groups.rng.seed(4, vary_across_replicas=vary)
            load_checkpoint(tmp_path, rows_of(groups, 0), iteration=2, groups=groups)
            assert draws_differ(groups) == vary


@pytest.mark.ranks(1)
def test_streams_that_the_saved_job_did_not_have_go_on(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        save_checkpoint(tmp_path, 1, rows_of(groups, 1), groups=groups)
        groups.rng.seed(3)
        with groups.activate():
            tensor_parallel.get_cuda_rng_tracker().add("mine", 11)
        before = groups.rng.state_dict()["tracker"]
        load_checkpoint(tmp_path, rows_of(groups, 0), groups=groups)
        assert_identical(groups.rng.state_dict()["tracker"]["mine"], before["mine"])
        assert groups.rng.state_dict()["tracker"].keys() == before.keys()
