"""Parameters that a user adds to a model, or marks as split."""

import warnings

import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.utils import sharded_state_dict_default

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import (
    CheckpointError,
    build_sharded_state_dict_metadata,
    load_checkpoint,
    save_checkpoint,
)
from pgkit.tensors.box import Box
from pgkit.tensors.model import model_shards
from pgkit.tensors.optimizer import _cut
from pgkit.training import get_model, get_optimizer
from pgkit.upstream.megatron.optimizers import Slot, slots_by_optimizer
from pgkit.upstream.megatron.wrappers import unwrap
from tests.models import MOE, build, provider, tiny_config

WHOLE = torch.arange(8 * 24, dtype=torch.float32).view(8, 24)
# For each parameter: its partition_dim and stride, and whether it is an expert's.
MARKS = {
    "rows": (0, 1, False),
    "columns": (1, 1, False),
    "gated_rows": (0, 2, False),
    "gated_columns": (1, 3, False),
    "copied": (None, 1, False),
    "experts": (None, 1, True),
    "split_experts": (1, 2, True),
}


def own_part(name, groups):
    dim, stride, expert = MARKS[name]
    tp = groups.expt_tp if expert else groups.tp
    part = WHOLE.chunk(groups.ep.size())[groups.ep.rank()] if expert else WHOLE
    if dim is None:
        return part
    return torch.cat(part.chunk(stride * tp.size(), dim)[tp.rank() :: tp.size()], dim)


def marked(groups, scale):
    module = torch.nn.Module()
    for name, (dim, stride, expert) in MARKS.items():
        parameter = torch.nn.Parameter((own_part(name, groups) * scale).to(groups.device))
        parameter.allreduce = not expert
        if dim is not None:
            set_tensor_model_parallel_attributes(parameter, True, dim, stride)
        module.register_parameter(name, parameter)
    return module


def build_with(groups, add, ddp=None, **overrides):
    groups.rng.seed(7)
    config = tiny_config(groups.layout, num_layers=4, **overrides)

    def provide(pre_process, post_process, vp_stage=None, pg_collection=None):
        module = provider(config)(pre_process, post_process, vp_stage, pg_collection)
        add(module)
        return module

    model = get_model(provide, ddp_config=ddp, groups=groups)
    return model, get_optimizer(model, {"lr": 1e-3})


def moments(optimizer):
    """Each first moment on this rank, beside the elements of the weight that it belongs to."""
    for inner, slots in slots_by_optimizer(optimizer):
        for slot in slots:
            state = inner.state[slot.stepped]
            yield state.setdefault("exp_avg", torch.zeros_like(slot.stepped)), slot.stepped.detach()


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_marked_parameters_and_their_moments_move_between_layouts(tmp_path):
    plain = {"use_distributed_optimizer": False}
    runs = [(Layout(2, tp=2), None), (Layout(2), None), (Layout(2, tp=2, ep=2, expt_tp=1), plain)]
    for number, (layout, ddp) in enumerate([*runs, runs[0]]):
        with ProcessGroupCollection.create(layout) as groups, warnings.catch_warnings():
            warnings.filterwarnings("error", "Ranks hold different|The model's sharded_state")

            def add(module, groups=groups, scale=0 if number else 1):
                module.added = marked(groups, scale)
                module.decoder.layers[2].added = marked(groups, scale)

            model, optimizer = build_with(groups, add, ddp, **MOE)
            if number:
                load_checkpoint(tmp_path, model, optimizer)
            for moment, weight in moments(optimizer):
                if not number:
                    moment.copy_(weight + 1)
                assert moment.equal(weight + 1)
            for added in (unwrap(model[0]).added, unwrap(model[0]).decoder.layers[2].added):
                for name, parameter in added.named_parameters():
                    assert parameter.cpu().equal(own_part(name, groups)), name
            shards = [s for s in model_shards(model, groups) if s.key.startswith("added.")]
            assert {s.global_shape for s in shards} == {WHOLE.shape}
            for shard in shards:
                assert shard.tensor.cpu().equal(WHOLE[shard.box.slices_in(Box.whole(WHOLE.shape))])
            save_checkpoint(tmp_path, number, model, optimizer)


@pytest.mark.ranks(2)
def test_the_columns_of_a_strided_parameter_cross_flat_optimizer_shards():
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        module = marked(groups, 1)
        parameter, whole = module.gated_columns, Box.whole(WHOLE.shape)
        shards = [s for s in model_shards(module, groups) if s.owner is parameter]
        for start, stop in [(0, 96), (5, 7), (7, 50), (13, 96)]:
            state = parameter.detach().flatten()[start:stop].clone()
            slot = Slot(parameter, start, state, False, 0)
            parts = [part for shard in shards for part in _cut(shard, slot, "state", state)]
            assert sum(part.box.numel for part in parts) == stop - start
            assert all(part.tensor.cpu().equal(WHOLE[part.box.slices_in(whole)]) for part in parts)


def add_to_layers(numbers, value):
    def add(module):
        for layer in module.decoder.layers:
            if layer.layer_number - 1 in numbers:
                own = torch.full((3,), float(value * layer.layer_number))
                layer.adapter = torch.nn.ParameterList([own.clone()])
                layer.mlp.adapter = torch.nn.ParameterList([own.clone()])
                layer.mlp.scale = torch.nn.Parameter(own.clone())

    return add


