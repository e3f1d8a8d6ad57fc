"""What Megatron's own declarations leave out, what users declare, and the first release's saves."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import (
    CheckpointError,
    build_sharded_state_dict_metadata,
    load_checkpoint,
    save_checkpoint,
    snapshot,
)
from pgkit.checkpoint.storage.directory import ROLLBACK_FILE
from pgkit.tensors.model import model_shards
from pgkit.training import get_model, get_optimizer
from pgkit.upstream.megatron.wrappers import unwrap
from tests.checkpoint.test_own_parameters import build_with, marked, own_part
from tests.models import MOE, provider, tiny_config

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create


@contextlib.contextmanager
def as_first_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "REVISION_ITEM", snapshot.MARK_ITEM)
        yield


@contextlib.contextmanager
def nothing_lost(layout):
    with create(layout) as groups, warnings.catch_warnings():
        warnings.filterwarnings("error", "Ranks hold different|The model's sharded_state|Loaded")
        yield groups


def filled(value):
    return torch.nn.Parameter(torch.full((2,), float(value)))


def direct(value, made):
    def add(module):
        for holder in (module.decoder, *(layer.mlp for layer in module.decoder.layers)):
            holder.scale = filled(value)
            holder.register_buffer("mean", filled(value).detach())
            holder.register_buffer("cache", torch.zeros(1), persistent=False)
            made.append(holder)
        if module.post_process:
            module.decoder.last = filled(value)

    return add


def values(holders):
    return {tensor[0].item() for holder in holders for tensor in (holder.scale, holder.mean)}


@pytest.mark.ranks(2)
def test_tensors_directly_on_an_mlp_or_the_decoder(tmp_path):
    layouts = [Layout(2, pp=2, vpp=2), Layout(2, tp=2), Layout(2, pp=2)]
    for number, layout in enumerate(layouts):
        with nothing_lost(layout) as groups:
            model, optimizer = build_with(groups, direct(0 if number else 3, holders := []))
            if number:
                load_checkpoint(tmp_path, model, optimizer)
            assert values(holders) == {3}
            assert not any("cache" in shard.key for shard in model_shards(model, groups))
            save_checkpoint(tmp_path, number, model, optimizer, async_save=not number).wait()
            if number == 2:
                holders[0].mean += dist.get_rank()
                with pytest.warns(UserWarning, match=r"different values of decoder\.mean,"):
                    save_checkpoint(tmp_path, 3, model)


@pytest.mark.ranks(2)
def test_only_an_older_checkpoint_may_lack_them(tmp_path):
    with create(Layout(2, pp=2)) as groups:
        bare, _ = build_with(groups, lambda _: None)
        with as_first_release():
            save_checkpoint(tmp_path, 1, bare)
        save_checkpoint(tmp_path, 2, bare)
        model, _ = build_with(groups, direct(3, holders := []))
        with pytest.warns(UserWarning, match=r"lacks decoder\.last, .*did not save"):
            assert len(load_checkpoint(tmp_path, model, iteration=1).missing_keys) == 5
        assert values(holders) == {3}
        with pytest.raises(CheckpointError, match=r"Missing from it: decoder\.last"):
            load_checkpoint(tmp_path, model)
        unwrap(model[0]).decoder.layers[0].other = filled(1)
        with pytest.raises(CheckpointError, match=r"Missing from it: decoder\.layers\.other\."):
            load_checkpoint(tmp_path, model, iteration=1)


@pytest.mark.ranks(2)
def test_what_is_put_on_the_experts(tmp_path):
    layouts = [Layout(2, ep=2), Layout(2, tp=2, ep=2, expt_tp=1), Layout(2)]
    for number, layout in enumerate(layouts):
        with nothing_lost(layout) as groups:

            def add(module, groups=groups, scale=0 if number else 1):
                experts = module.decoder.layers[1].mlp.experts
                experts.own = marked(groups, scale).experts
                experts.child = torch.nn.ParameterList([marked(groups, scale).experts])

            model, optimizer = build_with(groups, add, **MOE)
            if number:
                load_checkpoint(tmp_path, model, optimizer)
            experts = unwrap(model[0]).decoder.layers[1].mlp.experts
            for parameter in (experts.own, experts.child[0]):
                assert parameter.cpu().equal(own_part("experts", groups))
            save_checkpoint(tmp_path, number, model, optimizer)


DECLARATIONS = [
    lambda key, x, rank: ShardedTensor.from_rank_offsets(key, x, (0, rank, 2)),
    lambda key, x, rank: ShardedTensor.from_rank_offsets(key, x, (0, rank, 2), prepend_axis_num=1),
    lambda key, x, rank: ShardedTensor.from_rank_offsets(f"{key[:-1]}{rank}.x", x),
]


def declaring(base, declare):
    class Declaring(base):
        def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
            stock = getattr(super(), "sharded_state_dict", lambda *_: {})
            own = {f"{prefix}x": declare(f"{prefix}x", self.x, dist.get_rank())}
            return stock(prefix, sharded_offsets, metadata) | own

    return Declaring


@pytest.mark.ranks(2)
def test_a_declaration_that_keeps_ranks_apart_is_left_alone(tmp_path):
    with nothing_lost(Layout(2, tp=2, ep=2, expt_tp=1)) as groups:
        for declare in DECLARATIONS:

            def add(module, declare=declare):
                module.__class__ = declaring(GPTModel, declare)
                module.own = declaring(torch.nn.Module, declare)()
                module.x, module.own.x = filled(1 + dist.get_rank()), filled(1 + dist.get_rank())
                module.x.allreduce = False
                set_tensor_model_parallel_attributes(module.own.x, True, 0, 1)

            model, _ = build_with(groups, add, **MOE)
            save_checkpoint(tmp_path, 1, model)
            both = [torch.nn.init.zeros_(m.x) for m in (unwrap(model[0]), unwrap(model[0]).own)]
            load_checkpoint(tmp_path, model)
            assert torch.cat(both).eq(1 + dist.get_rank()).all()


@pytest.mark.ranks(2)
def test_marks_hold_in_a_models_sharded_state_dict(tmp_path):
    layouts = [Layout(2, tp=2, ep=2, expt_tp=1), Layout(2, tp=2), Layout(2)]
    for number, layout in enumerate(layouts):
        with nothing_lost(layout) as groups, groups.activate():

            def add(module, groups=groups, scale=0 if number else 1):
                module.decoder.layers[2].added = marked(groups, scale)

            module = unwrap(build_with(groups, add, **MOE)[0][0])
            state = module.sharded_state_dict(metadata=build_sharded_state_dict_metadata())
            if number:
                load_checkpoint(tmp_path, state)
            for name, parameter in module.decoder.layers[2].added.named_parameters():
                assert parameter.cpu().equal(own_part(name, groups)), name
            save_checkpoint(tmp_path, number, state)
            load_checkpoint(tmp_path, module)


@pytest.mark.ranks(2)
def test_a_tied_critic_that_never_ran(tmp_path):
    for number, layout in enumerate([Layout(2, pp=2), Layout(2)]):
        with nothing_lost(layout) as groups:
            config = tiny_config(layout)
            model = get_model(provider(config, tied=True), wrap_with_ddp=False, groups=groups)
            head = torch.nn.Linear(config.hidden_size, 1, bias=False, device=groups.device)
            torch.nn.init.constant_(head.weight, 1 - number)
            if model[0].post_process:
                model[0].output_layer = head
            if number:
                load_checkpoint(tmp_path, model)
            save_checkpoint(tmp_path, number, model)
            assert head.weight.eq(1).all()


@pytest.mark.ranks(1)
def test_the_first_releases_group_settings_are_corrected(tmp_path):
    def settings():
        return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]

    with create(Layout(1)) as groups:
        model = get_model(provider(tiny_config(groups.layout)), groups=groups)
        optimizer = get_optimizer(model, {"lr": 0.5, "decoupled_lr": 0.25, "weight_decay": 0.1})
        right = settings()
        assert set(right) == {(0.5, 0.1), (0.5, 0), (0.25, 0.1)}
        for group in optimizer.param_groups:
            group.update(lr=0.5, weight_decay=0.1)
        with as_first_release():
            save_checkpoint(tmp_path, 1, model, optimizer)
        save_checkpoint(tmp_path, 2, model, optimizer)  # now it is the user's own choice
        for iteration, expected in [(1, right), (2, settings())]:
            saved = {"iteration": iteration, "hyperparameters": "saved"}
            load_checkpoint(tmp_path, model, optimizer, **saved)
            assert settings() == expected


@pytest.mark.ranks(1)
def test_the_first_releases_directories(tmp_path):
    with nothing_lost(Layout(1)) as groups, groups.activate():
        module = torch.nn.Linear(1, 1)
        with as_first_release():
            save_checkpoint(tmp_path, 100, module)
            (save_checkpoint(tmp_path, 60, module).path / ROLLBACK_FILE).unlink()
        for iteration in (1, 2):
            save_checkpoint(tmp_path / "release", iteration, module)
        assert load_checkpoint(tmp_path / "release", module).iteration == 2
        assert load_checkpoint(tmp_path, module).iteration == 60
