import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch.distributed as dist
from megatron.core import process_groups_config

from pgkit import (
    ConfigError,
    GroupError,
    Layout,
    LayoutError,
    ModuleGroups,
    ProcessGroupCollection,
    checkpoint,
    resolve_group,
    training,
)
from pgkit.collections.collection import open_collections
from pgkit.layout.roles import DENSE_AXES, EXPERT_AXES, ROLES
from pgkit.upstream.megatron.multimodule import HyperCommGrid
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.torch import internals
from tests.collections.helpers import members
from tests.models import build, global_batch, provider, tiny_config

pytestmark = pytest.mark.newest
create = ModuleGroups.create

SAME = {"vision": Layout(4), "language": Layout(4, tp=2, pp=2)}
APART = {"vision": Layout(2), "language": Layout(tp=2, ranks=[2, 3])}
OVERLAPPING = {
    "vision": Layout(ranks=[3, 0]),
    "audio": Layout(ranks=[1, 2, 3]),
    "language": Layout(pp=2, vpp=2),
}


def live_groups():
    return len(dist.distributed_c10d._world.pg_map), len(open_collections)


def check_members(groups, layouts):
    rank = dist.get_rank()
    assert groups.layouts == layouts
    assert list(groups) == sorted(layouts)
    for name, own in groups.items():
        assert (own is None) == (rank not in layouts[name].ranks)
        for axis in (*DENSE_AXES, *EXPERT_AXES) if own else ():
            assert members(getattr(own, axis)) == layouts[name].group_of(axis, rank)


@pytest.mark.ranks(4)
def test_each_module_gets_its_groups_whatever_the_order_of_the_dict():
    before = live_groups()
    for layouts in (SAME, APART, OVERLAPPING):
        given = dict(reversed(layouts.items())) if dist.get_rank() % 2 else layouts
        with create(given, timeout=60) as groups:
            check_members(groups, layouts)
        groups.close()
        assert live_groups() == before
        assert groups.layouts == layouts
    with pytest.raises(GroupError, match="closed"), groups:
        pass


@pytest.mark.ranks(4)
def test_only_ranks_of_a_module_call_and_the_keywords_hold_for_all():
    keywords = [
        list(inspect.signature(f).parameters) for f in (create, ProcessGroupCollection.create)
    ]
    assert keywords[0][1:] == keywords[1][1:]
    layouts = {"vision": Layout(ranks=[3]), "language": Layout(ranks=[1, 2])}
    if dist.get_rank() == 0:
        with pytest.raises(LayoutError, match="Rank 0 is in no module: they are on ranks 1-3"):
            create(layouts)
        return
    with create(layouts, backend="gloo", device="cpu", options={"dp": {"gloo": True}}) as groups:
        check_members(groups, layouts)
        own = groups["vision"] or groups["language"]
        assert (own.dp_gloo.size(), own.device.type) == (own.dp.size(), "cpu")
        with pytest.raises(LayoutError, match="waits for all 4 ranks"):
            groups.to_hyper_comm_grids()


@pytest.mark.ranks(4)
def test_what_one_rank_gets_wrong_is_an_error_on_all():
    is_odd_one, before = dist.get_rank() == 3, live_groups()
    for changed, keywords, message in [
        ({"language": Layout(pp=2, ranks=[2, 3])}, {}, "layout of 'language' is .*pp=2.* ranks 3"),
        ({"audio": Layout(1)}, {}, "layout of 'audio' is None on ranks 0-2"),
        ({"vision": Layout(ranks=[1, 0])}, {}, "layout of 'vision' is"),
        ({"audio": {"tp": 2}}, {}, "is not a Layout"),
        ({}, {"device": "abacus"}, "abacus"),
        ({}, {"backend": "glue"}, "glue"),
        ({}, {"options": "absent.yaml"}, "absent.yaml"),
    ]:
        own = (APART | changed, keywords) if is_odd_one else (APART, {})
        with pytest.raises((LayoutError, ConfigError), match=message):
            create(own[0], timeout=60, **own[1])
    with pytest.raises(LayoutError, match="members is"):
        create({"language": Layout(3)} if dist.get_rank() == 2 else APART, timeout=60)
    assert live_groups() == before


@pytest.mark.ranks(4)
def test_a_failure_half_way_closes_what_all_ranks_have_made():
    before, stock = live_groups(), internals.new_named_group
    layouts = {"language": Layout(4), "vision": Layout(ranks=[1])}

    def failing(name, ranks, *args):
        if len(open_collections) > before[1] and "/tp." in name:
            raise RuntimeError("no more sockets")
        return stock(name, ranks, *args)

    said = "^no more" if dist.get_rank() == 1 else "Rank 1 failed to .* of 'vision': .*no more"
    with mock.patch.object(internals, "new_named_group", failing):  # noqa: SIM117
        with pytest.raises(RuntimeError, match=said):
            create(layouts, timeout=60)
    assert live_groups() == before