def added_values(model):
    return {
        layer.layer_number - 1: {
            p[0].item() for p in (layer.adapter[0], layer.mlp.adapter[0], layer.mlp.scale)
        }
        for layer in unwrap(model[0]).decoder.layers
        if hasattr(layer, "adapter")
    }


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_module_in_only_some_layers(tmp_path):
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        save_checkpoint(tmp_path, 1, *build_with(groups, add_to_layers({0, 3}, 1)))
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        model, optimizer = build_with(groups, add_to_layers({0, 3}, -1))
        load_checkpoint(tmp_path, model, optimizer)
        assert added_values(model) == [{0: {1}}, {3: {4}}][dist.get_rank()]

        model, _ = build_with(groups, add_to_layers({0, 2}, -1))
        with pytest.raises(CheckpointError, match=r"Missing.*scale\[2\].*Unexpected.*scale\[3\]"):
            load_checkpoint(tmp_path, model)
        loaded = load_checkpoint(tmp_path, model, strict=False)
        assert (len(loaded.missing_keys), len(loaded.unexpected_keys)) == (3, 3)
        assert added_values(model) == [{0: {1}}, {2: {-3}}][dist.get_rank()]
    with ProcessGroupCollection.create(Layout(2, pp=2, vpp=2)) as groups:
        half_the_layers = build(groups)[0][:1]
        with pytest.raises(CheckpointError, match="in no part"):
            save_checkpoint(tmp_path, 2, half_the_layers)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_split_module_in_one_expert_follows_expert_tp(tmp_path):
    for number, layout in enumerate([Layout(2, expt_tp=2), Layout(2, tp=2, ep=2, expt_tp=1)]):
        with ProcessGroupCollection.create(layout) as groups:
            model, _ = build(groups, **MOE)
            own = WHOLE.chunk(groups.expt_tp.size())[groups.expt_tp.rank()].to(groups.device)
            adapter = torch.nn.ParameterList([own * (1 - number)])
            set_tensor_model_parallel_attributes(adapter[0], True, 0, 1)
            if is_last := groups.ep.rank() == groups.ep.size() - 1:
                unwrap(model[0]).decoder.layers[1].mlp.experts.local_experts[-1].adapter = adapter
            if number:
                load_checkpoint(tmp_path, model)
            assert adapter[0].equal(own) or not is_last
            save_checkpoint(tmp_path, number, model)


class KeyedByRank(torch.nn.Linear):
    def sharded_state_dict(self, **_):
        return {"weight": ShardedTensor.from_rank_offsets(f"w{dist.get_rank()}", self.weight)}


@pytest.mark.ranks(2)
def test_a_users_own_declaration_outranks_the_marks():
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        module = KeyedByRank(2, 2, bias=False)
        set_tensor_model_parallel_attributes(module.weight, True, 0, 1)
        assert [shard.global_shape for shard in model_shards(module, groups)] == [(2, 2)]


@pytest.mark.newest
@pytest.mark.patches
@pytest.mark.ranks(2)
def test_megatron_still_mishandles_what_is_added_to_an_mlp():
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups, groups.activate():
        decoder = unwrap(build(groups)[0][0]).decoder
        experts = unwrap(build(groups, **MOE)[0][0]).decoder.layers[0].mlp.experts
        metadata, mlp = build_sharded_state_dict_metadata(), decoder.layers[0].mlp
        for module in (decoder, mlp, experts):
            module.register_buffer("mean", torch.ones(1))
            module.scale = torch.nn.Parameter(torch.ones(1))
            assert not {"scale", "mean"} & module.sharded_state_dict(metadata=metadata).keys()
        mlp.adapter = torch.nn.Linear(1, 1)
        try:
            claim = mlp.sharded_state_dict(metadata=metadata)["adapter.weight"].replica_id
        except AttributeError:
            return
        assert claim == (0, 0, 0)


class Forgetful(torch.nn.Linear):
    def sharded_state_dict(self, **_):
        return {}


@pytest.mark.ranks(2)
def test_what_a_save_loses_is_named_on_every_rank(tmp_path):
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups:
        module = marked(groups, 1)
        module.copied.data[3, 5] = dist.get_rank()
        for async_save in (False, True):
            with pytest.warns(UserWarning, match="different values of copied, and only one"):
                save_checkpoint(tmp_path, 1, module, async_save=async_save, groups=groups).wait()
        with pytest.warns(UserWarning, match="leaves out bias.* weight, which was not saved"):
            save_checkpoint(tmp_path, 1, Forgetful(1, 1), groups=groups)
        module.rows.partition_stride = 3
        with pytest.raises(ConfigError, match=r"rows has shape \(4, 24\).*partition_stride=3"):
            save_checkpoint(tmp_path, 1, module, groups=groups)


@pytest.mark.ranks(2)
def test_a_checkpoint_that_ignored_the_marks_still_loads(tmp_path):
    with ProcessGroupCollection.create(Layout(2, tp=2)) as groups, groups.activate():
        module = torch.nn.Linear(2, 2, bias=False)
        set_tensor_model_parallel_attributes(module.weight, True, 0, 1)
        torch.nn.init.ones_(module.weight)
        metadata = build_sharded_state_dict_metadata()
        state = sharded_state_dict_default(module, metadata=metadata, tp_group=groups.tp)
        state["weight"].data = module.weight.detach()  # which has no marks
        save_checkpoint(tmp_path, 1, state)
        torch.nn.init.zeros_(module.weight)
        with pytest.warns(UserWarning, match="only one rank's part of weight"):
            load_checkpoint(tmp_path, module)
        assert module.weight.eq(1).all()

        save_checkpoint(tmp_path, 2, module)
        wider = torch.nn.Linear(2, 4, bias=False)
        set_tensor_model_parallel_attributes(wider.weight, True, 0, 1)
        with pytest.raises(CheckpointError, match=r"has shape \(4, 2\), but here it has \(8, 2\)"):
            load_checkpoint(tmp_path, wider)
