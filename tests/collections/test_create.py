import copy
import dataclasses
import gc
import pickle
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from megatron.core.process_groups_config import ProcessGroupCollection as NativeCollection

from pgkit import ConfigError, GroupError, Layout, LayoutError, ProcessGroupCollection
from pgkit.layout.roles import ALL_ROLES, ROLES
from pgkit.testing import layouts, run_ranks
from pgkit.upstream.torch import internals
from tests.collections.helpers import members, resources
from tests.models import MOE, build, tiny_config, train

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create


def check_members(layout):
    with create(layout) as groups:
        for role in ROLES:
            group, expected = getattr(groups, role), layout.group_of(role, dist.get_rank())
            assert (group and members(group)) == expected, role
            assert (group and tuple(dist.get_process_group_ranks(group))) == expected, role


@settings(max_examples=10)
@given(layouts(8, vary=("tp", "pp", "cp", "ep", "expt_tp", "order", "ranks")))
def test_real_collectives_reach_the_layouts_ranks_in_its_order(layout):
    run_ranks(check_members, layout.world_size, layout)


@pytest.mark.ranks(1)
def test_every_field_of_megatrons_collection_is_known_and_set():
    fields = {field.name for field in dataclasses.fields(NativeCollection)}
    assert fields <= set(ALL_ROLES), "Megatron has a role that pgkit does not know"
    with create(Layout()) as groups:
        assert isinstance(groups, NativeCollection)
        assert set(vars(groups)) == fields
        assert (groups.hcp, groups.dynamic_cp) == (None, {})
        assert groups.device.type == ("cpu" if dist.get_backend() == "gloo" else "cuda")


@pytest.mark.ranks(8)
def test_communicators_are_shared_only_where_traffic_cannot_overlap():
    with create(Layout(8, tp=2, pp=2, ep=2)) as groups:
        assert groups.dp is groups.dp_cp
        assert groups.cp is groups.expt_dp  # both of size 1
        for a, b in ((groups.pp, groups.embd), (groups.ep, groups.dp_cp)):
            assert a is not b
            assert members(a) == members(b)


@pytest.mark.ranks(4)
def test_only_members_call_whatever_groups_they_made_before():
    rank = dist.get_rank()
    if rank < 2:
        own = dist.new_group([0, 1], use_local_synchronization=True)
        create(Layout(ranks=[0, 1])).close()
    if rank == 2:
        kept = [create(Layout(ranks=[2])) for _ in range(3)]
        assert members(kept[-1].dp) == (2,)
    if rank > 0:
        check_members(Layout(pp=3, ranks=[3, 1, 2]))
    check_members(Layout(4, tp=2))
    if rank < 2:
        assert members(own) == (0, 1)


@pytest.mark.ranks(4)
def test_plain_new_group_still_works_after_some_ranks_made_a_collection():
    with create(Layout(ranks=[0, 1] if dist.get_rank() < 2 else [dist.get_rank()])):
        assert members(dist.new_group()) == (0, 1, 2, 3)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("odd_rank", "odd", "message"),
    [
        (3, Layout(4, tp=4), "tp is 2 on ranks 0-2 but 4 on ranks 3"),
        (0, Layout(4, tp=2, order="dp-tp"), "order is 'dp-tp-pp-ep-cp' on ranks 0 but"),
        (3, Layout(tp=2, ranks=[2, 3]), "world_size is 4 on ranks 0-2 but 2 on ranks 3"),
        (1, Layout(8, tp=2), "world_size is 4 on ranks 0, 2-3 but 8 on ranks 1"),
        (0, Layout(2, tp=2), "world_size is 2 on ranks 0 but 4 on ranks 1-3"),
    ],
)
def test_every_member_names_a_difference_and_can_try_again(odd_rank, odd, message):
    before = resources()
    with pytest.raises(LayoutError, match=message):
        create(odd if dist.get_rank() == odd_rank else Layout(4, tp=2))
    assert resources() == before
    check_members(Layout(4, tp=2))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("absent", [0, 2])