@pytest.mark.ranks(1)
def test_mistakes_name_their_fix(tmp_path):
    for bad in ({}, Layout(), [Layout()], {0: Layout()}):
        with pytest.raises(LayoutError, match="Give a"):
            create(bad)
    with pytest.raises(LayoutError, match="the world has 1 ranks"):
        create({"vision": Layout(2)})
    with pytest.raises(LayoutError, match=r"use ModuleGroups\.create"):
        ProcessGroupCollection.create({"vision": Layout()})
    with create({"vision": Layout(), "language": Layout()}) as groups:
        assert (copy.deepcopy(groups), groups.get("audio")) == (groups, None)
        with pytest.raises(KeyError, match="Did you mean 'vision'"):
            groups["vison"]
        with pytest.raises(AttributeError, match=r'groups\["language"\]'):
            groups.activate()
        with pytest.raises(TypeError, match=r"\.layouts"):
            pickle.dumps(groups)
        model, optimizer = build(groups["language"])
        for function, *args in [
            (resolve_group, "tp"),
            (training.get_model, provider(tiny_config(Layout()))),
            (training.get_optimizer, model, {"lr": 1}),
            (training.train_step, model, optimizer, global_batch(0)),
            (checkpoint.save_checkpoint, tmp_path, 1, model),
        ]:
            with pytest.raises(GroupError, match=r'Pass groups\["language"\] or groups\["vision'):
                function(*args, groups=groups)


@pytest.mark.patches
@pytest.mark.ranks(4)
def test_grids_lend_the_groups_that_megatron_would_make_and_convert_back():
    experts = {"ep": 2, "expt_tp": 1} if MEGATRON >= (0, 19) else {}
    layouts = {
        "vision": Layout(ranks=[2, 3]),
        "language": Layout(4, tp=2, order="dp-ep-tp-cp-pp", **experts),
    }
    with create(layouts) as groups:
        grids = groups.to_hyper_comm_grids()
        for name, grid in grids.items():
            for role in (*DENSE_AXES, "dp_cp", "mp", "intra_dist_opt", *["ep"] * bool(experts)):
                dims, view = list(ROLES[role].axes), {"view": "expert"} if role == "ep" else {}
                group = grid.get_pg(dims, **view)
                assert group is (groups[name] and getattr(groups[name], role))
                assert group is None or list(members(group)) in grid.get_rank_enum(dims, **view)
            getattr(grid, "destroy", tuple)()
        with ModuleGroups.from_hyper_comm_grids(grids) as back:
            for name, role in ((name, role) for name in layouts for role in ROLES):
                assert back.layouts[name].groups(role) == layouts[name].groups(role)
            assert back["language"].tp is groups["language"].tp
        check_members(groups, layouts)
    with create(OVERLAPPING) as groups, pytest.raises(LayoutError, match=r"'vision' .*consecutive"):
        groups.to_hyper_comm_grids()


@pytest.mark.patches
@pytest.mark.ranks(4)
def test_megatrons_own_grids_are_borrowed_and_completed():
    grids = {
        "vision": HyperCommGrid([2], ["dp"]),
        "language": HyperCommGrid([2, 1, 1], ["tp", "ep", "dp"], rank_offset=2),
    }
    tp = grids["language"].create_pg("tp")
    with ModuleGroups.from_hyper_comm_grids(grids) as groups:
        check_members(groups, APART)
        assert (groups["language"] and groups["language"].tp) is tp
    assert tp is None or members(tp) == (2, 3)
    with pytest.raises(LayoutError, match="the dimension 'ep'"):
        ModuleGroups.from_hyper_comm_grids({"language": HyperCommGrid([2, 2], ["ep", "dp"])})


@pytest.mark.patches
@pytest.mark.ranks(4)
def test_megatrons_collection_of_modules_converts_both_ways():
    layouts = {"vision": Layout(2), "language": Layout(4, tp=2)}
    with create(layouts) as groups:
        if MEGATRON < (0, 17):
            for convert in (groups.to_megatron, lambda: ModuleGroups.from_megatron(None)):
                with pytest.raises(ConfigError, match=r"needs megatron-core 0\.17 or later"):
                    convert()
            return
        native = groups.to_megatron()
        assert native.module_pgs == {name: own for name, own in groups.items() if own}
        assert native.get_language_model_collection() is groups["language"]
        with pytest.raises(LayoutError, match="No module is named 'llm'"):
            groups.to_megatron(language_model_module_name="llm")
        stock = process_groups_config.MultiModuleProcessGroupCollection(
            {name: copy.copy(own) for name, own in native.items()}
        )
        for source, given in ((native, None), (stock, None), (stock, layouts)):
            with ModuleGroups.from_megatron(source, layouts=given) as back:
                check_members(back, layouts)
                assert back["language"].tp is groups["language"].tp
        with pytest.raises(GroupError, match=r"has groups for .*'vision'"):
            ModuleGroups.from_megatron(stock, layouts={"language": layouts["language"]})
        check_members(groups, layouts)
