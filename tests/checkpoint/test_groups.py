"""Where the groups come from, and the metadata that carries one."""

import collections
import dataclasses
import pickle

import psutil
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core import parallel_state as mpu

from pgkit import ConfigError, GroupError, Layout, MissingGroupError, ProcessGroupCollection
from pgkit.checkpoint import (
    build_sharded_state_dict_metadata,
    clean_metadata_for_serialization,
    get_rng_state,
    load_checkpoint,
    save_checkpoint,
)
from pgkit.tensors.model import shards_in
from pgkit.training import get_optimizer, wrap_model
from pgkit.upstream.megatron.wrappers import unwrap
from tests.checkpoint.helpers import assert_identical, holds, rows_of
from tests.models import (
    DROPOUT,
    MOE,
    build,
    full_weights,
    global_batch,
    provider,
    tiny_config,
    train,
)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_tied_embeddings_at_pp_2_with_explicit_groups_and_no_mpu(tmp_path):
    with ProcessGroupCollection.create(Layout(2, pp=2)) as groups:
        explicit = {"tp_group": groups.tp, "pp_group": groups.pp, "dp_cp_group": groups.dp_cp}
        model, optimizer = build(groups, tied=True)
        save_checkpoint(tmp_path, 1, model, optimizer, **explicit)
        other, its_optimizer = build(groups, seed=8, tied=True)
        assert load_checkpoint(tmp_path, other, its_optimizer, **explicit).rng_restored
        assert_identical(full_weights(other, groups), full_weights(model, groups))
        assert not mpu.model_parallel_is_initialized()
        with pytest.raises(GroupError, match="the model was built on"):
            save_checkpoint(tmp_path, 2, model, tp_group=groups.pp)


@pytest.mark.ranks(3)
def test_groups_that_the_user_made_on_part_of_the_world(tmp_path):
    alone = [dist.new_group([rank]) for rank in range(3)][dist.get_rank()]
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    explicit = {"tp_group": alone, "pp_group": alone, "dp_cp_group": pair}
    borrowed = ProcessGroupCollection(tp=alone, pp=alone, dp_cp=pair)
    with pytest.raises(MissingGroupError, match="No pp group"):
        save_checkpoint(tmp_path, 1, rows_of(borrowed, 1), tp_group=alone, dp_cp_group=pair)
    descriptors = []
    for value in range(1, 5):
        torch.manual_seed(value + dist.get_rank())
        state = rows_of(borrowed, value)
        save_checkpoint(tmp_path, value, state, async_save=value % 2 == 0, **explicit)
        drawn, state = torch.rand(3), rows_of(borrowed, 0)
        assert load_checkpoint(tmp_path, state, **explicit).rng_restored
        assert holds(state, borrowed, value)
        assert torch.rand(3).equal(drawn)
        descriptors.append(psutil.Process().num_fds())
    assert descriptors[-1] == descriptors[0]


def draws():
    """From the process's generator and Megatron's global tracker, as mpu scripts draw."""
    states = tensor_parallel.get_cuda_rng_tracker().get_states()
    generator = torch.Generator().set_state(states["model-parallel-rng"])
    return torch.rand(1).item(), torch.rand(1, generator=generator).item()


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_streams_are_derived_afresh_from_tp_1_to_tp_2_in_a_script_that_uses_mpu(tmp_path):
    mpu.initialize_model_parallel()
    groups = ProcessGroupCollection.from_mpu()
    with groups.activate():
        tensor_parallel.model_parallel_cuda_manual_seed(5)
    for iteration in (1, 2):
        save_checkpoint(tmp_path, iteration, rows_of(groups, 1))
    went_on = draws()
    assert load_checkpoint(tmp_path, rows_of(groups, 0)).rng_restored
    assert draws() == went_on

    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tensor_model_parallel_size=2)
    state, derived = rows_of(ProcessGroupCollection.from_mpu(), 0), []
    for iteration in (1, 1, 2):
        assert not load_checkpoint(tmp_path, state, iteration=iteration).rng_restored
        derived.append(draws())
    assert derived[0] == derived[1]
    assert len({*went_on, *derived[1], *derived[2]}) == 6
    both = [None, None]
    dist.all_gather_object(both, derived[0])
    assert both[0][0] == both[1][0]
    assert both[0][1] != both[1][1]


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_model_built_on_mpu_resumes_bit_for_bit_with_dropout(tmp_path):
    mpu.initialize_model_parallel(tensor_model_parallel_size=2)
    groups = ProcessGroupCollection.from_mpu()

    def start(seed):
        with groups.activate():
            torch.manual_seed(seed)
            tensor_parallel.model_parallel_cuda_manual_seed(seed)
            model = wrap_model([provider(tiny_config(groups.layout, **DROPOUT))(True, True)])
        return model, get_optimizer(model, {"lr": 1e-3})

    def step(run, number):
        return train(*run, groups, [number], lambda n: global_batch(n)[:1])

    run = start(1)
    step(run, 0)
    save_checkpoint(tmp_path, 1, *run, async_save=True)
    went_on, run = step(run, 1), start(2)
    assert load_checkpoint(tmp_path, *run).rng_restored
    assert step(run, 1) == went_on


