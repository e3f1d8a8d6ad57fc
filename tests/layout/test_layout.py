import json
import pickle
import subprocess
import sys
import tracemalloc

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core import parallel_state as mpu
from omegaconf import OmegaConf

from pgkit import Layout, LayoutError, PgkitError
from pgkit.collections.inference import check_consistent, infer_layout
from pgkit.collections.sharing import plan_communicators
from pgkit.layout.roles import ALL_ROLES, ROLES
from pgkit.testing import layouts

pytestmark = pytest.mark.newest

EVERYTHING = ("tp", "pp", "cp", "ep", "expt_tp", "vpp", "order", "ranks")
DENSE = {"tp": "tp", "pp": "pp", "cp": "cp", "dp": "dp", "dp_cp": "dp-cp", "mp": "tp-pp"}
DENSE |= {"tp_cp": "tp-cp", "tp_dp": "tp-dp", "tp_dp_cp": "tp-dp-cp"}
EXPERT = {"ep": "ep", "expt_tp": "tp", "expt_dp": "dp", "tp_ep": "tp-ep", "tp_ep_pp": "tp-ep-pp"}


@given(layouts(96))
def test_groups_are_those_of_megatrons_rank_generator(layout):
    shared = {"pp": layout.pp, "order": layout.order}
    dense = mpu.RankGenerator(tp=layout.tp, ep=1, dp=layout.dp, cp=layout.cp, **shared)
    expert = mpu.RankGenerator(tp=layout.expt_tp, ep=layout.ep, dp=layout.expt_dp, cp=1, **shared)
    for generator, tokens in ((dense, DENSE), (expert, EXPERT)):
        for role, token in tokens.items():
            assert list(map(list, layout.groups(role))) == generator.get_ranks(token), role
    assert dense.get_ranks("pp") == expert.get_ranks("pp")


@given(layouts(48, vary=EVERYTHING), st.data())
def test_one_ranks_view_matches_the_whole(layout, data):
    rank = data.draw(st.sampled_from(layout.ranks))
    for role in ALL_ROLES:
        holding = [group for group in layout.groups(role) if rank in group]
        assert [layout.group_of(role, rank)] == (holding or [None])
    for axis, index in attrs.asdict(layout.coords(rank)).items():
        assert layout.group_of(axis, rank)[index] == rank


@given(layouts(48, vary=EVERYTHING))
def test_a_layout_is_a_value(layout):
    for copy in (
        pickle.loads(pickle.dumps(layout)),
        Layout.from_dict(json.loads(json.dumps(layout.to_dict()))),
        eval(repr(layout)),
    ):
        assert (copy, hash(copy), list(copy.ranks)) == (layout, hash(layout), list(layout.ranks))
    with pytest.raises(AttributeError):
        layout.tp = 2


@settings(max_examples=40)
@given(layouts(24, vary=EVERYTHING))
def test_members_plan_the_same_communicators_in_one_order(layout):
    plans = {rank: plan_communicators(layout, rank) for rank in layout.ranks}
    for rank, plan in plans.items():
        held = {role: planned.ranks for planned in plan for role in planned.roles}
        assert held == {r: ranks for r in ROLES if (ranks := layout.group_of(r, rank))}
        first_roles = [list(ROLES).index(planned.roles[0]) for planned in plan]
        assert first_roles == sorted(first_roles)
        for planned in plan:
            assert all(planned in plans[member] for member in planned.ranks)
            if len(planned.ranks) > 1:
                assert len({"tp", "ep", "dp_cp", "cp", "pp"} & set(planned.roles)) <= 1
                assert "pp" not in planned.roles or planned.roles == ["pp"]


@settings(max_examples=40)
@given(layouts(24), st.integers(0, 5), st.booleans())
def test_a_layout_is_found_again_from_any_ranks_groups(layout, first_rank, with_all_ranks):
    placed = range(first_rank, first_rank + layout.world_size)
    layout = Layout.from_dict(layout.to_dict() | {"ranks": placed})
    found = set()
    for rank in (placed[0], placed[-1]):
        held = {r: ranks for r in ROLES if (ranks := layout.group_of(r, rank))}
        if not with_all_ranks:
            del held["intra_dist_opt"]
        check_consistent(held)
        found.add(infer_layout(held, rank, layout.vpp))
    (inferred,) = found
    assert all(set(inferred.groups(role)) == set(layout.groups(role)) for role in ROLES)