def test_an_absent_member_is_named(absent):
    before = resources()
    if dist.get_rank() != absent:
        with pytest.raises(GroupError, match=f"Ranks {absent} did not join"):
            create(Layout(4), timeout=timedelta(seconds=1.5))
    assert resources() == before
    check_members(Layout(4))


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused():
    rank = dist.get_rank()
    for error, message, layout, options in [
        (LayoutError, "world has 2 ranks", Layout(4), {}),
        (LayoutError, f"Rank {rank} is not among", Layout(ranks=[1 - rank]), {}),
        (LayoutError, "from_dict", {"tp": 2}, {}),
        (ConfigError, "Did you mean 'gloo'", Layout(2), {"backend": "glooo"}),
        (ConfigError, "timeout=-1", Layout(2), {"timeout": -1}),
        (ConfigError, "timeout='5m'", Layout(2), {"timeout": "5m"}),
        (ConfigError, "device='tpu'", Layout(2), {"device": "tpu"}),
    ]:
        with pytest.raises(error, match=message):
            create(layout, **options)


def test_create_needs_torch_distributed():
    with pytest.raises(GroupError, match="init_process_group"):
        create(Layout())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_creating_and_closing_200_times_leaks_nothing():
    before = resources()
    closed = []
    gc.disable()  # close() must not depend on the collector
    for _ in range(200):
        groups = create(Layout(2, pp=2))
        with groups.activate():
            assert members(groups.pp) == (0, 1)
        groups.close()
        groups.close()
        closed.append(groups)
    assert resources() == before


@pytest.mark.ranks(4)
def test_training_leaves_nothing_that_keeps_groups_alive():
    def session():
        with create(Layout(4, cp=2, pp=2, ep=2)) as groups:
            train(*build(groups, **MOE, moe_aux_loss_coeff=0.1), groups, [0])

    before = resources()
    session()
    assert resources() == before


@pytest.mark.ranks(2)
def test_a_member_that_fails_at_once_lets_the_others_finish_connecting():
    store, connect = internals.default_store(), internals.new_named_group

    def connect_slowly(*args):
        group = connect(*args)
        if dist.get_rank() == 0:
            time.sleep(0.2)
        seen.append(store.check(["left early"]))
        return group

    seen = []
    with mock.patch.object(internals, "new_named_group", connect_slowly):
        groups = create(Layout(tp=2))
    patient = mock.patch("pgkit.collections.communicators._CONNECT_WAIT_SECONDS", 60)
    with patient, pytest.raises(KeyError), groups:
        raise KeyError
    if dist.get_rank() == 1:
        store.set("left early", "")
    assert set(seen) == {False}


@pytest.mark.ranks(1)
def test_use_after_close_is_a_clear_error():
    with create(Layout()) as groups:
        pass
    for use in (lambda: groups.tp, groups.activate, lambda: groups.rng, groups.__enter__):
        with pytest.raises(GroupError, match="closed"):
            use()
    assert groups.layout == Layout()


@pytest.mark.ranks(1)
def test_close_after_the_world_is_destroyed():
    with create(Layout()) as groups:
        dist.destroy_process_group()
    assert "closed" in repr(groups)


@pytest.mark.ranks(2)
def test_copying_and_pickling():
    with create(Layout(tp=2)) as groups:
        config, module = tiny_config(groups.layout), torch.nn.Linear(1, 1)
        config.groups = module.pg_collection = groups
        module.tp_group = groups.tp
        assert copy.deepcopy(config).groups is groups
        assert copy.deepcopy(module).tp_group is groups.tp

        gpt = build(groups)[0][0].module
        with groups.activate():
            twin = copy.deepcopy(gpt)
        assert twin.pg_collection is groups
        assert twin.output_layer.weight is not gpt.output_layer.weight

        native = copy.copy(groups)
        native.cp = None
        assert (type(native), native.tp) == (NativeCollection, groups.tp)
        with pytest.raises(GroupError, match="cannot be changed"):
            groups.cp = None
        with pytest.raises(GroupError, match="cannot be changed"):
            del groups.cp
        with pytest.raises(GroupError, match=r"\.layout"):
            pickle.dumps({"nested": groups})