@pytest.mark.ranks(4)
def test_each_rank_has_its_own_place_in_the_rng_state():
    with ProcessGroupCollection.create(Layout(4, pp=2, ep=2)) as groups:
        groups.rng.seed(3)
        state = get_rng_state(groups=groups)
        assert state.global_shape == (2, 1, 2)
        assert state.global_offset == (dist.get_rank() // 2, 0, dist.get_rank() % 2)
        assert_identical(state.data["streams"]["tracker"], groups.rng.state_dict()["tracker"])
        explicit = get_rng_state(tp_group=groups.tp, pp_group=groups.pp, dp_cp_group=groups.dp_cp)
        assert explicit.data["streams"]["seed"] == 3
    with pytest.raises(MissingGroupError):
        get_rng_state()


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_no_one_tp_group_fits_all_modules_so_the_metadata_has_none():
    with ProcessGroupCollection.create(Layout(2, tp=2, ep=2, expt_tp=1)) as groups:
        metadata = build_sharded_state_dict_metadata(groups=groups)
        held = {key for key, value in metadata.items() if isinstance(value, dist.ProcessGroup)}
        assert held == {"dp_cp_group"}
        assert metadata["dp_cp_group"] is groups.dp_cp
        assert build_sharded_state_dict_metadata(dp_cp_group=groups.tp)["dp_cp_group"] is groups.tp
        model, _ = build(groups, **MOE)
        with groups.activate():
            shards = list(shards_in(unwrap(model[0]).sharded_state_dict(metadata=metadata)))

    def parts_across_tp(name):
        return {s.global_shape[-1] // s.box.shape[-1] for s in shards if s.key.endswith(name)}

    assert parts_across_tp("linear_proj.weight") == {2}
    assert parts_across_tp("experts.linear_fc2.weight") == {1}


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_metadata_that_holds_a_group_is_saved_twice(tmp_path):
    with ProcessGroupCollection.create(Layout(1)) as groups:
        metadata = build_sharded_state_dict_metadata(groups=groups)
        metadata |= {"singleton_local_shards": True, "deep": [{"all": groups, "n": 1}]}
        before = {**metadata, "deep": [{"all": groups, "n": 1}]}
        model, _ = build(groups)
        for iteration in (1, 2):
            folder = save_checkpoint(
                tmp_path, iteration, model, metadata=metadata, extra=metadata
            ).path
            assert metadata == before
        stored = dist_checkpointing.load_content_metadata(str(folder))
        assert "dp_cp_group" not in stored
        assert stored["deep"] == [{"n": 1}]
        other, _ = build(groups, seed=8)  # its keys depend on the stored metadata
        assert load_checkpoint(tmp_path, other).extra == stored
        assert_identical(full_weights(other, groups), full_weights(model, groups))


@dataclasses.dataclass
class Holder:
    group: object
    size: int


Pair = collections.namedtuple("Pair", ["group", "size"])


@pytest.mark.ranks(1)
def test_cleaning_finds_groups_anywhere():
    with ProcessGroupCollection.create(Layout(1)) as groups:
        tp = groups.tp
        metadata = {
            "odd name": tp,
            tp: 1,
            "nested": collections.OrderedDict(a=[1, (tp, 2), {tp, 3}], b=groups, c=None),
            "objects": [Holder([groups], 4), Pair(tp, 5)],
        }
        clean = clean_metadata_for_serialization(metadata)
        assert pickle.loads(pickle.dumps(clean)) == {
            "nested": {"a": [1, (2,), {3}], "c": None},
            "objects": [Holder([None], 4), Pair(None, 5)],
        }
        assert metadata["nested"]["a"][1][0] is tp
        assert metadata["objects"][0].group == [groups]


def test_cleaning_refuses_cycles_and_depth_but_takes_shared_values():
    cyclic = {"inner": []}
    cyclic["inner"].append(cyclic)
    with pytest.raises(ConfigError, match=r"metadata\['inner'\]\[0\] holds itself"):
        clean_metadata_for_serialization(cyclic)
    deep, objects, doubling = [], None, []
    for _ in range(5000):
        deep, objects = [deep], Holder(objects, 0)
    with pytest.raises(ConfigError, match="nested over 100 deep"):
        clean_metadata_for_serialization(deep)
    with pytest.raises(ConfigError, match="cannot be pickled"):
        clean_metadata_for_serialization(objects)
    for _ in range(60):
        doubling = [doubling, doubling]
    clean = clean_metadata_for_serialization(doubling)
    assert clean[0] is clean[1]
    assert clean[0] is not doubling[0]