def test_defaults_and_placement():
    layout = Layout(world_size=16, tp=2, pp=2, ep=4)
    assert (layout.dp, layout.expt_tp, layout.expt_dp, layout.vpp) == (4, 2, 1, None)
    assert Layout(tp=2, ep=3, expt_tp=1).world_size == 6
    assert Layout(tp=2, ranks=[7, 5, 1, 3]).groups("tp") == ((7, 5), (1, 3))
    assert Layout(ranks=[2, 4, 6]) == Layout(ranks=range(2, 8, 2)) != Layout(ranks=[6, 4, 2])
    assert Layout(np.int64(4), pp=2, vpp=1, order="TP-cp-ep-DP-pp") == Layout(4, pp=2)
    assert Layout(pp=4).groups("embd") == ((0, 3),)
    assert Layout(pp=4).group_of("embd", 1) is None


def test_a_config_section_as_users_write_it():
    section = OmegaConf.create({"tp": "2", "vpp": None, "ranks": [4, 5]})
    assert Layout.from_dict(section) == Layout(tp=2, ranks=[4, 5])


def test_version_1_stays_readable():
    stored = (
        '{"version": 1, "world_size": 4, "tp": 2, "pp": 2, "cp": 1, "ep": 2, "expt_tp": 1,'
        ' "vpp": 2, "order": "tp-cp-ep-dp-pp", "ranks": [4, 5, 7, 6]}'
    )
    layout = Layout(tp=2, pp=2, ep=2, expt_tp=1, vpp=2, ranks=[4, 5, 7, 6])
    assert Layout.from_dict(json.loads(stored)) == layout


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout(12, tp=4, pp=2), r"tp\*cp\*pp = 4\*1\*2 = 8. World sizes 8 and 16 fit"),
        (lambda: Layout(4, ep=3), r"expt_tp\*ep\*pp = 1\*3\*1 = 3. World sizes 3 and 6 fit"),
        (lambda: Layout(2, tp=8), "World sizes 8 and 16 fit"),
        (lambda: Layout(0), "world_size=0 .* from 1"),
        (lambda: Layout(tp=-2), "tp=-2 .* from 1"),
        (lambda: Layout(pp=True), "pp=True is a bool"),
        (lambda: Layout(cp=2.0), "cp=2.0 is a float"),
        (lambda: Layout(10**30), "out of range"),
        (lambda: Layout(ranks=range(10**30)), "out of range"),
        (lambda: Layout(vpp=2), "vpp=2 needs a pipeline"),
        (lambda: Layout(ranks=[0, 1, 1]), r"repeats \[1\]"),
        (lambda: Layout(ranks=[0, -1]), "rank=-1"),
        (lambda: Layout(ranks=[]), "empty"),
        (lambda: Layout(ranks={0, 1}), "not a sequence"),
        (lambda: Layout(8, ranks=[0, 1]), "set it to 2"),
        (lambda: Layout(order="tp-dpp"), "'dpp'.*Did you mean"),
        (lambda: Layout(order="tp-tp"), "'tp' twice"),
        (lambda: Layout(order=["tp"]), "not a string"),
        (lambda: Layout(4, tp=2, order="tp-pp"), "leaves out 'dp', whose size is 2"),
        (lambda: Layout(4, pp=2, ep=2, order="tp-cp-ep-pp-dp"), "ends in 'pp' fits"),
        (lambda: Layout(2).groups("expt-tp"), "Did you mean 'expt_tp'"),
        (lambda: Layout(2).group_of("tp", 2), "Rank 2 is not in"),
        (lambda: Layout(ranks=[5, 3, 4]).coords(0), "Rank 0 is not in"),
        (lambda: Layout.from_dict({"version": 3}), "Upgrade pgkit"),
        (lambda: Layout.from_dict({"wordl_size": 2}), "Did you mean 'world_size'"),
    ],
)
def test_an_impossible_layout_names_the_value_and_the_fix(make, message):
    with pytest.raises(LayoutError, match=message) as caught:
        make()
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, PgkitError)


def test_a_million_ranks_are_not_listed():
    tracemalloc.start()
    layout = Layout(2**20, tp=8, pp=64, cp=2, ep=8)
    groups = {role: layout.group_of(role, 777_777) for role in ("tp", "pp", "dp", "ep", "embd")}
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert groups["tp"] == tuple(range(777_776, 777_784))
    assert len(groups["dp"]) == 1024
    assert peak < 2**18  # a list of every rank would take 8 MB


def test_importing_loads_neither_torch_nor_megatron():
    code = (
        "import sys, pgkit, pgkit.testing; pgkit.Layout(8, tp=2).groups('dp');"
        "print([name for name in ('torch', 'megatron') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
